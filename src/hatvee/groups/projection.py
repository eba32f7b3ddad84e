"""The nearest rotation to any matrix. Where several are as near, it is the one nearest to the identity."""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from hatvee.groups.group import Group
from hatvee.groups.manifold import Array
from hatvee.groups.stacks import finite, transposed
from hatvee.runtime import Formula, namespace, step

_SWEEPS = 5  # of Jacobi's method, over all six planes


@cache
def nearest(group: type[Group]) -> Formula:
    """The nearest rotation matrix R to a matrix M. Its derivative follows from RᵀM being symmetric."""
    n = group.matrix_size

    def pullback(cotangent: Array, R: Array, M: Array) -> tuple[Array]:
        A = R.T @ cotangent
        return (R @ _sylvester(n)(R.T @ M, A - A.T),)

    return Formula(lambda M: step(partial(_nearest_matrix, group), (n, n), M), (n, n), pullback=pullback)


def _nearest_matrix(group: type[Group], M: Array) -> Array:
    n = group.matrix_size
    tie = 4 * n * float(namespace(M).finfo(M.dtype).eps)  # a relative difference that is only rounding
    if n <= 3 and namespace(M) is np:  # a call of LAPACK would take longer than the whole of this
        return _closed_form(group).call(np.asarray(M, np.float64), tie)
    return _by_svd(M, tie)


@cache
def _closed_form(group: type[Group]) -> Formula:
    n = group.matrix_size
    return Formula(partial(_by_angle if n == 2 else _by_quaternion, group), (n, n), (), name="project")


def _by_svd(matrix: Array, tie: float) -> Array:
    """U diag(1, ..., 1, det UVᵀ) Vᵀ."""
    xp = namespace(matrix)

    def polar(matrix: Array) -> tuple[Array, Array, Array]:
        U, S, Vt = xp.linalg.svd(matrix)
        R = U @ Vt
        reflects = (xp.linalg.det(R) < 0)[..., None, None]
        return R - reflects * (2 * U[..., -1:] * Vt[..., -1:, :]), S, U

    R, S, U = polar(finite(matrix))
    free = tie * S[..., :1] >= S
    if xp is not np or free[..., -2].any():
        # Directions that the matrix does not hold stay as near to the identity as they can.
        P = (U * free[..., None, :]) @ transposed(U)
        R = xp.where(free[..., -2, None, None], polar(2 * (R - P @ R) + P @ transposed(R) @ P @ R)[0], R)
    return xp.where(xp.isfinite(matrix), R, xp.nan)


def _by_angle(group: type[Group], M: Array, tie: Array) -> Array:
    """tr(RᵀM) = (cos θ, sin θ) · v, so θ is the angle of v."""
    M = M / np.maximum(np.max(abs(M)), 1e-300)
    v = np.stack([M[0, 0] + M[1, 1], M[1, 0] - M[0, 1]])
    return group.from_params(np.where(v @ v <= tie**2, [1.0, 0.0], v)).as_matrix()


def _by_quaternion(group: type[Group], M: Array, tie: Array) -> Array:
    """tr(RᵀM) = qᵀ K q, so q is the leading eigenvector of K. Jacobi's method finds it without a branch."""
    M = M / np.maximum(np.max(abs(M)), 1e-300)
    trace = np.trace(M)
    axis = group.vee(M - M.T)
    K = np.block([[M + M.T - trace * np.eye(3), axis[:, None]], [axis, trace]])
    I = np.eye(4)
    V = I  # its columns become the eigenvectors
    for i, j in [(0, 1), (2, 3), (0, 2), (1, 3), (0, 3), (1, 2)] * _SWEEPS:
        half = (K[j, j] - K[i, i]) / 2
        off = K[i, j]
        tan = np.where(half < 0, -off, off) / (abs(half) + np.sqrt(half**2 + off**2) + 1e-100)
        cos = 1 / np.sqrt(1 + tan**2)
        plane = np.outer(I[i], I[j])
        G = np.diag(np.where(I[i] + I[j], cos, 1.0)) + cos * tan * (plane - plane.T)
        V = V @ G
        K = np.triu(G.T @ K @ G)  # only one triangle is computed
        K = K + np.triu(K, 1).T
    values = np.diag(K)
    best = values >= np.max(values) * (1 - 2 * tie)
    weights = np.where(V[3] == 0, 1e-100, V[3])  # of several best, the mix that is nearest to the identity
    return group.from_params(V @ np.where(best, weights, 0.0)).as_matrix()


@cache
def _sylvester(n: int) -> Formula:
    """X with S X + X S = B, for symmetric S and skew B. It is 0 in the directions that S does not hold."""

    def pullback(cotangent: Array, X: Array, S: Array, B: Array) -> tuple[Array, Array]:
        Z = _sylvester(n)(S, (cotangent - cotangent.T) / 2)
        return Z @ X + X @ Z, Z

    return Formula(lambda S, B: step(_solve_sylvester, (n, n), S, B), (n, n), (n, n), pullback=pullback)


def _solve_sylvester(S: Array, B: Array) -> Array:
    xp = namespace(S)
    n = S.shape[-1]
    values, V = xp.linalg.eigh(finite(S + transposed(S)) / 2)
    sums = values[..., :, None] + values[..., None, :]
    held = sums > 8 * n * xp.finfo(S.dtype).eps * values[..., -1:, None]
    X = V @ (transposed(V) @ B @ V / xp.where(held, sums, xp.inf)) @ transposed(V)
    return (X - transposed(X)) / 2
