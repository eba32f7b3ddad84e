"""Between a file's records, which are plain numbers, and a graph's elements and measurements."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.formats import FilePath, GraphFile, Kind, Records, graph_kinds, read_graph, refusal, write_graph
from hatvee.formats.graph import among, with_identity_offset
from hatvee.formats.information import from_g2o_units, to_g2o_units
from hatvee.groups import SE2, SE3, SO3, Group, Sim3
from hatvee.posegraph.network import Measurements, Network, State, in_half_angles, joined, unrepeated

GROUPS: dict[str, type[Group]] = {"SE2": SE2, "SE3": SE3, "SE3:EXPMAP": SE3, "Sim3": Sim3}  # by `Kind.space`

ROTATION_FIRST = np.array([3, 4, 5, 0, 1, 2, 6])  # the tangent order of the EXPMAP records; the swap undoes itself
QUATERNION_FIRST = np.array([3, 4, 5, 6, 0, 1, 2, 7])  # Sim3's `params` in the order of SIM3_PARTS
NO_CAMERA = (1.0, 1.0, 0.0, 0.0)  # g2o's default for the focal lengths and the principal point of a Sim3 vertex


# Reading


def read(path: FilePath, format: str | None = None, **options: Any) -> GraphFile:
    """As `read_graph`, and with the dialect of SE3:EXPMAP records settled."""
    file = read_graph(path, format=format, quaternions_from_rpy=_quaternions_from_rpy, **options)
    if file.space == "SE3:EXPMAP" and _is_from_g2opy(path, file, format):
        edges = [records.relabelled(dialect="g2opy") for records in file.edges]
        vertices = [records.relabelled(dialect="g2opy") for records in file.vertices]
        return replace(file, edges=edges, vertices=vertices)
    return file


def read_poses(path: FilePath) -> tuple[np.ndarray, Any]:
    """The ids, rising, and the poses of a file's vertices. Its edges and its unknown records are passed over."""
    poses = read(path, poses_only=True).poses
    if not len(poses):
        raise refusal(path, None, "there are no vertices of poses")
    return poses.ids[:, 0], elements(poses.kind, poses.values)


def _quaternions_from_rpy(angles: np.ndarray) -> np.ndarray:
    return SO3.from_euler("xyz", angles).as_quat()


def _is_from_g2opy(path: FilePath, file: GraphFile, format: str | None) -> bool:
    """Whether the vertices V and the edges M of SE3:EXPMAP fit Vj = M Vi, as in g2opy, and not Vj = Vi M."""
    if format == "g2opy" or not file.edges:
        return format == "g2opy"
    (edges,) = file.edges
    ids = file.poses.ids[:, 0]
    testable = among(edges.ids, ids).all(axis=1)
    V = SE3.from_params(file.poses.values)
    M = SE3.from_params(edges.values)
    Vi = V[ids.searchsorted(edges.ids[testable, 0])]
    Vj = V[ids.searchsorted(edges.ids[testable, 1])]

    # An edge votes for a reading that it fits at least twice as well as the other.
    rounding = 1e-9 * (1 + abs(Vi.translation).max(axis=1))
    misfit_g2o = abs(Vi.between(Vj) - M[testable]).max(axis=1) + rounding
    misfit_g2opy = abs(Vj @ Vi.inverse() - M[testable]).max(axis=1) + rounding
    votes_g2o = np.count_nonzero(misfit_g2o < misfit_g2opy / 2)
    votes_g2opy = np.count_nonzero(misfit_g2opy < misfit_g2o / 2)

    says_nothing = (file.poses.values == file.poses.values[:1]).all()  # vertices that are missing, or all alike
    order_matters = len(edges) > 1 and edges.values[:, 3:6].any()  # translations alone commute
    if format is None and says_nothing and order_matters:
        raise refusal(
            path,
            edges.lines[0],
            "g2o writes SE3:EXPMAP poses from the camera to the world and g2opy the other way, and the vertices do "
            "not show whose these are; give --format g2o or --format g2opy (format= in Python)",
        )
    return bool(votes_g2opy > votes_g2o and not says_nothing)


def objective_for(file: GraphFile | None, objective: str) -> str:
    """The network's objective, for the one that the user named."""
    return "expmap" if objective == "g2o" and file is not None and file.space == "SE3:EXPMAP" else objective


def measurements(file: GraphFile, objective: str) -> list[Measurements]:
    """The file's edges and priors, with information in the units of the network's objective."""
    return [_measurements_of(file, records, objective) for records in file.edges if len(records)]


def _measurements_of(file: GraphFile, records: Records, objective: str) -> Measurements:
    kind = records.kind
    group = GROUPS[kind.space]
    ids = np.hstack([records.named("pose"), records.named("point")])
    value = elements(kind, records.values) if kind.role in ("edge", "prior") else records.values

    offset = None
    if kind.role in ("prior", "sighting"):
        offset = SE3.from_params(file.offsets(records)) if kind.names_offset else group.identity(len(ids))

    W = _swap_tangent_order(kind, records.information)
    if records.from_radians and not in_half_angles(group, objective):
        W = from_g2o_units(W)

    trusted = _is_odometry(ids, file.point_ids) if kind.role == "edge" else np.ones(len(ids), bool)
    return Measurements(kind.role, ids, value, offset, unrepeated(W), records.positions, trusted)


