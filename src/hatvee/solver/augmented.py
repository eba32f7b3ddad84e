"""A solve under constraints, by the augmented Lagrangian of Hestenes, Powell and Rockafellar.

A *round* minimises the cost plus ρ · dist(c - λ/2ρ, [lower, upper])² for each entry. That is an ordinary problem of
least squares, with its losses, bounds and independent parts. The round then corrects each multiplier λ by the force
in its penalty, and stiffens the penalties ρ of a part whose errors have fallen too slowly.

The cost cannot resolve the last digits of a constraint. So once a part's errors are too small to matter to its cost,
it is projected onto its active constraints, and has converged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatvee.solver import kkt
from hatvee.solver.active import Surroundings
from hatvee.solver.bounds import Box
from hatvee.solver.constraints import Constraints, joined
from hatvee.solver.descent import RUNNING, Descent, descend
from hatvee.solver.kkt import KKTSolver
from hatvee.solver.outcomes import Ledger, Outcomes
from hatvee.solver.space import Values
from hatvee.solver.stopping import EPSILON, NEARLY_ZERO_COST, Verdict
from hatvee.solver.system import System

FEASIBLE = 1e-9  # the largest violation of a converged solution, in the constraint's own units
STEPS = 100  # at most, in one round
PROJECTIONS = 4  # at most, to finish a part
TIGHTER = 1e-3  # rounds use this fraction of the solve's tolerance
STALLS = 3  # a part whose errors are negligible ends after so many rounds that stall
# Penalties, as multiples of each entry's own stiffness:
FIRST_PENALTY = 1.0
FIRM_PENALTY = 1e4  # no part is called infeasible under less
MOST_PENALTY = 1e16
# The errors of a round, as a fraction of those before it:
FAST = 0.01  # below this the penalties are stiff enough,
STUCK = 0.9  # and above this far too soft, or of no use
UNMOVED = 1e-7  # a cost that changes by less than this fraction of the penalties has ceased to yield to them

CONVERGED = Verdict(True, "the constraints hold, and no step along them lowers the cost by more than the tolerance")
INFEASIBLE = Verdict(False, "infeasible: no point near this one meets the constraints")


def descend_under_constraints(
    system: System,
    start: Values,
    max_iterations: int,
    tolerance: float,
    callback: Callable[[Descent], object] | None = None,
) -> Descent:
    """As `descend`, where each round counts as one iteration."""
    assert system.constraints is not None
    solve = AugmentedLagrangian(system, system.constraints, start, tolerance)
    for iteration in range(1, max_iterations + 1):
        if not solve.running.any():
            break
        solve.take_round()
        answer = callback and callback(solve.so_far(RUNNING))
        if answer is True or answer is np.True_:
            return solve.so_far(Verdict(False, f"the callback stopped the solve at iteration {iteration}"))
    return solve.so_far(Verdict(False, f"the iterations reached their limit, max_iterations={max_iterations}"))


class _Inner(NamedTuple):
    """How a round's own descent has ended."""

    converged: np.ndarray  # a mask of the parts
    stalled: dict[int, Verdict]  # by part; the others ran out of steps


