"""Where each number of H and of its factor is stored, once the blocks have sizes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Constant, Flat, Pointer, inline
from hatvee.native.kernels.basics import at
from hatvee.native.kernels.sizes import UNROLLED, Starts, begin, begins, running, spans
from hatvee.sparse.analysis import Analysis, Updates
from hatvee.sparse.graph import Lists
from hatvee.sparse.pattern import Pattern


class Entries(NamedTuple):
    """The stored blocks of H. Each is a dense matrix by columns. Blocks are named by position."""

    row: Pointer
    column: Pointer
    start: Starts  # of each entry's numbers
    of_column: Lists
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
    updates: Updates


class Extent(NamedTuple):
    """A panel's measures, in scalars."""

    first: int  # column
    width: int
    height: int


@inline
def extent(panels: Panels, p: int) -> Extent:
    first = begin(panels.offset, panels.first[p])
    end = begin(panels.offset, panels.first[p + 1])
    return Extent(first, end - first, depth_of(panels, p, panels.row_start[p + 1]))


@inline
def depth_of(panels: Panels, p: int, q: int) -> int:
    """How many scalar rows of panel p lie above its block `rows[q]`."""
    return begin(panels.level, q) - begin(panels.level, panels.row_start[p])


@inline
def below_square(panels: Panels, p: int) -> int:
    """Where the rows of panel p begin that are not its own columns."""
    return panels.row_start[p] + panels.first[p + 1] - panels.first[p]


@inline
def block_rows(entries: Entries, x: Pointer, k: int, block: int) -> Pointer:
    """The rows of one of the caller's arrays (size, k) that belong to the block at this position."""
    return at(x, k * begin(entries.origin, entries.order[block]))


class Layout:
    """An analysis with the sizes of a pattern. If all blocks have one of the usual sizes, that is compiled in."""

    def __init__(self, pattern: Pattern, analysis: Analysis) -> None:
        self.analysis = analysis
        origin: Starts
        offset: Starts
        level: Starts
        entry_start: Starts
        if pattern.uniform and pattern.smallest in UNROLLED:
            self.unit = pattern.smallest
            origin = offset = level = Constant(self.unit)
            entry_start = Constant(self.unit**2)
        else:
            self.unit = 1
            sizes = pattern.sizes[analysis.order]
            origin = pattern.offsets
            offset = running(sizes)
            level = running(sizes[analysis.rows])
            entry_start = running(sizes[analysis.entry_row] * sizes[analysis.entry_column])

        entries = Entries(
            analysis.entry_row, analysis.entry_column, entry_start, analysis.column_entries, analysis.order, origin
        )
        self.entries = Flat(entries)
        self.matrix_size = int(begins(entry_start, len(analysis.entry_row)))

        heights = spans(level, analysis.row_start)
        areas = spans(offset, analysis.first) * heights
        panels = Panels(
            analysis.first, offset, running(areas), analysis.row_start, analysis.rows, level, analysis.updates
        )
        self.panels = Flat(panels)
        self.factor_size = int(panels.start[-1])
        self.operations = int((areas * heights).sum())  # about, in a factorisation

    def piece(self, count: int) -> Starts:
        """A count for a kernel, as the length of one piece. The usual ones are compiled in."""
        return Constant(count) if count in (1, self.unit) else np.array([0, count])

    def slots(self, starts: np.ndarray) -> tuple[Starts, Starts]:
        """The number of a Jacobian's slots, as one piece, and their `starts`. Two whole blocks are compiled in."""
        if starts.tolist() == [0, self.unit, 2 * self.unit]:
            return Constant(2), Constant(self.unit)
        return np.array([0, len(starts) - 1]), starts

    def columns(self, sizes: np.ndarray) -> np.ndarray:
        """The factor's column for each of the caller's coordinates."""
        block_columns = begins(self.panels.values.offset, self.analysis.position)
        return (block_columns - running(sizes)[:-1]).repeat(sizes) + np.arange(sizes.sum())
