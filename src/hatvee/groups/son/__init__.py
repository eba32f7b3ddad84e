"""SO(n) and SE(n): the group for each dimension.

SE(n) stores the translation, then the rotation. Its tangent is (ρ, θ), and its formulas are those of `Affine`.
"""

from __future__ import annotations

from hatvee.errors import LimitError
from hatvee.groups.affine import Rigid
from hatvee.groups.manifold import Array, dimension, made_by
from hatvee.groups.rotation import Rotation
from hatvee.groups.se2 import SE2
from hatvee.groups.se3 import SE3
from hatvee.groups.so2 import SO2
from hatvee.groups.so3 import SO3
from hatvee.groups.son import skew
from hatvee.groups.son.matrices import MatrixRotation, RotationN, Sizeable
from hatvee.groups.son.so4 import Rotation4

MAX_DIMENSION = 2048


class RigidN(Sizeable, Rigid[MatrixRotation]):
    """The base of every SE(n) above SE(3).

    >>> hv.SE(4).from_parts(translation=[1, 2, 3, 4]).apply([1, 0, 0, 0])
    array([2., 2., 3., 4.])
    """

    __slots__ = ()

    def _log(self) -> Array:
        """As in `Affine`, but both parts share one Log of the rotation, so a derivative passes through it once."""
        R, (t,) = self._parts()
        A = R._log_matrix()
        return self._merge(R.vee(A), [skew.unwound(A, t)])


def SO(n: int) -> type[Rotation]:
    """The group of rotations in n dimensions. `SO(2)` is `SO2`, and `SO(3)` is `SO3`.

    >>> hv.SO(3) is SO3, hv.SO(10).dof
    (True, 45)
    """
    n = _checked(n, "SO")
    if n <= 3:
        return SO2 if n == 2 else SO3
    sizes = {"dof": n * (n - 1) // 2, "param_size": n * n, "matrix_size": n, "point_size": n}
    return made_by(("SO", n), Rotation4 if n == 4 else RotationN, f"SO({n})", sizes)


def SE(n: int) -> type[Rigid]:
    """The group of rotations and translations in n dimensions. `SE(2)` is `SE2`, and `SE(3)` is `SE3`.

    >>> hv.SE(3) is SE3, hv.SE(4).dof
    (True, 10)
    """
    n = _checked(n, "SE")
    if n <= 3:
        return SE2 if n == 2 else SE3
    return made_by(("SE", n), RigidN, f"SE({n})", {"_linear_group": SO(n)})


def _checked(n: int, name: str) -> int:
    n = dimension(n, 2, name)
    if n > MAX_DIMENSION:
        raise LimitError(f"{name}(n) got {n}; the limit is n = {MAX_DIMENSION}")
    return n
