import pickle

import gtsam
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.stats import kstest, multivariate_normal

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO2, SO3, Gaussian, InputError, Sim3


def test_mean_and_covariance_broadcast_and_index_as_arrays_do(rng, random_cov):
    X, C = SE2.random((4, 1), rng=rng), random_cov(3, batch=(5,))
    g = Gaussian(X, C, "left")
    assert g.shape == g.mean.shape == (4, 5) and g.cov.shape == (4, 5, 3, 3) and len(list(g)) == 4
    for index in (1, (2, 3), (..., 0), (slice(1, 3), None), np.array([3, 0]), rng.random((4, 5)) > 0.5):
        i, j = (axis[index] for axis in np.indices((4, 5)))
        assert g[index].side == "left"
        np.testing.assert_array_equal(g[index].mean.params, X.params[i, 0])
        np.testing.assert_allclose(g[index].cov, C[j])
    with pytest.raises(IndexError):
        g[0, 0][0]
    assert g[:0].sample(2).shape == (2, 0, 5)


def test_a_gaussian_is_immutable_and_keeps_its_own_numbers():
    mean, cov = np.zeros(2), np.eye(2)
    g = Gaussian(mean, cov)
    mean[0] = cov[0, 0] = 9
    assert g.mean[0] == 0 and g.cov[0, 0] == 1
    for array in (g.mean, g.cov, hv.propagate(lambda x: 2 * x, g).cov):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(AttributeError):
        g.side = "left"


def test_pickle_and_repr_give_it_back(rng, random_cov):
    State = hv.Product(pose=SE2, bias=hv.Rn(1))
    for g in (Gaussian(State.random(2, rng=rng), random_cov(4), "left"), Gaussian([1, 2], 3)):
        copy = pickle.loads(pickle.dumps(g))
        assert copy.side == g.side and type(copy.mean) is type(g.mean) and (copy.cov == g.cov).all()
        np.testing.assert_allclose(copy.mahalanobis(g.mean), 0, atol=1e-10)
    g = Gaussian(SE2.from_xyangle([1, 2, 0]), 0.5, "left")
    again = eval(repr(g), {"Gaussian": Gaussian, "SE2": SE2, "array": np.array})
    assert again.side == "left" and again.mean.approx_equal(g.mean) and (again.cov == g.cov).all()


def test_float32_stays_float32():
    g = Gaussian(SE2.identity().astype(np.float32), 0.01)
    moved = hv.predict(g, lambda X: X + [0.5, 0.0, 0.1], noise=0.01)
    updated, _ = hv.update(moved, lambda X: X.translation, np.ones(2, np.float32), covariance=0.1, gate=50.0)
    for result in (g, g.to("left"), moved, updated, Gaussian.from_samples(g.sample(9, rng=0))):
        assert result.mean.dtype == result.cov.dtype == np.float32
    large = hv.predict(Gaussian(np.zeros(40, np.float32), 1), lambda x: 2.5 * x, noise=0.1)
    assert large.mean.dtype == large.cov.dtype == np.float32


