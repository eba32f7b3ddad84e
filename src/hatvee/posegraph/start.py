"""Starting values for the poses and landmarks that were given none."""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.groups import SO2
from hatvee.posegraph.forest import compose_along_forest
from hatvee.posegraph.network import ENDS, Network, State, join

LEAST_PARALLAX = 1e-3  # rad; rays that are more nearly parallel give no distance


def filled(network: Network, state: State, known: np.ndarray) -> State:
    """The state with a value for each node that is not `known`.

    Poses follow from the edges. A landmark is at its first sighting or prior, or else where its bearings meet.
    """
    count = len(network.ids)
    poses = state.poses
    if not known[:count].all() and network.measurements[0].kind == "edge":
        poses = _composed(network, poses, known[:count])
    if known[count:].all():
        return State(poses, state.points)

    points = state.points.copy()
    missing = ~known[count:]
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        if m.kind in ("sighting", "landmark_prior"):
            landmarks, first = np.unique(nodes[-1] - count, return_index=True)
            places = m.value[first]
            if m.kind == "sighting":
                places = (poses[nodes[0][first]] @ m.offset[first]).apply(places)
            wanted = missing[landmarks]
            points[landmarks[wanted]] = places[wanted]
            missing[landmarks] = False
    return triangulated(network, State(poses, points), np.flatnonzero(missing))


def _composed(network: Network, poses: Any, known: np.ndarray) -> Any:
    """The poses, with those that are not `known` composed along the edges, odometry first."""
    i, j = network.nodes[0]
    order = np.argsort(abs(i - j) != 1, kind="stable")
    given = np.flatnonzero(known)
    # A new node 0 is the world. Each given pose is an edge from it, and those edges come first.
    sources = np.append(np.zeros_like(given), i[order] + 1)
    targets = np.append(given, j[order]) + 1
    Z = join([poses[given], network.measurements[0].value[order]])
    composed = compose_along_forest(len(poses) + 1, sources, targets, Z)[1:]
    return poses._of(np.where(known[:, None], poses.params, composed.params))


def seen_only_by_bearings(network: Network) -> np.ndarray:
    """The landmarks, numbered from 0, that may move and whose distance nothing measures."""
    count = len(network.ids)
    wanted = ~network.held[count:]
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        if m.kind != "bearing" and ENDS[m.kind][-1] == "landmark":
            wanted[nodes[-1] - count] = False
    return wanted.nonzero()[0]


def triangulated(network: Network, state: State, landmarks: np.ndarray) -> State:
    """The state with these landmarks, numbered from 0, where their bearings meet."""
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        if m.kind == "bearing" and len(landmarks):
            seen = nodes[1] - len(network.ids)
            rows = np.flatnonzero(np.isin(seen, landmarks))
            X = state.poses[nodes[0][rows]]
            directions = (X.rotation @ SO2.exp(m.value[rows])).apply([1.0, 0.0])
            map_size = float(state.poses.translation.std(axis=0).max()) or 1.0
            which, ray_of = np.unique(seen[rows], return_inverse=True)
            points = state.points.copy()
            points[which] = _intersections(X.translation, directions, ray_of, map_size)
            return State(state.poses, points)
    return state


def _intersections(origins: np.ndarray, directions: np.ndarray, bundle: np.ndarray, distance: float) -> np.ndarray:
    """For each bundle of rays, the point nearest to all. Where they do not meet ahead, one at this `distance`."""
    _, first = np.unique(bundle, return_index=True)
    fallback = origins[first] + distance * directions[first]
    across = np.eye(2) - directions[:, :, None] * directions[:, None, :]  # projects onto a ray's normal
    H = np.tile(LEAST_PARALLAX**2 * np.eye(2), (len(first), 1, 1))
    g = np.zeros((len(first), 2, 1))
    np.add.at(H, bundle, across)
    np.add.at(g, bundle, across @ (origins - fallback[bundle])[:, :, None])
    points = fallback + np.linalg.solve(H, g)[:, :, 0]
    depths = np.einsum("ni,ni->n", points[bundle] - origins, directions)
    ahead = np.bincount(bundle, depths > LEAST_PARALLAX * distance) > np.bincount(bundle) / 2
    return np.where(ahead[:, None], points, fallback)
