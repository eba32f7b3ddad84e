"""Parts that are solved one after another by the general loop, each as a system of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from hatvee.errors import InputError
from hatvee.solver.graduated import Graduation
from hatvee.solver.levenberg import LevenbergMarquardt, Progress
from hatvee.solver.outcomes import Ledger


class Alone:
    """It takes each part from wherever the ledger has it."""

    def __init__(self, ledger: Ledger):
        self._ledger = ledger
        self._solves: dict[int, _Solve | None] = {}  # each is set up when its turn comes, and dropped when it ends

    def admit(self, parts: np.ndarray) -> None:
        self._solves.update(dict.fromkeys(parts.tolist()))

    def advance(self, limit: int) -> None:
        """Go on until each part has a verdict, or has taken `limit` iterations."""
        for part in list(self._solves):
            solve = self._solves[part] = self._solves[part] or self._set_up(part)
            solve.advance(limit)
            if not self._ledger.running[part]:
                del self._solves[part]

    def _set_up(self, part: int) -> _Solve:
        try:
            return _Solve(self._ledger, part)
        except InputError as error:
            refusal = error
        self._ledger.evaluate_start()  # its error comes first, since it tells of all parts
        raise refusal


class _Solve:
    def __init__(self, ledger: Ledger, part: int):
        self._ledger = ledger
        self._part = part
        self._restriction = ledger.system.restricted(np.array([part]))
        system = self._restriction.system
        at_whole_start = system is ledger.system and not ledger.iterations[part]
        self._point = system.evaluate(ledger.start if at_whole_start else ledger.values_in(self._restriction))
        if not math.isfinite(self._point.cost):
            raise system.fault(self._point)
        if not ledger.iterations[part]:
            ledger.start_cost[part] = self._point.cost
        self._progress: Iterator[Progress]
        if any(rows.bounds is not None for rows in system.rows):
            self._progress = iter(Graduation(system, self._point, ledger.tolerance))
        else:
            start_cost = float(ledger.start_cost[part])
            self._progress = iter(LevenbergMarquardt(system, self._point, ledger.tolerance, start_cost=start_cost))

    def advance(self, limit: int) -> None:
        ledger = self._ledger
        part = self._part
        while ledger.running[part] and ledger.iterations[part] < limit:
            reached, verdict = next(self._progress)
            if reached is not self._point:
                self._point = reached
                ledger.iterations[part] += 1
                ledger.note_iteration(int(ledger.iterations[part]), reached.cost)
            if verdict:
                ledger.finish(part, verdict)
        ledger.cost[part] = self._point.cost
        ledger.keep_values(self._restriction, self._point.values)
