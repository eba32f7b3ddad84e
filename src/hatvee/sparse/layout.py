"""Where each number of H and of its factor is stored, once the blocks have sizes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Constant, Flat, Pointer, inline
from hatvee.native.kernels.basics import at
from hatvee.native.kernels.simd import COLUMNS
from hatvee.native.kernels.sizes import UNROLLED, Cases, Starts, begin, begins, running, spans
from hatvee.sparse.analysis import Analysis, Updates
from hatvee.sparse.graph import Lists
from hatvee.sparse.pattern import Pattern

MANY = 2000  # blocks or rows, from which it is worth compiling a kernel for mixed sizes
WIDEST_CASE = 9
RARE = 0.05  # a size that makes up less than this share of the stored blocks' sides is no case
MOST_SLOTS = 3  # that are compiled in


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


class RowForm(NamedTuple):
    """The shape of each row's Jacobian."""

    height: Starts  # as one piece
    arity: Starts  # the number of slots, as one piece
    slots: Starts  # of their columns; a tuple if they are compiled in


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
    """An analysis with the sizes of a pattern. If all blocks have one of the usual sizes, that is compiled in.

    Otherwise a large pattern has its two commonest sizes as `cases`.
    """

    def __init__(self, pattern: Pattern, analysis: Analysis) -> None:
        self.analysis = analysis
        self.cases: Cases = ()
        self.narrow_cases: Cases = ()  # among the sizes that fit one strip of a panel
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
            entry_heights = sizes[analysis.entry_row]
            entry_widths = sizes[analysis.entry_column]
            entry_start = running(entry_heights * entry_widths)
            if len(sizes) >= MANY:
                counts = np.bincount(np.append(entry_heights, entry_widths))
                self.cases = _commonest(counts, WIDEST_CASE)
                self.narrow_cases = _commonest(counts, COLUMNS)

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

    def cases_for(self, vectors: int) -> Cases:
        """Those of a product or a solve. With several vectors, the blocks' sizes matter less."""
        return self.cases if vectors == 1 else ()

    def row_form(self, rows: int, height: int, slots: np.ndarray) -> RowForm:
        """For a group of so many rows. Two whole blocks are compiled in, and so are many small rows of mixed ones."""
        arity = len(slots) - 1
        starts = tuple(map(Constant, slots.tolist()))
        if self.cases and rows >= MANY and arity <= MOST_SLOTS and max(height, *np.diff(slots)) <= WIDEST_CASE:
            return RowForm(Constant(height), Constant(arity), starts)
        if starts == (0, self.unit, 2 * self.unit):
            return RowForm(self.piece(height), Constant(arity), starts)
        return RowForm(self.piece(height), np.array([0, arity]), slots)

    def columns(self, sizes: np.ndarray) -> np.ndarray:
        """The factor's column for each of the caller's coordinates."""
        block_columns = begins(self.panels.values.offset, self.analysis.position)
        return (block_columns - running(sizes)[:-1]).repeat(sizes) + np.arange(sizes.sum())


def _commonest(counts: np.ndarray, widest: int) -> Cases:
    """Up to two sizes, given how often each occurs, and then 0 if there are others."""
    candidates = [size for size in counts.argsort(kind="stable")[::-1] if size <= widest]
    sizes = sorted(size for size in candidates[:2] if counts[size] >= RARE * counts.sum())
    cases = tuple(map(Constant, sizes))
    return (*cases, Constant(0)) if 0 < counts[sizes].sum() < counts.sum() else cases
