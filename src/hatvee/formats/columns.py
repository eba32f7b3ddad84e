"""What a table's columns hold, from the names in its header or in `columns=`.

Each quantity has one short name, such as `qx`. A header may call it `q_RS_x []` or `field.pose.orientation.x`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hatvee.errors import InputError
from hatvee.formats import units
from hatvee.formats.text import inert

POSITION = "x", "y", "z"
QUATERNION = "qx", "qy", "qz", "qw"
MATRIX = "r11", "r12", "r13", "r21", "r22", "r23", "r31", "r32", "r33"
EULER = "roll", "pitch", "yaw"
VELOCITY = "vx", "vy", "vz"
GYRO_BIAS = "bgx", "bgy", "bgz"
ACCEL_BIAS = "bax", "bay", "baz"
GYRO = "gx", "gy", "gz"
ACCEL = "ax", "ay", "az"

UNITS = {
    "t": units.TIME,
    **dict.fromkeys(POSITION, units.LENGTH),
    **dict.fromkeys(EULER, units.ANGLE),
    **dict.fromkeys(VELOCITY, units.SPEED),
    **dict.fromkeys(GYRO + GYRO_BIAS, units.TURN_RATE),
    **dict.fromkeys(ACCEL + ACCEL_BIAS, units.ACCELERATION),
}

# The words for each vector, under the start of its short names. The axis may stand before the word or after it.
VECTOR_WORDS = {
    "": "p t pos position trans translation point location",
    "q": "q quat quaternion ori orientation rot rotation",
    "v": "v vel velocity",
    "bg": "bg bw gyrobias biasgyro",
    "ba": "ba accbias accelbias biasacc biasaccel",
    "g": "g w gyr gyro gyroscope omega angvel angularvelocity angularrate",
    "a": "a acc accel acceleration accelerometer linacc linearacceleration",
}
NAMES = {
    **{axis: axis for axis in POSITION},
    **{
        spelling: start + axis
        for start, words in VECTOR_WORDS.items()
        for word in words.split()
        for axis in ("wxyz" if start == "q" else "xyz")
        for spelling in (word + axis, axis + word)
    },
    **{name: name for name in MATRIX + EULER},
    **{"phi": "roll", "theta": "yaw", "psi": "yaw"},  # with psi, theta is no yaw, and neither counts
    **{"lat": "latitude", "latitude": "latitude"},
    **{"easting": "x", "northing": "y", "east": "x", "north": "y", "up": "z"},
    **{"q0": "qw", "q1": "qx", "q2": "qy", "q3": "qz"},
}
TIME = re.compile(r"t|ts|\w*(time|stamp)s?")
MESSAGE_PATH = re.compile(r"^(field|msg|pose|transforms?0?|imu)+(?=.)")  # the levels of a ROS message above a value
FRAMES = re.compile(r"(?<=^[pqvwa])_[A-Za-z]{1,2}(_[A-Z])?_|_RS_[A-Z]_")  # as in p_RS_R_x and q_wb_x
BRACKETS = re.compile(r"[\[(]([^\[\]()]*)[\])]")
INDEX = re.compile(r"[wxyzWXYZ0-3]")  # in brackets, as in q[0], this is no unit
WORD_AND_UNIT = re.compile(r"[^\s\[(]+(?:\s*[\[(][^\[\]()]*[\])])?")
MAX_LABEL = 100  # characters; anything longer is no column's name
MAX_NAMES = 1000  # that are looked at in one line


class Column(NamedTuple):
    place: int  # from 0
    unit: str = ""  # as it is spelled, if it is stated
    label: str = ""  # the whole of its name


Columns = dict[str, Column]  # by the short name of the quantity


def by_position(names: str) -> Columns:
    """The columns that have these short names, from the first on."""
    return {name: Column(place) for place, name in enumerate(names.split())}


def columns_option(names: str | Sequence[str], allowed: Sequence[str]) -> Columns:
    """The columns that a user lists, with `_` for one to skip.

    >>> {name: column.place for name, column in columns_option("t _ x y", ["t", "x", "y"]).items()}
    {'t': 0, 'x': 2, 'y': 3}
    """
    labels = WORD_AND_UNIT.findall(names.replace(",", " ")) if isinstance(names, str) else list(map(str, names))
    columns: Columns = {}
    for place, label in enumerate(labels):
        if label == "_":
            continue
        name, unit = _quantity(label)
        if name is None or name not in allowed:
            raise InputError(f"columns has '{inert(label)}'; each name must be _ or one of {' '.join(allowed)}")
        if name in columns:
            raise InputError(f"columns has '{inert(label)}' twice; write _ for a column to skip")
        columns[name] = Column(place, unit, label)
    return columns


class Header(NamedTuple):
    """The line above the rows that names the most columns."""

    columns: Columns  # those whose names are known
    labels: list[str]  # all of its names

    def units(self) -> dict[int, Column]:
        """By their places, the columns that have a known unit in brackets, whatever their names."""
        columns = [Column(place, _quantity(label)[1], label) for place, label in enumerate(self.labels)]
        return {c.place: c for c in columns if any(units.find_unit(c.unit, kind) for kind in units.KINDS)}


def find_header(lines: list[str], width: int) -> Header:
    """The header among the lines above rows of `width` fields. A line of units below it counts as well."""
    best = Header({}, [])
    for line in lines:
        for labels in _splits(line):
            header = _header(labels, width)
            is_header = len(header.columns) > 1 or (len(labels) == width and (header.columns or header.units()))
            if is_header and len(header.columns) >= len(best.columns):
                best = header
            elif len(labels) == len(best.labels):
                best = _with_units(best, labels)
    return best


def _splits(line: str) -> list[list[str]]:
    """The ways to split a line into names. People write a header with spaces above rows with commas, too."""
    line = line.replace('"', "").strip(" ").lstrip("#%/ ")
    line = line.rpartition(": ")[2]  # after a label such as "format: "
    splits = [WORD_AND_UNIT.findall(line.replace(",", " "))]
    splits += [[label.strip() for label in line.split(mark)] for mark in "\t;," if mark in line]
    return [labels[:MAX_NAMES] for labels in splits]


def _header(labels: list[str], width: int) -> Header:
    quantities = [_quantity(label) for label in labels]
    known = [place for place, (name, _) in enumerate(quantities) if name]
    if len(known) == width:  # any other words are those of a sentence around the names
        labels = [labels[place] for place in known]
        quantities = [quantities[place] for place in known]
    found = [(name, Column(place, unit, labels[place])) for place, (name, unit) in enumerate(quantities) if name]

    # A name that stands twice says nothing, and nor do q1, q2 and q3 unless there is a q0.
    counts = Counter(name for name, _ in found)
    columns = {name: column for name, column in found if counts[name] == 1 and name != "t"}
    if "qw" not in columns:
        columns = {name: column for name, column in columns.items() if not re.fullmatch(r"[qQ]_?\d", column.label)}
    return Header(columns | _clock([column for name, column in found if name == "t"]), labels)


def _clock(times: list[Column]) -> Columns:
    """Which of the columns of times to go by. A ROS message's own stamp comes before the time at which it arrived."""

    def rank(column: Column) -> int:
        label = _letters(column.label)
        if "headerstamp" in label:
            return 0
        return 1 if label.startswith(("time", "stamp")) else 2

    if not times:
        return {}
    clock = min(times, key=rank)
    if clock.label == "field.header.stamp":  # as `rostopic echo -p` writes it
        return {"t": clock._replace(unit="ns")}
    if re.search("secs?$", clock.label):
        for column in times:
            if column.place == clock.place + 1 and re.search("n(ano)?secs?$", column.label):
                return {"t": clock, "nanoseconds": column}
    return {"t": clock}


