"""How stiff the augmented Lagrangian's penalties are.

Each is a multiple of its entry's own stiffness, so that neither the constraint's units nor the variables' matter. The
multiples of a part rise towards one *level*.
"""

from __future__ import annotations

import numpy as np

from hatvee.solver import kkt
from hatvee.solver.active import TOUCHING, Surroundings
from hatvee.solver.constraints import Constraints, joined

CROWDED = 16  # inequalities in one part
NEAR = 1e-4  # a start is near a point if the step to there is worth this fraction of its cost
FLATTER = 0.5  # the squared slope of an entry, as a fraction of that before a round, from which it may lose its hold
NOTABLE = 0.01  # a penalty, as a fraction of the cost
# Levels:
WARM = 100.0  # a part that starts on its active constraints has this,
FIRM = 1e10  # no part is given up under less, since a long chain of constraints yields to little else,
HIGHEST = 1e16  # and each is at this
# The errors after a round, as a fraction of those before it:
FAST = 0.01  # below this the penalties are stiff enough,
STUCK = 0.9  # and above this far too soft, or of no use


class Penalties:
    """Those of one solve."""

    def __init__(self, start: Surroundings, constraints: Constraints):
        system = start.system
        partition = system.joined.partition
        of_rows = partition.of_rows[len(system.rows) :]
        self._constraints = constraints
        self._parts = partition.count
        self._part_of_entry = joined([own.repeat(m) for own, (_, m) in zip(of_rows, constraints.shapes, strict=True)])
        self._one_sided = constraints.limits.lower < constraints.limits.upper

        # Stiff inequalities would come free only a few at a step. So they start as stiff together as one would be.
        inequalities = self.total(self._one_sided)
        self.crowded = inequalities > CROWDED
        self._anchored = np.zeros(self._parts, bool)  # those that start near a solution
        self._levels = 1 / np.maximum(inequalities, 1)
        self._multiples = self.of_entries(self._levels)
        self.rescale(start)

    def rescale(self, here: Surroundings) -> None:
        """Find each entry's own stiffness at this point."""
        self.stiffness = kkt.own_stiffness(here.constraints, here.metric, here.system.space.fixed)
        flat = self.stiffness == 0
        if flat.any():  # such an entry is taken to reach its limit when the softest coordinate moves by 1
            c = here.constraints.values
            distance = np.minimum(abs(c - self._constraints.limits.lower), abs(c - self._constraints.limits.upper))
            is_left_over = here.constraints.largest_in_row(self.stiffness) > 0  # from the row's others, by rounding
            least = np.where(is_left_over, TOUCHING + here.rounding, 1e-100)
            distance = np.where((distance > least) & (distance < 1e100), distance, 1.0)
            softest = np.full(self._parts, np.inf)
            np.minimum.at(softest, here.part_of_coordinate, here.metric)
            self.stiffness[flat] = (self.of_entries(softest) / distance**2)[flat]

    def first_multipliers(self, start: Surroundings) -> np.ndarray:
        """Those of the entries that start on a limit, or near one in a part that nearly meets its constraints.

        Such a part starts stiff. A multiplier's force on a curved constraint would throw it out of a soft penalty.
        """
        near = NEAR * abs(start.costs)
        is_feasible = self.total(self.stiffness * start.errors(np.zeros(len(self.stiffness))) ** 2) <= near
        reach = np.fmax(np.sqrt(self.of_entries(near * is_feasible) / self.stiffness), TOUCHING)
        multipliers = np.nan_to_num(start.multipliers(reach=reach))
        if (self._one_sided & (multipliers != 0)).any():  # again, without those that pulled the wrong way
            multipliers = np.where(multipliers != 0, np.nan_to_num(start.multipliers(multipliers)), 0.0)
        warm = is_feasible & (self.total(multipliers != 0) > 0)
        self._anchored = warm & (start.unbalanced(multipliers) <= near)
        warm &= ~self.crowded | self._anchored
        self._levels[warm] = WARM
        return multipliers

    def have_let_go(self, before: Surroundings, after: Surroundings, worth: np.ndarray) -> np.ndarray:
        """The parts that a round has let stray to where a violated entry has too little slope to bring them back.

        That is so where the step back to the limit would cost more than the part's `worth`. A part that starts near a
        solution has strayed as soon as it pays a notable penalty.
        """
        limits = self._constraints.limits
        old_excess, excess = (at.constraints.values - limits.clip(at.constraints.values) for at in (before, after))
        is_worse = (abs(excess) > after.rounding) & ((excess * old_excess <= 0) | (abs(excess) > abs(old_excess)))
        compliance = ~before.system.space.fixed / before.metric
        old_slope, slope = (at.constraints.absolute_times(compliance, power=2) for at in (before, after))
        way_back = self.total(np.where(is_worse & (slope < FLATTER * old_slope), excess**2 / slope, 0.0))
        paid = self._levels * self.total(is_worse * self.stiffness * excess**2)
        return (way_back > worth) | (self._anchored & (paid > NOTABLE * abs(before.costs)))

    def for_round(self, here: Surroundings, multipliers: np.ndarray, running: np.ndarray) -> np.ndarray:
        """ρ for each entry. It is 0 outside the `running` parts.

        A stiffer penalty sets in nearer to its limit. That must not leave an active entry out of its reach, or the
        round's first step would overlook it.
        """
        c = here.constraints.values
        slack = c - self._constraints.targets(c, multipliers)
        has_slack = self._one_sided & (slack * multipliers > 0)
        reaching = np.where(has_slack, 0.99 * multipliers / (2 * slack * self.stiffness), np.inf)
        self._multiples = np.clip(reaching, self._multiples, self.of_entries(self._levels))
        return self.stiffness * self._multiples * self.of_entries(running)

    def stiffen(self, parts: np.ndarray, strain: np.ndarray, strain_before: np.ndarray) -> None:
        """Raise the levels of these parts, by how the squares of their errors have fallen."""
        factors = np.where(strain > FAST**2 * strain_before, 10.0, 1.0)
        factors = np.where((strain > STUCK**2 * strain_before) & (self._levels > 1), 100.0, factors)
        self._levels[parts] *= factors[parts]

    def tighten(self, parts: np.ndarray) -> None:
        """Raise the levels of these parts, whose round is to be taken again."""
        self._levels[parts] *= 10

    def are_futile(self, strain: np.ndarray, strain_before: np.ndarray, unmoved: np.ndarray) -> np.ndarray:
        """For which parts stiffer penalties would be of no use, given those whose cost was `unmoved` by them."""
        stuck = strain > STUCK**2 * strain_before
        return (stuck & unmoved & (self._levels >= FIRM)) | (self._levels >= HIGHEST)

    def total(self, numbers: np.ndarray) -> np.ndarray:
        """Each part's sum of a number for each entry."""
        return np.bincount(self._part_of_entry + 1, numbers, self._parts + 1)[1:]

    def of_entries(self, numbers: np.ndarray) -> np.ndarray:
        """A number for each part, given to each of its entries. Those of wholly fixed variables get 0."""
        return np.append(numbers, np.zeros(1, numbers.dtype))[self._part_of_entry]
