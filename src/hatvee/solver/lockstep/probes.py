"""The probes of `solver/probes.py`, for all the parts of a system at once. They only look, as `saddles.py` does."""

from __future__ import annotations

import numpy as np

from hatvee.errors import InputError
from hatvee.lazy import lazy
from hatvee.solver import jacobian, saddles, stopping
from hatvee.solver.bounds import is_blocked
from hatvee.solver.direct import DirectSolver
from hatvee.solver.interfaces import LinearModel
from hatvee.solver.probes import DIFFERENCE, NUDGE, is_sloped, probe_scales
from hatvee.solver.space import Values
from hatvee.solver.system import Point, System


class Doubts:
    """What H cannot vouch for, at the point from which `solver` has just computed the Gauss-Newton step.

    Each mask has an entry for each part.
    """

    def __init__(self, system: System, solver: DirectSolver, model: LinearModel, held: np.ndarray, cost: np.ndarray):
        partition = system.partition
        diagonal = model.diagonal
        self._system = system
        self._model = model
        self.small = partition.sizes <= stopping.SMALL
        self.blind = partition.any(~held & (diagonal == 0))
        self.soft = np.zeros(len(cost), bool)
        if self.small.any():
            own_cost = partition.spread(cost)
            self.blind |= self.small & partition.any(~held & stopping.is_idle(diagonal, self.magnitudes, own_cost))
            self.soft = self.small & partition.any(~held & stopping.is_soft(diagonal, own_cost))
        self.free_direction = None
        if has_free_directions(solver, model):
            force = np.sqrt(diagonal) * np.random.default_rng(0).standard_normal(len(held))
            self.free_direction = solver.free_direction(force)
        self.free = (
            np.zeros(len(cost), bool) if self.free_direction is None else partition.any(self.free_direction != 0)
        )

    @lazy
    def magnitudes(self) -> np.ndarray:
        return self._system.space.magnitudes(self._model.point.values)

    @property
    def any(self) -> np.ndarray:
        return self.blind | self.soft | self.free


def has_free_directions(solver: DirectSolver, model: LinearModel) -> bool:
    """Whether the last Gauss-Newton step has found any."""
    return solver.free_direction(model.diagonal) is not None


def held_at(system: System, model: LinearModel) -> np.ndarray:
    """The coordinates that are fixed, or pressed against a bound."""
    space = system.space
    if not space.boxes:
        return space.fixed
    return space.fixed | is_blocked(0.0, *space.room(model.point.values), model.gradient)


def find_suspects(system: System, values: Values, tolerance: float) -> np.ndarray:
    """A mask of the parts whose points a probe speaks against. Each has passed a stopping test there."""
    everyone = np.ones(system.partition.count, bool)
    try:
        solver = DirectSolver(system)
        model = solver.linearize(system.evaluate(values))
        if model is None:
            return everyone
        held = held_at(system, model)
        if solver.solve(None, held) is None:
            return everyone
        return _Neighbourhoods(system, solver, model, held, tolerance).suspects()
    except InputError:  # a look-up has refused some part's sample
        return everyone


class _Neighbourhoods:
    def __init__(self, system: System, solver: DirectSolver, model: LinearModel, held: np.ndarray, tolerance: float):
        self._system = system
        self._partition = system.partition
        self._solver = solver
        self._model = model
        self._held = held
        self._tolerance = tolerance
        self._cost = system.costs_by_part(model.point)[:-1]
        self._doubts = doubts = Doubts(system, solver, model, held, self._cost)
        self._scales = probe_scales(model.diagonal, doubts.magnitudes, self._partition.spread(abs(self._cost)))
        self._small_parts = np.flatnonzero(doubts.small & (doubts.soft | doubts.free) & ~doubts.blind)
        self._coordinates = self._partition.coordinates_of(self._small_parts)

    def suspects(self) -> np.ndarray:
        doubts = self._doubts
        suspect = doubts.blind.copy()
        if doubts.free_direction is not None:
            suspect |= self._has_hidden_slope()
            suspect |= doubts.free & ~doubts.small & ~self._is_gauge(doubts.free_direction)
        if len(self._small_parts):
            suspect[self._small_parts] |= saddles.may_be_saddle(self._small_points(), self, self._tolerance)
        return suspect

    def _has_hidden_slope(self) -> np.ndarray:
        gradient = self._model.gradient
        direction = self._solver.free_direction(-gradient)
        assert direction is not None
        slopes = self._partition.total(gradient * direction)
        return is_sloped(
            slopes, self._partition.total(self._model.diagonal * direction**2), self._cost, self._tolerance
        )

    def _is_gauge(self, direction: np.ndarray) -> np.ndarray:
        """Whether the cost stays the same after a nudge along a free direction."""
        partition = self._partition
        lengths = np.sqrt(partition.total((direction / self._scales) ** 2))
        delta = NUDGE * direction / partition.spread(np.where(lengths > 0, lengths, 1.0))
        change = self._system.costs_by_part(self._after(delta))[:-1] - self._cost
        last_digits = partition.total(stopping.last_digit_costs(self._model.diagonal, self._doubts.magnitudes, delta))
        error = stopping.rounding_error(self._cost, last_digits)
        return abs(change) <= stopping.least_change(self._cost, error, self._tolerance)

    def _small_points(self) -> saddles.Points:
        model = self._model
        room = self._system.space.room(model.point.values)
        sides = np.where(room.upper >= DIFFERENCE * self._scales, 1.0, -1.0) * ~self._held
        vectors = map(self._by_part, [model.gradient, model.diagonal, self._doubts.magnitudes, sides])
        return saddles.Points(self._cost[self._small_parts], *vectors)

    # As a `Sampler` of the small parts

    def gradients(self, steps: np.ndarray) -> np.ndarray:
        points = (self._after(self._as_step(slice(None), step)) for step in steps.swapaxes(0, 1))
        return np.stack([self._by_part(jacobian.gradient(self._system, point)) for point in points], axis=1)

    def costs(self, which: np.ndarray, steps: np.ndarray) -> np.ndarray:
        points = (self._after(self._as_step(which, step)) for step in steps.swapaxes(0, 1))
        return np.stack([self._system.costs_by_part(point)[self._small_parts[which]] for point in points], axis=1)

    def _by_part(self, vector: np.ndarray) -> np.ndarray:
        """A row for each small part, filled up with zeros."""
        return np.append(vector, 0.0)[self._coordinates]

    def _as_step(self, which: np.ndarray | slice, rows: np.ndarray) -> np.ndarray:
        step = np.zeros(len(self._held) + 1)
        step[self._coordinates[which]] = rows
        return step[:-1]

    def _after(self, delta: np.ndarray) -> Point:
        return self._system.evaluate(self._system.space.plus(self._model.point.values, delta))
