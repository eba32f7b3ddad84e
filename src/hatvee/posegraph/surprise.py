"""How much each edge disagrees with a set of kept edges.

An edge's *surprise* is the cost that it adds to the optimum of the other kept edges: rᵀC⁻¹r, for its whitened residual
r and the covariance C that r has if the edge is true. For a kept edge C is I - JΣJᵀ, and for any other I + JΣJᵀ. Both
are estimated by fitting simulated noise, which takes one factorisation and one solve for all edges together.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hatvee.formats.information import diagonal_blocks, to_g2o_units
from hatvee.posegraph.guess import guesses
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import translation_size
from hatvee.posegraph.problem import GraphProblem
from hatvee.sparse import Structure

DRAWS = 16  # of simulated noise, and two more for each degree of freedom
UNTESTED = 1e-9  # a variance of r below this means that no other edge has a say
ROUGH = 1e-2  # the tolerance of each solve; the fit takes one more step


class Test(NamedTuple):
    """The first three have one number for each pose-pose edge."""

    surprise: np.ndarray
    vagueness: np.ndarray  # log det of the covariance that r would have if the edge were left out: C⁻¹ or C
    variance: np.ndarray  # the mean eigenvalue of C
    misfit: float  # the cost of all that is kept, for each redundant number
    poses: Any


class Tester:
    """It uses the log objective, in whose coordinates the drift of a long loop stays nearest to normal."""

    def __init__(self, network: Network, start: State):
        measurements = [m._replace(information=_per_radian(network, m.information)) for m in network.measurements]
        self.network, self._state = replace(network, objective="log", measurements=measurements), start
        self._everything = GraphProblem(self.network, start)
        rng, draws = np.random.default_rng(0), DRAWS + 2 * network.group.dof
        self._noise = [rng.standard_normal((*m.information.shape[:2], 1 + draws)) for m in measurements]

    def test(self, kept: np.ndarray) -> Test:
        """Solve with the pose-pose edges of this mask, which must leave each part connected, and test them all."""
        network = self.network.with_edges(kept)
        problem = GraphProblem(network, self._state)
        structure = problem.problem.structure
        start = problem.lowest([self._state, *guesses(network, self._state)])
        self._state = problem.state(problem.solve(start, tolerance=ROUGH))
        left, misfit = self._fit(structure, kept)
        r, simulated = left[:, :, :1], left[:, :, 1:]
        dof, draws = simulated.shape[1:]
        C = simulated @ simulated.mT / draws
        variance = np.einsum("nii->n", C) / dof
        C += (UNTESTED + 1e-14 * variance)[:, None, None] * np.eye(dof)
        surprise = (r * np.linalg.solve(C, r)).sum(axis=(1, 2))
        vagueness = np.where(kept, -1, 1) * np.linalg.slogdet(C)[1]
        return Test(surprise, vagueness, variance, misfit, self._state.poses)

    def _fit(self, structure: Structure, kept: np.ndarray) -> tuple[np.ndarray, float]:
        """What the kept measurements' linear fit leaves of each edge's residual, and of each draw of its noise."""
        here, H, dof = self._everything.at(self._state), structure.matrix(), self.network.group.dof
        steps = np.zeros((structure.size + 1, self._noise[0].shape[2]))  # the last for what is held
        cost, redundancy, linear = 0.0, -structure.size, []
        for group, (term, nodes) in enumerate(zip(self._everything.terms, self.network.nodes, strict=True)):
            (r, J), noise, used = here.linearized(term), self._noise[group], slice(None) if group else kept
            widths, noise[:, :, 0] = [dof, J.shape[2] - dof][: len(nodes)], r
            index = structure.coordinates(self.network.blocks[np.column_stack(nodes)], structure.slots(group, widths))
            linear.append((J, index))
            r, J, flat = r[used], J[used], index[used][:, :, None] * steps.shape[1] + np.arange(steps.shape[1])
            H.add_rows(group, widths, J, r)
            np.add.at(steps.ravel(), flat.ravel(), (J.mT @ noise[used]).ravel())
            cost, redundancy = cost + (r**2).sum(), redundancy + r.size
        factor = H.cholesky()
        factor.factorize(freeze=True)
        steps[:-1], steps[-1] = factor.solve(steps[:-1]), 0.0
        J, index = linear[0]
        return self._noise[0] - J @ steps.take(index, axis=0), cost / redundancy if redundancy > 0 else 0.0


def _per_radian(network: Network, W: np.ndarray) -> np.ndarray:
    if network.objective == "chordal":  # which does not read the other terms, so they may be indefinite
        return diagonal_blocks(W, translation_size(network.group))
    return W / to_g2o_units(np.ones((6, 6))) if network.objective == "g2o" and W.shape[-1] == 6 else W
