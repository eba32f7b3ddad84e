"""Where the numbers of a solve and of its adjoint lie."""

from __future__ import annotations

from types import ModuleType

import numpy as np

from hatvee.expr import Shape
from hatvee.groups import Array
from hatvee.runtime.libraries import to_numpy


class Workspace:
    """NumPy arrays of float64, in main memory. A CUDA card has a subclass."""

    xp: ModuleType = np

    def numbers(self, array: Array) -> Array:
        """The numbers of an array or a tensor, without its gradient. They may be shared, so they must not change."""
        return np.asarray(to_numpy(array), np.float64, order="C")

    def copy(self, array: Array, shape: Shape) -> Array:
        """Those numbers broadcast to a shape, in a new array."""
        result = self.zeros(shape)
        result[...] = self.numbers(array)
        return result

    def indices(self, array: np.ndarray) -> Array:
        """Whole numbers or a mask, for indexing."""
        return array

    def rows(self, array: Array, places: np.ndarray) -> Array:
        return array.take(places, axis=0)

    def zeros(self, shape: Shape) -> Array:
        return np.zeros(shape)

    def totals(self, places: Array, numbers: Array, length: int) -> Array:
        """For each place up to `length`, the sum of the numbers that go there."""
        return np.bincount(places, numbers, length).astype(np.float64, copy=False)  # with no numbers, it gives integers


HOST = Workspace()
