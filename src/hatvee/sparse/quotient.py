"""Approximate minimum degree on a quotient graph, after Amestoy, Davis and Duff.

An eliminated vertex becomes an *element*, which stands for the clique of its members. Each remaining *variable*
lists its elements and then its neighbouring variables. Variables with equal lists merge into a supervariable, whose
weight is their number. The next pivot is chosen by an estimate of its fill rather than by its degree alone.

The inner loops multiply by a condition where one would write `if`, since the processor could not predict the branch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import short_loop
from hatvee.sparse.graph import Lists, indices

GRADES = 4  # buckets for each unit of degree


class _Quotient(NamedTuple):
    """The quotient graph. Each array but `lists` has a number for each vertex."""

    lists: Pointer  # those of the variables, and after them those of the elements
    start: Pointer  # of its list
    length: Pointer  # of its list
    elements: Pointer  # how many of a variable's list are elements
    weight: Pointer  # of a variable: 0 once it is gone, and negated while it is a member of the new element
    degree: Pointer  # a bound on the weight of a variable's neighbours; the weight of an element's members
    outside: Pointer  # of an element: `clock` plus its weight outside the new element, or 0 once it is absorbed
    leader: Pointer  # the vertex that a variable was merged into, or -1


class _Buckets(NamedTuple):
    """A doubly linked list of variables for each score. It begins at n + 1 + score, and ends at n."""

    after: Pointer
    before: Pointer


class _Hashes(NamedTuple):
    """Chains of variables whose lists have equal hashes, and so may be equal. A chain ends at -1."""

    digest: Pointer  # of each variable's list
    head: Pointer  # of each digest's chain
    next: Pointer
    seen: Pointer  # marks for comparing two lists


class _Element(NamedTuple):
    """The element that the pivot becomes. Its members are `lists[first:end]`."""

    pivot: int
    first: int
    end: int


def eliminate(graph: Lists, chosen: np.ndarray) -> np.ndarray:
    """The turn, from 1, at which each vertex of the mask `chosen` is eliminated. The others are ignored."""
    n = len(chosen)
    lists = indices(3 * len(graph.items) + 2 * n + 1)
    lists[: len(graph.items)] = graph.items
    quotient = _Quotient(
        lists,
        start=graph.start.copy(),
        length=graph.start[1:] - graph.start[:-1],
        elements=indices(n, 0),
        weight=chosen.astype(lists.dtype),
        degree=indices(n, 0),
        outside=np.ones(n, np.int64),
        leader=indices(n, -1),
    )
    buckets = _Buckets(after=indices((1 + GRADES) * n + 2, n), before=indices(n + 1))
    hashes = _Hashes(digest=indices(n, 0), head=indices(n, -1), next=indices(n), seen=np.zeros(n, np.int64))
    turn = indices(n, 0)
    _eliminate(n, len(lists), quotient, buckets, hashes, indices(n), turn)
    return turn


@kernel
def _eliminate(
    n: int, capacity: int, g: _Quotient, buckets: _Buckets, hashes: _Hashes, pivots: Pointer, turn: Pointer
) -> None:
    left = _fill_buckets(n, g, buckets)  # the weight of all variables
    base = g.start[n]  # the lists of elements lie from base to end
    end = base
    lowest = n + 1  # no bucket below this holds a variable
    clock = 2  # above every old value of `outside`
    mark = 0
    count = 0
    while left > 0:
        while buckets.after[lowest] == n:
            lowest += 1
        pivot = buckets.after[lowest]
        _unlink(buckets, pivot)
        left -= g.weight[pivot]
        g.weight[pivot] = 0

        if end + n >= capacity:
            end = _collect_garbage(g, pivots, count, base)
        new, size = _form_element(g, pivot, end)
        _measure_overlaps(g, buckets, new, clock)
        gone, any_clash = _prune_lists(n, g, hashes, new, clock)
        size -= gone
        left -= gone
        clock += n + 1
        if any_clash:
            mark = _merge_equal_variables(g, hashes, new, mark)
        end, lowest = _rescore(n, g, buckets, hashes, new, size, left, lowest)

        g.start[pivot] = new.first
        g.length[pivot] = end - new.first
        g.degree[pivot] = size
        pivots[count] = pivot
        count += 1
        turn[pivot] = count
    _follow_leaders(n, g.leader, turn)


# The steps, in the order in which they are taken


@inline
def _fill_buckets(n: int, g: _Quotient, buckets: _Buckets) -> int:
    """Give each variable its degree and its bucket, and count the variables."""
    count = 0
    for i in range(n):
        if g.weight[i]:
            count += 1
            for p in range(g.start[i], g.start[i] + g.length[i]):
                short_loop()
                g.degree[i] += g.weight[g.lists[p]]
            _link(buckets, i, n + 1 + _score(g.degree[i], 0, 1))
    return count


@inline
def _collect_garbage(g: _Quotient, pivots: Pointer, count: int, base: int) -> int:
    """Close the gaps of absorbed elements, and return the new end. Those alive never outgrow the original graph."""
    end = base
    for k in range(count):
        element = pivots[k]
        if g.outside[element]:
            for p in range(g.length[element]):
                g.lists[end + p] = g.lists[g.start[element] + p]
            g.start[element] = end
            end += g.length[element]
    return end


@inline
def _form_element(g: _Quotient, pivot: int, first: int) -> tuple[_Element, int]:
    """List the members of the pivot's elements, which it absorbs, and its neighbours. Also gives their weight."""
    end = first
    size = 0
    for k in range(g.elements[pivot] + 1):
        if k < g.elements[pivot]:
            element = g.lists[g.start[pivot] + k]
            low = g.start[element]
            high = low + g.length[element]
            g.outside[element] = 0
        else:
            low = g.start[pivot] + k
            high = g.start[pivot] + g.length[pivot]
        for p in range(low, high):
            short_loop()
            i = g.lists[p]
            is_new = g.weight[i] > 0
            size += is_new * g.weight[i]
            g.weight[i] = -abs(g.weight[i])
            g.lists[end] = i
            end += is_new
    return _Element(pivot, first, end), size


