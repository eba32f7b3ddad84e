"""Levenberg-Marquardt that starts as Gauss-Newton, and returns to it whenever the linear model holds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hatvee.solver import stopping, trust_region
from hatvee.solver.bounded import BoundedSolver
from hatvee.solver.choice import choose_linear_solver
from hatvee.solver.interfaces import Step
from hatvee.solver.line_search import Trial, search_along, try_step
from hatvee.solver.probes import Neighbourhood
from hatvee.solver.secants import Secants
from hatvee.solver.stopping import EPSILON, Verdict
from hatvee.solver.system import Point, System

SETTLED = 0.01  # after a step that promised less than this fraction of the cost, H has changed little


class Progress(NamedTuple):
    """What a solve yields after each iteration. The last has a verdict, and may repeat the point before."""

    point: Point
    verdict: Verdict | None = None


class LevenbergMarquardt:
    """One solve. Its verdict rests on the undamped step from its last point, with which a new solve would begin."""

    def __init__(
        self, system: System, start: Point, tolerance: float, damping: float = 0.0, start_cost: float | None = None
    ):
        """If another method has begun the solve, `start_cost` is the cost from which that set out."""
        self.point = start
        self.damping = damping
        self.system = system
        self._start_cost = start.cost if start_cost is None else start_cost
        self._tolerance = tolerance
        self._held = system.space.fixed
        self._solver = choose_linear_solver(system, tolerance)
        if system.space.boxes:
            self._solver = BoundedSolver(self._solver, system.space)
            self.damping = damping or trust_region.FIRST_DAMPING  # damped steps near a bound with caution
        self._secants = Secants()
        self._settled = False
        self._refusal = ""  # the last that a residual's own code made of a step from this point
        with np.errstate(all="ignore"):
            model = self._solver.linearize(start)
        if model is None:
            raise system.fault(start)
        self._model = model

    def __iter__(self) -> Iterator[Progress]:
        verdict = None
        while verdict is None:
            with np.errstate(all="ignore"):  # what is not finite is found by testing for it
                verdict = self._iterate()
            yield Progress(self.point, verdict)

    def _iterate(self) -> Verdict | None:
        """Move to a lower point, or say why the solve is over."""
        if stopping.is_exact_fit(self.point.cost, self._start_cost):
            return self._exact_fit()

        # While damped steps are worth something, keep to them.
        if self.damping and self._take_damped_step(self.damping, self._negligible()):
            return None

        for step in self._gauss_newton_steps():
            trial = self._try(step.delta)
            if verdict := self._test_convergence(step, trial):
                return self._confirm(verdict, step, trial)
            if self._take_step(step, trial, damping=0.0):
                return None

        # The Gauss-Newton step has failed. Try all damping, down to steps that rounding would hide.
        lightest = min(self.damping or math.inf, trust_region.FIRST_DAMPING)
        if self._take_damped_step(lightest, EPSILON * abs(self.point.cost)):
            return None
        return self._judge_standstill()

    # Steps

    def _gauss_newton_steps(self) -> Iterator[Step]:
        """A cheap estimate if there is one, and then the exact step."""
        if self.damping:
            self._secants.forget()  # they hold damped steps
        elif self._settled and (estimate := self._solver.estimate(self._held, self._negligible())):
            yield estimate
        if exact := self._solver.solve(None, self._held):
            yield exact

    def _take_damped_step(self, damping: float, least_promise: float) -> bool:
        """Raise the damping from this value until a step succeeds. False once the steps promise too little."""
        magnitudes = self.system.space.magnitudes(self.point.values)
        while damping < trust_region.MOST_DAMPING:
            shift = trust_region.damping_shift(damping, self._model.diagonal, self.point.cost, magnitudes)
            if step := self._solver.solve(np.asarray(shift), self._held):
                if step.decrease() <= least_promise:
                    break
                if self._take_step(step, self._try(step.delta), damping):
                    return True
            damping = float(trust_region.damping_after_failure(damping))
        return False

    def _take_step(self, step: Step, whole: Trial, damping: float) -> bool:
        """Move along a step of this damping, whose `whole` has been tried. Learn how well the model held."""
        model = self._model
        if accepted := search_along(self.system, self._solver, model, step, whole):
            trial = self._improve_by_secants(step, accepted.trial)
            if self._move_to(trial):
                promised = step.decrease(accepted.length)
                self._settled = step.decrease() < SETTLED * abs(model.point.cost)
                self._secants.record(model, step, trial.delta, trial.gained, promised)
                if damping:
                    damping = float(
                        trust_region.damping_after_success(damping, trial.gained, promised, accepted.length)
                    )
                self.damping = damping
                return True
        self._secants.forget()
        return False

    def _improve_by_secants(self, step: Step, trial: Trial) -> Trial:
        delta = self._secants.improve(self._model.gradient, step.delta)
        if delta is None:
            return trial
        other = self._try(delta)
        return other if other.gained > trial.gained else trial

    def _try(self, delta: np.ndarray) -> Trial:
        trial = try_step(self.system, self.point, delta)
        self._refusal = trial.refusal or self._refusal
        return trial

    def _move_to(self, trial: Trial) -> bool:
        """Go to the trial's point, unless its Jacobian is not finite."""
        model = self._solver.linearize(trial.point) if trial.point else None
        if model is None:
            self._solver.linearize(self.point)
            return False
        self._model = model
        self.point = model.point
        self._refusal = ""
        return True

    # Stopping

    def _test_convergence(self, step: Step, trial: Trial) -> Verdict | None:
        promised = step.decrease()
        if stopping.within_tolerance(promised, trial.gained, self.point.cost, self._tolerance):
            return stopping.tolerance_verdict(promised, self.point.cost, self._tolerance)
        if trial.gained >= promised / 2:  # spares most iterations the estimate of the rounding error
            return None
        error = self._neighbourhood().rounding_error(step.delta)
        if stopping.within_rounding(promised, trial.gained, error):
            return stopping.rounding_verdict(promised, error)
        return None

    def _judge_standstill(self) -> Verdict | None:
        """No step lowers the cost. At a minimum where J loses rank, Gauss-Newton promises what is not there."""
        step = self._solver.solve(None, self._held)
        if step is None:
            return self._stalled("no step lowers the cost, and the Gauss-Newton step is not finite")
        if self._neighbourhood().has_slope(step):
            refusal = f"; a trial step was refused: {self._refusal}" if self._refusal else ""
            return self._stalled(
                f"no step lowers the cost, though {stopping.promise(step.decrease(), self.point.cost)}, "
                f"above the tolerance {self._tolerance:g}{refusal}"
            )
        return self._confirm(stopping.standstill_verdict(self._tolerance), step, None)

    def _confirm(self, verdict: Verdict, step: Step, last: Trial | None) -> Verdict | None:
        """Look where H is blind before the verdict stands. None if the solve goes on from a lower point."""
        neighbourhood = self._neighbourhood()
        lower = neighbourhood.find_lower()
        if lower and self._move_to(lower):
            self.damping = 0.0
            self._settled = False
            self._secants.forget()
            return None
        if hidden := neighbourhood.hidden_decrease():
            return self._stalled(
                f"about {self._fraction(hidden):.2g} of the cost, above the tolerance {self._tolerance:g}, lies along "
                "directions too soft to resolve beside the stiffest terms; loosen those terms' noise"
            )
        if not step.certain:
            return self._stalled(
                "conjugate gradients find no step above the tolerance, but converge too slowly to rule one out"
            )
        if last:
            self._take_last_step(step, last)
        return verdict

    def _take_last_step(self, step: Step, trial: Trial) -> None:
        cost = self.point.cost
        if stopping.is_worth_last_step(step.decrease(), trial.gained, cost, self._tolerance, cost == self._start_cost):
            best = self._improve_by_secants(step, trial)
            if self.system.space.boxes:  # on a bound, the Jacobian may well be infinite, as that of √x is at 0
                self._move_to(best)
            else:
                self.point = best.point or self.point

    def _stalled(self, cause: str) -> Verdict:
        if stopping.is_exact_fit(self.point.cost, self._start_cost, stopping.NEARLY_ZERO_COST):
            return self._exact_fit()
        return Verdict(False, f"stalled: {cause}")

    def _exact_fit(self) -> Verdict:
        return stopping.exact_fit_verdict(self.point.cost, self._start_cost)

    def _neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(self.system, self._solver, self._model, self._tolerance)

    def _negligible(self) -> float:
        return self._tolerance * abs(self.point.cost)

    def _fraction(self, decrease: float) -> float:
        return abs(decrease / (self.point.cost or 1.0))
