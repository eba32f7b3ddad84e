"""How the loops of the sparse solver become machine code, and how Python calls them.

A `kernel` is a Python loop, made of `step`s and of `operation`s that write LLVM IR. Numba compiles it once for each
mix of argument types. The code is kept on disk, so later processes run it without importing Numba, which would take
most of the time and much of the memory of a small solve.

Kernels allocate nothing and index raw pointers, which compiles and runs much faster than arrays do. So they
check nothing either: the Python function beside each kernel gives it buffers of the right size.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from hatvee import threads
from hatvee.native import machine
from hatvee.native.kernels.fingerprint import fingerprint
from hatvee.native.kernels.language import Constant, Pointer, inline, operation

__all__ = ["Constant", "Flat", "Pointer", "inline", "kernel", "operation"]

T = TypeVar("T", bound=tuple[Any, ...])

# Numba's convention: the result goes through the first argument, and the second would take an exception.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p, ctypes.py_object)


step = inline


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

        key = fingerprint(inline(self.function), kinds)
        return _Entry(*machine.load(key, ["entry"], tiles(), source))
