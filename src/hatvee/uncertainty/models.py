"""A user's function, recorded at the means of the Gaussians among its arguments, and its Jacobians in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hatvee.calculus import record
from hatvee.calculus.arguments import ARRAY, Layout, Leaf, flatten, is_array, single_elements
from hatvee.calculus.jacobians import Differentiated
from hatvee.calculus.parameters import Parameter, parameters
from hatvee.calculus.recording import name_of
from hatvee.calculus.shape_checks import is_factor
from hatvee.errors import InputError, refuse, require_finite
from hatvee.expr import Shape
from hatvee.groups import Array, Manifold, Side
from hatvee.runtime import Formula
from hatvee.uncertainty.gaussian import Gaussian
from hatvee.uncertainty.points import numbers


class UncertainInput(NamedTuple):
    """An argument that is a Gaussian."""

    place: int  # of its mean, among the arguments of the model's formula
    kind: Any  # the mean's manifold, or ARRAY
    side: Side
    variable: int  # the same for each place where one Gaussian is passed


class Model(NamedTuple):
    """A recorded function. Its `formula` takes one array for each leaf of the arguments, then what it captured."""

    formula: Formula
    kind: Any  # of the result: a manifold, or ARRAY
    shape: Shape  # of the result's numbers
    uncertain: tuple[UncertainInput, ...]

    @property
    def size(self) -> int:
        """The number of the result's coordinates."""
        return math.prod(self.shape if self.kind is ARRAY else (*self.shape[:-1], self.kind.dof))

    def linearised(self, side: Side, then: Callable[..., Any], *extra_ranks: int) -> Callable[..., Any]:
        """The function from `(*extras, *arrays)` to `then(result, *extras)` and its Jacobian in each Gaussian."""
        count = len(extra_ranks)

        def function(*args: Any) -> Any:
            result = self.formula.call(*map(numbers, args[count:]))
            return then(result if self.kind is ARRAY else self.kind._of(result), *args[:count])

        ranks = [*extra_ranks, *map(len, self.formula.shapes)]
        differentiated = Differentiated(
            function,
            wrt=[count + given.place for given in self.uncertain],
            inputs=[given.side for given in self.uncertain],
            output=side,
            with_value=True,
            declared=[Parameter("an argument", rank) for rank in ranks],
        )

        def linearised(*arrays: Array) -> tuple[Any, tuple[Array, ...]]:
            args = list(arrays)
            for given in self.uncertain:
                if given.kind is not ARRAY:
                    args[count + given.place] = given.kind._of(args[count + given.place])
            value, jacobians = differentiated(*args)

            sums: dict[int, Array] = {}  # a Gaussian that is passed twice is one variable
            for given, J in zip(self.uncertain, jacobians, strict=True):
                sums[given.variable] = sums[given.variable] + J if given.variable in sums else J
            return value, tuple(sums.values())

        return linearised


class ModelCall(NamedTuple):
    """A model, what its function captured, and the batch shape of its arguments."""

    model: Model
    captured: list[Any]
    batch: Shape


def record_model(function: Callable[..., Any], args: Sequence[Any]) -> ModelCall:
    declared = parameters(function, len(args))
    identities = list(map(id, args))
    arrays: list[Array] = []
    layouts = []
    uncertain = []
    for k, arg in enumerate(args):
        if type(arg) is Gaussian:
            uncertain.append(UncertainInput(len(arrays), arg._form.kind, arg.side, identities.index(id(arg))))
            declared[k] = Parameter(declared[k].name, 1)  # a mean is a vector, whatever the annotation says
            arg = arg.mean
        layouts.append(flatten(arg, arrays))

    recording, leaves, batch = record(function, layouts, declared)
    kind, shape = recording.result
    if kind is not ARRAY and not issubclass(kind, Manifold):
        raise InputError(
            f"{name_of(function)} returned a tuple; it must return one element or array, so join the parts with "
            "hv.Product or np.concatenate"
        )
    model = Model(recording.formula, kind, shape, tuple(uncertain))
    if batch:
        _refuse_matrices(model, leaves, layouts, declared)
    return ModelCall(model, recording.captured, batch)


def _refuse_matrices(model: Model, leaves: list[Leaf], layouts: list[Layout], declared: list[Parameter]) -> None:
    """An unannotated matrix is a batch of its rows, so `F @ x` would silently make one Gaussian of each row."""
    means = [leaves[given.place] for given in model.uncertain]
    batch = np.broadcast_shapes(*(mean.batch for mean in means))
    squares = [mean.shape * 2 for mean in means if mean.kind is ARRAY]
    for k, (kind, shape) in enumerate(layouts):
        name, rank = declared[k]
        if not is_array(kind) or rank is not None or len(shape) < 2:
            continue
        place = len(single_elements((tuple, layouts[:k])))
        widens_the_batch = np.broadcast_shapes(batch, shape[:-1]) != batch
        is_square = shape[-2:] in squares
        is_multiplied = is_factor(model.formula.graph, place)
        if widens_the_batch + is_square + is_multiplied > 1:  # any one of these signs also fits a batch of vectors
            raise InputError(
                f"the argument {name!r} has shape {shape}. If it is a matrix, annotate it `{name}: hv.Matrix`; "
                f"if each row is for a Gaussian of its own, `{name}: hv.Vector`"
            )


def refuse_not_finite(valid: np.ndarray, function: Callable[..., Any], args: Sequence[Any]) -> NoReturn:
    """Say why a model gave numbers that are not finite. `valid` marks the filters for which it did not."""
    name = getattr(function, "__name__", "the model")
    for parameter, arg in zip(parameters(function, len(args)), args, strict=True):
        if isinstance(arg, np.ndarray | float | list):
            rank = min(np.ndim(arg), 1) if parameter.rank is None else parameter.rank
            require_finite(np.asarray(arg), rank, f"the argument {parameter.name!r} of {name}")
    rule = f"the value or the Jacobian of {name} is not finite there"
    mean = numbers(next(arg for arg in args if type(arg) is Gaussian).mean)
    refuse(valid, np.broadcast_to(mean, valid.shape + mean.shape[-1:]), "the mean", rule)
