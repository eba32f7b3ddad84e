"""Answers that every platform must give. `emulate.sh` records them on this machine, and compares them on others.

python tests/platforms/answers.py record|compare FOLDER
"""

import contextlib
import io
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy as np

import hatvee as hv
from hatvee.cli import main


def groups(rng):
    gaps = []
    for G in hv.SO2, hv.SE2, hv.SO3, hv.SE3, hv.Sim3, hv.SE23:
        gaps.append(np.empty(1 << 30, np.uint8))  # never touched; it spreads the code far over the address space
        X, Y = G.exp(rng.uniform(-0.8, 0.8, (2, 37, G.dof)))
        yield f"{G.__name__} product", (X @ Y).params
        yield f"{G.__name__} difference", X - Y
        yield f"{G.__name__} of one element", X[0].inverse().log()


def formulas(rng):
    Xi, Xj, Z = hv.SE3.exp(rng.uniform(-0.5, 0.5, (3, 20, 6)))
    yield "Jacobians", np.array(hv.jacobian(lambda Xi, Xj, Z: Xi.between(Xj) - Z, wrt=(0, 1))(Xi, Xj, Z))
    yield "a batch on threads", hv.SO3.exp(rng.uniform(-1, 1, (300_000, 3))).params[::1000]
    yield "a broadcast", Xi[:, None].apply(rng.normal(size=(2000, 3)))[:, ::100]
    x = rng.normal(size=(50, 1))
    yield "the C library", hv.jit(lambda x: np.tanh(x) + np.exp(x) % 0.3)(x)
    yield "equal squares", hv.jit(lambda a, b: np.sqrt(a * a - b * b))(x, x)


def estimates(rng):
    points = rng.normal(size=(12, 3))
    problem = hv.Problem()
    poses = problem.variable(hv.SE3.identity(9))
    seen = hv.SE3.exp(rng.uniform(-0.5, 0.5, (9, 1, 6))).apply(points)
    problem.add(lambda X, point, seen: X.apply(point) - seen, poses[:, None], points, seen)
    yield "many small problems", problem.solve()[poses].as_matrix()

    smoother = hv.Smoother(lag=3)
    last = smoother.variable(hv.SE2.identity(), time=0)
    smoother.fix(last)
    for time, z in enumerate(hv.SE2.exp(rng.normal(size=(8, 3))), 1):
        x = smoother.variable(smoother[last] @ z, time=time)
        smoother.add(lambda a, b, z: a.between(b) - z, last, x, z, sigma=0.1)
        smoother.update()
        last = x
    yield "a smoother", np.append(smoother[last].params, smoother.covariance(last))


def solves(folder):
    for path in sorted(folder.glob("*.g2o")):
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            main(["solve", str(path), "--json"])
        facts = json.loads(output.getvalue())
        yield f"hatvee solve {path.name}", np.array([facts["cost"], facts["iterations"], facts["converged"]])


def answers(folder):
    rng = np.random.default_rng(0)
    yield from groups(rng)
    yield from formulas(rng)
    yield from estimates(rng)
    yield from solves(folder)


def compare(folder):
    expected = np.load(folder / "answers.npz")
    for name, answer in answers(folder):
        np.testing.assert_allclose(answer, expected[name], rtol=1e-9, atol=1e-12, equal_nan=False, err_msg=name)
        print(f"{name}: differs by at most {abs(answer - expected[name]).max():.1g}", flush=True)
    print(f"{platform.system()} on {platform.machine()} gives the same answers.")


if __name__ == "__main__":
    task, folder = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HATVEE_CACHE=cache, HATVEE_THREADS="2")
        if task == "record":
            np.savez(folder / "answers.npz", **dict(answers(folder)))
        else:
            compare(folder)
