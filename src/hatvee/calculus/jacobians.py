"""Jacobians on the manifold: J[o, i] = d/dδ (f(X ⊕ᵢ δ) ⊖ₒ f(X)) at δ = 0, for either side i and o."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hatvee.calculus.arguments import ARRAY, STATIC, Layout, is_array, is_tuple, single_elements
from hatvee.calculus.compiled import Compiled
from hatvee.calculus.parameters import Parameter
from hatvee.calculus.recording import name_of
from hatvee.calculus.tangents import Derivative, Space
from hatvee.errors import InputError
from hatvee.expr.definition import Trace
from hatvee.expr.graph import Graph
from hatvee.groups import Side
from hatvee.groups.manifold import is_right


@dataclass(frozen=True)
class _Jacobians:
    """Turns a graph into its Jacobians."""

    positions: tuple[int, ...]  # among the graph's inputs
    inputs: tuple[Space, ...]
    output: Space
    with_value: bool
    packed: tuple[int, ...]

    def __call__(self, graph: Graph) -> Trace:
        xs = [graph.inputs[position] for position in self.positions]
        inputs = list(zip(xs, self.inputs, strict=True))
        is_repeated = len(set(xs)) < len(xs)  # perhaps on both sides, which one derivative cannot follow
        passes = [[single] for single in inputs] if is_repeated else [inputs]
        derivatives = [Derivative(graph, dict(some), self.output) for some in passes]
        value = [derivatives[0].value] if self.with_value else []
        jacobians = [J for derivative in derivatives for J in derivative.matrices()]
        return Trace(Graph(graph.inputs, value + jacobians), self.packed)


class _Request:
    """The Jacobians that were asked for. Called on the layouts of a trace, it gives the `Outputs` for `record`."""

    def __init__(
        self, name: str, wrt: int | Sequence[int], inputs: Side | Sequence[Side], output: Side, with_value: bool
    ):
        self.name = name
        self.several = isinstance(wrt, Iterable)
        self.wrt = tuple(wrt) if isinstance(wrt, Iterable) else (wrt,)
        self.sides = (inputs,) * len(self.wrt) if isinstance(inputs, str) else tuple(inputs)
        self.output = output
        self.with_value = with_value
        if not self.wrt or not all(hasattr(position, "__index__") for position in self.wrt):
            raise InputError(f"wrt is {wrt!r}; it must be the position of an argument, or several")
        if len(self.sides) != len(self.wrt):
            raise InputError(f"inputs is {inputs!r}; it must be one side, or one for each of wrt={wrt!r}")
        for side in (*self.sides, output):
            is_right(side)

    def __call__(self, layouts: tuple[Layout, ...], result: Layout) -> tuple[_Jacobians, Layout]:
        positions, inputs = [], []
        for argument, side in zip(self.wrt, self.sides, strict=True):
            if not -len(layouts) <= argument < len(layouts):
                raise InputError(f"wrt is {argument}, but {self.name} got {len(layouts)} arguments")
            positions.append(len(single_elements((tuple, layouts[:argument]))))
            inputs.append(Space(_kind(layouts[argument], f"argument {argument} of {self.name}"), side))
        output = Space(_kind(result, f"the result of {self.name}"), self.output)
        packed = (0,) if self.with_value and single_elements(result)[0] else ()
        layout: Layout = (tuple, ((ARRAY, ()),) * len(inputs)) if self.several else (ARRAY, ())
        if self.with_value:
            layout = (tuple, (result, layout))
        return _Jacobians(tuple(positions), tuple(inputs), output, self.with_value, packed), layout


def _kind(layout: Layout, name: str) -> Any:
    kind, detail = layout
    if kind is STATIC or is_tuple(kind):
        found = repr(detail) if kind is STATIC else "a tuple"
        raise InputError(f"{name} is {found:.80}; a Jacobian needs one element, array or number there")
    return ARRAY if is_array(kind) else kind


class Differentiated(Compiled[Any]):
    """What `jacobian` and `value_and_jacobian` return."""

    def __init__(
        self,
        function: Callable[..., Any],
        wrt: int | Sequence[int],
        inputs: Side | Sequence[Side],
        output: Side,
        with_value: bool,
        declared: Sequence[Parameter] | None = None,
    ):
        super().__init__(function, declared, _Request(name_of(function), wrt, inputs, output, with_value))


def jacobian(
    function: Callable[..., Any],
    wrt: int | Sequence[int] = 0,
    inputs: Side | Sequence[Side] = "right",
    output: Side = "right",
) -> Differentiated:
    """The exact Jacobian of a function in the arguments at the positions `wrt`, as a compiled function.

    An element is perturbed on the side `inputs`, and an element that is returned is measured on the side `output`.
    The Jacobian's shape is `(*batch, *result, *argument)`, where an element counts as its tangent vector.

    >>> hv.jacobian(lambda R, p: R.apply(p))(SO3.identity(), [1.0, 0.0, 0.0]) + 0
    array([[ 0.,  0.,  0.],
           [ 0.,  0.,  1.],
           [ 0., -1.,  0.]])
    """
    return Differentiated(function, wrt, inputs, output, with_value=False)


def value_and_jacobian(
    function: Callable[..., Any],
    wrt: int | Sequence[int] = 0,
    inputs: Side | Sequence[Side] = "right",
    output: Side = "right",
) -> Differentiated:
    """Like `jacobian`, but gives the pair of the function's value and its Jacobian, from one kernel.

    >>> value, (Ja, Jb) = hv.value_and_jacobian(lambda a, b: b - a, wrt=(0, 1))(SE2.random(5), SE2.random(5))
    >>> value.shape, Ja.shape
    ((5, 3), (5, 3, 3))
    """
    return Differentiated(function, wrt, inputs, output, with_value=True)
