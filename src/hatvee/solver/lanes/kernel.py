"""The native loop that takes parts through their turns, a vector of them at a time.

It is compiled once, and calls the formulas of a family by their addresses. No lane depends on another, so a part gives
the same bits whatever it shares a vector or a thread with. A set of lanes is an integer with one bit for each.
"""

from __future__ import annotations

from typing import NamedTuple

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.addresses import call
from hatvee.native.kernels.basics import address_of, at, claim, short_loop
from hatvee.native.kernels.simd import LANES, copy_lanes, lanes_equal, scaled_copy, sum_of_lanes
from hatvee.solver.lanes.records import COST, ITERATIONS, STATUS
from hatvee.solver.lanes.state import BEND, RUNNING

ALL_LANES = (1 << LANES) - 1
MOST, FEWEST, COUNTS = range(LANES, LANES + 3)  # a bundle counts the rows of each lane, and then these two
CHUNK = 64  # parts that a thread takes at once, and whose costs it sums, so that the history is the same on any threads
ONLY_SUMS = -1  # a limit of iterations, at which a part's rows are summed at its point and no more


class Span(NamedTuple):
    """Some planes of a state."""

    start: int
    stop: int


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
    sums: Span  # the trial's cost, gradient and matrix
    force: Span


class Entry(NamedTuple):
    """A bundle."""

    gather: int  # addresses
    model: int
    force: int
    table: int  # where it begins among the tables,
    first: int  # the firsts,
    order: int  # the orders, or -1 if its rows are sorted,
    planes: int  # and the planes
    row_planes: int  # that each row takes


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
    taken: Pointer  # a flag for each chunk


@kernel
def run_parts(
    method: Method, rows: Bundles, job: Job, begin: int, end: int, first: int, memory: Pointer, integers: Pointer
) -> None:
    """Do those of the chunks `begin:end` that no other thread has taken, going round from the `first`.

    Threads should set out far apart, or they would keep writing to the same cache lines.
    """
    state = at(memory, (-address_of(memory) & 8 * LANES - 1) // 8)  # on a vector's boundary
    counts = integers  # of rows, for each bundle
    room = at(integers, rows.bundles * COUNTS)
    for turn in range(first, first + end - begin):
        chunk = turn if turn < end else begin + turn - end
        if not claim(at(job.taken, chunk)):
            continue
        for start in range(chunk * CHUNK, min((chunk + 1) * CHUNK, job.length), LANES):
            lanes = min(job.length - start, LANES)
            _load(method, job, start, lanes, state)
            for bundle in range(rows.bundles):
                _gather_rows(rows, bundle, at(job.parts, start), lanes, state, at(counts, bundle * COUNTS), room)
            _take_turns(method, rows, job, start, (1 << lanes) - 1, state, counts)


@inline
def _take_turns(
    method: Method, rows: Bundles, job: Job, start: int, active: int, state: Pointer, counts: Pointer
) -> None:
    """A lane that is no longer `active` has been stored. It goes on computing, and nothing looks at it."""
    saved = at(state, method.used * LANES)
    while active:
        for bundle in range(rows.bundles):
            entry = _entry(rows, bundle)
            _sum_rows(entry.model, entry, at(counts, bundle * COUNTS), method.sums, state, saved)
        if job.limit == ONLY_SUMS:
            _retire(job, start, active, active, state)
            return
        call(method.judge, 1, state, state)
        _note_costs(job, start, active & ~_lanes_at(state, method.stepped, 0), state)
        active = _retire(job, start, active, ~_lanes_at(state, STATUS, RUNNING), state)
        if not active:
            return
        if active & _lanes_at(state, method.phase, BEND):
            for bundle in range(rows.bundles):
                entry = _entry(rows, bundle)
                _sum_rows(entry.force, entry, at(counts, bundle * COUNTS), method.force, state, saved)
        call(method.propose, 1, state, state)
        stopped = ~_lanes_at(state, STATUS, RUNNING) | _lanes_at(state, ITERATIONS, job.limit)
        active = _retire(job, start, active, stopped, state)


@inline
def _entry(rows: Bundles, bundle: int) -> Entry:
    own = at(rows.entries, 8 * bundle)
    return Entry(own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7])


