"""How the loops of the sparse solver become machine code, and how Python calls them.

A `kernel` is a Python loop, made of `step`s and of `operation`s that write LLVM IR. Numba compiles it once for each
mix of argument types. The code is kept on disk, so later processes run it without importing Numba, which would take
most of the time and much of the memory of a small solve.

Kernels allocate nothing and index raw pointers, which compiles and runs much faster than arrays do. So they
check nothing either: the Python function beside each kernel gives it buffers of the right size.
"""

from __future__ import annotations

import ctypes
import hashlib
import sys
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hatvee import machine

Pointer = Any  # an array, or within a kernel the address of its first entry

# Numba's convention: the result goes through the first argument, and the second would take an exception.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p, ctypes.py_object)


class step:
    """A part of a kernel, compiled into it."""

    def __init__(self, function: Callable[..., Any]):
        self.function = function

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.function.__name__} runs only within a kernel")


class operation(step):
    """A step that is a function of an LLVM builder and of values. Integers have 64 bits, and may be constants."""


class kernel:
    """A loop that Python calls with integers, contiguous arrays and tuples of them. It runs without the GIL."""

    def __init__(self, function: Callable[..., Any]):
        self.function = function
        self._entries: dict[Hashable, Any] = {}

    def __call__(self, *args: Any) -> int:
        arrays: list[np.ndarray] = []
        kinds, result = _flatten(args, arrays), ctypes.c_int64()
        if kinds not in self._entries:
            self._entries[kinds] = self._load(kinds)
        self._entries[kinds](result, None, tuple(arrays))
        return result.value

    def _load(self, kinds: Any) -> Any:
        from hatvee.sparse.native.product import tiles

        def source() -> str:
            from hatvee.sparse.native.compiler import translate

            return translate(self.function, kinds, tiles())

        key = repr((self.function.__module__, self.function.__name__, kinds, sources(), sys.version))
        return _Entry(*machine.load(key, ["entry"], tiles(), source))


def _flatten(values: Iterable[Any], arrays: list[np.ndarray]) -> tuple[Any, ...]:
    """The type of a tuple and the kinds of its values, each of which is added to `arrays` as one."""
    kinds: list[Any] = [type(values)]
    for value in values:
        if type(value) is np.ndarray:
            assert value.flags.c_contiguous
            kinds.append(value.dtype)
            arrays.append(value)
        elif isinstance(value, tuple):
            kinds.append(_flatten(value, arrays))
        elif value is None:
            kinds.append(None)
        else:
            kinds.append(int)
            arrays.append(np.array(value, np.int64))
    return tuple(kinds)


@cache
def sources() -> str:
    """A kernel holds constants and steps from any file of the package."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
