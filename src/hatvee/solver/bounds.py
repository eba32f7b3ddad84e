"""Lower and upper limits, of variables and of constraints.

What a step needs of them has no branches, so it serves arrays and traced values.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError, first_index, place
from hatvee.expr import Shape
from hatvee.groups import Array
from hatvee.solver.variables import Kind

LANDING = 0.01  # a distance from a bound, as a fraction of the step that the coordinate would take alone


class Box(NamedTuple):
    """Limits of one shape. They are ±∞ where there is none."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def unlimited(cls, shape: Shape) -> Box:
        return cls(np.full(shape, -np.inf), np.full(shape, np.inf))

    def clip(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def picked(self, rows: slice | np.ndarray) -> Box:
        return Box(self.lower[rows], self.upper[rows])

    def reshaped(self, *shape: int) -> Box:
        return Box(self.lower.reshape(shape), self.upper.reshape(shape))


def is_blocked(x: Array, lower: Array, upper: Array, gradient: Array) -> Array:
    """Whether x is on a bound, and the cost falls beyond it."""
    return ((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0))


def moved(x: Array, delta: Array, lower: Array, upper: Array) -> Array:
    """x + δ within the bounds. A step of the distance to a bound ends exactly on it, however the sum rounds."""
    inside = Box(lower, upper).clip(x + np.where(np.isnan(delta), 0.0, delta))
    return np.where(delta <= lower - x, lower, np.where(delta >= upper - x, upper, inside))


def caution(room: Box, gradient: Array, diagonal: Array) -> Array:
    """What a damped step adds to its shift: Coleman and Li's |g| over the distance to the bound ahead.

    A descent that leaps onto its bounds is more often trapped there. This one slows as it nears them, until
    it is so near that it may as well land.
    """
    distance = np.where(gradient > 0, -room.lower, room.upper)
    return np.where(distance * diagonal > LANDING * np.abs(gradient), np.abs(gradient) / distance, 0.0)


class Path:
    """The points start + t · direction, where each coordinate stops at the bound that lies ahead of it."""

    def __init__(self, start: Array, direction: Array, box: Box):
        self._start = start
        self._direction = direction
        self._box = box
        self._ahead = np.where(direction > 0, box.upper, box.lower)
        self._stops = np.where(direction != 0, (self._ahead - start) / direction, np.inf)
        self.first_stop = np.min(self._stops)  # the least t at which a coordinate stops

    def at(self, t: Array) -> Array:
        return np.where(self._stops <= t, self._ahead, self._box.clip(self._start + t * self._direction))


def read_bounds(name: str, kind: Kind, batch: Shape, lower: ArrayLike | None, upper: ArrayLike | None) -> Box:
    """The bounds of a batch of variables, (count, dof)."""
    if kind.plain is None:
        raise InputError(
            f"the variable {name!r} is {kind}, but only vectors and numbers have bounds; "
            "limit a function of it with Problem.constrain"
        )
    return read_box(f"the variable {name!r}", batch + kind.plain, lower, upper).reshaped(-1, kind.manifold.dof)


def read_box(owner: str, shape: Shape, lower: ArrayLike | None, upper: ArrayLike | None) -> Box:
    """The limits that a user gave for values of this shape."""
    box = Box(
        read_limit("lower", owner, shape, -np.inf if lower is None else lower, absent=-np.inf),
        read_limit("upper", owner, shape, np.inf if upper is None else upper, absent=np.inf),
    )
    crossed = box.lower > box.upper
    if crossed.any():
        index = first_index(crossed)
        raise InputError(
            f"{owner} has lower={box.lower[index]} and upper={box.upper[index]}{place(index)}; "
            "lower must not exceed upper"
        )
    return box


def read_limit(keyword: str, owner: str, shape: Shape, given: ArrayLike, absent: float | None = None) -> np.ndarray:
    """A private copy of this shape. Each number is finite, or else is `absent`, which stands for no limit."""
    what = f"`{keyword}` of {owner}"
    if getattr(given, "requires_grad", False):
        raise InputError(f"{what} is a tensor with a gradient; to learn a limit, pass it as data of a constraint")
    try:
        numbers = np.asarray(given).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{what} is {given!r:.80}; it must be plain numbers") from None
    try:
        limit = np.broadcast_to(numbers, shape)
    except ValueError:
        raise InputError(f"{what} has shape {numbers.shape}; it must broadcast to {shape}") from None
    wrong = ~np.isfinite(numbers) & (numbers != absent)
    if wrong.any():
        index = first_index(wrong)
        rule = "finite" if absent is None else f"finite or {absent}"
        raise InputError(f"{what} is {numbers[index]}{place(index)}; it must be {rule}")
    return limit
