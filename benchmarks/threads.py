"""Two threads against one. The results must be the same to the bit."""

import os
from unittest.mock import patch

import numpy as np

from benchmarks import graphs
from benchmarks.timing import Call, Table, compare
from hatvee import SE3, SO3
from hatvee.sparse import Structure

rng = np.random.default_rng(0)


def both(work, run, answer):
    def on(count):
        return Call(lambda _: run(), answer, lambda: os.environ.update(HATVEE_THREADS=count))

    with patch.dict(os.environ):  # the page reports the setting as it was
        return compare(work, on("2"), {"one thread": on("1")}, tolerance=0)


def threads_exp(n=700_000):
    for G in SO3, SE3:
        tau = rng.standard_normal((n, G.dof))
        yield both(f"{G.__name__} exp, {n:,}", lambda G=G, tau=tau: G.exp(tau), lambda X: X.params)


def threads_factor():
    edges = graphs.records(graphs.path("torus3D")).edges[0].ids.astype(np.int64)
    H = Structure(np.full(edges.max() + 1, 6), [edges]).matrix()
    H.add_rows(0, (6, 6), rng.standard_normal((len(edges), 6, 12)), rng.standard_normal((len(edges), 6)))
    factor = H.cholesky()
    yield both("torus3D, one factorisation", lambda: factor.factorize(1.0), lambda _: factor.solve(H.gradient))


TABLES = [Table(threads_exp, least=1.5, against="Against"), Table(threads_factor, least=1.5, against="Against")]
