"""New fronts for all that waits at the root, by minimum degree. The variables that this update touched come last.

The root's members are the *elements* of a quotient graph. Eliminating a pivot makes a front that absorbs the pivot's
elements, and is one itself. A variable's degree is kept only as a lower bound, and is computed when that is the least.
"""

from __future__ import annotations

from typing import NamedTuple

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import at, short_loop
from hatvee.native.kernels.simd import LANES
from hatvee.smoother.records import (
    DONE,
    FRONT,
    ROOT,
    SHORT_OF_RECORDS,
    Graph,
    columns_of,
    new_mark,
    variables_of,
)
from hatvee.smoother.tree import attach, bypass, delete, detach, dissolve, hand_over, is_front, record_size, sort, take

# A new front is merged with its parent if the zeros that this fills cost fewer operations than it saves:
ENTRY_WORK = 6  # those that passing on an entry of its Schur complement is worth,
FRONT_WORK = 3000  # and those that setting up a front is


class _Top(NamedTuple):
    """The variables to eliminate."""

    variables: int
    width: int


class _Clique(NamedTuple):
    """A pivot and its neighbours, which are listed in `work.variables`."""

    variables: int
    width: int


@kernel
def order(g: Graph) -> int:
    """After a shortage, the fronts that were made stay, and the rest is ordered anew."""
    _insert_new_rows(g)
    top = _list_elements(g)
    for key in range(3 * (top.width + 1)):
        g.work.buckets[key] = 0
    for k in range(top.variables):
        _put_in_bucket(g, top, g.work.variables[k])

    remaining = top.variables
    lowest = 0
    while remaining:
        while not g.work.buckets[lowest]:
            lowest += 1
        pivot = g.work.buckets[lowest]
        _take_from_bucket(g, top, pivot)
        clique = _find_clique(g, pivot)
        degree = clique.width - g.variables.width[pivot]
        is_least = degree <= g.variables.degree[pivot]
        g.variables.degree[pivot] = degree
        _put_in_bucket(g, top, pivot)
        if not is_least:
            continue

        pivots = _split_clique(g, top, pivot, clique)
        front = _make_front(g, pivot, clique, pivots)
        if not front:
            break
        remaining -= pivots
        separator = g.members.width[front] - columns_of(g, front)[g.members.pivots[front]]
        for k in range(clique.variables - pivots):
            v = g.work.variables[k]
            _take_from_bucket(g, top, v)
            shrunk = g.variables.degree[v] - (clique.width - separator)
            g.variables.degree[v] = max(shrunk, separator - g.variables.width[v])
            g.variables.live[v] += 1 - g.variables.hits[v]
            lowest = min(lowest, _put_in_bucket(g, top, v))

    while g.status.merged[0]:
        front = g.status.merged[0]
        g.status.merged[0] = g.members.next[front]
        delete(g, front)
    return SHORT_OF_RECORDS if remaining else DONE


@inline
def _insert_new_rows(g: Graph) -> None:
    for k in range(g.status.new_rows[0]):
        row = g.work.new_rows[k]
        for slot in range(g.members.count[row]):
            dissolve(g, g.variables.front[variables_of(g, row)[slot]])
        attach(g, row, ROOT)
    g.status.new_rows[0] = 0


@inline
def _list_elements(g: Graph) -> _Top:
    """List the root's members under each of their variables, and those in `work.variables`."""
    variables = g.variables
    mark = new_mark(g)
    count = 0
    width = 0
    member = g.fronts.first[ROOT]
    while member:
        g.members.leader[member] = member
        own = variables_of(g, member)
        pivots = g.members.pivots[member]
        separator = g.members.width[member] - columns_of(g, member)[pivots] if pivots else 0
        for k in range(pivots, g.members.count[member]):
            short_loop()
            v = own[k]
            if not variables.width[v]:
                continue
            if variables.seen[v] != mark:
                variables.seen[v] = mark
                variables.live[v] = 0
                variables.degree[v] = 0
                g.work.variables[count] = v
                count += 1
                width += variables.width[v]
            variables.live[v] += 1
            variables.degree[v] = max(variables.degree[v], separator - variables.width[v])
        member = g.members.next[member]

    start = 0
    for k in range(count):
        short_loop()
        v = g.work.variables[k]
        variables.start[v] = start
        variables.length[v] = 0
        start += variables.live[v]

    member = g.fronts.first[ROOT]
    while member:
        own = variables_of(g, member)
        for k in range(g.members.pivots[member], g.members.count[member]):
            short_loop()
            v = own[k]
            if variables.width[v]:
                g.work.lists[variables.start[v] + variables.length[v]] = member
                variables.length[v] += 1
        member = g.members.next[member]
    return _Top(count, width)


# Buckets


@inline
def _lateness(g: Graph, v: int) -> int:
    """1 for a variable that this update touched, and 2 if it is also new. The next update will likely touch those."""
    update = g.status.update[0]
    if g.variables.touched[v] != update or g.variables.touches[v] < g.status.hub[0]:
        return 0
    return 1 + (g.variables.born[v] == update)


@inline
def _key(g: Graph, top: _Top, v: int) -> int:
    return _lateness(g, v) * (top.width + 1) + g.variables.degree[v]


@inline
def _put_in_bucket(g: Graph, top: _Top, v: int) -> int:
    key = _key(g, top, v)
    first = g.work.buckets[key]
    g.variables.after[v] = first
    g.variables.before[v] = 0
    if first:
        g.variables.before[first] = v
    g.work.buckets[key] = v
    return key


