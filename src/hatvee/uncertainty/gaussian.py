"""Gaussians on a manifold: X = X̄ ⊕ τ on the right, or τ ⊕ X̄ on the left, with τ ~ N(0, Σ)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar, overload

import numpy as np

from hatvee import storage
from hatvee.calculus import Matrix, Vector, jit
from hatvee.calculus.arguments import ARRAY
from hatvee.errors import InputError, require
from hatvee.expr import Shape
from hatvee.groups import SE3, SE23, SO3, Array, Group, Manifold, Rn, Side
from hatvee.groups.access import raw_params
from hatvee.groups.affine import Affine
from hatvee.groups.manifold import M, array, batch_shape, is_right
from hatvee.groups.product import Composite
from hatvee.groups.stacks import transposed
from hatvee.runtime import Formula, namespace
from hatvee.uncertainty import conventions
from hatvee.uncertainty.matrices import congruence, covariance, regular, square_root, whitener
from hatvee.uncertainty.means import moments
from hatvee.uncertainty.points import describe, dof, like, numbers, plus, point, require_numpy

if TYPE_CHECKING:
    from hatvee.groups.manifold import Rng

T = TypeVar("T")


class Form(NamedTuple):
    """All that a Gaussian is but its numbers. Filter steps keep their kernels under it."""

    kind: Any  # the mean's manifold, or ARRAY
    shape: Shape  # of the mean's numbers
    side: Side


class Gaussian(Generic[T]):
    """An uncertain element or vector, or a batch of independent ones. Immutable.

    `cov` is the covariance of the tangent vector on `side`, of shape `(*batch, dof, dof)`, or one variance for every
    coordinate. The batch shapes of `mean` and `cov` broadcast.

    >>> g = hv.Gaussian(SE2.random(5), np.diag([0.04, 0.01, 0.001]))
    >>> g.shape, g.cov.shape, g[0].side
    ((5,), (5, 3, 3), 'right')
    """

    __slots__ = ("_cov", "_data", "_form", "_whitener")
    _cov: Array
    _data: Array  # the mean's numbers, which for one element may be bytes
    _form: Form
    _whitener: np.ndarray  # once it has been asked for

    @overload
    def __new__(cls, mean: M | Sequence[M], cov: Array, side: Side = "right") -> Gaussian[M]: ...
    @overload
    def __new__(cls, mean: Array, cov: Array, side: Side = "right") -> Gaussian[Array]: ...
    def __new__(cls, mean: Any, cov: Array, side: Side = "right") -> Gaussian[Any]:
        is_right(side)
        x = point(mean, "the mean")
        if type(x) is np.ndarray:
            x = x.copy()
        return gaussian_of(x, _covariance_of(x, cov), side)

    @overload
    @classmethod
    def from_samples(
        cls, samples: M | list[M], weights: Array = ..., axis: int = ..., side: Side = ...
    ) -> Gaussian[M]: ...
    @overload
    @classmethod
    def from_samples(
        cls, samples: Array, weights: Array = ..., axis: int = ..., side: Side = ...
    ) -> Gaussian[Array]: ...
    @classmethod
    def from_samples(cls, samples: Any, weights: Array = None, axis: int = 0, side: Side = "right") -> Gaussian[Any]:
        """The samples' `hv.mean`, with their unbiased covariance about it.

        >>> hv.Gaussian.from_samples(SO2.from_angle([0.1, 0.2, 0.3])).cov
        array([[0.01]])
        """
        is_right(side)
        return Gaussian(*moments(samples, weights, axis, side), side)

    @property
    def mean(self) -> T:
        """X̄: elements, or vectors of shape `(*batch, dof)`."""
        kind = self._form.kind
        return _frozen(self._data) if kind is ARRAY else kind._of(self._data)

    @property
    def cov(self) -> Array:
        """Σ, read-only, of shape `(*batch, dof, dof)`."""
        return _frozen(self._cov)

    @property
    def side(self) -> Side:
        """The side of the tangent vector whose covariance is `cov`."""
        return self._form.side

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return self._form.shape[:-1]

    def to(self, side: Side) -> Gaussian[T]:
        """The same distribution with its covariance on that side: Σ_left = Ad(X̄) Σ_right Ad(X̄)ᵀ, which is exact.

        >>> g = hv.Gaussian(SE2.from_xyangle([10, 0, 0]), np.diag([0, 0, 0.01]))
        >>> g.to("left").cov.diagonal()
        array([0.  , 1.  , 0.01])
        """
        if is_right(side) == is_right(self.side):
            return self
        X = self.mean
        cov = self._cov
        if isinstance(X, Group):
            cov = congruence((X.inverse() if side == "right" else X).adjoint(), cov)
        return assembled(self._form._replace(side=side), self._data, cov)

    def marginal(self, name: str) -> Gaussian[Any]:
        """The Gaussian of one part of a Product, of the `"pose"` of an SE23, or of the `"rotation"` of a pose.

        >>> State = hv.Product(rotation=SO3, bias=hv.Rn(2))
        >>> hv.Gaussian(State.identity(), np.diag([1, 2, 3, 4, 5])).marginal("bias").cov.diagonal()
        array([4., 5.])
        """
        parts = _parts(self.mean)
        if name not in parts:
            raise InputError(
                f"a Gaussian on {describe(self.mean)} has no part {name!r}; it has {', '.join(parts) or 'none'}, "
                "and hv.propagate gives the Gaussian of any other function of it"
            )
        place = parts[name]
        return gaussian_of(getattr(self.mean, name), self._cov[..., place, place], self.side)

    # The distribution

    def sample(self, n: int | Shape = (), rng: Rng = None) -> T:
        """Random draws, of batch shape `(*n, *self.shape)`. The covariance may be singular.

        >>> hv.Gaussian(SE3.identity(), 0.01).sample(100, rng=0).shape
        (100,)
        """
        cov = self._cov
        require_numpy(cov, "sample")
        normal = np.random.default_rng(rng).standard_normal((*batch_shape(n), *cov.shape[:-1]))
        return _drawn(self.mean, square_root(cov), normal.astype(cov.dtype, copy=False), self.side)

    def mahalanobis(self, x: T) -> Array:
        """The distance √(τᵀ Σ⁻¹ τ), where τ = x ⊖ X̄. Its square is chi-square with `dof` degrees of freedom.

        >>> float(hv.Gaussian([0, 0], 4).mahalanobis([6, 8]))
        5.0
        """
        return self._measured(_distance, x)

    def log_density(self, x: T) -> Array:
        """log N(τ; 0, Σ), where τ = x ⊖ X̄: the density in the tangent space on this side.

        >>> float(hv.Gaussian([0.0], 1).log_density([0.0]).round(4))
        -0.9189
        """
        return self._measured(_log_density, x)

    def _measured(self, measure: Callable[[Array, Array], Array], x: Any) -> Array:
        kind, shape, side = self._form
        if type(x) is not kind:
            x = point(x, "the point")
        given_kind = type(x) if isinstance(x, Manifold) else ARRAY
        if given_kind is not kind or (kind is ARRAY and x.shape[-1] != shape[-1]):
            raise InputError(f"a Gaussian on {describe(self.mean)} cannot be compared with {describe(x)}")
        params = x if kind is ARRAY else raw_params(x)
        return _measure(measure, kind, shape[-1], side).call(params, self._data, whitener_of(self))[()]

    # Other conventions

    @classmethod
    def from_ros(cls, mean: T, cov: Array) -> Gaussian[T]:
        """From ROS's covariance of an SE3, SE2 or SO3, as a matrix or as a message's flat list.

        ROS perturbs along and about the world's axes at the body's position, which is neither side. An SE2 or an
        SO3 takes its part of a pose's 36 numbers. A variance that stands for "unknown", such as DBL_MAX, becomes 1e8.

        >>> facing_y = SE2.from_xyangle([100, 0, np.pi / 2])
        >>> hv.Gaussian.from_ros(facing_y, np.diag([4, 1, 0.1])).cov.diagonal()
        array([1. , 4. , 0.1])
        """
        X = point(mean, "the mean")
        J = conventions.from_ros(X)
        return _converted(X, J, conventions.ros_matrix(X, cov))

    def as_ros(self) -> Array:
        """ROS's covariance, as a matrix. A message takes its `.ravel()`. An SE23 gives that of its pose.

        >>> hv.Gaussian(SE3.random(), 0.01).as_ros().diagonal()
        array([0.01, 0.01, 0.01, 0.01, 0.01, 0.01])
        """
        local = self.to("right")
        if type(self.mean) is SE23:
            local = local.marginal("pose")
        return congruence(transposed(conventions.from_ros(local.mean)), local._cov)

    @classmethod
    def from_gtsam(cls, mean: T, cov: Array) -> Gaussian[T]:
        """From GTSAM's covariance, which is on the right and, in space, has the rotation first.

        >>> hv.Gaussian.from_gtsam(SE3.identity(), np.diag([1, 2, 3, 4, 5, 6])).cov.diagonal()
        array([4., 5., 6., 1., 2., 3.])
        """
        X = point(mean, "the mean")
        return _converted(X, conventions.from_gtsam(X), cov)

    def as_gtsam(self) -> Array:
        """GTSAM's covariance of the Rot2, Rot3, Pose2, Pose3, NavState or Similarity3 that the mean is.

        >>> hv.Gaussian(SE3.identity(), np.diag([1, 2, 3, 4, 5, 6])).as_gtsam().diagonal()
        array([4., 5., 6., 1., 2., 3.])
        """
        return congruence(conventions.from_gtsam(self.mean).T, self.to("right")._cov)

    @classmethod
    def from_euler(
        cls, seq: str, angles: Array, cov: Array, degrees: bool = False, translation: Array = None
    ) -> Gaussian[Any]:
        """On SO3, from three Euler angles and their covariance, both in the order of `seq` and in the same unit.

        With a `translation` it is on SE3, and `cov` is that of the translation and then the angles.

        >>> yaw_alone = np.diag([1, 0, 0])
        >>> hv.Gaussian.from_euler("ZYX", [0, np.pi / 3, 0], yaw_alone).cov.diagonal().round(2)
        array([0.75, 0.  , 0.25])
        """
        rotation = SO3.from_euler(seq, angles, degrees)
        X = rotation if translation is None else SE3.from_parts(rotation=rotation, translation=translation)
        return _converted(X, conventions.from_euler(X, array(angles, "the angles"), seq, degrees), cov)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """The covariance of an SO3's `as_euler(seq, degrees)`, or of an SE3's translation and then those angles.

        >>> hv.Gaussian(SO3.identity(), np.diag([1, 2, 3])).as_euler("ZYX").diagonal()
        array([3., 2., 1.])
        """
        return congruence(conventions.to_euler(self.mean, seq, degrees), self.to("right")._cov)

    # The batch

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single Gaussian has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Gaussian[T]:
        batch = index if type(index) is tuple else (index,)
        whole = slice(None)
        mean = like(self.mean, numbers(self.mean)[(*batch, whole)])
        return gaussian_of(mean, self._cov[(*batch, whole, whole)], self.side)

    def __iter__(self) -> Iterator[Gaussian[T]]:
        return (self[i] for i in range(len(self)))

    @classmethod
    def stack(cls, gaussians: list[Gaussian[T]]) -> Gaussian[T]:
        """Join Gaussians along a new first axis, on the side of the first. Their batch shapes broadcast.

        >>> hv.Gaussian.stack([hv.Gaussian(SO3.identity(), 0.1), hv.Gaussian(SO3.random(), 0.2)]).shape
        (2,)
        """
        parts = list(gaussians)
        found = {describe(g.mean) if type(g) is Gaussian else f"a plain {type(g).__name__}" for g in parts}
        if len(found) != 1 or type(parts[0]) is not Gaussian:
            listed = " and ".join(sorted(found)) or "nothing"
            raise InputError(f"got {listed} to join; they must be Gaussians on one manifold")
        first = parts[0]
        shape = common_batch({g.shape for g in parts}, "the Gaussians")
        parts = [g.to(first.side) for g in parts]
        parts = [gaussian_of(g.mean, g._cov, g.side, shape) if g.shape != shape else g for g in parts]
        xp = namespace(first._cov)
        mean = like(first.mean, xp.stack([numbers(g.mean) for g in parts]))
        return gaussian_of(mean, xp.stack([g._cov for g in parts]), first.side)

    # Python and NumPy

    __array_ufunc__ = None

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise InputError(
            "a Gaussian stands where an array is needed; take its .mean, or give it to hv.propagate as an argument"
        )

    def __reduce__(self) -> storage.Record:
        return storage.record("Gaussian", 2, mean=self.mean, cov=self._cov, side=self.side)

    def __repr__(self) -> str:
        mean, cov = (repr(part).replace("\n", "\n    ") for part in (self.mean, self._cov))
        return f"Gaussian(\n    {mean},\n    {cov},\n    side={self.side!r},\n)"


@storage.reader("Gaussian", 2)
def gaussian_of(mean: Any, cov: Array, side: Side, batch: Shape = ()) -> Gaussian[Any]:
    """The Gaussian of a valid mean and covariance, unchecked. They are broadcast against each other and `batch`."""
    params = numbers(mean)
    batch = common_batch({batch, tuple(params.shape[:-1]), tuple(cov.shape[:-2])}, "the mean and the covariance")
    if params.shape[:-1] != batch:
        params = namespace(params).broadcast_to(params, (*batch, params.shape[-1]))
    if cov.shape[:-2] != batch:
        cov = namespace(cov).broadcast_to(cov, (*batch, *cov.shape[-2:]))
    kind = type(mean) if isinstance(mean, Manifold) else ARRAY
    return assembled(Form(kind, tuple(params.shape), side), params, cov)


def assembled(form: Form, data: Array, cov: Array) -> Gaussian[Any]:
    """The Gaussian with these fields, unchecked and not copied."""
    gaussian = object.__new__(Gaussian)
    gaussian._form = form
    gaussian._data = data
    gaussian._cov = cov
    return gaussian


def whitener_of(gaussian: Gaussian[Any]) -> Array:
    """W with WᵀW = Σ⁻¹. A singular covariance is refused."""
    W = getattr(gaussian, "_whitener", None)
    if W is None:
        W = whitener(gaussian._cov)
        require(regular(W), gaussian._cov, "the covariance", "it is singular, and this needs its inverse")
        if type(W) is np.ndarray:  # a kept tensor would tie one backward pass to the next
            gaussian._whitener = W
    return W


def _parts(mean: object) -> dict[str, slice]:
    """The parts whose tangent is a slice of the whole one, on either side."""
    if isinstance(mean, Composite):
        return dict(mean.slices)
    parts = {}
    if isinstance(mean, SE23):
        parts["pose"] = slice(SE3.dof)
    if isinstance(mean, Affine):
        rotation_dof = mean.point_size * (mean.point_size - 1) // 2
        parts["rotation"] = slice(mean.point_size, mean.point_size + rotation_dof)
    return parts


def common_batch(shapes: set[Shape], name: str) -> Shape:
    try:
        return np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
    except ValueError:
        listed = " and ".join(map(str, sorted(shapes - {()})))
        raise InputError(f"{name} have batch shapes {listed}; these must broadcast") from None


def _covariance_of(x: Any, cov: Any) -> Array:
    if isinstance(cov, int | float) and type(numbers(x)) is np.ndarray:
        cov = cov * np.eye(dof(x), dtype=x.dtype)
    return covariance(cov, dof(x), "the covariance")


def _converted(X: Any, J: Array, cov: Any) -> Gaussian[Any]:
    """The Gaussian on the right, for a covariance of coordinates that J takes to the right tangent."""
    given = gaussian_of(X, _covariance_of(X, cov), "right")
    return gaussian_of(X, congruence(J, given._cov), "right")


def _frozen(value: Array) -> Array:
    if type(value) is np.ndarray and value.flags.writeable:
        value.setflags(write=False)
    return value


@jit
def _drawn(mean: Vector, root: Matrix, normal: Vector, side: Side) -> Any:
    return plus(mean, root @ normal, side)


@cache
def _measure(measure: Callable[[Array, Array], Array], kind: Any, size: int, side: Side) -> Formula:
    """`measure(τ, W)`, as a formula of x, the mean and the whitener."""
    M = Rn(size) if kind is ARRAY else kind

    def measured(x: Array, mean: Array, W: Array) -> Array:
        return measure(M._of(x).minus(M._of(mean), side), W)

    return Formula(measured, (size,), (size,), (M.dof, M.dof), name="a Gaussian's distance to points")


def _distance(tau: Array, W: Array) -> Array:
    return np.linalg.norm(W @ tau)


def _log_density(tau: Array, W: Array) -> Array:
    white = W @ tau
    return np.sum(np.log(np.diag(W))) - (white @ white + len(W) * math.log(2 * math.pi)) / 2
