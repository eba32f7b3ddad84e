"""Vectors of doubles in registers, for kernels. A partial load or store touches only the lanes it names."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from hatvee.native import machine
from hatvee.native.kernels import operation
from hatvee.native.kernels.basics import DOUBLE, INT, INT32, VOID, call, constant, counting

LANES = machine.vector_bytes() // 8
VECTORS, COLUMNS = LANES // 2, 6  # a tile of this shape just fills the registers


class Vectors:
    """Writes vector instructions with an LLVM builder, on vectors no longer than `needed`.

    Where `count` is given, only that many lanes are loaded or stored. If it is a Python number no mask is used,
    since a load has to wait long for a masked store.
    """

    def __init__(self, builder: Any, needed: int = LANES) -> None:
        self.builder, self.lanes = builder, min(1 << (needed - 1).bit_length(), LANES)
        self.type = ir.VectorType(DOUBLE, self.lanes)
        self.zero = self.type([0.0] * self.lanes)

    def cover(self, count: int) -> list[tuple[int, int]]:
        """The first number and the count of each vector that so many numbers take."""
        return [(first, min(count - first, self.lanes)) for first in range(0, count, self.lanes)]

    def splat(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INT32(0))
        return self._pick(one, [0] * self.lanes)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call(f"fmuladd.v{self.lanes}f64", self.type, a, b, c)

    def load(self, address: Any, count: Any) -> Any:
        if not isinstance(count, int):
            return self._call(f"masked.load.v{self.lanes}f64.p0", self.type, *self._place(address, count), self.zero)
        value = self.builder.load(self._as_vector(address, count), align=8)
        return self._pick(value, [min(lane, count) for lane in range(self.lanes)])

    def store(self, value: Any, address: Any, count: Any) -> None:
        if isinstance(count, int):
            self.builder.store(self._pick(value, list(range(count))), self._as_vector(address, count), align=8)
        else:
            self._call(f"masked.store.v{self.lanes}f64.p0", VOID, value, *self._place(address, count))

    def _pick(self, value: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(value, value.type(ir.Undefined), ir.VectorType(INT32, len(lanes))(lanes))

    def _as_vector(self, address: Any, count: int) -> Any:
        return self.builder.bitcast(address, ir.VectorType(DOUBLE, count).as_pointer())

    def _place(self, address: Any, count: Any) -> tuple[Any, Any, Any]:
        lanes = ir.VectorType(INT, self.lanes)(list(range(self.lanes)))
        return self._as_vector(address, self.lanes), INT32(8), self.builder.icmp_signed("<", lanes, self.splat(count))

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        return call(self.builder, f"llvm.{name}", result, *args)


def keep_rolled(branch: Any) -> None:
    """Tell LLVM to leave as it is the loop that this branch closes, since it mostly runs a few times."""
    module = branch.module
    node = module.add_metadata([f"loop {len(module.metadata)}"])
    node.operands = (node, module.add_metadata(["llvm.loop.unroll.disable"]))
    branch.set_metadata("llvm.loop", node)


@operation
def scaled_copy(builder: Any, count: Any, factor: Any, source: Any, target: Any) -> None:
    """`target[:count] = factor * source[:count]`, without the long set-up of a loop that LLVM vectorised."""
    known = constant(count)
    v = Vectors(builder, known or LANES)

    def copy(i: Any, left: Any) -> None:
        value = builder.fmul(v.load(builder.gep(source, [i]), left), v.splat(factor))
        v.store(value, builder.gep(target, [i]), left)

    if known:
        for i, left in v.cover(known):
            copy(INT(i), left)
    else:
        with counting(builder, count, LANES) as i:
            copy(i, builder.sub(count, i))


@operation
def add_scaled_rows(builder: Any, m: Any, n: Any, x: Any, M: Any, ld: Any, S: Any) -> None:
    """`S[i + j m] += x[i] M[i + j ld]`, for a constant shape (m, n). For any other it does nothing."""
    v = Vectors(builder, constant(m) or LANES)
    for first, count in v.cover(constant(m) or 0):
        factors = v.load(builder.gep(x, [INT(first)]), count)
        for j in range(constant(n) or 0):
            column = builder.gep(M, [builder.add(INT(first), builder.mul(INT(j), ld))])
            total = builder.gep(S, [INT(first + j * m.constant)])
            v.store(v.multiply_add(factors, v.load(column, v.lanes), v.load(total, count)), total, count)


@operation
def spread_bytes(builder: Any, bits: Any, factor: Any, target: Any) -> None:
    """`target[:8] = factor * (b + ½)` for the eight signed bytes b of an integer."""
    eight = ir.VectorType(DOUBLE, 8)
    numbers = builder.sitofp(builder.bitcast(bits, ir.VectorType(ir.IntType(8), 8)), eight)
    factors = eight(ir.Undefined)
    for lane in range(8):
        factors = builder.insert_element(factors, factor, INT32(lane))
    value = builder.fmul(builder.fadd(numbers, eight([0.5] * 8)), factors)
    builder.store(value, builder.bitcast(target, eight.as_pointer()), align=8)


@operation
def divide_strip(builder: Any, m: Any, n: Any, T: Any, ldt: Any, C: Any, ldc: Any) -> None:
    """C = C T⁻ᵀ, for C (m, n) and a lower triangle T whose diagonal is stored as reciprocals, with n ≤ COLUMNS."""
    v, known = Vectors(builder), constant(n)

    def entry(base: Any, i: Any, j: int, stride: Any) -> Any:
        return builder.gep(base, [builder.add(i, builder.mul(INT(j), stride))])

    for columns in [known] if known else range(1, COLUMNS + 1):
        with builder.if_then(builder.icmp_signed("==", n, INT(columns))), counting(builder, m, LANES) as i:
            places = [(entry(C, i, j, ldc), builder.sub(m, i)) for j in range(columns)]
            x = [v.load(*place) for place in places]
            for j in range(columns):
                row = [v.splat(builder.load(entry(T, INT(j), k, ldt))) for k in range(j + 1)]
                for k in range(j):
                    x[j] = v.multiply_add(builder.fneg(x[k]), row[k], x[j])
                x[j] = builder.fmul(x[j], row[j])
            for value, place in zip(x, places, strict=True):
                v.store(value, *place)
