"""Where compiled code finds the fields of CPython's and NumPy's objects, as their C interfaces publish.

A wrong offset would corrupt memory, so importing this module checks each against real objects.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator

import numpy as np

from hatvee.errors import HatveeError

WORD = 8  # bytes in a pointer, and in a length

# Offsets in bytes from the start of an object.
_HEADER = object.__basicsize__
OBJECT_TYPE = _HEADER - WORD
FIRST_SLOT = _HEADER  # of a class with `__slots__`
FLOAT_VALUE = _HEADER
LENGTH = _HEADER  # of a list, a tuple or a `bytes`
TUPLE_ITEMS = tuple.__basicsize__
BYTES_DATA = bytes.__basicsize__ - 1
ARRAY_DATA = _HEADER
ARRAY_NDIM = _HEADER + WORD
ARRAY_SHAPE = _HEADER + 2 * WORD
ARRAY_STRIDES = _HEADER + 3 * WORD
ARRAY_DTYPE = _HEADER + 5 * WORD
DTYPE_CHARACTER = _HEADER + WORD + 1
DTYPE_BYTE_ORDER = _HEADER + WORD + 2

# Places in NumPy's table of C functions and types, and the versions of the table that have them there.
_TABLE_VERSION = 0
_TABLE_ARRAY_TYPE = 2
_TABLE_NEW_ARRAY = 93
_KNOWN_TABLES = 0x1000009, 0x2000000  # NumPy 1 and 2

# CPython's `PyMethodDef`: a name, a C function, its calling convention and a docstring.
_METHOD = struct.Struct("PPiP")
_METH_FASTCALL = 0x80
_METHOD_NAME = b"compiled"


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, several times faster."""
    return ctypes.c_ssize_t.from_address(id(array) + ARRAY_DATA).value


def new_array_address() -> int:
    """Where NumPy's `PyArray_New` is."""
    return _numpy_table(_TABLE_NEW_ARRAY)


def builtin_function(code: int, items: tuple[object, ...]) -> Callable[..., object]:
    """The `METH_FASTCALL` function at the address `code`, whose `self` is a tuple that begins with `items`."""
    # CPython reads the definition until it frees the function. The garbage collector never clears a tuple or a `bytes`.
    definition = _METHOD.pack(id(_METHOD_NAME) + BYTES_DATA, code, _METH_FASTCALL, 0)
    function: Callable[..., object] = _new_function(definition, (*items, definition), None)
    return function


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _numpy_capsule() -> object:
    """The module that holds NumPy's table has changed its name, but it is always that of the built-in functions."""
    return getattr(getattr(np.empty, "__self__", None), "_ARRAY_API", None)


def _numpy_table(place: int) -> int:
    return _word(_open_capsule(_numpy_capsule(), None) + WORD * place)


def _read(place: int, layout: str) -> tuple:
    return struct.unpack(layout, ctypes.string_at(place, struct.calcsize(layout)))


def _word(place: int) -> int:
    word: int = _read(place, "q")[0]
    return word


def _python_facts() -> Iterator[tuple[str, bool]]:
    class Holder:
        __slots__ = ("first",)
        first: object

    yield "words of 64 bits, low byte first", struct.calcsize("P") == WORD and sys.byteorder == "little"
    number = 0.25
    pair = (number, None)
    text = b"three"
    holder = Holder()
    holder.first = number
    yield "an object's type", _word(id(number) + OBJECT_TYPE) == id(float)
    yield "an object's first slot", _word(id(holder) + FIRST_SLOT) == id(number)
    for real in number, np.float64(number):
        yield "a float's value", _read(id(real) + FLOAT_VALUE, "d") == (number,)
    for sequence in pair, [1, 2, 3], text:
        yield "a sequence's length", _word(id(sequence) + LENGTH) == len(sequence)
    yield "a tuple's items", _read(id(pair) + TUPLE_ITEMS, "2q") == (id(number), id(None))
    yield "the data of a bytes", _read(id(text) + BYTES_DATA, "5s") == (text,)


def _numpy_facts() -> Iterator[tuple[str, bool]]:
    array = np.zeros((3, 5), ">f8")
    yield "an array's data", address(array) == array.ctypes.data
    yield "an array's number of axes", _read(id(array) + ARRAY_NDIM, "i") == (array.ndim,)
    yield "an array's dtype", _word(id(array) + ARRAY_DTYPE) == id(array.dtype)
    yield "an array's shape", _read(_word(id(array) + ARRAY_SHAPE), "2q") == array.shape
    yield "an array's strides", _read(_word(id(array) + ARRAY_STRIDES), "2q") == array.strides
    yield "a dtype's character", _read(id(array.dtype) + DTYPE_CHARACTER, "c") == (b"d",)
    yield "a dtype's byte order", _read(id(array.dtype) + DTYPE_BYTE_ORDER, "c") == (b">",)
    yield "NumPy's C interface", _numpy_capsule() is not None
    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(_numpy_table(_TABLE_VERSION))()
    yield "a known version of NumPy's C interface", version in _KNOWN_TABLES
    yield "the array type in NumPy's C interface", _numpy_table(_TABLE_ARRAY_TYPE) == id(np.ndarray)


def check() -> None:
    """Raise at the first fact that is false, since later ones follow pointers that the earlier ones vouch for."""
    for facts in _python_facts(), _numpy_facts():
        for what, holds in facts:
            if not holds:
                raise HatveeError(
                    f"hatvee's compiled code cannot find {what} in Python {sys.version.split()[0]} "
                    f"with NumPy {np.__version__}; upgrade hatvee, or use earlier versions of these"
                )


check()
