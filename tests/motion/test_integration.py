from itertools import accumulate

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.spatial.transform import Rotation, Slerp

import hatvee as hv
from hatvee import SE2, SE3, SO3
from hatvee.native import machine


def times_on(side):
    return (lambda a, b: a @ b) if side == "right" else (lambda a, b: b @ a)


def test_law_8_the_exponential_solves_the_linear_equation(G, side, rng):
    X0, tau, t = G.random(rng=rng), 0.5 * rng.normal(size=G.dof), np.linspace(0, 1, 4)
    A, shape = G.hat(tau), (G.matrix_size,) * 2
    rate = lambda t, M: times_on(side)(M.reshape(shape), A).ravel()  # noqa: E731
    solved = solve_ivp(rate, (0, 1), X0.as_matrix().ravel(), "DOP853", t, rtol=1e-12, atol=1e-12)
    expected = solved.y.T.reshape(-1, *shape)
    assert_allclose(X0.plus(t[:, None] * tau, side).as_matrix(), expected, atol=1e-9)
    assert_allclose(hv.integrate(X0, [tau] * 3, 1 / 3, side).as_matrix(), expected, atol=1e-9)


def test_law_26_constant_velocity_however_the_time_is_cut(G, side, rng):
    X0, v, dt = G.random(rng=rng), 0.5 * rng.normal(size=G.dof), rng.uniform(0, 0.02, 150)
    path = hv.integrate(X0, np.tile(v, (150, 1)), dt, side)
    t = np.append(0, np.cumsum(dt))
    assert_allclose(path.as_matrix(), times_on(side)(X0.as_matrix(), expm(t[:, None, None] * G.hat(v))), atol=1e-12)


def test_law_27_piecewise_constant_velocity(G, side, rng):
    X0, v, dt = G.random(rng=rng), rng.normal(size=(70, G.dof)), rng.uniform(0, 0.2, 70)
    path = hv.integrate(X0, v, dt, side)
    steps = expm(G.hat(v * dt[:, None]))
    assert_allclose(path.as_matrix(), list(accumulate(steps, times_on(side), initial=X0.as_matrix())), atol=1e-12)
    commutes = not G.bracket(v[0], v[1]).any()
    assert path[-1].approx_equal(X0.plus(dt @ v, side)) == commutes


@pytest.mark.parametrize("n", [0, 1, 15, 16, 17, 31, 32, 33, 62, 63, 64, 255, 256, 257, 512, 513, 1023, 1024, 4097])
def test_any_number_of_steps(n, rng):
    X0, v = SE2.random(rng=rng), rng.normal(size=(n, 3))
    path = hv.integrate(X0, v, 0.1)
    assert path.shape == (n + 1,)
    assert (path[0].params == X0.params).all()
    assert_allclose(path[1:] - path[:-1], 0.1 * v, atol=1e-13)


@pytest.mark.parametrize(("start", "own"), [((), (4,)), ((4,), ()), ((2, 1), (3,)), ((3,), (2, 1)), ((0,), ())])
def test_batch_axes_follow_time(start, own, rng):
    X0, v, dt = SE3.random(start, rng), rng.normal(size=(20, *own, 6)), rng.uniform(size=20)
    path, X = hv.integrate(X0, v, dt), X0
    for k in range(20):
        X = X + v[k] * dt[k]
    assert path.shape == (21, *X.shape)
    assert_allclose(path[-1].as_matrix(), X.as_matrix(), atol=1e-12)


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-12), (np.float32, 5e-4)])
def test_a_million_steps_stay_on_the_group(dtype, error):
    v = np.broadcast_to(np.array([0.25, -0.5, 1], dtype), (10**6, 3))
    path = hv.integrate(SO3.identity().astype(dtype), v, 2.0**-10)
    assert path.dtype == dtype
    assert abs(np.linalg.norm(path.params, axis=1) - 1).max() < 4 * np.finfo(dtype).eps
    exact = Rotation.from_rotvec(v[0].astype(float) * 10**6 * 2.0**-10)
    assert (Rotation.from_quat(path[-1].params).inv() * exact).magnitude() < error


def test_a_new_number_of_steps_compiles_nothing(monkeypatch, rng):
    X0, v = hv.Product(turn=SO3, shift=hv.Rn(1)).identity(), rng.normal(size=(1000, 4))
    hv.integrate(X0, v[:2], 0.1)
    monkeypatch.setattr(machine, "load", lambda *_: pytest.fail("a kernel was compiled"))
    assert [len(hv.integrate(X0, v[:n], 0.1)) for n in range(1, 1000, 7)] == list(range(2, 1001, 7))


def test_integrate_can_be_differentiated(rng):
    def end(v: hv.Matrix):
        return hv.integrate(SO3.identity(), v, 0.1)[-1]

    v = rng.normal(size=(10, 3))
    assert_allclose(hv.jacobian(end)(v)[:, -1], 0.1 * SO3.jr(0.1 * v[-1]), atol=1e-14)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.eye(3), np.zeros((4, 3)), 1), "X0 has the type ndarray"),
        ((SO3.identity(), np.zeros(3), 1), r"must be \(n, 3\)"),
        ((SO3.identity(), np.zeros((4, 3)), np.ones(5)), r"dt has shape \(5,\)"),
        ((SO3.identity(5), np.zeros((5, 9, 3)), 1), "time is the velocities' first axis"),
        ((SO3.identity(), [[0, 0, 0], [0, np.nan, 0]], 1), "at index 1: every number must be finite"),
        ((SO3.identity(), np.zeros((4, 3)), 1, "body"), "the side is 'body'"),
    ],
)
def test_integrate_refuses(args, message):
    with pytest.raises(hv.InputError, match=message):
        hv.integrate(*args)


