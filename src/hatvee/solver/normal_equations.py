"""The normal equations H δ = -g of a system, refilled in place at each point of a descent."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from hatvee.solver.interfaces import JacobianRows
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.system import Point, System


class NormalEquations:
    """A `LinearModel` that forms H, as a direct solver needs. It holds nothing until the first `update`."""

    point: Point
    diagonal: np.ndarray

    def __init__(self, system: System):
        self.system = system
        self.matrix = system.structure.matrix()
        self.gradient = self.matrix.gradient

    def update(self, point: Point) -> bool:
        """Linearize at this point, and say whether H and g are finite there."""
        self.point = point
        self.system.linearize(point, self.matrix)
        self.diagonal = self.matrix.diagonal()
        with np.errstate(all="ignore"):
            return math.isfinite(self.diagonal.sum() + self.gradient.sum())

    def jacobian_rows(self) -> Iterator[JacobianRows]:
        """All rows, computed again in short runs."""
        system = self.system
        for rows, weights in zip(system.rows, self.point.weights, strict=True):
            for part, some in rows.parts():
                r, J = some.linearized(self.point.values)
                own_weights = None if weights is None else weights[part]
                run = LinearRows(r, J, own_weights, system.cliques(some), rows.widths, system.space).weighted()
                yield JacobianRows(run.r, run.J, run.coordinates)
