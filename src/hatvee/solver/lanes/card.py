"""The loop of `driver.py` for rows that lie on a CUDA card. Each formula is one kernel.

The rows stay there. The parts' records come from main memory when a run begins, and go back when it ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from hatvee.groups import Array
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.runtime.flattening import flat
from hatvee.runtime.program import Program
from hatvee.runtime.unrolling import straight_line
from hatvee.solver.lanes import iteration
from hatvee.solver.lanes.driver import Driver, turn_formula
from hatvee.solver.lanes.families import Bundle, Family
from hatvee.solver.lanes.state import BEND, RUNNING, Layout, State
from hatvee.solver.lanes.sums import RowSums
from hatvee.solver.space import Values


class _Table(NamedTuple):
    """All rows of a bundle's group, sorted by part."""

    sums: RowSums
    rows: Array  # each as `sums.py` lays it out
    first: Array  # row of each part


class _Gathered(NamedTuple):
    """The rows that some parts have in a bundle."""

    sums: RowSums
    rows: Array
    owners: Array  # for each row, the position of its part


class CardDriver(Driver):
    """It replaces all of the native driver's work. A part or a row has one thread."""

    def __init__(self, family: Family, values: Values, tolerance: float):
        self._layout = family.layout
        self._fields = family.layout.fields
        self._tolerance = tolerance
        self._device = family.bundles[0].rows.data[-1].device
        self._on_card = [self._sorted_rows(bundle, values) for bundle in family.bundles]

    def advance(self, parts: np.ndarray, records: np.ndarray, smooth: bool, iterations: range) -> np.ndarray:
        states = self._load(records, smooth)
        reached = states.new_zeros(len(iterations) + 1)  # the first entry takes the parts that have not stepped
        all_parts = self._upload(parts)
        active = torch.arange(len(parts), device=self._device)
        while len(active):
            state = states[active]
            bundles = self._gather(all_parts[active])
            running = torch.ones_like(active, dtype=torch.bool)
            while running.sum() > len(active) // 2:  # after that, the others are gathered anew
                state, running = self._turn(state, running, bundles, smooth, iterations, reached)
            states[active] = state
            active = active[running]
        records[:] = states[:, : len(records)].T.numpy(force=True)
        last = int(records[self._fields.iterations].max())
        return reached[1 : max(last + 2 - iterations.start, 1)].numpy(force=True)

    def sum_rows(self, parts: np.ndarray, points: np.ndarray) -> State:
        count, samples, size = points.shape
        states = self.states_at(parts.repeat(samples), points.reshape(-1, size))
        return self._layout.unpack(states.numpy(force=True).reshape(count, samples, -1))

    def states_at(self, parts: np.ndarray, points: np.ndarray) -> Array:
        """Flat states on the card, whose trials are at these points and have been summed."""
        head = np.zeros((self._layout.head_width, len(parts)))
        head[self._fields.point] = points.T
        states = self._load(head, smooth=True)
        self._add_model(states, self._gather(self._upload(parts)))
        return states

    def _turn(
        self, state: Array, running: Array, bundles: list[_Gathered], smooth: bool, iterations: range, reached: Array
    ) -> tuple[Array, Array]:
        """The next states, and which are still running. The others go on computing, and nothing looks at that."""
        fields = self._fields
        judge, propose = _method_of(self._layout, smooth)
        summed = state.clone()
        self._add_model(summed, bundles)
        judged = judge(summed)

        stepped = running & (judged[:, fields.stepped.start] != 0)
        entries = torch.where(stepped, judged[:, fields.iterations.start] + 1 - iterations.start, 0)
        reached.index_add_(0, entries.long(), judged[:, fields.cost.start])

        going_on = running & (judged[:, fields.status.start] == RUNNING)
        if not smooth and (going_on & (judged[:, fields.phase.start] == BEND)).any():
            for bundle in bundles:
                force = bundle.sums.force.derived(_unrolled)
                _add_rows(force, bundle, judged, [fields.point, fields.trial, fields.delta], fields.force)
        proposed = propose(judged)

        state = torch.where(going_on[:, None], proposed, torch.where(running[:, None], judged, state))
        has_time = state[:, fields.iterations.start] < iterations.stop - 1
        return state, going_on & has_time & (state[:, fields.status.start] == RUNNING)

    def _add_model(self, states: Array, bundles: list[_Gathered]) -> None:
        fields = self._fields
        sums = slice(fields.trial_cost.start, fields.trial_matrix.stop)
        for bundle in bundles:
            _add_rows(bundle.sums.model, bundle, states, [fields.trial], sums)

    def _load(self, records: np.ndarray, smooth: bool) -> Array:
        """A row for each part."""
        layout = self._layout
        if smooth:
            head = self._upload(records[: layout.head_width].T)
            states = torch.nn.functional.pad(head, (0, layout.smooth_width - layout.head_width))
            states[:, self._fields.trial] = states[:, self._fields.point]
        else:
            states = self._upload(records.T)
        states[:, self._fields.tolerance] = self._tolerance
        return states

    def _sorted_rows(self, bundle: Bundle, values: Values) -> _Table:
        rows = bundle.rows
        items = []
        for slot in bundle.sums.fixed_slots:
            items.append(self._upload(values[rows.manifolds[slot]])[self._upload(rows.places[slot])])
        items += rows.data
        if rows.loss:
            items.append(self._upload(rows.loss.captured))
        columns = [
            item.expand(rows.count, *shape).reshape(rows.count, math.prod(shape))
            for item, shape in zip(items, bundle.sums.shapes, strict=True)
        ]
        table = torch.cat(columns, 1)
        if bundle.members.order is not None:
            table = table[self._upload(bundle.members.order)]
        return _Table(bundle.sums, table, self._upload(bundle.members.first))

    def _gather(self, parts: Array) -> list[_Gathered]:
        gathered = []
        for sums, rows, first in self._on_card:
            counts = first[parts + 1] - first[parts]
            owners = torch.repeat_interleave(counts)
            shifts = first[parts] - (counts.cumsum(0) - counts)
            positions = torch.arange(len(owners), device=self._device) + shifts[owners]
            gathered.append(_Gathered(sums, rows[positions], owners))
        return gathered

    def _upload(self, array: np.ndarray) -> Array:
        return torch.from_numpy(np.array(array, order="C")).to(self._device)


