import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.stats import chi2

import hatvee as hv
from hatvee import SE23, SO3, formats

NOISE = {"gyro_density": 1.7e-4, "accel_density": 2e-3}
GRAVITY = np.array([0, 0, -9.81])
BIAS = np.array([-0.002, 0.021, 0.076, -0.013, 0.103, 0.093])


@pytest.fixture
def log(rng):
    times = np.cumsum(rng.uniform(0.005, 0.05, 120))
    return times, rng.normal(size=(120, 3)) + [1, 0, 2], 3 * rng.normal(size=(120, 3)) + [0, 0, 9]


def strapdown(X, times, gyro, accel, start, end, gravity=(0, 0, 0)):
    """The exact solution of R' = R ω^, v' = R a + g, p' = v, which is linear in the state's matrix."""
    M = X.as_matrix()
    for dt, w, a in zip(np.diff(np.clip(times, start, end)), gyro, accel, strict=False):
        body, world = np.zeros((2, 5, 5))
        body[:3, :3], body[:3, 3], body[3, 4] = SO3.hat(w), a, 1
        world[:3, 3], world[3, 4] = gravity, -1
        M = expm(world * dt) @ M @ expm(body * dt) if dt else M
    return M


@pytest.mark.parametrize("keys", ["whole", "samples", "between", "dense", "pairs", "short"])
def test_increments_and_prediction_are_exact(log, keys, rng):
    times, gyro, accel = log
    at = {
        "whole": times[[0, -1]],
        "samples": times,
        "between": np.sort(rng.uniform(times[3], times[-5], 9)),
        "dense": np.linspace(times[0], times[9], 60),
        "pairs": times[[0, 2, 3, 12, 17]],
        "short": times[np.cumsum([0] + [1, 9, 2, 6, 3] * 5)],
    }[keys]
    bias, X = rng.normal(size=(len(at) - 1, 6)), SE23.random(rng=rng)
    pre = hv.preintegrate(times, gyro=gyro, accel=accel, at=at, bias=bias, **NOISE)
    ends = [strapdown(X, times, gyro - b[:3], accel - b[3:], *at[k : k + 2], GRAVITY) for k, b in enumerate(bias)]
    assert_allclose(pre.predict(X, GRAVITY).as_matrix(), ends, atol=1e-11)
    assert_allclose(hv.imu_error(X, SE23.from_matrix(ends), bias, pre, GRAVITY), 0, atol=1e-11)
    assert (np.linalg.eigvalsh(pre.cov)[:, 0] > 0).all()  # also within a single sample
    assert (pre.cov == pre.cov.swapaxes(1, 2)).all()
    for k in 0, len(bias) - 1:  # an interval does not depend on its neighbours
        alone = hv.preintegrate(times, gyro=gyro, accel=accel, at=at[k : k + 2], bias=bias[k], **NOISE)
        assert_allclose(pre.select(k).cov, alone.cov[0], rtol=1e-9, atol=1e-20)
        assert_allclose(pre.select(k).bias_jacobian, alone.bias_jacobian[0], atol=1e-13)


@pytest.mark.parametrize("at", [[0, 3], [1, 2], [0, 1, 2, 3], [-1e-16, 0, 1.5, np.nextafter(3, 4)]])
def test_repeated_times_at_a_key_and_keys_a_digit_outside(at, rng):
    times = np.array([0, 0, 0.5, 1, 1, 1, 1, 1, 1, 1.25, 1.5, 1.75, 1.875, 2, 2, 3, 3, 3, 3, 3, 3])
    gyro, accel = rng.normal(size=(2, len(times), 3))
    pre = hv.preintegrate(times, gyro=gyro, accel=accel, at=at, **NOISE)
    ends = [strapdown(SE23.identity(), times, gyro, accel, *at[k : k + 2]) for k in range(len(at) - 1)]
    assert_allclose(pre.delta.as_matrix(), ends, atol=1e-13)
    assert pre.dt.tolist() == np.diff(at).tolist()


def test_the_bias_jacobian(log):
    times, gyro, accel = log

    def run(bias):
        return hv.preintegrate(times, gyro=gyro, accel=accel, at=[0.1, 0.3, 0.31, 2.5], bias=bias, **NOISE)

    pre = run(BIAS)
    slopes = [((run(BIAS + h).delta - pre.delta) - (run(BIAS - h).delta - pre.delta)) / 2e-5 for h in 1e-5 * np.eye(6)]
    assert_allclose(pre.bias_jacobian, np.stack(slopes, -1), atol=1e-7)
    X, moved = SE23.identity(), BIAS + 1e-4
    assert abs(pre.predict(X, GRAVITY, moved) - run(moved).predict(X, GRAVITY)).max() < 1e-6


