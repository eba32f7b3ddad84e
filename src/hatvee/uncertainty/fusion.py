"""Several independent estimates of one thing, as one."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from hatvee.calculus import Matrix, Scalar, Vector, jit, value_and_jacobian
from hatvee.errors import InputError
from hatvee.groups import Array
from hatvee.uncertainty.gaussian import Gaussian, joined
from hatvee.uncertainty.matrices import symmetric, whitener
from hatvee.uncertainty.points import advance, batch_axis, like, numbers, require_numpy, settle

T = TypeVar("T")


def fuse(*estimates: Gaussian[T], axis: int | None = None) -> Gaussian[T]:
    """The most likely value given independent estimates, with its covariance on the side of the first.

    It minimises Σ ‖X ⊖ X̄ᵢ‖² under each Σᵢ⁻¹. Pass the estimates one by one, or as one batch with an `axis`.

    >>> fused = hv.fuse(hv.Gaussian(SO2.from_angle(0.1), 1), hv.Gaussian(SO2.from_angle(0.5), 3))
    >>> fused.mean.log(), fused.cov
    (array([0.2]), array([[0.75]]))
    """
    batch = _along_first_axis(estimates, axis)
    require_numpy(batch.cov, "fuse")
    local = batch.to("right")  # far from the origin, a left covariance is ill-conditioned
    means, W = local.mean, local._whitener()

    def solved(x: Any) -> tuple[Array, Array]:
        information, gradient = _normal_equations(x, means, W)
        return _gauss_newton(information.sum(0), gradient.sum(0))

    scale = 1 + abs(numbers(means)).max((0, -1))
    rounding = np.finfo(scale.dtype).eps * scale
    failure = "the estimates disagree too much to be fused"
    x = settle(local[0].mean, lambda x, before: _advance(x, solved(x)[0], before, rounding), failure)
    return joined(x, solved(x)[1], "right").to(batch.side)


def _along_first_axis(estimates: tuple[Gaussian[T], ...], axis: int | None) -> Gaussian[T]:
    if axis is None:
        if len(estimates) == 1 and (type(estimates[0]) is not Gaussian or estimates[0].shape):
            raise InputError("fuse got one argument; write fuse(a, b, ...), or fuse(batch, axis=0)")
        if len(set(map(id, estimates))) < len(estimates):
            raise InputError("fuse got the same Gaussian twice; the estimates must be independent")
        return Gaussian.stack(list(estimates))
    if len(estimates) != 1 or type(g := estimates[0]) is not Gaussian:
        raise InputError(f"fuse got axis={axis} and {len(estimates)} arguments; an axis needs one batched Gaussian")
    axis = batch_axis(axis, g.shape, "the estimates")
    return joined(like(g.mean, np.moveaxis(numbers(g.mean), axis, 0)), np.moveaxis(g.cov, axis, 0), g.side)


@jit
def _advance(x: Vector, delta: Vector, before: Scalar, rounding: Scalar) -> tuple[Any, Array]:
    return advance(x, delta, before, rounding)


@jit
def _normal_equations(x: Vector, mean: Vector, W: Matrix) -> tuple[Array, Array]:
    error, J = value_and_jacobian(lambda x: x - mean)(x)
    error, J = W @ error, W @ J  # only now, so that J is sparse while it is made
    return symmetric(J.T @ J), J.T @ error


@jit
def _gauss_newton(information: Matrix, gradient: Vector) -> tuple[Array, Array]:
    """The step, and the covariance."""
    W = whitener(information)
    return -W.T @ (W @ gradient), symmetric(W.T @ W)
