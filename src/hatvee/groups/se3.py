"""SE(3), poses in space.

Storage: (x, y, z, qx, qy, qz, qw). Tangent: (ρ, θ). The formulas are those of `Affine`.
"""

from __future__ import annotations

from typing import Any, Self

from hatvee.errors import InputError
from hatvee.groups.affine import Rigid
from hatvee.groups.group import BLOCKS
from hatvee.groups.manifold import Array
from hatvee.groups.so3 import SO3
from hatvee.runtime import libraries


class Spatial(Rigid[SO3]):
    """The base of SE3 and SE23."""

    __slots__ = ()
    _jacobian_blocks = BLOCKS

    def _log_jacobian(self) -> Array:
        """[[J, dJ/dθ · ρ], [0, J]] with J = Jr(θ)⁻¹, since a rotation turns vectors as it turns its own tangents."""
        R, _ = self._parts()
        _, rhos = self._split(self.log())
        J = R._log_jacobian()
        return self._triangular(J, [R._log_jacobian_along(rho) for rho in rhos], J)


class SE3(Spatial):
    """Poses in space.

    >>> world_from_body = SE3.from_parts(rotation=SO3.exp([0, 0, np.pi / 2]), translation=[1, 0, 0])
    >>> world_from_body.apply([1, 0, 0]).round(3)
    array([1., 1., 0.])
    """

    __slots__ = ()
    _linear_group = SO3

    @classmethod
    def from_scipy(cls, transform: Any) -> Self:
        """The same poses as a `scipy.spatial.transform.RigidTransform`.

        >>> SE3.from_scipy(SE3.random(5).as_scipy()).shape
        (5,)
        """
        from scipy.spatial.transform import RigidTransform

        if not isinstance(transform, RigidTransform):
            raise InputError(f"SE3.from_scipy got {type(transform).__name__}; it needs SciPy's RigidTransform")
        return cls.from_matrix(transform.as_matrix())

    def as_scipy(self) -> Any:
        """The same poses as a `scipy.spatial.transform.RigidTransform`.

        >>> SE3.exp([1, 2, 3, 0, 0, 0]).as_scipy().translation
        array([1., 2., 3.])
        """
        from scipy.spatial.transform import RigidTransform

        return RigidTransform(libraries.to_numpy(self.as_matrix()), normalize=False, copy=False)
