"""The adapter from a network to `Problem`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hatvee.groups.affine import Affine
from hatvee.posegraph.network import ENDS, Loss, Measurements, Network, State
from hatvee.posegraph.objectives import straight_step
from hatvee.solver import Linearization, Problem, Solution, Term, Variable
from hatvee.sparse import Structure


class GraphProblem:
    """A network as a `Problem` that starts at `state`. The nodes of the mask `held` are fixed.

    `terms` has one term for each batch of measurements, in their order, and one more for each further loss in a batch.
    """

    def __init__(self, network: Network, state: State, held: np.ndarray | None = None):
        self.network = network
        self._start = state
        retractions: Any = {network.group: straight_step} if issubclass(network.group, Affine) else {}
        self.problem = Problem(retractions)
        self.poses: Variable = self.problem.variable(state.poses, name="poses")
        self.points: Variable | None = None
        if len(state.points):
            self.points = self.problem.variable(state.points, name="landmarks")

        held = network.held if held is None else held
        self.problem.fix(self.poses[held[: len(network.ids)]])
        if self.points is not None:
            self.problem.fix(self.points[held[len(network.ids) :]])

        self.terms: list[Term] = []
        for m, nodes in zip(network.measurements, network.nodes, strict=True):
            self._add_batch(m, nodes)

    def _add_batch(self, m: Measurements, nodes: Sequence[np.ndarray]) -> None:
        weights = None
        if self.network.objective == "chordal":
            weights = self.network.without_losses().chordal_weights()
        if m.loss is None:
            self._add_term(m, nodes, weights, None)
            return
        losses = (None, *self.network.losses)
        for number in np.unique(m.loss):
            rows = np.flatnonzero(m.loss == number)
            own_weights = None if weights is None else weights[rows]
            self._add_term(m.chosen(rows), [end[rows] for end in nodes], own_weights, losses[number])

    def _add_term(
        self, m: Measurements, nodes: Sequence[np.ndarray], chordal_weights: np.ndarray | None, loss: Loss | None
    ) -> None:
        noise: dict[str, Any] = {"information": m.information}
        if chordal_weights is not None:
            noise = {"sigma": (1 / np.sqrt(chordal_weights)).repeat(m.value.point_size, axis=1)}
        residual, data = self.network.residual(m)
        ends = map(self.variables, ENDS[m.kind], nodes)
        self.terms.append(self.problem.add(residual, *ends, *data, loss=loss, **noise))

    def variables(self, role: str, nodes: np.ndarray) -> Variable:
        """The variables of these nodes, which all have one role: "pose" or "landmark"."""
        if role == "landmark" and self.points is not None:
            return self.points[nodes - len(self.network.ids)]
        return self.poses[nodes]

    def values(self, state: State) -> dict[Variable, Any]:
        """A state as `Problem` takes it."""
        if self.points is None:
            return {self.poses: state.poses}
        return {self.poses: state.poses, self.points: state.points}

    def state(self, solution: Solution) -> State:
        points = self._start.points if self.points is None else solution[self.points]
        return State(solution[self.poses], points)

    def solve(self, state: State, **options: Any) -> Solution:
        return self.problem.solve(self.values(state), **options)

    def cost(self, state: State | None = None) -> float:
        """The cost at this state, or else at the start."""
        return self.problem.cost(None if state is None else self.values(state))

    def linearize(self, state: State) -> Linearization:
        return self.problem.linearize(self.values(state))

    @property
    def structure(self) -> Structure:
        """That of the normal equations. A matrix on the same graph can share its analysis."""
        return self.problem.structure

    @property
    def redundancy(self) -> int:
        """How many more numbers are measured than are unknown."""
        measured = sum(len(m.ids) * m.information.shape[-1] for m in self.network.measurements)
        return measured - self.structure.size
