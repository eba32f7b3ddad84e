"""The loop over a batch: load rows into lanes, run the straight line on vectors, store lanes into rows.

    i1 @loop(i64 begin, i64 end, ptr addresses, ptr strides)

Row i of an operand is contiguous and starts at `address + i * stride`, so slices and broadcasts need no copy.
Nothing outside the rows is touched: the last vector overlaps the one before, and if there are fewer rows than lanes,
the spare lanes repeat the last row. The result says whether the line's extra output, its fault, was ever not 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from hatvee.expr.graph import arguments, ordered
from hatvee.expr.scalars import Line, Scalar
from hatvee.expr.traced import CONDITIONS
from hatvee.native.lines.branches import Branch, branches
from hatvee.native.lines.code import Signature, Vector, VectorCode
from hatvee.native.lines.elementary import emit

_CACHE_LINE = 64
_ALIGNED = "alignstack(64)"  # or a vector that is spilled may straddle two cache lines


def loop(line: Line, signature: Signature, vector_bytes: int, ahead: int = 0) -> str:
    """With `ahead`, the loop asks memory for the rows that lie so far in front of those that it works on."""
    code = _Loop(line, signature, vector_bytes)
    results = list(zip(code.outputs, line.outputs, strict=False))
    sums = []
    if ahead:
        for operand in code.inputs + code.outputs:
            operand.prefetch(ahead)
    for operand, values in results:
        if signature.summed:
            sums.append([code.accumulate(value) for value in values])
            continue
        for start in operand.starts():  # each piece is stored as soon as it is known, which frees its registers
            operand.store(start, [code.compute(value) for value in values[start : start + operand.piece]])
    fault = code.ever(code.compute(line.outputs[-1][0]) > 0) if len(line.outputs) > len(results) else "0"
    code.repeat()
    for operand, vectors in zip(code.outputs, sums, strict=False):
        operand.store_totals(vectors)
    code.do(f"ret i1 {fault}")
    return code.function(f"zeroext i1 @loop(i64 %begin, i64 %end, ptr %addresses, ptr %strides) noinline {_ALIGNED}")


class _Loop(VectorCode):
    """The loop's body. `%row` is the first row that is still to do, and `first` is the row in lane 0."""

    def __init__(self, line: Line, signature: Signature, vector_bytes: int):
        super().__init__(signature.dtype, vector_bytes // signature.dtype.itemsize)
        self.do("%count = sub i64 %end, %begin")
        self.do("%last = sub i64 %count, 1")
        self.lanes = [self._least(str(lane), "%last") for lane in range(self.width)]  # each one's row, from `first`
        self.do(f"%final = sub i64 %end, {self._least(str(self.width), '%count')}")
        operands = [
            _Operand(self, number, math.prod(shape), number in signature.shared)
            for number, shape in enumerate(signature.inputs + signature.outputs)
        ]
        self.inputs, self.outputs = operands[: len(signature.inputs)], operands[len(signature.inputs) :]
        self.do(f"br i1 {self.value('icmp sgt i64 %count, 0')}, label %body, label %empty")
        self.begin("empty")
        self.do("ret i1 0")
        self.begin("body")
        self._head = len(self.lines)
        self._carried = [("%row", "i64", "%begin", "%next")]  # name, type, value at the start and after a round
        self.do(f"%next = add i64 %row, {self.width}")
        self.first = self._least("%row", "%final")
        self._vectors: dict[Any, Vector] = {}
        self._branches = branches(line)
        self._seen: set[Any] = set()
        self._sums: dict[Any, Vector] = {}

    def compute(self, result: Scalar | float) -> Vector:
        for value in ordered([result], self._seen, lambda value: arguments(self._branches.get(value, value))):
            if value in self._branches:
                self._write_branch(self._branches[value])
            else:
                self._write(value)
        return self._vectors[result]

    def _write(self, value: Scalar | float) -> None:
        if not isinstance(value, Scalar):
            self._vectors[value] = Vector(self, self.text(value))
        elif value.op == "input":
            self._vectors[value] = self.inputs[value.place[0]].load(value.place[1])
        else:
            self._vectors[value] = emit(self, value.op, [self._vectors[arg] for arg in value.args])

    def _write_branch(self, branch: Branch) -> None:
        def work() -> list[Vector]:
            for value in branch.operations:
                self._write(value)
            return [self._vectors[value] for value in branch.results]

        test = self._vectors[branch.test]
        skipped = [
            (self.mask, "zeroinitializer") if x.op in CONDITIONS else (self.vector, self.text(1.0))
            for x in branch.results
        ]
        results = self.if_any(test if branch.outcome else self.logic("xor", test), work, skipped)
        self._vectors.update(zip(branch.results, results, strict=True))
        self._seen.update(branch.operations)

    def accumulate(self, value: Scalar | float) -> Vector:
        """Each lane's running sum of a value. A lane that repeats a row adds nothing."""
        if value not in self._sums:
            before = Vector(self, f"%sum{len(self._sums)}")
            after = self._sums[value] = self.where(self._new_rows(), before + self.compute(value), before)
            self._carried.append((before.name, self.vector, "zeroinitializer", after.name))
        return self._sums[value]

    def ever(self, test: Vector) -> str:
        """Whether the test has held for any row so far."""
        after = self.value(f"or i1 %ever, {self.any(test)}")
        self._carried.append(("%ever", "i1", "0", after))
        return after

    def repeat(self) -> None:
        """End the body. What is written next runs once, after the last row."""
        self.do(f"br i1 {self.value('icmp slt i64 %next, %end')}, label %body, label %done")
        self.lines[self._head : self._head] = [
            f"  {name} = phi {kind} [{start}, %start], [{after}, %{self.block}]"
            for name, kind, start, after in self._carried
        ]
        self.begin("done")

    def _new_rows(self) -> Vector:
        lanes = f"<{self.width} x i16> <{', '.join(f'i16 {lane}' for lane in range(self.width))}>"
        bounds = self.value(f"sub i64 %row, {self.first}"), self.lanes[-1]
        low, high = (self.splat("i16", self.value(f"trunc i64 {bound} to i16")) for bound in bounds)
        tests = f"icmp sge {lanes}, {low}", f"icmp sle {lanes}, {high}"
        return self.logic("and", *(Vector(self, self.value(test)) for test in tests))

    def _least(self, a: str, b: str) -> str:
        return self.value(self.call("i64", "llvm.smin.i64", ("i64", a), ("i64", b)))


class _Operand:
    """Moves an operand between rows and lanes, a few neighbouring numbers of each row at a time."""

    def __init__(self, code: _Loop, number: int, size: int, shared: bool):
        self.code, self.size, self.shared = code, size, shared
        self.piece = 4 if size >= 4 else 2 if size >= 2 else 1
        self.address = code.value(f"load ptr, ptr {code.value(f'getelementptr ptr, ptr %addresses, i64 {number}')}")
        self.stride = code.value(f"load i64, ptr {code.value(f'getelementptr i64, ptr %strides, i64 {number}')}")
        self.offsets = [code.value(f"mul i64 {lane}, {self.stride}") for lane in code.lanes]

    def starts(self) -> list[int]:
        """Where the pieces begin. The last may overlap the one before, so that it ends with the row."""
        return [min(start, self.size - self.piece) for start in range(0, self.size, self.piece)]

    def load(self, position: int) -> Vector:
        code, piece = self.code, self.piece
        if self.shared:
            number = code.value(f"load {code.scalar}, ptr {self._at(self.address, position)}, align 1")
            return Vector(code, code.splat(code.scalar, number))
        start = self.starts()[position // piece]
        rows = [code.value(f"load {self._type(piece)}, ptr {at}, align 1") for at in self._places(start)]
        joined = self._join(rows, piece)
        return Vector(code, self._pick(joined, range(position - start, piece * code.width, piece)))

    def store(self, start: int, vectors: list[Vector]) -> None:
        code, piece = self.code, self.piece
        joined = self._join([vector.name for vector in vectors], code.width)
        joined = self._pick(joined, (k * code.width + lane for lane in range(code.width) for k in range(piece)))
        for lane, at in enumerate(self._places(start)):
            row = self._pick(joined, range(lane * piece, (lane + 1) * piece))
            code.do(f"store {self._type(piece)} {row}, ptr {at}, align 1")

    def prefetch(self, ahead: int) -> None:
        code = self.code
        row = code.value(f"add i64 {code.first}, {ahead}")
        first = self._moved(self.address, code.value(f"mul i64 {row}, {self.stride}"))
        for offset in range(0, code.width * self.size * code.dtype.itemsize, _CACHE_LINE):
            hints = ("i32", "0"), ("i32", "3"), ("i32", "1")  # to read, to keep, and data
            code.do(code.call("void", "llvm.prefetch.p0", ("ptr", self._moved(first, str(offset))), *hints))

    def store_totals(self, vectors: list[Vector]) -> None:
        code = self.code
        for position, vector in enumerate(vectors):
            code.do(f"store {code.scalar} {code.total(vector)}, ptr {self._at(self.address, position)}, align 1")

    def _places(self, start: int) -> list[str]:
        first = self._moved(self.address, self.code.value(f"mul i64 {self.code.first}, {self.stride}"))
        return [self._at(self._moved(first, offset), start) for offset in self.offsets]

    def _moved(self, address: str, offset: str) -> str:
        return self.code.value(f"getelementptr i8, ptr {address}, i64 {offset}")

    def _at(self, row: str, position: int) -> str:
        return self._moved(row, str(position * self.code.dtype.itemsize))

    def _join(self, parts: list[str], length: int) -> str:
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._shuffle(a, b, length, range(2 * length)) for a, b in pairs]
            length *= 2
        return parts[0]

    def _pick(self, joined: str, index: Iterable[int]) -> str:
        return self._shuffle(joined, "poison", self.piece * self.code.width, index)

    def _shuffle(self, a: str, b: str, length: int, index: Iterable[int]) -> str:
        mask, kind = [f"i32 {i}" for i in index], self._type(length)
        return self.code.value(f"shufflevector {kind} {a}, {kind} {b}, <{len(mask)} x i32> <{', '.join(mask)}>")

    def _type(self, length: int) -> str:
        return f"<{length} x {self.code.scalar}>"
