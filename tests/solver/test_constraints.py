"""Equalities and inequalities: their answers, multipliers, covariances and verdicts."""

import copy
import pickle

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.optimize import Bounds, NonlinearConstraint, minimize

import hatvee as hv
from hatvee import SE2, SE3, SO3
from tests.solver.hock_schittkowski import CASES


def difference(a, b):
    return a - b


def squared_norm(x):
    return x @ x


def along(x, a):
    return a @ x


def height(pose):
    return pose.translation[2]


def between(a, b, z):
    return (a.inverse() @ b) - z


def nearest(points, start=None, sigma=1.0, **limits):
    """The points nearest to these whose squared norms are within the limits."""
    problem = hv.Problem()
    x = problem.variable(np.ones_like(points) if start is None else start, name="x")
    problem.add(difference, x, points, sigma=sigma)
    return problem, x, problem.constrain(squared_norm, x, **limits)


@pytest.mark.parametrize("number", CASES)
def test_hock_and_schittkowski(number):
    case = CASES[number]
    bounded = np.isfinite(case.bounds[0]).any() or np.isfinite(case.bounds[1]).any()
    bounds = dict(zip(["lower", "upper"], case.bounds, strict=True)) if bounded else {}
    problem = hv.Problem()
    x = problem.variable(np.array(case.start, float), **bounds)
    problem.add(case.residual, x)
    constraint = problem.constrain(case.constraint, x, lower=case.limits[0], upper=case.limits[1])
    solution = problem.solve()
    assert solution.converged, solution.reason
    assert solution.cost == pytest.approx(case.cost, rel=1e-7, abs=1e-15)

    def cost(x):
        return np.sum(case.residual(x) ** 2)

    limits = np.broadcast_arrays(*case.limits, case.constraint(solution[x]))[:2]
    entries = [NonlinearConstraint(lambda x, k=k: case.constraint(x)[k], *own) for k, own in enumerate(np.c_[*limits])]
    start = np.clip(case.start, *case.bounds)
    if number == 15:  # from the book's start, SLSQP finds the other local minimum
        start = np.array([0.4, 3.0])
    peer = minimize(
        cost, start, method="SLSQP", jac="3-point", bounds=Bounds(*case.bounds), constraints=entries, tol=1e-14
    )
    np.testing.assert_allclose(solution[x], peer.x, atol=2e-5)

    # The conditions of Karush, Kuhn and Tucker, with derivatives by complex steps
    point = solution[x]
    probes = point + 1e-30j * np.eye(len(point))
    gradient = np.array([cost(probe).imag for probe in probes]) / 1e-30
    normals = np.array([case.constraint(probe).imag for probe in probes]) / 1e-30
    balance = normals @ solution.multipliers(constraint) + solution.multipliers(x)
    np.testing.assert_allclose(balance, gradient, atol=1e-5 * max(1, abs(gradient).max()))
    for values, (lower, upper), handle in (case.constraint(point), limits, constraint), (point, case.bounds, x):
        multipliers = solution.multipliers(handle)
        assert (values >= np.subtract(lower, 1e-9)).all() and (values <= np.add(upper, 1e-9)).all()
        assert (abs(values - lower)[multipliers > 0] <= 1e-9).all()
        assert (abs(values - upper)[multipliers < 0] <= 1e-9).all()


@pytest.mark.parametrize(("keyword", "point", "sign"), [("upper", 3.0, -1), ("lower", 0.3, 1), ("equal", 3.0, -1)])
def test_a_multiplier_is_the_slope_of_the_least_cost_in_the_limit(keyword, point, sign):
    def solve(limit):
        problem, _, constraint = nearest(np.array([point, 0.4]), sigma=0.1, **{keyword: limit})
        solution = problem.solve()
        return solution.cost, solution.multipliers(constraint)

    multiplier = solve(1.0)[1]
    assert np.sign(multiplier) == sign
    assert multiplier == pytest.approx((solve(1.0001)[0] - solve(0.9999)[0]) / 2e-4, rel=1e-5)


