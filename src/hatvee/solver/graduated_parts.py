"""Graduated non-convexity for many small parts at once. Each step of the search is one solve of all, by parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from hatvee.solver.graduated import Search
from hatvee.solver.outcomes import Ledger, Outcomes
from hatvee.solver.space import Values
from hatvee.solver.stopping import Verdict
from hatvee.solver.system import Point, System


class Solved(Protocol):
    """What is needed of a `Descent`."""

    @property
    def values(self) -> Values: ...
    @property
    def outcomes(self) -> Outcomes: ...
    @property
    def failures(self) -> dict[int, Verdict]: ...


class Graduations:
    """Each stage of the search counts as one iteration, and so does each solve for the rows that are kept."""

    def __init__(
        self,
        ledger: Ledger,
        parts: np.ndarray,
        descend: Callable[[System, Values, int, float], Solved],
        max_iterations: int,
    ):
        self._ledger = ledger
        self._restriction = ledger.system.restricted(parts)
        self._system = self._restriction.system
        self._descend = descend
        self._max_iterations = max_iterations
        self._search = Search(self._system, self)
        self._active = self._system.partition.row_counts > 0
        self._iteration = 0
        self._course = self._iterations()

    def advance(self, limit: int) -> np.ndarray:
        """Go on up to iteration `limit`. No part is handed over."""
        while self._iteration < limit and self._active.any():
            next(self._course)
        return np.zeros(0, np.int64)

    # As a `Reweighting`

    def step(self, point: Point, weights: np.ndarray) -> Point:
        return self._system.evaluate(self._solve(point, weights, 1).values)

    def settle(self, point: Point, weights: np.ndarray, steps: int) -> Values:
        return self._solve(point, weights, steps).values

    def _iterations(self) -> Iterator[None]:
        ledger = self._ledger
        parts = self._restriction.parts
        start = self._system.evaluate(ledger.values_in(self._restriction))
        if not np.isfinite(start.cost):
            ledger.evaluate_start()
        ledger.cost[parts] = ledger.start_cost[parts] = self._system.costs_by_part(start)[:-1]
        for point in self._search.stages(start):
            self._note(point)
            yield

        # Solve for the inliers alone, until they are the same afterwards. No round raises the cost.
        while True:
            outliers = self._search.outliers(point)
            solved = self._solve(point, np.where(outliers, 0.0, 1.0), self._max_iterations)
            point = self._search.merged(self._active, self._system.evaluate(solved.values), point)
            self._note(point)
            self._note_failures(solved)
            settled = self._active & (self._search.total(self._search.outliers(point) != outliers) == 0)
            ledger.note_converged(parts[settled])
            self._active &= ~settled
            yield

    def _solve(self, point: Point, weights: np.ndarray, iterations: int) -> Solved:
        return self._descend(self._system.reweighted(weights), point.values, iterations, self._ledger.tolerance)

    def _note(self, point: Point) -> None:
        self._iteration += 1
        costs = self._system.costs_by_part(point)[:-1]
        self._ledger.note_steps(self._restriction, self._active, point.values, costs, self._iteration)

    def _note_failures(self, solved: Solved) -> None:
        """Without its outliers, a part may have fallen into several."""
        pieces = solved.outcomes.of_block[:-1]
        unfinished = Verdict(False, f"the rows that are kept took more than max_iterations={self._max_iterations}")
        for block in np.flatnonzero(~solved.outcomes.converged[pieces]):
            part = self._system.partition.of_block[block]
            if self._active[part]:
                self._active[part] = False
                self._ledger.finish(int(self._restriction.parts[part]), solved.failures.get(pieces[block], unfinished))
