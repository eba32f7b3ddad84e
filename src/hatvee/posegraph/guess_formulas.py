"""The formulas of the chordal guess, each for one link or one node. They take and give plain arrays."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from hatvee.groups.access import affine_parts, split_affine
from hatvee.posegraph.objectives import rotation, rotations_of
from hatvee.runtime import Formula
from hatvee.solver.noise import semidefinite_root

LEAST_NORM = 1e-100  # relaxed rotations shrink with their distance from a known one, and would at last underflow


@cache
def rotation_jacobian(group: Any) -> Formula:
    """From Z, the matrix J with Rjᵀ - Rzᵀ Riᵀ = J [Ri Rj]ᵀ."""

    def jacobian(z: Any) -> Any:
        Rz = rotation(group._of(z)).as_matrix()
        return np.hstack([-Rz.T, np.eye(len(Rz))])

    return Formula(jacobian, (group.param_size,))


@cache
def rotation_gradient(group: Any) -> Formula:
    """κ JᵀJ [Ri Rj]ᵀ as one block for each end of a link, with zero in place of a rotation that is not known."""
    d = rotations_of(group).point_size

    def gradient(J: Any, kappa: Any, ends: Any, known: Any) -> Any:
        Y = np.vstack([known[k] * rotation(group._of(ends[k])).as_matrix().T for k in range(2)])
        return (kappa * J.T @ (J @ Y)).reshape(2, d, d)

    return Formula(gradient, (d, 2 * d), (), (2, group.param_size), (2,))


@cache
def vector_rows(group: Any, vector: int) -> Formula:
    """From Xi, Xj, Z and W: the Jacobian in (ti, tj) and the value of the whitened translation of Z⁻¹ Xi⁻¹ Xj.

    That is for `vector` 0. A higher number picks a further vector of the group, such as the velocity.
    """
    _, coordinates = split_affine(group, np.arange(group.dof))
    block = np.ix_(coordinates[vector], coordinates[vector])

    def rows(xi: Any, xj: Any, z: Any, W: Any) -> tuple[Any, Any]:
        Ri, ti = affine_parts(group._of(xi))
        _, tj = affine_parts(group._of(xj))
        Rz, tz = affine_parts(group._of(z))
        A = semidefinite_root(W[block])[0] @ (Ri @ Rz).inverse().as_matrix()
        return np.hstack([-A, A]), A @ (tj[vector] - ti[vector] - Ri.apply(tz[vector]))

    params = (group.param_size,)
    return Formula(rows, params, params, params, (group.dof, group.dof))


def nearest_rotations(group: Any, transposes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `params` of rotations near to matrices of any norm, which are given transposed, and those norms."""
    if group.point_size <= 3:
        return _nearest_small_rotation(group)(transposes)
    norms = np.linalg.norm(transposes, axis=(1, 2))
    matrices = transposes.swapaxes(1, 2) / np.maximum(norms, LEAST_NORM)[:, None, None]
    return group.from_matrix(matrices, project=True).params, norms


@cache
def _nearest_small_rotation(group: Any) -> Formula:
    """SO2 and SO3 read a matrix by a method that also projects, without the cost of an SVD."""

    def nearest(transpose: Any) -> tuple[Any, Any]:
        M = transpose.T
        norm = np.sqrt(np.sum(M * M) / len(M))
        return group._from_matrix(np.where(norm > LEAST_NORM, M / norm, np.eye(len(M)))).params, norm

    return Formula(nearest, (group.point_size,) * 2)
