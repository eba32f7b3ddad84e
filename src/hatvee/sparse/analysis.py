"""The symbolic analysis: the shape of the factor, in blocks. None of it depends on the blocks' sizes.

A block's *position* is its place in the order of elimination. A *panel* is a run of consecutive columns of the
factor that share their rows, and is stored as one dense matrix: a supernode, cut to `WIDEST` blocks.
An *update* is a run of a panel's rows that are the columns of one later panel, its *target*.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, kernel
from hatvee.sparse.graph import Lists, adjacency, count_pairs, find_edges, group_by, indices
from hatvee.sparse.ordering import minimum_degree
from hatvee.sparse.pattern import Pattern
from hatvee.sparse.tasks import share
from hatvee.sparse.tree import Tree, column_counts, elimination_tree

WIDEST = 16
ZEROS = 8  # a panel stores at most one zero block for about this many others
BYTES_PER_PAIR = 60  # of memory, while the graph is built and ordered


class _Partition(NamedTuple):
    """The columns, cut into panels."""

    first: Pointer  # column of each panel
    row_start: Pointer
    panel_of: Pointer  # each column


class Updates(NamedTuple):
    """Panel p is the target of the updates `start[p]:start[p + 1]`, which are in the order of their sources."""

    start: Pointer
    source: Pointer  # the earlier panel that each comes from
    row: Pointer  # the first q of that panel whose rows[q] lies in the target


class Analysis:
    """The order of elimination, the stored blocks of H, and the panels of its factor."""

    def __init__(self, pattern: Pattern) -> None:
        n = len(pattern.sizes)
        pairs = sum(map(count_pairs, pattern.groups))
        memory.require(BYTES_PER_PAIR * pairs, f"the graph of {pairs:,} pairs of variables")
        edges = find_edges(n, pattern.groups)
        graph = adjacency(n, edges.ends)
        tree = elimination_tree(graph, minimum_degree(graph))
        counts = column_counts(graph, tree)
        memory.require(8.0 * pattern.smallest**2 * counts.sum(), f"the Cholesky factor of {n:,} variables")
        self.order = tree.order
        self.position = tree.position
        self.edge_of_pair = edges.of_pairs

        # The entries of H's lower triangle, by position: first each block's diagonal one, then one for each edge.
        ends = self.position.take(edges.ends)
        self.entry_row = np.concatenate([self.position, np.maximum(*ends)])
        self.entry_column = np.concatenate([self.position, np.minimum(*ends)])
        self.column_entries = group_by(self.entry_column, n)

        # Panel p has the columns first[p]:first[p + 1] and the rows rows[row_start[p]:row_start[p + 1]].
        partition = _Partition(first=indices(n + 1, 0), row_start=indices(n + 1, 0), panel_of=indices(n + 1))
        self.panels = panels = _cut_panels(n, tree.parent, counts, partition)
        self.first = partition.first[: panels + 1]
        self.row_start = partition.row_start[: panels + 1]
        self.panel_of = partition.panel_of
        self.parent = self.panel_of.take(tree.parent.take(self.first[1:] - 1))

        self.rows = indices(self.row_start[panels])
        update_start = indices(panels + 1)
        filling = _Filling(self.rows, end=self.row_start[:panels].copy(), latest=indices(panels, -1))
        count = _fill_rows(n, graph, tree, partition, self.parent, filling, update_start)
        self.updates = Updates(update_start, source=indices(count), row=indices(count))
        _list_updates(panels, partition, self.rows, update_start.copy(), self.updates)
        self._tasks: dict[int, list[np.ndarray]] = {}

    def tasks(self, workers: int) -> list[np.ndarray]:
        """Ranges of panels for each of so many threads."""
        if workers not in self._tasks:
            self._tasks[workers] = share(self.first, self.row_start, self.parent, workers)
        return self._tasks[workers]


@kernel
def _cut_panels(n: int, parent: Pointer, counts: Pointer, partition: _Partition) -> int:
    """A column joins the panel of its last child if that stores few zeros. Counts the panels."""
    panels = 0
    rows = 0  # of all panels so far
    top = 0  # where the rows of the open panel begin
    width = 0
    zeros = 0
    for j in range(n):
        if j > 0:
            zeros += width * (counts[j] + 1 - counts[j - 1])
        if j == 0 or parent[j - 1] != j or width == WIDEST or ZEROS * zeros > width * counts[j]:
            panels += 1
            top = rows
            width = 0
            zeros = 0
        rows = top + width + counts[j]
        width += 1
        partition.panel_of[j] = panels - 1
        partition.first[panels] = j + 1
        partition.row_start[panels] = rows
    partition.panel_of[n] = panels  # above the roots
    return panels


class _Filling(NamedTuple):
    """The panels' lists of rows while they are written."""

    rows: Pointer
    end: Pointer  # of each list so far
    latest: Pointer  # the last row in each that is not one of the panel's own columns


@kernel
def _fill_rows(
    n: int, graph: Lists, tree: Tree, partition: _Partition, parent: Pointer, filling: _Filling, update_start: Pointer
) -> int:
    """List row i in its own panel and in those on the paths up to it. Counts the updates."""
    rows, end, latest = filling
    updates = 0
    update_start[0] = 0
    for i in range(n):
        own = partition.panel_of[i]
        rows[end[own]] = i
        end[own] += 1
        vertex = tree.order[i]
        for q in range(graph.start[vertex], graph.start[vertex + 1]):
            p = partition.panel_of[tree.position[graph.items[q]]]
            while p < own and latest[p] != i:
                updates += latest[p] < partition.first[own]  # its first row in this panel begins an update
                rows[end[p]] = i
                latest[p] = i
                end[p] += 1
                p = parent[p]
        update_start[own + 1] = updates
    return updates


@kernel
def _list_updates(panels: int, partition: _Partition, rows: Pointer, end: Pointer, updates: Updates) -> None:
    """`end` is that of each target's list so far."""
    for p in range(panels):
        target = p
        for q in range(partition.row_start[p], partition.row_start[p + 1]):
            if partition.panel_of[rows[q]] != target:
                target = partition.panel_of[rows[q]]
                updates.source[end[target]] = p
                updates.row[end[target]] = q
                end[target] += 1
