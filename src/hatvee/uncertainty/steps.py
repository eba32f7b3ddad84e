"""A user's model, its Jacobians in the Gaussians among its arguments, and some algebra on them, as one kernel.

The algebra is a `Step`, written as calls of compiled pieces. Recorded, the pieces fuse into one kernel. If that is too
long to unroll, the same code runs on arrays, so that each piece is still compiled or goes to BLAS.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hatvee.calculus import Compiled, plans_of, record
from hatvee.calculus.arguments import ARRAY, Layout, Leaf, flatten, is_array, single_elements
from hatvee.calculus.jacobians import Differentiated
from hatvee.calculus.parameters import Parameter, parameters
from hatvee.calculus.recording import name_of, remember
from hatvee.calculus.shape_checks import is_factor
from hatvee.errors import InputError, refuse, require_finite
from hatvee.expr import Packed, Shape
from hatvee.groups import Array, Manifold, Side
from hatvee.groups.manifold import ManifoldType
from hatvee.runtime import Formula, as_array
from hatvee.runtime.conversion import FLOAT32, FLOAT64, common_dtype
from hatvee.uncertainty.gaussian import Form, Gaussian, common_batch
from hatvee.uncertainty.matrices import check_shape
from hatvee.uncertainty.points import numbers

_new, _ndarray = object.__new__, np.ndarray
_SOUND = bytes(8)  # the fault of one element that has none


class Model(NamedTuple):
    """A recorded function. Its `formula` takes one array for each leaf of the arguments, then what it captured."""

    formula: Formula
    kind: Any  # of the result: a manifold or ARRAY
    shape: Shape  # of the result's numbers
    uncertain: tuple[tuple[int, Any, Side, int], ...]  # each Gaussian's place, kind, side, and its first use

    @property
    def size(self) -> int:
        """The number of the result's coordinates."""
        return int(np.prod(self.shape if self.kind is ARRAY else (*self.shape[:-1], self.kind.dof)))

    def linearised(self, side: Side, then: Callable[..., Any], *ranks: int) -> Callable[..., Any]:
        """The function from `(*extras, *arrays)` to `then(result, *extras)` and its Jacobian in each Gaussian."""
        count = len(ranks)

        def function(*args: Any) -> Any:
            result = self.formula.call(*map(numbers, args[count:]))
            return then(result if self.kind is ARRAY else self.kind._of(result), *args[:count])

        places, kinds, sides, _ = zip(*self.uncertain, strict=True)
        declared = [Parameter("an argument", rank) for rank in (*ranks, *map(len, self.formula.shapes))]
        differentiated = Differentiated(function, [count + k for k in places], sides, side, True, declared)
        elements = {count + k: kind for k, kind in zip(places, kinds, strict=True) if kind is not ARRAY}

        def linearised(*args: Array) -> tuple[Any, tuple[Array, ...]]:
            value, parts = differentiated(*(elements[k]._of(x) if k in elements else x for k, x in enumerate(args)))
            sums: dict[int, Array] = {}  # a Gaussian that is passed twice is one variable
            for (*_, first), J in zip(self.uncertain, parts, strict=True):
                sums[first] = sums[first] + J if first in sums else J
            return value, tuple(sums.values())

        return linearised


Maker = Callable[..., tuple[Callable[..., tuple[Array, ...]], Form]]


@dataclass(frozen=True, eq=False)
class Step:
    """A kind of step, which takes `count` extra arguments before the model's.

    `shapes(model, *layouts)` checks the extra arguments, and gives the shape of one element of each, or None for one
    left out. `make(model, side, *shapes)` gives the algebra and the form of one result. The algebra takes
    `(*extras, covariances, arrays)`, and returns a mean's numbers, its covariance, anything more, and last a fault.
    After one, `explain(sound, outputs, function, *values)` raises the error; `sound` marks the filters without.
    """

    count: int
    shapes: Callable[..., tuple[Shape | None, ...]]
    make: Maker
    explain: Callable[..., NoReturn]


