"""A graph made ready for a back end: no calls, small constants folded, and each operation done once."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from hatvee.expr.graph import Graph, repeat, signature
from hatvee.expr.nodes import Node, literal
from hatvee.runtime.arrays import Arrays

_FOLDED = 4096  # numbers in the largest constant that is worked out ahead


def flat(graph: Graph) -> Graph:
    with np.errstate(all="ignore"):
        return Graph(graph.inputs, graph.walk(graph.inputs, _Flattening().expand))


class _Flattening:
    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}  # by operation and arguments
        self.calls: dict[Hashable, list[Node]] = {}  # likewise, the outputs of calls
        self.values: dict[Node, np.ndarray] = {}  # of the nodes that depend on no input
        self.arrays = Arrays(np, np.float64)

    def expand(self, node: Node, args: list[Node]) -> Node:
        """The flat form of a node, given those of its arguments."""
        if node.op == "input":
            return node
        if node.op == "call":
            definition, output = node.detail
            if (definition, *args) not in self.calls:
                self.calls[definition, *args] = definition.graph.walk(args, self.expand)
            return self.calls[definition, *args][output]
        if node.op == "reshape":
            x = args[0]
            rank = node.ranks[0]
            if x.op == "reshape" and rank == len(x.tail):  # of two in a row, only the last counts
                rank = x.ranks[0]
                x = x.args[0]
                node = Node("reshape", (x,), (rank,), node.tail)
                args = [x]
            if x.shape[x.ndim - rank :] == node.tail:
                return x
        key = (*signature(node), *args)
        if key not in self.nodes:
            self.nodes[key] = self._folded(repeat(node, args))
        return self.nodes[key]

    def _folded(self, node: Node) -> Node:
        if node.op == "step" or node.size > _FOLDED or not all(arg in self.values for arg in node.args):
            return node
        value = self.arrays.apply(node, [self.values[arg] for arg in node.args])
        if node.args and value.dtype != bool:  # a condition has no literal, so its node stays
            node = literal(value)
        self.values[node] = value
        return node
