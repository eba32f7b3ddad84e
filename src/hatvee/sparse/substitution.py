"""Solves with the factor, a column of blocks at a time. The vectors stay in the caller's order.

On the way forward, a panel is subtracted at once from the rows within its task, and the other tasks collect the rest.
Each row still gets its terms in the order of the panels, so the result does not depend on the number of threads.

A column of blocks is read as several short streams, which processors foresee badly, so the next is prefetched.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee import threads
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import AHEAD, at, claim, prefetch, publish, short_loop, wait_for
from hatvee.native.kernels.product import add_block_times, add_transpose_times, padded
from hatvee.native.kernels.simd import add_scaled_rows, dot, scaled_copy
from hatvee.native.kernels.sizes import Cases, Starts, begin, by_case, length, registers, unrolled
from hatvee.sparse.layout import Entries, Layout, Panels, below_square, block_rows, depth_of, extent

NUMBERS_PER_THREAD = 7e5  # t threads are worth waking for a factor of t² times so many numbers


class _Factor(NamedTuple):
    entries: Entries
    panels: Panels
    L: Pointer
    parent: Pointer  # of each panel
    panel_count: int
    cases: Cases


class _Sweep(NamedTuple):
    """One pass over the panels, as one thread sees it."""

    tasks: Pointer
    task_count: int
    taken: Pointer  # a flag for each task, at its first panel
    done: Pointer  # a flag for each panel


class _Vectors(NamedTuple):
    """The k right-hand sides (size, k), which become the solutions."""

    x: Pointer
    k: int


class _Column(NamedTuple):
    """The column of a panel that one of its own blocks heads."""

    values: Pointer  # an address to which levels are added
    width: int
    top: int  # the level of the panel's first row
    height: int  # of the panel


def solve(layout: Layout, L: np.ndarray, b: np.ndarray) -> np.ndarray:
    """L⁻ᵀL⁻¹b, for b (size, k)."""
    analysis = layout.analysis
    x = padded(b)
    cases = layout.cases_for(b.shape[1])
    factor = _Factor(layout.entries, layout.panels, L, analysis.parent, analysis.panels, cases)  # type: ignore[arg-type]
    shares = analysis.tasks(threads.count(most=int(math.sqrt(len(L) / NUMBERS_PER_THREAD))))
    taken, done, taken_back, done_back = [np.zeros(analysis.panels, np.int8) for _ in range(4)]
    calls = []
    for worker, tasks in enumerate(shares):
        # A thread's own subtrees come last in the next one's list, which it therefore takes on the way back.
        forward = _Sweep(tasks, len(tasks), taken, done)
        backward = _Sweep(shares[(worker + 1) % len(shares)], len(tasks), taken_back, done_back)
        calls.append((factor, forward, backward, layout.piece(b.shape[1]), x))
    _solve.side_by_side(calls)
    return x[: b.size].reshape(b.shape)


@kernel
def _solve(factor: _Factor, forward: _Sweep, backward: _Sweep, columns: Starts, x: Pointer) -> None:
    panels = factor.panels
    vectors = _Vectors(x, length(columns, 0))
    for task in range(forward.task_count):
        low = forward.tasks[2 * task]
        high = forward.tasks[2 * task + 1]
        if claim(at(forward.taken, low)):
            if low > 0:  # nothing comes before the first task
                for p in range(low, high):
                    _collect(factor, p, low, forward.done, vectors)
            for p in range(low, high):
                end = _rows_before(panels, p, panels.first[high])
                for q in range(panels.row_start[p], below_square(panels, p)):
                    by_case(factor.cases, length(panels.level, q), _forward, factor, p, q, end, vectors)
                publish(at(forward.done, p))

    for task in range(backward.task_count - 1, -1, -1):
        low = backward.tasks[2 * task]
        high = backward.tasks[2 * task + 1]
        if claim(at(backward.taken, low)):
            for p in range(high - 1, low - 1, -1):
                wait_for(at(forward.done, p))
                if factor.parent[p] < factor.panel_count:
                    wait_for(at(backward.done, factor.parent[p]))
                for q in range(below_square(panels, p) - 1, panels.row_start[p] - 1, -1):
                    by_case(factor.cases, length(panels.level, q), _backward, factor, p, q, vectors)
                publish(at(backward.done, p))


@inline
def _collect(factor: _Factor, target: int, low: int, done: Pointer, vectors: _Vectors) -> None:
    """Take from a panel's rows of x the part of the panels before `low`, which belong to other tasks."""
    panels = factor.panels
    for update in range(panels.updates.start[target], panels.updates.start[target + 1]):
        p = panels.updates.source[update]
        if p >= low:
            break
        wait_for(at(done, p))
        end = _rows_before(panels, p, panels.first[target + 1])
        for q in range(panels.row_start[p], below_square(panels, p)):
            width = length(panels.level, q)
            by_case(factor.cases, width, _collect_column, factor, p, q, panels.updates.row[update], end, vectors)


@inline
def _collect_column(n: int, factor: _Factor, p: int, q: int, low: int, end: int, vectors: _Vectors) -> None:
    _subtract(factor, _column(n, factor, p, q), _unknowns(factor, q, vectors), low, end, vectors)


