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
SMALL = 12  # the last point of a problem of up to so many coordinates is probed more widely
IDLE = 1e-6  # a variable has no effect if doubling it changes the residuals by less than this fraction of the cost
BLUR = 10  # a probe must change the cost by so many times its rounding error


class Verdict(NamedTuple):
    """Why a solve ended."""

    converged: bool
    reason: str


def within_tolerance(promised: Numbers, gained: Numbers, cost: Numbers, tolerance: Numbers) -> Mask:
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


def last_digit_costs(diagonal: Numbers, magnitudes: Numbers, delta: Numbers) -> np.ndarray:
    """For each coordinate, δᵀHδ of a change in its last digit. One that the step moves by less counts by as much."""
    return np.multiply(diagonal, np.minimum(EPSILON * magnitudes, np.abs(delta)) ** 2)


def rounding_error(cost: Numbers, last_digits: Numbers) -> Numbers:
    """How far rounding can move the cost ‖r + e‖², where ‖e‖² is the sum `last_digits` of `last_digit_costs`."""
    return 2 * np.sqrt(last_digits) * np.sqrt(np.abs(cost)) + 8 * EPSILON * np.abs(cost)


def is_worth_last_step(promised: Numbers, gained: Numbers, cost: Numbers, tolerance: Numbers, at_start: Mask) -> Mask:
    """A step within the tolerance still gains digits. But a start at the optimum stays there."""
    least = EPSILON + at_start * tolerance * np.sqrt(tolerance)
    return (gained > 0) & (promised > least * np.abs(cost)) & (promised <= tolerance * np.abs(cost))


# When a point that passes those tests must be probed


def is_idle(diagonal: Numbers, magnitudes: Numbers, cost: Numbers) -> Mask:
    """Whether a coordinate has lost its effect, so that it may lie on a plateau."""
    return (magnitudes > 0) & (diagonal * magnitudes**2 < IDLE * np.abs(cost))


def is_soft(diagonal: Numbers, cost: Numbers) -> Mask:
    """Whether the residuals are so large that their own curvature may outweigh this entry of H, and make a saddle."""
    return diagonal < 10 * np.abs(cost)


def least_change(cost: Numbers, error: Numbers, tolerance: float) -> Numbers:
    """The least change of the cost that counts in a probe, beside this rounding `error`."""
    return max(tolerance, EPSILON) * np.abs(cost) + BLUR * error


def is_all_rounding(cost: Numbers, error: Numbers) -> Mask:
    """Whether the cost is so near its rounding `error` that no probe could show a lower one."""
    return (np.abs(cost) <= BLUR * error) & (np.abs(cost) <= NEARLY_ZERO_COST)


# The verdicts of those tests


def promise(promised: float, cost: float) -> str:
    return f"a Gauss-Newton step promised {abs(promised / (cost or 1.0)):.2g} of the cost"


def tolerance_verdict(promised: float, cost: float, tolerance: float) -> Verdict:
    return Verdict(True, f"{promise(promised, cost)}, within the tolerance {tolerance:g}")


def rounding_verdict(promised: float, error: float) -> Verdict:
    return Verdict(True, f"a Gauss-Newton step promised {promised:.2g}, within the cost's rounding error {error:.2g}")


def exact_fit_verdict(cost: float, start_cost: float) -> Verdict:
    return Verdict(True, f"the residuals vanish: the cost went from {start_cost:.2g} to {cost:.2g}")


def standstill_verdict(tolerance: float) -> Verdict:
    return Verdict(True, f"no step lowers the cost, and it has no slope within the tolerance {tolerance:g}")
