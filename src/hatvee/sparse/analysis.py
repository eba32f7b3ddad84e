"""The shape of the factor, in blocks. None of it depends on the blocks' sizes.

A block's *rank* is its place in the order of elimination. A *panel* is a run of consecutive columns of the
factor that share their rows, and is stored as one dense matrix: a supernode, cut to `WIDEST` blocks.
"""

from __future__ import annotations

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, kernel
from hatvee.sparse.graph import Index, adjacency, count_pairs, edges, group_by, indices
from hatvee.sparse.ordering import minimum_degree
from hatvee.sparse.pattern import Pattern
from hatvee.sparse.tasks import share

WIDEST = 16


class Analysis:
    """The order of elimination, the stored blocks of H, and the panels of its factor."""

    def __init__(self, pattern: Pattern) -> None:
        n, groups, smallest = len(pattern.sizes), pattern.groups, pattern.smallest
        pairs = sum(map(count_pairs, groups))
        memory.require(60 * pairs, f"the graph of {pairs:,} pairs of variables")
        ends, self.edge_of_pair = edges(n, groups)
        start, neighbors = adjacency(n, ends)
        self.order, self.rank, parent, count = _tree(start, neighbors, minimum_degree(start, neighbors))
        memory.require(8.0 * smallest**2 * count.sum(), f"the Cholesky factor of {n:,} variables")

        # The entries of H's lower triangle, by rank: first each block's diagonal one, then one for each edge.
        ranks = self.rank.take(ends)
        self.entry_row = np.concatenate([self.rank, np.maximum(*ranks)])
        self.entry_column = np.concatenate([self.rank, np.minimum(*ranks)])
        self.column_start, self.column_entries = group_by(self.entry_column, n)

        # Panel p has the columns first[p]:first[p + 1] and the rows rows[row_start[p]:row_start[p + 1]].
        first, row_start, panel_of = indices(n + 1, 0), indices(n + 1, 0), indices(n + 1)
        panels = _cut_panels(n, parent, count, first, row_start, panel_of)
        self.panels, self.panel_of, self.rows = panels, panel_of, indices(row_start[panels])
        self.first, self.row_start = first[: panels + 1], row_start[: panels + 1]
        self.parent = panel_of.take(parent.take(self.first[1:] - 1))

        # An update is a panel's run of rows that are the columns of one later panel, its target.
        graph, update_start = (start, neighbors, self.order, self.rank), indices(panels + 1)
        state = panel_of, self.parent, first, row_start[:panels].copy(), indices(panels, -1)
        updates = _fill_rows(n, *graph, *state, self.rows, update_start)
        self.update_start, self.update_source, self.update_row = update_start, indices(updates), indices(updates)
        _list_updates(panels, panel_of, row_start, self.rows, update_start.copy(), self.update_source, self.update_row)
        self._tasks: dict[int, list[np.ndarray]] = {}

    def tasks(self, workers: int) -> list[np.ndarray]:
        """Ranges of panels for each of so many threads."""
        if workers not in self._tasks:
            self._tasks[workers] = share(self.first, self.row_start, self.parent, workers)
        return self._tasks[workers]


def _tree(start: np.ndarray, neighbors: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, ...]:
    """The order, changed so that subtrees are contiguous; the ranks; each column's parent and count."""
    n = len(order)
    rank, parent, size = indices(n), indices(n, n), np.ones(n + 1, np.int64)
    _find_parents(n, start, neighbors, order, rank, parent, indices(n, n))
    _sum_subtrees(n, parent, size)
    old, order, parent = (order, parent), indices(n), indices(n)
    _postorder(n, *old, size, indices(n + 1, n), indices(n + 1, n), order, rank, parent)
    count, ancestor = np.zeros(n + 1, np.int64), np.arange(n + 1, dtype=Index)
    _count_differences(n, start, neighbors, order, rank, parent, count, indices(n, -1), ancestor)
    _sum_subtrees(n, parent, count)
    return order, rank, parent, count[:n]


