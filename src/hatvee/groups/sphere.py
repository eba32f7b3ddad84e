"""The sphere of unit vectors in Rⁿ: no group, but it has plus and minus along great circles.

Storage: the vector. Tangent: n - 1 coordinates in an orthonormal basis at that vector. Both sides mean the same.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from hatvee.groups import series
from hatvee.groups.manifold import Array, Side, dimension, made_by
from hatvee.groups.unit import UnitVector

_SEAM = -0.77  # no basis is continuous on the whole sphere: this one jumps at a latitude with no round vectors


class Direction(UnitVector):
    """The base of every Sphere(n).

    >>> up = hv.Sphere(3).from_vector([0, 0, 9.81])
    >>> (up + [np.pi / 2, 0]).as_vector().round(3)
    array([1., 0., 0.])
    """

    __slots__ = ()
    _not_zero = "a zero vector has no direction"

    @classmethod
    def from_vector(cls, vector: Array) -> Self:
        """The directions of these vectors.

        >>> hv.Sphere(2).from_vector([3, 4]).as_vector()
        array([0.6, 0.8])
        """
        return cls.from_params(vector)

    def as_vector(self) -> Array:
        """The unit vectors.

        >>> hv.Sphere(3).random(5).as_vector().shape
        (5, 3)
        """
        return self.params

    def _plus(self, tau: Array, side: Side) -> Self:
        """x cos θ + B τ sin θ/θ"""
        x = tau @ tau
        moved = series.c0(x) * self.params + series.c1(x) * self._reflect(np.hstack([tau, 0.0]))
        return self._renormalised(moved)

    def _minus(self, other: Self, side: Side) -> Array:
        """Bᵀ y θ/sin θ. At the antipode every direction is as short, and the first is taken."""
        v = other._reflect(self.params)[:-1]
        cosine = other.params @ self.params
        near = cosine > 0
        antipode = (v @ v < 1e-36) & (cosine <= 0)
        sine = np.sqrt(np.where(near | antipode, 1.0, v @ v))
        ratio = np.where(near, series.angle_over_sine(v @ v, cosine), np.arctan2(sine, cosine) / sine)
        return np.where(antipode, np.pi * np.eye(1, self.dof)[0], ratio * v)

    def _reflect(self, v: Array) -> Array:
        """The reflection that swaps this vector with a pole. Its first n - 1 columns are the basis B."""
        x = self.params
        sign = np.where(x[-1] < _SEAM, -1.0, 1.0)
        u = np.hstack([x[:-1], x[-1] + sign])
        return v - u * ((u @ v) / (1 + sign * x[-1]))


def Sphere(n: int) -> type[Direction]:
    """The manifold of unit vectors of length n, which has n - 1 degrees of freedom.

    >>> hv.Sphere(3).dof
    2
    """
    n = dimension(n, 2, "Sphere")
    return made_by(("Sphere", n), Direction, f"Sphere({n})", {"dof": n - 1, "param_size": n})