@pytest.mark.parametrize("samples", [1, 3, 40])
def test_the_covariance_passes_a_chi_square_test(log, samples, rng):
    """White noise, drawn 16 times as finely as the samples, in many runs laid end to end."""
    runs, fine = 1500, 16
    noise = {"gyro_density": np.array([1e-3, 2e-3, 3e-3]), "accel_density": np.array([3e-2, 1e-2, 2e-2])}
    times, gyro, accel = (column[: samples + 1] for column in log)
    pre = hv.preintegrate(times, gyro=gyro, accel=accel, **noise)

    dt = np.tile(np.repeat(np.diff(times) / fine, fine), runs)
    clock = np.append(0, np.cumsum(dt))
    clean = np.tile(np.repeat(np.hstack([gyro, accel])[:-1], fine, 0), (runs, 1))
    noisy = clean + rng.normal(size=clean.shape) * np.hstack(list(noise.values())) / np.sqrt(dt)[:, None]
    noisy = np.vstack([noisy, noisy[-1]])
    drawn = hv.preintegrate(clock, gyro=noisy[:, :3], accel=noisy[:, 3:], at=clock[:: samples * fine], **noise)

    white = np.linalg.solve(np.linalg.cholesky(pre.cov[0]), (drawn.delta - pre.delta).T)
    low, high = chi2.ppf([0.0005, 0.9995], 9 * runs)
    assert low < np.sum(white**2) < high
    assert_allclose(white @ white.T / runs, np.eye(9), atol=5 * np.sqrt(2 / runs))


def gtsam_run(gtsam, log, first, last, split=1):
    params = gtsam.PreintegrationParams.MakeSharedU(9.81)
    params.setGyroscopeCovariance(np.eye(3) * NOISE["gyro_density"] ** 2)
    params.setAccelerometerCovariance(np.eye(3) * NOISE["accel_density"] ** 2)
    params.setIntegrationCovariance(np.zeros((3, 3)))
    run = gtsam.PreintegratedImuMeasurementsManifold(params, gtsam.imuBias.ConstantBias(BIAS[3:], BIAS[:3]))
    for k in np.repeat(np.arange(first, last), split):
        run.integrateMeasurement(log.accel[k], log.gyro[k], (log.times[k + 1] - log.times[k]) / split)
    return run


def test_gtsam_agrees_on_euroc_up_to_its_discretisation(data):
    """GTSAM holds the rotation during a sample. That is an error of first order, so it fades as samples are split."""
    gtsam = pytest.importorskip("gtsam")
    log = hv.ImuLog.read(data / "imu/euroc_V102_imu0.csv")
    pre = hv.preintegrate(log.times, gyro=log.gyro, accel=log.accel, at=log.times[::100], bias=BIAS, **NOISE)
    order = [3, 4, 5, 0, 1, 2, 6, 7, 8]
    for split, step in (1, 1), (50, 10):
        for k in range(0, len(pre.dt), step):
            ours, theirs = pre.select(k), gtsam_run(gtsam, log, 100 * k, 100 * k + 100, split)
            assert_allclose(ours.delta.rotation.as_matrix(), theirs.deltaRij().matrix(), atol=1e-11)
            assert_allclose(ours.delta.velocity, theirs.deltaVij(), atol=2e-2 / split)
            assert_allclose(ours.delta.translation, theirs.deltaPij(), atol=5e-3 / split)
            sigma = np.sqrt(np.diag(ours.cov))
            gap = (theirs.preintMeasCov()[order][:, order] - ours.cov) / np.outer(sigma, sigma)
            assert abs(gap).max() < 1e-2 / split


def test_a_log_is_read_in_order_with_exact_stamps(tmp_path, rng):
    stamps, samples = 1403715523912143104 + 5_000_001 * np.array([0, 2, 1]), rng.normal(size=(3, 6))
    formats.write_imu(tmp_path / "imu.csv", formats.ImuFile(stamps, samples[:, :3], samples[:, 3:]))
    log = hv.ImuLog.read(tmp_path / "imu.csv")
    assert log.stamps.tolist() == sorted(stamps)
    assert log.times[0] == 1403715523.912143104
    assert (np.hstack([log.gyro, log.accel]) == samples[[0, 2, 1]]).all()


