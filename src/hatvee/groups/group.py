"""Lie groups: the few primitives that a group supplies, and all that follows from them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape, Traced, constant, derivative, pull
from hatvee.groups.manifold import Array, Manifold, Rules, Side
from hatvee.runtime import Formula, finite_only

ROUNDING = 5e-3  # how far an entry of a given matrix may be from the group's: three printed digits are enough

BLOCKS = frozenset({"compose", "between", "inverse", "exp", "log", "apply"})  # the operations of `blocks.py`


class Block(NamedTuple):
    """The label of an operation whose Jacobian comes from `blocks.py`."""

    group: type[Group]
    operation: str


Factors: TypeAlias = "dict[tuple[type[Group], int], int]"  # see `Group._tangent_factors`


class Group(Manifold):
    """The base of every group, the user's own too.

    A subclass sets `dof`, `param_size` and `matrix_size`, and writes `_compose`, `_inverse`, `_exp`, `_log`, `_hat`,
    `_matrix` and `_from_matrix` for one element with NumPy. It may replace any derived hook by a closed form.

    >>> issubclass(SE3, hv.Group), SE3.dof
    (True, 6)
    """

    __slots__ = ()

    matrix_size: ClassVar[int]
    """The side of the matrices that `as_matrix` and `hat` give."""
    point_size: ClassVar[int] = 0
    """The length of the points that `apply` takes, or 0 if the group acts on none."""

    # The primitives

    def _compose(self, other: Self) -> Self:
        self._missing("_compose")

    def _inverse(self) -> Self:
        self._missing("_inverse")

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        cls._missing("_exp")

    def _log(self) -> Array:
        self._missing("_log")

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        cls._missing("_hat")

    def _matrix(self) -> Array:
        self._missing("_matrix")

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        cls._missing("_from_matrix")

    @classmethod
    def _missing(cls, hook: str) -> NoReturn:
        raise NotImplementedError(f"the group {cls.__name__} does not define {hook}")

    # Derived hooks

    @classmethod
    def _identity(cls) -> np.ndarray:
        return cls.exp(np.zeros(cls.dof)).params

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        return cls.exp(rng.standard_normal((*shape, cls.dof)))

    def _between(self, other: Self) -> Self:
        return self.inverse() @ other

    def _plus(self, tau: Array, side: Side) -> Self:
        return self @ self.exp(tau) if side == "right" else self.exp(tau) @ self

    def _minus(self, other: Self, side: Side) -> Array:
        return self._over(other, side).log()

    def _over(self, other: Self, side: Side) -> Self:
        """The element whose Log is `self ⊖ other`."""
        return other.between(self) if side == "right" else self @ other.inverse()

    def _apply(self, point: Array) -> Array:
        """The matrix times the point, padded with zeros and a last 1 if the matrix is larger."""
        n = self.point_size
        matrix = self.as_matrix()
        return matrix[:n, :n] @ point + (matrix[:n, -1] if n < self.matrix_size else 0)

    @classmethod
    def _vee(cls, matrix: Array) -> Array:
        """The weights of the generators that fit the matrix best."""
        G = cls.generators().reshape(cls.dof, -1)
        return np.linalg.solve(G @ G.T, G) @ matrix.ravel()

    @classmethod
    def _bracket(cls, a: Array, b: Array) -> Array:
        A = cls.hat(a)
        B = cls.hat(b)
        return cls.vee(A @ B - B @ A)

    @classmethod
    def _ad(cls, tau: Array) -> Array:
        return cls.bracket(tau, np.eye(cls.dof)).T

    def _adjoint(self) -> Array:
        """(Ad_X τ)^ = X τ^ X⁻¹"""
        generators = self.hat(constant(np.eye(self.dof)))
        return self.vee(self.as_matrix() @ generators @ self.inverse().as_matrix()).T

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        """Jl(τ) = d/dδ Log(Exp(τ + δ) Exp(τ)⁻¹)"""
        X = cls.exp(tau)
        return derivative(lambda moved: cls.exp(moved)._over(X, "left")._log_near_identity(), tau)

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        return np.linalg.inv(cls.jl(tau))

    @classmethod
    def _matrix_rules(cls, matrix: Array) -> Rules:
        """The conditions that `from_matrix` sets, each under its message."""
        gap = abs(cls.from_matrix(matrix).as_matrix() - matrix)
        close = np.all(gap <= ROUNDING * (1 + abs(matrix)))
        return {f"it must be a matrix of {cls.__name__} to within {ROUNDING:g}": close}

    @classmethod
    def _project(cls, matrix: Array) -> Self:
        """The nearest element to any matrix."""
        return cls.from_matrix(matrix)

    # Jacobians in the tangent space

    _jacobian_blocks: ClassVar[frozenset[str]] = frozenset()
    """The operations whose block is cheaper than the derivative of their hook. A subclass does not inherit them."""

    def __init_subclass__(cls) -> None:
        cls._jacobian_blocks = vars(cls).get("_jacobian_blocks", frozenset())  # it may have replaced those hooks
        super().__init_subclass__()

    def _log_jacobian(self) -> Array:
        """Jr(Log X)⁻¹"""
        return self.jr_inv(self.log())

    @classmethod
    def _tangent_factors(cls) -> Factors:
        """The groups with blocks that lie within an element and compose by themselves, as a pose's rotation does.

        Under each one and its start in `params` stands its start in a tangent vector.
        """
        return {(cls, 0): 0} if cls._jacobian_blocks else {}

    # Exp and Log to first order at the identity, which is all that a Jacobian on the group needs of them.

    @classmethod
    def _exp_near_zero(cls, tau: Array) -> Self:
        return cls.exp(tau)

    def _log_near_identity(self) -> Array:
        """Log, for an element that equals the identity. Saying so lets the derivative fold to constants."""
        identity = constant(self._identity())
        return derivative(lambda params: self._of(params).log(), identity) @ (self._data - identity)

    def _pull_plus(self, cotangent: Traced, side: Side) -> Traced:
        def moved(delta: Traced) -> Traced:
            step = self._exp_near_zero(delta)
            return (self @ step if side == "right" else step @ self)._data

        return pull(moved, np.zeros(self.dof), cotangent)

    def _pull_minus(self, cotangent: Traced, side: Side) -> Traced:
        return pull(lambda y: self._of(y)._over(self, side)._log_near_identity(), self._data, cotangent)

    @classmethod
    def _formulas(cls) -> dict[str, Formula]:
        tangent = (cls.dof,)
        matrix = (cls.matrix_size, cls.matrix_size)

        def make(name: str, hook: Callable[..., Any], *kinds: type[Manifold] | Shape, **options: Any) -> Formula:
            label = Block(cls, name) if name in cls._jacobian_blocks else None
            return cls._formula(name, hook, *kinds, label=label, **options)

        return super()._formulas() | {
            "compose": make("compose", cls._compose, cls, cls),
            "between": make("between", cls._between, cls, cls),
            "inverse": make("inverse", cls._inverse, cls),
            "exp": make("exp", cls._exp, tangent, rules=finite_only),
            "log": make("log", cls._log, cls),
            "apply": make("apply", cls._apply, cls, (cls.point_size,)),
            "adjoint": make("adjoint", cls._adjoint, cls),
            "matrix": make("as_matrix", cls._matrix, cls),
            "from_matrix": make("from_matrix", cls._from_matrix, matrix, rules=cls._matrix_rules),
            "project": make("from_matrix", cls._project, matrix, rules=finite_only),
            "hat": make("hat", cls._hat, tangent),
            "vee": make("vee", cls._vee, matrix),
            "bracket": make("bracket", cls._bracket, tangent, tangent),
            "ad": make("ad", cls._ad, tangent),
            "jl": make("jl", cls._jl, tangent),
            "jl_inv": make("jl_inv", cls._jl_inv, tangent),
            "jr": make("jr", lambda tau: cls.jl(-tau), tangent),
            "jr_inv": make("jr_inv", lambda tau: cls.jl_inv(-tau), tangent),
        }

    # Making elements

    @classmethod
    def identity(cls, shape: int | Shape = ()) -> Self:
        """The identity, or a batch of it.

        >>> SE2.identity().as_matrix()
        array([[ 1., -0.,  0.],
               [ 0.,  1.,  0.],
               [ 0.,  0.,  1.]])
        """
        return cls._one() if type(shape) is tuple and not shape else cls._one().broadcast_to(shape)

    @classmethod
    @cache
    def _one(cls) -> Self:
        return cls._of(np.asarray(cls._identity(), np.float64).tobytes())

    @classmethod
    def exp(cls, tau: Array) -> Self:
        """Exp(τ), the matrix exponential of τ^.

        >>> SO3.exp([0, 0, np.pi / 2]).apply([1, 0, 0]).round(3)
        array([0., 1., 0.])
        """
        return cls._run.exp.make(tau)

    @classmethod
    def from_matrix(cls, matrix: Array, project: bool = False) -> Self:
        """The elements nearest to these matrices. One that is off by more than rounding raises, unless `project`.

        >>> SO2.from_matrix([[0.8776, -0.4794], [0.4794, 0.8776]]).log().round(4)
        array([0.5])
        """
        return (cls._run.project if project else cls._run.from_matrix).make(matrix)

    @classmethod
    def _part_shapes(cls) -> list[Shape]:
        """The shape of each part that `_assemble` takes."""
        cls._missing("_part_shapes")

    @classmethod
    def _as_part(cls, name: str, element: object, group: type[Group]) -> Array:
        """What `_assemble` takes for the part of this name, which is an element of `group` or None."""
        if type(element) is group:
            return element._data
        if element is None:
            return None
        raise InputError(
            f"{cls.__name__}.from_parts got {type(element).__name__} for {name}; it needs {group.__name__}, "
            f"such as {group.__name__}.from_matrix(M) or {group.__name__}.exp(tau)"
        )

    @classmethod
    def _assemble(cls, *parts: Array) -> Self:
        """The element whose `params` are these arrays, end to end. None is the identity's part."""
        given = []
        is_given = []
        for part in parts:
            is_given.append(part is not None)
            if part is not None:
                given.append(part)
        return cls._assembler(*is_given).make(*given) if given else cls.identity()

    @classmethod
    @cache
    def _assembler(cls, *is_given: bool) -> Formula:
        """The formula of `_assemble`, for the parts that are given."""
        shapes = cls._part_shapes()
        given = np.flatnonzero(is_given)
        ends = np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int)

        def join(*values: Array) -> Array:
            parts = np.split(cls._identity(), ends)
            for k, value in zip(given, values, strict=True):
                parts[k] = value
            return np.hstack(parts)

        def element(*values: Array) -> Group:
            return cls._of(join(*values))

        def rules(*values: Array) -> Rules:
            return cls._params_rules(join(*values))

        return cls._formula("from_parts", element, *(shapes[k] for k in given), rules=rules)

    # The group

    def __matmul__(self, other: Self) -> Self:
        """The product X Y."""
        if type(other) is not type(self):
            self._refuse_product(other)
        return self._run.compose.make(self._data, other._data)

    def _refuse_product(self, other: Any) -> NoReturn:
        name = type(self).__name__
        if isinstance(other, Manifold):
            raise InputError(f"{name} @ {type(other).__name__} mixes two groups; both must be of the same one")
        raise InputError(
            f"{name} @ {type(other).__name__} could mean a matrix or points; "
            f"write X.apply(points), or X @ {name}.from_matrix(M)"
        )

    if not TYPE_CHECKING:  # or type checkers would let these operators pass
        __rmatmul__ = _refuse_product

        def __mul__(self, other):
            raise InputError(f"{type(self).__name__} has no `*`; write X @ Y to compose, or X.apply(points)")

    def inverse(self) -> Self:
        """X⁻¹.

        >>> SO2.from_angle(0.5).inverse().log()
        array([-0.5])
        """
        return self._run.inverse.make(self._data)

    def between(self, other: Self) -> Self:
        """X⁻¹ Y, without losing digits when both are far from the origin.

        >>> SE2.from_xyangle([1, 0, 0]).between(SE2.from_xyangle([3, 0, 0])).translation
        array([2., 0.])
        """
        return self._run.between.make(self._data, self._same(other, "between")._data)

    def log(self) -> Array:
        """Log(X): the tangent vector, with angles of at most π, whose Exp is X.

        >>> SO3.exp([0.1, 0.2, 0.3]).log()
        array([0.1, 0.2, 0.3])
        """
        return self._run.log.call(self._data)

    def apply(self, points: Array) -> Array:
        """The action on points of shape `(*batch, point_size)`.

        >>> SE2.from_xyangle([1, 2, 0]).apply([[0, 0], [1, 0]])
        array([[1., 2.],
               [2., 2.]])
        """
        if not self.point_size:
            raise InputError(f"{type(self).__name__} acts on no points, so it has no apply")
        return self._run.apply.call(self._data, points)

    def adjoint(self) -> Array:
        """Ad_X, which turns a right (local) tangent vector into the left (global) one.

        >>> SE3.identity().adjoint().shape
        (6, 6)
        """
        return self._run.adjoint.call(self._data)

    def as_matrix(self) -> Array:
        """The matrices of the elements.

        >>> SE3.random(10).as_matrix().shape
        (10, 4, 4)
        """
        return self._run.matrix.call(self._data)

    # The algebra

    @classmethod
    def hat(cls, tau: Array) -> Array:
        """τ^ = Σ τᵢ Gᵢ.

        >>> SO2.hat([2.0])
        array([[ 0., -2.],
               [ 2.,  0.]])
        """
        return cls._run.hat.call(tau)

    @classmethod
    def vee(cls, matrix: Array) -> Array:
        """The inverse of `hat`.

        >>> SO3.vee(SO3.hat([1, 2, 3]))
        array([1., 2., 3.])
        """
        return cls._run.vee.call(matrix)

    @classmethod
    def generators(cls) -> Array:
        """The matrices Gᵢ, of shape `(dof, matrix_size, matrix_size)`.

        >>> SE3.generators().shape
        (6, 4, 4)
        """
        return cls.hat(np.eye(cls.dof))

    @classmethod
    def bracket(cls, a: Array, b: Array) -> Array:
        """[a, b] = (a^ b^ - b^ a^)ᵛ.

        >>> SO3.bracket([1, 0, 0], [0, 1, 0]) + 0
        array([0., 0., 1.])
        """
        return cls._run.bracket.call(a, b)

    @classmethod
    def ad(cls, tau: Array) -> Array:
        """The matrix of [τ, ·].

        >>> np.allclose(SO3.ad([1, 2, 3]), SO3.hat([1, 2, 3]))
        True
        """
        return cls._run.ad.call(tau)

    @classmethod
    def jr(cls, tau: Array) -> Array:
        """The right Jacobian: Exp(τ + δ) ≈ Exp(τ) Exp(Jr(τ) δ).

        >>> np.allclose(SE3.jr(np.zeros(6)), np.eye(6))
        True
        """
        return cls._run.jr.call(tau)

    @classmethod
    def jl(cls, tau: Array) -> Array:
        """The left Jacobian: Exp(τ + δ) ≈ Exp(Jl(τ) δ) Exp(τ).

        >>> np.allclose(SO3.jl([1, 2, 3]), SO3.jr([-1, -2, -3]))
        True
        """
        return cls._run.jl.call(tau)

    @classmethod
    def jr_inv(cls, tau: Array) -> Array:
        """Jr(τ)⁻¹, the right Jacobian of Log. It is singular at a full turn.

        >>> np.allclose(SO3.jr_inv([1, 1, 1]) @ SO3.jr([1, 1, 1]), np.eye(3))
        True
        """
        return cls._run.jr_inv.call(tau)

    @classmethod
    def jl_inv(cls, tau: Array) -> Array:
        """Jl(τ)⁻¹, the left Jacobian of Log. It is singular at a full turn.

        >>> np.allclose(SO3.jl_inv([1, 1, 1]) @ SO3.jl([1, 1, 1]), np.eye(3))
        True
        """
        return cls._run.jl_inv.call(tau)
