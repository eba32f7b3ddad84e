"""Other people's covariances. Each convention is the matrix that takes its perturbation to the right one."""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.calculus import Vector, jacobian, jit
from hatvee.errors import InputError, require
from hatvee.expr import constant
from hatvee.groups import SE2, SE3, SE23, SO2, SO3, Array, Sim3
from hatvee.groups.euler import axes
from hatvee.groups.manifold import array
from hatvee.uncertainty.points import describe

# GTSAM's classes Rot2, Rot3, Pose2, Pose3, NavState and Similarity3. Those in space put the rotation first.
_GTSAM = (SO2, SO3, SE2, SE3, SE23, Sim3)

# Where each group's coordinates lie among those of a ROS pose: x, y, z, and the turns about x, y and z.
_IN_ROS_POSE = {SO3: [3, 4, 5], SE2: [0, 1, 5], SE3: [0, 1, 2, 3, 4, 5]}
_UNKNOWN_FROM = (
    1e15  # a variance from here on is a driver's way to say "unknown"; it would drown the others in rounding
)
_UNKNOWN = 1e8  # the variance that stands in for it: 10 km, and more than any angle


def from_gtsam(X: Any) -> Array:
    supported(X, _GTSAM, "GTSAM's")
    order = [3, 4, 5, 0, 1, 2, *range(6, X.dof)] if X.dof >= 6 else list(range(X.dof))
    return np.eye(X.dof, dtype=np.float32)[order]  # exact, and promotes nothing


def from_ros(X: Any) -> Array:
    """ROS moves a pose to (t + δt, Exp(δθ) R): along and about the world's axes, at the body's position."""
    supported(X, tuple(_IN_ROS_POSE), "ROS's")
    turn = X if type(X) is SO3 else X.from_parts(rotation=X.rotation)
    return turn.inverse().adjoint()


def ros_matrix(X: Any, cov: Array) -> Array:
    """The covariance of X's coordinates, from a ROS message's numbers or their matrix."""
    if isinstance(cov, int | float):
        return cov
    matrix = array(cov, "the covariance")
    for n in X.dof, SE3.dof:
        if matrix.shape[-1:] == (n * n,):
            matrix = matrix.reshape(*matrix.shape[:-1], n, n)
    if matrix.shape[-2:] == (SE3.dof, SE3.dof):
        kept = _IN_ROS_POSE[type(X)]
        matrix = matrix[..., kept, :][..., kept]
    if type(matrix) is not np.ndarray or matrix.shape[-2:] != (X.dof, X.dof):
        return matrix

    rule = "a first number of -1 is how ROS says that the message holds no estimate"
    require(matrix[..., 0, 0] != -1, matrix, "the covariance", rule)
    unknown = matrix.diagonal(0, -2, -1) >= _UNKNOWN_FROM
    if not unknown.any():
        return matrix
    # An unknown coordinate is correlated with no other.
    return np.where(unknown[..., :, None] | unknown[..., None, :], _UNKNOWN * np.eye(X.dof), matrix)


def from_euler(X: Any, angles: Array, seq: str, degrees: bool) -> Array:
    """The coordinates are three angles, after the translation if X is a pose."""
    axes(seq, least=3)
    return _euler_jacobian(X, angles, seq, bool(degrees))


def to_euler(X: Any, seq: str, degrees: bool) -> Array:
    supported(X, (SO3, SE3), "an Euler-angle")
    angles = (X if type(X) is SO3 else X.rotation).as_euler(seq, degrees)
    J, unlocked = _euler_inverse(X, angles, seq, bool(degrees))
    require(unlocked > 0, angles, f"the mean in {seq} angles", "at gimbal lock they have no covariance")
    return J


@jit
def _euler_jacobian(X: Any, angles: Vector, seq: str, degrees: bool) -> Array:
    turn = jacobian(lambda angles: SO3.from_euler(seq, angles, degrees))(angles)
    if type(X) is SO3:
        return turn
    zero = constant(np.zeros((3, 3)))
    return np.block([[X.rotation.as_matrix().T, zero], [zero, turn]])


@jit
def _euler_inverse(X: Any, angles: Vector, seq: str, degrees: bool) -> tuple[Array, Array]:
    """The inverse of the Jacobian, and whether the angles are clear of gimbal lock."""
    J = _euler_jacobian(X, angles, seq, degrees)
    volume = np.linalg.det(np.degrees(J[-3:, -3:]) if degrees else J[-3:, -3:])
    return np.linalg.inv(J), 1 + abs(volume) / 64 > 1  # more than rounding, in either precision


def supported(X: Any, groups: tuple[type, ...], whose: str) -> None:
    if type(X) not in groups:
        names = ", ".join(group.__name__ for group in groups)
        raise InputError(f"the mean is of {describe(X)}; {whose} covariance is defined for {names}")
