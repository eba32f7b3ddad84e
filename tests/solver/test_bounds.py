"""Bounds on vectors and numbers."""

import copy
import pickle

import numpy as np
import pytest
from scipy.optimize import lsq_linear

import hatvee as hv
from hatvee import SE2


def linear(x, a, b: hv.Scalar):
    return a @ x - b


def difference(a, b, z: hv.Scalar):
    return a - b - z


def offset(x, z: hv.Scalar):
    return x - z


@pytest.mark.parametrize("n", [4, 15])  # in the lanes, and in the general loop
@pytest.mark.parametrize("condition", [1, 1e2, 1e5])
def test_linear_fits_agree_with_bounded_variable_least_squares(rng, condition, n):
    for _ in range(15):
        U, _, Vt = np.linalg.svd(rng.normal(size=(30, n)), full_matrices=False)
        A = U * np.geomspace(1, 1 / condition, n) @ Vt
        b = A @ rng.normal(0, 2, n) + rng.normal(0, 1 / condition, 30)
        lower = np.where(rng.random(n) < 0.8, -rng.random(n), -np.inf)
        upper = np.where(rng.random(n) < 0.5, rng.random(n), np.inf)
        problem = hv.Problem()
        x = problem.variable(rng.normal(size=n), lower=lower, upper=upper)
        problem.add(linear, x, A, b)
        solution = problem.solve()
        expected = lsq_linear(A, b, (lower, upper), method="bvls", tol=1e-15)
        assert solution.converged, solution.reason
        assert solution.cost == pytest.approx(2 * expected.cost, rel=1e-7)
        assert np.array_equal(solution[x] == lower, expected.active_mask < 0)
        assert np.array_equal(solution[x] == upper, expected.active_mask > 0)


@pytest.mark.parametrize("n", [4, 15])
def test_many_bounded_fits_are_solved_at_once(rng, n):
    A = rng.normal(size=(40, 20, n))
    b = rng.normal(size=(40, 20))
    lower = -0.2 * rng.random((40, n))
    problem = hv.Problem()
    x = problem.variable(np.zeros((40, n)), lower=lower, upper=0.1)
    problem.add(linear, x[:, None], A, b)
    solution = problem.solve()
    assert solution.outcome(x).converged.all()
    expected = [lsq_linear(A[k], b[k], (lower[k], 0.1), method="bvls").x for k in range(40)]
    np.testing.assert_allclose(solution[x], expected, atol=1e-5)


def test_active_bounds_have_multipliers_and_no_variance(rng):
    A = rng.normal(size=(30, 4))
    b = A @ [2.0, -2.0, 0.1, 0.2] + rng.normal(0, 0.1, 30)
    problem = hv.Problem()
    x = problem.variable(np.zeros(4), lower=-1, upper=1)
    problem.add(linear, x, A, b)
    solution = problem.solve()
    assert solution[x][:2].tolist() == [1, -1]

    covariance = np.zeros((4, 4))
    covariance[2:, 2:] = np.linalg.inv(A[:, 2:].T @ A[:, 2:])
    gradient = 2 * A.T @ (A @ solution[x] - b)
    for result in solution, pickle.loads(pickle.dumps(solution)):
        np.testing.assert_allclose(result.covariance(x), covariance, rtol=1e-10)
        np.testing.assert_allclose(result.multipliers(x), [*gradient[:2], 0, 0], rtol=1e-10)
        assert result.violation == 0


def test_a_long_string_rests_on_an_obstacle():
    n = 1000
    t = np.linspace(-1, 1, n)
    obstacle = 0.5 - 4 * t**2
    problem = hv.Problem()
    y = problem.variable(np.zeros(n), scalar=True, lower=obstacle)
    problem.add(difference, y[1:], y[:-1], 0.0)
    problem.fix(y[[0, -1]])
    solution = problem.solve()
    assert solution.converged, solution.reason

    touch = 1 - np.sqrt(7 / 8)  # where the tangent from each end meets the parabola
    expected = np.where(abs(t) < touch, obstacle, 8 * touch * (1 - abs(t)))
    np.testing.assert_allclose(solution[y], expected, atol=1e-5)


