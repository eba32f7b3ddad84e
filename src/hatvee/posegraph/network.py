"""A graph as a solve sees it: numbered nodes, measurements between them, its parts and its gauge.

The poses are nodes 0 to n - 1 in the order of their ids, and the landmarks follow them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.groups import Group
from hatvee.groups.affine import Affine
from hatvee.lazy import lazy
from hatvee.posegraph import objectives
from hatvee.posegraph.forest import lowest_in_part
from hatvee.posegraph.ids import places
from hatvee.solver import Problem, Solution, Term


class Measurements(NamedTuple):
    """N measurements of one kind. Each field after the first has one item for each."""

    kind: Literal["edge", "prior", "position", "sighting"]  # the name of its residual
    ids: np.ndarray  # (N, 1) or (N, 2): a pose, and then the other pose or the landmark
    value: Any  # elements or vectors
    offset: Any  # the sensor's pose on the body, for priors and sightings; otherwise None
    information: np.ndarray  # in the objective's units
    positions: np.ndarray  # among all the graph's measurements
    trusted: np.ndarray

    def chosen(self, rows: np.ndarray) -> Measurements:
        return Measurements(self.kind, *(None if field is None else field[rows] for field in self[1:]))  # type: ignore[arg-type]


def joined(batches: Sequence[Measurements]) -> list[Measurements]:
    """One batch for each kind that occurs, edges first."""
    kinds = [[m for m in batches if m.kind == kind] for kind in ("edge", "sighting", "prior", "position")]
    return [same[0] if len(same) == 1 else _joined(same) for same in kinds if same]


def _joined(same: Sequence[Measurements]) -> Measurements:
    whole = Measurements(same[0].kind, *map(join, list(zip(*same, strict=True))[1:]))
    return whole._replace(information=unrepeated(whole.information))


def join(fields: Sequence[Any]) -> Any:
    first = fields[0]
    if first is None or len(fields) == 1:
        return first
    return first.concatenate(fields) if isinstance(first, Group) else np.concatenate(fields)


def unrepeated(information: np.ndarray) -> np.ndarray:
    """The same matrices. If all are equal, one is kept and broadcast, which saves time and memory in a solve."""
    if len(information) and (information[-1] == information[0]).all() and (information == information[0]).all():
        return np.broadcast_to(information[0].copy(), information.shape)
    return information


class State(NamedTuple):
    """A value for each node."""

    poses: Any
    points: np.ndarray


@dataclass(frozen=True, eq=False)
class Network:
    """Nothing in it changes, so a result can keep it."""

    group: type[Group]
    objective: str
    ids: np.ndarray
    point_ids: np.ndarray
    fixed: np.ndarray  # a mask of the nodes
    measurements: list[Measurements]

    @property
    def size(self) -> int:
        return len(self.fixed)

    @lazy
    def nodes(self) -> list[tuple[np.ndarray, ...]]:
        """For each batch of measurements, the nodes that its columns of ids name."""

        def named(m: Measurements, column: int) -> np.ndarray:
            if m.kind == "sighting" and column:
                return len(self.ids) + places(m.ids[:, column], self.point_ids)
            return places(m.ids[:, column], self.ids)

        return [tuple(named(m, column) for column in range(m.ids.shape[1])) for m in self.measurements]

    @lazy
    def part(self) -> np.ndarray:
        """For each node, the lowest in its connected part."""
        pairs = [nodes for nodes in self.nodes if len(nodes) == 2] or [(np.empty(0, np.int64),) * 2]
        return lowest_in_part(self.size, *map(join, zip(*pairs, strict=True)))

    @lazy
    def parts(self) -> int:
        return int(np.count_nonzero(self.part == np.arange(self.size)))

    @lazy
    def held(self) -> np.ndarray:
        """The fixed nodes, and the lowest of each part that has neither one of them nor a prior."""
        lowest = self.part == np.arange(self.size)
        for nodes in self.fixed, *(nodes[0] for nodes in self.nodes if len(nodes) == 1):
            lowest[self.part[nodes]] = False
        return lowest | self.fixed

    @lazy
    def moving(self) -> np.ndarray:
        return (~self.held).nonzero()[0]

    @lazy
    def blocks(self) -> np.ndarray:
        """Each node's number among those that move, or -1. One more -1 follows, for the world that priors refer to."""
        blocks = np.full(self.size + 1, -1)
        blocks[self.moving] = np.arange(len(self.moving))
        return blocks

    def with_edges(self, mask: np.ndarray) -> Network:
        """The network with only these of its pose-pose edges."""
        return replace(self, measurements=[self.measurements[0].chosen(np.flatnonzero(mask)), *self.measurements[1:]])

    def residual(self, m: Measurements) -> tuple[Any, tuple[Any, ...]]:
        """The residual function of these measurements, and its arguments after the variables."""
        error = objectives.ERRORS[self.objective]
        data = (m.value,) if m.offset is None else (m.value, m.offset)
        return getattr(objectives, m.kind), (*data, error) if m.kind in ("edge", "prior") else data

    def chordal_weights(self) -> np.ndarray:
        """κ and τ of each edge. Raises where the chordal cost is not defined."""
        if not objectives.has_chordal(self.group):
            raise InputError(f"the chordal cost and its certificate are for SO(n) and SE(n), not for {self.group}")
        for m in self.measurements:
            if m.kind != "edge":
                raise InputError(
                    "the chordal cost and its certificate are defined only for edges between poses, but edge "
                    f"{m.positions[0]} is a {'landmark sighting' if m.kind == 'sighting' else 'prior'} "
                    f"of pose {m.ids[0, 0]}"
                )
        (edges,) = self.measurements
        weights = objectives.chordal_weights(self.group, edges.information)
        if not weights.all():
            rows = np.flatnonzero(~weights.all(axis=1))
            raise InputError(
                "the chordal cost and its certificate need invertible translation and rotation blocks of information; "
                f"{len(rows):,} of the edges lack them, first edge {edges.positions[rows[0]]} "
                f"from pose {edges.ids[rows[0], 0]} to pose {edges.ids[rows[0], 1]}"
            )
        return weights


