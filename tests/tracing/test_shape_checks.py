"""Ambiguous calls are refused with the annotation to add, and their neighbours are not."""

from functools import partial

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3

F, x = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([5.0, 6.0])


def test_a_matrix_without_its_annotation():
    def move(X, F):
        return X.translation + F @ X.translation

    def by_rows(X, F: hv.Vector):
        return move(X, F)

    X = SE2.from_xyangle([5, 6, 0])
    for function in (hv.jit(move), hv.jacobian(move), hv.jit(lambda X, F: hv.jit(move)(X, F))):
        with pytest.raises(hv.InputError, match="`F: hv.Matrix`"):
            function(X, F)
    problem = hv.Problem()
    with pytest.raises(hv.InputError, match="`F: hv.Matrix`"):
        problem.add(move, problem.variable(X), F)
    assert hv.jit(by_rows)(X, F).shape == (2, 2)
    assert hv.jit(move)(X.broadcast_to(2), F).shape == (2, 2)


def test_as_many_points_as_coordinates_are_still_points():
    X = SE2.from_xyangle([5, 6, 0])
    np.testing.assert_allclose(hv.jit(lambda X, p: X.apply(p))(X, F), F + x)
    np.testing.assert_allclose(hv.jacobian(lambda p, X: p @ X.translation)(F, X), [x, x])


def test_the_matrix_that_makes_a_vector_doubtful_is_named():
    with pytest.raises(hv.InputError, match="`K: hv.Matrix`"):
        hv.jit(lambda X, K, p: (K @ X.apply(p))[:2])(SE3.identity(), np.eye(3), np.ones(3))


@pytest.mark.parametrize("project", [lambda X, K: (K @ X.translation)[:2], lambda X, K: K[0, 0] * X.translation])
def test_a_matrix_beside_as_many_cameras_as_it_has_rows(project):
    problem = hv.Problem()
    with pytest.raises(hv.InputError, match="`K: hv.Matrix`"):
        hv.jit(project)(SE3.identity(3), np.eye(3))
    with pytest.raises(hv.InputError, match="`K: hv.Matrix`"):
        problem.add(project, problem.variable(SE3.identity(3)), np.eye(3))


@pytest.mark.parametrize("mark", [hv.Scalar | None, "hv.Scalar | None", "Optional[Scalar]"])
def test_an_optional_annotation(mark):
    def scaled(v: hv.Vector, s: mark = None, *, k=1.0):
        return k * s * v

    np.testing.assert_allclose(hv.jit(partial(scaled, k=2.0))(x, s=x), 2 * np.outer(x, x))


def test_a_term_that_captures_a_short_batch_of_measurements(rng):
    Z, corners = SE3.random(4, rng=rng), rng.normal(size=(4, 3))
    problem = hv.Problem()
    poses = problem.variable(SE3.identity(4))
    with pytest.raises(hv.InputError, match="Pass it as an argument"):
        problem.add(lambda X: X - Z, poses)
    assert problem.add(lambda X: X.apply(corners), poses).residual_shape == (4, 3)


@pytest.mark.parametrize("loss", [hv.Huber(1.0), hv.Graduated()])
def test_a_loss_on_samples_that_would_be_one_row(loss):
    problem, t = hv.Problem(), np.arange(8.0)
    line = problem.variable([0.0, 0.0])
    with pytest.raises(hv.InputError, match="`t: hv.Scalar`"):
        problem.add(lambda c, t, y: c[0] + c[1] * t - y, line, t, 2 * t, loss=loss)
    assert problem.add(lambda c, t, y: c[0] + c[1] * t - y, line, t, 2 * t).shape == ()
    assert problem.add(np.subtract, problem.variable(t), t, loss=loss).shape == ()


def test_an_annotation_that_contradicts_a_variable():
    def difference(a: hv.Scalar, b: hv.Scalar):
        return a - b

    def linear(A: hv.Matrix, a):
        return A @ a

    problem = hv.Problem()
    with pytest.raises(hv.InputError, match="scalar=True"):
        problem.add(difference, problem.variable(np.zeros(5)), np.arange(5.0))
    with pytest.raises(hv.InputError, match="reshape"):
        problem.add(linear, problem.variable(F), F)
    assert problem.add(difference, problem.variable(np.zeros(5), scalar=True), np.arange(5.0)).residual_shape == ()


def test_a_product_is_no_star():
    with pytest.raises(hv.InputError, match="X @ Y"):
        SE3.identity() * SE3.identity()
