"""An order of elimination that keeps the factor sparse.

Minimum degree scans the lists of each pivot's neighbours, which is quadratic in the degree of a hub. So the
*satellites* of hubs, such as points among cameras, go first and all at once. Hubs that remain go last. Minimum
degree orders what lies between.
"""

from __future__ import annotations

import math

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, kernel
from hatvee.sparse.graph import Lists, group_by, indices
from hatvee.sparse.quotient import eliminate

SATELLITE = 8  # a vertex is a satellite when each of its neighbours has this many times its degree
HUB = 10  # a vertex is a hub when its degree passes this many times the root of the number of vertices


def minimum_degree(graph: Lists) -> np.ndarray:
    """The vertices of a graph in their order of elimination."""
    n = len(graph.start) - 1
    satellite = np.empty(n, bool)
    _find_satellites(n, graph, satellite)
    if satellite.any():
        graph = without(satellite, graph)
    hub = graph.start[1:] - graph.start[:-1] > int(HUB * math.sqrt(n))

    turn = eliminate(graph, ~(satellite | hub))  # from 1 to at most n
    turn[satellite] = 0
    turn[hub] = n + 1
    return group_by(turn, n + 2).items


@kernel
def _find_satellites(n: int, graph: Lists, satellite: Pointer) -> None:
    start, neighbors = graph
    for i in range(n):
        least = SATELLITE * (start[i + 1] - start[i])
        p = start[i]
        while p < start[i + 1] and start[neighbors[p] + 1] - start[neighbors[p]] >= least:
            p += 1
        satellite[i] = p == start[i + 1] and least > 0


def without(satellite: np.ndarray, graph: Lists) -> Lists:
    """The graph that eliminating the satellites leaves. A first pass only counts."""
    n = len(satellite)
    start = np.zeros_like(graph.start)
    count = _bypass(n, graph, satellite, indices(n, -1), False, Lists(start, indices(0)))
    memory.require(16 * count, f"the reduced graph of {n:,} variables")
    reduced = Lists(start, indices(count))
    _bypass(n, graph, satellite, indices(n, -1), True, reduced)
    return reduced


@kernel
def _bypass(n: int, graph: Lists, satellite: Pointer, seen_by: Pointer, write: bool, reduced: Lists) -> int:
    """Put its own neighbours in the place of each neighbour that is a satellite."""
    start, neighbors = graph
    end = 0
    for i in range(n):
        seen_by[i] = i
        for p in range(start[i], start[i] if satellite[i] else start[i + 1]):
            j = neighbors[p]
            low = start[j] if satellite[j] else p
            high = start[j + 1] if satellite[j] else p + 1
            for q in range(low, high):
                if seen_by[neighbors[q]] != i:
                    seen_by[neighbors[q]] = i
                    if write:
                        reduced.items[end] = neighbors[q]
                    end += 1
        reduced.start[i + 1] = end
    return end