def _is_odometry(ends: np.ndarray, point_ids: np.ndarray) -> np.ndarray:
    """Whether two poses' ids are consecutive, apart from the ids that landmarks took between them."""
    low = np.minimum(ends[:, 0], ends[:, 1])
    high = np.maximum(ends[:, 0], ends[:, 1])
    taken = point_ids.searchsorted(high) - point_ids.searchsorted(low)
    return high - low == (taken + 1).astype(np.uint64)


# A record's numbers and what they stand for


def elements(kind: Kind, values: np.ndarray) -> Any:
    """The poses, or the relative poses, that these records hold."""
    X: Any
    if kind.fields == graph_kinds.XY_ANGLE:
        X = SE2.from_xyangle(values)
    elif kind.fields == graph_kinds.XYZ_QUATERNION:
        X = SE3.from_params(values)
    elif kind.fields == graph_kinds.SIM3_PARTS:
        X = Sim3.from_params(values[:, QUATERNION_FIRST.argsort()])
    else:
        X = Sim3.exp(values[:, ROTATION_FIRST])
    return X.inverse() if kind.is_inverted else X


def _numbers(kind: Kind, X: Any) -> np.ndarray:
    """The inverse of `elements`."""
    if kind.is_inverted:
        X = X.inverse()
    if kind.fields == graph_kinds.XY_ANGLE:
        return X.as_xyangle()
    if kind.fields == graph_kinds.XYZ_QUATERNION:
        return X.params
    if kind.fields == graph_kinds.SIM3_PARTS:
        return X.params[:, QUATERNION_FIRST]
    return X.log()[:, ROTATION_FIRST]


def _swap_tangent_order(kind: Kind, information: np.ndarray) -> np.ndarray:
    """Information from the record's order to hatvee's, or back."""
    if kind.space in ("SE2", "SE3"):
        return information
    order = ROTATION_FIRST[: kind.dof]
    return information.take(order, axis=1).take(order, axis=2)


# Writing


@dataclass(frozen=True)
class Source:
    """The file that was read, if any; the measurements that were added in Python; the ids that were given a value."""

    file: GraphFile | None
    added: tuple[Measurements, ...]
    given: np.ndarray

    def notes(self) -> list[str]:
        """Sentences on what was decided in reading the file."""
        if self.file is None:
            return []
        notes = self.file.notes.sentences()
        if self.file.poses.kind.is_inverted:
            notes.append("Read the vertices as g2opy does, from the world to the camera. The poses are their inverses.")
        return notes

    def write(self, path: FilePath, network: Network, state: State, left_out: np.ndarray) -> None:
        """Write a g2o file with the state as its vertices, and without the edges at the positions `left_out`."""
        file = self.file or _empty_file(network.group)
        for m in joined(self.added):
            file = _extended(file, m, to_half_angles=self._converts_added(network))
        edges = [records.chosen(~np.isin(records.positions, left_out)) for records in file.edges]
        fixed = np.append(network.ids, network.point_ids)[network.fixed]
        file = replace(file, edges=edges, fixed=fixed)
        poses = _vertex_numbers(file.poses, network.ids, state.poses)
        write_graph(path, file.with_vertices(network.ids, poses, network.point_ids, state.points))

    def _converts_added(self, network: Network) -> bool:
        """Whether information that was added per radian is written in g2o's units.

        It is not where the objective reads the file's own edges per radian, since a file must keep to one unit.
        """
        if in_half_angles(network.group, network.objective):  # it was converted when it was added
            return False
        own_edges = self.file.edges if self.file else []
        return not any(records.kind.dof == 6 and not records.from_radians for records in own_edges)


def _empty_file(group: type[Group]) -> GraphFile:
    for space, candidate in GROUPS.items():
        if group is candidate and (kind := graph_kinds.kind_to_write(space, "pose")):
            return GraphFile([], [Records.empty(kind)])
    raise InputError(f"a g2o file holds SE2, SE3 or Sim3 poses, and this graph is on {group}")


def _extended(file: GraphFile, m: Measurements, to_half_angles: bool) -> GraphFile:
    """The file with measurements that were added in Python, whose sensors have no offset."""
    kind = file.kind_for(m.kind)
    ids = m.ids
    if kind.names_offset:
        parameters, offset = with_identity_offset(file.parameters)
        file = replace(file, parameters=parameters)
        ids = np.column_stack([ids, np.full(len(ids), offset)])
    values = _numbers(kind, m.value) if isinstance(m.value, Group) else m.value
    W = _swap_tangent_order(kind, m.information)
    if to_half_angles and kind.space == "SE3" and kind.dof == 6:
        W = to_g2o_units(W)
    records = Records(kind.tag, ids, values, W, positions=m.positions, dialect=kind.dialect)
    return replace(file, edges=[*file.edges, records])


def _vertex_numbers(old: Records, ids: np.ndarray, poses: Any) -> np.ndarray:
    """The values of the new vertices. Those that also hold a camera keep the one they had."""
    numbers = _numbers(old.kind, poses)
    if old.kind.fields != graph_kinds.SIM3_LOG_CAMERA:
        return numbers
    cameras = np.tile(NO_CAMERA, (len(ids), 1))
    cameras[ids.searchsorted(old.ids[:, 0])] = old.values[:, -len(NO_CAMERA) :]
    return np.hstack([numbers, cameras])
