"""The planes and the Log of small matrices as straight lines, which run one matrix to each lane of a vector.

On a batch that is about twenty times faster than LAPACK. A line cannot branch, so each function also says for which
matrices its answer holds. `planes` leaves the others to LAPACK.
"""

from __future__ import annotations

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.runtime import Formula

LARGEST = 8  # the side of a matrix; the line grows with its cube
FEWEST = 16  # matrices in a batch that repay the compiling

_SWEEPS = {2: 1, 3: 5, 4: 6}  # of Jacobi's method, by the number of planes
_TINY = 1e-100  # beside entries of about 1; its square is still a normal number
_ROUNDING = 1e-15
_NEAR_HALF_TURN = 6.0  # the largest 1/(1 + cos θ) for which Cayley's transform keeps its digits

Grid = list[list[Array]]  # a matrix as rows of traced numbers


class Answer(NamedTuple):
    value: np.ndarray
    holds: np.ndarray  # for each matrix


def planes(A: np.ndarray) -> Answer:
    """As `planes.planes`."""
    found, error = _formulas(A.shape[-1]).planes(A)
    return Answer(found, error <= _ROUNDING)


def log(R: np.ndarray) -> Answer:
    """Log R, from the planes of W = (R - I)(R + I)⁻¹, which is skew and has tan(θ/2) in place of each angle θ."""
    formulas = _formulas(R.shape[-1])
    W, size = formulas.half_tangent(R)
    found, holds = planes(W)
    return Answer(formulas.from_half_tangents(found), holds & (size <= _NEAR_HALF_TURN))


class _Formulas(NamedTuple):
    planes: Formula
    half_tangent: Formula
    from_half_tangents: Formula


@cache
def _formulas(n: int) -> _Formulas:
    return _Formulas(Formula(_planes, (n, n)), Formula(_half_tangent, (n, n)), Formula(_from_half_tangents, (n + 1, n)))


def _half_tangent(R: Array) -> tuple[Array, Array]:
    """W = K (I + S)⁻¹ for the skew and symmetric parts of R, and the size of that inverse.

    I + S is positive definite, so it needs no pivots.
    """
    n = len(R)
    rows = list(np.hstack([np.eye(n) + (R + R.T) / 2, np.eye(n)]))
    for k in range(n):
        pivot_row = rows[k] * (1 / rows[k][k])
        rows = [pivot_row if i == k else row - row[k] * pivot_row for i, row in enumerate(rows)]
    inverse = np.stack(rows)[:, n:]
    W = (R - R.T) @ inverse
    return (W - W.T) / 4, np.sum(abs(np.diag(inverse))) / 2


def _from_half_tangents(found: Array) -> Array:
    Q = found[:-1]
    end = len(Q) - len(Q) % 2
    angles = 2 * np.arctan(found[-1, :end:2])
    half = (Q[:, 1:end:2] * angles) @ Q[:, :end:2].T
    return half - half.T


def _planes(A: Array) -> tuple[Array, Array]:
    """Q above the angles, and the largest entry of Qᵀ A Q that is left outside its blocks, relative to those of A.

    A tridiagonal skew matrix maps even coordinates to odd ones and back. The singular vectors of that map, B, pair up
    to the planes, and its singular values are the angles.
    """
    n = len(A)
    count = n // 2
    scale = np.maximum(np.max(abs(A)), 1e-305)
    T, basis = _tridiagonal(A * (1 / scale))
    B = [row[0::2] for row in T[1::2]]
    left = basis[1::2]
    right = basis[0::2]
    if n % 2:  # B has one column too many, which is chased up and out. Its vector is the axis.
        for k in reversed(range(count)):
            turn = _Turn.onto_first(B[k][k], B[k][count])
            turn.columns(B, k, count)
            turn.pair(right, k, count)
    for i, j in list(combinations(range(count), 2)) * _SWEEPS[count]:
        on_left, on_right = _diagonalising(B[i][i], B[i][j], B[j][i], B[j][j])
        on_left.rows(B, i, j)
        on_left.pair(left, i, j)
        on_right.columns(B, i, j)
        on_right.pair(right, i, j)

    columns = [vector for k in range(count) for vector in (right[k], left[k])] + right[count:]
    angles = [B[k // 2][k // 2] * scale for k in range(2 * count)] + [0.0] * (n % 2)
    outside = np.stack([B[i][j] for i in range(count) for j in range(count) if i != j])
    return np.vstack([np.column_stack(columns), np.hstack(angles)]), np.max(abs(outside)) + 0 * scale


def _tridiagonal(A: Array) -> tuple[Grid, list[Array]]:
    """T = Qᵀ A Q by Givens's rotations, and the columns of Q."""
    n = len(A)
    T = [list(row) for row in A]
    basis = list(np.eye(n))
    for k in range(n - 2):
        for j in range(k + 2, n):
            i = k + 1
            turn = _Turn.onto_first(T[i][k], T[j][k])
            for other in set(range(k, n)) - {i, j}:  # within its own plane, a turn leaves a skew matrix as it is
                T[i][other], T[j][other] = turn.of(T[i][other], T[j][other])
                T[other][i], T[other][j] = -T[i][other], -T[j][other]
            T[j][k] = T[k][j] = 0.0
            turn.pair(basis, i, j)
    return T, basis


def _diagonalising(a: Array, b: Array, c: Array, d: Array) -> tuple[_Turn, _Turn]:
    """The turns of the rows and of the columns that make [[a, b], [c, d]] diagonal."""
    symmetrising = _Turn.onto_first(a + d, c - b)
    a, _ = symmetrising.of(a, c)
    b, d = symmetrising.of(b, d)
    half = (a - d) / 2
    jacobi = _Turn.onto_first(abs(half) + np.sqrt(half**2 + b**2), np.where(half < 0, -b, b))
    return symmetrising.then(jacobi), jacobi


class _Turn(NamedTuple):
    """The map (x, y) ↦ (cos x + sin y, cos y - sin x)."""

    cos: Array
    sin: Array

    @classmethod
    def onto_first(cls, x: Array, y: Array) -> _Turn:
        """The turn that makes y zero."""
        x = np.where(abs(x) < _TINY, _TINY, x)
        scale = 1 / np.sqrt(x**2 + y**2)
        return cls(x * scale, y * scale)

    def then(self, other: _Turn) -> _Turn:
        return _Turn(self.cos * other.cos - self.sin * other.sin, self.sin * other.cos + self.cos * other.sin)

    def of(self, x: Array, y: Array) -> tuple[Array, Array]:
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x

    def pair(self, items: list[Array], i: int, j: int) -> None:
        items[i], items[j] = self.of(items[i], items[j])

    def rows(self, M: Grid, i: int, j: int) -> None:
        for k in range(len(M[i])):
            M[i][k], M[j][k] = self.of(M[i][k], M[j][k])

    def columns(self, M: Grid, i: int, j: int) -> None:
        for row in M:
            self.pair(row, i, j)
