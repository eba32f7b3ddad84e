"""Levenberg-Marquardt on hard problems, and what it says when it stops."""

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3
from hatvee.solver import stopping, trust_region


def between(a, b, z):
    return (a.inverse() @ b) - z


def solve(residual, start, **options):
    problem = hv.Problem()
    x = problem.variable(start)
    problem.add(residual, x)
    solution = problem.solve(**options)
    return solution, solution[x]


def loop(rng, n=60, noise=0.02, sigma=1.0, origin=(0, 0, 0), fix=True):
    """A noisy ring of poses with chords."""
    truth = SE3.exp(np.arange(n)[:, None] * [1, 0, 0.05, 0, 0, 2 * np.pi / n])
    i = np.r_[np.arange(n), np.arange(0, n, 3)]
    j = (i + np.where(np.arange(len(i)) < n, 1, 7)) % n
    Z = truth[i].between(truth[j]) + rng.normal(0, noise, (len(i), 6))
    problem = hv.Problem()
    start = SE3.from_parts(translation=origin) @ (truth + rng.normal(0, 0.1, (n, 6)))
    poses = problem.variable(start, name="poses")
    problem.add(between, poses[i], poses[j], Z, sigma=sigma)
    if fix:
        problem.fix(poses[0])
    return problem, poses


def rosenbrock(x):
    return np.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def powell(x):
    return np.stack([x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, (x[0] - x[3]) ** 2])


def brown_dennis(x):
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def jennrich_sampson(x):
    i = np.arange(1, 11)
    return 2 + 2 * i - np.exp(i * x[0]) - np.exp(i * x[1])


def brown_badly_scaled(x):
    return np.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@pytest.mark.parametrize(
    ("residual", "start", "minimum"),  # from Moré, Garbow and Hillstrom's collection
    [
        (rosenbrock, [-1.2, 1], 0),
        (powell, [3, -1, 0, 1], 0),
        (brown_badly_scaled, [1, 1], 0),
        (brown_dennis, [25, 5, -5, -1], 85822.2),
        (jennrich_sampson, [0.3, 0.4], 124.362),
    ],
)
def test_classic_hard_problems(residual, start, minimum):
    solution, _ = solve(residual, start)
    assert solution.cost == pytest.approx(minimum, rel=1e-5, abs=1e-18)
    assert solution.converged, solution.reason
    assert np.all(np.diff(solution.history) < 0) and len(solution.history) == solution.iterations + 1


def test_stopping_depends_on_neither_the_scale_of_the_cost_nor_the_origin():
    reference = loop(np.random.default_rng(1))[0].solve(tolerance=0)
    assert reference.converged and "rounding error" in reference.reason
    for sigma, origin in [(1e3, (0, 0, 0)), (1e-5, (0, 0, 0)), (0.01, (4.5e5, 5.4e6, 100))]:
        solution = loop(np.random.default_rng(1), sigma=sigma, origin=origin)[0].solve()
        assert solution.converged and "tolerance 1e-08" in solution.reason
        assert solution.cost * sigma**2 == pytest.approx(reference.cost, rel=1e-7)


@pytest.mark.parametrize(("origin", "cost"), [((0, 0, 0), 1e-24), ((4.5e5, 5.4e6, 100), 1e-15)])
def test_zero_residual_converges(origin, cost, rng):
    solution = loop(rng, noise=0, origin=origin)[0].solve()
    assert solution.converged and solution.cost < cost and solution.iterations < 10


def test_rounding_inside_the_residual_is_no_stall():
    solution, x = solve(lambda x: (x + np.array([1e7, 3e7])) - np.array([1e7, 3e7]) - 0.1, 1.0)
    assert solution.converged and x == pytest.approx(0.1, abs=1e-8)


def test_a_start_at_the_optimum_stays_there(rng):
    problem, poses = loop(rng)
    first = problem.solve()
    again = problem.solve(initial=first)
    assert again.converged and again.iterations == 0
    assert np.array_equal(again[poses].params, first[poses].params)


def test_a_minimum_where_the_jacobian_loses_rank_is_no_stall():
    centres = np.array([[0.0, 0.0], [3.0, 0.0]])  # of two unit circles, which do not meet
    solution, x = solve(lambda x: np.linalg.norm(x - centres, axis=1) - 1, [1.0, 1.0])
    assert solution.converged
    np.testing.assert_allclose(x, [1.5, 0], atol=1e-6)


