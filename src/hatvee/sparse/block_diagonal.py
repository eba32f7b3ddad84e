"""A block-diagonal matrix that is positive semidefinite, and its inverse."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Constant, Flat, Pointer, inline, kernel
from hatvee.native.kernels.basics import at, short_loop
from hatvee.native.kernels.simd import dot
from hatvee.native.kernels.sizes import Starts, begin, begins, length, registers, running
from hatvee.sparse.interface import NEGLIGIBLE
from hatvee.sparse.strips import add_small_product, zeros

LARGEST_UNROLLED = 4  # size of block


class Squares(NamedTuple):
    """Square blocks, each stored by columns."""

    origin: Starts  # of each block in a vector
    starts: Starts  # of each block's numbers
    values: Pointer


class BlockDiagonal:
    """Fill `values` with the blocks A. `invert` then turns each into a W with A⁻¹ = WᵀW.

    Where a block leaves a direction free, a spring holds just that direction. Solutions then have no part along it.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        self.count = len(sizes)
        self._widest = int(sizes.max(initial=1))
        self.origin: Starts
        self.starts: Starts
        if sizes.min(initial=self._widest) == self._widest <= LARGEST_UNROLLED:
            self.origin = Constant(self._widest)
            self.starts = Constant(self._widest**2)
        else:
            self.origin = running(sizes)
            self.starts = running(sizes**2)
        self.size = int(begins(self.origin, self.count))
        self.values = np.empty(int(begins(self.starts, self.count)))
        self.squares = Flat(Squares(self.origin, self.starts, self.values))
        self.start_anew(record=False)

    def start_anew(self, record: bool) -> None:
        """Call this before the blocks are inverted. `free_direction` needs the `record`, which doubles the memory."""
        self.has_free_directions = False
        self._record = np.zeros(len(self.values) * record)  # for each block, Σ v vᵀ / vᵀ diag(A) v

    def coordinates(self, blocks: range) -> slice:
        """Where these blocks lie in a vector."""
        return slice(int(begins(self.origin, blocks.start)), int(begins(self.origin, blocks.stop)))

    def zero(self, blocks: range) -> None:
        self.values[begins(self.starts, blocks.start) : begins(self.starts, blocks.stop)] = 0.0

    def invert(self, blocks: range, shift: np.ndarray) -> None:
        """Invert A + diag(shift). An infinite shift holds its coordinate at zero."""
        scratch = np.empty(self._widest * (self._widest + 1))
        if _invert(self.squares, blocks.start, blocks.stop, shift, len(self._record) > 0, self._record, scratch):
            self.has_free_directions = True

    def solve_in_place(self, blocks: range, x: np.ndarray) -> None:
        """x = A⁻¹x, within these blocks."""
        _solve(self.squares, blocks.start, blocks.stop, x, np.empty(self._widest))

    def free_direction(self, force: np.ndarray) -> np.ndarray:
        """The sum of the free directions v, each times vᵀforce / vᵀ diag(A) v."""
        direction = np.zeros(self.size)
        _multiply(Squares(self.origin, self.starts, self._record), self.count, force, direction)
        return direction


@kernel
def _invert(
    squares: Squares, low: int, high: int, shift: Pointer, recording: bool, record: Pointer, scratch: Pointer
) -> int:
    """Counts the free directions."""
    found = 0
    for block in range(low, high):
        short_loop()
        n = length(squares.origin, block)
        W = at(squares.values, begin(squares.starts, block))
        A = registers(n, n, scratch)
        v = registers(n, 1, at(scratch, n * n))
        for j in range(n):
            for i in range(n):
                A[j * n + i] = W[j * n + i]
            A[j * n + j] += shift[begin(squares.origin, block) + j]
        springs = 0
        while not _inverse_factor(n, A, W, v) and springs < n:
            stiffness = _stiffness(n, v, A)
            _add_outer_product(n, stiffness / dot(n, v, v) ** 2, v, A)  # now A is as stiff along v as its diagonal
            if recording:
                _add_outer_product(n, 1 / stiffness, v, at(record, begin(squares.starts, block)))
            springs += 1
        found += springs
    return found


@inline
def _inverse_factor(n: int, A: Pointer, W: Pointer, v: Pointer) -> bool:
    """W = L⁻¹, row by row. Row j is v / √(vᵀAv), where v moves coordinate j by 1 and lets the earlier ones follow.

    If that pivot is lost in rounding, this stops and leaves the free direction in v.
    """
    for j in range(n):
        for i in range(n):
            W[j * n + i] = 0.0
    for j in range(n):
        if A[j * n + j] == math.inf:
            continue
        pivot = A[j * n + j]
        for i in range(n):
            v[i] = 1.0 if i == j else 0.0
        for k in range(j):
            entry = 0.0  # of L, at (j, k)
            for i in range(k + 1):
                entry += W[i * n + k] * A[j * n + i]
            pivot -= entry * entry
            for i in range(k + 1):
                v[i] -= entry * W[i * n + k]
        if not pivot > NEGLIGIBLE * _stiffness(n, v, A):
            return False
        reciprocal = 1 / math.sqrt(pivot)
        for i in range(j + 1):
            W[i * n + j] = v[i] * reciprocal
    return True


@inline
def _stiffness(n: int, v: Pointer, A: Pointer) -> float:
    """vᵀ diag(A) v. The coordinates that are held have no part in v."""
    total = 0.0
    for i in range(n):
        total += v[i] * v[i] * abs(A[i * n + i]) if v[i] else 0.0
    return total


@inline
def _add_outer_product(n: int, factor: float, v: Pointer, A: Pointer) -> None:
    for j in range(n):
        for i in range(n):
            A[j * n + i] += factor * v[i] * v[j]


@kernel
def _solve(squares: Squares, low: int, high: int, x: Pointer, scratch: Pointer) -> None:
    for block in range(low, high):
        short_loop()
        n = length(squares.origin, block)
        W = at(squares.values, begin(squares.starts, block))
        own = at(x, begin(squares.origin, block))
        half = zeros(n, 1, scratch)
        add_small_product(n, 1, n, 1.0, W, n, own, 1, 0, half, 0)
        for j in range(n):
            own[j] = dot(n, at(W, j * n), half)


@kernel
def _multiply(squares: Squares, count: int, x: Pointer, y: Pointer) -> None:
    for block in range(count):
        short_loop()
        n = length(squares.origin, block)
        first = begin(squares.origin, block)
        A = at(squares.values, begin(squares.starts, block))
        add_small_product(n, 1, n, 1.0, A, n, at(x, first), 1, 0, at(y, first), 0)
