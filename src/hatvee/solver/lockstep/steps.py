"""Gauss-Newton steps for many parts together, with secants, for as long as the linear model holds for each.

These are the steps that the general loop would take too. A part that needs damping is handed over to that loop.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.solver import secants, stopping, trust_region
from hatvee.solver.direct import DirectSolver
from hatvee.solver.interfaces import LinearModel
from hatvee.solver.lockstep.probes import Doubts, find_suspects, has_free_directions, held_at
from hatvee.solver.lockstep.secants import SecantsByPart
from hatvee.solver.outcomes import Ledger, NearFactor
from hatvee.solver.system import Point

LARGEST = 1024  # coordinates; the general loop adds little to the time of a larger part
FEWEST = 4  # parts that repay a system of their own


class Lockstep:
    """The parts that go together, in one batch at first."""

    def __init__(self, ledger: Ledger, parts: np.ndarray):
        self._ledger = ledger
        self._batches = [_Batch(ledger, parts)]

    @np.errstate(all="ignore")  # what is not finite is found by testing for it
    def advance(self, limit: int) -> np.ndarray:
        """Go on up to iteration `limit`. The result holds the parts that are handed over."""
        handed_over = []
        doubtful = [np.zeros(0, np.int64)]
        waiting, self._batches = self._batches, []
        while waiting:
            batch = waiting.pop()
            if batch.iteration == limit:
                self._batches.append(batch)
                continue
            try:
                leavers = batch.iterate()
            except (InputError, FloatingPointError):  # nothing shows which part is to blame, so try each half
                remaining = np.array_split(batch.parts[batch.active], 2)
            else:
                handed_over.append(leavers.rough)
                doubtful.append(leavers.doubtful)
                if batch.active.sum() > len(batch.parts) / 4:
                    waiting.append(batch)
                    continue
                remaining = [batch.parts[batch.active]]  # a smaller system spares the work on those that have left
            for parts in remaining:
                if len(parts) < FEWEST:
                    handed_over.append(parts)
                else:
                    waiting.append(_Batch(self._ledger, parts))
        return np.concatenate([*handed_over, self._probe(np.sort(np.concatenate(doubtful)))])

    def _probe(self, parts: np.ndarray) -> np.ndarray:
        """Let these parts' verdicts stand, and give those of them that a probe speaks against."""
        if not len(parts):
            return parts
        ledger = self._ledger
        restriction = ledger.system.restricted(parts)
        suspect = find_suspects(restriction.system, ledger.values_in(restriction), ledger.tolerance)
        suspects = np.intersect1d(parts, restriction.parts[suspect])
        ledger.note_converged(np.setdiff1d(parts, suspects))
        return suspects


class _Leavers(NamedTuple):
    """The parts that have left a batch without a verdict."""

    rough: np.ndarray  # their step has failed
    doubtful: np.ndarray  # they have passed a stopping test, and need probes


class _Trial(NamedTuple):
    delta: np.ndarray
    point: Point
    cost: np.ndarray  # of each part; infinite where it has no value


