"""Selected inversion: the entries of Z = H⁻¹ where the factor has entries, by Takahashi's recurrence.

For a panel with top square T and lower part B, on the rows R, and with U = B T⁻¹:

    Z[R, own] = -Z[R, R] U        Z[own, own] = T⁻ᵀ T⁻¹ - Uᵀ Z[R, own]

Z[R, R] lies within the panel's ancestors, so the panels are visited from the last to the first.
"""

from __future__ import annotations

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import PADDING, at
from hatvee.native.kernels.product import add_product
from hatvee.native.kernels.sizes import begin, begins, length, running, spans
from hatvee.sparse.layout import Layout, Panels, extent


def inverse_blocks(layout: Layout, L: np.ndarray, blocks: np.ndarray, size: int) -> np.ndarray:
    """The diagonal blocks of Z for the caller's `blocks`, which all have this size."""
    s, rank = layout.panels.values, layout.analysis.rank[blocks]
    panel = layout.analysis.panel_of[rank]
    Z = _selected(layout, L, panel, spare=4 * len(blocks) * size**2)
    height = spans(s.level, s.row_start)[panel, None, None]
    corner = (begins(s.offset, rank) - begins(s.offset, s.first[panel]))[:, None, None]
    i, j = np.indices((size, size))
    return Z[s.start[panel, None, None] + (corner + np.minimum(i, j)) * height + corner + np.maximum(i, j)]


def inverse_entries(layout: Layout, L: np.ndarray, sizes: np.ndarray, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Z[i, j] for the caller's coordinates, and NaN where the factor has no entry."""
    analysis, s, n = layout.analysis, layout.panels.values, len(sizes)
    rank = analysis.rank.astype(np.int64).repeat(sizes)
    inside = np.arange(len(rank)) - running(sizes)[:-1].repeat(sizes)
    place, panel = begins(s.offset, rank) + inside, analysis.panel_of[rank].astype(np.int64)
    Z = _selected(layout, L, panel, spare=12 * np.broadcast(i, j).size)

    column, row = np.where(place[i] < place[j], i, j), np.where(place[i] < place[j], j, i)
    stored = n * np.arange(analysis.panels).repeat(np.diff(s.row_start)) + s.rows  # rises
    wanted = (n * panel)[column] + rank[row]
    q = stored.searchsorted(wanted)
    across = (place - begins(s.offset, s.first[panel])) * spans(s.level, s.row_start)[panel]
    top = s.start[panel] + across - begins(s.level, s.row_start[panel])  # of each coordinate's column
    return np.where(stored[q] == wanted, Z.take(top[column] + begins(s.level, q) + inside[row], mode="clip"), np.nan)


def _selected(layout: Layout, L: np.ndarray, panels: np.ndarray, spare: int) -> np.ndarray:
    """Z, laid out as L, for these panels at least. There must be room for `spare` numbers beside it."""
    analysis, s = layout.analysis, layout.panels.values
    tallest, widest = int(spans(s.level, s.row_start).max()), int(spans(s.offset, s.first).max())
    needed = len(L) + tallest * (tallest + 2 * widest) + spare
    memory.require(8 * needed, f"the covariance of {begins(s.offset, len(analysis.rank)):,} unknowns")
    wanted = np.zeros(analysis.panels + 1, np.int64)
    wanted[panels] = 1
    Z, square = np.zeros(len(L)), np.zeros(tallest**2 + PADDING)
    strips = np.zeros((2, tallest * widest + PADDING))
    tree = analysis.parent, analysis.panel_of, wanted, np.empty(len(analysis.rank), np.int64)
    _invert(analysis.panels, layout.panels, *tree, L, Z, square, *strips)
    return Z


@kernel
def _invert(count: int, s: Panels, *arrays: Pointer) -> None:
    """Fill the zeros of Z, which is laid out as L, for the wanted panels and their ancestors."""
    parent, panel_of, wanted, where, L, Z, square, V, transposed = arrays
    for p in range(count):
        wanted[parent[p]] |= wanted[p]
    for p in range(count - 1, -1, -1):
        if not wanted[p]:
            continue
        _, width, height = extent(s, p)
        base, end = begin(s.level, s.row_start[p]) + width, s.row_start[p + 1]
        panel, result, below = at(L, s.start[p]), at(Z, s.start[p]), height - width

        # V = [I; B] T⁻¹ = [T⁻¹; U], from its last column to its first.
        for j in range(width - 1, -1, -1):
            column = at(V, j * height)
            for i in range(height):
                column[i] = panel[j * height + i] if i >= width else 1.0 if i == j else 0.0
            later = at(panel, j * height + j + 1)
            add_product(height, 1, width - 1 - j, -1.0, at(column, height), height, later, 1, 0, column, 0)
            for i in range(height):
                column[i] *= panel[j * height + j]
                transposed[i * width + j] = column[i] if i >= width else -column[i]

        # Gather Z[R, R], a column of blocks at a time.
        ancestor = -1
        for a in range(s.row_start[p] + s.first[p + 1] - s.first[p], end):
            if panel_of[s.rows[a]] != ancestor:
                ancestor = panel_of[s.rows[a]]
                q = s.row_start[ancestor]
                for b in range(a, end):
                    q = _find(s.rows, q, s.row_start[ancestor + 1], s.rows[b])
                    where[b - s.row_start[p]] = begin(s.level, q) - begin(s.level, s.row_start[ancestor])
            stride = extent(s, ancestor)[2]
            for c in range(length(s.level, a)):
                source = at(Z, s.start[ancestor] + (where[a - s.row_start[p]] + c) * stride)
                j = begin(s.level, a) - base + c
                for b in range(a, end):
                    part, i = at(source, where[b - s.row_start[p]]), begin(s.level, b) - base
                    for k in range(c if a == b else 0, length(s.level, b)):
                        square[j * below + i + k] = square[(i + k) * below + j] = part[k]

        lower = at(result, width)
        add_product(below, width, below, -1.0, square, below, at(V, width), 1, height, lower, height)
        add_product(width, width, width, -1.0, transposed, width, V, 1, height, result, height)
        add_product(width, width, below, -1.0, at(transposed, width * width), width, lower, 1, height, result, height)


@inline
def _find(values: Pointer, low: int, high: int, value: int) -> int:
    """The place of a value in a sorted range."""
    while values[low] != value:
        middle = (low + high) >> 1
        low, high = (middle, high) if values[middle] <= value else (low, middle)
    return low
