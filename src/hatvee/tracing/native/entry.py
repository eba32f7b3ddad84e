"""The way in from Python: a `METH_FASTCALL` function that checks its arguments, makes the outputs and runs the loop.

    ptr @entry(ptr (fallback, holder), ptr args, i64 count)

It takes, for each input, an array of the right dtype that holds one element or a flat batch, or the `bytes` of one
element, or a Python float. Anything else, a batch long enough for threads, and a fault go to `fallback(*args)`.
Unless `holder` is None, the result comes back in the first slot of a new instance of that class.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hatvee.machine import ARRAY_DATA, TUPLE_ITEMS
from hatvee.tracing.native.code import Code, Signature

# Offsets of the fields that CPython's and NumPy's C interfaces publish.
_HEAD = object.__basicsize__
_TYPE, _LENGTH, _TEXT = _HEAD - 8, _HEAD, bytes.__basicsize__ - 1
_NDIM, _DIMS, _STRIDES, _DTYPE = _HEAD + 8, _HEAD + 16, _HEAD + 24, _HEAD + 40
_CHARACTER, _BYTE_ORDER = _HEAD + 9, _HEAD + 10
_SLOT = _HEAD
_PYARRAY_NEW = 93  # its place in NumPy's table of C functions
_METH_FASTCALL = 0x80

_SINGLE = -1  # the number of rows while no argument has had a batch axis
_NEVER = -2  # a number of rows that no batch agrees with
_SHORT = 256  # rows that are not worth releasing the GIL for

_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


@cache  # a definition must outlive every function that is made from it
def _definition(address: int) -> _MethodDef:
    return _MethodDef(b"kernel", address, _METH_FASTCALL, None)


def as_function(address: int, fallback: Callable[..., Any], holder: type | None) -> Callable[..., Any]:
    """The compiled entry at this address, as a built-in function."""
    function: Callable[..., Any] = _new_function(ctypes.addressof(_definition(address)), (fallback, holder), None)
    return function


def symbols() -> dict[str, int]:
    """The addresses that change from run to run, and so stay out of the stored code."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return {
        "ndarray": id(np.ndarray),
        "bytes": id(bytes),
        "real": id(float),
        "none": id(None),
        "PyArray_New": table[_PYARRAY_NEW],
    }


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, several times faster."""
    return ctypes.c_ssize_t.from_address(id(array) + ARRAY_DATA).value


def entry(signature: Signature, max_rows: int) -> str:
    code = _Entry(signature)
    code.require(code.value(f"icmp eq i64 %count, {len(signature.inputs)}"))
    for number, shape in enumerate(signature.inputs):
        code.accept(number, shape)
    rows = code.fresh("load i64, ptr %rows")
    code.require(code.value(f"icmp sle i64 {rows}, {max_rows}"))
    if signature.summed:
        code.require(code.value(f"icmp sgt i64 {rows}, 0"))

    made_rows = str(_SINGLE) if signature.summed else rows
    outputs = [code.allocate(k, shape, made_rows) for k, shape in enumerate(signature.outputs)]
    if len(outputs) == 1:
        result = outputs[0]
    else:
        pack = f"call ptr (i64, ...) @PyTuple_Pack(i64 {len(outputs)}, ptr {', ptr '.join(outputs)})"
        result = code.made(pack)
        code.release(outputs)

    end = code.value(f"call i64 @llvm.abs.i64(i64 {rows}, i1 0)")
    fault = code.fresh(f"call i1 @run(i64 {end}, ptr %addresses, ptr %strides)")
    code.do(f"br i1 {fault}, label %faulty, label %good")
    code.begin("good")
    code.do("ret ptr " + code.fresh(f"call ptr @hold(ptr %self, ptr {result})"))
    code.begin("faulty")
    code.release([result])
    code.do("br label %refuse")
    code.begin("refuse")
    code.do(_field("fallback", "ptr", "self", TUPLE_ITEMS))
    code.do(f"ret ptr {code.fresh('call ptr @PyObject_Vectorcall(ptr %fallback, ptr %args, i64 %count, ptr null)')}")
    return _helpers(signature.dtype) + code.function("ptr @entry(ptr %self, ptr %args, i64 %count)")


class _Entry(Code):
    def __init__(self, signature: Signature):
        super().__init__()
        self.signature = signature
        self.owned: list[str] = []
        count = len(signature.inputs + signature.outputs)
        self.do(f"%addresses = alloca ptr, i64 {count}")
        self.do(f"%strides = alloca i64, i64 {count}")
        self.do(f"%dims = alloca i64, i64 {1 + max(map(len, signature.inputs + signature.outputs))}")
        for name, rows in ("%rows", _SINGLE), ("%no_rows", _NEVER):
            self.do(f"{name} = alloca i64")
            self.do(f"store i64 {rows}, ptr {name}")

    def require(self, condition: str) -> None:
        label = self.label()
        self.do(f"br i1 {condition}, label %{label}, label %refuse")
        self.begin(label)

    def accept(self, number: int, shape: tuple[int, ...]) -> None:
        argument = self.fresh(f"load ptr, ptr {self.value(f'getelementptr ptr, ptr %args, i64 {number}')}")
        rows = "%no_rows" if number in self.signature.shared else "%rows"
        self.require(self.fresh(f"call i1 @accept(ptr {argument}, {self._operand(number, shape)}, ptr {rows})"))

    def allocate(self, k: int, shape: tuple[int, ...], rows: str) -> str:
        operand = self._operand(len(self.signature.inputs) + k, shape)
        return self.made(f"call ptr @allocate(i1 {int(k in self.signature.packed)}, {operand}, i64 {rows})")

    def made(self, call: str) -> str:
        """A new object. If there is no memory for it, let go of those made before."""
        result, label = self.fresh(call), self.label()
        self.do(f"br i1 {self.value(f'icmp eq ptr {result}, null')}, label %{label}.failed, label %{label}")
        self.begin(f"{label}.failed")
        self.release(self.owned)
        self.do("ret ptr null")
        self.begin(label)
        self.owned.append(result)
        return result

    def release(self, objects: list[str]) -> None:
        for name in objects:
            self.do(f"call void @Py_DecRef(ptr {name})")

    def _operand(self, number: int, shape: tuple[int, ...]) -> str:
        """Put the shape in `dims[1:]`, and give the arguments that describe the operand."""
        for axis, length in enumerate(shape):
            self.do(f"store i64 {length}, ptr {self.value(f'getelementptr i64, ptr %dims, i64 {axis + 1}')}")
        address = self.value(f"getelementptr ptr, ptr %addresses, i64 {number}")
        stride = self.value(f"getelementptr i64, ptr %strides, i64 {number}")
        size = math.prod(shape) * self.signature.dtype.itemsize
        return f"i64 {len(shape)}, ptr %dims, i64 {size}, ptr {address}, ptr {stride}"


def _field(name: str, kind: str, owner: str, offset: int) -> str:
    return f"%{name}.at = getelementptr i8, ptr %{owner}, i64 {offset}\n  %{name} = load {kind}, ptr %{name}.at"


def _item(name: str, array: str, index: str) -> str:
    return f"%{name}.at = getelementptr i64, ptr %{array}, i64 %{index}\n  %{name} = load i64, ptr %{name}.at"


def _helpers(dtype: np.dtype) -> str:
    operand = "i64 %rank, ptr %dims, i64 %size, ptr %address, ptr %stride"
    return f"""
