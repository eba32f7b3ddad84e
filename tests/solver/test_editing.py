"""A problem that grows, shrinks and is copied stays the problem that it was told to be."""

import copy
import pickle

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SO3


def between(a, b, z):
    return (a.inverse() @ b) - z


@hv.jit
def pull(x, target: hv.Vector):
    return x - target


@pytest.mark.parametrize("seed", range(5))
def test_any_sequence_of_edits_gives_the_weighted_means(seed):
    """Each variable is pulled to some targets. Earlier solutions and copies must not notice what comes later."""
    rng = np.random.default_rng(seed)
    problem, variables, terms, history = hv.Problem(), [], {}, []
    solution = None
    for _ in range(120):
        action = rng.choice(["variable", "add", "remove", "solve"], p=[0.1, 0.45, 0.3, 0.15])
        if action == "variable" or not variables:
            variables.append(problem.variable(np.zeros(2)))
            problem.add(pull, variables[-1], np.zeros(2))
        elif action == "add":
            k, shape = rng.integers(len(variables)), [(), (0,), (1,), (3,)][rng.integers(4)]
            targets, sigma = rng.integers(2, size=(*shape, 2)).astype(float), rng.choice([1.0, 2.0])
            terms[problem.add(pull, variables[k], targets, sigma=sigma)] = k, targets, sigma
        elif action == "remove" and terms:
            term = list(terms)[rng.integers(len(terms))]
            problem.remove(term)
            del terms[term]
        else:
            solution = problem.solve(solution)
            history.append((solution, copy.copy(problem), hv.Variable.stack(variables), dict(terms)))

    for solution, copied, x, known in history:
        sums, weights = np.zeros((len(x), 2)), np.ones((len(x), 1))
        for k, targets, sigma in known.values():
            sums[k] += targets.reshape(-1, 2).sum(axis=0) / sigma**2
            weights[k] += targets.size / 2 / sigma**2
        means = sums / weights
        np.testing.assert_allclose(solution[x], means, atol=1e-9)
        np.testing.assert_allclose(copied.solve()[x], means, atol=1e-9)
        np.testing.assert_allclose(solution.covariance(x)[:, 0, :1], 1 / weights)
        for term, (k, targets, _) in known.items():
            np.testing.assert_allclose(solution.residuals(term), means[k] - targets, atol=1e-9)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_is_the_problem_as_it_was_traced_and_then_goes_its_own_way(duplicate):
    problem, target = hv.Problem(), np.array([2.0, 0.0, 5.0])
    x, y = problem.variable(np.zeros(3)), problem.variable(np.zeros(3))
    problem.add(lambda v: v - target, x)
    for k in range(3):
        problem.add(lambda v: v[k] - 5.0, y)  # noqa: B023
    target[:] = [0.0, 8.0, 9.0]
    other = duplicate(problem)
    np.testing.assert_allclose(other.solve()[hv.Variable.stack([x, y])], [[2, 0, 5], [5, 5, 5]], atol=1e-12)

    ours, theirs = problem.variable(np.full(3, 1.0)), other.variable(np.full(3, 7.0))
    other.fix(x)
    assert problem.solve()[x][2] == pytest.approx(5) and ours not in other.solve()
    started = other.solve(initial=problem.solve(), max_iterations=0)
    assert started[y][0] == pytest.approx(5) and started[theirs].tolist() == [7, 7, 7]


@pytest.mark.parametrize("argument", ["data", "sigma", "start"])
def test_a_masked_entry_is_never_used_as_a_number(argument):
    numbers = {"data": np.ones((3, 1)), "sigma": np.ones((3, 1)), "start": np.ones((3, 1))}
    numbers[argument] = np.ma.masked_equal([[1.0], [9999.0], [3.0]], 9999)
    problem = hv.Problem()
    with pytest.raises(hv.InputError, match="mask"):
        problem.add(np.subtract, problem.variable(numbers["start"]), numbers["data"], sigma=numbers["sigma"])


def test_stacked_handles_index_and_serve_as_one(rng):
    X = SE2.random(5, rng=rng)
    problem = hv.Problem()
    first, _ = problem.variable(X[0], name="first"), problem.variable(SE2.identity(2))
    rest = problem.variable(SE2.identity(4), name="rest")
    poses = hv.Variable.stack([first, *rest[::-1]])
    problem.add(between, poses[:-1], poses[1:], X[:-1].between(X[1:]))
    problem.fix(poses[0])
    solution = problem.solve(initial={poses[1:]: X[1:] + np.full(3, 0.1)})
    assert solution[poses].approx_equal(X, 1e-9).all() and solution[rest[0]].approx_equal(X[4], 1e-9)
    pairs = pickle.loads(pickle.dumps(hv.Variable.stack([poses[:2], rest[:2]])))
    assert np.array_equal(solution.covariance(pairs)[:, 1], solution.covariance(rest[[3, 1]]))
    assert poses[0].name == "first" and poses[:0].shape == (0,)


