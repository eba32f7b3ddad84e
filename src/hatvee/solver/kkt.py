"""Linear equations under constraints: B x + Aᵀy = b and A x = t, over the active entries.

B is semidefinite and the rows of A may depend on each other, so the Karush-Kuhn-Tucker matrix has no Cholesky factor.
But B + AᵀSA has one, where S holds a stiff spring for each active entry. The method of multipliers then removes what
the springs give. It creeps where the rows of A nearly depend on each other, as a long chain of differences does, and
there conjugate gradients on y take over.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.solver.constraints import LinearConstraints
from hatvee.solver.krylov import ConjugateGradients
from hatvee.solver.space import Space
from hatvee.sparse import Cholesky, Structure

STIFF = 1e7  # a spring, as a multiple of its entry's own stiffness. It leaves B nine digits.
REFINEMENTS = 30  # at most
SETTLED = 1e-13  # they end once no spring's energy exceeds the square of this fraction of the first
# The springs' stretch, as a fraction of the terms that it is the sum of:
SLACK = 1e-9  # below this it may come from rows that depend on each other only on the constraints,
BLURRED = 100  # as it may below so many times the relative error of a row,
TAUT = 1e-13  # and conjugate gradients take it to this
MOST_ITERATIONS = 2000
NO_SLOPE = 1e-13  # below this fraction of the steepest in its row, an entry's slope is rounding
SOFTEST = 1e-4  # no coordinate of the metric is softer than this fraction of the typical one in its part


def metric(diagonal: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """The diagonal of H, made positive, given the part of each coordinate. It measures steps whatever their units."""
    seen = diagonal > 0
    counts = np.bincount(parts, seen)
    typical = np.exp(np.bincount(parts, np.log(np.where(seen, diagonal, 1.0))) / np.maximum(counts, 1))[parts]
    return np.where(seen, np.maximum(diagonal, SOFTEST * typical), typical)


def own_stiffness(constraints: LinearConstraints, metric: np.ndarray, held: np.ndarray) -> np.ndarray:
    """For each entry, the square of the shortest step that changes it by 1. It is 0 if no step changes it.

    That includes an entry that moves only by rounding, as one across the plane of a planar mechanism does.
    """
    compliance = constraints.absolute_times(~held / metric, power=2)
    has_slope = compliance > np.maximum(NO_SLOPE**2 * constraints.largest_in_row(compliance), 1e-290)
    return np.divide(1.0, compliance, out=np.zeros_like(compliance), where=has_slope)


NEARLY_DEPENDENT = (
    "the active constraints depend on each other too nearly to be solved for. Write a long chain of higher differences "
    "as first differences, with further variables"
)


class Balance(NamedTuple):
    """A solution of the equations. Each array has a column for each right-hand side."""

    x: np.ndarray
    y: np.ndarray  # the reactions; zero for entries that are not active


class KKTSolver:
    """Solves the equations with a `factor` of B + AᵀSA, for S = diag(`springs`)."""

    def __init__(self, factor: Cholesky, constraints: LinearConstraints, springs: np.ndarray):
        self._factor = factor
        self._constraints = constraints
        self._springs = springs[:, None]

    @classmethod
    def of_metric(
        cls, space: Space, constraints: LinearConstraints, active: np.ndarray, metric: np.ndarray, held: np.ndarray
    ) -> KKTSolver | None:
        """The solver for B = diag(metric), which gives shortest steps. None if A is not finite."""
        springs = STIFF * active * own_stiffness(constraints, metric, held)
        groups = constraints.springs(springs)
        matrix = Structure(space.sizes, [rows.cliques for rows in groups]).matrix()
        for group, rows in enumerate(groups):
            matrix.add_rows(group, rows.widths, rows.J, rows.r)
        factor = matrix.cholesky()
        return cls(factor, constraints, springs) if factor.factorize(metric, held) else None

    def solve(self, b: np.ndarray, t: np.ndarray | float = 0.0) -> Balance:
        """For b of shape (size, k) and t of shape (entries, k). If no x meets t, this one comes nearest."""
        A = self._constraints
        y = np.zeros((len(self._springs), b.shape[1]))
        energies: list[float] = []
        while True:
            x = self._factor.solve(b - A.transpose_times(y - self._springs * t))
            stretch = A.times(x) - t
            y += self._springs * stretch
            energies.append(float(np.sum(self._springs * stretch**2)))
            falling = len(energies) == 1 or SETTLED**2 * energies[0] < energies[-1] < 0.9 * energies[-2]
            if not falling or len(energies) > REFINEMENTS:
                return Balance(x, y)

    def solve_exactly(self, b: np.ndarray, blur: np.ndarray | float) -> Balance | None:
        """For t = 0, which some x always meets. None if the rows of A are too nearly dependent to find that.

        `blur` is the relative error of each row.
        """
        allowed = np.maximum(SLACK, BLURRED * blur)
        x, y = self.solve(b)
        slack = self._slack_columns(x, y, allowed)
        if not slack:
            return Balance(x, y)
        for k in slack:
            y[:, [k]] += self._missing_reactions(b[:, [k]], y[:, [k]])
        x = self._factor.solve(b - self._constraints.transpose_times(y))
        y += self._springs * self._constraints.times(x)
        return None if self._slack_columns(x, y, allowed) else Balance(x, y)

    def _missing_reactions(self, b: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The change of y that takes the stretch out of all springs."""
        A = self._constraints

        def stretch_under(reactions: np.ndarray) -> np.ndarray:
            return A.times(self._factor.solve(A.transpose_times(reactions)))

        x = self._factor.solve(b - A.transpose_times(y))
        enough = self._energy_of_terms(x[:, 0], y[:, 0], TAUT)
        iteration = ConjugateGradients(stretch_under, lambda stretch: self._springs * stretch, A.times(x))
        for _ in range(MOST_ITERATIONS):
            if iteration.error <= enough or not iteration.advance():
                break
        return iteration.x

    def _slack_columns(self, x: np.ndarray, y: np.ndarray, allowed: np.ndarray | float) -> list[int]:
        energies = np.sum(self._springs * self._constraints.times(x) ** 2, axis=0)
        return [k for k, own in enumerate(energies) if own > self._energy_of_terms(x[:, k], y[:, k], allowed)]

    def _energy_of_terms(self, x: np.ndarray, y: np.ndarray, fraction: np.ndarray | float) -> float:
        """That of springs stretched by this fraction of the terms of A x, and of what the reactions alone would do."""
        springs = self._springs[:, 0]
        under_reactions = np.divide(abs(y), springs, out=np.zeros_like(y), where=springs > 0)
        stretch = fraction * (self._constraints.absolute_times(abs(x)) + under_reactions)
        return float(np.sum(springs * stretch**2, where=springs > 0))
