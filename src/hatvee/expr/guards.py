"""Where a derivative must take 0 times NaN or infinity as 0, so that what is thrown away does no harm.

A guard costs several operations, so each function here picks the nodes that need one. It gets a graph's `nodes` in
order, and the `active` ones, which depend on the inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from hatvee.expr.nodes import Node

Guard: TypeAlias = Callable[[list[Node], set[Node]], set[Node]]

_SINGULAR = frozenset({"divide", "sqrt", "power", "arctan2", "exp", "expm1", "log", "log1p", "step"})
_SINGULAR |= {"log2", "log10", "fmod"}
_IN_SLOPES = frozenset({"multiply", "negative", "add", "subtract", "where", "reshape", "broadcast", "transpose"})
_IN_SLOPES |= {"rounded_multiply"}


def nowhere(nodes: list[Node], active: set[Node]) -> set[Node]:
    return set()


def everywhere(nodes: list[Node], active: set[Node]) -> set[Node]:
    return active


def in_branches(nodes: list[Node], active: set[Node]) -> set[Node]:
    """What can be NaN in a branch that `where` discards, such as the root in `where(x > 0, sqrt(x), 0)`."""
    risky: set[Node] = set()
    for node in nodes:
        calls_users_code = node.op == "call" and node.detail.definition.recorded
        if node.op in _SINGULAR or calls_users_code or not risky.isdisjoint(node.args):
            risky.add(node)
    return risky & _before(lambda node: node.op == "where", nodes, active)


def at_steep_slopes(nodes: list[Node], active: set[Node]) -> set[Node]:
    """In a pullback, the products with a slope that can be infinite, if some of their numbers are then dropped.

    The root in `sqrt(maximum(x, 0))` has such a slope. Rows of the Jacobian drop it, but columns multiply it by 0.
    """
    steep: set[Node] = set()
    for node in nodes:
        if node not in active and (node.op in _SINGULAR or (node.op in _IN_SLOPES and not steep.isdisjoint(node.args))):
            steep.add(node)
    return {node for node in _before(_drops, nodes, active) if node.op != "where" and not steep.isdisjoint(node.args)}


def _drops(node: Node) -> bool:
    return node.op == "where" or (node.op == "take" and node.detail.size < node.args[0].shape[-1])


def _before(chosen: Callable[[Node], bool], nodes: list[Node], active: set[Node]) -> set[Node]:
    """The nodes whose slopes reach the last one through a chosen node."""
    reaching = set(nodes[-1:])
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in reaching and node in active:
            reaching.update(node.args)
            if node in found or chosen(node):
                found.update(node.args)
    return found
