"""What the manifolds share that are stored as a vector of length 1: SO2, SO3 and the spheres."""

from __future__ import annotations

from functools import cache
from typing import ClassVar, Self

import numpy as np

from hatvee.expr import Shape
from hatvee.groups.manifold import Array, Manifold, Rules
from hatvee.runtime import Formula


class UnitVector(Manifold):
    """`params` has length 1."""

    __slots__ = ()

    _not_zero: ClassVar[str]
    """The rule that a zero vector breaks, in this manifold's words."""

    @classmethod
    def _from_params(cls, params: Array) -> Self:
        largest = np.max(abs(params))
        lift = np.where(largest < 1e-15, 2.0**60, 1.0)  # a subnormal number has no reciprocal
        extreme = (largest < 1e-15) | (largest > 1e15)  # its square would not fit
        params = params * lift * np.where(extreme, 1 / (largest * lift), 1.0)
        return cls._of(params * (1 / np.sqrt(params @ params)))

    @classmethod
    def _params_rules(cls, params: Array) -> Rules:
        return {cls._not_zero: np.any(params != 0)}

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        return cls.from_params(rng.standard_normal((*shape, cls.param_size)))

    @classmethod
    def _renormalised(cls, params: Array) -> Self:
        """The element for `params` that have length 1 but for rounding. This stops long products from drifting."""
        return cls._of(_newton(cls.param_size)(params))


@cache
def _newton(size: int) -> Formula:
    """One Newton step towards length 1. On the manifold it is the identity, and so is its derivative."""
    return Formula(lambda p: p * (1.5 - 0.5 * (p @ p)), (size,), pullback=lambda cotangent, y, p: (cotangent,))
