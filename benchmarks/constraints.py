"""Bounds and constraints: an arm within its joint limits, and a pose graph with a constraint on each pose."""

from functools import partial
from time import perf_counter

import numpy as np
from scipy.optimize import least_squares

import hatvee as hv
from benchmarks.graphs import path
from benchmarks.timing import Call, Disagreement, Row, Table, best
from examples import inverse_kinematics as arm

TARGETS = 1000
MOST_VIOLATION = 1e-8


def missed_by_scipy(targets):
    """The seconds that it takes, and how many targets it misses. With LSMR it is quickest, and reaches most."""
    jacobian = hv.jacobian(arm.miss)
    fit = partial(least_squares, arm.miss, arm.MIDDLE, jacobian, (arm.LOWER, arm.UPPER), tr_solver="lsmr")
    fit(args=(targets[0],))  # compiles the residual and its Jacobian
    start = perf_counter()
    costs = np.array([2 * fit(args=(target,)).cost for target in targets])
    return perf_counter() - start, int(np.sum(costs >= arm.REACHED))


def joint_limits():
    """From the middle of the joints' ranges. If SciPy reaches more, hatvee restarts until it has as many."""
    targets = arm.base_from_hand(np.random.default_rng(0).uniform(arm.LOWER, arm.UPPER, (TARGETS, 7)))

    def missed_by_us(attempts):
        return arm.solve_with_restarts(targets, np.random.default_rng(1), attempts)[1]

    theirs, missed = missed_by_scipy(targets)
    counts = missed_by_us(20)
    if counts[-1] > missed:
        raise Disagreement(f"SciPy misses {missed} targets, and hatvee {counts[-1]}")
    restarts = next(k for k, count in enumerate(counts) if count <= missed)
    (ours,) = best(Call(partial(missed_by_us, restarts + 1)))
    note = f"{TARGETS - counts[restarts]} reached, against {TARGETS - missed}; restarts: {restarts}"
    yield Row(f"{TARGETS:,} targets of a seven-joint arm", ours, "SciPy, with our Jacobian", theirs, note)


def height(pose):
    return pose.translation[2]


def distance(pose, centre):
    return np.linalg.norm(pose.translation - centre)


def constrained_graph():
    """Both sides build the problem, and solve it from the file's poses."""
    graph = hv.PoseGraph.read(path("sphere2500"))
    free = graph.solve(certify=False)
    positions = free.poses.translation
    centre = positions.mean(axis=0)
    radii = np.linalg.norm(positions - centre, axis=1)
    radius = max(np.quantile(radii, 0.9), radii[0])  # the first pose is fixed

    def solve(function=None, *data, **limits):
        problem, poses, _ = free.as_problem()
        constraint = function and problem.constrain(function, poses, *data, **limits)
        return problem.solve({poses: graph.poses}), constraint

    cases = {
        "above a floor that cuts off a twentieth": partial(solve, height, lower=np.quantile(positions[:, 2], 0.05)),
        "above a floor that cuts off a quarter": partial(solve, height, lower=np.quantile(positions[:, 2], 0.25)),
        "inside a ball that cuts off a tenth": partial(solve, distance, centre, upper=radius),
    }
    for words, constrained in cases.items():
        solution, constraint = constrained()
        active = np.count_nonzero(solution.multipliers(constraint))
        if not (solution.converged and solution.violation < MOST_VIOLATION and active):
            raise Disagreement(f"{words}: {active} are active, and {solution.reason}")
        ours, theirs = best(Call(constrained), Call(solve))
        note = f"{ours / theirs:.1f} times as long; {active} active; violation {solution.violation:.0g}"
        yield Row(f"sphere2500, {words}", ours, "no constraints", theirs, note)


TABLES = [Table(joint_limits, 50), Table(constrained_graph, 1 / 8, against="Against")]
