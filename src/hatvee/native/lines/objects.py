"""The functions, in IR, by which an entry point reads Python's objects and makes new ones."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from hatvee.native import abi, ir

SINGLE = -1  # the number of rows while no argument has had a batch axis

_OBJECTS = {
    "ndarray": np.ndarray,
    "bytes": bytes,
    "float": float,
    "float64": np.float64,
    "int": int,
    "list": list,
    "tuple": tuple,
    "None": None,
}


class Slot(NamedTuple):
    """One input or output of the loop, as `accept` and `allocate` take it."""

    rank: ir.Value
    shape: ir.Value  # points to room for a batch axis, which the element's `rank` axes follow
    size: ir.Value  # of an element, in bytes
    address: ir.Value  # points to where the address of the first row goes
    stride: ir.Value  # and likewise for the stride from row to row


_SLOT = [ir.INT, ir.POINTER, ir.INT, ir.POINTER, ir.POINTER]


@cache
def imports() -> dict[str, int]:
    """The addresses that change from run to run, and so stay out of the stored code."""
    objects = {f"hatvee_{name}": id(thing) for name, thing in _OBJECTS.items()}
    return objects | {"PyArray_New": abi.new_array_address()}


@cache
def helpers(dtype: np.dtype) -> list[ir.Function]:
    return [_number(), _sequence(), _accept(dtype), _allocate(dtype)]


def field(type: str, owner: ir.Value, offset: int) -> ir.Value:
    """Read a field of a Python object."""
    return owner.code.load(type, owner.code.offset(owner, offset))


def is_object(pointer: ir.Value, name: str) -> ir.Value:
    """Whether a pointer is to one of `_OBJECTS`."""
    return pointer.equals(pointer.code.symbol(f"hatvee_{name}"))


def _require(test: ir.Value) -> None:
    with test.code.when(~test):
        test.code.finish(False)


def _number() -> ir.Function:
    """`number(object, room)` copies the value of a float, or of an int that fits 64 bits, and says if it did."""
    code = ir.Function("number", ir.BOOL, [ir.POINTER, ir.POINTER], private=True)
    thing, room = code.arguments
    type = field(ir.POINTER, thing, abi.OBJECT_TYPE)
    with code.when(is_object(type, "float") | is_object(type, "float64")):
        code.store(field(ir.DOUBLE, thing, abi.FLOAT_VALUE), room)
        code.finish(True)
    _require(is_object(type, "int"))
    overflow = code.allocate(ir.INT32)
    integer = code.call(ir.INT, "PyLong_AsLongLongAndOverflow", thing, overflow)
    code.store(code.convert(integer, ir.DOUBLE), room)
    code.finish(code.load(ir.INT32, overflow).equals(0))
    return code


def _sequence() -> ir.Function:
    """`sequence(object, size, room)` likewise copies a list or a tuple of such numbers, if they fill `size` bytes."""
    code = ir.Function("sequence", ir.BOOL, [ir.POINTER, ir.INT, ir.POINTER], private=True)
    thing, size, room = code.arguments
    type = field(ir.POINTER, thing, abi.OBJECT_TYPE)
    _require(is_object(type, "list") | is_object(type, "tuple"))
    length = field(ir.INT, thing, abi.LENGTH)
    _require((8 * length).equals(size))
    with code.counting(length) as index:
        item = code.call(ir.POINTER, "PySequence_GetItem", thing, index)
        copied = code.call(ir.BOOL, "number", item, code.offset(room, index, ir.DOUBLE))
        code.call(ir.VOID, "Py_DecRef", item)
        _require(copied)
    code.finish(True)
    return code


def _accept(dtype: np.dtype) -> ir.Function:
    """`accept(object, room, rows, *slot)` fills the slot from an argument, and says whether the argument fits it.

    Python's numbers are copied to `room`. `rows` points to the length of the batch, on which all arguments must agree.
    """
    code = ir.Function("accept", ir.BOOL, [ir.POINTER, ir.POINTER, ir.POINTER, *_SLOT], private=True)
    thing, room, rows = code.arguments[:3]
    slot = Slot(*code.arguments[3:])
    code.store(code.constant(ir.INT, 0), slot.stride)
    type = field(ir.POINTER, thing, abi.OBJECT_TYPE)
    with code.when(is_object(type, "ndarray")):
        _accept_array(code, thing, rows, slot, dtype)
    if dtype == np.float64:
        with code.when(is_object(type, "bytes")):
            code.store(code.offset(thing, abi.BYTES_DATA), slot.address)
            code.finish(field(ir.INT, thing, abi.LENGTH).equals(slot.size))
        code.store(room, slot.address)
        with code.when(slot.rank.equals(0)):
            code.finish(code.call(ir.BOOL, "number", thing, room))
        with code.when(slot.rank.equals(1)):
            code.finish(code.call(ir.BOOL, "sequence", thing, slot.size, room))
    code.finish(False)
    return code


def _accept_array(code: ir.Function, array: ir.Value, rows: ir.Value, slot: Slot, dtype: np.dtype) -> None:
    descriptor = field(ir.POINTER, array, abi.ARRAY_DTYPE)
    same_type = field(ir.BYTE, descriptor, abi.DTYPE_CHARACTER).equals(ord(dtype.char))
    native_order = field(ir.BYTE, descriptor, abi.DTYPE_BYTE_ORDER).differs(ord(">"))
    batch_axes = code.convert(field(ir.INT32, array, abi.ARRAY_NDIM), ir.INT) - slot.rank
    _require(same_type & native_order & (batch_axes >= 0) & (batch_axes <= 1))
    code.store(field(ir.POINTER, array, abi.ARRAY_DATA), slot.address)

    # An element must have the slot's shape and be contiguous. Its axes are checked from the last to the first.
    shape = ir.Address(field(ir.POINTER, array, abi.ARRAY_SHAPE), np.int64)
    strides = ir.Address(field(ir.POINTER, array, abi.ARRAY_STRIDES), np.int64)
    contiguous_stride = ir.Address(code.allocate(ir.INT), np.int64)
    contiguous_stride[0] = dtype.itemsize
    with code.counting(slot.rank) as from_end:
        wanted = ir.Address(slot.shape, np.int64)[slot.rank - from_end]
        axis = batch_axes + slot.rank - from_end - 1
        stride_is_unused = (wanted <= 1) | slot.size.equals(0)
        _require(shape[axis].equals(wanted) & (strides[axis].equals(contiguous_stride[0]) | stride_is_unused))
        contiguous_stride[0] *= wanted

    with code.when(batch_axes.equals(0)):
        code.finish(True)
    own_rows = shape[0]
    earlier_rows = code.load(ir.INT, rows)
    code.store(own_rows, rows)
    code.store(strides[0], slot.stride)
    code.finish(earlier_rows.equals(SINGLE) | earlier_rows.equals(own_rows))


def _allocate(dtype: np.dtype) -> ir.Function:
    """`allocate(may_pack, rows, *slot)` makes an output and fills the slot from it. Without memory it gives null."""
    code = ir.Function("allocate", ir.POINTER, [ir.BOOL, ir.INT, *_SLOT], private=True)
    may_pack, rows = code.arguments[:2]
    slot = Slot(*code.arguments[2:])
    null = code.constant(ir.POINTER, 0)
    code.store(slot.size, slot.stride)
    single = rows.equals(SINGLE)
    with code.when(single & may_pack):
        packed = code.call(ir.POINTER, "PyBytes_FromStringAndSize", null, slot.size)
        code.store(code.offset(packed, abi.BYTES_DATA), slot.address)
        code.finish(packed)

    code.store(rows, slot.shape)
    skipped_axes = code.convert(single, ir.INT)
    ndim = code.convert(slot.rank + 1 - skipped_axes, ir.INT32)
    shape = code.offset(slot.shape, skipped_axes, ir.INT)
    zero = code.constant(ir.INT32, 0)
    defaults = null, null, zero, zero, null  # strides, data, item size, flags and owner
    type_number = code.constant(ir.INT32, dtype.num)
    array = code.call(ir.POINTER, "PyArray_New", code.symbol("hatvee_ndarray"), ndim, shape, type_number, *defaults)
    with code.when(array.differs(null)):
        code.store(field(ir.POINTER, array, abi.ARRAY_DATA), slot.address)
    code.finish(array)
    return code