def test_a_tight_prior_far_from_the_origin_does_not_end_the_solve_early():
    problem = hv.Problem()
    far, x = problem.variable(5.4e6), problem.variable(3.0)
    problem.add(np.subtract, far, 5.4e6, sigma=1e-10)
    problem.add(lambda x: x * x - 2, x)
    assert problem.solve()[x] == pytest.approx(2**0.5, rel=1e-14)


@pytest.mark.parametrize(("tight", "converged"), [(1e-6, True), (1e-9, False)])
def test_a_direction_lost_beside_a_stiff_term_is_not_convergence(tight, converged):
    solution, x = solve(lambda x: np.stack([(x[0] - x[1]) / tight, x[0] - 5]), [0.0, 0.0])
    assert solution.converged == converged == np.allclose(x, 5)


@pytest.mark.parametrize("tight", [1e-8, 1e-9, 1e-10, 1e-12])
def test_a_stiff_term_that_curves_does_not_hide_the_rest(tight):
    problem = hv.Problem()
    start = hv.SE2.from_xyangle([[0, 0, 0], [1, 0, 0]])
    poses = problem.variable(start)
    problem.add(lambda a, b, z: a.between(b) - z, poses[0], poses[1], start[1], sigma=tight)
    problem.add(lambda X, z: X - z, poses, hv.SE2.from_xyangle([0.3, 0.2, 0.5]) @ start)
    solution = problem.solve()
    assert solution.cost > 0.1 and not solution.converged and "too soft" in solution.reason


@pytest.mark.parametrize("offset", [0, 1e3, 5e6])
def test_a_free_gauge_is_no_lost_direction(rng, offset):
    for n in [2, 3, 5] * 20 + [100]:
        truth = hv.SE2.from_xyangle([offset, offset, 1]) @ hv.SE2.random(n, rng=rng)
        i, j = np.arange(n), (np.arange(n) + 1) % n
        problem = hv.Problem()
        poses = problem.variable(truth)
        Z = truth[i].between(truth[j]) + rng.normal(0, 1e-3, (n, 3))
        problem.add(lambda a, b, z: (a.inverse() @ b) - z, poses[i], poses[j], Z, sigma=1e-3)
        assert problem.solve().converged


def test_a_square_that_overflows_is_named():
    with pytest.raises(hv.InputError, match="the squared residual of .* is not finite"):
        solve(lambda x: 1e160 * x, 1.0)


def test_a_stall_is_not_convergence():
    wrong_slope = hv.primitive(lambda x: x + 0, lambda x: -np.ones_like(x))
    for residual in (wrong_slope, lambda x: np.where(x < 1, 10.0, x)):
        solution, _ = solve(residual, 3.0)
        assert not solution.converged and "stalled" in solution.reason


def test_the_limit_and_the_callback_stop_a_solve(rng):
    problem, poses = loop(rng)
    short = problem.solve(max_iterations=2)
    assert (short.converged, short.iterations) == (False, 2) and "max_iterations=2" in short.reason
    seen = []
    stopped = problem.solve(callback=lambda so_far: seen.append(so_far) or so_far.iterations == 2)
    assert not stopped.converged and "callback" in stopped.reason
    assert [so_far.cost for so_far in seen] == short.history[1:].tolist()
    assert np.array_equal(stopped[poses].params, short[poses].params)


def test_what_is_not_finite_at_the_start_is_named():
    problem = hv.Problem()
    x = problem.variable([[1.0], [2.0], [0.0], [-1.0]])
    problem.add(np.sqrt, x[:2], name="fine")
    term = problem.add(np.sqrt, x[1:], name="roots")
    with pytest.raises(hv.InputError, match="residual of the term 'roots', row 2"):
        problem.solve()
    problem.remove(term)
    problem.add(np.sqrt, x[1:3], name="roots")
    with pytest.raises(hv.InputError, match="Jacobian of the term 'roots', row 1"):
        problem.solve()


