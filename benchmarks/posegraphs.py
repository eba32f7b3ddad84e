"""Loaded pose graph to optimum, with and without the certificate; a user's own residual; marginals."""

import os
from functools import cache, partial
from itertools import product
from operator import attrgetter
from time import perf_counter
from unittest.mock import patch

import g2opy as g2o
import gtsam
import numpy as np

import hatvee as hv
from benchmarks import ceres, gtsam_graphs
from benchmarks.graphs import DIMENSION, SAME_COST, SMALL, USUAL, goal, optimum, path, records
from benchmarks.gtsam_graphs import ORDERINGS, ROTATION_FIRST, SOLVERS
from benchmarks.timing import Call, Disagreement, Row, Skipped, Table, agree, best, compare
from hatvee import threads

G2O_ITERATIONS = 15  # it has failed if it is not there by then
CERES_SETTINGS = {  # by dimension; CHOLMOD's dense panels repay their cost only in space
    2: [("eigen", "amd"), ("cholmod", "amd")],
    3: [("cholmod", "amd"), ("cholmod", "nesdis")],
}


def ours(name, objective, certify=False):
    def checked_cost(result):
        agree(f"{name}, against the lowest known cost", result.cost, optimum(name, objective), SAME_COST)
        if certify and not result.certificate.certified:
            raise Disagreement(f"{name} was not certified: {result.certificate.reason}")
        return result.cost

    return Call(
        lambda graph: graph.solve(certify=certify),
        checked_cost,
        lambda: hv.PoseGraph.read(path(name), objective=objective),
    )


@cache
def gtsam_trials(name):
    """Each setting that reaches the optimum, as (seconds, start, solver, ordering, call)."""
    graph, values = gtsam_graphs.read(path(name), DIMENSION[name])
    own = partial(gtsam_graphs.own_start, graph, DIMENSION[name])
    starts, cost, trials = (
        {"file": lambda: values, "LAGO" if DIMENSION[name] == 2 else "chordal": own},
        goal(name, "log"),
        [],
    )

    def solve(start, solver, ordering):
        return gtsam_graphs.solve(graph, starts[start](), solver, ordering, cost)[1]

    for start in starts:
        for setting in product(SOLVERS, ORDERINGS):
            call = Call(partial(solve, start, *setting))
            try:
                seconds, reached = call.once()
            except ValueError:  # LAGO takes only diagonal noise
                break
            if reached > cost:  # and so it would be with the other linear solvers
                break
            trials.append((seconds, start, *setting, call))
    return sorted(trials, key=lambda trial: trial[0])


def gtsam_settings(trials):
    """The two that were quickest in their trial."""
    return {f"GTSAM, {start} start, {solver}, {ordering}": call for _, start, solver, ordering, call in trials[:2]}


def gtsam_plain(name):
    """MULTIFRONTAL_CHOLESKY, from the file's vertices if that reaches the optimum."""
    trials = [trial for trial in gtsam_trials(name) if trial[2] == SOLVERS[0]]
    return gtsam_settings([trial for trial in trials if trial[1] == "file"] or trials)


