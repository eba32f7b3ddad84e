"""The independent parts of a system: sets of variables that no row joins. A wholly fixed variable joins nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from hatvee.errors import every
from hatvee.groups import Manifold
from hatvee.lazy import lazy
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.solver.rows import Rows
from hatvee.solver.space import Space

LONG_RUN = 8  # numbers, on average


class Partition:
    """Parts are numbered in the order of their first blocks. What is wholly fixed has the part -1."""

    def __init__(self, space: Space, rows: Sequence[Rows], cliques: Callable[[Rows], np.ndarray]):
        self._space = space
        self._rows = rows
        self.count = len(space.sizes)
        self.of_block = np.arange(self.count + 1)  # its last entry is that of block -1
        joining = [group for group in rows if sum(map(space.moves, group.manifolds)) > 1]
        if joining and self.count > 1:
            parents = self.of_block[:-1]
            for group in joining:
                _join(group.count, len(group.places), cliques(group), parents)
            self.count = _number_trees(len(parents), parents)
        self.of_block[-1] = -1

    @property
    def joins_blocks(self) -> bool:
        """Whether some part has more than one variable."""
        return self.count < len(self._space.sizes)

    @lazy
    def sizes(self) -> np.ndarray:
        """The number of coordinates that each part has in a step."""
        if not self.joins_blocks:
            return self._space.sizes
        return np.bincount(self.of_block[:-1], self._space.sizes).astype(np.int64)

    @lazy
    def of_variables(self) -> dict[type[Manifold], np.ndarray]:
        """The part of each variable, by place."""
        if not self.joins_blocks:
            return self._space.blocks
        return {M: self.of_block[blocks] for M, blocks in self._space.blocks.items()}

    @lazy
    def of_rows(self) -> list[np.ndarray]:
        """The part of each row, for each group."""
        return [self._of_group(group) for group in self._rows]

    @lazy
    def rows(self) -> list[Members]:
        """The rows of each part, for each group."""
        if all(map(self._is_in_one_part, self._rows)):
            return [Members(np.array([0, group.count])) for group in self._rows]
        return [Members.sorted(owners, self.count) for owners in self.of_rows]

    @lazy
    def row_counts(self) -> np.ndarray:
        """How many rows each part has in all."""
        counts = [members.counts for members in self.rows]
        return reduce(np.add, counts) if counts else np.zeros(self.count, np.int64)

    # Numbers that go with the coordinates of a step

    @lazy
    def _of_coordinates(self) -> np.ndarray:
        return self.of_block[:-1].repeat(self._space.sizes)

    @lazy
    def _runs(self) -> Runs:
        return Runs(self._of_coordinates, self.count)

    def total(self, numbers: np.ndarray) -> np.ndarray:
        """Each part's sum over its coordinates."""
        return self._runs.total(numbers)

    def any(self, mask: np.ndarray) -> np.ndarray:
        return self.total(mask) > 0

    def spread(self, by_part: np.ndarray) -> np.ndarray:
        """For each coordinate, the entry of its part."""
        return self._runs.spread(by_part)

    def coordinates_of(self, parts: np.ndarray) -> np.ndarray:
        """A row for each of these parts. Short ones are filled up with the position just past the end of a step."""
        members = Members.sorted(self._of_coordinates, self.count)
        counts = members.counts[parts, None]
        columns = np.arange(counts.max(initial=0))
        own = members.at(members.first[parts, None] + np.minimum(columns, counts - 1))
        return np.where(columns < counts, own, len(self._of_coordinates))

    # Numbers that go with rows

    def totals(self, numbers: Sequence[np.ndarray]) -> np.ndarray:
        """Each part's sum of a number for each row, and last that of the rows which belong to no part."""
        total = np.zeros(self.count + 1)
        for owners, own in zip(self.of_rows, numbers, strict=True):
            total += np.bincount(owners + 1, own, self.count + 1)
        return np.concatenate([total[1:], total[:1]])

    def _is_in_one_part(self, group: Rows) -> bool:
        """Whether there is only one part, and each of these rows has a variable that moves."""
        if self.count != 1:
            return False
        return any(map(self._space.all_move, group.manifolds)) or every(self._of_group(group) == 0)

    def _of_group(self, group: Rows) -> np.ndarray:
        if self.count == 1 and any(map(self._space.all_move, group.manifolds)):
            return np.zeros(group.count, np.int64)
        owners = None
        for M, places in zip(group.manifolds, group.places, strict=True):
            if self._space.moves(M):
                own = places if self.follows_places(M) else self.of_variables[M].take(places)
                owners = own if owners is None else np.maximum(owners, own)
        if owners is None or not owners.ndim:
            return np.full(group.count, -1 if owners is None else owners)
        return np.ascontiguousarray(owners)

    def follows_places(self, M: type[Manifold]) -> bool:
        """Whether each variable's part is its place, as in a plain batch of problems. That spares a look-up."""
        blocks = self._space.blocks[M]
        return not self.joins_blocks and blocks[0] == 0 and blocks[-1] == len(blocks) - 1


