"""Lines on numbers that stay in their lanes from one call to the next, for a kernel that iterates.

Memory is a sequence of *planes*. A plane is one vector of doubles, and holds the same number of each lane's problem.
A kernel calls these functions by their addresses:

    @update(i64 count, ptr state, ptr rows)
    @gather(i64 count, ptr numbers, ptr table, ptr rows)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hatvee.expr import CONDITIONS
from hatvee.expr.graph import arguments, ordered
from hatvee.expr.scalars import Line, Scalar
from hatvee.native import ir
from hatvee.native.kernels.simd import LANES
from hatvee.native.lines.branches import SLOW
from hatvee.native.lines.lanes import LaneFunction
from hatvee.native.lines.writing import CACHE_LINE, LineFunction

if TYPE_CHECKING:
    from hatvee.native.machine import Library

_FLOAT64 = np.dtype(np.float64)
_RUN = 32  # rows whose early values are computed at once
_MOST_EARLY = 12  # such values of a row


class Code(NamedTuple):
    """A compiled function, which is loaded for as long as this lives."""

    address: int
    library: Library


class Column(NamedTuple):
    """An array with an item of `size` doubles for each row. An `indirect` one is indexed by a number for each row."""

    size: int
    indirect: bool


class RowCode(NamedTuple):
    """The functions for a line that runs on rows. Each row takes so many `planes`."""

    gather: Code
    update: Code
    planes: int


def compile_update(line: Line, inputs: Sequence[int], output: int, row_planes: int | None = None) -> Code:
    """The line, whose `inputs` and one `output` begin at these planes of the state.

    With `row_planes`, the line has one more input, a row, and rows begin so many planes apart. It then runs for `count`
    rows in turn.
    """
    code = _Update(line, inputs, output)
    if row_planes is None:
        code.store_output()
    else:
        code.loop_over_rows(row_planes)
    return _load(code)


def compile_rows(line: Line, inputs: Sequence[int], output: int, columns: Sequence[Column]) -> RowCode:
    """As `compile_update`, for rows that consist of these columns, and with the function that gathers them.

    That copies `count` rows into planes, side by side. Row i of a lane is row `numbers[i * LANES + lane]` of the
    columns. The `table` holds each column's address and stride in bytes, and after those of an indirect column, the
    address and stride of its indices. What depends on the row alone is computed then too, and kept behind the row.
    """
    update = _Update(line, inputs, output)
    size = sum(column.size for column in columns)
    derived = dict(enumerate(update.row_values(), size))
    planes = size + len(derived)
    update.loop_over_rows(planes, derived)
    gather = _Gather(line)
    gather.loop_over_rows(columns, planes, derived)
    return RowCode(_load(gather), _load(update), planes)


class _Gather(LineFunction):
    def __init__(self, line: Line):
        super().__init__("gather", [ir.INT, *[ir.POINTER] * 3], line, _FLOAT64, LANES)
        self._row = self.arguments[3]

    def load_input(self, number: int, position: int) -> ir.Value:
        return self.load(self.vector, self.offset(self._row, position, self.vector))

    def loop_over_rows(self, columns: Sequence[Column], row_planes: int, derived: Mapping[int, Scalar]) -> None:
        count, numbers, table, planes = self.arguments
        entries = iter(range(4 * len(columns)))

        def read_table() -> tuple[ir.Value, ir.Value]:
            address = self.load(ir.POINTER, self.offset(table, next(entries), ir.INT))
            return address, self.load(ir.INT, self.offset(table, next(entries), ir.INT))

        arrays = [(read_table(), read_table() if column.indirect else None) for column in columns]
        next_rows = self.load(ir.INT, numbers) + count * LANES  # in a plain batch, the next lanes' rows follow these
        with self.counting(count) as i:
            rows = [self.load(ir.INT, self.offset(numbers, i * LANES + lane, ir.INT)) for lane in range(LANES)]
            target = self._row = self.offset(planes, i * row_planes, self.vector)
            for column, ((address, stride), indices) in zip(columns, arrays, strict=True):
                items = rows
                if indices:
                    items = [self.load(ir.INT, self.offset(indices[0], row * indices[1])) for row in rows]
                else:
                    ahead = self.offset(address, (next_rows + i * LANES) * stride)
                    for byte in range(0, LANES * column.size * _FLOAT64.itemsize, CACHE_LINE):
                        self.prefetch(self.offset(ahead, byte))
                _transpose(self, [self.offset(address, item * stride) for item in items], column.size, target)
                target = self.offset(target, column.size, self.vector)
            for plane, value in derived.items():
                self.store(self.compute(value), self.offset(self._row, plane, self.vector))


def _transpose(code: LaneFunction, items: list[ir.Value], size: int, target: ir.Value) -> None:
    """From the address of an item for each lane to `size` planes, two numbers at a time."""
    for start in range(0, size, 2):
        piece = min(size - start, 2)
        pieces = [code.load(ir.vector(piece, ir.DOUBLE), code.offset(item, start, ir.DOUBLE)) for item in items]
        joined = code.concatenate(pieces, piece)
        for k in range(piece):
            plane = code.shuffle(joined, None, range(k, piece * LANES, piece))
            code.store_whole(plane, code.offset(target, start + k, code.vector))


class _Update(LineFunction):
    def __init__(self, line: Line, inputs: Sequence[int], output: int):
        super().__init__("update", [ir.INT, ir.POINTER, ir.POINTER], line, _FLOAT64, LANES)
        self._row = self.arguments[2]
        self._state = self.arguments[1]
        self._inputs = inputs
        self._results = dict(enumerate(line.outputs[0], output))  # by plane
        read = [value for value in line.operations if value.op == "input" and value.place[0] < len(inputs)]
        self._read = {inputs[value.place[0]] + value.place[1]: value for value in read}  # likewise

    def load_input(self, number: int, position: int) -> ir.Value:
        if number == len(self._inputs):
            return self.load(self.vector, self.offset(self._row, position, self.vector))
        return self.load(self.vector, self._plane(self._inputs[number] + position))

    def row_values(self) -> list[Scalar]:
        """What the line needs of its work on the row alone, if it takes much longer to compute than to load."""
        work = [value for value in ordered(self._results.values(), set(), self.needs) if isinstance(value, Scalar)]
        of_state = set(self._read.values())
        for value in work:
            if not of_state.isdisjoint(self.needs(value)):
                of_state.add(value)
        of_row = [value for value in work if value.args and value not in of_state]
        needed = {arg for value in of_state for arg in self.needs(value)}
        kept = [value for value in of_row if value in needed and value.op not in CONDITIONS]
        return kept if len(of_row) > 2 * len(kept) else []

    def _compute_ahead(self) -> None:
        """Compute what is the same for all rows. Plain inputs wait, so that they take no registers."""
        same: set[Scalar | float] = {value for plane, value in self._read.items() if plane not in self._results}
        for value in ordered(self._results.values(), set(), self.needs):
            if not isinstance(value, Scalar):
                same.add(value)
            elif value.args and same.issuperset(self.needs(value)):
                same.add(value)
                self.compute(value)

    def loop_over_rows(self, row_planes: int, derived: Mapping[int, Scalar] = MappingProxyType({})) -> None:
        """A row that waits for a slow operation fills the processor's window, so that the next row cannot start.

        So the work up to those operations is done first for a run of rows, in a loop that is short enough to overlap.
        The `derived` values are loaded from these planes of the row.
        """
        count, _, rows = self.arguments
        self._compute_ahead()
        self._seen.update(derived.values())
        early = self._early_values()
        kept = self.allocate(self.vector, _RUN * len(early))

        def enter(row: ir.Value, turn: ir.Value) -> list[ir.Value]:
            """Go to a row, and give the places of its early values."""
            self._row = self.offset(rows, row * row_planes, self.vector)
            for plane, value in derived.items():
                self.assume(value, self.load(self.vector, self.offset(self._row, plane, self.vector)))
            return [self.offset(kept, turn * len(early) + k, self.vector) for k in range(len(early))]

        with self.counting(count, _RUN) as first:
            length = self.intrinsic("smin", count - first, _RUN)
            if early:
                with self.forgetting(), self.counting(length) as turn:
                    for value, place in zip(early, enter(first + turn, turn), strict=True):
                        self.store(self.compute(value), place)
            with self.counting(length) as turn:
                for value, place in zip(early, enter(first + turn, turn), strict=True):
                    self.assume(value, self.load(self.vector, place))
                self.store_output()

    def _early_values(self) -> list[Scalar]:
        """What the rest of a row's work needs of its slow operations and of those before them, if that is little."""
        work = [value for value in ordered(self._results.values(), set(self._seen), self.needs) if arguments(value)]
        front = set(ordered([value for value in work if value.op in SLOW], set(self._seen), self.needs))
        back = [value for value in work if value not in front]
        needed = {arg for value in back for arg in self.needs(value)}
        early = [value for value in work if value in front and value in needed]
        is_worthwhile = len(early) <= _MOST_EARLY < len(back) / 4
        return early if is_worthwhile and not any(value.op in CONDITIONS for value in early) else []

    def store_output(self) -> None:
        for plane, result in self._results.items():
            old = self._read.get(plane)
            if result is old:
                continue
            new = self.compute(result)
            if old is not None:
                self.compute(old)  # a later result may need it
            self.store_whole(new, self._plane(plane))

    def _plane(self, plane: int) -> ir.Value:
        return self.offset(self._state, plane, self.vector)


def _load(function: ir.Function) -> Code:
    from hatvee.native import machine

    function.finish(0)
    source = ir.module([function])
    library = machine.load(machine.Module(source, lambda: source, [function.name]))
    return Code(library.addresses[function.name], library)
