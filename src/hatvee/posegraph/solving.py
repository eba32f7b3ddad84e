"""The stages of a solve: reject outliers, descend from the better start, certify, and settle the gauge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hatvee.formats.text import counted
from hatvee.posegraph.certificate import Certificate, climb, other_starts
from hatvee.posegraph.files import Source
from hatvee.posegraph.gauge import returned_to_start
from hatvee.posegraph.guess import guesses
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import chordal_weights, has_chordal, loop_error
from hatvee.posegraph.problem import GraphProblem
from hatvee.posegraph.result import PoseGraphResult, Setting
from hatvee.posegraph.robust import consistent_edges
from hatvee.solver import Solution

DISTINCT = 1e-6  # the part by which a second minimum must be lower to replace the first
AMBIGUOUS = 0.25  # rad; where the average loop misses by more, the longest may be closed the wrong way round


@dataclass
class Solve:
    """One solve of a network, from the `start` that the user gave. It is `warm` if that is an earlier result."""

    network: Network
    source: Source
    start: State
    warm: bool
    notes: list[str]
    callback: Callable[[PoseGraphResult], Any] | None
    options: dict[str, Any]  # of `Problem.solve`
    outliers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    stopped: bool = False

    def run(self, robust: bool, certify: bool) -> PoseGraphResult:
        if certify:
            self.network.chordal_weights()  # refuses before any work is done
        self.problem = GraphProblem(self.network, self.start)
        self.setting = Setting(self.network, self.source, self.start, self.problem.at_start().cost)
        if robust:
            self._reject_outliers()
        solution, certificate = self._descend(), None
        if not self.stopped and self._is_ambiguous(solution):
            solution = self._search(solution)
        if certify and not self.stopped:
            solution, certificate = self._certify(solution)
        return self._result(solution, self._settled(solution), certificate)

    def _reject_outliers(self) -> None:
        edges = self.network.measurements[0]
        if not edges.trusted.all() and not (kept := consistent_edges(self.network, self.start)).all():
            self.network, self.outliers = self.network.with_edges(kept), np.sort(edges.positions[~kept])
            self.problem = GraphProblem(self.network, self.start)
        doubted = counted(int((~edges.trusted).sum()), "loop closure")
        self.notes.append(f"Rejected {len(self.outliers):,} of {doubted}.")

    def _descend(self) -> Solution:
        """From the chordal guess, and from the start if that costs less. Unless warm, it may be a local minimum."""
        _ = self.problem.problem.structure  # made first, so that the guess shares its analysis
        found = guesses(self.network, self.start)
        if self.warm or not found:
            return self._minimize(self.problem.lowest([self.start, *found]))
        cost = self.problem.at_start().cost if len(self.outliers) else self.setting.cost
        solution = self._minimize(self.problem.lowest(found))
        if cost * (1 - DISTINCT) <= solution.history[0] and not self.stopped:
            return _lower(self._minimize(self.start), solution)
        return solution

    def _is_ambiguous(self, solution: Solution) -> bool:
        """Whether rotations are so noisy that the guess, which does not consult the translations, may have misled."""
        network, (edges, *others) = self.network, self.network.measurements
        if others or edges.kind != "edge" or not has_chordal(network.group) or self.warm or not solution.converged:
            return False
        poses, (i, j) = self.problem.state(solution).poses, network.nodes[0]
        error = loop_error(poses, i, j, edges.value, loops=len(i) - network.size + network.parts)
        return error > AMBIGUOUS and bool(chordal_weights(network.group, edges.information).all())

    def _search(self, solution: Solution) -> Solution:
        for start in other_starts(self.network, self.problem.state(solution)):
            before, solution = solution.cost, _lower(solution, other := self._minimize(start))
            if self.stopped or abs(other.cost - before) <= DISTINCT * before:  # two ways have led to one minimum
                break
        return solution

    def _certify(self, solution: Solution) -> tuple[Solution, Certificate]:
        """Poses that the staircase finds are a new start for the objective too."""
        certificate, better = climb(self.network, self.problem.state(solution))
        if self.network.objective == "chordal":
            better = certificate.cost < (1 - DISTINCT) * solution.cost
        else:
            self.notes.append(
                "The certificate is for the chordal cost and its own best poses. "
                f"It proves nothing about the {self.network.objective} cost."
            )
        if len(self.outliers):
            self.notes.append("The certificate is for the edges that were kept, and not for the choice of them.")
        if better:
            solution = _lower(solution, self._minimize(State(certificate.poses, self.start.points)))
        return solution, certificate

    def _settled(self, solution: Solution) -> State:
        state = self.problem.state(solution)
        moved = returned_to_start(self.network, state, self.start) if has_chordal(self.network.group) else state
        if moved is state or self.problem.at(moved).cost > solution.cost * (1 + 1e-9) + 1e-18 * (1 + self.setting.cost):
            return state
        return moved

    def _minimize(self, state: State) -> Solution:
        return self.problem.solve(state, callback=self.callback and self._report, **self.options)

    def _report(self, solution: Solution) -> bool:
        answer = self.callback and self.callback(self._result(solution, self.problem.state(solution), None))
        self.stopped = answer is True or answer is np.True_
        return self.stopped

    def _result(self, solution: Solution, state: State, certificate: Certificate | None) -> PoseGraphResult:
        outcome = solution.cost, solution.history, solution.converged, solution.reason
        found = self.outliers, certificate, tuple(self.notes)
        return PoseGraphResult(*outcome, *found, self.setting, self.network, state)


def _lower(first: Solution, second: Solution) -> Solution:
    return second if second.cost < (1 - DISTINCT) * first.cost else first
