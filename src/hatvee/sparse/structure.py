"""Which blocks of a symmetric matrix meet, and how large they are."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.lazy import lazy
from hatvee.sparse.dense import DenseMatrix
from hatvee.sparse.interface import Matrix

if TYPE_CHECKING:
    from hatvee.sparse.layout import Layout

DENSE_LIMIT = 128  # scalars; up to here dense algebra costs far less than compiling the loops


class Structure:
    """Blocks of the given `sizes`, joined by `groups` of cliques: arrays (N, K) of blocks, -1 for none.

    >>> Structure([6, 3, 3], [[[0, 1], [0, 2]]]).size
    12
    """

    def __init__(self, sizes: ArrayLike, groups: Sequence[ArrayLike]) -> None:
        self.sizes = _integers(sizes, "sizes", 1).astype(np.int64)
        if (smallest := int(self.sizes.min()) if len(self.sizes) else 1) < 1:
            raise InputError(f"a block has size {smallest}; sizes must be 1 or more")
        given = [_integers(cliques, f"group {g}", 2) for g, cliques in enumerate(groups)]
        for g, cliques in enumerate(given):
            for block in cliques.min(initial=-1), cliques.max(initial=-1):
                if not -1 <= block < len(self.sizes):
                    raise InputError(f"group {g} names block {block}; there are {len(self.sizes)} blocks")
        # Private copies, since native code trusts what was checked here.
        self.groups = [np.array(cliques, np.int32, order="C") for cliques in given]
        self.offsets = np.append(0, self.sizes).cumsum()
        self.size = int(self.offsets[-1])
        self._common = smallest if self.size == smallest * len(self.sizes) else 0  # the size of all blocks, if any
        self._slots: dict[tuple[int, ...], np.ndarray] = {}
        self._analysis = None
        if self.size > DENSE_LIMIT:
            from hatvee.sparse.analysis import analyze

            self._analysis = analyze(self.sizes, self.groups)
            self.groups = list(self._analysis.groups)  # one copy is enough

    def resized(self, sizes: ArrayLike) -> Structure:
        """The same graph with other sizes, one for all blocks or one each. It is not analysed again.

        >>> Structure([6, 6], [[[0, 1]]]).resized(3).size
        6
        """
        return Structure(np.broadcast_to(sizes, self.sizes.shape), self.groups)

    def matrix(self) -> Matrix:
        """A new matrix of zeros.

        >>> Structure([2], []).matrix().diagonal()
        array([0., 0.])
        """
        if self._analysis is None:
            return DenseMatrix(self)
        from hatvee.sparse.blocks import BlockMatrix

        return BlockMatrix(self)

    @lazy
    def layout(self) -> Layout:
        """Where each number of a sparse matrix and of its factor is stored."""
        from hatvee.sparse.layout import Layout

        assert self._analysis is not None
        return Layout(self._analysis, self._common, self.sizes, self.offsets)

    def slots(self, group: int, widths: Sequence[int]) -> np.ndarray:
        """Where each slot of a group begins among a Jacobian's columns, and last their number."""
        key = (group, *widths)
        if key not in self._slots:
            cliques, wide = self.groups[group], _integers(widths, "widths", 1)
            if len(wide) != cliques.shape[1] or wide.min(initial=0) < 0:
                raise InputError(f"widths is {widths}; group {group} has {cliques.shape[1]} slots")
            if not self._common or (wide != self._common).any():
                self._check_widths(group, wide)
            self._slots[key] = np.array([0, *accumulate(wide.tolist())])
        return self._slots[key]

    def coordinates(self, cliques: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Where each column of each clique's Jacobian lies in a vector, (N, D). Those of absent blocks lie at `size`.

        >>> structure = Structure([2, 2], [[[1, -1]]])
        >>> structure.coordinates(structure.groups[0], structure.slots(0, (2, 2))).tolist()
        [[2, 3, 4, 4]]
        """
        slot, within = _columns(*slots.tolist())
        return np.minimum(self.offsets.take(cliques).take(slot, axis=1) + within, self.size)

    def _check_widths(self, group: int, wide: np.ndarray) -> None:
        cliques = self.groups[group]
        wrong = (np.append(self.sizes, 0)[cliques] != wide) & (cliques >= 0)
        if wrong.any():
            row, slot = np.argwhere(wrong)[0]
            raise InputError(
                f"slot {slot} of group {group} is {wide[slot]} wide, but in row {row} it holds "
                f"a block of size {self.sizes[cliques[row, slot]]}"
            )


@lru_cache(maxsize=256)
def _columns(*slots: int) -> tuple[np.ndarray, np.ndarray]:
    """The slot of each column of a Jacobian, and its place there."""
    slot = np.repeat(np.arange(len(slots) - 1), np.diff(slots))
    return slot, np.arange(len(slot)) - np.take(slots, slot)


def _integers(values: ArrayLike, name: str, ndim: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} is {array.dtype} of shape {array.shape}; it must be {ndim}-D integers")
    return array if array.dtype.kind == "i" else array.astype(np.int64)
