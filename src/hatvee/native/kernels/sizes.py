"""Sizes that are compiled into a kernel where they can be, so that one source serves fixed and mixed blocks.

`Starts` cut a range into pieces. In general they are an array, and piece i is `starts[i]:starts[i + 1]`. For
pieces of one small length they are that length, as a `Constant`. A kernel is compiled once for each,
so loops over it unroll, and its numbers stay in registers.

Where lengths are mixed, the usual ones are compiled in as `Cases`, and a test at run time picks among the versions.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from hatvee.native import ir
from hatvee.native.kernels.basics import PADDING
from hatvee.native.kernels.language import Constant, Pointer, inline, operation
from hatvee.native.kernels.simd import Size

Starts: TypeAlias = Any  # an array or a `Constant`, and within a kernel a pointer or a number
Cases: TypeAlias = tuple[int, ...]  # each is a `Constant`. The last takes all sizes that remain; it is 0 if those vary.
UNROLLED = 1, 2, 3, 6  # the sizes of block that get kernels of their own


def running(lengths: np.ndarray) -> np.ndarray:
    """Pieces of these lengths."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def begins(starts: Starts, pieces: np.ndarray | int) -> np.ndarray:
    """`begin` outside a kernel."""
    return starts * np.asarray(pieces, np.int64) if isinstance(starts, Constant) else starts[pieces]


def spans(starts: Starts, bounds: np.ndarray) -> np.ndarray:
    """The length of each run of pieces from one of `bounds` to the next."""
    firsts = begins(starts, bounds)
    return firsts[1:] - firsts[:-1]


@operation
def unrolled(code: ir.Function, size: object) -> bool:
    """Whether a size is known while compiling."""
    return isinstance(size, int)


@inline
def begin(starts: Starts, i: int) -> int:
    """Where piece i begins."""
    return i * starts if unrolled(starts) else starts[i]


@inline
def length(starts: Starts, i: int) -> int:
    """The length of piece i."""
    return starts if unrolled(starts) else starts[i + 1] - starts[i]


@inline
def by_case(cases: Cases, size: int, function: Any, *args: Any) -> Any:
    """`function(size, *args)`, which is compiled once for each case."""
    for k in range(len(cases) - 1):
        if size == cases[k]:
            return function(cases[k], *args)
    return function(cases[-1] if len(cases) and cases[-1] else size, *args)


@inline
def by_cases(cases: Cases, m: int, n: int, function: inline, *args: Any) -> Any:
    """`function(m, n, *args)`, which is compiled once for each pair of cases."""
    return by_case(cases, n, _by_first_case, cases, m, function, *args)


@inline
def _by_first_case(n: int, cases: Cases, m: int, function: inline, *args: Any) -> Any:
    return by_case(cases, m, function, n, *args)


@inline
def run_length(size: int, first: int, most: int) -> int:
    """`min(size - first, most)`, for a `first` that is a multiple of `most` below `size`."""
    if unrolled(size) and size <= most:
        return size
    return min(size - first, most)


@operation
def registers(code: ir.Function, rows: Size, columns: Size, otherwise: ir.Address) -> ir.Address:
    """Room for a matrix: in registers if its shape is constant, and else at `otherwise`."""
    if isinstance(rows, int) and isinstance(columns, int):
        return ir.Address(code.allocate(ir.DOUBLE, rows * columns + PADDING), np.float64)
    return otherwise


@inline
def hold(rows: int, columns: int, M: Pointer, stride: int, room: Pointer) -> int:
    """Bring a matrix to the `room` that `registers(rows, columns, M)` gave, and return its stride there."""
    if not (unrolled(rows) and unrolled(columns)):
        return stride
    for j in range(columns):
        for i in range(rows):
            room[j * rows + i] = M[j * stride + i]
    return rows
