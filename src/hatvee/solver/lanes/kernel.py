"""The native loop that takes parts through their turns, a vector of them at a time.

It is compiled once, and calls the formulas of a family by their addresses. No lane depends on another, so a part gives
the same bits whatever it shares a vector or a thread with. A set of lanes is an integer with one bit for each.
"""

from __future__ import annotations

from typing import NamedTuple

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.addresses import call
from hatvee.native.kernels.basics import address_of, at, short_loop
from hatvee.native.kernels.simd import LANES
from hatvee.solver.lanes.state import BEND, RUNNING, State

CHUNK = 64  # parts whose costs are summed together, so that the history does not depend on the threads
ONLY_SUMS = -1  # a limit of iterations, at which a part's rows are summed at its point and no more
STATUS, ITERATIONS, COST = map(State._fields.index, ["status", "iterations", "cost"])  # only numbers precede these


class Method(NamedTuple):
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


class Entry(NamedTuple):
    """A bundle."""

    gather: int  # addresses
    model: int
    force: int
    table: int  # where it begins among the tables,
    first: int  # the firsts,
    order: int  # the orders, or -1 if its rows are sorted,
    planes: int  # and the planes


class Bundles(NamedTuple):
    bundles: int
    entries: Pointer
    tables: Pointer
    firsts: Pointer  # these two are those of `Members`, end to end
    orders: Pointer


class Job(NamedTuple):
    parts: Pointer
    length: int
    records: Pointer  # (stored, length)
    stored: int
    tolerance: float
    first: int  # the iteration of the first row of `reached`
    limit: int
    reached: Pointer  # (iterations, chunks)


@kernel
def run_parts(
    method: Method, rows: Bundles, job: Job, begin: int, end: int, memory: Pointer, integers: Pointer
) -> None:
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
    method: Method, rows: Bundles, job: Job, start: int, active: int, state: Pointer, lengths: Pointer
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
        active = _retire(job, start, active, ~_lanes_at(state, STATUS, RUNNING), state)
        if not active:
            return
        if active & _lanes_at(state, method.phase, BEND):
            for bundle in range(rows.bundles):
                entry = _entry(rows, bundle)
                call(entry.force, lengths[bundle], state, at(state, entry.planes * LANES))
        call(method.propose, 1, state, state)
        stopped = ~_lanes_at(state, STATUS, RUNNING) | _lanes_at(state, ITERATIONS, job.limit)
        active = _retire(job, start, active, stopped, state)


@inline
def _entry(rows: Bundles, bundle: int) -> Entry:
    own = at(rows.entries, 7 * bundle)
    return Entry(own[0], own[1], own[2], own[3], own[4], own[5], own[6])


@inline
def _load(method: Method, job: Job, start: int, lanes: int, state: Pointer) -> None:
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
def _gather_rows(rows: Bundles, bundle: int, parts: Pointer, lanes: int, state: Pointer, integers: Pointer) -> int:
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
    for lane in range(LANES):
        start = starts[lane]
        last = counts[lane] - 1
        for row in range(length):
            short_loop()
            position = start + min(row, last)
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
def _note_costs(job: Job, start: int, lanes: int, state: Pointer) -> None:
    chunks = (job.length + CHUNK - 1) // CHUNK
    for lane in range(LANES):
        if lanes >> lane & 1:
            row = int(state[ITERATIONS * LANES + lane]) - job.first
            job.reached[row * chunks + start // CHUNK] += state[COST * LANES + lane]


@inline
def _retire(job: Job, start: int, active: int, stopped: int, state: Pointer) -> int:
    """Store the active lanes that have stopped, and give the others."""
    if active & stopped:
        _store(job, start, active & stopped, state)
    return active & ~stopped


@inline
def _store(job: Job, start: int, lanes: int, state: Pointer) -> None:
    for lane in range(LANES):
        if lanes >> lane & 1:
            for field in range(job.stored):
                short_loop()
                job.records[field * job.length + start + lane] = state[field * LANES + lane]
