"""Losses and graduated non-convexity."""

from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import chi2

import hatvee as hv
from hatvee import SE2, SE3
from hatvee.formats import read_graph
from hatvee.solver import chi_square_quantile


def between(a, b, z):
    return (a.inverse() @ b) - z


def welsch(r):
    return -4 * np.expm1(-(r**2) / 4)


@pytest.mark.parametrize(
    ("loss", "rho"),
    [
        (hv.Huber(1.5), lambda r: np.where(r < 1.5, r**2, 3 * r - 2.25)),
        (hv.Cauchy(2), lambda r: 4 * np.log(1 + r**2 / 4)),
        (hv.GemanMcClure(3.0), lambda r: 9 * r**2 / (9 + r**2)),
        (welsch, welsch),
    ],
)
def test_a_loss_acts_on_the_whole_whitened_norm(loss, rho, rng):
    points = np.vstack([[0, 0], rng.normal(0.3, 0.5, (40, 2)), rng.normal(3, 1, (10, 2))])
    problem = hv.Problem()
    x = problem.variable(np.zeros(2))  # the first residual starts at exactly zero
    term = problem.add(np.subtract, x, points, sigma=0.5, loss=loss)
    solution = problem.solve()

    def norms(x):
        return np.linalg.norm(x - points, axis=1) / 0.5

    best = minimize(lambda x: rho(norms(x)).sum(), [0, 0], method="Nelder-Mead", tol=1e-10)
    assert solution.converged and solution.cost == pytest.approx(best.fun, rel=1e-9)
    np.testing.assert_allclose(solution[x], best.x, atol=2e-5)
    r = norms(solution[x])
    np.testing.assert_allclose(solution.weights(term), (rho(r + 1e-6) - rho(r - 1e-6)) / 4e-6 / r, atol=1e-6)
    np.testing.assert_allclose(solution.covariance(x), np.eye(2) / 4 / solution.weights(term).sum())


def test_each_term_keeps_its_own_loss():
    def scaled(r):
        return factor * r * r

    problem = hv.Problem()
    x = problem.variable(0.0)
    for loss in hv.Huber(1.0), hv.Huber(2.0), hv.Cauchy(1.0), hv.Huber(1.0):
        problem.add(np.subtract, x, 3.0, loss=loss)
    for factor in 2.0, 3.0:  # noqa: B007
        problem.add(np.subtract, x, 3.0, loss=scaled)
    assert problem.solve(max_iterations=0).cost == pytest.approx(5 + 8 + np.log(10) + 5 + 18 + 27)


def test_a_falling_loss_and_a_residual_that_a_loss_would_hide_are_refused():
    for loss, z, message in [
        (np.cos, 1.0, "loss falls"),
        (hv.Graduated(), np.inf, "not finite"),
        (lambda r: np.where(r < 1, r * r, 1.0), np.nan, "not finite"),
    ]:
        problem = hv.Problem()
        problem.add(np.subtract, problem.variable(0.0), z, loss=loss)
        with pytest.raises(hv.InputError, match=message):
            problem.solve()


