"""The left-looking supernodal Cholesky factorisation.

Each panel is computed by one thread, from earlier panels in a fixed order, so the result does not depend on
the number of threads. The factor's diagonal is kept as reciprocals. A coordinate is left out by making
its reciprocal and its column zero.

The rounding error of a pivot grows with vᵀ diag(H) v. Forward substitution on random vectors of covariance diag(H)
gives numbers with just that variance. So a factorisation that freezes carries some such *probes* along.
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
from hatvee.native.kernels.sizes import (
    Cases,
    Starts,
    begin,
    by_case,
    by_cases,
    hold,
    length,
    registers,
    run_length,
    unrolled,
)
from hatvee.sparse.interface import NEGLIGIBLE, ROUNDING, Cholesky, Matrix
from hatvee.sparse.inverse import inverse_blocks, inverse_entries
from hatvee.sparse.layout import Entries, Layout, Panels, block_rows, depth_of, extent
from hatvee.sparse.substitution import solve

PROBES = 8
SMALL = 200  # numbers; an update from so few goes block by block
LOOK_AHEAD = 8  # entries of H that are prefetched before they are loaded
OPERATIONS_PER_THREAD = 5e6  # t threads are worth waking for t² times this much work
OPERATIONS_PER_UPDATE = 2e3  # what could be done in the time that it takes to set one up


class _Job(NamedTuple):
    """What all threads of one factorisation share."""

    cases: Cases
    narrow_cases: Cases
    H: Pointer
    last_entry: int  # of H
    diagonal: Pointer  # takes the place of H's own, and is overwritten with the reciprocals of the factor's
    L: Pointer
    freeze: bool
    probes: Pointer  # (size, PROBES), in the order of elimination
    taken: Pointer  # a flag for each task, at its first panel
    done: Pointer  # a flag for each panel
    failed: Pointer  # one flag


class _Scratch(NamedTuple):
    """One thread's own memory."""

    where: Pointer  # for `Target`
    heads: Pointer  # and these two for `_Pieces`
    levels: Pointer
    square: Pointer  # the top of a strip


class Target(NamedTuple):
    """The panel that a thread is computing."""

    values: Pointer
    width: int
    height: int
    where: Pointer  # the row at which each of its blocks begins
    probes: Pointer
    freeze: bool


class _Source(NamedTuple):
    """Some columns of an earlier panel."""

    values: Pointer  # an address to which levels are added
    width: int
    height: int
    probes: Pointer


class _Pieces(NamedTuple):
    """The runs low:high of a source's rows. Run a begins at `levels[a]`, and at the target's block `heads[a]`."""

    heads: Pointer
    levels: Starts
    low: int
    high: int
    cases: Cases  # of their lengths


class SupernodalCholesky(Cholesky):
    """The factor as `Panels`."""

    def __init__(self, matrix: Matrix, layout: Layout) -> None:
        super().__init__(matrix)
        self._layout = layout
        size = matrix.pattern.size
        count = layout.factor_size + PADDING
        memory.require(8 * (count + (PROBES + 4) * size), f"the Cholesky factor of {size:,} unknowns")
        self._values = np.empty(count)

    def _factorize(self, diagonal: np.ndarray, freeze: bool) -> np.ndarray | None:
        layout = self._layout
        analysis = layout.analysis
        job = _Job(
            cases=layout.cases,
            narrow_cases=layout.narrow_cases,
            H=self.matrix.values,
            last_entry=len(analysis.entry_row) - 1,
            diagonal=diagonal,
            L=self._values,
            freeze=freeze,
            probes=np.empty(PROBES * len(diagonal) * freeze + PADDING),
            taken=np.zeros(analysis.panels, np.int8),
            done=np.zeros(analysis.panels, np.int8),
            failed=np.zeros(1, np.int8),
        )
        work = layout.operations + OPERATIONS_PER_UPDATE * len(analysis.updates.row)
        workers = threads.count(most=int(math.sqrt(work / OPERATIONS_PER_THREAD)))
        _factorize.side_by_side(
            (layout.entries, layout.panels, job, tasks, len(tasks), _scratch(len(analysis.order)))
            for tasks in analysis.tasks(workers)
        )
        return None if job.failed[0] else (diagonal == 0).nonzero()[0]

    def _solve(self, b: np.ndarray) -> np.ndarray:
        return solve(self._layout, self._values, b)

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> np.ndarray:
        return inverse_blocks(self._layout, self._values, blocks, size)

    def _inverse_entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return inverse_entries(self._layout, self._values, self.matrix.pattern.sizes, i, j)


def _scratch(blocks: int) -> _Scratch:
    room = np.empty((3, blocks + 1), np.int64)
    return _Scratch(where=room[0], heads=room[1], levels=room[2], square=np.empty(COLUMNS**2))


