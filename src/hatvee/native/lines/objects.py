"""The functions, in LLVM IR, by which an entry point reads Python's objects and makes new ones."""

from __future__ import annotations

import ctypes

import numpy as np

from hatvee.native.machine import ARRAY_DATA, TUPLE_ITEMS

# Offsets of the fields that CPython's and NumPy's C interfaces publish.
_HEAD = object.__basicsize__
_TYPE, _LENGTH, _TEXT = _HEAD - 8, _HEAD, bytes.__basicsize__ - 1
_NDIM, _DIMS, _STRIDES, _DTYPE = _HEAD + 8, _HEAD + 16, _HEAD + 24, _HEAD + 40
_CHARACTER, _BYTE_ORDER = _HEAD + 9, _HEAD + 10
_SLOT = _HEAD
_PYARRAY_NEW = 93  # its place in NumPy's table of C functions

SINGLE = -1  # the number of rows while no argument has had a batch axis
_SHORT = 256  # rows that are not worth releasing the GIL for


def symbols() -> dict[str, int]:
    """The addresses that change from run to run, and so stay out of the stored code."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return {
        "ndarray": id(np.ndarray),
        "bytes": id(bytes),
        "real": id(float),
        "float64": id(np.float64),
        "whole": id(int),
        "list": id(list),
        "tuple": id(tuple),
        "none": id(None),
        "PyArray_New": table[_PYARRAY_NEW],
    }


def field(name: str, kind: str, owner: str, offset: int) -> str:
    return f"%{name}.at = getelementptr i8, ptr %{owner}, i64 {offset}\n  %{name} = load {kind}, ptr %{name}.at"


def _item(name: str, array: str, index: str) -> str:
    return f"%{name}.at = getelementptr i64, ptr %{array}, i64 %{index}\n  %{name} = load i64, ptr %{name}.at"


def helpers(dtype: np.dtype) -> str:
    operand = "i64 %rank, ptr %dims, i64 %size, ptr %address, ptr %stride"
    return f"""
@ndarray = external global i8
@bytes = external global i8
@real = external global i8
@float64 = external global i8
@whole = external global i8
@list = external global i8
@tuple = external global i8
@none = external global i8
declare ptr @PyType_GenericAlloc(ptr, i64)
declare ptr @PyArray_New(ptr, i32, ptr, i32, ptr, ptr, i32, i32, ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyTuple_Pack(i64, ...)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_DecRef(ptr)
declare i64 @llvm.abs.i64(i64, i1)

; Copy the value of a float, or of an int that fits 64 bits.
define internal i1 @number(ptr %object, ptr %room) nounwind {{
  %overflow = alloca i32
  {field("type", "ptr", "object", _TYPE)}
  %is_real = icmp eq ptr %type, @real
  %is_float64 = icmp eq ptr %type, @float64
  %is_float = or i1 %is_real, %is_float64
  br i1 %is_float, label %float, label %other
float:
  {field("value", "double", "object", _HEAD)}
  store double %value, ptr %room
  ret i1 1
other:
  %is_whole = icmp eq ptr %type, @whole
  br i1 %is_whole, label %whole, label %no
whole:
  %integer = call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow)
  %converted = sitofp i64 %integer to double
  store double %converted, ptr %room
  %flag = load i32, ptr %overflow
  %fits = icmp eq i32 %flag, 0
  ret i1 %fits
no:
  ret i1 0
}}

; Copy a list or a tuple of such numbers, if they fill the room.
define internal i1 @vector(ptr %object, i64 %size, ptr %room) nounwind {{
  {field("type", "ptr", "object", _TYPE)}
  %is_list = icmp eq ptr %type, @list
  %is_tuple = icmp eq ptr %type, @tuple
  %is_sequence = or i1 %is_list, %is_tuple
  br i1 %is_sequence, label %sequence, label %no
sequence:
  {field("length", "i64", "object", _LENGTH)}
  %needed = mul i64 %length, 8
  %fills = icmp eq i64 %needed, %size
  br i1 %fills, label %next, label %no
next:
  %index = phi i64 [0, %sequence], [%after, %copy]
  %finished = icmp eq i64 %index, %length
  br i1 %finished, label %yes, label %copy
copy:
  %item = call ptr @PySequence_GetItem(ptr %object, i64 %index)
  %place = getelementptr double, ptr %room, i64 %index
  %copied = call i1 @number(ptr %item, ptr %place)
  call void @Py_DecRef(ptr %item)
  %after = add i64 %index, 1
  br i1 %copied, label %next, label %no
yes:
  ret i1 1
no:
  ret i1 0
}}

