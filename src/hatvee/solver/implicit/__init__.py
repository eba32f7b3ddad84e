"""Problems that were given tensors, and the gradients of their solutions.

| File | Job |
|---|---|
| `inputs.py` | keeps the tensors while a problem is built, and fills their numbers in for an ordinary solve |
| `solution.py` | hands the results back as tensors |
| `backward.py` | the two ends of a backward pass: from the results, and to the given tensors |
| `adjoint.py` | its middle, through the minimum; `gauss_newton.py` has the preconditioners |
| `pullbacks.py` | the formulas that differentiate rows |
| `workspace.py`, `card.py` | where the numbers lie: in main memory, or on a CUDA card |
"""
