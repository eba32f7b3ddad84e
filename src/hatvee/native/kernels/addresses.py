"""Calling compiled code whose address is known only when the kernel runs."""

from __future__ import annotations

from hatvee.native import ir
from hatvee.native.kernels.language import operation


@operation
def call(code: ir.Function, address: ir.Value, *args: ir.Operand) -> ir.Value:
    """Call a function that takes integers and pointers, and gives an integer. The caller keeps its code loaded."""
    operands = [arg if isinstance(arg, ir.Address) else code.convert(arg, ir.INT) for arg in args]
    return code.call(ir.INT, code.cast("inttoptr", address, ir.POINTER), *operands)
