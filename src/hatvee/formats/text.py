"""Lines of text to arrays of numbers, with errors that name the file, the line and the cause."""

import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from hatvee.errors import HatveeError, InputError, LimitError, every
from hatvee.formats.compression import open_bytes
from hatvee.formats.x87 import parsing_mode

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

FilePath = str | os.PathLike[str]

MAX_LINE = 1_000_000  # characters
BLOCK = 250_000  # characters that are read at a time, so that their lines stay in the cache

_warning_filters = threading.Lock()  # they are the whole process's, so one thread at a time changes them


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


def _load(lines: Sequence[str], dtype: "DTypeLike", delimiter: str | None = None) -> np.ndarray:
    """The one parser of numbers. It raises ValueError, and gives a row for each line that is not blank."""
    # Asked for an integer, NumPy before 2.3 rounds "1.5" and only warns. Its warning must be an error.
    with _warning_filters, warnings.catch_warnings(action="error", category=DeprecationWarning), parsing_mode():
        return np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, ndmin=1)


def is_number(field: str, dtype: "DTypeLike" = float) -> bool:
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
    unfinished: bool = False  # they come from the last block of a file that does not end in a newline

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, rows: slice | np.ndarray) -> "Lines":
        """The lines that a slice or a boolean mask selects."""
        text = self.text[rows] if isinstance(rows, slice) else list(compress(self.text, rows.tolist()))
        return Lines(self.path, text, self.numbers[rows], self.unfinished)

    def refusal(self, row: int | np.integer, cause: str) -> InputError:
        return refusal(self.path, self.numbers[row], cause)

    def without_comments(self) -> tuple["Lines", list[tuple[int, str]]]:
        """The lines up to any `#`, and the comments with their line numbers."""
        if "#" not in "".join(self.text):
            return self, []
        text = self.text.copy()
        comments = []
        for row in [row for row, line in enumerate(text) if "#" in line]:
            text[row], mark, comment = text[row].partition("#")
            comments.append((self.numbers[row], mark + comment))
        return Lines(self.path, text, self.numbers, self.unfinished), comments

    def not_blank(self) -> "Lines":
        if all(map(str.strip, self.text)):
            return self
        return self[np.fromiter(map(bool, map(str.strip, self.text)), bool, len(self))]

    def fields(self, skip: int = 0) -> "Lines":
        """Each field as a line of its own, less the first `skip` of every line."""
        rows = [line.split()[skip:] for line in self.text]
        numbers = np.repeat(self.numbers, np.fromiter(map(len, rows), int, len(rows)))
        return Lines(self.path, [field for row in rows for field in row], numbers)

    def records(self, dtype: np.dtype, delimiter: str | None = None) -> np.ndarray | None:
        """A record for each line, if every line has the fields of `dtype`."""
        try:
            table = _load(self.text, dtype, delimiter) if any(map(str.strip, self.text)) else np.empty(0, dtype)
        except ValueError:
            return None
        return table if len(table) == len(self) else None

    def first_failure(self, passes: Callable[["Lines"], object]) -> int:
        """The first row to fail a test that these lines fail as a whole. It is found by bisection."""
        low, high = 0, len(self)
        while high - low > 1:
            middle = (low + high) // 2
            if passes(self[low:middle]):
                low = middle
            else:
                high = middle
        return low

    def attempt(
        self, *, tagged: bool = False, ids: int = 0, values: int = 0, delimiter: str | None = None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Read lines of an optional tag, then `ids` whole numbers, then `values` finite numbers, if all are such."""
        dtype = np.dtype([("tag", "S1", (int(tagged),)), ("ids", "u8", (ids,)), ("values", "f8", (values,))])
        table = self.records(dtype, delimiter)
        if table is None or not every(np.isfinite(table["values"])):
            return None
        return table["ids"], table["values"]

    def parse(self, rule: str, **fields: Any) -> tuple[np.ndarray, np.ndarray]:
        """As `attempt`, but refuse the first bad line. `rule` says in words what a line must hold."""
        if parsed := self.attempt(**fields):
            return parsed
        raise self.fault(self.first_failure(lambda lines: lines.attempt(**fields)), rule, **fields)

    def fault(
        self, row: int, rule: str, *, tagged: bool = False, ids: int = 0, values: int = 0, delimiter: str | None = None
    ) -> InputError:
        """The error that says why one line cannot be parsed."""
        fields = self.text[row].split(delimiter)[tagged:]
        for position, field in enumerate(fields[: ids + values]):
            if cause := field_fault(field.strip(), position < ids):
                return self.refusal(row, cause)
        return self.refusal(row, f"{length_fault(fields, ids + values, delimiter)}; {rule}")


def length_fault(fields: list[str], expected: int, delimiter: str | None) -> str:
    """In words, that a line has too many fields or too few."""
    count = counted(len(fields), "number")
    if len(fields) <= expected:
        return f"the line is too short, with {count}"
    if delimiter == "," and not all("." in field for field in fields[1:]):
        return f"the line is too long, with {count} (a decimal comma would split one in two)"
    return f"the line is too long, with {count}"


def field_fault(field: str, is_id: bool = False) -> str | None:
    """In words, why a field is not a finite number or an id, or None if it is one."""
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


@contextmanager
def reading(path: FilePath) -> Iterator[None]:
    """Turn a failure to get at a file's content into an InputError that names the file.

    Decompressors and the readers of bags meet damage with errors of many types, so all are caught.
    """
    try:
        yield
    except (HatveeError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise refusal(path, None, f"cannot be read: {inert(cause, 300)}") from error


def read_lines(path: FilePath, size: int | None = None) -> Iterator[Lines]:
    """Yield a file in blocks of whole lines, of about `size` characters, so that its text is never all in memory."""
    path = os.fspath(path)
    size = size or BLOCK
    first = 1
    with reading(path), io.TextIOWrapper(open_bytes(path), "utf-8-sig", "surrogateescape") as file:
        is_full = True
        while is_full and (block := file.read(size)):
            is_full = len(block) == size
            if is_full:
                block += file.readline(MAX_LINE + 1)
            text = block.removesuffix("\n").split("\n")
            if len(text[-1]) > MAX_LINE:  # the other lines lie within the first read
                where = _place(path, first + len(text) - 1)
                raise LimitError(f"{where}: the line is longer than the limit of {MAX_LINE:,} characters")
            if "\0" in block:
                line = first + block.count("\n", 0, block.index("\0"))
                cause = "the file is binary, UTF-16, or compressed without a name that ends in .gz, .bz2 or .xz"
                raise refusal(path, line, f"a NUL byte: {cause}; it must be UTF-8 text")
            yield Lines(path, text, np.arange(first, first + len(text)), unfinished=not block.endswith("\n"))
            first += len(text)
