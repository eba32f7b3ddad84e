"""Machine code on disk, in a folder of bounded size. If the folder cannot be used, nothing is kept."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

LIMIT = 128 << 20  # bytes

_SUFFIX = ".hatvee"  # nothing else in the folder is counted or deleted
_HASH_BYTES = 32

_room: dict[Path, int] = {}  # the bytes that this process may write to a folder before it measures it again


def read(name: str) -> bytes | None:
    """The code that is kept under this name. A file begins with the hash of the rest, so damage shows."""
    path = _folder() / (name + _SUFFIX)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_HASH_BYTES:]
    if stored[:_HASH_BYTES] != hashlib.sha256(code).digest():
        return None
    with suppress(OSError):
        os.utime(path)  # the time of its last use
    return code


def write(name: str, code: bytes) -> None:
    folder = _folder()
    stored = hashlib.sha256(code).digest() + code
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / (name + _SUFFIX)).write_bytes(stored)
        _room[folder] = _room.get(folder, 0) - len(stored)
        if _room[folder] < 0:
            _room[folder] = LIMIT // 8
            _trim(folder, LIMIT - _room[folder])


def _folder() -> Path:
    return Path(os.environ.get("HATVEE_CACHE") or platformdirs.user_cache_dir("hatvee"))


def _trim(folder: Path, size: int) -> None:
    """Keep the files that were used last, up to this size in all."""
    files = {}
    for path in folder.glob("*" + _SUFFIX):
        with suppress(OSError):  # another process may have deleted it
            files[path] = path.stat()
    total = 0
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns, reverse=True):
        total += files[path].st_size
        if total > size:
            with suppress(OSError):
                path.unlink()
