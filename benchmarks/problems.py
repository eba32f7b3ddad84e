"""Users' own residuals: with their Jacobians row by row, in small problems, in bundle adjustment and in ICP."""

from functools import partial
from itertools import count
from time import perf_counter

import gtsam
import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import hatvee as hv
from benchmarks.bundle import BAL_COSTS
from benchmarks.gtsam_graphs import ROTATION_FIRST
from benchmarks.timing import Call, Disagreement, Row, Table, agree, best, compare, data
from examples import bundle_adjustment, icp
from hatvee import SE2, SE3, compiling
from hatvee.formats import read_bal

ITERATIONS = 7

rng = np.random.default_rng(0)


def custom_factor(i, j, Z, noise):
    def error(factor, values, H):
        Hi, Hj, Hlog = (np.zeros((6, 6), order="F") for _ in range(3))
        residual = gtsam.Pose3.Logmap(Z.between(values.atPose3(i).between(values.atPose3(j), Hi, Hj)), Hlog)
        if H is not None:
            H[0], H[1] = Hlog @ Hi, Hlog
        return residual

    return gtsam.CustomFactor(noise, [i, j], error)


def residual_rows(n=5000, checked=100):
    X = SE3.random(n + 1, rng)
    Xi, Xj = X[:-1], X[1:]
    Z = Xi.between(Xj) + 0.1 * rng.standard_normal((n, 6))
    linearize = hv.value_and_jacobian(lambda Xi, Xj, Z: Xi.between(Xj) - Z, wrt=(0, 1))

    def our_rows(result):
        r, (Ji, Jj) = result
        return np.concatenate([Ji[..., ROTATION_FIRST], Jj[..., ROTATION_FIRST], -r[..., None]], 2)[
            :checked, ROTATION_FIRST
        ]

    def their_rows(linear):
        return [np.column_stack(linear.at(k).jacobian()) for k in range(checked)]

    values, unit = gtsam.Values(), gtsam.noiseModel.Unit.Create(6)
    for key, matrix in enumerate(X.as_matrix()):
        values.insert(key, gtsam.Pose3(matrix))
    ours = Call(lambda: linearize(Xi, Xj, Z), our_rows, per=n)
    for name, factor in {"GTSAM, C++ factor": gtsam.BetweenFactorPose3, "GTSAM, Python factor": custom_factor}.items():
        graph = gtsam.NonlinearFactorGraph()
        for k, matrix in enumerate(Z.as_matrix()):
            graph.add(factor(k, k + 1, gtsam.Pose3(matrix), unit))
        yield compare(f"One row of {n:,}", ours, {name: Call(partial(graph.linearize, values), their_rows, per=n)})


def pose_by_gtsam(points, pixels):
    n = len(points)
    graph, values, calibration = gtsam.NonlinearFactorGraph(), gtsam.Values(), gtsam.Cal3_S2()
    unit = gtsam.noiseModel.Unit.Create(2)
    values.insert(n, gtsam.Pose3())
    for k, (point, pixel) in enumerate(zip(points, pixels, strict=True)):
        values.insertPoint3(k, point)
        graph.add(gtsam.NonlinearEqualityPoint3(k, point))
        graph.add(gtsam.GenericProjectionFactorCal3_S2(pixel, unit, n, k, calibration))
    return 2 * graph.error(gtsam.GaussNewtonOptimizer(graph, values).optimize())


def camera_pose(n=20):
    """The pose of a calibrated camera from the images of known points."""
    points = rng.standard_normal((n, 3)) + [0, 0, 6]
    seen = SE3.exp(0.2 * rng.standard_normal(6)).apply(points)
    pixels = seen[:, :2] / seen[:, 2:] + 1e-3 * rng.standard_normal((n, 2))

    def error(X, point, pixel):
        p = X.apply(point)
        return p[:2] / p[2] - pixel

    def ours():
        problem = hv.Problem()
        problem.add(error, problem.variable(SE3.identity()), points, pixels)
        return problem.solve().cost

    def errors(x):
        p = Rotation.from_rotvec(x[:3]).apply(points) + x[3:]
        return (p[:, :2] / p[:, 2:] - pixels).ravel()

    peers = {
        "SciPy least_squares": lambda: 2 * least_squares(errors, np.zeros(6), method="lm").cost,
        "GTSAM": partial(pose_by_gtsam, points, pixels),
    }
    return compare(f"Camera pose from {n} points", ours, peers, 1e-5)


