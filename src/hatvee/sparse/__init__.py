"""Symmetric block-sparse matrices and their Cholesky factors. Nothing here knows a group or a residual.

A `Pattern` says which blocks meet. It is made from the blocks' sizes and groups of cliques. A group is an
integer array (N, K): each row names the K blocks that one residual touches, with -1 for an absent one.
A `Structure` is a pattern together with the ordering and analysis that a factor needs.

>>> structure = Structure([2, 2, 2], [[[-1, 0], [0, 1], [1, 2]]])
>>> structure.size, structure.offsets.tolist()  # block b is offsets[b]:offsets[b + 1] of every vector
(6, [0, 2, 4, 6])

A `Matrix` and its `Cholesky` own their memory, so make them once too, and refill them in each iteration.

>>> H = structure.matrix()
>>> factor = H.cholesky()
>>> J, r = np.tile(np.hstack([-np.eye(2), np.eye(2)]), (3, 1, 1)), np.ones((3, 2))
>>> H.zero()
>>> H.add_rows(0, (2, 2), J, r)  # group 0, whose two slots are 2 wide: H += JᵀJ, H.gradient += Jᵀr
>>> factor.factorize()
True
>>> factor.solve(-H.gradient).round(9).tolist()
[-1.0, -1.0, -2.0, -2.0, -3.0, -3.0]
>>> factor.inverse_blocks([2]).round(9).tolist()
[[[3.0, 0.0], [0.0, 3.0]]]

| Call | What it does |
|---|---|
| `H.add_rows(group, widths, J, r, weights=None)` | adds Σ w JᵀJ to H and Σ w Jᵀr to `H.gradient` |
| `H.add_rows(..., part=slice(a, b))` | the same for a run of the group's rows |
| `H.add_elements(group, widths, E)` | adds symmetric matrices (N, D, D) |
| `H.zero()`, `H.diagonal()`, `H @ x` | `x` is (size,) or (size, k) |
| `factor.factorize(shift=0, fixed=None, freeze=False)` | factors H + diag(shift); False if not definite |
| `factor.solve(b)` | `b` is (size,) or (size, k); the factor stays valid while H is refilled |
| `factor.frozen`, `.null_space()`, `.follow(x)` | the free directions that `freeze=True` found |
| `factor.inverse_blocks(blocks=None)` | diagonal blocks of the inverse |
| `structure.factor_of_rows(H, rows, fixed)` | the factor by Givens rotations of J, for an ill-conditioned H |
| `structure.resized(sizes)` | the same graph with other block sizes |

A free gauge is found reliably only with `freeze=True`: without it, a pivot that is mere rounding may pass.
Up to `DENSE_LIMIT` scalars all this is dense NumPy, and nothing is compiled.
"""

from hatvee.sparse.interface import Cholesky, Matrix, RowsOfJ
from hatvee.sparse.pattern import Pattern
from hatvee.sparse.structure import DENSE_LIMIT, Structure

__all__ = ["DENSE_LIMIT", "Cholesky", "Matrix", "Pattern", "RowsOfJ", "Structure"]
