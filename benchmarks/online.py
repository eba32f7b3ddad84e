"""The smoother against GTSAM's ISAM2 and its fixed-lag smoother, on one thread, through the public calls.

Each side's measurements are made beforehand: elements and matrices for hatvee, and factors for GTSAM. A step is timed
from declaring the new state to reading it back. Python's collector of cycles is off meanwhile, as in `timeit`.
"""

import gc
import os
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import NamedTuple

import gtsam
import numpy as np
from gtsam.symbol_shorthand import B, V, X

import hatvee as hv
from benchmarks import gtsam_graphs
from benchmarks.consistency import heading_nees
from benchmarks.graphs import path
from benchmarks.gtsam_graphs import ROTATION_FIRST
from benchmarks.timing import Disagreement, Row, Table, data
from hatvee import SE2, SE3, SE23

GRAPHS = {"intel": SE2, "M3500": SE2, "parking-garage": SE3, "sphere2500": SE3, "city10000": SE2}
PASSES = 3  # each step's time is the least of so many,
PATIENCE = 3.0  # but no side begins another after this many seconds
CAP = 180.0  # seconds after which GTSAM is stopped part of the way, so that its figures are lower bounds
CHECKPOINTS = 20
EXCESS = 1e-3  # of the cost over the batch optimum, at most


@contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def least_steps(run):
    """The seconds of each step, and the answer, of a function that gives both."""
    passes = []
    while len(passes) < PASSES and np.sum(passes) < PATIENCE:
        with no_collector():
            seconds, answer = run()
        passes.append(seconds)
    return np.min(passes, axis=0), answer


# Pose graphs, pose by pose


class Edges(NamedTuple):
    """In the order of their later pose. Those of pose k are `first[k]:first[k + 1]`."""

    i: np.ndarray
    j: np.ndarray
    Z: hv.Group
    information: np.ndarray
    first: np.ndarray
    factors: list


def edge(a, b, z):
    return a.between(b) - z


@cache
def edges_of(name):
    group = GRAPHS[name]
    graph, _ = gtsam.readG2o(path(name), group is SE3)
    factors = sorted((graph.at(k) for k in range(graph.size())), key=lambda factor: max(factor.keys()))
    i, j = np.array([factor.keys() for factor in factors]).T
    Z = group.from_matrix(np.array([factor.measured().matrix() for factor in factors]))
    W = np.array([factor.noiseModel().information() for factor in factors])
    if group is SE3:
        W = W[:, ROTATION_FIRST][:, :, ROTATION_FIRST]
    later = np.maximum(i, j)
    return Edges(i, j, Z, np.ascontiguousarray(W), later.searchsorted(np.arange(later[-1] + 2)), factors)


def in_units(edges, unit):
    """The same graph, with lengths in this many metres."""
    group = type(edges.Z)
    scale = np.where(np.arange(group.dof) < group.point_size, unit, 1.0)
    Z = group.from_parts(edges.Z.rotation, edges.Z.translation / unit)
    return edges._replace(Z=Z, information=edges.information * np.outer(scale, scale))


def odometry(edges, k):
    """The row of the edge from pose k - 1 to pose k."""
    return next(row for row in range(edges.first[k], edges.first[k + 1]) if edges.i[row] == k - 1)


def our_drive(edges, checkpoints=()):
    """The seconds of each step, and the whole map after each checkpoint and at the end."""
    group = type(edges.Z)
    identity = group.identity()
    rows = list(
        zip(edges.i.tolist(), edges.j.tolist(), [identity @ z for z in edges.Z], edges.information, strict=True)
    )
    steps = [
        (rows[odometry(edges, k)][2], rows[edges.first[k] : edges.first[k + 1]]) for k in range(1, len(edges.first) - 1)
    ]
    smoother = hv.Smoother()
    poses = [smoother.variable(identity)]
    smoother.fix(poses[0])
    newest = identity
    seconds, maps = [], []
    for forward, new_rows in steps:
        start = perf_counter()
        poses.append(smoother.variable(newest @ forward))
        for i, j, z, information in new_rows:
            smoother.add(edge, poses[i], poses[j], z, information=information)
        smoother.update()
        newest = smoother[poses[-1]]
        seconds.append(perf_counter() - start)
        if len(poses) in checkpoints or len(poses) > len(steps):
            maps.append(smoother[hv.Variable.stack(poses)])
    return seconds, maps


