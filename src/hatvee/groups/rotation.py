"""What the rotation groups of every dimension share."""

from __future__ import annotations

from typing import Self

import numpy as np

from hatvee.groups.alignment import correlation
from hatvee.groups.group import ROUNDING, Group
from hatvee.groups.manifold import Array, Rules
from hatvee.groups.projection import nearest
from hatvee.groups.stacks import finite
from hatvee.runtime import namespace, step


class Linear(Group):
    """A group of linear maps, from which `Affine` builds the group that adds translations."""

    __slots__ = ()

    @classmethod
    def _integral(cls, theta: Array, v: Array) -> Array:
        """V(θ) v, where V(θ) = ∫₀¹ exp(s θ^) ds."""
        raise NotImplementedError

    @classmethod
    def _integral_inverse(cls, theta: Array, v: Array) -> Array:
        """V(θ)⁻¹ v."""
        raise NotImplementedError

    def _unwind(self, t: Array) -> Array:
        """V(Log L)⁻¹ t."""
        return self._integral_inverse(self.log(), t)


class Rotation(Linear):
    """The base of SO2, SO3 and SO(n)."""

    __slots__ = ()

    @classmethod
    def _matrix_rules(cls, matrix: Array) -> Rules:
        n = cls.matrix_size
        orthogonal = np.all(abs(matrix.T @ matrix - np.eye(n)) <= ROUNDING)
        determinant = np.linalg.det(matrix) if n <= 3 else step(_determinant, (), matrix)
        return {
            f"a rotation has RᵀR = I, to within {ROUNDING:g} (project=True takes the nearest one)": orthogonal,
            "a rotation has determinant 1, and this is a reflection": determinant > 0,
        }

    @classmethod
    def _project(cls, matrix: Array) -> Self:
        return cls.from_matrix(nearest(cls)(matrix))

    @classmethod
    def align_vectors(cls, a: Array, b: Array, weights: Array = None) -> Self:
        """The rotation R that minimises Σ wᵢ ‖aᵢ - R bᵢ‖², as in SciPy: it turns b onto a.

        `a` and `b` have shape `(*batch, N, n)`, and `weights` has shape `(*batch, N)`. One weight may be infinite:
        that pair is aligned exactly, and the others decide the turn about it. Where the vectors leave a choice, as a
        single pair does, the rotation is the smallest of the best.

        >>> SO3.align_vectors([[0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 0, 1]]).log().round(3) + 0
        array([0.   , 0.   , 1.571])
        """
        matrix = correlation(a, b, weights, cls.matrix_size, f"{cls.__name__}.align_vectors")
        return cls.from_matrix(matrix, project=True)


def _determinant(matrix: Array) -> Array:
    return namespace(matrix).linalg.det(finite(matrix))
