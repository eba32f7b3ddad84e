"""Running a flat graph on NumPy arrays: compiled if it unrolls, and on whole arrays if it does not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hatvee import memory
from hatvee.expr import Shape, broadcast
from hatvee.expr.graph import Graph
from hatvee.expr.nodes import Node
from hatvee.expr.scalars import Line
from hatvee.lazy import lazy
from hatvee.runtime.arrays import Arrays, Columns
from hatvee.runtime.unrolling import is_light, unroll

if TYPE_CHECKING:
    from hatvee.native.lines import CompiledLine

_PIECE = 2**17  # numbers in the largest temporary of whole-array work, so that it stays in cache
_MANY = 2**15  # elements in a batch from which a broadcast is not copied,
_RUN = 16  # if there are so many along one of its axes

_may_compile = ContextVar("may_compile", default=True)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run formulas on whole arrays within the block, unless they are compiled already.

    It is for a short process that calls each formula once or twice. Loading LLVM would take longer than its work.
    """
    memory.keep_freed_pages()
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


class Halves(NamedTuple):
    """A graph's compiled front, if it has one, and the rest, which takes the front's result as its last input."""

    front: Program | None
    rest: Graph


class Program:
    """A graph, ready to run.

    If `checked`, the last output is a fault: it is not returned, and `run` gives None if it is not 0 everywhere.
    The outputs whose numbers are in `packed` may come back as `bytes`, for one element in float64.
    The graph is unrolled at first use, unless its `line` is given.
    """

    def __init__(self, graph: Graph, checked: bool = False, packed: Sequence[int] = (), line: Line | None = None):
        self.graph = graph
        self.checked = checked
        self.packed = packed
        self._given_line = line
        self.kernels: dict[np.dtype, CompiledLine] = {}
        self._arrays = {np.dtype(dtype): Arrays(np, dtype) for dtype in (np.float32, np.float64)}

    def run(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> Sequence[Any] | None:
        """The outputs over the broadcast batch. Each array has this dtype and ends in its input's shape."""
        inputs = self.graph.inputs
        leads = [array.shape[: array.ndim - x.ndim] for array, x in zip(arrays, inputs, strict=True)]
        batch = broadcast(leads)
        if not _may_compile.get():
            return self._run_uncompiled(arrays, batch, dtype)
        if self._stages:
            return self._run_stages(arrays, dtype)
        if _is_grid(arrays, leads, batch) and self.line:
            views = [_view(array, batch, x.shape) for array, x in zip(arrays, inputs, strict=True)]
            return self._kernel(dtype).run_grid(views, batch)

        count = math.prod(batch)
        rows = [_rows(array, lead, batch, x.shape) for array, lead, x in zip(arrays, leads, inputs, strict=True)]
        if self.line:
            results = self._kernel(dtype).run(rows, count)
            if len(batch) < 2:  # one element or a flat batch, as the kernel gives it
                return results
        else:
            results = self._run_arrays(rows, count, dtype)
        return None if results is None else [result.reshape(batch + result.shape[1:]) for result in results]

    def _run_uncompiled(self, arrays: Sequence[np.ndarray], batch: Shape, dtype: np.dtype) -> list[np.ndarray] | None:
        results = [np.empty(batch + y.shape, dtype) for y in self.graph.outputs]
        columns = [array.copy(order="F") for array in arrays]
        with np.errstate(all="ignore"):
            for result, value in zip(results, self.graph.walk(columns, Columns(np, dtype).apply), strict=True):
                result[...] = value
        return None if self.checked and results.pop().any() else results

    @lazy
    def line(self) -> Line | None:
        if self._given_line is not None:
            return self._given_line
        return None if self.steps else unroll(self.graph)

    def _kernel(self, dtype: np.dtype) -> CompiledLine:
        if dtype not in self.kernels:
            from hatvee.native.lines import CompiledLine, Signature

            assert self.line is not None
            outputs = self.graph.outputs[: len(self.graph.outputs) - self.checked]
            packed = tuple(self.packed) if dtype == np.float64 else ()
            signature = Signature(_shapes(self.graph.inputs), _shapes(outputs), dtype, packed)
            self.kernels[dtype] = CompiledLine(self.line, signature)
        return self.kernels[dtype]

    # A graph that is too dense or too wide to unroll runs on whole arrays. Its front may still be compiled.

    @lazy
    def halves(self) -> Halves:
        from hatvee.runtime.cutting import cut  # few formulas are so large, and every start would wait for it

        if (parts := cut(self.graph)) is None:
            return Halves(None, self.graph)
        return Halves(Program(Graph(parts.inputs, parts.rest.inputs[-1:]), line=parts.line), parts.rest)

    @lazy
    def _rest(self) -> Graph:
        from hatvee.runtime.fusing import fused

        return fused(self.halves.rest)

    @lazy
    def _piece(self) -> int:
        """How many elements to work on at once."""
        rest = self.halves.rest
        made = rest.inputs[len(self.graph.inputs) :] + rest.nodes + rest.outputs
        return max(_PIECE // max(1, *(node.size for node in made)), 1)

    def _run_arrays(self, rows: list[np.ndarray], count: int, dtype: np.dtype) -> list[np.ndarray] | None:
        front = self.halves.front
        rest = self._rest
        inputs = self.graph.inputs
        results = [np.empty((count, *y.shape), dtype) for y in rest.outputs]
        for start in range(0, count, self._piece):
            end = min(start + self._piece, count)
            known = {x: row[start:end] if row.ndim > x.ndim else row for row, x in zip(rows, inputs, strict=True)}
            values = list(known.values())
            if front:
                values += front._kernel(dtype).run([known[x] for x in front.graph.inputs], end - start) or ()
            with np.errstate(all="ignore"):
                for result, value in zip(results, rest.walk(values, self._arrays[dtype].apply), strict=True):
                    result[start:end] = value
        return None if self.checked and results.pop().any() else results

    # A step is whole-array work in the middle of a graph. What lies before and after it is still compiled.

    @lazy
    def steps(self) -> list[Node]:
        return _steps(self.graph)

    @lazy
    def _staged(self) -> Graph:
        """The graph, with one more step for the rows of a Jacobian that is too long to unroll."""
        if self.line:
            return self.graph
        from hatvee.runtime.rolling import rolled

        return rolled(self.graph)

    @lazy
    def _stages(self) -> list[Program]:
        """A program for the arguments of each step, and one for the outputs."""
        graph = self._staged
        steps = _steps(graph)
        if not steps or not is_light(graph):
            return []
        known = graph.inputs + steps
        stages = []
        for step in steps:
            used = {arg for node in [step, *Graph(known, step.args).nodes] for arg in node.args}
            stages.append(Program(Graph([x for x in known if x in used], step.args)))
        return [*stages, Program(Graph(known, graph.outputs), self.checked, self.packed)]

    @lazy
    def _step_graphs(self) -> list[Graph]:
        return [Graph(step.args, [step]) for step in _steps(self._staged)]

    def _run_stages(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> Sequence[Any] | None:
        known = dict(zip(self.graph.inputs, arrays, strict=True))
        for stage, step in zip(self._stages, self._step_graphs, strict=False):
            values: Any = [known[x] for x in stage.graph.inputs]
            values = stage.run(values, dtype) if stage.graph.nodes else [known[x] for x in step.inputs]
            known[step.outputs[0]] = step.walk(values, self._arrays[dtype].apply)[0]
        return self._stages[-1].run(list(known.values()), dtype)


def _steps(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "step"]


def _shapes(nodes: Sequence[Node]) -> tuple[Shape, ...]:
    return tuple(node.shape for node in nodes)


def _is_grid(arrays: Sequence[np.ndarray], leads: list[Shape], batch: Shape) -> bool:
    """Whether the batch is large, and making it flat would copy one of the arrays."""
    if len(batch) < 2 or math.prod(batch) < _MANY or max(batch) < _RUN:
        return False
    pairs = zip(arrays, leads, strict=True)
    return not all(math.prod(lead) == 1 or (lead == batch and array.flags.c_contiguous) for array, lead in pairs)


def _view(array: np.ndarray, batch: Shape, shape: Shape) -> np.ndarray:
    return np.broadcast_to(contiguous(array, shape), batch + shape)


def _rows(array: np.ndarray, lead: Shape, batch: Shape, shape: Shape) -> np.ndarray:
    """One element or a flat batch of them, each contiguous. Copies only what has no such view."""
    if (lead and lead == batch) or math.prod(lead) != 1:
        if lead != batch:
            array = np.broadcast_to(array, batch + shape)
        array = array.reshape(math.prod(batch), *shape)
    elif batch and math.prod(batch) == 1:
        array = array.reshape(1, *shape)
    else:
        array = array.reshape(shape)
    return contiguous(array, shape)


def contiguous(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Elements of this shape, copied only if one is not contiguous."""
    element = array[(slice(1),) * (array.ndim - len(shape))] if array.ndim > len(shape) else array
    return array if element.flags.c_contiguous else np.ascontiguousarray(array)