def their_drive(edges):
    spatial = type(edges.Z) is SE3
    newest = gtsam.Pose3() if spatial else gtsam.Pose2()
    values = gtsam.Values()
    values.insert(0, newest)
    isam = gtsam.ISAM2()
    isam.update(*gtsam_graphs.anchor(gtsam.NonlinearFactorGraph(), values, 3 if spatial else 2))
    read = isam.calculateEstimatePose3 if spatial else isam.calculateEstimatePose2
    steps = []
    for k in range(1, len(edges.first) - 1):
        graph = gtsam.NonlinearFactorGraph()
        for factor in edges.factors[edges.first[k] : edges.first[k + 1]]:
            graph.add(factor)
        steps.append((k, edges.factors[odometry(edges, k)].measured(), graph))

    seconds = []
    deadline = perf_counter() + CAP
    for k, forward, graph in steps:
        if (start := perf_counter()) > deadline:
            break
        values = gtsam.Values()
        values.insert(k, newest.compose(forward))
        isam.update(graph, values)
        newest = read(k)
        seconds.append(perf_counter() - start)
    estimate = isam.calculateEstimate()
    pose_at = estimate.atPose3 if spatial else estimate.atPose2
    return seconds, type(edges.Z).from_matrix(np.array([pose_at(k).matrix() for k in range(len(seconds) + 1)]))


def excess(edges, poses):
    """The part by which the cost of the first so many poses is above their batch optimum."""
    rows = slice(edges.first[len(poses)])
    problem = hv.Problem()
    x = problem.variable(poses)
    problem.fix(x[0])
    problem.add(edge, x[edges.i[rows]], x[edges.j[rows]], edges.Z[rows], information=edges.information[rows])
    history = problem.solve().history
    return (history[0] - history[-1]) / max(history[-1], 1e-9)  # odometry alone fits exactly


@cache
def race(name):
    edges = edges_of(name)
    ours, (our_map,) = least_steps(lambda: our_drive(edges))
    theirs, their_map = least_steps(lambda: their_drive(edges))
    excesses = excess(edges, our_map), excess(edges, their_map)
    if excesses[0] > EXCESS or excesses[1] > 0.1:
        raise Disagreement(f"{name}: the final costs are {excesses[0]:.2%} and {excesses[1]:.2%} above the optimum")
    return ours, theirs


def worst_excess(edges):
    checkpoints = set(np.linspace(0, len(edges.first) - 1, CHECKPOINTS + 1).astype(int).tolist())
    return max(excess(edges, poses) for poses in our_drive(edges, checkpoints)[1])


def incremental():
    for name in GRAPHS:
        ours, theirs = race(name)
        worst = max(worst_excess(in_units(edges_of(name), unit)) for unit in (1.0, 1e-3, 1e3))
        if worst > EXCESS:
            raise Disagreement(f"{name}: the cost was {worst:.3%} above the batch optimum on the way")
        note = f"at most {worst:.3%} above the optimum at {CHECKPOINTS} points, in m, mm and km"
        yield Row(name, ours.sum(), "GTSAM ISAM2", theirs.sum(), note, capped=len(theirs) < len(ours))


def worst_step():
    for name in GRAPHS:
        ours, theirs = race(name)
        medians = f"medians {1e6 * np.median(ours):.0f} and {1e6 * np.median(theirs):.0f} µs"
        yield Row(name, ours.max(), "GTSAM ISAM2", theirs.max(), medians, capped=len(theirs) < len(ours))


# An IMU and position fixes, with a lag

GRAVITY = np.array([0, 0, -9.81])
PERIOD, FIX_SIGMA = 0.1, 0.1
GYRO, ACCEL = 1.7e-4, 2e-3
WALK = np.repeat([1.9e-5, 3e-3], 3) * PERIOD**0.5
START_SIGMA, BIAS_SIGMA = 0.1, 0.1


class Flight(NamedTuple):
    imu: hv.ImuLog
    times: np.ndarray  # of the states, each that of a sample
    pre: hv.Preintegrated
    fixes: np.ndarray
    truth: SE23
    bias: np.ndarray


