"""The smoother against batch solves of the same rows, and in the situations that stop other smoothers."""

import copy
import gc
import pickle
import pickletools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hatvee as hv
from hatvee import SE2, SE23, SO2, SO3, compiling

SIGMA = np.array([0.05, 0.05, 0.02])


def edge(a, b, z):
    return a.between(b) - z


def sighting(pose, point, z):
    return pose.inverse().apply(point) - z


def difference(a, b, z):
    return b - a - z


def distance(point, beacon, z):
    return np.linalg.norm(point - beacon) - z


class Both:
    """A smoother, and a problem that is given the same rows."""

    def __init__(self, lag=None):
        self.smoother = hv.Smoother(lag)
        self.problem = hv.Problem()
        self.twin = {}

    def variable(self, guess, time=None):
        x = self.smoother.variable(guess, time=time)
        self.twin[x] = self.problem.variable(guess)
        return x

    def fix(self, x, coordinates=None):
        self.smoother.fix(x, coordinates)
        self.problem.fix(self.twin[x], coordinates)

    def add(self, residual, *args, **noise):
        self.problem.add(residual, *[self.twin[x] if isinstance(x, hv.Variable) else x for x in args], **noise)
        return self.smoother.add(residual, *args, **noise)

    def start(self):
        return {twin: self.smoother[x] for x, twin in self.twin.items() if x in self.smoother}


def laps(rng, count, lap=40, unit=1.0, loss=None):
    """Circles, where each pose after the first lap meets that of one lap before. Yields after each update."""
    scale = np.array([unit, unit, 1.0])
    both = Both()
    forward = SE2.exp(scale * [1, 0, 2 * np.pi / lap])
    poses = [both.variable(SE2.identity())]
    both.fix(poses[0])
    for k in range(1, count):
        z = forward + rng.normal(0, SIGMA * scale)
        poses.append(both.variable(both.smoother[poses[-1]] @ z))
        both.add(edge, poses[-2], poses[-1], z, sigma=SIGMA * scale)
        if k >= lap:
            both.add(
                edge, poses[k - lap], poses[k], SE2.exp(rng.normal(0, SIGMA * scale)), sigma=SIGMA * scale, loss=loss
            )
        yield both, poses, both.smoother.update()


@pytest.mark.parametrize(("unit", "loss"), [(1.0, None), (1e3, None), (1e-3, None), (1.0, hv.Cauchy(1.0))])
def test_one_update_reaches_the_batch_optimum(rng, unit, loss):
    for both, poses, report in laps(rng, 160, unit=unit, loss=loss):
        assert report.converged
        if len(poses) in (41, 42, 90, 160):
            batch = both.problem.solve(both.start())
            assert batch.history[0] < 1.001 * batch.cost
            assert report.cost == pytest.approx(batch.cost, rel=2e-3)
    solution = both.smoother.solve()
    assert solution.converged and solution.cost == pytest.approx(batch.cost, rel=1e-6)
    assert_array_equal(solution[poses[-1]].params, both.smoother[poses[-1]].params)


