"""Small matrices, in plain NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hatvee.sparse.interface import NEGLIGIBLE, ROUNDING, Cholesky, Matrix
from hatvee.sparse.pattern import Pattern

BATCH = 1 << 18  # the most entries of element matrices that exist at once
LONG_RUN = 16  # rows on the same blocks are stacked into one product when there are this many on average


class _Run(NamedTuple):
    """Rows that one product turns into so many element matrices, and where those go."""

    rows: slice
    elements: int
    coordinates: np.ndarray  # in the gradient
    entries: np.ndarray  # in the flattened H


class DenseMatrix(Matrix):
    """H as a square array, with one more row and column that take what belongs to absent blocks."""

    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        self.values = np.zeros((pattern.size + 1, pattern.size + 1))
        self._kept: dict[tuple[int, int, int, bytes], list[_Run]] = {}

    def diagonal(self) -> np.ndarray:
        return self.values.diagonal()[:-1].copy()

    def cholesky(self) -> Cholesky:
        return DenseCholesky(self)

    @np.errstate(over="ignore", invalid="ignore")
    def _add_rows(
        self, group: int, first: int, slots: np.ndarray, J: np.ndarray, r: np.ndarray, weights: np.ndarray | None
    ) -> None:
        D = J.shape[-1]
        WJ = J.copy() if weights is None else weights[:, None, None] * J  # NumPy is slow at a small JᵀJ of one array
        for rows, count, coordinates, entries in self._runs(group, first, len(J), slots):
            left = WJ[rows].reshape(count, -1, D).swapaxes(1, 2)
            np.add.at(self.values.ravel(), entries, (left @ J[rows].reshape(count, -1, D)).ravel())
            gradient = left @ r[rows].reshape(count, -1, 1)
            self._gradient += np.bincount(coordinates, gradient.ravel(), len(self.values))[:-1]

    @np.errstate(over="ignore", invalid="ignore")
    def _add_elements(self, group: int, slots: np.ndarray, elements: np.ndarray) -> None:
        np.add.at(self.values.ravel(), self._places(self.pattern.groups[group], slots)[1], elements.ravel())

    def _multiply(self, x: np.ndarray) -> np.ndarray:
        return self.values[:-1, :-1] @ x

    def _runs(self, group: int, first: int, count: int, slots: np.ndarray) -> Iterable[_Run]:
        """Those of a small group are kept for the next filling."""
        key = group, first, count, slots.tobytes()
        cliques = self.pattern.groups[group]
        if key not in self._kept:
            runs = self._split(cliques[first : first + count], slots)
            if len(cliques) * slots.item(-1) ** 2 > BATCH:
                return runs
            self._kept[key] = list(runs)
        return self._kept[key]

    def _split(self, cliques: np.ndarray, slots: np.ndarray) -> Iterator[_Run]:
        """Long runs of rows on the same blocks each make one element. Otherwise each row makes its own."""
        N = len(cliques)
        changes = (cliques[1:] != cliques[:-1]).any(axis=1).nonzero()[0] if N >= LONG_RUN else ()
        stacked = LONG_RUN * (len(changes) + 1) <= N
        rows_at_once = max(BATCH // slots.item(-1) ** 2, 1)
        starts = [0, *np.add(changes, 1)] if stacked else range(0, N, rows_at_once)
        for start, stop in pairwise([*starts, N]):
            count = 1 if stacked else stop - start
            yield _Run(slice(start, stop), count, *self._places(cliques[start : start + count], slots))

    def _places(self, cliques: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinate of each column of each clique's Jacobian, and the entry of H for each pair of them."""
        index = self.pattern.coordinates(cliques, slots)
        return index.ravel(), ((index * len(self.values))[:, :, None] + index[:, None, :]).ravel()


class DenseCholesky(Cholesky):
    """NumPy has no triangular solve, and inverting L costs several times a general solve. So a matrix that is clearly
    definite is kept whole, scaled to a unit diagonal. Only a doubtful one is factored pivot by pivot, as L⁻¹.
    """

    @np.errstate(all="ignore")
    def _factorize(self, diagonal: np.ndarray, freeze: bool) -> np.ndarray | None:
        H = self.matrix.values[:-1, :-1]
        scale = 1 / np.sqrt(diagonal)  # 0 for what is left out
        self._scale = scale[:, None]
        self._scaled = self._scale * H * scale
        self._inverse: np.ndarray | None = None  # L⁻¹, if the matrix is doubtful
        if scale.dot(scale) < np.inf and _clearly_definite(self._scaled):
            return (scale == 0).nonzero()[0]

        kept = np.flatnonzero(diagonal < np.inf)
        A = H[kept[:, None], kept]
        np.fill_diagonal(A, diagonal[kept])
        if not np.isfinite(A).all():
            return None
        inverse = _inverse_factor(A, ROUNDING if freeze else 0.0)
        if not (freeze or inverse.diagonal().all()):
            return None
        self._inverse = np.zeros_like(H)
        self._inverse[kept[:, None], kept] = inverse
        return np.flatnonzero(self._inverse.diagonal() == 0)

    def _solve(self, b: np.ndarray) -> np.ndarray:
        if self._inverse is None:
            return self._scale * np.linalg.solve(self._scaled, self._scale * b)
        return self._inverse.T @ (self._inverse @ b)

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> np.ndarray:
        index = self.matrix.pattern.offsets[blocks, None] + np.arange(size)
        return self._inverse_entries(index[:, :, None], index[:, None, :])

    def _inverse_entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        inverse = self._solve(np.eye(self.matrix.pattern.size))
        return (inverse[i, j] + inverse[j, i]) / 2


def _clearly_definite(A: np.ndarray) -> bool:
    """Give A its unit diagonal, and say whether A - NEGLIGIBLE I is definite. Then no pivot can count as zero."""
    diagonal = A.ravel()[:: len(A) + 1]
    diagonal[:] = 1 - NEGLIGIBLE
    try:
        L = np.linalg.cholesky(A)
    except np.linalg.LinAlgError:
        return False
    diagonal[:] = 1
    return bool(L.diagonal().dot(diagonal) > 0)  # or there is a NaN


def _inverse_factor(A: np.ndarray, rounding: float) -> np.ndarray:
    """L⁻¹ row by row, skipping the pivots that are lost in rounding. Its row j is v / √pivot."""
    inverse = np.zeros_like(A)
    diagonal = np.abs(A.diagonal())
    for j in range(len(A)):
        row = inverse @ A[j]
        pivot = A[j, j] - row @ row
        v = -row @ inverse
        v[j] = 1
        if pivot > max(NEGLIGIBLE * diagonal[j], rounding * v**2 @ diagonal):
            inverse[j] = v / np.sqrt(pivot)
    return inverse
