"""Independent parts of one problem: each ends as it would alone, whichever method takes it."""

import pickle

import numpy as np
import pytest
from scipy.optimize import least_squares

import hatvee as hv
from examples import cluster
from hatvee import SE2, SE3

same_number = hv.primitive(lambda x: x + 0, np.ones_like)


def opaque(vector):
    """The same vector, by way of a primitive, which keeps a residual out of the lanes."""
    return np.stack([same_number(number) for number in vector])


@hv.jit
def reprojection(camera, point: hv.Vector, pixel):
    p = camera.apply(point)
    return p[:2] / p[2] - pixel


@hv.jit
def opaque_reprojection(camera, point, pixel):
    return opaque(reprojection(camera, point, pixel))


@hv.jit
def between(a, b, z):
    return a.between(b) - z


class Cameras:
    """Poses to be found from the images of known points."""

    def __init__(self, rng, count, spread=0.05, outliers=0):
        self.points = rng.standard_normal((count, 12, 3)) + [0, 0, 6]
        self.truth = SE3.exp(rng.normal(0, 0.1, (count, 6)))
        seen = self.truth[:, None].apply(self.points)
        self.pixels = seen[..., :2] / seen[..., 2:] + rng.normal(0, 1e-3, (count, 12, 2))
        self.pixels[:, :outliers] += rng.normal(0, 0.1, (count, outliers, 2))
        self.start = self.truth + rng.normal(0, spread, (count, 6))

    def problem(self, which=slice(None), residual=reprojection, loss=None):
        problem = hv.Problem()
        poses = problem.variable(self.start[which], name="poses")
        term = problem.add(residual, poses[:, None], self.points[which], self.pixels[which], sigma=1e-3, loss=loss)
        return problem, poses, term


class Rings:
    """Small pose graphs, each too large for the lanes."""

    i, j = np.r_[:8, 0, 2], np.r_[1:8, 0, 4, 6]

    def __init__(self, rng, count, spread=0.05):
        truth = SE2.random((count, 8), rng)
        self.Z = truth[:, self.i].between(truth[:, self.j]) + rng.normal(0, 0.02, (count, 10, 3))
        self.start = truth + rng.normal(0, spread, (count, 8, 3))

    def problem(self, which=slice(None), fix=True, loss=None):
        problem = hv.Problem()
        poses = problem.variable(self.start[which], name="poses")
        term = problem.add(between, poses[:, self.i], poses[:, self.j], self.Z[which], sigma=0.02, loss=loss)
        if fix:
            problem.fix(poses[:, 0])
        return problem, poses, term


def assert_as_alone(case, count, tolerance, **options):
    problem, x, _ = case.problem(**options)
    together = problem.solve()
    outcome = together.outcome(x)
    for k in range(count):
        own_problem, own, _ = case.problem(slice(k, k + 1), **options)
        alone = own_problem.solve()
        assert outcome.converged[k].all() == alone.converged
        assert outcome.cost[k].max() == pytest.approx(alone.cost, rel=tolerance**2, abs=0)
        if options.get("fix", True):  # or else the place along the gauge means nothing
            np.testing.assert_allclose(together[x[k]].params, alone[own[0]].params, rtol=0, atol=tolerance)
        if not tolerance:
            assert outcome.iterations[k] == alone.iterations
    assert together.cost == pytest.approx(problem.cost(together), rel=1e-12)
    assert together.history[0] == pytest.approx(problem.cost(), rel=1e-12)
    assert (np.diff(together.history) <= 0).all() and together.iterations == outcome.iterations.max()
    return together


@pytest.mark.parametrize("loss", [None, hv.Cauchy(2.0)])
def test_small_parts_from_rough_starts_end_as_alone_to_the_bit(loss, rng):
    assert_as_alone(Cameras(rng, 41, spread=1.0, outliers=2), 41, tolerance=0, loss=loss)


@pytest.mark.parametrize(
    ("fix", "loss", "spread"), [(True, None, 1.0), (False, None, 0.05), (True, hv.Huber(0.5), 0.05)]
)
def test_larger_parts_end_as_alone(fix, loss, spread, rng):
    assert_as_alone(Rings(rng, 12, spread), 12, tolerance=1e-3, fix=fix, loss=loss)


def test_parts_that_cannot_be_unrolled_end_as_alone(rng):
    assert_as_alone(Cameras(rng, 8, outliers=2), 8, tolerance=1e-3, residual=opaque_reprojection)


def test_graduated_parts_end_as_alone(rng):
    cameras = Cameras(rng, 6, outliers=3)
    assert assert_as_alone(cameras, 6, tolerance=1e-3, loss=hv.Graduated()).converged
    problem, _, term = cameras.problem(loss=hv.Graduated())
    assert (problem.solve().weights(term) == (np.arange(12) >= 3)).all()


