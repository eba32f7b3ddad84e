"""Free directions block only the covariances that they touch."""

import pickle

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3


def between(a, b, z):
    return (a.inverse() @ b) - z


def straight_chain(n, heading=0.3):
    problem = hv.Problem()
    step = SE2.from_xyangle([1, 0, 0])
    start = SE2.from_xyangle([0, 0, heading]) @ SE2.exp(np.arange(n)[:, None] * [1.0, 0, 0])
    poses = problem.variable(start, name="poses")
    problem.add(between, poses[:-1], poses[1:], step)
    return problem, poses


def test_a_free_variable_leaves_the_others_their_covariance():
    problem = hv.Problem()
    a, b = problem.variable(np.zeros(3), name="a"), problem.variable(np.zeros((2, 3)), name="b")
    problem.add(np.subtract, a, 1.0, sigma=0.5)
    problem.add(np.subtract, b, 1.0, sigma=[[1, 1, 1], [1, 1, np.inf]])
    solution = problem.solve()
    assert solution.determined(a) and solution.determined(b).tolist() == [True, False]
    np.testing.assert_allclose(solution.joint(a, b[0]), np.diag([0.25] * 3 + [1] * 3))
    with pytest.raises(hv.SingularError, match=r"for b\[1\]: 1 direction is free, and moves b\[1\]\.") as caught:
        solution.covariance(b)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.directions, error.soft, list(error.free), error.free["b"].tolist()) == (1, False, ["b"], [1])


@pytest.mark.parametrize("points", [12, 200])  # dense and sparse
def test_a_focal_length_has_its_covariance_under_a_free_gauge(points, rng):
    def project(f, X, p):
        q = X.apply(p)
        return f * q[:2] / q[2]

    cameras = SE3.exp(np.c_[rng.normal(0, 0.5, (5, 3)) + [0, 0, 6], rng.normal(0, 0.3, (5, 3))])
    scene = rng.normal(size=(points, 3))
    seen = cameras[:, None].apply(scene)
    pixels = 500 * seen[..., :2] / seen[..., 2:] + rng.normal(0, 0.5, (5, points, 2))

    problem = hv.Problem()
    f, X, p = problem.variable(500.0), problem.variable(cameras), problem.variable(scene)
    problem.add(lambda f, X, p, pixel: project(f, X, p) - pixel, f, X[:, None], p, pixels)
    free = problem.solve()
    assert free.determined(f) and not free.determined(X).any() and not free.determined(p).any()

    problem.fix(X[0])
    problem.fix(p[0], coordinates=[2])
    held = problem.solve(initial=free)
    assert held.determined(X).all() and held.determined(p).all()
    np.testing.assert_allclose(free.covariance(f), held.covariance(f), rtol=1e-5)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("n", [12, 150])
def test_what_is_determined_agrees_with_the_null_space(n, seed):
    """Too few random rows on three numbers each, in units that span twelve decades."""
    rng = np.random.default_rng(seed)
    index = np.array([rng.choice(n, 3, replace=False) for _ in range(n)])
    weights = rng.normal(size=(n, 3)) * (rng.random((n, 3)) < 0.6)
    A = np.zeros((n, n))
    np.put_along_axis(A, index, weights, axis=1)
    units = 10.0 ** rng.uniform(-6, 6, n)
    problem = hv.Problem()
    x = problem.variable(np.zeros(n), scalar=True)
    problem.add(lambda a, b, c, w: np.stack([a, b, c]) @ w, *(x[column] for column in index.T), weights / units[index])
    linearization = problem.linearize()

    _, values, vectors = np.linalg.svd(A)
    expected = np.linalg.norm(vectors[values < 1e-12], axis=0) < 1e-14 / values[values > 1e-12].min()
    assert linearization.determined(x).tolist() == expected.tolist()
    variances = (np.linalg.pinv(A, 1e-12) ** 2).sum(axis=1) * units**2
    np.testing.assert_allclose(linearization.covariance(x[expected]).ravel(), variances[expected], rtol=1e-4)


@pytest.mark.parametrize("sigma", [1e-9, 1, 1e9])
def test_a_weak_tie_to_a_free_variable_determines_nothing(sigma):
    problem = hv.Problem()
    x = problem.variable(np.zeros(3), scalar=True)
    problem.add(np.subtract, x[:2], x[1:], sigma=[1, sigma])
    assert not problem.solve().determined(x).any()


@pytest.mark.parametrize("n", [10, 30_000])
def test_an_unobserved_direction_is_not_blamed_on_a_soft_chain(n):
    """A beacon seen once by range, from the far end of a straight chain, can circle. Nothing else moves."""
    problem, poses = straight_chain(n)
    beacon = problem.variable([3.0, 7.0], name="beacon")
    problem.add(lambda X, p: np.linalg.norm(X.translation - p), poses[-1], beacon)
    problem.fix(poses[0])
    linearization = problem.linearize()
    assert linearization.determined(poses).all()
    with pytest.raises(hv.SingularError, match="1 direction is free, and moves beacon. Fix"):
        linearization.covariance(beacon)


