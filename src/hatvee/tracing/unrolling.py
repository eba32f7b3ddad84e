"""Unrolling: a flat graph as a straight line of operations on numbers, where that repays compiling it.

A line runs about a hundred times faster than a graph of small arrays, but each operation takes about 0.1 ms to compile.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hatvee.tracing.arrays import Arrays, work
from hatvee.tracing.graph import Graph, ordered
from hatvee.tracing.scalars import Line, Scalar, operate
from hatvee.tracing.traced import CONDITIONS, Traced, symbol, take

MAX_OPERATIONS = 12_000  # in any line
MAX_SCATTERED = 100_000  # if they come in so many small nodes that whole arrays would gain little
SMALL_NODE = 16  # operations
_FUNCTION = 100  # operations that one of these counts for there, since its code is long and has a branch
_FUNCTIONS = frozenset({"sin", "cos", "arctan2", "log", "log1p", "exp", "expm1", "power", "tanh"})

MAX_NUMBERS = 1_500  # read and written for one element
MAX_MOVED = 500  # likewise, if they are hardly more than moved, which takes about 1 ms a number to compile

MAX_WORK = 200_000  # operations before zeros are folded,
_NODE_WORK = 100  # or so many for each node
_SURVEYED = 30_000_000  # likewise, in the search for a cut
_MASKED = 16  # numbers in an array, from which its zeros are found first

FEW_NODES = 100  # a graph of fewer is not worth a cut
_DENSE = 1024, 256, 64  # operations in a node before which a graph is cut, as long as the front comes out too long
_SHALLOW = 12  # nodes from the inputs; such a value is not worth passing through a kernel


class Cut(NamedTuple):
    """A graph in two. The `line` makes one array of these `inputs`, and the `rest` takes it as its last input."""

    inputs: list[Traced]
    line: Line
    rest: Graph


def is_light(graph: Graph) -> bool:
    """Whether the graph's arrays are small enough to be looked at number by number."""
    return sum(map(work, graph.nodes)) <= max(MAX_WORK, _NODE_WORK * len(graph.nodes))


@np.errstate(all="ignore")
def unroll(graph: Graph) -> Line | None:
    """The straight line, or None if it would be too long."""
    numbers, nodes = sum(x.size for x in graph.inputs + graph.outputs), len(graph.nodes)
    if numbers > MAX_NUMBERS or not is_light(graph):
        return None
    line = _line([array.ravel().tolist() for array in graph.walk(_scalars(graph.inputs), _Objects().apply)])
    only_moves = numbers > max(MAX_MOVED, len(line.operations) / 2)
    is_short = len(line.operations) <= MAX_OPERATIONS or _is_scattered(line, nodes)
    return line if is_short and not only_moves else None


def cut(graph: Graph) -> Cut | None:
    """Unroll the many small or sparse nodes at the front of a graph, and leave the few dense ones to whole arrays.

    The line gives each distinct number once, since a wide Jacobian is mostly zeros.
    """
    inputs, nodes = [x for x in graph.inputs if x.size <= MAX_NUMBERS], len(graph.nodes)
    if nodes < FEW_NODES or not inputs:
        return None
    found = _survey(graph, inputs)
    for dense in _DENSE:
        ready = {node for node, value in found.items() if value.cost <= dense and value.depth > _SHALLOW}
        ready -= {node for node in ready if node.op in CONDITIONS or node.op == "reshape"}  # a kernel stores no mask
        left = list(ordered(graph.outputs, set(), partial(_needs, ready)))
        edge = [node for node in left if node in ready]
        if 2 * (len(left) - len(edge)) > nodes or not edge:
            return None
        places: dict[Any, int] = {}
        indices = [[places.setdefault(x, len(places)) for x in found[node].array.flat] for node in edge]
        line = _line([list(places)])
        moved = len(places) + sum(value.op == "input" for value in line.operations)
        if _is_scattered(line, nodes) and moved <= max(MAX_MOVED, nodes):
            numbers = symbol((len(places),))
            picked = [take([numbers], np.reshape(index, x.shape)) for index, x in zip(indices, edge, strict=True)]
            outputs = Graph(graph.inputs + edge, graph.outputs).inline(graph.inputs + picked)
            return Cut(inputs, line, Graph([*graph.inputs, numbers], outputs))
    return None


