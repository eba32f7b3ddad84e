"""The units that a table's columns may have, and the ways in which people spell them."""

import math
import re
from typing import NamedTuple

from hatvee.errors import InputError
from hatvee.formats.text import inert

GRAVITY = 9.80665  # m/s², by definition
DEGREE = math.pi / 180


class Unit(NamedTuple):
    size: float  # in SI units
    spellings: str  # a pattern for the letters and digits of its name


Units = dict[str, Unit]

TIME = {
    "s": Unit(1, "s|secs?|seconds?"),
    "ms": Unit(1e-3, "ms|msecs?|millis|millisec(ond)?s?"),
    "us": Unit(1e-6, "us|usecs?|micros|microsec(ond)?s?"),
    "ns": Unit(1e-9, "ns|nsecs?|nanos|nanosec(ond)?s?"),
}
LENGTH = {
    "m": Unit(1, "m|met(er|re)s?"),
    "mm": Unit(1e-3, "mm|millimet(er|re)s?"),
    "cm": Unit(1e-2, "cm|centimet(er|re)s?"),
    "km": Unit(1e3, "km|kilomet(er|re)s?"),
    "ft": Unit(0.3048, "ft|foot|feet"),
}
SPEED = {"m/s": Unit(1, "mp?s(ec)?1?"), "mm/s": Unit(1e-3, "mmp?s1?"), "km/h": Unit(1 / 3.6, "kmh|kph")}
ANGLE = {"rad": Unit(1, "rad(ian)?s?"), "deg": Unit(DEGREE, "deg(ree)?s?")}
TURN_RATE = {
    "rad/s": Unit(1, "rad(ian)?s?(p|per)?s(ec|econd)?1?"),
    "deg/s": Unit(DEGREE, "dps|deg(ree)?s?(p|per)?s(ec|econd)?1?"),
}
ACCELERATION = {
    "m/s^2": Unit(1, "m(p|per)?s(ec)?[2s]"),
    "g": Unit(GRAVITY, "gs?"),
    "mg": Unit(GRAVITY / 1000, "mg"),
}
KINDS = TIME, LENGTH, SPEED, ANGLE, TURN_RATE, ACCELERATION


def find_unit(text: str, units: Units) -> str | None:
    """The name of the unit that this text spells, if it is one of these.

    >>> find_unit("rad s^-1", TURN_RATE), find_unit("°/s", TURN_RATE), find_unit("m/s", TURN_RATE)
    ('rad/s', 'deg/s', None)
    """
    text = text.lower().replace("°", "deg").replace("²", "2").replace("µ", "u").replace("μ", "u")
    letters = re.sub(r"[^a-z0-9\udc80-\udcff]", "", text)  # a byte that is not UTF-8 may have been a µ
    return next((name for name, unit in units.items() if re.fullmatch(unit.spellings, letters)), None)


def is_unit(text: str) -> bool:
    return any(find_unit(text, kind) for kind in KINDS)


def is_below_a_second(text: str) -> bool:
    return find_unit(text, TIME) not in (None, "s")


def unit_option(option: str, value: str | None, units: Units) -> str | None:
    """The name of the unit that an option such as `time_unit` gives, or None if it was left out."""
    if value is None:
        return None
    if name := find_unit(str(value), units):
        return name
    raise InputError(f"{option} is '{inert(value)}', and must be one of {', '.join(units)}")
