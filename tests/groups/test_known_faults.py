"""Inputs on which other libraries have gone wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatvee as hv
from hatvee import SE2, SE3, SO2, SO3


def close(actual, expected, atol):
    assert_allclose(actual, expected, rtol=0, atol=atol)


def test_log_near_a_half_turn():
    v = (np.pi - np.logspace(-1, -12, 12))[:, None] * np.array([1, 2, 3]) / np.sqrt(14)
    close(SO3.exp(v).log(), v, 2e-15)
    close(SO3.from_matrix(SO3.exp(v).as_matrix()).log(), v, 2e-15)


def test_matrix_printed_with_six_digits():
    M = [[-0.0309726, -0.789768, -0.612625], [-0.787144, -0.358463, 0.501909], [-0.615993, 0.497768, -0.610558]]
    close(SO3.from_matrix(M).log(), [-2.184697, 1.777599, 1.384980], 2e-6)


@pytest.mark.parametrize("axis", [(0, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, -1, 0), (1, 1, 1), (-1, 2, 3)])
def test_exact_half_turn(axis):
    u = np.array(axis) / np.linalg.norm(axis)
    log = SO3.from_matrix(2 * np.outer(axis, axis) / np.dot(axis, axis) - np.eye(3)).log()
    close(log * np.sign(log @ u), np.pi * u, 2e-15)


@pytest.mark.parametrize("sine", [0.0, -0.0])
def test_half_turn_of_the_plane_is_plus_pi(sine):
    assert SO2.from_params([-1, sine]).log() == np.pi


@pytest.mark.parametrize("angle", [1e-8, 1e-20, 1e-200])
def test_tiny_angle(angle):
    assert_allclose(SO3.from_matrix([[1, -angle, 0], [angle, 1, 0], [0, 0, 1]]).log(), [0, 0, angle], rtol=1e-15)
    assert_allclose(SO3.from_quat([0, 0, -angle / 2, -1]).log(), [0, 0, angle], rtol=1e-15)


def test_gradient_at_the_identity():
    close(hv.jacobian(lambda v: SO3.exp(v).as_matrix()[1, 0])(np.zeros(3)), [0, 0, 1], 1e-16)


def test_second_derivative_at_the_identity():
    hessian = hv.jacobian(hv.jacobian(lambda v: np.trace(SO3.exp(v).as_matrix())))
    close(hessian(np.zeros(3)), -2 * np.eye(3), 1e-15)


def test_small_angle_branch():
    assert_allclose([SO3.jl([1e-8, 0, 0])[1, 2], SO3.jl_inv([1e-8, 0, 0])[1, 2]], [-5e-9, 5e-9], rtol=1e-15)


@pytest.mark.parametrize("a", [1e-6, 1e-11])
def test_small_angle_branch_of_poses(a):
    assert_allclose(SE3.exp([1, 0, 0, 0, 0, a]).translation[1], a / 2, rtol=1e-12)
    assert_allclose(SE2.exp([1, 0, a]).translation[1], a / 2, rtol=1e-12)


def test_drift():
    R = SO3.identity()
    for _ in range(1000):
        R = R + [0.001, 0, 0]
    close(R.as_quat(), [np.sin(0.5), 0, 0, np.cos(0.5)], 1e-13)
    close(np.linalg.norm(R.as_quat()), 1, 3e-16)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("G", [SO2, SO3, SE2, SE3], ids=str)
def test_long_chain_stays_on_the_group(G, dtype, rng):
    X = step = G.random(16, rng).astype(dtype)
    for _ in range(5000):
        X = X @ step
    R = X.as_matrix()[:, : G.point_size, : G.point_size]
    close(R.swapaxes(-1, -2) @ R - np.eye(G.point_size), 0, 16 * np.finfo(dtype).eps)


def test_jacobian_of_log_is_not_left_out():
    J = hv.jacobian(lambda a, b, z: (a.inverse() @ b) - z, wrt=1)(SO3.identity(), SO3.exp([0, 0, 1]), SO3.identity())
    close(J, [[0.915244, -0.5, 0], [0.5, 0.915244, 0], [0, 0, 1]], 1e-6)


def test_translation_of_exp_depends_on_the_angle_at_zero():
    J = hv.jacobian(lambda tau: SE3.exp(tau).translation)([1, 0, 0, 0, 0, 0])
    close(J, [[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0.5], [0, 0, 1, 0, -0.5, 0]], 1e-16)


def test_derivative_is_local_and_not_by_coordinates():
    J = hv.jacobian(lambda X: np.linalg.norm(X.translation))(SE2.from_xyangle([0, 1.2, np.pi / 6]))
    close(J, [0.5, np.sqrt(3) / 2, 0], 1e-15)


def test_quaternion_order():
    q = [0, 0, 0.3826834, 0.9238795]
    close(SO3.from_quat(q).apply([1, 0, 0]), [0.707107, 0.707107, 0], 1e-6)
    close(SO3.from_quat(q, scalar_first=True).apply([1, 0, 0]), [-1, 0, 0], 1e-6)


def test_one_number_per_row(rng):
    def annotated(p, r: hv.Scalar):
        return np.linalg.norm(p) - r

    points, ranges = rng.normal(size=(1000, 3)), rng.normal(size=1000)
    with pytest.raises(hv.InputError, match=r"hv\.Scalar"):
        hv.jit(lambda p, r: np.linalg.norm(p) - r)(points, ranges)
    close(hv.jit(annotated)(points, ranges), np.linalg.norm(points, axis=1) - ranges, 1e-14)


def test_nearby_poses_far_from_the_origin(rng):
    R, t, offset = SO3.random(rng=rng), np.array([4.5e6, 5e5, 100]), np.array([0.25, -0.5, 0.125])
    X, Y = SE3.from_parts(rotation=R, translation=t), SE3.from_parts(rotation=R, translation=t + offset)
    close((Y - X)[:3], R.as_matrix().T @ offset, 1e-15)


def test_poses_are_not_the_product_of_translations_and_rotations():
    tau = [1, 0, 0, 0, 0, np.pi / 2]
    close(hv.Product(position=hv.Rn(3), rotation=SO3).exp(tau).position, [1, 0, 0], 0)
    close(SE3.exp(tau).translation, [2 / np.pi, 2 / np.pi, 0], 1e-15)
