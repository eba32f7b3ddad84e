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


@_with_pullback(lambda C, A, R: (jl_inv(-A, part(C)) @ R,))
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
    return v - (A @ v) / 2 - Q @ (_cot_term(theta**2) * (v @ Q))


def _of_ad(f: Function, A: Array, B: Array) -> Array:
    """f(x) B. Between two planes, x is (θᵢ - θⱼ)² on the part of B that commutes with j, and (θᵢ + θⱼ)² on the rest."""
    Q, theta = _planes(A)
    n = len(A)
    pair = np.minimum(np.arange(n) ^ 1, n - 1)
    sign = planes.quarter_turns(n).sum(0)
    between = np.arange(n)[:, None] // 2 != np.arange(n) // 2  # within one plane, B commutes with A
    slow, fast = (f((between * (theta[:, None] + sense * theta)) ** 2) for sense in (-1, 1))
    B = Q.T @ B @ Q
    mirrored = np.outer(sign, sign) * B[np.ix_(pair, pair)]  # j B jᵀ
    return Q @ (slow * (B + mirrored) + fast * (B - mirrored)) @ Q.T / 2


def _planes(A: Array) -> tuple[Array, Array]:
    found = step(planes.planes, (len(A) + 1, len(A)), A)
    return found[:-1], found[-1]


def _cot_term(x: Array) -> Array:
    return x * series.cot_term(x)


def _norm(A: Array) -> Array:
    """A bound on the largest angle."""
    return np.linalg.norm(A) * 0.5**0.5
