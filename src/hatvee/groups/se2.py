"""SE(2), poses in the plane.

Storage: (x, y, cos θ, sin θ). Tangent: (ρx, ρy, θ). The formulas are those of `Affine`.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from hatvee.groups.affine import Rigid
from hatvee.groups.manifold import Array
from hatvee.groups.so2 import SO2
from hatvee.runtime import Formula, finite_only


class SE2(Rigid[SO2]):
    """Poses in the plane.

    >>> (SE2.from_xyangle([1, 0, np.pi / 2]) @ SE2.from_xyangle([1, 0, 0])).translation.round(3)
    array([1., 1.])
    """

    __slots__ = ()
    _linear_group = SO2

    @classmethod
    def from_xyangle(cls, xya: Array) -> Self:
        """The poses at (x, y), turned by an angle in radians.

        >>> SE2.from_xyangle([1, 2, 0]).params
        array([1., 2., 1., 0.])
        """
        return cls._run.from_xyangle.make(xya)

    def as_xyangle(self) -> Array:
        """(x, y, angle), with the angle in (-π, π].

        >>> SE2.from_xyangle([1, 2, 3]).as_xyangle()
        array([1., 2., 3.])
        """
        return self._run.as_xyangle.call(self._data)

    @classmethod
    def _formulas(cls) -> dict[str, Formula]:
        return super()._formulas() | {
            "from_xyangle": cls._formula(
                "from_xyangle",
                lambda xya: cls._build(SO2.exp(xya[2:]), [xya[:2]]),
                (3,),
                rules=finite_only,
            ),
            "as_xyangle": cls._formula("as_xyangle", lambda X: np.hstack([X.translation, X.rotation.log()]), cls),
        }
