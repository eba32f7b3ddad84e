"""A function that works on several elements at once, one to each lane of its vectors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from hatvee.native import ir

T = TypeVar("T")


class LaneFunction(ir.Function):
    """It writes no instruction twice, since LLVM's optimiser does not run on a line.

    So a value must be usable in all that is written after it, unless `if_any` made it, and no load may follow a store
    to the same place.
    """

    def __init__(self, name: str, parameters: Sequence[str], attributes: str, dtype: np.dtype, lanes: int):
        super().__init__(name, ir.INT, parameters, attributes)
        self.dtype = dtype
        self.lanes = lanes
        self.scalar = ir.type_of(dtype)
        self.vector = ir.vector(lanes, self.scalar)
        self._written: dict[Hashable, Any] = {}

    def value(self, type: str, instruction: str) -> ir.Value:
        known = self._written.get(instruction)
        if known is None:
            known = self._written[instruction] = super().value(type, instruction)
        return known

    def once(self, key: Hashable, write: Callable[[], T]) -> T:
        """The result of `write`, which is called only the first time for each key."""
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]

    def where(self, test: ir.Value, a: ir.Operand, b: ir.Operand) -> ir.Value:
        return self.select(test, self.convert(a, self.vector), self.convert(b, self.vector))

    def any(self, test: ir.Value) -> ir.Value:
        return self.call(ir.BOOL, f"llvm.vector.reduce.or.{ir.suffix(test.type)}", test)

    def total(self, x: ir.Value) -> ir.Value:
        """The sum of the lanes. It adds the halves of the vector until one number is left."""
        lanes = self.lanes
        while lanes > 1:
            lanes //= 2
            low = self.shuffle(x, None, range(lanes))
            high = self.shuffle(x, None, range(lanes, 2 * lanes))
            x = low + high
        return self._lane(x, 0)

    def concatenate(self, vectors: Sequence[ir.Value], length: int) -> ir.Value:
        """One vector from a power of two of them, each of this length."""
        while len(vectors) > 1:
            length *= 2
            vectors = [self.shuffle(a, b, range(length)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]

    def frexp(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """m in [1, 2) and e, with x = m 2ᵉ, for a positive x that is neither subnormal nor infinite."""
        info = np.finfo(self.dtype)
        bias = info.maxexp - 1
        bits = self.cast("bitcast", x, ir.vector(self.lanes, f"i{info.bits}"))
        mantissa = (bits & (2**info.nmant - 1)) | (bias << info.nmant)
        exponent = self.binary("lshr", bits, info.nmant) - bias
        return self.cast("bitcast", mantissa, self.vector), self.convert(exponent, self.vector)

    def each(self, function: str, *args: ir.Value) -> ir.Value:
        """Call a C function of doubles on each lane."""
        doubles = ir.vector(self.lanes, ir.DOUBLE)
        vectors = [self.convert(arg, doubles) for arg in args]
        result = ir.Value(self, doubles, "poison")
        for lane in range(self.lanes):
            number = self.call(ir.DOUBLE, function, *(self._lane(vector, lane) for vector in vectors))
            result = self.value(doubles, f"insertelement {result}, {number}, i32 {lane}")
        return self.convert(result, self.vector)

    def rarely(self, test: ir.Value, slow: Callable[[], ir.Value], usual: ir.Value) -> ir.Value:
        """`where(test, slow(), usual)`, without running `slow` unless some lane needs it."""
        return self.if_any(test, lambda: [self.where(test, slow(), usual)], [usual], ir.UNLIKELY)[0]

    def if_any(
        self, test: ir.Value, work: Callable[[], Sequence[ir.Value]], skipped: Sequence[ir.Value], hint: str = ""
    ) -> list[ir.Value]:
        """The results of `work` if the test holds in some lane, and else the values in `skipped`."""
        body = self.new_block()
        after = self.new_block()
        phis = [self.phi(value.type, after) for value in skipped]
        for phi, value in zip(phis, skipped, strict=True):
            self.feed(phi, value)
        self.branch(self.any(test), body, after, hint)

        self.block = body
        written_before = len(self._written)
        for phi, value in zip(phis, work(), strict=True):
            self.feed(phi, value)
        while len(self._written) > written_before:  # what follows cannot use the values of a block that may not run
            self._written.popitem()
        self.jump(after)
        self.block = after
        return phis

    def _lane(self, x: ir.Value, lane: int) -> ir.Value:
        return self.value(ir.scalar_of(x.type), f"extractelement {x}, i32 {lane}")
