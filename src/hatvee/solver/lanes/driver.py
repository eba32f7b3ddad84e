"""The native loop that takes parts through their turns, a vector of them at a time.

The loop is compiled once, and calls the formulas of a family by their addresses. No lane depends on another, so a
part gives the same bits whatever it shares a vector or a thread with.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hatvee import threads
from hatvee.groups import Array
from hatvee.lazy import lazy
from hatvee.native import abi
from hatvee.native.kernels import Flat, Pointer, inline, kernel
from hatvee.native.kernels.addresses import call
from hatvee.native.kernels.basics import address_of, at, short_loop
from hatvee.native.kernels.simd import LANES
from hatvee.native.lines.planes import Code, Column, compile_gather, compile_update
from hatvee.runtime import Formula
from hatvee.runtime.program import contiguous
from hatvee.runtime.unrolling import straight_line
from hatvee.solver.lanes import iteration
from hatvee.solver.lanes.families import MOST_NUMBERS, Bundle, Family
from hatvee.solver.lanes.state import BEND, RUNNING, Layout, State
from hatvee.solver.lanes.sums import RowSums
from hatvee.solver.space import Values

CHUNK = 64  # parts whose costs are summed together, so that the history does not depend on the threads
THREAD_WORK = 2**13  # rows that repay waking a thread
LONGEST_CALL = 2**20  # rows, so that Ctrl-C is soon noticed
ONLY_SUMS = -1  # a limit of iterations, at which a part's rows are summed at its point and no more


def turn_formula(layout: Layout, function: Callable[[Layout, State], State]) -> Formula:
    """One of the functions of `iteration`, from a flat state to a flat state."""

    def on_flat(flat: Array) -> Array:
        return np.concatenate([np.ravel(1.0 * field) for field in function(layout, layout.unpack(flat))])

    return Formula(on_flat, (layout.width,), name=function.__name__)


class Driver:
    """Runs the parts of one family. Their `records` are states by columns, which may end after any field."""

    def __init__(self, family: Family, values: Values, tolerance: float):
        self._family = family
        self._tolerance = tolerance
        self._arrays: list[np.ndarray] = []  # whose addresses are in the tables
        self._tables = [self._table(bundle, values) for bundle in family.bundles]
        self._codes = [_code_of(bundle) for bundle in family.bundles]
        self._longest = [min(bundle.members.most, MOST_NUMBERS // bundle.sums.row_size) for bundle in family.bundles]
        self._rows: dict[bool, Flat] = {}

    def advance(self, parts: np.ndarray, records: np.ndarray, smooth: bool, iterations: range) -> np.ndarray:
        """Take the parts through these `iterations`, and give the summed costs of those that each has reached.

        Smooth steps set out from the head of a record. The full method goes on from a whole one.
        """
        reached = np.zeros((len(iterations), -(-len(parts) // CHUNK)))
        self._run(parts, records, smooth, iterations.start, iterations.stop - 1, reached)
        last = int(records[_ITERATIONS, records[_ITERATIONS].argmax()])
        return reached[: max(last + 1 - iterations.start, 0)].sum(axis=1)

    def sum_rows(self, parts: np.ndarray, points: np.ndarray) -> State:
        """States whose trial is at these points (P, K, ...), K for each part."""
        layout = self._family.layout
        count, samples, size = points.shape
        records = np.zeros((layout.smooth_width, count * samples))
        records[layout.fields.point] = points.reshape(-1, size).T
        self._run(parts.repeat(samples), records, True, 0, ONLY_SUMS, np.zeros((0, 0)))
        return layout.unpack(records.T.reshape(count, samples, -1))

    def _run(
        self, parts: np.ndarray, records: np.ndarray, smooth: bool, first: int, limit: int, reached: np.ndarray
    ) -> None:
        layout = self._family.layout
        if smooth not in self._rows:
            self._rows[smooth] = Flat(self._describe_rows(smooth))
        method = _method_of(layout, smooth)
        job = _Job(parts, len(parts), records, len(records), self._tolerance, first, limit, reached)
        planes = (
            layout.width + 2 + sum(code.sums.row_size * n for code, n in zip(self._codes, self._longest, strict=True))
        )

        def run_piece(begin: int, end: int) -> None:
            memory = np.empty(planes * LANES)
            integers = np.empty((max(self._longest) + 2) * LANES + len(self._codes), np.int64)
            _run(method.flat, self._rows[smooth], job, begin, end, memory, integers)

        work = len(parts) * (sum(self._longest) + 1)
        chunks = -(-len(parts) // CHUNK)
        pieces = min(max(threads.count(most=work // THREAD_WORK), work // LONGEST_CALL), chunks)
        ends = [min(CHUNK * (chunks * k // pieces), len(parts)) for k in range(pieces + 1)]
        threads.run([partial(run_piece, *piece) for piece in pairwise(ends)])

    def _table(self, bundle: Bundle, values: Values) -> list[int]:
        """The addresses and strides that `gather` takes."""
        rows = bundle.rows
        columns = []
        for slot in bundle.sums.fixed_slots:
            params = values[rows.manifolds[slot]]
            columns += [(params, params.shape[1:]), (np.asarray(rows.places[slot], np.int64), ())]
        data = [
            *rows.data,
            *([rows.loss.captured] if rows.loss else []),
            *([] if rows.weights is None else [rows.weights]),
        ]
        columns += zip(data, bundle.sums.shapes[len(bundle.sums.fixed_slots) :], strict=True)
        table = []
        for array, shape in columns:
            array = array if array.flags.c_contiguous else contiguous(array, shape)
            self._arrays.append(array)
            table += [abi.address(array), array.strides[0] if array.ndim > len(shape) else 0]
        return table

    def _describe_rows(self, smooth: bool) -> _Rows:
        entries: list[_Entry] = []
        tables: list[int] = []
        orders = [np.zeros(0, np.int64)]
        firsts = [bundle.members.first for bundle in self._family.bundles]
        planes = self._family.layout.width
        for k, (bundle, code) in enumerate(zip(self._family.bundles, self._codes, strict=True)):
            order = -1
            if bundle.members.order is not None:
                order = sum(map(len, orders))
                orders.append(bundle.members.order)
            force = 0 if smooth else code.force.address
            entries.append(
                _Entry(code.gather.address, code.model.address, force, len(tables), k * len(firsts[0]), order, planes)
            )
            tables += self._tables[k]
            planes += code.sums.row_size * self._longest[k]
        return _Rows(len(entries), np.array(entries), np.array(tables), np.concatenate(firsts), np.concatenate(orders))


# The compiled formulas


class _RowCode:
    def __init__(self, sums: RowSums):
        self.sums = sums
        self._fields = sums.wiring.layout.fields
        fixed = len(sums.fixed_slots)
        self.gather = _gather(tuple(Column(math.prod(shape), k < fixed) for k, shape in enumerate(sums.shapes)))
        self.model = self._compile(sums.model, self._fields.trial, self._fields.trial_cost)

    @lazy
    def force(self) -> Code:
        fields = self._fields
        return self._compile(self.sums.force, fields.point, fields.trial, fields.delta, fields.force)

    def _compile(self, formula: Formula, *inputs: slice) -> Code:
        """The last of the inputs is the sum."""
        line = formula.program.line or straight_line(formula.program.graph)
        return compile_update(line, [field.start for field in inputs], inputs[-1].start, self.sums.row_size)


_gather = lru_cache(maxsize=256)(compile_gather)


def _code_of(bundle: Bundle) -> _RowCode:
    return bundle.sums.model.derived(_row_code, bundle.sums)


def _row_code(_: Formula, sums: RowSums) -> _RowCode:
    return _RowCode(sums)


class _MethodCode(NamedTuple):
    flat: Flat  # of a `_Method`
    codes: list[Code]


@lru_cache(maxsize=256)
def _method_of(layout: Layout, smooth: bool) -> _MethodCode:
    functions = (iteration.judge_smooth, iteration.propose_smooth) if smooth else (iteration.judge, iteration.propose)
    codes = [compile_update(straight_line(turn_formula(layout, f).program.graph), [0], 0) for f in functions]
    fields = layout.fields
    method = _Method(
        judge=codes[0].address,
        propose=codes[1].address,
        loaded=layout.head_width if smooth else layout.width,
        used=layout.smooth_width if smooth else layout.width,
        params=layout.params[-1].stop,
        point=fields.point.start,
        trial=fields.trial.start,
        tolerance=fields.tolerance.start,
        phase=fields.phase.start,
        stepped=fields.stepped.start,
    )
    return _MethodCode(Flat(method), codes)


# The kernel. A set of lanes is an integer with one bit for each.

_STATUS, _ITERATIONS, _COST = map(State._fields.index, ["status", "iterations", "cost"])  # only numbers precede these


class _Method(NamedTuple):
    judge: int  # addresses
    propose: int
    loaded: int  # how many numbers of a state come from its record,
    used: int  # and how many the method uses
    params: int  # in a point
    point: int  # where these fields begin
    trial: int
    tolerance: int
    phase: int
    stepped: int


class _Entry(NamedTuple):
    """A bundle."""

    gather: int  # addresses
    model: int
    force: int
    table: int  # where it begins among the tables,
    first: int  # the firsts,
    order: int  # the orders, or -1 if its rows are sorted,
    planes: int  # and the planes


class _Rows(NamedTuple):
    bundles: int
    entries: Pointer
    tables: Pointer
    firsts: Pointer  # these two are those of `Members`, end to end
    orders: Pointer


class _Job(NamedTuple):
    parts: Pointer
    length: int
    records: Pointer  # (stored, length)
    stored: int
    tolerance: float
    first: int  # the iteration of the first row of `reached`
    limit: int
    reached: Pointer  # (iterations, chunks)


@kernel
def _run(method: _Method, rows: _Rows, job: _Job, begin: int, end: int, memory: Pointer, integers: Pointer) -> None:
    state = at(memory, (-address_of(memory) & 8 * LANES - 1) // 8)  # on a vector's boundary
    lengths = integers  # for each bundle, the most rows that a lane has
    for start in range(begin, end, LANES):
        lanes = min(end - start, LANES)
        _load(method, job, start, lanes, state)
        for bundle in range(rows.bundles):
            lengths[bundle] = _gather_rows(rows, bundle, at(job.parts, start), lanes, state, at(integers, rows.bundles))
        _take_turns(method, rows, job, start, (1 << lanes) - 1, state, lengths)


@inline
def _take_turns(
    method: _Method, rows: _Rows, job: _Job, start: int, active: int, state: Pointer, lengths: Pointer
) -> None:
    """A lane that is no longer `active` has been stored. It goes on computing, and nothing looks at it."""
    while active:
        for bundle in range(rows.bundles):
            entry = _entry(rows, bundle)
            call(entry.model, lengths[bundle], state, at(state, entry.planes * LANES))
        if job.limit == ONLY_SUMS:
            _store(job, start, active, state)
            return
        call(method.judge, 1, state, state)
        _note_costs(job, start, active & ~_lanes_at(state, method.stepped, 0), state)
        active = _retire(job, start, active, ~_lanes_at(state, _STATUS, RUNNING), state)
        if not active:
            return
        if active & _lanes_at(state, method.phase, BEND):
            for bundle in range(rows.bundles):
                entry = _entry(rows, bundle)
                call(entry.force, lengths[bundle], state, at(state, entry.planes * LANES))
        call(method.propose, 1, state, state)
        stopped = ~_lanes_at(state, _STATUS, RUNNING) | _lanes_at(state, _ITERATIONS, job.limit)
        active = _retire(job, start, active, stopped, state)


@inline
def _entry(rows: _Rows, bundle: int) -> _Entry:
    own = at(rows.entries, 7 * bundle)
    return _Entry(own[0], own[1], own[2], own[3], own[4], own[5], own[6])


@inline
def _load(method: _Method, job: _Job, start: int, lanes: int, state: Pointer) -> None:
    """Spare lanes repeat the last part."""
    for field in range(method.loaded):
        short_loop()
        for lane in range(LANES):
            state[field * LANES + lane] = job.records[field * job.length + start + min(lane, lanes - 1)]
    if method.loaded < method.used:
        for number in range(method.loaded * LANES, method.used * LANES):
            state[number] = 0.0
        for field in range(method.params):
            short_loop()
            for lane in range(LANES):
                state[(method.trial + field) * LANES + lane] = state[(method.point + field) * LANES + lane]
    for lane in range(LANES):
        state[method.tolerance * LANES + lane] = job.tolerance


@inline
def _gather_rows(rows: _Rows, bundle: int, parts: Pointer, lanes: int, state: Pointer, integers: Pointer) -> int:
    """Bring the parts' rows into their planes, and count them. A lane with fewer repeats its last."""
    entry = _entry(rows, bundle)
    counts = integers
    starts = at(integers, LANES)
    numbers = at(integers, 2 * LANES)
    length = 0
    for lane in range(LANES):
        first = at(rows.firsts, entry.first + parts[min(lane, lanes - 1)])
        starts[lane] = first[0]
        counts[lane] = first[1] - first[0]
        length = max(length, counts[lane])
    for row in range(length):
        short_loop()
        for lane in range(LANES):
            position = starts[lane] + min(row, counts[lane] - 1)
            numbers[row * LANES + lane] = position if entry.order < 0 else rows.orders[entry.order + position]
    call(entry.gather, length, numbers, counts, at(rows.tables, entry.table), at(state, entry.planes * LANES))
    return length


@inline
def _lanes_at(state: Pointer, field: int, value: int) -> int:
    """The lanes in which a field has this value."""
    lanes = 0
    for lane in range(LANES):
        lanes |= (1 if state[field * LANES + lane] == value else 0) << lane
    return lanes


@inline
def _note_costs(job: _Job, start: int, lanes: int, state: Pointer) -> None:
    chunks = (job.length + CHUNK - 1) // CHUNK
    for lane in range(LANES):
        if lanes >> lane & 1:
            row = int(state[_ITERATIONS * LANES + lane]) - job.first
            job.reached[row * chunks + start // CHUNK] += state[_COST * LANES + lane]


@inline
def _retire(job: _Job, start: int, active: int, stopped: int, state: Pointer) -> int:
    """Store the active lanes that have stopped, and give the others."""
    if active & stopped:
        _store(job, start, active & stopped, state)
    return active & ~stopped


@inline
def _store(job: _Job, start: int, lanes: int, state: Pointer) -> None:
    for field in range(job.stored):
        short_loop()
        for lane in range(LANES):
            if lanes >> lane & 1:
                job.records[field * job.length + start + lane] = state[field * LANES + lane]