def test_a_trial_step_that_is_not_finite_or_is_refused_is_only_rejected():
    def table(x):
        if np.any(x <= 0):
            raise hv.InputError("x is off the table")
        return np.log(x)

    for log in (np.log, hv.primitive(table, np.reciprocal)):
        solution, x = solve(log, 100.0)  # the first step lands at -360
        assert solution.converged and x == pytest.approx(1)
    with pytest.raises(hv.InputError, match="in the term 'table': x is off"):
        solve(log, -1.0)
    # The first step lands at 0 exactly, where the cost is lower and the slope is not finite.
    solution, x = solve(lambda x: np.stack([x, 1e-30 * np.sqrt(x)]), 4.0)
    assert 0 < x < 1e-9


@pytest.mark.parametrize("n", [12, 60])  # dense and sparse
def test_a_free_gauge_reaches_the_same_cost(n):
    held, free = (loop(np.random.default_rng(2), n, fix=fix)[0].solve() for fix in (True, False))
    assert free.converged and free.cost == pytest.approx(held.cost, rel=1e-8)


@pytest.mark.parametrize("n", [3, 50, 400])
def test_unobserved_directions_stay_as_they_started(n, rng):
    start, targets, normal = rng.normal(size=(n, 3)), rng.normal(size=(n, 3)), np.array([0.6, 0.8, 0])
    problem = hv.Problem()
    x, stray = problem.variable(start), problem.variable(SE2.exp([1, 2, 3]))
    problem.add(np.subtract, x, targets, information=np.outer(normal, normal))
    solution = problem.solve()
    assert solution.converged and solution[stray].approx_equal(SE2.exp([1, 2, 3]), 1e-14)
    np.testing.assert_allclose(solution[x], start + np.outer((targets - start) @ normal, normal), atol=1e-6)


def test_a_long_chain_is_bent_by_a_weak_pull_at_its_end():
    n = 20_000
    problem = hv.Problem()
    poses = problem.variable(SE2.exp(np.arange(n + 1)[:, None] * [1.0, 0, 0]))
    problem.add(between, poses[:-1], poses[1:], SE2.exp([1, 0, 0]))
    problem.add(lambda X: X.translation[1] - 1, poses[-1])
    problem.fix(poses[0])
    solution = problem.solve()
    assert solution.converged and solution.cost == pytest.approx(3 / n**3, rel=1e-3)  # a cantilever


def fit(model, start, t, y):
    problem = hv.Problem()
    b = problem.variable(start)
    problem.add(lambda b, sample: model(b, sample[0]) - sample[1], b, np.column_stack([t, y]))
    solution = problem.solve()
    return solution, solution[b]


def test_a_huge_cost_at_the_start_does_not_pass_for_rounding():
    t = np.linspace(0, 50, 30)
    solution, b = fit(lambda b, t: b[0] * np.exp(b[1] * t), [1.0, 1.0], t, 5 * np.exp(0.04 * t))
    assert solution.converged and b == pytest.approx([5, 0.04])
    solution, _ = solve(lambda x: np.append(x[:-1] + x.sum() - 11, np.prod(x) - 1), np.full(10, 50.0))  # Brown's
    assert solution.converged and solution.cost < 1e-20


@pytest.mark.parametrize(("degree", "origin"), [(1, 1.7e9), (2, 5.4e6), (2, 1e8), (3, 1e5), (4, 1e4)])
def test_a_polynomial_far_from_its_origin_is_fitted(degree, origin, rng):
    u = np.linspace(0, 1, 50)
    y = 2 + 3 * u**degree + rng.normal(0, 0.01, 50)
    problem = hv.Problem()
    powers = np.vander(origin + 100 * u, degree + 1)
    problem.add(lambda b, powers, y: powers @ b - y, problem.variable(np.zeros(degree + 1)), powers, y[:, None])
    solution = problem.solve()
    least = np.sum((np.polyval(np.polyfit(u, y, degree), u) - y) ** 2)
    assert solution.converged and solution.cost < 1.1 * least


def test_a_symmetric_start_does_not_end_on_a_saddle():
    t = np.linspace(0, 5, 50)
    y = 3 * np.exp(-0.3 * t) + 2 * np.exp(-4 * t)
    solution, _ = fit(lambda b, t: b[0] * np.exp(-b[1] * t) + b[2] * np.exp(-b[3] * t), np.ones(4), t, y)
    assert solution.converged and solution.cost < 1e-20