def g2o_settings(name, patience):
    """Gauss-Newton on Eigen's Cholesky, from the start that needs fewer iterations, with both orderings.

    A trial of a start is given up after `patience` seconds.
    """

    def load(ordering):
        group = f"SE{DIMENSION[name]}"
        linear, optimizer = getattr(g2o, f"LinearSolverEigen{group}")(), g2o.SparseOptimizer()
        linear.set_block_ordering(ordering == "block")
        optimizer.set_algorithm(g2o.OptimizationAlgorithmGaussNewton(getattr(g2o, f"BlockSolver{group}")(linear)))
        optimizer.load(path(name))
        optimizer.vertex(0).set_fixed(True)
        return optimizer

    def solve(start, iterations, optimizer):
        optimizer.initialize_optimization()
        if start == "tree":
            optimizer.compute_initial_guess()
        optimizer.optimize(iterations)
        return optimizer

    def cost(optimizer):
        optimizer.compute_active_errors()
        return optimizer.active_chi2()

    def settled_cost(optimizer):
        """The spanning tree differs from load to load, so a run may need more steps than the trial. They are free."""
        optimizer.optimize(G2O_ITERATIONS)
        return cost(optimizer)

    def iterations_needed(start, limit):
        optimizer = load("block")
        deadline = perf_counter() + patience
        solve(start, 1, optimizer)
        before = np.inf
        for count in range(1, limit + 1):
            now = cost(optimizer)
            if now <= goal(name, "g2o"):
                return count
            if abs(now - before) < 1e-3 * now and now > 1.1 * goal(name, "g2o"):  # a local minimum
                break
            if perf_counter() > deadline:
                break
            before = now
            optimizer.optimize(1)
        return None

    settings, limit = {}, G2O_ITERATIONS
    for start in "tree", "file":
        if count := iterations_needed(start, limit):
            run, answer, limit = partial(solve, start, count), settled_cost if start == "tree" else cost, count
            settings = {
                f"g2o, {start} start, {by} ordering": Call(run, answer, partial(load, by)) for by in ("block", "scalar")
            }
    return settings


def race(name, call, settings):
    """The row against the quickest setting, which goes into the note."""
    row = compare(name, call, settings, SAME_COST)
    row.peer, row.note = row.peer.split(", ", 1)
    return row


def race_ceres(name, call):
    """The row against the best of Ceres's settings, from the file's vertices. None if it stops above the optimum."""
    file = records(path(name))
    (edges,) = file.edges
    graph = file.poses.values, np.searchsorted(file.pose_ids, edges.ids), edges.values, edges.information
    seconds = {}
    for library, ordering in CERES_SETTINGS[DIMENSION[name]]:
        run = ceres.solve_graph(*graph, goal(name, "g2o"), library, ordering)
        if run.cost > goal(name, "g2o"):  # and so it would be with the other linear solvers
            return None
        agree(f"{name}, against Ceres", call.answer(call.once()[1]), run.cost, SAME_COST)
        seconds[f"file start, {library}, {ordering}"] = run.seconds
    setting = min(seconds, key=seconds.get)
    return Row(name, best(call)[0], "Ceres", seconds[setting], setting)


def races(name):
    """The rows against the peers that reach the optimum, and a remark on each of the others."""
    rows = [race(name, ours(name, "log"), gtsam_settings(gtsam_trials(name)))]
    remarks = []
    if settings := g2o_settings(name, patience=max(2 * rows[0].theirs, 1.0)):
        rows.append(race(name, ours(name, "g2o"), settings))
    else:
        remarks.append("g2o does not reach the optimum in twice GTSAM's time")
    try:
        if row := race_ceres(name, ours(name, "g2o")):
            rows.append(row)
        else:
            remarks.append("Ceres stops above the optimum")
    except Skipped as reason:
        remarks.append(str(reason).splitlines()[0])
    return rows, remarks


def fastest_solver(names=USUAL):
    """Every peer has one thread: the wheels of GTSAM and g2o are built without more."""
    for name in names:
        rows, remarks = races(name)
        row, *others = sorted(rows, key=attrgetter("theirs"))
        sharing = f"threads {threads.count()} against 1"
        if threads.count() > 1:
            with patch.dict(os.environ, HATVEE_THREADS="1"):
                (alone,) = best(ours(name, "log" if row.peer == "GTSAM" else "g2o"))
            sharing += f", and ratio {row.theirs / alone:.2g} on one each"
        ratios = [f"ratio {other.ratio:.2g} against {other.peer}" for other in others]
        row.note = "; ".join([row.note, sharing, *ratios, *remarks])
        yield row


def small_graphs():
    return fastest_solver(SMALL)


