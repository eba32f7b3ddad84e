"""The dense product C += α A B, on tiles that live in vector registers.

Most products here are a few blocks in size, where a call into BLAS costs more than the arithmetic. So there
is one small function for each shape of tile, and a product jumps to its own through a table. A product
whose shape is constant is written out where it stands.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from hatvee.native import machine
from hatvee.native.kernels import Pointer, operation, step
from hatvee.native.kernels.basics import DOUBLE, INT, PADDING, VOID, constant, counting, least
from hatvee.native.kernels.fingerprint import toolchain
from hatvee.native.kernels.simd import COLUMNS, LANES, VECTORS, Vectors, keep_rolled

_ZEROS = np.zeros(PADDING)
_WIDEST = 9  # a lower tile may be wider
_SHAPES = VECTORS + 2, _WIDEST + 2  # the table goes by vectors and columns; the last of each is "more"

_ARRAY = DOUBLE.as_pointer()
_FUNCTION = ir.FunctionType(VOID, [INT, INT, INT, DOUBLE, _ARRAY, INT, _ARRAY, INT, INT, _ARRAY, INT])


def padded(array: np.ndarray) -> np.ndarray:
    """A flat copy that can be the A of a product."""
    return np.concatenate([array.ravel(), _ZEROS])


@operation
def add_product(
    builder: Any,
    m: Any,
    n: Any,
    depth: Any,
    alpha: Any,
    A: Any,
    lda: Any,
    B: Any,
    down: Any,
    across: Any,
    C: Any,
    ldc: Any,
) -> None:
    """`C[i + j ldc] += α Σₖ A[i + k lda] B[k down + j across]` for i < m, j < n and k < depth.

    A may be read in whole vectors, so its buffer must go on for `PADDING` more numbers.
    """
    rows, columns, args = constant(m), constant(n), [m, n, depth, alpha, A, lda, B, down, across, C, ldc]
    if rows and columns:
        simd = Vectors(builder, rows)
        _tile(simd, [(first, simd.lanes, count) for first, count in simd.cover(rows)], columns, constant(depth), args)
    else:
        _jump(builder, args)


@step
def add_block_times(k: int, rows: int, columns: int, alpha: float, M: Pointer, ld: int, x: Pointer, y: Pointer) -> None:
    """y += α M x, for a block M by columns, and x and y by rows of k numbers."""
    if k == 1:
        add_product(rows, 1, columns, alpha, M, ld, x, 1, 0, y, 0)
    else:
        add_product(k, rows, columns, alpha, x, k, M, ld, 1, y, k)


@step
def add_transpose_times(
    k: int, rows: int, columns: int, alpha: float, M: Pointer, ld: int, x: Pointer, y: Pointer
) -> None:
    """y += α Mᵀ x, likewise."""
    add_product(k, columns, rows, alpha, x, k, M, 1, ld, y, k)


def _jump(builder: Any, args: Any) -> None:
    vectors = builder.udiv(builder.add(args[0], INT(LANES - 1)), INT(LANES))
    row = builder.mul(least(builder, vectors, INT(VECTORS + 1)), INT(_WIDEST + 2))
    index = builder.add(row, least(builder, args[1], INT(_WIDEST + 1)))
    builder.call(builder.load(builder.gep(_table(builder.module), [INT(0), index])), args)


def _table(module: Any) -> Any:
    """Kernels find it by name, since an address could not be kept on disk."""
    kind = ir.ArrayType(_FUNCTION.as_pointer(), _SHAPES[0] * _SHAPES[1])
    return module.globals.get("hatvee_tiles") or ir.GlobalVariable(module, kind, "hatvee_tiles")


def _tile(simd: Vectors, vectors: list[tuple[int, int, Any]], columns: int, unrolled: int | None, args: Any) -> None:
    """The product on one tile. Each vector is its first row, and how many rows it takes of A and of C."""
    _, _, depth, alpha, A, lda, B, down, across, C, ldc = args
    builder, tile = simd.builder, [(v, j) for j in range(columns) for v in range(len(vectors))]

    def address(base: Any, index: Any, stride: Any, row: int = 0) -> Any:
        return builder.gep(builder.gep(base, [builder.mul(index, stride)]), [INT(row)])

    def add_term(k: Any, sums: list[Any]) -> list[Any]:
        a = [simd.load(address(A, k, lda, row), count) for row, count, _ in vectors]
        b = [simd.splat(builder.load(address(address(B, k, down), INT(j), across))) for j in range(columns)]
        return [simd.multiply_add(a[v], b[j], partial) for (v, j), partial in zip(tile, sums, strict=True)]

    with builder.if_then(builder.icmp_signed(">", depth, INT(0)), likely=True):
        if unrolled:
            totals = [builder.fneg(simd.zero)] * len(tile)  # adding to -0 changes nothing, so LLVM drops it
            for k in range(unrolled):
                totals = add_term(INT(k), totals)
        else:  # a loop whose phi nodes are the tile
            entry, loop, finish = builder.block, builder.append_basic_block(), builder.append_basic_block()
            builder.branch(loop)
            builder.position_at_end(loop)
            k, sums = builder.phi(INT), [builder.phi(simd.type) for _ in tile]
            totals, following = add_term(k, sums), builder.add(k, INT(1))
            for phi, later in zip([k, *sums], [following, *totals], strict=True):
                phi.add_incoming(INT(0) if phi is k else simd.zero, entry)
                phi.add_incoming(later, loop)
            keep_rolled(builder.cbranch(builder.icmp_signed("<", following, depth), loop, finish))
            builder.position_at_end(finish)

        # All loads come before all stores, since a load that overlaps a partial store has to wait for it.
        places, factor = [(address(C, INT(j), ldc, vectors[v][0]), vectors[v][2]) for v, j in tile], simd.splat(alpha)
        results = [simd.multiply_add(factor, total, simd.load(*at)) for at, total in zip(places, totals, strict=True)]
        for place, result in zip(places, results, strict=True):
            simd.store(result, *place)


def _one_tile(module: Any, vectors: int, columns: int) -> Any:
    """The function for one shape of tile. Its last vector may be partly filled."""
    function = ir.Function(module, _FUNCTION, f"hatvee_tile_{vectors}_{columns}")
    builder, full = ir.IRBuilder(function.append_basic_block()), (vectors - 1) * LANES
    last = full, LANES, builder.sub(function.args[0], INT(full))
    parts = [*((row, LANES, LANES) for row in range(0, full, LANES)), last]
    _tile(Vectors(builder), parts, columns, None, function.args)
    builder.ret_void()
    return function


def _tile_by_tile(module: Any) -> Any:
    """The function for every other shape."""
    function = ir.Function(module, _FUNCTION, "hatvee_tile_by_tile")
    m, n, depth, alpha, A, lda, B, down, across, C, ldc = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    with counting(builder, m, LANES * VECTORS) as i, counting(builder, n, COLUMNS) as j:
        rows = least(builder, builder.sub(m, i), INT(LANES * VECTORS))
        columns = least(builder, builder.sub(n, j), INT(COLUMNS))
        left, right = builder.gep(A, [i]), builder.gep(B, [builder.mul(j, across)])
        target = builder.gep(C, [builder.add(i, builder.mul(j, ldc))])
        _jump(builder, [rows, columns, depth, alpha, left, lda, right, down, across, target, ldc])
    builder.ret_void()
    return function


@cache
def tiles() -> dict[str, int]:
    """The table's address by its name, for kernels to import."""

    def source() -> str:
        module = ir.Module()
        general, table = _tile_by_tile(module), _table(module)
        table.initializer = table.value_type(
            [
                _one_tile(module, vectors, columns)
                if vectors <= VECTORS and columns <= _WIDEST and 0 < vectors * columns <= VECTORS * COLUMNS
                else general
                for vectors, columns in np.ndindex(_SHAPES)
            ]
        )
        return str(module)

    return {"hatvee_tiles": machine.load(f"tiles {toolchain()}", ["hatvee_tiles"], {}, source)[0]}