def test_no_residual_is_evaluated_outside_the_bounds(rng):
    seen = []

    def watched(b):
        seen.append(b.reshape(-1, 4).copy())
        return b

    watch = hv.primitive(watched, lambda b: np.broadcast_to(np.eye(4), (*watched(b).shape, 4)), shape=4)

    def decays(b, t: hv.Scalar, y: hv.Scalar):
        b = watch(b)
        return b[0] * np.exp(-b[1] * t) + b[2] * np.exp(-b[3] * t) - y

    t = np.linspace(0, 5, 30)
    y = 3 * np.exp(-0.3 * t) + 2 * np.exp(-4 * t) + rng.normal(0, 0.05, 30)
    lower = np.array([0.1, 0.0, 0.1, 0.0])
    upper = np.array([2.7, 60.0, 2.7, 3.1])
    problem = hv.Problem()
    b = problem.variable([-5.0, 1.0, -5.0, 1.0], lower=lower, upper=upper)  # a saddle, on the bounds
    problem.add(decays, b, t, y, loss=hv.Huber(0.5))
    seen.clear()
    for initial in None, *({b: start} for start in [[1.0, 100.0, 1.0, 100.0], *rng.normal(0, 10, (4, 4))]):
        assert problem.solve(initial).converged
    points = np.concatenate(seen)
    assert ((lower <= points) & (points <= upper)).all()
    assert (points == upper).any() and (points == lower).any()


@pytest.mark.parametrize(("lower", "upper", "expected"), [(0, None, 1), (None, 0, -1), (0, 0.5, 0.5), (0, 0, 0)])
def test_a_maximum_on_a_bound_is_left(lower, upper, expected):
    problem = hv.Problem()
    x = problem.variable(0.0, lower=lower, upper=upper)
    problem.add(lambda x: x * x - 1, x)
    solution = problem.solve()
    assert solution.converged
    assert solution[x] == pytest.approx(expected)


def test_no_trial_in_the_lanes_leaves_the_bounds():
    """A residual that is far lower outside would draw any trial there that was judged."""
    problem = hv.Problem()
    x = problem.variable(np.linspace(0.1, 0.7, 50), scalar=True, lower=0.1, upper=0.7)
    problem.add(lambda x: np.where((x < 0.1) | (x > 0.7), 0.0, 2 + np.sin(5 * x)), x)
    solution = problem.solve()
    assert solution.converged
    assert set(solution[x].tolist()) == {0.1, 0.7}


def test_a_bound_at_which_the_residual_has_no_value_is_not_reached():
    problem = hv.Problem()
    x = problem.variable(50.0, lower=0)
    problem.add(lambda x: np.log(x) + 3, x)
    solution = problem.solve()
    assert solution.converged
    assert solution[x] == pytest.approx(np.exp(-3))


def test_a_bound_with_an_infinite_slope_still_holds_its_variable():
    problem = hv.Problem()
    x = problem.variable(4.0, lower=0)
    problem.add(lambda x: np.sqrt(x) + 1, x)
    solution = problem.solve()
    assert solution.converged and solution[x] < 1e-15
    assert solution.covariance(x) < 1e-14


def test_bounded_and_unbounded_variables_of_one_kind_mix():
    problem = hv.Problem()
    free = problem.variable(np.zeros(2), scalar=True)
    capped = problem.variable([5.0, 5.0, 0.0], scalar=True, upper=[1.0, 2.0, 4.0])
    for variable in free, capped:
        problem.add(offset, variable, 3.0)
    problem.fix(capped[0])
    assert problem.solve(max_iterations=0)[capped].tolist() == [1, 2, 0]
    for twin in problem, copy.copy(problem):
        solution = twin.solve()
        np.testing.assert_allclose(solution[free], [3, 3])
        np.testing.assert_allclose(solution[capped], [1, 2, 3])


@pytest.mark.parametrize("loss", [hv.Cauchy(1.0), hv.Graduated(3.0)])
def test_losses_work_within_bounds(loss):
    problem = hv.Problem()
    x = problem.variable([0.0, 0.0], upper=[0.9, np.inf])
    problem.add(np.subtract, x, [[1.0, 2.0]] * 9 + [[-40.0, 70.0]], sigma=0.1, loss=loss)
    solution = problem.solve()
    assert solution.converged
    assert solution[x][0] == 0.9
    assert solution[x][1] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("start", "bounds", "message"),
    [
        (SE2.identity(), {"lower": 0}, "is SE2, but only vectors and numbers have bounds"),
        (np.zeros(3), {"lower": [0, 0]}, r"`lower` of the variable 'x' has shape \(2,\); it must broadcast to \(3,\)"),
        (np.zeros(2), {"lower": [0, 2], "upper": 1}, "lower=2.0 and upper=1.0 at index 1"),
        (np.zeros(2), {"upper": [1, np.nan]}, "is nan at index 1; it must be finite or inf"),
        (0.0, {"lower": np.inf}, "is inf; it must be finite or -inf"),
        (0.0, {"lower": "0"}, "it must be plain numbers"),
        (np.zeros(2), {"lower": [0, None]}, "it must be plain numbers"),
    ],
)
def test_bad_bounds_are_refused(start, bounds, message):
    problem = hv.Problem()
    with pytest.raises(hv.InputError, match=message):
        problem.variable(start, name="x", **bounds)
    assert repr(problem) == "<problem of 0 variables and 0 rows>"
