"""The exponential of any square matrix by scaling and squaring, with derivatives of every order."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from operator import matmul

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.groups.stacks import identity_like, in_pieces, like
from hatvee.runtime import Formula, namespace, step

# Σ xᵏ/k! up to k = 20, as the product of five quartics. A row holds the coefficients of 1, x, ..., x⁴.
FACTORS = np.array(
    [
        [1.0, 0.20002751111228256, -0.004021505077939351, -0.0010356383425776168, 0.0001182969747003629],
        [1.0, 0.19737479452343196, 0.00531426768046271, 0.00014473572119029306, 0.0001815259932672673],
        [1.0, 0.19892488086498522, 0.020257121198184718, 0.001530924653139553, 0.00023525797204152694],
        [1.0, 0.20113294968164197, 0.03480420329850794, 0.002726213519880149, 0.0002748900876495512],
        [1.0, 0.20253986381765826, 0.04365380431328566, 0.003413318961066804, 0.0002959780430128448],
    ]
)
REACH = 1.4  # up to this norm, the terms left out are below rounding
# Likewise up to k = 8, which is enough for the short steps with which a search ends.
SHORT_FACTORS = np.array(
    [
        [1.0, 0.4735058577556063, 0.04680620817014317, 0.007411671157903938, 0.0040072743985770515],
        [1.0, 0.5264941422443937, 0.203895731403123, 0.038065977895768204, 0.006189141255311622],
    ]
)
SHORT_REACH = 0.05
_MOST_SQUARINGS = 24  # on tensors, where the count cannot depend on the numbers


def exponential(M: Array, norm: Array) -> Array:
    """exp M of a traced matrix. `norm` bounds the norm of M or, if M is block triangular, of its diagonal blocks."""
    return _formula(len(M))(M, norm)


@cache
def _formula(n: int) -> Formula:
    return Formula(lambda M, norm: step(_exp_in_pieces, (n, n), M, norm), (n, n), (), pullback=_pullback)


def _pullback(C: Array, E: Array, M: Array, norm: Array) -> tuple[Array, Array]:
    return slope(M.T, C, norm), np.zeros_like(norm)


def slope(M: Array, B: Array, norm: Array) -> Array:
    """d/dt exp(M + t B), which is the upper right block of exp [[M, B], [0, M]]."""
    n = len(M)
    return exponential(np.block([[M, B], [np.zeros((n, n)), M]]), norm)[:n, n:]


def exp_stack(M: Array, norm: Array) -> Array:
    """exp M = (exp 2⁻ˢM)^(2ˢ) for a stack of matrices, each with its own s."""
    xp = namespace(M)
    s = xp.ceil(xp.log2(xp.where((norm > REACH) & xp.isfinite(norm), norm / REACH, 1.0)))[..., None, None]
    least, most = (int(s.min()), int(s.max())) if xp is np else (0, _MOST_SQUARINGS)
    E = _taylor(M * xp.where(s <= most, 0.5**s, math.nan), like(FACTORS, M), identity_like(M), xp.stack, matmul)
    for k in range(most):
        E = E @ E if k < least else xp.where(k < s, E @ E, E)
    return E


@in_pieces
def _exp_in_pieces(M: Array, norm: Array) -> Array:
    return exp_stack(M, norm)


def exp_single(M: np.ndarray, norm: float, I: np.ndarray) -> np.ndarray:
    """The same for one NumPy matrix, where the time goes on the number of calls."""
    dot = np.ndarray.dot
    if norm <= SHORT_REACH:
        return _taylor(M, SHORT_FACTORS, I, np.array, dot)
    s = math.frexp(norm / REACH)[1]
    E = _taylor(M, _scaled_factors(s if s > 0 else 0), I, np.array, dot)
    for _ in range(s):
        E = dot(E, E)
    return E


@cache
def _scaled_factors(s: int) -> np.ndarray:
    """The factors for 2⁻ˢx."""
    return FACTORS * 0.5 ** (s * np.arange(5))


def _taylor(M: Array, factors: Array, I: Array, stack: Callable[..., Array], times: Callable[..., Array]) -> Array:
    square = times(M, M)
    powers = stack([I, M, square, times(square, M), times(square, square)])
    return reduce(times, times(factors, powers.reshape(5, math.prod(M.shape))).reshape(len(factors), *M.shape))
