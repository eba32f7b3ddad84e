"""Losses. Each is a function ρ(r) of the norm r of a whitened residual, and stands in place of r²."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.expr import Shape


@dataclass(frozen=True)
class _Scaled:
    scale: float = 1.0

    def __post_init__(self) -> None:
        _check_positive(f"the scale of {type(self).__name__}", self.scale)


class Huber(_Scaled):
    """r² up to the scale k, and 2kr - k² beyond: convex, with a bounded pull.

    >>> hv.Huber(1.0)(np.array([0.5, 3.0]))
    array([0.25, 5.  ])
    """

    def __call__(self, r: np.ndarray) -> np.ndarray:
        k = self.scale
        return np.where(r <= k, r * r, k * (2 * r - k))


class Cauchy(_Scaled):
    """k² log(1 + r²/k²), whose pull fades as 1/r beyond the scale k.

    >>> hv.Cauchy(1.0)(np.array([1.0])).round(4)
    array([0.6931])
    """

    def __call__(self, r: np.ndarray) -> np.ndarray:
        k = self.scale
        return k * k * np.log1p((r / k) ** 2)


class GemanMcClure(_Scaled):
    """k² r²/(k² + r²), which never exceeds k² for the scale k.

    >>> hv.GemanMcClure(1.0)(np.array([1.0, 3.0]))
    array([0.5, 0.9])
    """

    def __call__(self, r: np.ndarray) -> np.ndarray:
        k = self.scale
        return k * k * r * r / (k * k + r * r)


@dataclass(frozen=True, eq=False)
class Graduated:
    """The truncated loss min(r², c²), minimised by graduated non-convexity. Each row ends with weight 0 or 1.

    The `threshold` c is by default the norm that a row with the stated noise stays under with this
    `probability`. The rows of the boolean mask `trusted` are never rejected.

    >>> problem = hv.Problem()
    >>> x = problem.variable(0.0)
    >>> term = problem.add(lambda x, z: x - z, x, [[1.0], [1.1], [9.0]], sigma=0.1, loss=hv.Graduated())
    >>> problem.solve().weights(term)
    array([1., 1., 0.])
    """

    threshold: float | None = None
    probability: float = 0.999
    trusted: ArrayLike = False

    def __post_init__(self) -> None:
        if self.threshold is not None:
            _check_positive("the threshold of Graduated", self.threshold)
        if not (isinstance(self.probability, Real) and 0 < self.probability < 1):
            raise InputError(f"the probability is {self.probability!r}; it must lie between 0 and 1")

    def bounds(self, batch: Shape, m: int) -> np.ndarray:
        """c² for each row of a term with residuals of length m. It is infinite for a trusted row.

        >>> hv.Graduated(3.0, trusted=[True, False]).bounds((2,), 6)
        array([inf,  9.])
        """
        trusted = np.asarray(self.trusted)
        if (trusted.dtype != bool and trusted.size) or trusted.shape not in ((), batch):
            raise InputError(
                f"trusted is {trusted.dtype} of shape {trusted.shape}; it must be a boolean mask of shape {batch}"
            )
        bound = chi_square_quantile(self.probability, m) if self.threshold is None else self.threshold**2
        return np.where(np.broadcast_to(trusted, batch), np.inf, bound).ravel()


@cache
def chi_square_quantile(probability: float, dof: int) -> float:
    """The x that a sum of `dof` squared standard normals stays under with this probability.

    >>> round(chi_square_quantile(0.99, 3), 4)
    11.3449
    """

    def tail(x: float) -> float:
        """Q(a + 1, h) = Q(a, h) + hᵃ e⁻ʰ / Γ(a + 1), from Q(0, h) = 0 or Q(½, h) = erfc √h."""
        h = x / 2
        orders = (dof % 2 / 2 + k for k in range(dof // 2))
        steps = sum(math.exp(a * math.log(h) - h - math.lgamma(a + 1)) for a in orders)
        return dof % 2 * math.erfc(math.sqrt(h)) + steps

    low, high = 0.0, 2.0 * dof + 200
    for _ in range(60):
        middle = (low + high) / 2
        if tail(middle) > 1 - probability:
            low = middle
        else:
            high = middle
    return high


def _check_positive(what: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{what} is {value!r}; it must be a positive number")
