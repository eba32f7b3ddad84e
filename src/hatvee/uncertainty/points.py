"""Elements of a manifold and plain vectors, treated alike."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from hatvee.errors import InputError, require_finite
from hatvee.expr import Shape
from hatvee.groups import Array, Manifold, Side
from hatvee.groups.manifold import array, whole_number

Points: TypeAlias = Manifold | Array  # elements, or vectors along the last axis


def point(value: Any, name: str) -> Points:
    """A user's elements, a list of them, or vectors, checked. A number is a vector of length 1."""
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


def numbers(x: Points) -> Array:
    """The `params` of elements, or the vectors themselves."""
    return x.params if isinstance(x, Manifold) else x


def batch_axis(axis: object, batch: Shape, name: str) -> int:
    """The axis to reduce, counted from the front."""
    index = whole_number(axis)
    if index is None or not -len(batch) <= index < len(batch) or not batch[index]:
        hint = "" if batch else ", and an array's last axis is the vector"
        raise InputError(f"{name} have batch shape {batch}; there must be at least one along axis {axis}{hint}")
    return index % len(batch)


def require_numpy(values: Array, name: str) -> None:
    if type(values) is not np.ndarray:
        raise InputError(f"{name} got a {type(values).__name__}; it works on NumPy arrays only")


def like(x: Points, params: Array) -> Points:
    """The points of the same kind as x that have these numbers."""
    return x._of(params) if isinstance(x, Manifold) else params


def describe(x: Points) -> str:
    return type(x).__name__ if isinstance(x, Manifold) else f"vectors of length {x.shape[-1]}"


def dof(x: Points) -> int:
    return x.dof if isinstance(x, Manifold) else x.shape[-1]


def plus(x: Points, tau: Array, side: Side) -> Points:
    return x.plus(tau, side) if isinstance(x, Manifold) else x + tau


def minus(y: Points, x: Points, side: Side) -> Array:
    return y.minus(x, side) if isinstance(y, Manifold) else y - x