class Runs:
    """Numbers that each belong to a part. A run of them in one part is summed ten times as fast as scattered ones."""

    def __init__(self, owners: np.ndarray, parts: int):
        self._parts = parts
        self._owners = owners
        self._starts = None
        changes = (owners[1:] != owners[:-1]).nonzero()[0] + 1
        if LONG_RUN * (len(changes) + 1) <= len(owners):
            bounds = np.concatenate([[0], changes, [len(owners)]])
            self._starts = bounds[:-1]
            self._lengths = bounds[1:] - self._starts
            self._owners = owners[self._starts]

    def total(self, numbers: np.ndarray) -> np.ndarray:
        """Each part's sum."""
        if self._starts is not None:
            numbers = np.add.reduceat(numbers, self._starts, dtype=np.float64)
        return np.bincount(self._owners, numbers, self._parts)

    def spread(self, by_part: np.ndarray) -> np.ndarray:
        """For each number, the entry of its part."""
        picked = by_part[self._owners]
        return picked if self._starts is None else picked.repeat(self._lengths)


class Members:
    """Things that each belong to a part or to none, sorted by part.

    Those of part k are `order[first[k]:first[k + 1]]`. There is no `order` if they are sorted as they stand.
    """

    def __init__(self, first: np.ndarray, order: np.ndarray | None = None):
        parts = len(first) - 1
        self.first = first
        self.order = order
        self.counts = self.first[1:] - self.first[:-1]
        self.most = int(self.counts[self.counts.argmax()]) if parts else 0  # of a few, far quicker than `max`
        self.is_even = self.most * parts == first.item(-1) - first.item(0)  # whether all parts have as many

    @classmethod
    def sorted(cls, owners: np.ndarray, parts: int) -> Members:
        """From the part of each thing."""
        first = np.empty(parts + 1, np.int64)
        order = np.empty(len(owners), np.int64)
        return cls(first, order if _sort(len(owners), owners, parts, first, order) else None)

    def of(self, parts: np.ndarray) -> np.ndarray:
        """The members of these parts, in their original order."""
        counts = self.counts[parts]
        starts = self.first[parts] - (counts.cumsum() - counts)
        return np.sort(self.at(starts.repeat(counts) + np.arange(counts.sum())))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The members at these positions of the sorted order."""
        return positions if self.order is None else self.order[positions]

    @property
    def strays(self) -> np.ndarray:
        """The things that belong to no part."""
        return self.at(np.arange(self.first[0]))


@inline
def _root(parents: Pointer, block: int) -> int:
    while parents[block] != block:
        parents[block] = parents[parents[block]]  # halves the path for the next search
        block = parents[block]
    return block


@kernel
def _join(rows: int, slots: int, cliques: Pointer, parents: Pointer) -> None:
    """Union and find. A block's parent never comes after it, so the root of a tree is its first block."""
    for row in range(rows):
        root = -1
        for slot in range(slots):
            block = cliques[row * slots + slot]
            if block >= 0:
                other = _root(parents, block)
                if root < 0:
                    root = other
                parents[max(root, other)] = min(root, other)
                root = min(root, other)


@kernel
def _number_trees(blocks: int, parents: Pointer) -> int:
    """Replace each parent by the number of its tree, and count the trees."""
    trees = 0
    for block in range(blocks):
        if parents[block] == block:
            parents[block] = trees
            trees += 1
        else:
            parents[block] = parents[parents[block]]
    return trees


@kernel
def _sort(count: int, owners: Pointer, parts: int, first: Pointer, order: Pointer) -> int:
    """A stable counting sort. It gives 0, and leaves `order` alone, if the owners are sorted already."""
    descents = 0
    for thing in range(1, count):
        descents += 1 if owners[thing] < owners[thing - 1] else 0
    if not descents:
        _find_firsts(count, owners, parts, first)
        return 0

    # Let first[k + 1] count part k, then mark its start, and then move to its end while the part is filled.
    for k in range(parts + 1):
        first[k] = 0
    for thing in range(count):
        first[owners[thing] + 1] += 1
    start = 0
    for k in range(parts + 1):
        members = first[k]
        first[k] = start
        start += members
    for thing in range(count):
        k = owners[thing] + 1
        order[first[k]] = thing
        first[k] += 1
    return 1


@inline
def _find_firsts(count: int, owners: Pointer, parts: int, first: Pointer) -> None:
    """Where each part begins among sorted owners. It is sought as far on as the last one lay, which is often right."""
    position = 0
    stride = 0
    for part in range(parts + 1):
        before = position
        position = min(position + stride, count)
        while position > before and owners[position - 1] >= part:
            position -= 1
        while position < count and owners[position] < part:
            position += 1
        first[part] = position
        stride = position - before
