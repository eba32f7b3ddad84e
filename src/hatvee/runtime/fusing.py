"""Chains of elementwise operations on large arrays, compiled into few passes over the numbers.

A cost over many samples, such as `sum(log(cosh(X @ R)))`, is far too large to unroll. On whole arrays, each of its
operations and of its derivative's would write a temporary that does not fit the cache. Chains that have operations in
common, as a function and its derivative do, share a pass.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hatvee.expr.graph import Graph, ordered, repeat
from hatvee.expr.nodes import Node, is_condition, symbol, take
from hatvee.expr.scalars import Line
from hatvee.runtime.unrolling import unroll

if TYPE_CHECKING:
    from hatvee.native.lines import CompiledLine

_LARGE = 2**13  # numbers in an array
_SHORTEST = 4  # operations in a chain that repay compiling it
_MOST_CHAINS = 16  # in a graph; passes are compiled apart, and repeat what they have in common
_LEFT_TO_NUMPY = "power", "log2", "log10"  # a line calls the C library for each number, and NumPy may use vectors


class _Chain(NamedTuple):
    """The operations that lead to an array that is used whole, from others that are stored anyway."""

    links: list[Node]  # each after its arguments
    arrays: list[Node]

    @property
    def end(self) -> Node:
        return self.links[-1]


def fused(graph: Graph) -> Graph:
    """The graph with a step in place of the long chains of each pass."""
    used_whole = {*graph.outputs, *(arg for node in graph.nodes for arg in node.args if not _continues(arg, node))}
    ends = {node for node in used_whole if _is_elementwise(node) and node.size >= _LARGE and not is_condition(node)}
    chains = [chain for node in graph.nodes if node in ends and (chain := _chain_to(node, ends))]
    if not 0 < len(chains) <= _MOST_CHAINS:
        return graph

    results: dict[Node, Node] = {}
    for together in _passes(graph, chains):
        results |= _as_step(together)
    new = {x: x for x in graph.inputs}
    for node in ordered(graph.outputs, set(graph.inputs), lambda node: results.get(node, node).args):
        source = results.get(node, node)
        new[node] = repeat(source, [new[arg] for arg in source.args])
    return Graph(graph.inputs, [new[y] for y in graph.outputs])


def _is_elementwise(node: Node) -> bool:
    is_arithmetic = node.detail is None and node.op not in ("input", "reshape", "broadcast")
    return is_arithmetic and not any(node.ranks) and node.op not in _LEFT_TO_NUMPY


def _continues(arg: Node, node: Node) -> bool:
    """Whether both can stand in one chain."""
    return _is_elementwise(arg) and _is_elementwise(node) and arg.shape == node.shape


def _chain_to(end: Node, ends: set[Node]) -> _Chain | None:
    """None if it is short."""

    def is_link(node: Node) -> bool:
        return node is end or (_continues(node, end) and node not in ends)

    nodes = list(ordered([end], set(), lambda node: node.args if is_link(node) else ()))
    links = [node for node in nodes if is_link(node)]
    arrays = [node for node in nodes if not is_link(node) and (node.op != "constant" or node.shape)]
    if len(links) < _SHORTEST or not arrays or any(map(is_condition, arrays)):
        return None
    return _Chain(links, arrays)


def _passes(graph: Graph, chains: list[_Chain]) -> list[list[_Chain]]:
    """Chains go together if they share a link, and equally many chains lead up to each. So no pass awaits itself."""
    ends = {chain.end for chain in chains}
    depth = dict.fromkeys(graph.inputs, 0)
    for node in graph.nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node in ends)

    def belong_together(first: _Chain, second: _Chain) -> bool:
        return depth[first.end] == depth[second.end] and not set(first.links).isdisjoint(second.links)

    passes: list[list[_Chain]] = []
    for chain in chains:
        if together := next((others for others in passes if belong_together(others[0], chain)), None):
            together.append(chain)
        else:
            passes.append([chain])
    return passes


def _as_step(chains: list[_Chain]) -> dict[Node, Node]:
    """For the end of each chain, its part of one step. Nothing if they are too long to unroll."""
    numbers = {array: symbol(()) for chain in chains for array in chain.arrays}
    arrays = tuple(numbers)
    inputs = list(numbers.values())
    for node in dict.fromkeys(link for chain in chains for link in chain.links):
        numbers[node] = repeat(node, [numbers.get(arg, arg) for arg in node.args])
    line = unroll(Graph(inputs, [numbers[chain.end] for chain in chains]))
    if line is None:
        return {}
    step = Node("step", arrays, (0,) * len(arrays), (len(chains),), _Pass(line))
    return {chain.end: take([step], np.array(k)) for k, chain in enumerate(chains)}


class _Pass:
    """Runs a line of single numbers on arrays of one shape. Its results lie along a new last axis."""

    def __init__(self, line: Line):
        self._line = line
        self._kernels: dict[tuple[np.dtype, tuple[int, ...]], CompiledLine] = {}

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        first = arrays[0]
        flat = [array.reshape(-1) for array in arrays]
        shared = tuple(k for k, numbers in enumerate(flat) if numbers.strides == (0,))
        flat = [numbers if k in shared else np.ascontiguousarray(numbers) for k, numbers in enumerate(flat)]
        results = np.empty((len(self._line.outputs), first.size), first.dtype)  # so that each is contiguous
        self._kernel(first.dtype, len(arrays), shared).fill(flat, list(results), first.size)
        return results.T.reshape(*first.shape, len(results))

    def _kernel(self, dtype: np.dtype, inputs: int, shared: tuple[int, ...]) -> CompiledLine:
        if (dtype, shared) not in self._kernels:
            from hatvee.native.lines import CompiledLine, Signature

            signature = Signature(((),) * inputs, ((),) * len(self._line.outputs), dtype, shared=shared, flat=True)
            self._kernels[dtype, shared] = CompiledLine(self._line, signature)
        return self._kernels[dtype, shared]
