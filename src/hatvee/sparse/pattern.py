"""Which blocks of a symmetric matrix meet, and how large they are. Nothing is analysed here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError


class Pattern:
    """Blocks of the given `sizes`, joined by `groups` of cliques: arrays (N, K) of blocks, with -1 for none.

    Each of a group's K columns is a *slot*. Block b is `offsets[b]:offsets[b + 1]` of every vector.

    >>> Pattern([6, 3, 3], [[[0, 1], [0, 2]]]).size
    12
    """

    def __init__(self, sizes: ArrayLike, groups: Sequence[ArrayLike]) -> None:
        self.sizes = _integers(sizes, "sizes", 1).astype(np.int64)
        self.smallest = int(self.sizes.min()) if len(self.sizes) else 1
        if self.smallest < 1:
            raise InputError(f"a block has size {self.smallest}; sizes must be 1 or more")
        self.groups = [_checked_cliques(cliques, group, len(self.sizes)) for group, cliques in enumerate(groups)]
        self.offsets = np.concatenate([[0], self.sizes]).cumsum()
        self.size = int(self.offsets[-1])
        self.uniform = self.size == self.smallest * len(self.sizes)  # whether all blocks have one size
        self._slots: dict[tuple[int, ...], np.ndarray] = {}

    def has_graph_of(self, other: Pattern) -> bool:
        """Whether the two differ at most in the sizes of their blocks."""
        if len(self.sizes) != len(other.sizes) or len(self.groups) != len(other.groups):
            return False
        return all(map(np.array_equal, self.groups, other.groups))

    def slots(self, group: int, widths: Sequence[int]) -> np.ndarray:
        """Where each slot of a group begins among a Jacobian's columns, and last the number of columns."""
        key = (group, *widths)
        if key not in self._slots:
            self._check_widths(group, widths)
            self._slots[key] = np.array([0, *accumulate(map(int, widths))])
        return self._slots[key]

    def coordinates(self, cliques: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Where each column of each clique's Jacobian lies in a vector, (N, D). Those of absent blocks lie at `size`.

        >>> pattern = Pattern([2, 2], [[[1, -1]]])
        >>> pattern.coordinates(pattern.groups[0], pattern.slots(0, (2, 2))).tolist()
        [[2, 3, 4, 4]]
        """
        slot, within_slot = _columns(*slots.tolist())
        block_starts = self.offsets.take(cliques)  # block -1 takes the last offset, which is `size`
        return np.minimum(block_starts.take(slot, axis=1) + within_slot, self.size)

    def _check_widths(self, group: int, given: Sequence[int]) -> None:
        cliques = self.groups[group]
        widths = _integers(given, "widths", 1)
        if len(widths) != cliques.shape[1] or any(width < 0 for width in given):
            raise InputError(f"widths is {given}; group {group} has {cliques.shape[1]} slots")
        if self.uniform and all(width == self.smallest for width in given):
            return
        wrong = (np.append(self.sizes, 0)[cliques] != widths) & (cliques >= 0)
        if wrong.any():
            row, slot = np.argwhere(wrong)[0]
            raise InputError(
                f"slot {slot} of group {group} is {widths[slot]} wide, but in row {row} it holds "
                f"a block of size {self.sizes[cliques[row, slot]]}"
            )


def _checked_cliques(given: ArrayLike, group: int, blocks: int) -> np.ndarray:
    """A private copy, since native code trusts what is checked here."""
    cliques = _integers(given, f"group {group}", 2)
    for block in cliques.min(initial=-1), cliques.max(initial=-1):
        if not -1 <= block < blocks:
            raise InputError(f"group {group} names block {block}; there are {blocks} blocks")
    return np.array(cliques, np.int32, order="C")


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
