"""Which blocks to eliminate at once, and how to cut the rows into chunks that each hold all rows of some of them.

*Satellites* are blocks no two of which share a row, such as the points of a bundle adjustment. Their part of H is
block diagonal. The other blocks are *kept*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Pointer, kernel
from hatvee.sparse.graph import group_by
from hatvee.sparse.pattern import Pattern

CHUNK = 1 << 20  # numbers of the Jacobian, which stay in the cache between two passes over them

# Work is counted in the operations of a dense factorisation that take as long.
PRODUCT_WORK = 16  # for each number of J, in a product with the Schur complement
PAIR_WORK = 8  # for each number that a pair of rows adds to the complement


class RowShape(NamedTuple):
    """The Jacobian of each row of a group."""

    height: int
    widths: Sequence[int]  # of the slots

    @property
    def size(self) -> int:
        return self.height * sum(self.widths)


class Run(NamedTuple):
    """Some rows of a group, in the order of their satellites."""

    group: int
    rows: slice | np.ndarray


class Cut(NamedTuple):
    """All rows of a range of satellites. If that is empty, it is some rows that have none."""

    satellites: range  # counted among the satellites
    runs: list[Run]


class Satellites:
    """Each group offers the slot whose blocks are in the fewest rows. Satellites are the blocks in no other slot.

    One that is in more rows than most kept blocks is kept too, since it would fill the complement. If the satellites
    make up less than half of the unknowns, eliminating them would gain little, and there are none.
    """

    def __init__(self, pattern: Pattern) -> None:
        count = len(pattern.sizes)
        degrees = np.zeros(count + 1, np.int32)  # the last is that of block -1
        for cliques in pattern.groups:
            _count(cliques.size, cliques, degrees)
        self.slots = [_least_busy_slot(cliques, degrees) for cliques in pattern.groups]

        mask = degrees > 0
        for cliques, offered in zip(pattern.groups, self.slots, strict=True):
            _rule_out(*cliques.shape, cliques, offered, mask)
        kept_degrees = degrees[~mask & (degrees > 0)]
        if len(kept_degrees):
            mask &= degrees <= np.median(kept_degrees)
        self.mask = mask[:-1]
        if 2 * pattern.sizes[self.mask].sum() < pattern.size:
            self.mask[:] = False
        self.degrees = degrees[:-1][self.mask]  # the number of rows of each satellite
        self.kept_sizes = pattern.sizes[~self.mask]
        self.pattern = pattern

    def forming_work(self) -> float:
        """That of writing out the Schur complement."""
        pairs = np.sum(self.degrees * (self.degrees + 1.0)) / 2
        return float(PAIR_WORK * pairs * self.kept_sizes.mean() ** 2) if len(self.kept_sizes) else 0.0

    def cuts(self, shapes: Sequence[RowShape]) -> list[Cut]:
        """All rows, in chunks of about `CHUNK` numbers."""
        groups = self.pattern.groups
        count = len(self.degrees)
        total = sum(len(cliques) * shape.size for cliques, shape in zip(groups, shapes, strict=True))
        shares = np.linspace(0, self.degrees.sum(), math.ceil(total / CHUNK), endpoint=False)
        bounds = np.unique([*self.degrees.cumsum().searchsorted(shares), count])
        cuts = [Cut(range(low, high), []) for low, high in pairwise(bounds.tolist())]
        loose = []
        key_of = numbering(self.mask) + 1  # 0 for no satellite
        for group, (cliques, shape) in enumerate(zip(groups, shapes, strict=True)):
            keys = key_of[cliques[:, self.slots[group]]]
            order = None if (keys[1:] >= keys[:-1]).all() else group_by(keys, count + 1).items
            firsts = (keys if order is None else keys[order]).searchsorted((bounds + 1).astype(keys.dtype)).tolist()
            for cut, (first, end) in zip(cuts, pairwise(firsts), strict=True):
                if end > first:
                    cut.runs.append(_run(group, order, first, end))
            starts = range(0, firsts[0], max(CHUNK // shape.size, 1))
            loose += [Cut(range(0), [_run(group, order, *ends)]) for ends in pairwise([*starts, firsts[0]])]
        return cuts + loose


def numbering(mask: np.ndarray) -> np.ndarray:
    """Each block's number among those of the mask, or -1. Block -1 has one too."""
    numbers = np.full(len(mask) + 1, -1, np.int32)
    numbers[:-1][mask] = np.arange(np.count_nonzero(mask), dtype=np.int32)
    return numbers


@kernel
def _count(count: int, blocks: Pointer, degrees: Pointer) -> None:
    for k in range(count):
        if blocks[k] >= 0:
            degrees[blocks[k]] += 1


@kernel
def _rule_out(rows: int, slots: int, cliques: Pointer, offered: int, mask: Pointer) -> None:
    """Take the blocks of all other slots out of the mask."""
    for slot in range(slots):
        for row in range(0 if slot == offered else rows):
            if cliques[row * slots + slot] >= 0:
                mask[cliques[row * slots + slot]] = False


def _least_busy_slot(cliques: np.ndarray, degrees: np.ndarray) -> int:
    """Some rows are enough to tell. A slot whose blocks are all absent comes last."""
    sample = cliques[:: max(len(cliques) // 1000, 1)]
    present = (sample >= 0).sum(axis=0)
    return int(np.where(present, degrees[sample].sum(axis=0) / np.maximum(present, 1), np.inf).argmin())


def _run(group: int, order: np.ndarray | None, first: int, end: int) -> Run:
    return Run(group, slice(first, end) if order is None else order[first:end])
