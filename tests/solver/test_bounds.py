"""Bounds on vectors and numbers."""

import copy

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


def bounded_fit(A, b, lower, upper, start=None, **options):
    problem = hv.Problem()
    x = problem.variable(np.zeros(A.shape[1]) if start is None else start, lower=lower, upper=upper)
    problem.add(linear, x, A, b, **options)
    return problem, x


@pytest.mark.parametrize("condition", [1, 1e2, 1e5])
def test_linear_fits_agree_with_bounded_variable_least_squares(rng, condition):
    for _ in range(15):
        U, _, Vt = np.linalg.svd(rng.normal(size=(20, 6)), full_matrices=False)
        A = U * np.geomspace(1, 1 / condition, 6) @ Vt
        b = A @ rng.normal(0, 2, 6) + rng.normal(0, 1 / condition, 20)
        lower = np.where(rng.random(6) < 0.8, -rng.random(6), -np.inf)
        upper = np.where(rng.random(6) < 0.5, rng.random(6), np.inf)
        problem, x = bounded_fit(A, b, lower, upper, rng.normal(size=6))
        solution = problem.solve()
        expected = lsq_linear(A, b, (lower, upper), method="bvls", tol=1e-15)
        assert solution.converged, solution.reason
        assert solution.cost == pytest.approx(2 * expected.cost, rel=1e-7)
        assert np.array_equal(solution[x] == lower, expected.active_mask < 0)
        assert np.array_equal(solution[x] == upper, expected.active_mask > 0)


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


def test_a_bound_at_which_the_residual_has_no_value_is_not_reached():
    problem = hv.Problem()
    x = problem.variable(50.0, lower=0)
    problem.add(lambda x: np.log(x) + 3, x)
    solution = problem.solve()
    assert solution.converged
    assert solution[x] == pytest.approx(np.exp(-3))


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
