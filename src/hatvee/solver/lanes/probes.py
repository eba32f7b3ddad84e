"""The probes that the last points of parts in the lanes may need. They sample the cost by the same code."""

from __future__ import annotations

import numpy as np

from hatvee.lazy import lazy
from hatvee.solver import saddles, stopping
from hatvee.solver.bounds import Box, is_blocked
from hatvee.solver.lanes.driver import Driver
from hatvee.solver.lanes.state import Layout, State
from hatvee.solver.probes import BACKSTEPS, DIFFERENCE, is_straight, probe_scales


class Neighbourhoods:
    """The cost around the points of some parts. `state` has a row for each, and holds at least the head."""

    def __init__(self, driver: Driver, layout: Layout, parts: np.ndarray, state: State, tolerance: float):
        self._driver = driver
        self._layout = layout
        self._parts = parts
        self._state = state
        self._tolerance = tolerance

    def may_be_saddle(self) -> np.ndarray:
        return saddles.may_be_saddle(self._points, self, self._tolerance) | self.may_be_plateau()

    def may_be_slope(self) -> np.ndarray:
        return saddles.may_be_slope(self._points, self, self._tolerance) | self.may_be_plateau()

    def may_be_plateau(self) -> np.ndarray:
        return saddles.may_be_plateau(self._points, ~self._layout.held(self._state), self, self._tolerance)

    @lazy
    def _points(self) -> saddles.Points:
        layout = self._layout
        state = self._state
        here = self._driver.sum_rows(self._parts, state.point[:, None])
        points = saddles.Points(
            cost=state.cost,
            gradient=here.trial_gradient[:, 0],
            diagonal=np.diagonal(layout.square(here.trial_matrix[:, 0]), axis1=1, axis2=2),
            magnitudes=layout.magnitudes(state.point),
            sides=1.0 - layout.held(state),
        )
        if layout.bounded:
            room = layout.room(state)
            scales = probe_scales(points.diagonal, points.magnitudes, abs(state.cost)[:, None])
            sides = np.where(room.upper >= DIFFERENCE * scales, points.sides, -points.sides)
            points = points._replace(sides=sides * ~is_blocked(0.0, *room, points.gradient))
        return points

    def has_slope(self) -> np.ndarray:
        """Whether the cost is straight on some stretch behind the Gauss-Newton step, as before a jump or a kink."""
        state = self._state
        behind = self.costs(slice(None), -BACKSTEPS[:, None] * state.delta[:, None])
        predicted = 2 * BACKSTEPS * state.slope[:, None]
        slopes = (behind - state.cost[:, None]) / predicted
        measurable = predicted >= stopping.least_change(state.cost[:, None], state.error[:, None], self._tolerance)
        straight = is_straight(slopes[:, :-1], slopes[:, 1:]) & measurable[:, 1:]
        return np.any(straight, axis=1) | ~np.isfinite(state.slope)

    # As a `Sampler`

    def gradients(self, steps: np.ndarray) -> np.ndarray:
        return self._sums_after(slice(None), steps).trial_gradient

    def costs(self, which: np.ndarray | slice, steps: np.ndarray) -> np.ndarray:
        return self._sums_after(which, steps).trial_cost

    def _sums_after(self, which: np.ndarray | slice, steps: np.ndarray) -> State:
        state = self._state
        steps = np.where(np.isfinite(steps), steps, 0.0)  # a retraction would refuse them
        box = Box(state.lower[which, None], state.upper[which, None])
        return self._driver.sum_rows(self._parts[which], self._layout.plus(state.point[which, None], steps, box))