@inline
def _forward(n: int, factor: _Factor, p: int, q: int, end: int, vectors: _Vectors) -> None:
    """Solve for the block `rows[q]` of panel p, of size n, and take its part from the later ones before `end`."""
    column = _column(n, factor, p, q)
    level = begin(factor.panels.level, q)
    T = at(column.values, level)
    home = _unknowns(factor, q, vectors)
    own = _Vectors(registers(n, vectors.k, home), vectors.k)
    _copy(n, vectors.k, home, own.x)
    prefetch(at(_next_column(column), n * level), n * n)
    for j in range(n):
        _substitute(n, j, 0, j, at(T, j), column.height, T[j * column.height + j], own)
    _copy(n, vectors.k, own.x, home)
    _subtract(factor, column, own.x, q + 1, end, vectors)


@inline
def _subtract(factor: _Factor, column: _Column, solved: Pointer, low: int, end: int, vectors: _Vectors) -> None:
    """Take the column times its `solved` unknowns from the blocks `rows[low:end]`."""
    for b in range(low, end):
        short_loop()
        level = begin(factor.panels.level, b)
        own = _Vectors(_unknowns(factor, b, vectors), vectors.k)
        by_case(factor.cases, length(factor.panels.level, b), _subtract_block, column, level, solved, own)


@inline
def _subtract_block(rows: int, column: _Column, level: int, solved: Pointer, own: _Vectors) -> None:
    n = column.width
    prefetch(at(_next_column(column), n * level), n * rows)  # as much is fetched as is read
    add_block_times(own.k, rows, n, -1.0, at(column.values, level), column.height, solved, own.x)


@inline
def _backward(n: int, factor: _Factor, p: int, q: int, vectors: _Vectors) -> None:
    """Take the later blocks' part from `rows[q]`, and solve for it."""
    panels = factor.panels
    column = _column(n, factor, p, q)
    height = column.height
    home = _unknowns(factor, q, vectors)
    own = _Vectors(registers(n, vectors.k, home), vectors.k)
    _copy(n, vectors.k, home, own.x)

    # For one vector and a constant size, the terms of Lᵀx stay in vector lanes, and are added up only at the end.
    in_lanes = vectors.k == 1 and unrolled(n)
    terms = registers(n, n, home)
    if in_lanes:
        for i in range(n * n):
            terms[i] = 0.0
    for b in range(panels.row_start[p + 1] - 1, q, -1):
        short_loop()
        level = begin(panels.level, b)
        solved = _unknowns(factor, b, vectors)
        by_case(factor.cases, length(panels.level, b), _subtract_transposed, column, level, solved, own, terms)
    if in_lanes:
        for j in range(n):
            for i in range(n):
                own.x[j] -= terms[j * n + i]

    T = at(column.values, begin(panels.level, q))
    prefetch(at(_previous_column(column), n * begin(panels.level, q)), n * n)
    for j in range(n - 1, -1, -1):
        _substitute(n, j, j + 1, n, at(T, j * height), 1, T[j * height + j], own)
    _copy(n, vectors.k, own.x, home)


@inline
def _subtract_transposed(
    rows: int, column: _Column, level: int, solved: Pointer, own: _Vectors, terms: Pointer
) -> None:
    """Take one later block's part from a column's unknowns. That of a square block may go to the `terms` instead."""
    n = column.width
    block = at(column.values, level)
    prefetch(at(_previous_column(column), n * level), n * rows)
    if not (own.k == 1 and unrolled(n) and unrolled(rows)):
        add_transpose_times(own.k, rows, n, -1.0, block, column.height, solved, own.x)
    elif rows == n:
        add_scaled_rows(n, n, solved, block, column.height, terms)
    else:
        for j in range(n):
            own.x[j] -= dot(rows, at(block, j * column.height), solved)


@inline
def _substitute(n: int, j: int, low: int, high: int, T: Pointer, stride: int, reciprocal: float, own: _Vectors) -> None:
    """Row j of a block's unknowns, less the solved rows low:high times T's numbers, and divided by the diagonal."""
    x, k = own
    for c in range(k):
        value = x[j * k + c]
        for i in range(n):  # all of the block, so that the loop unrolls
            if low <= i < high:
                value -= T[i * stride] * x[i * k + c]
        x[j * k + c] = value * reciprocal


# Addresses


@inline
def _unknowns(factor: _Factor, q: int, vectors: _Vectors) -> Pointer:
    """The rows of x that belong to the block `rows[q]`."""
    return block_rows(factor.entries, vectors.x, vectors.k, factor.panels.rows[q])


@inline
def _rows_before(panels: Panels, p: int, block: int) -> int:
    """Where those rows of panel p end that come before this later block."""
    end = panels.row_start[p + 1]
    while panels.rows[end - 1] >= block:
        end -= 1
    return end


@inline
def _column(width: int, factor: _Factor, p: int, q: int) -> _Column:
    """The column of panel p that `rows[q]` heads."""
    panels = factor.panels
    top = begin(panels.level, panels.row_start[p])
    height = extent(panels, p).height
    values = at(factor.L, panels.start[p] + depth_of(panels, p, q) * height - top)
    return _Column(values, width, top, height)


@inline
def _next_column(column: _Column) -> Pointer:
    """For prefetching: an address in the memory after the column, to which its width times a level is added."""
    return at(column.values, column.top + column.width * (column.height - column.top) + AHEAD)


@inline
def _previous_column(column: _Column) -> Pointer:
    """The same in the memory before the column."""
    return at(column.values, column.top - column.width * (column.height + column.top) - AHEAD)


@inline
def _copy(n: int, k: int, source: Pointer, target: Pointer) -> None:
    for i in range(n):
        if k == 1:
            target[i] = source[i]
        else:
            scaled_copy(k, 1.0, at(source, i * k), at(target, i * k))
