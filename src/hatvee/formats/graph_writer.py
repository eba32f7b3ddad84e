"""Write pose graphs in g2o's format."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.atomic import write_text
from hatvee.formats.graph import GraphFile, Records, distinct, split_lines
from hatvee.formats.information import to_upper
from hatvee.formats.text import FilePath
from hatvee.formats.writing import checked_ids, format_rows


def write_graph(path: FilePath, graph: GraphFile) -> None:
    """Write parameters, vertices with their sensor data, edges, FIX lines, and last what was not read.

    g2o needs vertices before edges, and GTSAM's 2D reader loses the edges that follow a comment or a FIX.
    Edges that came from a g2o file keep their order and their text, unless they were repaired or given unit
    information. Only the vertices that `graph` holds are written: see `GraphFile.with_vertices`.

    >>> import os
    >>> edge = Records("EDGE_SE2", np.array([[0, 1]]), np.zeros((1, 3)), np.eye(3)[None])
    >>> write_graph(os.devnull, GraphFile([edge]).with_vertices(np.arange(2), np.zeros((2, 3))))
    """
    spaces = sorted({records.kind.space for records in (*graph.vertices, *graph.edges)})
    if len(spaces) > 1:
        raise InputError(f"the graph has records of {' and '.join(spaces)}; all its poses must have one type")
    fixed = distinct(checked_ids("the fixed ids", graph.fixed).ravel())
    write_text(
        path,
        _text(graph.parameters),
        _ended(graph.kept.first),
        _vertices(graph),
        _edges(graph),
        format_rows(fixed[:, None], tag="FIX"),
        _ended(graph.kept.last),
    )


def _text(records: Records) -> Iterable[str]:
    if records.source:
        return records.source
    upper = [to_upper(records.information)] if records.kind.dof else []
    return format_rows(records.ids, records.values, *upper, tag=records.tag)


def _ended(lines: Iterable[str]) -> Iterator[str]:
    return (line + "\n" for line in lines)


def _vertices(graph: GraphFile) -> Iterable[str]:
    """Vertices in the order of their ids, each followed by its sensor data."""
    owners = np.array([owner for owner, _ in graph.kept.attached], np.uint64)
    keys = np.concatenate([*(records.ids[:, 0] for records in graph.vertices), owners])
    return _sorted(chain(*map(_text, graph.vertices), _ended(line for _, line in graph.kept.attached)), keys)


def _edges(graph: GraphFile) -> Iterable[str]:
    """Edges in the order of their positions. Those without positions come last."""
    last = np.iinfo(np.int64).max
    keys = [r.positions if len(r.positions) == len(r) else np.full(len(r), last) for r in graph.edges]
    return _sorted(chain(*map(_text, graph.edges)), np.concatenate([np.empty(0, np.int64), *keys]))


def _sorted(blocks: Iterable[str], keys: np.ndarray) -> Iterable[str]:
    """The lines of the blocks in the order of their keys. Lines with one key keep their order."""
    if (keys[1:] >= keys[:-1]).all():
        return blocks
    lines = split_lines(blocks)
    return _ended(map(lines.__getitem__, np.argsort(keys, kind="stable").tolist()))