def short_graph(n=10):
    X, i, j = SE3.random(n, rng), np.r_[: n - 1, 0, 2, 4], np.r_[1:n, n - 5, n - 3, n - 1]
    Z, start = X[i].between(X[j]) + 0.01 * rng.standard_normal((len(i), 6)), X + 0.05 * rng.standard_normal((n, 6))

    def ours():
        problem = hv.Problem()
        poses = problem.variable(start)
        problem.add(lambda Xi, Xj, Z: Xi.between(Xj) - Z, poses[i], poses[j], Z)
        problem.fix(poses[0])
        return problem.solve().cost

    poses, measured = ([gtsam.Pose3(matrix) for matrix in Y.as_matrix()] for Y in (start, Z))
    edges = list(zip(i.tolist(), j.tolist(), measured, strict=True))

    def theirs():
        graph, values, unit = gtsam.NonlinearFactorGraph(), gtsam.Values(), gtsam.noiseModel.Unit.Create(6)
        for key, pose in enumerate(poses):
            values.insert(key, pose)
        for edge in edges:
            graph.add(gtsam.BetweenFactorPose3(*edge, unit))
        graph.addPriorPose3(0, poses[0], unit)
        return 2 * graph.error(gtsam.GaussNewtonOptimizer(graph, values).optimize())

    return compare(f"{n} poses in SE3, {len(i)} edges", ours, {"GTSAM": theirs}, 1e-5)


def long_residual(n=5000):
    """A curve fit that is written as one row, as SciPy's users write it."""
    t = np.linspace(0, 2, n)
    y = 3 * np.exp(-2 * t) + 1 + 0.01 * rng.standard_normal(n)

    def errors(x):
        return x[0] * np.exp(-x[1] * t) + x[2] - y

    def ours():
        problem = hv.Problem()
        problem.add(errors, problem.variable([1.0, 1.0, 0.0]))
        return problem.solve().cost

    peers = {"SciPy least_squares": lambda: 2 * least_squares(errors, [1.0, 1.0, 0.0], method="lm").cost}
    return compare(f"Curve through {n:,} samples, as one row", ours, peers, 1e-5)


def neighbours(n=1000):
    """The solve of a chain that starts at its optimum, and the joint covariance of each pose with the next."""
    X = hv.integrate(SE3.identity(), 0.1 * rng.standard_normal((n - 1, 6)), 1.0)
    Z, order = X[:-1].between(X[1:]), np.r_[ROTATION_FIRST, np.add(ROTATION_FIRST, 6)]
    problem, graph, values = hv.Problem(), gtsam.NonlinearFactorGraph(), gtsam.Values()
    poses, unit = problem.variable(X), gtsam.noiseModel.Unit.Create(6)
    problem.add(lambda Xi, Xj, Z: Xi.between(Xj) - Z, poses[:-1], poses[1:], Z)
    problem.add(lambda X: X.log(), poses[0])
    graph.addPriorPose3(0, gtsam.Pose3(), unit)
    for key, matrix in enumerate(X.as_matrix()):
        values.insert(key, gtsam.Pose3(matrix))
    for key, matrix in enumerate(Z.as_matrix()):
        graph.add(gtsam.BetweenFactorPose3(key, key + 1, gtsam.Pose3(matrix), unit))

    def theirs():
        marginals = gtsam.Marginals(graph, values)
        return [marginals.jointMarginalCovariance([key, key + 1]).fullMatrix() for key in range(n - 1)]

    ours = Call(lambda: problem.solve().joint(poses[:-1], poses[1:]), lambda C: C[:, order][:, :, order])
    return compare(f"Joint covariances of {n:,} neighbours", ours, {"GTSAM": theirs}, 1e-5)


def small_problems():
    yield camera_pose()
    yield short_graph()
    yield long_residual()
    yield neighbours()


