"""The residuals of the three objectives. They are ordinary functions, as a user would give to `Problem.add`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hatvee.calculus import Vector, jit
from hatvee.groups import SO2, SO3, Group, Sim3
from hatvee.groups.access import affine_element, affine_parts, linear_group, split_affine, vector_count
from hatvee.groups.affine import Rigid
from hatvee.groups.rotation import Rotation
from hatvee.runtime import Formula

# Files of SE3:EXPMAP records have a fourth, "expmap", which is what "g2o" means for them: see `edge_in_world_frame`.
OBJECTIVES = ("g2o", "log", "chordal")

SAMPLE = 500  # about so many edges give the estimate of a loop's error
SINGULAR = 1e-13  # a block of information whose weakest direction has less than this part of its trace


def g2o_error(E: Any) -> Any:
    """The translation of E; then its wrapped angle, or the vector part of its quaternion with w ≥ 0."""
    if E.point_size == 2:
        return np.concatenate([E.translation, E.rotation.log()])
    q = E.rotation.params
    return np.concatenate([E.translation, np.where(q[3] < 0, -q[:3], q[:3])])


def log_error(E: Any) -> Any:
    return E.log()


def chordal_error(E: Any) -> Any:
    """The columns of E - I. They are those of [Rj - Ri Rz, tj - ti - Ri tz], turned by a rotation."""
    return (E.as_matrix() - np.eye(E.matrix_size))[: E.point_size].T


def pose_error(group: type[Group], objective: str) -> Callable[[Any], Any]:
    """The function that turns the misfit E of an edge or a prior into its residual."""
    if objective == "chordal":
        return chordal_error
    if objective == "g2o" and group is not Sim3:  # on Sim3, g2o too takes the logarithm
        return g2o_error
    return log_error


# The residuals of the kinds of measurement. Z or z is what was measured, and S is the sensor's pose on the body.


@jit
def edge(Xi: Any, Xj: Any, Z: Any, error: Callable[[Any], Any]) -> Any:
    return error(Z.between(Xi.between(Xj)))


@jit
def edge_in_world_frame(Xi: Any, Xj: Any, Z: Any) -> Any:
    """The residual of g2o's EDGE_SE3:EXPMAP: Log(Xj Z⁻¹ Xi⁻¹). Unlike the others, it changes with the world frame."""
    return (Xj @ (Xi @ Z).inverse()).log()


@jit
def prior(X: Any, Z: Any, S: Any, error: Callable[[Any], Any]) -> Any:
    return error(Z.between(X @ S))


@jit
def position(X: Any, z: Vector) -> Any:
    return X.translation - z


@jit
def sighting(X: Any, point: Vector, z: Vector, S: Any) -> Any:
    return _seen_from(S, _seen_from(X, point)) - z


@jit
def bearing(X: Any, point: Vector, z: Vector) -> Any:
    """The angle from the measured direction to the landmark's, within ±π."""
    x, y = SO2.exp(-z).apply(_seen_from(X, point))
    return np.arctan2(y, x)[None]


@jit
def landmark_prior(point: Vector, z: Vector) -> Any:
    return point - z


def _seen_from(X: Any, point: Any) -> Any:
    """X⁻¹ p. Subtracting before rotating keeps the digits of large coordinates."""
    return X.rotation.inverse().apply(point - X.translation)


def straight_step(X: Any, delta: Vector) -> Any:
    """(R Exp θ, t + R ρ). A long step bends less than by Exp of the whole pose, so a map converges sooner."""
    R, ts = affine_parts(X)
    theta, rhos = split_affine(type(X), delta)
    return affine_element(type(X), R + theta, [R.apply(rho) + t for rho, t in zip(rhos, ts, strict=True)])


# The chordal cost


def chordal_weights(group: type[Group], information: np.ndarray) -> np.ndarray:
    """The weight of each column of `chordal_error`: κ for those of the rotation, then τ. Zero for a singular block."""
    d = rotations_of(group).point_size
    t = translation_size(group)
    kappa = harmonic_mean(information, t, group.dof)
    if d > 2:  # SE-Sync halves it in space, and not in the plane
        kappa = kappa / 2
    columns = [kappa] * d
    if t:
        columns.append(harmonic_mean(information, 0, t))
    return np.column_stack(columns)


def chordal_rows(weights: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """The whitened (Xj B - Xi A)ᵀ is this matrix times Xiᵀ above Xjᵀ. For a plain edge, A is Z and B is I."""
    stacked = np.concatenate(np.broadcast_arrays(-A, B), axis=1)
    return np.sqrt(weights)[:, :, None] * np.ascontiguousarray(stacked.swapaxes(1, 2))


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
    if not loops:
        return 0.0
    some = slice(None, None, len(i) // SAMPLE | 1)  # an odd stride, since odometry and closures may alternate
    misfits = _rotation_misfit(poses[i[some]], poses[j[some]], Z[some])
    return math.sqrt((misfits**2).sum() / misfits.size) * len(i) / loops


@jit
def _rotation_misfit(Xi: Any, Xj: Any, Z: Any) -> Any:
    return edge(Xi, Xj, Z, lambda E: rotation(E).log())


# What a group offers


def translation_size(group: Any) -> int:
    """d for SE(d), and 0 for any other group."""
    return group.point_size if issubclass(group, Rigid) and vector_count(group) == 1 else 0


def has_chordal(group: type[Group]) -> bool:
    """Whether this is SO(d) or SE(d), whose costs have a linear relaxation."""
    return issubclass(group, Rotation) or translation_size(group) > 0


def has_guess(group: type[Group]) -> bool:
    """Whether the rest of an element follows linearly from its rotation."""
    return issubclass(group, Rotation | Rigid | Sim3)


def rotations_of(group: Any) -> Any:
    """The group of the elements' rotations."""
    if issubclass(group, Rigid):
        return linear_group(group)
    return SO3 if issubclass(group, Sim3) else group


def rotation(X: Any) -> Any:
    return X.rotation if isinstance(X, Rigid | Sim3) else X