@inline
def _load(method: Method, job: Job, start: int, lanes: int, state: Pointer) -> None:
    """Spare lanes repeat the last part."""
    for field in range(method.loaded):
        short_loop()
        numbers = at(job.records, field * job.length + start)
        if lanes == LANES:
            scaled_copy(LANES, 1.0, numbers, at(state, field * LANES))
        else:
            for lane in range(LANES):
                state[field * LANES + lane] = numbers[min(lane, lanes - 1)]
    if method.loaded < method.used:
        for number in range(method.loaded * LANES, method.used * LANES):
            state[number] = 0.0
        _copy(ALL_LANES, method.params, at(state, method.point * LANES), at(state, method.trial * LANES), LANES)
    for lane in range(LANES):
        state[method.tolerance * LANES + lane] = job.tolerance


@inline
def _gather_rows(
    rows: Bundles, bundle: int, parts: Pointer, lanes: int, state: Pointer, counts: Pointer, room: Pointer
) -> None:
    """Bring the parts' rows into their planes, and count them. A lane with fewer repeats its last."""
    entry = _entry(rows, bundle)
    starts = room
    numbers = at(room, LANES)
    most = 0
    fewest = 1 << 62
    for lane in range(LANES):
        first = at(rows.firsts, entry.first + parts[min(lane, lanes - 1)])
        starts[lane] = first[0]
        counts[lane] = first[1] - first[0]
        most = max(most, counts[lane])
        fewest = min(fewest, counts[lane])
    counts[MOST] = most
    counts[FEWEST] = fewest

    for row in range(most):
        short_loop()
        for lane in range(LANES):
            numbers[row * LANES + lane] = starts[lane] + min(row, counts[lane] - 1)
    if entry.order >= 0:
        for k in range(most * LANES):
            numbers[k] = rows.orders[entry.order + numbers[k]]
    call(entry.gather, most, numbers, at(rows.tables, entry.table), at(state, entry.planes * LANES))


@inline
def _sum_rows(formula: int, entry: Entry, counts: Pointer, sums: Span, state: Pointer, saved: Pointer) -> None:
    """Add a bundle's rows to the `sums`: first those that all lanes have, and then the rest one at a time."""
    call(formula, counts[FEWEST], state, at(state, entry.planes * LANES))
    for row in range(counts[FEWEST], counts[MOST]):
        ended = 0  # the lanes that have no such row, and keep their sums
        for lane in range(LANES):
            ended |= (1 if counts[lane] <= row else 0) << lane
        planes = at(state, sums.start * LANES)
        _copy(ALL_LANES, sums.stop - sums.start, planes, saved, LANES)
        call(formula, 1, state, at(state, (entry.planes + row * entry.row_planes) * LANES))
        _copy(ended, sums.stop - sums.start, saved, planes, LANES)


@inline
def _note_costs(job: Job, start: int, lanes: int, state: Pointer) -> None:
    """Those that stand at one iteration, as most do, are noted together."""
    chunks = (job.length + CHUNK - 1) // CHUNK
    lane = 0
    while lanes:
        if lanes >> lane & 1:
            iteration = state[ITERATIONS * LANES + lane]
            together = lanes & _lanes_at(state, ITERATIONS, iteration)
            row = int(iteration) - job.first
            job.reached[row * chunks + start // CHUNK] += sum_of_lanes(at(state, COST * LANES), together)
            lanes &= ~together
        lane += 1


@inline
def _retire(job: Job, start: int, active: int, stopped: int, state: Pointer) -> int:
    """Store the active lanes that have stopped, and give the others."""
    lanes = active & stopped
    if lanes and start + LANES <= job.length:
        _copy(lanes, job.stored, state, at(job.records, start), job.length)
    elif lanes:  # a whole vector would reach beyond the last part
        for lane in range(LANES):
            if lanes >> lane & 1:
                for field in range(job.stored):
                    short_loop()
                    job.records[field * job.length + start + lane] = state[field * LANES + lane]
    return active & ~stopped


@inline
def _lanes_at(state: Pointer, field: int, value: float) -> int:
    """The lanes in which a field has this value."""
    return lanes_equal(at(state, field * LANES), value)


@inline
def _copy(lanes: int, count: int, planes: Pointer, target: Pointer, stride: int) -> None:
    """Copy some lanes of so many planes, which begin `stride` apart in the target."""
    for plane in range(count):
        short_loop()
        copy_lanes(lanes, at(planes, plane * LANES), at(target, plane * stride))
