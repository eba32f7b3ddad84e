"""Starting values for the poses and landmarks that were given none."""

from __future__ import annotations

import numpy as np

from hatvee.posegraph.forest import compose_along_forest
from hatvee.posegraph.network import Network, State, join


def filled(network: Network, state: State, known: np.ndarray) -> State:
    """Poses that are not `known` follow from edges, odometry first, and landmarks from their first sighting."""
    if known.all():
        return state
    n, (poses, points) = len(network.ids), state
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        if m.kind == "edge" and not known[:n].all():
            i, j = nodes
            order, given = np.argsort(abs(i - j) != 1, kind="stable"), np.flatnonzero(known[:n])
            ends = np.append(0 * given, i[order] + 1), np.append(given, j[order]) + 1  # node 0 is the world
            composed = compose_along_forest(n + 1, *ends, join([poses[given], m.value[order]]))[1:]
            poses = poses._of(np.where(known[:n, None], poses.params, composed.params))
        if m.kind == "sighting" and not known[n:].all():
            seen, first = np.unique(nodes[1], return_index=True)
            first, points = first[~known[seen]], points.copy()
            points[nodes[1][first] - n] = (poses[nodes[0][first]] @ m.offset[first]).apply(m.value[first])
    return State(poses, points)
