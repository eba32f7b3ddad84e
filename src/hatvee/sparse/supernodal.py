"""The left-looking supernodal Cholesky factorisation.

Each panel is computed by one thread, from earlier panels in a fixed order, so the result does not depend on
the number of threads. The factor's diagonal is kept as reciprocals. A coordinate is left out by making
its reciprocal and its column zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee import memory, threads
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import PADDING, at, claim, give_way, observe, prefetch, publish, short_loop
from hatvee.native.kernels.product import add_product
from hatvee.native.kernels.simd import COLUMNS, divide_strip, scaled_copy, spread_bytes
from hatvee.native.kernels.sizes import Starts, begin, hold, length, registers, run_length, unrolled
from hatvee.sparse.interface import NEGLIGIBLE, ROUNDING, Cholesky, Matrix
from hatvee.sparse.inverse import inverse_blocks, inverse_entries
from hatvee.sparse.layout import Entries, Layout, Panels, extent, part
from hatvee.sparse.substitution import solve

# The rounding error of a pivot grows with vᵀ diag(H) v. Forward substitution on random vectors of covariance
# diag(H) gives numbers with just that variance, so freezing carries some such probes along.
PROBES = 8
SMALL = 200  # numbers; an update from so few goes block by block
OPERATIONS_PER_THREAD = 5e6  # t threads are worth waking for t² times this much work
OPERATIONS_PER_UPDATE = 2e3  # what could be done in the time that it takes to set one up


class _Target(NamedTuple):
    """The panel that a thread is computing."""

    values: Pointer
    width: int
    height: int
    where: Pointer  # the row at which each of its blocks begins
    probes: Pointer
    freeze: bool


class SupernodalCholesky(Cholesky):
    """The factor as `Panels`."""

    def __init__(self, matrix: Matrix, layout: Layout) -> None:
        super().__init__(matrix)
        self._layout, size = layout, matrix.pattern.size
        count = self._layout.factor_size + PADDING
        memory.require(8 * (count + (PROBES + 4) * size), f"the Cholesky factor of {size:,} unknowns")
        self._values = np.empty(count)

    def _factorize(self, diagonal: np.ndarray, freeze: bool) -> np.ndarray | None:
        layout, analysis = self._layout, self._layout.analysis
        work = layout.operations + OPERATIONS_PER_UPDATE * len(analysis.update_row)
        workers = threads.count(most=int(math.sqrt(work / OPERATIONS_PER_THREAD)))
        blocks, flags, failed = len(analysis.rank), np.zeros((2, analysis.panels), np.int8), np.zeros(1, np.int8)
        probes = np.empty(PROBES * len(diagonal) * freeze + PADDING)
        shared = layout.entries, layout.panels, *flags, failed, self.matrix.values, diagonal, self._values, probes
        _factorize.side_by_side(
            (len(tasks), blocks, freeze, *shared, tasks, *np.empty((3, blocks + 1), np.int64), np.empty(COLUMNS**2))
            for tasks in analysis.tasks(workers)
        )
        return None if failed[0] else (diagonal == 0).nonzero()[0]

    def _solve(self, b: np.ndarray) -> np.ndarray:
        return solve(self._layout, self._values, b)

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> np.ndarray:
        return inverse_blocks(self._layout, self._values, blocks, size)

    def _inverse_entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return inverse_entries(self._layout, self._values, self.matrix.pattern.sizes, i, j)


@kernel
def _factorize(count: int, blocks: int, freeze: bool, e: Entries, s: Panels, *arrays: Pointer) -> None:
    """Do the tasks that are not yet taken, and overwrite `diagonal` with the reciprocals of the factor's."""
    taken, done, failed, H, diagonal, L, probes, tasks, where, heads, levels, square = arrays
    for task in range(count):
        low, high = tasks[2 * task], tasks[2 * task + 1]
        if not claim(at(taken, low)):
            continue
        for p in range(low, high):
            first, width, height = extent(s, p)
            target = _Target(at(L, s.start[p]), width, height, where, at(probes, PROBES * first), freeze)
            _load(e, s, blocks, p, H, diagonal, target)
            for update in range(s.update_start[p], s.update_start[p + 1]):
                while not observe(at(done, s.update_source[update])):
                    if observe(failed):
                        return
                    give_way()
                _update(s, L, probes, update, heads, levels, target)
            for j in range(s.first[p], s.first[p + 1]):
                size, own = length(s.offset, j), part(e, diagonal, 1, j)
                for c in range(0, size, COLUMNS):
                    if not _finish(target, where[j] + c, run_length(size, c, COLUMNS), at(own, c), square):
                        publish(failed)
                        return
            publish(at(done, p))


@inline
def _load(e: Entries, s: Panels, blocks: int, p: int, H: Pointer, diagonal: Pointer, t: _Target) -> None:
    """Set panel p to its columns of H, and draw its probes."""
    for q in range(s.row_start[p], s.row_start[p + 1]):
        short_loop()
        t.where[s.rows[q]] = begin(s.level, q) - begin(s.level, s.row_start[p])
    for k in range(t.width * t.height):
        t.values[k] = 0.0
    last = e.column_start[blocks] - 1
    for q in range(e.column_start[s.first[p]], e.column_start[s.first[p + 1]]):
        short_loop()
        entry, later = e.column_entries[q], e.column_entries[q + 8 if q + 8 < last else last]
        prefetch(at(H, begin(e.start, later)), length(e.start, later))
        i, j = e.row[entry], e.column[entry]
        block, place = at(H, begin(e.start, entry)), at(t.values, t.where[i] + t.where[j] * t.height)
        rows = length(s.offset, i)
        for c in range(length(s.offset, j)):
            scaled_copy(rows, 1.0, at(block, c * rows), at(place, c * t.height))
    for j in range(s.first[p], s.first[p + 1]):
        own, left = part(e, diagonal, 1, j), t.where[j]
        for c in range(length(s.offset, j)):
            t.values[(left + c) * (t.height + 1)] = own[c]
            if t.freeze:
                _draw_probes(begin(s.offset, j) + c, own[c], at(t.probes, PROBES * (left + c)))


