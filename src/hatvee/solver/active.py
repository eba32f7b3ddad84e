"""The bounds and constraints that are active at a point, and their multipliers.

At a minimum, the cost's gradient is the sum of each multiplier times the gradient of its entry or coordinate. So a
multiplier is the rate at which the least cost rises with its limit: positive at a lower one, negative at an upper.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hatvee.lazy import lazy
from hatvee.solver import kkt, trust_region
from hatvee.solver.constraints import LinearConstraints
from hatvee.solver.kkt import KKTSolver
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.space import Values
from hatvee.solver.stopping import EPSILON
from hatvee.solver.system import Point, System

TOUCHING = 1e-8  # where no solve has told, an entry this near a limit is taken to be on it
# Distances, in units of the step that a coordinate would take alone:
NEAR = 1e-4  # a coordinate this near a bound is on it,
FAINT = 1e-14  # unless that step is less than this fraction of its size, which is rounding


class ActiveSet(NamedTuple):
    """Plain data, for each coordinate of a step and for each entry of the constraints."""

    held: np.ndarray  # the coordinates that are fixed, or that a bound holds
    bound_multipliers: np.ndarray
    active: np.ndarray  # the entries that are on a limit and must stay there
    multipliers: np.ndarray
    stiffness: np.ndarray  # each entry's own; 0 if it is not active
    blur: np.ndarray | float = 0.0  # the fraction by which each entry's slope changes with its variables' last digits

    @classmethod
    def of_fixed(cls, fixed: np.ndarray) -> ActiveSet:
        """That of a problem with no bounds or constraints."""
        return cls(fixed, np.zeros(len(fixed)), np.zeros(0, bool), np.zeros(0), np.zeros(0))


class Surroundings:
    """The cost and the constraints of a system to first order, about some values."""

    def __init__(self, system: System, values: Values):
        self.system = system
        self.values = values
        self._size = len(system.space.fixed)

    @lazy
    def point(self) -> Point:
        """That of the joined system, whose cost is NaN unless the constraints are finite too."""
        return self.system.joined.evaluate(self.values)

    @lazy
    def costs(self) -> np.ndarray:
        """Of each part."""
        return self.system.joined.costs_by_part(self.point)[:-1]

    @lazy
    def constraints(self) -> LinearConstraints:
        groups = self.system.constraints.groups if self.system.constraints else []
        return LinearConstraints([self.system.linear_rows(rows, self.values) for rows in groups])

    @lazy
    def part_of_coordinate(self) -> np.ndarray:
        return self.system.joined.partition.of_block[:-1].repeat(self.system.space.sizes)

    @lazy
    def metric(self) -> np.ndarray:
        return kkt.metric(self._diagonal, self.part_of_coordinate)

    @lazy
    def rounding(self) -> np.ndarray:
        """How far each entry moves with its own last digits and those of its variables.

        One that has no slope may be what is left of its row's other entries, and has their rounding.
        """
        space = self.system.space
        moves = self.constraints.absolute_times(space.magnitudes(self.values))
        own = 2 * EPSILON * (abs(self.constraints.values) + np.nan_to_num(moves, posinf=0.0))
        is_flat = kkt.own_stiffness(self.constraints, self.metric, space.fixed) == 0
        return np.where(is_flat, self.constraints.largest_in_row(own), own)

    def errors(self, multipliers: np.ndarray) -> np.ndarray:
        """How far each entry is from where it must end, beyond what rounding explains."""
        assert self.system.constraints is not None
        c = self.constraints.values
        return np.maximum(abs(c - self.system.constraints.targets(c, multipliers)) - self.rounding, 0.0)

    @lazy
    def on_bounds(self) -> np.ndarray:
        """The coordinates that are fixed or on a bound."""
        room = self.system.space.room(self.values)
        return self.system.space.fixed | (room.lower == 0) | (room.upper == 0)

    @np.errstate(all="ignore")  # a Jacobian need not be finite on a bound
    def active_set(self, estimates: np.ndarray | None) -> ActiveSet:
        """From a solve's `estimates` of the multipliers, or else from which entries touch their limits."""
        active = np.zeros(0, bool)
        multipliers = np.zeros(0)
        gradient = self._gradient
        if self.system.constraints is not None:
            multipliers = self.multipliers(estimates)
            lower, upper = self.system.constraints.limits
            active = (lower == upper) | (multipliers != 0)
            gradient = gradient - self.constraints.transpose_times(multipliers[:, None])[:, 0]
        pressed = self._pressed(gradient)
        held = self.system.space.fixed | pressed
        stiffness = blur = np.zeros(len(active))
        if active.any():
            stiffness = active * kkt.own_stiffness(self.constraints, self.metric, held)
            blur = np.sqrt(stiffness * self._slope_errors(held))
        return ActiveSet(held, np.where(pressed, gradient, 0.0), active, multipliers, stiffness, blur)

    def _slope_errors(self, held: np.ndarray) -> np.ndarray:
        """For each entry, the square of the change in its slope when the variables move by their last digits."""
        space = self.system.space
        noise = np.random.default_rng(0).standard_normal(self._size)
        nudge = 2 * EPSILON * space.magnitudes(self.values) * noise * ~held
        nearby = Surroundings(self.system, space.plus(self.values, nudge)).constraints
        pairs = zip(self.constraints.groups, nearby.groups, strict=True)
        change = LinearConstraints([replace(here, J=there.J - here.J) for here, there in pairs])
        return np.nan_to_num(change.absolute_times(~held / self.metric, power=2), posinf=0.0)

    def multipliers(self, estimates: np.ndarray | None = None, reach: np.ndarray | float = TOUCHING) -> np.ndarray:
        """Those that best balance the gradient. Of several that do, the nearest to the estimates.

        Without estimates, the entries within `reach` of a limit count as active.
        """
        assert self.system.constraints is not None
        lower, upper = self.system.constraints.limits
        if estimates is None:
            c = self.constraints.values
            at_lower = abs(c - lower) <= reach
            at_upper = abs(c - upper) <= reach
            estimates = np.zeros(len(c))
        else:
            at_lower = (estimates > 0) | (lower == upper)
            at_upper = (estimates < 0) | (lower == upper)
        active = at_lower | at_upper
        if not active.any():
            return estimates
        solver = KKTSolver.of_metric(self.system.space, self.constraints, active, self.metric, self.on_bounds)
        if solver is None:
            return np.where(active, np.nan, 0.0)
        unbalanced = self._gradient[:, None] - self.constraints.transpose_times(estimates[:, None])
        multipliers = estimates + solver.solve(unbalanced).y[:, 0]
        return np.where(np.where(multipliers > 0, at_lower, at_upper), multipliers, 0.0)

    def unbalanced(self, multipliers: np.ndarray) -> np.ndarray:
        """What each part would gain from the force that these multipliers leave, if each coordinate moved alone."""
        force = self._gradient - self.constraints.transpose_times(multipliers[:, None])[:, 0]
        return self.system.joined.partition.total(np.where(self.on_bounds, 0.0, force**2 / (4 * self.metric)))

    def _pressed(self, gradient: np.ndarray) -> np.ndarray:
        """The coordinates that this gradient presses against a bound, or whose two bounds are equal."""
        space = self.system.space
        if not space.boxes:
            return np.zeros(self._size, bool)
        room = space.room(self.values)
        step = abs(gradient) / (2 * np.where(self._diagonal > 0, self._diagonal, self.metric))
        distance = np.where(gradient > 0, -room.lower, room.upper)
        clear = step > FAINT * trust_region.sizes(space.magnitudes(self.values))
        return ~space.fixed & ((clear & (distance <= NEAR * step)) | (room.lower == room.upper))

    @lazy
    def _groups(self) -> list[LinearRows]:
        pairs = zip(self.system.rows, self.point.weights, strict=False)  # the constraints' come last
        return [self.system.linear_rows(rows, self.values, weights).weighted() for rows, weights in pairs]

    @lazy
    def _gradient(self) -> np.ndarray:
        """Of the cost itself, which is 2 g."""
        return 2 * sum((rows.transpose_times(rows.r[:, :, None])[:, 0] for rows in self._groups), np.zeros(self._size))

    @lazy
    def _diagonal(self) -> np.ndarray:
        """Of H."""
        diagonal = np.zeros(self._size + 1)
        for rows in self._groups:
            squares = np.einsum("nij,nij->nj", rows.J, rows.J)
            diagonal += np.bincount(rows.coordinates.ravel(), squares.ravel(), self._size + 1)
        return diagonal[:-1]
