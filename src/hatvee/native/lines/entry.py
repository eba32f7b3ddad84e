"""The way in from Python: a `METH_FASTCALL` function that checks its arguments, makes the outputs and runs the loop.

    ptr @entry(ptr self, ptr args, i64 count)

It takes, for each input, an array of the right dtype that holds one element or a flat batch, or the `bytes` of one
element, or a Python number, or a list or tuple of them for one vector. `self` is a tuple that begins with `fallback`
and `holder`. Any other argument, a batch long enough for threads, and a fault go to `fallback(*args)`.
Unless `holder` is None, the result comes back in the first slot of a new instance of that class.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hatvee.native import abi, ir
from hatvee.native.lines.objects import SINGLE, Slot, field, is_object
from hatvee.native.lines.signature import Signature

_NEVER = -2  # a number of rows that no batch agrees with
_SHORT = 256  # rows that are not worth releasing the GIL for


def entry(signature: Signature, max_rows: int) -> ir.Function:
    code = _Entry(signature)
    rows = code.accept_inputs()
    code.require(rows <= max_rows)
    if signature.summed:
        code.require(rows > 0)
    result = code.make_outputs(code.constant(ir.INT, SINGLE) if signature.summed else rows)
    with code.when(code.run_loop(abs(rows)).differs(0)):
        code.release([result])
        code.jump(code.refusal)
    code.hand_over(result)
    return code


class _Entry(ir.Function):
    def __init__(self, signature: Signature):
        super().__init__("entry", ir.POINTER, [ir.POINTER, ir.POINTER, ir.INT])
        self._signature = signature
        self._self, self._args, self._arg_count = self.arguments
        self._null = self.constant(ir.POINTER, 0)
        self._addresses = self.allocate(ir.POINTER, len(signature.operands))
        self._strides = self.allocate(ir.INT, len(signature.operands))
        self._shape = self.allocate(ir.INT, 1 + max(map(len, signature.operands)))

        start = self.block
        self.refusal = self.block = self.new_block()
        fallback = field(ir.POINTER, self._self, abi.TUPLE_ITEMS)
        self.finish(self.call(ir.POINTER, "PyObject_Vectorcall", fallback, self._args, self._arg_count, self._null))
        self.block = start

    def require(self, test: ir.Value) -> None:
        """Leave the call to the fallback unless the test holds."""
        passed = self.new_block()
        self.branch(test, passed, self.refusal)
        self.block = passed

    def accept_inputs(self) -> ir.Value:
        """Find the arguments' rows, and give their number."""
        self.require(self._arg_count.equals(len(self._signature.inputs)))
        rows = self._variable(SINGLE)
        no_rows = self._variable(_NEVER)
        for number, shape in enumerate(self._signature.inputs):
            argument = self.load(ir.POINTER, self.offset(self._args, number, ir.POINTER))
            room = self.allocate(ir.DOUBLE, shape[0] if len(shape) == 1 else 1)
            own_rows = no_rows if number in self._signature.shared else rows
            self.require(self.call(ir.BOOL, "accept", argument, room, own_rows, *self._slot(number)))
        return self.load(ir.INT, rows)

    def make_outputs(self, rows: ir.Value) -> ir.Value:
        """The one output, or a tuple of several."""
        outputs: list[ir.Value] = []
        for k in range(len(self._signature.outputs)):
            may_pack = self.constant(ir.BOOL, k in self._signature.packed)
            output = self.call(ir.POINTER, "allocate", may_pack, rows, *self._slot(len(self._signature.inputs) + k))
            self._fail_if_null(output, outputs)
            outputs.append(output)
        if len(outputs) == 1:
            return outputs[0]
        together = self.call(ir.POINTER, "PyTuple_New", self.constant(ir.INT, len(outputs)))
        self._fail_if_null(together, outputs)
        for k, output in enumerate(outputs):
            self.call(ir.INT32, "PyTuple_SetItem", together, self.constant(ir.INT, k), output)
        return together

    def run_loop(self, rows: ir.Value) -> ir.Value:
        """Run the loop, and let other threads work meanwhile unless it is short. The result is its fault."""
        args = self.constant(ir.INT, 0), rows, self._addresses, self._strides
        short, long, after = (self.new_block() for _ in range(3))
        fault = self.phi(ir.INT, after)
        self.branch(rows < _SHORT, short, long)

        self.block = short
        self.feed(fault, self.call(ir.INT, "loop", *args))
        self.jump(after)

        self.block = long
        thread_state = self.call(ir.POINTER, "PyEval_SaveThread")
        self.feed(fault, self.call(ir.INT, "loop", *args))
        self.call(ir.VOID, "PyEval_RestoreThread", thread_state)
        self.jump(after)

        self.block = after
        return fault

    def hand_over(self, result: ir.Value) -> None:
        """Return the result, within a new instance of the holder if there is one."""
        holder = field(ir.POINTER, self._self, abi.TUPLE_ITEMS + abi.WORD)
        with self.when(is_object(holder, "None")):
            self.finish(result)
        instance = self.call(ir.POINTER, "PyType_GenericAlloc", holder, self.constant(ir.INT, 0))
        self._fail_if_null(instance, [result])
        self.store(result, self.offset(instance, abi.FIRST_SLOT))
        self.finish(instance)

    def release(self, objects: Sequence[ir.Value]) -> None:
        for thing in objects:
            self.call(ir.VOID, "Py_DecRef", thing)

    def _fail_if_null(self, new: ir.Value, owned: Sequence[ir.Value]) -> None:
        """If there was no memory for a new object, let go of those made before, and pass Python's error on."""
        with self.when(new.equals(self._null)):
            self.release(owned)
            self.finish(self._null)

    def _variable(self, number: int) -> ir.Value:
        room = self.allocate(ir.INT)
        self.store(self.constant(ir.INT, number), room)
        return room

    def _slot(self, number: int) -> Slot:
        """Describe an operand. All slots share the room for a shape, so each must be used before the next is made."""
        shape = self._signature.operands[number]
        for axis, length in enumerate(shape):
            self.store(self.constant(ir.INT, length), self.offset(self._shape, 1 + axis, ir.INT))
        return Slot(
            rank=self.constant(ir.INT, len(shape)),
            shape=self._shape,
            size=self.constant(ir.INT, math.prod(shape) * self._signature.dtype.itemsize),
            address=self.offset(self._addresses, number, ir.POINTER),
            stride=self.offset(self._strides, number, ir.INT),
        )
