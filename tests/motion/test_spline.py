import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline, make_lsq_spline
from scipy.linalg import expm

import hatvee as hv
from hatvee import SE3, SO3, Spline


def random_spline(group, rng, degree=3, t0=2.0):
    return Spline(hv.integrate(group.random(rng=rng), rng.normal(size=(9, group.dof)), 0.3), t0, 0.5, degree)


def knots(spline):
    return spline.t0 + spline.dt * np.arange(-spline.degree, len(spline.controls) + 1)


@pytest.mark.parametrize("degree", [1, 2, 3, 5, 9])
def test_on_vectors_it_is_scipys_spline(degree, rng):
    spline = random_spline(hv.Rn(2), rng, degree)
    t, expected = np.linspace(spline.t0, spline.end, 50), BSpline(knots(spline), spline.controls.params, degree)
    for order, found in enumerate([spline.at(t).params, spline.velocity(t), spline.acceleration(t)]):
        assert_allclose(found, expected(t, order), atol=1e-13)


def test_on_a_group_it_is_the_cumulative_product_with_exact_derivatives(G, rng):
    spline = random_spline(G, rng)
    t, h = np.array([2.1, 3.0, 4.4]), 1e-5
    weights = 1 - BSpline.design_matrix(t, knots(spline), 3).toarray().cumsum(1)[:, :-1]
    expected = spline.controls[0].as_matrix()
    for weight, d in zip(weights.T, spline.controls[1:] - spline.controls[:-1], strict=True):
        expected = expected @ expm(G.hat(weight[:, None] * d))
    assert_allclose(spline.at(t).as_matrix(), expected, atol=1e-12)
    assert_allclose(spline.velocity(t), (spline.at(t + h) - spline.at(t - h)) / (2 * h), atol=1e-8)
    assert_allclose(spline.acceleration(t), (spline.velocity(t + h) - spline.velocity(t - h)) / (2 * h), atol=1e-4)


def test_derivatives_on_either_side_are_those_in_a_traced_time(side, rng):
    spline, t = random_spline(SE3, rng, degree=2), np.array([2, 2.7, 6])

    def velocity(t: hv.Scalar):
        return spline.velocity(t, side)

    assert_allclose(hv.jacobian(spline.at, output=side)(t), spline.velocity(t, side), atol=1e-12)
    assert_allclose(hv.jacobian(velocity)(t), spline.acceleration(t, side), atol=1e-12)


def test_shapes_epochs_and_pickling(rng):
    near = random_spline(SO3, rng, t0=0.0)
    far = pickle.loads(pickle.dumps(Spline(list(near.controls), 1403715529.0, near.dt)))
    t = np.arange(6).reshape(2, 3) / 2 + 2.0**-22
    assert (far.at(far.t0 + t).params == near.at(t).params).all()
    assert near.velocity(t).shape == (2, 3, 3)
    assert near.at([]).shape == (0,)
    assert Spline(near.controls.astype(np.float32), 0, 0.5).at(0.3).dtype == np.float32


def test_fit_on_vectors_is_linear_least_squares(rng):
    t, values = np.linspace(0, 3, 100), rng.normal(size=(100, 2))
    spline = Spline.fit(t, hv.Rn(2).exp(values), dt=0.5)
    assert_allclose(spline.controls.params, make_lsq_spline(t, values, knots(spline)).c, atol=1e-8)


@pytest.mark.parametrize(("group", "t0"), [(SO3, 0.0), (SE3, 1403715529.0), (hv.SO(4), 0.0)], ids=repr)
def test_fit_recovers_a_spline(group, t0, rng):
    truth = random_spline(group, rng, t0=t0)
    t = rng.permutation(np.linspace(truth.t0, truth.end, 80))
    assert abs(Spline.fit(t, truth.at(t), truth.dt).controls - truth.controls).max() < 1e-8