@pytest.mark.parametrize("n", [10, 3000, 200_000])
def test_nothing_is_determined_along_a_chain_that_nothing_holds(n):
    problem, poses = straight_chain(n)
    assert not problem.linearize().determined(poses).any()


def test_a_free_gauge_far_from_the_origin_is_still_called_free(rng):
    X = SE2.from_xyangle([5e5, 5e6, 1]) @ SE2.random(100, rng=rng)
    i, j = np.r_[:99, :90], np.r_[1:100, 10:100]
    problem = hv.Problem()
    poses = problem.variable(X)
    problem.add(between, poses[i], poses[j], X[i].between(X[j]))
    with pytest.raises(hv.SingularError, match="3 directions are free"):
        problem.linearize().covariance(poses[5])


@pytest.mark.parametrize(("n", "heading"), [(50_000, 0.3), (200_000, 0.3), (200_000, 0.0)])
def test_a_very_long_held_chain_has_its_covariance(n, heading):
    """The variance across the chain is that of each step, and of each turn times the square of its lever."""
    problem, poses = straight_chain(n, heading)
    problem.fix(poses[0])
    k = np.arange(n, dtype=float)
    across = k + (k - 1) * k * (2 * k - 1) / 6
    variances = problem.solve().covariance(poses).diagonal(0, 1, 2)
    np.testing.assert_allclose(variances, np.c_[k, across, k], rtol=1e-3)


@pytest.mark.parametrize("n", [3, 300])  # dense and sparse
def test_a_far_tighter_term_hides_no_covariance(n):
    """Pairs are tied together a billion times more tightly than they are placed. One more number is free."""
    problem = hv.Problem()
    x, y = (problem.variable(np.zeros((n, 2))) for _ in range(2))
    loose = problem.variable(0.0)
    problem.add(np.subtract, x, y, sigma=1e-9)
    problem.add(np.positive, x, sigma=2.0)
    problem.fix(y[0], coordinates=[1])
    linearization = problem.linearize()
    expected = np.tile(4 * np.eye(2), (n, 2, 2))
    expected[0, 1::2, 1::2] = 0
    np.testing.assert_allclose(linearization.joint(x, y), expected, atol=1e-5)
    assert not linearization.determined(loose)


def test_an_ill_conditioned_mesh_agrees_with_dense_qr(rng):
    """Blocks of two sizes, with repeated and fixed variables, weights, and some rows that are far tighter."""
    n, count = 60, 150
    i, j, k = rng.integers(n, size=(3, count))
    A = rng.normal(size=(count, 3, 7)) * np.where(np.arange(count) < 20, 1e8, 1)[:, None, None]

    def error(a, b, c, A: hv.Matrix):
        return A @ np.hstack([a, b, c])

    problem = hv.Problem()
    x, z = problem.variable(np.zeros((n, 2))), problem.variable(np.zeros((n, 3)))
    problem.add(error, x[i], x[j], z[k], A, loss=lambda r: 4 * r**2)
    for variable in x, z:
        problem.add(np.positive, variable)
    problem.fix(x[i[0]])

    J = np.zeros((count, 3, 5 * n))
    columns = np.c_[2 * i[:, None] + [0, 1], 2 * j[:, None] + [0, 1], 2 * n + 3 * k[:, None] + [0, 1, 2]]
    np.add.at(J, (np.arange(count)[:, None, None], np.arange(3)[:, None], columns[:, None]), 2 * A)
    moving = np.delete(np.arange(5 * n), columns[0, :2])
    root = np.linalg.inv(np.linalg.qr(np.vstack([J.reshape(-1, 5 * n), np.eye(5 * n)])[:, moving], mode="r"))
    variances = problem.linearize().covariance(z).diagonal(0, 1, 2).ravel()
    np.testing.assert_allclose(variances, (root**2).sum(axis=1)[-3 * n :], rtol=1e-5)


@pytest.mark.parametrize("heading", [0.0, 0.3])
def test_where_rotations_are_too_dear_the_true_cause_is_named(heading, monkeypatch):
    monkeypatch.setattr("hatvee.sparse.Structure.factor_of_rows", lambda *_: None)
    problem, poses = straight_chain(200_000, heading)
    problem.fix(poses[0])
    with pytest.raises(hv.SingularError, match="too soft to resolve.*very long chain") as caught:
        problem.solve().covariance(poses[-1])
    assert caught.value.soft and "Fix a variable" not in str(caught.value)
