"""Wahba's problem. The R that minimises Σ wᵢ ‖aᵢ - R bᵢ‖² is the rotation nearest to M = Σ wᵢ aᵢ bᵢᵀ."""

from __future__ import annotations

import numpy as np

from hatvee.errors import InputError, every, first_index
from hatvee.expr import Traced, broadcast
from hatvee.groups.manifold import Array, array
from hatvee.groups.stacks import transposed
from hatvee.runtime import libraries, namespace


def correlation(a: Array, b: Array, weights: Array, n: int, name: str) -> Array:
    """M, for a user's vectors of length n and their weights, which may be None."""
    a = _vectors(a, "a", name)
    b = _vectors(b, "b", name)
    if a.shape[-1] != n or a.shape[-2:] != b.shape[-2:] or not a.shape[-2]:
        raise InputError(f"{name} got shapes {a.shape} and {b.shape}; both must end in the same (N, {n}), with N > 0")
    if weights is None:
        broadcast([a.shape[:-2], b.shape[:-2]])
        return _weighted_sum(a, b)

    weights = array(weights, name)
    is_numpy = type(weights) is np.ndarray
    if weights.shape[-1:] != a.shape[-2:-1] or (is_numpy and (weights < 0).any()):
        raise InputError(f"{name} got weights {weights!r:.80}; it needs {a.shape[-2]}, none of them negative")
    broadcast([a.shape[:-2], b.shape[:-2], weights.shape[:-1]])
    if not is_numpy or every(np.isfinite(weights)):
        return _weighted_sum(a, b, weights)

    exact = weights == np.inf
    weights = np.where(exact, 0, weights)
    _require_finite(weights, "weights", name)
    if exact.sum(axis=-1).max() > 1:
        raise InputError(f"{name} got more than one infinite weight; only one pair can be aligned exactly")
    return _with_exact_pair(_weighted_sum(a, b, weights), _weighted_sum(a, b, exact.astype(weights.dtype)))


def _with_exact_pair(M: Array, pair: Array) -> Array:
    """The matrix whose nearest rotation turns v onto u, and is otherwise nearest to M. `pair` is a multiple of u vᵀ.

    That is (I - u uᵀ) M (I - v vᵀ) + c u vᵀ, for any c above the singular values of M. A `pair` of zero leaves M.
    """
    xp = namespace(M)
    size = _largest(pair)
    pair = pair / xp.where(size > 0, size, 1.0)  # so that its squares cannot overflow
    square = (pair * pair).sum((-2, -1))[..., None, None]
    uv = pair / xp.sqrt(xp.where(square > 0, square, 1.0))
    with libraries.full_precision(M):
        across = M - uv @ transposed(uv) @ M
        across = across - across @ transposed(uv) @ uv
    bound = _largest(M)
    return across + xp.where(bound > 0, 2 * bound, 1.0) * uv


def _largest(M: Array) -> Array:
    """A bound on each matrix's entries and singular values."""
    return abs(M).sum((-2, -1))[..., None, None]


def _weighted_sum(*given: Array) -> Array:
    a, b, *weights = given if Traced in map(type, given) else libraries.alike(list(given))
    if weights:
        a = a * weights[0][..., None]
    with libraries.full_precision(a):
        return transposed(a) @ b


def _vectors(value: Array, argument: str, name: str) -> Array:
    vectors = array(value, name)
    vectors = vectors.reshape(1, -1) if vectors.ndim < 2 else vectors
    _require_finite(vectors, argument, name)
    return vectors


def _require_finite(values: Array, argument: str, name: str) -> None:
    if type(values) is np.ndarray and not every(np.isfinite(values)):
        index = first_index(~np.isfinite(values))
        raise InputError(f"{name} got {values[index]} in {argument} at index {index}; every number must be finite")
