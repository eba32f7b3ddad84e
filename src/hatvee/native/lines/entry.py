"""The way in from Python: a `METH_FASTCALL` function that checks its arguments, makes the outputs and runs the loop.

    ptr @entry(ptr (fallback, holder), ptr args, i64 count)

It takes, for each input, an array of the right dtype that holds one element or a flat batch, or the `bytes` of one
element, or a Python number, or a list or tuple of them for one vector. Anything else, a batch long enough for threads,
and a fault go to `fallback(*args)`.
Unless `holder` is None, the result comes back in the first slot of a new instance of that class.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hatvee.native.lines.code import Code, Signature
from hatvee.native.lines.objects import SINGLE, field, helpers
from hatvee.native.machine import ARRAY_DATA, TUPLE_ITEMS

_METH_FASTCALL = 0x80
_NEVER = -2  # a number of rows that no batch agrees with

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

    made_rows = str(SINGLE) if signature.summed else rows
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
    code.do(field("fallback", "ptr", "self", TUPLE_ITEMS))
    code.do(f"ret ptr {code.fresh('call ptr @PyObject_Vectorcall(ptr %fallback, ptr %args, i64 %count, ptr null)')}")
    return helpers(signature.dtype) + code.function("ptr @entry(ptr %self, ptr %args, i64 %count)")


class _Entry(Code):
    def __init__(self, signature: Signature):
        super().__init__()
        self.signature = signature
        self.owned: list[str] = []
        count = len(signature.inputs + signature.outputs)
        self.do(f"%addresses = alloca ptr, i64 {count}")
        self.do(f"%strides = alloca i64, i64 {count}")
        self.do(f"%dims = alloca i64, i64 {1 + max(map(len, signature.inputs + signature.outputs))}")
        for number, shape in enumerate(signature.inputs):  # for numbers that come as Python objects
            self.do(f"%room{number} = alloca double, i64 {shape[0] if len(shape) == 1 else 1}")
        for name, rows in ("%rows", SINGLE), ("%no_rows", _NEVER):
            self.do(f"{name} = alloca i64")
            self.do(f"store i64 {rows}, ptr {name}")

    def require(self, condition: str) -> None:
        label = self.label()
        self.do(f"br i1 {condition}, label %{label}, label %refuse")
        self.begin(label)

    def accept(self, number: int, shape: tuple[int, ...]) -> None:
        argument = self.fresh(f"load ptr, ptr {self.value(f'getelementptr ptr, ptr %args, i64 {number}')}")
        rows = "%no_rows" if number in self.signature.shared else "%rows"
        operand = f"{self._operand(number, shape)}, ptr %room{number}"
        self.require(self.fresh(f"call i1 @accept(ptr {argument}, {operand}, ptr {rows})"))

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