; Find an argument's address and stride, if it has the shape in dims[1:] and agrees with the others on the rows.
define internal i1 @accept(ptr %object, {operand}, ptr %room, ptr %rows) nounwind {{
  store i64 0, ptr %stride
  {field("type", "ptr", "object", _TYPE)}
  %is_array = icmp eq ptr %type, @ndarray
  br i1 %is_array, label %array, label %plain
plain:
  br i1 {int(dtype == np.float64)}, label %doubles, label %no
doubles:
  %is_bytes = icmp eq ptr %type, @bytes
  br i1 %is_bytes, label %packed, label %loose
packed:
  {field("length", "i64", "object", _LENGTH)}
  %text = getelementptr i8, ptr %object, i64 {_TEXT}
  store ptr %text, ptr %address
  %whole = icmp eq i64 %length, %size
  ret i1 %whole
loose:
  store ptr %room, ptr %address
  switch i64 %rank, label %no [i64 0, label %number  i64 1, label %vector]
number:
  %is_number = call i1 @number(ptr %object, ptr %room)
  ret i1 %is_number
vector:
  %is_vector = call i1 @vector(ptr %object, i64 %size, ptr %room)
  ret i1 %is_vector
array:
  {field("data", "ptr", "object", ARRAY_DATA)}
  {field("ndim", "i32", "object", _NDIM)}
  {field("lengths", "ptr", "object", _DIMS)}
  {field("steps", "ptr", "object", _STRIDES)}
  {field("dtype", "ptr", "object", _DTYPE)}
  {field("character", "i8", "dtype", _CHARACTER)}
  {field("order", "i8", "dtype", _BYTE_ORDER)}
  store ptr %data, ptr %address
  %axes = sext i32 %ndim to i64
  %batch_axes = sub i64 %axes, %rank
  %flat = icmp ule i64 %batch_axes, 1
  %same_type = icmp eq i8 %character, {ord(dtype.char)}
  %little = icmp ne i8 %order, {ord(">")}
  %readable = and i1 %same_type, %little
  %usable = and i1 %readable, %flat
  br i1 %usable, label %axis, label %no
axis:  ; from the last axis of an element to its first
  %left = phi i64 [%rank, %array], [%before, %check]
  %contiguous = phi i64 [{dtype.itemsize}, %array], [%span, %check]
  %checked = icmp eq i64 %left, 0
  br i1 %checked, label %batch, label %check
check:
  %before = sub i64 %left, 1
  %index = add i64 %before, %batch_axes
  {_item("wanted", "dims", "left")}
  {_item("found", "lengths", "index")}
  {_item("step", "steps", "index")}
  %span = mul i64 %contiguous, %wanted
  %same_length = icmp eq i64 %found, %wanted
  %same_step = icmp eq i64 %step, %contiguous
  %short = icmp sle i64 %wanted, 1
  %empty = icmp eq i64 %size, 0
  %stepless = or i1 %short, %empty
  %dense = or i1 %same_step, %stepless
  %matches = and i1 %same_length, %dense
  br i1 %matches, label %axis, label %no
batch:
  %single = icmp eq i64 %batch_axes, 0
  br i1 %single, label %yes, label %many
many:
  %own = load i64, ptr %lengths
  %own_stride = load i64, ptr %steps
  %others = load i64, ptr %rows
  store i64 %own, ptr %rows
  store i64 %own_stride, ptr %stride
  %first = icmp eq i64 %others, {SINGLE}
  %equal = icmp eq i64 %others, %own
  %agrees = or i1 %first, %equal
  ret i1 %agrees
yes:
  ret i1 1
no:
  ret i1 0
}}

; Make an output with the shape in dims[1:], and find its address and stride.
define internal ptr @allocate(i1 %may_pack, {operand}, i64 %rows) nounwind {{
  store i64 %size, ptr %stride
  %single = icmp eq i64 %rows, {SINGLE}
  %pack = and i1 %single, %may_pack
  br i1 %pack, label %packed, label %array
packed:
  %string = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %size)
  %text = getelementptr i8, ptr %string, i64 {_TEXT}
  store ptr %text, ptr %address
  ret ptr %string
array:
  store i64 %rows, ptr %dims
  %skip = zext i1 %single to i64
  %shape = getelementptr i64, ptr %dims, i64 %skip
  %most = add i64 %rank, 1
  %axes = sub i64 %most, %skip
  %ndim = trunc i64 %axes to i32
  %object = call ptr @PyArray_New(ptr @ndarray, i32 %ndim, ptr %shape, i32 {dtype.num}, ptr null, ptr null, i32 0, i32 0, ptr null)
  %failed = icmp eq ptr %object, null
  br i1 %failed, label %done, label %made
made:
  {field("data", "ptr", "object", ARRAY_DATA)}
  store ptr %data, ptr %address
  br label %done
done:
  ret ptr %object
}}

; Give the result to a new instance of the holder, if there is one.
define internal ptr @hold(ptr %self, ptr %result) nounwind {{
  {field("holder", "ptr", "self", TUPLE_ITEMS + 8)}
  %bare = icmp eq ptr %holder, @none
  br i1 %bare, label %plain, label %held
plain:
  ret ptr %result
held:
  %object = call ptr @PyType_GenericAlloc(ptr %holder, i64 0)
  %failed = icmp eq ptr %object, null
  br i1 %failed, label %release, label %made
release:
  call void @Py_DecRef(ptr %result)
  ret ptr null
made:
  %slot = getelementptr i8, ptr %object, i64 {_SLOT}
  store ptr %result, ptr %slot
  ret ptr %object
}}

; Run the loop, and let other threads work meanwhile unless it is short.
define internal i1 @run(i64 %end, ptr %addresses, ptr %strides) nounwind {{
  %brief = icmp slt i64 %end, {_SHORT}
  br i1 %brief, label %holding, label %releasing
holding:
  %fault = call zeroext i1 @loop(i64 0, i64 %end, ptr %addresses, ptr %strides)
  ret i1 %fault
releasing:
  %state = call ptr @PyEval_SaveThread()
  %long_fault = call zeroext i1 @loop(i64 0, i64 %end, ptr %addresses, ptr %strides)
  call void @PyEval_RestoreThread(ptr %state)
  ret i1 %long_fault
}}
"""  # noqa: E501
