"""The few machine operations that Numba lacks, and what helps to write them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from hatvee.native.kernels import Pointer, operation, step

PADDING = 8  # doubles past the end of a matrix that whole vectors may read
AHEAD = 512  # how many doubles before their use it pays to prefetch them

INT, INT32, DOUBLE, VOID = ir.IntType(64), ir.IntType(32), ir.DoubleType(), ir.VoidType()
_BYTE = ir.IntType(8)


def constant(value: Any) -> int | None:
    """The number that an LLVM value is, if that is known while compiling."""
    return value.constant if isinstance(value, ir.Constant) else None


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call a function of LLVM's or of the C library."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), args)


def least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@contextmanager
def counting(builder: Any, stop: Any, stride: int) -> Iterator[Any]:
    """`for i in range(0, stop, stride)`."""
    before, (head, body, after) = builder.block, (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    i = builder.phi(INT)
    i.add_incoming(INT(0), before)
    builder.cbranch(builder.icmp_signed("<", i, stop), body, after)
    builder.position_at_end(body)
    yield i
    i.add_incoming(builder.add(i, INT(stride), flags=["nsw"]), builder.block)
    builder.branch(head)
    builder.position_at_end(after)


@operation
def at(builder: Any, pointer: Any, index: Any) -> Any:
    """The address of `pointer[index]`."""
    return builder.gep(pointer, [index])


@operation
def short_loop(builder: Any) -> None:
    """Keeps the loop around it from being unrolled or vectorised, which costs more than a few turns gain."""
    nothing = ir.InlineAsm(ir.FunctionType(VOID, []), "", "", side_effect=True)
    builder.call(nothing, [], attrs=["convergent", "nounwind"])


@operation
def _prefetch(builder: Any, address: Any) -> None:
    """Ask for the cache line of an address, which need not be valid."""
    read, near, data = map(INT32, (0, 3, 1))
    call(builder, "llvm.prefetch.p0", VOID, address, read, near, data)


@step
def prefetch(numbers: Pointer, count: int) -> None:
    """Ask for so many doubles to be brought into the cache."""
    for i in range(0, count, 8):
        _prefetch(at(numbers, i))


@operation
def claim(builder: Any, flag: Any) -> Any:
    """Set a flag, which is a byte, to 1. This gives 1 to the first thread that does so, and 0 to the others."""
    return builder.sub(INT(1), builder.zext(builder.atomic_rmw("xchg", flag, _BYTE(1), "monotonic"), INT))


@operation
def publish(builder: Any, flag: Any) -> None:
    """Set a flag to 1. A thread that observes it sees all that this one wrote before."""
    builder.store_atomic(_BYTE(1), flag, "release", 1)


@operation
def observe(builder: Any, flag: Any) -> Any:
    """Read a flag that another thread may publish."""
    return builder.zext(builder.load_atomic(flag, "acquire", 1), INT)


@operation
def give_way(builder: Any) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", INT32)


@step
def wait_for(flag: Pointer) -> None:
    while not observe(flag):
        give_way()
