"""Closed forms for SO(4), where every rotation is x ↦ l x r̄ for two unit quaternions, up to a common sign.

Storage and tangent are those of SO(n). With τ^ = [[w^, u], [-uᵀ, 0]], l and r are SO3's Exp(w + u) and Exp(w - u).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import numpy as np

from hatvee.expr import constant
from hatvee.groups.manifold import Array
from hatvee.groups.so3 import SO3
from hatvee.groups.son.matrices import MatrixRotation
from hatvee.groups.sphere import Sphere

_U = np.array([[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [1.0, 0.0, 0.0]])  # u from the first three coordinates
_SPLIT = np.block([[_U, np.eye(3)], [-_U, np.eye(3)]])  # τ to (w + u, w - u); its inverse is half its transpose


class Rotation4(MatrixRotation):
    """Rotations in four dimensions.

    >>> hv.SO(4).exp([0, 0, 0, 0, 0, np.pi / 2]).apply([1, 0, 0, 1]).round(3) + 0
    array([0., 1., 0., 1.])
    """

    __slots__ = ()

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        left, right = (SO3.exp(half).params for half in (_SPLIT @ tau).reshape(2, 3))
        return cls._of(_product(left, right).ravel())

    def _log(self) -> Array:
        """R is bilinear in l and r, so it gives l rᵀ, whose longest row is ±r."""
        units = constant(np.eye(4))
        outer = np.stack([[np.sum(_product(a, b) * self._matrix()) / 4 for b in units] for a in units])
        right = outer[3]
        for row in outer[:3]:
            right = np.where(row @ row > right @ right, row, right)
        right = right * (1 / np.sqrt(right @ right))
        left = outer @ right
        # With half angles α and β, R turns by α ± β. This has the sign of sin(α + β), and is not 0 at the identity.
        short = left[3] * (1 + np.linalg.norm(right[:3])) + right[3] * (1 + np.linalg.norm(left[:3])) >= 0
        on_sphere = Sphere(4)._of  # unlike SO3's Log, its minus tells q from -q
        return np.hstack([on_sphere(np.where(short, q, -q)) - on_sphere(units[3]) for q in (left, right)]) @ _SPLIT

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        return _on_both(SO3.jl, tau)

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        return _on_both(SO3.jl_inv, tau)


def _product(left: Array, right: Array) -> Array:
    """The matrix of x ↦ l x r̄."""

    def side(q: Array, sign: int) -> Array:
        return np.block([[SO3.hat(q[:3]), sign * q[:3, None]], [-sign * q[:3], 0.0]]) + q[3] * np.eye(4)

    return side(left, 1) @ side(right, -1)


def _on_both(jacobian: Callable[[Array], Array], tau: Array) -> Array:
    left, right = (jacobian(half) for half in (_SPLIT @ tau).reshape(2, 3))
    return _SPLIT.T @ np.block([[left, np.zeros((3, 3))], [np.zeros((3, 3)), right]]) @ _SPLIT / 2
