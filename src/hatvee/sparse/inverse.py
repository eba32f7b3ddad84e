"""Selected inversion: the entries of Z = H⁻¹ where the factor has entries, by Takahashi's recurrence.

For a panel with top square T and lower part B, on the rows R, and with U = B T⁻¹:

    Z[R, own] = -Z[R, R] U        Z[own, own] = T⁻ᵀ T⁻¹ - Uᵀ Z[R, own]

Z[R, R] lies within the panel's ancestors, so the panels are visited from the last to the first.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import PADDING, at
from hatvee.native.kernels.product import add_product
from hatvee.native.kernels.sizes import begin, begins, length, spans
from hatvee.sparse.layout import Layout, Panels, below_square, depth_of, extent


class _Tree(NamedTuple):
    panel_count: int
    parent: Pointer  # of each panel
    panel_of: Pointer  # each block


class _Scratch(NamedTuple):
    """Room for the work on one panel."""

    V: Pointer  # [T⁻¹; U]
    transposed: Pointer  # [-T⁻¹; U]ᵀ
    square: Pointer  # Z[R, R]
    where: Pointer  # the row of each block of R in an ancestor


def inverse_blocks(layout: Layout, L: np.ndarray, blocks: np.ndarray, size: int) -> np.ndarray:
    """The diagonal blocks of Z for the caller's `blocks`, which all have this size."""
    panels = layout.panels.values
    position = layout.analysis.position[blocks]
    panel = layout.analysis.panel_of[position]
    Z = _selected(layout, L, panel, spare=4 * len(blocks) * size**2)

    height = spans(panels.level, panels.row_start)[panel]
    left = begins(panels.offset, position) - begins(panels.offset, panels.first[panel])
    corner = panels.start[panel] + left * (height + 1)
    i, j = np.indices((size, size))
    return Z[corner[:, None, None] + np.minimum(i, j) * height[:, None, None] + np.maximum(i, j)]


