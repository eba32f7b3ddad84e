"""Strips of a Jacobian, and products with them. A *strip* is one slot's columns, for a run of rows.

A strip's numbers may be float32. All arithmetic is in float64.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Constant, Pointer, inline, kernel
from hatvee.native.kernels.basics import at, prefetch, short_loop
from hatvee.native.kernels.product import add_constant_product
from hatvee.native.kernels.simd import dot, scaled_copy
from hatvee.native.kernels.sizes import Starts, begin, hold, registers, unrolled

LARGEST_CONSTANT = 12  # a larger height or width is not compiled in
AHEAD = 24  # rows that are prefetched before their use


class Strip(NamedTuple):
    """A matrix (height, width) for each row. Its lines are `stride` apart, and so is the first of the next row."""

    row_count: int
    height: int
    width: int
    stride: int
    J: Pointer
    blocks: Pointer  # the block that each row touches, or -1
    origin: Starts  # of each block in a vector


def strip_of(J: np.ndarray, left: int, width: int, blocks: np.ndarray, origin: Starts) -> Strip:
    """The columns `left:left + width` of a contiguous J (N, m, D)."""
    count, height, stride = J.shape
    stride = _compiled_in(stride) if stride == width else stride
    return Strip(count, _compiled_in(height), _compiled_in(width), stride, J.reshape(-1)[left:], blocks, origin)


def _compiled_in(size: int) -> int:
    return Constant(size) if size <= LARGEST_CONSTANT else size


@kernel
def add_times(strip: Strip, x: Pointer, u: Pointer) -> None:
    """u += J x, for u (N, m)."""
    for n in range(strip.row_count):
        short_loop()
        prefetch(matrix(strip, n + AHEAD), min(strip.height * strip.width, 16))
        if strip.blocks[n] >= 0:
            own = at(x, begin(strip.origin, strip.blocks[n]))
            for i in range(strip.height):
                u[n * strip.height + i] += dot(strip.width, at(matrix(strip, n), i * strip.stride), own)


@kernel
def add_transpose_times(strip: Strip, factor: float, u: Pointer, y: Pointer) -> None:
    """y += factor Jᵀu."""
    for n in range(strip.row_count):
        short_loop()
        if strip.blocks[n] >= 0:
            own = at(y, begin(strip.origin, strip.blocks[n]))
            own_u = at(u, n * strip.height)
            add_small_product(strip.width, 1, strip.height, factor, matrix(strip, n), strip.stride, own_u, 1, 0, own, 0)


@kernel
def add_squares(strip: Strip, starts: Starts, squares: Pointer) -> None:
    """Add each row's JᵀJ to its block of a block-diagonal matrix."""
    width = strip.width
    for n in range(strip.row_count):
        short_loop()
        if strip.blocks[n] >= 0:
            J = matrix(strip, n)
            square = at(squares, begin(starts, strip.blocks[n]))
            add_small_product(width, width, strip.height, 1.0, J, strip.stride, J, strip.stride, 1, square, width)


class Residuals(NamedTuple):
    """What goes with the rows of a strip."""

    r: Pointer  # (N, m)
    has_weights: bool
    weights: Pointer


@kernel
def store(strip: Strip, residuals: Residuals, stored: Pointer, gradient: Pointer, diagonal: Pointer) -> None:
    """Keep √w J as (N, m, width). Add w Jᵀr to the gradient, and the diagonal of w JᵀJ to that of H."""
    height = strip.height
    width = strip.width
    for n in range(strip.row_count):
        short_loop()
        if strip.blocks[n] < 0:
            continue
        weight = max(residuals.weights[n], 0.0) if residuals.has_weights else 1.0
        root = math.sqrt(weight) if residuals.has_weights else 1.0
        first = begin(strip.origin, strip.blocks[n])
        J = registers(width, height, matrix(strip, n))
        stride = hold(width, height, matrix(strip, n), strip.stride, J)
        r = at(residuals.r, n * height)
        add_small_product(width, 1, height, weight, J, stride, r, 1, 0, at(gradient, first), 0)
        for j in range(width):
            square = -0.0
            for i in range(height):
                square += J[i * stride + j] ** 2
            diagonal[first + j] += weight * square
        for i in range(height):
            scaled_copy(width, root, at(J, i * stride), at(stored, (n * height + i) * width))


@inline
def matrix(strip: Strip, n: int) -> Pointer:
    """The numbers of row n."""
    return at(strip.J, n * strip.height * strip.stride)


# Small dense algebra. Constant shapes run in vector registers, and the others as plain loops.


@inline
def add_small_product(
    m: int,
    n: int,
    depth: int,
    alpha: float,
    A: Pointer,
    lda: int,
    B: Pointer,
    down: int,
    across: int,
    C: Pointer,
    ldc: int,
) -> None:
    """As `add_product`, for an A that is not padded, and for float32 too."""
    if unrolled(m) and unrolled(n):
        add_constant_product(m, n, depth, alpha, A, lda, B, down, across, C, ldc)
        return
    for j in range(n):
        for k in range(depth):
            short_loop()
            factor = alpha * B[k * down + j * across]
            for i in range(m):
                C[i + j * ldc] += A[i + k * lda] * factor


@inline
def zeros(rows: int, columns: int, otherwise: Pointer) -> Pointer:
    """A matrix of zeros, where `registers` puts it. They are negative, since adding to those costs nothing."""
    room = registers(rows, columns, otherwise)
    for j in range(columns):
        for i in range(rows):
            room[j * rows + i] = -0.0
    return room
