"""Shape checks: calls that keep the rule for batch axes, but whose trace suggests another meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hatvee.calculus.arguments import Leaf
from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.expr.graph import Graph

LONG = 16  # a shorter captured array is taken for a vector, whatever the batch


def check_captured(name: str, lengths: frozenset[int], batch: Shape, long: int = LONG) -> None:
    """Refuse a function that seems to have captured the data of its whole batch, and would give N × N results."""
    if batch and batch[-1] > long and batch[-1] in lengths:
        raise InputError(
            f"{name} captures an array of length {batch[-1]}, as long as the batch, so each element would meet "
            "all of it. Pass it as an argument: annotated hv.Scalar if it is one number for each element, or hv.Vector "
            "or hv.Matrix if each element does take the whole"
        )


def check_matrices(found: Sequence[Leaf], trace: Callable[[], Graph]) -> None:
    """Refuse `F @ x + u` for an unannotated square F, which would give one result for each row of F.

    The signs are that nothing else has a batch, and that a result is as long as a row.
    """
    batched = {place: leaf for place, leaf in enumerate(found) if leaf.batch}
    if not batched or not all(leaf.unannotated and leaf.batch == leaf.shape != (1,) for leaf in batched.values()):
        return
    graph = trace()
    for place, leaf in batched.items():
        (n,) = leaf.shape
        name = leaf.unannotated
        if any(n in y.shape for y in graph.outputs) and is_factor(graph, place):
            raise InputError(
                f"the argument {name!r} has shape {(n, n)}, and stands beside `@`. If it is a matrix, annotate it "
                f"`{name}: hv.Matrix`; if it is {n} vectors, `{name}: hv.Vector`"
            )


def is_factor(graph: Graph, place: int) -> bool:
    """Whether an input is on just one side of an `@` between two vectors, here or in a `jit` function called here."""
    x = graph.inputs[place]
    found = False
    for node in graph.nodes:
        if node.op == "matmul" and node.size == 1:  # each side is a vector, reshaped to a row or a column
            found |= sum(arg.size == x.size and len(arg.args) == 1 and arg.args[0] is x for arg in node.args) == 1
        elif node.op == "call" and (inner := node.detail.definition).recorded:
            found |= any(arg is x and is_factor(inner.graph, k) for k, arg in enumerate(node.args))
    return found
