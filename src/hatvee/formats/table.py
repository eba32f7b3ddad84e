"""Read a table as people save it: with or without a header, and split by spaces, tabs, commas or semicolons.

`open_table` reads as far as the first row. The caller decides from that what the columns are, and then reads them.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError, every
from hatvee.formats import clock
from hatvee.formats.columns import UNITS, VECTORS, Column, Columns
from hatvee.formats.fields import (
    are_alike,
    find_delimiter,
    is_title,
    tidied_field_fault,
    tidy,
    tidy_row,
    without_comment,
)
from hatvee.formats.header import Header, find_header
from hatvee.formats.stamps import DIGITS_TO_NANOSECONDS, MAX_NANOSECONDS, parse_stamps
from hatvee.formats.text import FilePath, Lines, inert, length_fault, read_lines, refusal
from hatvee.formats.units import TIME, find_unit

MAX_TITLES = 100  # lines of titles and column names that are not marked as comments
MAX_STAMP = 64  # characters
OTHER_TIME_UNIT = re.compile(r"\b(min|mins|minutes?|h|hours?|d|days?|ticks?)\b|[\udc80-\udcff]", re.I)


class _Block(NamedTuple):
    """Some rows, parsed."""

    values: np.ndarray  # a column for each that was asked for, with times rounded to float64
    exact_times: np.ndarray  # the times as integers, or else as their text
    lines: np.ndarray


class Table(NamedTuple):
    """The numbers of the columns that were asked for."""

    path: FilePath
    columns: Columns
    values: np.ndarray  # (rows, columns), in the order of `columns`
    exact_times: list[np.ndarray]  # block by block
    lines: np.ndarray

    def refusal(self, row: int | np.integer, cause: str) -> InputError:
        return refusal(self.path, self.lines[row], cause)

    def renamed(self, columns: Columns) -> "Table":
        """The same columns, in the same order, under other names."""
        return self._replace(columns=columns)

    def raw(self, name: str) -> np.ndarray:
        """A column as it is written."""
        return self.values[:, list(self.columns).index(name)]

    def unit(self, name: str) -> str | None:
        """The unit that is stated for a column, or else for the rest of its vector, as in "x y z [mm]"."""
        if unit := self._own_unit(name):
            return unit
        axes = [axis for vector in VECTORS if name in vector for axis in vector if axis in self.columns]
        others = sorted(set(filter(None, map(self._own_unit, axes))))
        if len(others) > 1:
            raise refusal(self.path, None, f"{name} has no unit, and the rest of its vector has {' and '.join(others)}")
        return others[0] if others else None

    def _own_unit(self, name: str) -> str | None:
        column = self.columns[name]
        if name not in UNITS or not column.unit.strip("-"):
            return None
        if name == "t" and not OTHER_TIME_UNIT.search(column.unit):  # a remark, such as "UTC" or "ms since boot"
            return next(filter(None, (find_unit(word, TIME) for word in re.split(r"[\W_]+", column.unit))), None)
        if unit := find_unit(column.unit, UNITS[name]):
            return unit
        cause = f"the column '{inert(column.label)}' has the unit '{inert(column.unit)}'"
        raise refusal(self.path, None, f"{cause}, which must be one of {', '.join(UNITS[name])}")

    def vectors(self, names: Sequence[str], unit: str | None = None) -> np.ndarray:
        """Columns side by side, in SI units. `unit` overrides what is stated, and a missing column is zero."""
        vectors = np.zeros((len(self.lines), len(names)), order="F")  # so that work on them runs along the rows
        for axis, name in enumerate(names):
            if name in self.columns:
                vectors[:, axis] = self.raw(name)
                if stated := unit or self.unit(name):
                    with np.errstate(over="ignore"):
                        vectors[:, axis] *= UNITS[name][stated].size
        if not every(np.isfinite(vectors)):
            raise self.refusal(np.isfinite(vectors).all(axis=1).argmin(), "a number overflows in SI units")
        return vectors

    def stamps(self, unit: str) -> np.ndarray:
        """The times in integer nanoseconds, with every digit that the file has."""
        times = self.raw("t")
        per_unit = 10 ** DIGITS_TO_NANOSECONDS[unit]
        too_far = f"is more than 291 years from zero, read in {unit}"
        hint = "EuRoC files count nanoseconds; for stamps in another unit than the format's, give time_unit"
        self._require(abs(times) <= MAX_NANOSECONDS / per_unit, f"{too_far}. {hint}")
        if unit == "ns":
            self._require(times == np.rint(times), "is not a whole number of nanoseconds; TUM files count seconds")
        blocks = [parse_stamps(b, unit) if b.dtype.kind == "S" else b * per_unit for b in self.exact_times]
        stamps = np.concatenate(blocks)
        if "fraction" in self.columns and unit == "s" and every(times == np.rint(times)):
            stamps += self._fractions()
        clock.check_digits(stamps, self.refusal)
        return stamps

    def _fractions(self) -> np.ndarray:
        """The nanoseconds that follow whole seconds. Their column may also give the whole time again."""
        nanoseconds = 10 ** DIGITS_TO_NANOSECONDS[self.unit("fraction") or "ns"]
        seconds, rest = np.divmod(self.raw("fraction"), 1e9 / nanoseconds)
        is_whole_time = every(seconds == self.raw("t"))
        self._require((seconds == 0) | is_whole_time, "is followed by a time that is no fraction of a second")
        return np.rint(rest * nanoseconds).astype(np.int64)

    def _require(self, holds: np.ndarray, fault: str) -> None:
        if not every(holds):
            row = int(holds.argmin())
            stamp = [stamp for block in self.exact_times for stamp in block.astype(str)][row]
            raise self.refusal(row, f"the stamp {stamp} {fault}")


class OpenTable(NamedTuple):
    """A table of which the header and the first row have been seen."""

    path: FilePath
    titles: list[str]  # the lines above the rows, comments too
    header: Header
    delimiter: str | None  # None stands for any run of spaces and tabs
    first: Lines  # the first row
    fields: list[str]  # of the first row; every row must have as many
    blocks: Iterator[Lines]  # from the first row on

    def refusal(self, cause: str) -> InputError:
        """The error for a first row that fits no reading. A field that is no number is the likelier cause."""
        faults = [] if self.header.columns else filter(None, map(tidied_field_fault, self.fields[:100]))
        return self.first.refusal(0, next(iter(faults), cause))

    def agrees_with(self, columns: Columns) -> bool:
        """Whether each name that the header has is at the same place among these columns."""
        return all(name in columns and columns[name].place == at.place for name, at in self.header.columns.items())

    def with_stated_units(self, columns: Columns) -> Columns:
        """These columns, with the units that the header gives to those which have none."""
        named = {column.place: name for name, column in self.header.columns.items()}
        merged = dict(columns)
        for name, column in columns.items():
            if column.unit:
                continue
            if column.place in named and UNITS.get(named[column.place]) is UNITS.get(name):
                merged[name] = self.header.columns[named[column.place]]
            elif column.place not in named and (unit := self.header.unit_of(column.place, name, len(self.fields))):
                merged[name] = Column(column.place, unit, name)
        return merged

    def check_places(self, columns: Columns) -> None:
        """Refuse columns from a header whose names may not stand above their own fields."""
        extra = len(self.fields) - len(self.header.labels)
        names_without_fields = any(self.header.labels[len(self.fields) :])
        if extra <= 0 and (self.delimiter or not names_without_fields):
            return
        known = {column.place for column in self.header.columns.values()}
        last = max(column.place for column in columns.values())
        if extra == 1 and self.fields[0] in ("0", "1"):
            cause = "the first may be the number of the row"
        elif not known >= set(range(last)):
            cause = "a name or a text may be split in two, or be missing"
        else:
            return
        counts = f"the header has {len(self.header.labels)} names and this row has {len(self.fields)} fields"
        raise self.refusal(f"{counts}, so {cause}; give columns, with _ for a field to skip")

    def read(self, columns: Columns) -> Table:
        """Parse these columns. The others may hold any text."""
        needed = max(column.place for column in columns.values()) + 1
        if needed > len(self.fields):
            raise self.refusal(f"{length_fault(self.fields, needed, self.delimiter)}; {needed} columns are named")
        blocks = [block for rows in self.blocks if len((block := self._read_block(rows, columns)).lines)]
        values = np.concatenate([block.values for block in blocks])
        lines = np.concatenate([block.lines for block in blocks])
        return Table(self.path, columns, values, [block.exact_times for block in blocks], lines)

    def _read_block(self, rows: Lines, columns: Columns) -> _Block:
        """Most rows need no tidying, and whole stamps need no conversion from text."""
        if "" in rows.text or len(columns) < len(self.fields):  # a comment could pass for a column that is skipped
            rows = Lines(rows.path, list(map(without_comment, rows.text)), rows.numbers).not_blank()
        are_whole = "t" in columns and self.fields[columns["t"].place].isdigit()
        block = (are_whole and self._attempt(rows, columns, whole_stamps=True)) or self._attempt(rows, columns)
        if block:
            return block
        rows = self._tidied(rows)
        if block := self._attempt(rows, columns):
            return block
        row = rows.first_failure(lambda some: self._attempt(some, columns))
        raise rows.refusal(row, self._fault(rows.text[row], columns))

    def _attempt(self, rows: Lines, columns: Columns, whole_stamps: bool = False) -> _Block | None:
        """The parsed rows, or None unless each has all its fields, and finite numbers in these columns."""
        # Each of these types takes eight bytes, so the records can be viewed as one array of floats.
        places = [column.place for column in columns.values()]
        types = ["U2"] * len(self.fields)
        for place in places:
            types[place] = "f8"
        if whole_stamps:
            types[columns["t"].place] = "i8"
        records = rows.records(np.dtype([("", kind) for kind in types]), self.delimiter)
        if records is None:
            return None
        values = records.view(np.float64).reshape(len(rows), len(types)).take(places, axis=1)

        exact_times = np.empty(0, np.int64)
        if whole_stamps:
            exact_times = records[f"f{columns['t'].place}"].copy()
            values[:, list(columns).index("t")] = exact_times
        if not every(np.isfinite(values)):
            return None
        if "t" in columns and len(rows) and not whole_stamps:
            exact_times = self._text_of_stamps(rows, columns["t"].place)
        return _Block(values, exact_times, rows.numbers)

    def _text_of_stamps(self, rows: Lines, place: int) -> np.ndarray:
        delimiter = self.delimiter
        stamps = [row.split(delimiter, place + 1)[place] for row in rows.text]
        if delimiter:  # which leaves the spaces around a field
            stamps = list(map(str.strip, stamps))
        longest = max(stamps, key=len)
        if len(longest) > MAX_STAMP:
            cause = f"the stamp {inert(longest)} is longer than {MAX_STAMP} characters"
            raise rows.refusal(stamps.index(longest), cause)
        return np.array(stamps, f"S{len(longest)}")

    def _fault(self, row: str, columns: Columns) -> str:
        """In words, why a row cannot be parsed."""
        fields = row.split(self.delimiter)
        for place in sorted(column.place for column in columns.values()):
            if place < len(fields) and (cause := tidied_field_fault(fields[place])):
                return cause
        width = len(self.fields)
        return f"{length_fault(fields, width, self.delimiter)}; the rows of this file have {width}"

    def _tidied(self, rows: Lines) -> Lines:
        text = [tidy_row(row, self.delimiter, len(self.fields)) for row in rows.text]
        return Lines(rows.path, text, rows.numbers).not_blank()


def open_table(path: FilePath) -> OpenTable:
    """Read a file as far as its first row of numbers."""
    titles: deque[str] = deque(maxlen=MAX_TITLES)
    unmarked = 0
    alike: list[Lines] = []  # the last unmarked titles, as far back as they are alike. They may be rows of much text.
    above_alike: list[str] = []
    blocks = read_lines(path)
    for lines in blocks:
        for row, line in enumerate(lines.text):
            if text := tidy(line):
                if not (alike and are_alike(tidy(alike[-1].text[0]), text)):
                    alike = []
                    above_alike = list(titles)
                if unmarked == MAX_TITLES or not is_title(text):
                    return _opened(above_alike, chain(alike, [lines[row:]], blocks))
                unmarked += 1
                alike.append(lines[row : row + 1])
            if line.strip(",; \t"):
                titles.append(line)
    if len(alike) > 1:
        return _opened(above_alike, iter(alike))
    raise refusal(path, None, "there are no rows of numbers")


def _opened(titles: list[str], blocks: Iterator[Lines]) -> OpenTable:
    rows = next(blocks)
    first = tidy(rows.text[0])
    delimiter = find_delimiter(titles, rows.text[0])
    width = len(first.split(delimiter))
    header = find_header(titles, width)
    named = len(header.labels)
    while named and not header.labels[named - 1]:
        named -= 1
    fields = tidy_row(rows.text[0], delimiter, max(width, named)).split(delimiter)
    fields = [field.strip() for field in fields]
    is_wider = delimiter == "," and header.columns and len(fields) > named
    if is_wider and "." not in first:  # each number may have been split at a decimal comma
        raise rows.refusal(0, f"{length_fault(fields, named, delimiter)}; the header has {named} names")
    return OpenTable(rows.path, titles, header, delimiter, rows[:1], fields, chain([rows], blocks))