@pytest.mark.parametrize("sigma", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(("unit", "scale"), [(1.0, 1.0), (1e-9, 1.0), (1e6, 1.0), (1.0, 1e-12), (1.0, 1e9)])
def test_units_do_not_matter(sigma, unit, scale):
    problem = hv.Problem()
    x = problem.variable(np.zeros(2))
    problem.add(difference, x, [3 * unit, unit], sigma=sigma * unit)
    constraint = problem.constrain(along, x, [scale, scale], upper=2 * unit * scale)
    solution = problem.solve()
    assert solution.converged, solution.reason
    np.testing.assert_allclose(solution[x] / unit, [2, 0], atol=1e-8)
    assert solution.multipliers(constraint) * unit * scale * sigma**2 == pytest.approx(-2, rel=1e-6)


def test_constraints_need_no_cost_and_may_repeat_each_other():
    problem = hv.Problem()
    x = problem.variable(np.zeros(2))  # where the circle has no slope
    problem.constrain(squared_norm, x, equal=2.0)
    problem.constrain(along, x, [[1.0, -1.0], [2.0, -2.0], [-1.0, 1.0]], equal=0.0)
    solution = problem.solve()
    assert solution.converged, solution.reason
    np.testing.assert_allclose(abs(solution[x]), [1, 1], atol=1e-9)
    np.testing.assert_allclose(solution.covariance(x), 0, atol=1e-11)


def test_a_long_chain_of_equalities(rng):
    """Positions follow from speeds exactly, and the last one is given. Only the speeds cost anything."""
    n = 500
    measured = rng.normal(size=(n, 1))
    problem = hv.Problem()
    position = problem.variable(np.zeros((n + 1, 1)))
    speed = problem.variable(np.zeros((n, 1)))
    problem.add(difference, speed, measured)
    problem.constrain(lambda a, b, v: b - a - v, position[:-1], position[1:], speed, equal=0)
    problem.fix(position[[0, -1]])
    solution = problem.solve()
    assert solution.converged and solution.violation < 1e-9
    np.testing.assert_allclose(solution[speed], measured - measured.mean(), atol=1e-6)
    k = np.arange(n + 1)
    np.testing.assert_allclose(solution.covariance(position)[:, 0, 0], k * (n - k) / n, rtol=1e-6)  # a Brownian bridge


def test_a_long_chain_of_second_differences_fits_a_line(rng):
    n = 3000
    y = rng.normal(size=(n, 1))
    problem = hv.Problem()
    x = problem.variable(np.zeros((n, 1)))
    problem.add(difference, x, y)
    problem.constrain(lambda a, b, c: a - 2 * b + c, x[:-2], x[1:-1], x[2:], equal=0)
    solution = problem.solve()
    assert solution.converged, solution.reason
    lines = np.linalg.qr(np.vander(np.linspace(-1, 1, n), 2))[0]
    np.testing.assert_allclose(solution[x], lines @ (lines.T @ y), atol=1e-6)
    np.testing.assert_allclose(problem.linearize(solution).solve(y), lines @ (lines.T @ y), atol=1e-7)
    np.testing.assert_allclose(solution.covariance(x).ravel(), np.sum(lines**2, axis=1), rtol=1e-3)


@pytest.mark.parametrize("angle", [2e-4, 1e-5])
def test_nearly_parallel_constraints_are_feasible(angle):
    problem = hv.Problem()
    x = problem.variable(np.zeros(3))
    problem.add(difference, x, [1.0, 2.0, 3.0])
    problem.constrain(along, x, [[1, 0, 0], [1, angle, 0]], equal=0)
    solution = problem.solve()
    assert solution.converged, solution.reason
    np.testing.assert_allclose(solution[x], [0, 0, 3], atol=1e-6)
    np.testing.assert_allclose(solution.covariance(x), np.diag([0, 0, 1]), atol=1e-5)


def tip(q):
    angles = np.cumsum(q)
    return np.stack([np.cos(angles).sum(), np.sin(angles).sum()])


@pytest.mark.parametrize("idle_limits", [0, 20])
@pytest.mark.parametrize("offset", [0.0, 1e-3])
def test_a_start_near_a_solution_stays_there(rng, offset, idle_limits):
    """Two links meet each target in two ways. The cost pulls them straight, where the constraint has no slope."""
    bent = np.c_[rng.uniform(-2, 0, 100), rng.uniform(1, 2.6, 100)]
    problem = hv.Problem()
    q = problem.variable(bent + offset * rng.normal(size=bent.shape))
    problem.add(difference, q, [0.0, 0.0])
    problem.constrain(tip, q, equal=list(map(tip, bent)))
    if idle_limits:
        problem.constrain(along, q[:, None], rng.normal(size=(idle_limits, 2)), upper=100)
    solution = problem.solve()
    assert solution.converged, solution.reason
    np.testing.assert_allclose(solution[q], bent, atol=1e-8)


def test_a_planned_path_is_not_planned_anew_from_its_solution():
    def dynamics(a, b, u):
        return a + 0.2 * np.stack([u[0] * np.cos(a[2]), u[0] * np.sin(a[2]), u[1]]) - b

    problem = hv.Problem()
    x = problem.variable(np.zeros((20, 16, 3)))
    u = problem.variable(np.zeros((20, 15, 2)), lower=[-0.2, -1], upper=[1.5, 1])
    problem.fix(x[:, 0])
    problem.add(lambda x: x[:2] - [6.0, 0.0], x[:, 1:])
    problem.add(difference, u, [0.0, 0.0])
    problem.constrain(dynamics, x[:, :-1], x[:, 1:], u, equal=0)
    obstacles = np.array([np.random.default_rng(seed).normal([1.6, 0], 0.3, (1, 2)) for seed in range(20)])
    problem.constrain(lambda x, centre: np.linalg.norm(x[:2] - centre), x[:, 1:], obstacles, lower=0.7)
    first = problem.solve()
    again = problem.solve(initial=first)
    assert first.converged and again.converged
    np.testing.assert_allclose(again[x], first[x], atol=1e-3)


def test_an_entry_that_holds_but_for_rounding_constrains_nothing(rng):
    """A planar arm on a tilted mount, with the gap to its target in all three axes of the mount."""
    mounts = SO3.random(20, rng)
    angles = rng.normal([0.3, 0.8, 0.7], 0.1, (20, 3))
    targets = mounts.apply(np.append(tip(np.array([0.3, 0.8, 0.7])), 0))

    def solve(axes):
        def gap(q, R, target):
            return R.inverse().apply(R.apply(np.append(tip(q), 0)) - target)[:axes]

        problem = hv.Problem()
        q = problem.variable(angles)
        problem.add(difference, q, angles, sigma=0.1)
        problem.constrain(gap, q, mounts, targets, equal=0)
        solution = problem.solve()
        assert solution.converged, solution.reason
        return np.column_stack([solution[q], solution.covariance(q).reshape(20, 9)])

    np.testing.assert_allclose(solve(3), solve(2), atol=1e-6)


def test_rounding_far_from_the_origin_does_not_make_redundant_entries_independent(rng):
    """A cross product has three entries, but only two hold three points on a line. They keep 7 of 9 directions."""
    points = [5e5, 5e6, 0] + np.arange(3)[:, None] * rng.normal(0, 0.1, (20, 1, 3)) + rng.normal(0, 0.01, (20, 3, 3))
    problem = hv.Problem()
    x = problem.variable(points)
    problem.add(lambda x, z: x - z, x, points)
    problem.constrain(lambda a, b, c: np.cross(b - a, c - a), x[:, 0], x[:, 1], x[:, 2], equal=0)
    solution = problem.solve()
    assert solution.converged, solution.reason
    np.testing.assert_allclose(np.einsum("nkii->n", solution.covariance(x)), 7, atol=1e-2)
    assert np.trace(problem.linearize(solution).solve(np.eye(180))) == pytest.approx(140, abs=1e-2)


def test_a_cost_that_pulls_to_where_the_constraint_has_no_slope(rng):
    """The least singular vector, from starts of any length."""
    A = rng.normal(size=(400, 40, 9))
    problem = hv.Problem()
    x = problem.variable(rng.normal(size=(400, 9)))
    problem.add(along, x[:, None], A)
    problem.constrain(squared_norm, x, equal=1)
    outcome = problem.solve().outcome(x)
    assert outcome.converged.all()
    np.testing.assert_allclose(outcome.cost, np.linalg.svd(A)[1][:, -1] ** 2, rtol=1e-6)


def test_each_part_leaves_a_saddle_or_a_maximum_as_it_would_alone():
    scales = np.arange(1.0, 16)

    def solve(start):
        problem = hv.Problem()
        x = problem.variable(start)
        problem.add(lambda x: scales * x, x)
        problem.constrain(squared_norm, x, equal=1)
        solution = problem.solve()
        assert solution.converged, solution.reason
        return solution[x]

    axes = np.eye(15)[::2]
    together = solve(axes)
    np.testing.assert_allclose(abs(together), np.tile(axes[0], (8, 1)), atol=1e-4)
    np.testing.assert_allclose(together, list(map(solve, axes)), atol=1e-4)


def test_a_straight_path_through_an_obstacle_goes_round_it():
    def solve(bend):
        problem = hv.Problem()
        x = problem.variable(np.c_[np.linspace(-2, 2, 50), bend * np.sin(np.linspace(0, np.pi, 50))])
        problem.fix(x[[0, -1]])
        problem.add(difference, x[1:], x[:-1])
        problem.constrain(np.linalg.norm, x, lower=0.5)
        return problem.solve()

    straight = solve(0.0)
    assert straight.converged and straight.cost == pytest.approx(solve(1.0).cost, rel=1e-6)
    taut = 2 * np.sqrt(2**2 - 0.5**2) + np.arcsin(0.25)  # two tangents and an arc
    assert straight.cost == pytest.approx(taut**2 / 49, rel=1e-3)


@pytest.fixture(scope="module")
def helix():
    """A chain of poses that winds down through a floor."""
    rng = np.random.default_rng(0)
    n = 60
    truth = SE3.exp(np.arange(n)[:, None] * [1, 0, -0.05, 0, 0, 0.3])
    i = np.r_[np.arange(n - 1), np.arange(n - 21)]
    j = np.r_[np.arange(1, n), np.arange(21, n)]
    Z = truth[i].between(truth[j]) + rng.normal(0, 0.01, (len(i), 6))
    problem = hv.Problem()
    poses = problem.variable(truth, name="poses")
    edges = problem.add(between, poses[i], poses[j], Z, sigma=0.05)
    problem.fix(poses[0])
    floor = problem.constrain(height, poses, lower=-2.0)
    return problem, poses, edges, floor


def test_poses_rest_on_a_floor_with_the_covariance_of_its_null_space(helix):
    problem, poses, edges, floor = helix
    solution = problem.solve()
    assert solution.converged and solution.violation < 1e-9
    multipliers = solution.multipliers(floor)
    active = np.flatnonzero(multipliers)
    assert 0 < len(active) < 30 and (multipliers >= 0).all()
    np.testing.assert_allclose(solution.residuals(floor), solution[poses].translation[:, 2])
    np.testing.assert_allclose(solution.residuals(floor)[active], -2, atol=1e-9)

    linearization = problem.linearize(solution)
    identity = np.eye(linearization.size)
    rows = linearization.rows(edges)
    J = rows.times(identity).reshape(-1, linearization.size)
    A = linearization.rows(floor).times(identity)[active, 0]
    gradient = 2 * J.T @ rows.r.ravel()
    np.testing.assert_allclose(A.T @ multipliers[active], gradient, atol=1e-4 * abs(gradient).max())

    Z = null_space(A)
    expected = Z @ np.linalg.inv(Z.T @ J.T @ J @ Z) @ Z.T
    blocks = expected.reshape(59, 6, 59, 6)
    np.testing.assert_allclose(solution.covariance(poses[1:]), blocks[np.arange(59), :, np.arange(59)], atol=1e-10)
    np.testing.assert_allclose(solution.joint(poses[10], poses[50])[:6, 6:], blocks[9, :, 49], atol=1e-10)
    np.testing.assert_allclose(linearization.solve(identity), expected, atol=1e-7)


def test_a_solution_pickles_as_data_and_a_restart_from_it_stays(helix):
    problem, poses, _, floor = helix
    solution = problem.solve()
    stored = pickle.dumps(solution)
    assert b"hatvee.solver" not in stored
    twin = pickle.loads(stored)
    assert twin.violation == solution.violation
    assert np.array_equal(twin.multipliers(floor), solution.multipliers(floor))
    assert np.array_equal(twin.residuals(floor), solution.residuals(floor))
    np.testing.assert_allclose(twin.covariance(poses), solution.covariance(poses), atol=1e-12)

    again = pickle.loads(pickle.dumps(problem)).solve(initial=twin)
    assert again.converged and again.iterations == 1
    assert again.cost == pytest.approx(solution.cost, rel=1e-9)


def test_a_constraint_can_hold_a_gauge():
    problem = hv.Problem()
    pair = problem.variable(SE2.identity(2))
    problem.add(between, pair[0], pair[1], SE2.from_xyangle([1, 0, 0]), sigma=0.5)
    anchor = problem.constrain(difference, pair[0], SE2.from_xyangle([5, 5, 1]), equal=0)
    solution = problem.solve()
    assert solution.converged
    np.testing.assert_allclose(solution.covariance(pair), [np.zeros((3, 3)), 0.25 * np.eye(3)], atol=1e-10)
    problem.remove(anchor)
    assert not problem.solve().determined(pair).any()


def test_an_infeasible_part_is_named_and_spoils_no_other(rng):
    points = rng.normal(0, 2, (200, 2))
    upper = np.ones(200)
    upper[[17, 60]] = -0.5, -2.0
    problem, x, constraint = nearest(points, upper=upper)
    solution = problem.solve()
    assert not solution.converged
    assert "2 of 200 independent parts" in solution.reason and "infeasible" in solution.reason
    assert "the constraint 'squared_norm', row 60, which is" in solution.reason and "at most -2" in solution.reason
    assert solution.violation == pytest.approx(2)

    good = upper > 0
    assert np.array_equal(solution.outcome(x).converged, good)
    radii = np.maximum(np.linalg.norm(points, axis=1), 1)
    np.testing.assert_allclose(solution[x][good], (points / radii[:, None])[good], atol=2e-5)
    np.testing.assert_allclose(solution.multipliers(constraint)[good], 1 - radii[good], atol=1e-6)
    for k in 0, 1, 2, 199:
        lone_problem, lone, _ = nearest(points[k], upper=1.0)
        alone = lone_problem.solve()
        assert alone.iterations == solution.outcome(x).iterations[k]
        np.testing.assert_allclose(solution[x][k], alone[lone], atol=1e-12)
        np.testing.assert_allclose(solution.covariance(x[k]), alone.covariance(lone), atol=1e-10)


@pytest.mark.parametrize("cause", ["another constraint", "a bound", "a fixed variable", "a fixed coordinate"])
def test_a_conflict_is_infeasible(cause):
    problem = hv.Problem()
    x = problem.variable(np.zeros(2), upper=1 if cause == "a bound" else None)
    problem.add(difference, x, [0.5, 0.5])
    problem.constrain(along, x, [1.0, 0.0], lower=1.001, name="reach")
    if cause == "another constraint":
        problem.constrain(along, x, [0.1, 0.0], upper=0.1)
    elif cause != "a bound":
        problem.fix(x, [0] if cause == "a fixed coordinate" else None)
    solution = problem.solve()
    assert not solution.converged and solution.violation > 1e-4
    assert solution.reason.startswith("infeasible") and "the constraint 'reach', which is" in solution.reason


def test_a_minimum_that_has_no_multipliers_is_not_called_converged():
    """Hock and Schittkowski's number 13, at a cusp."""
    problem = hv.Problem()
    x = problem.variable([-2.0, -2.0], lower=0)
    problem.add(difference, x, [2.0, 0.0])
    problem.constrain(lambda x: (1 - x[0]) ** 3 - x[1], x, lower=0)
    solution = problem.solve()
    assert not solution.converged and "no multipliers" in solution.reason
    np.testing.assert_allclose(solution[x], [1, 0], atol=1e-2)


@pytest.mark.parametrize("loss", [hv.Huber(1.0), hv.Cauchy(1.0), hv.Graduated(5.0)])
def test_losses_work_under_constraints(rng, loss):
    points = np.vstack([rng.normal([0.9, 0.6], 0.1, (30, 2)), [[-30, 40], [5, -60]]])
    problem = hv.Problem()
    x = problem.variable([1.0, 0.0])
    term = problem.add(difference, x, points, sigma=0.1, loss=loss)
    circle = problem.constrain(squared_norm, x, equal=1)
    solution = problem.solve()
    assert solution.converged and solution.violation < 1e-9

    angles = np.linspace(0.4, 0.8, 40_001)
    norms = np.linalg.norm(np.c_[np.cos(angles), np.sin(angles)][:, None] - points, axis=-1) / 0.1
    costs = (loss(norms) if callable(loss) else np.minimum(norms, 5) ** 2).sum(axis=1)
    assert solution.cost == pytest.approx(costs.min(), rel=1e-8)
    gradient = 2 * solution.weights(term) @ solution.residuals(term) / 0.1**2
    np.testing.assert_allclose(2 * solution.multipliers(circle) * solution[x], gradient, rtol=1e-4)


def test_a_solve_that_is_cut_short_says_what_is_violated():
    problem, x, _ = nearest(np.array([3.0, 4.0]), start=[2.0, 0.0], upper=1.0)
    start = problem.solve(max_iterations=0)
    assert start.violation == 3 and start.cost == problem.cost() == 17
    seen = []
    stopped = problem.solve(callback=lambda so_far: seen.append(so_far) or len(seen) == 2)
    assert not stopped.converged and stopped.iterations == 2
    assert "callback" in stopped.reason and "the worst violated is the constraint 'squared_norm'" in stopped.reason
    assert seen[0].violation > seen[1].violation == stopped.violation
    assert [problem.cost({x: so_far[x]}) for so_far in seen] == pytest.approx(stopped.history[1:])


def test_copies_and_removal_keep_constraints_apart():
    problem, x, ball = nearest(np.array([3.0, 4.0]), upper=1.0)
    twin = copy.copy(problem)
    y = twin.variable([0.0, 0.0])
    twin.constrain(difference, x, y, equal=0)
    problem.remove(ball)
    np.testing.assert_allclose(problem.solve()[x], [3, 4])
    np.testing.assert_allclose(twin.solve()[y], [0.6, 0.8], atol=1e-5)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({}, "got no limit; give either equal="),
        ({"equal": 0, "lower": 0}, "got both kinds of limit"),
        ({"equal": np.inf}, "`equal` of the constraint 'squared_norm' is inf; it must be finite"),
        ({"lower": [0, 0]}, r"has shape \(2,\); it must broadcast to \(3,\)"),
        ({"lower": [0, 2, 0], "upper": 1}, "lower=2.0 and upper=1.0 at index 1"),
    ],
)
def test_bad_limits_are_refused(limits, message):
    with pytest.raises(hv.InputError, match=message):
        nearest(np.ones((3, 2)), **limits)


def test_other_mistakes_are_named():
    problem = hv.Problem()
    x = problem.variable(np.ones((3, 2)))
    term = problem.add(difference, x, np.zeros(2))
    with pytest.raises(hv.InputError, match="only constraints and bounds have multipliers"):
        problem.solve().multipliers(term)
    problem.constrain(along, x, [[1.0, 0.0], [np.nan, 0.0], [1.0, 1.0]], lower=0)
    with pytest.raises(hv.InputError, match="'along', row 1, is not finite at the start"):
        problem.solve()
