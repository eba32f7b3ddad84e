"""What a table's column holds, from its name in a header or in `columns=`.

Each quantity has one short name, such as `qx`. A header may call it `q_RS_x []` or `field.pose.orientation.x`.
"""

import re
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
VECTORS = POSITION, EULER, VELOCITY, GYRO_BIAS, ACCEL_BIAS, GYRO, ACCEL  # that have units

UNITS = {
    **dict.fromkeys(("t", "fraction"), units.TIME),  # as in "sec, nanosec"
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
        name, unit = quantity(label)
        if name is None or name not in allowed:
            raise InputError(f"columns has '{inert(label)}'; each name must be _ or one of {' '.join(allowed)}")
        if name == "t" and name in columns and units.is_below_a_second(unit):
            name = "fraction"
        if name in columns:
            raise InputError(f"columns has '{inert(label)}' twice; write _ for a column to skip")
        columns[name] = Column(place, unit, label)
    return columns


def quantity(label: str) -> tuple[str | None, str]:
    """The short name that a label stands for, if any, and the unit that it states.

    >>> quantity("Gyroscope X (deg/s)"), quantity("pos_z_mm"), quantity("Pr11")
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
    for start, ending in endings(label):
        name = _short_name(start)
        if name and units.find_unit(ending, UNITS.get(name, {})):
            return name, ending
    if name := _short_name(label):
        return name, ""
    if len(label) > 1 and units.find_unit(label, units.TIME):  # a column that is just called "seconds"
        return "t", label
    return None, ""


def endings(label: str) -> list[tuple[str, str]]:
    """Each way to cut a label in two between its words."""
    gaps = re.finditer(r"[_ ./]|(?<=[a-z])(?=[A-Z])", label[:MAX_LABEL])
    return [(label[: gap.start()], label[gap.end() : MAX_LABEL]) for gap in gaps]


def _short_name(label: str) -> str | None:
    last_levels = "".join(re.split(r"[./]", label)[-2:])  # of a path such as /odom/pose/position/x
    spelling = MESSAGE_PATH.sub("", letters(FRAMES.sub("_", last_levels)))
    return "t" if TIME.fullmatch(spelling) else NAMES.get(spelling)


def letters(label: str) -> str:
    return re.sub(r"[^a-z0-9]", "", label.lower())
