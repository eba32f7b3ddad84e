"""Integration, interpolation, splines and IMU preintegration, on simulated motion."""

from functools import partial

import gtsam
import numpy as np
import quaternion
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation, RotationSpline, Slerp

import hatvee as hv
from benchmarks.timing import Call, Table, compare
from hatvee import SE3, SO3

rng = np.random.default_rng(0)


def integration():
    def products(w):
        return np.multiply.accumulate(quaternion.from_rotation_vector(w * 0.01))

    for n in 10, 30, 100, 3000, 300_000:
        w = rng.standard_normal((n, 3))
        ours = Call(partial(hv.integrate, SO3.identity(), w, 0.01), lambda path: path[1:].as_matrix())
        peers = {"numpy-quaternion": Call(partial(products, w), quaternion.as_rotation_matrix)}
        yield compare(f"integrate SO3, {n:,} steps", ours, peers)

    def velocity(X, t):
        return np.array([np.sin(t), 0.5, 0.1])

    def rate(t, q):
        (x, y, z, w), (a, b, c) = q, velocity(None, t)
        return 0.5 * np.array(
            [w * a + y * c - z * b, w * b + z * a - x * c, w * c + x * b - y * a, -x * a - y * b - z * c]
        )

    for n in 10, 1000:
        run = partial(hv.integrate_ode, velocity, SO3.identity(), 0.01 * np.arange(n + 1))
        solve = partial(solve_ivp, rate, (0, 0.01 * n), [0, 0, 0, 1.0], "DOP853", rtol=1e-10, atol=1e-10)
        ours = Call(run, lambda path: path[-1].as_matrix())
        theirs = Call(solve, lambda result: Rotation.from_quat(result.y[:, -1]).as_matrix())
        yield compare(f"integrate_ode SO3, {n:,} steps", ours, {"SciPy DOP853": theirs}, 1e-8)


def interpolation():
    X, Y, u = SE3.random(rng=rng), SE3.random(rng=rng), rng.random(100_000)
    R, S = X.rotation, Y.rotation
    A, B = gtsam.Rot3(R.as_matrix()), gtsam.Rot3(S.as_matrix())
    slerp = Slerp([0, 1], Rotation.concatenate([R.as_scipy(), S.as_scipy()]))
    peers = {"GTSAM": partial(A.slerp, 0.3, B), "SciPy Slerp": partial(slerp, 0.3)}
    yield compare("interpolate SO3, one", partial(hv.interpolate, R, S, 0.3), peers)
    a, b = (quaternion.quaternion(*Z.as_quat(scalar_first=True)) for Z in (R, S))
    theirs = Call(partial(np.slerp_vectorized, a, b, u), quaternion.as_rotation_matrix)
    peers = {"SciPy Slerp": partial(slerp, u), "numpy-quaternion": theirs}
    yield compare(f"interpolate SO3, {len(u):,}", partial(hv.interpolate, R, S, u), peers)


def curves(n, m):
    """SciPy's spline interpolates and hatvee's is a least-squares fit, so they agree only as well as both fit."""
    t = 0.1 * np.arange(n)
    R = SO3.exp(np.sin(t[:, None] * [1, 0.7, 0.3]))
    r, times = R.as_scipy(), np.sort(rng.uniform(t[8], t[-8], m))
    ours = Call(partial(hv.Trajectory, t, R), lambda path: path.at(times).as_matrix())
    peers = {"SciPy Slerp": Call(partial(Slerp, t, r), lambda slerp: slerp(times).as_matrix())}
    yield compare(f"making a Trajectory, {n:,}", ours, peers)
    peers = {"SciPy Slerp": partial(Slerp(t, r), times)}
    yield compare(f"Trajectory.at, {m:,} in {n:,}", partial(hv.Trajectory(t, R).at, times), peers)

    fit, their_fit = partial(hv.Spline.fit, t, R, 0.2), partial(RotationSpline, t, r)
    peers = {"SciPy RotationSpline": Call(their_fit, lambda spline: spline(times).as_matrix())}
    yield compare(f"Spline.fit, {n:,}", Call(fit, lambda spline: spline.at(times).as_matrix()), peers, 1e-3)
    for order, name in enumerate(["at", "velocity", "acceleration"]):
        peers = {"SciPy RotationSpline": partial(their_fit(), times, order)}
        yield compare(
            f"Spline.{name}, {m:,} in {n:,}", partial(getattr(fit(), name), times), peers, 10.0 ** (order - 3) / 2
        )


def prediction(m):
    """The body does not turn, so that the two preintegrate alike."""
    gyro, accel, gravity = np.zeros((m + 1, 3)), rng.standard_normal((m + 1, 3)), np.array([0, 0, -9.81])
    t = 0.1 * np.arange(m + 1)
    pre = hv.preintegrate(t, gyro=gyro, accel=accel, at=t, gyro_density=1e-3, accel_density=1e-3)
    params, state, bias = gtsam.PreintegrationParams(gravity), gtsam.NavState(), gtsam.imuBias.ConstantBias()
    intervals = [gtsam.PreintegratedImuMeasurements(params) for _ in range(m)]
    for interval, a, w in zip(intervals, accel, gyro, strict=False):
        interval.integrateMeasurement(a, w, 0.1)

    ours = Call(partial(pre.predict, hv.SE23.identity(), gravity), lambda X: X.translation)
    theirs = Call(lambda: [one.predict(state, bias) for one in intervals], lambda ends: [X.position() for X in ends])
    return compare(f"Preintegrated.predict, {m:,}", ours, {"GTSAM": theirs})


def paths():
    yield from integration()
    yield from interpolation()
    yield from curves(30, 1)
    yield from curves(3000, 30_000)
    yield from map(prediction, (1, 1000))


def preintegration(n, every):
    """GTSAM holds the rotation still during a sample, so the two agree only to the size of that step."""
    t = 0.005 * np.arange(n + 1)
    gyro, accel = 0.2 * np.sin(t[:, None] * [1, 0.7, 0.3]), np.cos(t[:, None] * [0.5, 0.9, 0.2]) + [0, 0, 9.81]
    samples, params = (
        list(zip(accel, gyro, np.diff(t).tolist(), strict=False)),
        gtsam.PreintegrationParams.MakeSharedU(9.81),
    )
    params.setGyroscopeCovariance(1.7e-4**2 * np.eye(3))
    params.setAccelerometerCovariance(2e-3**2 * np.eye(3))
    params.setIntegrationCovariance(np.zeros((3, 3)))

    def theirs():
        intervals = []
        for first in range(0, n, every):
            intervals.append(interval := gtsam.PreintegratedImuMeasurements(params))
            for a, w, dt in samples[first : first + every]:
                interval.integrateMeasurement(a, w, dt)
        return intervals

    ours = partial(hv.preintegrate, t, gyro=gyro, accel=accel, at=t[::every], gyro_density=1.7e-4, accel_density=2e-3)
    peers = {"GTSAM": Call(theirs, lambda intervals: [interval.deltaVij() for interval in intervals])}
    return compare(
        f"{n:,} samples, {every} to an interval", Call(ours, lambda result: result.delta.velocity), peers, 2e-3
    )


def imu():
    for n, every in (17_000, 10), (17_000, 200), (200, 200), (200, 20), (20, 20):
        yield preintegration(n, every)


TABLES = [Table(paths, least=1), Table(imu, least=5)]
