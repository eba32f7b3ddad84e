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
import os
import sys
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from hatvee import threads
from hatvee.native import machine

Pointer = Any  # an array, or within a kernel the address of its first entry
T = TypeVar("T", bound=tuple[Any, ...])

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


class Constant(int):
    """An argument that is compiled in. Only operations can read it."""


class Flat(Generic[T]):
    """A tuple of arguments, as their `kinds` and as the `arrays` that hold them. Keep one that many calls take."""

    kinds: tuple[Any, ...]
    arrays: tuple[np.ndarray, ...]

    def __init__(self, values: T):
        kinds: list[Any] = [type(values)]
        arrays: list[np.ndarray] = []
        for value in values:
            if type(value) is np.ndarray:
                assert value.flags.c_contiguous
                kinds.append(value.dtype)
                arrays.append(value)
            elif type(value) is Flat:
                kinds.append(value.kinds)
                arrays += value.arrays
            elif type(value) is Constant:
                kinds.append(value)
            else:
                kinds.append(int)
                arrays.append(np.array(value, np.int64))
        self.values, self.kinds, self.arrays = values, tuple(kinds), tuple(arrays)


class kernel:
    """A loop that Python calls with integers, contiguous arrays and `Flat` tuples. It runs without the GIL."""

    def __init__(self, function: Callable[..., Any]):
        self.function = function
        self._entries: dict[Hashable, Any] = {}

    def __call__(self, *args: Any) -> int:
        flat, result = Flat(args), ctypes.c_int64()
        entry = self._entries.get(flat.kinds) or self._entries.setdefault(flat.kinds, self._load(flat.kinds))
        entry(result, None, flat.arrays)
        return result.value

    def side_by_side(self, calls: Iterable[tuple[Any, ...]]) -> None:
        """Run the loop on each tuple of arguments, in a thread for each."""
        threads.run([partial(self, *args) for args in calls])

    def _load(self, kinds: Any) -> Any:
        from hatvee.native.kernels.product import tiles

        def source() -> str:
            from hatvee.native.kernels.compiler import translate

            return translate(self.function, kinds, tiles())

        key = repr((self.function.__module__, self.function.__name__, kinds, sources(), sys.version))
        return _Entry(*machine.load(key, ["entry"], tiles(), source))


@cache
def sources() -> str:
    """A kernel holds constants and steps from any file of the package. Without the files, no kept code is trusted."""
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("native/kernels/*.py"), *package.glob("sparse/**/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files) or os.urandom(16)).hexdigest()
