"""From cliques to a graph: its distinct edges, and the neighbours of each vertex."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hatvee.errors import LimitError
from hatvee.native.kernels import Pointer, kernel
from hatvee.native.kernels.basics import at, short_loop

Index = np.int32


class Lists(NamedTuple):
    """Lists that lie end to end. List k is `items[start[k]:start[k + 1]]`. A graph is a list of neighbours a vertex."""

    start: Pointer
    items: Pointer


class Edges(NamedTuple):
    """The distinct edges of some groups of cliques.

    `of_pairs` has an array for each group of N rows and K slots. It holds the edge of each pair of slots in each row,
    as (K (K - 1) / 2, N) flattened, with the pairs in the order (0, 1), (0, 2), ..., (1, 2), ... Where a pair is no
    edge, because a block is absent or meets itself, the number means nothing.
    """

    ends: np.ndarray  # (2, E)
    of_pairs: list[np.ndarray]


class _Pairs(NamedTuple):
    """Pairs of vertices."""

    lesser: Pointer
    greater: Pointer


def indices(count: int, value: int | None = None) -> np.ndarray:
    """An array of this many indices, which is short enough to be indexed by one."""
    if count >= 2**31 - 1:
        raise LimitError(f"the sparse analysis needs a list of {count:,} blocks; the limit is {2**31 - 2:,}")
    array = np.empty(count, Index)
    if value is not None:
        array.fill(value)
    return array


def group_by(keys: np.ndarray, count: int) -> Lists:
    """A stable counting sort. For each key below `count`, the list of its places in `keys`."""
    start = indices(count + 2, 0)
    items = indices(len(keys))
    _counting_sort(keys, len(keys), count, start, items)
    return Lists(start[:-1], items)


@kernel
def _counting_sort(keys: Pointer, n: int, count: int, start: Pointer, items: Pointer) -> None:
    """`start[k + 1]` first becomes the start of list k, and moves on to its end as the list is filled."""
    for i in range(n):
        start[keys[i] + 2] += 1
    for k in range(count):
        start[k + 2] += start[k + 1]
    for i in range(n):
        items[start[keys[i] + 1]] = i
        start[keys[i] + 1] += 1


def count_pairs(cliques: np.ndarray) -> int:
    return cliques.size * (cliques.shape[1] - 1) // 2


def find_edges(n: int, groups: Sequence[np.ndarray]) -> Edges:
    """The edges that the cliques make among n vertices."""
    bounds = [0, *accumulate(map(count_pairs, groups))]
    pairs = _Pairs(indices(bounds[-1]), indices(bounds[-1]))
    for cliques, first in zip(groups, bounds, strict=False):
        rows, slots = cliques.shape
        _list_pairs(n, cliques, rows, slots, _Pairs(pairs.lesser[first:], pairs.greater[first:]))

    by_lesser = group_by(pairs.lesser, n + 1)
    edges = _Pairs(indices(bounds[-1]), indices(bounds[-1]))
    edge_of_pair = indices(bounds[-1], 0)
    count = _number_edges(n, by_lesser, pairs.greater, indices(n, -1), edges, edge_of_pair)
    ends = np.array([edges.lesser[:count], edges.greater[:count]])
    return Edges(ends, [edge_of_pair[first:end] for first, end in pairwise(bounds)])


@kernel
def _list_pairs(n: int, cliques: Pointer, rows: int, slots: int, pairs: _Pairs) -> None:
    """Where a pair is no edge, its lesser block is given as n."""
    lesser, greater = pairs
    for a in range(slots):
        for b in range(a + 1, slots):
            for row in range(rows):
                short_loop()
                i = min(cliques[row * slots + a], cliques[row * slots + b])
                j = max(cliques[row * slots + a], cliques[row * slots + b])
                lesser[row] = i if 0 <= i < j else n
                greater[row] = j
            lesser = at(lesser, rows)
            greater = at(greater, rows)


@kernel
def _number_edges(
    n: int, by_lesser: Lists, greater: Pointer, latest_edge: Pointer, edges: _Pairs, edge_of_pair: Pointer
) -> int:
    """Give equal pairs one number, and count the numbers. `latest_edge` is the last that led up to each vertex."""
    count = 0
    for i in range(n):
        first_own_edge = count
        for p in range(by_lesser.start[i], by_lesser.start[i + 1]):
            short_loop()
            pair = by_lesser.items[p]
            j = greater[pair]
            if latest_edge[j] < first_own_edge:
                latest_edge[j] = count
                edges.lesser[count] = i
                edges.greater[count] = j
                count += 1
            edge_of_pair[pair] = latest_edge[j]
    return count


def adjacency(n: int, ends: np.ndarray) -> Lists:
    """The neighbours of each vertex."""
    by_end = group_by(ends.ravel(), n)
    other_ends = ends[::-1]
    return Lists(by_end.start, other_ends.take(by_end.items))
