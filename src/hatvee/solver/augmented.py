"""A solve under constraints, by the augmented Lagrangian of Hestenes, Powell and Rockafellar.

A *round* minimises the cost plus ρ · dist(c - λ/2ρ, [lower, upper])² for each entry. That is an ordinary problem of
least squares, with its losses, bounds and independent parts. The force in each penalty is then the next multiplier λ,
and a part whose errors have fallen too slowly gets stiffer penalties ρ.

The cost cannot resolve the last digits of a constraint. So once a part's errors are too small to matter to its cost,
it is projected onto its active constraints. It has then converged, unless it lies on a saddle along them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatvee.solver.active import Surroundings
from hatvee.solver.bounds import Box
from hatvee.solver.constraints import Constraints
from hatvee.solver.curvature import step_off_saddles
from hatvee.solver.descent import RUNNING, Descent, descend
from hatvee.solver.line_search import try_step
from hatvee.solver.outcomes import History, Ledger, Outcomes
from hatvee.solver.penalties import Penalties
from hatvee.solver.projection import FEASIBLE, project
from hatvee.solver.space import Values
from hatvee.solver.stopping import EPSILON, NEARLY_ZERO_COST, Verdict
from hatvee.solver.system import System

STEPS = 100  # that a round may take, or `max_iterations` if that is more
TIGHTER = 1e-3  # the last round's tolerance, as a fraction of the solve's
LOOSEST = 1e-4  # the tolerance of any round
STALLS = 3  # a part whose errors are negligible ends after so many rounds that do not converge
HOLDING = 1e4  # the penalty of an active entry in the search for a saddle, as a multiple of its own stiffness
LOWER = 1e-6  # a part that has left a saddle is searched again if its cost has fallen by this fraction
UNMOVED = 1e-7  # a cost that changes by less than this fraction of the penalties has ceased to yield to them

CONVERGED = Verdict(True, "the constraints hold, and no step along them gains more than the tolerance")
INFEASIBLE = Verdict(False, "infeasible: no point near this one meets the constraints")
STUCK = Verdict(False, "infeasible, or stalled at a kink: no step from here lowers the violations")
DEGENERATE = Verdict(
    False,
    "stalled: the constraints hold, but no multipliers balance the cost, as where their gradients vanish or align",
)


def descend_under_constraints(
    system: System,
    start: Values,
    max_iterations: int,
    tolerance: float,
    callback: Callable[[Descent], object] | None = None,
) -> Descent:
    """As `descend`, where each round counts as one iteration."""
    assert system.constraints is not None
    solve = AugmentedLagrangian(system, system.constraints, start, tolerance, max(max_iterations, STEPS))
    for iteration in range(1, max_iterations + 1):
        if not solve.running.any():
            break
        with np.errstate(all="ignore"):  # what is not finite is found by testing for it
            solve.take_round()
        answer = callback and callback(solve.so_far(RUNNING))
        if answer is True or answer is np.True_:
            return solve.so_far(Verdict(False, f"the callback stopped the solve at iteration {iteration}"))
    return solve.so_far(Verdict(False, f"the iterations reached their limit, max_iterations={max_iterations}"))


class _Round(NamedTuple):
    """How the descent of a round has ended."""

    converged: np.ndarray  # a mask of the parts that did so to the final tolerance
    failures: dict[int, Verdict]  # by part
    paid: np.ndarray  # each part's penalties


class AugmentedLagrangian:
    """One solve. Each part has its own penalties and verdict, and takes no more rounds once it has that."""

    def __init__(self, system: System, constraints: Constraints, start: Values, tolerance: float, steps: int):
        self._system = system
        self._constraints = constraints
        self._tolerance = TIGHTER * tolerance
        self._steps = steps
        self._ledger = Ledger(system.joined, start, tolerance)
        self._ledger.evaluate_start()
        self.running = self._ledger.running
        self._last_system: System | None = None  # lends its analysis to the next round's
        self._stalls = np.zeros(len(self.running), np.int64)
        self._saddle_costs = np.full(len(self.running), np.inf)  # of the last that each part has left

        self._here = Surroundings(system, start)
        self._history = [self._here.point.cost]
        self._ledger.cost[:] = self._here.costs
        self._penalties = Penalties(self._here, constraints)
        with np.errstate(all="ignore"):
            self._multipliers = self._penalties.first_multipliers(self._here)
        self._total = self._penalties.total
        self._zero_cost = NEARLY_ZERO_COST * np.minimum(abs(self._here.costs) + self._strain(), 1.0)

    def take_round(self) -> None:
        running = self.running.copy()
        before = self._here
        multipliers_before = self._multipliers
        strain_before = self._strain()
        round_ = self._descend(self._tolerances(strain_before))
        strayed = self._take_back_strays(before, multipliers_before, strain_before)
        strain = self._strain()
        cost = self._here.costs

        settled = running & ~strayed & (strain <= self._negligible())
        at_minimum = settled & (round_.converged | (abs(cost) <= self._zero_cost))
        self._finish_by_projection(at_minimum)
        self._finish_stalled(settled, round_.failures)
        unmoved = abs(cost - before.costs) <= UNMOVED * round_.paid
        self._give_up(self._penalties.are_futile(strain, strain_before, unmoved & ~settled & ~strayed), round_)

        if self.running.any():
            self._penalties.stiffen(self.running & (at_minimum | ~settled) & ~strayed, strain, strain_before)
            self._penalties.tighten(strayed)
            self._penalties.rescale(self._here)
        self._ledger.cost[:] = self._here.costs
        self._ledger.iterations[running] += 1
        self._history.append(self._here.point.cost)

    def so_far(self, unfinished: Verdict) -> Descent:
        """The result, in which each part that is still running has the verdict `unfinished`."""
        ledger = self._ledger
        of_block = ledger.system.partition.of_block
        outcomes = Outcomes(of_block, ledger.converged.copy(), ledger.cost.copy(), ledger.iterations.copy())
        history = History.of(self._history)
        verdict = self._verdict(unfinished)
        failures = dict(ledger.verdicts)
        return Descent(self._system, self._here.values, history, verdict, outcomes, failures, self._multipliers)

    # A round

    def _descend(self, tolerances: np.ndarray) -> _Round:
        """Move the running parts to the least of their augmented Lagrangians, and update the multipliers."""
        ledger = self._ledger
        rho = self._penalties.for_round(self._here, self._multipliers, self.running)
        shift = np.where(rho > 0, self._multipliers / (2 * rho), 0.0)
        limits = Box(self._constraints.limits.lower + shift, self._constraints.limits.upper + shift)
        augmented = self._with_penalties(limits, rho)

        converged = np.zeros_like(self.running)
        failures = {}
        for tolerance in np.unique(tolerances[self.running]).tolist():
            restriction = augmented.restricted(np.flatnonzero(self.running & (tolerances == tolerance)))
            self._last_system = System(restriction.system.space, restriction.system.rows, like=self._last_system)
            descent = descend(self._last_system, ledger.values_in(restriction), self._steps, tolerance)
            ledger.keep_values(restriction, descent.values)
            if tolerance == self._tolerance:
                converged[restriction.parts] = descent.outcomes.converged
                out_of_steps = Verdict(False, f"the last rounds have each reached their limit of {self._steps} steps")
                for own in np.flatnonzero(~descent.outcomes.converged).tolist():
                    failures[int(restriction.parts[own])] = descent.failures.get(own, out_of_steps)

        self._move_to_ledger()
        c = self._here.constraints.values
        excess = c - limits.clip(c)
        self._multipliers = np.where(rho > 0, -2 * rho * excess, self._multipliers)
        return _Round(converged, failures, self._total(rho * excess**2))

    def _take_back_strays(self, before: Surroundings, multipliers: np.ndarray, strain: np.ndarray) -> np.ndarray:
        """Undo the round of each part whose penalties have let go of it, and tell which those are."""
        worth = strain + abs(before.costs) + abs(self._here.costs)
        strayed = self.running & self._penalties.have_let_go(before, self._here, worth)
        if strayed.any():
            self._move(strayed, before.values)
            self._multipliers = np.where(self._penalties.of_entries(strayed), multipliers, self._multipliers)
        return strayed

    def _with_penalties(self, limits: Box, rho: np.ndarray) -> System:
        return System(self._system.space, self._system.rows + self._constraints.penalties(limits, rho))

    def _tolerances(self, strain: np.ndarray) -> np.ndarray:
        """A part with many inequalities takes many rounds, so it solves each only as closely as its errors warrant.

        The tolerances are powers of 100, so that parts can share a descent and yet not sway each other.
        """
        warranted = np.minimum(TIGHTER * strain / abs(self._here.costs), LOOSEST)
        loose = self._penalties.crowded & (warranted > 100 * self._tolerance)
        return np.where(loose, 100.0 ** np.round(np.log10(warranted) / 2), self._tolerance)

    def _move(self, parts: np.ndarray, values: Values) -> None:
        """Give these values to the parts of the mask."""
        for M, owners in self._ledger.system.partition.of_variables.items():
            if self._system.space.moves(M):
                changed = np.append(parts, False)[owners]
                self._ledger.values[M][changed] = values[M][changed]
        self._move_to_ledger()

    def _move_to_ledger(self) -> None:
        self._here = Surroundings(self._system, {M: params.copy() for M, params in self._ledger.values.items()})

    def _strain(self) -> np.ndarray:
        """For each part, the squared length of the step that would remove its errors. It has the units of the cost."""
        return self._total(self._penalties.stiffness * self._here.errors(self._multipliers) ** 2)

    def _negligible(self) -> np.ndarray:
        return max(self._tolerance, EPSILON) * abs(self._here.costs) + self._zero_cost

    # Ending

    def _finish_by_projection(self, parts: np.ndarray) -> None:
        """End those parts of the mask that meet their active constraints after steps too short to matter."""
        if not parts.any():
            return
        there, travelled = project(self._here, self._multipliers, self._penalties.of_entries(parts))
        errors = there.errors(self._multipliers)
        unpaid = self._total(abs(self._multipliers) * errors)  # what removing those errors would add to the cost
        rounding = self._total(self._penalties.stiffness * there.rounding**2)
        near = travelled + unpaid <= self._negligible() / TIGHTER + rounding
        feasible = self._total(~(errors <= FEASIBLE)) == 0
        met = parts & near & feasible
        if there is not self._here:
            self._move(met, there.values)
        self._ledger.note_converged(met & ~self._leave_saddles(met))

    def _leave_saddles(self, parts: np.ndarray) -> np.ndarray:
        """Move those parts of the mask whose cost curves downward along their active constraints, and tell which."""
        costs = self._here.costs
        have_forces = self._total(self._multipliers != 0) > 0
        parts = parts & have_forces & (abs(costs) > self._zero_cost) & (costs + LOWER * abs(costs) < self._saddle_costs)
        left = np.zeros_like(parts)
        if not parts.any():
            return left

        # Each active entry is held where it stands, by a firm spring that exerts the force of its multiplier.
        lower, upper = self._constraints.limits
        rho = HOLDING * self._penalties.stiffness * ((self._multipliers != 0) | (lower == upper))
        rest = self._here.constraints.values + np.where(rho > 0, self._multipliers / (2 * rho), 0.0)
        restriction = self._with_penalties(Box(rest, rest), rho).restricted(np.flatnonzero(parts))
        system = System(restriction.system.space, restriction.system.rows, like=self._last_system)
        values = self._ledger.values_in(restriction)
        step = step_off_saddles(system, values, self._tolerance)
        if step.any() and (there := try_step(system, system.evaluate(values), step).point):
            left[restriction.parts] = system.partition.any(step != 0)
            self._saddle_costs[left] = costs[left]
            before = self._here.values
            self._ledger.keep_values(restriction, there.values)
            self._move(~left, before)  # a step of zero can change an element's last digit
        return left

    def _finish_stalled(self, settled: np.ndarray, failures: dict[int, Verdict]) -> None:
        """Where the errors are negligible, a descent that keeps failing does so for a reason of its own."""
        self._stalls = np.where(settled, self._stalls + 1, 0)
        for part, verdict in failures.items():
            if self.running[part] and self._stalls[part] >= STALLS:
                self._ledger.finish(part, verdict)

    def _give_up(self, parts: np.ndarray, last: _Round) -> None:
        violated = self._total(self._violations()) > 0
        for part in np.flatnonzero(self.running & parts).tolist():
            if violated[part]:
                self._ledger.finish(part, STUCK if part in last.failures else INFEASIBLE)
            else:
                self._ledger.finish(part, DEGENERATE)

    def _violations(self) -> np.ndarray:
        """Those that a converged solution may not have."""
        violations = self._constraints.violations(self._here.constraints.values)
        return np.where(violations > FEASIBLE + self._here.rounding, violations, 0.0)

    def _verdict(self, unfinished: Verdict) -> Verdict:
        """That of the whole solve, which names the worst violation."""
        ledger = self._ledger
        violations = self._violations()
        if not violations.any():
            return CONVERGED if ledger.converged.all() else ledger.verdict(unfinished)
        verdict = INFEASIBLE if ledger.converged.all() else ledger.verdict(unfinished)  # fixed variables may violate
        worst = int(violations.argmax())
        complaint = self._constraints.complaint(worst, self._here.constraints.values[worst])
        return Verdict(False, f"{verdict.reason}; the worst violated is {complaint}")
