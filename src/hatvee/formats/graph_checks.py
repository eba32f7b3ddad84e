"""The rules that hold between the records of a pose-graph file, and for their information."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hatvee.formats.graph import GraphFile, among, distinct, split_lines
from hatvee.formats.graph_kinds import OFFSET_TAG, XYZ_QUATERNION
from hatvee.formats.graph_scanner import Table
from hatvee.formats.information import diagonal_blocks, to_upper
from hatvee.formats.text import FilePath, counted, refusal
from hatvee.formats.writing import format_rows
from hatvee.weights import clean_information


def check_one_space(path: FilePath, tables: Iterable[Table]) -> None:
    """All poses have one type. An offset that no edge uses does not count."""
    tables = sorted((table for table in tables if table.kind.role != "offset"), key=lambda table: table.lines[0])
    first = tables[0]
    for table in tables:
        old, new = first.kind, table.kind
        if new.dimension != old.dimension:
            cause = f"a {new.dimension}D record follows the {old.dimension}D record of line {first.lines[0]}"
            raise refusal(path, table.lines[0], f"{cause}; a graph is all 2D or all 3D")
        if new.space != old.space:
            cause = f"{new.tag} follows the {old.tag} of line {first.lines[0]}"
            raise refusal(path, table.lines[0], f"{cause}; all poses of a graph must have one type")
        if new.is_inverted != old.is_inverted:
            cause = f"this {new.tag} has {new.fields}, and the {old.tag} of line {first.lines[0]} has {old.fields}"
            raise refusal(path, table.lines[0], f"{cause}; a graph must keep to one layout")


def once_each(path: FilePath, table: Table) -> Table:
    """Sort vertices or parameters by id. One that is repeated must have the same values."""
    if (table.ids[1:] > table.ids[:-1]).all():
        return table
    order = np.lexsort([table.lines, table.ids[:, 0]])
    ids = table.ids[order]
    values = table.values[order]
    lines = table.lines[order]

    repeats = np.flatnonzero(ids[1:, 0] == ids[:-1, 0]) + 1
    same = values[repeats] == values[repeats - 1]
    if table.kind.fields == XYZ_QUATERNION:  # q and -q are one rotation
        flipped = (values[repeats, 3:] == -values[repeats - 1, 3:]).all(axis=1)
        same[flipped, 3:] = True
    conflicts = repeats[~same.all(axis=1)]
    if len(conflicts):
        row = conflicts[lines[conflicts].argmin()]
        cause = f"{table.kind.slots[0]} {ids[row, 0]} already has different values on line {lines[row - 1]}"
        raise refusal(path, lines[row], cause)

    kept = np.ones(len(ids), bool)
    kept[repeats] = False
    return replace(table, ids=ids, values=values, lines=lines).chosen(kept)


def ids_named(tables: Iterable[Table], slot: str) -> np.ndarray:
    """The ids that these tables name as a "pose" or as a "point", sorted."""
    columns = [table.ids[:, column] for table in tables for column in table.columns(slot)]
    return distinct(np.concatenate([np.empty(0, np.uint64), *columns]))


def check_shared_ids(path: FilePath, tables: list[Table], shared: np.ndarray) -> None:
    """Poses and points may be numbered apart. But an id whose only vertex is a point is not a pose too."""
    vertices = [table for table in tables if table.kind.is_vertex]
    mistaken = shared[among(shared, ids_named(vertices, "point")) & ~among(shared, ids_named(vertices, "pose"))]
    if len(mistaken):
        uses = sorted((_first_line_naming(tables, slot, mistaken[0]), slot) for slot in ("pose", "point"))
        (old_line, old), (line, new) = uses
        cause = f"id {mistaken[0]} is a {new} here and a {old} on line {old_line}, and only the point has a vertex"
        raise refusal(path, line, cause)


def _first_line_naming(tables: list[Table], slot: str, wanted: np.uint64) -> int:
    lines = [table.lines[(table.ids[:, table.columns(slot)] == wanted).any(axis=1)] for table in tables]
    return int(np.concatenate(lines).min())


def check_edges(path: FilePath, graph: GraphFile) -> None:
    """No edge joins a pose to itself, or names a parameter that does not exist."""
    for edges in graph.edges:
        if edges.kind.role == "edge":
            loops = edges.ids[:, 0] == edges.ids[:, 1]
            if loops.any():
                row = loops.argmax()
                raise refusal(path, edges.lines[row], f"a self-loop: the edge joins pose {edges.ids[row, 0]} to itself")
        if edges.kind.names_offset:
            missing = ~among(edges.ids[:, -1], graph.parameters.ids[:, 0])
            if missing.any():
                row = missing.argmax()
                cause = f"the edge names parameter {edges.ids[row, -1]}, which no {OFFSET_TAG} line defines"
                raise refusal(path, edges.lines[row], cause)


def check_information(path: FilePath, tables: Iterable[Table], repair: bool, blocks_only: bool) -> int:
    """Remove rounding from the edges' information, and refuse what is indefinite. Returns how many were repaired.

    See `read_graph` for the two options.
    """
    repaired = 0
    refused_lines = []
    repairable = True
    for table in tables:
        table.weights, indefinite = clean_information(table.weights)
        rows = np.flatnonzero(indefinite)
        if not len(rows):
            continue
        blocks = diagonal_blocks(table.weights[rows], table.kind.dimension)
        cleaned, hopeless = clean_information(blocks)
        if hopeless.any():
            repairable = False
            refused_lines.append(table.lines[rows[hopeless] if repair or blocks_only else rows])
        elif repair:
            table.weights[rows] = cleaned
            _rewrite_information(table, rows)
            repaired += len(rows)
        elif blocks_only:
            table.weights[rows] = cleaned + (table.weights[rows] - blocks)
        else:
            refused_lines.append(table.lines[rows])

    if refused_lines:
        lines = np.concatenate(refused_lines)
        advice = "--repair (repair=True in Python) drops their translation-rotation terms"
        if not repairable:
            advice = "dropping the translation-rotation terms would not repair them all"
        cause = f"the information is indefinite in {counted(len(lines), 'edge')}, of which this is the first"
        raise refusal(path, lines.min(), f"{cause}; {advice}")
    return repaired


def _rewrite_information(table: Table, rows: np.ndarray) -> None:
    """Put the information that these edges now have into their text."""
    if not table.text:
        return
    lines = split_lines(table.text)
    triangles = split_lines(format_rows(to_upper(table.weights[rows])))
    for row, triangle in zip(rows.tolist(), triangles, strict=True):
        measurement = lines[row].rsplit(None, table.kind.triangle)[0]
        lines[row] = f"{measurement} {triangle}"
    table.text = ["\n".join(lines) + "\n"]