@cache
def flight():
    imu = hv.ImuLog.read(data("imu/euroc_V102_imu0.csv"))
    truth = hv.Trajectory.read(data("trajectories/V102_groundtruth.csv"), "euroc")
    times = imu.times[(imu.times >= truth.times[0]) & (imu.times <= truth.times[-1])][::20]
    bias = truth.biases[0]
    pre = hv.preintegrate(
        imu.times, gyro=imu.gyro, accel=imu.accel, at=times, bias=bias, gyro_density=GYRO, accel_density=ACCEL
    )
    poses = truth.at(times)
    velocities = truth.velocities[truth.times.searchsorted(times)]
    states = SE23.from_parts(poses.rotation, poses.translation, velocities)
    fixes = np.random.default_rng(0).normal(states.translation, FIX_SIGMA)
    return Flight(imu, times, pre, fixes, states, bias)


def position(state, fix):
    return state.translation - fix


def our_flight(lag):
    """The seconds of each step, and the newest position after it."""
    _, times, pre, fixes, truth, bias = flight()
    state = truth[0]
    smoother = hv.Smoother(lag)
    x, b = smoother.variable(state, time=0), smoother.variable(bias, time=0)
    smoother.prior(x, hv.Gaussian(state, START_SIGMA**2))
    smoother.prior(b, hv.Gaussian(bias, BIAS_SIGMA**2))
    seconds, positions = [], []
    for t, interval, fix in zip(
        (times[1:] - times[0]).tolist(), [pre[k] for k in range(len(pre))], fixes[1:], strict=True
    ):
        start = perf_counter()
        last, last_b = x, b
        x = smoother.variable(interval.predict(state, GRAVITY, bias), time=t)
        b = smoother.variable(bias, time=t)
        smoother.add(hv.imu_error, last, x, last_b, interval, GRAVITY, covariance=interval.cov)
        smoother.add(np.subtract, b, last_b, sigma=WALK)
        smoother.add(position, x, fix, sigma=FIX_SIGMA)
        smoother.update()
        state, bias = smoother[x], smoother[b]
        smoother.covariance(x)
        seconds.append(perf_counter() - start)
        positions.append(state.translation)
    return seconds, np.array(positions)


def their_flight(lag):
    imu, times, _, fixes, truth, first_bias = flight()
    first = truth[0]
    isotropic = gtsam.noiseModel.Isotropic.Sigma
    params = gtsam.PreintegrationParams(GRAVITY)
    params.setGyroscopeCovariance(GYRO**2 * np.eye(3))
    params.setAccelerometerCovariance(ACCEL**2 * np.eye(3))
    params.setIntegrationCovariance(1e-12 * np.eye(3))
    bias = gtsam.imuBias.ConstantBias(first_bias[3:], first_bias[:3])
    walk = gtsam.noiseModel.Diagonal.Sigmas(np.roll(WALK, 3))
    samples = imu.times.searchsorted(times)
    steps = []
    for k in range(1, len(times)):
        interval = gtsam.PreintegratedImuMeasurements(params, bias)
        for n in range(samples[k - 1], samples[k]):
            interval.integrateMeasurement(imu.accel[n], imu.gyro[n], imu.times[n + 1] - imu.times[n])
        graph = gtsam.NonlinearFactorGraph()
        graph.add(gtsam.ImuFactor(X(k - 1), V(k - 1), X(k), V(k), B(k - 1), interval))
        graph.add(gtsam.BetweenFactorConstantBias(B(k - 1), B(k), gtsam.imuBias.ConstantBias(), walk))
        graph.add(gtsam.GPSFactor(X(k), fixes[k], isotropic(3, FIX_SIGMA)))
        steps.append((k, float(times[k] - times[0]), interval, graph))

    def update(graph, k, t, state, bias):
        values = gtsam.Values()
        values.insert(X(k), state.pose())
        values.insert(V(k), state.velocity())
        values.insert(B(k), bias)
        smoother.update(graph, values, {X(k): t, V(k): t, B(k): t})

    smoother = gtsam.IncrementalFixedLagSmoother(lag)
    state = gtsam.NavState(gtsam.Rot3(first.rotation.as_matrix()), first.translation, first.velocity)
    graph = gtsam.NonlinearFactorGraph()
    graph.addPriorPose3(X(0), state.pose(), isotropic(6, START_SIGMA))
    graph.addPriorVector(V(0), state.velocity(), isotropic(3, START_SIGMA))
    graph.addPriorConstantBias(B(0), bias, isotropic(6, BIAS_SIGMA))
    update(graph, 0, 0.0, state, bias)
    seconds, positions = [], []
    for k, t, interval, graph in steps:
        start = perf_counter()
        update(graph, k, t, interval.predict(state, bias), bias)
        state = gtsam.NavState(smoother.calculateEstimatePose3(X(k)), smoother.calculateEstimateVector(V(k)))
        bias = smoother.calculateEstimateConstantBias(B(k))
        smoother.marginalCovariance(X(k))
        seconds.append(perf_counter() - start)
        positions.append(state.position())
    return seconds, np.array(positions)


