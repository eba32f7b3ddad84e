"""Rows of the linear model r + J δ, and products with their Jacobian."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.lazy import lazy
from hatvee.native.kernels import Constant, Pointer, kernel
from hatvee.native.kernels.basics import at
from hatvee.native.kernels.sizes import length
from hatvee.solver.space import Space
from hatvee.sparse import strips
from hatvee.sparse.strips import add_small_product

LARGE = 1 << 14  # unknowns, from which products repay compiling more code for them


class _Jacobian(NamedTuple):
    """That of some `LinearRows`, as a kernel takes it."""

    row_count: int
    height: int
    J: Pointer
    arity: int
    slots: Pointer  # where each variable's columns begin
    blocks: Pointer
    origin: Pointer  # of each block in a step


@dataclass(frozen=True, eq=False)
class LinearRows:
    """N whitened rows of one form. The columns of J are the tangents of a row's variables, end to end.

    Those of wholly fixed variables play no part in a product, and need not be finite.
    """

    r: np.ndarray  # (N, m)
    J: np.ndarray  # (N, m, D)
    weights: np.ndarray | None  # (N,), from the loss; None if all are 1
    cliques: np.ndarray  # (N, K): the block of each variable, or -1 if it is wholly fixed
    widths: list[int]  # the number of columns of each variable
    space: Space

    @lazy
    def coordinates(self) -> np.ndarray:
        """Where each column of J lies in a step, (N, D). Those of wholly fixed variables lie just past its end."""
        return self.space.coordinates(self.cliques, self.widths)

    def times(self, X: np.ndarray) -> np.ndarray:
        """J X without the weights, (N, m, k), for k steps X of shape (size, k)."""
        product = np.zeros((*self.J.shape[:2], X.shape[-1]))
        self._add_product(False, X, product)
        return product

    def transpose_times(self, V: np.ndarray, total: np.ndarray | None = None) -> np.ndarray:
        """JᵀV without the weights, (size, k), for V of shape (N, m, k). It is added to `total`, if there is one."""
        if total is None:
            total = np.zeros((len(self.space.fixed), V.shape[-1]))
        self._add_product(True, V, total)
        return total

    @property
    def absolute(self) -> LinearRows:
        """The rows with |J| in place of J. The errors of J v are measured against |J| |v|."""
        return replace(self, J=abs(self.J))

    def picked(self, rows: slice | np.ndarray) -> LinearRows:
        """Some of the rows."""
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, r=self.r[rows], J=self.J[rows], weights=weights, cliques=self.cliques[rows])

    def weighted(self) -> LinearRows:
        """The rows times the roots of their weights, so that H = JᵀJ."""
        if self.weights is None:
            return self
        root = np.sqrt(np.maximum(self.weights, 0.0))[:, None]
        with np.errstate(invalid="ignore"):  # in the columns of wholly fixed variables
            return replace(self, r=root * self.r, J=root[:, None] * self.J, weights=None)

    def _add_product(self, transposed: bool, x: np.ndarray, y: np.ndarray) -> None:
        """The kernel checks nothing, so the shapes are checked here. The time does not depend on a step's size."""
        x = np.ascontiguousarray(x, np.float64)
        k = x.shape[-1]
        steps, residuals = (y, x) if transposed else (x, y)
        for array, shape in (steps, (len(self.space.fixed), k)), (residuals, (*self.J.shape[:2], k)):
            if array.shape != shape:
                raise InputError(f"the columns have shape {array.shape}; for a product with J it must be {shape}")
        assert y.dtype == np.float64 and y.flags.writeable
        if k > 1 or len(self.space.fixed) < LARGE:
            _add_product(self._jacobian, Constant(1) if k == 1 else k, Constant(transposed), x, y)
            return
        for strip in self._strips:  # their shapes are compiled in, which is several times as fast
            if transposed:
                strips.add_transpose_times(strip, 1.0, x, y)
            else:
                strips.add_times(strip, x, y)

    @lazy
    def _strips(self) -> list[strips.Strip]:
        rows = self._jacobian
        slots = zip(rows.slots, self.widths, rows.blocks.T.copy(), strict=False)
        return [strips.strip_of(rows.J, left, width, blocks, rows.origin) for left, width, blocks in slots]

    @lazy
    def _jacobian(self) -> _Jacobian:
        return _Jacobian(
            row_count=len(self.J),
            height=self.J.shape[1],
            J=np.ascontiguousarray(self.J, np.float64),
            arity=len(self.widths),
            slots=np.array([0, *accumulate(self.widths)]),
            blocks=np.ascontiguousarray(self.cliques, np.int64),
            origin=self.space.offsets,
        )


@kernel
def _add_product(rows: _Jacobian, k: int, transposed: bool, x: Pointer, y: Pointer) -> None:
    """y += J x, or y += Jᵀx, for k columns."""
    m = rows.height
    D = rows.slots[rows.arity]
    for n in range(rows.row_count):
        for slot in range(rows.arity):
            block = rows.blocks[n * rows.arity + slot]
            if block < 0:
                continue
            J = at(rows.J, n * m * D + rows.slots[slot])
            width = length(rows.slots, slot)
            in_step = k * rows.origin[block]
            in_residuals = k * n * m
            if transposed:
                add_small_product(k, width, m, 1.0, at(x, in_residuals), k, J, D, 1, at(y, in_step), k)
            else:
                add_small_product(k, m, width, 1.0, at(x, in_step), k, J, 1, D, at(y, in_residuals), k)
