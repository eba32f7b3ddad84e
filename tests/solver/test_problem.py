"""Variables, terms and noise, against linear algebra and SciPy."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.optimize import least_squares

import hatvee as hv
from hatvee import SE2, SE3, SO3
from hatvee.native import machine


def between(a, b, z):
    return (a.inverse() @ b) - z


def difference(x, z):
    return x - z


def cost_at_start(residual=(1.0, 0.0), rows=1, **noise):
    problem = hv.Problem()
    problem.add(lambda x: x, problem.variable(np.tile(residual, (rows, 1))), **noise)
    return problem.solve(max_iterations=0).cost


@pytest.mark.parametrize(
    "manifold", [SO3, hv.SO(4), hv.Sphere(3), hv.Product(rotation=hv.SO2, bias=hv.Rn(2))], ids=repr
)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_any_manifold_in_any_batch_shape_reaches_its_targets(manifold, shape, rng):
    target = manifold.random(shape, rng=rng)
    problem = hv.Problem()
    x = problem.variable(target + rng.normal(0, 0.3, (*shape, manifold.dof)))
    term = problem.add(difference, x, target)
    solution = problem.solve()
    assert solution.converged and solution[x].shape == shape
    assert np.all(solution[x].approx_equal(target, 1e-12))
    assert solution.residuals(term).shape == (*shape, manifold.dof)
    assert solution.covariance(x).shape == (*shape, manifold.dof, manifold.dof)


def test_a_curve_fit_matches_scipy(rng):
    t = np.linspace(0, 3, 80)
    y = 2 * np.exp(-1.3 * t) + 0.5 + rng.normal(0, 0.05, 80)

    def error(ab, c, t: hv.Scalar, y: hv.Scalar):
        return ab[0] * np.exp(ab[1] * t) + c - y

    problem = hv.Problem()
    ab, c = problem.variable([1, 0]), problem.variable(0.0)
    term = problem.add(error, ab, c, t, y, sigma=0.05)
    solution = problem.solve()
    fit = least_squares(lambda p: error(p, p[2], t, y) / 0.05, [1, -1, 0], "3-point", ftol=1e-15, xtol=1e-15)
    assert solution.cost == pytest.approx(2 * fit.cost, rel=1e-10)
    np.testing.assert_allclose([*solution[ab], solution[c]], fit.x, atol=1e-6)
    np.testing.assert_allclose(solution.joint(ab, c), np.linalg.inv(fit.jac.T @ fit.jac), rtol=1e-4)
    np.testing.assert_allclose(solution.residuals(term), 0.05 * fit.fun, atol=1e-6)
    np.testing.assert_allclose(solution.residuals(term, whitened=True), fit.fun, atol=1e-4)
    np.testing.assert_allclose(solution.linearized(term)[1][:, 0], fit.jac, atol=1e-4)
    assert isinstance(solution[c], float) and solution.weights(term).tolist() == [1] * 80


@pytest.mark.parametrize("n", [10, 200])  # dense and sparse
def test_a_tuple_of_handles_that_repeat_within_a_row(n, rng):
    class Window(NamedTuple):
        controls: tuple
        weights: np.ndarray

    index, weights, y = rng.integers(0, n, (6 * n, 3)), rng.normal(size=(6 * n, 3)), rng.normal(size=(6 * n, 1))
    index[::3, 1] = index[::3, 0]
    problem = hv.Problem()
    c = problem.variable(np.zeros(n), scalar=True)
    window = Window(tuple(c[column] for column in index.T), weights)
    problem.add(lambda window, y: np.stack(window.controls) @ window.weights - y, window, y)
    A = np.zeros((6 * n, n))
    np.add.at(A, (np.arange(6 * n)[:, None], index), weights)
    solution = problem.solve()
    np.testing.assert_allclose(solution[c], np.linalg.lstsq(A, y[:, 0])[0], atol=1e-10)
    np.testing.assert_allclose(solution.covariance(c).ravel(), np.linalg.inv(A.T @ A).diagonal(), rtol=1e-9)
    assert solution.iterations == 1


def test_handles_broadcast(rng):
    gaps = rng.normal(size=(4, 5, 2))
    problem = hv.Problem()
    a, b = problem.variable(np.zeros((4, 2))), problem.variable(np.zeros((5, 2)))
    problem.add(lambda a, b, gap: a + b - gap, a[:, None], b, gaps)
    problem.fix(a[0])
    solution = problem.solve()
    np.testing.assert_allclose(solution[a], gaps.mean(1) - gaps[0].mean(0), atol=1e-12)


def test_terms_and_variables_added_one_by_one_give_the_same_as_a_batch(rng):
    i, j = np.r_[np.arange(59), 0, 20], np.r_[np.arange(1, 60), 59, 40]
    X = SE2.random(60, rng=rng)
    Z, sigma = X[i].between(X[j]) + rng.normal(0, 0.05, (61, 3)), rng.uniform(0.1, 1, (61, 3))
    batch, loop = hv.Problem(), hv.Problem()
    poses, singles = batch.variable(X), [loop.variable(x) for x in X]
    whole = batch.add(between, poses[i], poses[j], Z, sigma=sigma)
    terms = [loop.add(between, singles[i[k]], singles[j[k]], Z[k], sigma=sigma[k]) for k in range(61)]
    batch.fix(poses[0])
    loop.fix(singles[0])
    expected, found = batch.solve(), loop.solve()
    assert len(loop.structure.groups) == 1
    np.testing.assert_allclose(found[singles[30]].params, expected[poses[30]].params, atol=1e-12)
    np.testing.assert_allclose(found.residuals(terms[17]), expected.residuals(whole)[17], atol=1e-12)


def test_data_and_captured_values_are_those_at_add():
    problem, start, data, offset = hv.Problem(), np.zeros((2, 2)), np.array([3.0, 4.0, 9.0])[:2], [0.0]
    x = problem.variable(start)

    def error(x, z):
        return x - z - offset[0]

    for k, offset[0] in enumerate([10.0, 20.0]):
        problem.add(error, x[k], data)
    data[:], start[:], offset[0] = np.nan, np.nan, np.nan
    np.testing.assert_allclose(problem.solve()[x], [[13, 14], [23, 24]])


def test_new_numbers_and_lengths_compile_nothing(monkeypatch, rng):
    def fit(n, gain):
        problem = hv.Problem()
        x = problem.variable(SO3.identity())
        points = rng.normal(size=(n, 3))
        problem.add(lambda R, p: gain * (R.apply(p) - p), x, points, sigma=gain, loss=hv.Huber(gain))
        problem.add(difference, x, SO3.exp([0.1, 0, 0]), information=gain * np.eye(3))
        return problem.solve().converged

    assert fit(100, 2.0)
    monkeypatch.setattr(machine, "load", lambda *_: pytest.fail("a kernel was compiled"))
    assert fit(57, 3.0) and fit(1, 0.7)


def test_a_jit_residual_is_checked_for_each_shape_and_sees_new_data():
    error = hv.jit(lambda x, z: x - z)

    def solve(start, targets):
        problem = hv.Problem()
        x = problem.variable(start)
        problem.add(error, x, targets)
        return problem.solve()[x]

    for value in 1.0, 2.0:
        np.testing.assert_allclose(solve(np.zeros((4, 2)), np.full((4, 2), value)), np.full((4, 2), value))
        with pytest.raises(hv.InputError, match="do not broadcast"):
            solve(np.zeros((5, 2)), np.full((4, 2), value))


def test_a_jit_residual_is_traced_once_for_terms_of_any_length():
    traces = []
    error = hv.jit(lambda x, z: traces.append(1) or x - z)
    problem = hv.Problem()
    for rows in 1, 5, 2:
        problem.add(error, problem.variable(np.zeros((rows, 1, 7))), np.ones(7))
    assert len(traces) == 1


def test_an_earlier_solution_starts_only_the_variables_that_it_has():
    problem = hv.Problem()
    x, R = problem.variable(np.zeros((2, 3))), problem.variable(SE2.identity())
    problem.add(np.subtract, x, [[1.0, 2, 3], [4, 5, 6]])
    first = problem.solve()
    y = problem.variable(np.full(3, 7.0))
    start = problem.solve(first, max_iterations=0)
    assert np.array_equal(start[x], first[x]) and start[y].tolist() == [7, 7, 7] and not start[R].log().any()
    assert not problem.solve(max_iterations=0)[x].any()


def test_float32_is_solved_in_float64(rng):
    target = SO3.random(rng=rng)
    problem = hv.Problem()
    R, x = problem.variable(SO3.random(rng=rng).astype(np.float32)), problem.variable(np.ones(2, np.float32))
    problem.add(difference, R, target)
    problem.add(lambda x, z: 3 * x - z, x, np.ones(2, np.float32))
    solution = problem.solve()
    assert solution[R].dtype == np.float64 and solution[R].approx_equal(target, 1e-14)
    np.testing.assert_allclose(solution[x], 1 / 3, rtol=1e-15)


def test_remove_fix_and_solve_again():
    problem = hv.Problem()
    x = problem.variable(np.zeros(3))
    problem.add(difference, x, [1, 2, 3])
    other = problem.add(difference, x, [3, 4, 5])
    first, structure = problem.solve(), problem.structure
    assert problem.solve(initial=first).iterations == 0 and problem.structure is structure
    problem.remove(other)
    problem.fix(x, coordinates=[2])
    y = problem.variable(7.0)
    np.testing.assert_allclose(problem.solve()[x], [1, 2, 0])
    np.testing.assert_allclose(problem.solve(initial={x: [0, 0, 9]})[x], [1, 2, 9])
    again = problem.solve(initial=first)
    np.testing.assert_allclose([*again[x], again[y]], [1, 2, 4, 7])
    np.testing.assert_allclose(first.residuals(other), -1)
    with pytest.raises(hv.InputError, match="removed"):
        problem.remove(other)
    with pytest.raises(hv.InputError, match="not a term"):
        again.residuals(other)


def test_nothing_to_solve_is_solved():
    assert hv.Problem().solve().converged
    problem = hv.Problem()
    x = problem.variable(SE2.identity(2))
    empty = problem.add(between, x[:0], x[:0], SE2.identity(0), information=np.zeros((0, 3, 3)))
    problem.add(between, x[0], x[1], SE2.exp([2, 0, 0]))
    problem.fix(x)
    solution = problem.solve()
    assert solution.converged and solution.cost == 4 and solution.residuals(empty).shape == (0, 3)
    assert not solution.covariance(x).any() and not solution.joint(x[0], x[1]).any()


def test_whitening_takes_the_right_triangle():
    assert cost_at_start(information=[[4, 2], [2, 2]]) == pytest.approx(4)
    assert cost_at_start(covariance=np.linalg.inv([[4, 2], [2, 2]])) == pytest.approx(4)


@pytest.mark.parametrize("rank", [0, 1, 3, 4])
def test_information_of_any_rank_and_scale(rank, rng):
    A = rng.normal(size=(500, 4, rank)) * 10.0 ** rng.uniform(-4, 4, (500, 4, 1))
    A[::7, 1] = 0
    W, e = A @ A.swapaxes(-1, -2), rng.normal(size=(500, 4))
    problem = hv.Problem()
    term = problem.add(lambda x: x, problem.variable(e), information=W)
    squares = (problem.solve(max_iterations=0).residuals(term, whitened=True) ** 2).sum(1)
    scale = (W.diagonal(0, 1, 2) * e**2).sum(1)
    assert np.all(abs(squares - ((e[:, None] @ A) ** 2).sum((1, 2))) <= 1e-11 * scale)


def test_the_forms_of_sigma_and_covariance(rng):
    e, sigma = np.array([1.0, 2.0]), rng.uniform(1, 2, (5, 2))
    for form in (2.0, sigma[0], sigma[:, :1], sigma):
        expected = np.sum(np.broadcast_to(e / form, (5, 2)) ** 2)
        assert cost_at_start(e, 5, sigma=form) == pytest.approx(expected)
    A = rng.normal(size=(5, 4, 4))
    expected = np.linalg.inv(A @ A.swapaxes(-1, -2)).sum()
    assert cost_at_start(np.ones(4), 5, covariance=A @ A.swapaxes(-1, -2)) == pytest.approx(expected)
    assert cost_at_start([1.0], 5, sigma=sigma[:, 0]) == pytest.approx(np.sum(sigma[:, 0] ** -2))
    assert cost_at_start([1.0], 5, covariance=4) == pytest.approx(1.25)


I2 = np.eye(2)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ({"sigma": [[1], [1], [0]]}, "row 2; it must be positive"),
        ({"sigma": np.nan}, "must be positive"),
        ({"sigma": [1, 2, 3]}, r"shape \(3,\).*\(3, 1\)"),
        ({"sigma": 1, "information": I2}, "only one"),
        ({"information": [1, 2]}, r"shape \(2, 2\)"),
        ({"information": [I2, [[1, 1], [0, 1]], I2]}, "row 1; it must be symmetric"),
        ({"information": [I2, I2, [[1, 2], [2, 1]]]}, "row 2; it must be positive semidefinite"),
        ({"information": [[0, 1], [1, 0]]}, "semidefinite"),
        ({"information": [[1, 0], [0, -1e-3]]}, "semidefinite"),
        ({"information": [I2, [[np.inf, 0], [0, 1]], I2]}, "row 1; it must be finite"),
        ({"covariance": [I2, np.ones((2, 2)), I2]}, "row 1; it must be positive definite"),
        ({"covariance": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"loss": "huber"}, "function of the norm"),
        ({"loss": hv.Huber}, "function of the norm"),
        ({"loss": hv.Graduated(trusted=[0, 1, 2])}, "boolean mask"),
    ],
)
def test_bad_noise_is_refused_by_row(noise, message):
    with pytest.raises(hv.InputError, match=message):
        cost_at_start(rows=3, **noise)


def test_one_number_per_row_must_be_annotated():
    problem = hv.Problem()
    points, centre, r = problem.variable(np.ones((1000, 3))), problem.variable(np.ones(3)), np.ones(1000)
    for residual, *args in [
        (lambda p, r: np.linalg.norm(p) - r, points, r),
        (lambda c, p, r: np.linalg.norm(p - c) - r, centre, np.ones((1000, 3)), r),
        (lambda c, r: c[0] - r, centre, r),
    ]:
        with pytest.raises(hv.InputError, match="r: hv.Scalar"):
            problem.add(residual, *args)


def test_mistakes_are_named_at_once_and_change_nothing():
    problem, stranger = hv.Problem(), hv.Problem().variable(0.0, name="stranger")
    poses, x = problem.variable(SE3.identity(4), name="poses"), problem.variable(np.ones(3), name="x")
    for mistake, message in [
        (lambda: poses[np.array([0, 4])], "'poses'.*index 4"),
        (lambda: x[0], "scalar=True"),
        (lambda: problem.variable([[0, 1], [np.nan, 0]], name="y"), "'y'.*index 1"),
        (lambda: problem.add(between, poses[:2], poses[:3], SE3.identity()), "do not broadcast"),
        (lambda: problem.add(difference, poses, SE3.identity(5)), "do not broadcast"),
        (lambda: problem.add(lambda X, M: X.apply(M), poses[:3], np.ones((3, 3, 3))), "hv.Matrix"),
        (lambda: problem.add(difference, np.ones(3), np.ones(3)), "no variable"),
        (lambda: problem.add(difference, stranger, 1.0), "'stranger'.*not a variable of this problem"),
        (lambda: problem.add(lambda X: X, poses), r"\.log\(\)"),
        (lambda: problem.add(lambda x: (x, x), x), "concatenate"),
        (lambda: problem.add(lambda x: x if x[0] > 0 else -x, x), "np.where"),
        (lambda: problem.fix(x, coordinates=[3]), "'x' are 0 to 2"),
        (lambda: problem.solve(initial={poses: SE3.identity(3)}), r"batch shape \(4,\)"),
        (lambda: problem.solve(max_iterations=-1), "max_iterations"),
        (lambda: problem.solve()[stranger], "not a variable of this problem"),
        (lambda: hv.Cauchy(0), "scale of Cauchy"),
    ]:
        with pytest.raises(hv.HatveeError, match=message):
            mistake()
    assert repr(problem) == "<problem of 5 variables and 0 rows>"


def test_a_start_with_no_slope_is_not_taken_for_a_minimum():
    """A beacon that starts on the line of its observers, or on one of them, has no slope across it."""

    def error(beacon, observer, distance: hv.Scalar):
        return np.linalg.norm(beacon[:2] - observer) - distance

    for observers in [[0.0, 0.0]], [[0.0, 0.0], [1.0, 0.0], [3.0, 0.0]]:
        problem = hv.Problem()
        beacon = problem.variable(np.array([0.0, 0.0, 7.0]))
        problem.add(error, beacon, observers, np.linalg.norm(np.subtract(observers, [2, 5]), axis=1))
        solution = problem.solve()
        assert solution.converged and solution.cost < 1e-20 and solution[beacon][2] == 7
