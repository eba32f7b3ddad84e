"""The stages of a solve: reject outliers, descend from each promising start, certify, and settle the gauge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hatvee.formats.text import counted
from hatvee.posegraph.certificate import Certificate, climb
from hatvee.posegraph.files import Source
from hatvee.posegraph.gauge import returned_to_start
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import has_chordal
from hatvee.posegraph.problem import GraphProblem
from hatvee.posegraph.result import PoseGraphResult, Setting
from hatvee.posegraph.robust import consistent_edges
from hatvee.posegraph.search import DISTINCT, cheapest_start, first_starts, further_starts
from hatvee.solver import Solution

FAR_ABOVE = 2.0  # a cost is remarked on from this many times the most that the stated noise explains
SETTLED_AFTER = 10  # iterations; before them, the cost of an unfinished descent says little


@dataclass
class Solve:
    """One solve of a network, from the `start` that the user gave. It is `warm` if that is an earlier result."""

    network: Network
    source: Source
    start: State
    warm: bool
    notes: list[str]
    callback: Callable[[PoseGraphResult], object] | None
    options: dict[str, Any]  # of `Problem.solve`
    outliers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    stopped: bool = False  # by the callback

    def run(self, robust: bool, certify: bool) -> PoseGraphResult:
        if certify:
            self.network.chordal_weights()  # refuses before any work is done
        self.problem = GraphProblem(self.network, self.start)
        self.start_cost = self.problem.cost()
        self.setting = Setting(self.network, self.source, self.start, self.start_cost)
        if robust:
            self._reject_outliers()
        solution = self._descend()
        if not self.warm and not self.stopped and solution.converged:
            solution = self._search_further(solution)
        certificate = None
        if certify and not self.stopped:
            solution, certificate = self._certify(solution)
        if not robust:
            self._note_high_cost(solution)
        return self._result(solution, self._settled(solution), certificate)

    def _reject_outliers(self) -> None:
        edges = self.network.measurements[0]
        doubted = int(np.count_nonzero(~edges.trusted))
        kept = consistent_edges(self.network, self.start) if doubted else edges.trusted
        if not kept.all():
            self.outliers = np.sort(edges.positions[~kept])
            self.network = self.network.with_edges(kept)
            self.problem = GraphProblem(self.network, self.start)
            self.start_cost = self.problem.cost()
        self.notes.append(f"Rejected {len(self.outliers):,} of {counted(doubted, 'loop closure')}.")

    def _descend(self) -> Solution:
        """The lowest minimum that the first starts lead to."""
        if self.warm:
            return self._minimize(cheapest_start(self.problem, self.start))
        first, *others = first_starts(self.problem, self.start, self.start_cost)
        best = self._minimize(first)
        for start in others:
            if not self.stopped:
                best = _lower(best, self._minimize(start))
        return best

    def _search_further(self, best: Solution) -> Solution:
        """Where this minimum may be a local one, go on until two starts have led to the same."""
        for start in further_starts(self.problem, self.problem.state(best), best.cost):
            other = self._minimize(start)
            found_again = abs(other.cost - best.cost) <= DISTINCT * best.cost
            best = _lower(best, other)
            if found_again or self.stopped:
                break
        return best

    def _certify(self, solution: Solution) -> tuple[Solution, Certificate]:
        """Poses that the staircase finds are a new start for the objective too."""
        certificate, is_better = climb(self.network, self.problem.state(solution))
        if self.network.objective == "chordal":
            is_better = certificate.cost < (1 - DISTINCT) * solution.cost
        else:
            self.notes.append(
                "The certificate is for the chordal cost and its own best poses. "
                f"It proves nothing about the {self.network.objective} cost."
            )
        if len(self.outliers):
            self.notes.append("The certificate is for the edges that were kept, and not for the choice of them.")
        if is_better:
            solution = _lower(solution, self._minimize(State(certificate.poses, self.start.points)))
        return solution, certificate

    def _note_high_cost(self, solution: Solution) -> None:
        """Under the stated noise, the least cost is χ² with one degree of freedom for each redundant number."""
        if self.network.has_losses or not (solution.converged or solution.iterations >= SETTLED_AFTER):
            return
        expected = max(self.problem.redundancy, 1)
        most_explained = expected + 5 * np.sqrt(2 * expected)  # five standard deviations of χ²
        if solution.cost <= FAR_ABOVE * most_explained:
            return
        note = f"The cost is {solution.cost / expected:,.1f} times what the stated noise predicts. "
        if self.network.measurements[0].trusted.all():
            note += "Either that noise is too small, or a measurement is wrong."
        else:
            note += "Either that noise is too small, or some loop closures are false. "
            note += "--robust (robust=True in Python) rejects those."
        self.notes.append(note)

    def _settled(self, solution: Solution) -> State:
        """The solution's values, with any free rigid motion undone."""
        state = self.problem.state(solution)
        if not has_chordal(self.network.group):
            return state
        moved = returned_to_start(self.network, state, self.start)
        rounding = 1e-9 * solution.cost + 1e-18 * (1 + self.setting.cost)
        if moved is not state and self.problem.cost(moved) <= solution.cost + rounding:
            return moved
        return state

    def _minimize(self, state: State) -> Solution:
        return self.problem.solve(state, callback=self._report if self.callback else None, **self.options)

    def _report(self, solution: Solution) -> bool:
        assert self.callback
        answer = self.callback(self._result(solution, self.problem.state(solution), None))
        self.stopped = answer is True or answer is np.True_
        return self.stopped

    def _result(self, solution: Solution, state: State, certificate: Certificate | None) -> PoseGraphResult:
        return PoseGraphResult(
            cost=solution.cost,
            history=solution.history,
            converged=solution.converged,
            reason=solution.reason,
            outliers=self.outliers,
            certificate=certificate,
            notes=tuple(self.notes),
            _setting=self.setting,
            _network=self.network,
            _state=state,
            _solved=self.problem,
        )


def _lower(first: Solution, second: Solution) -> Solution:
    return second if second.cost < (1 - DISTINCT) * first.cost else first
