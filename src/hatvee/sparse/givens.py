"""The Cholesky factor of H = JᵀJ from the rows of J, by Givens rotations, after George and Heath.

Forming H squares the condition number. Rotating the rows into R = Lᵀ does not, so it resolves directions that are a
billion times softer. It costs far more, and serves only covariances that the usual factor gets wrong.

A column of a panel of L is a row of R. A row of J is rotated into its first column's panel, and what is left of it
goes on to the ancestors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import at
from hatvee.native.kernels.sizes import begin, length, running, spans
from hatvee.sparse.interface import Matrix, RowsOfJ
from hatvee.sparse.layout import Panels, extent
from hatvee.sparse.supernodal import PROBES, SupernodalCholesky

ROUNDING = 1e-24  # a pivot counts as zero below this part of vᵀ diag(H) v
UNDERFLOW = 1e-150  # the square of a smaller number would lose its digits
PATIENCE = 4e9  # operations, a few seconds' worth, that are spent on any problem,
PATIENCE_PER_OPERATION = 10  # and so many more for each of the usual factorisation


class _Rows(NamedTuple):
    """The scalar rows of J. Row i has the entries `start[i]:start[i + 1]`."""

    row_count: int
    start: Pointer
    columns: Pointer  # of L
    values: Pointer
    leading: Pointer  # each row's first column
    order: Pointer  # the rows by that column


class _Work(NamedTuple):
    L: Pointer
    panel_of: Pointer  # each column
    row: Pointer  # the row that is being rotated in, over all columns; all zero between two rows
    packed: Pointer  # the same on the rows of one panel
    columns: Pointer  # of those


class GivensCholesky(SupernodalCholesky):
    """A factor that is filled from the rows of J."""

    def rotate_in(self, groups: Sequence[RowsOfJ], fixed: np.ndarray) -> bool:
        """As `factorize(fixed=fixed, freeze=True)`, but False if it would take too long."""
        layout = self._layout
        panels = layout.panels.values
        size = len(fixed)
        column_of = layout.columns(self.matrix.pattern.sizes)
        tallest = int(spans(panels.level, panels.row_start).max())
        work = _Work(
            L=self._values,
            panel_of=np.arange(layout.analysis.panels).repeat(spans(panels.offset, panels.first)),
            row=np.zeros(size + 1),
            packed=np.empty(tallest),
            columns=np.empty(tallest, np.int64),
        )
        work.L.fill(0)
        patience = int(PATIENCE + PATIENCE_PER_OPERATION * layout.operations)
        if not _rotate_rows(layout.panels, _scalar_rows(groups, column_of, fixed), work, patience):
            return False

        probes = np.empty((size, PROBES))
        probes[column_of] = _probes(self.matrix)
        dropped = np.zeros(size, bool)
        _finish_columns(layout.panels, layout.analysis.panels, work, probes, dropped)
        self.frozen = np.flatnonzero(dropped[column_of] & ~fixed)
        self._valid = True
        return True


def _probes(H: Matrix) -> np.ndarray:
    """Random vectors of covariance diag(H), as in the usual factorisation."""
    return np.sqrt(H.diagonal())[:, None] * np.random.default_rng(0).standard_normal((H.pattern.size, PROBES))


def _scalar_rows(groups: Sequence[RowsOfJ], column_of: np.ndarray, fixed: np.ndarray) -> _Rows:
    """Entries that are absent or fixed go to one column past the last, which nothing reads."""
    size = len(fixed)
    column_of = np.append(np.where(fixed, size, column_of), size)
    memory.require(40 * sum(J.size for J, _ in groups), f"the Jacobian of {size:,} unknowns")
    columns = [column_of[coordinates].repeat(J.shape[1], axis=0) for J, coordinates in groups]
    leading = np.concatenate([own.min(axis=1) for own in columns])
    return _Rows(
        row_count=int(np.count_nonzero(leading < size)),
        start=running(np.concatenate([np.full(len(own), own.shape[1]) for own in columns])),
        columns=np.concatenate([own.ravel() for own in columns]),
        values=np.concatenate([J.ravel() for J, _ in groups]),
        leading=leading,
        order=leading.argsort(kind="stable"),
    )


@kernel
def _rotate_rows(panels: Panels, rows: _Rows, work: _Work, patience: int) -> bool:
    for k in range(rows.row_count):
        i = rows.order[k]
        for entry in range(rows.start[i], rows.start[i + 1]):
            work.row[rows.columns[entry]] += rows.values[entry]
        patience -= _rotate_row(panels, work, rows.leading[i])
        if patience < 0:
            return False
    return True


@kernel
def _finish_columns(panels: Panels, count: int, work: _Work, probes: Pointer, dropped: Pointer) -> None:
    """Put reciprocals on the diagonal. A row whose pivot is mere rounding is rotated into later ones."""
    for p in range(count):
        first, width, height = extent(panels, p)
        for c in range(width):
            _list_columns(panels, p, work.columns)
            R = at(work.L, panels.start[p] + c * height)
            own = at(probes, PROBES * (first + c))
            variance = 0.0
            for k in range(PROBES):
                variance += own[k] ** 2
            if R[c] ** 2 > ROUNDING / PROBES * variance:
                R[c] = 1 / R[c]
                for i in range(c + 1, height):
                    for k in range(PROBES):
                        probes[PROBES * work.columns[i] + k] -= R[i] * R[c] * own[k]
            else:
                dropped[first + c] = True
                R[c] = 0.0
                for i in range(c + 1, height):
                    work.row[work.columns[i]] = R[i]
                    R[i] = 0.0
                _rotate_row(panels, work, first + c)


@inline
def _rotate_row(panels: Panels, work: _Work, leading: int) -> int:
    """Rotate `work.row`, which is zero before the column `leading`, into R. Counts the operations."""
    operations = 0
    while leading >= 0:
        p = work.panel_of[leading]
        _, width, height = extent(panels, p)
        _list_columns(panels, p, work.columns)
        for i in range(height):
            work.packed[i] = work.row[work.columns[i]]
            work.row[work.columns[i]] = 0.0
        for c in range(width):
            if abs(work.packed[c]) > UNDERFLOW:
                rotate(height - c, at(work.L, panels.start[p] + c * (height + 1)), at(work.packed, c))
                operations += height - c
        operations += 4 * height

        leading = -1
        for i in range(height - 1, width - 1, -1):
            if work.packed[i] != 0:
                leading = work.columns[i]
                work.row[leading] = work.packed[i]
    return operations


@inline
def rotate(n: int, x: Pointer, y: Pointer) -> None:
    """Turn two rows so that y begins with zero."""
    norm = math.sqrt(x[0] ** 2 + y[0] ** 2)
    cosine = x[0] / norm
    sine = y[0] / norm
    for i in range(n):
        turned = cosine * x[i] + sine * y[i]
        y[i] = cosine * y[i] - sine * x[i]
        x[i] = turned


@inline
def _list_columns(panels: Panels, p: int, columns: Pointer) -> None:
    """The column of R for each row of panel p."""
    count = 0
    for q in range(panels.row_start[p], panels.row_start[p + 1]):
        for i in range(length(panels.level, q)):
            columns[count] = begin(panels.offset, panels.rows[q]) + i
            count += 1
