"""The starts from which a solve descends. A new way to find one goes into `first_starts` or `further_starts`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hatvee.posegraph.certificate import is_closed
from hatvee.posegraph.growth import grown_starts
from hatvee.posegraph.guess import guesses, with_rotations
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import (
    chordal_weights,
    harmonic_mean,
    has_chordal,
    loop_error,
    rotation,
    translation_size,
)
from hatvee.posegraph.problem import GraphProblem
from hatvee.posegraph.relaxation import Relaxation

DISTINCT = 1e-6  # the part by which a second minimum must be lower to replace the first
SAME_BASIN = 0.3  # rad; two sets of poses whose rotations all differ by less close every loop the same way round
AMBIGUOUS_LOOP = 0.25  # rad; where the average loop misses by more, the longest may be closed the wrong way round
DOUBTED_WEIGHT = 1e-8  # of a closure that has a loss, in the guess that doubts it
RELAXED_STARTS = 3
RELAXED_PRODUCTS = 100  # with Q, for each of those starts
RELAXED_TOLERANCE = 1e-6


def cheapest_start(problem: GraphProblem, given: State) -> State:
    """The given values, or a chordal guess that costs less."""
    return min([given, *guesses(problem.network, given, problem.structure)], key=problem.cost)


def first_starts(problem: GraphProblem, given: State, given_cost: float) -> list[State]:
    """The starts of every solve. Where their minima are equal, the earlier wins."""
    network = problem.network
    found = guesses(network, given, problem.structure)
    if not found:
        return [given]
    costs = [problem.cost(guess) for guess in found]
    guess = found[costs.index(min(costs))]
    if (1 - DISTINCT) * given_cost > min(costs):
        starts = [guess]
    elif len(network.measurements) == 1 and _in_one_basin(given, guess):
        starts = [given]
    else:  # the given values may be a local minimum
        starts = [given, guess]
    if network.has_losses:
        starts.append(min(guesses(_doubting(network), given, problem.structure), key=problem.cost))
    return starts


def further_starts(problem: GraphProblem, minimum: State, cost: float) -> Iterator[State]:
    """Starts that are worth their time only if this minimum may be a local one. The solve takes them one by one."""
    if _may_be_wound_wrongly(problem.network, minimum, cost):
        yield from _relaxed_starts(problem, minimum)
    yield from grown_starts(problem, minimum, cost)


def _in_one_basin(first: State, second: State) -> bool:
    return bool(abs(rotation(first.poses) - rotation(second.poses)).max() < SAME_BASIN)


def _doubting(network: Network) -> Network:
    """The network in which all that has a loss, apart from odometry, weighs next to nothing. It may be false."""
    measurements = []
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        believed = m.plain | (abs(nodes[0] - nodes[1]) == 1) if m.kind == "edge" else m.plain
        weights = np.where(believed, 1.0, DOUBTED_WEIGHT)
        measurements.append(m._replace(information=weights[:, None, None] * m.information))
    return replace(network, measurements=measurements)


def _may_be_wound_wrongly(network: Network, minimum: State, cost: float) -> bool:
    """Whether rotations are so noisy that the guess, which does not consult the translations, may have misled."""
    edges, *others = network.measurements
    group = network.group
    if others or edges.kind != "edge" or network.has_losses or not has_chordal(group):
        return False
    i, j = network.nodes[0]
    loops = len(i) - network.size + network.parts
    if loop_error(minimum.poses, i, j, edges.value, loops) <= AMBIGUOUS_LOOP:
        return False
    if not chordal_weights(group, edges.information).all():
        return False
    # Of two minima that close a loop different ways round, one misses by π or more along it. That costs at least π²
    # over the loop's variance. So if this minimum costs less even for a loop of all edges, it is the better one.
    information = network.per_radian().measurements[0].information
    variance = np.sum(1 / harmonic_mean(information, translation_size(group), group.dof))
    return bool(cost * variance >= np.pi**2)


def _relaxed_starts(problem: GraphProblem, minimum: State) -> Iterator[State]:
    """Starts from the relaxation, which weighs translations too. Each goes on from where the one before ended."""
    network = problem.network
    relaxation = Relaxation(network, minimum.poses)
    R = rotation(minimum.poses)
    Y = R.as_matrix().swapaxes(1, 2)

    # Most often the chordal minimum nearby is provably the global one, and the relaxation has nothing else to offer.
    nearby = relaxation.minimize(Y, RELAXED_PRODUCTS, RELAXED_TOLERANCE)
    bound = relaxation.bound(nearby)
    if is_closed(bound.cost, bound.lower):
        start = with_rotations(network, minimum, relaxation.rounded(nearby, R), problem.structure)
        if not _in_one_basin(start, minimum):
            yield start
        return

    Y = relaxation.lifted(Y, np.random.default_rng(0))
    for _ in range(RELAXED_STARTS):
        Y = relaxation.minimize(Y, RELAXED_PRODUCTS)
        yield with_rotations(network, minimum, relaxation.rounded(Y, R), problem.structure)
