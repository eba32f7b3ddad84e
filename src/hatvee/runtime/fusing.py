"""Chains of elementwise operations on large arrays, each as one compiled pass over the numbers.

A cost over many samples, such as `sum(log(cosh(X @ R)))`, is far too large to unroll. On whole arrays, each of its
operations and of its derivative's would write a temporary that does not fit the cache.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from hatvee.expr.graph import Graph, ordered, repeat
from hatvee.expr.nodes import Node, is_condition, symbol

_LARGE = 2**13  # numbers in an array
_SHORTEST = 4  # operations in a chain that repay compiling it
_MOST_CHAINS = 16  # in a graph; each is compiled apart, and repeats what it shares with another

OnNumbers = Callable[..., np.ndarray]  # a graph of single numbers, run on flat arrays of them


def fused(graph: Graph, compiled: Callable[[Graph], OnNumbers]) -> Graph:
    """The graph with a step in place of each long chain."""
    used_whole = {*graph.outputs, *(arg for node in graph.nodes for arg in node.args if not _continues(arg, node))}
    ends = {node for node in used_whole if _is_elementwise(node) and node.size >= _LARGE and not is_condition(node)}
    steps = {end: step for end in ends if (step := _as_step(end, ends, compiled)) is not None}
    if not 0 < len(steps) <= _MOST_CHAINS:
        return graph
    new = {x: x for x in graph.inputs}
    for node in ordered(graph.outputs, set(graph.inputs), lambda node: steps.get(node, node).args):
        source = steps.get(node, node)
        new[node] = repeat(source, [new[arg] for arg in source.args])
    return Graph(graph.inputs, [new[y] for y in graph.outputs])


def _is_elementwise(node: Node) -> bool:
    is_arithmetic = node.detail is None and node.op not in ("input", "reshape", "broadcast")
    return is_arithmetic and not any(node.ranks)


def _continues(arg: Node, node: Node) -> bool:
    """Whether both can stand in one chain."""
    return _is_elementwise(arg) and _is_elementwise(node) and arg.shape == node.shape


def _as_step(end: Node, ends: set[Node], compiled: Callable[[Graph], OnNumbers]) -> Node | None:
    """The chain that leads to this end from arrays that are stored anyway, or None if it is short."""

    def is_link(node: Node) -> bool:
        return node is end or (_continues(node, end) and node not in ends)

    nodes = list(ordered([end], set(), lambda node: node.args if is_link(node) else ()))
    links = [node for node in nodes if is_link(node)]
    arrays = [node for node in nodes if not is_link(node) and (node.op != "constant" or node.shape)]
    if len(links) < _SHORTEST or not arrays or any(map(is_condition, arrays)):
        return None
    numbers = {array: symbol(()) for array in arrays}
    inputs = list(numbers.values())
    for node in links:
        numbers[node] = repeat(node, [numbers.get(arg, arg) for arg in node.args])
    function = compiled(Graph(inputs, [numbers[end]]))
    return Node("step", tuple(arrays), (0,) * len(arrays), (), partial(_on_flat, function))


def _on_flat(function: OnNumbers, *arrays: np.ndarray) -> np.ndarray:
    return function(*(array.reshape(-1) for array in arrays)).reshape(arrays[0].shape)
