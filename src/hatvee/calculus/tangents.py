"""The derivative of a graph on manifolds, taken in the tangent space wherever its operations allow.

Beside the graph grows a second one, of how each node changes when the inputs do. A group's operation adds its block
from `groups/blocks.py` to that. Any other operation is repeated there, on `params`. The ordinary pullback of the second
graph is then the derivative. Only slopes count in it: afterwards each of its nodes is replaced by the one it follows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hatvee.calculus.arguments import ARRAY
from hatvee.expr import guards
from hatvee.expr.definition import Definition
from hatvee.expr.derivatives import matrices, pullback
from hatvee.expr.graph import Graph, repeat
from hatvee.expr.moves import broadcast_to
from hatvee.expr.nodes import Node, literal, symbol
from hatvee.groups import Side, blocks
from hatvee.groups.access import factors, formulas_of
from hatvee.groups.group import Block


class Space(NamedTuple):
    """Where an argument or the result lies, and the side on which it is perturbed."""

    kind: Any  # a manifold, or ARRAY
    side: Side


class _Motion(NamedTuple):
    """How an element changes: by a tangent vector `delta`, on the side of its space."""

    space: Space
    delta: Node


class Derivative:
    """The derivative of a graph's one output in some of its inputs. `value` is that output."""

    def __init__(self, graph: Graph, inputs: Mapping[Node, Space], output: Space):
        (self.value,) = _opened(graph, graph.inputs)
        self._followers: dict[Node, Node] = {}  # for each node that changes, its twin in the second graph
        self._motions: dict[Node, _Motion] = {}  # for those that are elements, if their tangent vector is known

        self._deltas = [self._perturb(x, space) for x, space in inputs.items()]
        for node in Graph(graph.inputs, [self.value]).nodes:
            if any(arg in self._followers for arg in node.args):
                self._follow(node)
        self._change = self._change_of(self.value, output)

    def matrices(self) -> list[Node]:
        """The Jacobian in each input."""
        return matrices(self.pull, self._change.shape)

    def pull(self, cotangent: Node, guard: guards.Guard = guards.in_branches) -> list[Node]:
        """The cotangent of each input."""
        parts = pullback(self._change, cotangent, self._deltas, guard)
        return Graph(list(self._followers.values()), parts).inline(list(self._followers))

    def _perturb(self, x: Node, space: Space) -> Node:
        if space.kind is ARRAY:
            self._followers[x] = symbol(x.shape)
            return self._followers[x]
        delta = symbol((space.kind.dof,))
        self._move(x, _Motion(space, delta))
        return delta

    def _move(self, element: Node, motion: _Motion) -> None:
        self._motions[element] = motion
        self._followers[element] = _to_params(motion.space).call([element, motion.delta])[0]

    def _follow(self, node: Node) -> None:
        block = _block(node)
        if block is None or not self._suits(block, node):
            self._followers[node] = repeat(node, [self._followers.get(arg, arg) for arg in node.args])
        elif blocks.kinds(block)[0] is block.group:
            self._move(node, _Motion(Space(block.group, "right"), self._by_block(block, node)))
        else:
            self._followers[node] = self._by_block(block, node)

    def _suits(self, block: Block, node: Node) -> bool:
        """Whether to use the block. If no argument's tangent vector is known, `params` are the shorter way."""
        if block.operation == "compose" and Block(block.group, "exp") in map(_block, node.args):
            return True  # X ⊕ τ
        elements = [arg for arg, kind in zip(node.args, blocks.kinds(block)[1:], strict=True) if kind is block.group]
        return any(self._motion_of(element, block.group) for element in elements)

    def _by_block(self, block: Block, node: Node) -> Node:
        spaces = [Space(kind if kind is block.group else ARRAY, "right") for kind in blocks.kinds(block)[1:]]
        changes = [self._change_of(arg, space) for arg, space in zip(node.args, spaces, strict=True)]
        return blocks.linearized(block).definition.call([node, *node.args, *changes])[0]

    def _change_of(self, node: Node, space: Space) -> Node:
        """How a node changes, as a tangent vector of this space."""
        follower = self._followers.get(node, node)
        if space.kind is ARRAY:
            return follower
        if follower is node:
            return literal(np.zeros((*node.shape[:-1], space.kind.dof)))
        motion = self._motion_of(node, space.kind)
        if _block(node) == (exp := Block(space.kind, "exp")):
            motion = _Motion(Space(space.kind, "right"), self._by_block(exp, node))
        if motion is None:
            return _to_tangent(space).call([node, follower])[0]
        if motion.space.side == space.side:
            return motion.delta
        formulas = formulas_of(space.kind)
        frame = node if space.side == "left" else formulas.inverse.definition.call([node])[0]
        (adjoint,) = formulas.adjoint.definition.call([frame])
        return (adjoint @ motion.delta[..., None])[..., 0]

    def _motion_of(self, element: Node, kind: Any) -> _Motion | None:
        """The motion of an element, if it is known. It may be part of a larger one, as a pose's rotation is."""
        whole, start = self._origin(element)
        if whole not in self._motions:
            return None
        space, delta = self._motions[whole]
        first = factors(space.kind).get((kind, start))
        if first is None:
            return None
        return _Motion(Space(kind, space.side), delta[..., first : first + kind.dof])

    def _origin(self, element: Node) -> tuple[Node, int]:
        """The node that this one's numbers were copied from, if they lie side by side there, and where they start."""
        node = element
        start = 0
        while node not in self._motions and node.ndim == 1 and all(arg.ndim == 1 for arg in node.args):
            if node.op == "reshape":
                node = node.args[0]
            elif node.op == "take" and (source := _source_of_run(node, start, element.size)):
                node, start = source
            else:
                break
        return node, start


