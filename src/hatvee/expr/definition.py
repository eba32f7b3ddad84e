"""What a formula is, apart from how it runs: a function, the shapes of its arguments, and its graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from hatvee.expr.graph import Graph
from hatvee.expr.nodes import Node, as_node, symbol
from hatvee.expr.shapes import Shape
from hatvee.expr.tables import Table
from hatvee.expr.traced import ARGUMENT, Traced
from hatvee.expr.tracing import run_traced
from hatvee.lazy import lazy


class Packed:
    """Marks a result that comes back as `bytes` for one element in float64, which is quicker to make than an array."""

    def __init__(self, value: object):
        self.value = value


class Trace(NamedTuple):
    graph: Graph
    packed: tuple[int, ...]  # the positions of the outputs that are `Packed`


class Call(NamedTuple):
    """The `detail` of a node that calls another graph."""

    definition: Definition
    output: int


class Definition:
    """A function of arrays with these `shapes`, which returns an array or a tuple of them. It is traced at first use.

    `pullback(cotangent, output, *args)` replaces the automatic derivative, and returns a cotangent for each argument.
    A `recorded` one stands for a user's function, and its last argument holds the numbers which that captured.
    A `double` one works in float64 even on float32 arguments.
    A `label` tells a higher layer which of its operations this is.
    """

    def __init__(
        self,
        function: Callable[..., Any] | Trace,
        shapes: Sequence[Shape],
        pullback: Callable[..., tuple[Any, ...]] | None = None,
        recorded: bool = False,
        double: bool = False,
        label: Hashable = None,
    ):
        self.function = function
        self.shapes = tuple(shapes)
        self.pullback = pullback
        self.recorded = recorded
        self.double = double
        self.label = label

    @lazy
    def trace(self) -> Trace:
        return self.function if isinstance(self.function, Trace) else trace(self.function, self.shapes)

    @lazy
    def graph(self) -> Graph:
        return self.trace.graph

    @lazy
    def pullback_graph(self) -> Graph | None:
        if self.pullback is None:
            return None
        result = self.graph.outputs[0].shape
        return trace(self.pullback, (result, result, *self.shapes)).graph

    @lazy
    def reads_table(self) -> bool:
        return reads_table(self.graph)

    @lazy
    def calls_labelled(self) -> bool:
        """Whether it calls a definition with a label, directly or not."""
        called = (node.detail.definition for node in self.graph.nodes if node.op == "call")
        return any(other.label is not None or other.calls_labelled for other in called)

    def call(self, args: Sequence[Node]) -> list[Node]:
        """A node for each output. The arguments may have batch axes."""
        ranks = tuple(map(len, self.shapes))
        return [Node("call", tuple(args), ranks, y.shape, Call(self, k)) for k, y in enumerate(self.graph.outputs)]

    def __getstate__(self) -> dict[str, object]:
        """The graphs travel, and not the functions, whose globals may have changed since they were traced."""
        state = {"function": self.trace, "shapes": self.shapes, "recorded": self.recorded, "double": self.double}
        state["label"] = self.label
        if _is_hatvees_own(self.pullback):  # it may call ever larger formulas, so that its graphs have no end
            return state | {"pullback": self.pullback}
        return state | {"pullback": None, "pullback_graph": self.pullback_graph}


def _is_hatvees_own(function: object) -> bool:
    """Whether this is a function of hatvee's that pickle can find by its name."""
    return (
        isinstance(function, FunctionType)
        and function.__module__.startswith("hatvee.")
        and "<" not in function.__qualname__
    )


def reads_table(graph: Graph) -> bool:
    """Whether the graph, or one that it calls, holds a table, which may be large."""
    for node in graph.nodes:
        if isinstance(node.detail, Table) or (node.op == "call" and node.detail.definition.reads_table):
            return True
    return False


def trace(function: Callable[..., Any], shapes: Sequence[Shape]) -> Trace:
    """Record a function that returns an array or a tuple of them."""
    inputs = [symbol(shape) for shape in shapes]
    result = run_traced(lambda: function(*(Traced(x, frozen=ARGUMENT) for x in inputs)))
    results = result if isinstance(result, tuple) else (result,)
    outputs = [as_node(value.value if isinstance(value, Packed) else value) for value in results]
    packed = tuple(k for k, value in enumerate(results) if isinstance(value, Packed))
    return Trace(Graph(inputs, outputs), packed)


def step(function: Callable[..., Any], shape: Shape, *args: object) -> Traced:
    """Record whole-array work with a result of this shape. It has no derivative but its formula's `pullback`.

    `function` gets the arguments, and returns the result, with the same batch axes in front of each.
    """
    values = tuple(map(as_node, args))
    return Traced(Node("step", values, tuple(value.ndim for value in values), shape, function))
