"""Find a table's header among the lines above its rows, with the units that it or a line below it states."""

import re
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from hatvee.formats import units
from hatvee.formats.columns import UNITS, WORD_AND_UNIT, Column, Columns, endings, letters, quantity

MAX_NAMES = 1000  # that are looked at in one line
RATE = re.compile(r"rate|vel|velocity|speed|twist|linear|angular|acc|accel|acceleration", re.I)  # a word of a label
UNITS_REMARK = re.compile(r"(?:^[#%/ ]*units? *[:=]|length units? *[:=,])(.*)", re.I)


class Header(NamedTuple):
    """The line above the rows that names the most columns."""

    columns: Columns  # those whose names are known
    labels: list[str]  # all of its names
    unit_row: tuple[str, ...] = ()  # a unit for each of those, from a line below
    common_units: tuple[str, ...] = ()  # each serves all columns of its kind, as after "units: mm, deg"

    def unit_of(self, place: int, name: str, width: int) -> str:
        """What is stated for a column of this quantity, apart from in a known label. Rows have `width` fields."""
        kind = UNITS.get(name, {})
        stated: list[str] = []
        if width == len(self.labels):
            label = self.labels[place]
            stated += filter(units.is_unit, [quantity(label)[1]])
            stated += [ending for _, ending in endings(label) if units.find_unit(ending, kind)]
        stated += self.unit_row[place : place + 1]
        common = sorted({unit for unit in self.common_units if units.find_unit(unit, kind)})
        return next(filter(None, stated), " or ".join(common))  # several are then refused as unknown

    def unknown_label(self, pattern: str) -> str | None:
        """The first label that is not known, is that of no rate, and has a word which matches this pattern."""
        known = {column.place for column in self.columns.values()}
        for place, label in enumerate(self.labels):
            words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", label)
            matches = any(re.fullmatch(pattern, word, re.I) for word in words)
            if matches and place not in known and not any(map(RATE.fullmatch, words)):
                return label
        return None


def find_header(lines: list[str], width: int) -> Header:
    """The header among the lines above rows of `width` fields, with the units that the other lines give."""
    best = Header({}, [])
    common: list[str] = []
    for line in lines:
        splits = _splits(line)
        for labels in splits:
            header = _header(labels, width)
            is_header = len(header.columns) > 1 or (len(labels) == width and (header.columns or _has_units(labels)))
            if is_header and len(header.columns) >= len(best.columns):
                best = header

        fields = splits[-1]
        if remark := UNITS_REMARK.search(line[: 10 * MAX_NAMES]):
            common += takewhile(units.is_unit, remark[1].replace(",", " ").split())
        elif ":" in line or not _is_unit_row(fields):
            continue
        elif len(fields) == (len(best.labels) or width):
            best = best._replace(labels=best.labels or fields, unit_row=tuple(map(_unit_in, fields)))
        elif all(map(units.is_unit, filter(None, fields))):
            common += fields

    best = best._replace(common_units=tuple(common))
    columns = {
        name: column._replace(unit=column.unit or best.unit_of(column.place, name, width))
        for name, column in best.columns.items()
    }
    return best._replace(columns=columns)


def _splits(line: str) -> list[list[str]]:
    """The ways to split a line into names. People write a header with spaces above rows with commas, too."""
    line = line.replace('"', "").strip(" ")
    line = re.sub(r"^[#%/][#%/\s]*", "", line)
    line = line.rpartition(": ")[2]  # after a label such as "format: "
    splits = [WORD_AND_UNIT.findall(line.replace(",", " "))]
    splits += [[label.strip() for label in line.split(mark)] for mark in "\t;," if mark in line]
    return [labels[:MAX_NAMES] for labels in splits]


def _header(labels: list[str], width: int) -> Header:
    quantities = [quantity(label) for label in labels]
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
    times = [column for name, column in found if name == "t" and (column.label != "T" or not column.place)]
    return Header(columns | _clock(times), labels)  # a later T is a temperature


def _clock(times: list[Column]) -> Columns:
    """Which of the columns of times to go by. A ROS message's own stamp comes before the time at which it arrived.

    Two of one name, as "sec, nanosec" or "stamp [s], stamp [us]", hold the seconds and their fraction.
    """

    def name(column: Column) -> str:
        return letters(column.label).removesuffix(letters(column.unit))

    def rank(column: Column) -> int:
        if "headerstamp" in name(column):
            return 0
        return 1 if name(column).startswith(("time", "stamp")) else 2

    if not times:
        return {}
    clock = min(times, key=rank)
    if clock.label == "field.header.stamp":  # as `rostopic echo -p` writes it
        return {"t": clock._replace(unit="ns")}
    alike = [column for column in times if name(column) in (name(clock), "")]
    seconds = [column for column in alike if units.find_unit(column.unit, units.TIME) == "s"]
    fractions = [column for column in alike if units.is_below_a_second(column.unit)]
    if fractions and seconds:
        return {"t": seconds[0], "fraction": fractions[0]}
    if fractions and not clock.unit and not name(fractions[0]):  # as in "timestamp, nsec"
        return {"t": clock, "fraction": fractions[0]}
    return {"t": clock}


# Units


def _has_units(labels: list[str]) -> bool:
    """Whether the first label or several have a known unit, in brackets or at the end. A sentence may have one."""
    stated = [[quantity(label)[1], *(ending for _, ending in endings(label))] for label in labels]
    has_unit = [any(map(units.is_unit, own)) for own in stated]
    return any(has_unit[:1]) or sum(has_unit) > 1


def _is_unit_row(fields: list[str]) -> bool:
    """Whether at least half of the different fields are units. One with a byte that is not UTF-8 may be "°"."""
    different = set(map(_unit_in, fields)) - {""}
    likely = [field for field in different if units.is_unit(field) or not field.isprintable()]
    return bool(likely) and 2 * len(likely) >= len(different)


def _unit_in(field: str) -> str:
    """Without its brackets. A "-" or a "1" stands for none."""
    return field.strip("[]()") if re.search(r"[^-\[\]()]", field) and field != "1" else ""
