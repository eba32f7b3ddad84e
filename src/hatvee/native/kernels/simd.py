"""Vectors of doubles in registers, for kernels. A partial load or store touches only the lanes it names."""

from __future__ import annotations

import numpy as np

from hatvee.native import ir, processor
from hatvee.native.kernels.basics import short_loop
from hatvee.native.kernels.language import operation

LANES = processor.vector_bytes() // 8
VECTORS, COLUMNS = LANES // 2, 6  # a tile of this shape just fills the registers
TAIL = [LANES >> k for k in range(1, LANES.bit_length())]  # what is left after whole vectors is a sum of these

Size = ir.Value | int  # a Python number if it is known while compiling


class Vectors:
    """Writes instructions on vectors that are no longer than `needed`.

    A load or store moves only the first `count` lanes. If that is known no mask is used, since a load has to wait
    long for a masked store. The numbers in memory may be float32.
    """

    def __init__(self, code: ir.Function, needed: Size = LANES) -> None:
        self.code = code
        self.lanes = min(1 << (needed - 1).bit_length(), LANES) if isinstance(needed, int) else LANES
        self.type = ir.vector(self.lanes, ir.DOUBLE)

    def cover(self, count: int) -> list[tuple[int, int]]:
        """The first number and the count of each vector that so many numbers take."""
        return [(first, min(count - first, self.lanes)) for first in range(0, count, self.lanes)]

    def splat(self, number: ir.Operand) -> ir.Value:
        return self.code.splat(self.code.convert(number, ir.DOUBLE), self.lanes)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """A product that is rounded, and never fused with a later sum."""
        return self.code.binary("fmul", a, b)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.code.intrinsic("fmuladd", a, b, c)

    def load(self, address: ir.Address, count: Size) -> ir.Value:
        code = self.code
        if isinstance(count, int):
            numbers = code.convert(code.load(_stored(address, count), address), ir.vector(count, ir.DOUBLE))
            return code.shuffle(numbers, None, [min(lane, count) for lane in range(self.lanes)])
        type = _stored(address, self.lanes)
        name = f"llvm.masked.load.{ir.suffix(type)}.p0"
        return code.convert(code.call(type, name, *self._masked(address, count), code.constant(type, 0.0)), self.type)

    def store(self, value: ir.Value, address: ir.Address, count: Size) -> None:
        code = self.code
        if isinstance(count, int):
            code.store(code.convert(code.shuffle(value, None, range(count)), _stored(address, count)), address)
        else:
            type = _stored(address, self.lanes)
            name = f"llvm.masked.store.{ir.suffix(type)}.p0"
            code.call(ir.VOID, name, code.convert(value, type), *self._masked(address, count))

    def total(self, value: ir.Value) -> ir.Value:
        """The sum of the lanes."""
        code = self.code
        lanes = self.lanes
        while lanes > 1:
            lanes //= 2
            value = code.shuffle(value, None, range(lanes)) + code.shuffle(value, None, range(lanes, 2 * lanes))
        return code.value(ir.DOUBLE, f"extractelement {value}, i32 0")

    def _masked(self, address: ir.Address, count: ir.Value) -> tuple[ir.Value, ...]:
        """The arguments of a masked access: its address, its alignment and its mask."""
        mask = self.code.integers(range(self.lanes), ir.INT) < self.code.splat(count, self.lanes)
        return address, self.code.constant(ir.INT32, 8), mask


def _stored(address: ir.Address, count: int) -> str:
    """The type of so many numbers at an address."""
    if address.dtype != np.float32:
        require_doubles(address)
    return ir.vector(count, ir.type_of(address.dtype))


def require_doubles(*addresses: ir.Address) -> None:
    for address in addresses:
        if ir.type_of(address.dtype) != ir.DOUBLE:
            raise TypeError(f"vector operations take pointers to float64, and got one to {address.dtype}")


@operation
def scaled_copy(code: ir.Function, count: Size, factor: ir.Operand, source: ir.Address, target: ir.Address) -> None:
    """`target[:count] = factor * source[:count]`, without the long set-up of a loop that LLVM vectorised."""
    simd = Vectors(code, count)

    def copy(first: Size, remaining: Size) -> None:
        numbers = simd.load(source.at(first), remaining)
        simd.store(simd.multiply(numbers, simd.splat(factor)), target.at(first), remaining)

    if isinstance(count, int):
        for first, remaining in simd.cover(count):
            copy(first, remaining)
    else:
        with code.counting(count, LANES) as i:
            copy(i, count - i)


@operation
def lanes_equal(code: ir.Function, numbers: ir.Address, value: ir.Operand) -> ir.Value:
    """An integer whose bit k tells whether `numbers[k] == value`, for one vector."""
    simd = Vectors(code)
    bits = code.cast("bitcast", simd.load(numbers, LANES).equals(simd.splat(value)), f"i{LANES}")
    return code.cast("zext", bits, ir.INT)


