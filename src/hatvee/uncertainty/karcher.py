"""Karcher's mean by Newton's method: the X̄ at which the mean tangent b = Σ wᵢ τᵢ is 0, where τᵢ = Xᵢ ⊖ X̄.

Samples lie along the first axis. Their weights sum to 1 along it, or are None if they are equal.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape, constant
from hatvee.groups import Array, Group, Manifold
from hatvee.groups.access import formula_on, formulas_of
from hatvee.runtime import Sum, finite_only
from hatvee.uncertainty.matrices import symmetric

_MAX_ITERATIONS = 1000
_MANY = 2**12  # samples, from which the start is the mean of 4√n of them
_NEWTON_DOF = 9  # above this, Newton's slope costs more than the passes that it saves

_CANDIDATES = 8  # samples that compete to be the start
_EVENLY = (np.arange(_CANDIDATES) + 0.5) / _CANDIDATES  # the quantiles of the weights at which they are taken
_FIRST, _SECOND = np.triu_indices(_CANDIDATES, 1)  # of each pair of candidates
_IN_PAIR = np.eye(_CANDIDATES)[_FIRST] + np.eye(_CANDIDATES)[_SECOND]  # whether a pair holds a candidate


def karcher_mean(manifold: type[Manifold], samples: np.ndarray, weights: np.ndarray | None) -> Array:
    """The `params` of the mean of the elements that have these `params`."""
    # A batch of means stores its terms before it sums them, and the moments of Newton's method would dwarf the rest.
    newton = samples.ndim == 2 and issubclass(manifold, Group) and manifold.dof <= _NEWTON_DOF
    return _Karcher(manifold, newton).mean(samples, weights)


@cache
class _Karcher:
    """The formulas of the mean on one manifold. Without `newton`, each step is b itself."""

    def __init__(self, manifold: type[Manifold], newton: bool):
        self._newton = newton
        self._square_distance = formulas_of(manifold).square_distance
        terms = formula_on(manifold, "mean", self._terms, manifold, (), manifold, several=True)
        self._equal_sums = Sum(terms, varying=1)
        self._weighted_sums = Sum(terms, varying=2)
        step_takes: list[type[Manifold] | Shape] = [manifold, (), (), *(y.shape for y in terms.graph.outputs)]
        self._step = formula_on(manifold, "mean", self._stepped, *step_takes, several=True, rules=finite_only)

    def mean(self, samples: np.ndarray, weights: np.ndarray | None) -> Array:
        """Step until every mean has settled."""
        sums = self._equal_sums if weights is None else self._weighted_sums
        shares = 1 / len(samples) if weights is None else weights
        eps = float(np.finfo(samples.dtype).eps)
        centre = self._start(samples, weights)
        step_square: Array = 0.0
        for _ in range(_MAX_ITERATIONS):
            centre, step_square = self._step.call(centre, step_square, eps, *sums.call(samples, shares, centre))
            if not np.count_nonzero(step_square):
                return centre
        raise InputError(
            f"the samples are too widely spread to have a mean; the iteration did not settle in {_MAX_ITERATIONS} steps"
        )

    def _start(self, samples: np.ndarray, weights: np.ndarray | None) -> Array:
        """The most central of a few samples, since a start at an outlier could end in a local minimum."""
        if samples.ndim == 2 and len(samples) >= _MANY:  # the mean of a subset saves a pass over the whole
            return self.mean(_at_quantiles(samples, weights, _scattered(4 * math.isqrt(len(samples)))), None)
        candidates = _at_quantiles(samples, weights, _EVENLY)
        distances = self._square_distance.call(candidates.take(_FIRST, 0), candidates.take(_SECOND, 0))
        best = (distances.T @ _IN_PAIR).argmin(-1).T
        if samples.ndim == 2:
            return candidates[best]
        return np.take_along_axis(candidates, best[None, ..., None], 0)[0]

    def _terms(self, X: Manifold, w: Array, centre: Manifold) -> tuple[Array, ...]:
        """One sample's part in the mean square of the `params`, in b, and in the moment Σ wᵢ τᵢ τᵢᵀ."""
        tau = X - centre
        moment = [symmetric(np.outer(w * tau, tau))] if self._newton else []
        return w * (X.params @ X.params), w * tau, *moment

    def _stepped(
        self, centre: Any, last_square: Array, eps: Array, mean_square: Array, b: Array, *moment: Array
    ) -> tuple[Manifold, Array]:
        """X̄ ⊕ δ and ‖δ‖². That is given as 0 once the next step would be only rounding."""
        delta = _newton(type(centre), b, *moment) if moment else b
        square = delta @ delta
        rounding = eps * (1 + np.sqrt(mean_square))
        # Steps shrink by a steady factor or faster, so the next square is at most square² / last_square.
        settled = square * square <= (16 * rounding) ** 2 * (last_square + square)
        return centre + delta, np.where(settled, 0.0, square)


def _newton(G: type[Group], b: Array, moment: Array) -> Array:
    """Newton's step, if it is so near the plain step b that it goes downhill too.

    The slope of -b is Σ wᵢ Jl⁻¹(τᵢ) ≈ I - ad(b)/2 + S/12 - Σ wᵢ ad(τᵢ)⁴/720, where S = Σ wᵢ ad(τᵢ)² is linear
    in the moment. The last sum is taken as 5S²/2, which it is for rotations in a round Gaussian.
    """
    I = np.eye(G.dof)
    S = np.sum(G.ad(moment) @ G.ad(constant(I)), axis=0)
    delta = np.linalg.solve(I - G.ad(b) / 2 + S / 12 - S @ S / 288, b)
    return np.where(np.sum((delta - b) ** 2) <= b @ b / 2, delta, b)


def _at_quantiles(samples: np.ndarray, weights: np.ndarray | None, quantiles: np.ndarray) -> np.ndarray:
    """The samples at these quantiles of the weights."""
    count = len(samples)
    if weights is None:
        return samples.take((quantiles * count).astype(np.intp), 0)
    running = weights.sum(axis=tuple(range(1, weights.ndim))).cumsum(dtype=np.float64)  # a batch shares its picks
    return samples.take(running.searchsorted(quantiles * running[-1]), 0)


def _scattered(count: int) -> np.ndarray:
    """Quantiles that are in step with no period of the samples: multiples of the golden ratio."""
    return np.sort(np.arange(count) * (math.sqrt(5) - 1) / 2 % 1)
