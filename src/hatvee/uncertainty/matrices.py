"""Covariance matrices: their algebra, written for one traced matrix, and the checks on those that users give."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hatvee import weights
from hatvee.calculus import Matrix, jit
from hatvee.errors import InputError, every, require
from hatvee.expr import Shape, Traced, constant
from hatvee.groups import Array
from hatvee.groups.manifold import array
from hatvee.groups.stacks import transposed
from hatvee.runtime import namespace, step

UNROLLED = 21  # the side of the largest matrix that is factorised in a kernel; LAPACK takes the rest

OfMatrix = Callable[[Array], Array]


def symmetric(A: Matrix) -> Array:
    """The lower triangle and its mirror image. A kernel never computes the upper one."""
    xp = np if type(A) is Traced else namespace(A)
    return xp.tril(A) + transposed(xp.tril(A, -1))


@jit
def congruence(J: Matrix, C: Matrix) -> Array:
    """J C Jᵀ"""
    return symmetric(J @ C @ J.T)


def _by_size(small: OfMatrix, large: OfMatrix, shape: Shape | None = None) -> OfMatrix:
    """Compile `small`, which is written for one matrix. Where that would be slow, `large` takes the whole batch.

    `shape` is that of one result, if it differs from the matrix's.
    """

    @jit
    def compiled(C: Matrix) -> Array:
        return small(C)

    def call(C: Matrix) -> Array:
        n = C.shape[-1]
        if n <= UNROLLED:
            return compiled(C)
        if type(C) is Traced:
            return step(large, shape or (n, n), C)
        return large(C)

    return call


def _lapack_cholesky(C: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(C)
    except np.linalg.LinAlgError:  # which does not say where in the batch
        return np.full_like(C, np.nan) if C.ndim == 2 else np.stack([_lapack_cholesky(part) for part in C])


def _is_definite(C: Array, L: Array) -> Array:
    """Whether each pivot is more than the rounding of its variance, in either precision."""
    return np.all(_diagonal(C) + _diagonal(L) ** 2 / 16 > _diagonal(C), -1)


def _substituted_whitener(C: Array) -> Array:
    L = np.linalg.cholesky(C)
    pivots = list(_diagonal(L))
    pivots[-1] = np.where(_is_definite(C, L), pivots[-1], np.nan)
    rows: list[Array] = []
    for i, unit in enumerate(constant(np.eye(len(C)))):
        rest = unit - L[i, :i] @ np.stack(rows) if rows else unit
        rows.append(rest * (1 / pivots[i]))
    return np.stack(rows)


def _lapack_whitener(C: np.ndarray) -> np.ndarray:
    L = _lapack_cholesky(C)
    definite = _is_definite(C, L)[..., None, None]
    return np.linalg.inv(np.where(definite, L, np.eye(C.shape[-1], dtype=np.float32))) * definite


cholesky = _by_size(np.linalg.cholesky, _lapack_cholesky)
"""L with L Lᵀ = C. It is `regular` if C is positive definite."""

whitener = _by_size(_substituted_whitener, _lapack_whitener)
"""W = L⁻¹, so that WᵀW = C⁻¹. It is `regular` if C is positive definite by more than its rounding."""

conditions = _by_size(weights.conditions, weights.batch_conditions, (len(weights.RULES),))
"""Whether C meets each of the rules for a covariance."""

_symmetric = _by_size(symmetric, symmetric)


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


def check_shape(shape: Shape, n: int, name: str) -> None:
    if shape and shape[-2:] != (n, n):
        advice = "; for a variance in each coordinate, pass np.diag(variances)" if shape == (n,) else ""
        raise InputError(f"{name} has shape {shape}; it must be one variance, or end in ({n}, {n}){advice}")


def covariance(value: Array, n: int, name: str) -> Array:
    """A checked, exactly symmetric copy of a user's covariances of side n."""
    given = array(value, name)
    check_shape(tuple(given.shape), n, name)
    given = as_matrix(given, n)
    if type(given) is np.ndarray:  # only NumPy's numbers can be looked at
        holds = conditions(given) > 0
        if not every(holds):
            for k, rule in enumerate(weights.RULES):
                require(holds[..., k], given, name, rule)
    return _symmetric(given)
