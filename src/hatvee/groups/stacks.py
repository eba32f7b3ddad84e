"""Helpers for steps that work on whole stacks of matrices, in NumPy, PyTorch or JAX."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps

import numpy as np

from hatvee import threads
from hatvee.groups.manifold import Array
from hatvee.runtime import namespace

_PIECE = 2**14  # numbers in one argument, so that the temporaries stay in cache


def in_pieces(function: Callable[..., Array]) -> Callable[..., Array]:
    """Run a step on NumPy's stacks piece by piece, on threads and in float64. Its first argument is a matrix."""

    @wraps(function)
    def run(first: Array, *rest: Array) -> Array:
        if namespace(first) is not np:
            return function(first, *rest)
        batch = first.shape[:-2]
        count = math.prod(batch)
        rows = [x.reshape(count, *x.shape[len(batch) :]) for x in (first, *rest)]
        length = max(_PIECE // math.prod(first.shape[-2:]), 1)

        def piece(start: int) -> np.ndarray:
            with np.errstate(all="ignore"):
                return function(*(np.asarray(x[start : start + length], np.float64) for x in rows))

        def fill(starts: range) -> None:
            for start in starts:
                result[start : start + length] = piece(start)

        if not count:  # one element gives the shape of the result
            rows = [np.zeros((1, *x.shape[1:])) for x in rows]
        head = piece(0)
        result = np.empty((count, *head.shape[1:]), first.dtype)
        result[:length] = head
        if starts := range(length, count, length):
            workers = threads.count(most=len(starts))
            threads.run([partial(fill, starts[k::workers]) for k in range(workers)])
        return result.reshape(batch + result.shape[1:])

    return run


def like(values: np.ndarray, other: Array) -> Array:
    """NumPy's numbers in the library, type and place of `other`."""
    if isinstance(other, np.ndarray):
        return values.astype(other.dtype, copy=False)
    if hasattr(other, "new_tensor"):  # PyTorch
        return other.new_tensor(values)
    return namespace(other).asarray(values, dtype=other.dtype)


def transposed(M: Array) -> Array:
    """Each matrix of a stack, transposed."""
    return M.swapaxes(-1, -2) if isinstance(M, np.ndarray) else M.mT


def identity_like(M: Array) -> Array:
    """I in the library, type and place of these matrices."""
    xp = namespace(M)
    place = {"device": M.device} if hasattr(M, "new_tensor") else {}  # PyTorch
    return xp.broadcast_to(xp.eye(M.shape[-1], dtype=M.dtype, **place), M.shape)


def finite(M: Array) -> Array:
    """Zeros in place of NaN and infinity, on which LAPACK would raise or never return."""
    xp = namespace(M)
    return xp.where(xp.isfinite(M), M, 0.0)
