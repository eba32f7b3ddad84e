"""Many parts in one sparse system, which take Gauss-Newton steps together while the linear model holds for them.

Each part's step is judged by its own cost. These are the steps that the general loop would take too. A part that
needs more, such as damping or a probe of its last point, is handed over to that loop.
"""

from __future__ import annotations

import numpy as np

from hatvee.errors import InputError
from hatvee.solver import secants, stopping, trust_region
from hatvee.solver.bounds import is_blocked
from hatvee.solver.direct import DirectSolver
from hatvee.solver.interfaces import LinearModel
from hatvee.solver.outcomes import Ledger
from hatvee.solver.system import Point

LARGEST = 1024  # coordinates; the general loop adds little to the time of a larger part
FEWEST = 4  # parts that repay a system of their own
PATIENCE = 20  # iterations, after which a part needs the secants of the general loop


class Lockstep:
    """The parts that go together, in one batch at first."""

    def __init__(self, ledger: Ledger, parts: np.ndarray):
        self._ledger = ledger
        self._batches = [_Batch(ledger, parts)]

    def advance(self, limit: int) -> np.ndarray:
        """Go on up to iteration `limit`. The result holds the parts that are handed over."""
        handed_over = [np.zeros(0, np.int64)]
        waiting, self._batches = self._batches, []
        while waiting:
            batch = waiting.pop()
            if batch.iteration == limit:
                self._batches.append(batch)
                continue
            try:
                with np.errstate(all="ignore"):  # what is not finite is found by testing for it
                    handed_over.append(batch.iterate())
            except (InputError, FloatingPointError):  # nothing shows which part is to blame, so try each half
                remaining = np.array_split(batch.parts[batch.active], 2)
            else:
                if batch.active.sum() > len(batch.parts) / 4:
                    waiting.append(batch)
                    continue
                remaining = [batch.parts[batch.active]]  # a smaller system spares the work on those that have left
            for parts in remaining:
                if len(parts) < FEWEST:
                    handed_over.append(parts)
                else:
                    waiting.append(_Batch(self._ledger, parts))
        return np.concatenate(handed_over)


class _Batch:
    """Parts in one system. Its arrays have an entry for each part of that system, as its partition numbers them."""

    def __init__(self, ledger: Ledger, parts: np.ndarray):
        self._ledger = ledger
        self._restriction = ledger.system.restricted(parts)
        self._system = self._restriction.system
        self._partition = self._system.partition
        self._of_coordinate = self._partition.of_block[:-1].repeat(self._system.space.sizes)
        self._solver = DirectSolver(self._system)
        self._model: LinearModel | None = None
        self.parts = self._restriction.parts  # their numbers in the ledger
        self.active = self._partition.row_counts > 0
        self.iteration = int(ledger.iterations[parts[0]])

    def iterate(self) -> np.ndarray:
        """One step for each active part, which gives those that are handed over. After an error, none has moved."""
        ledger = self._ledger
        space = self._system.space
        model = self._model or self._linearize(self._start())
        point = model.point
        cost = ledger.cost[self.parts]

        held = space.fixed | ~self.active[self._of_coordinate]
        room = space.room(point.values) if space.boxes else None
        if room:
            held |= is_blocked(0.0, *room, model.gradient)
        step = self._solver.solve(None, held)
        if step is None:
            raise FloatingPointError("a step is not finite")
        usable = self.active & ~self._any(room.clip(step.delta) != step.delta) if room else self.active
        trial = self._try(point, step.delta)
        trial_cost = self._system.costs_by_part(trial)[:-1]
        promised = self._total(-model.gradient * step.delta)
        gained = np.where(np.isfinite(trial_cost), cost - trial_cost, -np.inf)

        magnitudes = space.magnitudes(point.values)
        last_digits = self._total(stopping.last_digit_costs(model.diagonal, magnitudes, step.delta))
        error = stopping.rounding_error(cost, last_digits)
        ended = stopping.within_tolerance(promised, gained, cost, ledger.tolerance)
        ended |= stopping.within_rounding(promised, gained, error)
        converged = usable & ended
        if converged.any():
            converged &= stopping.is_all_rounding(cost, error) | ~self._needs_probes(model, magnitudes, cost, held)
        last_step = stopping.is_worth_last_step(promised, gained, cost, ledger.tolerance, self.iteration == 0)

        # Late in a solve, a step that gains less than it promised no longer decides which minimum is reached.
        late = secants.is_late(promised, cost) & trust_region.is_acceptable(gained, promised)
        going_on = usable & ~ended & (trust_region.is_well_predicted(gained, promised) | late)
        going_on &= self.iteration < PATIENCE
        moved = going_on | (converged & last_step)
        if going_on.any():
            if (self.active & ~moved).any():
                trial = self._try(point, np.where(moved[self._of_coordinate], step.delta, 0.0))
            self._model = self._linearize(trial)
        self._record(trial, moved, trial_cost)

        converged |= self.active & stopping.is_exact_fit(ledger.cost[self.parts], ledger.start_cost[self.parts])
        ledger.running[self.parts[converged]] = False
        ledger.converged[self.parts[converged]] = True
        leaving = self.active & ~converged & ~going_on
        self.active = going_on & ~converged
        return self.parts[leaving]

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

    def _try(self, point: Point, delta: np.ndarray) -> Point:
        return self._system.evaluate(self._system.space.plus(point.values, delta))

    def _record(self, point: Point, moved: np.ndarray, cost: np.ndarray) -> None:
        """End the iteration, in which the parts of the mask `moved` have gone to this point."""
        ledger = self._ledger
        self.iteration += 1
        if not moved.any():
            return
        ledger.cost[self.parts[moved]] = cost[moved]
        ledger.iterations[self.parts[moved]] = self.iteration
        ledger.note_iteration(self.iteration, float(cost[moved].sum()))
        for M, places in self._restriction.places.items():
            if self._system.space.moves(M):
                changed = np.append(moved, False)[self._partition.of_variables[M]]
                ledger.values[M][places[changed]] = point.values[M][changed]

    def _needs_probes(
        self, model: LinearModel, magnitudes: np.ndarray, cost: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """For which parts the general loop would look beyond H before it believed in a minimum."""
        own_cost = abs(cost)[self._of_coordinate]
        small = (self._partition.sizes <= stopping.SMALL)[self._of_coordinate]
        suspect = stopping.is_idle(model.diagonal, magnitudes, own_cost) | stopping.is_soft(model.diagonal, own_cost)
        suspect = ~held & ((small & suspect) | (model.diagonal == 0))
        force = model.diagonal * np.random.default_rng(0).standard_normal(len(held))
        free = self._solver.free_direction(force)
        return self._any(suspect if free is None else suspect | (free != 0))

    def _total(self, numbers: np.ndarray) -> np.ndarray:
        """Each part's sum of a number for each coordinate."""
        return np.bincount(self._of_coordinate, numbers, len(self.parts))

    def _any(self, mask: np.ndarray) -> np.ndarray:
        return self._total(mask) > 0
