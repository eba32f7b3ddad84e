"""Which columns of a table hold a trajectory's times and poses, and in which unit the times are.

A header's names decide. Without them the table's own evidence does, and where that leaves two readings it is refused.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.formats import clock
from hatvee.formats.columns import (
    ACCEL_BIAS,
    EULER,
    GYRO_BIAS,
    MATRIX,
    POSITION,
    QUATERNION,
    VELOCITY,
    Columns,
    by_position,
    columns_option,
)
from hatvee.formats.fields import NUMBER
from hatvee.formats.header import Header
from hatvee.formats.stamps import MAX_NANOSECONDS
from hatvee.formats.table import OpenTable, Table
from hatvee.formats.text import inert, length_fault, refusal

ROTATION = QUATERNION + MATRIX + EULER
NAMES = ("t", *POSITION, *ROTATION, *VELOCITY, *GYRO_BIAS, *ACCEL_BIAS)
TOLERANCE = 0.03  # how far from a rotation a row may be: two printed decimals pass
STEPS = 1e-4, 10.0  # seconds between poses that count as usual
LEAST_WHOLE_STEP = 1000  # stamps that are closer than this are no nanoseconds, and are no reason to doubt seconds


class Format(NamedTuple):
    title: str
    names: str  # of its columns
    widths: tuple[int, ...]  # how many of them a file may have

    def columns(self, width: int) -> Columns:
        return {name: column for name, column in by_position(self.names).items() if column.place < width}

    def rule(self) -> str:
        return f"{self.title} rows have {' or '.join(map(str, self.widths))} numbers ({self.names})"


TUM = Format("TUM", "t x y z qx qy qz qw", (8,))
EUROC = Format("EuRoC", "t x y z qw qx qy qz vx vy vz bgx bgy bgz bax bay baz", (8, 11, 17))
KITTI = Format("KITTI", "r11 r12 r13 x r21 r22 r23 y r31 r32 r33 z", (12,))
FORMATS = {"tum": TUM, "kitti": KITTI, "euroc": EUROC}

EITHER_ORDER = (
    "name the columns in a header, or give columns='t x y z qx qy qz qw' (w last, as TUM) "
    "or columns='t x y z qw qx qy qz' (w first, as EuRoC)"
)


def read_poses(
    file: OpenTable, format: Format | None, listed: Columns | None, time_unit: str | None
) -> tuple[Table, np.ndarray | None]:
    """The table's columns of poses, and its stamps if it has any."""
    if listed is None and _is_prose(file):
        file = file._replace(header=Header({}, []))
    columns = _from_header(file, format) if listed is None else file.with_stated_units(listed)
    layouts = _layouts(file, format) if columns is None else []
    width = len(file.fields)
    table = file.read(columns or file.with_stated_units(layouts[0].columns(width)))
    if "t" not in table.columns:
        return table, None

    time_unit = time_unit or table.unit("t") or _time_unit(table, format)
    stamps = table.stamps(time_unit)
    if layouts:
        layout = _quaternion_order(file, layouts, time_unit, format)
        table = table.renamed(file.with_stated_units(layout.columns(width)))
    return table, stamps


def listed_columns(names: str | Sequence[str]) -> Columns:
    """The columns that a user lists, if they make up poses."""
    columns = columns_option(names, NAMES)
    if _whole_parts(columns) != columns or not _has_poses(columns):
        raise InputError(
            f"columns names {' '.join(columns) or 'nothing'}; it must name a position (x y, or x y z), a rotation "
            "(qx qy qz qw, r11 to r33, yaw, or roll pitch yaw) or both, and no vector only in part"
        )
    return columns


# Columns by name


def _from_header(file: OpenTable, format: Format | None) -> Columns | None:
    """The columns that the header names, or None if it names too few of them."""
    named = file.header.columns
    columns = _whole_parts(named)
    if "x" not in columns and ("latitude" in named or file.header.unknown_label("lat|latitude")):
        raise refusal(file.path, None, "the positions are latitudes and longitudes; they must be x y z in metres")
    is_whole = {"t", "z"} <= columns.keys() and _has_rotation(columns)
    if not _has_poses(columns) or (not is_whole and _fitting_layouts(file) and _has_unit_quaternion(file)):
        return None  # the rest of the pose may be there, under names that are not known
    if lack := _lack(file, columns):
        raise refusal(file.path, None, f"the header names {lack}; rename the columns, or give columns")
    if format is not None:
        _check_header(file, columns, format)
    file.check_places(columns)
    return columns


