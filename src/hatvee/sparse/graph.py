"""From cliques to a graph: its distinct edges, and lists of things by key."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from hatvee.errors import LimitError
from hatvee.native.kernels import Pointer, kernel
from hatvee.native.kernels.basics import at, short_loop

Index = np.int32


def indices(count: int, value: int | None = None) -> np.ndarray:
    """An array of this many indices, which is short enough to be indexed by one."""
    if count >= 2**31 - 1:
        raise LimitError(f"the sparse analysis needs a list of {count:,} blocks; the limit is {2**31 - 2:,}")
    array = np.empty(count, Index)
    if value is not None:
        array.fill(value)
    return array


def group_by(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable counting sort: `items[start[k]:start[k + 1]]` are the places of key k, for k < count."""
    start, items = indices(count + 2, 0), indices(len(keys))
    _group_by(len(keys), count, keys, start, items)
    return start[:-1], items


@kernel
def _group_by(n: int, count: int, *arrays: Pointer) -> None:
    keys, start, items = arrays
    for i in range(n):
        start[keys[i] + 2] += 1
    for k in range(count):
        start[k + 2] += start[k + 1]
    for i in range(n):
        items[start[keys[i] + 1]] = i
        start[keys[i] + 1] += 1


def edges(n: int, groups: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The ends of the distinct edges, (2, E), and for each group the edge of each pair of slots in each row.

    The latter are arrays (K (K - 1) / 2, N), with the pairs in the order (0, 1), (0, 2), ..., (1, 2), ...
    Where a pair is no edge, because a block is absent or meets itself, the number means nothing.
    """
    bounds = [0, *accumulate(map(count_pairs, groups))]
    low, high, first, second = indices(4 * bounds[-1]).reshape(4, -1)
    for cliques, place in zip(groups, bounds, strict=False):
        _list_pairs(n, *cliques.shape, cliques, low[place:], high[place:])
    edge = indices(len(low), 0)
    count = _number_edges(n, *group_by(low, n + 1), high, indices(n, -1), first, second, edge)
    return np.array([first[:count], second[:count]]), [edge[a:b] for a, b in pairwise(bounds)]


def count_pairs(cliques: np.ndarray) -> int:
    return cliques.size * (cliques.shape[1] - 1) // 2


@kernel
def _list_pairs(n: int, N: int, K: int, *arrays: Pointer) -> None:
    """The lesser and the greater block of each pair. Where it is no edge, the lesser is given as n."""
    cliques, low, high = arrays
    for a in range(K):
        for b in range(a + 1, K):
            for row in range(N):
                short_loop()
                i, j = cliques[row * K + a], cliques[row * K + b]
                i, j = (i, j) if i < j else (j, i)
                low[row], high[row] = i if 0 <= i < j else n, j
            low, high = at(low, N), at(high, N)


@kernel
def _number_edges(n: int, *arrays: Pointer) -> int:
    start, pairs, high, latest, first, second, edge = arrays
    count = 0
    for i in range(n):
        own = count
        for p in range(start[i], start[i + 1]):
            short_loop()
            j = high[pairs[p]]
            if latest[j] < own:
                latest[j], first[count], second[count] = count, i, j
                count += 1
            edge[pairs[p]] = latest[j]
    return count


def adjacency(n: int, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The neighbours of vertex i are `neighbors[start[i]:start[i + 1]]`."""
    start, items = group_by(ends.ravel(), n)
    return start, ends[::-1].take(items)