@pytest.mark.parametrize("m", [3, 6, 9])  # as long as gravity, a bias and an error
def test_imu_error_in_a_problem_finds_the_bias(log, m, rng):
    times, gyro, accel = log
    at = np.linspace(times[0], times[-1], m + 1)
    truth = [SE23.random(rng=rng)]
    for k in range(m):
        truth.append(SE23.from_matrix(strapdown(truth[-1], times, gyro, accel, at[k], at[k + 1], GRAVITY)))
    truth, small = SE23.stack(truth), BIAS / 100
    pre = hv.preintegrate(times, gyro=gyro + small[:3], accel=accel + small[3:], at=at, **NOISE)

    problem = hv.Problem()
    X, biases = problem.variable(truth), problem.variable(np.zeros((m, 6)))
    problem.fix(X)
    problem.add(hv.imu_error, X[:-1], X[1:], biases, pre, GRAVITY, covariance=pre.cov)
    assert_allclose(problem.solve()[biases], np.tile(small, (m, 1)), atol=5e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": [0, 2, 1]}, "times goes from 2.0 to 1.0 at index 2"),
        ({"times": 1403715523912143104 + np.arange(3)}, "must count seconds"),
        ({"times": [0, np.nan, 2]}, "times has nan at index 1"),
        ({"times": [0, 1e10, 2]}, "must count seconds"),
        ({"times": [-np.inf, 1, 2]}, "times has -inf at index 0"),
        ({"times": []}, r"times has shape \(0,\)"),
        ({"gyro_density": np.inf}, "gyro_density has inf"),
        ({"accel_density": -0.5}, "must not be negative"),
        ({"at": [0, 3]}, "the time 3.0 at index 1; it must be from 0.0 to 2.0"),
        ({"at": [1, 1]}, "it must increase"),
        ({"at": [1]}, "at least the two ends"),
        ({"gyro": np.zeros((2, 3))}, r"gyro has shape \(2, 3\); it must have shape \(3, 3\)"),
        ({"accel": np.diag([0, np.inf, 0])}, r"accel has inf at index \(1, 1\)"),
        ({"bias": np.zeros(3)}, r"bias has shape \(3,\)"),
        ({"gyro_density": -1}, "must not be negative"),
    ],
)
def test_preintegrate_refuses(change, message):
    good = {"times": [0, 1, 2], "gyro": np.zeros((3, 3)), "accel": np.zeros((3, 3)), **NOISE}
    with pytest.raises(hv.InputError, match=message):
        hv.preintegrate(**good | change)


def test_gravity_must_be_a_vector(log):
    pre = hv.preintegrate(log[0], gyro=log[1], accel=log[2], **NOISE)
    for gravity in 9.81, [9.81]:
        with pytest.raises(hv.InputError, match="gravity.* has shape"):
            pre.predict(SE23.identity(), gravity)


def test_predict_names_a_wrong_state_or_bias(log):
    pre = hv.preintegrate(log[0], gyro=log[1], accel=log[2], **NOISE)
    with pytest.raises(hv.InputError, match="the state is SE3"):
        pre.predict(hv.SE3.identity(), GRAVITY)
    with pytest.raises(hv.InputError, match=r"the bias \(3,\)"):
        pre.predict(SE23.identity(), GRAVITY, np.zeros(3))
    with pytest.raises(hv.InputError, match="broadcast"):
        pre.predict(SE23.identity(2), GRAVITY, np.zeros((3, 6)))


def test_a_bias_may_be_in_rn_but_not_in_a_product(rng):
    gyro, accel = rng.normal(size=(2, 3, 3))
    pre = hv.preintegrate([0, 1, 2], gyro=gyro, accel=accel, bias=hv.Rn(6).exp(BIAS), **NOISE)
    X, Y = SE23.random(2, rng=rng)
    assert_allclose(pre.bias, [BIAS])
    assert_allclose(hv.imu_error(X, Y, hv.Rn(6).exp(-BIAS), pre, GRAVITY), hv.imu_error(X, Y, -BIAS, pre, GRAVITY))
    with pytest.raises(hv.InputError, match="the gyroscope's first"):
        hv.imu_error(X, Y, hv.Product(accel=hv.Rn(3), gyro=hv.Rn(3)).identity(), pre, GRAVITY)


def test_len_and_indexing_act_on_the_intervals(log):
    times, gyro, accel = log
    pre = hv.preintegrate(times, gyro=gyro, accel=accel, at=times[::10], **NOISE)
    assert len(pre) == 11 and len(pre[3:9]) == 6 and pre[-1].dt == pre.dt[-1]
    assert_allclose(
        pre[3:9].predict(SE23.identity(), GRAVITY).params, pre.predict(SE23.identity(), GRAVITY)[3:9].params
    )
    delta, dt, cov, bias, bias_jacobian = pre._replace(cov=2 * pre.cov)
    assert delta is pre.delta and (cov == 2 * pre.cov).all()
    with pytest.raises(TypeError, match="single"):
        len(pre[0])
