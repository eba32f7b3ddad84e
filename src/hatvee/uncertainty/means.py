"""The mean of samples on a manifold, and their covariance about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from hatvee.errors import InputError, require, require_finite
from hatvee.groups import Array, Manifold, Side
from hatvee.groups.manifold import M
from hatvee.groups.stacks import transposed
from hatvee.runtime import as_array
from hatvee.uncertainty.karcher import karcher_mean
from hatvee.uncertainty.points import Points, batch_axis, like, minus, numbers, point, require_numpy


@overload
def mean(samples: M | Sequence[M], weights: Array = None, axis: int = 0) -> M: ...
@overload
def mean(samples: Array, weights: Array = None, axis: int = 0) -> Array: ...
def mean(samples: Points, weights: Array = None, axis: int = 0) -> Any:
    """The weighted Karcher mean along a batch axis: the X̄ with Σ wᵢ (Xᵢ ⊖ X̄) = 0, which is the same on both sides.

    `weights` has one number for each sample along `axis`, or the samples' batch shape. `Gaussian.from_samples`
    gives the covariance too.

    >>> hv.mean(SO2.from_angle([3.0, -3.0]), weights=[3, 1]).log().round(3)
    array([3.071])
    """
    return _mean(*_weighted(samples, weights, axis))


def moments(samples: Points, weights: Array, axis: int, side: Side) -> tuple[Any, Array]:
    """The mean, and the unbiased covariance Σ wᵢ τᵢ τᵢᵀ / (1 - Σ wᵢ²)."""
    X, given = _weighted(samples, weights, axis)
    w = _equal_weights(numbers(X)) if given is None else given
    count = np.count_nonzero(w, axis=0)
    require(count > 1, count, "the number of samples that have weight", "a covariance needs at least 2")
    centre = _mean(X, given)
    shares = w / np.sum(w * (1 - w), axis=0)
    tau = np.moveaxis(minus(X, centre, side) * np.sqrt(shares)[..., None], 0, -2)
    return centre, transposed(tau) @ tau


def _weighted(samples: Points, weights: Array, axis: int) -> tuple[Any, np.ndarray | None]:
    """The samples along the first axis, and weights that sum to 1 along it, or None if none are given."""
    X = samples if isinstance(samples, Manifold) else point(samples, "the sample")
    params = numbers(X)
    require_numpy(params, "the mean")
    batch = params.shape[:-1]
    axis = batch_axis(axis, batch, "the samples")
    if axis:
        X = like(X, np.moveaxis(params, axis, 0))
    if weights is None:
        return X, None

    w = np.asarray(as_array(weights, "the weights"), np.float64)  # in float32 a long sum is off by a part in 10⁴
    if w.shape not in ((batch[axis],), batch):
        raise InputError(f"the weights have shape {w.shape}; they need one for each sample, as in {(batch[axis],)}")
    require((w >= 0) & (w < np.inf), w, "the weight", "it must be finite and not negative")
    w = w.reshape(_column(numbers(X))) if w.ndim == 1 else np.moveaxis(w, axis, 0)
    with np.errstate(over="ignore"):
        total = w.sum(axis=0)
    require((total > 0) & (total < np.inf), total, "the sum of the weights", "it must be positive and finite")
    return X, (w / total).astype(params.dtype, copy=False)


def _equal_weights(params: np.ndarray) -> np.ndarray:
    return np.full(_column(params), 1 / len(params), params.dtype)


def _column(params: np.ndarray) -> tuple[int, ...]:
    """The shape of one weight for each sample, which the other batch axes share."""
    return (len(params),) + (1,) * (params.ndim - 2)


def _mean(X: Points, w: np.ndarray | None) -> Any:
    if type(X) is np.ndarray:
        w = _equal_weights(X) if w is None else w
        return w @ X if X.ndim == 2 else np.einsum("i...,i...j->...j", w, X)
    try:
        return X._of(karcher_mean(type(X), X.params, w))
    except InputError:
        require_finite(X.params, 1, "the sample")  # the likelier cause
        raise
