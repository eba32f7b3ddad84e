"""The residuals of the three objectives. They are ordinary functions, as a user would give to `Problem.add`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hatvee.calculus import Vector, jit
from hatvee.groups import SO3, Group, Sim3
from hatvee.groups.affine import Rigid
from hatvee.groups.rotation import Rotation
from hatvee.runtime import Formula

SAMPLE = 500  # edges, about, from which a loop's error is estimated
SINGULAR = 1e-13  # a block of information whose weakest direction has less than this part of its trace


def g2o_error(E: Any) -> Any:
    """The translation of E; then its wrapped angle, or the vector part of its quaternion with w ≥ 0."""
    q = E.rotation.params
    return np.concatenate([E.translation, E.rotation.log() if E.dof == 3 else np.where(q[3] < 0, -q[:3], q[:3])])


def log_error(E: Any) -> Any:
    return E.log()


def chordal_error(E: Any) -> Any:
    """The columns of E - I. They are those of [Rj - Ri Rz, tj - ti - Ri tz], turned by a rotation."""
    return (E.as_matrix() - np.eye(E.matrix_size))[: E.point_size].T


ERRORS = {"g2o": g2o_error, "log": log_error, "chordal": chordal_error}


@jit
def edge(Xi: Any, Xj: Any, Z: Any, error: Callable[[Any], Any]) -> Any:
    return error(Z.between(Xi.between(Xj)))


@jit
def prior(X: Any, Z: Any, S: Any, error: Callable[[Any], Any]) -> Any:
    return error(Z.between(X @ S))


@jit
def position(X: Any, z: Vector) -> Any:
    return X.translation - z


@jit
def sighting(X: Any, point: Vector, z: Vector, S: Any) -> Any:
    return S.rotation.inverse().apply(X.rotation.inverse().apply(point - X.translation) - S.translation) - z


def straight_step(X: Any, delta: Vector) -> Any:
    """(R Exp θ, t + R ρ). A long step bends less than by Exp of the whole pose, so a map converges sooner."""
    (R, ts), (theta, rhos) = X._parts(), X._split(delta)
    return X._build(R + theta, [R.apply(rho) + t for rho, t in zip(rhos, ts, strict=True)])


def chordal_weights(group: type[Group], information: np.ndarray) -> np.ndarray:
    """The weight of each column of `chordal_error`: κ for those of the rotation, then τ. Zero for a singular block."""
    d, t = rotations_of(group).point_size, translation_size(group)
    kappa = harmonic_mean(information, t, group.dof) / (1 if d == 2 else 2)
    return np.column_stack([kappa] * d + ([harmonic_mean(information, 0, t)] if t else []))


def chordal_rows(weights: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """The whitened (Xj B - Xi A)ᵀ is this matrix times Xiᵀ above Xjᵀ. For a plain edge, A is Z and B is I."""
    return np.sqrt(weights)[:, :, None] * np.concatenate(np.broadcast_arrays(-A.mT, B.mT), axis=2)


def harmonic_mean(information: np.ndarray, first: int, end: int) -> np.ndarray:
    """m / tr(W⁻¹) of the m × m blocks W = `information[:, first:end, first:end]`, and zero for a singular one."""
    if (m := end - first) <= 3:
        return _small_harmonic_mean(information.shape[-1], first, end)(information)
    eigenvalues = np.linalg.eigvalsh(information[:, first:end, first:end])
    regular = eigenvalues[:, 0] > SINGULAR * eigenvalues.sum(1)
    return regular * m / (1 / np.where(regular[:, None], eigenvalues, 1.0)).sum(1)


@cache
def _small_harmonic_mean(size: int, first: int, end: int) -> Formula:
    def mean(information: Any) -> Any:
        W = information[first:end, first:end]
        value = len(W) / np.trace(np.linalg.inv(W))
        return np.where(value > SINGULAR * np.trace(W), value, 0.0)

    return Formula(mean, (size, size))


def loop_error(poses: Any, i: np.ndarray, j: np.ndarray, Z: Any, loops: int) -> float:
    """About the angle by which a loop misses about each axis, from some edges' misfit at an optimum.

    With noise σ, the misfits' squares sum to σ² for each loop, and an average loop has len(i) / loops edges.
    """
    some = slice(None, None, len(i) // SAMPLE | 1)
    return (
        float(np.sqrt(np.mean(_turn(poses[i[some]], poses[j[some]], Z[some]) ** 2)) * len(i) / loops) if loops else 0.0
    )


@jit
def _turn(Xi: Any, Xj: Any, Z: Any) -> Any:
    return edge(Xi, Xj, Z, lambda E: rotation(E).log())


def translation_size(group: Any) -> int:
    """d for SE(d), and 0 for any other group."""
    return group.point_size if issubclass(group, Rigid) and group._vector_count == 1 else 0


def has_chordal(group: type[Group]) -> bool:
    """Whether this is SO(d) or SE(d), whose costs have a linear relaxation."""
    return issubclass(group, Rotation) or translation_size(group) > 0


def has_guess(group: type[Group]) -> bool:
    """Whether the rest of an element follows linearly from its rotation."""
    return issubclass(group, Rotation | Rigid | Sim3)


def rotations_of(group: Any) -> Any:
    return group._linear_group if issubclass(group, Rigid) else SO3 if issubclass(group, Sim3) else group


def rotation(X: Any) -> Any:
    return X.rotation if isinstance(X, Rigid | Sim3) else X
