"""Find a place for the lines of a pose-graph file that are not read, so that they can be written back."""

import numpy as np

from hatvee.formats.graph import Kept, distinct
from hatvee.formats.graph_kinds import ATTACHED_TAGS, READINGS
from hatvee.formats.graph_scanner import Scan


def place_unread(scan: Scan, point_shift: int) -> Kept:
    """Parameters go first, a vertex's data stays behind it, and all else goes last.

    g2o gives a line of data to the vertex above it. An ignored tag is taken for such data unless it is named like
    a vertex or an edge, or an edge stands between it and that vertex.
    """
    kept = Kept()
    if not scan.unread:
        return kept
    vertex_on_line = _vertices_by_line(scan, point_shift)
    numbers = np.array([line.number for line in scan.unread])
    vertices_above = _last_above(numbers, [table.lines for table in scan.tables if table.kind.is_vertex])
    edges_above = _last_above(numbers, [table.lines for table in scan.tables if table.kind.dof])

    ignored_vertex = 0  # the lines of the latest ones
    ignored_edge = 0
    for line, vertex, edge in zip(scan.unread, vertices_above, edges_above, strict=True):
        if line.tag.startswith("PARAMS_"):
            kept.first.append(line.text)
        elif line.tag in ("#", "FIX"):
            kept.last.append(line.text)
        elif _is_vertex(line.tag):
            ignored_vertex = line.number
            kept.last.append(line.text)
        elif line.tag.startswith("EDGE") or line.tag in READINGS:
            ignored_edge = line.number
            kept.last.append(line.text)
        elif vertex > ignored_vertex and (line.tag in ATTACHED_TAGS or vertex > max(edge, ignored_edge)):
            kept.attached.append((vertex_on_line[vertex], line.text))
        elif line.tag in ATTACHED_TAGS and not ignored_vertex:  # no vertex is above it, and none must come to be
            kept.first.append(line.text)
        else:
            kept.last.append(line.text)
    return kept


def ignored_vertex_ids(scan: Scan) -> np.ndarray:
    """The ids of the vertices whose tags are ignored, sorted."""
    ids = []
    for line in scan.unread:
        if _is_vertex(line.tag):
            word = "".join(line.text.split(None, 2)[1:2])
            if word.isdecimal() and len(word) <= 20 and int(word) < 2**64:
                ids.append(int(word))
    return distinct(np.array(ids, np.uint64))


def _is_vertex(tag: str) -> bool:
    return tag.startswith("VERTEX") and tag not in ATTACHED_TAGS


def _vertices_by_line(scan: Scan, point_shift: int) -> dict[int, int]:
    vertex_on_line: dict[int, int] = {}
    for table in scan.tables:
        if table.kind.is_vertex:
            shift = np.uint64(point_shift if table.kind.role == "point" else 0)
            vertex_on_line.update(zip(table.lines.tolist(), (table.ids[:, 0] + shift).tolist(), strict=True))
    return vertex_on_line


def _last_above(numbers: np.ndarray, lines: list[np.ndarray]) -> list[int]:
    """For each line number, the last of `lines` above it, or 0."""
    candidates = np.sort(np.concatenate([[0], *lines]))
    return candidates[candidates.searchsorted(numbers) - 1].tolist()
