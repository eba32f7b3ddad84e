"""Every measurement of a network as an edge X[j] ≈ X[i] Z, which is the one form that the chordal guess knows.

A landmark counts as a pose whose rotation nothing weighs. A prior is an edge from the world, which is one more node.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hatvee.posegraph.network import Measurements, Network, join


class Links(NamedTuple):
    """Each field has one item for each measurement."""

    i: np.ndarray
    j: np.ndarray
    Z: Any
    information: np.ndarray


def as_links(network: Network) -> Links:
    """The world is node `network.size`."""
    batches = []
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        i = nodes[0] if len(nodes) == 2 else np.full(len(m.ids), network.size)
        batches.append(Links(i, nodes[-1], *_as_relative_poses(network.group, m)))
    return Links(*map(join, zip(*batches, strict=True)))


def _as_relative_poses(group: Any, m: Measurements) -> tuple[Any, np.ndarray]:
    """Z and its information."""
    if m.kind == "edge":
        return m.value, m.information
    if m.kind == "prior":
        return m.value @ m.offset.inverse(), m.information

    information = np.zeros((len(m.ids), group.dof, group.dof))
    if m.kind == "bearing":  # it gives no distance, so it weighs nothing here; see `start.triangulated`
        return group.identity(len(m.ids)), information
    information[:, : group.point_size, : group.point_size] = m.information
    Z = group.from_parts(translation=m.value)
    return (Z if m.offset is None else m.offset @ Z), information
