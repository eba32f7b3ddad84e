import gtsam
import numpy as np
import pytest
from scipy.stats import chi2

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO3, Gaussian, InputError
from hatvee.native import machine

move = hv.jit(lambda X, u: X + u)
position = hv.jit(lambda X: X.translation)


def assert_chi_square(values, dof):
    """The values' sum is within the central 99.9% of what independent chi-square values give."""
    low, high = chi2.interval(0.999, values.size * dof)
    assert low < values.sum() < high


def test_a_gaussian_passed_twice_is_one_variable(rng, random_cov):
    g = Gaussian(SE2.random(rng=rng), random_cov(3))
    np.testing.assert_allclose(hv.propagate(SE2.between, g, g).cov, 0, atol=1e-18)
    np.testing.assert_allclose(hv.propagate(SE2.between, g, Gaussian(g.mean, g.cov)).cov, 2 * g.cov)
    a, b = Gaussian([1.0], 1), Gaussian([1.0], 10)
    weighted = hv.jit(lambda x, y, z: x + 2 * y + 4 * z)
    assert [hv.propagate(weighted, *args).cov.item() for args in ((a, b, a), (a, b, b), (a, a, a))] == [65, 361, 49]


def test_the_parts_of_a_product_are_not_independent():
    g = Gaussian(hv.Product(a=hv.Rn(1), b=hv.Rn(1)).identity(), [[1, 0.9], [0.9, 1]])
    np.testing.assert_allclose(hv.propagate(lambda x: x.a[0] - x.b[0], g).cov, [[0.2]])


def test_batches_broadcast_and_annotations_hold(rng):
    def moved(X, gain: hv.Matrix, u, dt: hv.Scalar):
        return X + gain @ u * dt

    g, u = Gaussian(SE2.random((2, 1), rng=rng), 0.01, "left"), Gaussian(rng.random((3, 2)), 0.02)
    gain, dt, Q = rng.random((3, 2)), rng.random(3), rng.random((4, 1, 1, 1, 1)) * np.eye(3)
    result = hv.predict(g, moved, gain, u, dt, noise=Q)
    one = hv.propagate(moved, g[1, 0], gain, u[2], dt[2])
    assert result.shape == (4, 2, 3) and result.side == one.side == "left"
    np.testing.assert_allclose(result[3, 1, 2].cov, one.cov + Q[3, 0, 0])


def test_a_plain_model_sees_new_values_and_compiles_nothing_for_them(monkeypatch):
    def scaled(x):
        return gain * x

    gain, g = 2.0, Gaussian([1.0], 1)
    assert hv.predict(g, scaled).cov == 4
    monkeypatch.setattr(machine, "load", None)
    gain = 3.0
    assert hv.predict(g, scaled).cov == 9
    assert hv.predict(Gaussian(np.ones((7, 1)), 2), scaled).cov[6] == 18


def test_a_step_is_gtsams(rng, random_cov):
    g, U = Gaussian(SE3.random(rng=rng), random_cov(6, 0.1)), SE3.random(rng=rng)
    Q, R = random_cov(6, 0.1), random_cov(3, 0.1)
    theirs = gtsam.InvariantEKFPose3(gtsam.Pose3(g.mean.as_matrix()), g.as_gtsam())
    theirs.predict(gtsam.Pose3(U.as_matrix()), Gaussian(U, Q).as_gtsam())
    X = theirs.state()
    z = X.translation() + [0.1, -0.2, 0.3]
    theirs.updateWithVector(X.translation(), np.hstack([np.zeros((3, 3)), X.rotation().matrix()]), z, R, False)

    predicted = hv.predict(g, move, U.log(), noise=Q)
    g, _ = hv.update(predicted, position, z, covariance=R)
    np.testing.assert_allclose(g.mean.as_matrix(), theirs.state().matrix(), atol=1e-12)
    unreset, _ = hv.update(predicted, position, z, covariance=R, reset=False)
    np.testing.assert_allclose(unreset.as_gtsam(), theirs.covariance(), atol=1e-12)
    reset = SE3.jr(g.mean - predicted.mean)
    np.testing.assert_allclose(g.cov, reset @ unreset.cov @ reset.T, atol=1e-12)


def test_with_the_reset_both_sides_are_one_filter(rng, random_cov):
    g, z = Gaussian(SE3.random(rng=rng), random_cov(6, 0.3)), rng.standard_normal(3)
    right, left = (hv.update(g.to(side), position, z, covariance=0.1 * np.eye(3))[0] for side in ("right", "left"))
    assert right.mean.approx_equal(left.mean)
    np.testing.assert_allclose(left.to("right").cov, right.cov, atol=1e-12)