def _lack(file: OpenTable, columns: Columns) -> str | None:
    """In words, what the header seems to have under a name that is not known. To go on without it would lose it."""
    named = file.header.columns
    unknown = set(range(len(file.fields))) - {column.place for column in named.values()}
    if "t" not in columns and unknown:
        return "no column as the time"
    if "y" in columns and "z" not in columns:
        if max(columns["x"].place, columns["y"].place) + 1 in unknown:
            return "x and y, but not the next column as z"
        if label := file.header.unknown_label("z|height|alt|altitude|elevation|down|depth"):
            return f"x and y, but not '{inert(label)}' as z"
    if "yaw" in columns and "roll" not in columns and (label := file.header.unknown_label("roll|pitch")):
        return f"yaw, but not '{inert(label)}' as roll or pitch"
    if "x" not in columns and (label := file.header.unknown_label("pos|position")):
        return f"a rotation, but not '{inert(label)}' as x, y or z"
    if "x" not in columns and (parts := [name for name in named if name in POSITION]):
        return f"only {' '.join(parts)} of a position"
    if not _has_rotation(columns) and (parts := [name for name in named if name in ROTATION]):
        return f"only {' '.join(parts)} of a rotation"
    return None


def _is_prose(file: OpenTable) -> bool:
    """Whether the header is a remark such as "x forward, y left", above rows that are plainly TUM's or EuRoC's."""
    named = file.header.columns
    if not named or named.keys() & set(ROTATION) or _fitting_layouts(file):
        return False
    return len(file.fields) in EUROC.widths and _has_unit_quaternion(file)


def _whole_parts(named: Columns) -> Columns:
    """The time, and those vectors of which all parts are named. Of several kinds of rotation, the first counts."""
    parts: list[tuple[str, ...]] = [("t",), ("fraction",), VELOCITY, GYRO_BIAS + ACCEL_BIAS]
    parts.append(POSITION if "z" in named else POSITION[:2])
    rotations = [QUATERNION, MATRIX, EULER]
    if "roll" not in named and "pitch" not in named:
        rotations.append(EULER[2:])
    parts += [rotation for rotation in rotations if named.keys() >= set(rotation)][:1]
    return {name: named[name] for part in parts if named.keys() >= set(part) for name in part}


def _has_rotation(columns: Columns) -> bool:
    return "qw" in columns or "r11" in columns or "yaw" in columns


def _has_poses(columns: Columns) -> bool:
    return "x" in columns or _has_rotation(columns)


def _check_header(file: OpenTable, columns: Columns, format: Format) -> None:
    """Refuse a header whose rotation is not that of the format which the user named."""

    def rotation(columns: Columns) -> str:
        names = [name for name in columns if name in ROTATION]
        return " ".join(name.removeprefix("q") for name in sorted(names, key=lambda name: columns[name].place))

    found = rotation(columns)
    expected = rotation(by_position(format.names))
    if found != expected:
        cause = f"the header gives the rotation as {found or 'nothing'}, but {format.title} has {expected}"
        raise refusal(file.path, None, f"{cause}; leave the format out to go by the header")


# Columns by position


def _fitting_layouts(file: OpenTable) -> list[Format]:
    """The formats that have as many columns as the file, and agree with any names in its header."""
    width = len(file.fields)
    return [format for format in FORMATS.values() if width in format.widths and file.agrees_with(format.columns(width))]


def _layouts(file: OpenTable, format: Format | None) -> list[Format]:
    """The formats that the file may have, with the one that the user named first."""
    layouts = _fitting_layouts(file)
    if layouts and (format is None or format in layouts):
        return sorted(layouts, key=lambda layout: layout is not format)
    width = len(file.fields)
    if format is not None and width not in format.widths:
        others = " or ".join(other.title for other in FORMATS.values() if width in other.widths)
        hint = f"; {others} has {width}" if others else ""
        raise file.refusal(f"{length_fault(file.fields, format.widths[0], file.delimiter)}; {format.rule()}{hint}")
    if file.header.columns:
        cause = f"the header names only {' '.join(file.header.columns)}, which make no poses"
    elif width == 4:
        cause = "four columns may be 't x y z' or 't x y yaw'"
    else:
        length = length_fault(file.fields, TUM.widths[0], file.delimiter)
        cause = f"{length}; TUM has 8, KITTI 12, and EuRoC 8, 11 or 17"
    raise file.refusal(f"{cause}. Name the columns in a header, or give columns, such as 't x y z qx qy qz qw'")