@inline
def _take_from_bucket(g: Graph, top: _Top, v: int) -> None:
    bypass(v, g.variables.after, g.variables.before)
    if not g.variables.before[v]:
        g.work.buckets[_key(g, top, v)] = g.variables.after[v]


# One elimination


@inline
def _elements_of(g: Graph, v: int) -> Pointer:
    return at(g.work.lists, g.variables.start[v])


@inline
def _find_clique(g: Graph, pivot: int) -> _Clique:
    """Bring the pivot's list of elements up to date, and list all their variables."""
    variables = g.variables
    leader = g.members.leader
    mark = new_mark(g)
    elements = _elements_of(g, pivot)
    length = 0
    count = 0
    width = 0
    for i in range(variables.length[pivot]):
        element = elements[i]
        while leader[element] != element:
            leader[element] = leader[leader[element]]
            element = leader[element]
        if g.members.seen[element] == mark:
            continue
        g.members.seen[element] = mark
        elements[length] = element
        length += 1
        own = variables_of(g, element)
        for k in range(g.members.pivots[element], g.members.count[element]):
            short_loop()
            # Without branches, which the processor could not predict here.
            v = own[k]
            is_new = (variables.seen[v] != mark) & (variables.width[v] > 0)
            variables.seen[v] = mark
            variables.hits[v] = 1 + variables.hits[v] * (1 - is_new)
            g.work.variables[count] = v
            count += is_new
            width += is_new * variables.width[v]
    variables.length[pivot] = length
    return _Clique(count, width)


@inline
def _split_clique(g: Graph, top: _Top, pivot: int, clique: _Clique) -> int:
    """Move to `work.stack` the variables that have no neighbour outside the clique, and count them."""
    pivots = 0
    lateness = _lateness(g, pivot)
    for k in range(clique.variables):
        short_loop()
        v = g.work.variables[k]
        if g.variables.hits[v] == g.variables.live[v] and _lateness(g, v) <= lateness:
            _take_from_bucket(g, top, v)
            g.work.stack[pivots] = v
            pivots += 1
        else:
            g.work.variables[k - pivots] = v
    return pivots


@inline
def _make_front(g: Graph, pivot: int, clique: _Clique, pivots: int) -> int:
    """The front of the pivots in `work.stack`, with the separator in `work.variables`. It is 0 after a shortage."""
    elements = _elements_of(g, pivot)
    separator = clique.variables - pivots
    width = clique.width
    merged = new_mark(g)
    for i in range(g.variables.length[pivot]):
        child = elements[i]
        if is_front(g, child) and not g.fronts.matrix[child] and _is_worth_merging(g, child, width):
            g.members.seen[child] = merged
            for k in range(g.members.pivots[child]):
                short_loop()
                g.work.stack[pivots] = variables_of(g, child)[k]
                pivots += 1
            width += columns_of(g, child)[g.members.pivots[child]]

    front = take(g, g.records, record_size(pivots + separator))
    if not front:
        return 0
    g.members.form[front] = FRONT
    g.members.count[front] = pivots + separator
    g.members.pivots[front] = pivots
    g.members.width[front] = width
    g.members.height[front] = _stride(width + 1)
    g.members.seen[front] = 0
    g.members.leader[front] = front
    g.fronts.first[front] = 0
    g.fronts.matrix[front] = 0
    g.fronts.solved[front] = 0
    _list_variables(g, front)

    for i in range(g.variables.length[pivot]):
        element = elements[i]
        g.members.leader[element] = front
        if g.members.seen[element] == merged:
            # Lists of elements still lead through its record, so that is given back only at the end.
            hand_over(g, element, front)
            g.members.next[element] = g.status.merged[0]
            g.status.merged[0] = element
        else:
            detach(g, element)
            attach(g, element, front)
    attach(g, front, ROOT)
    return front


@inline
def _is_worth_merging(g: Graph, child: int, width: int) -> bool:
    eliminated = columns_of(g, child)[g.members.pivots[child]]
    separator = g.members.width[child] - eliminated
    return eliminated * (width**2 - separator**2) <= ENTRY_WORK * separator**2 + FRONT_WORK


@inline
def _stride(height: int) -> int:
    """Columns begin at whole vectors, but not a multiple of 1 kB apart, where they would compete in the cache."""
    stride = (height + LANES - 1) & -LANES
    return stride + LANES * (stride & 127 == 0)


@inline
def _list_variables(g: Graph, front: int) -> None:
    """Pivots and separator are each sorted, so that a child's columns fall in long runs of its parent's.

    New variables lead the pivots, the newest first. The last pivots hold any free direction, so the map stays put.
    """
    own = variables_of(g, front)
    pivots = g.members.pivots[front]
    separator = g.members.count[front] - pivots
    sort(g.work.stack, pivots)
    sort(g.work.variables, separator)
    count = 0
    for is_old in range(2):
        for k in range(pivots):
            short_loop()
            v = g.work.stack[k if is_old else pivots - 1 - k]
            if (g.variables.born[v] != g.status.update[0]) == is_old:
                g.variables.front[v] = front
                own[count] = v
                count += 1
    for k in range(separator):
        short_loop()
        own[pivots + k] = g.work.variables[k]

    columns = columns_of(g, front)
    columns[0] = 0
    for k in range(pivots + separator):
        short_loop()
        columns[k + 1] = columns[k] + g.variables.width[own[k]]
