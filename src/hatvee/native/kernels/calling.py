"""How Python calls a kernel: all its arguments go over as one tuple of arrays."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from hatvee import threads
from hatvee.native import abi, ir
from hatvee.native.kernels.fingerprint import fingerprint
from hatvee.native.kernels.language import Constant, inline
from hatvee.native.kernels.product import tile_table
from hatvee.native.kernels.terms import Term, rebuild
from hatvee.native.kernels.translation import expand

T = TypeVar("T", bound=tuple[Any, ...])

# What a kernel is compiled for: `int` or `float`, a dtype, a constant, or a tuple's class and its members' kinds.
Kind: TypeAlias = "type | np.dtype | Constant | tuple[Any, ...]"

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)


class Flat(Generic[T]):
    """A tuple of arguments, as their `kinds` and as the `arrays` that hold them. Keep one that many calls take."""

    values: T
    kinds: tuple[Kind, ...]
    arrays: tuple[np.ndarray, ...]

    def __init__(self, values: T):
        arrays: list[np.ndarray] = []
        self.values = values
        self.kinds = _flatten(values, arrays)
        self.arrays = tuple(arrays)


def _flatten(values: tuple[Any, ...], arrays: list[np.ndarray]) -> tuple[Kind, ...]:
    """The kind of a tuple. The arrays that hold its numbers are appended to `arrays`. The commonest cases are first."""
    kinds: list[Kind] = [type(values)]
    for value in values:
        if isinstance(value, _ARRAY):
            assert value.flags.c_contiguous
            kinds.append(value.dtype)
            arrays.append(value)
        elif type(value) is int:
            kinds.append(int)
            arrays.append(_integer(value))
        elif type(value) is Constant:
            kinds.append(value)
        elif type(value) is Flat:
            kinds.append(value.kinds)
            arrays += value.arrays
        elif isinstance(value, tuple):
            kinds.append(_flatten(value, arrays))
        elif isinstance(value, _REALS):
            kinds.append(float)
            arrays.append(np.array(value, np.float64))
        else:
            kinds.append(int)
            arrays.append(_integer(int(value)))
    return tuple(kinds)


_ARRAY = np.ndarray
_REALS = float, np.floating


@lru_cache(maxsize=1024)
def _integer(value: int) -> np.ndarray:
    """Kernels only read it, and the same counts come again and again."""
    return np.array(value, np.int64)


class kernel:
    """A function of numbers, contiguous arrays and tuples of these, which gives an integer or nothing.

    It runs without the GIL.
    """

    def __init__(self, function: Callable[..., int | None]):
        self.body = inline(function)
        self._entries: dict[Kind, Callable[[tuple[np.ndarray, ...]], int]] = {}

    def __call__(self, *args: object) -> int:
        arrays: list[np.ndarray] = []
        return self._entry(_flatten(args, arrays))(tuple(arrays))

    def bound(self, *args: object) -> Callable[[], int]:
        """The kernel with these arguments, compiled now. Calling it takes a fraction of a microsecond."""
        flat = Flat(args)
        return partial(self._entry(flat.kinds), flat.arrays)

    def side_by_side(self, calls: Iterable[tuple[object, ...]]) -> None:
        """Run the kernel on each tuple of arguments, in a thread for each. This thread compiles it, once."""
        threads.run([self.bound(*args) for args in calls])

    def _entry(self, kinds: Kind) -> Callable[[tuple[np.ndarray, ...]], int]:
        entry = self._entries.get(kinds)
        if entry is None:
            entry = self._entries[kinds] = self._load(kinds)
        return entry

    def _load(self, kinds: Kind) -> Callable[[tuple[np.ndarray, ...]], int]:
        from hatvee.native import machine

        module = machine.Module(
            key=fingerprint(self.body, kinds),
            source=partial(_source, self.body, kinds),
            exports=["entry"],
            imports=tile_table().addresses,
            optimize=True,
        )
        return machine.load(module).function("entry", _Entry)


def _source(body: inline, kinds: Kind) -> str:
    """A module whose `entry` takes the `arrays` of a `Flat`."""
    code = ir.Function("entry", ir.INT, [ir.POINTER])
    result = expand(code, body, *_unpack(code, kinds, itertools.count()))
    if result is not None and not (isinstance(result, int) or getattr(result, "type", None) in (ir.BOOL, ir.INT)):
        raise TypeError(f"the kernel {body.function.__name__} must return an integer or nothing")
    code.finish(0 if result is None else result)
    return ir.module([code])


def _unpack(code: ir.Function, kind: Kind, places: Iterator[int]) -> Term:
    """An argument of this kind, from the next arrays of the tuple."""
    if isinstance(kind, Constant):
        return int(kind)
    if isinstance(kind, tuple):
        return rebuild(kind[0], [_unpack(code, member, places) for member in kind[1:]])
    array = code.load(ir.POINTER, code.offset(code.arguments[0], abi.TUPLE_ITEMS + abi.WORD * next(places)))
    data = code.load(ir.POINTER, code.offset(array, abi.ARRAY_DATA))
    if isinstance(kind, np.dtype):
        return ir.Address(data, kind)
    return code.load(ir.INT if kind is int else ir.DOUBLE, data)
