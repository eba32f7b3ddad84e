"""Elements of a manifold and plain vectors, treated alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hatvee.errors import InputError, require_finite
from hatvee.expr import Shape
from hatvee.groups import Array, Manifold, Side
from hatvee.groups.manifold import array

_MAX_ITERATIONS = 1000
_WHOLE = int, np.integer


def point(value: Any, name: str) -> Any:
    """A user's elements, a list of them, or vectors, checked. A number is a vector of length 1."""
    if type(value) is not np.ndarray:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Manifold):
            value = type(value[0]).stack(value)
        if isinstance(value, Manifold):
            require_finite(value.params, 1, name)
            return value
    vectors = array(value, name)
    vectors = vectors if vectors.ndim else vectors[None]
    if not vectors.shape[-1]:
        raise InputError(f"{name} has shape {vectors.shape}; a vector needs at least one number")
    require_finite(vectors, 1, name)
    return vectors


def numbers(x: Any) -> Array:
    return x.params if isinstance(x, Manifold) else x


def batch_axis(axis: Any, batch: Shape, name: str) -> int:
    """The axis to reduce, counted from the front."""
    if not isinstance(axis, _WHOLE) or not -len(batch) <= axis < len(batch) or not batch[axis]:
        hint = "" if batch else ", and an array's last axis is the vector"
        raise InputError(f"{name} have batch shape {batch}; there must be at least one along axis {axis}{hint}")
    return int(axis) % len(batch)


def require_numpy(values: Array, name: str) -> None:
    if type(values) is not np.ndarray:
        raise InputError(f"{name} got a {type(values).__name__}; it works on NumPy arrays only")


def like(x: Any, params: Array) -> Any:
    """The points of the same kind as x that have these numbers."""
    return x._of(params) if isinstance(x, Manifold) else params


def describe(x: Any) -> str:
    return type(x).__name__ if isinstance(x, Manifold) else f"vectors of length {x.shape[-1]}"


def dof(x: Any) -> int:
    return x.dof if isinstance(x, Manifold) else x.shape[-1]


def plus(x: Any, tau: Array, side: Side) -> Any:
    return x.plus(tau, side) if isinstance(x, Manifold) else x + tau


def minus(y: Any, x: Any, side: Side) -> Array:
    return y.minus(x, side) if isinstance(y, Manifold) else y - x


def advance(x: Any, delta: Array, before: Array, rounding: Array) -> tuple[Any, Array]:
    """x ⊕ δ and ‖δ‖², or 0 once what is left to go is `rounding`. `before` is the last step's size."""
    size = delta @ delta
    settled = size * size <= (16 * rounding) ** 2 * (before + size)  # as they shrink, the next size is size²/before
    return x + delta, np.where(settled, 0.0, size)


def settle(x: Any, step: Callable[[Any, Array], tuple[Any, Array]], failure: str) -> Any:
    """Repeat a step that ends in `advance`, until every element has settled."""
    size: Array = 0.0
    for _ in range(_MAX_ITERATIONS):
        x, size = step(x, size)
        if not (size.any() if size.ndim else size):
            return x
    raise InputError(f"{failure}; the iteration did not settle in {_MAX_ITERATIONS} steps")
