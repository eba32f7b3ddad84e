"""The compiled back end: a straight line as SIMD machine code, through LLVM."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from hatvee import threads
from hatvee.expr.scalars import Line
from hatvee.expr.traced import Shape
from hatvee.lazy import lazy
from hatvee.native import machine
from hatvee.native.lines.branches import SLOW
from hatvee.native.lines.code import Signature
from hatvee.native.lines.entry import address, as_function, entry
from hatvee.native.lines.grid import Grid
from hatvee.native.lines.loop import loop
from hatvee.native.lines.objects import symbols

__all__ = ["CompiledLine", "Kernel", "Signature"]

_THREAD_WORK = 4_000_000  # operations that repay waking a thread: about 0.1 ms
_SHORT_LINE = 600  # operations; a longer line hides its own waits, and is slow to compile
_AHEAD = 96  # rows that the long loop prefetches

_Loop = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def _interleaved(line: Line, signature: Signature) -> int:
    """How many vectors to work on at once, so that the processor need not wait on a chain of slow operations."""
    slow = sum(value.op in SLOW for value in line.operations)
    if not len(line.operations) <= min(100 * slow, _SHORT_LINE):
        return 1
    moved = [shape for k, shape in enumerate(signature.inputs) if k not in signature.shared]
    moved += () if signature.summed else signature.outputs
    return 4 if sum(map(math.prod, moved)) <= 12 else 2  # more would not fit the registers


class CompiledLine:
    """A compiled line."""

    def __init__(self, line: Line, signature: Signature):
        self.line, self.signature = line, signature
        work = len(line.operations) + 4 * sum(map(math.prod, signature.inputs + signature.outputs)) + 1
        self._thread_rows = _THREAD_WORK // work
        vectors = _interleaved(line, signature) if signature.summed else 1
        source = loop(line, signature, vectors * machine.vector_bytes()) + entry(signature, 2 * self._thread_rows)
        loop_address, self._entry = machine.load(source, ["loop", "entry"], symbols(), lambda: source)
        self._loop = _Loop(loop_address)
        self._call = self.bind(lambda *args: None)

    @lazy
    def _long_loop(self) -> Any:
        """The same arithmetic, laid out for batches so long that they repay compiling it again."""
        if len(self.line.operations) > _SHORT_LINE:
            return self._loop
        vectors = _interleaved(self.line, self.signature)
        source = loop(self.line, self.signature, vectors * machine.vector_bytes(), _AHEAD)
        return _Loop(*machine.load(source, ["loop"], {}, lambda: source))

    def bind(self, fallback: Callable[..., Any], holder: type | None = None) -> Callable[..., Any]:
        """A built-in function that runs the kernel, and calls `fallback` on the arguments that it cannot take.

        With a `holder`, it gives an instance of that class, whose first slot has the result.
        """
        return as_function(self._entry, fallback, holder)

    def attempt(self, inputs: Sequence[np.ndarray]) -> Sequence[Any] | None:
        """The outputs, or None if the entry point does not take these arrays or finds a fault."""
        results = self._call(*inputs)
        return results if results is None or len(self.signature.outputs) > 1 else [results]

    def run(self, inputs: Sequence[np.ndarray], count: int) -> Sequence[Any] | None:
        """The outputs, or None after a fault. Each input is one contiguous element, or `count` rows of them."""
        signature = self.signature
        if 0 < count <= 2 * self._thread_rows:
            return self.attempt(inputs)
        if signature.summed:
            return self._add_up(inputs, count)
        outputs = [np.empty((count, *shape), signature.dtype) for shape in signature.outputs]
        if not count:
            return outputs
        tables = self._tables([*inputs, *outputs])
        pieces = self._pieces(count, threads.count(most=count // self._thread_rows))
        return None if any(threads.run([partial(self._long_loop, *rows, *tables) for rows in pieces])) else outputs

    def run_grid(self, inputs: Sequence[np.ndarray], batch: Shape) -> Sequence[Any] | None:
        """Likewise for inputs that all begin with these batch axes, none of which is empty."""
        outputs = [np.empty(batch + shape, self.signature.dtype) for shape in self.signature.outputs]
        grid, parts = Grid([*inputs, *outputs], batch), threads.count(most=math.prod(batch) // self._thread_rows)
        return None if any(threads.run([partial(grid.run, self._loop, k, parts) for k in range(parts)])) else outputs

    def _add_up(self, inputs: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
        """The pieces do not depend on the number of threads, so neither does the rounding."""
        signature = self.signature
        parts = 2 << (count // (16 * self._thread_rows)).bit_length()  # a power of two, which threads share evenly
        pieces = self._pieces(count, parts)
        sums = [[np.zeros(shape, signature.dtype) for shape in signature.outputs] for _ in pieces]
        tables = [self._tables([*inputs, *outputs]) for outputs in sums]
        threads.run([partial(self._loop, *rows, *table) for rows, table in zip(pieces, tables, strict=True)])
        return [np.asarray(reduce(np.add, terms)) for terms in zip(*sums, strict=True)]

    def _pieces(self, count: int, parts: int) -> list[tuple[int, int]]:
        """Ranges of rows. The first is the caller's, and is longer by what it does while the other threads wake."""
        lead = min(self._thread_rows // 2, count)
        return list(pairwise([0, *(lead + (count - lead) * k // parts for k in range(1, parts + 1))]))

    def _tables(self, arrays: list[np.ndarray]) -> tuple[bytes, bytes]:
        """The operands' addresses, and their strides from row to row."""
        shapes, table = self.signature.inputs + self.signature.outputs, struct.Struct(f"{len(arrays)}q")
        strides = (x.strides[0] if x.ndim > len(shape) else 0 for x, shape in zip(arrays, shapes, strict=True))
        return table.pack(*map(address, arrays)), table.pack(*strides)


Kernel = CompiledLine