@kernel
def _find_parents(n: int, *arrays: Pointer) -> None:
    """The elimination tree, by Liu's method. A root's parent is n."""
    start, neighbors, order, rank, parent, ancestor = arrays
    for i in range(n):
        rank[order[i]] = i
    for i in range(n):
        for p in range(start[order[i]], start[order[i] + 1]):
            j = rank[neighbors[p]]
            while j < i:
                above, ancestor[j] = ancestor[j], i
                if above == n:
                    parent[j] = i
                j = above


@kernel
def _sum_subtrees(n: int, *arrays: Pointer) -> None:
    parent, value = arrays
    for j in range(n):
        value[parent[j]] += value[j]


@kernel
def _postorder(n: int, *arrays: Pointer) -> None:
    """Each subtree takes the last free places before its parent."""
    order, parent, size, place, free, new_order, new_rank, new_parent = arrays
    for j in range(n - 1, -1, -1):
        place[j] = free[j] = new = free[parent[j]] - 1
        free[parent[j]] -= size[j]
        new_order[new], new_rank[order[j]], new_parent[new] = order[j], new, place[parent[j]]


@kernel
def _count_differences(n: int, *arrays: Pointer) -> None:
    """Numbers whose sums over subtrees are the columns' counts, after Gilbert, Ng and Peyton.

    Row i of the factor is the union of the tree's paths from i's earlier neighbours up to i. So each of them,
    and i itself, adds 1; where its path joins the previous one's, and above i, 1 is taken away.
    """
    start, neighbors, order, rank, parent, count, previous, ancestor = arrays
    for j in range(n):
        count[j] += previous[j] < 0
        count[parent[j]] -= 1
        for p in range(start[order[j]], start[order[j] + 1]):
            i = rank[neighbors[p]]
            if i > j:
                count[j] += 1
                join, previous[i] = previous[i], j
                if join >= 0:
                    while ancestor[join] != join:
                        ancestor[join] = ancestor[ancestor[join]]
                        join = ancestor[join]
                    count[join] -= 1
        ancestor[j] = parent[j]


@kernel
def _cut_panels(n: int, *arrays: Pointer) -> int:
    """A column joins the panel of its last child if that stores few zeros. Counts the panels."""
    parent, count, first, row_start, panel_of = arrays
    panels = rows = width = zeros = top = 0
    for j in range(n):
        if j > 0:
            zeros += width * (count[j] + 1 - count[j - 1])
        if j == 0 or parent[j - 1] != j or width == WIDEST or 8 * zeros > width * count[j]:
            panels, top, width, zeros = panels + 1, rows, 0, 0
        rows = top + width + count[j]
        panel_of[j], first[panels], row_start[panels] = panels - 1, j + 1, rows
        width += 1
    panel_of[n] = panels  # above the roots
    return panels


@kernel
def _fill_rows(n: int, *arrays: Pointer) -> int:
    """List row i in its own panel and in those on the paths up to it, and count the updates."""
    start, neighbors, order, rank, panel_of, parent, first, end, last, rows, update_start = arrays
    update_start[0] = updates = 0
    for i in range(n):
        own = panel_of[i]
        rows[end[own]] = i
        end[own] += 1
        for q in range(start[order[i]], start[order[i] + 1]):
            p = panel_of[rank[neighbors[q]]]
            while p < own and last[p] != i:
                updates += last[p] < first[own]
                rows[end[p]] = last[p] = i
                end[p] += 1
                p = parent[p]
        update_start[own + 1] = updates
    return updates


@kernel
def _list_updates(panels: int, *arrays: Pointer) -> None:
    """Each target gets its updates in the order of their sources."""
    panel_of, row_start, rows, end, source, row = arrays
    for p in range(panels):
        target = p
        for q in range(row_start[p], row_start[p + 1]):
            if panel_of[rows[q]] != target:
                target = panel_of[rows[q]]
                source[end[target]], row[end[target]] = p, q
                end[target] += 1
