"""Read g2o, TORO and iSAM pose graphs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.graph import GraphFile, Notes, Records, among, distinct, with_identity_offset
from hatvee.formats.graph_checks import (
    check_edges,
    check_information,
    check_one_space,
    check_shared_ids,
    ids_named,
    once_each,
)
from hatvee.formats.graph_dialects import FORMATS, choose_readings, in_g2o_terms
from hatvee.formats.graph_kinds import KINDS, READINGS, Kind, find_kind
from hatvee.formats.graph_scanner import Scan, Table, concatenated, scan_graph
from hatvee.formats.graph_unread import ignored_vertex_ids, place_unread
from hatvee.formats.text import FilePath, refusal


def read_graph(
    path: FilePath,
    *,
    quaternions_from_rpy: Callable[[np.ndarray], np.ndarray],
    format: str | None = None,
    ignore: str | Collection[str] = (),
    repair: bool = False,
    blocks_only: bool = False,
    poses_only: bool = False,
) -> GraphFile:
    """Read and check a file. TORO's and iSAM's records arrive as their g2o equivalents.

    `quaternions_from_rpy` takes `(n, 3)` roll, pitch and yaw, with R = Rz Ry Rx, to `(n, 4)` quaternions
    x y z w. It is called only for VERTEX3 and EDGE3.

    `format` is one of `FORMATS`, or None to go by the file's evidence. SE3:EXPMAP records always arrive in the
    dialect "g2o", since telling it from "g2opy" takes the composition of poses.

    `ignore` names tags to leave out. Their lines are kept for writing, and are not counted among the edges.
    `poses_only` passes over all lines but the poses' vertices and the edges that show their dialect.

    Information comes back positive semidefinite (see `clean_information`), or the file is refused. `repair`
    first drops the translation-rotation terms of indefinite matrices. `blocks_only` is for an objective that
    never reads those terms: they are returned unchecked, and only the two diagonal blocks are semidefinite.

    >>> read_graph("missing.g2o", quaternions_from_rpy=lambda a: SO3.from_euler("xyz", a).as_quat())
    Traceback (most recent call last):
    hatvee.errors.InputError: missing.g2o: cannot be read: No such file or directory
    """
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    _check_options(format, ignored)
    scan = scan_graph(path, ignored, _bears_on_poses if poses_only else None)
    if not any("pose" in table.kind.slots for table in scan.tables):
        missing = "vertices of poses" if poses_only else "edges or vertices that name a pose"
        raise refusal(path, None, f"there are no {missing}")

    # Interpret each tag's numbers.
    choose_readings(path, scan.tables, format)
    notes = _notes_on(scan, ignored)
    scan.tables = [in_g2o_terms(path, table, quaternions_from_rpy) for table in scan.tables]
    check_one_space(path, scan.tables)
    edges = [table for table in _with_priors_on_poses(scan.tables) if table.kind.dof]
    vertices_and_offsets = _by_kind([table for table in scan.tables if not table.kind.dof])
    tables = edges + [once_each(path, table) for table in vertices_and_offsets]

    # Bring poses and points into one set of ids.
    poses = ids_named(tables, "pose")
    points = ids_named(tables, "point")
    notes.point_shift = _point_shift(path, tables, poses, points)
    fixed, fixes_of_ignored = _fixed_ids(path, scan, poses, points, notes.point_shift)
    kept = place_unread(scan, notes.point_shift)
    kept.last.extend(f"FIX {one}" for one in fixes_of_ignored)

    # Assemble the graph, and check its edges.
    notes.repaired = check_information(path, edges, repair, blocks_only)
    graph = GraphFile([], fixed=fixed, kept=kept, notes=notes)
    graph = _with_records(graph, [_with_points_shifted(table, notes.point_shift) for table in tables])
    check_edges(path, graph)
    _refuse_cut_edge(path, scan)
    return graph


def _check_options(format: str | None, ignored: set[str]) -> None:
    if format is not None and format not in FORMATS:
        raise InputError(f"the format is {format!r:.80}; it must be one of {', '.join(FORMATS)}, or None")
    for tag in sorted(ignored & READINGS.keys()):
        if READINGS[tag][0].is_vertex:
            raise InputError(f"{tag} cannot be ignored, since the solved vertices are written in its place")


def _bears_on_poses(tag: str) -> bool:
    return tag in READINGS and (READINGS[tag][0].role == "pose" or READINGS[tag][0].space == "SE3:EXPMAP")


def _notes_on(scan: Scan, ignored: set[str]) -> Notes:
    weighted: Counter[str] = Counter()
    for table in scan.tables:
        if table.kind.dof:
            weighted[table.kind.dialect] += len(table.bare) - int(np.count_nonzero(table.bare))
    return Notes(
        without_information=sum(int(np.count_nonzero(table.bare)) for table in scan.tables),
        toro_edges=weighted["toro"],
        isam_edges=weighted["isam"],
        gtsam_edges=weighted["gtsam"],
        ignored=dict(Counter(line.tag for line in scan.unread if line.tag in ignored)),
    )


def _with_priors_on_poses(tables: list[Table]) -> list[Table]:
    """A point's prior is a pose's, as RTAB-Map means it, if the rest of the file has that id as a pose only."""
    result = [table for table in tables if table.kind.role != "landmark_prior"]
    priors = [table for table in tables if table.kind.role == "landmark_prior"]
    if not priors:
        return tables
    poses = ids_named(result, "pose")
    points = ids_named(result, "point")
    for table in priors:
        on_pose = among(table.ids[:, 0], poses) & ~among(table.ids[:, 0], points)
        result.append(table.chosen(~on_pose))
        result.append(replace(table.chosen(on_pose), kind=find_kind(table.kind.tag, "rtabmap") or table.kind))
    return [table for table in result if len(table.ids)]


def _by_kind(tables: list[Table]) -> list[Table]:
    """One table for each kind, in the order of `KINDS`. Edges whose information was converted stay apart."""
    alike: dict[tuple[Kind, bool], list[Table]] = defaultdict(list)
    for table in sorted(tables, key=lambda table: KINDS.index(table.kind)):
        alike[table.kind, table.from_radians].append(table)
    return [_interleaved(same) for same in alike.values()]


def _interleaved(tables: list[Table]) -> Table:
    """Tables that were spelled with different tags, as one in the order of the file."""
    if len(tables) == 1:
        return tables[0]
    whole = replace(concatenated(tables), text=[])
    return whole.chosen(whole.lines.argsort())


def _point_shift(path: FilePath, tables: list[Table], poses: np.ndarray, points: np.ndarray) -> int:
    """What to add to the points' ids, since g2o has one set of ids: 0, or the first power of ten above the poses'."""
    shared = points[among(points, poses)]
    if not len(shared):
        return 0
    check_shared_ids(path, tables, shared)
    shift = 10 ** len(str(max(poses[-1], points[-1])))
    if shift + int(points[-1]) >= 2**64:
        cause = f"id {shared[0]} is both a pose and a point, and the ids are too large to renumber the points"
        raise refusal(path, None, cause)
    return shift


def _with_points_shifted(table: Table, shift: int) -> Table:
    columns = table.columns("point")
    if not (shift and columns):
        return table
    ids = table.ids.copy()
    ids[:, columns] += np.uint64(shift)
    return replace(table, ids=ids, text=[])


def _fixed_ids(
    path: FilePath, scan: Scan, poses: np.ndarray, points: np.ndarray, point_shift: int
) -> tuple[np.ndarray, list[int]]:
    """The poses and points that FIX lines name, and the ignored vertices that they name. A shared id is the pose's."""
    if not len(scan.fixed):
        return scan.fixed, []
    is_pose = among(scan.fixed, poses)
    is_point = among(scan.fixed, points) & ~is_pose
    is_ignored = among(scan.fixed, ignored_vertex_ids(scan)) & ~is_pose & ~is_point
    unknown = ~(is_pose | is_point | is_ignored)
    if unknown.any():
        row = unknown.argmax()
        raise refusal(path, scan.fix_lines[row], f"FIX names id {scan.fixed[row]}, which no vertex or edge has")
    fixed = np.concatenate([scan.fixed[is_pose], scan.fixed[is_point] + np.uint64(point_shift)])
    return distinct(fixed), scan.fixed[is_ignored].tolist()


