"""Trials along a step: straight where the linear model holds, and else along a parabola that follows the valley.

The parabola is the geodesic acceleration of Transtrum and Sethna (2012).
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.solver import jacobian, trust_region
from hatvee.solver.interfaces import LinearModel, LinearSolver, Step
from hatvee.solver.krylov import dot
from hatvee.solver.system import Point, System

PROBE = 0.125  # the fraction of a step at which its bend is measured
SHORT = 1e-3  # a step is short if it changes no variable by more than this fraction of its size
SHORTENINGS = [4.0**-k for k in range(12)]  # of a step that runs into a limit,
SECTIONS = 12  # and the trials that then close in on its lowest point
GOLDEN = (3 - math.sqrt(5)) / 2


class Trial(NamedTuple):
    """A step that was tried."""

    delta: np.ndarray
    point: Point | None  # None if the cost has no value there
    gained: float  # the decrease of the cost; -∞ without a point
    refusal: str = ""  # what a residual's own code said against the step


class Accepted(NamedTuple):
    """A trial that gained enough, and the fraction of the step that it took."""

    trial: Trial
    length: float


def try_step(system: System, start: Point, delta: np.ndarray) -> Trial:
    try:
        point = system.evaluate(system.space.plus(start.values, delta))
    except InputError as error:
        return Trial(delta, None, -math.inf, str(error))
    if not math.isfinite(point.cost):
        return Trial(delta, None, -math.inf)
    return Trial(delta, point, start.cost - point.cost)


def search_along(system: System, solver: LinearSolver, model: LinearModel, step: Step, whole: Trial) -> Accepted | None:
    """The longest acceptable fraction t of the step that `solver` has just given, along t δ + t² bend.

    `whole` is the trial of δ itself.
    """
    if trust_region.is_well_predicted(whole.gained, step.decrease()):
        return Accepted(whole, 1.0)
    accepted = _search_parabola(system, solver, model, step, whole)
    if (accepted is None or accepted.length < 1) and any(rows.one_sided for rows in system.rows):
        beyond = _search_past_limits(system, model.point, step)
        if beyond and (accepted is None or beyond.trial.gained > accepted.trial.gained):
            return beyond
    return accepted


def _search_parabola(
    system: System, solver: LinearSolver, model: LinearModel, step: Step, whole: Trial
) -> Accepted | None:
    bend = _bend(system, solver, model, step)
    bend_ratio = np.sqrt(np.divide(_square(model, bend), _square(model, step.delta)))
    for length in trust_region.LENGTHS:
        straight = length * step.delta
        if trust_region.is_gentle(length * bend_ratio):
            trial = try_step(system, model.point, straight + length**2 * bend)
            if length == 1 and whole.gained > trial.gained:
                trial = whole
        elif _is_short(system, model.point, straight):  # then the bend comes from a kink, or from rounding
            trial = whole if length == 1 else try_step(system, model.point, straight)
        else:
            continue
        if trust_region.is_acceptable(trial.gained, step.decrease(length)):
            return Accepted(trial, length)
    return None


def _search_past_limits(system: System, start: Point, step: Step) -> Accepted | None:
    """The lowest point on the straight step, if a one-sided residual has come into play there.

    The linear model is blind to such a residual until then. Shorter or damped steps would only creep up to its limit.
    """

    @cache
    def at(length: float) -> Accepted:
        return Accepted(try_step(system, start, length * step.delta), length)

    def gain(length: float) -> float:
        return at(length).trial.gained

    best = next((length for length in SHORTENINGS if gain(length) > 0), None)
    if best is None:
        return None
    low = 0.0
    high = min(4 * best, 1.0)
    for _ in range(SECTIONS):  # by the golden section of the wider side
        other = best + GOLDEN * (high - best if high - best > best - low else low - best)
        if gain(other) > gain(best):
            best, other = other, best
        if other > best:
            high = other
        else:
            low = other

    # The limit may lie in the last bracket, whose far end is then the first point to feel it.
    for length in best, high:
        trial = at(length).trial
        acceptable = trust_region.is_acceptable(trial.gained, step.decrease(length))
        if acceptable and trial.point and _passes_a_limit(system, start, trial.point):
            return at(length)
    return None


def _passes_a_limit(system: System, start: Point, end: Point) -> bool:
    one_sided = (rows for rows in system.rows if rows.one_sided)
    return any(
        ((rows.linearized(start.values)[0] == 0) & (rows.linearized(end.values)[0] != 0)).any() for rows in one_sided
    )


def _bend(system: System, solver: LinearSolver, model: LinearModel, step: Step) -> np.ndarray:
    """The correction that cancels the residuals' second-order change along the step. NaN if they have no value."""
    try:
        force = jacobian.bending_force(system, model.point, PROBE * step.delta)
    except InputError:
        return np.full_like(step.delta, np.nan)
    return solver.respond(force) / PROBE**2 if np.isfinite(force).all() else force


def _square(model: LinearModel, v: np.ndarray) -> float:
    """A squared length that does not depend on the variables' units."""
    return dot(model.diagonal * v, v)


def _is_short(system: System, point: Point, delta: np.ndarray) -> bool:
    return bool((abs(delta) <= SHORT * trust_region.sizes(system.space.magnitudes(point.values))).all())
