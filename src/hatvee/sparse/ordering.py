"""An order of elimination that keeps the factor sparse: approximate minimum degree on a quotient graph.

The method is that of Amestoy, Davis and Duff. An eliminated vertex becomes an *element*, which stands for the
clique of its members. Each remaining *variable* lists its elements and then its neighbouring variables.
Variables with equal lists merge into one, whose weight is their number. The next pivot is chosen by
an estimate of its fill rather than by its degree alone.
"""

from __future__ import annotations

import math

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import short_loop
from hatvee.sparse.graph import Index, group_by, indices

GRADES = 4  # buckets for each unit of degree
HUB = 8  # a vertex is a satellite when each of its neighbours has this many times its degree


def minimum_degree(start: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """The vertices of a graph in their order of elimination.

    Each elimination scans the lists of the pivot's neighbours, which is quadratic in the degree of a hub. So
    the satellites of hubs, such as points among cameras, go first and all at once. Hubs that remain go last.
    """
    n = len(start) - 1
    satellite = indices(n)
    if _find_satellites(n, start, neighbors, satellite):
        start, neighbors = _without(satellite, start, neighbors)
    lists = indices(3 * len(neighbors) + 2 * n + 1)
    lists[: len(neighbors)] = neighbors
    turn, marks = indices(n), np.empty((2, n), np.int64)
    zeros, links = np.zeros((5, n), Index), np.full((4, n), -1, Index)
    buckets = indices((1 + GRADES) * n + 2, n), indices(n + 1)
    _eliminate(n, len(lists), satellite, start.copy(), lists, turn, *marks, *zeros, *buckets, *links)
    return group_by(turn, n + 2)[1]


@kernel
def _find_satellites(n: int, *arrays: Pointer) -> int:
    start, neighbors, satellite = arrays
    count = 0
    for i in range(n):
        p, least = start[i], HUB * (start[i + 1] - start[i])
        while p < start[i + 1] and start[neighbors[p] + 1] - start[neighbors[p]] >= least:
            p += 1
        satellite[i] = 1 if p == start[i + 1] and least > 0 else 0
        count += satellite[i]
    return count


def _without(satellite: np.ndarray, start: np.ndarray, neighbors: np.ndarray) -> tuple[np.ndarray, ...]:
    """The graph that eliminating the satellites leaves. The first pass only counts."""
    n, new_start = len(satellite), np.zeros_like(start)
    count = _bypass(n, False, start, neighbors, satellite, indices(n, -1), new_start, neighbors)
    memory.require(16 * count, f"the reduced graph of {n:,} variables")
    new_neighbors = indices(count)
    _bypass(n, True, start, neighbors, satellite, indices(n, -1), new_start, new_neighbors)
    return new_start, new_neighbors


@kernel
def _bypass(n: int, write: bool, *arrays: Pointer) -> int:
    start, neighbors, satellite, seen, new_start, new_neighbors = arrays
    end = 0
    for i in range(n):
        seen[i] = i
        for p in range(start[i], start[i] if satellite[i] else start[i + 1]):
            j = neighbors[p]
            low, high = (start[j], start[j + 1]) if satellite[j] else (p, p + 1)
            for q in range(low, high):
                if seen[neighbors[q]] != i:
                    seen[neighbors[q]] = i
                    if write:
                        new_neighbors[end] = neighbors[q]
                    end += 1
        new_start[i + 1] = end
    return end


@inline
def _score(degree: int, joined: int, weight: int) -> int:
    """About the root of a variable's fill, when `joined` of its neighbours are a clique already."""
    return int(GRADES * math.sqrt((degree * (degree - 1) - joined * (joined - 1)) / math.sqrt(weight)))


@inline
def _link(i: int, head: int, after: Pointer, before: Pointer) -> None:
    after[i], before[i] = after[head], head
    before[after[head]] = i
    after[head] = i


@inline
def _unlink(i: int, after: Pointer, before: Pointer) -> None:
    before[after[i]], after[before[i]] = before[i], after[i]


@kernel
def _eliminate(n: int, capacity: int, *arrays: Pointer) -> None:
    """Write each vertex's `turn`, from 1."""
    (
        satellite,
        start,  # of a vertex's list within `lists`
        lists,
        turn,
        outside,  # of an element: `clock` plus its weight outside the pivot, or 0 once it is absorbed
        seen,  # marks for comparing two lists
        length,  # of a vertex's list
        weight,  # of a variable: 0 once it is gone, negated while it belongs to the pivot
        elements,  # how many of a variable's list are elements
        degree,  # a bound on the weight of a variable's neighbours; the weight of an element's members
        digest,  # a hash of its list
        after,  # links the variables of one score into a list, which begins at n + 1 + score and ends at n
        before,
        hash_head,  # of each chain of variables with one digest
        hash_next,
        leader,  # the vertex that a variable was merged into
        pivots,
    ) = arrays
    base = end = start[n]  # the lists of elements lie from base to end
    left = 0
    for i in range(n):
        length[i], outside[i], seen[i] = start[i + 1] - start[i], 1, 0
        weight[i] = 0 if satellite[i] or length[i] > 10 * math.sqrt(n) else 1
        turn[i] = 0 if satellite[i] else n + 1
    for i in range(n):
        if weight[i]:
            left += 1
            for p in range(start[i], start[i] + length[i]):
                short_loop()
                degree[i] += weight[lists[p]]
            _link(i, n + 1 + _score(degree[i], 0, 1), after, before)
    count, mark, clock, lowest = 0, 0, 2, n + 1
    while left > 0:
        while after[lowest] == n:
            lowest += 1
        pivot = after[lowest]
        _unlink(pivot, after, before)
        left -= weight[pivot]
        weight[pivot] = 0

        # Make room by closing the gaps of absorbed elements. Those alive never outgrow the original graph.
        if end + n >= capacity:
            end = base
            for k in range(count):
                e = pivots[k]
                if outside[e]:
                    for p in range(length[e]):
                        lists[end + p] = lists[start[e] + p]
                    start[e] = end
                    end += length[e]

        # The new element: the members of the pivot's elements, which it absorbs, and the pivot's neighbours.
        first, size = end, 0
        for k in range(elements[pivot] + 1):
            if k < elements[pivot]:
                e = lists[start[pivot] + k]
                low, high, outside[e] = start[e], start[e] + length[e], 0
            else:
                low, high = start[pivot] + k, start[pivot] + length[pivot]
            for p in range(low, high):
                short_loop()
                i = lists[p]
                new = weight[i] > 0  # used as a factor, since the processor could not predict a branch on it
                size, weight[i] = size + new * weight[i], -abs(weight[i])
                lists[end], end = i, end + new

        # How much of each nearby element lies outside the new one.
        for q in range(first, end):
            i = lists[q]
            _unlink(i, after, before)
            for p in range(start[i], start[i] + elements[i]):
                short_loop()
                e = lists[p]
                fresh = clock + degree[e] if outside[e] < clock else outside[e]
                outside[e] = fresh + weight[i] if outside[e] else 0

        # Prune each member's list, and bound its degree outside the new element.
        clashes = False
        for q in range(first, end):
            i = lists[q]
            low = keep = start[i]
            reach = total = 0
            for p in range(low, low + elements[i]):
                short_loop()
                e = lists[p]
                alive = outside[e] > clock
                reach, total = reach + alive * (outside[e] - clock), total + alive * e
                outside[e] *= alive
                lists[keep], keep = e, keep + alive
            middle = keep
            for p in range(low + elements[i], low + length[i]):
                short_loop()
                j = lists[p]
                alive = weight[j] > 0
                reach, total = reach + alive * weight[j], total + alive * j
                lists[keep], keep = j, keep + alive
            if reach == 0:  # nothing outside: it goes with the pivot
                size += weight[i]
                left += weight[i]
                weight[i], leader[i] = 0, pivot
            else:
                lists[keep] = lists[middle]  # there is room: the pivot or an absorbed element has left
                lists[middle] = pivot
                elements[i], length[i] = middle - low + 1, keep - low + 1
                degree[i] = reach if reach < degree[i] else degree[i]
                digest[i] = (total * 2654435761 & 0xFFFFFFFF) * n >> 32
                hash_next[i], hash_head[digest[i]] = hash_head[digest[i]], i
                clashes |= hash_next[i] >= 0
        clock += n + 1

        # Merge members whose lists are equal.
        for q in range(first, end if clashes else first):
            i, hash_head[digest[lists[q]]] = hash_head[digest[lists[q]]], -1
            while i >= 0:
                j, marked = hash_next[i], False
                while j >= 0 and weight[i]:
                    if weight[j] and length[j] == length[i] and elements[j] == elements[i]:
                        if not marked:
                            mark, marked = mark + 1, True
                            for p in range(start[i], start[i] + length[i]):
                                short_loop()
                                seen[lists[p]] = mark
                        p = start[j]
                        while p < start[j] + length[j] and seen[lists[p]] == mark:
                            p += 1
                        if p == start[j] + length[j]:
                            weight[i] += weight[j]
                            weight[j], leader[j] = 0, i
                    j = hash_next[j]
                i = hash_next[i]

        # Put the members back into buckets.
        keep = first
        for q in range(first, end):
            i = lists[q]
            hash_head[digest[i]] = -1
            if weight[i]:
                weight[i], lists[keep] = -weight[i], i
                keep += 1
                bound = degree[i] + size if degree[i] + size < left else left
                degree[i] = bound - weight[i]
                bucket = n + 1 + _score(degree[i], size - weight[i], weight[i])
                _link(i, bucket, after, before)
                lowest = bucket if bucket < lowest else lowest
        start[pivot], length[pivot], degree[pivot], end = first, keep - first, size, keep
        turn[pivot], pivots[count] = count + 1, pivot
        count += 1

    # A merged variable shares its leader's turn.
    for i in range(n):
        top = j = i
        while leader[top] >= 0:
            top = leader[top]
        while j != top:
            turn[j], above, leader[j] = turn[top], leader[j], top
            j = above