def test_the_invariant_filter_learns_nothing_of_a_heading_that_it_cannot_see(rng):
    g, up = Gaussian(SO3.random(rng=rng), 1, "left"), hv.jit(lambda R: R.inverse().apply([0, 0, 1]))
    for z in up(g.mean) + 0.1 * rng.standard_normal((100, 3)):
        g, _ = hv.update(g, up, z, covariance=0.01, reset=False)
    np.testing.assert_allclose(g.cov.diagonal(), [1e-4, 1e-4, 1], rtol=1e-3)


@pytest.mark.parametrize("side", ["right", "left"])
def test_filters_are_consistent_with_their_errors(side, rng, random_cov):
    """A thousand filters, with a noisy input, added noise, position fixes and measurements of the whole pose."""
    runs, u, R = 1000, Gaussian([0.3, 0, 0, 0, 0.05, 0.1], random_cov(6, 0.005)), random_cov(3, 0.03)
    Q, pose_noise = random_cov(6, 0.001), random_cov(6, 0.02)
    g = Gaussian(SE3.random(rng=rng), random_cov(6, 0.02)).to(side)
    truth = g.sample(runs, rng=rng)
    for k in range(60):
        truth = Gaussian(truth + u.sample(runs, rng=rng), Q, side).sample(rng=rng)
        g = hv.predict(g, move, u, noise=Q)
        g, innovation = hv.update(g, position, Gaussian(truth.translation, R).sample(rng=rng), covariance=R)
        if k % 20 == 19:
            assert_chi_square(innovation.chi2, 3)
            assert_chi_square(g.mahalanobis(truth) ** 2, 6)
            z = Gaussian(Gaussian(truth, pose_noise).sample(rng=rng), pose_noise)
            g, innovation = hv.update(g, lambda X: X, z)
            assert_chi_square(innovation.chi2, 6)


def test_an_inertial_filter_of_fifteen_states_is_consistent(rng):
    State = hv.Product(body=SE23, bias=hv.Rn(6))

    @hv.jit
    def inertial(x, imu, dt):
        gyro, accel = (imu - x.bias).reshape(2, 3)
        X = x.body
        velocity = X.velocity + (X.rotation.apply(accel) - [0, 0, 9.81]) * dt
        body = SE23.from_parts(X.rotation + gyro * dt, X.translation + X.velocity * dt, velocity)
        return State.from_parts(body=body, bias=x.bias)

    g, imu = Gaussian(State.identity(), 1e-5), Gaussian([0.1, 0.2, 0.3, 0.5, 0, 9.81], 1e-4)
    truth, fix = g.sample(500, rng=rng), hv.jit(lambda x: x.body.translation)
    for _ in range(50):
        truth = inertial(truth, imu.sample(500, rng=rng), 0.05)
        g = hv.predict(g, inertial, imu, 0.05)
        g, _ = hv.update(g, fix, fix(truth) + 0.02 * rng.standard_normal((500, 3)), covariance=0.02**2)
    assert_chi_square(g.mahalanobis(truth) ** 2, 15)


def test_a_large_linear_filter_is_the_textbooks(rng, random_cov):
    n, m = 40, 24
    F, H, z = rng.standard_normal((n, n)), rng.standard_normal((m, n)), rng.standard_normal((2, m))
    g, Q, R = Gaussian(rng.standard_normal(n), random_cov(n, 1)), random_cov(n, 1), random_cov(m, 1)
    result, _ = hv.update(hv.predict(g, lambda x: F @ x, noise=Q), lambda x: H @ x, z, covariance=R)
    x, P = F @ g.mean, F @ g.cov @ F.T + Q
    K = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
    np.testing.assert_allclose(result.mean, x + (z - H @ x) @ K.T, atol=1e-9)
    np.testing.assert_allclose(result.cov[1], P - K @ H @ P, atol=1e-9)
    with pytest.raises(InputError, match="innovation's covariance"):
        hv.update(Gaussian(g.mean, 0), lambda x: H @ x, z, covariance=np.zeros((m, m)))


