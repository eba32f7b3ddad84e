"""SE₂(3), poses in space with a velocity.

Storage: (position, quaternion, velocity). Tangent: (ρ, θ, ν). Matrix: [[R, v, t], [0, 1, 0], [0, 0, 1]].
The formulas are those of `Affine`.
"""

from __future__ import annotations

from typing import Self

from hatvee.groups.group import Factors
from hatvee.groups.manifold import Array
from hatvee.groups.parts import element_at, vector_at
from hatvee.groups.se3 import SE3, Spatial
from hatvee.groups.so3 import SO3


class SE23(Spatial):
    """Extended poses, the state of inertial navigation. They act on points as their poses do.

    >>> SE23.exp([0, 0, 0, 0, 0, 0, 1, 2, 3]).velocity
    array([1., 2., 3.])
    """

    __slots__ = ()
    _linear_group = SO3
    _vector_count = 2

    pose: SE3 = element_at(0, SE3)
    """The rotations and translations alone."""
    velocity: Array = vector_at(SE3.param_size, 3)
    """The velocities, in the same frame as the translations."""

    @classmethod
    def from_parts(cls, rotation: SO3 | None = None, translation: Array = None, velocity: Array = None) -> Self:
        """The states with these parts, which broadcast. A part left out is the identity's.

        >>> SE23.from_parts(velocity=[1, 0, 0]).translation
        array([0., 0., 0.])
        """
        return cls._assemble(translation, cls._as_part("rotation", rotation, SO3), velocity)

    @classmethod
    def _tangent_factors(cls) -> Factors:
        return super()._tangent_factors() | {(SE3, 0): 0}
