"""Steps within bounds: the least of the linear model over a box, by an active-set method with projected searches.

As in Moré and Toraldo (1991), the coordinates that meet a bound are held, until the model is least on that face of
the box. Only then are those released that the model pulls back inside.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.solver.bounds import Box, Path, caution, is_blocked
from hatvee.solver.interfaces import LinearModel, LinearSolver, Step
from hatvee.solver.krylov import dot
from hatvee.solver.space import Space
from hatvee.solver.system import Point

FACES = 200  # that one step may visit. Each costs a solve.
WORTHWHILE = 0.01  # releasing coordinates goes on while it adds this fraction to the step's decrease
LENGTHS = 4.0 ** -np.arange(6)  # of a projected search


class _Candidate(NamedTuple):
    """A step inside the box, and the damped model there."""

    delta: np.ndarray
    gradient: np.ndarray
    decrease: float


class BoundedSolver:
    """A `LinearSolver` whose steps stay within the bounds of a space. The `inner` one solves on each face."""

    def __init__(self, inner: LinearSolver, space: Space):
        self._inner = inner
        self._space = space
        self.times = inner.times
        self.respond = inner.respond
        self.free_direction = inner.free_direction

    def linearize(self, point: Point) -> LinearModel | None:
        model = self._inner.linearize(point)
        if model is not None:
            self._gradient = model.gradient
            self._diagonal = model.diagonal
            self._room = self._space.room(point.values)
        return model

    def estimate(self, held: np.ndarray, negligible: float) -> Step | None:
        """With coordinates blocked, only `solve` can show that no step is worth more."""
        blocked = is_blocked(0.0, *self._room, self._gradient)
        step = self._inner.estimate(held | blocked, negligible)
        if step is None or (blocked.any() and step.decrease() <= negligible):
            return None
        return step if _is_inside(step.delta, self._room) else None

    def solve(self, shift: np.ndarray | None, held: np.ndarray) -> Step | None:
        if shift is not None:
            shift = shift + caution(self._room, self._gradient, self._diagonal)
        best = _Candidate(np.zeros(len(held)), self._gradient, 0.0)
        blocked = is_blocked(best.delta, *self._room, best.gradient)
        decrease_before_release = 0.0
        for _ in range(FACES):
            step = self._inner.solve(shift, held | blocked)
            if step is None:
                return None
            direction = self._inner.respond(-best.gradient) if best.delta.any() else step.delta
            if not _is_inside(best.delta + direction, self._room):
                best = self._search(best, direction, shift)
                blocked |= is_blocked(best.delta, *self._room, -direction)
                continue
            best = self._candidate(best.delta + direction, shift)
            still_blocked = is_blocked(best.delta, *self._room, best.gradient)
            released = blocked & ~still_blocked & ~held
            if not released.any() or best.decrease - decrease_before_release <= WORTHWHILE * best.decrease:
                break
            blocked = still_blocked
            decrease_before_release = best.decrease
        curvature = dot(best.delta, self.times(best.delta))
        return Step(best.delta, -dot(self._gradient, best.delta), curvature, step is not None and step.certain)

    def _search(self, start: _Candidate, direction: np.ndarray, shift: np.ndarray | None) -> _Candidate:
        """A lower point along a direction that leaves the box, with at least one more coordinate on a bound."""
        path = Path(start.delta, direction, self._room)
        # Up to the first bound, the path is Newton's and surely falls. Beyond that it may.
        first = self._candidate(path.at(path.first_stop), shift)
        further = (self._candidate(path.at(length), shift) for length in LENGTHS if length > path.first_stop)
        return next((candidate for candidate in further if candidate.decrease > first.decrease), first)

    def _candidate(self, delta: np.ndarray, shift: np.ndarray | None) -> _Candidate:
        gradient = self._gradient + self.times(delta)
        if shift is not None:
            gradient += shift * delta
        return _Candidate(delta, gradient, -dot(self._gradient + gradient, delta))


def _is_inside(x: np.ndarray, box: Box) -> bool:
    return bool(((box.lower <= x) & (x <= box.upper)).all())