def test_covariances_and_chi2_are_the_batch_ones(rng):
    *_, (both, poses, _) = laps(rng, 100)
    smoother, a, b = both.smoother, poses[17], poses[99]
    batch = both.problem.solve(both.start())
    joint = batch.joint(both.twin[a], both.twin[b])
    assert_allclose(smoother.joint(a, b), joint, atol=0.03 * joint.max())
    solution = smoother.solve()
    assert_allclose(smoother.joint(a, b), joint, atol=1e-3 * joint.max())
    assert_allclose(solution.joint(a, b), smoother.joint(a, b), atol=1e-9)
    everything = hv.Variable.stack(poses)
    assert_allclose(smoother.covariance(everything), solution.covariance(everything), atol=1e-9)
    assert_array_equal(smoother.covariance(poses[0]), 0)
    assert_array_equal(smoother.gaussian(b).cov, smoother.covariance(b))

    z = smoother[a].between(smoother[b]) + [0.3, -0.2, 0.1]
    e, blocks = hv.value_and_jacobian(edge, (0, 1))(smoother[a], smoother[b], z)
    J = np.hstack(blocks)
    expected = e @ np.linalg.solve(J @ joint @ J.T + np.diag(SIGMA**2), e)
    assert smoother.chi2(edge, a, b, z, sigma=SIGMA) == pytest.approx(expected, rel=1e-3)
    assert_allclose(smoother.chi2(edge, a, b, SE2.stack([z, z]), sigma=SIGMA), [expected] * 2, rtol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_edits_on_linear_rows_is_exact(seed):
    """Marginalising loses nothing of a linear problem, wherever in the tree the variable is."""
    rng = np.random.default_rng(seed)
    both = Both(lag=12 if seed % 2 else None)
    smoother = both.smoother
    alive = [both.variable(rng.normal(size=2))]
    both.add(np.subtract, alive[0], rng.normal(size=2))
    for t in range(120):
        x = both.variable(rng.normal(size=2), time=t if rng.random() < 0.8 else None)
        for other in rng.choice(len(alive), rng.integers(1, 4)):
            both.add(difference, alive[other], x, rng.normal(size=2), sigma=rng.uniform(0.5, 2))
        if t % 17 == 3:
            both.fix(x, [1] if t % 2 else None)
        if t % 5 == 0:
            false = smoother.add(difference, alive[rng.integers(len(alive))], x, rng.normal(size=2))
            if seed % 2 == 0:
                smoother.update()
            smoother.remove(false)
        alive.append(x)
        if rng.random() < 0.3:
            smoother.marginalize(alive.pop(rng.integers(1, len(alive))))
        report = smoother.update()
        alive = [x for x in alive if x in smoother]
        if t % 40 == 39:
            batch = both.problem.solve()
            ours, theirs = hv.Variable.stack(alive), hv.Variable.stack([both.twin[x] for x in alive])
            assert_allclose(smoother[ours], batch[theirs], atol=1e-9)
            assert_allclose(smoother.joint(ours[1:], ours[:-1]), batch.joint(theirs[1:], theirs[:-1]), atol=1e-9)
            assert report.cost == pytest.approx(batch.cost)
    solution = smoother.solve()
    assert solution.converged and solution.cost == pytest.approx(batch.cost)
    assert_allclose(solution.covariance(ours), batch.covariance(theirs), atol=1e-9)


def test_batches_of_variables_rows_and_times():
    smoother = hv.Smoother(lag=2.5)
    x = smoother.variable(np.zeros((6, 2)), name="x", time=np.arange(6))
    smoother.fix(x[0])
    chain = smoother.add(difference, x[:-1], x[1:], [1.0, 2.0])
    assert_array_equal(smoother.weights(chain), np.ones(5))
    left = smoother.update().marginalized
    assert_allclose(left[x[:3]], [[0, 0], [1, 2], [2, 4]], atol=1e-12)
    assert [part.shape for part in left] == [(3,)] and x[3] not in left
    assert_allclose(smoother[x[3:]][:, 0], [3, 4, 5])
    solution = smoother.solve()
    assert_allclose(solution.covariance(x[5]), 5 * np.eye(2))
    assert solution.determined(x).tolist() == [False] * 3 + [True] * 3
    with pytest.raises(hv.InputError, match=r"'x\[2\]', of time 2.0, expired at time 5.0"):
        smoother[x[2:]]
    with pytest.raises(hv.InputError, match="marginalized"):
        smoother.remove(chain)


def test_a_poor_guess_leaves_no_trace_in_the_covariance():
    both = Both()
    pose, point = both.variable(SE2.identity()), both.variable(np.zeros(2))
    both.add(lambda x: x.log(), pose, sigma=0.1)
    both.add(sighting, pose, point, np.array([20.0, 0.0]), sigma=0.1)
    both.smoother.update()
    assert_allclose(both.smoother.covariance(point), both.problem.solve().covariance(both.twin[point]), atol=1e-9)


@pytest.mark.parametrize(("residual", "start", "best"), [(np.arctan, 3.0, 0.0), (np.log, 50.0, 1.0)])
def test_a_step_that_overshoots_is_damped(residual, start, best):
    smoother = hv.Smoother()
    x = smoother.variable(start)
    smoother.add(residual, x)
    assert smoother.update().converged
    assert smoother[x] == pytest.approx(best, abs=1e-6)


def test_repeated_rows_follow_what_their_function_captures():
    smoother = hv.Smoother()
    target = np.zeros(2)
    points = []
    for k in range(2, 6):
        target[:] = k, -k
        points.append(smoother.variable(np.zeros(2)))
        smoother.add(lambda x: x - target, points[-1], loss=hv.Huber(100.0 + k))
    namespace = {}
    exec("def shifted(x): return x - OFFSET", namespace)
    for namespace["OFFSET"] in 6.0, 7.0, 7.0:
        points.append(smoother.variable(np.zeros(2)))
        smoother.add(namespace["shifted"], points[-1])
    smoother.update()
    assert_allclose(smoother[hv.Variable.stack(points)][:, 0], [2, 3, 4, 5, 6, 7, 7])


def test_residuals_that_do_not_compile_whole(rng):
    smoother = hv.Smoother(lag=1)
    for t in range(3):
        ramp = (t + 1.0) * np.arange(10)
        x = smoother.variable([1.5], time=t)
        smoother.add(lambda x, ramp=ramp: hv.lookup(ramp, x) - 6.0, x)
        smoother.update()
        assert_allclose(smoother[x], [6 / (t + 1)])
    group = hv.SO(7)
    goal = group.exp(0.2 * rng.normal(size=group.dof))
    R = smoother.variable(group.identity())
    smoother.add(lambda R, goal: R - goal, R, goal)
    assert smoother.update().converged and smoother[R].approx_equal(goal, 1e-6)
    assert pickle.loads(pickle.dumps(smoother)).update().converged


def test_bad_input_is_refused_at_once():
    smoother = hv.Smoother()
    a, b = smoother.variable(np.zeros(2)), smoother.variable(np.zeros(2))
    smoother.add(difference, a, b, np.ones(2))
    refused = {
        "has nan in its data": lambda: smoother.add(difference, a, b, np.array([1.0, np.nan])),
        "must be positive": lambda: smoother.add(difference, a, b, np.ones(2), sigma=-1.0),
        "positive definite": lambda: smoother.add(difference, a, b, np.ones(2), covariance=-np.eye(2)),
        "only one": lambda: smoother.add(difference, a, b, np.ones(2), sigma=1.0, covariance=np.eye(2)),
        "Graduated": lambda: smoother.add(difference, a, b, np.ones(2), loss=hv.Graduated()),
        "not a variable of this": lambda: smoother.add(difference, a, hv.Problem().variable([0.0, 0.0]), np.ones(2)),
        "must be finite": lambda: smoother.variable(np.array([np.inf])),
        "the time of": lambda: smoother.variable(0.0, time=np.nan),
        "no bounds": lambda: smoother.variable(0.0, lower=0.0),
        "no constraints": lambda: smoother.constrain(np.sum, a, equal=0),
        "the lag is": lambda: hv.Smoother(-1),
    }
    for message, call in refused.items():
        with pytest.raises(hv.InputError, match=message):
            call()
    assert repr(smoother) == "<smoother of 2 variables and 1 rows>"


# The situations that users of other smoothers report


def test_an_undetermined_variable_is_held_and_only_its_covariance_raises(rng):
    *_, (both, poses, _) = laps(rng, 50)
    smoother = both.smoother
    before = smoother.covariance(poses[-1])
    point, lonely = smoother.variable(np.array([3.0, 4.0]), name="point"), smoother.variable(7.0, name="lonely")
    smoother.add(lambda pose, point: distance(point, pose.translation, 5.0), poses[-1], point)
    assert smoother.update().converged
    assert smoother[lonely] == 7 and distance(smoother[point], smoother[poses[-1]].translation, 5) == pytest.approx(
        0, abs=0.1
    )
    assert_allclose(smoother.covariance(poses[-1]), before, atol=0.05 * before.max())
    for x in point, lonely:
        with pytest.raises(hv.SingularError, match=f"no covariance for {x.name}"):
            smoother.covariance(x)
    smoother.add(np.subtract, point, smoother[point])
    smoother.update()
    assert np.isfinite(smoother.covariance(point)).all()


@pytest.mark.parametrize("lag", [None, 3])
def test_a_map_that_nothing_holds_stays_put(lag):
    smoother = hv.Smoother(lag)
    poses = [smoother.variable(SE2.identity(), time=0)]
    forward = SE2.exp([1, 0, 0.1])
    for t in range(1, 60):
        poses.append(smoother.variable(smoother[poses[-1]], time=t))
        smoother.add(edge, poses[-2], poses[-1], forward, sigma=SIGMA)
        smoother.update()
    assert smoother[poses[-1]].approx_equal(SE2.exp(59 * forward.log()), 1e-4)
    with pytest.raises(hv.SingularError):
        smoother.covariance(poses[-1])
    assert smoother.chi2(edge, poses[-2], poses[-1], forward + [0, 0, 0.02], sigma=SIGMA) == pytest.approx(
        0.5, rel=0.01
    )


@pytest.mark.parametrize(("z", "what"), [(-1.0, "residual"), (0.0, "Jacobian")])
def test_an_update_that_fails_changes_nothing(rng, z, what):
    *_, (both, poses, report) = laps(rng, 60)
    smoother, everything = both.smoother, hv.Variable.stack(poses)
    before = copy.deepcopy(smoother)
    x = smoother.variable(z)
    bad = smoother.add(lambda pose, x: np.sqrt(x) + pose.translation[0], poses[5], x, name="root")
    smoother.add(np.subtract, x, 2.0)
    for _ in range(2):
        with pytest.raises(hv.InputError, match=f"the {what} of the term 'root'"):
            smoother.update()
        assert smoother[everything].approx_equal(before[everything], 1e-12).all()
        assert_allclose(smoother.covariance(poses[-1]), before.covariance(poses[-1]), rtol=1e-6)
    smoother.remove(bad)
    assert smoother.update().cost == pytest.approx(report.cost, rel=1e-3)
    assert smoother[x] == pytest.approx(2)


@pytest.mark.parametrize("knows_it_stands", [True, False])
def test_half_an_hour_of_an_imu_at_rest(rng, knows_it_stands):
    gravity = np.array([0, 0, -9.81])
    times = np.arange(18001) / 10
    gyro, accel = rng.normal(0, 5e-4, (18001, 3)), rng.normal(-gravity, 6e-3, (18001, 3))
    pre = hv.preintegrate(times, gyro=gyro, accel=accel, at=times[::10], gyro_density=1.6e-4, accel_density=2e-3)
    smoother = hv.Smoother(lag=5)
    x, bias = smoother.variable(SE23.identity(), time=0), smoother.variable(np.zeros(6))
    smoother.prior(x, hv.Gaussian(SE23.identity(), 1e-4))
    smoother.add(np.subtract, bias, np.zeros(6), sigma=1e-5)
    for k in range(len(pre)):
        last, interval = x, pre[k]
        x = smoother.variable(interval.predict(smoother[last], gravity), time=k + 1)
        smoother.add(hv.imu_error, last, x, bias, interval, gravity, covariance=interval.cov)
        if knows_it_stands:
            smoother.add(lambda x: x.velocity, x, sigma=0.01)
        assert smoother.update().converged
    belief = smoother.gaussian(x)
    assert np.linalg.eigvalsh(belief.cov[:3, :3]).min() > 0
    assert belief.mahalanobis(SE23.identity()) < 6
    assert (belief.cov[0, 0] < 1) == knows_it_stands


def test_marginalising_a_variable_with_only_a_prior_or_no_rows():
    smoother = hv.Smoother()
    held, bare, other = (smoother.variable(1.0, name=name) for name in ("held", "bare", "other"))
    smoother.add(np.subtract, held, [[2.0], [4.0]])
    smoother.add(np.subtract, other, 5.0)
    smoother.marginalize(hv.Variable.stack([held, bare]))
    report = smoother.update()
    assert dict(report.marginalized) == pytest.approx({held: 3.0, bare: 1.0}) and report.cost == pytest.approx(2)
    assert smoother[other] == pytest.approx(5) and not smoother.update().marginalized
    with pytest.raises(hv.InputError, match="'held' was marginalized"):
        smoother.covariance(held)


def test_removing_the_last_rows_of_a_variable_as_it_expires():
    smoother = hv.Smoother(lag=1)
    old, kept = smoother.variable(np.zeros(2), time=0), smoother.variable(np.zeros(2))
    smoother.add(np.subtract, kept, np.ones(2))
    terms = smoother.add(difference, old, kept, np.ones(2)), smoother.add(np.subtract, old, np.full(2, 9.0))
    smoother.update()
    smoother.variable(0.0, time=5)
    for term in terms:
        smoother.remove(term)
    assert list(smoother.update().marginalized) == [old]
    assert_allclose(smoother[kept], 1)
    assert_allclose(smoother.covariance(kept), np.eye(2))


def test_a_late_measurement_and_a_long_gap():
    smoother = hv.Smoother(lag=2)
    first = smoother.variable(np.zeros(2), name="first", time=0)
    smoother.add(np.subtract, first, np.zeros(2))
    smoother.update()
    late = smoother.variable(np.zeros(2), time=100)
    smoother.add(difference, first, late, np.ones(2))
    assert list(smoother.update().marginalized) == [first]
    with pytest.raises(hv.InputError, match=r"'first', of time 0.0, expired at time 100.0 under the lag 2.0"):
        smoother.add(difference, first, late, np.ones(2))
    stale = smoother.variable(np.zeros(2), time=50)
    smoother.add(difference, stale, late, np.ones(2))
    smoother.add(np.subtract, stale, np.zeros(2))
    assert list(smoother.update().marginalized) == [stale]
    assert_allclose(smoother.covariance(late), np.eye(2))


def test_memory_stays_flat_with_a_lag(rng):
    """Each state is tied only to one lasting variable, so priors would pile up if they were not merged."""
    smoother = hv.Smoother(lag=5)
    lasting = smoother.variable(np.zeros(2))
    sizes = []
    tracemalloc.start()
    try:
        for t in range(3000):
            x = smoother.variable(np.zeros(2), time=t)
            smoother.add(difference, lasting, x, rng.normal(size=2))
            smoother.add(np.subtract, x, rng.normal(size=2))
            if t % 10 == 0:  # a frame in which nothing was seen
                smoother.add(np.subtract, smoother.variable(np.zeros((0, 2)), time=t), np.zeros(2))
            smoother.update()
            if t in (999, 2999):
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] < sizes[0] + 30_000  # Python's own caches take some of that
    assert_allclose(smoother.covariance(lasting), np.eye(2) * 2 / 3000, atol=1e-12)


