"""Blocks of the Schur complement S = KᵀK - KᵀP (PᵀP)⁻¹ PᵀK, where K and P are J's kept and satellite columns.

With (PᵀP)⁻¹ = WᵀW and Z = W Pᵀ, two rows a and b of one satellite add (δ Kaᵀ - Kaᵀ Zaᵀ Zb) Kb to the block of S that
their kept blocks share. δ is 1 if they are the same row, and else 0.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import at, prefetch, short_loop
from hatvee.native.kernels.simd import scaled_copy
from hatvee.native.kernels.sizes import Starts, begin
from hatvee.sparse.block_diagonal import Squares
from hatvee.sparse.strips import Strip, add_small_product, matrix, zeros

AHEAD = 4  # rows whose blocks of S are prefetched
NO_STRIP = cast(Strip, ())  # a kernel tells it by its length, and is compiled apart for it


class Columns(NamedTuple):
    """Two strips of the same rows, which are in the order of their satellites."""

    kept: Strip
    satellites: Strip  # `NO_STRIP` if the rows have none


class Scratch(NamedTuple):
    """Room for the matrices whose shapes are not compiled in."""

    Z: Pointer
    E: Pointer
    T: Pointer

    @classmethod
    def of(cls, height: int, width: int) -> Scratch:
        """For strips of up to this height and width."""
        return cls(*np.empty((3, max(height, width) * width)))


class LowerBlocks(NamedTuple):
    """The stored blocks of S. Block row i has the `columns[start[i]:start[i + 1]]`, which rise."""

    start: Pointer
    columns: Pointer
    places: Pointer  # of each block's numbers
    position: Pointer  # of each block in the order of elimination; (i, j) is stored if i is not the earlier
    values: Pointer


@kernel
def add_diagonal_blocks(a: Columns, inverses: Squares, delta: float, starts: Starts, S: Pointer, room: Scratch) -> None:
    """Add what each row gives when it is paired with itself."""
    for n in range(a.kept.row_count):
        short_loop()
        later = max(a.kept.blocks[min(n + AHEAD, a.kept.row_count - 1)], 0)
        prefetch(at(S, begin(starts, later)), a.kept.width**2)
        block = a.kept.blocks[n]
        if block >= 0:
            E = _coupling(a, n, inverses, room)
            _add_pair(a, n, E, a, n, True, delta, inverses, at(S, begin(starts, block)), room)


@kernel
def add_blocks(
    a: Columns, b: Columns, same_rows: bool, inverses: Squares, S: LowerBlocks, owner: int, owners: int, room: Scratch
) -> None:
    """Add what all pairs of rows give, to the block rows of this owner among threads. `same_rows` is compiled in."""
    low = 0
    high = 0
    for n in range(a.kept.row_count):
        short_loop()
        i = a.kept.blocks[n]
        if i < 0 or (owners > 1 and i % owners != owner):
            continue
        if len(a.satellites):
            low, high = _rows_of_satellite(b.satellites, a.satellites.blocks[n], low, high)
        else:
            low = n
            high = n + 1
        E = _coupling(a, n, inverses, room)
        for other in range(low, high):
            short_loop()
            j = b.kept.blocks[other]
            if j >= 0 and S.position[j] <= S.position[i]:
                delta = 1.0 if other == n else 0.0
                _add_pair(a, n, E, b, other, same_rows, delta, inverses, _block(S, i, j), room)


@inline
def _rows_of_satellite(strip: Strip, satellite: int, low: int, high: int) -> tuple[int, int]:
    """The range of rows that it has in a strip, given the range of this or an earlier satellite."""
    if low < high and strip.blocks[low] == satellite:
        return low, high
    low = high
    while low < strip.row_count and strip.blocks[low] < satellite:
        low += 1
    high = low
    while high < strip.row_count and strip.blocks[high] == satellite:
        high += 1
    return low, high


@inline
def _block(S: LowerBlocks, i: int, j: int) -> Pointer:
    """A binary search whose branches do not depend on j."""
    entry = S.start[i]
    count = S.start[i + 1] - entry
    while count > 1:
        half = count >> 1
        entry += half & (S.columns[entry + half] - j - 1) >> 63
        count -= half
    return at(S.values, S.places[entry])


@inline
def _coupling(a: Columns, n: int, inverses: Squares, room: Scratch) -> Pointer:
    """E = Kᵀ Zᵀ of row n."""
    if not len(a.satellites):
        return room.E
    K, P = a
    Z = _whitened(P, n, inverses, room)
    E = zeros(K.width, P.width, room.E)
    add_small_product(K.width, P.width, K.height, 1.0, matrix(K, n), K.stride, Z, P.width, 1, E, K.width)
    return E


@inline
def _whitened(P: Strip, n: int, inverses: Squares, room: Scratch) -> Pointer:
    """Z = W Pᵀ of row n."""
    W = at(inverses.values, begin(inverses.starts, P.blocks[n]))
    Z = zeros(P.width, P.height, room.Z)
    add_small_product(P.width, P.height, P.width, 1.0, W, P.width, matrix(P, n), 1, P.stride, Z, P.width)
    return Z


@inline
def _add_pair(
    a: Columns,
    n: int,
    E: Pointer,
    b: Columns,
    other: int,
    same_rows: bool,
    delta: float,
    inverses: Squares,
    block: Pointer,
    room: Scratch,
) -> None:
    """block += T Kb, with T = δ Kaᵀ - E Zb. The first term is there only if the strips have the same rows."""
    Ka = a.kept
    Kb, P = b
    T = zeros(Ka.width, Kb.height, room.T)
    if same_rows:
        for i in range(Ka.height):
            scaled_copy(Ka.width, delta, at(matrix(Ka, n), i * Ka.stride), at(T, i * Ka.width))
    if len(P):
        Z = _whitened(P, other, inverses, room)
        add_small_product(Ka.width, Kb.height, P.width, -1.0, E, Ka.width, Z, 1, P.width, T, Ka.width)
    add_small_product(Ka.width, Kb.width, Kb.height, 1.0, T, Ka.width, matrix(Kb, other), Kb.stride, 1, block, Ka.width)
