"""The graph of a user's function as a formula. Captured numbers become an argument, so new values compile nothing.

A captured 0 or ±1 is compiled in, which makes the product with a sparse matrix cheap. If an array's pattern of those
then changes, as a mask's does, the formula is compiled once more, with the whole of that array passed at run time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from hatvee.expr.definition import Trace, reads_table
from hatvee.expr.dtypes import promotes
from hatvee.expr.graph import Graph, repeat, signature
from hatvee.expr.nodes import Captured, Node, literal, symbol, take
from hatvee.expr.traced import Traced
from hatvee.runtime.formulas import Formula

_LARGEST_PATTERN = 256  # numbers; a larger array is passed whole
_PASSED = 2  # in a pattern, the mark of a number that is passed at run time
_KEPT = 1024  # formulas
_KEPT_WITH_TABLES = 8  # each of these keeps its tables alive


class Transform(Hashable, Protocol):
    """What to make of a recorded graph, such as its Jacobian."""

    def __call__(self, graph: Graph) -> Trace: ...


class Lifted(NamedTuple):
    """Call `formula` on the graph's own arguments, and then on the `captured` values."""

    formula: Formula
    captured: list[Any]  # tensors and values of an enclosing trace, and last one array of all the captured numbers


class _Version(NamedTuple):
    """A formula, and the pattern that it has for each constant. With None, all of that constant is passed."""

    formula: Formula
    patterns: list[bytes | None]


@dataclass
class _Latest:
    """Holds the most general version so far, for the graphs of one structure."""

    version: _Version | None = None


def lift(graph: Graph, transform: Transform, name: str) -> Lifted:
    """The formula for `transform(graph)`."""
    outer = [node for node in graph.nodes if node.op == "input"]
    constants = [node for node in graph.nodes if node.op == "constant"]
    double = any(map(_needs_float64, graph.nodes))
    find = _latest_with_tables if reads_table(graph) else _latest
    latest = find((_structure(graph), transform, name, double))

    patterns = [_pattern(node) for node in constants]
    version = latest.version
    if version is not None:
        patterns = [old if old == new else None for old, new in zip(version.patterns, patterns, strict=True)]
    if version is None or version.patterns != patterns:
        closed = Graph(graph.inputs + outer, graph.outputs)
        trace = transform(_with_numbers_as_input(closed, constants, patterns))
        shapes = [x.shape for x in trace.graph.inputs]
        formula = Formula(trace, *shapes, name=name, recorded=True, double=double)
        version = latest.version = _Version(formula, patterns)

    passed = [node.detail[_is_passed(node, pattern)] for node, pattern in zip(constants, patterns, strict=True)]
    others = [Traced(x) if x.detail is None else x.detail for x in outer]
    return Lifted(version.formula, [*others, np.concatenate([np.empty(0), *passed])])


def captured_lengths(graph: Graph) -> frozenset[int]:
    """The lengths of the graph's results that no input has, but some captured array of data."""
    unexplained = {length for y in graph.outputs for length in y.shape}
    unexplained -= {length for x in graph.inputs for length in x.shape}
    arrays = [node for node in graph.nodes if node.op == "constant" and node.shape and node.shape[0] in unexplained]
    return frozenset(node.shape[0] for node in arrays if ((node.detail != 0) & (abs(node.detail) != 1)).any())


@lru_cache(maxsize=_KEPT)
def _latest(key: Hashable) -> _Latest:
    return _Latest()


@lru_cache(maxsize=_KEPT_WITH_TABLES)
def _latest_with_tables(key: Hashable) -> _Latest:
    return _Latest()


def _structure(graph: Graph) -> Hashable:
    """All that there is to a graph but the numbers of its constants."""
    places = {node: place for place, node in enumerate([*graph.inputs, *graph.nodes])}
    parts: list[Hashable] = [tuple(x.shape for x in graph.inputs), tuple(places[y] for y in graph.outputs)]
    for node in graph.nodes:
        if node.args:
            parts.append((*signature(node), *[places[arg] for arg in node.args]))
        else:
            parts.append((node.op, node.shape))
    return tuple(parts)


def _needs_float64(node: Node) -> bool:
    if isinstance(node, Captured):
        return promotes(node.dtype)
    return node.op == "call" and node.detail.definition.double


def _pattern(constant: Node) -> bytes | None:
    """One signed byte for each number: the number if it is 0 or ±1, and else `_PASSED`."""
    if constant.size > _LARGEST_PATTERN or (isinstance(constant, Captured) and constant.dtype == bool):
        return None
    numbers = constant.detail.ravel().tolist()
    return bytes([int(x) % 256 if x in (0.0, 1.0, -1.0) else _PASSED for x in numbers])


def _is_passed(constant: Node, pattern: bytes | None) -> np.ndarray:
    if pattern is None:
        return np.ones(constant.shape, bool)
    return np.frombuffer(pattern, np.int8).reshape(constant.shape) == _PASSED


def _with_numbers_as_input(graph: Graph, constants: Sequence[Node], patterns: Sequence[bytes | None]) -> Graph:
    """A copy of the graph that reads the numbers which are passed from one more input."""
    masks = [_is_passed(node, pattern) for node, pattern in zip(constants, patterns, strict=True)]
    count = sum(int(passed.sum()) for passed in masks)
    numbers = symbol((count,))
    values = []
    start = 0
    for node, passed in zip(constants, masks, strict=True):
        index = start + np.cumsum(passed).reshape(node.shape) - 1
        start += int(passed.sum())
        if passed.all():
            values.append(take([numbers], index))
        elif passed.any():
            index = np.where(passed, index, count + 1 + np.where(passed, 0, node.detail))
            values.append(take([numbers, literal([-1, 0, 1])], index))
        else:
            values.append(literal(node.detail))
    inputs = [symbol(x.shape) for x in graph.inputs]
    outputs = Graph([*graph.inputs, *constants], graph.outputs).walk(inputs + values, _rounded_as_in_numpy)
    return Graph([*inputs, numbers], outputs)


def _rounded_as_in_numpy(node: Node, args: list[Node]) -> Node:
    """A product that the user wrote is not fused with a sum. Those inside the library's formulas still are."""
    if node.op == "multiply":
        return Node("rounded_multiply", tuple(args), node.ranks, node.tail)
    return repeat(node, args)
