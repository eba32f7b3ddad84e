"""Write a file whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from hatvee.formats.compression import packing
from hatvee.formats.text import FilePath, refusal


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Open a temporary binary file that takes the place of `path` when the block ends without an error.

    An error or Ctrl-C leaves `path` as it was, and nothing else behind. Permissions and symbolic links
    behave as with a plain `open`. A failure to write is an InputError that names `path`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with atomic_write(f"{folder}/out.txt") as file:
    ...         _ = file.write(b"whole")
    ...     pathlib.Path(folder, "out.txt").read_text()
    'whole'
    """
    try:
        mode = _mode(path)
        is_plain = os.path.basename(path) and (not mode or stat.S_ISREG(mode))
        # A pipe or a device cannot be replaced, and a folder fails to open.
        with _replacing(path, mode) if is_plain else open(path, "wb") as file:
            yield file
    except OSError as error:
        raise refusal(path, None, f"cannot be written: {error.strerror or error}") from error


@contextmanager
def _replacing(path: FilePath, mode: int) -> Iterator[BinaryIO]:
    if mode and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".hatvee-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if mode:
                os.chmod(temporary, stat.S_IMODE(mode))
            yield file
        os.replace(temporary, target)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        raise


def _mode(path: FilePath) -> int:
    """The file's type and permissions, or 0 if there is none."""
    try:
        return os.stat(path).st_mode
    except FileNotFoundError:
        return 0


def write_text(path: FilePath, *parts: Iterable[str]) -> None:
    """Write each part's blocks of text in turn, atomically, and compressed if the name ends so."""
    with atomic_write(path) as raw, packing(raw, path) as file:
        for part in parts:
            file.writelines(block.encode("utf-8", "surrogateescape") for block in part)
