"""One line of a table as text: whether it is a title or a row, and where its fields end."""

import re

from hatvee.formats.header import MAX_NAMES, find_header
from hatvee.formats.text import field_fault

COMMENT = re.compile(r"#(?!N/A|NAME\?|DIV/0!|NULL!|NUM!|REF!|VALUE!).*")  # not a spreadsheet's error cell
QUOTED = re.compile(r'"[^"]*"')
HIDE_DELIMITERS = str.maketrans(",;", "\ue000\ue001")  # within quotes, as two of Unicode's private characters
SHOW_DELIMITERS = str.maketrans("\ue000\ue001", ",;")
NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I)


def without_comment(line: str) -> str:
    return COMMENT.sub("", line) if "#" in line else line


def tidy(line: str) -> str:
    """Without its comment. Spreadsheets also quote fields, and pad rows with delimiters."""
    line = without_comment(line)
    if '"' in line and not QUOTED.fullmatch(line.strip()):  # a row that is one quoted field is split after all
        line = QUOTED.sub(lambda field: field[0].translate(HIDE_DELIMITERS), line)
    return line.replace('"', "").rstrip(",; \t").rstrip().lstrip(" ")  # a first tab may end an empty field


def tidied_field_fault(field: str) -> str | None:
    return field_fault(field.strip().translate(SHOW_DELIMITERS))


def tidy_row(line: str, delimiter: str | None, width: int) -> str:
    """As `tidy`, but empty fields at the end are kept if they are among the first `width`."""
    row = tidy(line)
    if not row or not delimiter:
        return row
    wanted = min(width - 1, without_comment(line).count(delimiter))
    return row + delimiter * (wanted - row.count(delimiter))


def is_title(line: str) -> bool:
    """A row that is damaged is still mostly numbers, and must be refused, not skipped."""
    fields = line.replace(",", " ").replace(";", " ").split(None, 40)[:40]
    if line.lstrip().startswith("%") or not fields:
        return True
    are_numbers = [bool(NUMBER.fullmatch(field)) for field in fields]
    return not are_numbers[0] and sum(are_numbers) < max(3, len(fields) / 2)


def are_alike(first: str, second: str) -> bool:
    """Whether two lines begin with text, and have three numbers at the same places."""

    def places(line: str) -> set[int]:
        fields = re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else " +", line, maxsplit=MAX_NAMES)
        return {place for place, field in enumerate(fields) if NUMBER.fullmatch(field.strip())}

    below = places(second)
    return not first.lstrip().startswith("%") and 0 not in below and len(places(first) & below) >= 3


def find_delimiter(titles: list[str], row: str) -> str | None:
    """That of the first row. None stands for any run of spaces and tabs."""
    return _delimiter_of_header(titles, row) or _delimiter_of_row(tidy(row))


def _delimiter_of_header(titles: list[str], row: str) -> str | None:
    """The one that gives the row a field for each name, if some of those may hold text or nothing."""
    for delimiter in ";,\t":
        width = len(without_comment(row).split(delimiter))
        if width > 2:
            header = find_header(titles, width)
            if 1 < len(header.columns) < width == len(header.labels) and all(header.labels[1:]):
                return delimiter
    return None


def _delimiter_of_row(row: str) -> str | None:
    if row.count(";") > row.count(",") / 3:  # fewer are part of some text
        return ";"
    # Between decimal commas lie the end of one number, a space, and the start of the next.
    fields = row.split(",")
    with_spaces = sum(len(field.split()) > 1 for field in fields)
    return "," if len(fields) > 1 and with_spaces < len(fields) / 3 else None
