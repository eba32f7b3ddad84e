"""The dense product C += α A B, on tiles that live in vector registers.

Most products here are a few blocks in size, where a call into BLAS costs more than the arithmetic. So there
is one small function for each shape of tile, and a product jumps to its own through a table. A product
whose shape is constant is written out where it stands.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hatvee.native import ir
from hatvee.native.kernels.basics import PADDING
from hatvee.native.kernels.fingerprint import toolchain
from hatvee.native.kernels.language import Pointer, inline, operation
from hatvee.native.kernels.simd import COLUMNS, LANES, VECTORS, Size, Vectors, require_doubles

if TYPE_CHECKING:
    from hatvee.native.machine import Library

_ZEROS = np.zeros(PADDING)
_ROWS = LANES * VECTORS  # in a whole tile
_BAND = 32  # rows of A that stay in the cache while all columns of B pass
_WIDEST = 9  # columns in a tile, which has fewer than `VECTORS` vectors if it has more than `COLUMNS`
_TABLE = "hatvee_tiles"  # kernels find it by name, since an address could not be kept on disk
_TABLE_SHAPE = _ROWS + 2, _WIDEST + 2  # by rows and columns; the last of each stands for "more"
_CHEAP_MASKS = LANES == 8  # without AVX-512, a store through a mask takes as long as several plain ones


class _Product(NamedTuple):
    """`C[i + j ldc] += α Σₖ A[i + k lda] B[k down + j across]` for i < m, j < n and k < depth."""

    m: Size
    n: Size
    depth: Size
    alpha: ir.Operand
    A: ir.Address
    lda: Size
    B: ir.Address
    down: Size
    across: Size
    C: ir.Address
    ldc: Size


_PARAMETERS = [*[ir.INT] * 3, ir.DOUBLE, ir.POINTER, ir.INT, ir.POINTER, ir.INT, ir.INT, ir.POINTER, ir.INT]


def padded(array: np.ndarray) -> np.ndarray:
    """A flat copy that can be the A of a product."""
    return np.concatenate([array.ravel(), _ZEROS])


@operation
def add_product(code: ir.Function, *args: Pointer) -> None:
    """`add_product(m, n, depth, alpha, A, lda, B, down, across, C, ldc)` computes a `_Product`.

    A may be read in whole vectors, so its buffer must go on for `PADDING` more numbers.
    """
    product = _Product(*args)
    require_doubles(product.A, product.B, product.C)
    if isinstance(product.m, int) and isinstance(product.n, int):
        _write_out(code, product, product.m, product.n, whole_vectors=True)
    else:
        _call_tile(code, product)


@operation
def add_constant_product(code: ir.Function, *args: Pointer) -> None:
    """`add_product` for a constant m and n. It reads nothing beyond A, and A and B may be float32."""
    product = _Product(*args)
    assert isinstance(product.m, int) and isinstance(product.n, int)
    _write_out(code, product, product.m, product.n, whole_vectors=False)


@inline
def add_block_times(k: int, rows: int, columns: int, alpha: float, M: Pointer, ld: int, x: Pointer, y: Pointer) -> None:
    """y += α M x, for a block M by columns, and x and y by rows of k numbers."""
    if k == 1:
        add_product(rows, 1, columns, alpha, M, ld, x, 1, 0, y, 0)
    else:
        add_product(k, rows, columns, alpha, x, k, M, ld, 1, y, k)


@inline
def add_transpose_times(
    k: int, rows: int, columns: int, alpha: float, M: Pointer, ld: int, x: Pointer, y: Pointer
) -> None:
    """y += α Mᵀ x, likewise."""
    add_product(k, columns, rows, alpha, x, k, M, 1, ld, y, k)


def _write_out(code: ir.Function, product: _Product, m: int, n: int, whole_vectors: bool) -> None:
    """A product of constant shape, in as few tiles as fit the registers."""
    simd = Vectors(code, m)
    heights: list[Size] = [count for _, count in simd.cover(m)]
    tiles = math.ceil(n / max(VECTORS * COLUMNS // len(heights), 1))
    for left, right in pairwise(n * k // tiles for k in range(tiles + 1)):
        tile = product._replace(B=product.B.at(left * product.across), C=product.C.at(left * product.ldc))
        _write_tile(simd, tile, heights, right - left, whole_vectors)


def _write_tile(
    simd: Vectors, product: _Product, heights: list[Size], columns: int, whole_vectors: bool = True
) -> None:
    """The product on one tile. `heights` says how many rows of C each of its vectors holds."""
    code = simd.code
    tile = [(v, j) for j in range(columns) for v in range(len(heights))]
    loaded = [simd.lanes] * len(heights) if whole_vectors else heights

    def add_term(k: Size, sums: list[ir.Value]) -> list[ir.Value]:
        column = product.A.at(k * product.lda)
        row = product.B.at(k * product.down)
        a = [simd.load(column.at(v * simd.lanes), count) for v, count in enumerate(loaded)]
        b = [simd.splat(row[j * product.across]) for j in range(columns)]
        return [simd.multiply_add(a[v], b[j], partial) for (v, j), partial in zip(tile, sums, strict=True)]

    def add_unrolled_terms(depth: int) -> list[ir.Value]:
        sums = [code.constant(simd.type, -0.0)] * len(tile)  # adding to -0 changes nothing, so LLVM drops it
        for k in range(depth):
            sums = add_term(k, sums)
        return sums

    def add_terms_in_loop() -> list[ir.Value]:
        body = code.new_block()
        after = code.new_block()
        k = code.phi(ir.INT, body)
        partials = [code.phi(simd.type, body) for _ in tile]
        for phi in k, *partials:
            code.feed(phi, 0)
        code.jump(body)
        code.block = body
        sums = add_term(k, partials)
        following = k + 1
        for phi, value in zip([k, *partials], [following, *sums], strict=True):
            code.feed(phi, value)
        code.branch(following < product.depth, body, after, ir.KEEP_ROLLED)  # it mostly runs a few times
        code.block = after
        return sums

    with code.when(code.convert(product.depth, ir.INT) > 0, ir.LIKELY):
        sums = add_unrolled_terms(product.depth) if isinstance(product.depth, int) else add_terms_in_loop()

        # All loads come before all stores, since a load that overlaps a partial store has to wait for it.
        places = [(product.C.at(j * product.ldc).at(v * simd.lanes), heights[v]) for v, j in tile]
        alpha = simd.splat(product.alpha)
        results = [simd.multiply_add(alpha, total, simd.load(*at)) for at, total in zip(places, sums, strict=True)]
        for place, result in zip(places, results, strict=True):
            simd.store(result, *place)


def _call_tile(code: ir.Function, product: _Product) -> None:
    """Call the function that the table has for the product's shape."""
    args = [code.convert(arg, type) for arg, type in zip(product, _PARAMETERS, strict=True)]
    m, n = args[:2]
    row = code.intrinsic("smin", m, _TABLE_SHAPE[0] - 1)
    column = code.intrinsic("smin", n, _TABLE_SHAPE[1] - 1)
    entry = code.offset(code.symbol(_TABLE), row * _TABLE_SHAPE[1] + column, ir.POINTER)
    code.call(ir.VOID, code.load(ir.POINTER, entry), *args)


