"""Marginals and joint covariances, against GTSAM and dense inverses."""

import gtsam
import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3
from hatvee.formats import read_graph
from hatvee.sparse import Cholesky

SWAP = np.ix_([3, 4, 5, 0, 1, 2], [3, 4, 5, 0, 1, 2])  # GTSAM puts rotation first


def between(a, b, z):
    return (a.inverse() @ b) - z


def compare_with_gtsam(start, i, j, Z, W, checked):
    problem = hv.Problem()
    poses = problem.variable(start)
    problem.add(between, poses[i], poses[j], Z, information=W)
    problem.fix(poses[0])
    solution = problem.solve()

    graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for k, matrix in enumerate(solution[poses].as_matrix()):
        values.insert(k, gtsam.Pose3(matrix))
    for a, b, z, w in zip(i, j, Z.as_matrix(), W, strict=True):
        noise = gtsam.noiseModel.Gaussian.Information(w[SWAP])
        graph.add(gtsam.BetweenFactorPose3(a, b, gtsam.Pose3(z), noise))
    graph.addPriorPose3(0, values.atPose3(0), gtsam.noiseModel.Isotropic.Sigma(6, 1e-8))
    marginals = gtsam.Marginals(graph, values)
    expected = np.array([marginals.marginalCovariance(k)[SWAP] for k in checked])
    scale = np.sqrt(expected.diagonal(0, 1, 2))
    gap = abs(solution.covariance(poses)[checked] - expected) / (scale[:, None] * scale[:, :, None])
    assert gap.max() < 1e-5


@pytest.mark.parametrize("n", [8, 80])  # dense and sparse
def test_marginals_are_on_the_right_as_gtsams_are(n, rng):
    X, i = SE3.random(n, rng=rng), np.r_[np.arange(n), np.arange(n)]
    j = (i + np.repeat([1, 3], n)) % n
    A = rng.normal(size=(2 * n, 6, 9))
    Z = X[i].between(X[j]) + rng.normal(0, 0.02, (2 * n, 6))
    compare_with_gtsam(X, i, j, Z, A @ A.swapaxes(-1, -2), np.arange(1, n))


def test_marginals_of_sphere2500(data):
    file = read_graph(data / "pose_graphs/sphere2500.g2o", quaternions_from_rpy=None)
    edges = file.edges[0]
    X, Z = SE3.from_params(file.poses.values), SE3.from_params(edges.values)
    compare_with_gtsam(X, *edges.ids.astype(int).T, Z, edges.information, np.arange(1, 2500, 49))


@pytest.mark.parametrize("n", [5, 90])
def test_joint_covariances_of_mixed_and_partly_fixed_variables(n, rng):
    def error(x, y, z, A: hv.Matrix):
        return A @ np.hstack([x, y, z])

    i, A = np.arange(3 * n) % n, rng.normal(size=(3 * n, 2, 7))
    problem = hv.Problem()
    x, z = problem.variable(np.ones((n, 2))), problem.variable(np.ones(3))
    problem.add(error, x[i], x[(i + 1) % n], z, A)
    problem.fix(x[1])
    problem.fix(z, coordinates=[1])
    solution = problem.solve()

    J = np.zeros((3 * n, 2, 2 * n + 3))
    for row, k in enumerate(i):
        J[row][:, (2 * k + np.arange(4)) % (2 * n)], J[row, :, -3:] = A[row, :, :4], A[row, :, 4:]
    free = np.delete(np.arange(2 * n + 3), [2, 3, 2 * n + 1])
    J, C = J.reshape(6 * n, -1)[:, free], np.zeros((2 * n + 3, 2 * n + 3))
    C[np.ix_(free, free)] = np.linalg.inv(J.T @ J)
    np.testing.assert_allclose(solution.joint(*x, z), C, atol=1e-12)
    np.testing.assert_allclose(solution.covariance(z), C[-3:, -3:], atol=1e-12)
    pairs = [C[2 * k : 2 * k + 4, 2 * k : 2 * k + 4] for k in range(n - 1)]
    np.testing.assert_allclose(solution.joint(x[:-1], x[1:]), pairs, atol=1e-12)


def test_many_joint_covariances_take_few_solves(rng, monkeypatch):
    problem, n = hv.Problem(), 200
    X = problem.variable(SE2.random(n, rng))
    problem.add(lambda a, b, z: (a.inverse() @ b) - z, X[:-1], X[1:], SE2.exp(rng.normal(0, 0.1, (n - 1, 3))))
    problem.fix(X[0])
    problem.fix(X[7], coordinates=[2])
    solution = problem.solve()
    whole = solution.joint(*X).reshape(n, 3, n, 3)

    solve, columns = Cholesky.solve, []
    monkeypatch.setattr(Cholesky, "solve", lambda self, b: columns.append(b.shape[1]) or solve(self, b))
    k = np.arange(n)
    for i, j, most in (k[:-1], k[1:], 0), (k, k, 0), (k, np.full(n, 50), 3), (k, rng.permutation(n), 3 * n):
        columns.clear()
        expected = np.block([[whole[a, :, b] for b in (i, j)] for a in (i, j)])
        np.testing.assert_allclose(solution.joint(X[i], X[j]), expected, atol=1e-8 * abs(whole).max())
        assert sum(columns) <= most


def test_a_free_gauge_solves_and_is_explained():
    problem = hv.Problem()
    poses = problem.variable(SE2.identity(2), name="poses")
    problem.add(np.subtract, problem.variable(0.0, name="bias"), 1.0)
    problem.add(between, poses[0], poses[1], SE2.from_xyangle([1, 2, 0.5]), information=np.eye(3))
    solution = problem.solve()
    assert solution.converged and solution.cost < 1e-24
    with pytest.raises(hv.SingularError, match=r"3 directions are free, and move poses\[0\], poses\[1\]\."):
        solution.covariance(poses[1])
    problem.fix(poses[0])
    np.testing.assert_allclose(problem.solve().covariance(poses[1]), np.eye(3), atol=1e-12)


def test_a_large_singular_problem_names_only_what_is_free(rng):
    X = SE2.random(300, rng=rng)
    problem = hv.Problem()
    poses, _ = problem.variable(X, name="poses"), problem.variable(1.0, name="scale")
    i = np.delete(np.arange(299), 199)
    problem.add(between, poses[i], poses[i + 1], X[i].between(X[i + 1]))
    problem.fix(poses[0])
    with pytest.raises(hv.SingularError, match=r"4 directions.* move poses\[200\], .* 94 more of poses, scale\."):
        problem.solve().joint(poses[1], poses[250])
