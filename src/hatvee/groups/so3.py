"""SO(3), rotations of space.

Storage: the unit quaternion (x, y, z, w), of either sign. Tangent: the rotation vector, with Log of length up to π.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any, Self

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import number
from hatvee.groups import euler, series
from hatvee.groups.group import BLOCKS
from hatvee.groups.manifold import Array
from hatvee.groups.rotation import Rotation
from hatvee.groups.unit import UnitVector
from hatvee.runtime import Formula, finite_only, libraries


class SO3(UnitVector, Rotation):
    """Rotations of space.

    >>> R = SO3.from_euler("ZYX", [90, 0, 0], degrees=True)
    >>> R.apply([1, 0, 0]).round(3)
    array([0., 1., 0.])
    """

    __slots__ = ()
    dof, param_size, matrix_size, point_size = 3, 4, 3, 3
    _not_zero = "a quaternion must not be zero"
    _jacobian_blocks = BLOCKS

    def _compose(self, other: Self) -> Self:
        u, a = self._split()
        v, b = other._split()
        return self._renormalised(_quaternion(a * v + b * u + np.cross(u, v), a * b - u @ v))

    def _inverse(self) -> Self:
        v, w = self._split()
        return self._of(_quaternion(-v, w))

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        """q = (sin(θ/2) τ/θ, cos(θ/2))"""
        x = tau @ tau
        return cls._of(_quaternion(series.sin_half(x) * tau, series.cos_half(x)))

    def _log(self) -> Array:
        """τ = 2 atan2(‖v‖, w) v/‖v‖, for the sign of q that has w ≥ 0"""
        return 2 * self._log_ratio() * self._split()[0]

    def _log_ratio(self) -> Array:
        """(θ/2) / sin(θ/2), with the sign of w"""
        v, w = self._split()
        return np.where(w < 0, -1.0, 1.0) * series.angle_over_sine(v @ v, np.where(w < 0, -w, w))

    def _apply(self, point: Array) -> Array:
        v, w = self._split()
        twice = 2 * np.cross(v, point)
        return point + w * twice + np.cross(v, twice)

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        x, y, z = tau
        return [[0, -z, y], [z, 0, -x], [-y, x, 0]]

    @classmethod
    def _vee(cls, matrix: Array) -> Array:
        skew = (matrix - matrix.T) / 2
        return [skew[2, 1], skew[0, 2], skew[1, 0]]

    def _matrix(self) -> Array:
        """R = I + 2w v^ + 2 v^²"""
        v, w = self._split()
        return self._quadratic(v, 1, 2 * w, 2)

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        """K = 4 q qᵀ for a rotation, and its leading eigenvector is the nearest rotation to any other matrix."""
        trace = np.trace(matrix)
        axis = cls.vee(matrix - matrix.T)
        K = np.block([[matrix + matrix.T + (1 - trace) * np.eye(3), axis[:, None]], [axis, 1 + trace]])
        q, largest = K[3], K[3, 3]
        for i in range(3):  # the row with the largest diagonal entry loses no digits
            larger = K[i, i] > largest
            q = np.where(larger, K[i], q)
            largest = np.where(larger, K[i, i], largest)
        # Each product with K shrinks the error by the matrix's own distance from the group, so few are often enough.
        q = K @ (K @ q)
        gap = matrix.T @ matrix - np.eye(3)
        q = np.where(np.all(abs(gap) <= 1e-9), q, K @ (K @ (K @ q)))
        return cls._of(q * (1 / np.sqrt(q @ q)))

    def _adjoint(self) -> Array:
        return self.as_matrix()

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        """Jl = I + ((1 - cos θ)/θ²) τ^ + ((θ - sin θ)/θ³) τ^²"""
        return cls._integral(tau, None)

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        """Jl⁻¹ = I - τ^/2 + ((1 - (θ/2) cot(θ/2))/θ²) τ^²"""
        return cls._integral_inverse(tau, None)

    @classmethod
    def _integral(cls, theta: Array, v: Array) -> Array:
        x = theta @ theta
        return cls._quadratic(theta, 1, series.c2(x), series.c3(x), v)

    @classmethod
    def _integral_inverse(cls, theta: Array, v: Array) -> Array:
        return cls._quadratic(theta, 1, -0.5, series.cot_term(theta @ theta), v)

    def _unwind(self, t: Array) -> Array:
        theta = self._log()
        return self._quadratic(theta, 1, -0.5, self._cot_term(theta), t)

    def _log_jacobian(self) -> Array:
        """Jr⁻¹ = I + θ^/2 + c θ^²"""
        theta = self._log()
        return self._quadratic(theta, 1, 0.5, self._cot_term(theta))

    def _log_jacobian_along(self, rho: Array) -> Array:
        """The slope of Jr(θ)⁻¹ along ρ: ρ^/2 + c (θ^ρ^ + ρ^θ^) + 2 (θ·ρ) (dc/dθ²) θ^²"""
        theta = self._log()
        K = self.hat(theta)
        P = self.hat(rho)
        c = self._cot_term(theta)
        slope = series.cot_term_slope(theta @ theta, c)
        return P / 2 + c * (K @ P + P @ K) + 2 * (theta @ rho) * slope * (K @ K)

    def _cot_term(self, theta: Array) -> Array:
        """c = (1 - (θ/2) cot(θ/2))/θ². The quaternion holds cos(θ/2), so no sine or cosine is needed."""
        half_cot = self._log_ratio() * self._split()[1]
        return series.cot_term_from(theta @ theta, lambda x: half_cot)

    @classmethod
    def _quadratic(cls, theta: Array, a: Array, b: Array, c: Array, v: Array = None) -> Array:
        """(a I + b θ^ + c θ^²) v, or without v the matrix itself."""
        K = cls.hat(theta)
        if v is None:
            return a * np.eye(3) + b * K + c * (K @ K)
        return a * v + b * (K @ v) + c * (K @ (K @ v))

    def _split(self) -> tuple[Array, Array]:
        return self.params[:3], self.params[3]

    @classmethod
    def _identity(cls) -> np.ndarray:
        return np.array([0.0, 0.0, 0.0, 1.0])

    # Other representations

    @classmethod
    def from_quat(cls, quat: Array, scalar_first: bool = False) -> Self:
        """The rotations of quaternions (x, y, z, w), or (w, x, y, z) if `scalar_first`. They are normalised.

        >>> SO3.from_quat([2, 0, 0, 0], scalar_first=True).params
        array([0., 0., 0., 1.])
        """
        return cls._from_quat(bool(scalar_first)).make(quat)

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """The unit quaternions. If `canonical`, the first of w, x, y, z that is not 0 is positive.

        >>> SO3.identity().as_quat(scalar_first=True)
        array([1., 0., 0., 0.])
        """
        return self._as_quat(bool(canonical), bool(scalar_first)).call(self._data)

    @classmethod
    def from_euler(cls, seq: str, angles: Array, degrees: bool = False) -> Self:
        """The rotations by one to three angles about the axes in `seq`, spelled as in SciPy.

        Capitals turn about the body's axes and small letters about the world's: "ZYX" is yaw, pitch and roll.

        >>> SO3.from_euler("z", 90, degrees=True).log().round(3)
        array([0.   , 0.   , 1.571])
        """
        formula = cls._from_euler(str(seq), bool(degrees))
        is_number = len(seq) == 1 and (isinstance(angles, (int, float)) or getattr(angles, "ndim", 1) == 0)
        return formula.make([angles] if is_number else angles)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """The three angles about the axes in `seq`. At gimbal lock the third is 0, as in SciPy.

        >>> SO3.from_euler("ZYX", [0.1, 0.2, 0.3]).as_euler("xyz")
        array([0.3, 0.2, 0.1])
        """
        return self._as_euler(str(seq), bool(degrees)).call(self._data)

    @classmethod
    def from_scipy(cls, rotation: Any) -> Self:
        """The same rotations as a `scipy.spatial.transform.Rotation`.

        >>> SO3.from_scipy(SO3.exp([0.1, 0.2, 0.3]).as_scipy()).log()
        array([0.1, 0.2, 0.3])
        """
        from scipy.spatial.transform import Rotation

        if not isinstance(rotation, Rotation):
            raise InputError(f"SO3.from_scipy got {type(rotation).__name__}; it needs SciPy's Rotation")
        return cls.from_quat(rotation.as_quat())

    def as_scipy(self) -> Any:
        """The same rotations as a `scipy.spatial.transform.Rotation`.

        >>> float(SO3.exp([0, 0, 0.5]).as_scipy().magnitude())
        0.5
        """
        from scipy.spatial.transform import Rotation

        return Rotation.from_quat(libraries.to_numpy(self.as_quat()))

    @classmethod
    @cache
    def _from_quat(cls, scalar_first: bool) -> Formula:
        shift = -1 if scalar_first else 0
        return cls._formula("from_quat", lambda q: cls.from_params(np.roll(q, shift)), (4,), rules=cls._params_rules)

    @classmethod
    @cache
    def _as_quat(cls, canonical: bool, scalar_first: bool) -> Formula:
        def quaternion(q: Array) -> Array:
            if canonical:
                x, y, z, w = q
                first_nonzero = np.where(w != 0, w, np.where(x != 0, x, np.where(y != 0, y, z)))
                q = np.where(first_nonzero < 0, -q, q)
            return np.roll(q, 1) if scalar_first else q

        return cls._formula("as_quat", quaternion, (4,))

    @classmethod
    @cache
    def _from_euler(cls, seq: str, degrees: bool) -> Formula:
        euler.axes(seq, least=1)
        return cls._formula("from_euler", partial(euler.rotation, cls, seq, degrees), (len(seq),), rules=finite_only)

    @classmethod
    @cache
    def _as_euler(cls, seq: str, degrees: bool) -> Formula:
        euler.axes(seq, least=3)
        return cls._formula("as_euler", partial(euler.angles, seq, degrees), (4,))


def _quaternion(vector: Array, scalar: Array) -> Array:
    return np.concatenate([vector, number([scalar])])
