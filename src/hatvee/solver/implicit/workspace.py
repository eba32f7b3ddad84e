"""Where the data of a solve, and the numbers of its adjoint, lie."""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType
from typing import Protocol

import numpy as np

from hatvee.expr import Shape
from hatvee.groups import Array
from hatvee.runtime.libraries import to_numpy
from hatvee.solver.implicit.gauss_newton import GaussNewton, SparseGaussNewton
from hatvee.solver.partition import Runs
from hatvee.solver.rows import Rows
from hatvee.solver.solution import Solution


class ByPart(Protocol):
    """Numbers that each belong to a part, as `Runs` has them."""

    def total(self, numbers: Array) -> Array: ...
    def spread(self, by_part: Array) -> Array: ...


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

    def take(self, array: Array, places: np.ndarray) -> Array:
        return array.take(places, axis=0)

    def zeros(self, shape: Shape) -> Array:
        return np.zeros(shape)

    def totals(self, places: Array, numbers: Array, length: int) -> Array:
        """For each place up to `length`, the sum of the numbers that go there."""
        return np.bincount(places, numbers, length).astype(np.float64, copy=False)  # with no numbers, it gives integers

    def by_part(self, owners: np.ndarray, parts: int) -> ByPart:
        return Runs(owners, parts)

    def with_data(self, rows: Rows, data: list[Array]) -> Rows:
        return replace(rows, data=data)

    def gauss_newton(self, solution: Solution) -> GaussNewton:
        return SparseGaussNewton(solution._linearization)


HOST = Workspace()