def inverse_entries(layout: Layout, L: np.ndarray, sizes: np.ndarray, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Z[i, j] for the caller's coordinates, and NaN where the factor has no entry."""
    analysis = layout.analysis
    panels = layout.panels.values

    # For each of the caller's coordinates: its column of L, and an index of Z to which levels in that are added.
    column = layout.columns(sizes)
    position = analysis.position.astype(np.int64).repeat(sizes)
    within_block = column - begins(panels.offset, position)
    panel = analysis.panel_of[position].astype(np.int64)
    height = spans(panels.level, panels.row_start)[panel]
    left = column - begins(panels.offset, panels.first[panel])
    column_base = panels.start[panel] + left * height - begins(panels.level, panels.row_start[panel])
    Z = _selected(layout, L, panel, spare=12 * np.broadcast(i, j).size)

    # Look for the later coordinate's block among the rows of the earlier one's panel. These keys rise.
    earlier = np.where(column[i] < column[j], i, j)
    later = np.where(column[i] < column[j], j, i)
    stored = len(sizes) * np.arange(analysis.panels).repeat(np.diff(panels.row_start)) + panels.rows
    wanted = (len(sizes) * panel)[earlier] + position[later]
    q = stored.searchsorted(wanted)
    found = Z.take(column_base[earlier] + begins(panels.level, q) + within_block[later], mode="clip")
    return np.where(stored[q] == wanted, found, np.nan)


def _selected(layout: Layout, L: np.ndarray, chosen: np.ndarray, spare: int) -> np.ndarray:
    """Z, laid out as L, for the `chosen` panels at least. There must be room for `spare` numbers beside it."""
    analysis = layout.analysis
    panels = layout.panels.values
    blocks = len(analysis.order)
    tallest = int(spans(panels.level, panels.row_start).max())
    widest = int(spans(panels.offset, panels.first).max())
    needed = len(L) + tallest * (tallest + 2 * widest) + spare
    memory.require(8 * needed, f"the covariance of {begins(panels.offset, blocks):,} unknowns")

    wanted = np.zeros(analysis.panels + 1, bool)
    wanted[chosen] = True
    scratch = _Scratch(
        V=np.zeros(tallest * widest + PADDING),
        transposed=np.zeros(tallest * widest + PADDING),
        square=np.zeros(tallest**2 + PADDING),
        where=np.empty(blocks, np.int64),
    )
    Z = np.zeros(len(L))
    _invert(layout.panels, _Tree(analysis.panels, analysis.parent, analysis.panel_of), wanted, L, Z, scratch)
    return Z


@kernel
def _invert(panels: Panels, tree: _Tree, wanted: Pointer, L: Pointer, Z: Pointer, scratch: _Scratch) -> None:
    """Fill the zeros of Z, which is laid out as L, for the wanted panels and their ancestors."""
    for p in range(tree.panel_count):
        wanted[tree.parent[p]] |= wanted[p]
    for p in range(tree.panel_count - 1, -1, -1):
        if not wanted[p]:
            continue
        _, width, height = extent(panels, p)
        below = height - width
        _divide_by_square(at(L, panels.start[p]), width, height, scratch)
        _gather_square(panels, tree.panel_of, p, Z, scratch)

        upper = at(Z, panels.start[p])  # Z[own, own]
        lower = at(upper, width)  # Z[R, own]
        U = at(scratch.V, width)
        U_transposed = at(scratch.transposed, width * width)
        add_product(below, width, below, -1.0, scratch.square, below, U, 1, height, lower, height)
        add_product(width, width, width, -1.0, scratch.transposed, width, scratch.V, 1, height, upper, height)
        add_product(width, width, below, -1.0, U_transposed, width, lower, 1, height, upper, height)


@inline
def _divide_by_square(panel: Pointer, width: int, height: int, scratch: _Scratch) -> None:
    """V = [I; B] T⁻¹ = [T⁻¹; U], from its last column to its first."""
    for j in range(width - 1, -1, -1):
        column = at(scratch.V, j * height)
        source = at(panel, j * height)
        for i in range(width):
            column[i] = 1.0 if i == j else 0.0
        for i in range(width, height):
            column[i] = source[i]
        later_columns = at(column, height)
        add_product(height, 1, width - 1 - j, -1.0, later_columns, height, at(source, j + 1), 1, 0, column, 0)
        for i in range(height):
            column[i] *= source[j]  # the reciprocal of T's diagonal
            scratch.transposed[i * width + j] = column[i] if i >= width else -column[i]


@inline
def _gather_square(panels: Panels, panel_of: Pointer, p: int, Z: Pointer, scratch: _Scratch) -> None:
    """Copy Z[R, R] out of the ancestors of panel p, a column of blocks at a time."""
    low = below_square(panels, p)
    end = panels.row_start[p + 1]
    base = begin(panels.level, low)
    side = begin(panels.level, end) - base
    ancestor = -1
    for a in range(low, end):
        if panel_of[panels.rows[a]] != ancestor:
            ancestor = panel_of[panels.rows[a]]
            q = panels.row_start[ancestor]
            for b in range(a, end):
                q = _find(panels.rows, q, panels.row_start[ancestor + 1], panels.rows[b])
                scratch.where[b - low] = depth_of(panels, ancestor, q)
        stride = extent(panels, ancestor).height
        for c in range(length(panels.level, a)):
            column = at(Z, panels.start[ancestor] + (scratch.where[a - low] + c) * stride)
            j = begin(panels.level, a) - base + c
            for b in range(a, end):
                source = at(column, scratch.where[b - low])
                i = begin(panels.level, b) - base
                for k in range(c if a == b else 0, length(panels.level, b)):
                    value = source[k]
                    scratch.square[j * side + i + k] = value
                    scratch.square[(i + k) * side + j] = value


@inline
def _find(values: Pointer, low: int, high: int, value: int) -> int:
    """The place of a value in a sorted range."""
    while values[low] != value:
        middle = (low + high) >> 1
        if values[middle] <= value:
            low = middle
        else:
            high = middle
    return low
