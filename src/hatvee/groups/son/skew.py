"""Exp, Log and their Jacobians as formulas on traced skew matrices of any size.

Each brings a pullback that is written in these same formulas. So derivatives of every order exist, and none passes
through an eigenvector, whose derivative is infinite at repeated angles.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np

from hatvee.expr import pull
from hatvee.groups import series
from hatvee.groups.manifold import Array
from hatvee.groups.son import planes
from hatvee.groups.son.exponential import exponential, slope
from hatvee.runtime import Formula, step

Function = Callable[..., Any]

_POLES = 6  # of the fraction that stands for the cotangent; up to a half turn, it is exact to rounding


def _with_pullback(pullback: Function) -> Callable[[Function], Function]:
    """Make the function below one `Formula` for each size."""

    def decorate(function: Function) -> Function:
        formula = cache(lambda *shapes: Formula(function, *shapes, pullback=pullback))
        return wraps(function)(lambda *args: formula(*(x.shape for x in args))(*args))

    return decorate


def part(M: Array) -> Array:
    """The skew part."""
    return (M - M.T) / 2


@_with_pullback(lambda C, R, A: (jl(-A, part(C @ R.T)),))
def exp(A: Array) -> Array:
    """dR = (Jl dA) R"""
    return step(planes.exp, A.shape, A)


def _pull_log(C: Array, A: Array, R: Array) -> tuple[Array]:
    B = part(C)
    transposed = jl_inv(A, B) + 2 * part(A @ B)  # Jl⁻¹(-A) B, from the planes of A itself
    return (transposed @ R,)


@_with_pullback(_pull_log)
def log(R: Array) -> Array:
    """dA = Jl⁻¹ (dR Rᵀ)"""
    return step(planes.log, R.shape, R)


def _pull_jl(C: Array, Y: Array, A: Array, B: Array) -> tuple[Array, Array]:
    def by_definition(A: Array) -> Array:
        return slope(A, B, _norm(A)) @ exponential(-A, _norm(A))

    return pull(by_definition, A, C), jl(-A, part(C))


@_with_pullback(_pull_jl)
def jl(A: Array, B: Array) -> Array:
    """Jl B = B + ad c₂ B - x c₃ B, where ad = [A, ·] and x = -ad²"""
    D = _of_ad(series.c2, A, B)
    return B + 2 * part(A @ D) - _of_ad(lambda x: x * series.c3(x), A, B)


def _pull_inverse(forward: Function, inverse: Function) -> Function:
    """The pullback of y = F(A)⁻¹ b, where F(A)ᵀ = F(-A): dy = F⁻¹ (db - dF y)."""

    def pullback(c: Array, y: Array, A: Array, b: Array) -> tuple[Array, Array]:
        z = inverse(-A, part(c) if c.ndim == 2 else c)
        return -pull(lambda A: forward(A, y), A, z), z

    return pullback


@_with_pullback(_pull_inverse(jl, lambda A, B: jl_inv(A, B)))
def jl_inv(A: Array, B: Array) -> Array:
    """Jl⁻¹ B = B - ad B/2 - (1 - (√x/2) cot(√x/2)) B"""
    return B - part(A @ B) - _of_ad(_cot_term, A, B)


def integral(A: Array, v: Array) -> Array:
    """V v, the last column of exp [[A, v], [0, 0]]"""
    return exponential(np.vstack([np.column_stack([A, v]), np.zeros(len(v) + 1)]), _norm(A))[:-1, -1]


@_with_pullback(_pull_inverse(integral, lambda A, v: integral_inverse(A, v)))
def integral_inverse(A: Array, v: Array) -> Array:
    """V⁻¹ v = v - A v/2 - (1 - (θ/2) cot(θ/2)) v"""
    Q, theta = _planes(A)
    return v - (A @ v) / 2 - Q @ (_cot_term(theta**2)[_plane_of(len(A))] * (v @ Q))


@_with_pullback(lambda c, y, A, v: (_unwinding_slope(c, A, v), integral_inverse(A, c) + A @ c))
def unwound(A: Array, v: Array) -> Array:
    """The same where A is a Log. Its angles are at most π, which allows a far cheaper derivative."""
    return integral_inverse(A, v)


def _pull_unwinding_slope(C: Array, slope: Array, c: Array, A: Array, v: Array) -> tuple[Array, Array, Array]:
    def by_definition(c: Array, A: Array, v: Array) -> Array:
        return part(pull(lambda A: integral_inverse(A, v), A, c))

    return (
        pull(lambda c: by_definition(c, A, v), c, C),
        pull(lambda A: by_definition(c, A, v), A, C),
        pull(lambda v: by_definition(c, A, v), v, C),
    )


@_with_pullback(_pull_unwinding_slope)
def _unwinding_slope(c: Array, A: Array, v: Array) -> Array:
    """The gradient in A of cᵀ V⁻¹ v, where V⁻¹ = I - A/2 - h(X) and X = -A².

    Q diagonalises X. There the derivative of h(X) is that of X, times the divided differences of h (Daleckii-Krein).
    """
    n = len(A)
    Q, theta = _planes(A)
    plane = _plane_of(n)
    differences = _cot_term_differences(theta**2)[np.ix_(plane, plane)]
    outer = np.outer(c @ Q, v @ Q)
    in_X = differences * (outer + outer.T)
    times_A = in_X[:, _partner(n)] * (planes.quarter_turns(n).sum(0) * theta[plane])  # Qᵀ A Q = diag(θ j)
    return -part(np.outer(c, v)) / 2 - _in_basis(Q.T, part(times_A))


def _cot_term_differences(x: Array) -> Array:
    """(h(xᵢ) - h(xⱼ)) / (xᵢ - xⱼ) for h(θ²) = 1 - (θ/2) cot(θ/2) and θ ≤ π, with no cancellation.

    Lambert's continued fraction for the cotangent gives h(x) = Σ w x / (1 - μ x), by the eigenvalues of its recurrence.
    """
    k = np.arange(1, 2 * _POLES)
    values, vectors = np.linalg.eigh(np.diag(1 / np.sqrt((2 * k + 1) * (2 * k + 3)), -1))
    mu = values[_POLES:] ** 2 / 4  # they come in pairs of opposite sign
    w = vectors[0, _POLES:] ** 2 / 6
    factors = 1 / (1 - x[:, None] * mu)
    return (factors * w) @ factors.T


def _of_ad(f: Function, A: Array, B: Array) -> Array:
    """f(x) B. Between two planes, x is (θᵢ - θⱼ)² on the part of B that commutes with j, and (θᵢ + θⱼ)² on the rest."""
    Q, theta = _planes(A)
    n = len(A)
    pair = _partner(n)
    sign = planes.quarter_turns(n).sum(0)
    first, second = np.triu_indices(len(theta), 1)
    places = np.zeros((len(theta),) * 2, int)  # within one plane B commutes with A, so x is 0
    places[first, second] = places[second, first] = 1 + np.arange(len(first))
    places = places[np.ix_(_plane_of(n), _plane_of(n))]
    slow, fast = (f(np.hstack([0.0, theta[first] + sense * theta[second]]) ** 2)[places] for sense in (-1, 1))
    B = _in_basis(Q, B)
    mirrored = np.outer(sign, sign) * B[np.ix_(pair, pair)]  # j B jᵀ
    return _in_basis(Q.T, (slow + fast) / 2 * B + (slow - fast) / 2 * mirrored)


def _in_basis(Q: Array, B: Array) -> Array:
    """Qᵀ B Q for a skew B. A straight line computes only the triangle that is read."""
    lower = np.tril(Q.T @ B @ Q, -1)
    return lower - lower.T


def _planes(A: Array) -> tuple[Array, Array]:
    """Q, and the angle of each plane. If the side is odd, the axis counts as a last plane."""
    found = step(planes.planes, (len(A) + 1, len(A)), A)
    return found[:-1], found[-1, ::2]


def _plane_of(n: int) -> np.ndarray:
    """For each column of Q, its plane."""
    return np.arange(n) // 2


def _partner(n: int) -> np.ndarray:
    """For each column of Q, the other one of its plane."""
    return np.minimum(np.arange(n) ^ 1, n - 1)


def _cot_term(x: Array) -> Array:
    return x * series.cot_term(x)


def _norm(A: Array) -> Array:
    """A bound on the largest angle."""
    return np.linalg.norm(A) * 0.5**0.5
