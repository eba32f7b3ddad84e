"""Reverse-mode differentiation. The derivative of a graph is more graph, so it compiles and differentiates too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hatvee.errors import TraceError
from hatvee.expr import guards
from hatvee.expr.graph import Graph, ordered
from hatvee.expr.moves import broadcast_to
from hatvee.expr.nodes import CONDITIONS, Node, as_node, literal, reshape, symbol, take, total, transpose
from hatvee.expr.shapes import Shape, broadcast
from hatvee.expr.tables import Table
from hatvee.expr.traced import ARGUMENT, Traced

# For y = op(a, b): what the cotangent c of y gives to each argument.
_ELEMENTWISE: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda c, y, a, b: (c, c),
    "subtract": lambda c, y, a, b: (c, -c),
    "multiply": lambda c, y, a, b: (c * b, c * a),
    "rounded_multiply": lambda c, y, a, b: (c * b, c * a),
    "fmod": lambda c, y, a, b: (c, c * -np.floor((a - y) / b + 0.5)),
    "divide": lambda c, y, a, b: (c * (1 / b), c * (-y * (1 / b))),
    "negative": lambda c, y, a: (-c,),
    "absolute": lambda c, y, a: (c * np.where(a < 0, -1.0, 1.0),),
    "sqrt": lambda c, y, a: (c * (0.5 / y),),
    "power": lambda c, y, a, b: (
        c * (b * np.where((a == 0) & (b == 0), 1.0, a) ** (b - 1)),
        c * (y * np.log(np.where(a == 0, 1.0, a))),
    ),
    "where": lambda c, y, test, a, b: (None, np.where(test, c, 0.0), np.where(test, 0.0, c)),
    "sin": lambda c, y, a: (c * np.cos(a),),
    "cos": lambda c, y, a: (c * -np.sin(a),),
    "arctan2": lambda c, y, a, b: (c * (b / (a * a + b * b)), c * (-a / (a * a + b * b))),
    "exp": lambda c, y, a: (c * y,),
    "expm1": lambda c, y, a: (c * np.exp(a),),
    "log": lambda c, y, a: (c * (1 / a),),
    "log2": lambda c, y, a: (c * (1 / math.log(2) / a),),
    "log10": lambda c, y, a: (c * (1 / math.log(10) / a),),
    "log1p": lambda c, y, a: (c * (1 / (1 + a)),),
    "tanh": lambda c, y, a: (c * (1 - y * y),),
}
_FLAT = CONDITIONS | {"floor"}
_MANY_ROWS = 32  # in a matrix, from which it may be made by columns


# On traced arrays, for the formulas of groups


def pull(function: Callable[[Traced], object], x: object, cotangent: object) -> Traced:
    """`cotangent` times the Jacobian of `function` at `x`."""
    point = _copy(as_node(x))
    y = as_node(function(Traced(point, frozen=ARGUMENT)))
    return Traced(pullback(y, as_node(cotangent), [point])[0])


def derivative(function: Callable[[Traced], object], x: object) -> Traced:
    """The plain Jacobian of a function between arrays, of shape `(*output, *input)`."""
    point = _copy(as_node(x))
    y = as_node(function(Traced(point, frozen=ARGUMENT)))
    return Traced(matrices(lambda cotangent: pullback(y, cotangent, [point]), y.shape)[0])


def rows(linear: Callable[[Traced], Sequence[object]], shape: Shape) -> list[Traced]:
    """The results of a linear map for each unit array of this shape."""
    found = matrices(lambda unit: list(map(as_node, linear(Traced(unit, frozen=ARGUMENT)))), shape)
    return [Traced(matrix) for matrix in found]


# On nodes


def matrices(linear: Callable[[Node], Sequence[Node]], shape: Shape) -> list[Node]:
    """The matrices of a linear map, such as a pullback: its results for each unit array of this shape.

    Tall matrices are made by columns, which is forward mode. By rows, a long residual would take its length squared.
    """
    unit = symbol(shape)
    graph = Graph([unit], linear(unit))
    if unit.size <= max(_MANY_ROWS, sum(y.size for y in graph.outputs)):
        return _on_units(graph)
    point = _copy(literal(np.ones(shape)))  # any will do, since the map is linear
    return [_columns(y, point) for y in graph.inline([point])]


def _on_units(graph: Graph) -> list[Node]:
    shape = graph.inputs[0].shape
    places = np.arange(math.prod(shape))
    identity = literal(places[:, None]) == literal(places)  # as a comparison, it takes no memory until it is needed
    stacked = graph.inline([reshape(identity, shape + shape)])
    return [broadcast_to(many, shape + one.shape) for many, one in zip(stacked, graph.outputs, strict=True)]


def _columns(y: Node, x: Node) -> Node:
    """The matrix of a linear map from x to y, from its own pullback."""
    unit = symbol(y.shape)
    (matrix,) = _on_units(Graph([unit], pullback(y, unit, [x], guards.at_steep_slopes)))
    return transpose(matrix, [*range(y.ndim, matrix.ndim), *range(y.ndim)])


def pullback(output: Node, cotangent: Node, inputs: Sequence[Node], guard: guards.Guard = guards.nowhere) -> list[Node]:
    """The cotangents of the `inputs`. At the nodes that `guard` picks, a cotangent of 0 gives 0 whatever the slope."""
    nodes = list(ordered([output], set(inputs)))
    active = set(inputs)
    for node in nodes:
        is_flat = node.op in _FLAT or isinstance(node.detail, Table)
        if not is_flat and not active.isdisjoint(node.args):
            active.add(node)

    guarded = guard(nodes, active)
    sums = {output: cotangent}
    for node in reversed(nodes):
        if node not in sums or node not in active:
            continue
        wanted = [arg in active for arg in node.args]
        for arg, part in zip(node.args, _parts(node, sums.pop(node), wanted, node in guarded), strict=True):
            if part is not None and arg in active:
                part = _unbroadcast(part, arg.shape)
                sums[arg] = sums[arg] + part if arg in sums else part
    return [sums[x] if x in sums else literal(np.zeros(x.shape)) for x in inputs]


def _parts(node: Node, c: Node, wanted: list[bool], guarded: bool) -> Sequence[Node | None]:
    """What the cotangent of a node gives to each of its arguments, before broadcast axes are summed."""
    op = node.op
    args = node.args
    if op in _ELEMENTWISE:
        parts = _ELEMENTWISE[op](c, node, *args)
        return [_guard(part, c == 0) for part in parts] if guarded and op != "where" else parts
    if op == "matmul" and args[0].ndim > args[1].ndim == 2 and not guarded:  # a stack is then one tall matrix
        rows = math.prod(c.shape[:-1])
        return c @ args[1].mT, reshape(args[0], (rows, args[0].shape[-1])).mT @ reshape(c, (rows, c.shape[-1]))
    if op == "matmul":
        parts = (c @ args[1].mT, args[0].mT @ c)
        return [_guard(part, np.all(c == 0, (-2, -1), keepdims=True)) for part in parts] if guarded else parts
    if op == "reshape":
        return [reshape(c, args[0].shape[args[0].ndim - node.ranks[0] :], len(node.tail))]
    if op == "broadcast":
        return [c]
    if op == "transpose":
        return [transpose(c, np.argsort(node.detail).tolist())]
    if op == "sum":
        shape = args[0].shape
        kept = tuple(1 if axis - len(shape) in node.detail else length for axis, length in enumerate(shape))
        return [broadcast_to(reshape(c, kept), shape)]
    if op == "take":
        return _scatter(node, c, wanted)
    if op == "call":
        return _through_call(node, c, wanted, guarded)
    raise TraceError(f"{getattr(node.detail, '__name__', 'this step')} has no derivative of this order")


def _guard(part: Any, unused: Any) -> Any:
    return np.where(unused & (part != part), 0.0, part)


def _scatter(node: Node, c: Node, wanted: list[bool]) -> list[Node | None]:
    """The transpose of `take`: each number sums the cotangents of the places that it went to."""
    index = node.detail.ravel()
    source = [reshape(c, (index.size,), len(node.tail)), literal([0.0])]

    def collect(start: int, end: int) -> Node:
        order = np.flatnonzero((index >= start) & (index < end))
        order = order[np.argsort(index[order], kind="stable")]
        own = index[order] - start
        counts = np.bincount(own, minlength=end - start)
        places = np.full((end - start, max(counts.max(initial=0), 1)), index.size)  # padded with the place of a zero
        places[own, np.arange(len(own)) - (counts.cumsum() - counts)[own]] = order
        if places.shape[1] == 1:
            return take(source[: 1 + (counts == 0).any()], places[:, 0])
        return np.sum(take(source, places), axis=-1)

    spans = pairwise(accumulate((arg.shape[-1] for arg in node.args), initial=0))
    return [collect(*span) if want else None for span, want in zip(spans, wanted, strict=True)]


def _through_call(node: Node, c: Node, wanted: list[bool], guarded: bool) -> Sequence[Node | None]:
    definition, output = node.detail
    if definition.pullback_graph:
        parts = definition.pullback_graph.inline([c, node, *node.args])
        return [_guard(part, np.all(c == 0)) for part in parts] if guarded else parts
    args = [_copy(arg) for arg in node.args]
    y = broadcast_to(definition.graph.inline(args)[output], node.shape)
    if guarded:
        guard = guards.everywhere
    elif definition.recorded:
        guard = guards.in_branches
    else:
        guard = guards.nowhere  # the library's formulas keep NaN out of their branches themselves
    if not node.tail and not guarded and all(arg.shape == node.shape for arg in args):
        # A function of numbers has one slope in each, however many rows of a Jacobian pass through it.
        return [c * slope for slope in pullback(y, literal(np.ones(y.shape)), args, guard)]
    parts = iter(pullback(y, c, [arg for arg, want in zip(args, wanted, strict=True) if want], guard))
    return [next(parts) if want else None for want in wanted]


def _copy(x: Node) -> Node:
    """A node of its own, so that other uses of the same value count as constants."""
    return Node("reshape", (x,), (0,), ())


def _unbroadcast(c: Node, shape: Shape) -> Node:
    if c.shape == shape:
        return c
    c = broadcast_to(c, broadcast([c.shape, shape]))
    padded = (1,) * (c.ndim - len(shape)) + shape
    return reshape(total(c, [axis for axis in range(c.ndim) if padded[axis] != c.shape[axis]]), shape)
