"""A formula's outputs, summed over a batch as they are made."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from hatvee import threads
from hatvee.runtime.conversion import as_array, common_dtype
from hatvee.runtime.formulas import Formula
from hatvee.runtime.program import contiguous

if TYPE_CHECKING:
    from hatvee.native.lines import CompiledLine

_PIECE = 2**17  # numbers that are made before they are summed, where no kernel sums them; they stay in cache


class Sum:
    """`call` sums each output of a formula along the first batch axis. The formula has no `rules`.

    It takes NumPy arrays. The first `varying` have all the batch's axes, and the rest lack the first. The rounding
    does not depend on the number of threads.
    """

    def __init__(self, formula: Formula, varying: int):
        self.formula = formula
        self.varying = varying
        self.call: Callable[..., Any] = self._dispatch
        self._kernels: dict[np.dtype, CompiledLine] = {}

    def _dispatch(self, *args: Any) -> Any:
        values = [as_array(arg, self.formula.name) for arg in args]
        dtype = common_dtype(values)
        arrays = [np.asarray(value, dtype) for value in values]
        count, *rest = self.formula.batch(arrays)
        if count and not rest and self.formula.program.line:
            rows = [contiguous(x, shape) for x, shape in zip(arrays, self.formula.shapes, strict=True)]
            sums = self._kernel(dtype).run(rows, count) or ()
        else:
            sums = self._in_pieces(arrays, count, math.prod(rest))
        return sums[0] if len(sums) == 1 else tuple(sums)

    def _in_pieces(self, arrays: list[np.ndarray], count: int, width: int) -> list[np.ndarray]:
        """Make the terms of a few rows, each of `width` elements, and leave their sum to NumPy."""

        def add_up(piece: slice) -> list[np.ndarray]:
            given = [x[piece] for x in arrays[: self.varying]] + arrays[self.varying :]
            return [terms.sum(0) for terms in self.formula.run(given)]

        length = max(_PIECE // max(width * sum(y.size for y in self.formula.graph.outputs), 1), 1)
        sums = threads.run([partial(add_up, slice(k, k + length)) for k in range(0, max(count, 1), length)])
        return [np.asarray(reduce(np.add, terms)) for terms in zip(*sums, strict=True)]

    def _kernel(self, dtype: np.dtype) -> CompiledLine:
        if dtype not in self._kernels:
            from hatvee.native.lines import CompiledLine, Signature

            formula = self.formula
            assert formula.program.line
            outputs = tuple(y.shape for y in formula.graph.outputs)
            shared = tuple(range(self.varying, len(formula.shapes)))
            signature = Signature(formula.shapes, outputs, dtype, summed=True, shared=shared)
            self._kernels[dtype] = kernel = CompiledLine(formula.program.line, signature)
            self.call = kernel.bind(self.call)
        return self._kernels[dtype]
