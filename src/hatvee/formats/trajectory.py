"""Read and write trajectories as tables: TUM, KITTI, EuRoC, and any other whose columns are named.

Stamps are int64 nanoseconds, exact to the file's digits. Rows keep the file's order. Rotations are checked to be
close to rotations, and are returned as written, so the caller normalises or projects them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hatvee.errors import InputError, every
from hatvee.formats import clock, units
from hatvee.formats.atomic import write_text
from hatvee.formats.columns import ACCEL_BIAS, EULER, GYRO_BIAS, MATRIX, POSITION, QUATERNION, VELOCITY
from hatvee.formats.pose_columns import FORMATS, TOLERANCE, Format, listed_columns, read_poses
from hatvee.formats.stamps import format_seconds
from hatvee.formats.table import Table, open_table
from hatvee.formats.text import FilePath, inert
from hatvee.formats.writing import checked_floats, checked_stamps, format_rows, write_csv

TUM_HEADER = "# timestamp(s) tx ty tz qx qy qz qw\n"
EUROC_HEADER = [
    "timestamp [ns]",
    *(f"p_RS_R_{axis} [m]" for axis in "xyz"),
    *(f"q_RS_{axis} []" for axis in "wxyz"),
    *(f"v_RS_R_{axis} [m s^-1]" for axis in "xyz"),
    *(f"b_w_RS_S_{axis} [rad s^-1]" for axis in "xyz"),
    *(f"b_a_RS_S_{axis} [m s^-2]" for axis in "xyz"),
]


@dataclass(frozen=True, eq=False)
class TrajectoryFile:
    """n poses, body to world. A part that the file lacks is None.

    >>> TrajectoryFile(np.array([10**9]), np.zeros((1, 3)), np.array([[0, 0, 0, 1.0]])).velocities is None
    True
    """

    stamps: np.ndarray | None  # (n,) int64 nanoseconds
    positions: np.ndarray | None  # (n, 3)
    rotations: np.ndarray | None  # (n, 4) quaternions x y z w, (n, 3, 3) matrices, or (n, 3) roll, pitch and yaw
    velocities: np.ndarray | None = None  # (n, 3) in the world's frame
    biases: np.ndarray | None = None  # (n, 6) of the gyroscope, then the accelerometer
    lines: np.ndarray | None = None  # (n,) from 1, when read from a table


def read_trajectory(
    path: FilePath,
    format: str | None = None,
    *,
    columns: str | Sequence[str] | None = None,
    time_unit: str | None = None,
) -> TrajectoryFile:
    """Read a table of poses. The options are those of `hv.Trajectory.read`.

    >>> read_trajectory("poses.txt", "ply")
    Traceback (most recent call last):
    hatvee.errors.InputError: format is 'ply', and must be one of tum, kitti, euroc
    """
    layout = None if format is None else _format(format)
    time_unit = units.unit_option("time_unit", time_unit, units.TIME)
    listed = None if columns is None else listed_columns(columns)
    table, stamps = read_poses(open_table(path), layout, listed, time_unit)

    def vectors(names: Sequence[str]) -> np.ndarray | None:
        return table.vectors(names) if names[0] in table.columns else None

    positions = vectors(POSITION)
    rotations = _rotations(table)
    if stamps is not None:
        parts = [part for part in (positions, rotations) if part is not None]
        clock.check_is_clock(stamps, parts, table.refusal)
        clock.check_one_run(stamps, parts, table.refusal)
    return TrajectoryFile(stamps, positions, rotations, vectors(VELOCITY), vectors(GYRO_BIAS + ACCEL_BIAS), table.lines)


def write_trajectory(path: FilePath, trajectory: TrajectoryFile, format: str = "tum") -> None:
    """Write a "tum", "kitti" or "euroc" file. KITTI takes matrices and no stamps; the others, quaternions.

    >>> import os
    >>> write_trajectory(os.devnull, TrajectoryFile(None, np.zeros((1, 3)), np.eye(3)[None]), "kitti")
    """
    _format(format)
    count = 0 if trajectory.positions is None else len(trajectory.positions)
    positions = checked_floats("the positions", trajectory.positions, (count, 3))
    if format == "kitti":
        rotations = checked_floats("the rotations", trajectory.rotations, (count, 3, 3))
        matrices = np.concatenate([rotations, positions[..., None]], axis=2)
        write_text(path, format_rows(matrices.reshape(count, 12)))
        return
    stamps = checked_stamps(trajectory.stamps, count)
    quaternions = checked_floats("the rotations", trajectory.rotations, (count, 4))
    if format == "tum":
        write_text(path, [TUM_HEADER], format_rows(format_seconds(stamps)[:, None], positions, quaternions))
        return
    tables = [stamps[:, None], positions, quaternions[:, [3, 0, 1, 2]]]
    if trajectory.velocities is not None or trajectory.biases is not None:
        tables.append(checked_floats("the velocities", trajectory.velocities, (count, 3)))
    if trajectory.biases is not None:
        tables.append(checked_floats("the biases", trajectory.biases, (count, 6)))
    write_csv(path, EUROC_HEADER, tables)


def check_quaternions(quaternions: np.ndarray, refusal: clock.Refusal, hint: str = "") -> None:
    """Refuse the first quaternion that is further from unit length than rounding explains."""
    norms = np.sqrt(np.einsum("ij,ij->i", quaternions, quaternions))
    if not every(is_unit := abs(norms - 1) <= TOLERANCE):
        row = int(is_unit.argmin())
        raise refusal(row, f"the quaternion has norm {norms[row]:.3g}, not 1{hint}")


def _format(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f"format is '{inert(name)}', and must be one of {', '.join(FORMATS)}")
    return FORMATS[name]


def _rotations(table: Table) -> np.ndarray | None:
    """The rotations in the form in which they are written, checked."""
    in_file_order = sorted(table.columns, key=lambda name: table.columns[name].place)
    hint = f"; the columns were read as {' '.join(in_file_order)}"
    if "qw" in table.columns:
        quaternions = table.vectors(QUATERNION)
        check_quaternions(quaternions, table.refusal, hint)
        return quaternions
    if "r11" in table.columns:
        matrices = table.vectors(MATRIX).reshape(-1, 3, 3)
        _check_matrices(matrices, table, hint)
        return matrices
    if "yaw" in table.columns:
        angles = table.vectors(EULER)
        _check_angles(angles, table)
        return angles
    return None


def _check_matrices(R: np.ndarray, table: Table, hint: str) -> None:
    with np.errstate(all="ignore"):
        errors = abs(np.einsum("nik,njk->nij", R, R) - np.eye(3)).max(axis=(1, 2))
        determinants = np.einsum("ij,ij->i", np.cross(R[:, 0], R[:, 1]), R[:, 2])
    if not every(is_rotation := (errors <= TOLERANCE) & (determinants > 0)):
        row = is_rotation.argmin()
        found = f"R Rᵀ is {errors[row]:.3g} from the identity and det R is {determinants[row]:.3g}"
        raise table.refusal(row, f"R is not a rotation: {found}{hint}")


def _check_angles(angles: np.ndarray, table: Table) -> None:
    """Angles with no stated unit are radians, unless they pass a full turn."""
    largest = abs(angles).max(axis=1)
    if not table.unit("yaw") and largest.max() > 2 * np.pi * (1 + TOLERANCE):
        row = largest.argmax()
        cause = f"an angle is {largest[row]:.4g}, which may be degrees or radians"
        raise table.refusal(row, f"{cause}; write yaw[deg] or yaw[rad], and so on, in the header or in columns")
