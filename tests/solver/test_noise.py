"""Every form of noise, on linear problems whose answers dense algebra gives."""

import tracemalloc

import numpy as np
import pytest

import hatvee as hv


def linear(x, A: hv.Matrix, b: hv.Vector):
    return A @ x - b


def check(rng, N, m, W, **noise):
    A, b, W = rng.normal(size=(N, m, 2)), rng.normal(size=(N, m)), np.broadcast_to(W, (N, m, m))
    problem = hv.Problem()
    x = problem.variable(np.zeros(2))
    term = problem.add(linear, x, A, b, **noise)
    solution = problem.solve()
    H = (A.swapaxes(-1, -2) @ W @ A).sum(0)
    e = A @ np.linalg.solve(H, np.einsum("nia,nij,nj->a", A, W, b)) - b
    np.testing.assert_allclose(solution.residuals(term), e, atol=1e-10)
    np.testing.assert_allclose(solution.cost, np.einsum("ni,nij,nj", e, W, e))
    np.testing.assert_allclose(solution.covariance(x), np.linalg.inv(H))


@pytest.mark.parametrize(("N", "m"), [(3, 3), (5, 1), (4, 24)])
def test_every_shape(rng, N, m):
    for shape in [(), (m,), (N, 1), (N, m)]:
        sigma = rng.uniform(0.5, 2, shape)
        check(rng, N, m, np.eye(m) / np.broadcast_to(sigma, (N, m))[:, None] ** 2, sigma=sigma)
    for shape in [(m, m), (N, m, m)]:
        L = rng.normal(size=shape)
        C = L @ L.swapaxes(-1, -2) + np.eye(m)
        check(rng, N, m, np.linalg.inv(C), covariance=C)
        check(rng, N, m, C, information=C)


@pytest.mark.parametrize("m", [3, 24])
def test_only_information_may_be_singular(rng, m):
    L = rng.normal(size=(4, m, m))
    L[2, :, 0] = 0
    check(rng, 4, m, L @ L.swapaxes(-1, -2), information=L @ L.swapaxes(-1, -2))
    with pytest.raises(hv.InputError, match="in row 2; it must be positive definite"):
        check(rng, 4, m, 0, covariance=L @ L.swapaxes(-1, -2))
    with pytest.raises(hv.InputError, match="in row 0; it must be positive semidefinite"):
        check(rng, 4, m, 0, information=-L @ L.swapaxes(-1, -2))
    with pytest.raises(hv.InputError, match="in row 0; it must be symmetric"):
        check(rng, 4, m, 0, covariance=L + 9 * np.eye(m))


@pytest.mark.parametrize("name", ["covariance", "information"])
def test_a_dense_prior_takes_memory_as_its_matrix_does(name):
    problem, matrix = hv.Problem(), np.eye(200) + 0.5
    x = problem.variable(np.ones(200))
    tracemalloc.start()
    problem.add(np.positive, x, **{name: matrix})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * matrix.nbytes