def _new_function(name: str) -> tuple[ir.Function, _Product]:
    code = ir.Function(name, ir.VOID, _PARAMETERS, private=True)
    args: list[Pointer] = [ir.Address(arg, np.float64) if arg.type == ir.POINTER else arg for arg in code.arguments]
    return code, _Product(*args)


def _one_tile(vectors: int, columns: int, masked: bool) -> ir.Function:
    """The function for one shape of tile. If it is `masked`, its last vector may be partly filled."""
    code, product = _new_function(f"tile_{vectors}_{columns}_{masked}")
    last = product.m - (vectors - 1) * LANES if masked else LANES
    _write_tile(Vectors(code), product, [*[LANES] * (vectors - 1), last], columns)
    code.finish()
    return code


def _tile_by_tile() -> ir.Function:
    """The function for every other shape. Within a band of rows it goes down the columns, as they lie in memory."""
    code, product = _new_function("tile_by_tile")
    with code.counting(product.m, _BAND) as top, code.counting(product.n, COLUMNS) as j:
        rows = code.intrinsic("smin", product.m - top, _BAND)
        with code.counting(rows, _ROWS) as i:
            tile = product._replace(
                m=code.intrinsic("smin", rows - i, _ROWS),
                n=code.intrinsic("smin", product.n - j, COLUMNS),
                A=product.A.at(top + i),
                B=product.B.at(j * product.across),
                C=product.C.at(top + i + j * product.ldc),
            )
            _call_tile(code, tile)
    code.finish()
    return code


def _table_source() -> str:
    general = _tile_by_tile()
    one_tile = cache(_one_tile)
    table = []
    for rows, columns in np.ndindex(_TABLE_SHAPE):
        vectors = -(-rows // LANES)
        fits = vectors <= VECTORS and columns <= _WIDEST and 0 < vectors * columns <= VECTORS * COLUMNS
        masked = _CHEAP_MASKS or rows % LANES > 0
        table.append(one_tile(vectors, columns, masked) if fits else general)
    return ir.module(list(dict.fromkeys(table)), {_TABLE: table})


@cache
def tile_table() -> Library:
    """The table of functions, which every kernel may import."""
    from hatvee.native import machine

    return machine.load(machine.Module(f"tiles {toolchain()}", _table_source, [_TABLE]))