def _with_records(graph: GraphFile, tables: list[Table]) -> GraphFile:
    """The graph with the tables as its parameters, vertices and edges."""
    parameters = graph.parameters
    vertices = []
    edges = []
    for table in tables:
        if table.kind.role == "offset":
            parameters = _records(table)
        elif table.kind.is_vertex:
            vertices.append(_records(table))
        else:
            edges.append(table)

    for table in edges:
        if table.ids.shape[1] < len(table.kind.slots):  # iSAM's sightings have no offset, and g2o's must name one
            parameters, offset = with_identity_offset(parameters)
            table.ids = np.column_stack([table.ids, np.full(len(table.ids), offset)])
    edge_lines = np.sort(np.concatenate([np.empty(0, np.int64), *(table.lines for table in edges)]))
    numbered = [_records(table, edge_lines.searchsorted(table.lines)) for table in _by_kind(edges)]
    return replace(graph, edges=numbered, vertices=vertices, parameters=parameters)


def _records(table: Table, positions: np.ndarray | None = None) -> Records:
    """A table as read-only records. Edges have `positions`."""
    kind = table.kind
    ids = np.ascontiguousarray(table.ids)
    values = np.ascontiguousarray(table.values)
    if positions is None:
        records = Records(kind.tag, ids, values, lines=table.lines, dialect=kind.dialect)
    else:
        W = np.ascontiguousarray(table.weights)
        records = Records(kind.tag, ids, values, W, table.lines, positions, kind.dialect, table.from_radians)
        records.source.extend(table.text)
    for array in records.ids, records.values, records.information, records.lines, records.positions:
        array.flags.writeable = False
    return records


def _refuse_cut_edge(path: FilePath, scan: Scan) -> None:
    """A file that was cut off just after a measurement would pass for one whose last edge has no information."""
    for table in scan.tables:
        if table.lines[-1] != scan.unfinished_line or len(table.lines) == 1:
            continue
        if table.bare[-1] and not table.bare[:-1].any():
            cause = "the file seems to be cut off: it ends without a newline, and only its last edge has no information"
            raise refusal(path, scan.unfinished_line, cause)
