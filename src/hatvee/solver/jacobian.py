"""Products with the Jacobian itself, which show what H = JᵀJ cannot. The rows are computed anew, a run at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from hatvee import threads
from hatvee.solver.interfaces import LinearModel, Step
from hatvee.solver.krylov import dot
from hatvee.solver.linear_rows import LARGE, LinearRows
from hatvee.solver.rows import Rows
from hatvee.solver.system import Point, System

RUNS_AT_ONCE = 16  # of rows, for threads to share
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
    moved = system.space.plus(point.values, delta)
    is_large = len(delta) >= LARGE

    def missed(rows: Rows, weights: np.ndarray | None) -> tuple[LinearRows, np.ndarray]:
        here = system.linear_rows(rows, point.values)
        there = rows.residuals(moved).whitened if is_large else rows.linearized(moved)[0]  # which is compiled already
        with np.errstate(all="ignore"):  # each thread has its own
            e = (there - here.r)[:, :, None] - here.times(delta[:, None])
            return here, e if weights is None else np.maximum(weights, 0.0)[:, None, None] * e

    total = np.zeros((len(delta), 1))
    for rows, weights in zip(system.rows, point.weights, strict=True):
        tasks = (partial(missed, some, None if weights is None else weights[part]) for part, some in rows.parts())
        for here, e in threads.in_order(tasks, most=1 if rows.runs_python else RUNS_AT_ONCE):
            here.transpose_times(e, total)
    return -total[:, 0]


def _weighted_rows(system: System, point: Point) -> Iterator[LinearRows]:
    for rows, weights in zip(system.rows, point.weights, strict=True):
        for part, some in rows.parts():
            yield system.linear_rows(some, point.values, None if weights is None else weights[part]).weighted()
