"""Pickling, other processes, threads, and what `import hatvee` loads."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import hatvee as hv
from hatvee import SE3, SO3

State = hv.Product(rotation=hv.SO(4), bias=hv.Rn(2))


@hv.jit
def error(a, b):
    return a - b


def average(samples):
    problem = hv.Problem()
    mean = problem.variable(samples[0])
    problem.add(error, mean, samples)
    return problem.solve(), mean


@pytest.mark.parametrize("G", [SO3, hv.SE(4), hv.Sphere(3), State], ids=repr)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_elements_and_groups_pickle(G, shape, rng):
    X = G.random(shape, rng)
    copy, group = pickle.loads(pickle.dumps((X, G)))
    assert type(copy) is group is G and not copy.params.flags.writeable
    assert_array_equal(copy.params, X.params)


def spread(submit, rng):
    """Send an element, a Gaussian and compiled functions, and get back arrays, a Gaussian and a solution."""
    X, Y = State.random((2, 5), rng)
    assert_array_equal(submit(error, X, Y), X - Y)
    assert_array_equal(submit(hv.jacobian(error), X, Y), hv.jacobian(error)(X, Y))
    belief = hv.Gaussian(SE3.random(rng=rng), np.eye(6))
    assert_allclose(submit(hv.Gaussian.to, belief, "left").cov, belief.to("left").cov)
    samples = SE3.exp(0.1 * rng.normal(size=(20, 6)))
    solution, mean = submit(average, samples)
    assert solution.converged and solution[mean].approx_equal(hv.mean(samples), 1e-2)
    tau = rng.normal(size=(200_000, 6))  # enough for threads, whose pool a forked worker must make anew
    assert_array_equal(SE3.exp(tau).params, submit(SE3.exp, tau).params)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method, rng):
    SE3.exp(np.zeros((200_000, 6)))
    with multiprocessing.get_context(method).Pool(1) as pool:
        spread(lambda function, *args: pool.apply_async(function, args).get(timeout=120), rng)


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_dask(rng):
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        spread(lambda function, *args: client.submit(function, *args).result(timeout=120), rng)


def test_what_a_notebook_defines_travels_by_value(project):
    """Dask sends the definitions in `__main__` whole, since its workers cannot import them."""
    define = f"""
import sys, cloudpickle, numpy as np, hatvee as hv
exec(open({str(project / "examples" / "galilean.py")!r}, encoding="utf-8").read().split("if __name__")[0])
@hv.jit
def twice(X):
    return (X @ X).log()
X = SGal3.exp(np.full(10, 0.1))
twice(X)
sys.stdout.buffer.write(cloudpickle.dumps((twice, X)))
"""
    twice, X = pickle.loads(subprocess.check_output([sys.executable, "-c", define]))
    assert_allclose(twice(X), np.full(10, 0.2))


def test_threads_compile_at_once(rng, tmp_path, monkeypatch):
    monkeypatch.setenv("HATVEE_CACHE", str(tmp_path))
    X, p, start = SE3.random(1000, rng), rng.normal(size=3), Barrier(6)
    shared = hv.jacobian(lambda X, p: np.tanh(X.apply(p)), wrt=1)

    def work(k):
        start.wait()
        return shared(X, p), hv.jit(lambda X: X.apply(p) ** (k + 2))(X)

    with ThreadPoolExecutor(6) as pool:
        for k, (J, powers) in enumerate(pool.map(work, range(6))):
            assert_allclose(J, X.rotation.as_matrix() / np.cosh(X.apply(p))[..., None] ** 2, atol=1e-14)
            assert_allclose(powers, X.apply(p) ** (k + 2))


def test_import_is_light():
    heavy = "torch jax scipy llvmlite matplotlib rich click"
    code = f"import sys; from hatvee import *; print([name for name in {heavy.split()} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
