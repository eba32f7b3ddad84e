"""The rules that hold between the records of a pose-graph file."""

from collections.abc import Iterable, Sequence

import numpy as np

from hatvee.formats.graph import OFFSET_TAG, GraphFile, Records, among
from hatvee.formats.text import FilePath, refusal


def check_dimension(path: FilePath, records: Iterable[Records]) -> None:
    first_line: dict[int, int] = {}
    for line, dimension in sorted((r.lines[0], r.kind.dimension) for r in records if r.tag != OFFSET_TAG):
        first_line.setdefault(dimension, line)
    if len(first_line) > 1:
        (old, old_line), (new, line) = first_line.items()
        cause = f"a {new}D record follows the {old}D record of line {old_line}; a graph is all 2D or all 3D"
        raise refusal(path, line, cause)


def once_each(path: FilePath, records: Records) -> Records:
    """Sort vertices or parameters by id. One that is repeated must have the same values."""
    order = np.argsort(records.ids[:, 0], kind="stable")
    ids, values, lines = records.ids[order, 0], records.values[order], records.lines[order]
    repeats = np.flatnonzero(ids[1:] == ids[:-1]) + 1
    same = values[repeats] == values[repeats - 1]
    if records.kind.values == 7:  # q and -q are one rotation
        same[(values[repeats, 3:] == -values[repeats - 1, 3:]).all(axis=1), 3:] = True
    conflicts = repeats[~same.all(axis=1)]
    if len(conflicts):
        row = conflicts[lines[conflicts].argmin()]
        cause = f"{records.kind.slots[0]} {ids[row]} already has different values on line {lines[row - 1]}"
        raise refusal(path, lines[row], cause)
    ids, values, lines = (np.delete(array, repeats, axis=0) for array in (ids, values, lines))
    return Records(records.tag, ids, values, lines=lines)


def check_ids(path: FilePath, graph: GraphFile, fixed: np.ndarray, fix_lines: np.ndarray) -> None:
    """No self-loop, no id that is both a pose and a point, and no FIX or parameter that names nothing."""
    for edges in graph.edges:
        if edges.kind.slots == ("pose", "pose") and (loops := edges.ids[:, 0] == edges.ids[:, 1]).any():
            row = loops.argmax()
            raise refusal(path, edges.lines[row], f"a self-loop: the edge joins pose {edges.ids[row, 0]} to itself")
        wanted = edges.named("parameter").ravel()
        if (missing := ~among(wanted, graph.parameters.ids[:, 0])).any():
            row = missing.argmax()
            cause = f"the edge names parameter {wanted[row]}, which no {OFFSET_TAG} line defines"
            raise refusal(path, edges.lines[row], cause)

    if (clashes := among(graph.point_ids, graph.pose_ids)).any():
        clash, records = graph.point_ids[clashes.argmax()], [*graph.vertices, *graph.edges]
        uses = sorted((_first_use(records, slot, clash), slot) for slot in ("pose", "point"))
        (old_line, old), (line, new) = uses
        cause = f"id {clash} is a {new} here and a {old} on line {old_line}; poses and points cannot share ids"
        raise refusal(path, line, cause)

    if (missing := ~(among(fixed, graph.pose_ids) | among(fixed, graph.point_ids))).any():
        row = missing.argmax()
        raise refusal(path, fix_lines[row], f"FIX names id {fixed[row]}, which no vertex or edge has")


def _first_use(records: Sequence[Records], slot: str, wanted: np.uint64) -> int:
    return np.concatenate([r.lines[(r.named(slot) == wanted).any(axis=1)] for r in records]).min()
