"""Where the laws are tried. The hard points are chosen: 0, a tiny angle, a half turn, a full turn, a norm of 30."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatvee.calculus import Vector, jit
from hatvee.expr import Shape
from hatvee.groups import Array, Group
from hatvee.testing import oracles

_ANY_ANGLES = np.array([1.3, 0, 1e-9, np.pi, np.pi - 1e-9, 2 * np.pi - 1e-6, 7.5, np.inf])  # inf: norm 30
_PRINCIPAL_ANGLES = np.array([2, 0, 1e-9, 1e-4, 1e-2, 0.3, 1, np.pi - 1e-3])


@dataclass(frozen=True)
class Sample:
    """What a law works on, all in one batch shape and in the array library under test."""

    G: Any
    tau: Array  # a tangent at a hard point
    principal: Array  # a tangent whose angle is under π
    a: Array  # random tangents
    b: Array
    c: Array
    X: Any  # Exp(tau)
    Y: Any  # random elements
    Z: Any
    identity: Any
    point: Array
    convert: Callable[[np.ndarray], Array]


def samples(G: Any, shape: Shape, convert: Callable[[np.ndarray], Array], seed: int) -> Iterator[Sample]:
    """As many batches of this shape as it takes to meet every hard point."""
    rng = np.random.default_rng(seed)
    size = math.prod(shape)
    is_group = issubclass(G, Group)

    def element(X: Any) -> Any:
        return G._of(convert(np.array(X.params)))  # unchecked, so that a law gets to report a NaN

    for start in range(0, len(_ANY_ANGLES) if size else 1, size or 1):
        which = (start + np.arange(size).reshape(shape)) % len(_ANY_ANGLES)
        direction, turn = _directions(G, shape, rng)
        tau = direction * np.minimum(_ANY_ANGLES[which] / turn, 30)[..., None]
        principal = direction * (_PRINCIPAL_ANGLES[which] / turn)[..., None]
        origin = G.identity(shape) if is_group else G.random(shape, rng)
        a, b, c = map(convert, rng.standard_normal((3, *shape, G.dof)))
        X, Y, Z = map(element, (_plus(origin, tau), G.random(shape, rng), G.random(shape, rng)))
        point = convert(rng.standard_normal((*shape, getattr(G, "point_size", 0))))
        yield Sample(G, convert(tau), convert(principal), a, b, c, X, Y, Z, element(origin), point, convert)


@jit
def _plus(X: Any, tau: Vector) -> Any:
    """Traced, and so unchecked."""
    return X + tau


def _directions(G: Any, shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Unit tangents, and the angle that each turns by, or 1 where nothing turns."""
    units = rng.standard_normal((math.prod(shape), 32, G.dof))
    units /= np.linalg.norm(units, axis=-1, keepdims=True)
    if not issubclass(G, Group):
        return units[:, 0].reshape(*shape, G.dof), np.ones(shape)

    # Of 32 draws take one that turns well and grows little, since a scale of e³⁰ would leave no digits to compare.
    rates = np.linalg.eigvals(oracles.hat(G, units))
    growth = abs(rates.real).max(-1)
    turn = abs(rates.imag).max(-1)
    best = np.arange(len(units)), np.argmin(growth.round(1) + (turn < 0.3), axis=-1)
    return units[best].reshape(*shape, G.dof), np.where(turn[best] > 0.01, turn[best], 1).reshape(shape)
