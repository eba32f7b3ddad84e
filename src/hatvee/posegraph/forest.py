"""Connected parts and spanning forests of nodes 0 to count - 1, in a logarithmic number of array passes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from hatvee.groups import Group

G = TypeVar("G", bound=Group)


class _Round(NamedTuple):
    """One round of Borůvka's algorithm, in which trees join their neighbours."""

    joining: np.ndarray  # the roots of the trees that join another
    edges: np.ndarray  # the edge by which each of them does
    root: np.ndarray  # each node's root before the round
    parent: np.ndarray  # the same, but a joining root has the root of the tree that it joins


def lowest_in_part(count: int, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """For each node, the lowest that the edges (i, j) connect it with."""
    lowest = np.arange(count)
    while len(i):
        np.minimum.at(lowest, np.maximum(i, j), np.minimum(i, j))
        lowest = _roots(lowest)
        if not lowest.any():  # all is one part
            break
        i, j = lowest[i], lowest[j]
        apart = i != j
        i, j = i[apart], j[apart]
    return lowest


def spanning_edges(count: int, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """The edges of a spanning forest. Earlier edges are preferred."""
    return np.concatenate([np.empty(0, np.int64), *(merge.edges for merge in _boruvka(count, i, j))])


def compose_along_forest(count: int, i: np.ndarray, j: np.ndarray, Z: G) -> G:
    """The X with X[j] = X[i] Z on the `spanning_edges`, and the identity at the lowest node of each part."""
    group = type(Z)
    X = group.identity(count)  # each node, as its parent sees it
    for joining, edges, root, parent in _boruvka(count, i, j):
        between_roots = X[i[edges]] @ Z[edges] @ X[j[edges]].inverse()  # from the root of i to that of j
        j_joins = root[j[edges]] == joining
        params = X.params.copy()
        params[joining] = np.where(j_joins[:, None], between_roots.params, between_roots.inverse().params)
        X = group._of(params)
        while (parent[parent] != parent).any():  # skip to the grandparent, until each parent is a root
            X = X[parent] @ X
            parent = parent[parent]
    return X[lowest_in_part(count, i, j)].inverse() @ X


def _boruvka(count: int, i: np.ndarray, j: np.ndarray) -> Iterator[_Round]:
    """In each round, every tree takes the earliest edge that leaves it."""
    root = np.arange(count)
    leaving = np.flatnonzero(i != j)
    while len(leaving):
        earliest = np.full(count, len(i))
        np.minimum.at(earliest, root[i[leaving]], leaving)
        np.minimum.at(earliest, root[j[leaving]], leaving)
        trees = np.flatnonzero(earliest < len(i))
        edges = earliest[trees]
        neighbours = root[i[edges]] + root[j[edges]] - trees
        joins = (earliest[neighbours] != edges) | (neighbours < trees)  # of two that take one edge, the lower stays
        parent = root.copy()
        parent[trees[joins]] = neighbours[joins]
        yield _Round(trees[joins], edges[joins], root, parent)
        root = _roots(parent)
        leaving = leaving[root[i[leaving]] != root[j[leaving]]]


def _roots(parent: np.ndarray) -> np.ndarray:
    """Each node's root, by pointer jumping."""
    grandparent = parent.take(parent)
    while (grandparent != parent).any():
        parent = grandparent.take(grandparent)
        grandparent = parent.take(parent)
    return parent
