"""Ceres as a peer: from C++, with Jacobians by hand, on one thread.

The first use installs Ceres from conda-forge into build/ceres with micromamba, and compiles the programs there.
"""

import hashlib
import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import ROOT, Skipped

SOURCES = Path(__file__).parent
FOLDER = (ROOT / "build/ceres").resolve()
PACKAGES = ["ceres-solver=2.2", "eigen", "libblas=*=*openblas"]


class Run(NamedTuple):
    """A solve that went on until its cost, the sum of squares, reached the goal or its time was up."""

    seconds: float  # of the processor
    cost: float
    iterations: int
    peak: int  # bytes of resident memory


def adjust(scene, goal, solver, radius=1e4, seconds=60):
    """Bundle adjustment of a `BalFile`, with a "dense", "sparse" or "iterative" solver of the Schur complement."""
    counts = len(scene.cameras), len(scene.points), len(scene.pixels)
    integers = counts, scene.camera_indices, scene.point_indices
    return _run("bundle", integers, [scene.pixels, scene.cameras, scene.points], goal, seconds, solver, radius)


def solve_graph(poses, ends, measurements, information, goal, library, ordering="amd", radius=1e16, seconds=60):
    """A pose graph under g2o's objective, with its first pose fixed. `ends` (N, 2) counts the poses from 0.

    Poses and measurements are rows as in a g2o file: `x y angle`, or `x y z qx qy qz qw`. The `library` is "eigen",
    which is best in the plane, or "cholmod", and the `ordering` is "amd" or "nesdis".
    """
    dimension = 2 if poses.shape[1] == 3 else 3
    if dimension == 2:
        x, y, angle = measurements.T
        turned_back = (x + 1j * y) * np.exp(-1j * angle)
        measurements = np.column_stack([turned_back.real, turned_back.imag, angle])
    roots = np.linalg.cholesky(information).swapaxes(1, 2)
    edges = np.hstack([measurements, roots.reshape(len(ends), -1)])
    counts = dimension, len(poses), len(ends)
    return _run("graph", [counts, ends], [poses, edges], goal, seconds, library, ordering, radius)


def _run(name, integers, floats, *arguments):
    arrays = [np.asarray(array, np.int32) for array in integers] + [np.asarray(array, np.float64) for array in floats]
    # OpenBLAS's own variables could only pick worse kernels or more threads.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS")}
    output = subprocess.check_output(
        [program(name), *map(str, arguments)],
        input=b"".join(array.tobytes() for array in arrays),
        env=environment | {"OMP_NUM_THREADS": "1"},
    )
    return Run(**json.loads(output))


@cache
def program(name):
    """The path of a compiled program. Raises `Skipped` if it cannot be built here."""
    source = SOURCES / f"{name}.cc"
    digest = hashlib.sha256(source.read_bytes() + (SOURCES / "common.h").read_bytes()).hexdigest()
    path = FOLDER / f"{name}-{digest[:12]}"
    if path.exists():
        return path
    prefix = installed()
    options = ["-std=c++17", "-O3", "-march=native", "-DNDEBUG", "-DGLOG_USE_GLOG_EXPORT", "-pthread"]
    headers = [f"-isystem{prefix / 'include' / folder}" for folder in ("", "eigen3", "suitesparse")]
    linking = [f"-L{prefix / 'lib'}", f"-Wl,-rpath,{prefix / 'lib'}", "-Wl,--allow-shlib-undefined"]
    _build("g++", *options, *headers, source, "-o", path, *linking, "-lceres", "-lglog")
    return path


def installed():
    """The folder that holds Ceres and Eigen, which are installed now if need be."""
    prefix = FOLDER / "env"
    if not (prefix / "include/ceres").exists():
        _build("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *PACKAGES)
    return prefix


def _build(tool, *arguments):
    if not shutil.which(tool):
        raise Skipped(f"Ceres cannot be built without {tool}")
    result = subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise Skipped(f"Ceres cannot be built: {tool} failed with\n{result.stderr.strip()[-1000:]}")
