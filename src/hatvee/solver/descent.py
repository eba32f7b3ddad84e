"""A whole solve. Each independent part runs until its verdict, the limit of iterations or the callback ends it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hatvee.lazy import lazy
from hatvee.solver.alone import Alone
from hatvee.solver.outcomes import History, Ledger, NearFactor, Outcomes
from hatvee.solver.space import Values
from hatvee.solver.stopping import SMALL, Verdict
from hatvee.solver.system import Point, System

RUNNING = Verdict(False, "the solve is still running")
STRETCH = 128  # iterations that the parts take at once, unless a callback watches


@dataclass(frozen=True, eq=False)
class Descent:
    """How far a solve has come."""

    system: System
    values: Values
    history: History
    verdict: Verdict
    outcomes: Outcomes
    failures: dict[int, Verdict]  # of the parts that stopped for a reason of their own
    multipliers: np.ndarray | None = None  # estimates for the entries of the system's constraints
    factor: NearFactor | None = None  # which spares a backward pass its own

    @lazy
    def point(self) -> Point:
        return self.system.evaluate(self.values)


class Method(Protocol):
    """A way to advance several parts together."""

    def advance(self, limit: int) -> np.ndarray:
        """Go on up to iteration `limit`. The result holds the parts that are handed over to the general loop."""


def descend(
    system: System,
    start: Values,
    max_iterations: int,
    tolerance: float,
    callback: Callable[[Descent], object] | None = None,
) -> Descent:
    """Minimise the cost. This raises if it is not finite at the start. `callback` stops it by returning True."""
    ledger = Ledger(system, start, tolerance)
    out_of_iterations = Verdict(False, f"the iterations reached their limit, max_iterations={max_iterations}")
    if not max_iterations:
        ledger.cost[:] = ledger.start_cost[:] = system.costs_by_part(ledger.evaluate_start())[:-1]
        return _so_far(ledger, out_of_iterations)

    together, others = _share_out(ledger, max_iterations)
    alone = Alone(ledger)
    alone.admit(others)
    limit = 0
    while limit < max_iterations and np.count_nonzero(ledger.running):
        limit = min(limit + (1 if callback else STRETCH), max_iterations)
        for method in together:
            alone.admit(method.advance(limit))
        alone.advance(limit)
        if callback and ledger.iterations.max() == limit:
            answer = callback(_so_far(ledger, RUNNING, copy=True))
            if answer is True or answer is np.True_:
                return _so_far(ledger, Verdict(False, f"the callback stopped the solve at iteration {limit}"))
    return _so_far(ledger, out_of_iterations)


def _share_out(ledger: Ledger, max_iterations: int) -> tuple[list[Method], np.ndarray]:
    """The methods that advance several parts together, and the parts that none of them takes."""
    system = ledger.system
    if len(ledger.parts) == 1 and system.partition.sizes[ledger.parts[0]] > SMALL:
        return [], ledger.parts  # as for a pose graph, which need not wait for these imports
    from hatvee.solver.lanes import Lanes, find_families

    families = find_families(system, ledger.parts)
    methods: list[Method] = [Lanes(ledger, family) for family in families]
    if sum(len(family.parts) for family in families) == len(ledger.parts):
        return methods, ledger.parts[:0]
    from hatvee.solver import lockstep
    from hatvee.solver.graduated_parts import Graduations

    left = ledger.running.copy()
    for family in families:
        left[family.parts] = False
    if np.count_nonzero(left) >= lockstep.FEWEST:
        modest = left & (system.partition.sizes <= lockstep.LARGEST)
        graduated = np.zeros(len(left), bool)
        for rows, members in zip(system.rows, system.partition.rows, strict=True):
            if rows.bounds is not None:
                graduated |= members.counts > 0
        if len(parts := np.flatnonzero(modest & ~graduated)) >= lockstep.FEWEST:
            methods.append(lockstep.Lockstep(ledger, parts))
            left[parts] = False
        if len(parts := np.flatnonzero(modest & graduated)) >= lockstep.FEWEST:
            methods.append(Graduations(ledger, parts, descend, max_iterations))
            left[parts] = False
    return methods, left.nonzero()[0]


def _so_far(ledger: Ledger, unfinished: Verdict, copy: bool = False) -> Descent:
    """With `copy`, the result does not change as the solve goes on."""
    values = {M: params.copy() for M, params in ledger.values.items()} if copy else ledger.values
    of_block = ledger.system.partition.of_block
    by_part = ledger.converged, ledger.cost, ledger.iterations
    outcomes = Outcomes(of_block, *(map(np.copy, by_part) if copy else by_part))
    failures = {part: verdict for part, verdict in ledger.verdicts.items() if not verdict.converged}
    factor = None if copy else ledger.factor
    return Descent(
        ledger.system, values, ledger.history(outcomes), ledger.verdict(unfinished), outcomes, failures, factor=factor
    )