class AugmentedLagrangian:
    """One solve. Each part has its own penalty and verdict, and takes no more rounds once it has that."""

    def __init__(self, system: System, constraints: Constraints, start: Values, tolerance: float):
        self._system = system
        self._constraints = constraints
        self._tolerance = TIGHTER * tolerance
        self._ledger = Ledger(system.joined, start, tolerance)
        self._ledger.evaluate_start()
        self.running = self._ledger.running
        self._last_system: System | None = None  # lends its analysis to the next round's

        partition = system.joined.partition
        of_rows = partition.of_rows[len(system.rows) :]
        self._part_of_entry = joined([own.repeat(m) for own, (_, m) in zip(of_rows, constraints.shapes, strict=True)])
        self._part_of_coordinate = partition.of_block[:-1].repeat(system.space.sizes)
        self._penalty = np.full(partition.count, FIRST_PENALTY)
        self._stalls = np.zeros(partition.count, np.int64)

        self._history = [system.evaluate(start).cost]
        self._here = Surroundings(system, start)
        self._multipliers = np.nan_to_num(self._here.multipliers())  # a start at a solution stays there
        self._stiffness = self._own_stiffness()
        self._squared_errors = self._measure(self._errors(self._here))
        self._least_cost = NEARLY_ZERO_COST * np.minimum(self._ledger.cost + self._squared_errors, 1.0)

    def take_round(self) -> None:
        ledger = self._ledger
        running = self.running.copy()
        cost_before = ledger.cost.copy()
        errors_before = self._squared_errors

        penalties = self._stiffness * self._of_entries(self._penalty * running)
        shift = np.divide(self._multipliers, 2 * penalties, out=np.zeros_like(penalties), where=penalties > 0)
        shifted = Box(self._constraints.limits.lower + shift, self._constraints.limits.upper + shift)
        inner = self._descend(shifted, penalties)

        self._here = Surroundings(self._system, {M: params.copy() for M, params in ledger.values.items()})
        c = self._here.constraints.values
        excess = c - shifted.clip(c)
        self._multipliers = np.where(penalties > 0, -2 * penalties * excess, self._multipliers)
        self._squared_errors = self._measure(self._errors(self._here))
        self._update_costs()

        settled = running & (self._squared_errors <= self._negligible())
        exact_fit = abs(ledger.cost) <= self._least_cost
        self._finish_by_projection(settled & (inner.converged | exact_fit))
        self._stalls = np.where(settled, self._stalls + 1, 0)
        for part, verdict in inner.stalled.items():
            if self.running[part] and self._stalls[part] >= STALLS:
                ledger.finish(part, verdict)

        stuck = ~settled & (self._squared_errors > STUCK**2 * errors_before)
        unmoved = abs(ledger.cost - cost_before) <= UNMOVED * self._total(penalties * excess**2)
        hopeless = (stuck & unmoved & (self._penalty >= FIRM_PENALTY)) | (self._penalty >= MOST_PENALTY)
        for part in np.flatnonzero(self.running & hopeless).tolist():
            ledger.finish(part, INFEASIBLE)

        slow = self._squared_errors > FAST**2 * errors_before
        self._penalty *= np.where(stuck & (len(self._history) > 1), 100.0, np.where(slow, 10.0, 1.0))
        self._stiffness = self._own_stiffness()
        self._squared_errors = self._measure(self._errors(self._here))
        ledger.iterations[running] += 1
        self._history.append(self._system.evaluate(ledger.values).cost)

    def so_far(self, unfinished: Verdict) -> Descent:
        """The result, in which each part that is still running has the verdict `unfinished`."""
        ledger = self._ledger
        values = {M: params.copy() for M, params in ledger.values.items()}
        outcomes = Outcomes(
            ledger.system.partition.of_block, ledger.converged.copy(), ledger.cost.copy(), ledger.iterations.copy()
        )
        failures = {part: verdict for part, verdict in ledger.verdicts.items() if not verdict.converged}
        verdict = self._verdict(Surroundings(self._system, values), unfinished)
        return Descent(self._system, values, np.array(self._history), verdict, outcomes, failures, self._multipliers)

    # A round

    def _descend(self, limits: Box, penalties: np.ndarray) -> _Inner:
        """Move the running parts to the least of their cost with these penalties."""
        ledger = self._ledger
        whole = System(self._system.space, self._system.rows + self._constraints.penalties(limits, penalties))
        restriction = whole.restricted(np.flatnonzero(self.running))
        system = self._last_system = System(restriction.system.space, restriction.system.rows, like=self._last_system)
        descent = descend(system, ledger.values_in(restriction), STEPS, self._tolerance)
        ledger.keep_values(restriction, descent.values)
        converged = np.zeros_like(self.running)
        converged[restriction.parts] = descent.outcomes.converged
        return _Inner(converged, {int(restriction.parts[own]): verdict for own, verdict in descent.failures.items()})

    def _own_stiffness(self) -> np.ndarray:
        """Each entry's penalty starts at this, so that neither its units nor the variables' matter."""
        here = self._here
        stiffness = kkt.own_stiffness(here.constraints, here.metric, self._system.space.fixed)
        # An entry that has no slope here is taken to reach its limit in a step of length 1.
        c = here.constraints.values
        distance = np.minimum(abs(c - self._constraints.limits.lower), abs(c - self._constraints.limits.upper))
        distance = np.where((distance > 1e-100) & (distance < 1e100), distance, 1.0)
        softest = np.full(len(self._penalty), np.inf)
        np.minimum.at(softest, self._part_of_coordinate, here.metric)
        return np.where(stiffness > 0, stiffness, self._of_entries(softest) / distance**2)

    def _update_costs(self) -> None:
        system = self._system.joined
        self._ledger.cost[:] = system.costs_by_part(system.evaluate(self._ledger.values))[:-1]

    # Ending

    def _finish_by_projection(self, parts: np.ndarray) -> None:
        """End those parts of the mask that meet their active constraints after steps too short to matter."""
        if not parts.any():
            return
        ledger = self._ledger
        space = self._system.space
        lower, upper = self._constraints.limits
        chosen = self._of_entries(parts)
        active = chosen & ((self._multipliers != 0) | (lower == upper))
        here = self._here
        errors = self._errors(here) * chosen
        travelled = np.zeros(len(parts))  # the squared length of each part's steps
        for projection in range(PROJECTIONS):
            if abs(errors).max() <= (FEASIBLE if projection else 0.0):
                break
            active |= errors != 0
            solver = KKTSolver.of_metric(space, here.constraints, active, self._here.metric, here.on_bounds)
            if solver is None:
                return
            misses = self._constraints.targets(here.constraints.values, self._multipliers) - here.constraints.values
            delta = solver.solve(np.zeros((len(space.fixed), 1)), misses[:, None]).x[:, 0]
            travelled += np.bincount(self._part_of_coordinate, self._here.metric * delta**2, len(parts))
            here = Surroundings(self._system, space.plus(here.values, delta))
            errors = self._errors(here) * chosen

        met = (
            parts
            & (self._total(~(abs(errors) <= FEASIBLE)) == 0)
            & (travelled <= self._negligible() / TIGHTER + self._measure(self._rounding(here)))
        )
        for M, owners in ledger.system.partition.of_variables.items():
            if space.moves(M):
                changed = np.append(met, False)[owners]
                ledger.values[M][changed] = here.values[M][changed]
        ledger.running[met] = False
        ledger.converged[met] = True
        self._update_costs()

    def _verdict(self, here: Surroundings, unfinished: Verdict) -> Verdict:
        """That of the whole solve. Unless it has converged, it names the worst violation."""
        ledger = self._ledger
        c = here.constraints.values
        violations = self._constraints.violations(c)
        violations[violations <= FEASIBLE + self._rounding(here)] = 0.0
        if ledger.converged.all() and not violations.any():
            return CONVERGED
        verdict = INFEASIBLE if ledger.converged.all() else ledger.verdict(unfinished)  # fixed variables may violate
        if not violations.any():
            return verdict
        worst = int(violations.argmax())
        return Verdict(False, f"{verdict.reason}; the worst violated is {self._constraints.complaint(worst, c[worst])}")

    # Measures

    def _errors(self, here: Surroundings) -> np.ndarray:
        """How far each entry is from where it must end, beyond what rounding explains."""
        c = here.constraints.values
        return np.maximum(abs(c - self._constraints.targets(c, self._multipliers)) - self._rounding(here), 0.0)

    def _rounding(self, here: Surroundings) -> np.ndarray:
        """How far each entry moves with its own last digits and those of its variables."""
        moves = here.constraints.absolute_times(self._system.space.magnitudes(here.values))
        return 2 * EPSILON * (abs(here.constraints.values) + np.nan_to_num(moves, posinf=0.0))

    def _measure(self, errors: np.ndarray) -> np.ndarray:
        """For each part, about the change in cost that removing these errors would make, to second order."""
        return self._total(self._stiffness * errors**2)

    def _negligible(self) -> np.ndarray:
        return max(self._tolerance, EPSILON) * abs(self._ledger.cost) + self._least_cost

    def _total(self, numbers: np.ndarray) -> np.ndarray:
        """Each part's sum of a number for each entry."""
        return np.bincount(self._part_of_entry + 1, numbers, len(self._penalty) + 1)[1:]

    def _of_entries(self, numbers: np.ndarray) -> np.ndarray:
        """A number for each part, given to each of its entries. Those of wholly fixed variables get 0."""
        return np.append(numbers, np.zeros(1, numbers.dtype))[self._part_of_entry]
