"""What the rotation groups of every dimension share."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from hatvee.errors import InputError, every, first_index
from hatvee.expr import Traced
from hatvee.expr.traced import broadcast
from hatvee.groups.group import ROUNDING, Group
from hatvee.groups.manifold import Array, array
from hatvee.groups.projection import nearest
from hatvee.groups.stacks import finite
from hatvee.runtime import libraries, namespace, step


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
    def _matrix_rules(cls, matrix: Array) -> dict[str, Any]:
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

        `a` and `b` have shape `(*batch, N, n)`, and `weights` has shape `(*batch, N)`. Where the vectors leave a
        choice, as a single pair does, the rotation is the smallest of the best.

        >>> SO3.align_vectors([[0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 0, 1]]).log().round(3) + 0
        array([0.   , 0.   , 1.571])
        """
        name, n = f"{cls.__name__}.align_vectors", cls.matrix_size
        a, b = (x[None] if x.ndim == 1 else x for x in (array(a, name), array(b, name)))
        if a.shape[-1:] != (n,) or a.shape[-2:] != b.shape[-2:] or not a.shape[-2]:
            raise InputError(
                f"{name} got shapes {a.shape} and {b.shape}; both must end in the same (N, {n}), with N > 0"
            )
        weights = None if weights is None else array(weights, name)
        given = {"a": a, "b": b} if weights is None else {"a": a, "b": b, "weights": weights}
        if weights is not None and (
            weights.shape[-1:] != a.shape[-2:-1] or (type(weights) is np.ndarray and (weights < 0).any())
        ):
            raise InputError(f"{name} got weights {weights!r:.80}; it needs {a.shape[-2]}, none of them negative")
        if a.ndim > 2 or b.ndim > 2:
            broadcast([a.shape[:-2], b.shape[:-2], () if weights is None else weights.shape[:-1]])
        for key, x in given.items():
            if type(x) is np.ndarray and not every(np.isfinite(x)):
                index = first_index(~np.isfinite(x))
                raise InputError(f"{name} got {x[index]} in {key} at index {index}; every number must be finite")
        arrays = list(given.values())
        a, b, *w = arrays if Traced in map(type, arrays) else libraries.alike(arrays)
        with libraries.full_precision(a):
            return cls.from_matrix((a.mT * w[0][..., None, :] if w else a.mT) @ b, project=True)


def _determinant(matrix: Array) -> Array:
    return namespace(matrix).linalg.det(finite(matrix))
