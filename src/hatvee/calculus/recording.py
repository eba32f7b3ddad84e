"""The one front end for users' functions: from a function and the layouts of its arguments to a formula.

`jit`, `jacobian`, the solver's terms and losses, the filters' models and `integrate_ode` all come through `record`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hatvee.calculus.arguments import (
    ARRAY,
    Layout,
    Leaf,
    flatten,
    is_array,
    is_tuple,
    leaves,
    single_elements,
    skeleton,
    unflatten,
)
from hatvee.calculus.parameters import Parameter, parameters
from hatvee.calculus.shape_checks import check_captured, check_matrices
from hatvee.errors import HatveeError, InputError, TraceError
from hatvee.expr import Shape, Traced, number
from hatvee.expr.definition import Trace
from hatvee.expr.graph import Graph
from hatvee.expr.nodes import as_node, limited_trace, symbol
from hatvee.expr.traced import ARGUMENT
from hatvee.expr.tracing import run_traced
from hatvee.runtime import Formula
from hatvee.runtime.captures import Transform, captured_lengths, lift

# From the layouts of the arguments and the result: what to make of the graph, and the layout of what that gives.
Outputs: TypeAlias = Callable[[tuple[Layout, ...], Layout], tuple[Transform, Layout]]

_MAX_PLANS = 256


class Recording(NamedTuple):
    """A recorded function. Call `formula` on the arguments' arrays and then `captured`, and lay out the `result`.

    It pickles and copies as what was recorded, whatever the function would do now.
    """

    formula: Formula
    captured: list[Any]  # tensors and values of an enclosing trace, and last one array of all the captured numbers
    result: Layout
    captured_lengths: frozenset[int]  # the lengths of results that only a captured array explains


class Plan(NamedTuple):
    """A recording, and how the arguments of one call fit it."""

    recording: Recording
    leaves: list[Leaf]
    batch: Shape


@dataclass(frozen=True)
class _Value:
    packed: tuple[int, ...]

    def __call__(self, graph: Graph) -> Trace:
        return Trace(graph, self.packed)


def value_only(layouts: tuple[Layout, ...], result: Layout) -> tuple[Transform, Layout]:
    return _Value(tuple(k for k, single in enumerate(single_elements(result)) if single)), result


def record(
    function: Callable[..., Any],
    layouts: Sequence[Layout],
    declared: Sequence[Parameter] | None = None,
    *,
    name: str | None = None,
    outputs: Outputs = value_only,
    kept: dict[Hashable, Any] | None = None,
) -> Plan:
    """Split the arguments into batch and element, trace the function on one element, and check the shapes.

    `declared` stands in for the function's own parameters. A recording in `kept` is used again for elements of the
    same kinds and shapes, and a new one is put there.
    """
    if not callable(function):
        raise InputError(f"the function is {function!r:.80}; it must be callable")
    given = _Call(function, name or name_of(function), tuple(layouts))
    found, batch = leaves(layouts, parameters(function, len(layouts)) if declared is None else declared)
    key = (tuple(map(skeleton, layouts)), tuple(leaf.shape for leaf in found))
    recording = None if kept is None else kept.get(key)
    if recording is None:
        graph, result = _trace_or_explain(given, found)
        transform, result = outputs(given.layouts, result)
        formula, captured = lift(graph, transform, given.name)
        recording = Recording(formula, captured, result, captured_lengths(graph))
    check_captured(given.name, recording.captured_lengths, batch)
    check_matrices(found, lambda: _trace(given, found)[0])
    if kept is not None:
        remember(kept, key, recording, recording.captured)
    return Plan(recording, found, batch)


def remember(plans: dict[Hashable, Any], key: Hashable, plan: object, captured: Sequence[object] = ()) -> None:
    """Keep a plan, unless it has captured more than numbers: tensors, or values of an enclosing trace."""
    if len(captured) > 1:
        return
    if len(plans) > _MAX_PLANS:
        plans.clear()
    plans[key] = plan


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class _Call(NamedTuple):
    function: Callable[..., Any]
    name: str
    layouts: tuple[Layout, ...]


def _trace(call: _Call, found: Sequence[Leaf]) -> tuple[Graph, Layout]:
    """Run the function on one element of each array. Gives its graph, and the layout of its result."""
    inputs = [symbol(leaf.shape) for leaf in found]

    def run() -> object:
        arrays = (Traced(x, leaf.dtype, frozen=ARGUMENT) for x, leaf in zip(inputs, found, strict=True))
        with limited_trace():
            return call.function(*unflatten((tuple, call.layouts), arrays))

    value = run_traced(run)
    if isinstance(value, dict):
        raise TraceError(f"{call.name} returned a dict; return its values as a tuple or a NamedTuple")
    results: list[Any] = []
    layout = flatten(number(value) if isinstance(value, list) else value, results)
    if not results:
        raise TraceError(f"{call.name} returned {value!r:.80}; it must return elements, arrays or numbers")
    outputs = [as_node(np.frombuffer(y) if type(y) is bytes else y) for y in results]
    return Graph(inputs, outputs), _of_floats(layout)


def _of_floats(layout: Layout) -> Layout:
    """A formula gives conditions and whole numbers as floats."""
    kind, detail = layout
    if is_tuple(kind):
        return kind, tuple(map(_of_floats, detail))
    return (ARRAY, detail) if is_array(kind) else layout


def _trace_or_explain(call: _Call, found: list[Leaf]) -> tuple[Graph, Layout]:
    """An unannotated matrix arrives as one of its rows. If the function fails for that reason, say so."""
    try:
        return _trace(call, found)
    except (IndexError, ValueError) as error:
        if isinstance(error, HatveeError):
            raise
        for place, leaf in enumerate(found):
            if leaf.unannotated and leaf.batch and _traces_with_matrix(call, found, place):
                name = leaf.unannotated
                raise InputError(
                    f"the argument {name!r} has shape {leaf.batch + leaf.shape}, and without an annotation each row "
                    f"is one element, on which {call.name} fails. If it is a matrix, annotate it `{name}: hv.Matrix`"
                ) from error
        raise


def _traces_with_matrix(call: _Call, found: list[Leaf], place: int) -> bool:
    leaf = found[place]
    changed = [*found[:place], leaf._replace(shape=leaf.batch[-1:] + leaf.shape), *found[place + 1 :]]
    try:
        _trace(call, changed)
    except (IndexError, TypeError, ValueError):
        return False
    return True
