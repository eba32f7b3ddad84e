"""Running a program with another library's own operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hatvee.expr import Shape
from hatvee.expr.scalars import Scalar
from hatvee.runtime.arrays import Arrays
from hatvee.runtime.program import Program

_LONGEST = 500  # operations in a line; past that, the graph of small arrays makes far fewer library calls


class Columns(Arrays):
    """An array library, and how it takes the last axis apart and puts it together."""

    def split(self, array: Any) -> Sequence[Any]:
        return self.xp.moveaxis(array, -1, 0)

    def join(self, columns: list[Any]) -> Any:
        return self.xp.stack(columns, -1)


def evaluate(program: Program, values: list[Any], batch: Shape, arrays: Columns) -> list[Any]:
    """The graph's outputs over the batch. A short line runs on one array for each of its numbers."""
    graph = program.graph
    line = program.line
    xp = arrays.xp
    if line is None or len(line.operations) > _LONGEST:
        results = graph.walk(values, arrays.apply)
        return [xp.broadcast_to(result, batch + y.shape) for result, y in zip(results, graph.outputs, strict=True)]

    columns = [
        arrays.split(value.reshape((*value.shape[: value.ndim - x.ndim], x.size)))
        for value, x in zip(values, graph.inputs, strict=True)
    ]
    known: dict[Any, Any] = {}

    def column(value: Any) -> Any:
        if not isinstance(value, Scalar) and value not in known:
            known[value] = arrays.constant(value)
        return known[value]

    last_use = {arg: scalar for scalar in line.operations for arg in scalar.args}
    last_use.update((value, None) for output in line.outputs for value in output)  # type: ignore[misc]
    for scalar in line.operations:
        if scalar.op == "input":
            known[scalar] = columns[scalar.place[0]][scalar.place[1]]
        else:
            known[scalar] = arrays.elementwise(scalar.op)(*map(column, scalar.args))
        for arg in scalar.args:
            if last_use[arg] is scalar:
                known.pop(arg, None)
    ends = [[x if x.shape == batch else xp.broadcast_to(x, batch) for x in map(column, y)] for y in line.outputs]
    return [arrays.join(end).reshape(batch + y.shape) for end, y in zip(ends, graph.outputs, strict=True)]
