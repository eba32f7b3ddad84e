"""Users' functions as formulas. Captured numbers become arguments, so equal structure shares one formula."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from hatvee.expr.graph import Graph, signature
from hatvee.expr.traced import Traced, constant, take
from hatvee.runtime.formulas import Formula

_FOLDED = 256  # in a captured array up to this size, 0 and ±1 are compiled in


class Transform(Hashable, Protocol):
    """What to make of a recorded graph, such as its Jacobian."""

    @property
    def packed(self) -> Sequence[int]: ...

    def __call__(self, graph: Graph) -> Sequence[Traced]: ...


def recorded(graph: Graph, transform: Transform, name: str) -> tuple[Formula, list[Any]]:
    """The formula for `transform(graph)`, and the captured values to pass after the graph's own arguments."""
    outer = [node for node in graph.nodes if node.op == "input"]  # captured tensors, and inputs of an enclosing trace
    places = {node: i for i, node in enumerate([*graph.inputs, *graph.nodes])}
    structure: list[Hashable] = [
        tuple(x.shape for x in graph.inputs),
        tuple(places[y] for y in graph.outputs),
    ]
    numbers = [np.empty(0)]
    for node in graph.nodes:
        if node.op == "constant" and node.size > _FOLDED:
            structure.append(("numbers", node.shape))
            numbers.append(node.detail.ravel())
        elif node.op == "constant":
            free = _free(node)
            structure.append((node.shape, np.where(free, 2, node.detail).tobytes()))
            numbers.append(node.detail[free])
        elif node.op == "input":
            structure.append(node.shape)
        else:
            structure.append((*signature(node), *(places[arg] for arg in node.args)))
    captured = np.concatenate(numbers)
    recording = _Recording(tuple(structure), transform, name, [Graph(graph.inputs + outer, graph.outputs)])
    return _formula(recording, len(captured)), [*(x if x.detail is None else x.detail for x in outer), captured]


@dataclass(frozen=True)
class _Recording:
    structure: tuple[Hashable, ...]
    transform: Transform
    name: str
    graph: list[Graph] = field(compare=False)  # emptied when used, so that the cache holds none of the user's data


def _free(node: Traced) -> np.ndarray:
    """Which numbers of a constant are passed at run time."""
    return _unusual(node) | (node.size > _FOLDED)


def _unusual(node: Traced) -> np.ndarray:
    return (node.detail != 0) & (np.abs(node.detail) != 1)


@lru_cache(maxsize=1024)
def _formula(recording: _Recording, count: int) -> Formula:
    graph = recording.graph.pop()
    constants = [node for node in graph.nodes if node.op == "constant"]

    def lifted(*args: Traced) -> tuple[Traced, ...]:
        *inputs, numbers = args
        values, start = [], 0
        for node in constants:
            free = _free(node)
            index = start + np.cumsum(free).reshape(node.shape) - 1
            start += int(free.sum())
            if free.all():
                values.append(take([numbers], index))
            else:
                index = np.where(free, index, count + 1 + np.where(free, 0, node.detail))
                values.append(take([numbers, constant([-1, 0, 1])], index) if free.any() else node)
        outputs = Graph(graph.inputs + constants, graph.outputs).inline(inputs + values)
        return tuple(recording.transform(Graph(inputs, outputs)))

    shapes = [*(x.shape for x in graph.inputs), (count,)]
    ready = Graph.of(lifted, shapes)
    formula = Formula(
        lambda *args: tuple(ready.inline(args)),
        *shapes,
        name=recording.name,
        packed=recording.transform.packed,
    )
    formula.recorded = True
    lengths = {node.shape[0] for node in constants if node.ndim and _unusual(node).any()}
    given, made = ({length for x in ends for length in x.shape} for ends in (graph.inputs, graph.outputs))
    formula.captured_lengths = frozenset(lengths & made - given)
    return formula
