"""Problems that were given tensors, and the gradients of their solutions.

`inputs.py` keeps the tensors while the problem is built, and fills their numbers in for a solve, which is then like any
other. `solution.py` hands the results back as tensors, and `adjoint.py` is their backward pass.
"""
