"""A pattern together with the analysis that its Cholesky factor needs.

The sparse modules are imported only when a matrix is large enough for them, since they bring the compiler along.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hatvee.lazy import lazy
from hatvee.sparse.dense import DenseMatrix
from hatvee.sparse.interface import Cholesky, Matrix, RowsOfJ
from hatvee.sparse.pattern import Pattern

if TYPE_CHECKING:
    from hatvee.sparse.analysis import Analysis
    from hatvee.sparse.layout import Layout

DENSE_LIMIT = 128  # scalars; up to here dense algebra costs far less than compiling the loops


class Structure(Pattern):
    """A pattern that has been analysed, and makes matrices.

    If the structure `like` has the same graph, its analysis is shared. Otherwise that argument is ignored.

    >>> Structure([6, 3, 3], [[[0, 1], [0, 2]]]).size
    12
    """

    def __init__(self, sizes: ArrayLike, groups: Sequence[ArrayLike], like: Structure | None = None) -> None:
        super().__init__(sizes, groups)
        self.analysis: Analysis | None = None  # a dense matrix needs none
        if like is not None and self.has_graph_of(like):
            self.analysis = like.analysis
            self.groups = like.groups  # one copy is enough
        if self.analysis is None and self.size > DENSE_LIMIT:
            self.analysis = self._analyze()

    def resized(self, sizes: ArrayLike) -> Structure:
        """The same graph with other sizes, one for all blocks or one each. It is not analysed again.

        >>> Structure([6, 6], [[[0, 1]]]).resized(3).size
        6
        """
        return Structure(np.broadcast_to(sizes, self.sizes.shape), self.groups, like=self)

    def matrix(self) -> Matrix:
        """A new matrix of zeros.

        >>> Structure([2], []).matrix().diagonal()
        array([0., 0.])
        """
        if self.size <= DENSE_LIMIT:
            return DenseMatrix(self)
        from hatvee.sparse.blocks import BlockMatrix

        return BlockMatrix(self, self.layout)

    def factor_of_rows(self, H: Matrix, groups: Sequence[RowsOfJ], fixed: np.ndarray) -> Cholesky | None:
        """The factor of H = JᵀJ, with free directions frozen, made from the rows of J to twice the usual digits.

        This is much dearer than `factorize`, and gives None where it would take more than some seconds longer.
        """
        from hatvee.sparse.givens import GivensCholesky

        factor = GivensCholesky(H, self.layout)
        return factor if factor.rotate_in(groups, fixed) else None

    @lazy
    def layout(self) -> Layout:
        """Where each number of a sparse matrix and of its factor is stored."""
        from hatvee.sparse.layout import Layout

        return Layout(self, self.analysis or self._analyze())

    def _analyze(self) -> Analysis:
        from hatvee.sparse.analysis import Analysis

        return Analysis(self)