def _first_pose(file: OpenTable) -> np.ndarray:
    """The seven numbers after the first row's time. A field that is no number gives NaN."""
    return np.array([float(field) if NUMBER.fullmatch(field) else np.nan for field in file.fields[1:8]])


def _has_unit_quaternion(file: OpenTable) -> bool:
    return abs(math.hypot(*_first_pose(file)[3:]) - 1) <= TOLERANCE


def _quaternion_order(file: OpenTable, layouts: list[Format], time_unit: str, named: Format | None) -> Format:
    """TUM if w comes last, and EuRoC if it comes first. Their numbers alone cannot show which."""
    if len(layouts) == 1 and any(name in file.header.columns for name in QUATERNION):
        return layouts[0]
    stated = _stated_order(file)
    customary = _customary_order(file, time_unit)
    at_start = _order_of_identity(_first_pose(file))

    if named is not None:
        if stated not in (None, named):
            raise file.refusal(f"the header puts w elsewhere than {named.title} does; {EITHER_ORDER}")
        is_other_format = time_unit == "ns" and len(layouts) > 1 and (customary or at_start) not in (None, named)
        if is_other_format and named not in (stated, at_start):
            raise file.refusal(f"with nanoseconds, EuRoC has commas and TUM's columns have spaces; {EITHER_ORDER}")
        return named
    evidence = [stated] if stated else [customary, at_start]
    orders = [layout for layout in (TUM, EUROC) if layout in evidence]
    if len(orders) != 1 or orders[0] not in layouts:
        raise file.refusal(f"the file does not show whether its quaternions have w first or last; {EITHER_ORDER}")
    return orders[0]


def _stated_order(file: OpenTable) -> Format | None:
    """The order in a header whose names are not known: "quaternion (w x y z)", or "AttW, AttX, AttY, AttZ"."""
    text = " ".join(title[:1000] for title in file.titles).lower()
    if re.search(r"\b(\w{0,20})(w|real|scalar)\W+\1[xi]\W+\1[yj]\W+\1[zk]\b", text):
        return EUROC
    letters = "".join(re.findall(r"(?<![a-z])(?:[a-z]*q)?([wxyz]+)(?![a-z])", text))
    if "wxyz" in letters:
        return EUROC
    return TUM if "xyzw" in letters else None


def _customary_order(file: OpenTable, time_unit: str) -> Format | None:
    """EuRoC and VINS-Mono write nanoseconds, commas and w first. ORB-SLAM3 writes spaces and w last.

    Its nanoseconds end in ".000000". Whole ones with spaces may as well be EuRoC's, saved again by another program.
    """
    if time_unit != "ns":
        return TUM
    if file.delimiter in (",", ";"):
        return EUROC
    return TUM if re.fullmatch(r"\d+\.0{6}", file.fields[0]) else None


def _order_of_identity(pose: np.ndarray) -> Format | None:
    """The order in which a first pose at the origin is the identity, as an estimator's is, and not a half turn."""
    if pose[:3].any() or pose[4:6].any():
        return None
    if pose[3] == 0:
        return TUM
    return EUROC if pose[6] == 0 else None


# Times


def _time_unit(table: Table, format: Format | None) -> str:
    times = table.raw("t")
    if format is TUM:
        return "s"
    step = clock.typical_step(times)
    are_close = step is not None and step < LEAST_WHOLE_STEP
    are_whole = np.array_equal(times, np.rint(times))
    if format is EUROC:
        if are_close and are_whole and not table.columns["t"].label:
            cause = f"the stamps are {step:g} apart, too close to be EuRoC's nanoseconds; TUM files count seconds"
            raise table.refusal(0, cause)
        return "ns"

    may_be_seconds = abs(times).max() <= MAX_NANOSECONDS * 1e-9
    if may_be_seconds and (are_close or not are_whole or step is None):
        return "s"
    plausible = clock.plausible_units(times, *STEPS)
    if may_be_seconds:
        plausible = ["s", *plausible]
    if len(plausible) != 1:
        clock.check_digits(times, table.refusal)
        raise table.refusal(0, clock.unclear_unit(times, plausible))
    return plausible[0]