def _block(node: Node) -> Block | None:
    return node.detail.definition.label if node.op == "call" else None


def _source_of_run(take: Node, start: int, length: int) -> tuple[Node, int] | None:
    """The argument that holds these numbers of a `take` side by side, and where they start in it."""
    places = take.detail[start : start + length]
    first = int(places[0])
    if not np.array_equal(places, np.arange(first, first + length)):
        return None
    for arg in take.args:
        if 0 <= first <= arg.size - length:
            return arg, first
        first -= arg.size
    return None


def _opened(graph: Graph, args: Sequence[Node]) -> list[Node]:
    """The graph's outputs on these arguments, with every call inlined that hides an operation with a block."""
    calls: dict[tuple[object, ...], list[Node]] = {}

    def expand(node: Node, args: list[Node]) -> Node:
        node = repeat(node, args)
        if node.op != "call":
            return node
        definition, output = node.detail
        key = (definition, *args)
        if key not in calls:
            calls[key] = definition.graph.walk(args, expand) if _hides_blocks(definition) else definition.call(args)
        return broadcast_to(calls[key][output], node.shape)

    return graph.walk(args, expand)


def _hides_blocks(definition: Definition) -> bool:
    """A formula of the library that has branches stays closed, since out here they would be given needless guards."""
    if definition.label is not None or definition.pullback_graph or not definition.calls_labelled:
        return False
    return definition.recorded or all(node.op != "where" for node in definition.graph.nodes)


# Between tangent vectors and `params`. Each takes an element and its change, and matters only by its pullback.


@cache
def _to_params(space: Space) -> Definition:
    pull_plus = getattr(formulas_of(space.kind), f"pull_plus_{space.side}")
    return Definition(
        lambda params, delta: params,
        [(space.kind.param_size,), (space.kind.dof,)],
        pullback=lambda cotangent, _, params, delta: (cotangent, pull_plus(params, cotangent)),
    )


@cache
def _to_tangent(space: Space) -> Definition:
    pull_minus = getattr(formulas_of(space.kind), f"pull_minus_{space.side}")
    return Definition(
        lambda params, moved: np.zeros(space.kind.dof),
        [(space.kind.param_size,)] * 2,
        pullback=lambda cotangent, _, params, moved: (np.zeros_like(params), pull_minus(params, cotangent)),
    )
