"""Karcher's mean by Newton's method: the X̄ at which the balance b = Σ wᵢ τᵢ is 0, where τᵢ = Xᵢ ⊖ X̄.

Samples lie along the first axis. Their weights sum to 1 along it, or are None if they are equal.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from hatvee.expr import constant
from hatvee.groups import Array, Group, Manifold
from hatvee.runtime import Sum, finite_only, formula
from hatvee.uncertainty.matrices import symmetric
from hatvee.uncertainty.points import advance, settle

_CANDIDATES = 8  # samples that compete to be the start
_MANY = 2**12  # samples, from which the start is the mean of 4√n of them
_BLOCK = 16  # weights that one lane of a kernel adds up
_NEWTON_DOF = 9  # above this the slope costs more than the passes that it saves
_NEWTON_NUMBERS = 2**13  # likewise in a batch of means, whose terms are stored before they are summed
_FEW, _LONG = 12, 100  # so many means, and one more for so many samples in each, are quicker one at a time

_EVENLY = (np.arange(_CANDIDATES) + 0.5) / _CANDIDATES  # quantiles of the weights
_FIRST, _SECOND = np.triu_indices(_CANDIDATES, 1)  # of each pair of candidates
_IN_PAIR = np.eye(_CANDIDATES)[_FIRST] + np.eye(_CANDIDATES)[_SECOND]


def karcher_mean(kind: type[Manifold], samples: np.ndarray, weights: np.ndarray | None) -> Any:
    """The numbers of the mean of the elements that have these numbers."""
    if samples.ndim == 2:
        return _Karcher(kind, True).mean(samples, weights)
    count, *batch, size = samples.shape
    if math.prod(batch) > _FEW + count / _LONG:
        return _Karcher(kind, samples.size <= _NEWTON_NUMBERS).mean(samples, weights)
    columns = samples.reshape(count, math.prod(batch), size)
    shares = None if weights is None else np.broadcast_to(weights, (count, *batch)).reshape(columns.shape[:2])
    means, single = np.empty(columns.shape[1:], samples.dtype), _Karcher(kind, True)
    for k in range(len(means)):
        means[k] = kind._of(single.mean(columns[:, k], None if shares is None else shares[:, k])).params
    return means.reshape(*batch, size)


@cache
class _Karcher:
    """The formulas of the mean on one manifold. Without `newton`, or without a group's ad, each step is b itself."""

    def __init__(self, kind: type[Manifold], newton: bool):
        self._newton = newton and issubclass(kind, Group) and kind.dof <= _NEWTON_DOF
        terms = kind._formula("mean", self._terms, kind, (), kind, several=True)
        self._equal, self._weighted = Sum(terms, varying=1), Sum(terms, varying=2)
        self._distance = kind._run.square_distance
        sums = [y.shape for y in terms.graph.outputs]
        self._step = kind._formula("mean", self._stepped, kind, (), (), *sums, several=True, rules=finite_only)

    def mean(self, samples: np.ndarray, weights: np.ndarray | None) -> Any:
        total, w = (self._equal, 1 / len(samples)) if weights is None else (self._weighted, weights)
        eps = _precision(samples.dtype)

        def step(centre: Any, before: Array) -> Any:
            return self._step.call(centre, before, eps, *total.call(samples, w, centre))

        return settle(self._start(samples, weights), step, "the samples are too widely spread to have a mean")

    def _start(self, samples: np.ndarray, weights: np.ndarray | None) -> Any:
        """The most central of a few samples, since a start at an outlier could end in a local minimum."""
        if samples.ndim == 2 and len(samples) >= _MANY:  # that saves a pass over the whole
            return self.mean(samples.take(_at_quantiles(weights, len(samples), _scattered(len(samples))), 0), None)
        few = samples.take(_evenly(len(samples)) if weights is None else _at_quantiles(weights, len(samples)), 0)
        distances = self._distance.call(few.take(_FIRST, 0), few.take(_SECOND, 0))
        if samples.ndim == 2:
            return few[distances.dot(_IN_PAIR).argmin()]
        return np.take_along_axis(few, (distances.T @ _IN_PAIR).argmin(-1).T[None, ..., None], 0)[0]

    def _terms(self, X: Any, w: Array, centre: Any) -> tuple[Array, ...]:
        """One sample's part in the mean square of the numbers, in b, and in Σ wᵢ τᵢ τᵢᵀ."""
        tau = X - centre
        moment = [symmetric(np.outer(w * tau, tau))] if self._newton else []
        return w * (X.params @ X.params), w * tau, *moment

    def _stepped(self, centre: Any, before: Array, eps: Array, square: Array, b: Array, *moment: Array) -> Any:
        delta = _newton(type(centre), b, *moment) if moment else b
        return advance(centre, delta, before, rounding=eps * (1 + np.sqrt(square)))


def _newton(G: type[Group], b: Array, moment: Array) -> Array:
    """Newton's step, if it is so near the plain step b that it goes downhill too.

    The slope of -b is Σ wᵢ Jl⁻¹(τᵢ) ≈ I - ad(b)/2 + S/12 - Σ wᵢ ad(τᵢ)⁴/720, where S = Σ wᵢ ad(τᵢ)² is linear
    in the moment. The last sum is taken as 5S²/2, which it is for rotations in a round Gaussian.
    """
    I = np.eye(G.dof)
    S = np.sum(G.ad(moment) @ G.ad(constant(I)), axis=0)
    delta = np.linalg.solve(I - G.ad(b) / 2 + S / 12 - S @ S / 288, b)
    return np.where(np.sum((delta - b) ** 2) <= b @ b / 2, delta, b)


def _at_quantiles(weights: np.ndarray | None, count: int, quantiles: np.ndarray = _EVENLY) -> np.ndarray:
    """The indices of the samples at these quantiles of the weights."""
    if weights is None:
        return (quantiles * count).astype(np.intp)
    return _running_sum(weights.reshape(count, -1).mean(1) if weights.ndim > 1 else weights).searchsorted(quantiles)


def _running_sum(values: np.ndarray) -> np.ndarray:
    """As `cumsum`, in which each addition waits for the one before. Here the blocks go side by side."""
    padded = np.zeros((len(values) // _BLOCK + 1) * _BLOCK)
    padded[: len(values)] = values
    blocks = padded.reshape(-1, _BLOCK)
    return _within.call(blocks, np.add.accumulate(_whole.call(blocks))).ravel()


@formula((_BLOCK,))
def _whole(block: Array) -> Array:
    return np.sum(block)


@formula((_BLOCK,), ())
def _within(block: Array, end: Array) -> Array:
    return end - np.sum(block) + np.cumsum(block)


@lru_cache(maxsize=256)
def _evenly(count: int) -> np.ndarray:
    return _at_quantiles(None, count)


@lru_cache(maxsize=256)
def _scattered(count: int) -> np.ndarray:
    """Quantiles that are in step with no period of the samples."""
    return np.sort(np.arange(4 * math.isqrt(count)) * (math.sqrt(5) - 1) / 2 % 1)


@cache
def _precision(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps)
