"""The compiled back end: a straight line as SIMD machine code, through LLVM."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from hatvee import machine, threads
from hatvee.tracing.native.code import Signature
from hatvee.tracing.native.entry import entry, symbols
from hatvee.tracing.native.loop import loop
from hatvee.tracing.scalars import Line

__all__ = ["Kernel", "Signature"]

_THREAD_WORK = 8_000_000  # operations that repay waking a thread: about 0.2 ms
_METH_FASTCALL = 0x80

_Loop = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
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


class Kernel:
    """A compiled line."""

    def __init__(self, line: Line, signature: Signature):
        self.signature = signature
        work = len(line.operations) + 4 * sum(map(math.prod, signature.inputs + signature.outputs)) + 1
        self._thread_rows = _THREAD_WORK // work
        source = loop(line, signature, machine.vector_bytes()) + entry(signature, 2 * self._thread_rows)
        loop_address, self._entry = machine.load(source, ["loop", "entry"], symbols(), lambda: source)
        self._loop = _Loop(loop_address)
        self._call = self.bind(lambda *args: None)

    def bind(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """A built-in function that runs the kernel, and calls `fallback` on the arguments that it cannot take."""
        function: Callable[..., Any] = _new_function(ctypes.addressof(_definition(self._entry)), fallback, None)
        return function

    def attempt(self, inputs: Sequence[np.ndarray]) -> Sequence[Any] | None:
        """The outputs, or None if the entry point does not take these arrays or finds a fault."""
        results = self._call(*inputs)
        return results if results is None or len(self.signature.outputs) > 1 else [results]

    def run(self, inputs: Sequence[np.ndarray], count: int) -> Sequence[Any] | None:
        """The outputs, or None after a fault. Each input is one contiguous element, or `count` rows of them."""
        signature = self.signature
        if 0 < count <= 2 * self._thread_rows:
            return self.attempt(inputs)

        outputs = [np.empty((count, *shape), signature.dtype) for shape in signature.outputs]
        operands = list(zip([*inputs, *outputs], signature.inputs + signature.outputs, strict=True))
        Table = ctypes.c_int64 * len(operands)
        addresses = Table(*(array.ctypes.data for array, _ in operands))
        strides = Table(*(array.strides[0] if array.ndim > len(shape) else 0 for array, shape in operands))
        parts = min(threads.count(), count // self._thread_rows)
        tasks = [
            partial(self._loop, count * k // parts, count * (k + 1) // parts, addresses, strides) for k in range(parts)
        ]
        return None if any(threads.run(tasks)) else outputs
