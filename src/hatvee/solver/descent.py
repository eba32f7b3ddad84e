"""A whole solve: the method for a system, run until its verdict, the limit of iterations or the callback ends it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatvee.solver.graduated import Graduation
from hatvee.solver.levenberg import LevenbergMarquardt
from hatvee.solver.stopping import Verdict
from hatvee.solver.system import Point, System

RUNNING = Verdict(False, "the solve is still running")


class Descent(NamedTuple):
    """How far a solve has come."""

    point: Point
    history: list[float]  # the cost at the start and after each iteration
    verdict: Verdict


def descend(
    system: System,
    start: Point,
    max_iterations: int,
    tolerance: float,
    callback: Callable[[Descent], object] | None = None,
) -> Descent:
    """Minimise the cost from a start where it is finite. `callback` stops the solve by returning True."""
    point = start
    history = [start.cost]
    out_of_iterations = Verdict(False, f"the iterations reached their limit, max_iterations={max_iterations}")
    if not max_iterations:
        return Descent(point, history, out_of_iterations)
    method = Graduation if any(rows.bounds is not None for rows in system.rows) else LevenbergMarquardt
    for reached, verdict in method(system, start, tolerance):
        answer = None
        if reached is not point:
            point = reached
            history.append(point.cost)
            answer = callback and callback(Descent(point, history, verdict or RUNNING))
        if verdict:
            return Descent(point, history, verdict)
        if answer is True or answer is np.True_:
            return Descent(
                point, history, Verdict(False, f"the callback stopped the solve at iteration {len(history) - 1}")
            )
        if len(history) > max_iterations:
            break
    return Descent(point, history, out_of_iterations)
