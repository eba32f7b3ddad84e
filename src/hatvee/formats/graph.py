"""What a pose-graph file holds, in g2o's terms: the arrays that are read and written.

    file = read_graph("in.g2o", quaternions_from_rpy=...)
    file.space, file.pose_ids, file.point_ids          # every id that a vertex or an edge names, sorted
    file.poses.ids[:, 0], file.poses.values            # those that have a vertex line, sorted; may be none
    for edges in file.edges:                           # one Records for each kind of record that occurs
        edges.kind, edges.ids, edges.values, edges.information, edges.positions, edges.lines
    write_graph("out.g2o", file.with_vertices(file.pose_ids, poses, file.point_ids, points))

A graph built in Python is `GraphFile([Records("EDGE_SE2", ij, z, W)], fixed=ids).with_vertices(ids, poses)`.
To add to one that was read, `dataclasses.replace(file, edges=[*file.edges, more], fixed=ids)`: several
Records may share a tag, and those of the file are still written as they stood.

Values are as `kind.fields` lists them. Angles are not wrapped, and quaternions are unit, with w of either sign.
The information of EDGE_SE3:QUAT and EDGE_SE3_PRIOR is per half angle (`to_g2o_units`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.graph_kinds import OFFSET_TAG, Kind, find_kind, kind_to_write
from hatvee.formats.text import counted, inert
from hatvee.formats.writing import checked_floats, checked_ids
from hatvee.lazy import lazy


def _no_integers() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Records:
    """n records with one g2o tag. The arrays of records that were read are read-only.

    >>> Records("EDGE_SE2", np.array([[0, 1]]), np.zeros((1, 3)), np.eye(3)[None]).ids
    array([[0, 1]], dtype=uint64)
    """

    tag: str
    ids: np.ndarray  # (n, len(kind.slots)) uint64; (n,) is accepted where there is one slot
    values: np.ndarray  # (n, kind.values)
    information: np.ndarray = field(default_factory=_no_integers)  # (n, dof, dof), for edges
    lines: np.ndarray = field(default_factory=_no_integers)  # (n,) from 1, for records that were read
    # (n,) the places of edges among all edges, priors included, from 0. Edges without are written last.
    positions: np.ndarray = field(default_factory=_no_integers)
    dialect: str = "g2o"
    from_radians: bool = False  # whether the file stated the information per radian, and the reader converted it
    # Edges as they stood in the file, in blocks. `dataclasses.replace` drops them, so they are never stale.
    source: list[str] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        kind = self.kind
        ids = checked_ids(f"the ids of {self.tag}", self.ids)
        count = len(ids)
        slots = len(kind.slots)
        if ids.size != count * slots:
            raise InputError(f"the ids of {self.tag} have shape {ids.shape}, and must have shape (n, {slots})")
        values = checked_floats(f"the values of {self.tag}", self.values, (count, kind.values))
        object.__setattr__(self, "ids", ids.reshape(count, slots))
        object.__setattr__(self, "values", values)
        if kind.dof:
            name = f"the information matrices of {self.tag}"
            information = checked_floats(name, self.information, (count, kind.dof, kind.dof))
            object.__setattr__(self, "information", information)

    def __len__(self) -> int:
        return len(self.ids)

    @lazy
    def kind(self) -> Kind:
        kind = find_kind(self.tag, self.dialect)
        if kind is None or not kind.is_g2o:
            raise InputError(f"'{inert(self.tag)}' is not the tag of a g2o record")
        return kind

    def named(self, slot: str) -> np.ndarray:
        """The columns of `ids` that name a "pose", a "point" or a "parameter"."""
        return self.ids[:, [name == slot for name in self.kind.slots]]

    def relabelled(self, **labels: Any) -> "Records":
        """The same lines of text, with other `positions` or in another `dialect`."""
        records = replace(self, **labels)
        records.source.extend(self.source)
        return records

    def chosen(self, mask: np.ndarray) -> "Records":
        """Only these edges. They keep their text and their positions."""
        if mask.all():
            return self
        records = replace(
            self,
            ids=self.ids[mask],
            values=self.values[mask],
            information=self.information[mask],
            lines=_no_integers(),
            positions=self.positions[mask],
        )
        records.source.extend(chosen_lines(self.source, mask))
        return records

    @classmethod
    def empty(cls, kind: Kind) -> "Records":
        """No vertices or parameters of this kind."""
        return cls(kind.tag, _no_integers(), np.empty((0, kind.values)), dialect=kind.dialect)


def _no_parameters() -> Records:
    return Records(OFFSET_TAG, _no_integers(), np.empty((0, 7)))


@dataclass(frozen=True)
class Kept:
    """Lines that are not read, and are written back.

    >>> Kept(last=["# written by hand"]).first
    []
    """

    first: list[str] = field(default_factory=list)  # parameters that no known edge can use
    attached: list[tuple[int, str]] = field(default_factory=list)  # a vertex's id, and sensor data after it
    last: list[str] = field(default_factory=list)  # comments and ignored records, in the file's order


@dataclass
class Notes:
    """What the reader decided, for a summary.

    >>> Notes(ignored={"EQUIV": 40}).sentences()
    ['Left out 40 EQUIV lines.']
    """

    without_information: int = 0  # edges that were given unit information
    toro_edges: int = 0  # edges whose weights were read in TORO's way
    isam_edges: int = 0  # in iSAM's
    gtsam_edges: int = 0  # and in GTSAM's
    repaired: int = 0  # edges that lost their translation-rotation terms
    point_shift: int = 0  # what was added to the ids of the points, if they were numbered apart from the poses
    ignored: dict[str, int] = field(default_factory=dict)  # lines left out, by tag

    def sentences(self) -> list[str]:
        """One sentence of plain text for each thing that happened."""
        sentences = []

        def say(text: str, count: int, noun: str) -> None:
            if count:
                sentences.append(text.format(counted(count, noun)))

        say("Gave unit information to {} without any.", self.without_information, "edge")
        as_in_toro = "Read the information of {} as an inverse covariance, per radian, in TORO's order."
        say(as_in_toro, self.toro_edges, "TORO edge")
        say("Read the last numbers of {} as the square root of the information.", self.isam_edges, "iSAM edge")
        as_in_gtsam = "Read the last numbers of {} as a covariance, as GTSAM does; they are too small to be iSAM's."
        say(as_in_gtsam, self.gtsam_edges, "edge")
        say("Repaired {} by dropping the translation-rotation terms.", self.repaired, "indefinite edge")
        if self.point_shift:
            sentences.append(f"Added {self.point_shift} to the id of each landmark, since poses have the same ids.")
        for tag, count in self.ignored.items():
            say("Left out {}.", count, f"{inert(tag)} line")
        return sentences


@dataclass(frozen=True, eq=False)
class GraphFile:
    """A whole pose graph, in g2o's terms. See the module's docstring for its use.

    >>> edge = Records("EDGE_SE2", np.array([[7, 3]]), np.zeros((1, 3)), np.eye(3)[None])
    >>> GraphFile([edge]).pose_ids
    array([3, 7], dtype=uint64)
    """

    edges: Sequence[Records]  # priors too
    vertices: Sequence[Records] = ()  # at most one of poses and one of points
    parameters: Records = field(default_factory=_no_parameters)  # sorted by id
    fixed: np.ndarray = field(default_factory=_no_integers)  # ids of poses or points; read as sorted uint64
    kept: Kept = field(default_factory=Kept)
    notes: Notes = field(default_factory=Notes)

    @property
    def space(self) -> str:
        """The type of the poses: a key of `SPACES`."""
        return self._first_kind().space

    @property
    def dimension(self) -> int:
        return self._first_kind().dimension

    @property
    def poses(self) -> Records:
        """The poses that have a vertex line, sorted by id."""
        return self._vertices("pose")

    @property
    def points(self) -> Records:
        """The points that have a vertex line, sorted by id."""
        return self._vertices("point")

    @lazy
    def pose_ids(self) -> np.ndarray:
        """Every pose that a vertex or an edge names, sorted, so that `np.searchsorted` gives its index."""
        return self._named("pose")

    @lazy
    def point_ids(self) -> np.ndarray:
        """Every point that a vertex or an edge names, sorted. No id is both a pose and a point."""
        return self._named("point")

    def kind_for(self, role: str) -> Kind:
        """The record that holds a new vertex or measurement, in the dialect of those that the file has."""
        first = self._first_kind()
        kind = kind_to_write(first.space, role, first.dialect)
        if kind is None:
            raise InputError(f"g2o has no record for a {role} in a graph of {first.space} poses")
        return kind

    def offsets(self, edges: Records) -> np.ndarray:
        """The sensor offset `(n, 7)` of each edge, for a kind that has a "parameter" slot."""
        rows = np.searchsorted(self.parameters.ids[:, 0], edges.named("parameter")[:, 0])
        return self.parameters.values[rows]

    def with_vertices(
        self,
        pose_ids: np.ndarray,
        poses: np.ndarray,
        point_ids: np.ndarray | None = None,
        points: np.ndarray | None = None,
    ) -> "GraphFile":
        """The graph with these poses in place of its own, and these points if any are given."""
        vertices = [replace(self.poses, ids=pose_ids, values=poses)]
        if point_ids is not None and points is not None and len(point_ids):
            vertices.append(replace(self.points, ids=point_ids, values=points))
        else:
            vertices += [records for records in self.vertices if records.kind.role == "point"]
        return replace(self, vertices=vertices)

    def _first_kind(self) -> Kind:
        for records in (*self.vertices, *self.edges):
            return records.kind
        raise InputError("the graph has no edges and no vertices, so it is neither 2D nor 3D")

    def _vertices(self, role: str) -> Records:
        for records in self.vertices:
            if records.kind.role == role:
                return records
        return Records.empty(self.kind_for(role))

    def _named(self, slot: str) -> np.ndarray:
        return distinct(np.concatenate([r.named(slot).ravel() for r in (*self.vertices, *self.edges)]))


def with_identity_offset(parameters: Records) -> tuple[Records, np.uint64]:
    """The parameters, with an offset that is the identity added if they have none, and that offset's id."""
    identity = np.array([0.0, 0, 0, 0, 0, 0, 1])
    ids = parameters.ids[:, 0]
    is_identity = (parameters.values == identity).all(axis=1)
    if is_identity.any():
        return parameters, ids[is_identity][0]
    free = np.setdiff1d(np.arange(len(ids) + 1, dtype=np.uint64), ids)[0]
    row = ids.searchsorted(free)
    return Records(OFFSET_TAG, np.insert(ids, row, free), np.insert(parameters.values, row, identity, axis=0)), free


def split_lines(blocks: Iterable[str]) -> list[str]:
    """The lines of blocks of text, each of which ends in a newline."""
    return [line for block in blocks for line in block[:-1].split("\n")]


def chosen_lines(blocks: Iterable[str], mask: np.ndarray) -> list[str]:
    """The blocks with only the lines of a mask."""
    lines = list(compress(split_lines(blocks), mask.tolist()))
    return ["\n".join(lines) + "\n"] if lines else []


def distinct(ids: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hash table is several times slower than a sort on ids."""
    ids = np.sort(ids)
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def among(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which ids are in the sorted array `known`."""
    if not len(known):
        return np.zeros(ids.shape, bool)
    return known.take(known.searchsorted(ids), mode="clip") == ids
