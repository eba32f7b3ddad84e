"""Faster convergence where Gauss-Newton's is only linear: with large residuals, and under a loss.

There H lacks part of the cost's curvature. The changes of the gradient over the last few steps show that
part, and L-BFGS adds it, with H⁻¹ as its first guess. This takes no further solve.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from hatvee.solver.interfaces import LinearModel, Step
from hatvee.solver.krylov import dot

MEMORY = 5  # steps
LATE = 0.1  # secants are worth a try after a step that promised less than this fraction of the cost,
MISS = 0.05  # if it missed its promise by this fraction


class _Departure(NamedTuple):
    """The point that the last step left."""

    gradient: np.ndarray
    newton: np.ndarray  # -H⁻¹g
    taken: np.ndarray


class _Pair(NamedTuple):
    s: np.ndarray  # a step that was taken
    y: np.ndarray  # the change of the gradient along it
    z: np.ndarray  # H⁻¹y, from the change of the Gauss-Newton step
    sy: float


class Secants:
    """The last few steps of one solve."""

    def __init__(self) -> None:
        self._pairs: deque[_Pair] = deque(maxlen=MEMORY)
        self._departure: _Departure | None = None

    def record(self, model: LinearModel, step: Step, taken: np.ndarray, gained: float, promised: float) -> None:
        """Note the move `taken` from the point of this model and step, if convergence looks slow."""
        missed = abs(gained - promised) > MISS * promised
        if step.decrease() < LATE * abs(model.point.cost) and (self._pairs or missed):
            self._departure = _Departure(model.gradient, step.delta, taken)
        else:
            self.forget()

    def forget(self) -> None:
        self._pairs.clear()
        self._departure = None

    def improve(self, gradient: np.ndarray, newton: np.ndarray) -> np.ndarray | None:
        """A better step than `newton` = -H⁻¹g, if there is anything to go by."""
        departure = self._departure
        self._departure = None
        if departure:
            y = gradient - departure.gradient
            sy = dot(departure.taken, y)
            if not sy > 0:
                return 4 * newton  # the cost curves downwards, so a longer step gains more
            self._pairs.append(_Pair(departure.taken, y, departure.newton - newton, sy))
        return self._two_loop_recursion(gradient, newton) if self._pairs else None

    def _two_loop_recursion(self, gradient: np.ndarray, newton: np.ndarray) -> np.ndarray:
        q = -gradient
        delta = newton.copy()  # H⁻¹q throughout the first loop
        alphas = []
        for pair in reversed(self._pairs):
            alpha = dot(pair.s, q) / pair.sy
            q -= alpha * pair.y
            delta -= alpha * pair.z
            alphas.append(alpha)
        for pair, alpha in zip(self._pairs, reversed(alphas), strict=True):
            beta = dot(pair.y, delta) / pair.sy
            delta += (alpha - beta) * pair.s
        return delta
