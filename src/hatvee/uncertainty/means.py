"""The mean of samples on a manifold, and their covariance about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from hatvee.errors import InputError, refuse, require, require_finite
from hatvee.groups import Array, Manifold, Side
from hatvee.groups.manifold import M
from hatvee.runtime import Formula, Sum, as_array
from hatvee.uncertainty.karcher import karcher_mean
from hatvee.uncertainty.points import batch_axis, like, minus, numbers, point, require_numpy


@overload
def mean(samples: M | Sequence[M], weights: Array = None, axis: int = 0) -> M: ...
@overload
def mean(samples: Array, weights: Array = None, axis: int = 0) -> Array: ...
def mean(samples: Any, weights: Array = None, axis: int = 0) -> Any:
    """The weighted Karcher mean along a batch axis: the X̄ with Σ wᵢ (Xᵢ ⊖ X̄) = 0, which is the same on both sides.

    `weights` has one number for each sample along `axis`, or the samples' batch shape. `Gaussian.from_samples`
    gives the covariance too.

    >>> hv.mean(SO2.from_angle([3.0, -3.0]), weights=[3, 1]).log().round(3)
    array([3.071])
    """
    return _mean(*_weighted(samples, weights, axis))


def moments(samples: Any, weights: Array, axis: int, side: Side) -> tuple[Any, Array]:
    """The mean, and the unbiased covariance Σ wᵢ τᵢ τᵢᵀ / (1 - Σ wᵢ²)."""
    X, given = _weighted(samples, weights, axis)
    w = _equal(len(X), X.dtype).reshape(_column(numbers(X))) if given is None else given
    count = np.count_nonzero(w, axis=0)
    require(count > 1, count, "the number of samples that have weight", "a covariance needs at least 2")
    centre = _mean(X, given)
    tau = np.moveaxis(minus(X, centre, side) * np.sqrt(w / np.sum(w * (1 - w), axis=0))[..., None], 0, -2)
    return centre, tau.mT @ tau


def _weighted(samples: Any, weights: Array, axis: int) -> tuple[Any, np.ndarray | None]:
    """The samples along the first axis, and weights that sum to 1 along it, or None if none are given."""
    X = samples if isinstance(samples, Manifold) else point(samples, "the sample")
    params = X if type(X) is np.ndarray else numbers(X)
    require_numpy(params, "the mean")
    batch = params.shape[:-1]
    axis = batch_axis(axis, batch, "the samples")
    X = like(X, np.moveaxis(params, axis, 0)) if axis else X
    if weights is None:
        return X, None

    w = np.asarray(as_array(weights, "the weights"), np.float64)  # in float32 a long sum is off by a part in 10⁴
    if w.shape not in ((batch[axis],), batch):
        raise InputError(f"the weights have shape {w.shape}; they need one for each sample, as in {(batch[axis],)}")
    w = _shares(w, axis).astype(params.dtype, copy=False)
    return X, w if w.ndim == len(batch) else w.reshape(_column(numbers(X)))


def _shares(weights: np.ndarray, axis: int) -> np.ndarray:
    """The weights over their sum, with that axis first."""
    w = np.moveaxis(weights, axis, 0) if weights.ndim > 1 else weights
    total = _total.call(w)
    if np.count_nonzero(usable := _usable.call(total)) < total.size:
        require((weights >= 0) & (weights < np.inf), weights, "the weight", "it must be finite and not negative")
        refuse(usable, total, "the sum of the weights", "it must be positive and finite")
    return w / total


_total = Sum(Formula(lambda weight: np.where(weight >= 0, weight, np.nan), ()), varying=1)  # NaN if one is negative
_usable = Formula(lambda total: np.where((total > 0) & (total < np.inf), 1.0, 0.0), ())


def _equal(count: int, dtype: np.dtype) -> np.ndarray:
    shares = np.empty(count, dtype)  # `full` takes longer than a short mean
    shares.fill(1 / count)
    return shares


def _column(params: np.ndarray) -> tuple[int, ...]:
    """The shape of one weight for each sample, which the other batch axes share."""
    return (len(params),) + (1,) * (params.ndim - 2)


def _mean(X: Any, w: np.ndarray | None) -> Any:
    if type(X) is np.ndarray:
        w = _equal(len(X), X.dtype) if w is None else w
        return w.dot(X) if X.ndim == 2 else np.einsum("i...,i...j->...j", w, X)
    try:
        return X._of(karcher_mean(type(X), X._data, w))
    except InputError:
        require_finite(X._data, 1, "the sample")  # the likelier cause, which the first step has shown
        raise
