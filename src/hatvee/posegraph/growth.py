"""A start from growing the map pose by pose, as the robot met it.

The chordal guess takes rotations from edges alone. So where only landmarks close the loops, it is dead reckoning, and
may have drifted into another basin. A map that is kept solved as it grows closes each loop while the drift is small.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.posegraph.network import ENDS, Network, State
from hatvee.posegraph.problem import GraphProblem
from hatvee.solver import Variable

IMPLAUSIBLE = 5.0  # standard deviations of χ² above its mean


def grown_starts(problem: GraphProblem, minimum: State, cost: float) -> Iterator[State]:
    """One start, if the graph has landmarks and its cost is higher than its noise explains."""
    network = problem.network
    if not len(network.point_ids) or network.has_losses:
        return
    redundancy = max(problem.redundancy, 1)
    if cost <= redundancy + IMPLAUSIBLE * math.sqrt(2 * redundancy):
        return
    try:
        grown = _grow(network, minimum)
    except InputError:  # as from a landmark that has landed on the pose that takes its bearing
        return
    yield grown


def _grow(network: Network, minimum: State) -> State:
    """Each node enters where the minimum has it relative to the newest pose. Priors are left to the descent."""
    from hatvee.smoother import Smoother  # only now, since most solves never need it

    count = len(network.ids)
    arriving = defaultdict(list)  # with each pose, the measurements that it completes
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        if len(nodes) == 2:
            residual, data = network.residual(m)
            latest = np.maximum(*nodes) if ENDS[m.kind][1] == "pose" else nodes[0]
            for row, (pose, i, j) in enumerate(zip(latest.tolist(), nodes[0].tolist(), nodes[1].tolist(), strict=True)):
                own = [item if callable(item) else item[row] for item in data]
                arriving[pose].append((residual, i, j, own, m.information[row]))

    smoother = Smoother()
    variables: dict[int, Variable] = {}

    def enter(node: int, value: Any, moved: Any) -> None:
        variables[node] = smoother.variable(value if network.held[node] else moved)
        if network.held[node]:
            smoother.fix(variables[node])

    corrections: dict[int, Any] = {}  # for each part, from the minimum's frame to that of the growing map
    for k, pose in enumerate(minimum.poses):
        correction = corrections.get(network.part[k], network.group.identity())
        enter(k, pose, correction @ pose)
        for residual, i, j, own, information in arriving[k]:
            if j not in variables:
                enter(j, minimum.points[j - count], correction.apply(minimum.points[j - count]))
            smoother.add(residual, variables[i], variables[j], *own, information=information)
        smoother.update()
        corrections[network.part[k]] = smoother[variables[k]] @ pose.inverse()

    points = [smoother[variables[k]] if k in variables else point for k, point in enumerate(minimum.points, count)]
    return State(smoother[Variable.stack([variables[k] for k in range(count)])], np.array(points))
