"""Limited-memory BFGS in the tangent coordinates of a manifold, which carry vectors from one point to the next."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np

from hatvee.errors import every
from hatvee.solver.stopping import EPSILON, Verdict

MEMORY = 12  # steps from which the inverse Hessian is built
DECAY, PRIOR = 0.9, 0.3  # the weights of an earlier step, and of equal scales, in each coordinate's scale
ENOUGH, FLATTER = 1e-4, 0.9  # Wolfe's conditions on the decrease and on the slope
TRIALS = 60  # in one line search
PROBES = 4  # random moves that measure the stopping test's bound
LANCZOS = 12  # products with the Hessian, in the search for a way down from a saddle


class Point(NamedTuple):
    params: np.ndarray
    cost: float
    gradient: np.ndarray

    def is_finite(self) -> bool:
        return math.isfinite(self.cost) and every(np.isfinite(self.gradient))


class Objective(Protocol):
    unit: float
    """The least size that a number of the variable counts as having."""

    def moved(self, point: Point, step: np.ndarray) -> Point | None:
        """X ⊕ step, or None if the cost has no value there."""

    def onward(self, before: Point, after: Point, step: np.ndarray) -> np.ndarray:
        """The step, in the coordinates of the point where it ends."""

    def jitter(self, point: Point, least: float, rng: np.random.Generator) -> np.ndarray:
        """A random step that changes each number by about its own size, or by `least`."""


class _Curvature:
    """The inverse Hessian from past steps s and changes of gradient y, in the compact form of Byrd, Nocedal and
    Schnabel. It starts from the diagonal D, with Dᵢ² = Σ sᵢ² / Σ yᵢ². Each new pair takes the oldest one's row.
    """

    def __init__(self, size: int):
        self._S, self._Y = np.zeros((2, MEMORY, size))
        self._sy, self._squares = np.zeros(MEMORY), np.zeros((2, size))
        self.forget()

    def forget(self) -> None:
        self.count = 0
        self._inverse = np.zeros((MEMORY, MEMORY))  # of R, where Rᵢⱼ = sᵢᵀyⱼ unless pair i is later than pair j

    def learn(self, s: np.ndarray, y: np.ndarray) -> None:
        if not s.dot(y) > 0:
            return
        length, change = _norm(s), _norm(y)
        s, y, row = s / length, y / change, self.count % MEMORY
        self._squares *= DECAY
        self._squares[0] += s * s
        self._squares[1] += y * y
        cosine, ratio = s.dot(y), length / change
        self._S[row], self._Y[row], self._sy[row] = s, y, cosine * ratio
        self._inverse[row] = self._inverse[:, row] = 0
        self._inverse[:, row] = self._inverse @ (self._S @ y) / -cosine
        self._inverse[row, row] = 1 / cosine
        D = np.sqrt((self._squares[0] + PRIOR / s.size) / (self._squares[1] + PRIOR / s.size))
        self._diagonal = D * (self._sy[row] / y.dot(D * y))
        self.count += 1

    def solve(self, g: np.ndarray) -> np.ndarray:
        alpha = self._inverse @ (self._S @ g)
        d = self._diagonal * (g - alpha @ self._Y)
        return d + (self._sy * alpha - self._Y @ d) @ self._inverse @ self._S


class LBFGS:
    """The state of one search. Only the gradient can show convergence, so a stall never passes for it."""

    def __init__(self, objective: Objective, start: Point, tolerance: float):
        self.objective, self.point, self.tolerance = objective, start, tolerance
        self._curvature = _Curvature(start.gradient.size)
        self._rng = np.random.default_rng(0)
        self._bound = np.zeros_like(start.gradient)
        self._patience = 0  # iterations until the bound is measured again, if it has not been met by then

    def iterate(self, may_step: bool) -> Verdict | None:
        """Take one step, or say why the search is over."""
        due = self._patience <= 0 or not may_step or self._excess() <= 1
        if not (due and self._is_stationary(self.objective.unit)):
            if not may_step:
                return self._verdict(False, "the limit of iterations was reached")
            if self._advance():
                return None
            if not self._is_stationary(1.0):  # a variable near 0 has no size of its own
                return self._verdict(
                    False, "no step lowers the cost (is it smooth and bounded, and the gradient right?)"
                )
        if (lower := self._leave_saddle()) is None:
            return self._verdict(True, "a minimum was reached")
        if not may_step:
            return self._verdict(False, "the limit of iterations was reached at a saddle")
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
        if self._curvature.count and self._line_search(self._curvature.solve(-self.point.gradient)):
            return True
        self._curvature.forget()
        gradient = self.point.gradient
        return bool(gradient.any()) and self._line_search(-self._size() * _normalised(gradient))

    def _size(self) -> float:
        return self.objective.unit or 1.0

    def _line_search(self, direction: np.ndarray) -> bool:
        """Move to a point that meets Wolfe's conditions, and learn the curvature on the way there."""
        point, slope = self.point, float(self.point.gradient.dot(direction))
        t, low, high = 1.0, 0.0, math.inf
        for _ in range(TRIALS if -math.inf < slope < 0 else 0):
            step = t * direction
            trial = self.objective.moved(point, step)
            end = float(trial.gradient.dot(self.objective.onward(point, trial, step))) / t if trial else math.inf
            if trial is None or not self._is_lower(trial, step, t * slope, t * end):
                high, part = t, slope / (slope - end) if end > 0 else 0.3  # where the slope is 0, if it is linear
            elif end < FLATTER * slope:
                low, part = t, 0.5
            else:
                self._accept(trial, step)
                return True
            t = 4 * t if high == math.inf else low + (high - low) * min(max(part, 0.1), 0.5)
        return False

    def _is_lower(self, trial: Point, step: np.ndarray, first: float, last: float) -> bool:
        """Armijo's test. Where rounding hides the change in cost, the slopes at both ends give it instead."""
        change = trial.cost - self.point.cost
        if abs(change) <= 1e-12 * abs(self.point.cost) or abs(step).max() < 1e-6 * self._size():
            change = (first + last) / 2
        return change <= ENOUGH * first

    def _accept(self, trial: Point, step: np.ndarray) -> None:
        self._curvature.learn(self.objective.onward(self.point, trial, step), trial.gradient - self.point.gradient)
        self.point = trial

    # Stopping

    def _excess(self) -> float:
        """The largest ratio of an entry of the gradient to its bound."""
        return float(np.fmax.reduce(abs(self.point.gradient) / self._bound, initial=0.0))

    def _is_stationary(self, least: float) -> bool:
        """Whether each entry of the gradient is within what a move by the tolerance does to it."""
        point, bound = self.point, np.zeros_like(self._bound)
        for _ in range(PROBES):
            if near := self.objective.moved(point, self.tolerance * self.objective.jitter(point, least, self._rng)):
                bound = np.maximum(bound, abs(near.gradient - point.gradient))
            if 0 < 1e4 * bound.max() < abs(point.gradient).max():  # so far off that a rough bound will do
                bound[:] = bound.max() / 50
                break
        self._bound = np.maximum(bound, bound.max() * min(EPSILON / self.tolerance, 1))  # rounding reaches every entry
        self._patience = 100
        return self._excess() <= 1

    def _leave_saddle(self) -> Point | None:
        """A lower point along a direction of negative curvature, if Lanczos's method finds one."""
        point, h = self.point, 1e-6 * self._size()
        basis, images = np.empty((2, 0, point.gradient.size))
        v = _normalised(self._rng.standard_normal(point.gradient.size))
        while len(basis) < min(LANCZOS, v.size) and (near := self.objective.moved(point, h * v)):
            basis, images = np.vstack([basis, v]), np.vstack([images, (near.gradient - point.gradient) / h])
            v = images[-1] - (basis @ images[-1]) @ basis
            if abs(v).max() <= 1e-6 * abs(images).max():  # the Hessian leads nowhere new
                break
            v = _normalised(v)
        if not len(basis):
            return None
        H = np.inner(basis, images)
        curvatures, directions = np.linalg.eigh((H + H.T) / 2)
        if curvatures[0] < -1e-6 * curvatures[-1]:
            for t in self._size() * 0.25 ** np.arange(6):
                trial = self.objective.moved(point, t * directions[:, 0] @ basis)
                if trial and trial.cost < point.cost + min(curvatures[0] * t**2 / 8, -1e-12 * abs(point.cost)):
                    return trial
        return None


def _norm(v: np.ndarray) -> float:
    if 1e-200 < (square := v.dot(v)) < math.inf:
        return math.sqrt(square)
    largest = abs(v).max()
    v = v / largest  # so that its square fits
    return float(largest) * math.sqrt(v.dot(v))


def _normalised(v: np.ndarray) -> np.ndarray:
    return v / _norm(v)
