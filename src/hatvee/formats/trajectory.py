"""Read and write TUM, KITTI and EuRoC trajectories, and EuRoC IMU logs.

Stamps are int64 nanoseconds, exact to the file's digits. Rows keep the file's order, with any repeated or
backward stamps: `lines` lets the caller name one (see `refusal`). Rotations are checked to be close to
rotations, and are returned as written, so the caller normalises or projects them.
"""

import re
from dataclasses import dataclass

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.atomic import write_text
from hatvee.formats.stamps import DIGITS_TO_NANOSECONDS, MAX_NANOSECONDS, format_seconds
from hatvee.formats.table import LAYOUTS, Layout, Table, read_table
from hatvee.formats.text import FilePath, inert, refusal
from hatvee.formats.writing import checked_floats, format_rows

FORMATS = ("tum", "kitti", "euroc")
TOLERANCE = 0.03  # how far from a rotation a row may be: two printed decimals pass
QUATERNION_NAME = re.compile(r"\b(?:q|quat|quaternion|orientation)(?:_[a-z]{1,4}_|[_.])?([wxyz])\b", re.I)
ACCEL_NAME = re.compile(r"\b(?:a|acc|accel|linear_acceleration)(?:_RS_S)?[_.]?x\b", re.I)
GYRO_NAME = re.compile(r"\b(?:w|g|gyr|gyro|omega|angular_velocity)(?:_RS_S)?[_.]?x\b", re.I)

EUROC_COLUMNS = [
    "timestamp [ns]",
    *(f"p_RS_R_{axis} [m]" for axis in "xyz"),
    *(f"q_RS_{axis} []" for axis in "wxyz"),
    *(f"v_RS_R_{axis} [m s^-1]" for axis in "xyz"),
    *(f"b_w_RS_S_{axis} [rad s^-1]" for axis in "xyz"),
    *(f"b_a_RS_S_{axis} [m s^-2]" for axis in "xyz"),
]
IMU_COLUMNS = [
    "timestamp [ns]",
    *(f"w_RS_S_{axis} [rad s^-1]" for axis in "xyz"),
    *(f"a_RS_S_{axis} [m s^-2]" for axis in "xyz"),
]


@dataclass(frozen=True, eq=False)
class TrajectoryFile:
    """n poses, body to world.

    >>> TrajectoryFile(np.array([10**9]), np.zeros((1, 3)), np.array([[0, 0, 0, 1.0]])).velocities is None
    True
    """

    stamps: np.ndarray | None  # (n,) int64 nanoseconds; KITTI has none
    positions: np.ndarray  # (n, 3)
    rotations: np.ndarray  # (n, 4) quaternions x y z w, for EuRoC too; for KITTI, (n, 3, 3) matrices
    velocities: np.ndarray | None = None  # (n, 3) in the world frame; EuRoC only
    biases: np.ndarray | None = None  # (n, 6) of the gyroscope, then the accelerometer; EuRoC only
    lines: np.ndarray | None = None  # (n,) from 1, when read


@dataclass(frozen=True, eq=False)
class ImuFile:
    """n samples in the sensor's frame.

    >>> ImuFile(np.array([0]), np.zeros((1, 3)), np.array([[0, 0, 9.81]])).accel.shape
    (1, 3)
    """

    stamps: np.ndarray  # (n,) int64 nanoseconds
    gyro: np.ndarray  # (n, 3) rad/s
    accel: np.ndarray  # (n, 3) m/s²
    lines: np.ndarray | None = None  # (n,) from 1, when read


def read_trajectory(path: FilePath, format: str = "tum", *, time_unit: str | None = None) -> TrajectoryFile:
    """Read a "tum", "kitti" or "euroc" file, and refuse one that has the look of another format.

    `time_unit` ("s", "ms", "us" or "ns") is for stamps that are not in the format's own unit.

    >>> read_trajectory("poses.txt", "ply")
    Traceback (most recent call last):
    hatvee.errors.InputError: format is 'ply', and must be one of tum, kitti, euroc
    """
    layout = _layout(format)
    if time_unit is not None and time_unit not in DIGITS_TO_NANOSECONDS:
        units = ", ".join(DIGITS_TO_NANOSECONDS)
        raise InputError(f"time_unit is '{inert(time_unit)}', and must be one of {units}")
    table = read_table(path, layout._replace(unit=time_unit) if time_unit and layout.unit else layout)
    values = table.values
    if format == "kitti":
        matrices = values.reshape(-1, 3, 4)
        _check_matrices(path, matrices[:, :, :3], table.lines)
        return TrajectoryFile(None, matrices[:, :, 3], matrices[:, :, :3], lines=table.lines)

    order = "xyzw" if format == "tum" else "wxyz"
    named = "".join(QUATERNION_NAME.findall(table.header)).lower()
    if len(named) == 4 and named != order:
        cause = f"the header gives the quaternion as {' '.join(named)}, but {layout.name} has {' '.join(order)}"
        raise refusal(path, None, f"{cause}; TUM puts w last and EuRoC puts it first")
    _check_stamps(path, table, may_be_seconds=format == "euroc" and time_unit is None and named != order)
    quaternions = values.take([3 + order.index(axis) for axis in "xyzw"], axis=1)
    _check_quaternions(path, quaternions, table.lines, layout)
    velocities = values[:, 7:10] if values.shape[1] >= 10 else None
    biases = values[:, 10:] if values.shape[1] == 16 else None
    return TrajectoryFile(table.stamps, values[:, :3], quaternions, velocities, biases, table.lines)


