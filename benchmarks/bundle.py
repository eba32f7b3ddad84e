"""Bundle adjustment against Ceres at its best: to within 0.1% of the least cost, building included.

Each solve of a generated scene has a process of its own, so that its peak memory is its own.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from itertools import product
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks import ceres
from benchmarks.timing import ROOT, Disagreement, Row, Skipped, Table, agree, data
from examples.bundle_adjustment import problem_of
from hatvee.formats import BalFile, read_bal

NEAR = 1e-3
BAL_COSTS = {"49-7776": 26688.5, "21-11315": 60757.3}  # the least that Ceres finds
SCENES = {"street": ("street", 1), "plaza": ("plaza", 1), "large plaza": ("plaza", 5)}  # and thousands of cameras
POINTS = {1: 200_000, 5: 2_000_000}
SETTLED = NEAR / 20
WARM_UP = 400_000  # sightings
ROUNDS = 3
FOLDER = tempfile.TemporaryDirectory()


class Run(NamedTuple):
    """The times, the cost and the peak memory in bytes after each iteration."""

    seconds: list[float]  # of the processor, as for Ceres
    elapsed: list[float]
    costs: list[float]
    peaks: list[int]
    converged: bool


def peak_bytes():
    status = Path("/proc/self/status")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) if status.exists() else 0


def adjust(scene, goal=0.0, least_gain=0.0):
    """Solve until the cost reaches the goal, an iteration gains less than a fraction of it, or the solve ends."""
    stamps = []

    def note(solution):
        stamps.append((process_time() - start, perf_counter() - began, solution.cost, peak_bytes()))
        return solution.cost <= goal or solution.history[-2] < (1 + least_gain) * solution.cost

    start = process_time()
    began = perf_counter()
    solution = problem_of(scene).solve(callback=note)
    return Run(*map(list, zip(*stamps, strict=True)), solution.converged)


def generate(name, file):
    from benchmarks import scenes

    kind, thousands = SCENES[name]
    scene = getattr(scenes, kind)(1000 * thousands, POINTS[thousands])
    np.savez(file, scene.cameras, scene.points, scene.camera_indices, scene.point_indices, scene.pixels)


def load(file):
    return BalFile(*np.load(file).values())


def adjust_file(file, *limits):
    """First an iteration on part of the scene loads the compiled code. Loading is not timed for Ceres either."""
    scene = load(file)
    i, j, pixels = (array[:WARM_UP] for array in (scene.camera_indices, scene.point_indices, scene.pixels))
    problem_of(BalFile(scene.cameras, scene.points[: j.max() + 1], i, j, pixels)).solve(max_iterations=1)
    return adjust(scene, *limits)


def apart(function, *arguments, threads=1):
    """Call one of the functions above in a new process."""
    code = f"from {__name__} import *; print(json.dumps({function.__name__}(*{arguments!r})))"
    environment = os.environ | {"HATVEE_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment))


@cache
def file_of(name):
    file = str(Path(FOLDER.name, f"{name}.npz"))
    apart(generate, name, file)
    return file


@cache
def whole_solve(name):
    """It finds the least cost, and leaves nothing to compile."""
    run = Run(*apart(adjust_file, file_of(name), 0.0))
    if not run.converged:
        raise Disagreement(f"{name}: the solve did not converge")
    return run


def goal_of(name):
    return whole_solve(name).costs[-1] * (1 + NEAR)


@cache
def ours(name):
    return Run(*apart(adjust_file, file_of(name), goal_of(name)))


@cache
def theirs(name):
    """On these scenes its factorisations take several times as long as its iterations."""
    scene = load(file_of(name))
    return best_of_ceres(name, scene, goal_of(name), [("iterative", 1e4), ("iterative", 1e6)], seconds=60)


def best_of_ceres(name, scene, goal, settings, seconds):
    """The quickest run that reaches the goal, and its setting. None runs for longer than the best before it."""
    best = None
    for solver, radius in settings:
        run = ceres.adjust(scene, goal, solver, radius, best[0].seconds if best else seconds)
        if run.cost <= goal and (not best or run.seconds < best[0].seconds):
            best = run, (solver, radius)
    if not best:
        raise Disagreement(f"{name}: Ceres did not reach the cost {goal:.7g}")
    return best


def note_on(setting):
    return "{} Schur, first radius {:.0e}".format(*setting)


def bal_row(name):
    scene = read_bal(data(f"bal/problem-{name}-pre.txt"))
    goal = BAL_COSTS[name] * (1 + NEAR)
    settings = list(product(["dense", "sparse", "iterative"], [1e4, 1e5, 1e6]))
    _, setting = best_of_ceres(name, scene, goal, settings, seconds=2)
    with patch.dict(os.environ, HATVEE_THREADS="1"):
        agree(f"BAL {name}, against Ceres's optimum", adjust(scene).costs[-1], BAL_COSTS[name], 1e-5)
        turns = [(adjust(scene, goal).seconds[-1], ceres.adjust(scene, goal, *setting).seconds) for _ in range(ROUNDS)]
    seconds, their_seconds = np.min(turns, axis=0)
    return Row(f"BAL {name}", seconds, "Ceres", their_seconds, note_on(setting))


def bundle_time():
    ceres.program("bundle")
    for name in BAL_COSTS:
        yield bal_row(name)
    for name in "street", "plaza":
        run, setting = theirs(name)
        yield Row(f"A {name} of 1,000 cameras", ours(name).seconds[-1], "Ceres", run.seconds, note_on(setting))


def bundle_memory():
    ceres.program("bundle")
    if not peak_bytes():
        raise Skipped("this system does not tell a process's peak memory")
    for name in "street", "plaza":
        yield Row(f"A {name} of 1,000 cameras", ours(name).peaks[-1], "Ceres", theirs(name)[0].peak, unit="B")


def bundle_growth():
    """The large plaza is not solved to its end, but until an iteration gains next to nothing."""
    small, file = ours("plaza"), file_of("large plaza")
    # This run is not timed. The first to touch so much memory can take twice as long on a virtual machine.
    goal = Run(*apart(adjust_file, file, 0.0, SETTLED)).costs[-1] * (1 + NEAR)
    runs = {1: [], 2: []}
    for _, threads in product(range(ROUNDS), runs):
        runs[threads].append(Run(*apart(adjust_file, file, goal, threads=threads)))
    large, shared = (min(runs[threads], key=lambda run: run.elapsed[-1]) for threads in runs)
    agree("the large plaza on two threads", shared.costs, large.costs, 0)
    limit = "15 times the plaza of 1,000"
    yield Row("A plaza of 5,000 cameras and 10 million sightings", large.seconds[-1], limit, 15 * small.seconds[-1])
    if peak_bytes():
        yield Row("Its peak memory", large.peaks[-1], limit, 15 * small.peaks[-1], unit="B")
    yield Row("The same on two threads", shared.elapsed[-1], "one thread", large.elapsed[-1], target=1.5)


def one_thread():
    from benchmarks.page import processor

    return f"{processor()}, one thread"


TABLES = [
    Table(bundle_time, least=2, mean=3, setting=one_thread),
    Table(bundle_memory, least=2, setting=one_thread),
    Table(bundle_growth, least=1, against="Against"),
]
