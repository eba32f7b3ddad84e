"""Between a file's records and a graph's measurements."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.formats import FilePath, GraphFile, Records, read_graph, to_g2o_units, write_graph
from hatvee.groups import SE2, SE3, SO3
from hatvee.posegraph.network import Measurements, Network, State, joined, unrepeated

TAGS: dict[Any, dict[Any, str]] = {
    SE2: {"edge": "EDGE_SE2", "prior": "EDGE_PRIOR_SE2", "position": "EDGE_PRIOR_SE2_XY", "sighting": "EDGE_SE2_XY"},
    SE3: {
        "edge": "EDGE_SE3:QUAT",
        "prior": "EDGE_SE3_PRIOR",
        "position": "EDGE_SE3_PRIORXYZ",
        "sighting": "EDGE_SE3_TRACKXYZ",
    },
}


def read(path: FilePath, **options: Any) -> GraphFile:
    return read_graph(path, quaternions_from_rpy=lambda angles: SO3.from_euler("xyz", angles).as_quat(), **options)


def elements(values: np.ndarray) -> Any:
    return SE2.from_xyangle(values) if values.shape[1] == 3 else SE3.from_params(values)


def numbers(X: Any) -> np.ndarray:
    return X.as_xyangle() if isinstance(X, SE2) else X.params if isinstance(X, SE3) else X


def measurements(file: GraphFile, records: Records) -> Measurements:
    """All is trusted but an edge between ids that are not consecutive."""
    group = SE2 if file.dimension == 2 else SE3
    kind = next(kind for kind, tag in TAGS[group].items() if tag == records.tag)
    ids = np.hstack([records.named("pose"), records.named("point")])
    value, offset = elements(records.values) if kind in ("edge", "prior") else records.values, None
    if kind in ("prior", "sighting"):
        offset = elements(file.offsets(records)) if group is SE3 else group.identity(len(ids))
    trusted = ids.max(axis=1) - ids.min(axis=1) == 1 if kind == "edge" else np.ones(len(ids), bool)
    return Measurements(kind, ids, value, offset, unrepeated(records.information), records.positions, trusted)


@dataclass(frozen=True)
class Source:
    """The file that was read, if any; the measurements that were added in Python; the ids that were given a value."""

    file: GraphFile | None
    added: tuple[Measurements, ...]
    given: np.ndarray

    def write(self, path: FilePath, network: Network, state: State, left_out: np.ndarray) -> None:
        if network.group not in TAGS:
            raise InputError(f"a g2o file holds SE2 or SE3 poses, and this graph is on {network.group}")
        file = self.file or GraphFile([])
        for m in joined(self.added):
            file = self._extended(file, m, network)
        fixed = np.append(network.ids, network.point_ids)[network.fixed]
        file = replace(file, edges=[_without(records, left_out) for records in file.edges], fixed=fixed)
        write_graph(path, file.with_vertices(network.ids, numbers(state.poses), network.point_ids, state.points))

    def _extended(self, file: GraphFile, m: Measurements, network: Network) -> GraphFile:
        """A graph that was read keeps its file's units. Any other is written in g2o's."""
        ids, W = m.ids, m.information
        if W.shape[-1] == 6 and self.file is None and network.objective != "g2o":
            W = to_g2o_units(W)
        if network.group is SE3 and m.offset is not None:  # which a parameter must name
            old, (offsets, which) = file.parameters, np.unique(m.offset.params, axis=0, return_inverse=True)
            new = np.setdiff1d(np.arange(len(old) + len(offsets), dtype=np.uint64), old.ids)
            new = new[: len(offsets)]
            parameters = Records(old.tag, np.append(old.ids, new), np.vstack([old.values, offsets]))
            file, ids = replace(file, parameters=parameters), np.column_stack([ids, new[which.ravel()]])
        records = Records(TAGS[network.group][m.kind], ids, numbers(m.value), W, positions=m.positions)
        return replace(file, edges=[*file.edges, records])


def _without(records: Records, positions: np.ndarray) -> Records:
    kept = ~np.isin(records.positions, positions)
    if kept.all():
        return records
    ids, values, information = records.ids[kept], records.values[kept], records.information[kept]
    return Records(records.tag, ids, values, information, positions=records.positions[kept])
