"""Between the raw fields of a trajectory file and elements of a group."""

from __future__ import annotations

import numpy as np

from hatvee import groups
from hatvee.errors import InputError
from hatvee.formats import FilePath, TrajectoryFile, inert, refusal
from hatvee.groups import SE3, SE23, SO3, Group, Rn
from hatvee.groups.access import affine_element


def poses_of(raw: TrajectoryFile) -> Group:
    """Elements of SE3, or of Rn(3) or SO3 where the file has only positions or only rotations."""
    if raw.rotations is None:
        return Rn(3).exp(raw.positions)
    rotations = _rotations_of(raw.rotations)
    return rotations if raw.positions is None else affine_element(SE3, rotations, [raw.positions])


def _rotations_of(numbers: np.ndarray) -> SO3:
    if numbers.shape[1:] == (4,):
        return SO3.from_quat(numbers)
    if numbers.shape[1:] == (3,):
        return SO3.from_euler("xyz", numbers)
    # The reader takes matrices with two decimals. A step of Newton's polar iteration makes those close enough.
    M = numbers
    gram = np.einsum("nki,nkj->nij", M, M)
    return SO3.from_matrix(1.5 * M - 0.5 * np.einsum("nik,nkj->nij", M, gram))


def in_space(poses: groups.SE2) -> SE3:
    """Poses in the plane, put at z = 0."""
    turn = SO3.exp(poses.rotation.log() * [0, 0, 1])
    return SE3.from_parts(turn, np.pad(poses.translation, [(0, 0), (0, 1)]))


def fields_of(
    stamps: np.ndarray, poses: Group, velocities: np.ndarray | None, biases: np.ndarray | None, format: str
) -> TrajectoryFile:
    """What a file of this format holds of the poses."""
    if isinstance(poses, groups.SE2):
        poses = in_space(poses)
    if not isinstance(poses, SE3 | SE23):
        raise InputError(f"the poses are in {type(poses)}; a trajectory file holds SE2, SE3 or SE23")
    rotations = poses.rotation.as_matrix() if format == "kitti" else poses.rotation.as_quat()
    return TrajectoryFile(stamps, poses.translation, rotations, velocities, biases)


def refuse_options(file: FilePath, kind: str, **options: object) -> None:
    """Refuse any of these options that was given, since none applies to this kind of file."""
    for name, value in options.items():
        if value is not None:
            raise refusal(file, None, f"{name} is '{inert(value)}', but this is {kind}, which takes no {name}")
