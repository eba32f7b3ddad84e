"""Rⁿ, vectors under addition.

Storage and tangent: the vector itself. Matrix: [[I, t], [0, 1]].
"""

from __future__ import annotations

from typing import Self

import numpy as np

from hatvee.groups.group import Group
from hatvee.groups.manifold import Array, dimension, made_by


class Translation(Group):
    """The base of every Rn(n).

    >>> (hv.Rn(2).exp([1, 2]) @ hv.Rn(2).exp([3, 4])).log()
    array([4., 6.])
    """

    __slots__ = ()

    def _compose(self, other: Self) -> Self:
        return self._of(self.params + other.params)

    def _inverse(self) -> Self:
        return self._of(-self.params)

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        return cls._of(tau)

    def _log(self) -> Array:
        return self.params

    _log_near_identity = _log

    def _apply(self, point: Array) -> Array:
        return point + self.params

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        return np.column_stack([np.zeros((cls.dof + 1, cls.dof)), np.hstack([tau, 0.0])])

    @classmethod
    def _vee(cls, matrix: Array) -> Array:
        return matrix[:-1, -1]

    def _matrix(self) -> Array:
        return np.eye(self.matrix_size) + self.hat(self.params)

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        return cls._of(cls.vee(matrix))

    def _adjoint(self) -> Array:
        return np.eye(self.dof)

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        return np.eye(cls.dof)

    _jl_inv = _jl

    @classmethod
    def _identity(cls) -> np.ndarray:
        return np.zeros(cls.dof)


def Rn(n: int) -> type[Translation]:
    """The group of vectors of length n.

    >>> hv.Rn(3).dof
    3
    """
    n = dimension(n, 1, "Rn")
    sizes = {"dof": n, "param_size": n, "matrix_size": n + 1, "point_size": n}
    return made_by(("Rn", n), Translation, f"Rn({n})", sizes)
