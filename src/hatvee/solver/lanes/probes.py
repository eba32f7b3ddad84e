"""The probes of `solver/probes.py` that most parts need, for many small parts at once.

They only look. A part at which they find anything goes on in the general loop, which knows what to do about it.
"""

from __future__ import annotations

import numpy as np

from hatvee.solver import stopping
from hatvee.solver.lanes.driver import Driver
from hatvee.solver.lanes.state import Layout, State
from hatvee.solver.probes import BACKSTEPS, BOWL, DIFFERENCE, ESCAPES, is_straight, probe_scales


class Neighbourhoods:
    """The cost around the points of some parts. `state` has a row for each, and holds at least the head."""

    def __init__(self, driver: Driver, layout: Layout, parts: np.ndarray, state: State, tolerance: float):
        self._driver = driver
        self._layout = layout
        self._parts = parts
        self._state = state
        self._cost = abs(state.cost)[:, None]
        self._negligible = max(tolerance, stopping.EPSILON) * self._cost
        here = driver.sum_rows(parts, state.point[:, None])
        self._gradient = here.trial_gradient
        self._diagonal = np.diagonal(layout.square(here.trial_matrix[:, 0]), axis1=1, axis2=2)
        self._magnitudes = layout.magnitudes(state.point)

    def may_be_saddle(self) -> np.ndarray:
        """Whether the cost falls along the direction in which it curves least, or cannot be told."""
        layout = self._layout
        movable = ~layout.held(self._state)
        scales = movable * probe_scales(self._diagonal, self._magnitudes, self._cost)
        unit = np.eye(layout.size)
        change = self._sample(slice(None), DIFFERENCE * scales[:, None] * unit).trial_gradient - self._gradient
        hessians = change * (scales / (DIFFERENCE * self._cost))[:, None] + unit * ~movable[:, None]
        hessians = (hessians + hessians.swapaxes(1, 2)) / 2

        suspect = ~np.isfinite(hessians).all(axis=(1, 2))
        unclear = np.flatnonzero(~suspect & ~_is_definite(hessians - BOWL * unit))
        if len(unclear):
            directions = scales[unclear] * np.linalg.eigh(hessians[unclear])[1][:, :, 0]
            suspect[unclear] = self._falls_along(unclear, directions) | self._falls_along(unclear, -directions)
        return suspect

    def has_slope(self) -> np.ndarray:
        """Whether the cost is straight on some stretch behind the Gauss-Newton step, as before a jump or a kink."""
        state = self._state
        behind = self._sample(slice(None), -BACKSTEPS[:, None] * state.delta[:, None])
        predicted = 2 * BACKSTEPS * state.slope[:, None]
        slopes = (behind.trial_cost - state.cost[:, None]) / predicted
        measurable = predicted >= self._negligible + stopping.BLUR * state.error[:, None]
        straight = is_straight(slopes[:, :-1], slopes[:, 1:]) & measurable[:, 1:]
        return straight.any(axis=1) | ~np.isfinite(state.slope)

    def _falls_along(self, which: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Whether ever longer steps make the cost fall notably before it rises."""
        steps = ESCAPES[:, None] * directions[:, None]
        gains = self._state.cost[which, None] - self._sample(which, steps).trial_cost
        last_digits = stopping.last_digit_costs(self._diagonal[which, None], self._magnitudes[which, None], steps)
        error = stopping.rounding_error(self._cost[which], np.sum(last_digits, axis=-1))
        margins = self._negligible[which] + stopping.BLUR * error
        has_risen = np.logical_or.accumulate(~(gains >= -margins), axis=1)
        return ((gains > margins) & ~has_risen).any(axis=1)

    def _sample(self, which: np.ndarray | slice, steps: np.ndarray) -> State:
        """The sums of the rows of these parts, after each of their steps (P, K, n)."""
        return self._driver.sum_rows(self._parts[which], self._layout.plus(self._state.point[which, None], steps))


def _is_definite(matrices: np.ndarray) -> np.ndarray:
    """By elimination, which for many small matrices is far quicker than their eigenvalues."""
    rest = np.ascontiguousarray(np.moveaxis(matrices, 0, -1))
    definite = np.ones(len(matrices), bool)
    while len(rest):
        definite &= rest[0, 0] > 0
        rest = rest[1:, 1:] - rest[1:, :1] * (rest[0, 1:] / rest[0, 0])
    return definite