def test_the_lanes_take_the_steps_of_the_general_loop(rng):
    cameras = Cameras(rng, 12, spread=0.6)
    for k in range(12):
        problems = (cameras.problem(slice(k, k + 1), residual)[0] for residual in (reprojection, opaque_reprojection))
        lanes, general = (problem.solve() for problem in problems)
        assert lanes.converged and lanes.cost == pytest.approx(general.cost, rel=1e-7)
        assert abs(lanes.iterations - general.iterations) <= 0.2 * general.iterations


def test_tracks_of_any_length_through_fixed_cameras_agree_with_scipy(rng):
    cameras = SE3.exp(rng.normal(0, [1, 1, 0.3, 0.1, 0.1, 0.1], (9, 6)))
    truth = rng.standard_normal((30, 3)) + [0, 0, 6]
    sees = rng.random((9, 30)) < 0.5
    sees[:, :2] = False
    sees[0, 1] = sees[:2, 2:] = True  # point 0 is never seen, and point 1 once
    i, j = rng.permutation(np.argwhere(sees)).T
    seen = cameras[i].apply(truth[j])
    pixels = seen[:, :2] / seen[:, 2:] + rng.normal(0, 1e-3, (len(i), 2))

    problem = hv.Problem()
    poses = problem.variable(cameras)
    points = problem.variable(truth + 0.1)
    problem.add(reprojection, poses[i], points[j], pixels)
    problem.fix(poses)
    solution = problem.solve()

    assert solution.converged and "29 independent parts" in solution.reason
    assert solution.determined(points).tolist() == [False] * 2 + [True] * 28
    assert (solution[points[0]] == truth[0] + 0.1).all()
    assert solution.outcome(points[0]) == solution.outcome(poses[3]) == (True, 0, 0)
    for k in range(2, 30):
        fit = least_squares(
            lambda p, own=j == k: reprojection(cameras[i[own]], p, pixels[own]).ravel(), truth[k], gtol=1e-14
        )
        assert solution.outcome(points[k]).cost == pytest.approx(2 * fit.cost, rel=1e-6)
        np.testing.assert_allclose(solution.covariance(points[k]), np.linalg.inv(fit.jac.T @ fit.jac), rtol=1e-3)


@pytest.mark.parametrize("loss", [None, hv.Cauchy(1e-2)])
def test_parts_with_different_numbers_of_rows_end_as_alone_to_the_bit(loss, rng):
    """The cameras are data, so what the residual works out from them alone is computed once and kept."""
    cameras = SE3.exp(rng.normal(0, [1, 1, 0.3, 0.1, 0.1, 0.1], (9, 6)))
    truth = rng.standard_normal((21, 3)) + [0, 0, 6]
    starts = truth + rng.normal(0, 2, truth.shape)
    i, j = np.nonzero(np.arange(9)[:, None] < rng.integers(2, 10, 21))
    seen = cameras[i].apply(truth[j])
    pixels = seen[:, :2] / seen[:, 2:] + rng.normal(0, 1e-3, (len(i), 2))

    def solve(rows):
        problem = hv.Problem()
        points = problem.variable(starts)
        problem.add(reprojection, cameras[i[rows]], points[j[rows]], pixels[rows], loss=loss)
        return problem.solve(), points

    together, points = solve(j >= 0)
    for k in range(21):
        alone, own = solve(j == k)
        assert together.outcome(points[k]) == alone.outcome(own[k])
        assert (together[points[k]] == alone[own[k]]).all()


def test_parts_of_several_variables_terms_and_fixed_coordinates_are_each_solved(rng):
    a, b = rng.standard_normal((2, 9, 2))
    problem = hv.Problem()
    x, y = problem.variable(np.zeros((9, 2))), problem.variable(np.zeros((9, 2)))
    problem.add(np.subtract, x, a)
    problem.add(np.subtract, y, b)
    problem.add(np.subtract, x[:3], y[:3])
    problem.add(np.subtract, y[3:6], x[3:6])
    problem.fix(x[6], coordinates=[1])
    problem.fix(y[7])
    solution = problem.solve()

    expected_x = np.vstack([(2 * a + b)[:6] / 3, a[6] * [1, 0], a[7:]])
    expected_y = np.vstack([(a + 2 * b)[:6] / 3, b[6], [0, 0], b[8]])
    np.testing.assert_allclose(solution[x], expected_x, atol=1e-14)
    np.testing.assert_allclose(solution[y], expected_y, atol=1e-14)
    costs = solution.outcome(x).cost
    np.testing.assert_allclose(costs[:7], np.r_[((a - b)[:6] ** 2).sum(1) / 3, a[6, 1] ** 2])
    assert (solution.outcome(y).cost[:6] == costs[:6]).all()
    assert solution.cost == pytest.approx(costs.sum() + b[7] @ b[7])  # the fixed variable's row belongs to no part


