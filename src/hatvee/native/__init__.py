"""The toolchain that makes machine code: from straight lines (`lines`) and from Python loops (`kernels`)."""