@kernel
def _factorize(entries: Entries, panels: Panels, job: _Job, tasks: Pointer, count: int, scratch: _Scratch) -> None:
    """Do those of the tasks that no other thread has taken."""
    for task in range(count):
        low = tasks[2 * task]
        if not claim(at(job.taken, low)):
            continue
        for p in range(low, tasks[2 * task + 1]):
            first, width, height = extent(panels, p)
            probes = at(job.probes, PROBES * first)
            target = Target(at(job.L, panels.start[p]), width, height, scratch.where, probes, job.freeze)
            _load(entries, panels, job, p, target)

            for update in range(panels.updates.start[p], panels.updates.start[p + 1]):
                while not observe(at(job.done, panels.updates.source[update])):
                    if observe(job.failed):
                        return
                    give_way()
                _apply_update(panels, job, update, scratch, target)

            for j in range(panels.first[p], panels.first[p + 1]):
                size = length(panels.offset, j)
                diagonal = block_rows(entries, job.diagonal, 1, j)
                if not by_case(job.narrow_cases, size, _finish_block, target, target.where[j], diagonal, scratch):
                    publish(job.failed)
                    return
            publish(at(job.done, p))


@inline
def _load(entries: Entries, panels: Panels, job: _Job, p: int, target: Target) -> None:
    """Set panel p to its columns of H, and draw its probes."""
    for q in range(panels.row_start[p], panels.row_start[p + 1]):
        short_loop()
        target.where[panels.rows[q]] = depth_of(panels, p, q)
    for k in range(target.width * target.height):
        target.values[k] = 0.0

    listed = entries.of_column
    for q in range(listed.start[panels.first[p]], listed.start[panels.first[p + 1]]):
        short_loop()
        entry = listed.items[q]
        later = listed.items[min(q + LOOK_AHEAD, job.last_entry)]
        prefetch(at(job.H, begin(entries.start, later)), length(entries.start, later))
        i = entries.row[entry]
        j = entries.column[entry]
        block = at(job.H, begin(entries.start, entry))
        place = at(target.values, target.where[i] + target.where[j] * target.height)
        by_cases(job.cases, length(panels.offset, i), length(panels.offset, j), _copy, block, place, target.height)

    for j in range(panels.first[p], panels.first[p + 1]):
        diagonal = block_rows(entries, job.diagonal, 1, j)
        left = target.where[j]
        for c in range(length(panels.offset, j)):
            target.values[(left + c) * (target.height + 1)] = diagonal[c]
            if target.freeze:
                draw_probes(begin(panels.offset, j) + c, diagonal[c], at(target.probes, PROBES * (left + c)))


@inline
def _copy(rows: int, columns: int, block: Pointer, place: Pointer, stride: int) -> None:
    for c in range(columns):
        scaled_copy(rows, 1.0, at(block, c * rows), at(place, c * stride))


@inline
def draw_probes(column: int, variance: float, probes: Pointer) -> None:
    """Uniform numbers of this variance: the bytes of a hash of their column."""
    bits = (column + 1) * 0x2545F4914F6CDD1D
    bits = (bits ^ (bits >> 29)) * 0x369DEA0F31A53F85
    bits = (bits ^ (bits >> 32)) * 0x2545F4914F6CDD1D
    scale = math.sqrt(3 * abs(variance)) / 128 if variance < math.inf else 0.0
    spread_bytes(bits ^ (bits >> 32 & 0xFFFFFFFF), scale, probes)


@inline
def _apply_update(panels: Panels, job: _Job, update: int, scratch: _Scratch, target: Target) -> None:
    """Subtract an earlier panel's part: block by block if it is small, else in runs that are contiguous in both."""
    earlier = panels.updates.source[update]
    first, width, height = extent(panels, earlier)
    values = at(job.L, panels.start[earlier] - begin(panels.level, panels.row_start[earlier]))
    source = _Source(values, width, height, at(job.probes, PROBES * first))
    blocks = _Pieces(panels.rows, panels.level, panels.updates.row[update], panels.row_start[earlier + 1], job.cases)

    size = length(panels.offset, panels.first[earlier])
    is_small = (blocks.high - blocks.low) * size * width <= SMALL
    if unrolled(size) and is_small:
        for c in range(0, width, size):
            short_loop()
            _subtract(_Source(at(values, c * height), size, height, at(source.probes, PROBES * c)), blocks, target)
        return
    if len(job.cases) and is_small:
        _subtract(source, blocks, target)
        return

    count = 0
    shift = -1 << 62  # from a row's level in the source to its row in the target
    for q in range(blocks.low, blocks.high):
        short_loop()
        block = panels.rows[q]
        scratch.heads[count] = block
        scratch.levels[count] = begin(panels.level, q)
        previous_shift = shift
        shift = target.where[block] - begin(panels.level, q)
        count += shift != previous_shift or target.where[block] == target.width  # a new run begins
    scratch.levels[count] = begin(panels.level, blocks.high)
    _subtract(source, _Pieces(scratch.heads, scratch.levels, 0, count, cases=()), target)


