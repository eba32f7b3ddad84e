"""Running a filter's step: a user's model, its Jacobians and some algebra on them, as one kernel.

The algebra is written as calls of compiled pieces. Recorded, the pieces fuse into one kernel. If that is too long to
unroll, the same code runs on arrays, so that each piece is still compiled or goes to BLAS.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from hatvee.calculus import plans_of
from hatvee.calculus.arguments import ARRAY, Layout, flatten, is_array
from hatvee.calculus.recording import remember
from hatvee.errors import InputError
from hatvee.expr import Packed, Shape
from hatvee.groups import Array, Side
from hatvee.runtime import Formula, as_array
from hatvee.runtime.conversion import FLOAT32, FLOAT64, common_dtype
from hatvee.uncertainty.gaussian import Form, Gaussian, assembled, common_batch
from hatvee.uncertainty.matrices import check_shape
from hatvee.uncertainty.models import Model, record_model

Outputs: TypeAlias = tuple[Array, ...]  # a mean's numbers, its covariance, anything more, and last 1 for a fault or 0

_NO_FAULT = bytes(8)  # the last output of one filter, which comes packed


class Algebra(NamedTuple):
    """`function(*extras, covariances, arrays)` gives a step's `Outputs`. `form` is that of one resulting Gaussian."""

    function: Callable[..., Outputs]
    form: Form


@dataclass(frozen=True, eq=False)
class Step:
    """A kind of step. It takes some *extra* arguments of its own, such as a measurement, before the model's."""

    extra_count: int
    extra_shapes: Callable[..., tuple[Shape | None, ...]]
    """From `(model, *layouts)` to the shape of one filter's share of each extra, or None for one that is left out."""
    algebra: Callable[..., Algebra]
    """From `(model, side, *extra_shapes)`."""
    explain: Callable[..., NoReturn]
    """Raises the error for a fault, given `(valid, outputs, function, *values)`. `valid` marks the filters without."""


class _Pieces(NamedTuple):
    """A step that runs piece by piece."""

    whole: Callable[..., Outputs]
    double: bool  # whether the model has captured a float64 array, which promotes the step

    def call(self, *args: Array) -> Outputs:
        values = [as_array(arg, "the step") for arg in args]
        if common_dtype(values[:-1]) is FLOAT32 and not self.double:
            values = [np.asarray(value, FLOAT32) for value in values]  # Python's numbers promote nothing
        return self.whole(*values)


class _Prepared(NamedTuple):
    """Call `kernel.call(*arrays, *captured)`. The resulting Gaussian has the `form`."""

    kernel: Formula | _Pieces
    captured: list[Any]
    form: Form


def run(step: Step, function: Callable[..., Any], side: Side, values: tuple[Any, ...]) -> tuple[Gaussian[Any], Outputs]:
    """The step's Gaussian, and all its outputs. `values` are the step's extra arguments, then the model's."""
    arrays: list[Array] = []
    key = (step, side, _gather(values, arrays))
    plans = plans_of(function)
    prepared = plans.get(key)
    if prepared is None:
        prepared = _prepare(step, function, side, values)
        remember(plans, key, prepared, prepared.captured)

    outputs = prepared.kernel.call(*arrays, *prepared.captured)
    fault = outputs[-1]
    if type(fault) is bytes:
        if fault != _NO_FAULT:
            step.explain(np.asarray(False), outputs, function, *values)
    elif isinstance(fault, np.ndarray | np.generic) and fault.any():  # a tensor's numbers cannot be looked at
        step.explain(np.asarray(fault == 0), outputs, function, *values)
    return assembled(prepared.form, outputs[0], outputs[1]), outputs


def _gather(values: tuple[Any, ...], arrays: list[Array]) -> tuple[Hashable, ...]:
    """Add the values' arrays to `arrays`, a Gaussian's covariance before its mean. Gives all that a kernel depends on.

    For one filter this takes as long as the kernel, so the commonest values do not go through `flatten`.
    """
    layouts: list[Hashable] = []
    gaussians: list[Gaussian[Any]] = []
    for value in values:
        if value is None:
            layouts.append(None)
        elif type(value) is np.ndarray and value.dtype is FLOAT64:
            arrays.append(value)
            layouts.append(value.shape)
        elif type(value) is Gaussian:
            arrays.append(value._cov)
            arrays.append(value._data)
            layouts.append(gaussians.index(value) if value in gaussians else value._form)
            gaussians.append(value)
        else:
            layouts.append(flatten(value, arrays))
    return tuple(layouts)


def _prepare(step: Step, function: Callable[..., Any], side: Side, values: tuple[Any, ...]) -> _Prepared:
    model, captured, batch = record_model(function, values[step.extra_count :])
    layouts = [_extra_layout(value) for value in values[: step.extra_count]]
    shapes = step.extra_shapes(model, *layouts)
    batches = {batch}
    for layout, shape in zip(layouts, shapes, strict=True):
        if layout is not None and shape is not None:
            _, whole = layout
            batches.add(whole[: len(whole) - len(shape)])

    kernel, form = _kernel(step, model, side, shapes)
    return _Prepared(kernel, captured, form._replace(shape=common_batch(batches, "the step's arguments") + form.shape))


def _extra_layout(extra: object) -> Layout | None:
    if extra is None:
        return None
    if type(extra) is Gaussian:
        return Gaussian, ()
    kind, detail = flatten(extra, [])
    return ARRAY if is_array(kind) else kind, detail


@lru_cache(maxsize=1024)
def _kernel(step: Step, model: Model, side: Side, extras: tuple[Shape | None, ...]) -> tuple[Formula | _Pieces, Form]:
    """What runs the step on the arrays that `_gather` gives, and the form of one result."""
    algebra, form = step.algebra(model, side, *extras)
    shapes = list(model.formula.shapes)
    for given in reversed(model.uncertain):
        dof = shapes[given.place][0] if given.kind is ARRAY else given.kind.dof
        shapes.insert(given.place, (dof, dof))

    def whole(*values: Array) -> Outputs:
        arrays = list(values)
        extra_values = [None if shape is None else arrays.pop(0) for shape in extras]
        covariances = {given.variable: arrays.pop(given.place) for given in model.uncertain}
        return algebra(*extra_values, tuple(covariances.values()), arrays)

    def packed(*values: Array) -> tuple[object, ...]:
        mean, *others, fault = whole(*values)
        return mean if form.kind is ARRAY else Packed(mean), *others, Packed(fault)

    extra_shapes = [shape for shape in extras if shape is not None]
    double = model.formula.definition.double
    formula = Formula(packed, *extra_shapes, *shapes, name=model.formula.name, recorded=True, double=double)
    return formula if formula.program.line else _Pieces(whole, double), form


def noise_shape(layout: Layout | None, size: int, name: str) -> Shape | None:
    """The shape of one of the covariances that an extra argument holds."""
    if layout is None:
        return None
    kind, shape = layout
    if kind is not ARRAY:
        raise InputError(f"{name} must be a covariance: one variance, or an array that ends in ({size}, {size})")
    check_shape(shape, size, name)
    return (size, size) if shape else ()
