"""SO(2), rotations of the plane.

Storage: the unit complex number (cos θ, sin θ). Tangent: (θ,), with Log in (-π, π].
"""

from __future__ import annotations

from typing import Self

import numpy as np

from hatvee.expr import Shape, number
from hatvee.groups import series
from hatvee.groups.group import BLOCKS
from hatvee.groups.manifold import Array
from hatvee.groups.rotation import Rotation
from hatvee.groups.unit import UnitVector
from hatvee.runtime import Formula, finite_only


class SO2(UnitVector, Rotation):
    """Rotations of the plane.

    >>> (SO2.from_angle(0.2) @ SO2.from_angle(0.3)).log()
    array([0.5])
    """

    __slots__ = ()
    dof, param_size, matrix_size, point_size = 1, 2, 2, 2
    _not_zero = "(cos, sin) must not be zero"
    _jacobian_blocks = BLOCKS

    @classmethod
    def from_angle(cls, angle: Array) -> Self:
        """The rotations by these angles, in radians. The angles' shape is the batch shape.

        >>> SO2.from_angle([0.1, 0.2, 0.3]).shape
        (3,)
        """
        return cls._run.from_angle.make(angle)

    def as_angle(self) -> Array:
        """The angles, in (-π, π].

        >>> float(SO2.from_angle(-np.pi).as_angle())
        3.141592653589793
        """
        return self.log()[..., 0]

    def _compose(self, other: Self) -> Self:
        return self._renormalised(self.apply(other.params))

    def _inverse(self) -> Self:
        return self._of(self.params * [1, -1])

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        return cls._of(np.concatenate([np.cos(tau), np.sin(tau)]))

    def _log(self) -> Array:
        cos, sin = self.params
        angle = np.arctan2(sin, cos)
        return [angle + np.where(angle <= -np.pi, 2 * np.pi, 0.0)]

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        return [[0, -tau[0]], [tau[0], 0]]

    def _matrix(self) -> Array:
        cos, sin = self.params
        return [[cos, -sin], [sin, cos]]

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        return cls.from_params(number([matrix[0, 0] + matrix[1, 1], matrix[1, 0] - matrix[0, 1]]))

    def _adjoint(self) -> Array:
        return np.eye(1)

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        return np.eye(1)

    _jl_inv = _jl

    @classmethod
    def _integral(cls, theta: Array, v: Array) -> Array:
        """V = (sin θ/θ) I + ((1 - cos θ)/θ²) θ^"""
        x = theta @ theta
        return series.c1(x) * v + series.c2(x) * (cls.hat(theta) @ v)

    @classmethod
    def _integral_inverse(cls, theta: Array, v: Array) -> Array:
        """V⁻¹ = (θ/2) cot(θ/2) I - θ^/2"""
        x = theta @ theta
        return (1 - x * series.cot_term(x)) * v - (cls.hat(theta) @ v) / 2

    @classmethod
    def _identity(cls) -> np.ndarray:
        return np.array([1.0, 0.0])

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        return cls.from_angle(rng.uniform(-np.pi, np.pi, shape))

    @classmethod
    def _formulas(cls) -> dict[str, Formula]:
        from_angle = cls._formula("from_angle", lambda angle: cls.exp(angle[None]), (), rules=finite_only)
        return super()._formulas() | {"from_angle": from_angle}
