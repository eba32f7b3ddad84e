"""A formula as a loop that kernels call by its address. One that does not compile whole calls back into Python."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatvee import storage
from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.expr.scalars import Line, Scalar
from hatvee.native.lines import CompiledLine, Signature
from hatvee.runtime import Formula

_Table = ctypes.POINTER(ctypes.c_int64)
_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Table, _Table)

_pending = threading.local()  # has the `error` that a callback could not raise through the kernel


class Loop:
    """`inputs` and `outputs` are the shapes of one row's operands."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    address: int

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The outputs, for inputs that each have one batch axis."""
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Loop:
        return self  # it never changes


def loop_of(formula: Formula) -> Loop:
    return formula.derived(_new_loop)


def _new_loop(formula: Formula) -> Loop:
    program = formula.program
    outputs = tuple(y.shape for y in formula.graph.outputs)
    if program.line is None:
        return _WholeArrays(formula)
    return _Compiled(program.line, Signature(formula.shapes, outputs, np.dtype(np.float64), tuple(program.packed)))


class _Compiled(Loop):
    def __init__(self, line: Line, signature: Signature):
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        self._code = CompiledLine(line, signature)
        self.address = self._code.address

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = self._code.run([np.ascontiguousarray(x) for x in inputs], len(inputs[0]))
        assert results is not None  # residuals and losses have no rules to break
        return results

    def __reduce__(self) -> storage.Record:
        """The arithmetic itself, as plain data. An int among the operands is the result of that operation."""
        line = self._code.line
        numbers = {value: k for k, value in enumerate(line.operations)}

        def plain(values: Sequence[Scalar | float]) -> list[int | float]:
            return [numbers[value] if isinstance(value, Scalar) else float(value) for value in values]

        operations = [(x.op, *(x.place if x.op == "input" else plain(x.args))) for x in line.operations]
        results = [plain(output) for output in line.outputs]
        return storage.record(
            "Smoother.arithmetic", 2, inputs=self.inputs, outputs=self.outputs, operations=operations, results=results
        )


@storage.reader("Smoother.arithmetic", 2)
def _read_arithmetic(
    inputs: tuple[Shape, ...], outputs: tuple[Shape, ...], operations: list[tuple[Any, ...]], results: list[list[Any]]
) -> Loop:
    """An operation is ("input", argument, position), or the name of a NumPy function and its operands."""
    values: list[Scalar] = []

    def operands(plain: Sequence[Any]) -> list[Scalar | float]:
        return [values[k] if isinstance(k, int) else k for k in plain]

    for op, *args in operations:
        values.append(Scalar(op, (), {}, tuple(args)) if op == "input" else Scalar(op, tuple(operands(args)), {}))
    line = Line([operands(result) for result in results], values)
    return _Compiled(line, Signature(inputs, outputs, np.dtype(np.float64)))


class _WholeArrays(Loop):
    """A formula with a look-up, a primitive or large matrices. It pickles as code."""

    def __init__(self, formula: Formula):
        self.inputs = formula.shapes
        self.outputs = tuple(y.shape for y in formula.graph.outputs)
        self._formula = formula
        self._callback = _Callback(self._call_back)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self._formula.run(inputs)

    def _call_back(self, begin: int, end: int, addresses: Any, strides: Any) -> int:
        """If the formula refuses its arguments, the results are NaN, so that the step is taken back."""
        operands = [_rows(addresses[k], strides[k], end, shape) for k, shape in enumerate(self.inputs + self.outputs)]
        inputs, outputs = operands[: len(self.inputs)], operands[len(self.inputs) :]
        try:
            results: Sequence[Any] = self.run(inputs)
        except BaseException as error:
            results = [np.nan] * len(outputs)
            if not isinstance(error, InputError):
                _pending.error = error
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return loop_of, (Formula(self._formula.definition.trace, *self.inputs, name=self._formula.name),)


def _rows(address: int, stride: int, count: int, shape: Shape) -> np.ndarray:
    """A view of an operand in a kernel's memory."""
    size = math.prod(shape)
    memory = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_double)), (count, stride // 8))
    return memory[:, :size].reshape(count, *shape)


def raise_pending_error() -> None:
    """Raise what a user's code has raised within a kernel, if anything."""
    if error := vars(_pending).pop("error", None):
        raise error
