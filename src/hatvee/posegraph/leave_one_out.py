"""How much each edge disagrees with a set of kept edges.

An edge's leave-one-out χ² is the cost that it adds to the optimum of the other kept edges. It is rᵀC⁻¹r, for the
whitened residual r and the covariance C that r has if the edge is true. With Σ = H⁻¹ of the kept edges, C is I - JΣJᵀ
for a kept edge and I + JΣJᵀ for any other. Both are estimated by fitting simulated noise, which takes one
factorisation and one solve for all edges together.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from hatvee.groups import Array
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.problem import GraphProblem
from hatvee.posegraph.search import cheapest_start
from hatvee.runtime import Formula

DRAWS = 16  # of simulated noise, and two more for each degree of freedom
LEAST_VARIANCE = 1e-9  # is added to C, which is zero for an edge that no other can contradict
TOLERANCE = 1e-2  # of each solve; the linear fit then takes one more step


class EdgeTests(NamedTuple):
    """The arrays have one number for each pose-pose edge."""

    chi2: np.ndarray  # the leave-one-out χ²
    variance: np.ndarray  # the mean eigenvalue of C
    log_variance_ratio: np.ndarray  # log det of the covariance of r with the edge left out, over the edge's own
    variance_factor: float  # the cost of all that is kept, over what the stated noise predicts
    state: State  # the optimum of what is kept

    @property
    def testable(self) -> np.ndarray:
        """A mask of the edges that others can contradict."""
        return self.variance > 100 * LEAST_VARIANCE


class EdgeTester:
    """Tests under the log objective, in whose coordinates the drift of a long loop stays nearest to normal.

    Each χ² is off by about a third, over the root of the `effort`.
    """

    def __init__(self, network: Network, start: State, effort: int = 1):
        self.network = network.without_losses().per_radian()
        self.start = start
        self._everything = GraphProblem(self.network, start)  # never factorised
        rng = np.random.default_rng(0)
        draws = effort * (DRAWS + 2 * network.group.dof)
        # For each batch, what is fitted: first the residuals themselves, and then each draw of their noise.
        self._columns = [rng.standard_normal((*m.information.shape[:2], 1 + draws)) for m in network.measurements]

    def test(self, kept: np.ndarray, state: State) -> EdgeTests:
        """Solve with the pose-pose edges of this mask, which must leave each part connected, and test them all."""
        problem = GraphProblem(self.network.with_edges(kept), state)
        solution = problem.solve(cheapest_start(problem, state), tolerance=TOLERANCE)
        state = problem.state(solution)
        variance_factor = solution.cost / problem.redundancy if problem.redundancy > 0 else 0.0

        remainder = self._remainder_of_fit(problem, kept, state)
        simulated = remainder[:, :, 1:]
        dof, draws = simulated.shape[1:]
        C = simulated @ simulated.swapaxes(1, 2) / draws
        chi2, variance, log_det = _statistics(dof)(remainder[:, :, 0], C)
        log_variance_ratio = np.where(kept, -log_det, log_det)  # leaving a kept edge out inverts I - JΣJᵀ
        return EdgeTests(chi2, variance, log_variance_ratio, variance_factor, state)

    def _remainder_of_fit(self, problem: GraphProblem, kept: np.ndarray, state: State) -> np.ndarray:
        """(I - JΣJᵀ) times the columns, at every pose-pose edge. Only what is kept enters the Jᵀ on the right."""
        everything = self._everything.linearize(state)
        edges, *others = [everything.rows(term) for term in self._everything.terms]
        for rows, columns in zip([edges, *others], self._columns, strict=True):
            columns[:, :, 0] = rows.r
        right = edges.picked(kept).transpose_times(self._columns[0][kept])
        for rows, columns in zip(others, self._columns[1:], strict=True):
            right += rows.transpose_times(columns)
        return self._columns[0] - edges.times(problem.linearize(state).solve(right))


@cache
def _statistics(dof: int) -> Formula:
    """From an edge's r and C: its χ², the mean eigenvalue of C, and log det C."""

    def statistics(r: Array, C: Array) -> tuple[Array, Array, Array]:
        variance = np.trace(C) / dof
        chi2, log_det = chi2_and_log_det(r, C, LEAST_VARIANCE + 1e-14 * variance)
        return chi2, variance, log_det

    return Formula(statistics, (dof,), (dof, dof))


def chi2_and_log_det(r: Array, C: Array, added: Array) -> tuple[Array, Array]:
    """rᵀA⁻¹r and log det A, for one A = C + added · I. C is semidefinite, so a pivot below `added` is rounding."""
    chi2 = 0.0
    log_det = 0.0
    for _ in range(len(C)):
        pivot = np.maximum(C[0, 0], 0.0) + added
        chi2 += r[0] ** 2 / pivot
        log_det += np.log(pivot)
        multipliers = C[1:, 0] / pivot
        r = r[1:] - multipliers * r[0]
        C = C[1:, 1:] - np.outer(multipliers, C[1:, 0])
    return chi2, log_det
