"""A batch of several axes with any strides, as runs of a line's loop along one of them. Nothing is copied."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hatvee.expr import Shape
from hatvee.native.abi import address
from hatvee.native.kernels import Pointer, kernel
from hatvee.native.kernels.basics import at, run_loop

_LONG = 128  # of axes at least so long, the last is taken, which goes through memory in order
_RUNS_PER_PART = 8  # with fewer, the parts share each run instead


class Grid:
    """Arrays that all begin with the `batch` shape, and whose elements are contiguous."""

    def __init__(self, arrays: Sequence[np.ndarray], batch: Shape, along_last: bool):
        axes = range(len(batch))
        axis = axes[-1] if along_last else max(reversed(axes), key=lambda axis: min(batch[axis], _LONG))
        strides = np.array([x.strides[: len(batch)] for x in arrays], np.int64).T.copy()
        starts = np.array([[address(x) for x in arrays]], np.int64)
        for other in axes:
            if other != axis:
                starts = (starts[:, None] + np.arange(batch[other])[:, None] * strides[other]).reshape(-1, len(arrays))
        self._arrays = arrays  # so that their addresses stay valid
        self._length = batch[axis]
        self._starts = starts  # the address of each array, for each run
        self._strides = strides[axis]

    def run(self, loop: int, part: int, parts: int) -> bool:
        """One of so many equal parts of the work, by the loop at this address. True after a fault."""
        if len(self._starts) >= _RUNS_PER_PART * parts:
            starts = np.array_split(self._starts, parts)[part]
            begin, end = 0, self._length
        else:
            starts = self._starts
            begin, end = self._length * part // parts, self._length * (part + 1) // parts
        return bool(_run_all(loop, begin, end, *starts.shape, starts, self._strides))


@kernel
def _run_all(loop: int, begin: int, end: int, runs: int, operands: int, starts: Pointer, strides: Pointer) -> int:
    fault = 0
    for run in range(runs):
        fault |= run_loop(loop, begin, end, at(starts, run * operands), strides)
    return fault
