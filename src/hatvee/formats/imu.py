"""Read and write IMU logs. Rows keep the file's order, and stamps are exact integer nanoseconds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hatvee.errors import InputError
from hatvee.formats import clock, units
from hatvee.formats.columns import ACCEL, GYRO, Columns, by_position, columns_option
from hatvee.formats.table import OpenTable, Table, open_table
from hatvee.formats.text import FilePath, length_fault, refusal
from hatvee.formats.writing import checked_floats, checked_stamps, write_csv

NAMES = ("t", *GYRO, *ACCEL)  # in EuRoC's order
EUROC_HEADER = [
    "timestamp [ns]",
    *(f"w_RS_S_{axis} [rad s^-1]" for axis in "xyz"),
    *(f"a_RS_S_{axis} [m s^-2]" for axis in "xyz"),
]

# What real sensors give, which a file must agree with wherever it does not state its columns and units.
STEPS = 5e-5, 0.5  # seconds between samples
FASTEST_TURN = 36.0  # rad/s; most gyroscopes saturate at 2000 deg/s
ONE_G = 0.7, 1.4  # the median length of an accelerometer's readings, in g
STRONGEST_MEDIAN = 100.0  # m/s²
STEADY = 0.2  # g; an accelerometer that stays this near its mean for a second has tilted by less than about 0.7 rad
STEADY_TILT = 1.5  # rad/s about a level axis, which is more than such a sensor can have turned
STEADY_SPIN = 10.0  # rad/s about the vertical, at which a sensor 10 cm from the axis is flung outward by 1 g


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


def read_imu(
    path: FilePath,
    *,
    columns: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    gyro_unit: str | None = None,
    accel_unit: str | None = None,
) -> ImuFile:
    """Read a table of IMU samples. The options are those of `hv.ImuLog.read`.

    >>> read_imu("missing.csv")
    Traceback (most recent call last):
    hatvee.errors.InputError: missing.csv: cannot be read: No such file or directory
    """
    time_unit = units.unit_option("time_unit", time_unit, units.TIME)
    gyro_unit = units.unit_option("gyro_unit", gyro_unit, units.TURN_RATE)
    accel_unit = units.unit_option("accel_unit", accel_unit, units.ACCELERATION)
    listed = None if columns is None else _listed_columns(columns)

    file = open_table(path)
    table = file.read(_find_columns(file) if listed is None else file.with_stated_units(listed))
    stamps = table.stamps(time_unit or table.unit("t") or _time_unit(table))
    gyro = table.vectors(GYRO, gyro_unit)
    accel = table.vectors(ACCEL, accel_unit)

    if listed is None and not file.header.columns.keys() & {*GYRO, *ACCEL}:
        _check_order(table, accel)
    imu = ImuFile(stamps, gyro, accel, table.lines)
    check_assumed_units(imu, gyro_unit or table.unit("gx"), accel_unit or table.unit("ax"), table.refusal)
    clock.check_one_run(stamps, [gyro, accel], table.refusal)
    return imu


def check_assumed_units(imu: ImuFile, gyro_unit: str | None, accel_unit: str | None, refusal: clock.Refusal) -> None:
    """Refuse readings that no sensor gives in SI units, where no unit is stated."""
    if not accel_unit:
        _check_accel_unit(imu.accel, refusal)
    if not gyro_unit:
        _check_gyro_unit(imu.gyro, refusal)
        _check_steady_seconds(imu.stamps, imu.gyro, imu.accel, refusal)


def write_imu(path: FilePath, imu: ImuFile) -> None:
    """Write a EuRoC IMU log.

    >>> import os
    >>> write_imu(os.devnull, ImuFile(np.array([0]), np.zeros((1, 3)), np.array([[0, 0, 9.81]])))
    """
    count = len(imu.gyro)
    gyro = checked_floats("the gyroscope's samples", imu.gyro, (count, 3))
    accel = checked_floats("the accelerometer's samples", imu.accel, (count, 3))
    write_csv(path, EUROC_HEADER, [checked_stamps(imu.stamps, count)[:, None], gyro, accel])


def _listed_columns(names: str | Sequence[str]) -> Columns:
    columns = columns_option(names, NAMES)
    if missing := [name for name in NAMES if name not in columns]:
        raise InputError(f"columns lacks {' '.join(missing)}; it must name all of {' '.join(NAMES)}")
    return columns


def _find_columns(file: OpenTable) -> Columns:
    """Those that the header names, or else EuRoC's."""
    named = file.header.columns
    if named.keys() >= set(NAMES):
        columns = {name: named[name] for name in (*NAMES, "fraction") if name in named}
        file.check_places(columns)
        return columns
    euroc = by_position(" ".join(NAMES))
    if len(file.fields) == len(NAMES) and file.agrees_with(euroc):
        return file.with_stated_units(euroc)
    if named:
        cause = f"the header does not name {' '.join(name for name in NAMES if name not in named)}"
    else:
        cause = f"{length_fault(file.fields, len(NAMES), file.delimiter)}; EuRoC's IMU rows have 7"
    raise file.refusal(f"{cause}. Name the columns in a header, or give columns='{' '.join(NAMES)}' in their order")


