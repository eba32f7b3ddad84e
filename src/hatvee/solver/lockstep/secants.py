"""`Secants`, for each part of one system. A part that has none is given an infinite sᵀy, so that they add nothing."""

from __future__ import annotations

from collections import deque

import numpy as np

from hatvee.solver import secants
from hatvee.solver.partition import Partition


class SecantsByPart:
    """Steps and gradients are those of the whole system. Masks and costs have an entry for each part."""

    def __init__(self, partition: Partition):
        self._partition = partition
        self._pairs: deque[secants.Pair] = deque(maxlen=secants.MEMORY)
        self._slow = np.zeros(partition.count, bool)  # for which parts the last step is a secant
        self._remembered = self._slow  # and for which there are earlier ones
        self._departure: secants.Departure | None = None

    def record(self, departure: secants.Departure, gained: np.ndarray, promised: np.ndarray, cost: np.ndarray) -> None:
        """Note a step, for the parts whose convergence looks slow. The others forget theirs."""
        self._slow = secants.is_late(promised, cost) & (self._remembered | secants.has_missed(gained, promised))
        self._remembered = self._remembered & self._slow
        self._departure = departure
        for k, pair in enumerate(list(self._pairs)):
            self._pairs[k] = pair._replace(sy=np.where(self._partition.spread(self._slow), pair.sy, np.inf))

    def improve(self, gradient: np.ndarray, newton: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
        """A better step than `newton`, if any of the `wanted` parts has something to go by."""
        departure = self._departure
        if departure is None or not (self._slow & wanted).any():
            return None
        spread = self._partition.spread
        y = gradient - departure.gradient
        sy = self._partition.total(departure.taken * y)
        convex = self._slow & (sy > 0)
        self._remembered = self._remembered | convex
        z = departure.newton - newton
        self._pairs.append(secants.Pair(departure.taken, y, z, spread(np.where(convex, sy, np.inf))))
        improved = secants.two_loop_recursion(self._pairs, gradient, newton, self._dot)
        return np.where(spread(self._slow & ~convex), secants.STRETCH * newton, improved)

    def _dot(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._partition.spread(self._partition.total(a * b))