class _Batch:
    """Parts in one system. Its arrays have an entry for each part of that system, as its partition numbers them."""

    def __init__(self, ledger: Ledger, parts: np.ndarray):
        self._ledger = ledger
        self._restriction = ledger.system.restricted(parts)
        self._system = self._restriction.system
        self._partition = self._system.partition
        self._solver = DirectSolver(self._system)
        self._secants = SecantsByPart(self._partition)
        self._model: LinearModel | None = None
        self.parts = self._restriction.parts  # their numbers in the ledger
        self.active = self._partition.row_counts > 0
        self._has_lost_parts = False  # to the general loop, which may take them far
        self.iteration = int(ledger.iterations[parts[0]])

    def iterate(self) -> _Leavers:
        """One step for each active part. After an error, none has moved."""
        ledger = self._ledger
        partition = self._partition
        if self._system is ledger.system:
            ledger.factor = None  # it is about to be overwritten
        model = self._model or self._linearize(self._start())
        cost = ledger.cost[self.parts]
        held = held_at(self._system, model)
        newton = self._gauss_newton_step(held)
        usable = self.active & self._stays_inside(model.point, newton)
        trial = self._try(model.point, newton)
        promised = partition.total(-model.gradient * newton)
        gained = cost - trial.cost

        ended = usable & stopping.within_tolerance(promised, gained, cost, ledger.tolerance)
        doubtful = np.zeros_like(self.active)
        if (usable & (ended | (gained < promised / 2))).any():  # the early iterations need no estimate of the rounding
            error = self._rounding_error(model, newton, cost)
            ended |= usable & stopping.within_rounding(promised, gained, error)
            doubtful = ended & np.logical_not(stopping.is_all_rounding(cost, error))
        if doubtful.any():
            doubtful &= Doubts(self._system, self._solver, model, held, cost).any

        # Late in a solve, a step that gains less than it promised no longer decides which minimum is reached.
        late = secants.is_late(promised, cost) & trust_region.is_acceptable(gained, promised)
        going_on = usable & ~ended & (trust_region.is_well_predicted(gained, promised) | late)
        last_step = stopping.is_worth_last_step(promised, gained, cost, ledger.tolerance, self.iteration == 0)
        moved = going_on | (ended & last_step)
        trial = self._best_move(model, trial, moved)
        if going_on.any():
            self._model = self._linearize(trial.point)
            self._secants.record(
                secants.Departure(model.gradient, newton, trial.delta), cost - trial.cost, promised, cost
            )
        self.iteration += 1
        ledger.note_steps(self._restriction, moved, trial.point.values, trial.cost, self.iteration)

        exact = self.active & stopping.is_exact_fit(ledger.cost[self.parts], ledger.start_cost[self.parts])
        ledger.note_converged(self.parts[(ended & ~doubtful) | exact])
        rough = self.active & ~ended & ~going_on & ~exact
        self.active = going_on & ~exact
        self._has_lost_parts |= bool(rough.any())
        near = not self._has_lost_parts and np.all(secants.is_late(promised, cost) | ~self.active)
        if near and self._system is ledger.system:
            ledger.factor = self._spare_factor(model)
        return _Leavers(self.parts[rough], self.parts[doubtful & ~exact])

    def _start(self) -> Point:
        ledger = self._ledger
        point = self._system.evaluate(ledger.values_in(self._restriction))
        if not np.isfinite(point.cost):
            raise FloatingPointError("a cost is not finite")
        ledger.cost[self.parts] = self._system.costs_by_part(point)[:-1]
        if not self.iteration:
            ledger.start_cost[self.parts] = ledger.cost[self.parts]
        return point

    def _linearize(self, point: Point) -> LinearModel:
        model = self._solver.linearize(point)
        if model is None:
            raise FloatingPointError("a Jacobian is not finite")
        return model

    def _gauss_newton_step(self, held: np.ndarray) -> np.ndarray:
        step = self._solver.solve(None, held)
        if step is None:
            raise FloatingPointError("a step is not finite")
        return step.delta if self.active.all() else np.where(self._partition.spread(self.active), step.delta, 0.0)

    def _spare_factor(self, model: LinearModel) -> NearFactor | None:
        if self._system.space.boxes or has_free_directions(self._solver, model):
            return None
        return NearFactor(self._solver.respond, model.diagonal)

    def _rounding_error(self, model: LinearModel, delta: np.ndarray, cost: np.ndarray) -> np.ndarray:
        magnitudes = self._system.space.magnitudes(model.point.values)
        last_digits = self._partition.total(stopping.last_digit_costs(model.diagonal, magnitudes, delta))
        return np.asarray(stopping.rounding_error(cost, last_digits))

    def _stays_inside(self, point: Point, delta: np.ndarray) -> np.ndarray | bool:
        """For which parts no bound cuts the step short."""
        space = self._system.space
        return ~self._partition.any(space.room(point.values).clip(delta) != delta) if space.boxes else True

    def _try(self, start: Point, delta: np.ndarray) -> _Trial:
        point = self._system.evaluate(self._system.space.plus(start.values, delta))
        cost = self._system.costs_by_part(point)[:-1]
        return _Trial(delta, point, np.where(np.isfinite(cost), cost, np.inf))

    def _best_move(self, model: LinearModel, newton: _Trial, moved: np.ndarray) -> _Trial:
        """The trial in which each part that has `moved` takes the better of its step and its secants' step."""
        spread = self._partition.spread
        delta = np.where(spread(moved), newton.delta, 0.0)
        improved = self._secants.improve(model.gradient, newton.delta, moved)
        if improved is not None:
            improved = np.where(spread(moved), improved, 0.0)
            delta = np.where(spread(self._try(model.point, improved).cost < newton.cost), improved, delta)
        elif not (self.active & ~moved).any():
            return newton
        return self._try(model.point, delta)
