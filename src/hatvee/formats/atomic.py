"""Write a file whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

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
        names_folder = not os.path.basename(path)
        if names_folder or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path, "wb") as file:  # a pipe or a device cannot be replaced; a folder fails here
                yield file
        else:
            with _replacing(os.path.realpath(path)) as file:
                yield file
    except OSError as error:
        raise refusal(path, None, f"cannot be written: {error.strerror or error}") from error


@contextmanager
def _replacing(target: str) -> Iterator[BinaryIO]:
    exists = os.path.exists(target)
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    temporary = os.path.join(os.path.dirname(target), f".hatvee-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            yield file
        os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def write_text(path: FilePath, *parts: Iterable[str]) -> None:
    """Write each part's blocks of text in turn, atomically."""
    with atomic_write(path) as file:
        for part in parts:
            file.writelines(block.encode("utf-8", "surrogateescape") for block in part)
