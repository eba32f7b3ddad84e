"""The factor of a small semidefinite matrix, for traced values. Its pivots count as zero where `sparse`'s do."""

from __future__ import annotations

import numpy as np

from hatvee.groups import Array
from hatvee.lazy import lazy
from hatvee.sparse.interface import NEGLIGIBLE, ROUNDING


class Factor:
    """V A Vᵀ = diag(pivots). Row j of V moves coordinate j by 1, and lets the earlier ones follow freely.

    Coordinates that are `held` stay zero. Where a pivot is lost in rounding, its row of V is a `free` direction.
    """

    def __init__(self, A: Array, held: Array):
        diagonal = np.diagonal(A)
        rest = A  # the Schur complement
        later = np.eye(len(A))  # the rows of V that are still to be finished
        rows = []
        inverses = []
        free = []
        for j in range(len(A)):
            v = later[0]
            pivot = rest[0, 0]
            sound = (pivot > NEGLIGIBLE * diagonal[j]) & (pivot > ROUNDING * np.sum(v * v * diagonal))
            inverse = np.where(sound & ~held[j], 1 / pivot, 0.0)
            rows.append(v)
            inverses.append(inverse)
            free.append(~sound & ~held[j])
            if len(rest) > 1:
                ratios = inverse * rest[1:, 0]
                later = later[1:] - np.outer(ratios, v)
                rest = rest[1:, 1:] - np.outer(ratios, rest[1:, 0])
        self._inverses = np.stack(inverses)
        self.V = np.stack([row + 0 * self._inverses for row in rows])
        self.free = np.stack(free)

    def solve(self, b: Array) -> Array:
        """A solution of A x = b, which is zero on one coordinate of each free direction."""
        return (self._inverses * (self.V @ b)) @ self.V

    def without_free_part(self, x: Array) -> Array:
        """The step that leaves the free directions as they started."""
        amounts = self._gram.solve(self.V @ x)
        return np.where(np.any(self.free), x - amounts @ self.V, x)

    @lazy
    def _gram(self) -> Factor:
        return Factor(self.V @ self.V.T, held=~self.free)