def growing(n=2000):
    """A map that was built pose by pose gets one more pose and edge, and one iteration."""
    error = hv.jit(lambda Xi, Xj, Z: Xi.between(Xj) - Z)
    step = SE2.exp([1.0, 0.0, 0.01])
    X = hv.integrate(SE2.identity(), np.tile(step.log(), (n - 1, 1)), 1.0)
    problem = hv.Problem()
    poses = [problem.variable(pose) for pose in X]
    problem.fix(poses[0])
    edges = [(k - 1, k) for k in range(1, n)] + [(k - 20, k) for k in range(20, n, 4)]
    for i, j in edges:
        problem.add(error, poses[i], poses[j], X[i].between(X[j]) + 0.01 * rng.standard_normal(3), sigma=0.01)
    solution = problem.solve()

    def grow():
        nonlocal solution
        poses.append(problem.variable(solution[poses[-1]] @ step + [0.01, 0.01, 0.0]))
        problem.add(error, poses[-2], poses[-1], step, sigma=0.01)
        solution = problem.solve(solution, max_iterations=1)

    seconds = np.median([Call(grow).once()[0] for _ in range(50)])
    agree("the newest edge", solution[poses[-2]].between(solution[poses[-1]]).log(), step.log(), 1e-3)
    yield Row(f"One more pose and edge beside {n:,}, and an iteration", seconds, "limit", 17e-3 / 3)


def our_iteration(scene):
    """The mean seconds of the iterations after the first, and the cost after them."""
    problem, stamps = bundle_adjustment.problem_of(scene), []
    solution = problem.solve(max_iterations=ITERATIONS, callback=lambda _: stamps.append(perf_counter()))
    return np.diff(stamps).mean(), solution.cost


def gtsam_iteration(graph, values, schur):
    if schur:
        params, Optimizer = gtsam.SfmLevenbergMarquardtParams.ceresDefaults(), gtsam.SfmLevenbergMarquardtOptimizer
        params.setEliminationMode(gtsam.SfmEliminationMode.Schur)
    else:
        params, Optimizer = gtsam.LevenbergMarquardtParams.CeresDefaults(), gtsam.LevenbergMarquardtOptimizer
    stamps = []
    params.setMaxIterations(ITERATIONS)
    params.iterationHook = lambda *_: stamps.append(perf_counter())
    optimizer = Optimizer(graph, values, params)
    optimizer.optimize()
    return np.diff(stamps).mean(), 2 * optimizer.error(), "GTSAM, Schur" if schur else "GTSAM, COLAMD"


def bundle():
    for name, reference in BAL_COSTS.items():
        path = data(f"bal/problem-{name}-pre.txt")
        scene, theirs = read_bal(path), gtsam.SfmData.FromBalFile(path)
        graph, values = theirs.generalSfmFactors(), gtsam.initialCamerasAndPointsEstimate(theirs)
        solution = bundle_adjustment.problem_of(scene).solve()
        agree(f"{name}, against Ceres's optimum", solution.cost, reference, 1e-3)
        agree(f"{name}, against GTSAM's first cost", solution.history[0], 2 * graph.error(values), 1e-3)

        turns = [(our_iteration(scene), gtsam_iteration(graph, values, schur)) for schur in (True, False, True)]
        (seconds, cost), (their_seconds, their_cost, peer) = map(min, zip(*turns, strict=True))
        note = f"cost after {ITERATIONS} iterations {cost:,.0f}; GTSAM {their_cost:,.0f}"
        yield Row(f"BAL {name}, one iteration", seconds, peer, their_seconds, note)


def icp_iteration():
    truth, sizes = SE3.exp(1e-3 * rng.standard_normal(6)), count(10_000)

    def pairs():
        points, normals = rng.standard_normal((2, next(sizes), 3))
        return points, truth.apply(points), normals

    call, compilations = Call(lambda pairs: icp.fit(SE3.identity(), *pairs), setup=pairs), []
    agree("ICP, against the true pose", call.once()[1].log(), truth.log(), 1e-2)
    compiling.listeners.append(lambda: compilations.append(1))
    (seconds,) = best(call)
    if compilations:
        raise Disagreement("ICP compiled again when the number of pairs changed")
    yield Row("About 10,000 pairs, a new number each time", seconds, "limit", 3e-3)


TABLES = [
    Table(residual_rows, least=10),
    Table(small_problems, least=1),
    Table(growing, least=1, against="Against"),
    Table(bundle, least=2),
    Table(icp_iteration, least=1, against="Against"),
]
