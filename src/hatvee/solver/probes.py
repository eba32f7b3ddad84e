"""Checks of a point where the linear model sees no way down. They ask the cost itself what the model cannot tell."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hatvee.lazy import lazy
from hatvee.solver import jacobian, stopping, trust_region
from hatvee.solver.bounds import Box, is_blocked
from hatvee.solver.interfaces import LinearModel, LinearSolver, Step
from hatvee.solver.krylov import dot, lanczos, norm
from hatvee.solver.line_search import Trial, try_step
from hatvee.solver.stopping import Mask, Numbers
from hatvee.solver.system import System
from hatvee.sparse import DENSE_LIMIT

SOFTEST = 1e-22  # the least curvature that J resolves along a direction, as a fraction of that of diag H
SLOPE_NOISE = (16 * stopping.EPSILON) ** 2  # the square of the relative error in a slope along a free direction
# Lengths, in the units of `probe_scales`:
DIFFERENCE = 1e-5  # for a difference of gradients
NUDGE = 0.03  # to see whether the cost changes along a free direction
ESCAPES = 1e-3 * 4.0 ** np.arange(10)  # to leave a saddle
# Curvatures, in those units and as fractions of the cost:
BOWL = 1e-3  # above this the point is plainly a minimum,
SADDLE = -1e-6  # and below this plainly not
# Fractions of a variable's magnitude, to leave a plateau. They take it ever nearer to 0.
RETREATS = np.concatenate([2.0 ** np.arange(-5, 0), 1 - 2.0 ** -np.arange(2, 24)])
BACKSTEPS = 4.0 ** -np.arange(1, 27)  # fractions of a failed step, at which the slope behind it is measured


def probe_scales(diagonal: np.ndarray, magnitudes: np.ndarray, cost: Numbers) -> np.ndarray:
    """For each coordinate, the move that changes the residuals by their own size. It is at most its own size."""
    return np.where(diagonal > 0, np.minimum(np.sqrt(cost / diagonal), trust_region.sizes(magnitudes)), 1.0)


def is_sloped(slope: np.ndarray, square: np.ndarray, cost: np.ndarray, tolerance: Numbers) -> np.ndarray:
    """Whether the slope gᵀv along a free direction is more than rounding. `square` is vᵀ diag(H) v."""
    return slope * slope > (SLOPE_NOISE + SOFTEST * tolerance) * np.abs(cost) * square


def is_straight(longer: Numbers, shorter: Numbers) -> Mask:
    """Whether the slopes over two stretches agree.

    Each is a multiple of the model's. Rounding that flips many residuals makes a steeper one.
    """
    return (np.abs(longer - shorter) < 0.1 * np.abs(shorter)) & (shorter < 2)


class _SoftStep(NamedTuple):
    """The best step along a direction that seems free, by the rows' own linear model."""

    step: Step
    clear_decrease: float  # that of the residuals which it clearly changes


