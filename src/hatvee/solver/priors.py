"""The residuals of `Problem.prior`."""

from __future__ import annotations

from collections.abc import Callable

from hatvee.calculus import Vector, jit
from hatvee.errors import InputError
from hatvee.groups import Array, Manifold
from hatvee.solver.variables import Variable
from hatvee.uncertainty import Gaussian


@jit
def _right_error(x: Manifold, mean: Manifold) -> Array:
    return x.minus(mean, "right")


@jit
def _left_error(x: Manifold, mean: Manifold) -> Array:
    return x.minus(mean, "left")


@jit
def _vector_error(x: Array, mean: Vector) -> Array:
    return x - mean


def prior_residual(variable: Variable, gaussian: Gaussian) -> Callable[..., Array]:
    """x ⊖ X̄ on the Gaussian's side, as a function of the variable and the mean. Raises if the two do not match."""
    if not isinstance(gaussian, Gaussian):
        raise InputError(f"the prior on {variable.name!r} is {gaussian!r:.80}; it must be an hv.Gaussian")
    mean = gaussian.mean
    if isinstance(mean, Manifold):
        found = str(type(mean))
        matches = variable.kind.plain is None and type(mean) is variable.kind.manifold
    else:
        found = f"vectors of length {mean.shape[-1]}"
        matches = variable.kind.plain is not None and mean.shape[-1] == variable.kind.manifold.dof
    if not matches:
        raise InputError(f"the prior on {variable.name!r} is a Gaussian on {found}; it must be on {variable.kind}")
    if variable.kind.plain is not None:
        return _vector_error
    return _right_error if gaussian.side == "right" else _left_error