def test_mistakes_with_several_handles_say_what_to_write():
    problem, stranger = hv.Problem(), hv.Problem().variable(SE2.identity())
    a, b, c = (problem.variable(SE2.identity(), name=name) for name in "abc")
    for mistake, message in [
        (lambda: problem.add(between, [a, b], [b, c], SE2.identity(2)), r"list of variables.*hv\.Variable\.stack"),
        (lambda: problem.add(lambda x: 2 * x - 1, [a, b]), r"hv\.Variable\.stack"),
        (lambda: problem.solve()[[a, b]], r"hv\.Variable\.stack"),
        (lambda: problem.fix(hv.Variable.stack([a, stranger])), "not a variable of this problem"),
        (lambda: hv.Variable.stack([]), "at least one"),
        (lambda: hv.Variable.stack([a, SE2.identity()]), "at index 1"),
        (lambda: hv.Variable.stack([a, problem.variable(np.ones(3))]), "vectors of length 3.*one kind and shape"),
        (lambda: problem.prior(a, SE2.identity()), "must be an hv.Gaussian"),
        (lambda: problem.prior(a, hv.Gaussian(np.zeros(3), 1.0)), "on vectors of length 3; it must be on SE2"),
        (lambda: problem.prior(a, hv.Gaussian(SE2.identity(), 0.0)), "positive definite"),
    ]:
        with pytest.raises(hv.InputError, match=message):
            mistake()


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_prior_costs_the_mahalanobis_distance_and_comes_back_as_it_went_in(side, rng):
    A = rng.normal(size=(3, 3, 5))
    belief = hv.Gaussian(SO3.random(3, rng=rng), A @ A.swapaxes(1, 2), side)
    start = belief.mean + rng.normal(0, 0.3, (3, 3))
    problem = hv.Problem()
    x = problem.variable(start)
    problem.prior(x, belief)
    assert problem.cost() == pytest.approx(np.sum(belief.mahalanobis(start) ** 2))
    found = problem.solve().gaussian(x)
    assert found.mean.approx_equal(belief.mean, 1e-9).all()
    np.testing.assert_allclose(found.to(side).cov, belief.cov, atol=1e-8)


@pytest.mark.parametrize(("shape", "scalar"), [((), False), ((3,), False), ((3, 3), False), ((3,), True)])
def test_two_priors_on_plain_numbers_halve_the_variance(shape, scalar):
    problem = hv.Problem()
    x = problem.variable(np.zeros(shape), scalar=scalar)
    mean = np.ones((*shape, 1) if scalar else shape)
    problem.prior(x, hv.Gaussian(mean, 4.0))
    problem.prior(x, problem.solve().gaussian(x))
    found = problem.solve().gaussian(x)
    np.testing.assert_allclose(found.mean, np.atleast_1d(mean))
    np.testing.assert_allclose(found.cov.diagonal(0, -2, -1), 2.0)


def test_a_linearization_gives_the_gauss_newton_step(rng):
    n = 60
    X, i = SE2.random(n, rng=rng), np.arange(2 * n) % n
    j = (i + np.repeat([1, 7], n)) % n
    problem = hv.Problem()
    poses = problem.variable(X)
    term = problem.add(between, poses[i], poses[j], X[i].between(X[j]), sigma=0.1, loss=hv.Cauchy(1.0))
    problem.fix(poses[3])
    at = {poses: X + rng.normal(0, 0.1, (n, 3))}
    linearization = problem.linearize(at)
    rows, size = linearization.rows(term), linearization.size
    assert linearization.cost == problem.cost(at) == pytest.approx(np.log1p((rows.r**2).sum(axis=1)).sum())
    assert np.array_equal(rows.coordinates, np.hstack([linearization.coordinates(poses[k]) for k in (i, j)]))

    J = np.zeros((2 * n, 3, size + 1))
    np.put_along_axis(J, rows.coordinates[:, None].repeat(3, axis=1), rows.J, axis=2)
    J, root = J[:, :, :size], np.sqrt(rows.weights)[:, None]
    expected = np.linalg.lstsq((root[:, None] * J).reshape(-1, size), -(root * rows.r).ravel(), rcond=None)[0]
    step = linearization.solve(-rows.transpose_times((rows.weights[:, None] * rows.r)[:, :, None]))
    np.testing.assert_allclose(step[:, 0], expected, atol=1e-9)
    np.testing.assert_allclose(rows.times(step), J @ step, atol=1e-9)


@pytest.mark.parametrize("k", [0, 1, 5, 37])
def test_products_with_rows_of_mixed_sizes_leave_out_what_is_fixed(rng, k):
    problem = hv.Problem()
    poses = problem.variable(SE2.random(4, rng))
    points = problem.variable([[0.0, 0.0], [1.0, 2.0], [3.0, 4.0]])
    term = problem.add(lambda X, p: X.apply(np.sqrt(p)), poses[[0, 1, 2, 3, 3]], points[[0, 1, 2, 0, 1]])
    problem.fix(points[0])  # where the root's slope is infinite
    linearization = problem.linearize()
    rows, size = linearization.rows(term), linearization.size
    assert not np.isfinite(rows.J).all()

    J = np.zeros((5, 2, size + 1))
    np.put_along_axis(J, rows.coordinates[:, None].repeat(2, axis=1), rows.J, axis=2)
    J = J[:, :, :size]
    X, V = rng.normal(size=(size, k)), rng.normal(size=(5, 2, k))
    np.testing.assert_allclose(rows.times(X), J @ X, atol=1e-12, equal_nan=False)
    np.testing.assert_allclose(rows.transpose_times(V), np.einsum("nis,nik->sk", J, V), atol=1e-12, equal_nan=False)
    with pytest.raises(hv.InputError, match="the columns have shape"):
        rows.times(X[1:])
    with pytest.raises(hv.InputError, match="the columns have shape"):
        rows.transpose_times(V[1:])


def test_the_cost_and_rows_of_a_problem_need_no_room_for_its_factor(rng, monkeypatch):
    problem = hv.Problem()
    x = problem.variable(np.arange(3000.0), scalar=True)
    i, j = rng.integers(3000, size=(2, 9000))
    term = problem.add(np.subtract, x[i], x[j])
    monkeypatch.setattr("hatvee.sparse.analysis.BYTES_PER_PAIR", 10**15)
    assert problem.cost() == np.sum((i - j) ** 2.0)
    linearization = problem.linearize()
    assert np.array_equal(linearization.rows(term).r[:, 0], i - j)
    with pytest.raises(hv.LimitError):
        linearization.solve(np.zeros(3000))
