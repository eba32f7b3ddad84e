"""The elimination tree of an ordered graph, and the number of blocks in each column of its factor.

A vertex's *position* is its place in the order of elimination. It is also the number of its column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Pointer, kernel
from hatvee.sparse.graph import Index, Lists, indices


class Tree(NamedTuple):
    """An order of elimination with its tree."""

    order: Pointer  # the vertex at each position
    position: Pointer  # of each vertex
    parent: Pointer  # of each column; that of a root is the number of columns


def elimination_tree(graph: Lists, order: np.ndarray) -> Tree:
    """The tree of an order with the same fill as this one, in which each subtree is contiguous."""
    n = len(order)
    tree = Tree(order, position=indices(n), parent=indices(n, n))
    _find_parents(n, graph, tree, indices(n, n))
    sizes = np.ones(n + 1, np.int64)
    _sum_subtrees(n, tree.parent, sizes)
    postordered = Tree(indices(n), indices(n), indices(n))
    _postorder(n, tree, sizes, indices(n + 1, n), indices(n + 1, n), postordered)
    return postordered


def column_counts(graph: Lists, tree: Tree) -> np.ndarray:
    """The number of blocks in each column of the factor, with the diagonal one."""
    n = len(tree.order)
    counts = np.zeros(n + 1, np.int64)
    _count_differences(n, graph, tree, indices(n, -1), np.arange(n + 1, dtype=Index), counts)
    _sum_subtrees(n, tree.parent, counts)
    return counts[:n]


@kernel
def _find_parents(n: int, graph: Lists, tree: Tree, ancestor: Pointer) -> None:
    """Liu's method. `ancestor` is a short cut towards the root of each column's tree so far."""
    for i in range(n):
        tree.position[tree.order[i]] = i
    for i in range(n):
        vertex = tree.order[i]
        for p in range(graph.start[vertex], graph.start[vertex + 1]):
            j = tree.position[graph.items[p]]
            while j < i:
                above = ancestor[j]
                ancestor[j] = i
                if above == n:
                    tree.parent[j] = i
                j = above


@kernel
def _sum_subtrees(n: int, parent: Pointer, values: Pointer) -> None:
    for j in range(n):
        values[parent[j]] += values[j]


@kernel
def _postorder(n: int, old: Tree, sizes: Pointer, moved_to: Pointer, free_end: Pointer, new: Tree) -> None:
    """Each subtree takes the last free positions before its parent, which end at `free_end[parent]`."""
    for j in range(n - 1, -1, -1):
        parent = old.parent[j]
        position = free_end[parent] - 1
        free_end[parent] -= sizes[j]
        free_end[j] = position
        moved_to[j] = position
        new.order[position] = old.order[j]
        new.position[old.order[j]] = position
        new.parent[position] = moved_to[parent]


@kernel
def _count_differences(n: int, graph: Lists, tree: Tree, previous: Pointer, ancestor: Pointer, counts: Pointer) -> None:
    """Numbers whose sums over subtrees are the columns' counts, after Gilbert, Ng and Peyton.

    Row i of the factor is the union of the tree's paths from i's earlier neighbours up to i. So each of them,
    and i itself, adds 1. Where its path joins that of the `previous` one, and above i, 1 is taken away.
    """
    for j in range(n):
        if previous[j] < 0:
            counts[j] += 1
        counts[tree.parent[j]] -= 1
        vertex = tree.order[j]
        for p in range(graph.start[vertex], graph.start[vertex + 1]):
            i = tree.position[graph.items[p]]
            if i > j:
                counts[j] += 1
                join = previous[i]
                previous[i] = j
                if join >= 0:
                    while ancestor[join] != join:
                        ancestor[join] = ancestor[ancestor[join]]
                        join = ancestor[join]
                    counts[join] -= 1
        ancestor[j] = tree.parent[j]
