"""Sim(3), the similarities p ↦ s R p + t.

Storage: (translation, quaternion, s) with s > 0. Tangent: (ρ, θ, log s). Matrix: [[s R, t], [0, 1]].
This file holds the linear part s R; the rest is `Affine`.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from hatvee.expr import Shape
from hatvee.groups import series
from hatvee.groups.affine import Affine
from hatvee.groups.group import BLOCKS, Factors
from hatvee.groups.manifold import Array, Rules
from hatvee.groups.parts import element_at
from hatvee.groups.rotation import Linear
from hatvee.groups.so3 import SO3


class ScaledRotation(Linear):
    """s R, stored as (quaternion, s), with the tangent (θ, σ) for σ = log s."""

    __slots__ = ()
    dof, param_size, matrix_size, point_size = 4, 5, 3, 3
    _jacobian_blocks = BLOCKS - {"log"}

    def _compose(self, other: Self) -> Self:
        R, s = self._parts()
        S, t = other._parts()
        return self._build(R @ S, s * t)

    def _inverse(self) -> Self:
        R, s = self._parts()
        return self._build(R.inverse(), 1 / s)

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        return cls._build(SO3.exp(tau[:3]), _positive(np.exp(tau[3:])))

    def _log(self) -> Array:
        R, s = self._parts()
        return np.hstack([R.log(), np.log(s)])

    def _apply(self, point: Array) -> Array:
        R, s = self._parts()
        return s * R.apply(point)

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        return SO3.hat(tau[:3]) + tau[3] * np.eye(3)

    def _matrix(self) -> Array:
        R, s = self._parts()
        return s * R.as_matrix()

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        return cls._fitted(SO3.from_matrix(_unscaled(matrix)), matrix)

    @classmethod
    def _project(cls, matrix: Array) -> Self:
        return cls._fitted(SO3.from_matrix(matrix, project=True), matrix)

    @classmethod
    def _fitted(cls, R: SO3, matrix: Array) -> Self:
        return cls._build(R, _positive(np.sum(R.as_matrix() * matrix)[None] / 3))

    @classmethod
    def _matrix_rules(cls, matrix: Array) -> Rules:
        return {f"apart from the scale, {rule}": holds for rule, holds in SO3._matrix_rules(_unscaled(matrix)).items()}

    def _adjoint(self) -> Array:
        return _with_scale(self._parts()[0].adjoint())

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        return _with_scale(SO3.jl(tau[:3]))

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        return _with_scale(SO3.jl_inv(tau[:3]))

    @classmethod
    def _integral(cls, tau: Array, v: Array) -> Array:
        """V = a I + b θ^ + c θ^²"""
        theta = tau[:3]
        a, b, c = series.spiral(tau[3], theta @ theta)
        return SO3._quadratic(theta, a, b, c, v)

    @classmethod
    def _integral_inverse(cls, tau: Array, v: Array) -> Array:
        """V has the eigenvalue a on the axis and u ± iθb in the plane, with u = a - θ²c. Invert those."""
        theta = tau[:3]
        x = theta @ theta
        a, b, c = series.spiral(tau[3], x)
        u = a - x * c
        modulus = u * u + x * b * b
        return SO3._quadratic(theta, 1 / a, -b / modulus, (b * b - u * c) / (a * modulus), v)

    @classmethod
    def _identity(cls) -> np.ndarray:
        return np.append(SO3._identity(), 1.0)

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        return cls._build(SO3._random(shape, rng), np.exp(rng.standard_normal((*shape, 1))))

    @classmethod
    def _from_params(cls, params: Array) -> Self:
        return cls._build(SO3.from_params(params[:4]), params[4:])

    @classmethod
    def _params_rules(cls, params: Array) -> Rules:
        return SO3._params_rules(params[:4]) | {"the scale must be positive": params[4] > 0}

    @classmethod
    def _tangent_factors(cls) -> Factors:
        return super()._tangent_factors() | SO3._tangent_factors()

    def _parts(self) -> tuple[SO3, Array]:
        return SO3._of(self.params[..., :4]), self.params[..., 4:]

    @classmethod
    def _build(cls, R: SO3, s: Array) -> Self:
        return cls._of(np.concatenate([R.params, s], axis=-1))


def _positive(scale: Array) -> Array:
    """A scale that has vanished becomes NaN, which constructors refuse."""
    return np.where(scale > 0, scale, np.nan)


def _unscaled(matrix: Array) -> Array:
    return matrix * (3**0.5 / np.linalg.norm(matrix))


def _with_scale(block: Array) -> Array:
    """Scale commutes with everything."""
    return np.block([[block, np.zeros((3, 1))], [np.zeros(3), 1.0]])


class Sim3(Affine[ScaledRotation]):
    """Similarities: a scale, a rotation, then a translation.

    >>> Sim3.from_parts(scale=2.0, translation=[1, 0, 0]).apply([1, 1, 1])
    array([3., 2., 2.])
    """

    __slots__ = ()
    _linear_group = ScaledRotation

    rotation: SO3 = element_at(3, SO3)
    """The rotations."""

    @classmethod
    def from_parts(cls, rotation: SO3 | None = None, translation: Array = None, scale: Array = None) -> Self:
        """The similarities with these parts, which broadcast. A part left out is the identity's.

        >>> Sim3.from_parts(scale=[1, 2, 3]).shape
        (3,)
        """
        return cls._assemble(translation, cls._as_part("rotation", rotation, SO3), scale)

    @classmethod
    def _part_shapes(cls) -> list[Shape]:
        return [(3,), (SO3.param_size,), ()]

    @property
    def scale(self) -> Array:
        """The scales, in the batch's shape."""
        return self.params[..., -1]
