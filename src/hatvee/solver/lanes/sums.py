"""What one row adds to the sums of its part, as formulas.

A row is one flat vector: the `params` of its fixed variables, its data, and what its loss needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatvee.expr import Shape
from hatvee.groups import Array, Manifold
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.solver.kernels import loss_kernel
from hatvee.solver.lanes.state import Layout
from hatvee.solver.line_search import PROBE
from hatvee.solver.system import FALLING

MOST_PRODUCTS = 1_500  # in one row's JᵀJ,
MOST_OPERATIONS = 12_000  # and operations in all that one row adds; a longer line is slow to compile


class Wiring(NamedTuple):
    """How the rows of one group enter a part."""

    layout: Layout
    manifolds: tuple[type[Manifold], ...]  # of a row's variables
    variables: tuple[int, ...]  # the number that each of them has in the part, or -1 if it is wholly fixed
    loss: Formula | None
    weighted: bool  # whether each row has a fixed weight


class _Row(NamedTuple):
    """A row, linearized at some point."""

    r: Array
    J: Array  # with a column for each coordinate of the part
    cost: Array
    weight: Array


class RowSums:
    """The formulas for rows with this `linearized` kernel."""

    def __init__(self, linearized: Formula, wiring: Wiring):
        self._linearized = linearized
        self.wiring = wiring
        slots = len(wiring.variables)
        self.fixed_slots = [slot for slot in range(slots) if wiring.variables[slot] < 0]
        self.shapes: list[Shape] = [linearized.shapes[slot] for slot in self.fixed_slots]  # of a row's items
        self.shapes += linearized.shapes[slots:]
        if wiring.loss:
            self.shapes.append(wiring.loss.shapes[1])
        if wiring.weighted:
            self.shapes.append(())
        self.row_size = sum(map(math.prod, self.shapes))
        self.row_memory = self.row_size + 1  # a lane also keeps the number of each row

    @lazy
    def unrolls(self) -> bool:
        """Whether `model` is a straight line that is short enough."""
        length, width = self._linearized.graph.outputs[1].shape
        columns = min(width, self.wiring.layout.size)
        if length * columns * (columns + 1) // 2 > MOST_PRODUCTS:
            return False
        line = self.model.program.line
        return line is not None and len(line.operations) <= MOST_OPERATIONS

    @lazy
    def model(self) -> Formula:
        """From a point, its cost, gradient and matrix so far, end to end, and a row: those sums with the row."""
        layout = self.wiring.layout
        n = layout.size
        i, j = np.tril_indices(n)

        def add(point: Array, sums: Array, row: Array) -> Array:
            r, J, cost, weight = self._linearize(point, row)
            gradient = sums[1 : 1 + n]
            matrix = sums[1 + n :]
            for k in range(len(r)):  # one by one, so that each product fuses with its sum
                weighted = weight * J[k]
                gradient = gradient + weighted * r[k]
                matrix = matrix + weighted[i] * J[k, j]
            return np.concatenate([(sums[0] + cost)[None], gradient, matrix])

        return Formula(add, layout.shapes["point"], (1 + n + len(i),), (self.row_size,), name=self._linearized.name)

    @lazy
    def force(self) -> Formula:
        """As `bending_force`. From a point, the probe along its step δ, δ, the force so far and a row: the force."""

        def add(point: Array, probe: Array, delta: Array, force: Array, row: Array) -> Array:
            here = self._linearize(point, row)
            missed = self._linearize(probe, row).r - here.r - here.J @ (PROBE * delta)
            return force - (here.weight * missed) @ here.J

        shapes = [self.wiring.layout.shapes[field] for field in ("point", "trial", "delta", "force")]
        return Formula(add, *shapes, (self.row_size,), name=self._linearized.name)

    def _linearize(self, point: Array, row: Array) -> _Row:
        layout, manifolds, variables, loss, weighted = self.wiring
        items = iter(_split(row, self.shapes))
        params = [next(items) if number < 0 else point[layout.params[number]] for number in variables]
        data = [next(items) for _ in self._linearized.shapes[len(variables) :]]
        r, J = self._linearized(*params, *data)

        columns = [np.zeros((len(r), M.dof)) for M in layout.manifolds]
        for number, block in zip(
            variables, np.split(J, np.cumsum([M.dof for M in manifolds[:-1]], dtype=int), axis=1), strict=True
        ):
            if number >= 0:
                columns[number] = columns[number] + block
        J = np.concatenate(columns, axis=1)

        square = np.sum(r * r)
        if loss:
            cost, weight = loss_kernel(loss)(square, next(items))
            cost = np.where(weight < FALLING, np.nan, cost)  # the general loop says what is wrong
            return _Row(r, J, cost, weight)
        weight = next(items) if weighted else 1.0
        return _Row(r, J, weight * square, weight)


def _split(row: Array, shapes: Sequence[Shape]) -> list[Array]:
    items = []
    start = 0
    for shape in shapes:
        items.append(row[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return items