def building(n=3000):
    """A chain of poses in SE3. The answer is its cost at the starting values."""
    rng, sigma = np.random.default_rng(0), np.full(6, 0.1)
    X, ids = hv.SE3.random(n, rng), np.arange(n)
    Z = X[:-1].between(X[1:]) + sigma * rng.standard_normal((n - 1, 6))
    poses, steps = list(X), list(Z)
    their_poses, their_steps = ([gtsam.Pose3(matrix) for matrix in Y.as_matrix()] for Y in (X, Z))

    def at_once():
        graph = hv.PoseGraph(hv.SE3)
        graph.add_poses(ids, X)
        graph.add_edges(ids[:-1], ids[1:], Z, sigma=sigma)
        return graph

    def one_by_one():
        graph = hv.PoseGraph(hv.SE3)
        for k, pose in enumerate(poses):
            graph.add_poses(k, pose)
        for k, step in enumerate(steps):
            graph.add_edges(k, k + 1, step, sigma=sigma)
        return graph

    def theirs():
        graph, values, noise = gtsam.NonlinearFactorGraph(), gtsam.Values(), gtsam.noiseModel.Diagonal.Sigmas(sigma)
        for k, pose in enumerate(their_poses):
            values.insert(k, pose)
        for k, step in enumerate(their_steps):
            graph.add(gtsam.BetweenFactorPose3(k, k + 1, step, noise))
        return graph, values

    peer = {"GTSAM": Call(theirs, lambda built: 2 * built[0].error(built[1]))}
    for how, build in {"as arrays": at_once, "a call for each": one_by_one}.items():
        call = Call(build, lambda graph: graph.solve(max_iterations=0).initial_cost)
        yield compare(f"{n:,} poses and their edges, {how}", call, peer)


def gauss_newton():
    for name in USUAL:
        yield race(name, ours(name, "log"), gtsam_plain(name))


def certificate(objective):
    for name in list(USUAL)[1:]:
        call = ours(name, objective, certify=True)
        call.answer(call.once()[1])  # the two sides may minimise different costs, so each is held to its own optimum
        seconds, *theirs = best(call, *gtsam_plain(name).values())
        yield Row(name, seconds, "GTSAM, no certificate", min(theirs))


def certificate_chordal():
    return certificate("chordal")


def certificate_log():
    return certificate("log")


def own_residual():
    file = records(path("sphere2500"))
    (edges,), (i, j) = file.edges, np.searchsorted(file.pose_ids, file.edges[0].ids).T
    start, Z = hv.SE3.from_params(file.poses.values), hv.SE3.from_params(edges.values)

    def error(Xi, Xj, Z):
        return Xi.between(Xj) - Z

    def solve():
        problem = hv.Problem()
        X = problem.variable(start)
        problem.add(error, X[i], X[j], Z, information=edges.information)
        problem.fix(X[0])
        return problem.solve().cost

    yield race("sphere2500", solve, gtsam_plain("sphere2500"))


def marginals():
    graph, _ = gtsam_graphs.read(path("sphere2500"), 3)
    solve, values = hv.PoseGraph.read(path("sphere2500"), objective="log").solve, gtsam.Values()
    for key, matrix in enumerate(solve().poses.as_matrix()):
        values.insert(key, gtsam.Pose3(matrix))

    def theirs():
        posterior = gtsam.Marginals(graph, values)
        return [posterior.marginalCovariance(key) for key in range(values.size())]

    call = Call(lambda result: result.covariance(result.ids), setup=solve)
    peer = Call(theirs, lambda blocks: np.array(blocks)[:, ROTATION_FIRST][:, :, ROTATION_FIRST])
    yield compare("sphere2500, all 2,500 poses", call, {"GTSAM": peer}, 1e-5)


TABLES = [
    Table(fastest_solver, least=2.3, mean=7),
    Table(small_graphs),
    Table(building, least=1),
    Table(gauss_newton, least=3),
    Table(certificate_chordal, mean=2),
    Table(certificate_log, mean=2),
    Table(own_residual, least=2),
    Table(marginals, least=30),
]
