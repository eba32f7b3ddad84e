"""What a kernel needs of the machine and Python cannot say: addresses, prefetching, flags between threads."""

from __future__ import annotations

import sys

from hatvee.native import ir
from hatvee.native.kernels.language import Pointer, inline, operation

PADDING = 8  # doubles past the end of a matrix that whole vectors may read
AHEAD = 512  # how many doubles before their use it pays to prefetch them

_DOUBLES_IN_CACHE_LINE = 8


@operation
def at(code: ir.Function, pointer: ir.Address, index: ir.Operand) -> ir.Address:
    """The address of `pointer[index]`."""
    return pointer.at(index)


@operation
def address_of(code: ir.Function, pointer: ir.Address) -> ir.Value:
    """A pointer as an integer, such as `run_loop` takes."""
    return code.cast("ptrtoint", pointer, ir.INT)


@operation
def run_loop(
    code: ir.Function, loop: ir.Value, begin: ir.Operand, end: ir.Operand, addresses: ir.Address, strides: ir.Address
) -> ir.Value:
    """Run a compiled formula on the rows `begin:end`. The result is 1 if some row broke the formula's rules, or 0.

    `loop` is the `address` of a `CompiledLine`, which the caller keeps alive. It is an ordinary integer, so one
    compiled kernel serves every formula. `addresses` and `strides` point to one int64 for each input and then for each
    output: row i of operand k is contiguous, and begins at the byte `addresses[k] + i * strides[k]`.
    """
    function = code.cast("inttoptr", loop, ir.POINTER)
    return code.call(ir.INT, function, code.convert(begin, ir.INT), code.convert(end, ir.INT), addresses, strides)


@operation
def short_loop(code: ir.Function) -> None:
    """Keeps the loop around it from being unrolled or vectorised, which costs more than a few turns gain."""
    code.do('call void asm sideeffect "", ""() convergent nounwind')


@operation
def _prefetch_line(code: ir.Function, address: ir.Address) -> None:
    code.prefetch(address)


@inline
def prefetch(numbers: Pointer, count: int) -> None:
    """Ask for so many doubles to be brought into the cache. Their addresses need not be valid."""
    for i in range(0, count, _DOUBLES_IN_CACHE_LINE):
        _prefetch_line(at(numbers, i))


@operation
def claim(code: ir.Function, flag: ir.Address) -> ir.Value:
    """Set a flag, which is a byte, to 1. This is true for the first thread that does so, and false for the others."""
    return code.value(ir.BYTE, f"atomicrmw xchg {flag}, i8 1 monotonic").equals(0)


@operation
def publish(code: ir.Function, flag: ir.Address) -> None:
    """Set a flag to 1. A thread that observes it sees all that this one wrote before."""
    code.do(f"store atomic i8 1, {flag} release, align 1")


@operation
def observe(code: ir.Function, flag: ir.Address) -> ir.Value:
    """Whether a flag that another thread may publish is set."""
    return code.value(ir.BYTE, f"load atomic i8, {flag} acquire, align 1").differs(0)


@operation
def give_way(code: ir.Function) -> None:
    """Let another thread have the processor."""
    code.call(ir.INT32, "SwitchToThread" if sys.platform == "win32" else "sched_yield")


@inline
def wait_for(flag: Pointer) -> None:
    while not observe(flag):
        give_way()
