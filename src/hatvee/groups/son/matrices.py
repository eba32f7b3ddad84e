"""SO(n), rotations in any dimension.

Storage: the matrix, row by row. Tangent: see `layout`. It ends in the tangent of SO(n - 1), and its order is GTSAM's.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, Self

import numpy as np

from hatvee import memory
from hatvee.errors import LimitError
from hatvee.expr import MAX_NUMBERS, Shape, Traced, rows
from hatvee.groups.group import ROUNDING, Group
from hatvee.groups.manifold import Array, Rules, Side, array, is_right
from hatvee.groups.rotation import Rotation
from hatvee.groups.son import layout, skew
from hatvee.groups.son.exponential import exp_single
from hatvee.groups.son.planes import SQUARING_LIMIT
from hatvee.groups.stacks import identity_like, transposed
from hatvee.runtime import Formula
from hatvee.runtime.conversion import FLOAT64

_MAX_GAP = 0.5  # of ‖RᵀR - I‖; above SO(100), small entries alone do not keep a matrix near the group
_TEMPORARIES = 8  # arrays as large as the generators, while a Jacobian is made


class Sizeable(Group):
    """A group that may be large. It makes no large array that it can avoid, and refuses one that cannot fit."""

    __slots__ = ()

    def apply(self, points: Array) -> Array:
        """The action on points of shape `(*batch, n)`.

        >>> hv.SO(5).random().apply(np.ones((100, 5))).shape
        (100, 5)
        """
        n = self.point_size
        points = array(points, f"{type(self).__name__}.apply")
        if type(self._data) is not Traced or self.shape or points.ndim < 2 or points.shape[-1] != n:
            return super().apply(points)
        M = self.as_matrix()  # as one product, so that the gradient holds no matrix for each point
        return points @ M[:n, :n].T + M[:n, n] if n < len(M) else points @ M.T

    @classmethod
    def generators(cls) -> Array:
        cls._require_square("generators")
        return super().generators()

    @classmethod
    def _formula(cls, name: str, hook: skew.Function, *kinds: Any, **options: Any) -> Formula:
        def guarded(*args: Any) -> Any:
            cls._require_square(name)
            return hook(*args)

        square = name in ("adjoint", "ad", "jl", "jl_inv", "jr", "jr_inv")
        return super()._formula(name, guarded if square else hook, *kinds, **options)

    @classmethod
    def _require_square(cls, name: str) -> None:
        numbers = cls.dof * cls.matrix_size**2
        what = f"{cls.__name__}.{name}"
        if numbers > MAX_NUMBERS:
            raise LimitError(f"{what} works on {numbers:,} numbers at once; the limit is {MAX_NUMBERS:,}")
        memory.require(8 * _TEMPORARIES * numbers, what)


class MatrixRotation(Sizeable, Rotation):
    """The base of every SO(n) above SO(3), which is stored as its matrix.

    >>> R = hv.SO(5).random(rng=0)
    >>> R.as_matrix().shape, R.log().shape
    ((5, 5), (10,))
    """

    __slots__ = ()

    def _compose(self, other: Self) -> Self:
        return self._of(_renormalised(self.matrix_size)(self._matrix() @ other._matrix()).ravel())

    def _inverse(self) -> Self:
        return self._of(self._matrix().T.ravel())

    def _apply(self, point: Array) -> Array:
        return self._matrix() @ point

    @classmethod
    def _exp_near_zero(cls, tau: Array) -> Self:
        return cls._of(cls._identity() + cls.hat(tau).ravel())

    def _log_near_identity(self) -> Array:
        return self.vee(skew.part(self._matrix()))

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        found = layout.layout(cls.matrix_size)
        signs = found.entry_signs
        places = np.where(
            signs, found.entry_coordinates + cls.dof * (signs < 0), 2 * cls.dof + np.arange(cls.matrix_size)
        )
        return np.hstack([tau, -tau, np.zeros(cls.matrix_size)])[places]

    @classmethod
    def _vee(cls, matrix: Array) -> Array:
        found = layout.layout(cls.matrix_size)
        entries = matrix.ravel()
        return (entries[found.below] - entries[found.above]) * (found.signs / 2)

    @classmethod
    def _integral(cls, theta: Array, v: Array) -> Array:
        return skew.integral(cls.hat(theta), v)

    @classmethod
    def _integral_inverse(cls, theta: Array, v: Array) -> Array:
        return skew.integral_inverse(cls.hat(theta), v)

    def _log_matrix(self) -> Array:
        """(Log R)^"""
        return self.hat(self.log())

    # Matrices

    def _matrix(self) -> Array:
        return self.params.reshape(self.matrix_size, self.matrix_size)

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        """Newton's steps to the nearest rotation, enough for the largest ‖RᵀR - I‖ that the rules let through."""
        gap = min(cls.matrix_size * ROUNDING, _MAX_GAP)
        while gap > 1e-17:
            matrix = newton_step(matrix)
            gap = gap**2 * (3 + gap) / 4
        return cls._of(matrix.ravel())

    @classmethod
    def _matrix_rules(cls, matrix: Array) -> Rules:
        gap = np.linalg.norm(matrix.T @ matrix - np.eye(cls.matrix_size))
        rule = f"a rotation has ‖RᵀR - I‖ ≤ {_MAX_GAP:g} (project=True takes the nearest one)"
        return super()._matrix_rules(matrix) | {rule: gap <= _MAX_GAP}

    @classmethod
    def _from_params(cls, params: Array) -> Self:
        return cls.from_matrix(cls._of(params)._matrix())

    @classmethod
    def _params_rules(cls, params: Array) -> Rules:
        return cls._matrix_rules(cls._of(params)._matrix())

    @classmethod
    def _identity(cls) -> np.ndarray:
        return np.eye(cls.matrix_size).ravel()

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        """Q of a normal matrix is uniform on O(n) once R's diagonal is positive. One column then sets det Q = 1."""
        n = cls.matrix_size
        memory.require(4 * 8 * math.prod(shape) * n * n, f"{cls.__name__}.random({shape})")
        Q, R = np.linalg.qr(rng.standard_normal((*shape, n, n)))
        Q *= np.copysign(1, np.diagonal(R, 0, -2, -1))[..., None, :]
        Q[..., 0] *= np.sign(np.linalg.det(Q))[..., None]
        return cls._of(Q.reshape(*shape, n * n))


