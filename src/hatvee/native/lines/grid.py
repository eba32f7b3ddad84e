"""A batch of several axes with any strides, as runs of a kernel's loop along one of them. Nothing is copied."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hatvee.expr.traced import Shape
from hatvee.native import machine
from hatvee.native.lines.entry import address

_LONG = 128  # of axes at least so long, the last is taken, which goes through memory in order

# There is at least one run. `starts` has the addresses of the `operands` for each.
_SOURCE = """
define zeroext i1 @runs(ptr %loop, i64 %begin, i64 %end, ptr %starts, i64 %count, i64 %operands, ptr %strides) {
start:
  br label %body
body:
  %run = phi i64 [0, %start], [%next, %body]
  %before = phi i1 [0, %start], [%ever, %body]
  %offset = mul i64 %run, %operands
  %addresses = getelementptr ptr, ptr %starts, i64 %offset
  %fault = call zeroext i1 %loop(i64 %begin, i64 %end, ptr %addresses, ptr %strides)
  %ever = or i1 %before, %fault
  %next = add i64 %run, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %body, label %done
done:
  ret i1 %ever
}
"""


class Grid:
    """Arrays that all begin with the `batch` shape, and whose elements are contiguous. The runs are `length` long."""

    def __init__(self, arrays: Sequence[np.ndarray], batch: Shape):
        axis = max(reversed(range(len(batch))), key=lambda axis: min(batch[axis], _LONG))
        strides = np.array([x.strides[: len(batch)] for x in arrays], np.int64).T.copy()
        starts = np.array([[address(x) for x in arrays]], np.int64)
        for other in range(len(batch)):
            if other != axis:
                starts = (starts[:, None] + np.arange(batch[other])[:, None] * strides[other]).reshape(-1, len(arrays))
        self.length, self._starts, self._strides = batch[axis], starts, strides[axis]

    def run(self, loop: Any, part: int, parts: int) -> bool:
        """One of so many equal parts of the work. True after a fault."""
        starts, begin, end = self._starts, 0, self.length
        if len(starts) >= 8 * parts:
            starts = np.array_split(starts, parts)[part]
        else:
            begin, end = end * part // parts, end * (part + 1) // parts
        return bool(_runs()(loop, begin, end, address(starts), *starts.shape, address(self._strides)))


@cache
def _runs() -> Any:
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    kind = ctypes.CFUNCTYPE(ctypes.c_bool, pointer, number, number, pointer, number, number, pointer)
    return kind(*machine.load(_SOURCE, ["runs"], {}, lambda: _SOURCE))
