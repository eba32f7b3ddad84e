"""The toolchain that makes machine code, from straight lines (`lines`) and from Python loops (`kernels`).

Both write LLVM IR with `ir`. `machine` compiles and links it, `cache` keeps the result on disk, and `abi` says where
compiled code finds the fields of Python's objects.
"""