def _time_unit(table: Table) -> str:
    times = table.raw("t")
    plausible = clock.plausible_units(times, *STEPS)
    if clock.typical_step(times) == 1 and times[0] in (0, 1):
        plausible.append("the numbers of the rows")
    if len(plausible) != 1:
        clock.check_digits(times, table.refusal)
        raise table.refusal(0, clock.unclear_unit(times, plausible))
    return plausible[0]


def _median_length(vectors: np.ndarray) -> float:
    """That of about a thousand rows, spread over the log."""
    some = vectors[:: 1 + len(vectors) // 1000]
    return float(np.sort(np.einsum("ij,ij->i", some, some))[len(some) // 2]) ** 0.5


def _is_one_g(length: float) -> bool:
    return ONE_G[0] <= length <= ONE_G[1]


def _check_order(table: Table, accel: np.ndarray) -> None:
    """Where nothing names the columns, gravity must show that the accelerometer is the second sensor."""
    second = _median_length(accel)
    if _is_one_g(second / units.GRAVITY):
        return
    first = _median_length(np.column_stack([table.raw(name) for name in GYRO]))
    if _is_one_g(first / units.GRAVITY) or (_is_one_g(first) and not _is_one_g(second)):
        raise refusal(
            table.path,
            None,
            f"the first three readings have the length {first:.3g}, which is gravity's, so the accelerometer seems "
            "to come first; EuRoC has the gyroscope first. Give columns='t ax ay az gx gy gz', or a header",
        )


def _check_accel_unit(accel: np.ndarray, refusal: clock.Refusal) -> None:
    length = _median_length(accel)
    if _is_one_g(length) or length > STRONGEST_MEDIAN:
        raise refusal(
            0,
            f"the accelerometer reads about {length:.3g}, where gravity is 9.81 m/s², 1 g or 1000 mg; "
            "give accel_unit as 'm/s^2', 'g' or 'mg', and gyro_unit as 'rad/s' or 'deg/s'",
        )


def _check_gyro_unit(gyro: np.ndarray, refusal: clock.Refusal) -> None:
    if (fastest := abs(gyro).max()) > FASTEST_TURN:
        row = int(abs(gyro).max(axis=1).argmax())
        cause = f"the gyroscope reads {fastest:.3g}, which in rad/s is more than most can measure"
        raise refusal(row, f"{cause}; give gyro_unit as 'deg/s' or 'rad/s'")


def _check_steady_seconds(stamps: np.ndarray, gyro: np.ndarray, accel: np.ndarray, refusal: clock.Refusal) -> None:
    """In a second in which the accelerometer shows steady gravity, the sensor cannot have tumbled."""
    step = clock.typical_step(stamps)
    length = round(1e9 / step) if step else 0  # the rows of one second
    if not 2 <= length <= len(stamps):
        return
    seconds = len(stamps) // length
    rates = gyro[: seconds * length].reshape(seconds, length, 3).mean(axis=1)
    forces = accel[: seconds * length].reshape(seconds, length, 3)
    up = forces.mean(axis=1) / units.GRAVITY
    scatter = np.sqrt(forces.var(axis=1).sum(axis=1)) / units.GRAVITY
    is_steady = (scatter < STEADY) & (abs(np.linalg.norm(up, axis=1) - 1) < STEADY)

    tilt = np.linalg.norm(np.cross(rates, up), axis=1)
    speed = np.linalg.norm(rates, axis=1)
    too_fast = is_steady & ((tilt > STEADY_TILT) | (speed > STEADY_SPIN))
    if too_fast.any():
        second = int(too_fast.argmax())
        cause = f"for a second the gyroscope reads {speed[second]:.3g} while gravity stays put, which hardly fits rad/s"
        raise refusal(second * length, f"{cause}; give gyro_unit as 'deg/s' or 'rad/s'")