class Plan(NamedTuple):
    """Call `formula.call(*arrays, *captured)`. The result has the `form`."""

    formula: Any
    captured: list[Any]
    form: Form


def run(step: Step, function: Callable[..., Any], side: Side, values: tuple[Any, ...]) -> tuple[Gaussian[Any], Any]:
    """The step's Gaussian, and all its outputs. `values` are the step's extra arguments, then the model's.

    For one filter this takes as long as the kernel, so `flatten` and `made` are written out for what is commonest.
    """
    arrays: list[Any] = []
    key: list[Any] = [step, side]
    gaussians: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is _ndarray and value.dtype is FLOAT64:
            arrays.append(value)
            key.append(value.shape)
        elif kind is Gaussian:
            arrays.append(value._cov)
            arrays.append(value._data)
            key.append(gaussians.index(value) if value in gaussians else value._form)
            gaussians.append(value)
        elif value is None:
            key.append(None)
        elif kind is float:
            arrays.append(value)
            key.append(())
        elif type(kind) is ManifoldType and type(value._data) is bytes:
            arrays.append(value._data)
            key.append(kind)
        else:
            key.append(flatten(value, arrays))
    plans = function.plans if type(function) is Compiled else plans_of(function)
    plan = plans.get(tuple(key))
    if plan is None:
        plan = _plan(step, function, side, values)
        remember(plans, tuple(key), plan, plan.captured)

    result = _new(Gaussian)
    formula, captured, result._form = plan
    arrays += captured
    outputs = formula.call(*arrays)
    fault = outputs[-1]
    if fault != _SOUND if type(fault) is bytes else isinstance(fault, np.ndarray | np.generic) and fault.any():
        step.explain(np.asarray(type(fault) is not bytes and fault == 0), outputs, function, *values)
    result._data, result._cov = outputs[0], outputs[1]
    return result, outputs


def _plan(step: Step, function: Callable[..., Any], side: Side, values: tuple[Any, ...]) -> Plan:
    model, captured, batch = _record(function, values[step.count :])
    extras = [_layout(value) for value in values[: step.count]]
    elements = step.shapes(model, *extras)
    shapes = {batch}
    for extra, shape in zip(extras, elements, strict=True):
        if extra is not None and shape is not None:
            shapes.add(extra[1][: len(extra[1]) - len(shape)])
    formula, (kind, shape, side) = _kernel(step.make, model, side, elements)
    return Plan(formula, captured, Form(kind, common_batch(shapes, "the step's arguments") + shape, side))


def _layout(extra: Any) -> Layout | None:
    if extra is None:
        return None
    if type(extra) is Gaussian:
        return Gaussian, ()
    kind, detail = flatten(extra, [])
    return ARRAY if is_array(kind) else kind, detail


def _record(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Model, list[Any], Shape]:
    """The function at the Gaussians' means, what it captured, and the arguments' batch shape."""
    declared = parameters(function, len(args))
    arrays: list[Any] = []
    layouts = []
    uncertain = []
    identities = list(map(id, args))
    for k, arg in enumerate(args):
        if type(arg) is Gaussian:
            uncertain.append((len(arrays), arg._form.kind, arg.side, identities.index(id(arg))))
            arg = arg.mean
            declared[k] = Parameter(declared[k].name, 1)
        layouts.append(flatten(arg, arrays))
    recording, found, batch = record(function, layouts, declared)
    kind, shape = recording.result
    if kind is not ARRAY and not issubclass(kind, Manifold):
        raise InputError(
            f"{name_of(function)} returned a tuple; it must return one element or array, so join the parts with "
            "hv.Product or np.concatenate"
        )
    model = Model(recording.formula, kind, shape, tuple(uncertain))
    if batch:
        _refuse_matrices(model, found, layouts, declared)
    return model, recording.captured, batch