class Neighbourhood:
    """The cost around the point of `model`, from which `solver` has just computed the Gauss-Newton step."""

    def __init__(self, system: System, solver: LinearSolver, model: LinearModel, tolerance: float):
        self._system = system
        self._point = model.point
        self._model = model
        self._solver = solver
        self._cost = abs(model.point.cost)
        self._tolerance = tolerance
        self._negligible = max(tolerance, stopping.EPSILON) * self._cost

    def rounding_error(self, delta: np.ndarray) -> float:
        """How far rounding can move the cost after this step."""
        last_digits = np.sum(stopping.last_digit_costs(self._model.diagonal, self._magnitudes, delta))
        return float(stopping.rounding_error(self._cost, last_digits))

    def has_slope(self, step: Step) -> bool:
        """Whether the cost is straight on some stretch behind a step that failed, as before a jump or a kink.

        At a minimum it is not. There it curves at once, or rounding makes it flat or ragged.
        """
        shortest = self._least_change(step.delta) / (2 * step.slope)
        lengths = BACKSTEPS[shortest <= BACKSTEPS]
        slopes = (-self._try(-length * step.delta).gained / (2 * length * step.slope) for length in lengths)
        return any(is_straight(longer, shorter) for longer, shorter in pairwise(slopes))

    def hidden_decrease(self) -> float:
        """What the soft rows clearly promise along a direction that rounding has erased from H. It is 0 if nothing.

        No straight step need show it, since a stiff term that curves would defeat that.
        """
        soft = self._soft_step
        return soft.clear_decrease if soft and soft.clear_decrease > self._negligible else 0.0

    def find_lower(self) -> Trial | None:
        """A notably lower point that Gauss-Newton cannot see, if a probe finds one."""
        return self._follow_soft_step() or self._leave_plateau() or self._leave_saddle()

    @lazy
    def _soft_step(self) -> _SoftStep | None:
        """None if the directions that H leaves free have no slope to speak of."""
        direction = self._solver.free_direction(-self._model.gradient)
        if direction is None:
            return None
        slope = -dot(self._model.gradient, direction)
        least_curvature = SOFTEST * dot(self._model.diagonal * direction, direction)
        if not (slope > 0 and slope * slope > self._negligible * least_curvature):
            return None
        section = jacobian.section(self._system, self._point, direction)
        length = slope / (section.curvature + least_curvature)
        clear_fraction = min(max(section.clear_slope / slope, 0.0), 1.0)
        step = Step(length * direction, length * slope, length * slope)
        return _SoftStep(step, clear_fraction**2 * step.decrease())

    def _follow_soft_step(self) -> Trial | None:
        """Where the terms of each row cancel, as for data far from its origin, only a trial can prove a slope."""
        if self._soft_step is None or self.hidden_decrease():
            return None
        step = self._soft_step.step
        if len(step.delta) <= DENSE_LIMIT:  # then J itself can be factorised, which finds all such directions at once
            step = jacobian.step_by_qr(self._system, self._model, self._movable)
        length = 1.0
        while self._negligible < step.decrease(length) < math.inf:
            trial = self._try(length * step.delta)
            if self._is_notable(trial.gained, trial.delta):
                return trial
            length /= 4
        return None

    def _leave_plateau(self) -> Trial | None:
        """A lower point, for a small problem with a variable that has lost its effect, as a huge rate of decay has."""
        diagonal = self._model.diagonal
        if len(diagonal) > stopping.SMALL:
            return None
        magnitudes = self._magnitudes
        idle = ~self._system.space.fixed & stopping.is_idle(diagonal, magnitudes, self._cost)
        trials = (
            self._try(sign * fraction * direction)
            for direction in np.diag(magnitudes)[idle]
            for sign in (1, -1)
            for fraction in RETREATS
        )
        best = max(trials, key=lambda trial: trial.gained, default=None)
        return best if best and self._is_notable(best.gained, best.delta) else None

    def _leave_saddle(self) -> Trial | None:
        """A lower point, along the direction in which the cost curves least.

        H leaves out the residuals' own curvature. That decides along free directions, and beside large residuals.
        """
        diagonal = self._model.diagonal
        movable = self._movable
        everywhere = len(diagonal) <= stopping.SMALL and bool((movable & stopping.is_soft(diagonal, self._cost)).any())
        flat = movable & (diagonal == 0)
        if not (everywhere or flat.any() or self._solver.free_direction(diagonal) is not None):
            return None
        scales = self._scales()

        def restrict(u: np.ndarray) -> np.ndarray:
            """Into the directions that are searched. Both vectors are in units of the scales."""
            if everywhere:
                return u * movable
            free = self._solver.free_direction(u / scales)
            return u * flat if free is None else u * flat + self._cost * free / scales

        start = restrict(np.random.default_rng(0).standard_normal(len(scales)))
        nudge = self._try(self._turned_inward(NUDGE * scales * start / norm(start)))
        if not self._is_notable(abs(nudge.gained), nudge.delta):  # a gauge, or variables that nothing observes
            return None

        # Beside a bound, differences are taken about a centre that leaves them room.
        reach = DIFFERENCE * scales * movable
        centre = self._turned_inward(reach) + self._turned_inward(-reach)
        at_centre = self._gradient_after(centre) if centre.any() else self._model.gradient

        def times_hessian(u: np.ndarray) -> np.ndarray | None:
            change = movable * scales * (self._gradient_after(centre + reach * u) - at_centre)
            return change / (DIFFERENCE * self._cost) if np.isfinite(change).all() else None

        spectrum = lanczos(times_hessian, start, restrict)
        if spectrum is None or spectrum.least > BOWL:
            return None
        if self._soft_step and spectrum.least > SADDLE:  # no saddle but a slope, down which these steps would creep
            return None
        lower = self._lowest_along(scales * spectrum.direction)
        if lower is None or lower.point is None:
            return None
        # What still has no slope there is unobserved, and stays where it started.
        unobserved = flat & (jacobian.gradient(self._system, lower.point) == 0)
        trial = self._try(lower.delta * ~unobserved)
        return trial if self._is_notable(trial.gained, trial.delta) else None

    @lazy
    def _magnitudes(self) -> np.ndarray:
        return self._system.space.magnitudes(self._point.values)

    @lazy
    def _room(self) -> Box:
        return self._system.space.room(self._point.values)

    @lazy
    def _movable(self) -> np.ndarray:
        """The coordinates that are neither fixed nor pressed against a bound."""
        space = self._system.space
        return ~(space.fixed | is_blocked(0.0, *self._room, self._model.gradient)) if space.boxes else ~space.fixed

    def _turned_inward(self, delta: np.ndarray) -> np.ndarray:
        """The step, reversed in each coordinate that it would take beyond a bound."""
        return np.where(self._room.clip(delta) == delta, delta, -delta) if self._system.space.boxes else delta

    def _gradient_after(self, delta: np.ndarray) -> np.ndarray:
        """NaN where the cost has no value."""
        point = self._try(delta).point
        return np.full_like(delta, np.nan) if point is None else jacobian.gradient(self._system, point)

    def _scales(self) -> np.ndarray:
        return probe_scales(self._model.diagonal, self._magnitudes, self._cost)

    def _lowest_along(self, direction: np.ndarray) -> Trial | None:
        """The best of ever longer steps, forwards or else backwards, until the cost rises. None if none gains."""
        best = None
        for signed in direction, -direction:
            for length in ESCAPES:
                trial = self._try(length * signed)
                margin = self._least_change(trial.delta)
                most = best.gained if best else 0.0
                if trial.gained < most - margin:
                    break
                if trial.gained > most + margin:
                    best = trial
            if best:
                break
        return best

    def _is_notable(self, change: float, delta: np.ndarray) -> bool:
        return change > self._least_change(delta)

    def _least_change(self, delta: np.ndarray) -> float:
        """The least change of the cost that counts after this step."""
        return float(stopping.least_change(self._cost, self.rounding_error(delta), self._tolerance))

    def _try(self, delta: np.ndarray) -> Trial:
        return try_step(self._system, self._point, delta)
