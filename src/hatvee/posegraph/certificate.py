"""The certificate of global optimality for the chordal cost, and the Riemannian staircase that leads to it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.posegraph.guess import with_rotations
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import edge, log_error, rotation, translation_size
from hatvee.posegraph.problem import GraphProblem
from hatvee.posegraph.relaxation import Relaxation

GAP = 1e-4  # the part of the cost within which the gap counts as closed
EXACT = 1e-6  # the misfit, in radians and in median lengths of an edge, within which an edge is met
BLURRED = 10  # roundings, within which a gap cannot be told from none
STAIRS = (100, 200, 400, 400, 800, 800, 800, 800)  # the products with Q that each may take
SEARCHES, SEARCH = 3, 100  # how many `other_starts` there are, and the products for each


@dataclass(frozen=True)
class Certificate:
    """A lower bound on the chordal cost of any poses, beside the chordal `cost` of these `poses`.

    It says nothing about another objective. There the `poses` are the best for the chordal cost, not the result's.

    >>> graph = hv.PoseGraph(SO2, objective="chordal")
    >>> graph.add_edges([0, 1, 2], [1, 2, 0], SO2.from_angle([2.0, 2.0, 2.0]))
    >>> proof = graph.solve(certify=True).certificate
    >>> proof.certified, round(proof.cost, 5), round(proof.lower_bound, 5)
    (True, 0.05342, 0.05342)
    """

    certified: bool
    """Whether `poses` are proved to minimise the chordal cost: to one part in 10,000, or by meeting every edge."""
    lower_bound: float
    cost: float
    poses: Any = field(repr=False)
    reason: str = field(repr=False)
    """The outcome, as a sentence."""

    @property
    def gap(self) -> float:
        """The most by which the chordal cost of `poses` can exceed the least possible."""
        return self.cost - self.lower_bound


def check(network: Network, state: State, start: State) -> Certificate:
    """The certificate of just these poses. Those that are fixed must stand to each other as they do at the start."""
    relaxation, X, held = Relaxation(network, start.poses), state.poses, start.poses
    moved = _misfits(network, X[relaxation.stand_in], X, held[relaxation.stand_in].between(held)) > EXACT
    if moved.any():
        i, j = network.ids[[relaxation.stand_in[moved][0], moved.argmax()]]
        raise InputError(f"poses {i} and {j} are fixed, but the given poses have moved one against the other")
    lower = relaxation.bound(rotation(X).as_matrix().mT).lower
    cost = GraphProblem(replace(network, objective="chordal"), state).at_start().cost
    return _judged(network, state, cost, lower, "These poses are not shown to be the best")


def climb(network: Network, state: State) -> tuple[Certificate, bool]:
    """The certificate of the best poses that can be found, and whether the staircase led to them."""
    relaxation, problem = Relaxation(network, state.poses), GraphProblem(replace(network, objective="chordal"), state)
    first = best = problem.solve(state)
    R = rotation(problem.state(best).poses)
    Y, lower, doubt = R.as_matrix().mT, 0.0, "The staircase ended before it had solved the relaxation"
    for products in (*STAIRS, 0):
        bound = relaxation.bound(Y)
        lower = max(lower, bound.lower)
        if _is_closed(best.cost, lower):
            break
        if bound.cost - lower <= BLURRED * bound.rounding and bound.rounding * BLURRED > GAP * best.cost:
            doubt = "The cost is so small beside the stiffest edges that rounding hides the gap"
            break
        if _is_closed(bound.cost, lower):
            doubt = "The relaxation is not tight at the best poses found"
            break
        if not products or (higher := relaxation.escape(Y)) is None:
            break
        Y = relaxation.minimize(higher, products)
        solution = problem.solve(with_rotations(network, state, relaxation.rounded(Y, R)))
        best = solution if solution.cost < (1 - GAP / 100) * best.cost else best
    return _judged(network, problem.state(best), best.cost, lower, doubt), best is not first


def other_starts(network: Network, state: State) -> Iterator[State]:
    """Starts from the relaxation, which weighs translations too. Each goes on from where the one before ended."""
    relaxation, R = Relaxation(network, state.poses), rotation(state.poses)
    Y = relaxation.lifted(R.as_matrix().mT, np.random.default_rng(0))
    for _ in range(SEARCHES):
        Y = relaxation.minimize(Y, SEARCH)
        yield with_rotations(network, state, relaxation.rounded(Y, R))


def _is_closed(cost: float, lower: float) -> bool:
    return cost - lower <= GAP * cost


def _meets_every_edge(network: Network, poses: Any) -> bool:
    """Whether the cost is zero to rounding. Each edge is asked, since one stiff edge would hide the rest in a sum."""
    ((i, j),) = network.nodes
    return bool(_misfits(network, poses[i], poses[j], network.measurements[0].value).max() <= EXACT)


def _misfits(network: Network, Xi: Any, Xj: Any, Z: Any) -> np.ndarray:
    """How far Xi⁻¹ Xj is from Z, in the units of EXACT."""
    misfit = abs(edge(Xi, Xj, Z, log_error))
    if t := translation_size(network.group):
        misfit[:, :t] /= np.median(abs(network.measurements[0].value.translation).max(axis=1)) or 1.0
    return misfit.max(axis=1)


def _judged(network: Network, state: State, cost: float, lower: float, doubt: str) -> Certificate:
    certified, lower = _is_closed(cost, lower) or _meets_every_edge(network, state.poses), min(lower, cost)
    verdict = "Certified as the global minimum of the chordal cost" if certified else f"Not certified. {doubt}"
    reason = f"{verdict}: the chordal cost is {cost:.7g}, and no poses have less than {lower:.7g}."
    return Certificate(certified, lower, cost, state.poses, reason)
