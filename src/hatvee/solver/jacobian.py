"""Products with the Jacobian itself, which show what H = JᵀJ cannot. The rows are computed anew, a run at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hatvee.solver.interfaces import LinearModel, Step
from hatvee.solver.krylov import dot
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.system import Point, System

CLEAR = 1e-3  # a sum above this fraction of its terms' sizes is more than their rounding
SINGULAR = 1e-14  # a singular value below this fraction of the largest is rounding


class Section(NamedTuple):
    """The linear model along a direction v."""

    clear_slope: float  # -rᵀJv, over the residuals that v clearly changes
    curvature: float  # ‖Jv‖²


def section(system: System, point: Point, direction: np.ndarray) -> Section:
    """This keeps the weak terms that rounding erases from H."""
    v = np.ascontiguousarray(direction[:, None])
    sizes = abs(v)
    clear_slope = 0.0
    curvature = 0.0
    for rows in _weighted_rows(system, point):
        change = rows.times(v)
        clear = abs(change) > CLEAR * rows.absolute.times(sizes)
        clear_slope -= dot(rows.r, change * clear)
        curvature += dot(change, change)
    return Section(clear_slope, curvature)


def step_by_qr(system: System, model: LinearModel, movable: np.ndarray) -> Step:
    """The Gauss-Newton step of a small problem, without squaring the condition number."""
    size = len(model.diagonal)
    moving = movable & (model.diagonal > 0)
    scaling = np.diag(moving / np.sqrt(np.where(moving, model.diagonal, 1.0)))
    triangle = np.zeros((0, size + 1))  # the R of [J r] = QR, for the rows so far
    for rows in _weighted_rows(system, model.point):
        augmented = np.concatenate([rows.times(scaling), rows.r[:, :, None]], axis=-1).reshape(-1, size + 1)
        triangle = np.linalg.qr(np.vstack([triangle, augmented]))[1]
    R = triangle[:, :size]
    scaled_step = np.linalg.lstsq(R, -triangle[:, size], rcond=SINGULAR)[0]
    change = R @ scaled_step
    decrease = dot(change, change)
    return Step(scaling @ scaled_step, decrease, decrease)


def gradient(system: System, point: Point) -> np.ndarray:
    """g, with no work on H."""
    total = np.zeros((len(system.space.fixed), 1))
    for rows in _weighted_rows(system, point):
        rows.transpose_times(rows.r[:, :, None], total)
    return total[:, 0]


def bending_force(system: System, point: Point, delta: np.ndarray) -> np.ndarray:
    """-Jᵀe for the part e = r(x ⊕ δ) - r - Jδ of the residuals that the linear model misses."""
    moved = point._replace(values=system.space.plus(point.values, delta))  # with the same weights
    total = np.zeros((len(delta), 1))
    for here, there in zip(_weighted_rows(system, point), _weighted_rows(system, moved), strict=True):
        missed = (there.r - here.r)[:, :, None] - here.times(delta[:, None])
        here.transpose_times(missed, total)
    return -total[:, 0]


def _weighted_rows(system: System, point: Point) -> Iterator[LinearRows]:
    for rows, weights in zip(system.rows, point.weights, strict=True):
        for part, some in rows.parts():
            yield system.linear_rows(some, point.values, None if weights is None else weights[part]).weighted()
