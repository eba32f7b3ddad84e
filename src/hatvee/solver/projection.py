"""The shortest way from a point to its active constraints, by Newton's method."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.solver.active import Surroundings
from hatvee.solver.kkt import KKTSolver

FEASIBLE = 1e-9  # the largest error of a converged solution beyond rounding, in the constraint's own units
STEPS = 4  # at most


class Projection(NamedTuple):
    """Where the steps have led."""

    end: Surroundings
    travelled: np.ndarray  # the sum of the squared lengths of each part's steps, in the start's metric, or NaN


def project(start: Surroundings, multipliers: np.ndarray, chosen: np.ndarray) -> Projection:
    """Bring the entries of the mask `chosen` to where their multipliers say that they must end."""
    system = start.system
    assert system.constraints is not None
    lower, upper = system.constraints.limits
    active = chosen & ((multipliers != 0) | (lower == upper))
    here = start
    travelled = np.zeros(system.joined.partition.count)
    for step in range(STEPS):
        errors = np.where(chosen, here.errors(multipliers), 0.0)
        if errors.max(initial=0.0) <= (FEASIBLE if step else 0.0):
            break
        active |= errors > 0
        solver = KKTSolver.of_metric(system.space, here.constraints, active, start.metric, here.on_bounds)
        if solver is None:
            break
        c = here.constraints.values
        changes = system.constraints.targets(c, multipliers) - c
        delta = solver.solve(np.zeros((len(start.metric), 1)), changes[:, None]).x[:, 0]
        there = Surroundings(system, system.space.plus(here.values, delta))
        try:
            travelled += 0 * there.costs  # NaN where a part's cost has no value
        except InputError:  # from a look-up that refuses the point
            break
        travelled += np.bincount(start.part_of_coordinate, start.metric * delta**2, len(travelled))
        here = there
    return Projection(here, travelled)
