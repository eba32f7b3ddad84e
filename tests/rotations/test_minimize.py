"""`minimize` against answers that are known in closed form."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import rosen, rosen_der

import hatvee as hv
from hatvee import SE3, SO, SO3


def nearest(M):
    U, _, Vt = np.linalg.svd(M)
    U[..., -1] *= np.linalg.det(U @ Vt)[..., None]
    return U @ Vt


def solved(cost, start, gradient=None):
    result = hv.minimize(cost, start, gradient)
    assert result.converged, result.reason
    assert len(result.history) == result.iterations + 1 and result.history[-1] == result.cost
    return result.x


@pytest.mark.parametrize("n", [2, 3, 4, 10, 100])
def test_procrustes_matches_the_svd(n, rng):
    A, B = rng.normal(size=(2, 3 * n, n))
    R = solved(lambda R: np.sum((A @ R.as_matrix() - B) ** 2), SO(n).identity())
    assert_allclose(R.as_matrix(), nearest(A.T @ B), rtol=0, atol=1e-8)


@pytest.mark.parametrize("n", [3, 10])
@pytest.mark.parametrize("scale, offset", [(1, 0), (1e-200, 0), (1e200, 0), (1, 1e13)])
def test_a_given_gradient_at_any_scale_of_cost(n, scale, offset, rng):
    M = rng.normal(size=(n, n))
    R = solved(lambda R: offset - scale * float(np.vdot(M, R.as_matrix())), SO(n).identity(), lambda R: -scale * M)
    assert_allclose(R.as_matrix(), nearest(M), rtol=0, atol=1e-9)


def test_a_cost_that_cancels_to_zero(rng):
    target = SO(6).random(rng=rng).as_matrix()
    R = solved(lambda R: 6 - np.sum(target * R.as_matrix()), SO(6).identity())
    assert_allclose(R.as_matrix(), target, rtol=0, atol=1e-10)


@pytest.mark.parametrize("diagonal", [[-1, -2, 3], [-1, -1, -1, -1], [3, 2, -1, -1, *[5] * 6]])
def test_a_start_on_a_saddle_or_a_maximum_moves_on(diagonal):
    M = np.diag(diagonal)
    R = solved(lambda R: -np.sum(M * R.as_matrix()), SO(len(M)).identity())
    assert_allclose(R.as_matrix(), np.sign(M), rtol=0, atol=1e-9)


@pytest.mark.parametrize("n", [3, 8])
def test_many_captured_points(n, rng):
    points = rng.normal(size=(100_000, n))
    seen = SO(n).random(rng=rng).apply(points) + rng.normal(size=points.shape)
    R = solved(lambda R: np.sum((R.apply(points) - seen) ** 2), SO(n).identity())
    assert_allclose(R.as_matrix(), orthogonal_procrustes(points, seen)[0].T, rtol=0, atol=1e-9)


def test_many_points_need_no_matrix_each(rng):
    points = rng.normal(size=(4000, 200))  # a 200 × 200 matrix for each would be past the limit of a trace
    slope = hv.jacobian(lambda R: np.sum(R.apply(points)[:, 1] * points[:, 0]))(SO(200).identity())
    assert_allclose(slope[-1], points[:, 0] @ points[:, 0], rtol=1e-10)


def test_many_captured_points_under_a_pose(rng):
    points, X = rng.normal(size=(1000, 5)), hv.SE(5).random(rng=rng)
    seen = X.apply(points)
    assert solved(lambda X: np.sum((X.apply(points) - seen) ** 2), hv.SE(5).identity()).approx_equal(X, 1e-9)


def test_joint_diagonalisation(rng):
    Q = SO(12).random(rng=rng).as_matrix()
    C = Q * rng.normal(size=(20, 1, 12)) @ Q.T

    def off_diagonal(R):
        return np.sum((R.as_matrix().T @ C @ R.as_matrix() * (1 - np.eye(12))) ** 2)

    R = solved(off_diagonal, SO(12).identity()).as_matrix()
    assert_allclose(abs(Q.T @ R).max(0), 1, rtol=0, atol=1e-12)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("n", [3, 40])
def test_the_least_eigenvector_on_a_sphere(n, given, rng):
    S = np.cov(rng.normal(size=(n, 2 * n)))
    for start in hv.Sphere(n).random(5, rng=rng):
        gradient = (lambda u: 2 * S @ u.as_vector()) if given else None
        u = solved(lambda u: u.as_vector() @ S @ u.as_vector(), start, gradient).as_vector()
        least = np.linalg.eigh(S)[1][:, 0]
        assert_allclose(u * np.sign(u @ least), least, rtol=0, atol=1e-9)


def test_a_product_leaves_its_unused_parts_alone(rng):
    State = hv.Product(pose=SE3, bias=hv.Rn(2), spare=SO3)
    target, start = SE3.random(rng=rng), State.random(rng=rng)
    x = solved(lambda x: np.sum((x.pose - target) ** 2) + np.sum(np.cosh(x.bias - 2)), start)
    assert x.pose.approx_equal(target, 1e-9) and x.spare.approx_equal(start.spare, 1e-14)
    assert_allclose(x.bias, 2, rtol=1e-10)


def test_a_pose_far_from_the_origin(rng):
    target = SE3.from_parts(rotation=SO3.random(rng=rng), translation=[5e5, 4e6, 10])
    X = solved(lambda X: np.sum((X - target) ** 2), target + np.ones(6))
    assert X.rotation.approx_equal(target.rotation, 1e-6) and X.approx_equal(target, 1e-5)


@pytest.mark.parametrize("given", [False, True])
def test_a_batch_is_one_variable(given, rng):
    M = rng.normal(size=(2, 3, 3, 3))
    R = solved(lambda R: -np.sum(M * R.as_matrix()), SO3.identity((2, 3)), (lambda R: -M) if given else None)
    assert_allclose(R.as_matrix(), nearest(M), rtol=0, atol=1e-9)


@pytest.mark.parametrize("start", [[-1.2, 1], [0, 0, 0], [1e4, -1e4], np.linspace(0, 2, 30)])
def test_rosenbrock(start):
    assert_allclose(solved(rosen, start, rosen_der), 1, rtol=1e-8)


@pytest.mark.parametrize(
    "cost, start, expected, atol",
    [
        (lambda x: np.sum(x**2), [1.0, 2.0], 0, 1e-12),
        (lambda x: (x - 2) ** 4, 0.0, 2, 1e-10),
        (lambda x: np.sum(np.exp(x) - 2 * x), [50.0], np.log(2), 1e-11),
        (lambda x: np.sum(x - 1e-3 * np.log(x)), [5.0], 1e-3, 1e-11),  # trial steps leave the domain
        (lambda x: np.sum(np.cosh(1e15 * x - 3)), [1e-15], 3e-15, 1e-25),
        (lambda x: np.sum((x - 1e12) ** 2), [0.0], 1e12, 2),
        (lambda x: (x[0] - 1) ** 2 + 1e-13 * (x[1] - 5) ** 2, [0.0, 0.0], [1, 5], 1e-2),
        (lambda x: np.sum((x - np.array([0.1, 0.2, -0.3])) ** 2), 0.0, 0, 1e-12),
        (lambda M: np.sum((M - np.eye(3)) ** 2), np.zeros((3, 3)), np.eye(3), 1e-12),
    ],
)
def test_plain_arrays(cost, start, expected, atol):
    assert_allclose(solved(cost, start), expected, rtol=0, atol=atol)


def test_a_start_at_the_minimum_stays_there(rng):
    M = rng.normal(size=(5, 5))
    start = SO(5).from_matrix(M, project=True)
    for cost in lambda R: -np.sum(M * R.as_matrix()), lambda R: 1.0:
        result = pickle.loads(pickle.dumps(hv.minimize(cost, start)))
        assert result.converged and result.iterations == 0
        assert_array_equal(result.x.params, start.params)


def test_float32_stays_float32(rng):
    target = SO3.random(rng=rng)
    R = solved(lambda R: np.sum((R - target) ** 2), SO3.identity().astype(np.float32))
    assert R.dtype == np.float32 and R.approx_equal(target, 1e-6)


def test_a_stall_is_not_convergence():
    M = np.arange(9.0).reshape(3, 3)
    for result in (
        hv.minimize(lambda R: np.sum(M * R.as_matrix()), SO3.identity(), lambda R: -M),  # the wrong sign
        hv.minimize(lambda x: x[0], [1.0, 1.0]),
        hv.minimize(lambda x: -(x[0] ** 2), [1.0]),
        hv.minimize(lambda x: np.sqrt(x[0]) + x[0], [1.0]),
    ):
        assert not result.converged and "no step" in result.reason
    result = hv.minimize(rosen, [-1.2, 1], rosen_der, max_iterations=5)
    assert not result.converged and result.iterations == 5 and "limit" in result.reason


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ((lambda R: R.log(), SO3.identity()), {}, r"shape \(3,\); it must be one number"),
        ((lambda R: 0.0, SO3.identity(), lambda R: np.zeros(3)), {}, r"must have \(3, 3\)"),
        ((np.log, -1.0), {}, "at the start the cost is nan"),
        ((np.sum, [np.inf]), {}, "finite"),
        ((np.sum, []), {}, "at least one"),
        ((SO3.identity(), np.sum), {}, "functions"),
        ((np.sum, [1.0]), {"tolerance": 0.0}, "tolerance"),
        ((np.sum, [1.0]), {"max_iterations": -1}, "max_iterations"),
        ((np.sum, [1.0]), {"callback": 3}, "callback is 3"),
        ((np.sum, [1.0]), {"retraction": "qr"}, "'exp' or 'cayley'"),
        ((np.sum, [1.0]), {"retraction": "cayley"}, r"an array; it is for SO\(n\) only"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(hv.InputError, match=message):
        hv.minimize(*arguments, **options)


@pytest.mark.filterwarnings("error")
def test_a_cost_that_underflows_warns_of_nothing():
    assert hv.minimize(lambda x: np.exp(-x), 0.0).cost < 1e-300


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("n", "shape"), [(2, ()), (3, (2,)), (4, ()), (12, ()), (6, (2, 2))])
def test_cayleys_retraction_finds_the_same_minimum(n, shape, given, rng):
    M = rng.normal(size=(*shape, n, n))
    gradient = (lambda R: -M) if given else None
    result = hv.minimize(lambda R: -np.sum(M * R.as_matrix()), SO(n).identity(shape), gradient, retraction="cayley")
    assert result.converged, result.reason
    assert_allclose(result.x.as_matrix(), nearest(M), rtol=0, atol=1e-9)


def test_cayleys_retraction_crosses_a_half_turn():
    M = np.diag([-1.0, -1, -1, -1, 1])
    result = hv.minimize(lambda R: -np.sum(M * R.as_matrix()), SO(5).identity(), retraction="cayley")
    assert result.converged
    assert_allclose(result.x.as_matrix(), M, rtol=0, atol=1e-9)


def test_a_callback_sees_each_iteration_and_may_stop_the_search():
    seen = []
    whole = hv.minimize(rosen, [-1.2, 1], rosen_der, callback=lambda result: seen.append(result) or 1)
    assert whole.converged and [result.iterations for result in seen] == list(range(1, whole.iterations + 1))
    assert_array_equal([rosen(result.x) for result in seen], whole.history[1:])

    stopped = hv.minimize(rosen, [-1.2, 1], rosen_der, callback=lambda result: result.cost < 1)
    assert not stopped.converged and "callback" in stopped.reason
    assert stopped.iterations == np.argmax(whole.history < 1)
    assert_array_equal(stopped.x, seen[stopped.iterations - 1].x)


def test_independent_components(rng):
    """So many samples that the cost runs on whole arrays, with its elementwise chains compiled."""
    Q = SO(6).random(rng=rng).as_matrix()
    X = rng.laplace(size=(5000, 6)) @ Q.T
    weights = rng.uniform(0.5, 1.5, (5000, 1))

    def contrast(R):
        Y = X @ R.as_matrix()
        return np.sum(
            weights * np.where(abs(Y) < 3, np.log(np.cosh(Y)), np.log(np.cosh(3)) + np.tanh(3) * (abs(Y) - 3))
        )

    def gradient(R):
        return X.T @ (weights * np.tanh(np.clip(X @ R.as_matrix(), -3, 3)))

    start = SO(6).from_matrix(Q) + 0.1 * rng.normal(size=15)
    traced = hv.minimize(contrast, start)
    assert traced.converged and traced.x.approx_equal(solved(contrast, start, gradient), 1e-9)
    assert_allclose(traced.cost, contrast(traced.x), rtol=1e-13)
    assert_allclose(traced.x.as_matrix(), Q, atol=0.1)