@pytest.mark.parametrize("wrapped", [lambda x: x, opaque], ids=["lanes", "lockstep"])
def test_parts_that_stall_or_start_on_a_saddle_spoil_no_other(wrapped):
    def error(x, jump: hv.Scalar):
        return wrapped(np.stack([np.where(x[0] < jump, 100.0, x[0]), x[1] * x[1] - 4, 0.1 * x[1]]))

    start = np.full((8, 2), 3.0)
    start[2:7, 1] = 0.0
    problem = hv.Problem()
    x = problem.variable(start, name="x")
    problem.add(error, x, np.where(np.arange(8) == 1, 1.0, -5.0))
    solution = problem.solve()
    outcome = solution.outcome(x)
    assert outcome.converged.tolist() == [k != 1 for k in range(8)]
    np.testing.assert_allclose(outcome.cost[outcome.converged], 0.039975)
    assert not solution.converged and "1 of 8 independent parts" in solution.reason
    assert "x[1], stalled" in solution.reason


def test_a_step_that_a_look_up_refuses_spoils_no_other_part():
    def table(x):
        if np.any(x <= 0):
            raise hv.InputError("x is off the table")
        return np.log(x)

    problem = hv.Problem()
    x = problem.variable(np.r_[np.full(19, 1.5), 100.0], scalar=True)  # the last one's first step lands at -360
    problem.add(hv.primitive(table, np.reciprocal), x)
    solution = problem.solve()
    assert solution.converged and solution[x] == pytest.approx(1)
    assert len(set(solution.outcome(x).iterations[:19])) == 1


def test_a_stiff_part_spoils_neither_the_verdict_nor_the_covariance_of_others():
    problem = hv.Problem()
    x = problem.variable(np.zeros((500, 2)))
    tightness = np.r_[1e-9, 5e-7, np.ones(498)]
    problem.add(lambda x: x[0] - x[1], x, sigma=tightness)
    problem.add(lambda x: x[0] - 5, x)
    solution = problem.solve()
    assert solution.outcome(x).converged.tolist() == [False] + [True] * 499
    np.testing.assert_allclose(solution.covariance(x[1:])[:, 1, 1], 1 + tightness[1:] ** 2, rtol=1e-3)


@pytest.mark.parametrize("case", [Cameras, Rings])
def test_a_callback_sees_all_parts_after_each_iteration_and_changes_nothing(case, rng):
    problem, x, _ = case(rng, 9, spread=0.7).problem()
    plain = problem.solve()
    seen = []
    watched = problem.solve(callback=seen.append)
    assert np.array_equal(watched[x].params, plain[x].params)
    assert [so_far.iterations for so_far in seen] == list(range(1, plain.iterations + 1))
    np.testing.assert_allclose([so_far.cost for so_far in seen], plain.history[1:], rtol=1e-12)
    np.testing.assert_allclose([problem.cost(so_far) for so_far in seen], plain.history[1:], rtol=1e-9)

    short = problem.solve(max_iterations=2)
    stopped = problem.solve(callback=lambda so_far: so_far.iterations == 2)
    assert np.array_equal(stopped[x].params, short[x].params)
    assert "callback" in stopped.reason and "max_iterations=2" in short.reason
    assert short.outcome(x).iterations.max() == 2


def test_threads_give_the_same_bits(rng, monkeypatch):
    problem, poses, _ = Cameras(rng, 3000, spread=0.4).problem()
    solutions = []
    for threads in "1", "3":
        monkeypatch.setenv("HATVEE_THREADS", threads)
        solutions.append(problem.solve())
    one, three = solutions
    assert np.array_equal(one[poses].params, three[poses].params) and np.array_equal(one.history, three.history)


def test_outcomes_are_stored_with_the_solution(rng):
    problem, poses, _ = Cameras(rng, 9, spread=0.7).problem()
    solution = problem.solve(max_iterations=6)
    outcome = solution.outcome(poses[::2, None])
    assert outcome.cost.shape == (5, 1) and 0 < solution.outcome(poses).converged.sum() < 9
    np.testing.assert_equal(pickle.loads(pickle.dumps(solution)).outcome(poses[::2, None]), outcome)


def test_the_cluster_example_gives_the_answers_of_one_solve(capsys):
    cluster.main(count=500, chunk=150)
    converged, difference = capsys.readouterr().out.splitlines()
    assert converged.startswith("500 of 500") and difference.endswith(" is 0")
