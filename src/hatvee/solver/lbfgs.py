"""Limited-memory BFGS in the tangent coordinates of a manifold, which carry vectors from one point to the next."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np

from hatvee.errors import every
from hatvee.solver.krylov import lanczos, norm
from hatvee.solver.stopping import EPSILON, NEARLY_ZERO_COST, Verdict, is_exact_fit

MEMORY = 12  # steps from which the inverse Hessian is built
DECAY = 0.9  # the weight of an earlier step in each coordinate's scale,
PRIOR = 0.3  # and that of equal scales
SUFFICIENT = 1e-4  # Wolfe's condition on the decrease,
FLATTER = 0.9  # and on the slope
TRIALS = 60  # in one line search
PROBES = 4  # random moves that measure the stopping test's bound
PATIENCE = 100  # iterations until that bound is measured again, if it has not been met by then
NOTABLE = 1e-8  # a step that gains this fraction of the cost overturns the stopping test


class Iterate(NamedTuple):
    """A value of the variable, with the cost and its gradient in the tangent space there."""

    params: np.ndarray
    cost: float
    gradient: np.ndarray

    def is_finite(self) -> bool:
        return math.isfinite(self.cost) and every(np.isfinite(self.gradient))


class Objective(Protocol):
    unit: float
    """The least size that a number of the variable counts as having."""
    reach: float
    """The longest step that a line search should try first."""

    def moved(self, point: Iterate, step: np.ndarray) -> Iterate | None:
        """X ⊕ step, or None if the cost has no value there."""

    def gradient_at(self, point: Iterate, step: np.ndarray) -> np.ndarray | None:
        """Only the gradient at X ⊕ step, or None if it has no value there."""

    def onward(self, before: Iterate, after: Iterate, step: np.ndarray) -> np.ndarray:
        """The step, in the coordinates of the point where it ends."""

    def jitter(self, point: Iterate, least: float, rng: np.random.Generator) -> np.ndarray:
        """A random step that changes each number by about its own size, or by `least`."""


class _Curvature:
    """The inverse Hessian from past steps s and changes of gradient y, in the compact form of Byrd, Nocedal and
    Schnabel. It starts from the diagonal D, with Dᵢ² = Σ sᵢ² / Σ yᵢ². Each new pair takes the oldest one's row.
    """

    def __init__(self, size: int):
        self._S = np.zeros((MEMORY, size))  # unit steps
        self._Y = np.zeros((MEMORY, size))  # unit changes of gradient
        self._ratios = np.zeros(MEMORY)  # sᵀy / yᵀy of each pair
        self._squares = np.zeros((2, size))  # Σ sᵢ² and Σ yᵢ²
        self.forget()

    def forget(self) -> None:
        self.count = 0
        self._inverse = np.zeros((MEMORY, MEMORY))  # of R, where Rᵢⱼ = sᵢᵀyⱼ unless pair i is later than pair j

    def learn(self, s: np.ndarray, y: np.ndarray) -> None:
        if not s.dot(y) > 0:
            return
        length = norm(s)
        change = norm(y)
        s = s / length
        y = y / change
        cosine = s.dot(y)
        row = self.count % MEMORY
        self._S[row] = s
        self._Y[row] = y
        self._ratios[row] = cosine * (length / change)

        self._inverse[row] = 0
        self._inverse[:, row] = 0
        self._inverse[:, row] = self._inverse @ (self._S @ y) / -cosine
        self._inverse[row, row] = 1 / cosine

        self._squares *= DECAY
        self._squares[0] += s * s
        self._squares[1] += y * y
        D = np.sqrt((self._squares[0] + PRIOR / s.size) / (self._squares[1] + PRIOR / s.size))
        self._diagonal = D * (self._ratios[row] / y.dot(D * y))
        self.count += 1

    def solve(self, g: np.ndarray) -> np.ndarray:
        alpha = self._inverse @ (self._S @ g)
        d = self._diagonal * (g - alpha @ self._Y)
        return d + (self._ratios * alpha - self._Y @ d) @ self._inverse @ self._S


class LBFGS:
    """The state of one search. Only the gradient can show convergence, so a stall never passes for it."""

    def __init__(self, objective: Objective, start: Iterate, tolerance: float):
        self.objective = objective
        self.point = start
        self.tolerance = tolerance
        self._start_cost = start.cost
        self._curvature = _Curvature(start.gradient.size)
        self._rng = np.random.default_rng(0)
        self._least_size = objective.unit  # that a number counts as having in the stopping test
        self._bound = np.zeros_like(start.gradient)
        self._patience = 0

    def iterate(self, may_step: bool) -> Verdict | None:
        """Take one step, or say why the search is over."""
        test_is_due = self._patience <= 0 or not may_step or self._excess() <= 1
        if not (test_is_due and self._is_stationary(self._least_size)):
            if not may_step:
                return self._verdict(False, "the limit of iterations was reached")
            if self._advance():
                return None
            if not self._is_stationary(1.0):  # a variable near 0 has no size of its own
                return self._verdict(
                    False, "no step lowers the cost (is it smooth and bounded, and the gradient right?)"
                )
        lower = self._step_by_own_sizes() or self._leave_saddle()
        if lower is None:
            return self._verdict(True, "a minimum was reached")
        if not may_step:
            return self._verdict(False, "the limit of iterations was reached short of a minimum")
        self.point = lower
        self._curvature.forget()
        return None

    def _verdict(self, converged: bool, cause: str) -> Verdict:
        return Verdict(
            converged,
            f"{cause}: the gradient is up to {self._excess():.2g} times the change "
            f"that a move by the tolerance {self.tolerance:g} makes to it",
        )

    # Steps

    def _advance(self) -> bool:
        self._patience -= 1
        gradient = self.point.gradient
        found = self._line_search(self._curvature.solve(-gradient)) if self._curvature.count else None
        if found is None:
            self._curvature.forget()
            found = self._line_search(-self._size() * _normalised(gradient))
        if found is None:
            return False
        trial, step = found
        self._curvature.learn(self.objective.onward(self.point, trial, step), trial.gradient - gradient)
        self.point = trial
        return True

    def _size(self) -> float:
        return self.objective.unit or 1.0

    def _line_search(self, direction: np.ndarray) -> tuple[Iterate, np.ndarray] | None:
        """A point that meets Wolfe's conditions, and the step to it."""
        slope = float(self.point.gradient.dot(direction))
        if not -math.inf < slope < 0:
            return None
        too_short = 0.0
        too_long = math.inf
        t = min(1.0, self.objective.reach / norm(direction))
        for _ in range(TRIALS):
            step = t * direction
            trial = self.objective.moved(self.point, step)
            end_slope = math.inf
            if trial is not None:
                end_slope = float(trial.gradient.dot(self.objective.onward(self.point, trial, step))) / t
            if trial is None or not self._is_lower(trial, step, t * slope, t * end_slope):
                too_long = t
                fraction = slope / (slope - end_slope) if end_slope > 0 else 0.3  # where a linear slope is 0
            elif end_slope < FLATTER * slope:
                too_short = t
                fraction = 0.5
            else:
                return trial, step
            if too_long == math.inf:
                t *= 4
            else:
                t = too_short + (too_long - too_short) * min(max(fraction, 0.1), 0.5)
        return None

    def _is_lower(self, trial: Iterate, step: np.ndarray, first: float, last: float) -> bool:
        """Armijo's test. Where rounding hides the change in cost, the slopes at both ends give it instead."""
        change = trial.cost - self.point.cost
        if abs(change) <= 1e-12 * abs(self.point.cost) or abs(step).max() < 1e-6 * self._size():
            change = (first + last) / 2
        return change <= SUFFICIENT * first

    # Stopping

    def _excess(self) -> float:
        """The largest ratio of an entry of the gradient to its bound."""
        return float(np.fmax.reduce(abs(self.point.gradient) / self._bound, initial=0.0))

    def _is_stationary(self, least: float) -> bool:
        """Whether each entry of the gradient is within what a move by the tolerance does to it."""
        point = self.point
        bound = np.zeros_like(self._bound)
        for _ in range(PROBES):
            near = self.objective.gradient_at(point, self.tolerance * self.objective.jitter(point, least, self._rng))
            if near is not None:
                bound = np.maximum(bound, abs(near - point.gradient))
            if 0 < 1e4 * bound.max() < abs(point.gradient).max():  # so far off that a rough bound will do
                bound[:] = bound.max() / 50
                break
        self._bound = np.maximum(bound, bound.max() * min(EPSILON / self.tolerance, 1))  # rounding reaches every entry
        self._patience = PATIENCE
        return self._excess() <= 1

    def _step_by_own_sizes(self) -> Iterate | None:
        """A notably lower point, by a step that changes each number in proportion to its own size.

        The stopping test takes a tiny number to be a 0. If its digits matter, the test has moved it too far.
        """
        point = self.point
        notable = NOTABLE * abs(point.cost)
        sizes = self.objective.jitter(point, 0.0, self._rng)
        slopes = sizes * point.gradient
        if norm(slopes) <= notable or is_exact_fit(point.cost, self._start_cost, NEARLY_ZERO_COST):
            return None
        found = self._line_search(-sizes * _normalised(slopes))
        if found is None or point.cost - found[0].cost <= notable:
            return None
        self._least_size = 0.0
        return found[0]

    def _leave_saddle(self) -> Iterate | None:
        """A lower point along a direction of negative curvature, if Lanczos's method finds one."""
        point = self.point
        h = 1e-6 * self._size()

        def times_hessian(v: np.ndarray) -> np.ndarray | None:
            near = self.objective.gradient_at(point, h * v)
            return None if near is None else (near - point.gradient) / h

        spectrum = lanczos(times_hessian, self._rng.standard_normal(point.gradient.size))
        if spectrum is None or not spectrum.least < -1e-6 * spectrum.greatest:
            return None
        for t in self._size() * 0.25 ** np.arange(6):
            trial = self.objective.moved(point, t * spectrum.direction)
            needed = max(-spectrum.least * t**2 / 8, 1e-12 * abs(point.cost))
            if trial and point.cost - trial.cost > needed:
                return trial
        return None


def _normalised(v: np.ndarray) -> np.ndarray:
    return v / norm(v)