def _add_rows(formula: Formula, bundle: _Gathered, states: Array, given: Sequence[slice], total: slice) -> None:
    """Add each row's share to a field of its part. The formula takes the `given` fields, a sum so far, and a row."""
    nothing = states.new_zeros(total.stop - total.start)
    shares = formula(*(states[:, field][bundle.owners] for field in given), nothing, bundle.rows)
    states[:, total].index_add_(0, bundle.owners, shares)


class Unrolled(Formula):
    """A formula that is a straight line, and so one kernel, however many numbers it only moves."""

    @lazy
    def program(self) -> Program:
        graph = flat(self.graph)
        return Program(graph, line=straight_line(graph))


def _unrolled(formula: Formula) -> Formula:
    return Unrolled(formula.definition.trace, *formula.shapes, name=formula.name)


@lru_cache(maxsize=256)
def _method_of(layout: Layout, smooth: bool) -> list[Formula]:
    """`judge` and `propose`, on as much of a state as they use."""
    functions = (iteration.judge_smooth, iteration.propose_smooth) if smooth else (iteration.judge, iteration.propose)
    width = layout.smooth_width if smooth else layout.width

    def cut_short(function: Callable[..., Any]) -> Formula:
        whole = turn_formula(layout, function)
        rest = np.zeros(layout.width - width)
        return Unrolled(lambda state: whole(np.concatenate([state, rest]))[:width], (width,), name=whole.name)

    return list(map(cut_short, functions))
