"""The table of the records that a pose-graph file may hold. A new record is one more entry in `KINDS`."""

from collections import defaultdict
from dataclasses import dataclass

from hatvee.lazy import lazy

# What a record is, and what each of its ids names. Those from "edge" on are the measurements of a pose graph.
ROLES = {
    "offset": ("parameter",),
    "pose": ("pose",),
    "point": ("point",),
    "edge": ("pose", "pose"),
    "sighting": ("pose", "point"),
    "bearing": ("pose", "point"),
    "prior": ("pose",),
    "position": ("pose",),
    "landmark_prior": ("point",),
}

# The types of pose that g2o has, with their degrees of freedom. All poses of a file have one type.
# In the last two, rotation comes before translation in the information.
SPACES = {"SE2": 3, "SE3": 6, "SE3:EXPMAP": 6, "Sim3": 7}

# The numbers that follow the ids
XY = "x y"
XYZ = "x y z"
XY_ANGLE = "x y θ"
XYZ_QUATERNION = "x y z qx qy qz qw"
XYZ_EULER = "x y z roll pitch yaw"
SIM3_PARTS = "qx qy qz qw x y z s"
SIM3_LOG = "θx θy θz ρx ρy ρz σ"
SIM3_LOG_CAMERA = f"{SIM3_LOG} fx fy cx cy"


@dataclass(frozen=True, eq=False)
class Kind:
    """One reading of one tag. A record is the tag, ids, values and, for a measurement, a triangle of weights.

    >>> find_kind("EDGE_SE3_TRACKXYZ", "g2o").slots
    ('pose', 'point', 'parameter')
    """

    tag: str
    space: str  # a key of SPACES
    role: str  # a key of ROLES
    fields: str
    dialect: str = "g2o"  # whose reading of the tag this is
    weights: str = "information"  # or "toro order", "root" or "covariance"; see `graph_dialects.information_of`
    names_offset: bool = False  # whether the id of a PARAMS_SE3OFFSET follows the other ids

    @lazy
    def slots(self) -> tuple[str, ...]:
        """What each id names: "pose", "point" or "parameter"."""
        return ROLES[self.role] + (("parameter",) if self.names_offset else ())

    @lazy
    def values(self) -> int:
        return len(self.fields.split())

    @lazy
    def dof(self) -> int:
        """The side of the information matrix. It is 0 for vertices and parameters."""
        if self.role in ("offset", "pose", "point"):
            return 0
        return SPACES[self.space] if self.role in ("edge", "prior") else self.values

    @property
    def triangle(self) -> int:
        return self.dof * (self.dof + 1) // 2

    @property
    def dimension(self) -> int:
        return 2 if self.space == "SE2" else 3

    @property
    def is_vertex(self) -> bool:
        return self.role in ("pose", "point")

    @property
    def is_g2o(self) -> bool:
        """Whether it belongs in a g2o file. Any other record is converted on reading."""
        return self.dialect not in ("toro", "isam", "gtsam")

    @property
    def is_inverted(self) -> bool:
        """Whether the numbers are those of X⁻¹ and Z⁻¹: a vertex then maps the world to the camera."""
        return self.dialect == "g2opy"