@operation
def sum_of_lanes(code: ir.Function, numbers: ir.Address, lanes: ir.Operand) -> ir.Value:
    """The sum of those `numbers[k]` of one vector for which bit k of `lanes` is set."""
    simd = Vectors(code)
    return simd.total(code.select(_mask(code, lanes), simd.load(numbers, LANES), simd.splat(0.0)))


@operation
def copy_lanes(code: ir.Function, lanes: ir.Operand, source: ir.Address, target: ir.Address) -> None:
    """`target[k] = source[k]` for those k of one vector. The target's other numbers are written again as they are."""
    simd = Vectors(code)
    code.store_whole(code.select(_mask(code, lanes), simd.load(source, LANES), simd.load(target, LANES)), target)


def _mask(code: ir.Function, lanes: ir.Operand) -> ir.Value:
    """A vector of conditions from the bits of an integer."""
    return (
        code.splat(code.convert(lanes, ir.INT), LANES) & code.integers([1 << k for k in range(LANES)], ir.INT)
    ).differs(0)


@operation
def dot(code: ir.Function, count: Size, x: ir.Address, y: ir.Address) -> ir.Value:
    """`x[:count] @ y[:count]`."""
    if isinstance(count, int):
        return _constant_dot(code, count, x, y)
    room = code.allocate(ir.DOUBLE, LANES)  # for the sums; LLVM keeps them in a register

    def add_terms(i: ir.Value, lanes: int) -> None:
        short_loop.function(code)
        simd = Vectors(code, lanes)
        sums = code.load(simd.type, room)
        code.store(simd.multiply_add(simd.load(x.at(i), lanes), simd.load(y.at(i), lanes), sums), room)

    code.store(Vectors(code).splat(0.0), room)
    with code.counting(count & -LANES, LANES) as i:
        add_terms(i, LANES)
    for lanes in TAIL:
        sums = code.load(ir.vector(2 * lanes, ir.DOUBLE), room)
        room = code.allocate(ir.DOUBLE, lanes)
        code.store(code.shuffle(sums, None, range(lanes)) + code.shuffle(sums, None, range(lanes, 2 * lanes)), room)
        with code.when((count & lanes).differs(0)):
            add_terms(count & -2 * lanes, lanes)
    return code.load(ir.DOUBLE, room)


def _constant_dot(code: ir.Function, count: int, x: ir.Address, y: ir.Address) -> ir.Value:
    """In vectors of four, and the rest one by one."""
    simd = Vectors(code, 4)
    whole = count - count % 4
    sums = code.constant(simd.type, -0.0)  # adding to -0 changes nothing, so LLVM drops it
    for first in range(0, whole, 4):
        sums = simd.multiply_add(simd.load(x.at(first), 4), simd.load(y.at(first), 4), sums)
    total = simd.total(sums)
    for i in range(whole, count):
        total = total + x[i] * y[i]
    return total


@operation
def add_scaled_rows(code: ir.Function, m: Size, n: Size, x: ir.Address, M: ir.Address, ld: Size, S: ir.Address) -> None:
    """`S[i + j m] += x[i] M[i + j ld]`, for a constant shape (m, n). For any other it does nothing."""
    if not (isinstance(m, int) and isinstance(n, int)):
        return
    simd = Vectors(code, m)
    for first, count in simd.cover(m):
        factors = simd.load(x.at(first), count)
        for j in range(n):
            column = simd.load(M.at(first + j * ld), simd.lanes)
            total = S.at(first + j * m)
            simd.store(simd.multiply_add(factors, column, simd.load(total, count)), total, count)


@operation
def spread_bytes(code: ir.Function, bits: ir.Value, factor: ir.Operand, target: ir.Address) -> None:
    """`target[:8] = factor * (b + ½)` for the eight signed bytes b of an integer."""
    numbers = code.convert(code.cast("bitcast", bits, ir.vector(8, ir.BYTE)), ir.vector(8, ir.DOUBLE))
    factors = code.splat(code.convert(factor, ir.DOUBLE), 8)
    code.store(code.binary("fmul", numbers + 0.5, factors), target)


@operation
def divide_strip(code: ir.Function, m: Size, n: Size, T: ir.Address, ldt: Size, C: ir.Address, ldc: Size) -> None:
    """C = C T⁻ᵀ, for C (m, n) and a lower triangle T whose diagonal is stored as reciprocals, with n ≤ COLUMNS."""
    simd = Vectors(code)

    def divide(columns: int) -> None:
        with code.counting(m, LANES) as i:
            remaining = m - i
            x = [simd.load(C.at(i + j * ldc), remaining) for j in range(columns)]
            for j in range(columns):
                for k in range(j):
                    x[j] = simd.multiply_add(-x[k], simd.splat(T[j + k * ldt]), x[j])
                x[j] = simd.multiply(x[j], simd.splat(T[j + j * ldt]))
            for count, applies in (LANES, remaining >= LANES), (remaining, remaining < LANES):  # masks can be slow
                with code.when(applies):
                    for j in range(columns):
                        simd.store(x[j], C.at(i + j * ldc), count)

    if isinstance(n, int):
        divide(n)
    else:
        for columns in range(1, COLUMNS + 1):
            with code.when(n.equals(columns)):
                divide(columns)
