"""A graph with named ends, and the ways to copy one: onto other inputs, or flat for a back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hatvee.expr.arrays import Arrays
from hatvee.expr.traced import Shape, Traced, constant, number, symbol
from hatvee.lazy import lazy

_FOLDED = 4096  # numbers in the largest constant that is worked out ahead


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


class Graph:
    """The `outputs` as a function of the `inputs`."""

    def __init__(self, inputs: Sequence[Traced], outputs: Sequence[Traced]):
        self.inputs, self.outputs = list(inputs), list(outputs)

    @classmethod
    def of(cls, function: Callable[..., Any], shapes: Sequence[Shape]) -> Graph:
        """Record a function that returns an array or a tuple of them."""
        inputs = [symbol(shape) for shape in shapes]
        result = function(*inputs)
        return cls(inputs, [number(value) for value in (result if isinstance(result, tuple) else (result,))])

    @lazy
    def nodes(self) -> list[Traced]:
        return list(ordered(self.outputs, set(self.inputs)))

    def walk(self, values: Sequence[Any], apply: Callable[[Traced, list[Any]], Any]) -> list[Any]:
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

    def inline(self, values: Sequence[Traced]) -> list[Traced]:
        """The same operations on other traced values."""
        return self.walk(values, _repeat)

    def flat(self) -> Graph:
        """The same function with no calls of formulas, with small constants folded, and each operation done once."""
        done: dict[Hashable, Any] = {}
        known: dict[Traced, np.ndarray] = {}  # the values of nodes that depend on no input
        arrays = Arrays(np, np.float64)

        def expand(node: Traced, args: list[Traced]) -> Traced:
            if node.op == "input":
                return node
            if node.op == "reshape":
                (x,), (rank,) = args, node.ranks
                if x.op == "reshape" and rank == len(x.tail):  # of two in a row, only the last counts
                    (x,), (rank,) = x.args, x.ranks
                    node, args = Traced("reshape", (x,), (rank,), node.tail), [x]
                if x.shape[x.ndim - rank :] == node.tail:
                    return x
            if node.op == "call":
                formula, output = node.detail
                if (formula, *args) not in done:
                    done[formula, *args] = formula.graph.walk(args, expand)
                return done[formula, *args][output]
            key = (*signature(node), *args)
            if key not in done:
                new = _repeat(node, args)
                if node.op != "step" and new.size <= _FOLDED and all(arg in known for arg in args):
                    value = arrays.apply(new, [known[arg] for arg in args])
                    new = constant(value) if args and value.dtype != bool else new
                    known[new] = value
                done[key] = new
            return done[key]

        with np.errstate(all="ignore"):
            return Graph(self.inputs, self.walk(self.inputs, expand))

    @lazy
    def _schedule(self) -> list[tuple[Traced, list[tuple[int, int]], list[Traced]]]:
        """Each node, the arguments that have fewer leading axes than it has, and the values that it is last to use."""
        last = {arg: node for node in self.nodes for arg in node.args} | dict.fromkeys(self.outputs)
        schedule = []
        for node in self.nodes:
            lead = node.ndim - len(node.tail)
            missing = [lead - (arg.ndim - rank) for arg, rank in zip(node.args, node.ranks, strict=True)]
            short = [(i, count) for i, count in enumerate(missing) if count]
            schedule.append((node, short, [arg for arg in dict.fromkeys(node.args) if last[arg] is node]))
        return schedule


def signature(node: Traced) -> tuple[Hashable, ...]:
    """What a node does to its arguments."""
    detail = node.detail.tobytes() if isinstance(node.detail, np.ndarray) else node.detail
    return node.op, node.ranks, node.tail, detail


def _repeat(node: Traced, args: list[Traced]) -> Traced:
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    return Traced(node.op, tuple(args), node.ranks, node.tail, node.detail)


def _padded(value: Any, shape: Shape, missing: int) -> Any:
    """Put axes of length 1 between a value's batch axes and its own, so that batches line up when they broadcast."""
    if value.ndim == len(shape):
        return value
    if isinstance(value, Traced):
        return Traced("reshape", (value,), (len(shape),), (1,) * missing + shape)  # a condition must stay one
    return value.reshape(tuple(value.shape[: value.ndim - len(shape)]) + (1,) * missing + shape)