class RotationN(MatrixRotation):
    """Rotations in five or more dimensions, where Exp and Log are whole-array work.

    >>> hv.SO(10).identity().log().shape
    (45,)
    """

    __slots__ = ()

    @classmethod
    def exp(cls, tau: Array) -> Self:
        """Exp(τ), the matrix exponential of τ^.

        >>> hv.SO(5).exp(np.arange(10) / 10).log().round(3) + 0
        array([0. , 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
        """
        if _is_single(tau) and len(tau) == cls.dof and (norm := math.sqrt(np.vdot(tau, tau))) < SQUARING_LIMIT:
            n = cls.matrix_size
            return cls._of(exp_single(layout.hat(tau, n), norm, cls._one()._matrix()).ravel())
        return super().exp(tau)

    def plus(self, tau: Array, side: Side = "right") -> Self:
        """X Exp(τ), or on the left Exp(τ) X.

        >>> hv.SO(5).identity().plus(np.zeros(10)).shape
        ()
        """
        if not (_is_single(self.params) and _is_single(tau)):
            return super().plus(tau, side)
        X, Y = (self, self.exp(tau)) if is_right(side) else (self.exp(tau), self)
        return self._of(newton_step(X._matrix().dot(Y._matrix())).ravel())

    def __add__(self, tau: Array) -> Self:
        return self.plus(tau)

    def as_matrix(self) -> Array:
        """The matrices of the elements.

        >>> hv.SO(6).identity(10).as_matrix().shape
        (10, 6, 6)
        """
        if type(self._data) is Traced:
            return super().as_matrix()
        n = self.matrix_size
        return 1.0 * self.params.reshape(*self.shape, n, n)  # a copy, in any library

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        return cls._of(skew.exp(cls.hat(tau)).ravel())

    def _log(self) -> Array:
        return self.vee(self._log_matrix())

    def _log_matrix(self) -> Array:
        return skew.log(self._matrix())

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        return cls._columns(skew.jl, tau)

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        return cls._columns(skew.jl_inv, tau)

    @classmethod
    def _columns(cls, operator: skew.Function, tau: Array) -> Array:
        """The matrix of an operator on skew matrices, from what it makes of each generator."""
        return rows(lambda unit: [cls.vee(operator(cls.hat(tau), cls.hat(unit)))], (cls.dof,))[0].T


def _is_single(x: Array) -> bool:
    """Whether this is one NumPy vector in float64. Walking a graph for it would double the time of `minimize`."""
    return type(x) is np.ndarray and x.ndim == 1 and x.dtype is FLOAT64


def newton_step(R: Array) -> Array:
    """One step towards RᵀR = I, which squares the error."""
    I = np.eye(R.shape[-1]) if isinstance(R, Traced | np.ndarray) else identity_like(R)
    return R + R @ (I - transposed(R) @ R) / 2


@cache
def _renormalised(n: int) -> Formula:
    """One Newton step towards RᵀR = I, which stops long products from drifting. On the group it is the identity."""
    return Formula(newton_step, (n, n), pullback=lambda cotangent, y, R: (cotangent,))