@pytest.mark.parametrize("n", [1, 100])  # dense and sparse
def test_factors_that_start_at_zero_move_and_unobserved_ones_stay(n, rng):
    for sign in 1, -1:
        problem = hv.Problem()
        x = problem.variable(np.zeros((n, 3)))
        problem.add(lambda x, z: x[0] * x[1] - z, x, sign * rng.uniform(1, 2, (n, 1)))
        solution = problem.solve()
        assert solution.converged and solution.cost < 1e-20 and not solution[x][:, 2].any()


@pytest.mark.parametrize("origin", [0.0, 5.4e6])
def test_a_range_that_starts_at_distance_zero_moves(origin):
    problem = hv.Problem()
    x = problem.variable(np.full(2, origin))
    problem.add(lambda x, beacon: np.linalg.norm(x - beacon) - 3, x, np.full(2, origin))
    assert problem.solve().cost < 1e-16


def test_a_rotation_that_starts_half_a_turn_off_moves(rng):
    points = np.vstack([np.diag([1.0, 2, 3]), -np.diag([1.0, 2, 3])])
    problem = hv.Problem()
    X = problem.variable(SE3.identity())
    problem.add(lambda X, p, q: X.apply(p) - q, X, points, points * [-1, -1, 1] + 50)
    solution = problem.solve()
    assert solution.converged and solution.cost < 1e-20


def test_a_variable_that_has_lost_its_effect_is_brought_back():
    t = np.arange(1.0, 11)
    solution, b = fit(lambda b, t: b[0] * (1 - np.exp(-b[1] * t)), [1.0, 5000.0], t, 200 * (1 - np.exp(-t / 2)))
    assert solution.converged and b == pytest.approx([200, 0.5])


@pytest.mark.parametrize("tight", [1e-3, 1e-4])
def test_a_narrow_curved_valley_is_followed(tight):
    solution, x = solve(lambda x: np.stack([(x[1] - x[0] ** 2) / tight, 1 - x[0]]), [0.0, 0.0])
    assert solution.converged and x == pytest.approx(1)


def test_a_loss_that_is_nearly_flat_at_the_start_is_descended(rng):
    problem = hv.Problem()
    x = problem.variable(1e5)
    problem.add(np.subtract, x, np.r_[rng.normal(0, 0.3, 20), 40, 70][:, None], loss=hv.GemanMcClure(1.0))
    solution = problem.solve()
    assert solution.converged and abs(solution[x]) < 0.2


def test_the_rounding_of_unix_times_is_no_stall(rng):
    def error(delay, sample):
        return np.sin((sample[0] + delay) - 1.7e9) - sample[1]

    for n in 10, 500, 50_000:
        t = rng.uniform(0, 10, n)
        problem = hv.Problem()
        delay = problem.variable(0.0)
        problem.add(error, delay, np.column_stack([1.7e9 + t, np.sin(t + 0.03)]))
        solution = problem.solve()
        assert solution.converged and solution[delay] == pytest.approx(0.03, abs=1e-6)


def test_a_solve_that_a_refusal_blocks_has_not_converged():
    def table(t):
        if np.any(t > 1.7e9 + 1):
            raise hv.InputError("t is off the table")
        return t - 1.7e9

    look_up = hv.primitive(table, np.ones_like)
    solution, _ = solve(lambda delay: look_up(1.7e9 + delay) - 2, 0.0)
    assert not solution.converged and "off the table" in solution.reason


def test_the_rules_serve_numbers_arrays_and_traced_values_alike(rng):
    def rules(row):
        damping, gained, promised, length, cost = (row[..., k] for k in range(5))
        error = stopping.rounding_error(cost, stopping.last_digit_costs(1e30, cost, length))
        answers = [
            trust_region.is_acceptable(gained, promised),
            trust_region.damping_after_success(damping, gained, promised, length),
            trust_region.damping_after_failure(damping),
            trust_region.damping_shift(damping, promised, cost, 2 * length),
            stopping.within_tolerance(promised, gained, cost, 0.5),
            stopping.within_rounding(promised, gained, error),
            stopping.is_exact_fit(cost, promised, 0.5),
        ]
        return np.stack([1.0 * answer for answer in answers], axis=-1)

    rows = rng.choice([0.0, 0.1, 0.6, 1.0], (200, 5))
    expected = np.array([rules(row) for row in rows])
    assert (expected.std(axis=0) > 0).all()
    np.testing.assert_allclose(rules(rows), expected)
    np.testing.assert_allclose(hv.jit(rules)(rows), expected)
