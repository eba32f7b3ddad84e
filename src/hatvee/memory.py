"""Memory from the system: refuse an allocation that cannot fit, and keep what will be needed again."""

from __future__ import annotations

import os
import sys

import numpy as np

from hatvee.errors import LimitError

UNCHECKED = 16 << 20  # bytes; asking the system would cost more than such an allocation does
_CONTAINER_LIMIT = "/sys/fs/cgroup/memory.max"


def require(needed: float, what: str) -> None:
    """Raise `LimitError` unless `needed` more bytes can be had for `what`.

    >>> require(2**70, "the table")
    Traceback (most recent call last):
    hatvee.errors.LimitError: the table needs ... bytes of memory, and only ... are available
    """
    if needed > UNCHECKED and needed > (room := available()):
        raise LimitError(f"{what} needs {int(needed):,} bytes of memory, and only {room:,} are available")


def keep_freed_pages() -> None:
    """Spare repeated calls the page faults of fresh memory, which can cost more than the kernel that fills it.

    glibc keeps freed memory up to twice the largest block that it has seen freed, so show it one.
    """
    np.empty(8 << 20, np.uint8)


def available() -> int:
    """The bytes that this process can still take, as far as the system tells.

    On Linux this is the least that free memory, the container's limit and `ulimit -v` or `-d` leave. On
    macOS it is the physical memory.

    >>> available() > 0
    True
    """
    if sys.platform == "win32":
        return sys.maxsize
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if sys.platform == "linux":
        import resource

        room.append(1024 * _field("/proc/meminfo", "MemAvailable:"))
        for limit, used in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
            if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                room.append(cap - 1024 * _field("/proc/self/status", used))
        if os.path.exists(_CONTAINER_LIMIT) and (limit_text := _words(_CONTAINER_LIMIT)[0]) != b"max":
            room.append(int(limit_text) - _field("/sys/fs/cgroup/memory.stat", "anon"))
    return max(min(room), 0)


def _field(path: str, name: str) -> int:
    """The number that follows a name in one of the system's files."""
    words = _words(path)
    return int(words[words.index(name.encode()) + 1])


def _words(path: str) -> list[bytes]:
    with open(path, "rb") as file:
        return file.read().split()
