"""A graph as a solve sees it: numbered nodes, measurements between them, its parts and its gauge. It is data only.

The poses are nodes 0 to n - 1 in the order of their ids, and the landmarks follow them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.information import diagonal_blocks, from_g2o_units
from hatvee.groups import SE3, Group
from hatvee.lazy import lazy
from hatvee.posegraph import objectives
from hatvee.posegraph.forest import lowest_in_part
from hatvee.posegraph.ids import places
from hatvee.solver import Graduated

Loss = Callable[[Any], Any] | Graduated

# The kinds of measurement, and what each of their ids names. `objectives` has a residual function for each kind.
ENDS = {
    "edge": ("pose", "pose"),
    "sighting": ("pose", "landmark"),
    "bearing": ("pose", "landmark"),
    "prior": ("pose",),
    "position": ("pose",),
    "landmark_prior": ("landmark",),
}


class Measurements(NamedTuple):
    """N measurements of one kind. Each field after the first has one item for each, or is None."""

    kind: str  # a key of ENDS
    ids: np.ndarray  # (N, number of ends)
    value: Any  # elements for edges and priors, and otherwise vectors
    offset: Any  # the sensor's pose on the body, for priors and sightings
    information: np.ndarray  # in the objective's units
    positions: np.ndarray  # among all the graph's measurements
    trusted: np.ndarray
    loss: np.ndarray | None = None  # 0 for a plain square, or k for `Network.losses[k - 1]`; None if all are plain

    @property
    def plain(self) -> np.ndarray:
        """A mask of those that have no loss."""
        return np.ones(len(self.ids), bool) if self.loss is None else self.loss == 0

    def chosen(self, rows: np.ndarray) -> Measurements:
        """Only these rows."""
        fields: list[Any] = [None if field is None else field[rows] for field in self[1:]]
        return Measurements(self.kind, *fields)


def joined(batches: Sequence[Measurements]) -> list[Measurements]:
    """One batch for each kind that occurs, in the order of ENDS."""
    by_kind = [[m for m in batches if m.kind == kind] for kind in ENDS]
    return [_one_batch(same) for same in by_kind if same]


def _one_batch(same: Sequence[Measurements]) -> Measurements:
    if len(same) == 1:
        return same[0]
    if any(m.loss is not None for m in same):
        same = [m._replace(loss=np.zeros(len(m.ids), np.int64)) if m.loss is None else m for m in same]
    kinds, *fields = zip(*same, strict=True)
    whole = Measurements(kinds[0], *map(join, fields))
    return whole._replace(information=unrepeated(whole.information))


def join(fields: Sequence[Any]) -> Any:
    """Batches of elements, or arrays, end to end. Fields that are None stay None."""
    first = fields[0]
    if first is None or len(fields) == 1:
        return first
    return first.concatenate(fields) if isinstance(first, Group) else np.concatenate(fields)


def ends_by_position(batches: Sequence[Measurements]) -> np.ndarray:
    """The first and the last id of each measurement, in the order of their positions."""
    ends = np.empty((sum(len(m.ids) for m in batches), 2), np.uint64)
    for m in batches:
        ends[m.positions] = m.ids[:, [0, -1]]
    return ends


def unrepeated(information: np.ndarray) -> np.ndarray:
    """The same matrices. If all are equal, one is kept and broadcast, which saves time and memory in a solve."""
    if len(information) and (information[-1] == information[0]).all() and (information == information[0]).all():
        return np.broadcast_to(information[0].copy(), information.shape)
    return information


def in_half_angles(group: type[Group], objective: str) -> bool:
    """Whether the objective's rotation residual, and so its information, is per half angle and not per radian."""
    return objective == "g2o" and group is SE3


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
    measurements: list[Measurements]  # one batch for each kind; that of the edges, if there are any, is first
    losses: tuple[Loss, ...] = ()

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.fixed)

    @property
    def has_losses(self) -> bool:
        return any(m.loss is not None and m.loss.any() for m in self.measurements)

    @lazy
    def nodes(self) -> list[tuple[np.ndarray, ...]]:
        """For each batch of measurements, the nodes that its columns of ids name."""
        return [tuple(map(self._nodes_of, ENDS[m.kind], m.ids.T)) for m in self.measurements]

    def _nodes_of(self, role: str, ids: np.ndarray) -> np.ndarray:
        if role == "landmark":
            return len(self.ids) + places(ids, self.point_ids)
        return places(ids, self.ids)

    @lazy
    def part(self) -> np.ndarray:
        """For each node, the lowest in its connected part."""
        pairs = [nodes for nodes in self.nodes if len(nodes) == 2]
        if not pairs:
            return np.arange(self.size)
        i, j = zip(*pairs, strict=True)
        return lowest_in_part(self.size, join(i), join(j))

    @lazy
    def parts(self) -> int:
        """The number of connected parts."""
        return int(np.count_nonzero(self.part == np.arange(self.size)))

    @lazy
    def held(self) -> np.ndarray:
        """A mask of the fixed nodes, and of the lowest in each part that has neither a fixed node nor a prior."""
        holds_its_part = self.part == np.arange(self.size)
        holds_its_part[self.part[self.fixed]] = False
        for nodes in self.nodes:
            if len(nodes) == 1:
                holds_its_part[self.part[nodes[0]]] = False
        return holds_its_part | self.fixed

    @lazy
    def moving(self) -> np.ndarray:
        """The nodes that are not held."""
        return (~self.held).nonzero()[0]

    @lazy
    def blocks(self) -> np.ndarray:
        """Each node's number among those that move, or -1. One more -1 follows, for the world that priors refer to."""
        blocks = np.full(self.size + 1, -1)
        blocks[self.moving] = np.arange(len(self.moving))
        return blocks

    def with_edges(self, mask: np.ndarray) -> Network:
        """The network with only these of its pose-pose edges."""
        edges, *others = self.measurements
        return replace(self, measurements=[edges.chosen(np.flatnonzero(mask)), *others])

    def without_losses(self) -> Network:
        """The network in which every measurement costs its plain square."""
        if not self.losses:
            return self
        return replace(self, measurements=[m._replace(loss=None) for m in self.measurements], losses=())

    def per_radian(self) -> Network:
        """The network under the log objective, with the same noise."""
        measurements = []
        for m in self.measurements:
            W = m.information
            if self.objective == "chordal":  # it never reads the other terms, so they may be indefinite
                W = diagonal_blocks(W, objectives.translation_size(self.group))
            elif in_half_angles(self.group, self.objective) and m.kind in ("edge", "prior"):
                W = from_g2o_units(W)
            measurements.append(m._replace(information=W))
        return replace(self, objective="log", measurements=measurements)

    def residual(self, m: Measurements) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The residual function of these measurements, and its arguments after the variables."""
        if m.kind == "edge" and self.objective == "expmap":
            return objectives.edge_in_world_frame, (m.value,)
        data = (m.value,) if m.offset is None else (m.value, m.offset)
        if m.kind in ("edge", "prior"):
            data += (objectives.pose_error(self.group, self.objective),)
        return getattr(objectives, m.kind), data

    def chordal_weights(self) -> np.ndarray:
        """κ and τ of each edge. Raises where the chordal cost is not defined."""
        if not objectives.has_chordal(self.group):
            raise InputError(f"the chordal cost and its certificate are for SO(n) and SE(n), not for {self.group}")
        for m in self.measurements:
            if m.kind != "edge":
                noun = f"landmark {m.kind}" if len(ENDS[m.kind]) == 2 else "prior"
                raise InputError(
                    "the chordal cost and its certificate are defined only for edges between poses, but edge "
                    f"{m.positions[0]} is a {noun} of {ENDS[m.kind][0]} {m.ids[0, 0]}"
                )
        (edges,) = self.measurements
        if self.has_losses:
            first = edges.positions[~edges.plain][0]
            raise InputError(f"the certificate is for plain squares, but edge {first} has a loss")
        weights = objectives.chordal_weights(self.group, edges.information)
        if not weights.all():
            rows = np.flatnonzero(~weights.all(axis=1))
            i, j = edges.ids[rows[0]]
            raise InputError(
                "the chordal cost and its certificate need invertible translation and rotation blocks of information; "
                f"{len(rows):,} of the edges lack them, first edge {edges.positions[rows[0]]} from pose {i} to pose {j}"
            )
        return weights
