"""How the solve of each independent part has ended, and the ledger in which a solve keeps that."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatvee.lazy import lazy
from hatvee.solver.space import Values
from hatvee.solver.stopping import Verdict
from hatvee.solver.system import Point, Restriction, System


class Outcome(NamedTuple):
    """What `Solution.outcome` returns. Each array has the variables' batch shape, and tells of each one's part.

    >>> problem = hv.Problem()
    >>> x = problem.variable([[0.0], [5.0]])
    >>> term = problem.add(np.subtract, x, 5.0)
    >>> problem.solve().outcome(x)
    Outcome(converged=array([ True,  True]), cost=array([0., 0.]), iterations=array([1, 0]))
    """

    converged: np.ndarray
    """Whether a stopping test showed a minimum of the part."""
    cost: np.ndarray
    """The cost of all the part's rows."""
    iterations: np.ndarray
    """The number of steps that the part took."""


class Outcomes(NamedTuple):
    """The outcome of every part."""

    of_block: np.ndarray  # as in a `Partition`
    converged: np.ndarray
    cost: np.ndarray
    iterations: np.ndarray

    @classmethod
    def as_one(cls, blocks: int, converged: bool, history: np.ndarray) -> Outcomes:
        """For a solve that has treated all its blocks as one part."""
        of_block = np.append(np.zeros(blocks, np.int64), -1)
        return cls(of_block, np.array([converged]), np.array([history[-1]]), np.array([len(history) - 1]))

    def of(self, blocks: np.ndarray) -> Outcome:
        """A wholly fixed variable has nothing left to do."""
        parts = self.of_block[blocks]
        return Outcome(
            np.append(self.converged, True)[parts],
            np.append(self.cost, 0.0)[parts],
            np.append(self.iterations, 0)[parts],
        )


class History(NamedTuple):
    """The whole cost at the start and after each iteration. Few ask for more than the last, so the rest waits."""

    last: float
    iterations: int
    costs: Callable[[], np.ndarray]

    @classmethod
    def of(cls, costs: list[float]) -> History:
        array = np.array(costs)
        return cls(costs[-1], len(costs) - 1, array.copy)


class NearFactor(NamedTuple):
    """The factor of the whole system's H near the end of a solve. It leaves no direction free, and holds no bound."""

    solve: Callable[[np.ndarray], np.ndarray]
    diagonal: np.ndarray  # of H


class Ledger:
    """Where each part of a solve stands. Whatever advances a part writes here."""

    def __init__(self, system: System, start: Values, tolerance: float):
        count = system.partition.count
        self.system = system
        self.start = start
        self.tolerance = tolerance
        self.running = system.partition.row_counts > 0
        self.parts = self.running.nonzero()[0]  # those that have rows
        self.converged = ~self.running
        self.start_cost = np.zeros(count)
        self.cost = np.zeros(count)
        self.iterations = np.zeros(count, np.int64)
        self.verdicts: dict[int, Verdict] = {}  # of a lone part, and of each that has failed
        self.factor: NearFactor | None = None  # if a method has one to spare
        self._reached: list[float] = []  # for each iteration, the cost of the parts that have taken it
        self._constant = system.constant_cost(start)
        if not math.isfinite(self._constant):
            self.evaluate_start()

    @lazy
    def values(self) -> Values:
        """Where the variables stand. A large part that is solved alone needs this copy only once it has ended."""
        return {M: params.copy() if self.system.space.moves(M) else params for M, params in self.start.items()}

    def values_in(self, restriction: Restriction) -> Values:
        return {M: self.values[M].take(places, axis=0) for M, places in restriction.places.items()}

    def keep_values(self, restriction: Restriction, values: Values) -> None:
        for M, places in restriction.places.items():
            if restriction.system.space.moves(M):
                self.values[M][slice(None) if restriction.system is self.system else places] = values[M]

    def note_iteration(self, iteration: int, cost: float) -> None:
        """Some parts have this cost after that iteration. The first is iteration 1."""
        self._reached += [0.0] * (iteration - len(self._reached))
        self._reached[iteration - 1] += cost

    def note_steps(
        self, restriction: Restriction, moved: np.ndarray, values: Values, costs: np.ndarray, iteration: int
    ) -> None:
        """In this iteration, the parts of the mask `moved` have reached these values and costs."""
        if not moved.any():
            return
        parts = restriction.parts[moved]
        self.cost[parts] = costs[moved]
        self.iterations[parts] = iteration
        self.note_iteration(iteration, float(costs[moved].sum()))
        if moved.all():
            self.keep_values(restriction, values)
            return
        for M, owners in restriction.system.partition.of_variables.items():
            if restriction.system.space.moves(M):
                changed = np.flatnonzero(np.append(moved, False)[owners])
                self.values[M][restriction.places[M][changed]] = values[M].take(changed, axis=0)

    def note_converged(self, parts: np.ndarray) -> None:
        self.running[parts] = False
        self.converged[parts] = True

    def finish(self, part: int, verdict: Verdict) -> None:
        self.running[part] = False
        self.converged[part] = verdict.converged
        self.verdicts[part] = verdict

    def evaluate_start(self) -> Point:
        """Raises if the cost is not finite there, and names the first such row of all parts."""
        point = self.system.evaluate(self.start)
        if not math.isfinite(point.cost):
            raise self.system.fault(point)
        return point

    def history(self, outcomes: Outcomes) -> History:
        """For outcomes that no longer change. A part that has ended keeps its last cost."""
        constant = self._constant
        start = float(np.add.reduce(self.start_cost))
        end = float(np.add.reduce(outcomes.cost))
        reached = [start, *self._reached]
        is_lone = len(self.parts) == 1

        def costs() -> np.ndarray:
            history = np.array(reached)
            history[1:] += np.bincount(outcomes.iterations, outcomes.cost)[:-1].cumsum()
            history[-1] = end
            if not is_lone:  # each entry was summed in another order, and rounding must not make the cost rise
                history = np.maximum.accumulate(history[::-1])[::-1]
            return history + constant

        return History(end + constant, len(self._reached), costs)

    def verdict(self, unfinished: Verdict) -> Verdict:
        """That of the whole solve, where each part that is still running has the verdict `unfinished`."""
        if not len(self.parts):
            return Verdict(True, "no row depends on a variable that may move")
        if len(self.parts) == 1:
            return self.verdicts.get(self.parts[0], unfinished)
        if self.converged.all():
            return Verdict(True, f"each of the {len(self.parts):,} independent parts has converged")
        failed = np.flatnonzero(~self.converged)
        return Verdict(
            False,
            f"{len(failed):,} of {len(self.parts):,} independent parts have not converged; "
            f"for that of {self._label(failed[0])}, {self.verdicts.get(failed[0], unfinished).reason}",
        )

    def _label(self, part: int) -> str:
        """The name of the part's first variable."""
        variables = self.system.space.variables_in(self.system.partition.of_block[:-1] == part)
        return next((declaration.label(int(positions[0])) for declaration, positions in variables.items()), "one")
