"""The direct linear solver: a Cholesky factor of H, with as few factorisations as will do."""

from __future__ import annotations

import math

import numpy as np

from hatvee.solver.interfaces import LinearModel, Step
from hatvee.solver.krylov import ConjugateGradients, dot
from hatvee.solver.system import Point, System
from hatvee.sparse import DENSE_LIMIT

FEW_FREE = 32  # up to so many free directions are given a basis
SPRING = 1e-8  # more are found by holding every variable with this fraction of its own stiffness
REUSE_ITERATIONS = 5  # of conjugate gradients, which together cost less than a factorisation
REUSE_ERROR = 1e-3  # the fraction of the promised decrease that they may miss
REUSE_MARGIN = 0.03  # an estimate that is this fraction of a negligible decrease is not refined


class DirectSolver:
    """A `LinearSolver` that factorises H."""

    def __init__(self, system: System):
        self._system = system
        self._H = system.structure.matrix()
        self._diagonal: np.ndarray  # of H, from the first `linearize`
        self._factor = self._H.cholesky()
        self._held = system.space.fixed  # in the factor
        self._damped = True  # whether the factor is
        self._may_be_singular = True  # until a factorisation shows otherwise
        self._reusable = False

    def linearize(self, point: Point) -> LinearModel | None:
        self._system.linearize(point, self._H)
        self._diagonal = self._H.diagonal()
        if not math.isfinite(self._diagonal.sum() + self._H.gradient.sum()):
            return None
        return LinearModel(point, self._H.gradient, self._diagonal)

    def solve(self, shift: np.ndarray | None, held: np.ndarray) -> Step | None:
        if not self._factorize(shift, held | (self._diagonal == 0)):
            return None
        delta = self._factor.solve(-self._H.gradient)
        slope = -dot(self._H.gradient, delta)
        curvature = slope if shift is None else slope - dot(shift * delta, delta)
        if not math.isfinite(slope + curvature):
            return None
        return Step(self._without_free_part(delta), slope, curvature)

    def estimate(self, held: np.ndarray, negligible: float) -> Step | None:
        """Conjugate gradients, preconditioned by the factor of an earlier H. None if they are slow."""
        if not self._reusable or (self._held != (held | (self._diagonal == 0))).any():
            return None
        iteration = ConjugateGradients(self._H.__matmul__, self._factor.solve, -self._H.gradient)
        for count in range(1, REUSE_ITERATIONS + 1):
            if not (iteration.advance() and 0.2 < iteration.length < 5):  # the old factor has the wrong stiffness
                return None
            # An error far below a negligible decrease is harmless, unless the verdict hangs on it.
            harmless = REUSE_MARGIN * min(negligible, abs(negligible - iteration.decrease))
            enough = max(REUSE_ERROR * iteration.first_error, harmless)
            if iteration.decrease < REUSE_MARGIN * negligible or iteration.error <= enough:
                return Step(iteration.x, iteration.decrease, iteration.decrease)
            on_schedule = REUSE_ERROR ** (count / (REUSE_ITERATIONS + 2))
            if iteration.error > on_schedule * iteration.first_error:
                return None
        return None

    def times(self, v: np.ndarray) -> np.ndarray:
        return self._H @ v

    def respond(self, force: np.ndarray) -> np.ndarray:
        return self._without_free_part(self._factor.solve(force))

    def free_direction(self, force: np.ndarray) -> np.ndarray | None:
        frozen = self._factor.frozen
        if not len(frozen):
            return None
        unbalanced = force - self._H @ self._factor.solve(force)
        return self._factor.follow(unbalanced[frozen] / self._diagonal[frozen])

    def _factorize(self, shift: np.ndarray | None, held: np.ndarray) -> bool:
        """Looking for free directions costs extra, so it stops once there are none."""
        self._held = held
        self._damped = shift is not None
        self._reusable = False
        added = 0.0 if shift is None else shift
        expect_regular = self._damped or not self._may_be_singular
        if not (expect_regular and self._factor.factorize(added, held)):
            if not self._factor.factorize(added, held, freeze=True):
                return False
            self._may_be_singular = self._damped or len(self._factor.frozen) > 0
        self._reusable = not (self._damped or self._may_be_singular) and len(held) > DENSE_LIMIT
        return True

    def _without_free_part(self, delta: np.ndarray) -> np.ndarray:
        """The step that leaves the free directions as they started."""
        if self._damped or not len(self._factor.frozen) or not np.isfinite(delta).all():
            return delta
        return delta - self._free_part(delta)

    def _free_part(self, delta: np.ndarray) -> np.ndarray:
        """The projection of a step on the free directions."""
        factor = self._factor
        if len(factor.frozen) <= FEW_FREE:
            basis = np.ascontiguousarray(factor.null_space().T)
            basis /= np.sqrt(np.einsum("ik,ik->i", basis, basis))[:, None]
            gram = np.einsum("ik,jk", basis, basis)
            amounts = np.linalg.lstsq(gram, np.einsum("ik,k", basis, delta), rcond=None)[0]
            return np.einsum("i,ik", amounts, basis)
        # Weak springs that pull towards the step move the variables along the free directions alone.
        pattern = self._H.pattern
        stiffest = np.maximum.reduceat(self._diagonal, pattern.offsets[:-1])
        springs = SPRING * stiffest.repeat(pattern.sizes)
        sprung = self._H.cholesky()
        if not sprung.factorize(springs, self._held):
            return np.zeros_like(delta)
        return factor.follow(sprung.solve(springs * delta)[factor.frozen])
