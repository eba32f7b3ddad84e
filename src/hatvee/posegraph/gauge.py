"""Rigid motions that priors leave free.

Priors may leave a map free to turn or shift, as one position prior does. hatvee then picks the placement that moves
the map's first pose least: its rotation first, and then its position.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hatvee.calculus import value_and_jacobian
from hatvee.posegraph.network import ENDS, Measurements, Network, State
from hatvee.posegraph.objectives import translation_size

FREE_EIGENVALUE = 1e-13  # of the priors' information, scaled to a unit diagonal
LEAST_SINGULAR_VALUE = 1e-7  # below it, the free motions do not move a coordinate
MOST_STEPS = 20
LAST_STEP = 1e-12


def returned_to_start(network: Network, state: State, start: State) -> State:
    """The state after the free motions that bring it nearest to `start`, or the same object if nothing is free."""
    count = len(network.ids)
    has_priors = any(len(nodes) == 1 for nodes in network.nodes)
    if not has_priors and not network.fixed[count:].any():
        return state
    part = network.part[:count]
    firsts = np.setdiff1d(part, part[network.held[:count]])  # the first pose of each part in which no pose is held
    if not len(firsts):
        return state
    number = np.full(network.size, -1)
    number[firsts] = np.arange(len(firsts))
    number = number[network.part]  # each node's place in `firsts`, or -1 if it stays still

    for _ in range(MOST_STEPS):
        first_poses = state.poses[firsts]
        H, g = _normal_equations(network, state, number, first_poses)
        free, step = _free_motions_and_step(H, g)
        if not free.any():
            break
        step = _steered(step, free, first_poses, start.poses[firsts])
        state = _moved(network, state, number, (first_poses + step) @ first_poses.inverse())
        if abs(step).max() < LAST_STEP:
            break
    return state


def _normal_equations(
    network: Network, state: State, number: np.ndarray, first_poses: Any
) -> tuple[np.ndarray, np.ndarray]:
    """H and g of the cost for a rigid motion of each part, written as a right perturbation of its first pose."""
    dof = network.group.dof
    H = np.zeros((len(first_poses), dof, dof))
    g = np.zeros((len(first_poses), dof, 1))
    for m, nodes in _ties_to_the_world(network, number):
        if m.kind == "landmark_prior":  # as a position prior on a pose that stands at the landmark
            group: Any = network.group
            X = group.from_parts(translation=state.points[nodes[0] - len(network.ids)])
            m = m._replace(kind="position")
        else:
            X = state.poses[nodes[0]]
        landmarks = [state.points[j - len(network.ids)] for j in nodes[1:]]
        residual, data = network.residual(m)
        e, J = value_and_jacobian(residual)(X, *landmarks, *data)
        part = number[nodes[0]]
        J = J @ X.between(first_poses[part]).adjoint()
        weighted = J.swapaxes(1, 2) @ m.information
        np.add.at(H, part, weighted @ J)
        np.add.at(g, part, weighted @ e[..., None])
    return H, g


def _ties_to_the_world(network: Network, number: np.ndarray) -> Iterator[tuple[Measurements, list[np.ndarray]]]:
    """The measurements that feel a rigid motion, with their nodes: priors, and what sees a fixed landmark."""
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        if m.kind == "edge":
            continue
        ties = (number[nodes[0]] >= 0) & ~network.fixed[nodes[0]]
        if len(ENDS[m.kind]) == 2:
            ties &= network.fixed[nodes[1]]
        if ties.any():
            yield m.chosen(np.flatnonzero(ties)), [end[ties] for end in nodes]


def _free_motions_and_step(H: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The motions that cost nothing, as orthonormal or zero columns; and the Gauss-Newton step in all others.

    A free motion may follow a curve, as a turn about one position prior does. The step leads back onto that curve.
    """
    diagonal = H.diagonal(axis1=1, axis2=2)
    scale = np.sqrt(np.maximum(diagonal, 1e-12 * diagonal.max(axis=1, keepdims=True) + 1e-200))
    values, vectors = np.linalg.eigh(H / scale[:, :, None] / scale[:, None, :])
    vectors = vectors / scale[:, :, None]
    is_free = (values < FREE_EIGENVALUE)[:, None, :]
    basis, _ = np.linalg.qr(vectors)  # the free eigenvectors come first, so the first columns span them
    pseudo_inverse = vectors / np.where(is_free, np.inf, values[:, None, :]) @ vectors.swapaxes(1, 2)
    return basis * is_free, -pseudo_inverse @ g


def _steered(step: np.ndarray, free: np.ndarray, poses: Any, targets: Any) -> np.ndarray:
    """The step, plus the `free` motion that brings the poses nearest to their targets."""
    t = translation_size(type(poses))
    wanted = targets - poses
    if t:
        wanted[:, :t] = poses.inverse().apply(targets.translation)
    for rows in slice(t, None), slice(t):  # the rotation, and then the translation with the freedom that is left
        U, S, Vt = np.linalg.svd(free[:, rows], full_matrices=False)
        S = np.where(S > LEAST_SINGULAR_VALUE, S, np.inf)
        motion_for = free @ (Vt.swapaxes(1, 2) / S[:, None] @ U.swapaxes(1, 2))
        step = step + motion_for @ (wanted[:, rows, None] - step[:, rows])
        free = free - motion_for @ free[:, rows]
    return step[..., 0]


def _moved(network: Network, state: State, number: np.ndarray, motions: Any) -> State:
    """The state after each part's rigid motion. Fixed landmarks stay."""
    count = len(network.ids)
    moves = (number >= 0) & ~network.held
    params = state.poses.params.copy()
    poses = np.flatnonzero(moves[:count])
    params[poses] = (motions[number[poses]] @ state.poses[poses]).params
    points = state.points.copy()
    landmarks = np.flatnonzero(moves[count:])
    if len(landmarks):
        points[landmarks] = motions[number[count + landmarks]].apply(points[landmarks])
    return State(network.group._of(params), points)
