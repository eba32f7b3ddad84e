"""Read a table of numbers as people save it: with or without a header, split by spaces or commas."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hatvee.formats.stamps import DIGITS_TO_NANOSECONDS, MAX_NANOSECONDS, parse_stamps
from hatvee.formats.text import FilePath, Lines, inert, is_number, read_lines, refusal

MAX_HEADER = 100  # lines of titles and column names that are not marked as comments
MAX_STAMP = 64  # characters
COMMENT = re.compile(r"#(?!N/A|NAME\?|DIV/0!|NULL!|NUM!|REF!|VALUE!).*")  # not a spreadsheet's error cell


class Layout(NamedTuple):
    """The columns of one format."""

    name: str
    widths: tuple[int, ...]
    columns: str  # in words
    unit: str | None  # of the stamp in the first column, if there is one


LAYOUTS = {
    "tum": Layout("TUM", (8,), "seconds x y z qx qy qz qw", "s"),
    "kitti": Layout("KITTI", (12,), "a 3x4 matrix by rows", None),
    "euroc": Layout("EuRoC", (8, 11, 17), "nanoseconds x y z qw qx qy qz, then velocity and biases", "ns"),
    "imu": Layout("EuRoC IMU", (7,), "nanoseconds, gyroscope x y z, accelerometer x y z", "ns"),
}


class Table(NamedTuple):
    header: str  # the last line of text before the rows, comment or not
    stamps: np.ndarray  # empty where the layout has none
    values: np.ndarray  # the columns after the stamp
    lines: np.ndarray


def read_table(path: FilePath, layout: Layout) -> Table:
    header: list[str] = []
    blocks = []
    delimiter, width = None, 0
    for rows in _after_header(path, header):
        if not width:
            first = _tidied(rows[:1])
            delimiter = _delimiter(first.text[0])
            width = _width(first, layout, delimiter)
        blocks.append(_read_block(rows, layout, width, delimiter))
    if not blocks:
        raise refusal(path, None, f"there are no rows of numbers; {_rule(layout)}")
    return Table("".join(header), *map(np.concatenate, zip(*blocks, strict=True)))


def _read_block(rows: Lines, layout: Layout, width: int, delimiter: str | None) -> tuple[np.ndarray, ...]:
    """The stamps, values and line numbers. Most rows need no tidying, and whole nanoseconds no conversion."""
    rows = rows.not_blank() if "" in rows.text else rows
    whole = layout.unit == "ns" and rows.attempt(ids=1, values=width - 1, delimiter=delimiter)
    if whole and whole[0].max(initial=0) <= MAX_NANOSECONDS:
        return whole[0][:, 0].astype(np.int64), whole[1], rows.numbers
    if not (parsed := rows.attempt(values=width, delimiter=delimiter)):
        rows = _tidied(rows).not_blank()
        parsed = rows.parse(f"the rows of this {layout.name} file have {width}", values=width, delimiter=delimiter)
    values = parsed[1]
    if layout.unit and len(rows):
        return _stamps(rows, values[:, 0], layout.unit, delimiter), values[:, 1:], rows.numbers
    return np.empty(0, np.int64), values[:, bool(layout.unit) :], rows.numbers


def _after_header(path: FilePath, header: list[str]) -> Iterator[Lines]:
    """Yield the lines from the first row of numbers on, in blocks, and leave the last one before it in `header`."""
    titles, blocks = 0, read_lines(path)
    for lines in blocks:
        for row, line in enumerate(lines.text):
            text = _tidy(line)
            if text and (titles == MAX_HEADER or not _is_title(text)):
                yield lines[row:]
                yield from blocks
                return
            titles += bool(text)
            if line.strip(",; \t"):
                header[:] = [line]


def _tidy(line: str) -> str:
    """Without its comment. Spreadsheets also quote fields, and pad rows with separators."""
    return (COMMENT.sub("", line) if "#" in line else line).replace('"', "").rstrip(",; \t").strip()


def _tidied(lines: Lines) -> Lines:
    return Lines(lines.path, list(map(_tidy, lines.text)), lines.numbers)


def _is_title(line: str) -> bool:
    """A row that is damaged is still mostly numbers, and must be refused, not skipped."""
    fields = line.replace(",", " ").replace(";", " ").split(None, 40)[:40]
    if line.startswith("%") or not fields:
        return True
    return not is_number(fields[0]) and sum(map(is_number, fields)) < max(3, len(fields) / 2)


def _delimiter(row: str) -> str | None:
    if ";" in row:
        return ";"
    # Between decimal commas lies the end of one number and the start of the next.
    fields = row.split(",")
    return "," if 3 * sum(len(field.split()) > 1 for field in fields) < len(fields) > 1 else None


def _width(rows: Lines, layout: Layout, delimiter: str | None) -> int:
    """The number of columns, from the first row."""
    width = len(rows.text[0].split(delimiter))
    if width in layout.widths:
        return width
    fitting = " or ".join(other.name for other in LAYOUTS.values() if width in other.widths)
    hint = f"; {fitting} has {width}" if fitting else ""
    raise rows.fault(0, _rule(layout) + hint, values=layout.widths[0], delimiter=delimiter)


def _rule(layout: Layout) -> str:
    return f"{layout.name} rows have {' or '.join(map(str, layout.widths))} numbers ({layout.columns})"


def _stamps(rows: Lines, rounded: np.ndarray, unit: str, delimiter: str | None) -> np.ndarray:
    def refuse(bad: np.ndarray, cause: str) -> None:
        if np.count_nonzero(bad):
            row = bad.argmax()
            raise rows.refusal(row, f"the stamp {inert(rows.text[row].lstrip().split(delimiter)[0])} {cause}")

    refuse(
        np.abs(rounded) > MAX_NANOSECONDS / 10 ** DIGITS_TO_NANOSECONDS[unit],
        f"is more than 291 years from zero, read in {unit}. EuRoC files count nanoseconds and put the "
        "quaternion's w first; for a TUM file with stamps in another unit, give time_unit",
    )
    if unit == "ns":
        refuse(rounded != np.rint(rounded), "is not a whole number of nanoseconds; TUM files count seconds")
    text = [row.split(delimiter, 1)[0].strip() for row in rows.text]
    longest = max(map(len, text))
    if longest > MAX_STAMP:
        refuse(np.fromiter(map(len, text), int) > MAX_STAMP, f"is longer than {MAX_STAMP} characters")
    return parse_stamps(np.array(text, f"S{longest}"), unit)
