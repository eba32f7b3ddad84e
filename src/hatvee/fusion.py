"""Several independent estimates of one thing, as one: the least-squares problem that has a term for each."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from hatvee.calculus import Matrix, Vector, jit
from hatvee.errors import InputError
from hatvee.groups import Array
from hatvee.solver import Problem
from hatvee.uncertainty.gaussian import Gaussian, gaussian_of, whitener_of
from hatvee.uncertainty.points import batch_axis, like, numbers, require_numpy

T = TypeVar("T")

_TOLERANCE = 1e-15  # on the cost, so that the mean is within about 1e-7 standard deviations of the minimum
_MAX_ITERATIONS = 1000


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

    problem = Problem()
    x = problem.variable(local[0].mean, name="the fused mean")
    problem.add(_whitened_error, x[None], local.mean, whitener_of(local))
    solution = problem.solve(tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS)
    if not solution.converged:
        raise InputError(f"the estimates disagree too much to be fused; {solution.reason}")

    dtype = np.result_type(numbers(local.mean), local.cov)
    mean: Any = solution[x]
    return gaussian_of(mean.astype(dtype), solution.covariance(x).astype(dtype), "right").to(batch.side)


@jit
def _whitened_error(x: Vector, mean: Vector, whitener: Matrix) -> Array:
    return whitener @ (x - mean)


def _along_first_axis(estimates: tuple[Gaussian[T], ...], axis: int | None) -> Gaussian[T]:
    if axis is None:
        if len(estimates) == 1 and (type(estimates[0]) is not Gaussian or estimates[0].shape):
            raise InputError("fuse got one argument; write fuse(a, b, ...), or fuse(batch, axis=0)")
        if len(set(map(id, estimates))) < len(estimates):
            raise InputError("fuse got the same Gaussian twice; the estimates must be independent")
        return Gaussian.stack(list(estimates))

    if len(estimates) != 1 or type(estimates[0]) is not Gaussian:
        raise InputError(f"fuse got axis={axis} and {len(estimates)} arguments; an axis needs one batched Gaussian")
    (batch,) = estimates
    axis = batch_axis(axis, batch.shape, "the estimates")
    means = like(batch.mean, np.moveaxis(numbers(batch.mean), axis, 0))
    return gaussian_of(means, np.moveaxis(batch.cov, axis, 0), batch.side)
