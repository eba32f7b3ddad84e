"""Look for a saddle in each part of a system of any size, as constraints that curve often make one.

Conjugate gradients solve with the true Hessian for a random force. Where that matrix is indefinite, they come upon a
direction that shows it. With H as the preconditioner, only the directions in which the two differ take any steps.
"""

from __future__ import annotations

import numpy as np

from hatvee.solver import jacobian
from hatvee.solver.choice import choose_linear_solver
from hatvee.solver.line_search import try_step
from hatvee.solver.space import Values
from hatvee.solver.system import System

MOST_STEPS = 100
SOLVED = 1e-10  # the squared residual, as a fraction of the first, that leaves no room for a saddle
MARGIN = 1e-3  # this fraction of H is added to the Hessian, so that its errors make no saddle
# Lengths, as fractions of the step that would double the cost by H:
DIFFERENCE = 1e-5  # for a difference of gradients
EXIT = 0.03  # to leave a saddle


def step_off_saddles(system: System, values: Values, tolerance: float) -> np.ndarray:
    """A short step along which the cost curves downward. It is zero in each part that has none, and on the bounds."""
    parts = system.partition
    point = system.evaluate(values)
    costs = abs(system.costs_by_part(point)[:-1])
    room = system.space.room(values)
    held = system.space.fixed | (room.lower == 0) | (room.upper == 0)
    step = np.zeros(len(held))
    solver = choose_linear_solver(system, tolerance)
    model = solver.linearize(point)
    if model is None or solver.solve(None, held) is None:
        return step

    residual = np.sqrt(model.diagonal) * _noise(parts.spread(np.arange(parts.count)))
    direction = solver.respond(residual)
    error = first_error = parts.total(residual * direction)
    running = (error > 0) & (costs > 0)
    for _ in range(MOST_STEPS):
        if not running.any():
            break
        direction = np.where(parts.spread(running), direction, 0.0)
        by_model = np.where(held, 0.0, solver.times(direction))
        stiffness = parts.total(direction * by_model)
        doubling = parts.spread(np.where(running & (stiffness > 0), np.sqrt(costs / stiffness), 1.0))
        nearby = try_step(system, point, DIFFERENCE * doubling * direction).point
        if nearby is None:
            break
        product = np.where(held, 0.0, jacobian.gradient(system, nearby) - model.gradient) / (DIFFERENCE * doubling)
        product += MARGIN * by_model
        curvature = parts.total(direction * product)
        step = np.where(parts.spread(running & (curvature < 0)), EXIT * doubling * direction, step)

        running &= curvature > 0
        residual = np.where(parts.spread(running), residual - parts.spread(error / curvature) * product, 0.0)
        preconditioned = solver.respond(residual)
        previous = error
        error = parts.total(residual * preconditioned)
        direction = preconditioned + parts.spread(error / previous) * direction
        running &= error > SOLVED * first_error
    return step


def _noise(part_of_coordinate: np.ndarray) -> np.ndarray:
    """A random number for each coordinate. Each part gets those that it would get alone."""
    order = part_of_coordinate.argsort(kind="stable")
    owners = part_of_coordinate[order]
    place_in_part = np.arange(len(order)) - owners.searchsorted(owners)
    noise = np.empty(len(order))
    noise[order] = np.random.default_rng(0).standard_normal(len(order))[place_in_part]
    return noise