@pytest.mark.parametrize("dof", [1, 2, 3, 6, 15, 400])
def test_chi_square_quantiles(dof):
    for probability in (0.01, 0.5, 0.999, 1 - 1e-9):
        assert chi_square_quantile(probability, dof) == pytest.approx(chi2.ppf(probability, dof), rel=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_registration_with_mostly_false_pairs_needs_no_start(seed):
    rng = np.random.default_rng(seed)
    truth, points = SE3.random(rng=rng), rng.uniform(-1, 1, (200, 3))
    seen = truth.apply(points) + rng.normal(0, 0.01, (200, 3))
    seen[60:] = truth.translation + rng.uniform(-2, 2, (140, 3))
    problem = hv.Problem()
    X = problem.variable(SE3.identity())
    term = problem.add(lambda X, p, q: X.apply(p) - q, X, points, seen, sigma=0.01, loss=hv.Graduated())
    solution = problem.solve()
    weights = solution.weights(term)
    assert solution.converged and solution[X].approx_equal(truth, 0.01)
    assert weights[:60].sum() >= 59 and not weights[60:].any()


def test_a_good_start_is_not_given_up_and_trusted_rows_are_kept():
    def solve(start, **options):
        problem = hv.Problem()
        x = problem.variable(start)
        data = np.r_[0.0, 0.1, 0.2, np.arange(50, 500, 10)][:, None]
        term = problem.add(np.subtract, x, data, loss=hv.Graduated(1.0, **options))
        solution = problem.solve()
        return solution[x], solution.cost, np.flatnonzero(solution.weights(term)).tolist()

    assert solve(0.5) == (pytest.approx(0.1), pytest.approx(45.02), [0, 1, 2])
    assert solve(0.5, trusted=np.arange(48) == 3) == (pytest.approx(50), pytest.approx(47), [3])


def kept_edges(start, i, j, Z, trusted, **noise):
    problem = hv.Problem()
    poses = problem.variable(start)
    term = problem.add(between, poses[i], poses[j], Z, **noise, loss=hv.Graduated(trusted=trusted))
    problem.fix(poses[0])
    solution = problem.solve()
    assert solution.converged
    return solution.weights(term) == 1


def test_half_of_the_loop_closures_are_false(rng):
    n, sigma = 400, np.array([0.05, 0.05, 0.01])
    truth = hv.integrate(SE2.identity(), np.tile([1, 0, 2 * np.pi / 50], (n - 1, 1)), 1.0)
    i = np.r_[np.arange(n - 1), np.arange(n - 50), rng.integers(0, n, 350)]
    j = np.r_[np.arange(1, n), np.arange(50, n), (i[-350:] + rng.integers(5, 45, 350)) % n]
    Z = truth[i].between(truth[j]) + sigma * rng.normal(size=(len(i), 3))
    Z = SE2.concatenate([Z[:-350], SE2.exp(rng.normal(0, 0.3, (350, 3)))])
    odometry = hv.integrate(SE2.identity(), Z[: n - 1].log(), 1.0)
    kept = kept_edges(odometry, i, j, Z, np.arange(len(i)) < n - 1, sigma=sigma)
    assert not kept[-350:].any() and np.sum(~kept[:-350]) <= 3


@pytest.mark.parametrize("name", ["intel_10", "intel_50", "M3500_10", "M3500_50", "sphere2500_50"])
def test_public_graphs_with_false_closures(name, data):
    file = read_graph(data / f"outliers/{name}.g2o", quaternions_from_rpy=None)
    true = len(read_graph(data / f"pose_graphs/{name[:-3]}.g2o", quaternions_from_rpy=None).edges[0])
    edges, make = file.edges[0], SE2.from_xyangle if file.dimension == 2 else SE3.from_params
    i, j = np.searchsorted(file.pose_ids, edges.ids).T
    odometry = abs(i - j) == 1
    kept = kept_edges(make(file.poses.values), i, j, make(edges.values), odometry, information=edges.information)
    assert kept[true:].mean() <= 0.02 and kept[:true][~odometry[:true]].mean() >= 0.99


def test_beacons_from_a_random_start_are_placed_as_well_as_with_no_loss():
    """Plaza1, of Djugash, Hamner and Roth (2009): odometry and ranges to four beacons."""
    folder = Path(pytest.importorskip("gtsam").__file__).parent / "Data"
    odometry, ranges = (np.loadtxt(folder / f"Plaza1_{part}.txt") for part in ("DR", "TD"))
    steps = np.column_stack([odometry[:, 1], np.zeros(len(odometry)), odometry[:, 2]])
    when = np.minimum(np.searchsorted(odometry[:, 0], ranges[:, 0]) + 1, len(odometry))
    which = np.unique(ranges[:, 2], return_inverse=True)[1]

    def range_error(pose, beacon, measured: hv.Scalar):
        return np.linalg.norm(pose.translation - beacon) - measured

    def positions(loss):
        problem = hv.Problem()
        poses = problem.variable(hv.integrate(SE2.from_xyangle([0, 0, 4.222432]), steps, 1.0))
        beacons = problem.variable(np.random.default_rng(0).normal(0, 100, (4, 2)))
        problem.add(between, poses[:-1], poses[1:], SE2.exp(steps), sigma=[0.05, 0.01, 0.1])
        problem.add(range_error, poses[when], beacons[which], ranges[:, 3], loss=loss)
        problem.fix(poses[0])
        solution = problem.solve()
        assert solution.converged and solution.cost < 1300
        return solution[poses].translation

    np.testing.assert_allclose(positions(hv.Graduated()), positions(None), atol=0.5)
