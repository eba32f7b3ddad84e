"""Short vectors whose length is known only at run time. They use no masks, which many processors store slowly."""

from __future__ import annotations

from hatvee.native import ir
from hatvee.native.kernels.basics import short_loop
from hatvee.native.kernels.language import operation
from hatvee.native.kernels.simd import LANES, Size, require_doubles

_PIECES = [LANES >> k for k in range(1, LANES.bit_length())]  # what is left after the whole vectors is a sum of these


def _load(code: ir.Function, address: ir.Address, lanes: int) -> ir.Value:
    require_doubles(address)
    return code.load(ir.vector(lanes, ir.DOUBLE), address)


@operation
def copy(code: ir.Function, length: Size, source: ir.Address, target: ir.Address) -> None:
    """`target[:length] = source[:length]`, for two that do not overlap. The last vector overlaps the one before."""
    count = code.convert(length, ir.INT)
    with code.when(count >= LANES):
        with code.counting(count - LANES, LANES) as i:
            short_loop.function(code)
            code.store(_load(code, source.at(i), LANES), target.at(i))
        code.store(_load(code, source.at(count - LANES), LANES), target.at(count - LANES))
    with code.when(count < LANES):
        for lanes in _PIECES:
            with code.when((count & lanes).differs(0)):
                start = count & -2 * lanes
                code.store(_load(code, source.at(start), lanes), target.at(start))


@operation
def add_matrix(code: ir.Function, m: Size, n: Size, A: ir.Address, lda: Size, C: ir.Address, ldc: Size) -> None:
    """`C[i + j ldc] += A[i + j lda]`, for i < m and j < n. A constant n is written out."""
    rows = code.convert(m, ir.INT)

    def add_piece(i: ir.Value, j: Size, lanes: int) -> None:
        place = C.at(i + j * ldc)
        code.store(_load(code, place, lanes) + _load(code, A.at(i + j * lda), lanes), place)

    def add_rows(i: ir.Value, lanes: int) -> None:
        short_loop.function(code)
        if isinstance(n, int):
            for column in range(n):
                add_piece(i, column, lanes)
        else:
            with code.counting(n) as j:
                short_loop.function(code)
                add_piece(i, j, lanes)

    with code.counting(rows & -LANES, LANES) as i:
        add_rows(i, LANES)
    for lanes in _PIECES:
        with code.when((rows & lanes).differs(0)):
            add_rows(rows & -2 * lanes, lanes)


@operation
def dot(code: ir.Function, length: Size, x: ir.Address, y: ir.Address) -> ir.Value:
    """`x[:length] @ y[:length]`."""
    count = code.convert(length, ir.INT)
    room = code.allocate(ir.DOUBLE, LANES)  # LLVM keeps it in a register

    def add_terms(i: ir.Value, lanes: int) -> None:
        short_loop.function(code)
        sums = code.load(ir.vector(lanes, ir.DOUBLE), room)
        code.store(code.intrinsic("fmuladd", _load(code, x.at(i), lanes), _load(code, y.at(i), lanes), sums), room)

    code.store(code.constant(ir.vector(LANES, ir.DOUBLE), 0.0), room)
    with code.counting(count & -LANES, LANES) as i:
        add_terms(i, LANES)
    for lanes in _PIECES:
        sums = code.load(ir.vector(2 * lanes, ir.DOUBLE), room)
        room = code.allocate(ir.DOUBLE, lanes)
        code.store(code.shuffle(sums, None, range(lanes)) + code.shuffle(sums, None, range(lanes, 2 * lanes)), room)
        with code.when((count & lanes).differs(0)):
            add_terms(count & -2 * lanes, lanes)
    return code.load(ir.DOUBLE, room)
