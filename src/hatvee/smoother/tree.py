"""The elimination tree and the lists of each variable's rows, as kernels edit them. Nothing here recurses."""

from __future__ import annotations

from hatvee.native.kernels import Pointer, inline
from hatvee.native.kernels.basics import short_loop
from hatvee.smoother.records import (
    FRONT,
    MEMBER_FIELDS,
    PRIOR,
    ROOT,
    Graph,
    Pool,
    link_of,
    variables_of,
)
from hatvee.sparse.supernodal import PROBES

GRADES = 256  # of the blocks in a pool


@inline
def _grade(size: int) -> tuple[int, int]:
    """The grade of a block, and the words that such blocks have. There are four grades to a doubling."""
    shift = 3
    while (size - 1) >> shift >= 8:
        shift += 1
    units = ((size - 1) >> shift) + 1
    return 4 * shift + units, units << shift


@inline
def take(g: Graph, pool: Pool, size: int) -> int:
    """A block of at least this size, or 0 if the pool is short of `status.needed` words."""
    grade, words = _grade(size)
    block = pool.free[grade]
    if block:
        pool.free[grade] = int(pool.words[block])
        return block
    block = pool.range[0]
    if block + words > pool.range[1]:
        g.status.needed[0] = words
        return 0
    pool.range[0] += words
    return block


@inline
def give_back(pool: Pool, block: int, size: int) -> None:
    grade, _ = _grade(size)
    pool.words[block] = pool.free[grade]
    pool.free[grade] = block


@inline
def record_size(count: int) -> int:
    """Of a front with so many variables."""
    return MEMBER_FIELDS + 2 * count + 1


@inline
def matrix_size(g: Graph, front: int) -> int:
    return (g.members.height[front] + PROBES + 1) * g.members.width[front]


# Members


@inline
def attach(g: Graph, member: int, front: int) -> None:
    first = g.fronts.first[front]
    g.members.owner[member] = front
    g.members.next[member] = first
    g.members.previous[member] = 0
    if first:
        g.members.previous[first] = member
    g.fronts.first[front] = member


@inline
def bypass(item: int, next_of: Pointer, previous_of: Pointer) -> None:
    """Join an item's neighbours in a doubly linked list. If it was the first, the caller moves the list's head on."""
    following = next_of[item]
    previous = previous_of[item]
    if following:
        previous_of[following] = previous
    if previous:
        next_of[previous] = following


@inline
def detach(g: Graph, member: int) -> None:
    bypass(member, g.members.next, g.members.previous)
    if not g.members.previous[member]:
        g.fronts.first[g.members.owner[member]] = g.members.next[member]
    g.members.owner[member] = 0


@inline
def hand_over(g: Graph, front: int, heir: int) -> None:
    """Take a front out of the tree, and give its members to another."""
    member = g.fronts.first[front]
    while member:
        following = g.members.next[member]
        attach(g, member, heir)
        member = following
    detach(g, front)


@inline
def delete(g: Graph, front: int) -> None:
    if g.fronts.matrix[front]:
        give_back(g.matrices, g.fronts.matrix[front], matrix_size(g, front))
    give_back(g.records, front, record_size(g.members.count[front]))


@inline
def dissolve(g: Graph, front: int) -> None:
    """Undo the elimination in a front, if there is one, and in all above it. Their other members wait at the root."""
    while front and front != ROOT:
        pivots = variables_of(g, front)
        for k in range(g.members.pivots[front]):
            short_loop()
            if pivots[k]:
                g.variables.front[pivots[k]] = 0
        parent = g.members.owner[front]
        hand_over(g, front, ROOT)
        delete(g, front)
        front = parent


@inline
def add_up_tests(g: Graph, fronts: Pointer, count: int) -> None:
    """Sum the members' gaps and misses, for these fronts, each of which is listed after its parent."""
    for k in range(count - 1, -1, -1):
        gap = 0.0
        miss = 0.0
        worst = 0.0
        member = g.fronts.first[fronts[k]]
        while member:
            gap += g.members.gap[member]
            miss += g.members.miss[member]
            worst = max(worst, g.members.worst[member])
            member = g.members.next[member]
        g.members.gap[fronts[k]] = gap
        g.members.miss[fronts[k]] = miss
        g.members.worst[fronts[k]] = worst


@inline
def is_front(g: Graph, member: int) -> bool:
    return g.members.form[member] == FRONT


@inline
def sort(items: Pointer, count: int) -> None:
    """By insertion. The lists are short beside the matrices that they index, and mostly in order."""
    for i in range(1, count):
        item = items[i]
        j = i
        while j > 0 and items[j - 1] > item:
            items[j] = items[j - 1]
            j -= 1
        items[j] = item


# The rows of a variable


@inline
def link_row(g: Graph, row: int) -> None:
    variables = variables_of(g, row)
    for slot in range(g.members.count[row]):
        short_loop()
        link = link_of(g, row, slot)
        v = variables[slot]
        heads = g.variables.first_prior if g.members.form[row] == PRIOR else g.variables.first_row
        first = heads[v]
        g.links.row[link] = row
        g.links.next[link] = first
        g.links.previous[link] = 0
        if first:
            g.links.previous[first] = link
        heads[v] = link
    g.status.row_count[0] += 1
    if g.members.form[row] != PRIOR:
        g.forms.users[g.members.form[row]] += 1


@inline
def unlink_row(g: Graph, row: int) -> None:
    """Take a row out of all lists. The factor still holds it, until its owner is dissolved."""
    variables = variables_of(g, row)
    for slot in range(g.members.count[row]):
        short_loop()
        link = link_of(g, row, slot)
        bypass(link, g.links.next, g.links.previous)
        if not g.links.previous[link]:
            heads = g.variables.first_prior if g.members.form[row] == PRIOR else g.variables.first_row
            heads[variables[slot]] = g.links.next[link]
    if g.members.owner[row]:
        detach(g, row)
    g.status.row_count[0] -= 1
    if g.members.form[row] != PRIOR:
        g.forms.users[g.members.form[row]] -= 1


@inline
def list_rows(g: Graph, link: int, mark: int, count: int) -> int:
    """Append to `work.rows` those from this link on that lack the mark, and give the new count."""
    while link:
        row = g.links.row[link]
        if g.members.seen[row] != mark:
            g.members.seen[row] = mark
            g.work.rows[count] = row
            count += 1
        link = g.links.next[link]
    return count