def _with_units(header: Header, fields: list[str]) -> Header:
    """The header, with the units that a line below it gives."""
    columns = dict(header.columns)
    for name, column in header.columns.items():
        if not column.unit and units.find_unit(fields[column.place], UNITS.get(name, {})):
            columns[name] = column._replace(unit=fields[column.place])
    return Header(columns, header.labels)


def _quantity(label: str) -> tuple[str | None, str]:
    """The short name that a label stands for, if any, and the unit that it states.

    >>> _quantity("Gyroscope X (deg/s)"), _quantity("pos_z_mm"), _quantity("Pr11")
    (('gx', 'deg/s'), ('z', 'mm'), (None, ''))
    """
    if label in NAMES:
        return NAMES[label], ""
    if len(label) > MAX_LABEL:
        return None, ""
    if brackets := BRACKETS.search(label):
        inside = brackets[1].strip()
        if not INDEX.fullmatch(inside):
            return _short_name(BRACKETS.sub("", label)), inside
    for gap in re.finditer(r"[_ ./]|(?<=[a-z])(?=[A-Z])", label):
        name, ending = _short_name(label[: gap.start()]), label[gap.end() :]
        if name and units.find_unit(ending, UNITS.get(name, {})):
            return name, ending
    if name := _short_name(label):
        return name, ""
    if len(label) > 1 and units.find_unit(label, units.TIME):  # a column that is just called "seconds"
        return "t", label
    return None, ""


def _short_name(label: str) -> str | None:
    last_levels = "".join(re.split(r"[./]", label)[-2:])  # of a path such as /odom/pose/position/x
    letters = MESSAGE_PATH.sub("", _letters(FRAMES.sub("_", last_levels)))
    return "t" if TIME.fullmatch(letters) else NAMES.get(letters)


def _letters(label: str) -> str:
    return re.sub(r"[^a-z0-9]", "", label.lower())
