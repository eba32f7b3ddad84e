"""Find a table's header among the lines above its rows, with the units that it or a line below it states."""

import re
from collections import Counter
from typing import NamedTuple

from hatvee.formats import units
from hatvee.formats.columns import UNITS, WORD_AND_UNIT, Column, Columns, endings, letters, quantity

MAX_NAMES = 1000  # that are looked at in one line
PLAIN_TIME = re.compile(r"t|ts|time|stamp|timestamp")


class Header(NamedTuple):
    """The line above the rows that names the most columns."""

    columns: Columns  # those whose names are known
    labels: list[str]  # all of its names
    unit_row: tuple[str, ...] = ()  # a unit for each of those, from a line below

    def unknown_column(self, place: int, name: str) -> Column:
        """A column whose label is not known, with the unit that is stated for it if it holds this quantity."""
        if place >= len(self.labels):
            return Column(place)
        label = self.labels[place]
        stated = [quantity(label)[1], *self.unit_row[place : place + 1]]
        stated += [ending for _, ending in endings(label) if units.find_unit(ending, UNITS.get(name, {}))]
        unit = next(filter(None, stated), "")
        return Column(place, unit, label) if unit else Column(place)

    def unknown_label(self, pattern: str) -> str | None:
        """The first label that is not known, and has a word which matches this pattern."""
        known = {column.place for column in self.columns.values()}
        for place, label in enumerate(self.labels):
            words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", label)
            if place not in known and any(re.fullmatch(pattern, word, re.I) for word in words):
                return label
        return None


def find_header(lines: list[str], width: int) -> Header:
    """The header among the lines above rows of `width` fields. A line of units below it counts as well."""
    best = Header({}, [])
    for line in lines:
        splits = _splits(line)
        for labels in splits:
            header = _header(labels, width)
            is_header = len(header.columns) > 1 or (len(labels) == width and (header.columns or _has_units(labels)))
            if is_header and len(header.columns) >= len(best.columns):
                best = header
        if not best.labels and len(splits[-1]) == width and _is_unit_row(splits[-1]):
            best = Header({}, splits[-1])
        best = _with_units(best, splits[-1])
    return best


def _splits(line: str) -> list[list[str]]:
    """The ways to split a line into names. People write a header with spaces above rows with commas, too."""
    line = line.replace('"', "").strip(" ").lstrip("#%/ ")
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
    return Header(columns | _clock([column for name, column in found if name == "t"]), labels)


def _clock(times: list[Column]) -> Columns:
    """Which of the columns of times to go by. A ROS message's own stamp comes before the time at which it arrived.

    A next column in a finer unit, as in "sec, nanosec", holds the fraction of a second.
    """

    def rank(column: Column) -> int:
        name = letters(column.label).removesuffix(letters(column.unit))
        if "headerstamp" in name:
            return 0
        if PLAIN_TIME.fullmatch(name):
            return 1
        return 2 if name.startswith(("time", "stamp")) else 3

    if not times:
        return {}
    clock = min(times, key=rank)
    if clock.label == "field.header.stamp":  # as `rostopic echo -p` writes it
        return {"t": clock._replace(unit="ns")}
    for column in times:
        if column.place == clock.place + 1 and units.find_unit(column.unit, units.TIME) not in (None, "s"):
            return {"t": clock, "fraction": column}
    return {"t": clock}


# Units


def _has_units(labels: list[str]) -> bool:
    """Whether some label has a known unit in brackets, or at its end."""
    stated = [quantity(label)[1] for label in labels]
    stated += [ending for label in labels for _, ending in endings(label)]
    return any(map(units.is_unit, stated))


def _is_unit_row(fields: list[str]) -> bool:
    """Whether at least half of the different fields are units. One with a byte that is not UTF-8 may be "°"."""
    different = set(map(_unit_in, fields)) - {""}
    likely = [field for field in different if units.is_unit(field) or not field.isprintable()]
    return bool(likely) and 2 * len(likely) >= len(different)


def _unit_in(field: str) -> str:
    """Without its brackets. A "-" or a "1" stands for none."""
    return field.strip("[]()") if re.search(r"[^-\[\]()1]", field) else ""


def _with_units(header: Header, fields: list[str]) -> Header:
    """The header, with the units that this line gives: one for each label, or else one for each kind of column."""
    if not _is_unit_row(fields):
        return header
    row = tuple(map(_unit_in, fields))
    if len(row) == len(header.labels):
        header = header._replace(unit_row=row)
        stated = {name: row[column.place] for name, column in header.columns.items()}
    elif all(map(units.is_unit, filter(None, row))):
        stated = {name: _only_unit(row, UNITS.get(name, {})) for name in header.columns}
    else:
        return header
    columns = {name: column._replace(unit=column.unit or stated[name]) for name, column in header.columns.items()}
    return header._replace(columns=columns)


def _only_unit(row: tuple[str, ...], kind: units.Units) -> str:
    """The row's unit of this kind. Several are joined, and then refused as unknown."""
    return " or ".join(sorted({unit for unit in row if units.find_unit(unit, kind)}))
