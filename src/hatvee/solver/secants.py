"""Faster convergence where Gauss-Newton's is only linear: with large residuals, and under a loss.

There H lacks part of the cost's curvature. The changes of the gradient over the last few steps show that
part, and L-BFGS adds it, with H⁻¹ as its first guess. This takes no further solve.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hatvee.solver.interfaces import LinearModel, Step
from hatvee.solver.krylov import dot
from hatvee.solver.stopping import Mask, Numbers

MEMORY = 5  # steps
LATE = 0.1  # secants are worth a try after a step that promised less than this fraction of the cost,
MISS = 0.05  # if it missed its promise by this fraction
STRETCH = 4  # where the cost curves downwards, a step so many times longer gains more


class Departure(NamedTuple):
    """The point that the last step left."""

    gradient: np.ndarray
    newton: np.ndarray  # -H⁻¹g
    taken: np.ndarray


class Pair(NamedTuple):
    s: np.ndarray  # a step that was taken
    y: np.ndarray  # the change of the gradient along it
    z: np.ndarray  # H⁻¹y, from the change of the Gauss-Newton step
    sy: Numbers


class Secants:
    """The last few steps of one solve."""

    def __init__(self) -> None:
        self._pairs: deque[Pair] = deque(maxlen=MEMORY)
        self._departure: Departure | None = None

    def record(self, model: LinearModel, step: Step, taken: np.ndarray, gained: float, promised: float) -> None:
        """Note the move `taken` from the point of this model and step, if convergence looks slow."""
        if is_late(step.decrease(), model.point.cost) and (self._pairs or has_missed(gained, promised)):
            self._departure = Departure(model.gradient, step.delta, taken)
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
                return STRETCH * newton
            self._pairs.append(Pair(departure.taken, y, departure.newton - newton, sy))
        return two_loop_recursion(self._pairs, gradient, newton, dot) if self._pairs else None


# These have no branches, so they serve traced values too.


def is_late(promised: Numbers, cost: Numbers) -> Mask:
    return promised < LATE * np.abs(cost)


def has_missed(gained: Numbers, promised: Numbers) -> Mask:
    return np.abs(gained - promised) > MISS * promised


def two_loop_recursion(
    pairs: Sequence[Pair], gradient: np.ndarray, newton: np.ndarray, dot: Callable[[np.ndarray, np.ndarray], Numbers]
) -> np.ndarray:
    """The step of L-BFGS, from the pairs with the oldest first."""
    q = -gradient
    delta = newton.copy()  # H⁻¹q throughout the first loop
    alphas = []
    for pair in reversed(pairs):
        alpha = dot(pair.s, q) / pair.sy
        q -= alpha * pair.y
        delta -= alpha * pair.z
        alphas.append(alpha)
    for pair, alpha in zip(pairs, reversed(alphas), strict=True):
        beta = dot(pair.y, delta) / pair.sy
        delta += (alpha - beta) * pair.s
    return delta