@pytest.mark.parametrize("kind", ["gap", "sliver", "sparse"])
def test_fit_stays_calm_where_samples_are_few(kind, rng):
    t = {
        "gap": np.r_[0:2.005:0.01, 3.99:6:0.01],
        "sliver": np.r_[0:6.015:0.01],
        "sparse": np.r_[0:6.1:0.3],
    }[kind]
    v = np.array([0.3, -0.2, 0.4])
    spline = Spline.fit(t, SO3.exp(t[:, None] * v) + 1e-3 * rng.normal(size=(len(t), 3)), dt=0.2)
    everywhere = np.linspace(spline.t0, spline.end, 500)
    assert abs(spline.at(everywhere) - SO3.exp(everywhere[:, None] * v)).max() < 0.03


def test_fit_is_the_same_in_millimetres(rng):
    t = np.linspace(0, 4, 200)
    X = SE3.exp(np.outer(t, [5, 0, 0, 0, 0, 0.3])) + rng.normal(size=(200, 6)) * np.repeat([0.02, 0.001], 3)
    metres, millimetres = (Spline.fit(t, SE3.from_parts(X.rotation, k * X.translation), 0.5) for k in (1, 1000))
    assert_allclose(millimetres.controls.params / [1000, 1000, 1000, 1, 1, 1, 1], metres.controls.params, atol=1e-7)
    assert_allclose(millimetres.velocity(t)[:, 5], 0.3, atol=0.01)


@pytest.mark.parametrize("rate", [7, 10, 4 * np.pi, 40])
def test_fit_never_aliases_a_fast_turn(rate):
    t = np.linspace(0, 4, 200)
    with pytest.raises(hv.InputError, match="well under π"):
        Spline.fit(t, SO3.exp(np.outer(t, [0, 0, rate])), 0.5)


def test_controls_as_variables_of_a_gyroscope_problem(rng):
    truth = random_spline(SO3, rng)
    t = np.linspace(truth.t0, truth.end, 60)
    guess, problem = Spline(SO3.identity(10), truth.t0, truth.dt), hv.Problem()
    controls = problem.variable(guess.controls)
    problem.add(lambda segment, rate: segment.velocity() - rate, guess.segment(t, controls), truth.velocity(t))
    problem.add(lambda segment, R: segment.pose() - R, guess.segment(t[0], controls), truth.at(t[0]))
    assert abs(problem.solve()[controls] - truth.controls).max() < 1e-7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Spline(SO3.identity(3), 0, 1), "with n > 3"),
        (lambda: Spline(SO3.identity(5), 0, 0), "dt is 0; it must be one number above 0"),
        (lambda: Spline(SO3.identity(5), 0, 1, degree=2.5), "the degree is 2.5"),
        (lambda: Spline(np.zeros((5, 3)), 0, 1), "elements of a group"),
        (lambda: Spline(SO3.identity(5), 0, 1).velocity([1, 2.5]), "2.5 at index 1; it must be from 0.0 to 2.0"),
        (lambda: Spline(SO3.identity(5), 0, 1).segment(1, SO3.identity(6)), r"batch shape \(5,\)"),
        (lambda: Spline(SO3.identity(5), 1.4e9, 1).at(np.float32(1.4e9)), "float32.*steps of 128 s"),
        (lambda: Spline.fit([0, 1], SO3.identity(2), 1e-15), "bytes of memory"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(hv.HatveeError, match=message):
        call()


@pytest.mark.parametrize("degree", [1, 3, 5])
def test_fit_copes_with_few_and_noisy_rotations(degree, rng):
    for n in 1, 2, 10, 11, 17, 30:
        t, R = np.arange(n) / 10, SO3.exp(0.2 * rng.normal(size=(n, 3)))
        spline = Spline.fit(t, R, 0.5, degree)
        assert np.sum((spline.at(t) - R) ** 2) < np.sum(R.log() ** 2)


def test_a_second_number_is_named_as_a_wrong_side():
    spline = Spline(SO3.identity(4), 0, 1)
    for derivative in spline.velocity, spline.acceleration:
        with pytest.raises(hv.InputError, match="the side is 0.1; it must be 'right' or 'left'"):
            derivative(0.5, 0.1)


def test_a_spline_keeps_float32():
    spline, t = Spline(SE3.random(5, rng=0).astype(np.float32), 0, 1), np.array([0.5], np.float32)
    assert spline.at(t).dtype == spline.velocity(t).dtype == spline.acceleration(t).dtype == np.float32
