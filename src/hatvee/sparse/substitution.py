"""Solves with the factor, a column of blocks at a time. The vectors stay in the caller's order.

On the way forward, a panel is subtracted at once from the rows within its task, and the other tasks collect the rest.
Each row still gets its terms in the order of the panels, so the result does not depend on the number of threads.

A column of blocks is read as several short streams, which processors foresee badly, so the next is prefetched.
"""

from __future__ import annotations

import math

import numpy as np

from hatvee import threads
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import AHEAD, at, claim, prefetch, publish, short_loop, wait_for
from hatvee.native.kernels.product import add_block_times, add_transpose_times, padded
from hatvee.native.kernels.simd import add_scaled_rows, scaled_copy
from hatvee.native.kernels.sizes import Starts, begin, length, registers, unrolled
from hatvee.sparse.layout import Entries, Layout, Panels, extent, part

NUMBERS_PER_THREAD = 7e5  # t threads are worth waking for a factor of t² times so many numbers


def solve(layout: Layout, L: np.ndarray, b: np.ndarray) -> np.ndarray:
    """L⁻ᵀL⁻¹b, for b (size, k)."""
    x, analysis = padded(b), layout.analysis
    shares = analysis.tasks(threads.count(most=int(math.sqrt(len(L) / NUMBERS_PER_THREAD))))
    sizes = len(shares[0]), analysis.panels, layout.entries, layout.panels, layout.piece(b.shape[1])
    shared = *sizes, analysis.parent, np.zeros(4 * analysis.panels, np.int8), L, x
    # A thread's own subtrees come last in the next one's list, which it therefore takes on the way back.
    _solve.side_by_side((*shared, *lists) for lists in zip(shares, shares[1:] + shares[:1], strict=True))
    return x[: b.size].reshape(b.shape)


@kernel
def _solve(count: int, panels: int, e: Entries, s: Panels, *arrays: Pointer | Starts) -> None:
    vectors, parent, taken, L, x, tasks, back = arrays
    done, taken_back, done_back = at(taken, panels), at(taken, 2 * panels), at(taken, 3 * panels)  # a flag a panel
    k = length(vectors, 0)
    for task in range(count):
        low, high = tasks[2 * task], tasks[2 * task + 1]
        if claim(at(taken, low)):
            for p in range(low, high if low else 0):  # nothing comes before the first task
                _collect(e, s, L, p, low, done, k, x)
            for p in range(low, high):
                end = _rows_before(s, p, s.first[high])
                for q in range(s.row_start[p], _below(s, p)):
                    _forward(e, s, L, p, q, end, k, x)
                publish(at(done, p))
    for task in range(count - 1, -1, -1):
        low, high = back[2 * task], back[2 * task + 1]
        if claim(at(taken_back, low)):
            for p in range(high - 1, low - 1, -1):
                wait_for(at(done, p))
                if parent[p] < panels:
                    wait_for(at(done_back, parent[p]))
                for q in range(_below(s, p) - 1, s.row_start[p] - 1, -1):
                    _backward(e, s, L, p, q, k, x)
                publish(at(done_back, p))


@inline
def _collect(e: Entries, s: Panels, L: Pointer, target: int, low: int, done: Pointer, k: int, x: Pointer) -> None:
    """Take from a panel's rows of x the part of the panels before `low`, which belong to other tasks."""
    for update in range(s.update_start[target], s.update_start[target + 1]):
        p = s.update_source[update]
        if p >= low:
            break
        wait_for(at(done, p))
        end = _rows_before(s, p, s.first[target + 1])
        for q in range(s.row_start[p], _below(s, p)):
            _subtract(e, s, L, p, q, s.update_row[update], end, k, part(e, x, k, s.rows[q]), x)


@inline
def _forward(e: Entries, s: Panels, L: Pointer, p: int, q: int, end: int, k: int, x: Pointer) -> None:
    """Solve for the block `rows[q]` of panel p, and take its part from the later ones before `end`."""
    column, top, height = _column(s, L, p, q)
    n, T, home = length(s.level, q), at(column, begin(s.level, q)), part(e, x, k, s.rows[q])
    own = registers(n, k, home)
    _copy(n, k, home, own)
    prefetch(at(column, top + n * (height - top + begin(s.level, q)) + AHEAD), n * n)
    for j in range(n):
        _substitute(n, k, j, 0, j, at(T, j), height, T[j * height + j], own)
    _copy(n, k, own, home)
    _subtract(e, s, L, p, q, q + 1, end, k, own, x)


@inline
def _subtract(
    e: Entries, s: Panels, L: Pointer, p: int, q: int, low: int, end: int, k: int, own: Pointer, x: Pointer
) -> None:
    """Take the part of the solved block `rows[q]`, which is `own`, from the blocks `rows[low:end]`."""
    column, top, height = _column(s, L, p, q)
    n = length(s.level, q)
    later = at(column, top + n * (height - top) + AHEAD)  # as much is fetched as is read
    for b in range(low, end):
        short_loop()
        block = at(column, begin(s.level, b))
        prefetch(at(later, n * begin(s.level, b)), n * length(s.level, b))
        add_block_times(k, length(s.level, b), n, -1.0, block, height, own, part(e, x, k, s.rows[b]))


@inline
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


@inline
def _below(s: Panels, p: int) -> int:
    """Where the rows of panel p begin that are not its own columns."""
    return s.row_start[p] + s.first[p + 1] - s.first[p]


@inline
def _rows_before(s: Panels, p: int, block: int) -> int:
    """Where those rows of panel p end that come before this later block."""
    end = s.row_start[p + 1]
    while s.rows[end - 1] >= block:
        end -= 1
    return end


@inline
def _column(s: Panels, L: Pointer, p: int, q: int) -> tuple[Pointer, int, int]:
    """The column of panel p that `rows[q]` heads, as an address to which levels are added, its top level and height."""
    top, height = begin(s.level, s.row_start[p]), extent(s, p)[2]
    return at(L, s.start[p] + (begin(s.level, q) - top) * height - top), top, height


@inline
def _substitute(n: int, k: int, j: int, low: int, high: int, T: Pointer, stride: int, scale: float, x: Pointer) -> None:
    """Row j of x less the solved rows low:high times T's numbers, and scaled."""
    for c in range(k):
        value = x[j * k + c]
        for i in range(n):
            if low <= i < high:
                value -= T[i * stride] * x[i * k + c]
        x[j * k + c] = value * scale


@inline
def _copy(n: int, k: int, source: Pointer, target: Pointer) -> None:
    for i in range(n):
        if k == 1:
            target[i] = source[i]
        else:
            scaled_copy(k, 1.0, at(source, i * k), at(target, i * k))
