"""A graph with named ends, and how to walk it and copy it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hatvee.expr.nodes import Node
from hatvee.expr.shapes import Shape
from hatvee.lazy import lazy

T = TypeVar("T")


def arguments(node: Any) -> Iterable[Any]:
    return getattr(node, "args", ())


def ordered(ends: Iterable[Any], seen: set[Any], needs: Callable[[Any], Iterable[Any]] = arguments) -> Iterator[Any]:
    """The nodes that `ends` depend on, each after what it `needs`. Skips those in `seen`, and adds the rest to it."""
    stack = [(None, iter(ends))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(needs(node))))
                break
        else:
            node = stack.pop()[0]
            if stack:
                yield node


class _Visit(NamedTuple):
    """What `walk` does at one node."""

    node: Node
    short: list[tuple[int, int]]  # each argument that has fewer leading axes than the node, and how many fewer
    spent: set[Node]  # the values that no later node uses


class _StoredNode(NamedTuple):
    """A node in a pickle. Its arguments are positions in the list, so that a deep graph needs no recursion."""

    op: str
    args: tuple[int, ...]
    ranks: Shape
    tail: Shape
    detail: object


class Graph:
    """The `outputs` as a function of the `inputs`."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]):
        self.inputs = list(inputs)
        self.outputs = list(outputs)

    @lazy
    def nodes(self) -> list[Node]:
        return list(ordered(self.outputs, set(self.inputs)))

    def walk(self, values: Sequence[T], apply: Callable[[Node, list[T]], T]) -> list[T]:
        """Carry `values` from the inputs to the outputs. They may have batch axes before the inputs' own."""
        known = dict(zip(self.inputs, values, strict=True))
        for node, short, spent in self._schedule:
            args = [known[arg] for arg in node.args]
            for i, missing in short:
                args[i] = _padded(args[i], node.args[i].shape, missing)
            known[node] = apply(node, args)
            for arg in spent:
                del known[arg]
        return [known[node] for node in self.outputs]

    def inline(self, values: Sequence[Node]) -> list[Node]:
        """The same operations on other nodes."""
        return self.walk(values, repeat)

    def __reduce__(self) -> tuple[object, ...]:
        nodes = [*self.inputs, *self.nodes]
        places = {node: place for place, node in enumerate(nodes)}
        stored = [_StoredNode("input", (), (), x.shape, None) for x in self.inputs]
        for node in self.nodes:
            args = tuple(places[arg] for arg in node.args)
            stored.append(_StoredNode(node.op, args, node.ranks, node.tail, node.detail))
        return _restore, (stored, len(self.inputs), [places[y] for y in self.outputs])

    @lazy
    def _schedule(self) -> list[_Visit]:
        needed = set(self.outputs)  # by the nodes after this one
        schedule = []
        for node in reversed(self.nodes):
            spent = set(node.args) - needed
            needed |= spent
            schedule.append(_Visit(node, _short_arguments(node), spent))
        return schedule[::-1]


def _short_arguments(node: Node) -> list[tuple[int, int]]:
    lead = len(node.shape) - len(node.tail)
    if not lead:
        return []
    missing = [lead - (len(arg.shape) - rank) for arg, rank in zip(node.args, node.ranks, strict=True)]
    return [(i, count) for i, count in enumerate(missing) if count]


def _restore(stored: list[_StoredNode], inputs: int, outputs: list[int]) -> Graph:
    nodes: list[Node] = []
    for op, args, ranks, tail, detail in stored:
        nodes.append(Node(op, tuple(nodes[place] for place in args), ranks, tail, detail))
    return Graph(nodes[:inputs], [nodes[place] for place in outputs])


def signature(node: Node) -> tuple[Hashable, ...]:
    """What a node does to its arguments."""
    detail = node.detail.tobytes() if isinstance(node.detail, np.ndarray) else node.detail
    return node.op, node.ranks, node.tail, detail


def repeat(node: Node, args: list[Node]) -> Node:
    """The node's operation on other arguments."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    return Node(node.op, tuple(args), node.ranks, node.tail, node.detail)


def _padded(value: Any, shape: Shape, missing: int) -> Any:
    """Put axes of length 1 between a value's batch axes and its own, so that batches line up when they broadcast."""
    if value.ndim == len(shape):
        return value
    if isinstance(value, Node):
        return Node("reshape", (value,), (len(shape),), (1,) * missing + shape)  # a condition must stay one
    return value.reshape(tuple(value.shape[: value.ndim - len(shape)]) + (1,) * missing + shape)
