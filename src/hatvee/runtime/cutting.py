"""A graph that is too large to unroll, cut into a front that is not and a rest that runs on whole arrays."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatvee.expr.graph import Graph, ordered
from hatvee.expr.nodes import CONDITIONS, Node, symbol, take
from hatvee.expr.scalars import Line
from hatvee.runtime.arrays import work
from hatvee.runtime.unrolling import (
    MAX_MOVED,
    MAX_NUMBERS,
    MAX_WORK,
    ScalarArrays,
    TooDense,
    as_line,
    as_scalars,
    is_scattered,
)

_FEW_NODES = 100  # a graph of fewer is not worth a cut
# The cut comes before nodes of more operations than this. If the front is too long, the next limit is tried.
_DENSE = 1024, 256, 64
_SHALLOW = 12  # nodes from the inputs; such a value is not worth passing through a kernel
_SURVEYED = 30_000_000  # operations, before zeros are folded, after which the search for a cut stops


class Cut(NamedTuple):
    """A graph in two. The `line` makes one array of these `inputs`, and the `rest` takes it as its last input."""

    inputs: list[Node]
    line: Line
    rest: Graph


class _Value(NamedTuple):
    array: np.ndarray
    cost: int  # the operations of the densest node on the way here
    depth: int  # the nodes on the longest way from an input, or 0 for a constant


def cut(graph: Graph) -> Cut | None:
    """Unroll the many small or sparse nodes at the front of a graph, and leave the few dense ones to whole arrays.

    The line gives each distinct number once, since a wide Jacobian is mostly zeros.
    """
    inputs = [x for x in graph.inputs if x.size <= MAX_NUMBERS]
    nodes = len(graph.nodes)
    if nodes < _FEW_NODES or not inputs:
        return None
    found = _survey(graph, inputs)
    for dense in _DENSE:
        ready = {node for node, value in found.items() if value.cost <= dense and _is_worth_storing(node, value)}
        left = list(ordered(graph.outputs, set(), partial(_needs, ready)))
        edge = [node for node in left if node in ready]
        if 2 * (len(left) - len(edge)) > nodes or not edge:
            return None
        places: dict[Any, int] = {}
        indices = [[places.setdefault(x, len(places)) for x in found[node].array.flat] for node in edge]
        line = as_line([list(places)])
        moved = len(places) + sum(value.op == "input" for value in line.operations)
        if is_scattered(line, nodes) and moved <= max(MAX_MOVED, nodes):
            numbers = symbol((len(places),))
            picked = [take([numbers], np.reshape(index, x.shape)) for index, x in zip(indices, edge, strict=True)]
            outputs = Graph(graph.inputs + edge, graph.outputs).inline(graph.inputs + picked)
            return Cut(inputs, line, Graph([*graph.inputs, numbers], outputs))
    return None


def _is_worth_storing(node: Node, value: _Value) -> bool:
    """A kernel stores no mask, and a reshape may be one."""
    return value.depth > _SHALLOW and node.op not in CONDITIONS and node.op != "reshape"


def _needs(ready: set[Node], node: Node) -> tuple[Node, ...]:
    return () if node in ready else node.args


@np.errstate(all="ignore")
def _survey(graph: Graph, inputs: list[Node]) -> dict[Node, _Value]:
    """The nodes that follow from these inputs with no dense node on the way."""
    found = {x: _Value(array, 0, 1) for x, array in zip(inputs, as_scalars(inputs), strict=True)}
    arrays = ScalarArrays()
    work_left = _SURVEYED
    for node in graph.nodes:
        if node.op == "step" or max(work(node), node.size) > MAX_WORK or not all(arg in found for arg in node.args):
            continue
        work_left -= work(node)
        if work_left < 0:
            break
        args = [found[arg] for arg in node.args]
        depth = max((arg.depth + 1 for arg in args if arg.depth), default=0)
        arrays.calls_left = allowed = _DENSE[0] if depth else MAX_WORK
        with suppress(TooDense):
            array = arrays.apply(node, [arg.array for arg in args])
            cost = max([allowed - arrays.calls_left, *(arg.cost for arg in args)]) if depth else 0
            found[node] = _Value(array, cost, depth)
    return found
