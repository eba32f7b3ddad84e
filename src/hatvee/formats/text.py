"""Lines of text to arrays of numbers, with errors that name the file, the line and the cause."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from hatvee.errors import InputError, LimitError, every

FilePath = str | os.PathLike[str]

MAX_LINE = 1_000_000  # characters
BLOCK = 250_000  # characters that are read at a time, so that their lines stay in the cache


def inert(text: object, limit: int = 60) -> str:
    """Make a user's text fit for a message: control characters escaped, and the middle cut from a long one.

    >>> print(inert("red" + chr(27)))
    red\\x1b
    """
    text = str(text)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-limit // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _place(path: FilePath, line: int | None) -> str:
    return inert(os.fspath(path), 200) + ("" if line is None else f", line {line}")


def refusal(path: FilePath, line: int | None, cause: str) -> InputError:
    """The error for a file, or for one of its lines.

    >>> print(refusal("in.g2o", 7, "the quaternion is zero"))
    in.g2o, line 7: the quaternion is zero
    """
    return InputError(f"{_place(path, line)}: {cause}")


def _load(lines: Sequence[str], dtype: Any, delimiter: str | None = None) -> np.ndarray:
    """The one parser of numbers. It raises ValueError, and gives a row for each line that is not blank."""
    return np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, ndmin=1)


def is_number(field: str, dtype: Any = float) -> bool:
    try:
        return bool(field.strip()) and _load([field], dtype).size == 1
    except ValueError:
        return False


@dataclass(frozen=True)
class Lines:
    """Some lines of a file, with their line numbers."""

    path: FilePath
    text: list[str]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, rows: slice | np.ndarray) -> "Lines":
        """The lines that a slice or a boolean mask selects."""
        text = self.text[rows] if isinstance(rows, slice) else list(compress(self.text, rows.tolist()))
        return Lines(self.path, text, self.numbers[rows])

    def refusal(self, row: int | np.integer, cause: str) -> InputError:
        return refusal(self.path, self.numbers[row], cause)

    def without_comments(self) -> tuple["Lines", list[tuple[int, str]]]:
        """The lines up to any `#`, and the comments with their line numbers."""
        if "#" not in "".join(self.text):
            return self, []
        text, comments = self.text.copy(), []
        for row in [row for row, line in enumerate(text) if "#" in line]:
            text[row], mark, comment = text[row].partition("#")
            comments.append((self.numbers[row], mark + comment))
        return Lines(self.path, text, self.numbers), comments

    def not_blank(self) -> "Lines":
        if all(map(str.strip, self.text)):
            return self
        return self[np.fromiter(map(bool, map(str.strip, self.text)), bool, len(self))]

    def fields(self, skip: int = 0) -> "Lines":
        """Each field as a line of its own, less the first `skip` of every line."""
        rows = [line.split()[skip:] for line in self.text]
        numbers = np.repeat(self.numbers, np.fromiter(map(len, rows), int, len(rows)))
        return Lines(self.path, [field for row in rows for field in row], numbers)

    def attempt(
        self, *, tagged: bool = False, ids: int = 0, values: int = 0, delimiter: str | None = None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Read lines of an optional tag, then `ids` whole numbers, then `values` finite numbers, if all are such."""
        dtype = np.dtype([("tag", "S1", (int(tagged),)), ("ids", "u8", (ids,)), ("values", "f8", (values,))])
        try:
            table = _load(self.text, dtype, delimiter) if any(map(str.strip, self.text)) else np.empty(0, dtype)
        except ValueError:
            return None
        is_whole = len(table) == len(self) and every(np.isfinite(table["values"]))
        return (table["ids"], table["values"]) if is_whole else None

    def parse(self, rule: str, **fields: Any) -> tuple[np.ndarray, np.ndarray]:
        """As `attempt`, but refuse the first bad line. `rule` says in words what a line must hold."""
        if parsed := self.attempt(**fields):
            return parsed
        low, high = 0, len(self)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self[low:middle].attempt(**fields) else (low, middle)
        raise self.fault(low, rule, **fields)

    def fault(
        self, row: int, rule: str, *, tagged: bool = False, ids: int = 0, values: int = 0, delimiter: str | None = None
    ) -> InputError:
        """The error that says why one line cannot be parsed."""
        fields = self.text[row].split(delimiter)[tagged:]
        for position, field in enumerate(fields[: ids + values]):
            if cause := _field_fault(field.strip(), position < ids):
                return self.refusal(row, cause)
        is_long = len(fields) > ids + values
        may_be_split = is_long and delimiter == "," and not all("." in field for field in fields[1:])
        hint = " (a decimal comma would split one in two)" if may_be_split else ""
        length = f"too {'long' if is_long else 'short'}, with {counted(len(fields), 'number')}"
        return self.refusal(row, f"the line is {length}{hint}; {rule}")


def _field_fault(field: str, is_id: bool) -> str | None:
    shown = f"'{inert(field)}'"
    if not field:
        return "a field is empty"
    if not field.endswith(",") and "," in field and is_number(field.replace(",", ".")):
        return f"{shown} has a decimal comma; write numbers with a point"
    if is_id and not is_number(field, np.uint64):
        return f"{shown} is not an id, which is a whole number from 0 to 2^64 - 1"
    if not is_number(field):
        return f"{shown} is not a number"
    return None if np.isfinite(_load([field], float)[0]) else f"{shown} is not a finite number"


def read_lines(path: FilePath) -> Iterator[Lines]:
    """Yield a file in blocks of whole lines, so that its text is never all in memory."""
    first = 1
    try:
        with open(os.fspath(path), encoding="utf-8-sig", errors="surrogateescape") as file:
            is_full = True
            while is_full and (block := file.read(BLOCK)):
                if is_full := len(block) == BLOCK:
                    block += file.readline(MAX_LINE + 1)
                text = block.split("\n")
                if not text[-1]:
                    text.pop()
                if len(text[-1]) > MAX_LINE:  # the others lie within the first read
                    where = _place(path, first + len(text) - 1)
                    raise LimitError(f"{where}: the line is longer than the limit of {MAX_LINE:,} characters")
                if "\0" in block:
                    line = first + block.count("\n", 0, block.index("\0"))
                    cause = "a NUL byte: the file is binary, compressed or UTF-16, and must be UTF-8 text"
                    raise refusal(path, line, cause)
                yield Lines(path, text, np.arange(first, first + len(text)))
                first += len(text)
    except OSError as error:
        raise refusal(path, None, f"cannot be read: {error.strerror}") from error
