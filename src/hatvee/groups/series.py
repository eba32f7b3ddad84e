"""The coefficients of the closed forms, as functions of x = θ², exact in value and slope down to θ = 0.

Most are Stumpff's functions, c_k(θ²) = Σ (-θ²)ⁿ / (2n + k)!.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import comb, factorial, fsum

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.runtime import formula

_TERMS = 10  # at θ = 1, the first term left out is under 1e-18


def near_zero(x: Array, series: Sequence[float], closed: Callable[[Array], Array], switch: float = 1.0) -> Array:
    """The power series in x where |x| < switch, and `closed(x)` elsewhere.

    Each branch gets an argument that is safe for it, so that neither puts NaN into a derivative.

    >>> sinc = hv.jit(lambda v: hv.series.near_zero(v @ v, [1, -1 / 6], lambda x: np.sin(x**0.5) / x**0.5, 1e-8))
    >>> float(sinc(np.zeros(3)))
    1.0
    """
    small = abs(x) < switch
    return np.where(small, _horner(np.where(small, x, 0.0), series), closed(np.where(small, switch, x)))


def _horner(x: Array, coefficients: Sequence[float]) -> Array:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _stumpff(k: int, scale: float = 1.0) -> list[float]:
    return [(-scale) ** n / factorial(2 * n + k) for n in range(_TERMS)]


def _cos_half(x: Array) -> Array:
    return np.cos(np.sqrt(x) / 2)


def _sin_half(x: Array) -> Array:
    return np.sin(np.sqrt(x) / 2) * (1 / np.sqrt(x))


def _over_square(numerator: Array, x: Array) -> Array:
    return numerator * (1 / np.sqrt(x)) ** 2  # shares its one division with `_sin_half`


@formula(())
def cos_half(x: Array) -> Array:
    """cos(θ/2)"""
    return near_zero(x, _stumpff(0, 1 / 4)[:8], _cos_half)


@formula(())
def sin_half(x: Array) -> Array:
    """sin(θ/2) / θ"""
    return near_zero(x, [c / 2 for c in _stumpff(1, 1 / 4)[:8]], _sin_half)


def c0(x: Array) -> Array:
    """cos θ"""
    return 1 - x * c2(x)


def c1(x: Array) -> Array:
    """sin θ / θ"""
    return 2 * sin_half(x) * cos_half(x)


def c2(x: Array) -> Array:
    """(1 - cos θ) / θ²"""
    return 2 * sin_half(x) ** 2


@formula(())
def c3(x: Array) -> Array:
    """(θ - sin θ) / θ³"""
    return near_zero(x, _stumpff(3), lambda x: _over_square(1 - 2 * _sin_half(x) * _cos_half(x), x))


@formula(())
def c4(x: Array) -> Array:
    """(θ²/2 - 1 + cos θ) / θ⁴"""
    return near_zero(x, _stumpff(4), lambda x: _over_square(1 / 2 - 2 * _sin_half(x) ** 2, x))


@formula(())
def cot_term(x: Array) -> Array:
    """(1 - (θ/2) cot(θ/2)) / θ²"""
    return cot_term_from(x, lambda x: _cos_half(x) / (2 * _sin_half(x)))


def cot_term_from(x: Array, half_cot: Callable[[Array], Array]) -> Array:
    """The same, given (θ/2) cot(θ/2)."""
    return near_zero(x, _cot_series(), lambda x: (1 - half_cot(x)) / x)


def cot_term_slope(x: Array, c: Array) -> Array:
    """The derivative in x of c = cot_term(x)"""
    series = [n * coefficient for n, coefficient in enumerate(_cot_series())][1:]
    return near_zero(x, series, lambda x: (1 / 4 - 3 * c + x * c * c) / (2 * x))


@cache
def _cot_series() -> tuple[float, ...]:
    """|B₂ₙ| / (2n)! for n from 1, with the Bernoulli numbers. Each follows from those before, with no cancellation."""
    c = [1 / 12]
    for n in range(2, _TERMS + 3):
        c.append(fsum(a * b for a, b in zip(c, reversed(c), strict=True)) / (2 * n + 1))
    return tuple(c)


def angle_over_sine(sine_squared: Array, cosine: Array) -> Array:
    """φ / sin φ, for φ in [0, π/2]"""
    series = [comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(14)]
    return near_zero(sine_squared, series, lambda x: np.arctan2(np.sqrt(x), cosine) / np.sqrt(x), switch=1 / 16)


@formula(())
def expm1_over(s: Array) -> Array:
    """(eˢ - 1) / s"""
    return near_zero(s, [1 / factorial(n + 1) for n in range(2 * _TERMS)], lambda s: np.expm1(s) / s)


@formula((), ())
def spiral(s: Array, x: Array) -> Array:
    """(a, b, c) such that ∫₀¹ exp(u (s I + θ^)) du = a I + b θ^ + c θ^², in three dimensions."""
    small = s * s + x < 1
    s_near = np.where(small, s, 0.0)
    x_near = np.where(small, x, 0.0)
    a = b = c = 0 * s_near
    for n in range(2 * _TERMS, -1, -1):  # Horner's rule on Σ (s I + θ^)ⁿ / (n + 1)!, with θ^³ = -θ² θ^
        a, b, c = s_near * a + 1 / factorial(n + 1), s_near * b + a - x_near * c, s_near * c + b

    a = expm1_over(s)
    scale = np.exp(s)
    radius = np.where(small, 1.0, s * s + x)
    b_far = (1 + scale * (s * c1(x) - c0(x))) / radius
    c_far = (a + scale * (s * c2(x) - c1(x))) / radius
    return np.stack([a, np.where(small, b, b_far), np.where(small, c, c_far)])
