"""Short vectors whose length is known only at run time. They use no masks, which many processors store slowly."""

from __future__ import annotations

from hatvee.native import ir
from hatvee.native.kernels.basics import short_loop
from hatvee.native.kernels.language import operation
from hatvee.native.kernels.simd import LANES, TAIL, Size, require_doubles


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
        for lanes in TAIL:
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
    for lanes in TAIL:
        with code.when((rows & lanes).differs(0)):
            add_rows(rows & -2 * lanes, lanes)
