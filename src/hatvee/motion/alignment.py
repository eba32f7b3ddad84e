"""The motion that takes an estimate into its reference's world, from poses that are already paired."""

from __future__ import annotations

import numpy as np

from hatvee import groups
from hatvee.errors import InputError
from hatvee.groups import Group
from hatvee.groups.access import linear_group
from hatvee.groups.affine import Rigid
from hatvee.groups.rn import Translation
from hatvee.groups.rotation import Rotation
from hatvee.motion.evaluation import Alignment, CommonParts, common_parts

NEGLIGIBLE = 1e-13  # a singular value below this share of the largest is rounding
FARTHEST = 1e140  # from the mean position; sums of squares stay finite below it


def best_fit(poses: Group, reference: Group, scale: bool) -> Alignment:
    """Umeyama's minimum of Σ ‖qᵢ - (s R pᵢ + t)‖², over the positions p and q.

    Where the positions leave R open, it minimises Σ ‖Qᵢ - R Pᵢ‖² over the rotations P and Q.
    """
    parts = _alignable(poses, reference)
    if parts.positions is None:
        if scale:
            raise InputError(f"{type(poses)} against {type(reference)} has no positions; a scale needs them")
        assert parts.rotations is not None  # they share one part at least
        P, Q = parts.rotations
        rotation = type(P).from_matrix(_best_rotation(_correlation(P, Q), None))
        return _in_group_of(poses, rotation, None, 1.0)

    p, q = parts.positions
    p_mean, q_mean = p.mean(axis=0), q.mean(axis=0)
    p, q = p - p_mean, q - q_mean
    if not max(abs(p).max(), abs(q).max()) < FARTHEST:
        raise InputError(f"the positions spread over more than {FARTHEST:g}, so their squares would overflow")
    R = _best_rotation(q.T @ p, parts.rotations)

    s = 1.0
    if scale:
        if (p == p[0]).all() or (q == q[0]).all():
            raise InputError(f"the {len(p)} paired positions of one trajectory are all the same; a scale needs motion")
        s = float(np.vdot(q, p @ R.T) / np.vdot(p, p))
    rotation = linear_group(_pose_group(poses)).from_matrix(R)
    return _in_group_of(poses, rotation, q_mean - s * R @ p_mean, s)


def by_first_pose(poses: Group, reference: Group, scale: bool) -> Alignment:
    """The motion that puts the first pose on the reference's first. The scale is that of the best fit."""
    parts = _alignable(poses, reference)
    if parts.rotations is None:
        raise InputError(f"{type(poses)} against {type(reference)} has no rotations; aligning by origin needs them")
    s = best_fit(poses, reference, scale).scale if scale else 1.0
    P, Q = parts.rotations
    R = Q[0] @ P[0].inverse()
    if parts.positions is None:
        return _in_group_of(poses, R, None, s)
    p, q = parts.positions
    return _in_group_of(poses, R, q[0] - s * R.apply(p[0]), s)


def _correlation(P: Rotation, Q: Rotation) -> np.ndarray:
    """The mean of Qᵢ Pᵢᵀ."""
    return (Q @ P.inverse()).as_matrix().mean(axis=0)


def _best_rotation(H: np.ndarray, rotations: tuple[Rotation, Rotation] | None) -> np.ndarray:
    """The R that maximises tr(Rᵀ H).

    Of several, as for a straight path, it is the one that aligns the `rotations` best, or else the smallest.
    """
    U, spread, Vt = np.linalg.svd(H)
    rank = np.count_nonzero(spread > NEGLIGIBLE * spread[0])
    if rank < len(H) - 1:  # a single missing direction follows from the others
        tie_breaker = np.eye(len(H)) if rotations is None else _correlation(*rotations)
        left, _, right = np.linalg.svd(U[:, rank:].T @ tie_breaker @ Vt[rank:].T)
        U[:, rank:] = U[:, rank:] @ left
        Vt[rank:] = right @ Vt[rank:]
    U[:, -1] *= np.sign(np.linalg.det(U @ Vt))  # a rotation, not a reflection
    return U @ Vt


def _pose_group(poses: Group) -> type[Rigid]:
    """The group of the rigid motions that move these poses or positions."""
    return type(poses) if isinstance(poses, Rigid) else groups.SE(poses.param_size)


def _in_group_of(poses: Group, R: Rotation, t: np.ndarray | None, scale: float) -> Alignment:
    return Alignment(R if isinstance(poses, Rotation) else _pose_group(poses).from_parts(R, t), scale)


def _alignable(poses: Group, reference: Group) -> CommonParts:
    parts = common_parts(poses, reference)
    if parts is None or not isinstance(poses, Rigid | Translation | Rotation):
        raise InputError(
            f"poses in {type(poses)} cannot be aligned to {type(reference)}; "
            "each must be in SE(n), Rn(n) or SO(n), with one n, and they must share positions or rotations"
        )
    return parts