def test_a_deep_tree():
    smoother = hv.Smoother()
    x = smoother.variable(np.zeros((30_000, 2)))
    smoother.fix(x[0])
    smoother.add(difference, x[:-1], x[1:], np.ones(2))
    assert smoother.update().converged
    assert_allclose(smoother[x[-1]], 29_999)
    assert_allclose(smoother.covariance(x[::50])[:, 0, 0], np.arange(0, 30_000, 50), rtol=1e-4)


def test_taking_back_a_false_closure(rng):
    *_, (both, poses, report) = laps(rng, 100)
    smoother, wrong = both.smoother, SE2.from_xyangle([2, 1, 1])
    assert smoother.chi2(edge, poses[3], poses[98], wrong, sigma=SIGMA) > 100
    for loss in None, hv.Cauchy(1.0):
        false = smoother.add(edge, poses[3], poses[98], wrong, sigma=SIGMA, loss=loss)
        assert smoother.update().cost > report.cost + 5
        assert (smoother.weights(false) < 0.01) == (loss is not None)
        smoother.remove(false)
        assert smoother.update().cost == pytest.approx(report.cost, rel=1e-3)


def test_one_update_closes_a_large_loop():
    both = Both()
    poses = [both.variable(SE2.identity())]
    both.fix(poses[0])
    drifting = SE2.exp([1, 0, 0.7 * 2 * np.pi / 300])
    for _ in range(300):
        poses.append(both.variable(both.smoother[poses[-1]] @ drifting))
        both.add(edge, poses[-2], poses[-1], drifting, sigma=SIGMA)
        both.smoother.update()
    both.add(edge, poses[0], poses[-1], SE2.identity(), sigma=SIGMA)
    assert both.smoother.update().converged
    assert both.problem.cost(both.start()) < 1.001 * both.problem.solve().cost


