"""A Jacobian that is too long to unroll, as a loop over its rows.

Reverse mode pulls a constant stack of unit vectors through a graph, and does the same to each of them. Where that is
dense work on small matrices, as in SO(n), the straight line for one row is short. With one row to each lane of a
vector, it runs many times faster than whole arrays do.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hatvee.expr import Shape, step
from hatvee.expr.graph import Graph, repeat
from hatvee.expr.nodes import CONDITIONS, Node, condition, gather, is_condition, literal, positions, symbol, take
from hatvee.expr.scalars import Line
from hatvee.runtime.arrays import Arrays, work
from hatvee.runtime.flattening import flat
from hatvee.runtime.unrolling import MAX_OPERATIONS, unroll

if TYPE_CHECKING:
    from hatvee.native.lines import CompiledLine

Nodes = dict[Node, None]  # a set that keeps its order

_DENSE = 4  # terms in each entry of a matrix product. Smaller products come with zeros, which a loop would not fold.
_MOVES = ("reshape", "broadcast", "transpose", "take")


def rolled(graph: Graph) -> Graph:
    """The graph with a step in place of the loop that holds most of its work, or unchanged if there is no such loop."""
    count = _row_count(graph)
    if not count:
        return graph
    inside, after = _split(graph, count)
    if 2 * _dense_work(inside) < sum(map(work, graph.nodes)):
        return graph
    needed = dict.fromkeys([*(arg for node in after for arg in node.args), *graph.outputs])
    results = [node for node in needed if node in inside]
    shared = _made_outside([arg for node in inside for arg in node.args], inside)
    if not shared:
        return graph
    body, constants = _body(inside, shared, results)
    if (line := unroll(flat(body))) is None:
        return graph
    loop = _Loop(body, line, constants, count)
    rows = step(loop.run, (count, *body.outputs[0].shape), _joined(shared)).node
    replacements = _picked_from(rows, results, after)

    # What is left to do after the loop is too wide to compile. So all else that it needs is made before, by a step.
    others = [node for node in _made_outside(needed, inside | after) if node.op not in ("input", "step")]
    if others:
        numbers = _joined(others)
        replacements |= _parts(step(np.asarray, numbers.shape, numbers).node, others)
    rest = Graph([*graph.inputs, *replacements], graph.outputs)
    return Graph(graph.inputs, rest.inline([*graph.inputs, *replacements.values()]))


# Finding the loop


def _row_count(graph: Graph) -> int:
    """The height of the stacks whose dense products are too many to unroll, or 0."""
    totals: Counter[int] = Counter()
    for node in graph.nodes:
        if node.ndim > 2:
            totals[node.shape[0]] += _dense_work([node])
    return max(totals, key=totals.__getitem__) if totals.total() > MAX_OPERATIONS else 0


def _dense_work(nodes: Iterable[Node]) -> int:
    return sum(work(node) for node in nodes if node.op == "matmul" and node.args[0].shape[-1] >= _DENSE)


def _split(graph: Graph, count: int) -> tuple[Nodes, Nodes]:
    """The nodes whose rows follow one by one from those of constants, and the other nodes that depend on them."""
    inside: Nodes = {}
    after: Nodes = {}
    for node in graph.nodes:
        by_rows = [arg for k, arg in enumerate(node.args) if _is_by_rows(node, k) and arg.shape[0] == count]
        whole = [arg for k, arg in enumerate(node.args) if not _is_by_rows(node, k)]
        has_rows = bool(by_rows) and all(arg in inside or (arg.op == "constant" and arg.ndim > 1) for arg in by_rows)
        must_wait = any(arg in after for arg in node.args) or any(arg in inside for arg in whole)
        if has_rows and not must_wait and node.op != "step":
            inside[node] = None
        elif any(arg in inside or arg in after for arg in node.args):
            after[node] = None
    return inside, after


def _is_by_rows(node: Node, k: int) -> bool:
    """Whether the node only broadcasts over its first axis, and that is the first axis of argument k too."""
    leading = node.ndim - len(node.tail)
    return leading > 0 and node.args[k].ndim - node.ranks[k] == leading


def _made_outside(nodes: Iterable[Node], part: Nodes) -> list[Node]:
    return [node for node in dict.fromkeys(nodes) if node not in part and not _is_fixed(node)]


def _is_fixed(node: Node) -> bool:
    """Whether it is a constant, or a condition on constants, which has no literal."""
    return node.op == "constant" or (node.op in CONDITIONS and all(map(_is_fixed, node.args)))


# Its body


def _body(inside: Nodes, shared: list[Node], results: list[Node]) -> tuple[Graph, list[np.ndarray]]:
    """The graph for one row of the results, and the constants.

    Its inputs are the shared numbers, and then a row of each constant.
    """
    inputs = [symbol((sum(node.size for node in shared),))]
    whole = _parts(inputs[0], shared)
    constants = []
    row: dict[Node, Node] = {}

    def argument(node: Node, k: int) -> Node:
        arg = node.args[k]
        if not _is_by_rows(node, k):
            return whole.get(arg, arg)
        if arg.shape[0] == 1:  # one row for all
            return Node("reshape", (whole.get(arg, arg),), (arg.ndim,), arg.shape[1:])
        if arg not in row:
            constants.append(arg.detail)
            row[arg] = symbol(arg.shape[1:])
            inputs.append(row[arg])
        return row[arg]

    for node in inside:
        row[node] = repeat(node, [argument(node, k) for k in range(len(node.args))])
    return Graph(inputs, [_joined([row[node] for node in results])]), constants


class _Loop:
    """Runs the body's line on each row of each element."""

    def __init__(self, body: Graph, line: Line, constants: list[np.ndarray], count: int):
        self._body = body
        self._line = line
        self._constants = constants
        self._count = count
        self._kernels: dict[np.dtype, CompiledLine] = {}

    def run(self, shared: np.ndarray) -> np.ndarray:
        batch = (*shared.shape[:-1], self._count)
        if not math.prod(batch):
            return np.empty(batch + self._body.outputs[0].shape, shared.dtype)
        arrays = [np.ascontiguousarray(x, shared.dtype) for x in (shared[..., None, :], *self._constants)]
        views = [np.broadcast_to(array, batch + x.shape) for array, x in zip(arrays, self._body.inputs, strict=True)]
        (rows,) = self._kernel(shared.dtype).run_grid(views, batch) or ()
        return rows

    def _kernel(self, dtype: np.dtype) -> CompiledLine:
        if dtype not in self._kernels:
            from hatvee.native.lines import CompiledLine, Signature

            inputs = tuple(x.shape for x in self._body.inputs)
            signature = Signature(inputs, (self._body.outputs[0].shape,), dtype, shared=(0,))
            self._kernels[dtype] = CompiledLine(self._line, signature)
        return self._kernels[dtype]