@inline
def _measure_overlaps(g: _Quotient, buckets: _Buckets, new: _Element, clock: int) -> None:
    """Take the members out of their buckets, and find how much of each of their elements lies outside the new one."""
    for q in range(new.first, new.end):
        i = g.lists[q]
        _unlink(buckets, i)
        for p in range(g.start[i], g.start[i] + g.elements[i]):
            short_loop()
            element = g.lists[p]
            so_far = clock + g.degree[element] if g.outside[element] < clock else g.outside[element]
            g.outside[element] = so_far + g.weight[i] if g.outside[element] else 0


@inline
def _prune_lists(n: int, g: _Quotient, hashes: _Hashes, new: _Element, clock: int) -> tuple[int, bool]:
    """Drop from each member's list what the new element covers, and bound the member's degree outside that.

    Gives the weight of the members that are eliminated along with the pivot, and whether any hashes clash.
    """
    gone = 0
    any_clash = False
    for q in range(new.first, new.end):
        i = g.lists[q]
        low = g.start[i]
        end = low
        outer_degree = 0
        checksum = 0
        for p in range(low, low + g.elements[i]):
            short_loop()
            element = g.lists[p]
            alive = g.outside[element] > clock
            outer_degree += alive * (g.outside[element] - clock)
            checksum += alive * element
            g.outside[element] *= alive
            g.lists[end] = element
            end += alive
        middle = end
        for p in range(low + g.elements[i], low + g.length[i]):
            short_loop()
            j = g.lists[p]
            alive = g.weight[j] > 0
            outer_degree += alive * g.weight[j]
            checksum += alive * j
            g.lists[end] = j
            end += alive

        if outer_degree == 0:  # mass elimination
            gone -= g.weight[i]
            g.weight[i] = 0
            g.leader[i] = new.pivot
        else:
            # The new element joins the list. There is room, since the pivot or an absorbed element has left.
            g.lists[end] = g.lists[middle]
            g.lists[middle] = new.pivot
            g.elements[i] = middle - low + 1
            g.length[i] = end - low + 1
            g.degree[i] = min(outer_degree, g.degree[i])
            digest = (checksum * 2654435761 & 0xFFFFFFFF) * n >> 32  # Knuth's multiplicative hash, below n
            hashes.digest[i] = digest
            hashes.next[i] = hashes.head[digest]
            hashes.head[digest] = i
            any_clash |= hashes.next[i] >= 0
    return gone, any_clash


