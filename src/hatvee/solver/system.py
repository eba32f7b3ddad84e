"""A problem as numbers: its cost and its normal equations at any values. Threads may share one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hatvee import threads
from hatvee.errors import InputError
from hatvee.groups import Manifold
from hatvee.lazy import lazy
from hatvee.solver.constraints import Constraints
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.partition import Partition
from hatvee.solver.rows import Rows
from hatvee.solver.space import Space, Values
from hatvee.sparse import Matrix, Pattern, Structure

FALLING = -1e-9  # a weight below this shows a loss that falls, and is no rounding error
CLIQUES = 1 << 17  # rows whose blocks are looked up at once


class Point(NamedTuple):
    """Values with their cost, and for each `Rows` the squares and weights that go with it."""

    values: Values
    cost: float
    squares: list[np.ndarray]
    weights: list[np.ndarray | None]


class Restriction(NamedTuple):
    """Some parts of a system, as a system of their own."""

    system: System
    parts: np.ndarray  # for each of its parts, the number in the whole
    places: dict[type[Manifold], np.ndarray]  # for each of its variables, the place in the whole


class System:
    """Rows over a space. Group g of the pattern is `rows[g]`.

    If the system `like` has been analysed and has the same graph, this one shares that analysis.
    """

    def __init__(
        self, space: Space, rows: list[Rows], like: System | None = None, constraints: Constraints | None = None
    ):
        self.space = space
        self.rows = rows
        self.constraints = constraints  # they are not among the rows
        self._like: Structure | None = None if like is None else vars(like).get("structure")

    @property
    def jacobian_size(self) -> int:
        """How many numbers the Jacobians of all rows hold."""
        return sum(rows.count * rows.height * sum(rows.widths) for rows in self.rows)

    def pattern(self) -> Pattern:
        """Which blocks of H meet. This plans no factor."""
        return Pattern(self.space.sizes, [self.cliques(rows, np.int32) for rows in self.rows])

    @lazy
    def structure(self) -> Structure:
        """The pattern, analysed for a Cholesky factor."""
        like, self._like = self._like, None  # so that its memory is freed if it does not serve
        return Structure(self.space.sizes, [self.cliques(rows) for rows in self.rows], like)

    @lazy
    def partition(self) -> Partition:
        """The independent parts."""
        return Partition(self.space, self.rows, self.cliques)

    @property
    def joined(self) -> System:
        """The system whose graph has the constraints' rows too, after its own. They cost nothing there."""
        return self if self.constraints is None else self._with_slack_penalties

    @lazy
    def _with_slack_penalties(self) -> System:
        assert self.constraints is not None
        limits = self.constraints.limits
        return System(self.space, self.rows + self.constraints.penalties(limits, np.zeros(len(limits.lower))))

    def linear_rows(self, rows: Rows, values: Values, weights: np.ndarray | None = None) -> LinearRows:
        """Rows over this system's space, linearized."""
        r, J = rows.linearized(values)
        return LinearRows(r, J, weights, self.cliques(rows), rows.widths, self.space)

    def cliques(self, rows: Rows, dtype: type = np.int64) -> np.ndarray:
        """The blocks that each row touches."""
        blocks: np.ndarray = np.empty((rows.count, len(rows.places)), dtype)

        def fill(first: int) -> None:
            part = slice(first, first + CLIQUES)
            for slot, (M, places) in enumerate(zip(rows.manifolds, rows.places, strict=True)):
                blocks[part, slot] = self.space.blocks[M].take(places[part] if places.ndim else places)

        threads.each(fill, range(0, rows.count, CLIQUES))
        return blocks

    def restricted(self, parts: np.ndarray) -> Restriction:
        """These parts, given in rising order, with the fixed variables that they see. If that is all rows, it is this
        system itself, which may have further parts that have no rows. Otherwise the time follows the parts' size.
        """
        partition = self.partition
        if partition.row_counts[parts].sum() == sum(rows.count for rows in self.rows):
            places = {M: np.arange(len(params)) for M, params in self.space.start.items()}
            return Restriction(self, np.arange(partition.count), places)
        groups = [rows.at(members.of(parts)) for rows, members in zip(self.rows, partition.rows, strict=True)]
        groups = [rows for rows in groups if rows.count]
        seen: dict[type[Manifold], list[np.ndarray]] = {M: [] for M in self.space.start}
        for rows in groups:
            for M, own in zip(rows.manifolds, rows.places, strict=True):
                seen[M].append(own.ravel())
        places = {M: np.unique(np.concatenate(own)) for M, own in seen.items() if own}
        groups = [rows.renumbered(places) for rows in groups]
        return Restriction(System(self.space.restricted(places), groups), parts, places)

    def reweighted(self, weights: np.ndarray, like: System | None = None) -> System:
        """The system whose graduated rows have these fixed weights, end to end. Rows of weight 0 are left out."""
        groups = []
        start = 0
        for rows in self.rows:
            if rows.bounds is not None:
                own = weights[start : start + rows.count]
                start += rows.count
                kept = rows if own.all() else rows.chosen(own > 0)
                rows = replace(kept, bounds=None, weights=own[own > 0])
            groups.append(rows)
        return System(self.space, groups, like)

    def evaluate(self, values: Values) -> Point:
        """The cost is NaN if any residual is not finite, whatever its loss makes of that."""
        all_squares = [rows.squares(values) for rows in self.rows]
        all_weights = []
        cost = 0.0
        with np.errstate(all="ignore"):
            for rows, squares in zip(self.rows, all_squares, strict=True):
                costs, weights = rows.weigh(squares)
                cost += costs.sum()
                all_weights.append(weights)
                if weights is None:
                    continue
                cost += 0 * squares.sum()  # NaN, unless all are finite
                if rows.loss is not None and weights.min(initial=0) < FALLING:
                    raise InputError(f"the loss falls at {rows.label(int(weights.argmin()))}; it must not fall")
        return Point(values, float(cost), all_squares, all_weights)

    def costs_by_part(self, point: Point) -> np.ndarray:
        """The cost of each part, and last that of the rows which belong to none. It is NaN as in `evaluate`."""
        with np.errstate(all="ignore"):
            pairs = zip(self.rows, point.squares, strict=True)
            return self.partition.totals([rows.weigh(squares)[0] + 0 * squares for rows, squares in pairs])

    def constant_cost(self, values: Values) -> float:
        """The cost of the rows whose variables are all wholly fixed."""
        pairs = zip(self.rows, self.partition.rows, strict=True)
        groups = [rows.at(members.strays) for rows, members in pairs if members.first[0]]
        return System(self.space, groups).evaluate(values).cost if groups else 0.0

    def linearize(self, point: Point, H: Matrix) -> None:
        """Fill H = Σ w JᵀJ and its gradient Σ w Jᵀr."""
        H.zero()
        with np.errstate(all="ignore"):
            for group, (rows, weights) in enumerate(zip(self.rows, point.weights, strict=True)):
                for part, some in rows.parts():
                    r, J = some.linearized(point.values)
                    H.add_rows(group, rows.widths, J, r, None if weights is None else weights[part], part)

    def fault(self, point: Point) -> InputError:
        """Name the first row that is not finite at the start."""
        for rows, squares in zip(self.rows, point.squares, strict=True):
            r, J = rows.linearized(point.values)
            costs, weights = rows.weigh(squares)
            moving = np.repeat(self.cliques(rows) >= 0, rows.widths, axis=1)
            with np.errstate(all="ignore"):
                checks = {
                    "residual": (0 * r).sum(axis=1),
                    "squared residual": squares,
                    "Jacobian": np.where(moving, (J * J).sum(axis=1), 0.0).sum(axis=1),
                    "loss": costs + (0.0 if weights is None else weights),
                }
            for what, numbers in checks.items():
                wrong = np.flatnonzero(~np.isfinite(numbers))
                if len(wrong):
                    others = f" So are {len(wrong) - 1:,} other rows." if len(wrong) > 1 else ""
                    return InputError(
                        f"the {what} of {rows.label(int(wrong[0]))}, is not finite at the start, where the "
                        f"whitened residual is {r[wrong[0]]}.{others} Check its data and the starting values"
                    )
        return InputError(f"the cost at the start is {point.cost:g}, and overflows; scale the residuals down")