@cache
def batch_positions():
    """At some steps, the newest position of the batch optimum of all measurements so far."""
    _, _, pre, fixes, truth, bias = flight()
    found = {}
    for k in np.linspace(0, len(pre), CHECKPOINTS + 1).astype(int)[1:]:
        problem = hv.Problem()
        x, b = problem.variable(truth[: k + 1]), problem.variable(np.tile(bias, (k + 1, 1)))
        problem.prior(x[0], hv.Gaussian(truth[0], START_SIGMA**2))
        problem.prior(b[0], hv.Gaussian(bias, BIAS_SIGMA**2))
        problem.add(hv.imu_error, x[:-1], x[1:], b[:-1], pre[:k], GRAVITY, covariance=pre.cov[:k])
        problem.add(np.subtract, b[1:], b[:-1], sigma=WALK)
        problem.add(position, x[1:], fixes[1 : k + 1], sigma=FIX_SIGMA)
        found[k - 1] = problem.solve()[x[k]].translation
    return found


def distance_from_batch(positions):
    return np.sqrt(np.mean([np.sum((positions[k] - best) ** 2) for k, best in batch_positions().items()]))


def fixed_lag():
    for lag in 2.0, 10.0:
        ours, our_positions = least_steps(lambda lag=lag: our_flight(lag))
        theirs, their_positions = least_steps(lambda lag=lag: their_flight(lag))
        our_distance, their_distance = distance_from_batch(our_positions), distance_from_batch(their_positions)
        note = f"newest position {1e3 * our_distance:.2f} mm from the batch optimum; GTSAM's {1e3 * their_distance:.2f}"
        if our_distance > their_distance:
            raise Disagreement(f"EuRoC with a lag of {lag:g} s: {note}")
        yield Row(
            f"EuRoC V1_02, lag {lag:g} s, a step", ours.mean(), "IncrementalFixedLagSmoother", theirs.mean(), note
        )


# A long run


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def long_run(steps=1_000_000):
    """A robot that circles, with odometry and a position fix at each step, and a window of ten."""
    rng = np.random.default_rng(0)
    period = 1000
    forward = SE2.exp([0.1, 0, 2 * np.pi / period])
    truth = hv.integrate(SE2.identity(), np.tile(forward.log(), (period, 1)), 1)[1:]
    smoother = hv.Smoother(lag=9.5)
    last = smoother.variable(SE2.identity(), time=0)
    smoother.fix(last)
    seconds, sizes = np.zeros(10), np.zeros(10)
    for lap in range(steps // period):
        moves = [forward + noise for noise in rng.normal(0, 0.01, (period, 3))]
        fixes = rng.normal(truth.translation, 0.1)
        start = perf_counter()
        for t, (move, fix) in enumerate(zip(moves, fixes, strict=True), 1 + lap * period):
            x = smoother.variable(smoother[last] @ move, time=t)
            smoother.add(edge, last, x, move, sigma=0.01)
            smoother.add(position, x, fix, sigma=0.1)
            smoother.update()
            last = x
        tenth = 10 * lap * period // steps
        seconds[tenth] += perf_counter() - start
        sizes[tenth] = resident_bytes()
    if np.linalg.norm(smoother[last].translation - truth.translation[-1]) > 0.3:
        raise Disagreement("after the long run, the smoother has lost the robot")
    nees = heading_nees(runs=200, steps=60)
    if not 0.8 <= nees <= 1.25:
        raise Disagreement(f"in a window of four, the heading's NEES is {nees:.2f}")
    note = f"among landmarks, a window of four has a heading NEES of {nees:.2f} in 200 runs"
    yield Row(f"{steps:,} steps: the last tenth", seconds[-1], "its second tenth", seconds[1], note, target=0.9)
    yield Row("The process at the end", sizes[-1], "after the second tenth", sizes[1], target=0.99, unit="B")


TABLES = [
    Table(incremental, least=3, mean=10),
    Table(worst_step, least=2),
    Table(fixed_lag, least=3),
    Table(long_run, against="Beside"),
]
