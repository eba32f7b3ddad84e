"""Jacobians on the manifold: J[o, i] = d/dδ (f(X ⊕ᵢ δ) ⊖ₒ f(X)) at δ = 0, for either side i and o."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hatvee.calculus.arguments import ARRAY, STATIC, Layout, Parameter
from hatvee.calculus.compiled import Compiled, single_elements
from hatvee.errors import InputError
from hatvee.expr import Graph, Traced, guards, pullback, rows
from hatvee.groups import Side
from hatvee.groups.manifold import is_right


@dataclass(frozen=True)
class _Jacobians:
    """Turns a graph into its Jacobians. A kind is a manifold, or ARRAY."""

    inputs: tuple[tuple[int, Any, Side], ...]  # position among the arrays, kind and side
    output: tuple[Any, Side]
    with_value: bool
    packed: tuple[int, ...]

    def __call__(self, graph: Graph) -> Sequence[Traced]:
        (y,), (kind, side) = graph.outputs, self.output
        xs = [graph.inputs[position] for position, _, _ in self.inputs]

        def pull(cotangent: Traced) -> list[Traced]:
            parts = pullback(y, _through("minus", kind, side, y, cotangent), xs, guards.in_branches)
            return [_through("plus", *how[1:], x, part) for how, x, part in zip(self.inputs, xs, parts, strict=True)]

        return [y] * self.with_value + rows(pull, y.shape if kind is ARRAY else (*y.shape[:-1], kind.dof))


def _through(operation: str, kind: Any, side: Side, params: Traced, cotangent: Traced) -> Traced:
    return cotangent if kind is ARRAY else getattr(kind._run, f"pull_{operation}_{side}")(params, cotangent)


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
        super().__init__(function, declared)
        self._many = isinstance(wrt, Iterable)
        self._wrt = tuple(wrt) if isinstance(wrt, Iterable) else (wrt,)
        self._sides = (inputs,) * len(self._wrt) if isinstance(inputs, str) else tuple(inputs)
        self._output, self._with_value = output, with_value
        if not self._wrt or not all(hasattr(position, "__index__") for position in self._wrt):
            raise InputError(f"wrt is {wrt!r}; it must be the position of an argument, or several")
        if len(self._sides) != len(self._wrt):
            raise InputError(f"inputs is {inputs!r}; it must be one side, or one for each of wrt={wrt!r}")
        for side in (*self._sides, output):
            is_right(side)

    def _transform(self, layouts: tuple[Layout, ...], result: Layout) -> tuple[Any, Layout]:
        inputs = []
        for position, side in zip(self._wrt, self._sides, strict=True):
            if not -len(layouts) <= position < len(layouts):
                raise InputError(f"wrt is {position}, but {self.__name__} got {len(layouts)} arguments")
            kind = _kind(layouts[position], f"argument {position} of {self.__name__}")
            inputs.append((len(single_elements((tuple, layouts[:position]))), kind, side))
        output = (_kind(result, f"the result of {self.__name__}"), self._output)
        packed = (0,) if self._with_value and single_elements(result)[0] else ()
        matrices: Layout = (tuple, ((ARRAY, ()),) * len(inputs)) if self._many else (ARRAY, ())
        layout = (tuple, (result, matrices)) if self._with_value else matrices
        return _Jacobians(tuple(inputs), output, self._with_value, packed), layout


def _kind(layout: Layout, name: str) -> Any:
    kind, detail = layout
    if kind is STATIC or (kind is not ARRAY and issubclass(kind, tuple)):
        found = repr(detail) if kind is STATIC else "a tuple"
        raise InputError(f"{name} is {found:.80}; a Jacobian needs one element, array or number there")
    return kind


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