def _needs(ready: set[Traced], node: Traced) -> tuple[Traced, ...]:
    return () if node in ready else node.args


class _Value(NamedTuple):
    array: np.ndarray
    cost: int  # the operations of the densest node on the way here
    depth: int  # the nodes on the longest way from an input, or 0 for a constant


@np.errstate(all="ignore")
def _survey(graph: Graph, inputs: list[Traced]) -> dict[Traced, _Value]:
    """The nodes that follow from these inputs with no dense node on the way."""
    found = {x: _Value(array, 0, 1) for x, array in zip(inputs, _scalars(inputs), strict=True)}
    objects, work_left = _Objects(), _SURVEYED
    for node in graph.nodes:
        if node.op == "step" or max(work(node), node.size) > MAX_WORK or not all(arg in found for arg in node.args):
            continue
        if (work_left := work_left - work(node)) < 0:
            break
        args = [found[arg] for arg in node.args]
        depth = max((arg.depth + 1 for arg in args if arg.depth), default=0)
        objects.calls_left = allowed = _DENSE[0] if depth else MAX_WORK
        with suppress(_TooDense):
            array = objects.apply(node, [arg.array for arg in args])
            cost = max([allowed - objects.calls_left, *(arg.cost for arg in args)]) if depth else 0
            found[node] = _Value(array, cost, depth)
    return found


def _is_scattered(line: Line, nodes: int) -> bool:
    """Whether the line stands for many small nodes, and compiles in seconds. That time grows faster than the line."""
    length = sum(_FUNCTION if value.op in _FUNCTIONS else 1 for value in line.operations)
    return len(line.operations) <= SMALL_NODE * nodes and length <= MAX_SCATTERED


def _scalars(inputs: list[Traced]) -> list[np.ndarray]:
    shared: dict[Any, Scalar] = {}
    return [
        np.array([Scalar("input", (), shared, (i, k)) for k in range(x.size)], dtype=object).reshape(x.shape)
        for i, x in enumerate(inputs)
    ]


def _line(outputs: list[list[Scalar | float]]) -> Line:
    ends = (value for output in outputs for value in output)
    return Line(outputs, [value for value in ordered(ends, set()) if isinstance(value, Scalar)])


class _TooDense(Exception):
    pass


class _Objects(Arrays):
    """Arrays of Scalars and constants. Most of those in a Jacobian are zeros, which cost no call of `operate`."""

    def __init__(self) -> None:
        super().__init__(np, object)
        self.calls_left = sys.maxsize

    def apply(self, node: Traced, values: list[Any]) -> Any:
        if node.op == "matmul":
            return self._matmul(*values)
        if node.op == "sum":
            self._spend(np.count_nonzero(values[0]))
            return np.asarray(values[0].sum(node.detail), dtype=object)
        return np.asarray(super().apply(node, values), dtype=object)

    def elementwise(self, op: str) -> Callable[..., Any]:
        return partial(self._each, op)

    def _each(self, op: str, *values: np.ndarray) -> np.ndarray:
        function, both = _ufunc(op, len(values)), np.broadcast(*values)
        if both.size < _MASKED:
            self._spend(both.size)
            return function(*values)
        factors = [value.astype(bool) for value in (values[1:] if op == "where" else values)]
        join = np.logical_and if op in ("multiply", "logical_and") else np.logical_or
        live = np.broadcast_to(reduce(join, factors), both.shape)
        self._spend(np.count_nonzero(live))
        return function(*values, where=live, out=np.full(both.shape, operate(op, *[0.0] * len(values)), object))

    def _matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        terms = (self._each("multiply", a[..., k : k + 1], b[..., k : k + 1, :]) for k in range(a.shape[-1]))
        return reduce(partial(self._each, "add"), terms) if a.shape[-1] else a @ b

    def _spend(self, calls: Any) -> None:
        self.calls_left -= calls
        if self.calls_left < 0:
            raise _TooDense


@cache
def _ufunc(op: str, count: int) -> Any:
    return np.frompyfunc(partial(operate, op), count, 1)