def test_a_long_product_is_filtered_as_on_paper(rng, random_cov):
    n = 60
    State, u = hv.Product(pose=SE2, rest=hv.Rn(n - 3)), rng.standard_normal(n)
    g, Q, z = Gaussian(State.random(rng=rng), random_cov(n, 1)), random_cov(n, 1), rng.standard_normal(2)
    moved = hv.predict(g, State.plus, u, noise=Q)
    F = State.exp(-u).adjoint()
    np.testing.assert_allclose(moved.cov, P := F @ g.cov @ F.T + Q, atol=1e-10)

    result, _ = hv.update(moved, lambda x: x.rest[:2], z, covariance=1.0)
    K = P[:, 3:5] @ np.linalg.inv(P[3:5, 3:5] + np.eye(2))
    G = State.jr(delta := K @ (z - moved.mean.rest[:2]))
    assert result.mean.approx_equal(moved.mean + delta)
    np.testing.assert_allclose(result.cov, G @ (P - K @ P[3:5]) @ G.T, atol=1e-10)
    with pytest.raises(InputError, match=r"(?s)noise.*semidefinite"):
        hv.predict(g, State.plus, u, noise=-Q)


def test_covariances_stay_symmetric_and_positive_with_a_vague_prior_and_a_sharp_sensor(rng):
    g, u = Gaussian(SE3.random(50, rng=rng), np.diag([1e8] * 3 + [1e-2] * 3)), rng.standard_normal((50, 6))
    for k in range(2000):
        g = hv.predict(g, move, u, noise=1e-12)
        g, _ = hv.update(g, position, g.mean.translation, covariance=1e-10)
        if k < 10 or k % 100 == 0:
            assert (g.cov == g.cov.swapaxes(-1, -2)).all() and (np.linalg.cholesky(g.cov).diagonal(0, 1, 2) > 0).all()


def test_each_filter_of_a_batch_has_its_own_gate():
    g, z = Gaussian(SE2.identity(), 1), np.array([[1.0, 0], [9, 0], [9, 0]])
    result, innovation = hv.update(g, position, z, covariance=1, gate=[9.21, 9.21, np.inf])
    np.testing.assert_allclose(innovation.chi2, [0.5, 40.5, 40.5])
    assert innovation.accepted.tolist() == [True, False, True]
    np.testing.assert_allclose(result.mean.translation[:, 0], [0.5, 0, 4.5])
    np.testing.assert_array_equal(result.cov[1], g.cov)


def test_measurements_may_be_numbers_or_matrices_and_their_arguments_uncertain():
    g, beacons = Gaussian([0.0, 0.0], 1), np.array([[3.0, 0], [0, 4]])
    for z in (2.0, [2.0], Gaussian(2.0, 0)):
        noise = None if isinstance(z, Gaussian) else 0
        beacon = Gaussian(beacons[0], 1)
        result, _ = hv.update(g, lambda x, b: np.linalg.norm(b - x), z, beacon, covariance=noise)
        np.testing.assert_allclose(result.mean, [0.5, 0])
    result, innovation = hv.update(g, lambda x: beacons - x, beacons - 3, covariance=1)
    np.testing.assert_allclose(result.mean, [2, 2])
    assert innovation.residual.shape == (4,)


def test_whole_steps_can_stand_in_a_compiled_function(rng):
    def step(X, P: hv.Matrix, u, z):
        g, _ = hv.update(hv.predict(Gaussian(X, P), lambda X: X + u, noise=0.1), position, z, covariance=0.2, gate=9.0)
        return g.mean, g.cov

    args = SE2.random(rng=rng), np.eye(3), rng.random(3), rng.random(2)
    np.testing.assert_allclose(hv.jit(step)(*args)[1], step(*args)[1])


