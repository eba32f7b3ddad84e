"""The loop over a batch: load rows into lanes, run the straight line on vectors, store lanes into rows.

    i64 @loop(i64 begin, i64 end, ptr addresses, ptr strides)

Row i of an operand is contiguous and starts at `address + i * stride`, so slices and broadcasts need no copy.
Nothing outside the rows is touched: the last vector overlaps the one before, and if there are fewer rows than lanes,
the spare lanes repeat the last row. The result is 1 if the line's extra output, its fault, was ever not 0.
"""

from __future__ import annotations

import math

from hatvee.expr.scalars import Line, Scalar
from hatvee.native import ir
from hatvee.native.lines.signature import Signature
from hatvee.native.lines.writing import CACHE_LINE, LineFunction


def loop(line: Line, signature: Signature, vector_bytes: int, ahead: int = 0) -> ir.Function:
    """With `ahead`, the loop asks memory for the rows that lie so far in front of those that it works on."""
    code = _Loop(line, signature, vector_bytes)
    if ahead:
        for operand in code.inputs + code.outputs:
            operand.prefetch(ahead)
    sums = []
    for operand, values in zip(code.outputs, line.outputs, strict=False):
        if signature.summed:
            sums.append([code.accumulate(value) for value in values])
        else:
            for start in operand.starts:  # each piece is stored as soon as it is known, which frees its registers
                operand.store(start, [code.compute(value) for value in values[start : start + operand.piece]])
    has_fault = len(line.outputs) > len(code.outputs)
    fault = code.ever(code.compute(line.outputs[-1][0]) > 0) if has_fault else 0
    code.repeat()
    for operand, vectors in zip(code.outputs, sums, strict=False):
        operand.store_totals(vectors)
    code.finish(fault)
    return code


class _Loop(LineFunction):
    """The loop, while its body is being written."""

    def __init__(self, line: Line, signature: Signature, vector_bytes: int):
        lanes = vector_bytes // signature.dtype.itemsize
        super().__init__("loop", [ir.INT, ir.INT, ir.POINTER, ir.POINTER], line, signature.dtype, lanes)
        self._sums: dict[Scalar | float, ir.Value] = {}
        self._carried: list[tuple[ir.Value, ir.Value]] = []  # each phi node, and its value after a turn

        begin, self._end, self.addresses, self.strides = self.arguments
        count = self._end - begin
        with self.when(count <= 0):
            self.finish(0)
        self.lane_rows = [self.intrinsic("smin", lane, count - 1) for lane in range(lanes)]  # counted from `first_row`
        last_start = self._end - self.intrinsic("smin", lanes, count)
        operands = [
            _Operand(self, number, math.prod(shape), number in signature.shared, signature.flat)
            for number, shape in enumerate(signature.operands)
        ]
        self.inputs = operands[: len(signature.inputs)]
        self.outputs = operands[len(signature.inputs) :]

        self._before = self.block
        self._body = self.new_block()
        self.jump(self._body)
        self.block = self._body
        self._row = self._carry(ir.INT, begin)  # the first row that is still to do
        self.first_row = self.intrinsic("smin", self._row, last_start)  # the row in lane 0

    def load_input(self, number: int, position: int) -> ir.Value:
        return self.inputs[number].load(position)

    def accumulate(self, value: Scalar | float) -> ir.Value:
        """Each lane's running sum of a value. A lane that repeats a row adds nothing."""
        if value not in self._sums:
            before = self._carry(self.vector, 0.0)
            self._sums[value] = self.where(self._new_rows(), before + self.compute(value), before)
            self._carried.append((before, self._sums[value]))
        return self._sums[value]

    def ever(self, test: ir.Value) -> ir.Value:
        """Whether the test has held for any row so far."""
        before = self._carry(ir.BOOL, False)
        after = before | self.any(test)
        self._carried.append((before, after))
        return after

    def repeat(self) -> None:
        """End the body. What is written next runs once, after the last row."""
        next_row = self._row + self.lanes
        for phi, value in [(self._row, next_row), *self._carried]:
            self.feed(phi, value)
        done = self.new_block()
        self.branch(next_row < self._end, self._body, done)
        self.block = done

    def _carry(self, type: str, start: ir.Operand) -> ir.Value:
        """A value that each turn hands to the next."""
        phi = self.phi(type, self._body)
        self.feed(phi, start, self._before)
        return phi

    def _new_rows(self) -> ir.Value:
        """The lanes whose rows no other lane or earlier turn has had."""
        lanes = self.integers(range(self.lanes), "i16")
        low = self.splat(self.convert(self._row - self.first_row, "i16"), self.lanes)
        high = self.splat(self.convert(self.lane_rows[-1], "i16"), self.lanes)
        return (lanes >= low) & (lanes <= high)


class _Operand:
    """Moves an operand between rows and lanes, in pieces of a few neighbouring numbers of each row."""

    def __init__(self, code: _Loop, number: int, size: int, shared: bool, flat: bool):
        self.code = code
        self.size = size
        self.shared = shared
        self.flat = flat
        self.piece = 4 if size >= 4 else 2 if size >= 2 else 1
        # The last piece may overlap the one before, so that it ends with the row.
        self.starts = [min(start, size - self.piece) for start in range(0, size, self.piece)]
        self._address = code.load(ir.POINTER, code.offset(code.addresses, number, ir.POINTER))
        self._stride = code.load(ir.INT, code.offset(code.strides, number, ir.INT))
        self._lane_offsets = [row * self._stride for row in code.lane_rows]

    def load(self, position: int) -> ir.Value:
        """The number at this position of each lane's row."""
        code = self.code
        if self.shared:
            return code.splat(code.load(code.scalar, code.offset(self._address, position, code.scalar)), code.lanes)
        if self.flat:
            return code.load(code.vector, self._places(0)[0])
        start = self.starts[position // self.piece]
        pieces = code.once((self, start), lambda: self._load_pieces(start))
        return code.shuffle(pieces, None, range(position - start, self.piece * code.lanes, self.piece))

    def store(self, start: int, vectors: list[ir.Value]) -> None:
        """Store a piece of each row, from a vector for each of its numbers."""
        code = self.code
        if self.flat:
            code.store(vectors[0], self._places(0)[0])
            return
        by_row = [k * code.lanes + lane for lane in range(code.lanes) for k in range(self.piece)]
        pieces = code.shuffle(self.code.concatenate(vectors, code.lanes), None, by_row)
        for lane, place in enumerate(self._places(start)):
            code.store(code.shuffle(pieces, None, range(lane * self.piece, (lane + 1) * self.piece)), place)

    def prefetch(self, ahead: int) -> None:
        code = self.code
        first = code.offset(self._address, (code.first_row + ahead) * self._stride)
        for offset in range(0, code.lanes * self.size * code.dtype.itemsize, CACHE_LINE):
            code.prefetch(code.offset(first, offset))

    def store_totals(self, vectors: list[ir.Value]) -> None:
        code = self.code
        for position, vector in enumerate(vectors):
            code.store(code.total(vector), code.offset(self._address, position, code.scalar))

    def _load_pieces(self, start: int) -> ir.Value:
        type = ir.vector(self.piece, self.code.scalar)
        return self.code.concatenate([self.code.load(type, place) for place in self._places(start)], self.piece)

    def _places(self, start: int) -> list[ir.Value]:
        """The address of this position in each lane's row."""
        code = self.code
        first = code.offset(self._address, code.first_row * self._stride)
        return [code.offset(code.offset(first, offset), start, code.scalar) for offset in self._lane_offsets]
