"""The probes of `probes.py` for saddles, slopes and plateaus, for many small parts at once.

They only look. A part at which they find anything goes on in the general loop, which knows what to do about it.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from hatvee.solver import stopping
from hatvee.solver.probes import BOWL, DIFFERENCE, ESCAPES, RETREATS, probe_scales


class Points(NamedTuple):
    """The points of P parts of n coordinates. Each array but `cost` has the shape (P, n)."""

    cost: np.ndarray
    gradient: np.ndarray
    diagonal: np.ndarray  # of H
    magnitudes: np.ndarray
    sides: np.ndarray  # 1 or -1 for a side on which a coordinate has room, and 0 if it is held


class Sampler(Protocol):
    """Evaluates parts after each of K steps (P, K, n) from their points."""

    def gradients(self, steps: np.ndarray) -> np.ndarray:
        """(P, K, n)"""

    def costs(self, which: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """(P, K), for only the parts at these positions."""


def may_be_saddle(points: Points, sampler: Sampler, tolerance: float) -> np.ndarray:
    """For each part, whether the cost falls along the direction in which it curves least, or that cannot be told."""
    return _may_fall(points, sampler, tolerance, *_hessians(points, sampler))


def may_be_slope(points: Points, sampler: Sampler, tolerance: float) -> np.ndarray:
    """The same for parts that have a slope along a direction which H leaves free.

    That is harmless where J loses rank at a minimum. There the true Hessian is definite beyond its own errors, and
    Newton's step with it gains less than the tolerance.
    """
    scales, hessians = _hessians(points, sampler)
    cost = abs(points.cost)
    last_digits = stopping.last_digit_costs(points.diagonal, points.magnitudes, scales)
    error = stopping.BLUR * stopping.rounding_error(cost, np.sum(last_digits, axis=-1)) / (DIFFERENCE * cost)
    bottom = _is_definite(hessians - error[:, None, None] * np.eye(scales.shape[1]))
    gradients = (scales * points.gradient / cost[:, None])[bottom, :, None]
    bottom[bottom] = np.sum(gradients * np.linalg.solve(hessians[bottom], gradients), axis=(1, 2)) <= tolerance
    return ~bottom | _may_fall(points, sampler, tolerance, scales, hessians)


def may_be_plateau(points: Points, movable: np.ndarray, sampler: Sampler, tolerance: float) -> np.ndarray:
    """For each part, whether another value of a `movable` coordinate that has lost its effect lowers the cost."""
    idle = movable & stopping.is_idle(points.diagonal, points.magnitudes, points.cost[:, None])
    fractions = np.concatenate([RETREATS, -RETREATS])[:, None]
    suspect = np.zeros(len(idle), bool)
    for j, axis in enumerate(np.eye(idle.shape[1])):
        if (which := np.flatnonzero(idle[:, j])).size:
            steps = fractions * (axis * points.magnitudes[which])[:, None]
            gains, margins = _gains(points, sampler, tolerance, which, steps)
            suspect[which] |= (gains > margins).any(axis=1)
    return suspect


def _may_fall(
    points: Points, sampler: Sampler, tolerance: float, scales: np.ndarray, hessians: np.ndarray
) -> np.ndarray:
    suspect = ~np.isfinite(hessians).all(axis=(1, 2))
    unclear = np.flatnonzero(~suspect & ~_is_definite(hessians - BOWL * np.eye(scales.shape[1])))
    if len(unclear):
        directions = scales[unclear] * np.linalg.eigh(hessians[unclear])[1][:, :, 0]
        for signed in directions, -directions:
            suspect[unclear] |= _falls_along(points, sampler, tolerance, unclear, signed)
    return suspect


def _hessians(points: Points, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
    """The scale of each coordinate, and in those units half the true Hessian, as a fraction of the cost."""
    cost = abs(points.cost)[:, None]
    scales = points.sides * probe_scales(points.diagonal, points.magnitudes, cost)
    unit = np.eye(scales.shape[1])
    change = sampler.gradients(DIFFERENCE * scales[:, None] * unit) - points.gradient[:, None]
    hessians = change * (scales / (DIFFERENCE * cost))[:, None] + unit * (scales == 0)[:, None]
    return scales, (hessians + hessians.swapaxes(1, 2)) / 2


def _falls_along(
    points: Points, sampler: Sampler, tolerance: float, which: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Whether ever longer steps make the cost fall notably before it rises."""
    gains, margins = _gains(points, sampler, tolerance, which, ESCAPES[:, None] * directions[:, None])
    has_risen = np.logical_or.accumulate(~(gains >= -margins), axis=1)
    return np.asarray(((gains > margins) & ~has_risen).any(axis=1))


def _gains(
    points: Points, sampler: Sampler, tolerance: float, which: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far the cost falls after each step, and the least change that counts there."""
    cost = points.cost[which, None]
    gains = cost - sampler.costs(which, steps)
    last_digits = stopping.last_digit_costs(points.diagonal[which, None], points.magnitudes[which, None], steps)
    margins = stopping.least_change(cost, stopping.rounding_error(cost, np.sum(last_digits, axis=-1)), tolerance)
    return gains, np.asarray(margins)


def _is_definite(matrices: np.ndarray) -> np.ndarray:
    """By elimination, which for many small matrices is far quicker than their eigenvalues."""
    rest = np.ascontiguousarray(np.moveaxis(matrices, 0, -1))
    definite = np.ones(len(matrices), bool)
    while len(rest):
        definite &= rest[0, 0] > 0
        rest = rest[1:, 1:] - rest[1:, :1] * (rest[0, 1:] / rest[0, 0])
    return definite
