"""The rules for arguments and captured values, nesting, and users' own primitives."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatvee as hv
from hatvee import SE2, SE3, SO3
from hatvee.native import machine


@pytest.fixture
def kernels(monkeypatch):
    """A list that grows with each kernel that is made."""
    made, load = [], machine.load
    monkeypatch.setattr(machine, "load", lambda key, *rest: made.append(key) or load(key, *rest))
    return made


def test_one_number_per_row_must_be_annotated(rng):
    points, ranges = rng.normal(size=(1000, 3)), rng.normal(size=1000)
    with pytest.raises(hv.InputError, match="r: hv.Scalar"):
        hv.jit(lambda p, r: np.linalg.norm(p) - r)(points, ranges)

    def error(p, r: hv.Scalar):
        return np.linalg.norm(p) - r

    assert_allclose(hv.jit(error)(points, ranges), np.linalg.norm(points, axis=1) - ranges)


def test_one_number_per_row_must_not_be_captured(rng):
    points, ranges = rng.normal(size=(1000, 3)), rng.normal(size=1000)
    with pytest.raises(hv.InputError, match="captures.*hv.Scalar"):
        hv.jit(lambda p: np.linalg.norm(p) - ranges)(points)
    problem = hv.Problem()
    with pytest.raises(hv.InputError, match="captures.*hv.Scalar"):
        problem.add(lambda p: np.linalg.norm(p) - ranges, problem.variable(points))
    assert hv.jit(lambda p: np.linalg.norm(p) - ranges)(points[:5]).shape == (5, 1000)


def test_annotations_settle_doubtful_shapes(rng):
    def as_vector(p, v: "hv.Vector"):
        return p + v

    def as_matrix(K: hv.Matrix, p):
        return K @ p

    p, K = rng.normal(size=(3, 3)), rng.normal(size=(3, 3))
    assert_allclose(hv.jit(as_vector)(p, K[0]), p + K[0])
    assert_allclose(hv.jit(as_matrix)(K, p), p @ K.T)
    with pytest.raises(hv.InputError, match="hv.Matrix"):
        hv.jit(lambda K, p: K @ p)(K, rng.normal(size=(10, 3)))
    with pytest.raises(hv.InputError, match="'K' has shape"):
        hv.jit(as_matrix)(K[0], p)


def test_an_element_times_an_array_names_apply():
    for product in (lambda R, p: R @ p, lambda R, p: p @ R):
        for call in (product, hv.jit(product)):
            with pytest.raises(hv.InputError, match="apply"):
                call(SO3.identity(), np.ones(3))


class Camera(NamedTuple):
    pose: SE3
    focal: hv.Scalar


def test_tuples_keywords_and_plain_objects(rng):
    @hv.jit
    def project(camera, point, mode="pixels", offset=0.0):
        x = camera.pose.inverse().apply(point)
        return (camera.focal * x[:2] / x[2] + offset if mode == "pixels" else x), camera.pose

    camera, point = Camera(SE3.random(4, rng), rng.uniform(1, 2, 4)), (1.0, 2.0, 3.0)
    local = camera.pose.inverse().apply(point)
    pixels, pose = project(camera, point, offset=2)
    assert_allclose(pixels, camera.focal[:, None] * local[:, :2] / local[:, 2:] + 2)
    assert pose.approx_equal(camera.pose).all()
    assert_allclose(project(camera, point, "metres")[0], local)


def test_a_plain_function_sees_new_values_and_compiles_nothing(rng, kernels):
    def error(X, p):
        return gain * X.apply(p) - target

    for rows in (5, 50, 501):
        gain, target = rng.normal(), rng.normal(size=3)
        X, p = SE3.exp(rng.normal(size=(rows, 6))), rng.normal(size=(rows, 3))
        expected = gain * X.apply(p) - target
        if rows == 50:
            kernels.clear()
        assert_allclose(hv.value_and_jacobian(error)(X, p)[0], expected)
    assert kernels == []


def test_zeros_and_ones_are_part_of_the_formula():
    for scale in ([2.0, 3.0], [0.0, 3.0], [1.0, -1.0], [-1.0, 5.0], [2.0, 3.0]):
        assert hv.jit(lambda v: v * scale)([7.0, 9.0]).tolist() == [7 * scale[0], 9 * scale[1]]  # noqa: B023


def test_jit_keeps_its_trace():
    table = np.array([2.0, 3.0])
    scaled = hv.jit(lambda v: v * table)
    scaled(np.ones(2))
    table[:] = 7
    assert scaled(np.ones((5, 2)))[0].tolist() == [2, 3]
    assert hv.jacobian(scaled)(np.ones(2)).diagonal().tolist() == [2, 3]


def test_types_promote_as_in_numpy():
    f, single = hv.jit(lambda a, b: a * b * 2.5), np.ones(2, np.float32)
    assert f(single, single).dtype == f(single, 2.0).dtype == np.float32
    assert f(single, np.ones(2)).dtype == f(single, [1, 2]).dtype == f(single, np.arange(2)).dtype == np.float64


def test_jacobians_nest(rng):
    def outer(v):
        return hv.jacobian(lambda u: np.sin(u @ v))(v**2)

    v = rng.normal(size=3)
    s = np.sum(v**3)
    assert_allclose(hv.jacobian(outer)(v), np.cos(s) * np.eye(3) - np.sin(s) * np.outer(v, 3 * v**2))


def test_second_derivatives_at_the_identity():
    hessian = hv.jacobian(hv.jacobian(lambda tau: SO3.exp(tau).as_matrix()))(np.zeros(3))
    G = SO3.generators()
    assert_allclose(hessian, (np.einsum("aij,bjk->ikab", G, G) + np.einsum("bij,ajk->ikab", G, G)) / 2, atol=1e-15)


@pytest.mark.parametrize("count", [4, 20_000])
def test_a_captured_batch(count, rng):
    points, R = rng.normal(size=(count, 3)), SO3.random(rng=rng)
    gradient = hv.jacobian(lambda R: R.apply(points).sum())(R)
    assert_allclose(gradient, -np.ones(3) @ R.as_matrix() @ SO3.hat(points.sum(0)))


def test_the_same_argument_twice(rng):
    X = SE2.random(rng=rng)
    assert_allclose(hv.jacobian(lambda X: X @ X)(X), X.inverse().adjoint() + np.eye(3), atol=1e-14)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"wrt": 2}, "wrt is 2"), ({"wrt": "a"}, "wrt is 'a'"), ({"inputs": "up"}, "'up'"), ({"wrt": 1}, "argument 1")],
)
def test_bad_options(options, message):
    with pytest.raises(hv.InputError, match=message):
        hv.jacobian(lambda X, name: X, **options)(SO3.identity(), "text")


def test_a_primitive_inside_a_function(rng):
    grid, table = np.linspace(-10, 10, 21), rng.normal(size=21)

    def height(x: hv.Scalar):
        return np.interp(x, grid, table)

    ground = hv.primitive(height, lambda x: np.diff(table)[np.searchsorted(grid, x) - 1])

    def clearance(X):
        x, y = X.apply([0.5, 0.0])
        return 2 * (y - ground(x))

    X = SE2.random(7, rng)
    value, J = hv.value_and_jacobian(clearance)(X)
    assert_allclose(value, [clearance(x) for x in X])
    step = 1e-7 * rng.normal(size=(7, 3))
    assert_allclose((J * step).sum(-1), hv.jit(clearance)(X + step) - value, rtol=1e-4)
    with pytest.raises(hv.TraceError, match="no derivative"):
        hv.jacobian(hv.jacobian(clearance))(X)


def test_a_primitive_with_the_wrong_shape():
    with pytest.raises(hv.InputError, match=r"returned shape \(5, 3\).*\(5, 2\)"):
        hv.primitive(lambda v: v, None, shape=2)(np.ones((5, 3)))
