"""The nearest rotation to a matrix, and the rotation that best aligns vectors."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import hatvee as hv
from hatvee import SE3, SO, SO3


def nearest(M):
    U, _, Vt = np.linalg.svd(M)
    U[..., -1] *= np.linalg.det(U @ Vt)[..., None]
    return U @ Vt


def differences(function, x, h=1e-6):
    steps = h * np.eye(x.size).reshape(-1, *x.shape)
    return np.stack([(function(x + step) - function(x - step)) / (2 * h) for step in steps], -1)


@pytest.mark.parametrize("count", [2, 3, 500])
def test_batches_match_scipy(count, rng):
    a, b, weights = rng.normal(size=(20, count, 3)), rng.normal(size=(count, 3)), rng.uniform(size=(20, count))
    weighted = [Rotation.align_vectors(x, b, w)[0].as_matrix() for x, w in zip(a, weights, strict=True)]
    assert_allclose(SO3.align_vectors(a, b, weights).as_matrix(), weighted, atol=1e-11)
    assert_allclose(SO3.align_vectors(a[0], b).as_matrix(), Rotation.align_vectors(a[0], b)[0].as_matrix(), atol=1e-11)


def test_one_pair_takes_the_shortest_turn(rng):
    for a, b in rng.normal(size=(200, 2, 3)) * [[1e-5], [1e3]]:
        expected = Rotation.align_vectors(a, b)[0].as_matrix()
        assert_allclose(SO3.align_vectors(a, b).as_matrix(), expected, atol=1e-9)
        assert_allclose(SO3.align_vectors([a, 2 * a, -a], [b, 3 * b, -b]).as_matrix(), expected, atol=1e-9)


@pytest.mark.parametrize("n", [2, 3, 4, 6])
@pytest.mark.parametrize("offset", [0, 1e-12, 1e-6])
def test_opposite_vectors_take_one_half_turn(n, offset, rng):
    b = np.vstack([np.eye(n), rng.normal(size=(50, n))])
    a = offset * rng.normal(size=b.shape) - b
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    R = SO(n).align_vectors(a[:, None], b[:, None])
    assert_allclose(R.apply(b), a, atol=1e-14)
    assert_allclose(np.linalg.norm(R.log(), axis=1), np.pi, atol=1e-4)


def test_no_information_gives_the_identity():
    assert_allclose(SO3.align_vectors(np.eye(3), -np.eye(3), np.zeros(3)).as_matrix(), np.eye(3), atol=1e-15)
    assert SO3.align_vectors(np.ones((0, 2, 3)), np.ones((2, 3))).shape == (0,)


@pytest.mark.parametrize(
    "a, b, weights, message",
    [
        (np.ones((2, 3)), np.ones((3, 3)), None, "same"),
        (np.ones((0, 3)), np.ones((0, 3)), None, "N > 0"),
        (1.0, 1.0, None, "shapes"),
        (np.ones((4, 2, 3)), np.ones((5, 2, 3)), None, "broadcast"),
        (np.eye(3), np.eye(3), [1, -1, 1], "negative"),
        (np.eye(3), np.eye(3), [1, 1], "needs 3"),
        (np.eye(3), np.eye(3), [1, np.nan, np.inf], r"nan in weights at index \(1,\)"),
        (np.eye(3), np.eye(3), [1, np.inf, np.inf], "more than one infinite weight"),
        (np.eye(3), np.diag([1, 1, np.nan]), None, r"nan in b at index \(2, 2\)"),
    ],
)
def test_bad_vectors_are_refused(a, b, weights, message):
    with pytest.raises(hv.InputError, match=message):
        SO3.align_vectors(a, b, weights)


@pytest.mark.parametrize("n", [2, 3, 4, 9])
def test_projection_is_the_svds(n, rng):
    M = rng.normal(size=(40, n, n))
    for scale in 1e-200, 1, 1e200:
        assert_allclose(SO(n).from_matrix(scale * M, project=True).as_matrix(), nearest(M), atol=1e-12)
    single = SO(n).from_matrix(M.astype(np.float32), project=True)
    assert single.dtype == np.float32
    assert_allclose(single.as_matrix(), nearest(M), atol=1e-4)
    M[7, 0, 0] = np.nan
    with pytest.raises(hv.InputError, match="index 7"):
        SO(n).from_matrix(M, project=True)


@pytest.mark.parametrize("M", [np.zeros((2, 2)), np.diag([1.0, -1]), np.array([[0.0, 3], [3, 0]])])
def test_in_the_plane_a_tie_goes_to_the_identity(M):
    assert_allclose(SO(2).from_matrix(M, project=True).as_matrix(), np.eye(2), atol=1e-15)


def test_projecting_a_pose_keeps_its_translation(rng):
    M = rng.normal(size=(4, 4))
    X = SE3.from_matrix(M, project=True)
    assert_allclose(X.as_matrix()[:3], np.column_stack([nearest(M[:3, :3]), M[:3, 3]]), atol=1e-14)


@pytest.mark.parametrize("n", [2, 3, 5])
def test_derivatives_of_the_projection(n, rng):
    W, M = rng.normal(size=(2, n, n))
    slope = hv.jacobian(lambda m: np.sum(W * SO(n).from_matrix(m.reshape(n, n), project=True).as_matrix()))
    curvature = hv.jacobian(slope)
    for matrix in np.eye(n), 2 * nearest(W), M, M * [-1, *[1] * (n - 1)], nearest(M) * [0, *[1] * (n - 1)]:
        m = matrix.ravel()
        assert_allclose(slope(m), differences(lambda x: np.sum(W * nearest(x)), matrix), atol=1e-6)
        assert_allclose(curvature(m), differences(slope, m), atol=1e-5, rtol=1e-6)


def test_one_pair_has_a_derivative(rng):
    a, b = rng.normal(size=(2, 3))

    def turned(a):
        return SO3.align_vectors(a, b).apply(b)

    assert_allclose(hv.jacobian(turned)(a), differences(turned, a), atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_quaternion_of_any_size_is_normalised(dtype):
    sizes = np.array([np.finfo(dtype).smallest_subnormal, np.finfo(dtype).tiny, 1e-16, 1, 1e16, np.finfo(dtype).max])
    assert_allclose(SO3.from_quat(np.outer(sizes, np.ones(4)).astype(dtype)).params, 0.5, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("count", [1, 2, 6])
def test_an_infinite_weight_aligns_its_pair_exactly_as_in_scipy(count, rng):
    a, b = rng.normal(size=(2, 20, count, 3))
    weights = rng.random((20, count))
    weights[np.arange(20), rng.integers(count, size=20)] = np.inf
    if count > 1:
        weights[-1] = 1  # in a batch, some may have none
    expected = [Rotation.align_vectors(*row)[0].as_matrix() for row in zip(a, b, weights, strict=True)]
    assert_allclose(SO3.align_vectors(a, b, weights).as_matrix(), expected, atol=1e-12)


@pytest.mark.parametrize("n", [2, 5])
def test_an_infinite_weight_is_the_limit_of_large_ones(n, rng):
    a, b = rng.normal(size=(2, 8, n))
    exact, nearly = (SO(n).align_vectors(a, b, [first, *range(1, 8)]) for first in (np.inf, 1e9))
    assert exact.approx_equal(nearly, 1e-5)
    assert_allclose(exact.apply(b[0]) / np.linalg.norm(b[0]), a[0] / np.linalg.norm(a[0]), atol=1e-14)


@pytest.mark.parametrize("G", [SO3, hv.SE(5)])
def test_a_problem_with_whole_array_steps_pickles(G, rng):
    X = G.random(rng=rng)
    problem = hv.Problem()
    x = problem.variable(X + np.full(G.dof, 0.1))
    problem.add(lambda x: G.from_matrix(x.as_matrix(), project=True) - X, x)
    assert pickle.loads(pickle.dumps(problem)).solve()[x].approx_equal(X, 1e-6)
