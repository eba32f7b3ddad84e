"""New processes: importing, the whole command, and the first runs, which compile."""

import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import graphs, gtsam_graphs
from benchmarks.timing import ROOT, Call, Row, Table, agree, best, compare
from hatvee import SE3

# The elements come from outside, so that the timed call is the first to need the compiler.
FIRST_CALL = """
import pickle, sys, time
import hatvee as hv

operands = pickle.loads(bytes.fromhex(sys.argv[1]))
start = time.perf_counter()
hv.value_and_jacobian(lambda Xi, Xj, Z: Xi.between(Xj) - Z, wrt=(0, 1))(*operands)
print(time.perf_counter() - start)
"""


def output(*command, **environment):
    environment = {**os.environ, **environment}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def command(name, folder, **environment):
    """`hatvee solve`, whose answer is GTSAM's cost of the file that it wrote."""
    target, program = f"{folder}/ours.g2o", Path(sys.executable).with_name("hatvee")

    def cost(_):
        graph, values = gtsam_graphs.read(target, graphs.DIMENSION[name])
        return 2 * graph.error(values)

    return Call(
        partial(output, program, "solve", graphs.path(name), "-o", target, "--objective", "log", **environment), cost
    )


def importing():
    for statement in "import hatvee", "from hatvee import SE3", "from hatvee import *":
        seconds, theirs = best(
            *(Call(partial(output, sys.executable, "-c", code)) for code in (statement, "import numpy"))
        )
        yield Row(f"`{statement}`", seconds, "`import numpy`", theirs)


def whole_command():
    for name in "intel", "sphere2500", "city10000":
        with tempfile.TemporaryDirectory() as folder:
            arguments = graphs.path(name), f"{folder}/theirs.g2o", str(graphs.DIMENSION[name])
            script = Call(partial(output, sys.executable, "-m", gtsam_graphs.__name__, *arguments), float)
            yield compare(name, command(name, folder), {"GTSAM script": script}, graphs.SAME_COST)


def first_call():
    for name, shape in {"one row": (3,), "10 rows": (3, 10)}.items():
        operands, times = pickle.dumps(list(SE3.random(shape, rng=0))).hex(), []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                times.append(float(output(sys.executable, "-c", FIRST_CALL, operands, HATVEE_CACHE=cache)))
        yield Row(f"SE3 residual and both Jacobians, {name}", min(times), "limit", 0.5)


def first_run():
    for name in "intel", "sphere2500":
        with tempfile.TemporaryDirectory() as folder:
            call = command(name, folder, HATVEE_CACHE=f"{folder}/kernels")
            seconds, result = call.once()
            agree(f"{name}, the first run", call.answer(result), graphs.optimum(name, "log"), graphs.SAME_COST)
        yield Row(f"`hatvee solve` on {name}", seconds, "limit", 5)


TABLES = [
    Table(importing, least=0.5, against="Against"),
    Table(whole_command, mean=0.5),
    Table(first_call, least=1, against="Against"),
    Table(first_run, least=1, against="Against"),
]
