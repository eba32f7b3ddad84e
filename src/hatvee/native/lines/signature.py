"""What a compiled line reads and writes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.expr import Shape


class Signature(NamedTuple):
    """The shapes are those of one element."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    dtype: np.dtype
    packed: tuple[int, ...] = ()  # the outputs that are `bytes` for a single element
    summed: bool = False  # whether each output is one element, the sum over the rows
    shared: tuple[int, ...] = ()  # the inputs that are always one element
    flat: bool = False  # whether all other operands are contiguous arrays of single numbers, longer than any vector

    @property
    def operands(self) -> tuple[Shape, ...]:
        """The inputs and then the outputs, which is their order in the loop's tables."""
        return self.inputs + self.outputs
