"""First-order propagation through a function, Σ_f = Σᵢ Jᵢ Σᵢ Jᵢᵀ, and the Kalman prediction, which adds noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from hatvee.calculus import Matrix, Vector, jit
from hatvee.calculus.arguments import ARRAY, Layout
from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.groups import Array, Side
from hatvee.groups.manifold import is_right
from hatvee.uncertainty.gaussian import Form, Gaussian
from hatvee.uncertainty.matrices import as_matrix, conditions, congruence, covariance, symmetric
from hatvee.uncertainty.models import Model, refuse_not_finite
from hatvee.uncertainty.points import like, numbers
from hatvee.uncertainty.steps import Algebra, Outputs, Step, noise_shape, run

T = TypeVar("T")


def propagate(function: Callable[..., T], *args: Any, side: Side | None = None) -> Gaussian[T]:
    """The Gaussian of `function(*args)`, to first order in the Gaussians among the arguments.

    Separate Gaussians are independent, each on its own side; one that is passed twice is one variable. The result is
    on `side`, by default that of the first Gaussian on a manifold. A number comes back as a vector of length 1.

    >>> pose = hv.Gaussian(SE2.identity(), np.diag([0, 0, 0.01]))
    >>> hv.propagate(SE2.apply, pose, [10.0, 0.0]).cov.diagonal()
    array([0., 1.])
    """
    forms = [arg._form for arg in args if type(arg) is Gaussian]
    if not forms:
        raise InputError("propagate got no Gaussian among the function's arguments; it needs at least one")
    if side is None:
        side = next((form for form in forms if form.kind is not ARRAY), forms[0]).side
    is_right(side)
    return run(_STEP, function, side, (None, *args))[0]


def predict(state: Gaussian[T], motion: Callable[..., Any], *args: Any, noise: Array = None) -> Gaussian[T]:
    """The Kalman prediction: the Gaussian of `motion(state, *args)`, with the covariance `noise` added.

    `noise` is on the state's side. Gaussians among `args` are noisy inputs, independent of the state.

    >>> odometry = hv.Gaussian([1.0, 0.0, 0.0], 0.01)
    >>> hv.predict(hv.Gaussian(SE2.identity(), 0), SE2.plus, odometry).mean.translation
    array([1., 0.])
    """
    if type(state) is not Gaussian:
        raise InputError(f"predict got a {type(state).__name__} for the state; it needs a Gaussian")
    return run(_STEP, motion, state._form.side, (noise, state) + args)[0]


def _explain(valid: np.ndarray, outputs: Outputs, function: Callable[..., Any], noise: Array, *args: Any) -> NoReturn:
    if noise is not None:
        covariance(noise, outputs[1].shape[-1], "the noise")
    refuse_not_finite(valid, function, args)


def _extra_shapes(model: Model, noise: Layout | None) -> tuple[Shape | None]:
    if sum(length > 1 for length in model.shape) > 1:
        raise InputError(
            f"{model.formula.name} returned a batch or a matrix, with numbers of shape {model.shape}; write it for "
            "one element or vector and pass the batch as an argument, or use .ravel() for the joint covariance"
        )
    return (noise_shape(noise, model.size, "the noise"),)


def _algebra(model: Model, side: Side, *extra_shapes: Shape | None) -> Algebra:
    # A Gaussian number is a vector of length 1, so a result that is built of some has axes of length 1 to spare.
    linearised = model.linearised(side, lambda y: like(y, numbers(y).ravel()))

    def algebra(noise: Array, covariances: tuple[Array, ...], arrays: list[Array]) -> Outputs:
        y, jacobians = linearised(*arrays)
        noise = as_matrix(noise, model.size)
        return _carried(numbers(y), jacobians, covariances, noise, noise_conditions(noise))

    return Algebra(algebra, Form(model.kind, (math.prod(model.shape),), side))


_STEP = Step(1, _extra_shapes, _algebra, _explain)


@jit
def _carried(y: Vector, jacobians: Matrix, covariances: Matrix, noise: Matrix, holds: Vector) -> Outputs:
    cov = spread(jacobians, covariances, noise)
    finite = np.isfinite(np.sum(y) + np.trace(cov))
    return y, cov, np.where(np.all(holds) & finite, 0.0, 1.0)


def spread(jacobians: Array, covariances: Array, noise: Array) -> Array:
    """Σᵢ Jᵢ Σᵢ Jᵢᵀ + noise"""
    cov = sum(map(congruence, jacobians, covariances))
    return cov if noise is None else cov + symmetric(noise)


def noise_conditions(noise: Array) -> Array:
    """All hold if the noise is a covariance, or is left out."""
    return True if noise is None else _conditions(noise)


_conditions = jit(conditions)  # which takes tensors of any size
