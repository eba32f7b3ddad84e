"""Covariance matrices: their algebra, written for one traced matrix, and the checks on those that users give."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from hatvee.calculus import Matrix, jit
from hatvee.errors import InputError, every, require
from hatvee.expr import Shape, Traced
from hatvee.groups import Array
from hatvee.groups.manifold import array
from hatvee.groups.stacks import transposed
from hatvee.runtime import step

UNROLLED = 21  # the side of the largest matrix that is factorised in a kernel; LAPACK takes the rest
ROUNDING = 1e-5  # of a correlation: a covariance may have been printed, or held in float32
_RULES = ("every number must be finite", "it must be symmetric", "it must be positive semidefinite")


def symmetric(A: Matrix) -> Array:
    """The lower triangle and its mirror image. A kernel never computes the upper one."""
    return np.tril(A) + transposed(np.tril(A, -1))


@jit
def congruence(J: Matrix, C: Matrix) -> Array:
    """J C Jᵀ"""
    return symmetric(J @ C @ J.T)


def _by_size(shape: Callable[[int], Shape]) -> Callable[[Callable[..., Array]], Callable[[Array], Array]]:
    """Compile the function below for a small matrix. A large one would be slow to compile, and goes to NumPy whole."""

    def decorate(function: Callable[..., Array]) -> Callable[[Array], Array]:
        compiled = jit(function)

        @wraps(function)
        def call(C: Matrix) -> Array:
            n = C.shape[-1]
            if n <= UNROLLED:
                return compiled(C)
            with np.errstate(all="ignore"):
                return step(function, shape(n), C) if type(C) is Traced else function(C)

        return call

    return decorate


@_by_size(lambda n: (n, n))
def cholesky(C: Matrix) -> Array:
    """L with L Lᵀ = C. It is `regular` if C is positive definite."""
    try:
        return np.linalg.cholesky(C)
    except np.linalg.LinAlgError:  # LAPACK's, which does not say where in the batch
        return np.full_like(C, np.nan) if C.ndim == 2 else np.stack([cholesky(part) for part in C])


@_by_size(lambda n: (n, n))
def whitener(C: Matrix) -> Array:
    """W = L⁻¹, so that WᵀW = C⁻¹. It is `regular` if C is positive definite by more than its rounding."""
    L = cholesky(C)
    I = np.eye(C.shape[-1], dtype=np.float32)
    definite = np.all(_diagonal(C) + _diagonal(L) ** 2 / 16 > _diagonal(C), -1)[..., None, None]
    if type(C) is not Traced:
        return np.linalg.inv(np.where(definite, L, I)) * definite
    rows: list[Array] = []
    for i, unit in enumerate(I):
        pivot = L[i, i] if i < len(I) - 1 else np.where(definite[0, 0], L[i, i], np.nan)
        rows.append((unit - L[i, :i] @ np.stack(rows) if i else unit) * (1 / pivot))
    return np.stack(rows)


def regular(factor: Array) -> Array:
    return factor[..., -1, -1] > 0


def _diagonal(C: Array) -> Array:
    return np.diagonal(C, 0, -2, -1)


def square_root(C: np.ndarray) -> np.ndarray:
    """A with A Aᵀ = C, for a batch of semidefinite matrices."""
    root = cholesky(C)
    singular = ~regular(root)
    if singular.any():
        sigma = np.sqrt(abs(_diagonal(C[singular])))[..., None]
        scale = np.where(sigma > 0, sigma, 1)
        values, vectors = np.linalg.eigh(C[singular] / scale / transposed(scale))  # so that units do not matter
        values[values < C.shape[-1] * np.finfo(C.dtype).eps * values[..., -1:]] = 0
        root[singular] = sigma * vectors * np.sqrt(values)[..., None, :]
    return root


def as_matrix(C: Array, n: int) -> Array:
    """A number is the variance of every coordinate. Anything else is left as it is."""
    if C is None or np.ndim(C):
        return C
    return np.diag(np.broadcast_to(C, (n,)))


@_by_size(lambda n: (len(_RULES),))
def conditions(C: Matrix) -> Array:
    """Whether C meets each of `_RULES`."""
    variances = abs(_diagonal(C))
    slack = (ROUNDING * (variances + 1e-9 * np.sum(variances, -1, keepdims=True)) + 1e-30)[..., None]
    finite = np.isfinite(C)
    mirrored = np.triu((C - transposed(C)) ** 2 - slack * transposed(slack), 1) <= 0
    semidefinite = regular(cholesky(C + slack * np.eye(C.shape[-1])))
    return np.stack([np.all(finite, (-2, -1)), np.all(mirrored, (-2, -1)), semidefinite], -1)


_symmetric = _by_size(lambda n: (n, n))(symmetric)


def check_shape(shape: tuple[int, ...], n: int, name: str) -> None:
    if shape and shape[-2:] != (n, n):
        raise InputError(
            f"{name} has shape {shape}; it must be one variance, or end in ({n}, {n})"
            + "; for a variance in each coordinate, pass np.diag(variances)" * (shape == (n,))
        )


def covariance(value: Any, n: int, name: str) -> Array:
    """A checked, exactly symmetric copy of a user's covariances of side n."""
    given = array(value, name)
    check_shape(tuple(given.shape), n, name)
    given = as_matrix(given, n)
    holds = conditions(given)
    if type(holds) is np.ndarray and not every(holds > 0):
        for k, rule in enumerate(_RULES):
            require(holds[..., k] > 0, given, name, rule)
    return _symmetric(given)