def _refuse_matrices(model: Model, found: list[Leaf], layouts: list[Layout], declared: list[Parameter]) -> None:
    """An unannotated matrix is a batch of its rows, so `F @ x` would silently make one Gaussian of each row."""
    gaussians = [found[place] for place, *_ in model.uncertain]
    batch = np.broadcast_shapes(*(leaf.batch for leaf in gaussians))
    squares = [leaf.shape * 2 for leaf in gaussians if leaf.kind is ARRAY]
    for k, ((kind, shape), (name, rank)) in enumerate(zip(layouts, declared, strict=True)):
        if not is_array(kind) or rank is not None or len(shape) < 2:
            continue
        place = len(single_elements((tuple, layouts[:k])))
        widens = np.broadcast_shapes(batch, shape[:-1]) != batch
        if (
            widens + (shape[-2:] in squares) + is_factor(model.formula.graph, place) > 1
        ):  # any one sign alone is innocent
            raise InputError(
                f"the argument {name!r} has shape {shape}. If it is a matrix, annotate it `{name}: hv.Matrix`; "
                f"if each row is for a Gaussian of its own, `{name}: hv.Vector`"
            )


@lru_cache(maxsize=1024)
def _kernel(make: Maker, model: Model, side: Side, extras: tuple[Shape | None, ...]) -> tuple[Any, Form]:
    """Something whose `call` runs the step on the arrays that `run` gathers, and the form of one result."""
    algebra, form = make(model, side, *extras)
    shapes = list(model.formula.shapes)
    for place, kind, _, _ in reversed(model.uncertain):
        shapes.insert(place, (shapes[place][0] if kind is ARRAY else kind.dof,) * 2)

    def whole(*values: Array) -> tuple[Array, ...]:
        arrays = list(values)
        given = [None if shape is None else arrays.pop(0) for shape in extras]
        covariances = {first: arrays.pop(place) for place, _, _, first in model.uncertain}
        return algebra(*given, tuple(covariances.values()), arrays)

    def packed(*values: Array) -> tuple[object, ...]:
        mean, *others, fault = whole(*values)
        return mean if form.kind is ARRAY else Packed(mean), *others, Packed(fault)

    given = [shape for shape in extras if shape is not None]
    double = model.formula.definition.double
    formula = Formula(packed, *given, *shapes, name=model.formula.name, recorded=True, double=double)
    return formula if formula.program.line else _Pieces(whole, double), form


class _Pieces(NamedTuple):
    """A step that runs piece by piece."""

    whole: Callable[..., tuple[Array, ...]]
    double: bool  # whether the model has captured a float64 array, which promotes the step

    def call(self, *args: Any) -> tuple[Array, ...]:
        values = [as_array(arg, "the step") for arg in args]
        if common_dtype(values[:-1]) is FLOAT32 and not self.double:
            values = [np.asarray(value, FLOAT32) for value in values]  # Python's numbers promote nothing
        return self.whole(*values)


def noise_shape(layout: Layout | None, size: int, name: str) -> Shape | None:
    """The shape of one of the covariances that an extra argument holds."""
    if layout is None:
        return None
    if layout[0] is not ARRAY:
        raise InputError(f"{name} must be a covariance: one variance, or an array that ends in ({size}, {size})")
    check_shape(layout[1], size, name)
    return (size, size) if layout[1] else ()


def blame(sound: np.ndarray, function: Callable[..., Any], args: Sequence[Any]) -> NoReturn:
    """Say why a model gave numbers that are not finite."""
    name = getattr(function, "__name__", "the model")
    for parameter, arg in zip(parameters(function, len(args)), args, strict=True):
        if isinstance(arg, np.ndarray | float | list):
            rank = min(np.ndim(arg), 1) if parameter.rank is None else parameter.rank
            require_finite(np.asarray(arg), rank, f"the argument {parameter.name!r} of {name}")
    rule = f"the value or the Jacobian of {name} is not finite there"
    mean = numbers(next(arg for arg in args if type(arg) is Gaussian).mean)
    refuse(sound, np.broadcast_to(mean, sound.shape + mean.shape[-1:]), "the mean", rule)