# Of the entries with one space and role, the first is the one that hatvee writes for what has no g2o tag of its own.
KINDS = (
    Kind("VERTEX_SE2", "SE2", "pose", XY_ANGLE),
    Kind("VERTEX_XY", "SE2", "point", XY),
    Kind("EDGE_SE2", "SE2", "edge", XY_ANGLE),
    Kind("EDGE_SE2_XY", "SE2", "sighting", XY),
    Kind("EDGE_BEARING_SE2_XY", "SE2", "bearing", "θ"),
    Kind("EDGE_PRIOR_SE2", "SE2", "prior", XY_ANGLE),
    Kind("EDGE_PRIOR_SE2_XY", "SE2", "position", XY),
    Kind("EDGE_PRIOR_XY", "SE2", "landmark_prior", XY),
    Kind("PARAMS_SE3OFFSET", "SE3", "offset", XYZ_QUATERNION),
    Kind("VERTEX_SE3:QUAT", "SE3", "pose", XYZ_QUATERNION),
    Kind("VERTEX_TRACKXYZ", "SE3", "point", XYZ),
    Kind("EDGE_SE3:QUAT", "SE3", "edge", XYZ_QUATERNION),
    Kind("EDGE_SE3_TRACKXYZ", "SE3", "sighting", XYZ, names_offset=True),
    Kind("EDGE_SE3_PRIOR", "SE3", "prior", XYZ_QUATERNION, names_offset=True),
    Kind("EDGE_SE3_XYZ_PRIOR", "SE3", "position", XYZ, names_offset=True),  # g2o names an offset, and does not use it
    Kind("EDGE_SE3_PRIORXYZ", "SE3", "position", XYZ),  # from hdl_graph_slam
    Kind("EDGE_POINTXYZ_PRIOR", "SE3", "landmark_prior", XYZ),
    # RTAB-Map puts g2o's prior for points on a pose.
    Kind("EDGE_PRIOR_XY", "SE2", "position", XY, "rtabmap"),
    Kind("EDGE_POINTXYZ_PRIOR", "SE3", "position", XYZ, "rtabmap"),
    # g2o's C++ releases and its Python package g2opy write these differently.
    Kind("VERTEX_SE3:EXPMAP", "SE3:EXPMAP", "pose", XYZ_QUATERNION),
    Kind("EDGE_SE3:EXPMAP", "SE3:EXPMAP", "edge", XYZ_QUATERNION),
    Kind("VERTEX_SE3:EXPMAP", "SE3:EXPMAP", "pose", XYZ_QUATERNION, "g2opy"),
    Kind("EDGE_SE3:EXPMAP", "SE3:EXPMAP", "edge", XYZ_QUATERNION, "g2opy"),
    Kind("VERTEX_SIM3:EXPMAP", "Sim3", "pose", SIM3_PARTS, "g2opy"),
    Kind("EDGE_SIM3:EXPMAP", "Sim3", "edge", SIM3_PARTS, "g2opy"),
    Kind("VERTEX_SIM3:EXPMAP", "Sim3", "pose", SIM3_LOG_CAMERA),
    Kind("EDGE_SIM3:EXPMAP", "Sim3", "edge", SIM3_LOG),
    # TORO
    Kind("VERTEX", "SE2", "pose", XY_ANGLE, "toro"),
    Kind("VERTEX2", "SE2", "pose", XY_ANGLE, "toro"),
    Kind("VERTEX3", "SE3", "pose", XYZ_EULER, "toro"),
    Kind("EDGE", "SE2", "edge", XY_ANGLE, "toro", "toro order"),
    Kind("EDGE2", "SE2", "edge", XY_ANGLE, "toro", "toro order"),
    Kind("EDGE3", "SE3", "edge", XYZ_EULER, "toro"),
    # iSAM
    Kind("ODOMETRY", "SE2", "edge", XY_ANGLE, "isam", "root"),
    Kind("EDGE2", "SE2", "edge", XY_ANGLE, "isam", "root"),
    Kind("LANDMARK", "SE2", "sighting", XY, "isam", "root"),
    Kind("EDGE3", "SE3", "edge", XYZ_EULER, "isam", "root"),
    Kind("POINT3", "SE3", "sighting", XYZ, "isam", "root"),
    # GTSAM's copy of Victoria Park has iSAM's tags with covariances.
    Kind("ODOMETRY", "SE2", "edge", XY_ANGLE, "gtsam", "covariance"),
    Kind("LANDMARK", "SE2", "sighting", XY, "gtsam", "covariance"),
)

OFFSET_TAG = "PARAMS_SE3OFFSET"

# Sensor data that g2o attaches to the vertex before it. These constrain nothing.
ATTACHED_TAGS = {"ROBOTLASER1", "VERTEX_TAG", "VERTEX_ELLIPSE"}


def _readings_by_tag() -> dict[str, list[Kind]]:
    readings = defaultdict(list)
    for kind in KINDS:
        readings[kind.tag].append(kind)
    return dict(readings)


READINGS = _readings_by_tag()


def find_kind(tag: str, dialect: str) -> Kind | None:
    """That dialect's reading of the tag, if it has one."""
    return next((kind for kind in READINGS.get(tag, ()) if kind.dialect == dialect), None)


def kind_to_write(space: str, role: str, dialect: str | None = None) -> Kind | None:
    """The g2o record for a role, in the given dialect if that has one. None if g2o has no such record."""
    fitting = [kind for kind in KINDS if kind.is_g2o and kind.space == space and kind.role == role]
    in_dialect = [kind for kind in fitting if kind.dialect == dialect]
    return next(iter(in_dialect or fitting), None)


def starts_a_graph(line: str) -> bool:
    """Whether a file with this first line, blank lines and comments aside, is a pose graph and not a table.

    >>> starts_a_graph("VERTEX_SE2 0 0 0 0"), starts_a_graph("t x y z")
    (True, False)
    """
    words = line.split(None, 1)
    if not words:
        return False
    return words[0] in READINGS or words[0] == "FIX" or words[0].startswith(("VERTEX_", "EDGE_", "PARAMS_"))
