"""Unrolling: a flat graph as a straight line of operations on numbers, where that repays compiling it.

A line runs about a hundred times faster than a graph of small arrays, but each operation takes about 0.1 ms to compile.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from hatvee.expr.graph import Graph, ordered
from hatvee.expr.nodes import Node
from hatvee.expr.scalars import Line, Scalar, operate
from hatvee.runtime.arrays import Arrays, work

MAX_OPERATIONS = 12_000  # in any line
MAX_SCATTERED = 100_000  # in a line that comes in such small nodes that whole arrays would gain little
_SMALL_NODE = 16  # operations in each of those nodes, on average
_FUNCTIONS = frozenset({"sin", "cos", "arctan2", "log", "log1p", "exp", "expm1", "power", "tanh"})
_FUNCTIONS |= {"log2", "log10", "fmod"}
_FUNCTION_LENGTH = 100  # operations that take as long to compile as one of those functions

MAX_NUMBERS = 1_500  # read and written for one element
MAX_MOVED = 500  # likewise, if they are hardly more than moved, which takes about 1 ms a number to compile

MAX_WORK = 200_000  # operations before zeros are folded
_NODE_WORK = 100  # or so many for each node, if that is more
_MASKED = 16  # numbers in an array, from which its zeros are found first


def is_light(graph: Graph) -> bool:
    """Whether the graph's arrays are small enough to be looked at number by number."""
    return sum(map(work, graph.nodes)) <= max(MAX_WORK, _NODE_WORK * len(graph.nodes))


def unroll(graph: Graph) -> Line | None:
    """The straight line, or None if it would be too long."""
    numbers = sum(x.size for x in graph.inputs + graph.outputs)
    if numbers > MAX_NUMBERS or not is_light(graph):
        return None
    line = straight_line(graph)
    only_moves = numbers > max(MAX_MOVED, len(line.operations) / 2)
    is_short = len(line.operations) <= MAX_OPERATIONS or is_scattered(line, len(graph.nodes))
    return line if is_short and not only_moves else None


@np.errstate(all="ignore")
def straight_line(graph: Graph) -> Line:
    """The line of a graph that has no step, however long it is."""
    return as_line([array.ravel().tolist() for array in graph.walk(as_scalars(graph.inputs), ScalarArrays().apply)])


def is_scattered(line: Line, nodes: int) -> bool:
    """Whether the line stands for many small nodes, and compiles in seconds. That time grows faster than the line."""
    length = sum(_FUNCTION_LENGTH if value.op in _FUNCTIONS else 1 for value in line.operations)
    return len(line.operations) <= _SMALL_NODE * nodes and length <= MAX_SCATTERED


def as_scalars(inputs: list[Node]) -> list[np.ndarray]:
    shared: dict[Any, Scalar] = {}
    return [
        np.array([Scalar("input", (), shared, (i, k)) for k in range(x.size)], dtype=object).reshape(x.shape)
        for i, x in enumerate(inputs)
    ]


def as_line(outputs: list[list[Scalar | float]]) -> Line:
    ends = (value for output in outputs for value in output)
    return Line(outputs, [value for value in ordered(ends, set()) if isinstance(value, Scalar)])


class TooDense(Exception):
    """`ScalarArrays` has used up its `calls_left`."""


class ScalarArrays(Arrays):
    """Arrays of Scalars and constants. Most of those in a Jacobian are zeros, which cost no call of `operate`."""

    def __init__(self) -> None:
        super().__init__(np, object)
        self.calls_left = sys.maxsize

    def apply(self, node: Node, values: list[Any]) -> Any:
        if node.op == "matmul":
            return self._matmul(*values)
        if node.op == "sum":
            self._spend(int(np.count_nonzero(values[0])))
            return np.asarray(values[0].sum(node.detail), dtype=object)
        return np.asarray(super().apply(node, values), dtype=object)

    def elementwise(self, op: str) -> Callable[..., Any]:
        return partial(self._each, op)

    def _each(self, op: str, *values: np.ndarray) -> np.ndarray:
        """An operation on each set of numbers. Where its arguments are zeros, the result is known without a call."""
        function = _ufunc(op, len(values))
        joint = np.broadcast(*values)
        if joint.size < _MASKED:
            self._spend(joint.size)
            return function(*values)
        nonzero = [value.astype(bool) for value in (values[1:] if op == "where" else values)]
        combine = np.logical_and if op in ("multiply", "logical_and") else np.logical_or
        live = np.broadcast_to(reduce(combine, nonzero), joint.shape)
        self._spend(int(np.count_nonzero(live)))
        return function(*values, where=live, out=np.full(joint.shape, operate(op, *[0.0] * len(values)), object))

    def _matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        terms = (self._each("multiply", a[..., k : k + 1], b[..., k : k + 1, :]) for k in range(a.shape[-1]))
        return reduce(partial(self._each, "add"), terms) if a.shape[-1] else a @ b

    def _spend(self, calls: int) -> None:
        self.calls_left -= calls
        if self.calls_left < 0:
            raise TooDense


@cache
def _ufunc(op: str, count: int) -> Any:
    return np.frompyfunc(partial(operate, op), count, 1)
