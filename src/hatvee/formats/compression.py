"""Files that are compressed, as the ending of their name says."""

import importlib
import os
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO

MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}  # of the standard library, which may be built without them


def split_ending(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The name without its compression's ending, and that ending in lower case, which is empty if there is none.

    >>> split_ending("map.g2o.GZ"), split_ending("map.g2o")
    (('map.g2o', '.gz'), ('map.g2o', ''))
    """
    stem, ending = os.path.splitext(path)
    return (stem, ending.lower()) if ending.lower() in MODULES else (os.fspath(path), "")


def open_bytes(path: str | os.PathLike[str]) -> BinaryIO:
    """Open a file to read its bytes, which are unpacked as they are asked for."""
    _, ending = split_ending(path)
    if not ending:
        return open(path, "rb")
    return importlib.import_module(MODULES[ending]).open(path, "rb")


def packing(file: BinaryIO, path: str | os.PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """A stream into `file` that packs its bytes as the name `path` asks."""
    _, ending = split_ending(path)
    if not ending:
        return nullcontext(file)
    module = importlib.import_module(MODULES[ending])
    if ending == ".gz":
        # Level 6 is the gzip program's. Without a name or a date inside, equal text gives equal files.
        return module.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0)
    return module.open(file, "wb")