@pytest.mark.parametrize("n", [3, 24])
@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ((0, 0), np.nan, "finite"),
        ((0, 1), np.inf, "finite"),
        ((0, 1), 0.01, "symmetric"),
        ((2, 2), -1e-6, "semidefinite"),
        (([0, 1], [1, 0]), 1.01, "semidefinite"),
    ],
)
def test_a_bad_covariance_is_named_by_its_index(n, entry, value, message):
    C = np.tile(np.eye(n), (4, 1, 1))
    C[2][entry] = value
    with pytest.raises(InputError, match=f"covariance at index 2 is .*{message}"):
        Gaussian(np.zeros(n), C)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian(SE3.identity(), np.eye(3)), r"shape \(3, 3\).*\(6, 6\)"),
        (lambda: Gaussian(SO3.identity(), [1, 2, 3]), "np.diag"),
        (lambda: Gaussian(SO3.identity(2), np.zeros((3, 3, 3))), r"\(2,\) and \(3,\)"),
        (lambda: Gaussian(SO3.identity(), 1, "global"), "'global'"),
        (lambda: Gaussian(SO3.identity(), -1), "semidefinite"),
        (lambda: Gaussian([[0, 0], [0, np.nan]], 1), "mean at index 1"),
        (lambda: Gaussian(SO3.identity(), 1).mahalanobis(SE2.identity()), "SO3.*SE2"),
        (lambda: Gaussian([0, 0], [np.eye(2), np.ones((2, 2))]).log_density([0, 0]), "index 1.*singular"),
        (lambda: Gaussian(SO3.identity(), 1).marginal("bias"), "no part 'bias'"),
        (lambda: Gaussian(Sim3.identity(), 1).as_ros(), "Sim3"),
        (lambda: Gaussian(hv.SO(4).identity(), 1).as_gtsam(), r"SO\(4\)"),
        (lambda: Gaussian(SO3.from_euler("ZYX", [1, np.pi / 2, 2]), 1).as_euler("ZYX"), "gimbal lock"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("n", [6, 24])
def test_a_singular_covariance_of_mixed_units_is_sampled_within_its_range(n, rng):
    A = rng.standard_normal((n, 2)) * np.logspace(-6, 3, n)[:, None]
    A[1] = 0
    samples = Gaussian(np.zeros(n), [A @ A.T, np.eye(n)]).sample(5000, rng=rng)[:, 0]
    normal = np.linalg.solve(A[-2:], samples[:, -2:].T)
    assert (abs(samples - (A @ normal).T) <= 1e-6 * abs(A).sum(1)).all()
    np.testing.assert_allclose(np.cov(normal), np.eye(2), atol=0.1)
    Gaussian(np.zeros(n), (A @ A.T).astype(np.float32))  # rounding does not make it indefinite


@pytest.mark.parametrize("n", [1, 6, 24])
def test_log_density_is_scipys(n, rng, random_cov):
    mean, C, x = rng.standard_normal(n), random_cov(n, 0.5), rng.standard_normal((n + 1, n))
    np.testing.assert_allclose(Gaussian(mean, C).log_density(x), multivariate_normal(mean, C).logpdf(x), rtol=1e-10)


def test_a_ros_covariance_is_not_a_left_one(rng):
    X = SE3.from_parts(rotation=SO3.random(rng=rng), translation=[100, 0, 0])
    samples = Gaussian.from_ros(X, (1e-4 * np.eye(6)).ravel().tolist()).sample(5000, rng=rng)
    np.testing.assert_allclose(samples.translation.std(0), 0.01, rtol=0.05)
    assert Gaussian(X, 1e-4, "left").sample(5000, rng=rng).translation.std(0).max() > 0.9


def test_a_ros_covariance_is_along_and_about_the_worlds_axes(rng, random_cov):
    X, C = SE3.random(rng=rng), random_cov(6, 1e-3)
    g = Gaussian.from_ros(X, C)
    samples = g.sample(20000, rng=rng)
    turns = Rotation.from_quat(samples.rotation.as_quat()) * Rotation.from_quat(X.rotation.as_quat()).inv()
    np.testing.assert_allclose(np.cov(np.hstack([samples.translation, turns.as_rotvec()]).T), C, atol=0.04 * C.max())
    np.testing.assert_allclose(g.to("left").as_ros(), C, atol=1e-17)
    np.testing.assert_allclose(Gaussian.from_ros(X.rotation, C[3:, 3:]).to("left").cov, C[3:, 3:], atol=1e-17)


def test_an_euler_covariance_is_not_merely_reordered():
    g = Gaussian.from_euler("ZYX", np.radians([20, 60, 0]), np.diag([0.01, 0, 0]))
    expected = [[0.75, 0, -0.433013], [0, 0, 0], [-0.433013, 0, 0.25]]
    np.testing.assert_allclose(g.cov, 0.01 * np.array(expected), atol=1e-8)


@pytest.mark.parametrize(("seq", "degrees"), [("ZYX", True), ("xyz", False), ("ZXZ", False)])
def test_an_euler_covariance_matches_scipys_samples(seq, degrees, rng, random_cov):
    angles, C = np.array([40, 50, -70]) if degrees else np.array([0.7, 0.9, -1.2]), random_cov(6, 1e-3)
    g = Gaussian.from_euler(seq, angles, C, degrees, translation=[5, 6, 7])
    samples = g.sample(20000, rng=rng)
    drawn = np.hstack([samples.translation, Rotation.from_quat(samples.rotation.as_quat()).as_euler(seq, degrees)])
    np.testing.assert_allclose(np.cov(drawn.T), C, atol=0.04 * C.max())
    np.testing.assert_allclose(g.to("left").as_euler(seq, degrees), C, atol=1e-14)


def rot3(X):
    return gtsam.Rot3(X.as_matrix())


@pytest.mark.parametrize(
    ("G", "convert"),
    [
        (SO2, lambda X: gtsam.Rot2(X.log()[0])),
        (SO3, rot3),
        (SE2, lambda X: gtsam.Pose2(*X.as_xyangle())),
        (SE3, lambda X: gtsam.Pose3(X.as_matrix())),
        (SE23, lambda X: gtsam.NavState(rot3(X.rotation), X.translation, X.velocity)),
        (Sim3, lambda X: gtsam.Similarity3(rot3(X.rotation), X.translation / X.params[-1], X.params[-1])),
    ],
)
def test_a_gtsam_covariance_is_in_gtsams_coordinates(G, convert, rng, random_cov):
    g = Gaussian(G.random(rng=rng), random_cov(G.dof), "left")
    moved = g.mean.plus(1e-6 * np.eye(G.dof), "left")
    J = np.array([convert(g.mean).localCoordinates(convert(Y)) for Y in moved]).T / 1e-6
    np.testing.assert_allclose(g.as_gtsam(), J @ g.cov @ J.T, atol=1e-5 * g.as_gtsam().max())
    np.testing.assert_allclose(Gaussian.from_gtsam(g.mean, g.as_gtsam()).to("left").cov, g.cov, atol=1e-14)


def test_draws_are_normal_and_independent(rng):
    x = Gaussian(np.zeros(3), 1).sample(100_001, rng=rng)
    assert min(kstest(column, "norm").pvalue for column in x.T) > 1e-3
    assert kstest((x**2).sum(1), "chi2", (3,)).pvalue > 1e-3
    np.testing.assert_allclose(np.corrcoef(np.hstack([x, x**2]).T), np.eye(6), atol=0.015)


@pytest.mark.parametrize("unknown", [np.finfo(float).max, np.finfo(np.float32).max, np.inf])
def test_ros_may_call_a_variance_unknown(unknown, rng):
    """As a wheeled robot's driver does for its height, roll and pitch."""
    message = np.diag([0.1, 0.2, unknown, unknown, unknown, 0.05]).ravel()
    g = Gaussian.from_ros(SE3.random(rng=rng), message)
    np.testing.assert_allclose(g.as_ros(), np.diag([0.1, 0.2, 1e8, 1e8, 1e8, 0.05]), rtol=1e-9, atol=1e-6)
    assert 0.9 < g.mahalanobis(SE3.from_parts(translation=[0.1**0.5, 0, 5]) @ g.mean) < 1.1
    np.testing.assert_allclose(Gaussian.from_ros(SE2.identity(), message).cov, np.diag([0.1, 0.2, 0.05]))


def test_a_planar_pose_and_a_rotation_take_their_part_of_a_ros_pose(rng, random_cov):
    C = random_cov(6, batch=(2,))
    for X, kept in (SE2.random(2, rng=rng), [0, 1, 5]), (SO3.random(2, rng=rng), [3, 4, 5]):
        for given in C, C.reshape(2, 36).tolist():
            np.testing.assert_allclose(Gaussian.from_ros(X, given).as_ros(), C[:, kept][:, :, kept], atol=1e-17)


def test_a_ros_message_without_an_estimate_is_named():
    with pytest.raises(InputError, match="no estimate"):
        Gaussian.from_ros(SO3.identity(), [-1] + [0] * 8)


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_extended_pose_gives_its_pose_and_rotation(side, rng, random_cov):
    g = Gaussian(SE23.random(2, rng=rng), random_cov(9), side)
    pose, rotation = hv.propagate(lambda X: X.pose, g), hv.propagate(lambda X: X.rotation, g)
    for found, expected in (g.marginal("pose"), pose), (g.marginal("rotation"), rotation):
        assert found.side == side and found.mean.approx_equal(expected.mean).all()
        np.testing.assert_allclose(found.cov, expected.cov, atol=1e-16)
    np.testing.assert_allclose(g.as_ros(), pose.as_ros(), atol=1e-16)
    with pytest.raises(InputError, match="no part 'velocity'; it has pose, rotation"):
        g.marginal("velocity")


MASKED = np.ma.masked_equal([[1.0, 2.0, 3.0], [-9999, 2.0, 3.0]], -9999)


@pytest.mark.parametrize(
    "call",
    [
        lambda: SO3.exp(MASKED),
        lambda: SE3.from_parts(translation=MASKED),
        lambda: SO3.align_vectors(MASKED, np.ones((2, 3))),
        lambda: Gaussian(MASKED, 1),
        lambda: hv.mean(MASKED),
        lambda: hv.mean(SO3.identity(2), MASKED[:, 0]),
        lambda: hv.update(Gaussian(np.zeros(3), 1), lambda x: x, MASKED, sigma=1),
        lambda: hv.integrate(SO3.identity(), MASKED, 0.1),
        lambda: hv.preintegrate([0, 1], gyro=MASKED, accel=np.ones((2, 3)), gyro_density=1, accel_density=1),
        lambda: hv.Spline(SO3.identity(5), 0, 1).at(MASKED[:, 0]),
    ],
)
def test_a_masked_number_is_never_used(call):
    with pytest.raises(InputError, match="mask"):
        call()


@pytest.mark.parametrize("n", [2, 30])
def test_a_captured_float64_origin_is_not_rounded_to_float32(n):
    origin = np.full(n, 5.4e6 + 0.234)
    moved = hv.propagate(lambda x: x + origin, Gaussian(np.zeros(n, np.float32), 1))
    np.testing.assert_allclose(moved.mean, origin, rtol=0, atol=1e-6)


def test_euler_angles_keep_float32():
    angles = np.array([0.1, 0.2, 0.3], np.float32)
    g = Gaussian.from_euler("ZYX", angles, np.eye(6, dtype=np.float32), translation=angles)
    assert g.cov.dtype == g.as_euler("ZYX").dtype == np.float32
