"""The certificate of global optimality for the chordal cost, and the Riemannian staircase that leads to it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hatvee import storage
from hatvee.errors import InputError
from hatvee.posegraph.guess import with_rotations
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import edge, log_error, rotation, translation_size
from hatvee.posegraph.problem import GraphProblem
from hatvee.posegraph.relaxation import DualBound, Relaxation

CLOSED_GAP = 1e-4  # the part of the cost within which the gap counts as closed
MET_EDGE = 1e-6  # the misfit, in radians and in median lengths of an edge, within which an edge is met
ROUNDING_FACTOR = 10  # a gap within this many times the rounding error cannot be told from none
STAIR_PRODUCTS = (100, 200, 400, 400, 800, 800, 800, 800)  # the products with Q that each stair may take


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

    def __reduce__(self) -> storage.Record:
        return storage.record(
            "Certificate",
            2,
            certified=self.certified,
            lower_bound=self.lower_bound,
            cost=self.cost,
            poses=self.poses,
            reason=self.reason,
        )


@storage.reader("Certificate", 2)
def _read_certificate(certified: bool, lower_bound: float, cost: float, poses: Any, reason: str) -> Certificate:
    return Certificate(certified, lower_bound, cost, poses, reason)


def check(network: Network, state: State, start: State) -> Certificate:
    """The certificate of just these poses. Those that are fixed must stand to each other as they do at the start."""
    relaxation = Relaxation(network, start.poses)
    stand_in = relaxation.form.stand_in
    fixed_offsets = start.poses[stand_in].between(start.poses)
    moved = _misfits(network, state.poses[stand_in], state.poses, fixed_offsets) > MET_EDGE
    if moved.any():
        i, j = network.ids[[stand_in[moved.argmax()], moved.argmax()]]
        raise InputError(f"poses {i} and {j} are fixed, but the given poses have moved one against the other")
    lower = relaxation.bound(rotation(state.poses).as_matrix().swapaxes(1, 2)).lower
    cost = GraphProblem(replace(network, objective="chordal"), state).cost()
    return _certificate(network, state, cost, lower, "These poses are not shown to be the best")


def climb(network: Network, state: State) -> tuple[Certificate, bool]:
    """The certificate of the best poses that can be found, and whether the staircase led to them."""
    relaxation = Relaxation(network, state.poses)
    problem = GraphProblem(replace(network, objective="chordal"), state)
    first = best = problem.solve(state)
    R = rotation(problem.state(best).poses)
    Y = R.as_matrix().swapaxes(1, 2)
    bound = relaxation.bound(Y)
    lower = bound.lower
    for products in STAIR_PRODUCTS:
        if is_closed(best.cost, lower) or _obstacle(bound, lower, best.cost):
            break
        higher = relaxation.escape(Y)
        if higher is None:
            break
        Y = relaxation.minimize(higher, products)
        solution = problem.solve(with_rotations(network, state, relaxation.rounded(Y, R), problem.structure))
        if solution.cost < (1 - CLOSED_GAP / 100) * best.cost:
            best = solution
        bound = relaxation.bound(Y)
        lower = max(lower, bound.lower)
    obstacle = _obstacle(bound, lower, best.cost) or "The staircase ended before it had solved the relaxation"
    return _certificate(network, problem.state(best), best.cost, lower, obstacle), best is not first


def is_closed(cost: float, lower: float) -> bool:
    """Whether this lower bound proves the cost to be the least."""
    return cost - lower <= CLOSED_GAP * cost


def _obstacle(bound: DualBound, lower: float, best_cost: float) -> str | None:
    """Why no further stair could raise the lower bound, if that is so."""
    blur = ROUNDING_FACTOR * bound.rounding
    if bound.cost - lower <= blur and blur > CLOSED_GAP * best_cost:
        return "The cost is so small beside the stiffest edges that rounding hides the gap"
    if is_closed(bound.cost, lower):
        return "The relaxation is not tight at the best poses found"
    return None


def _meets_every_edge(network: Network, poses: Any) -> bool:
    """Whether the cost is zero to rounding. Each edge is asked, since one stiff edge would hide the rest in a sum."""
    i, j = network.nodes[0]
    return bool(_misfits(network, poses[i], poses[j], network.measurements[0].value).max() <= MET_EDGE)


def _misfits(network: Network, Xi: Any, Xj: Any, Z: Any) -> np.ndarray:
    """How far Xi⁻¹ Xj is from Z, in radians or in median lengths of an edge."""
    misfit = abs(edge(Xi, Xj, Z, log_error))
    t = translation_size(network.group)
    if t:
        lengths = abs(network.measurements[0].value.translation).max(axis=1)
        misfit[:, :t] /= np.median(lengths) or 1.0
    return misfit.max(axis=1)


def _certificate(network: Network, state: State, cost: float, lower: float, obstacle: str) -> Certificate:
    """The `obstacle` is the reason to give if the gap is open."""
    certified = is_closed(cost, lower) or _meets_every_edge(network, state.poses)
    lower = min(lower, cost)
    verdict = "Certified as the global minimum of the chordal cost" if certified else f"Not certified. {obstacle}"
    reason = f"{verdict}: the chordal cost is {cost:.7g}, and no poses have less than {lower:.7g}."
    return Certificate(certified, lower, cost, state.poses, reason)
