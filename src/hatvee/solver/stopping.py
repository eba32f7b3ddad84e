"""The stopping tests, which judge the Gauss-Newton step from the present point. A damped step shows nothing.

`promised` is the decrease of the cost that the linear model predicts for that step, and `gained` is the decrease that
a trial of it gave. The tests have no branches, so each serves one problem, an array with an entry for each
independent problem, and traced values.

>>> within_tolerance(promised=np.array([1e-9, 1e-3]), gained=0.0, cost=1.0, tolerance=1e-8).tolist()
[True, False]
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

# A traced value stands for an array.
Numbers: TypeAlias = float | np.ndarray
Mask: TypeAlias = bool | np.ndarray

EPSILON = float(np.finfo(float).eps)
ZERO_COST = EPSILON**2  # no step is sought below this cost,
NEARLY_ZERO_COST = 1e-20  # and below this one it is no fault if none is found


class Verdict(NamedTuple):
    """Why a solve ended."""

    converged: bool
    reason: str


def within_tolerance(promised: Numbers, gained: Numbers, cost: Numbers, tolerance: float) -> Mask:
    """Whether the step is worth less than `tolerance` times the cost.

    A convex cost gains at most twice the promise. More shows a wrong model, as under a loss far from the data.
    """
    negligible = tolerance * np.abs(cost)
    return (promised <= negligible) & (gained <= 2 * negligible)


def within_rounding(promised: Numbers, gained: Numbers, error: Numbers) -> Mask:
    """Whether the step fell short of a promise that the cost's rounding `error` can hide."""
    return (gained < promised / 2) & (promised <= error) & (error < np.inf)


def is_exact_fit(cost: Numbers, start_cost: Numbers, level: float = ZERO_COST) -> Mask:
    """Whether the residuals vanish beside both their noise and their start.

    Variables that tend to 0 never run out of digits, so no relative test would end such a solve.
    """
    return (np.abs(cost) <= level) & (np.abs(cost) <= level * np.abs(start_cost))


def last_digit_costs(diagonal: Numbers, magnitudes: Numbers, delta: Numbers) -> Numbers:
    """For each coordinate, δᵀHδ of a change in its last digit. One that the step moves by less counts by as much."""
    return diagonal * np.minimum(EPSILON * magnitudes, np.abs(delta)) ** 2


def rounding_error(cost: Numbers, last_digits: Numbers) -> Numbers:
    """How far rounding can move the cost ‖r + e‖², where ‖e‖² is the sum `last_digits` of `last_digit_costs`."""
    return 2 * np.sqrt(last_digits) * np.sqrt(np.abs(cost)) + 8 * EPSILON * np.abs(cost)
