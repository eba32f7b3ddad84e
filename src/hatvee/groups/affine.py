"""Groups of affine maps p ↦ L p + t, for L in any linear group: SE(n), Sim(3) and SE₂(3) are all written here.

Storage: the translation t, then L, then any further vectors, which L moves as it does t.
Tangent: likewise (ρ, θ, ...). Matrix: L, then a column for each vector with t last, above the identity.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from hatvee.expr import Shape, constant, derivative
from hatvee.groups.group import ROUNDING, Factors, Group
from hatvee.groups.manifold import Array, Rules, array
from hatvee.groups.parts import element_at, vector_at
from hatvee.groups.rotation import Linear, Rotation
from hatvee.runtime import Formula, finite_only

L = TypeVar("L", bound=Linear)
R = TypeVar("R", bound=Rotation)


class Affine(Group, Generic[L]):
    """The semidirect product of a linear group with `_vector_count` copies of the space that it acts on."""

    __slots__ = ()
    _linear_group: ClassVar[Any]
    _vector_count: ClassVar[int] = 1

    translation: Array
    """The translations t, read-only, of shape `(*batch, n)`."""

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "_linear_group"):
            linear = cls._linear_group
            n = linear.point_size
            cls.point_size = n
            cls.dof = linear.dof + cls._vector_count * n
            cls.param_size = linear.param_size + cls._vector_count * n
            cls.matrix_size = n + cls._vector_count
        if "_linear_group" in vars(cls):
            cls.translation = vector_at(0, n)
            cls._jacobian_blocks = cls._jacobian_blocks or linear._jacobian_blocks - {"log"}
        super().__init_subclass__()

    def _compose(self, other: Self) -> Self:
        """(L, t) (M, u) = (L M, t + L u)"""
        L, ts = self._parts()
        M, us = other._parts()
        return self._build(L @ M, [t + L.apply(u) for t, u in zip(ts, us, strict=True)])

    def _inverse(self) -> Self:
        L, ts = self._parts()
        return self._build(L.inverse(), [-L.inverse().apply(t) for t in ts])

    def _between(self, other: Self) -> Self:
        L, ts = self._parts()
        M, us = other._parts()
        return self._build(L.between(M), [L.inverse().apply(u - t) for t, u in zip(ts, us, strict=True)])

    def _apply(self, point: Array) -> Array:
        """By the matrix, which a Jacobian needs anyway, and which is often the same for many points."""
        L, ts = self._parts()
        return L.as_matrix() @ point + ts[0]

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        """Exp(ρ, θ) = (Exp θ, V(θ) ρ)"""
        linear = cls._linear_group
        theta, rhos = cls._split(tau)
        return cls._build(linear.exp(theta), [linear._integral(theta, rho) for rho in rhos])

    def _log(self) -> Array:
        L, ts = self._parts()
        return self._merge(L.log(), [L._unwind(t) for t in ts])

    @classmethod
    def _exp_near_zero(cls, tau: Array) -> Self:
        theta, rhos = cls._split(tau)
        return cls._build(cls._linear_group._exp_near_zero(theta), rhos)

    def _log_near_identity(self) -> Array:
        L, ts = self._parts()
        return self._merge(L._log_near_identity(), ts)

    # Matrices

    @classmethod
    def from_matrix(cls, matrix: Array, project: bool = False) -> Self:
        """As `Group.from_matrix`. The constant rows at the bottom may be left out, as in a 3 × 4 `[R t]`.

        >>> SE2.from_matrix([[1, 0, 5], [0, 1, 7]]).translation
        array([5., 7.])
        """
        if type(matrix) is not np.ndarray:
            matrix = array(matrix, f"{cls.__name__}.from_matrix")
        if matrix.shape[-2:] == (cls.point_size, cls.matrix_size):
            return cls._from_top_rows(bool(project)).make(matrix)
        return (cls._run.project if project else cls._run.from_matrix).make(matrix)

    @classmethod
    @cache
    def _from_top_rows(cls, project: bool) -> Formula:
        """The formula of `from_matrix` for the top rows alone, which are all that its hooks read."""
        n = cls.point_size

        def rules(top: Array) -> Rules:
            return cls._linear_group._matrix_rules(top[:, :n])

        shape = (n, cls.matrix_size)
        if project:
            return cls._formula("from_matrix", cls._project, shape, rules=finite_only)
        return cls._formula("from_matrix", cls._from_matrix, shape, rules=rules)

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        theta, rhos = cls._split(tau)
        return cls._bordered(cls._linear_group.hat(theta), rhos, corner=0)

    @classmethod
    def _vee(cls, matrix: Array) -> Array:
        block, columns = cls._unbordered(matrix)
        return cls._merge(cls._linear_group.vee(block), columns)

    def _matrix(self) -> Array:
        L, ts = self._parts()
        return self._bordered(L.as_matrix(), ts, corner=1)

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        block, columns = cls._unbordered(matrix)
        return cls._build(cls._linear_group.from_matrix(block), columns)

    @classmethod
    def _project(cls, matrix: Array) -> Self:
        block, columns = cls._unbordered(matrix)
        return cls._build(cls._linear_group.from_matrix(block, project=True), columns)

    @classmethod
    def _matrix_rules(cls, matrix: Array) -> Rules:
        n = cls.point_size
        bottom = np.eye(cls.matrix_size, dtype=int)[n:]
        rule = f"it must end in the rows {bottom.tolist()} (is it transposed?)"
        return {rule: np.all(abs(matrix[n:] - bottom) <= ROUNDING)} | cls._linear_group._matrix_rules(matrix[:n, :n])

    # Ad, Jl and its inverse are block triangular: each vector's rows hold a diagonal block and a coupling to θ.

    def _adjoint(self) -> Array:
        """[[L, C(t) Ad_L], [0, Ad_L]]"""
        L, ts = self._parts()
        return self._triangular(L.as_matrix(), [self._lever(t) @ L.adjoint() for t in ts], L.adjoint())

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        """[[V, Q], [0, Jl(θ)]]"""
        linear = cls._linear_group
        theta, rhos = cls._split(tau)
        V = derivative(lambda v: linear._integral(theta, v), rhos[0])
        return cls._triangular(V, [cls._coupling(theta, rho) for rho in rhos], linear.jl(theta))

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        """[[V⁻¹, -V⁻¹ Q Jl(θ)⁻¹], [0, Jl(θ)⁻¹]]"""
        linear = cls._linear_group
        theta, rhos = cls._split(tau)
        V_inv = derivative(lambda v: linear._integral_inverse(theta, v), rhos[0])
        J_inv = linear.jl_inv(theta)
        return cls._triangular(V_inv, [-V_inv @ cls._coupling(theta, rho) @ J_inv for rho in rhos], J_inv)

    @classmethod
    def _coupling(cls, theta: Array, rho: Array) -> Array:
        """Q = ∂t/∂θ + C(t) Jl(θ), where t = V(θ) ρ."""
        linear = cls._linear_group
        slope = derivative(lambda theta: linear._integral(theta, rho), theta)
        return slope + cls._lever(linear._integral(theta, rho)) @ linear.jl(theta)

    @classmethod
    def _lever(cls, t: Array) -> Array:
        """C(t), with C(t) θ = -θ^ t. For rotations of space it is t^."""
        linear = cls._linear_group
        return -(linear.hat(constant(np.eye(linear.dof))) @ t).T

    @classmethod
    def _triangular(cls, diagonal: Array, couplings: Sequence[Array], corner: Array) -> Array:
        """The matrix with `diagonal` and a coupling in the rows of each vector, and `corner` in those of θ."""
        n = cls.point_size
        count = cls._vector_count
        rows = [
            cls._merge(coupling, [diagonal if j == i else np.zeros((n, n)) for j in range(count)]).T
            for i, coupling in enumerate(couplings)
        ]
        return cls._merge(cls._merge(corner, [np.zeros((len(corner), n))] * count).T, rows).T

    # Checks and special elements

    @classmethod
    def _identity(cls) -> np.ndarray:
        return cls._merge(cls._linear_group._identity(), [np.zeros(cls.point_size)] * cls._vector_count)

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        L = cls._linear_group._random(shape, rng)
        return cls._build(L, list(rng.standard_normal((cls._vector_count, *shape, cls.point_size))))

    @classmethod
    def _from_params(cls, params: Array) -> Self:
        middle, vectors = cls._split(params)
        return cls._build(cls._linear_group.from_params(middle), vectors)

    @classmethod
    def _params_rules(cls, params: Array) -> Rules:
        rules: Rules = cls._linear_group._params_rules(cls._split(params)[0])
        return rules

    # Layout

    @classmethod
    def _part_shapes(cls) -> list[Shape]:
        vector = (cls.point_size,)
        return [vector, (cls._linear_group.param_size,), *[vector] * (cls._vector_count - 1)]

    @classmethod
    def _tangent_factors(cls) -> Factors:
        n = cls.point_size
        linear = {(G, n + start): n + first for (G, start), first in cls._linear_group._tangent_factors().items()}
        return super()._tangent_factors() | linear

    def _parts(self) -> tuple[L, list[Array]]:
        middle, vectors = self._split(self.params)
        return self._linear_group._of(middle), vectors

    @classmethod
    def _build(cls, linear: Linear, vectors: Sequence[Array]) -> Self:
        return cls._of(cls._merge(linear.params, vectors))

    @classmethod
    def _split(cls, whole: Array) -> tuple[Array, list[Array]]:
        n = cls.point_size
        end = whole.shape[-1] - n * (cls._vector_count - 1)
        starts = [0, *range(end, whole.shape[-1], n)]
        return whole[..., n:end], [whole[..., start : start + n] for start in starts]

    @staticmethod
    def _merge(middle: Array, vectors: Sequence[Array]) -> Array:
        return np.concatenate([vectors[0], middle, *vectors[1:]], axis=-1)

    @classmethod
    def _bordered(cls, block: Array, vectors: Sequence[Array], corner: int) -> Array:
        top = np.column_stack([block, *vectors[::-1]])
        bottom = corner * np.eye(cls.matrix_size)[len(block) :]
        return np.vstack([top, bottom])

    @classmethod
    def _unbordered(cls, matrix: Array) -> tuple[Array, list[Array]]:
        n = cls.point_size
        return matrix[:n, :n], [matrix[:n, -1 - k] for k in range(cls._vector_count)]


class Rigid(Affine[R]):
    """The base of SE2, SE3, SE(n) and SE23, whose linear part is a rotation."""

    __slots__ = ()

    rotation: R
    """The rotations."""

    def __init_subclass__(cls) -> None:
        if linear := vars(cls).get("_linear_group"):
            cls.rotation = element_at(linear.point_size, linear)
        super().__init_subclass__()

    @classmethod
    def from_parts(cls, rotation: R | None = None, translation: Array = None) -> Self:
        """The poses with these rotations and translations, which broadcast. A part left out is the identity's.

        >>> SE3.from_parts(rotation=SO3.random(4), translation=[1, 2, 3]).shape
        (4,)
        """
        return cls._assemble(translation, cls._as_part("rotation", rotation, cls._linear_group))
