"""A line as machine code, and how a batch is shared among threads."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from hatvee import threads
from hatvee.expr import Shape
from hatvee.expr.scalars import Line
from hatvee.lazy import lazy
from hatvee.native import abi, ir, processor
from hatvee.native.lines import objects
from hatvee.native.lines.branches import SLOW
from hatvee.native.lines.entry import entry
from hatvee.native.lines.grid import Grid
from hatvee.native.lines.loop import loop
from hatvee.native.lines.signature import Signature

if TYPE_CHECKING:
    from hatvee.native.machine import Library

_THREAD_WORK = 4_000_000  # operations that repay waking a thread: about 0.1 ms
_MOVE_WORK = 4  # operations that loading or storing a number is worth
_SHORT_LINE = 600  # operations; a longer line hides its own waits, and is slow to compile
_AHEAD = 96  # rows that the long loop prefetches

_Loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
Loop = Callable[[int, int, bytes, bytes], int]
Outputs = Sequence[Any]  # arrays, or `bytes` where the signature packs them


class CompiledLine:
    """A line, compiled for one signature. Its code is unloaded once neither this nor a function from `bind` is alive.

    A kernel runs it by giving `address`, which is that of its `loop`, to `run_loop`.
    """

    def __init__(self, line: Line, signature: Signature):
        self.line = line
        self.signature = signature
        work = len(line.operations) + _MOVE_WORK * sum(map(math.prod, signature.operands)) + 1
        self.rows_per_thread = _THREAD_WORK // work  # a batch of more than twice as many takes the long loop

        vectors = _interleaved(line, signature) if signature.summed else 1
        functions = [
            loop(line, signature, vectors * processor.vector_bytes()),
            entry(signature, 2 * self.rows_per_thread),
            *objects.helpers(signature.dtype),
        ]
        self._library = _load(functions, ["loop", "entry"])
        self.address = self._library.addresses["loop"]
        self._loop: Loop = self._library.function("loop", _Loop)
        self._call = self.bind(lambda *args: None)

    @lazy
    def _long_loop(self) -> Loop:
        """The same arithmetic, laid out for batches so long that they repay compiling it again."""
        if len(self.line.operations) > _SHORT_LINE:
            return self._loop
        vector_bytes = _interleaved(self.line, self.signature) * processor.vector_bytes()
        return _load([loop(self.line, self.signature, vector_bytes, _AHEAD)], ["loop"]).function("loop", _Loop)

    def bind(self, fallback: Callable[..., Any], holder: type | None = None) -> Callable[..., Any]:
        """A built-in function that runs the line, and calls `fallback` on the arguments that it cannot take.

        With a `holder`, it gives an instance of that class, whose first slot has the result.
        """
        return abi.builtin_function(self._library.addresses["entry"], (fallback, holder, self._library))

    def attempt(self, inputs: Sequence[np.ndarray]) -> Outputs | None:
        """The outputs, or None if the entry point does not take these arrays or finds a fault."""
        results = self._call(*inputs)
        return results if results is None or len(self.signature.outputs) > 1 else [results]

    def run(self, inputs: Sequence[np.ndarray], count: int) -> Outputs | None:
        """The outputs, or None after a fault. Each input is one contiguous element, or `count` rows of them."""
        if 0 < count <= 2 * self.rows_per_thread:
            return self.attempt(inputs)
        if self.signature.summed:
            return self._add_up(inputs, count)
        outputs = [np.empty((count, *shape), self.signature.dtype) for shape in self.signature.outputs]
        return None if count and self.fill(inputs, outputs, count) else outputs

    def fill(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], count: int) -> bool:
        """Write these outputs, by the loop for long batches. True after a fault."""
        batch = _Batch([*inputs, *outputs], self.signature)
        pieces = self._pieces(count, threads.count(most=count // self.rows_per_thread))
        return any(threads.run([partial(batch.run, self._long_loop, *rows) for rows in pieces]))

    def run_grid(self, inputs: Sequence[np.ndarray], batch: Shape) -> Outputs | None:
        """Likewise for inputs that all begin with these batch axes, none of which is empty.

        A shared input need only be the same along the last of them.
        """
        outputs = [np.empty(batch + shape, self.signature.dtype) for shape in self.signature.outputs]
        grid = Grid([*inputs, *outputs], batch, along_last=bool(self.signature.shared))
        parts = threads.count(most=math.prod(batch) // self.rows_per_thread)

        def run_part(part: int) -> bool:
            return grid.run(self.address, part, parts)

        faults = threads.run([partial(run_part, part) for part in range(parts)])
        return None if any(faults) else outputs

    def _add_up(self, inputs: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
        """The pieces do not depend on the number of threads, so neither does the rounding."""
        signature = self.signature
        parts = 2 << (count // (16 * self.rows_per_thread)).bit_length()  # a power of two, which threads share evenly
        pieces = self._pieces(count, parts)
        sums = [[np.zeros(shape, signature.dtype) for shape in signature.outputs] for _ in pieces]
        batches = [_Batch([*inputs, *outputs], signature) for outputs in sums]
        threads.run([partial(batch.run, self._loop, *rows) for batch, rows in zip(batches, pieces, strict=True)])
        return [np.asarray(reduce(np.add, terms)) for terms in zip(*sums, strict=True)]

    def _pieces(self, count: int, parts: int) -> list[tuple[int, int]]:
        """Ranges of rows. The first is the caller's, and is longer by what it does while the other threads wake."""
        lead = min(self.rows_per_thread // 2, count)
        return list(pairwise([0, *(lead + (count - lead) * k // parts for k in range(1, parts + 1))]))


class _Batch:
    """The operands of a loop. It holds the arrays, so a worker can finish even if Ctrl-C has stopped its caller."""

    def __init__(self, arrays: list[np.ndarray], signature: Signature):
        table = struct.Struct(f"{len(arrays)}q")
        pairs = zip(arrays, signature.operands, strict=True)
        self._arrays = arrays
        self._addresses = table.pack(*map(abi.address, arrays))
        self._strides = table.pack(*(array.strides[0] if array.ndim > len(shape) else 0 for array, shape in pairs))

    def run(self, loop: Loop, begin: int, end: int) -> int:
        return loop(begin, end, self._addresses, self._strides)


def _load(functions: list[ir.Function], exports: list[str]) -> Library:
    from hatvee.native import machine

    source = ir.module(functions)
    return machine.load(machine.Module(source, lambda: source, exports, objects.imports()))


def _interleaved(line: Line, signature: Signature) -> int:
    """How many vectors to work on at once, so that the processor need not wait on a chain of slow operations."""
    slow = sum(value.op in SLOW for value in line.operations)
    if len(line.operations) > min(100 * slow, _SHORT_LINE):
        return 1
    moved = [shape for k, shape in enumerate(signature.inputs) if k not in signature.shared]
    if not signature.summed:
        moved += signature.outputs
    return 4 if sum(map(math.prod, moved)) <= 12 else 2  # more would not fit the registers