def write_trajectory(path: FilePath, trajectory: TrajectoryFile, format: str = "tum") -> None:
    """Write a "tum", "kitti" or "euroc" file. KITTI takes matrices and no stamps; the others, quaternions.

    >>> import os
    >>> write_trajectory(os.devnull, TrajectoryFile(None, np.zeros((1, 3)), np.eye(3)[None]), "kitti")
    """
    _layout(format)
    count = len(trajectory.positions)
    positions = checked_floats("the positions", trajectory.positions, (count, 3))
    if format == "kitti":
        rotations = checked_floats("the rotations", trajectory.rotations, (count, 3, 3))
        write_text(path, format_rows(np.concatenate([rotations, positions[..., None]], 2).reshape(count, 12)))
        return
    stamps = _checked_stamps(trajectory.stamps, count)
    quaternions = checked_floats("the rotations", trajectory.rotations, (count, 4))
    if format == "tum":
        rows = format_rows(format_seconds(stamps)[:, None], positions, quaternions)
        write_text(path, ["# timestamp tx ty tz qx qy qz qw\n"], rows)
        return
    tables = [stamps[:, None], positions, quaternions[:, [3, 0, 1, 2]]]
    if trajectory.velocities is not None or trajectory.biases is not None:
        tables.append(checked_floats("the velocities", trajectory.velocities, (count, 3)))
    if trajectory.biases is not None:
        tables.append(checked_floats("the biases", trajectory.biases, (count, 6)))
    _write_csv(path, EUROC_COLUMNS, tables)


def read_imu(path: FilePath) -> ImuFile:
    """Read a EuRoC IMU log.

    >>> read_imu("missing.csv")
    Traceback (most recent call last):
    hatvee.errors.InputError: missing.csv: cannot be read: No such file or directory
    """
    table = read_table(path, LAYOUTS["imu"])
    accel, gyro = ACCEL_NAME.search(table.header), GYRO_NAME.search(table.header)
    if accel and gyro and accel.start() < gyro.start():
        raise refusal(path, None, "the header puts the accelerometer first, but EuRoC has the gyroscope first")
    _check_stamps(path, table, may_be_seconds="[ns]" not in table.header)
    return ImuFile(table.stamps, table.values[:, :3], table.values[:, 3:], table.lines)


def write_imu(path: FilePath, imu: ImuFile) -> None:
    """Write a EuRoC IMU log.

    >>> import os
    >>> write_imu(os.devnull, ImuFile(np.array([0]), np.zeros((1, 3)), np.array([[0, 0, 9.81]])))
    """
    count = len(imu.gyro)
    gyro = checked_floats("the gyroscope's samples", imu.gyro, (count, 3))
    accel = checked_floats("the accelerometer's samples", imu.accel, (count, 3))
    _write_csv(path, IMU_COLUMNS, [_checked_stamps(imu.stamps, count)[:, None], gyro, accel])


def _layout(format: str) -> Layout:
    if format not in FORMATS:
        raise InputError(f"format is '{inert(format)}', and must be one of {', '.join(FORMATS)}")
    return LAYOUTS[format]


def _write_csv(path: FilePath, names: list[str], tables: list[np.ndarray]) -> None:
    header = ",".join(names[: sum(table.shape[1] for table in tables)])
    write_text(path, [f"#{header}\n"], format_rows(*tables, delimiter=","))


def _checked_stamps(stamps: np.ndarray | None, count: int) -> np.ndarray:
    array = np.asarray(stamps)
    if array.dtype.kind not in "iu" or array.shape != (count,):
        found = f"have dtype {array.dtype} and shape {array.shape}"
        raise InputError(f"the stamps {found}, and must be {count} integers of nanoseconds")
    if np.count_nonzero(far := np.abs(array.astype(np.float64)) > MAX_NANOSECONDS):
        raise InputError(f"the stamps hold {array[far.argmax()]} ns, and must be within 291 years of zero")
    return array.astype(np.int64)


def _check_stamps(path: FilePath, table: Table, may_be_seconds: bool) -> None:
    moves = table.stamps[1:] != table.stamps[:-1]
    if len(table.stamps) > 20 * ((changes := np.count_nonzero(moves)) + 1):
        raise refusal(
            path,
            table.lines[0],
            f"the stamp changes only {changes} times in {len(table.stamps):,} rows; it was saved with too "
            "few digits, as spreadsheets do, or the first column is not the time",
        )
    if may_be_seconds and changes and (step := np.median(abs(np.diff(table.stamps.astype(float))[moves]))) < 1000:
        cause = f"the stamps are {step:g} apart, too close to be EuRoC's nanoseconds"
        raise refusal(path, table.lines[0], f"{cause}; TUM files count seconds")


def _check_quaternions(path: FilePath, quaternions: np.ndarray, lines: np.ndarray, layout: Layout) -> None:
    norms = np.sqrt(np.einsum("ij,ij->i", quaternions, quaternions))
    if np.count_nonzero(bad := np.abs(norms - 1) > TOLERANCE):
        row = bad.argmax()
        cause = f"the quaternion has norm {norms[row]:.3g}, not 1; {layout.name} rows are {layout.columns}"
        raise refusal(path, lines[row], cause)


def _check_matrices(path: FilePath, R: np.ndarray, lines: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        error = np.abs(R @ R.mT - np.eye(3)).max(axis=(1, 2))
        determinants = np.vecdot(np.cross(R[:, 0], R[:, 1]), R[:, 2])
    if (bad := ~((error <= TOLERANCE) & (determinants > 0))).any():
        row = bad.argmax()
        found = f"R Rᵀ is {error[row]:.3g} from the identity and det R is {determinants[row]:.3g}"
        raise refusal(path, lines[row], f"R is not a rotation: {found}; KITTI rows are [R t] by rows")