class GraphProblem:
    """A network as a `Problem`, with one term for each batch of measurements."""

    def __init__(self, network: Network, state: State):
        retractions: Any = {network.group: objectives.straight_step} if issubclass(network.group, Affine) else {}
        self.problem = problem = Problem(retractions)
        n, self._no_points = len(network.ids), state.points[:0]
        self.poses = problem.variable(state.poses, name="poses")
        self.points = problem.variable(state.points, name="landmarks") if len(state.points) else None
        problem.fix(self.poses[network.held[:n]])
        if self.points:
            problem.fix(self.points[network.held[n:]])
        self.terms: list[Term] = []
        weights = network.chordal_weights() if network.objective == "chordal" else None
        for m, (i, *others) in zip(network.measurements, network.nodes, strict=True):
            ends = [self.points[j - n] if self.points and m.kind == "sighting" else self.poses[j] for j in others]
            noise: dict[str, Any] = {"information": m.information}
            if weights is not None:
                noise = {"sigma": (1 / np.sqrt(weights)).repeat(m.value.point_size, axis=1)}
            residual, data = network.residual(m)
            self.terms.append(problem.add(residual, self.poses[i], *ends, *data, **noise))

    def solve(self, state: State, **options: Any) -> Solution:
        initial = {self.poses: state.poses} | ({self.points: state.points} if self.points else {})
        return self.problem.solve(initial, **options)

    def at_start(self) -> Solution:
        """The cost, residuals and covariances at the state that this was made with."""
        return self.problem.solve(max_iterations=0)

    def at(self, state: State) -> Solution:
        return self.solve(state, max_iterations=0)

    def lowest(self, states: Sequence[State]) -> State:
        """The first of those that cost least."""
        return states[0] if len(states) == 1 else min(states, key=lambda state: self.at(state).cost)

    def state(self, solution: Solution) -> State:
        return State(solution[self.poses], solution[self.points] if self.points else self._no_points)
