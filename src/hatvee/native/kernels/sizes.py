"""Sizes that are compiled into a kernel where they can be, so that one source serves fixed and mixed blocks.

`Starts` cut a range into pieces. In general they are an array, and piece i is `starts[i]:starts[i + 1]`. For
pieces of one small length they are that length, as a `Constant`. A kernel is compiled once for each,
so loops over it unroll, and its numbers stay in registers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.native.kernels import Constant, Pointer, operation, step
from hatvee.native.kernels.basics import DOUBLE, INT, PADDING, constant, least

Starts = Any
UNROLLED = 1, 2, 3, 6  # the sizes of block that get kernels of their own


def running(lengths: np.ndarray) -> np.ndarray:
    """Pieces of these lengths."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def begins(starts: Starts, pieces: Any) -> Any:
    """`begin` outside a kernel."""
    return starts * np.asarray(pieces, np.int64) if isinstance(starts, Constant) else starts[pieces]


def spans(starts: Starts, bounds: np.ndarray) -> np.ndarray:
    """The length of each run of pieces from one of `bounds` to the next."""
    firsts = begins(starts, bounds)
    return firsts[1:] - firsts[:-1]


@operation
def begin(builder: Any, starts: Any, i: Any) -> Any:
    """Where piece i begins."""
    return builder.mul(i, starts) if constant(starts) else builder.load(builder.gep(starts, [i]))


@operation
def length(builder: Any, starts: Any, i: Any) -> Any:
    """The length of piece i."""
    if constant(starts):
        return starts
    place = builder.gep(starts, [i])
    return builder.sub(builder.load(builder.gep(place, [INT(1)])), builder.load(place))


@operation
def unrolled(builder: Any, size: Any) -> Any:
    """Whether a size is constant."""
    return INT(int(constant(size) is not None))


@operation
def run_length(builder: Any, size: Any, first: Any, most: Any) -> Any:
    """`min(size - first, most)`, for a `first` that is a multiple of `most` below `size`."""
    if (known := constant(size)) and known <= most.constant:
        return size
    return least(builder, builder.sub(size, first), most)


@operation
def registers(builder: Any, rows: Any, columns: Any, otherwise: Any) -> Any:
    """Room for a matrix: in registers if its shape is constant, and else at `otherwise`."""
    if not (count := (constant(rows) or 0) * (constant(columns) or 0)):
        return otherwise
    with builder.goto_entry_block():
        return builder.alloca(DOUBLE, count + PADDING)


@step
def hold(rows: int, columns: int, M: Pointer, stride: int, room: Pointer) -> int:
    """Bring a matrix to the `room` that `registers(rows, columns, M)` gave, and return its stride there."""
    if not (unrolled(rows) and unrolled(columns)):
        return stride
    for j in range(columns):
        for i in range(rows):
            room[j * rows + i] = M[j * stride + i]
    return rows