G, Z = Gaussian(SE2.identity(), 1), np.zeros(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hv.update(G, position, [Z, [0, np.nan]], covariance=1), "measurement at index 1 is .*finite"),
        (lambda: hv.update(G, position, [np.inf, 0], covariance=1, gate=9), "measurement is .*finite"),
        (lambda: hv.update(G, position, Z, covariance=-0.1), "measurement's covariance.*semidefinite"),
        (lambda: hv.update(G, position, Z, covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: hv.update(G, position, Z, covariance=np.eye(3)), r"\(3, 3\).*\(2, 2\)"),
        (lambda: hv.update(G, position, Z), "no noise"),
        (lambda: hv.update(G, position, np.zeros(3), covariance=1), r"\(2,\).*\(3,\)"),
        (lambda: hv.update(G, position, SO3.identity(), covariance=1), "z is SO3"),
        (lambda: hv.update(G, position, Gaussian(Z, 1), covariance=1), "left out"),
        (lambda: hv.update(G, position, Z, covariance=1, gate=0.99), "probability"),
        (lambda: hv.update(G, position, Z, covariance=1, gate=np.nan), "gate is nan"),
        (lambda: hv.update(Gaussian(G.mean, 0), position, Z, covariance=0), "innovation's.*positive definite"),
        (lambda: hv.update(G, lambda X: np.sqrt(X.translation), Z, covariance=1), "Jacobian of <lambda>"),
        (lambda: hv.update(Gaussian(SE2.identity(3), 1), position, [Z, Z], covariance=1), r"\(2,\) and \(3,\)"),
        (lambda: hv.predict(G, move, [[0, 0, 0], [0, np.nan, 0]]), "argument 'u' of <lambda> at index 1"),
        (lambda: hv.predict(G, move, np.zeros(3), noise=np.diag([1, -0.1, 1])), "noise is .*semidefinite"),
        (lambda: hv.predict(G, move, np.zeros(3), noise=G), "noise must be a covariance"),
        (lambda: hv.predict(G.mean, move, np.zeros(3)), "needs a Gaussian"),
        (lambda: hv.propagate(position, G.mean), "no Gaussian"),
        (lambda: hv.propagate(lambda X: (X, X), G), "tuple"),
        (lambda: hv.propagate(lambda X: X.as_matrix(), G), "ravel"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_matrix_among_the_arguments_is_never_taken_for_its_rows(rng):
    g, F, H = Gaussian([1.0, 2, 3], 1), rng.normal(size=(3, 3)), rng.normal(size=(2, 3))
    for call in (
        lambda: hv.predict(g, lambda x, A: A @ x, F),
        lambda: hv.predict(g, lambda x, A, dt: (np.eye(3) + A * dt) @ x, F, 0.1),
        lambda: hv.predict(g, hv.jit(lambda x, A, u: x + A @ u), H.T, [1.0, 2]),
        lambda: hv.predict(Gaussian(np.zeros((3, 3)), 1), lambda x, A: A @ x, F),
        lambda: hv.update(g, lambda x, A: A @ x, [1.0, 2], H, covariance=1),
        lambda: hv.propagate(lambda A, X: A @ X.translation, F, Gaussian(SE3.identity(), 1)),
    ):
        with pytest.raises(InputError, match="`A: hv.Matrix`"):
            call()

    def linear(x, A: hv.Matrix):
        return A @ x

    def rows(x, A: hv.Vector):
        return A @ x

    np.testing.assert_allclose(hv.predict(g, linear, F).cov, F @ F.T)
    np.testing.assert_allclose(hv.propagate(rows, g, F).cov.ravel(), (F @ F.T).diagonal())
    assert hv.propagate(lambda X, p: X.apply(p) / (p @ p), Gaussian(SE3.identity(), 1), F).shape == (3,)


def test_results_that_are_built_of_gaussian_numbers():
    distance, bearing = Gaussian(2.0, 0.1), Gaussian(0.0, 0.01)
    point = hv.propagate(lambda r, a: [r * np.cos(a), r * np.sin(a)], distance, bearing)
    np.testing.assert_allclose(point.cov, np.diag([0.1, 0.04]))
    assert hv.propagate(hv.SO2.from_angle, bearing).shape == ()
    heading, _ = hv.update(bearing, hv.SO2.from_angle, hv.SO2.from_angle(0.2), covariance=0.01)
    np.testing.assert_allclose(heading.mean, [0.1])


def test_a_gate_is_no_switch():
    with pytest.raises(InputError, match="the gate is True"):
        hv.update(Gaussian(SE2.identity(), 1), position, [0, 0], covariance=1, gate=True)


@pytest.mark.parametrize("sigma", [0.5, [0.5], [0.1, 0.3], [[0.1], [0.2], [0.3]], [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]])
def test_sigma_is_the_root_of_a_diagonal_covariance(sigma):
    g = Gaussian(SE2.identity(), 1)
    covariance = (np.square(sigma) * np.ones(2))[..., None] * np.eye(2)
    found, _ = hv.update(g, position, [1.0, 2.0], sigma=sigma)
    expected, _ = hv.update(g, position, [1.0, 2.0], covariance=covariance)
    assert found.shape == expected.shape and found.mean.approx_equal(expected.mean).all()
    np.testing.assert_allclose(found.cov, expected.cov, atol=1e-15)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ({"sigma": -0.5}, "sigma is -0.5: it must be finite and not negative"),
        ({"sigma": [0.1, np.nan]}, "sigma at index 1 is nan"),
        ({"sigma": [1, 2, 3]}, r"sigma is an array of shape \(3,\)"),
        ({"sigma": 1, "covariance": 1}, "only one of them"),
    ],
)
def test_a_bad_sigma_is_refused(noise, message):
    with pytest.raises(InputError, match=message):
        hv.update(Gaussian(SE2.identity(), 1), position, [1.0, 2.0], **noise)