@pytest.mark.parametrize("group", [SO3, SE3, hv.Rn(3)], ids=repr)
def test_the_ode_integrator_has_order_four(group, side, rng):
    X0, (a, b), n = group.random(rng=rng), rng.normal(size=(2, group.dof)), group.matrix_size
    W = rng.normal(size=(group.dof, n * n)) / 3

    def field(M, t):
        return a * np.sin(2 * t) + b * np.cos(W @ M.ravel())

    def rate(t, M):
        return times_on(side)(M.reshape(n, n), group.hat(field(M, t))).ravel()

    exact = solve_ivp(rate, (0, 1), X0.as_matrix().ravel(), "DOP853", rtol=1e-13, atol=1e-13).y[:, -1]
    errors = []
    for steps in 16, 32, 64:
        path = hv.integrate_ode(lambda X, t: field(X.as_matrix(), t), X0, np.linspace(0, 1, steps + 1), side=side)
        errors.append(np.linalg.norm(path[-1].as_matrix().ravel() - exact))
    assert_allclose(-np.diff(np.log2(errors)), 4, atol=0.15)
    assert_allclose(group.from_params(path.params).params, path.params, atol=1e-15)


def test_the_ode_integrator_takes_batches_and_runs_backwards():
    def spin(X, t, rate: hv.Scalar):
        return [rate * t]

    path = hv.integrate_ode(spin, hv.SO2.identity(), [0, -0.5, -1], np.array([1.0, 2.0]))
    assert_allclose(path.log()[..., 0], [[0, 0], [0.125, 0.25], [0.5, 1]], atol=1e-15)


def test_the_ode_integrator_sees_what_the_velocity_captures_now():
    for rate in [0.5, 0.25, 2.0], [0.3, 0.7, 0.2]:  # as long as the batch
        path = hv.integrate_ode(lambda X, t: np.array(rate), SO3.identity(3), [0, 0.5, 1])  # noqa: B023
        assert_allclose(path[-1].log(), [rate] * 3, atol=1e-14)
    assert hv.integrate_ode(lambda X, t: [1, 0, 0], SO3.identity(3), [2.0]).shape == (1, 3)


def test_the_ode_integrator_can_be_differentiated():
    def end(v):
        return hv.integrate_ode(lambda X, t, gain: gain * v, SO3.identity(), [0, 0.5, 1], 2.0)[-1]

    v = np.array([0.1, -0.2, 0.3])
    assert_allclose(hv.jacobian(end)(v), 2 * SO3.jr(2 * v), atol=1e-14)


def test_the_ode_integrator_takes_a_numpy_start_beside_tensors(rng):
    torch = pytest.importorskip("torch")
    X0, rates = SO3.random(rng=rng), rng.normal(size=(2, 3))
    w = torch.tensor(rates, requires_grad=True)
    path = hv.integrate_ode(lambda X, t, w: w, X0, [0, 0.1, 0.3], w)
    assert_allclose(path.params.detach(), (X0 + np.multiply.outer([0, 0.1, 0.3], rates)).params, atol=1e-14)
    (path[-1] - X0).sum().backward()
    assert_allclose(w.grad, np.full((2, 3), 0.3))


def test_the_ode_integrator_refuses():
    with pytest.raises(hv.InputError, match=r"velocity has shape \(\); for SO3"):
        hv.integrate_ode(lambda X, t: t, SO3.identity(), [0, 1])
    with pytest.raises(hv.InputError, match="not finite at t = 2.0"):
        hv.integrate_ode(lambda X, t: [np.sqrt(1 - t)], hv.SO2.identity(), [0, 1, 2, 3])


def test_interpolate_follows_the_geodesic(G, rng):
    X, tau, t = G.random((4, 1), rng), 0.3 * rng.normal(size=G.dof), np.array([0, 0.3, 1, -0.5, 2])
    expected = X.as_matrix() @ expm(t[:, None, None] * G.hat(tau))
    assert_allclose(hv.interpolate(X, X + tau, t).as_matrix(), expected, atol=1e-12)


def test_interpolate_is_slerp_whatever_the_quaternions_sign(rng):
    ends, t = Rotation.random(2, rng=rng), rng.uniform(size=20)
    X, Y = SO3.from_quat(ends.as_quat(canonical=True) * [[1], [-1]])
    assert_allclose(hv.interpolate(X, Y, t).as_matrix(), Slerp([0, 1], ends)(t).as_matrix(), atol=1e-14)


def test_interpolate_is_traceable_and_checks_its_input(rng):
    X, Y = SE3.random(2, rng)
    assert_allclose(hv.jacobian(hv.interpolate, wrt=2)(X, Y, 0.3), Y - X, atol=1e-13)
    with pytest.raises(hv.InputError, match="SE3 and SO3"):
        hv.interpolate(X, Y.rotation, 0.5)
    with pytest.raises(hv.InputError, match="it needs elements"):
        hv.interpolate(SE3, SE3, 0.5)
    with pytest.raises(hv.InputError, match="finite"):
        hv.interpolate(X, Y, np.nan)


def test_a_float32_state_does_not_round_the_times():
    start, X0 = 1.4e9, SO3.identity().astype(np.float32)
    path = hv.integrate_ode(lambda X, t: [0, 0, t - start], X0, start + np.arange(9) / 8)
    assert_allclose(path[-1].log(), [0, 0, 0.5], atol=1e-12)