@inline
def _subtract(source: _Source, pieces: _Pieces, target: Target) -> None:
    """Subtract (piece b)(piece a)ᵀ, for each piece a in the target's columns and each b from a on."""
    for a in range(pieces.low, pieces.high):
        if target.where[pieces.heads[a]] >= target.width:
            break
        by_case(pieces.cases, length(pieces.levels, a), _subtract_columns, a, source, pieces, target)


@inline
def _subtract_columns(columns: int, a: int, source: _Source, pieces: _Pieces, target: Target) -> None:
    """The terms of one piece a, which has this length."""
    depth = source.width
    left = target.where[pieces.heads[a]]
    piece = at(source.values, begin(pieces.levels, a))
    B = registers(columns, depth, piece)
    stride = hold(columns, depth, piece, source.height, B)
    first = a
    if not unrolled(columns) and columns > COLUMNS:  # only the lower triangle of its own square is needed
        first += 1
        for c in range(0, columns, COLUMNS):
            short_loop()
            C = at(target.values, (left + c) * (target.height + 1))
            n = min(columns - c, COLUMNS)
            add_product(columns - c, n, depth, -1.0, at(piece, c), stride, at(B, c), stride, 1, C, target.height)
    for b in range(first, pieces.high):
        short_loop()
        A = at(source.values, begin(pieces.levels, b))
        C = at(target.values, target.where[pieces.heads[b]] + left * target.height)
        rows = length(pieces.levels, b)
        by_case(pieces.cases, rows, add_product, columns, depth, -1.0, A, source.height, B, stride, 1, C, target.height)
    if target.freeze:
        C = at(target.probes, PROBES * left)
        add_product(PROBES, columns, depth, -1.0, source.probes, PROBES, B, stride, 1, C, PROBES)


@inline
def _finish_block(size: int, target: Target, left: int, diagonal: Pointer, scratch: _Scratch) -> bool:
    for c in range(0, size, COLUMNS):
        if not finish_strip(target, left + c, run_length(size, c, COLUMNS), at(diagonal, c), scratch.square):
            return False
    return True


@inline
def finish_strip(target: Target, left: int, n: int, diagonal: Pointer, square: Pointer) -> bool:
    """For n columns: subtract the panel's earlier ones, factor their top square T, and divide the rest by it."""
    height = target.height
    earlier = at(target.values, left)
    corner = at(target.values, left * (height + 1))
    probes = at(target.probes, PROBES * left)
    if left:
        add_product(height - left, n, left, -1.0, earlier, height, earlier, height, 1, corner, height)
        if target.freeze:
            add_product(PROBES, n, left, -1.0, target.probes, PROBES, earlier, height, 1, probes, PROBES)

    T = registers(n, n, square)
    for j in range(n):
        for i in range(n):
            T[j * n + i] = corner[j * height + i]
    for j in range(n):
        pivot = T[j * n + j]
        own_probes = at(probes, PROBES * j)
        variance = 0.0
        if target.freeze:
            for k in range(PROBES):
                variance += own_probes[k] ** 2
        if pivot > NEGLIGIBLE * abs(diagonal[j]) and pivot > ROUNDING / PROBES * variance:
            reciprocal = math.sqrt(pivot) * (1 / pivot)  # the root and the division run side by side
        elif diagonal[j] == math.inf or (target.freeze and pivot > -math.inf):
            reciprocal = 0.0
        else:
            return False
        diagonal[j] = reciprocal
        T[j * n + j] = reciprocal
        corner[j * height + j] = reciprocal
        if target.freeze:
            scaled_copy(PROBES, reciprocal, own_probes, own_probes)

        # These loops run over the whole square, so that they unroll where n is constant.
        for i in range(n):
            if i > j:
                entry = T[j * n + i] * reciprocal
                T[j * n + i] = entry
                corner[j * height + i] = entry
                for k in range(n):
                    if j < k <= i:
                        T[k * n + i] -= entry * T[j * n + k]
                if target.freeze:
                    add_product(PROBES, 1, 1, -1.0, own_probes, 0, at(T, j * n + i), 0, 0, at(probes, PROBES * i), 0)
    divide_strip(height - left - n, n, T, n, at(corner, n), height)
    return True
