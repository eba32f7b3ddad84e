"""Levenberg-Marquardt that starts as Gauss-Newton, and returns to it whenever the linear model holds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.solver.secants import Secants
from hatvee.solver.steps import NormalEquations, Step, dot
from hatvee.solver.system import Point, System

EPSILON = float(np.finfo(float).eps)
FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-6, 1e-12, 1e16
LENGTHS = (1.0, 0.5, 0.25, 0.125)  # the parts of a step that are tried before another is computed
ENOUGH = 1e-3  # the part of the promised decrease that a step must achieve
LATE = 0.1  # after a step that promised less than this part of the cost, secants are worth a try,
MISS = 0.05  # if it missed its promise by this much
SETTLED = 0.01  # and after one that promised less than this, so is the old factor
NUDGE = 1e-3  # how far a coordinate with no slope is moved, to tell a crest from a plain
FINER = 1e-9  # the least stiffness that the rows resolve, as a part of the least that H does


class Verdict(NamedTuple):
    """Why a solve ended."""

    converged: bool
    reason: str


class Progress(NamedTuple):
    """What a solve yields after each iteration. The last has a verdict, and may repeat the point before."""

    point: Point
    verdict: Verdict | None = None


class _Move(NamedTuple):
    point: Point
    delta: np.ndarray
    length: float


class LevenbergMarquardt:
    """One solve. A step that damping has made small never counts as convergence."""

    def __init__(self, system: System, start: Point, tolerance: float, damping: float = 0.0):
        self.system, self.point, self.tolerance, self.damping = system, start, tolerance, damping
        self._equations = NormalEquations(system.structure.matrix(), system.space.fixed)
        self._secants = Secants()
        self._start = start
        self._promised = math.inf  # by the undamped step from this point, once that has failed
        self._resume = FIRST_DAMPING  # the damping to take when an undamped step fails
        self._settled = False
        self._refusal = ""

    def __iter__(self) -> Iterator[Progress]:
        if not self._linearize(self.point):
            raise self.system.fault(self.point)
        while True:
            step = self._compute_step()
            if step and (verdict := self._test_convergence(step)):
                if self._leave_crest():
                    yield Progress(self.point)
                    continue
                self._take_last(step)
                break
            move = step and self._extrapolate(step, self._search_along(step))
            if step and move and self._advance(step, move):
                yield Progress(self.point)
            elif verdict := self._retreat(step):
                break
        yield Progress(self.point, verdict)

    def _linearize(self, point: Point) -> bool:
        self.system.linearize(point, self._equations.H)
        return self._equations.refresh()

    def _compute_step(self) -> Step | None:
        step = self._equations.reuse(self._small()) if self._settled and not self.damping else None
        step = step or self._equations.solve(self.damping)
        if step and self.damping and self._promised == math.inf and step.decrease() <= self._small():
            self._resume, self.damping = self.damping, 0.0  # it may be the damping that keeps the step small
            self._secants.forget()
            return self._equations.solve(0.0)
        return step

    # Stopping

    def _test_convergence(self, step: Step) -> Verdict | None:
        if self.damping:
            return None
        verdict: Verdict | None
        if step.decrease() <= self._small():
            verdict = Verdict(True, f"{self._promise(step.decrease())}, within the tolerance {self.tolerance:g}")
        elif step.decrease() > self._most_rounding():
            return None
        else:
            verdict = _within_rounding(step.decrease(), self._rounding(step))
        return verdict and (self._test_frozen(step) or verdict)

    def _test_frozen(self, step: Step) -> Verdict | None:
        """A direction that seems free, yet along which the cost falls, has been lost to rounding."""
        if not (probe := self._equations.along_frozen()):
            return None
        least = max(self._small(), step.decrease(), EPSILON * abs(self._start.cost))
        move = self._try(probe.delta, 1.0, gain=least + self._noise(probe)) if probe.decrease() > least else None
        lost = self.point.cost - move.point.cost if move else self._promised_by_rows(probe, least)
        if not lost > least:
            return None
        return Verdict(
            False,
            f"stalled: about {lost / abs(self.point.cost or 1):.2g} of the cost, above the tolerance "
            f"{self.tolerance:g}, lies along directions too soft to resolve beside the stiffest terms; "
            "loosen those terms' noise",
        )

    def _promised_by_rows(self, probe: Step, least: float) -> float:
        """A stiff term that curves defeats any straight probe. The soft rows still see what H has lost."""
        if probe.decrease() <= FINER * least:
            return 0.0
        slope, curvature = self.system.seen_along(self.point, probe.delta)
        return min(max(slope, 0.0), probe.slope) ** 2 / (curvature + FINER * probe.curvature)

    def _small(self) -> float:
        return self.tolerance * abs(self.point.cost)

    def _promise(self, decrease: float) -> str:
        return f"a Gauss-Newton step promised {abs(decrease / (self.point.cost or 1)):.2g} of the cost"

    def _rounding(self, step: Step) -> float:
        """About the cost of a change in the last digit of every variable that the step moves so far."""
        magnitudes = np.maximum(*(self.system.space.magnitudes(point.values) for point in (self._start, self.point)))
        return dot(self._equations.diagonal, np.minimum(EPSILON * magnitudes, abs(step.delta)) ** 2)

    def _noise(self, step: Step) -> float:
        """How far that rounding can move the cost (r + rounding)²."""
        cost = abs(self.point.cost)
        return 2 * math.sqrt(self._rounding(step) * cost) + 8 * EPSILON * cost

    def _most_rounding(self) -> float:
        """A quick bound on `_rounding`, which spares most iterations that work."""
        arrays = [params.ravel() for point in (self._start, self.point) for params in point.values.values()]
        return EPSILON**2 * sum(dot(a, a) for a in arrays) * float(self._equations.diagonal.sum())

    def _take_last(self, step: Step) -> None:
        """The step that showed convergence still gains digits. But a start at the optimum stays there."""
        least = EPSILON + (self.tolerance**1.5 if self.point is self._start else 0.0)
        if step.decrease() > least * abs(self.point.cost):
            move = self._extrapolate(step, self._try(step.delta, 1.0, gain=0.0))
            self.point = move.point if move else self.point

    # Moving

    def _leave_crest(self) -> bool:
        """A coordinate with no slope at all may sit on a crest, as a range's does at distance 0. Nudge it to see."""
        if not (flat := (self._equations.diagonal == 0) & ~self.system.space.fixed).any():
            return False
        nudge = NUDGE * flat * np.random.default_rng(0).standard_normal(len(flat))
        gain = 100 * EPSILON * abs(self.point.cost)  # off a crest the cost falls only with the square of the nudge
        if not (move := self._try(nudge, 1.0, gain) or self._try(-nudge, 1.0, gain)):
            return False
        if self._linearize(move.point):  # what is still flat there is unobserved, and stays where it started
            move = self._try(move.delta * (self._equations.diagonal > 0), 1.0, gain)
        if not (move and self._linearize(move.point)):
            self._linearize(self.point)
            return False
        self.point, self._settled, self._promised = move.point, False, math.inf
        self._secants.forget()
        return True

    def _extrapolate(self, step: Step, move: _Move | None) -> _Move | None:
        """The better of this move and the one that the secants suggest."""
        delta = self._secants.improve(self._equations.H.gradient, step.delta)
        if move is None or delta is None:
            return move
        return self._try(delta, 1.0, gain=self.point.cost - move.point.cost) or move

    def _search_along(self, step: Step) -> _Move | None:
        moves = (self._try(step.delta, length, ENOUGH * step.decrease(length)) for length in LENGTHS)
        return next(filter(None, moves), None)

    def _try(self, delta: np.ndarray, length: float, gain: float) -> _Move | None:
        """The move, if it lowers the cost by more than `gain` and no residual's own code refuses it."""
        delta = delta if length == 1 else length * delta
        try:
            with np.errstate(all="ignore"):
                trial = self.system.evaluate(self.system.space.plus(self.point.values, delta))
        except InputError as error:
            self._refusal = f"; a trial step was refused: {error}"
            return None
        return _Move(trial, delta, length) if max(gain, 0.0) < self.point.cost - trial.cost < math.inf else None

    def _advance(self, step: Step, move: _Move) -> bool:
        """Go to the new point, unless its Jacobian is not finite, and learn from how well the model held."""
        gradient = self._equations.H.gradient.copy()
        if not self._linearize(move.point):
            self._linearize(self.point)
            return False
        ratio = (self.point.cost - move.point.cost) / step.decrease(move.length)
        self._settled = step.decrease() < SETTLED * abs(self.point.cost)
        if step.decrease() < LATE * abs(self.point.cost) and (self._secants or abs(ratio - 1) > MISS):
            self._secants.remember(gradient, step.delta, move.delta)
        else:
            self._secants.forget()
        self.damping *= 4 if move.length < 1 else 1 if ratio < 0.25 else 0.5 if ratio < 0.75 else 0.1
        self.damping = self.damping if self.damping >= LEAST_DAMPING else 0.0
        self.point, self._promised, self._resume = move.point, math.inf, FIRST_DAMPING
        return True

    def _retreat(self, step: Step | None) -> Verdict | None:
        """After a step has failed, factorise afresh or raise the damping, or else say why the solve is over."""
        self._secants.forget()
        self._settled, cost = False, abs(self.point.cost)
        if step and not step.fresh:
            return None
        if step and not self.damping:
            self._promised = step.decrease()
            if verdict := _within_rounding(self._promised, self._noise(step)):
                return self._test_frozen(step) or verdict
        self.damping = 10 * self.damping or self._resume
        if self.damping < MOST_DAMPING and not (step and step.decrease() <= EPSILON * cost):
            return None
        return self._judge_standstill()

    def _judge_standstill(self) -> Verdict:
        """No step lowers the cost. At a minimum where J loses rank, Gauss-Newton promises what is not there."""
        cost = abs(self.point.cost)
        if (steepest := self._equations.steepest_decrease()) <= self.tolerance * cost:
            reason = f"no step lowers the cost, and the gradient promises {steepest / (cost or 1):.2g} of it"
            return Verdict(True, f"{reason}, within the tolerance {self.tolerance:g}")
        return _within_rounding(self._promised, EPSILON * abs(self._start.cost)) or Verdict(
            False,
            f"stalled: no step lowers the cost, though {self._promise(self._promised)}, "
            f"above the tolerance {self.tolerance:g}{self._refusal}",
        )


def _within_rounding(decrease: float, rounding: float) -> Verdict | None:
    reason = f"a Gauss-Newton step promised {decrease:.2g}, within the cost's rounding error {rounding:.2g}"
    return Verdict(True, reason) if decrease <= rounding < math.inf else None