@ndarray = external global i8
@bytes = external global i8
@real = external global i8
@none = external global i8
declare ptr @PyType_GenericAlloc(ptr, i64)
declare ptr @PyArray_New(ptr, i32, ptr, i32, ptr, ptr, i32, i32, ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyTuple_Pack(i64, ...)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_DecRef(ptr)
declare i64 @llvm.abs.i64(i64, i1)

; Find an argument's address and stride, if it has the shape in dims[1:] and agrees with the others on the rows.
define internal i1 @accept(ptr %object, {operand}, ptr %rows) nounwind {{
  store i64 0, ptr %stride
  {_field("type", "ptr", "object", _TYPE)}
  %is_array = icmp eq ptr %type, @ndarray
  br i1 %is_array, label %array, label %plain
plain:
  br i1 {int(dtype == np.float64)}, label %doubles, label %no
doubles:
  %is_bytes = icmp eq ptr %type, @bytes
  br i1 %is_bytes, label %packed, label %number
packed:
  {_field("length", "i64", "object", _LENGTH)}
  %text = getelementptr i8, ptr %object, i64 {_TEXT}
  store ptr %text, ptr %address
  %whole = icmp eq i64 %length, %size
  ret i1 %whole
number:
  %value = getelementptr i8, ptr %object, i64 {_HEAD}
  store ptr %value, ptr %address
  %is_real = icmp eq ptr %type, @real
  %is_scalar = icmp eq i64 %rank, 0
  %fits = and i1 %is_real, %is_scalar
  ret i1 %fits
array:
  {_field("data", "ptr", "object", ARRAY_DATA)}
  {_field("ndim", "i32", "object", _NDIM)}
  {_field("lengths", "ptr", "object", _DIMS)}
  {_field("steps", "ptr", "object", _STRIDES)}
  {_field("dtype", "ptr", "object", _DTYPE)}
  {_field("character", "i8", "dtype", _CHARACTER)}
  {_field("order", "i8", "dtype", _BYTE_ORDER)}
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
  %first = icmp eq i64 %others, {_SINGLE}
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
  %single = icmp eq i64 %rows, {_SINGLE}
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
  {_field("data", "ptr", "object", ARRAY_DATA)}
  store ptr %data, ptr %address
  br label %done
done:
  ret ptr %object
}}

; Give the result to a new instance of the holder, if there is one.
define internal ptr @hold(ptr %self, ptr %result) nounwind {{
  {_field("holder", "ptr", "self", TUPLE_ITEMS + 8)}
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
