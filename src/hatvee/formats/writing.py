"""Arrays of numbers to lines of text, and the checks that come before any is written."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from hatvee.errors import InputError, every
from hatvee.formats.atomic import write_text
from hatvee.formats.stamps import MAX_NANOSECONDS
from hatvee.formats.text import FilePath

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

ROWS_PER_BLOCK = 8192


def format_rows(*tables: np.ndarray, tag: str = "", delimiter: str = " ") -> Iterator[str]:
    """Yield blocks of lines that hold the 2-D tables side by side, in the shortest digits that read back."""
    for start in range(0, len(tables[0]), ROWS_PER_BLOCK):
        blocks = [table[start : start + ROWS_PER_BLOCK] for table in tables]
        fields = [tag] if tag else []
        columns = []
        for block in blocks:
            # A column that never changes, as most of an information matrix, is formatted once.
            changes = (block != block[0]).any(axis=0)
            firsts = zip(changes.tolist(), block[0].tolist(), strict=True)
            fields += ["%s" if varies else str(first) for varies, first in firsts]
            columns += block.T[changes].tolist()
        template = (delimiter.join(fields) + "\n") * len(blocks[0])
        yield template % tuple(chain.from_iterable(zip(*columns, strict=True)))


def write_csv(path: FilePath, names: list[str], tables: list[np.ndarray]) -> None:
    """Write the 2-D tables side by side, under as many of the names as they have columns."""
    header = ",".join(names[: sum(table.shape[1] for table in tables)])
    write_text(path, [f"#{header}\n"], format_rows(*tables, delimiter=","))


def checked_stamps(stamps: "ArrayLike | None", count: int) -> np.ndarray:
    """`count` integers of nanoseconds, as int64."""
    array = np.asarray(stamps)
    if array.dtype.kind not in "iu" or array.shape != (count,):
        found = f"have dtype {array.dtype} and shape {array.shape}"
        raise InputError(f"the stamps {found}, and must be {count} integers of nanoseconds")
    if np.count_nonzero(far := np.abs(array.astype(np.float64)) > MAX_NANOSECONDS):
        raise InputError(f"the stamps hold {array[far.argmax()]} ns, and must be within 291 years of zero")
    return array.astype(np.int64)


def checked_floats(name: str, array: "ArrayLike | None", shape: tuple[int, ...]) -> np.ndarray:
    """An array that is about to be written, as finite float64 of the given shape."""
    array = np.asarray(array, dtype=np.float64)
    if array.shape != shape:
        raise InputError(f"{name} have shape {array.shape}, and must have shape {shape}")
    if not every(np.isfinite(array)):
        index = tuple(np.argwhere(~np.isfinite(array))[0])
        raise InputError(f"{name} hold {array[index]} in row {index[0]}, and must be finite")
    return array


def checked_ids(name: str, array: "ArrayLike") -> np.ndarray:
    """An integer array as uint64. Floats are refused, since they lose the last digits of large ids."""
    array = np.asarray(array)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} have dtype {array.dtype}, and must be integers")
    if array.size and array.min() < 0:
        raise InputError(f"{name} hold {array.min()}, and must not be negative")
    return array.astype(np.uint64, copy=False)
