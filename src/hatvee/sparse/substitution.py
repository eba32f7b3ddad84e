"""Solves with the factor, a column of blocks at a time. The vectors stay in the caller's order.

A column of blocks is read as several short streams, which processors foresee badly, so the next is prefetched.
"""

from __future__ import annotations

import numpy as np

from hatvee.sparse.layout import Entries, Layout, Panels, extent, part
from hatvee.sparse.native import Pointer, kernel, step
from hatvee.sparse.native.basics import AHEAD, at, prefetch, short_loop
from hatvee.sparse.native.product import add_block_times, add_transpose_times, padded
from hatvee.sparse.native.simd import add_scaled_rows, scaled_copy
from hatvee.sparse.native.sizes import Starts, begin, length, registers, unrolled


def solve(layout: Layout, L: np.ndarray, b: np.ndarray) -> np.ndarray:
    """L⁻ᵀL⁻¹b, for b (size, k)."""
    x = padded(b)
    _solve(layout.analysis.panels, layout.entries, layout.panels, layout.piece(b.shape[1]), L, x)
    return x[: b.size].reshape(b.shape)


@kernel
def _solve(count: int, e: Entries, s: Panels, *arrays: Pointer | Starts) -> None:
    vectors, L, x = arrays
    k = length(vectors, 0)
    for p in range(count):
        for q in range(s.row_start[p], s.row_start[p] + s.first[p + 1] - s.first[p]):
            _forward(e, s, L, p, q, k, x)
    for p in range(count - 1, -1, -1):
        for q in range(s.row_start[p] + s.first[p + 1] - s.first[p] - 1, s.row_start[p] - 1, -1):
            _backward(e, s, L, p, q, k, x)


@step
def _forward(e: Entries, s: Panels, L: Pointer, p: int, q: int, k: int, x: Pointer) -> None:
    """Solve for the block `rows[q]` of panel p, and take its part from the later ones."""
    column, top, height = _column(s, L, p, q)
    n, T, home = length(s.level, q), at(column, begin(s.level, q)), part(e, x, k, s.rows[q])
    own = registers(n, k, home)
    _copy(n, k, home, own)
    later = at(column, top + n * (height - top) + AHEAD)  # as much is fetched as is read
    prefetch(at(later, n * begin(s.level, q)), n * n)
    for j in range(n):
        _substitute(n, k, j, 0, j, at(T, j), height, T[j * height + j], own)
    _copy(n, k, own, home)
    for b in range(q + 1, s.row_start[p + 1]):
        short_loop()
        block = at(column, begin(s.level, b))
        prefetch(at(later, n * begin(s.level, b)), n * length(s.level, b))
        add_block_times(k, length(s.level, b), n, -1.0, block, height, own, part(e, x, k, s.rows[b]))


@step
def _backward(e: Entries, s: Panels, L: Pointer, p: int, q: int, k: int, x: Pointer) -> None:
    """Take the later blocks' part from `rows[q]`, and solve for it."""
    column, top, height = _column(s, L, p, q)
    n, T, home = length(s.level, q), at(column, begin(s.level, q)), part(e, x, k, s.rows[q])
    own = registers(n, k, home)
    _copy(n, k, home, own)
    earlier = at(column, top - n * (height + top) - AHEAD)
    terms, lanes = registers(n, n, home), k == 1 and unrolled(n)  # the lanes of Lᵀx are added up only at the end
    for i in range(n * n if lanes else 0):
        terms[i] = 0.0
    for b in range(s.row_start[p + 1] - 1, q, -1):
        short_loop()
        block = at(column, begin(s.level, b))
        prefetch(at(earlier, n * begin(s.level, b)), n * length(s.level, b))
        if lanes:
            add_scaled_rows(n, n, part(e, x, k, s.rows[b]), block, height, terms)
        else:
            add_transpose_times(k, length(s.level, b), n, -1.0, block, height, part(e, x, k, s.rows[b]), own)
    for j in range(n if lanes else 0):
        for i in range(n):
            own[j] -= terms[j * n + i]
    prefetch(at(earlier, n * begin(s.level, q)), n * n)
    for j in range(n - 1, -1, -1):
        _substitute(n, k, j, j + 1, n, at(T, j * height), 1, T[j * height + j], own)
    _copy(n, k, own, home)


@step
def _column(s: Panels, L: Pointer, p: int, q: int) -> tuple[Pointer, int, int]:
    """The column of panel p that `rows[q]` heads, as an address to which levels are added, its top level and height."""
    top, height = begin(s.level, s.row_start[p]), extent(s, p)[2]
    return at(L, s.start[p] + (begin(s.level, q) - top) * height - top), top, height


@step
def _substitute(n: int, k: int, j: int, low: int, high: int, T: Pointer, stride: int, scale: float, x: Pointer) -> None:
    """Row j of x less the solved rows low:high times T's numbers, and scaled."""
    for c in range(k):
        value = x[j * k + c]
        for i in range(n):
            if low <= i < high:
                value -= T[i * stride] * x[i * k + c]
        x[j * k + c] = value * scale


@step
def _copy(n: int, k: int, source: Pointer, target: Pointer) -> None:
    for i in range(n):
        if k == 1:
            target[i] = source[i]
        else:
            scaled_copy(k, 1.0, at(source, i * k), at(target, i * k))
