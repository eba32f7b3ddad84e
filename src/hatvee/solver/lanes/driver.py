"""Compiles the formulas of a family, tells the kernel where they and their rows are, and runs it on threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hatvee import threads
from hatvee.expr.scalars import Line
from hatvee.groups import Array
from hatvee.lazy import lazy
from hatvee.native import abi
from hatvee.native.kernels import Flat
from hatvee.native.kernels.simd import LANES
from hatvee.native.lines.planes import Code, Column, compile_rows, compile_update
from hatvee.runtime import Formula
from hatvee.runtime.program import contiguous
from hatvee.runtime.unrolling import straight_line
from hatvee.solver.lanes import iteration
from hatvee.solver.lanes.families import MOST_NUMBERS, Bundle, Family
from hatvee.solver.lanes.kernel import CHUNK, COUNTS, ONLY_SUMS, Bundles, Entry, Job, Method, Span, run_parts
from hatvee.solver.lanes.records import ITERATIONS
from hatvee.solver.lanes.state import Layout, State
from hatvee.solver.lanes.sums import RowSums
from hatvee.solver.space import Values

THREAD_WORK = 2**13  # rows that repay waking a thread
LONGEST_CALL = 2**20  # rows, so that Ctrl-C is soon noticed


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
        self._longest = [min(bundle.members.most, MOST_NUMBERS // bundle.sums.row_memory) for bundle in family.bundles]
        self._rows: dict[bool, Flat] = {}

    def advance(self, parts: np.ndarray, records: np.ndarray, smooth: bool, iterations: range) -> np.ndarray:
        """Take the parts through these `iterations`, and give the summed costs of those that each has reached.

        Smooth steps set out from the head of a record. The full method goes on from a whole one.
        """
        reached = np.zeros((len(iterations), -(-len(parts) // CHUNK)))
        self._run(parts, records, smooth, iterations.start, iterations.stop - 1, reached)
        last = int(records[ITERATIONS, records[ITERATIONS].argmax()])
        return np.add.reduce(reached[: max(last + 1 - iterations.start, 0)], axis=1)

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
        chunks = math.ceil(len(parts) / CHUNK)
        job = Job(
            parts, len(parts), records, len(records), self._tolerance, first, limit, reached, np.zeros(chunks, np.int8)
        )
        planes = 2 * layout.width + sum(code.planes * n for code, n in zip(self._codes, self._longest, strict=True))

        def arguments(begin: int, end: int, thread: int) -> tuple[object, ...]:
            """Those of one thread, with its own memory."""
            memory = np.empty((planes + 1) * LANES)
            integers = np.empty(len(self._codes) * COUNTS + (1 + max(self._longest)) * LANES, np.int64)
            first_chunk = begin + (end - begin) * thread // workers
            return method.flat, self._rows[smooth], job, begin, end, first_chunk, memory, integers

        rows_of_part = sum(self._longest) + 1
        workers = threads.count(most=min(len(parts) * rows_of_part // THREAD_WORK, chunks))
        at_once = workers * math.ceil(LONGEST_CALL / (CHUNK * rows_of_part))
        for begin in range(0, chunks, at_once):
            end = min(begin + at_once, chunks)
            run_parts.side_by_side([arguments(begin, end, thread) for thread in range(workers)])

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

    def _describe_rows(self, smooth: bool) -> Bundles:
        entries: list[int] = []
        tables: list[int] = []
        firsts = [bundle.members.first for bundle in self._family.bundles]
        orders: list[np.ndarray] = []
        planes = 2 * self._family.layout.width  # after the state, and room to save some of it
        for k, (bundle, code) in enumerate(zip(self._family.bundles, self._codes, strict=True)):
            order = -1
            if bundle.members.order is not None:
                order = sum(map(len, orders))
                orders.append(bundle.members.order)
            formulas = code.gather.address, code.model.address, 0 if smooth else code.force.address
            entries += Entry(*formulas, len(tables), k * len(firsts[0]), order, planes, code.planes)
            tables += self._tables[k]
            planes += code.planes * self._longest[k]
        return Bundles(len(firsts), np.array(entries), np.array(tables), _end_to_end(firsts), _end_to_end(orders))


def _end_to_end(lists: list[np.ndarray]) -> np.ndarray:
    if len(lists) > 1:
        return np.concatenate(lists)
    return lists[0] if lists else np.zeros(0, np.int64)


# The compiled formulas


class _RowCode:
    def __init__(self, sums: RowSums):
        self._sums = sums
        self._fields = sums.wiring.layout.fields
        fixed = len(sums.fixed_slots)
        columns = [Column(math.prod(shape), k < fixed) for k, shape in enumerate(sums.shapes)]
        inputs = [self._fields.trial.start, self._fields.trial_cost.start]
        self.gather, self.model, self.planes = compile_rows(_line_of(sums.model), inputs, inputs[-1], columns)

    @lazy
    def force(self) -> Code:
        fields = self._fields
        inputs = [fields.point.start, fields.trial.start, fields.delta.start, fields.force.start]
        return compile_update(_line_of(self._sums.force), inputs, inputs[-1], self.planes)


def _line_of(formula: Formula) -> Line:
    return formula.program.line or straight_line(formula.program.graph)


def _code_of(bundle: Bundle) -> _RowCode:
    return bundle.sums.model.derived(_row_code, bundle.sums)


def _row_code(_: Formula, sums: RowSums) -> _RowCode:
    return _RowCode(sums)


class _MethodCode(NamedTuple):
    flat: Flat  # of a `Method`
    codes: list[Code]


@lru_cache(maxsize=256)
def _method_of(layout: Layout, smooth: bool) -> _MethodCode:
    functions = (iteration.judge_smooth, iteration.propose_smooth) if smooth else (iteration.judge, iteration.propose)
    codes = [compile_update(straight_line(turn_formula(layout, f).program.graph), [0], 0) for f in functions]
    fields = layout.fields
    method = Method(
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
        sums=Span(fields.trial_cost.start, fields.trial_matrix.stop),
        force=Span(fields.force.start, fields.force.stop),
    )
    return _MethodCode(Flat(method), codes)