# Many nodes as one array, and back


def _joined(nodes: Sequence[Node]) -> Node:
    """The numbers of the nodes, end to end. A condition becomes 0 or 1."""
    numbers = [Node("where", (x, literal(1), literal(0)), (0, 0, 0), ()) if is_condition(x) else x for x in nodes]
    return gather(numbers, np.arange(sum(node.size for node in nodes)))


def _parts(numbers: Node, nodes: Sequence[Node]) -> dict[Node, Node]:
    """The inverse of `_joined`: for each node, what stands for it."""
    places = _places([node.shape for node in nodes])
    return {node: _like(node, take([numbers], index)) for node, index in zip(nodes, places, strict=True)}


def _picked_from(rows: Node, results: list[Node], after: Nodes) -> dict[Node, Node]:
    """What stands for the loop's results, and for all that only moves their numbers, such as `hstack`.

    Each is picked from the rows in one go, since every move would be another pass over the whole Jacobian.
    """
    in_row = _places([node.shape[1:] for node in results])
    places = {node: positions(rows)[:, index] for node, index in zip(results, in_row, strict=True)}
    arrays = Arrays(np, np.intp)
    for node in after:
        if node.op in _MOVES and all(arg in places for arg in node.args):
            places[node] = arrays.apply(node, [places[arg] for arg in node.args])
    return {node: _like(node, gather([rows], index)) for node, index in places.items()}


def _places(shapes: list[Shape]) -> list[np.ndarray]:
    """Where the numbers of arrays with these shapes stand, when they lie end to end."""
    starts = np.cumsum([0, *map(math.prod, shapes)])
    return [positions(np.empty(shape), start) for shape, start in zip(shapes, starts, strict=False)]


def _like(original: Node, numbers: Node) -> Node:
    return condition(numbers) if is_condition(original) else numbers