def test_saving_and_resuming(rng):
    def drive(smoother, last, moves, start):
        for t, move in enumerate(moves, start):
            x = smoother.variable(smoother[last] @ move, time=t)
            smoother.add(lambda a, b, z: a.between(b) - z, last, x, move, sigma=SIGMA)
            smoother.add(sighting, x, point, np.array([0.0, 5.0]), sigma=0.3, loss=hv.Huber(2.0))
            smoother.update()
            last = x
        return last

    moves = SE2.exp(rng.normal([1, 0, 0.2], SIGMA, (30, 3)))
    smoother = hv.Smoother(lag=4)
    first, point = smoother.variable(SE2.identity(), time=0), smoother.variable(np.array([0.0, 5.0]))
    smoother.fix(first)
    last = drive(smoother, first, moves[:20], 1)
    pending = smoother.add(np.subtract, point, np.full(2, 99.0))

    stored = pickle.dumps((smoother, first, last, pending), protocol=2)
    names = {arg for code, arg, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert {name for name in names if not name.startswith(("numpy", "_codecs", "__builtin__"))} == {
        "hatvee.storage load"
    }
    resumed, its_first, its_last, its_pending = pickle.loads(stored)
    assert_array_equal(resumed[its_last].params, smoother[last].params)
    assert_allclose(resumed.covariance(its_last), smoother.covariance(last), rtol=1e-3)
    with pytest.raises(hv.InputError, match=r"expired at time 5\.0"):
        resumed[its_first]
    resumed.remove(its_pending)
    smoother.remove(pending)
    ends = [own[drive(own, last, moves[20:], 21)] for own in (smoother, resumed)]
    assert ends[0].approx_equal(ends[1], 0.01) and repr(resumed) == repr(smoother)


def test_nothing_compiles_once_each_function_has_been_met(rng, monkeypatch):
    def turn(a, b, z):
        return a.between(b) - z

    moves = list(SO3.random(400, rng))
    guesses = list(hv.integrate(SO3.identity(), SO3.stack(moves).log(), 1))
    noises = [{"sigma": 0.1}, {"covariance": 0.01 * np.eye(3)}, {"information": 100 * np.eye(3), "loss": hv.Huber(3.0)}]
    smoother = hv.Smoother(lag=300)
    poses = [smoother.variable(guesses[0], time=0)]
    smoother.fix(poses[0])
    loaded = []
    for t in range(1, 400):
        poses.append(smoother.variable(guesses[t], time=t))
        smoother.add(turn, poses[-2], poses[-1], moves[t - 1], **noises[t // 100 % 3])
        if t % 50 == 0:
            smoother.chi2(turn, poses[-40], poses[-2], moves[0], sigma=0.1)
            smoother.add(turn, poses[-40], poses[-1], moves[0], sigma=0.1)
        smoother.update()
        smoother.covariance(poses[-1])
        if t == 1:  # from here on, any machine code that is not yet in memory is compiled, and says so
            monkeypatch.setattr("hatvee.native.cache.read", lambda name: None)
            monkeypatch.setattr(compiling, "listeners", [lambda: loaded.append(True)])
    assert smoother.solve().converged
    assert not loaded


def test_a_window_of_four_is_honest_about_its_heading():
    from benchmarks.consistency import heading_nees

    assert 0.8 < heading_nees(runs=200, steps=30) < 1.25


def test_a_calibration_that_starts_far_off_is_renewed(rng):
    """The sensor's angle cannot be seen until the robot moves, long after its first estimate was taken."""

    def sensed(a, b, mount, z):
        return SO2.exp(mount).apply(b - a) - z

    both = Both(lag=3)
    mount, last = both.variable(np.zeros(1)), both.variable(np.zeros(2), time=0)
    both.fix(last)
    both.add(np.subtract, mount, np.zeros(1), sigma=3.0)
    place = np.zeros(2)
    for t in range(1, 60):
        move = rng.normal(size=2) * (t > 10)
        place = place + move
        x = both.variable(place, time=t)
        both.add(np.subtract, x, rng.normal(place, 0.01), sigma=0.01)
        both.add(sensed, last, x, mount, rng.normal(SO2.from_angle(1.5).apply(move), 0.01), sigma=0.01)
        assert both.smoother.update().converged
        last = x
    batch = both.problem.solve(both.start()).gaussian(both.twin[mount])
    assert batch.mahalanobis(both.smoother[mount]) < 0.5
    assert_allclose(both.smoother.covariance(mount), batch.cov, rtol=0.1)


def test_a_smoother_that_version_2_stored_resumes():
    """It had a lag of 2, and unit steps of sigma 0.1 along x from a fixed pose at time 0 to `last` at time 5."""
    smoother, last = pickle.loads(Path(__file__).with_name("version2.pickle").read_bytes())
    smoother.add(lambda x: x.translation[0] - 6.0, last, sigma=0.05**0.5)
    assert smoother.update().cost == pytest.approx(10)
    assert_allclose(smoother[last].translation, [5.5, 0], atol=1e-9)


def test_an_update_leaves_a_maximum():
    smoother = hv.Smoother()
    x, unused = smoother.variable(np.zeros((3, 1))), smoother.variable(7.0)
    smoother.add(lambda x, y: x * x - y, x, [[1.0], [-1.0], [4.0]])
    assert smoother.update().cost == pytest.approx(1, abs=0.01)
    solution = smoother.solve()
    assert solution.converged and solution.cost == pytest.approx(1)
    assert_allclose(abs(solution[x][:, 0]), [1, 0, 2], atol=1e-3)
    assert smoother[unused] == 7


def test_a_step_that_fails_hugely_is_not_taken_for_convergence():
    """Near x = 0 the second row has a residual and no slope, so Gauss-Newton leaps. The third is very flat."""
    smoother = hv.Smoother()
    x = smoother.variable(np.zeros((4, 1)))
    smoother.add(lambda x, y: x * x - y, x, [[1.0], [-1.0], [0.0], [4.0]])
    assert smoother.update().cost == pytest.approx(1, abs=0.01)
    solution = smoother.solve()
    assert solution.cost == pytest.approx(1)
    assert_allclose(abs(solution[x][:, 0]), [1, 0, 0, 2], atol=0.03)


@pytest.mark.parametrize("angle", [0.0, 0.7])
def test_a_beacon_that_starts_on_a_straight_path_leaves_it(angle):
    path = SO2.from_angle(angle).apply(np.arange(5.0)[:, None] * [1, 0])
    ranges = np.linalg.norm(path - SO2.from_angle(angle).apply([7.0, 3.0]), axis=1, keepdims=True)
    smoother = hv.Smoother()
    beacon = smoother.variable(2 * path[-1])
    smoother.add(distance, beacon, path, ranges, sigma=0.01)
    nothing = smoother.add(distance, beacon, path[:0], ranges[:0])
    solution = smoother.solve()
    assert solution.converged and solution.cost < 1e-9
    assert solution.residuals(nothing).shape == (0, 1) and solution.weights(nothing).shape == (0,)
    assert np.isfinite(solution.covariance(beacon)).all()
