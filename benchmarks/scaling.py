"""Time and peak memory on generated pose graphs. Each solve has a process of its own, and so has the generator.

A child's peak memory starts from its parent's, so this process holds no graph and imports no solver.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from functools import cache
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.graphs import SAME_COST
from benchmarks.timing import ROOT, Row, Table, agree

SIZES, HUB = (10**4, 10**5, 10**6), 50_000
SETTINGS = list(product(["MULTIFRONTAL_CHOLESKY", "MULTIFRONTAL_SOLVER"], ["COLAMD", "METIS"]))
SECONDS = 60  # GTSAM's solve is stopped after this long
MEMORY = int(0.7 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))  # and its address space is this large


class Run(NamedTuple):
    seconds: float
    peak: int
    cost: float | None = None
    stopped: str = ""


def generate(file, poses, dimension, hub):
    from examples.make_graph import simulate

    truth, i, j, Z, sigma, _ = simulate(poses, dimension)
    if hub:  # the last pose sees all the others
        noise = sigma * np.random.default_rng(1).standard_normal((poses - 1, len(sigma)))
        i, j = np.append(i, np.full(poses - 1, poses - 1)), np.append(j, np.arange(poses - 1))
        Z = type(Z).concatenate([Z, truth[-1].between(truth[:-1]) + noise])
    np.savez(file, poses=truth.params, i=i, j=j, Z=Z.params, sigma=sigma)


def solve_with_hatvee(file, dimension):
    import hatvee as hv
    from examples.make_graph import simulate

    warm_up, G = simulate(1000, dimension), hv.SE2 if dimension == 2 else hv.SE3
    warm_up.graph(warm_up.truth).solve()
    arrays, graph = np.load(file), hv.PoseGraph(G, "log")
    graph.add_poses(np.arange(len(arrays["poses"])), G.from_params(arrays["poses"]))
    graph.add_edges(arrays["i"], arrays["j"], G.from_params(arrays["Z"]), sigma=arrays["sigma"])
    start = perf_counter()
    result = graph.solve()
    return {"seconds": perf_counter() - start, "cost": result.cost}


def solve_with_gtsam(file, dimension, solver, ordering, goal):
    import gtsam

    from benchmarks import gtsam_graphs

    def pose(params):
        p = params.tolist()
        if dimension == 2:
            return gtsam.Pose2(gtsam.Rot2.fromCosSin(p[2], p[3]), params[:2])
        return gtsam.Pose3(gtsam.Rot3(p[6], *p[3:6]), params[:3])

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    arrays, graph, values = np.load(file), gtsam.NonlinearFactorGraph(), gtsam.Values()
    noise = gtsam.noiseModel.Diagonal.Sigmas(arrays["sigma"][gtsam_graphs.ROTATION_FIRST if dimension == 3 else ...])
    Between = getattr(gtsam, f"BetweenFactorPose{dimension}")
    for key, params in enumerate(arrays["poses"]):
        values.insert(key, pose(params))
    for i, j, params in zip(arrays["i"], arrays["j"], arrays["Z"], strict=True):
        graph.push_back(Between(i, j, pose(params), noise))
    gtsam_graphs.anchor(graph, values, dimension)

    signal.alarm(SECONDS)
    start = perf_counter()
    try:
        outcome = {"cost": gtsam_graphs.solve(graph, values, solver, ordering, goal)[1]}
    except MemoryError:
        outcome = {"stopped": f"GTSAM ran out of its {MEMORY / 1e9:.0f} GB"}
    except RuntimeError as error:
        if "Indetermina" not in str(error):
            raise
        outcome = {"stopped": "GTSAM finds the system indeterminate"}
    return {"seconds": perf_counter() - start, **outcome}


def apart(function, *arguments):
    """Call one of the functions above in a new process."""
    code = f"from {__name__} import *; print(json.dumps({function.__name__}(*{arguments!r})))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=ROOT) as child:
        output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if child.returncode == -signal.SIGALRM:
        return Run(SECONDS, peak, stopped=f"GTSAM stopped at {SECONDS} s")
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, code)
    outcome = json.loads(output.splitlines()[-1])
    return outcome and Run(peak=peak, **outcome)


@cache
def runs(poses, dimension, hub):
    """hatvee's run, and GTSAM's by setting, the best first. Each size tries the better half of the last one's."""
    settings = SETTINGS
    if poses > SIZES[0]:
        earlier = list(runs(max(size for size in SIZES if size < poses), dimension, False)[1])
        settings = earlier[: 1 if hub else (len(earlier) + 1) // 2]
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "graph.npz"))
        apart(generate, file, poses, dimension, hub)
        ours, theirs = apart(solve_with_hatvee, file, dimension), {}
        goal = ours.cost * (1 + SAME_COST)
        for setting in settings:
            run = apart(solve_with_gtsam, file, dimension, *setting, goal)
            if not run.stopped and run.cost > goal:
                run = run._replace(stopped=f"GTSAM stalls at {run.cost / ours.cost:.5g} times the cost")
            if not run.stopped:
                agree(f"{poses} poses in {dimension}D, against GTSAM", ours.cost, run.cost, SAME_COST)
            theirs[setting] = run
    return ours, dict(sorted(theirs.items(), key=lambda item: (bool(item[1].stopped), item[1].seconds)))


def cases():
    for dimension, poses in product((2, 3), SIZES):
        yield f"{dimension}D, {poses:,} poses", *runs(poses, dimension, False)
    yield f"3D, a hub of degree {HUB:,}", *runs(HUB + 1, 3, True)


def scaling_time():
    for name, ours, theirs in cases():
        setting, run = next(iter(theirs.items()))
        note = run.stopped or ", ".join(setting)
        yield Row(name, ours.seconds, "GTSAM", run.seconds, note, capped=bool(run.stopped))


def scaling_memory():
    for name, ours, theirs in cases():
        run = min(theirs.values(), key=lambda run: (bool(run.stopped), run.peak))
        yield Row(name, ours.peak, "GTSAM", run.peak, run.stopped, unit="B", capped=bool(run.stopped))


TABLES = [Table(scaling_time, least=1), Table(scaling_memory)]