@inline
def _draw_probes(place: int, variance: float, probes: Pointer) -> None:
    """Uniform numbers: the bytes of a hash of their place."""
    bits = (place + 1) * 0x2545F4914F6CDD1D
    bits = (bits ^ (bits >> 29)) * 0x369DEA0F31A53F85
    bits = (bits ^ (bits >> 32)) * 0x2545F4914F6CDD1D
    scale = math.sqrt(3 * abs(variance)) / 128 if variance < math.inf else 0.0
    spread_bytes(bits ^ (bits >> 32 & 0xFFFFFFFF), scale, probes)


@inline
def _update(s: Panels, L: Pointer, probes: Pointer, update: int, heads: Pointer, levels: Pointer, t: _Target) -> None:
    """Subtract an earlier panel's part: block by block if it is small, else in runs that are contiguous in both."""
    earlier = s.update_source[update]
    first, depth, stride = extent(s, earlier)
    low, high, size = s.update_row[update], s.row_start[earlier + 1], length(s.offset, s.first[earlier])
    source, below = at(L, s.start[earlier] - begin(s.level, s.row_start[earlier])), at(probes, PROBES * first)
    if unrolled(size) and (high - low) * size * depth <= SMALL:
        for c in range(0, depth, size):
            short_loop()
            _subtract(s.rows, s.level, low, high, at(source, c * stride), size, stride, at(below, PROBES * c), t)
    else:
        count, gap = 0, -1 << 62
        for q in range(low, high):
            short_loop()
            heads[count], levels[count] = s.rows[q], begin(s.level, q)
            previous, gap = gap, t.where[s.rows[q]] - begin(s.level, q)
            count += gap != previous or t.where[s.rows[q]] == t.width
        levels[count] = begin(s.level, high)
        _subtract(heads, levels, 0, count, source, depth, stride, below, t)


@inline
def _subtract(
    heads: Pointer,
    levels: Starts,
    low: int,
    high: int,
    source: Pointer,
    depth: int,
    stride: int,
    probes: Pointer,
    t: _Target,
) -> None:
    """The products of the source's pieces low:high. Piece a goes to the target's rows from block `heads[a]` on."""
    for a in range(low, high):
        left, columns, piece = t.where[heads[a]], length(levels, a), at(source, begin(levels, a))
        if left >= t.width:
            break
        B = registers(columns, depth, piece)
        down = hold(columns, depth, piece, stride, B)
        for b in range(a, high):
            short_loop()
            A, C = at(source, begin(levels, b)), at(t.values, t.where[heads[b]] + left * t.height)
            add_product(length(levels, b), columns, depth, -1.0, A, stride, B, down, 1, C, t.height)
        if t.freeze:
            C = at(t.probes, PROBES * left)
            add_product(PROBES, columns, depth, -1.0, probes, PROBES, B, down, 1, C, PROBES)


@inline
def _finish(t: _Target, left: int, n: int, diagonal: Pointer, square: Pointer) -> bool:
    """A strip of n columns: subtract the panel's earlier ones, factor its top square, and divide the rest."""
    A, corner, probe = at(t.values, left), at(t.values, left * (t.height + 1)), at(t.probes, PROBES * left)
    if left:
        add_product(t.height - left, n, left, -1.0, A, t.height, A, t.height, 1, corner, t.height)
        if t.freeze:
            add_product(PROBES, n, left, -1.0, t.probes, PROBES, A, t.height, 1, probe, PROBES)
    T = registers(n, n, square)
    for j in range(n):
        for i in range(n):
            T[j * n + i] = corner[j * t.height + i]
    for j in range(n):
        pivot, variance, own = T[j * n + j], 0.0, at(probe, PROBES * j)
        if t.freeze:
            for k in range(PROBES):
                variance += own[k] ** 2
        if pivot > NEGLIGIBLE * abs(diagonal[j]) and pivot > ROUNDING / PROBES * variance:
            scale = math.sqrt(pivot) * (1 / pivot)
        elif diagonal[j] == math.inf or (t.freeze and pivot > -math.inf):
            scale = 0.0
        else:
            return False
        diagonal[j] = T[j * n + j] = corner[j * t.height + j] = scale
        if t.freeze:
            scaled_copy(PROBES, scale, own, own)
        for i in range(n):
            if i > j:
                T[j * n + i] = corner[j * t.height + i] = factor = T[j * n + i] * scale
                for k in range(n):
                    if j < k <= i:
                        T[k * n + i] -= factor * T[j * n + k]
                if t.freeze:
                    add_product(PROBES, 1, 1, -1.0, own, 0, at(T, j * n + i), 0, 0, at(probe, PROBES * i), 0)
    divide_strip(t.height - left - n, n, T, n, at(corner, n), t.height)
    return True