@inline
def _merge_equal_variables(g: _Quotient, hashes: _Hashes, new: _Element, mark: int) -> int:
    """Merge the members whose lists are equal. `mark` is the last that `seen` holds, and the new one is returned."""
    for q in range(new.first, new.end):
        digest = hashes.digest[g.lists[q]]
        i = hashes.head[digest]
        hashes.head[digest] = -1
        while i >= 0:
            j = hashes.next[i]
            is_marked = False
            while j >= 0 and g.weight[i]:
                if g.weight[j] and g.length[j] == g.length[i] and g.elements[j] == g.elements[i]:
                    if not is_marked:
                        is_marked = True
                        mark += 1
                        for p in range(g.start[i], g.start[i] + g.length[i]):
                            short_loop()
                            hashes.seen[g.lists[p]] = mark
                    if _all_marked(g, j, hashes.seen, mark):
                        g.weight[i] += g.weight[j]
                        g.weight[j] = 0
                        g.leader[j] = i
                j = hashes.next[j]
            i = hashes.next[i]
    return mark


@inline
def _all_marked(g: _Quotient, i: int, seen: Pointer, mark: int) -> bool:
    p = g.start[i]
    end = p + g.length[i]
    while p < end and seen[g.lists[p]] == mark:
        p += 1
    return p == end


@inline
def _rescore(
    n: int, g: _Quotient, buckets: _Buckets, hashes: _Hashes, new: _Element, size: int, left: int, lowest: int
) -> tuple[int, int]:
    """Put the remaining members back into buckets. Gives the end of their list, and the lowest bucket."""
    end = new.first
    for q in range(new.first, new.end):
        i = g.lists[q]
        hashes.head[hashes.digest[i]] = -1
        if g.weight[i]:
            weight = -g.weight[i]
            g.weight[i] = weight
            g.lists[end] = i
            end += 1
            g.degree[i] = min(g.degree[i] + size, left) - weight
            bucket = n + 1 + _score(g.degree[i], size - weight, weight)
            _link(buckets, i, bucket)
            lowest = min(bucket, lowest)
    return end, lowest


@inline
def _follow_leaders(n: int, leader: Pointer, turn: Pointer) -> None:
    """A merged variable shares the turn of its last leader. Paths are compressed on the way."""
    for i in range(n):
        top = i
        while leader[top] >= 0:
            top = leader[top]
        j = i
        while j != top:
            above = leader[j]
            turn[j] = turn[top]
            leader[j] = top
            j = above


# The buckets


@inline
def _score(degree: int, joined: int, weight: int) -> int:
    """About the root of a variable's fill, when `joined` of its neighbours are a clique already."""
    fill = degree * (degree - 1) - joined * (joined - 1)
    return int(GRADES * math.sqrt(fill / math.sqrt(weight)))


@inline
def _link(buckets: _Buckets, i: int, head: int) -> None:
    following = buckets.after[head]
    buckets.after[i] = following
    buckets.before[i] = head
    buckets.before[following] = i
    buckets.after[head] = i


@inline
def _unlink(buckets: _Buckets, i: int) -> None:
    following = buckets.after[i]
    preceding = buckets.before[i]
    buckets.before[following] = preceding
    buckets.after[preceding] = following
