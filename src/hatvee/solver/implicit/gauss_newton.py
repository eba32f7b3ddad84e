"""What the adjoint asks of the Gauss-Newton model at a minimum."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from hatvee.errors import GradientError
from hatvee.groups import Array
from hatvee.solver.kkt import NEARLY_DEPENDENT, STIFF, Balance, KKTSolver
from hatvee.solver.linearization import Linearization
from hatvee.solver.outcomes import NearFactor


class GaussNewton(Protocol):
    """The matrix B = Σ w JᵀJ, with the Jacobian A of the active constraints."""

    held: np.ndarray  # the mask of the coordinates of a step that are fixed, or on an active bound
    diagonal: Array  # of B, where the constraints count as springs of a like stiffness
    multipliers: list[Array]  # (N, m) for each group of constraints; empty if none is active

    def solve(self, b: Array) -> Array:
        """The x of B x + Aᵀy = b and A x = 0. It is zero where `held`, and on one coordinate of each free direction."""

    def reactions(self, b: Array) -> list[Array]:
        """That y, in the form of the `multipliers`."""


class SparedGaussNewton:
    """A `GaussNewton` from the solve itself, which is near enough for a preconditioner."""

    def __init__(self, factor: NearFactor, fixed: np.ndarray):
        self._factor = factor
        self.held = fixed
        self.diagonal = factor.diagonal
        self.multipliers: list[np.ndarray] = []

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self._factor.solve(b)

    def reactions(self, b: np.ndarray) -> list[np.ndarray]:
        return []


class SparseGaussNewton:
    """A `GaussNewton` in main memory. It shares the factor of the solution's covariances, unless B has a `shift`."""

    def __init__(self, linearization: Linearization, shift: np.ndarray | None = None):
        active_set = linearization.active_set
        self._constraints = linearization.constraints
        self._factor = linearization._factor
        self._blur = active_set.blur
        self.held = active_set.held
        self.diagonal = self._factor.matrix.diagonal()
        self.multipliers = []
        if shift is not None:
            self._factor = self._factor.matrix.cholesky()
            self._factor.factorize(shift, self.held, freeze=True)
        if active_set.active.any():
            self.diagonal = linearization._matrix(linearization._with_springs(1.0)).diagonal()
            self.multipliers = self._constraints.split(active_set.multipliers)
            self._solver = KKTSolver(self._factor, self._constraints, STIFF * active_set.stiffness)

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self._balance(b).x[:, 0] if self.multipliers else self._factor.solve(b)

    def reactions(self, b: np.ndarray) -> list[np.ndarray]:
        return self._constraints.split(self._balance(b).y[:, 0]) if self.multipliers else []

    def _balance(self, b: np.ndarray) -> Balance:
        if balance := self._solver.solve_exactly(b[:, None], self._blur):
            return balance
        raise GradientError(f"the solution has no gradient: {NEARLY_DEPENDENT}")
