"""What a pose-graph file holds: the table of record kinds, and the arrays that are read and written.

    file = read_graph("in.g2o", quaternions_from_rpy=...)
    file.dimension, file.pose_ids, file.point_ids      # every id that a vertex or an edge names, sorted
    file.poses.ids[:, 0], file.poses.values            # those that have a vertex line, sorted; may be none
    for edges in file.edges:                           # one Records for each tag that occurs
        edges.tag, edges.ids, edges.values, edges.information, edges.positions, edges.lines
    write_graph("out.g2o", file.with_vertices(file.pose_ids, poses, file.point_ids, points))

A graph built in Python is `GraphFile([Records("EDGE_SE2", ij, z, W)], fixed=ids).with_vertices(ids, poses)`.
To add to one that was read, `dataclasses.replace(file, edges=[*file.edges, more], fixed=ids)`: several
Records may share a tag, and those of the file are still written as they stood.

Values are g2o's: a 2D pose is x y θ (θ as written, not wrapped), a 3D pose x y z qx qy qz qw (unit on
reading, w of either sign). Information has translation first, and in 3D is per half angle (`to_g2o_units`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.text import counted, inert
from hatvee.formats.writing import checked_floats, checked_ids
from hatvee.lazy import lazy


class Kind(NamedTuple):
    """The layout of one record: its tag, then ids, values, and the upper triangle of the information.

    >>> KINDS["EDGE_SE3_TRACKXYZ"].slots
    ('pose', 'point', 'parameter')
    """

    dimension: int
    slots: tuple[str, ...]  # what each id names: "pose", "point" or "parameter"
    values: int
    dof: int = 0  # the side of the information matrix; 0 for what is not an edge
    stands_for: str | None = None  # for a TORO record, the g2o record that it is read as

    @property
    def triangle(self) -> int:
        return self.dof * (self.dof + 1) // 2


KINDS = {
    "PARAMS_SE3OFFSET": Kind(3, ("parameter",), 7),
    "VERTEX_SE2": Kind(2, ("pose",), 3),
    "VERTEX_XY": Kind(2, ("point",), 2),
    "VERTEX_SE3:QUAT": Kind(3, ("pose",), 7),
    "VERTEX_TRACKXYZ": Kind(3, ("point",), 3),
    "EDGE_SE2": Kind(2, ("pose", "pose"), 3, 3),
    "EDGE_SE2_XY": Kind(2, ("pose", "point"), 2, 2),
    "EDGE_PRIOR_SE2": Kind(2, ("pose",), 3, 3),
    "EDGE_PRIOR_SE2_XY": Kind(2, ("pose",), 2, 2),
    "EDGE_SE3:QUAT": Kind(3, ("pose", "pose"), 7, 6),
    "EDGE_SE3_TRACKXYZ": Kind(3, ("pose", "point", "parameter"), 3, 3),
    "EDGE_SE3_PRIOR": Kind(3, ("pose", "parameter"), 7, 6),
    "EDGE_SE3_PRIORXYZ": Kind(3, ("pose",), 3, 3),
    "VERTEX2": Kind(2, ("pose",), 3, stands_for="VERTEX_SE2"),
    "VERTEX3": Kind(3, ("pose",), 6, stands_for="VERTEX_SE3:QUAT"),
    "EDGE2": Kind(2, ("pose", "pose"), 3, 3, stands_for="EDGE_SE2"),
    "EDGE3": Kind(3, ("pose", "pose"), 6, 6, stands_for="EDGE_SE3:QUAT"),
}
POSE_TAG = {2: "VERTEX_SE2", 3: "VERTEX_SE3:QUAT"}
POINT_TAG = {2: "VERTEX_XY", 3: "VERTEX_TRACKXYZ"}
OFFSET_TAG = "PARAMS_SE3OFFSET"

# Sensor data that g2o attaches to the vertex before it. These constrain nothing.
ATTACHED_TAGS = {"ROBOTLASER1", "VERTEX_TAG", "VERTEX_ELLIPSE"}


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
    # Edges as they stood in the file, in blocks. `dataclasses.replace` drops them, so they are never stale.
    source: list[str] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.tag not in KINDS or self.kind.stands_for:
            raise InputError(f"'{inert(self.tag)}' is not the tag of a g2o record")
        ids = checked_ids(f"the ids of {self.tag}", self.ids)
        count, slots, dof = len(ids), len(self.kind.slots), self.kind.dof
        if ids.size != count * slots:
            raise InputError(f"the ids of {self.tag} have shape {ids.shape}, and must have shape (n, {slots})")
        values = checked_floats(f"the values of {self.tag}", self.values, (count, self.kind.values))
        object.__setattr__(self, "ids", ids.reshape(count, slots))
        object.__setattr__(self, "values", values)
        if dof:
            name = f"the information matrices of {self.tag}"
            object.__setattr__(self, "information", checked_floats(name, self.information, (count, dof, dof)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def kind(self) -> Kind:
        return KINDS[self.tag]

    def named(self, slot: str) -> np.ndarray:
        """The columns of `ids` that name a "pose", a "point" or a "parameter"."""
        return self.ids[:, [name == slot for name in self.kind.slots]]

    @classmethod
    def empty(cls, tag: str) -> "Records":
        """No vertices or parameters of this tag."""
        return cls(tag, _no_integers(), np.empty((0, KINDS[tag].values)))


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
    toro_edges: int = 0  # edges whose information was read in TORO's way
    repaired: int = 0  # edges that lost their translation-rotation terms
    ignored: dict[str, int] = field(default_factory=dict)  # lines left out, by tag

    def sentences(self) -> list[str]:
        """One sentence of plain text for each thing that happened."""
        toro = "as an inverse covariance, per radian, in TORO's order"
        notes = [
            ("Gave unit information to {} without any.", self.without_information, "edge"),
            (f"Read the information of {{}} {toro}.", self.toro_edges, "TORO edge"),
            ("Repaired {} by dropping the translation-rotation terms.", self.repaired, "indefinite edge"),
            *(("Left out {}.", count, f"{inert(tag)} line") for tag, count in self.ignored.items()),
        ]
        return [text.format(counted(count, noun)) for text, count, noun in notes if count]


@dataclass(frozen=True, eq=False)
class GraphFile:
    """A whole pose graph, in g2o's terms. See the module's docstring for its use.

    >>> edge = Records("EDGE_SE2", np.array([[7, 3]]), np.zeros((1, 3)), np.eye(3)[None])
    >>> GraphFile([edge]).pose_ids
    array([3, 7], dtype=uint64)
    """

    edges: Sequence[Records]  # priors too
    vertices: Sequence[Records] = ()  # at most one of poses and one of points
    parameters: Records = field(default_factory=lambda: Records.empty(OFFSET_TAG))  # sorted by id
    fixed: np.ndarray = field(default_factory=_no_integers)  # ids of poses or points; read as sorted uint64
    kept: Kept = field(default_factory=Kept)
    notes: Notes = field(default_factory=Notes)

    @property
    def dimension(self) -> int:
        for records in (*self.edges, *self.vertices):
            return records.kind.dimension
        raise InputError("the graph has no edges and no vertices, so it is neither 2D nor 3D")

    @property
    def poses(self) -> Records:
        """The poses that have a vertex line, sorted by id."""
        return self._vertices(POSE_TAG[self.dimension])

    @property
    def points(self) -> Records:
        """The points that have a vertex line, sorted by id."""
        return self._vertices(POINT_TAG[self.dimension])

    @lazy
    def pose_ids(self) -> np.ndarray:
        """Every pose that a vertex or an edge names, sorted, so that `np.searchsorted` gives its index."""
        return self._named("pose")

    @lazy
    def point_ids(self) -> np.ndarray:
        """Every point that a vertex or an edge names, sorted. No id is both a pose and a point."""
        return self._named("point")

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
        new_poses, new_points = Records(POSE_TAG[self.dimension], pose_ids, poses), self.points
        if point_ids is not None and points is not None:
            new_points = Records(POINT_TAG[self.dimension], point_ids, points)
        return replace(self, vertices=(new_poses, new_points))

    def _vertices(self, tag: str) -> Records:
        return next((records for records in self.vertices if records.tag == tag), Records.empty(tag))

    def _named(self, slot: str) -> np.ndarray:
        return distinct(np.concatenate([r.named(slot).ravel() for r in (*self.vertices, *self.edges)]))


def distinct(ids: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hash table is several times slower than a sort on ids."""
    ids = np.sort(ids)
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def among(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which ids are in the sorted array `known`."""
    return known.take(known.searchsorted(ids), mode="clip") == ids if len(known) else np.zeros(ids.shape, bool)
