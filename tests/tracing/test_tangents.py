"""Jacobians where the elementary blocks meet operations on `params`: parts, batches, sides and second derivatives."""

import pickle

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO2, SO3, Sim3

State = hv.Product(bias=hv.Rn(2), state=SE23, turn=SO3)
ANGLES = [0, 1e-12, 1e-6, 0.1, 0.505, 0.506, 1 - 1e-9, 1 + 1e-9, 2, np.pi - 1e-6, np.pi - 1e-12]
MANY = SE3.random(3, rng=5)


def differences(f, X, inputs="right", output="right"):
    """The Jacobian by its definition, from differences of the fourth order."""
    centre = f(X)

    def change(step):
        moved = f(X.plus(step, inputs))
        return moved.minus(centre, output) if isinstance(centre, hv.Manifold) else moved - centre

    h = 1e-3
    columns = [(8 * (change(e) - change(-e)) - (change(2 * e) - change(-2 * e))) / (12 * h) for e in h * np.eye(X.dof)]
    return np.stack(columns, axis=-1)


MIXED = {
    "rotation and translation": (SE3, lambda X: X.rotation.inverse().apply(X.translation) + X.apply([1.0, 2, 3])),
    "assembled": (SE3, lambda X: SE3.from_parts(X.rotation, 2 * X.translation).between(X.inverse())),
    "pose of a state": (SE23, lambda X: X.pose @ SE3.exp(np.hstack([X.velocity, X.rotation.log()]) / 3)),
    "rotation of a similarity": (Sim3, lambda X: (X @ X).rotation.log() * X.scale + X.inverse().apply([1.0, 2, 3])),
    "parts of a product": (State, lambda X: X.turn.between((X @ X).state.pose.rotation) + np.hstack([X.bias, 1.0])),
    "a batch inside": (SE3, lambda X: (X @ MANY).inverse()),
    "one of a batch": (SE3, lambda X: SE3.stack([X, X.inverse()])[1] @ (MANY @ X)[2]),
    "shuffled numbers": (SO3, lambda R: R @ SO3.from_quat(R.params[::-1])),
    "the plane": (SE2, lambda X: X.inverse() + X.rotation.log() * np.array([0.1, 0.2, 0.3])),
}


@pytest.mark.parametrize("case", MIXED)
@pytest.mark.parametrize("sides", [("right", "left"), ("left", "right")])
def test_blocks_mix_with_other_operations(case, sides):
    group, f = MIXED[case]
    X = group.exp(np.random.default_rng(0).normal(0, 0.5, group.dof))
    J = hv.jacobian(f, 0, *sides)(X)
    np.testing.assert_allclose(J, differences(f, X, *sides), atol=1e-9)


@pytest.mark.parametrize("group", [SO3, SE3, SE23])
def test_the_jacobian_of_log_keeps_its_digits(group):
    tau = np.random.default_rng(1).normal(size=(len(ANGLES), group.dof))
    theta = tau[:, :3] if group is SO3 else tau[:, 3:6]
    theta *= (ANGLES / np.linalg.norm(theta, axis=1))[:, None]
    X = group.exp(tau)
    np.testing.assert_allclose(hv.jacobian(group.log)(X), group.jr_inv(X.log()), rtol=0, atol=4e-15)


@pytest.mark.parametrize("angle", [0, 0.7, 3.1])
def test_second_derivatives(angle):
    Z = SE3.random(rng=2)
    X = Z + np.array([1, 2, 3, 0.6 * angle, 0, 0.8 * angle])
    first = hv.jacobian(error_from, 0)
    second = hv.jacobian(first, 0)
    np.testing.assert_allclose(second(X, Z), differences(lambda X: first(X, Z), X), atol=1e-8)


def error_from(X, Z):
    return Z - X


def test_one_argument_on_both_sides():
    X, Z = SE2.random(2, rng=3)
    right, left = hv.jacobian(error_from, (0, 0), ("right", "left"))(X, Z)
    np.testing.assert_allclose(right, -SE2.jl_inv(Z - X), atol=1e-14)
    np.testing.assert_allclose(left @ X.adjoint(), right, atol=1e-14)


def test_a_discarded_branch_may_hold_nan():
    def f(X, s):
        return np.where(s > 0, (X + np.sqrt(s * X.translation[0]) * np.ones(6)).log(), X.log())

    X = SE3.exp([1, 2, 3, 0.1, 0.2, 0.3])
    np.testing.assert_allclose(hv.jacobian(f)(X, -1.0), SE3.jr_inv(X.log()), atol=1e-14)


def test_an_edge_far_from_the_origin_keeps_its_digits():
    A = SE3.from_parts(SO3.random(rng=0), [1.0, 2.0, 3.0])
    B = SE3.from_parts(SO3.random(rng=1), [2.0, 0.5, 4.0])
    far = SE3.from_parts(translation=[2.0**30] * 3)
    J = hv.jacobian(error_from, (0, 1))
    np.testing.assert_allclose(J(far @ A, far @ B), J(A, B), rtol=0, atol=1e-14)


def test_a_group_may_use_a_rotations_formula_off_its_manifold():
    class Spiral(hv.Group):
        """Complex numbers of any length."""

        dof, param_size, matrix_size = 2, 2, 2

        def _compose(self, other):
            return self._of(SO2._of(self.params).apply(other.params))

        @classmethod
        def _exp(cls, tau):
            return cls._of(np.exp(tau[0]) * SO2.exp(tau[1:]).params)

    def square(X):
        return (X @ X).params

    X = Spiral.exp([0.3, 0.4])
    np.testing.assert_allclose(hv.jacobian(square)(X), differences(square, X), atol=1e-9)


def test_a_pickled_problem_takes_the_same_steps():
    problem = hv.Problem()
    X = problem.variable(SE3.identity())
    problem.add(error_from, X, MANY, sigma=1)
    copy, X_copy = pickle.loads(pickle.dumps((problem, X)))
    np.testing.assert_array_equal(copy.solve()[X_copy].params, problem.solve()[X].params)
