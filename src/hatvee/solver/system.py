"""A problem as numbers: its cost and its normal equations at any values. Threads may share one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.lazy import lazy
from hatvee.solver.rows import Rows, Values
from hatvee.solver.space import Space
from hatvee.sparse import Matrix, Structure

CLEAR = 1e-3  # a sum above this part of its terms' sizes is more than their rounding


class Point(NamedTuple):
    """Values with their cost, and for each `Rows` the squares and weights that go with it."""

    values: Values
    cost: float
    squares: list[np.ndarray]
    weights: list[np.ndarray | None]


class System:
    """Rows over a space. Group g of the structure is `rows[g]`."""

    def __init__(self, space: Space, rows: list[Rows]):
        self.space, self.rows = space, rows

    @lazy
    def structure(self) -> Structure:
        return Structure(self.space.sizes, [self.cliques(rows) for rows in self.rows])

    def cliques(self, rows: Rows) -> np.ndarray:
        """The blocks that each row touches."""
        blocks = np.empty((rows.count, len(rows.places)), np.int64)
        for k, (M, place) in enumerate(zip(rows.manifolds, rows.places, strict=True)):
            blocks[:, k] = self.space.blocks[M][place]
        return blocks

    def evaluate(self, values: Values) -> Point:
        """The cost is NaN if any residual is not finite, whatever its loss makes of that."""
        cost, squares, weights = 0.0, [rows.squares(values) for rows in self.rows], []
        with np.errstate(all="ignore"):
            for rows, square in zip(self.rows, squares, strict=True):
                costs, weight = rows.weigh(square)
                cost += costs.sum() + (0.0 if costs is square else 0 * square.sum())
                weights.append(weight)
                if rows.loss and weight is not None and weight.min(initial=0) < -1e-9:
                    raise InputError(f"the loss falls at {rows.label(int(weight.argmin()))}; it must not fall")
        return Point(values, float(cost), squares, weights)

    def linearize(self, point: Point, H: Matrix) -> None:
        """Fill H = Σ w JᵀJ and its gradient Σ w Jᵀr."""
        H.zero()
        with np.errstate(all="ignore"):
            for group, (rows, weights) in enumerate(zip(self.rows, point.weights, strict=True)):
                widths = [M.dof for M in rows.manifolds]
                for part, some in rows.parts():
                    r, J = some.linearized(point.values)
                    H.add_rows(group, widths, J, r, None if weights is None else weights[part], part)

    def seen_along(self, point: Point, delta: np.ndarray) -> tuple[float, float]:
        """The slope -rᵀJδ of the residuals that clearly change along δ, and the curvature ‖Jδ‖² of all."""
        padded, slope, curvature = np.append(delta, 0.0), 0.0, 0.0  # fixed variables get the zero
        for group, (rows, weights) in enumerate(zip(self.rows, point.weights, strict=True)):
            slots = self.structure.slots(group, [M.dof for M in rows.manifolds])
            for part, some in rows.parts():
                r, J = some.linearized(point.values)
                motion = padded[self.structure.coordinates(self.cliques(some), slots)][:, None]
                terms = np.where(motion == 0, 0.0, J) * motion
                change, w = terms.sum(-1), 1.0 if weights is None else weights[part, None]
                slope -= np.sum(w * r * change, where=abs(change) > CLEAR * abs(terms).sum(-1))
                curvature += np.sum(w * change**2)
        return float(slope), float(curvature)

    def fault(self, point: Point) -> InputError:
        """Name the first row that is not finite at the start."""
        for rows, squares in zip(self.rows, point.squares, strict=True):
            r, J = rows.linearized(point.values)
            costs, weights = rows.weigh(squares)
            moving = np.repeat(self.cliques(rows) >= 0, [M.dof for M in rows.manifolds], axis=1)
            with np.errstate(all="ignore"):
                checks = {
                    "residual": (0 * r).sum(axis=1),
                    "squared residual": squares,
                    "Jacobian": np.where(moving, (J * J).sum(axis=1), 0.0).sum(axis=1),
                    "loss": costs + (0.0 if weights is None else weights),
                }
            for what, numbers in checks.items():
                if len(wrong := np.flatnonzero(~np.isfinite(numbers))):
                    others = f" So are {len(wrong) - 1:,} other rows." if len(wrong) > 1 else ""
                    return InputError(
                        f"the {what} of {rows.label(int(wrong[0]))}, is not finite at the start, where the "
                        f"whitened residual is {r[wrong[0]]}.{others} Check its data and the starting values"
                    )
        return InputError(f"the cost at the start is {point.cost:g}, and overflows; scale the residuals down")
