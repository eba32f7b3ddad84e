"""Where each number of H and of its factor is stored, once the blocks have sizes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Constant, Flat, Pointer, inline
from hatvee.native.kernels.basics import at
from hatvee.native.kernels.sizes import UNROLLED, Starts, begin, begins, running, spans
from hatvee.sparse.analysis import Analysis
from hatvee.sparse.pattern import Pattern


class Entries(NamedTuple):
    """The stored blocks of H. Each is a dense matrix by columns. Blocks are named by rank."""

    row: Pointer
    column: Pointer
    start: Starts  # of each entry's numbers
    column_start: Pointer  # column j has column_entries[column_start[j]:column_start[j + 1]]
    column_entries: Pointer
    order: Pointer  # the caller's number for each block
    origin: Starts  # of each block, by that number, in the caller's vectors


class Panels(NamedTuple):
    """The panels of the factor. Each is a dense matrix by columns, whose first rows are its own columns."""

    first: Pointer  # block of each panel
    offset: Starts  # of each block in a vector that is in the order of elimination
    start: Pointer  # of each panel's numbers
    row_start: Pointer  # panel p has the blocks rows[row_start[p]:row_start[p + 1]]
    rows: Pointer
    level: Starts  # of each of `rows`, as if all panels stood on one another
    update_start: Pointer  # panel p is the target of the updates update_start[p]:update_start[p + 1]
    update_source: Pointer  # the earlier panel that each comes from
    update_row: Pointer  # the first q of that panel whose rows[q] lies in the target


@inline
def extent(s: Panels, p: int) -> tuple[int, int, int]:
    """A panel's first column, its width and its height, in scalars."""
    first = begin(s.offset, s.first[p])
    height = begin(s.level, s.row_start[p + 1]) - begin(s.level, s.row_start[p])
    return first, begin(s.offset, s.first[p + 1]) - first, height


@inline
def part(e: Entries, x: Pointer, k: int, block: int) -> Pointer:
    """A block's rows of one of the caller's arrays (size, k)."""
    return at(x, k * begin(e.origin, e.order[block]))


def _starts(a: Analysis, common: int, sizes: np.ndarray, offsets: np.ndarray) -> tuple[Starts, ...]:
    """The `origin`, `offset` and `level` of blocks, and the `start` of entries."""
    if common in UNROLLED:
        return Constant(common), Constant(common), Constant(common), Constant(common**2)
    size = sizes[a.order]
    return offsets, running(size), running(size[a.rows]), running(size[a.entry_row] * size[a.entry_column])


class Layout:
    """An analysis with sizes, whose `common` value is 0 if they differ."""

    def __init__(self, pattern: Pattern, analysis: Analysis) -> None:
        common, sizes, offsets = pattern.smallest if pattern.uniform else 0, pattern.sizes, pattern.offsets
        a = self.analysis = analysis
        self.unit = common if common in UNROLLED else 1
        origin, offset, level, start = _starts(a, common, sizes, offsets)
        columns = a.column_start, a.column_entries
        self.entries = Flat(Entries(a.entry_row, a.entry_column, start, *columns, a.order, origin))
        self.matrix_size = int(begins(start, len(a.entry_row)))

        width, height = spans(offset, a.first), spans(level, a.row_start)
        areas, updates = width * height, (a.update_start, a.update_source, a.update_row)
        self.panels = Flat(Panels(a.first, offset, running(areas), a.row_start, a.rows, level, *updates))
        self.factor_size = int(self.panels.values.start[-1])
        self.operations = int((areas * height).sum())  # about, in a factorisation

    def piece(self, count: int) -> Starts:
        """A count for a kernel, as the length of one piece. The usual ones are compiled in."""
        return Constant(count) if count in (1, self.unit) else np.array([0, count])

    def slots(self, starts: np.ndarray) -> tuple[Starts, Starts]:
        """The number of a Jacobian's slots, as one piece, and their `starts`. Two whole blocks are compiled in."""
        if starts.tolist() == [0, self.unit, 2 * self.unit]:
            return Constant(2), Constant(self.unit)
        return np.array([0, len(starts) - 1]), starts
