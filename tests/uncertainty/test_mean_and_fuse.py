import gtsam
import numpy as np
import pytest
from scipy.optimize import least_squares

import hatvee as hv
from hatvee import SE2, SE3, SO2, SO3, Gaussian, InputError


def test_the_mean_is_gtsams_karcher_mean(rng):
    samples = SO3.exp([0, 0, np.pi]) + 0.4 * rng.standard_normal((50, 3))
    expected = gtsam.FindKarcherMeanRot3([gtsam.Rot3(M) for M in samples.as_matrix()])
    np.testing.assert_allclose(hv.mean(samples).as_matrix(), expected.matrix(), atol=1e-3)
    assert hv.mean(list(samples)).approx_equal(hv.mean(samples))


def test_an_outlier_in_first_place_leads_to_no_local_minimum():
    angles = np.array([3.0, -0.5, -0.4, -0.3, 0.3, 0.4, 0.5])
    np.testing.assert_allclose(hv.mean(SO2.from_angle(angles)).log(), angles.mean())


@pytest.mark.parametrize("count", [15, 16, 1000, 5000])
def test_samples_without_weight_do_not_give_the_start(count):
    angles, weights = np.full(count, 3.0), np.zeros(count)
    angles[-7:], weights[-7:] = [3.0, -0.5, -0.4, -0.3, 0.3, 0.4, 0.5], 1e-200
    np.testing.assert_allclose(hv.mean(SO2.from_angle(angles), weights).log(), 3 / 7)


def test_means_along_any_axis_of_a_large_batch(rng):
    samples = SE2.random((2, 1), rng=rng) + 0.2 * rng.standard_normal((2, 20000, 3))
    weights = rng.random((2, 20000))
    centres = hv.mean(samples, weights, axis=-1)
    np.testing.assert_allclose(np.einsum("ij,ijk->ik", weights, samples - centres[:, None]), 0, atol=1e-8)


@pytest.mark.parametrize("batch", [(0,), (3,), (2, 2), (40,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_mean_of_a_batch_is_its_own(batch, dtype, rng):
    X = SO3.exp(rng.normal(0, 0.3, (7, *batch, 3))).astype(dtype)
    for weights in None, rng.random(7), rng.random((7, *batch)):
        means = hv.mean(X, weights)
        w = np.ones(7) if weights is None else weights
        assert means.shape == batch and means.dtype == dtype
        np.testing.assert_allclose(np.einsum("i...,i...j->...j", w, X - means), 0, atol=300 * np.finfo(dtype).eps)


def test_means_settle_far_from_the_origin_and_when_widely_spread(rng):
    far = SE3.from_parts(translation=[5e5, 5e6, 100]) + 0.3 * rng.standard_normal((100, 6))
    for samples, tolerance in ((far, 1e-7), (SO3.random(1000, rng=rng), 1e-12), (SE3.random(200, rng=rng), 1e-12)):
        np.testing.assert_allclose((samples - hv.mean(samples)).mean(0), 0, atol=tolerance)
    assert hv.mean(far[:1]).approx_equal(far[0])


@pytest.mark.parametrize("kind", ["close", "uniform", "weighted", "directions"])
def test_the_mean_of_many_is_exact_though_a_subsample_guides_it(kind, rng):
    n = 40_000
    close = SO3.exp([0, 0, np.pi]) + 0.3 * rng.standard_normal((n, 3))
    directions = hv.Sphere(3).from_vector(rng.standard_normal((n, 3)) + [0, 0, 0.5])
    samples = {"uniform": SO3.random(n, rng=rng), "directions": directions}.get(kind, close)
    weights = rng.random(n) ** 1000 if kind == "weighted" else np.ones(n)
    np.testing.assert_allclose(weights @ (samples - hv.mean(samples, weights)) / weights.sum(), 0, atol=1e-13)


@pytest.mark.parametrize("M", [SO2, SE2, hv.Sim3, hv.SE23, hv.SO(5), hv.Rn(40), hv.Sphere(4)])
@pytest.mark.parametrize("spread", [1e-3, 0.5])
def test_the_mean_balances_on_any_manifold(M, spread, rng):
    samples, weights = M.random(rng=rng) + spread * rng.standard_normal((60, M.dof)), rng.random(60)
    np.testing.assert_allclose((samples - hv.mean(samples)).mean(0), 0, atol=1e-13)
    np.testing.assert_allclose(weights @ (samples - hv.mean(samples, weights)) / weights.sum(), 0, atol=1e-13)


def test_the_mean_keeps_float32(rng):
    samples = SO3.random(rng=rng) + 0.3 * rng.standard_normal((50_000, 3))
    for part in samples, samples[:10], samples[:600].reshape(100, 2, 3):
        centre = hv.mean(part.astype(np.float32))
        assert centre.dtype == np.float32 and centre.astype(float).approx_equal(hv.mean(part), 1e-5).all()


def test_many_weights_in_float32_do_not_scale_the_mean():
    positions = np.full((400_000, 2), 5e6)
    np.testing.assert_allclose(hv.mean(positions, np.full(len(positions), 0.1, np.float32)), 5e6, rtol=1e-10)


@pytest.mark.parametrize("shape", [(1000,), (300, 3)])
def test_the_mean_is_exact_to_rounding(shape, rng):
    samples = SO3.random(rng=rng) + 0.5 * rng.standard_normal((*shape, 3))
    np.testing.assert_allclose((samples - hv.mean(samples)).mean(0), 0, atol=1e-14)


def test_on_vectors_the_moments_are_numpys(rng):
    x, weights = rng.standard_normal((30, 3)), rng.random(30)
    g = Gaussian.from_samples(x, weights)
    np.testing.assert_allclose(g.mean, np.average(x, 0, weights))
    np.testing.assert_allclose(g.cov, np.cov(x.T, aweights=weights))


@pytest.mark.parametrize("side", ["right", "left"])
def test_samples_give_their_gaussian_back(side, rng, random_cov):
    g = Gaussian(SE3.random(2, rng=rng), random_cov(6, 0.1), side)
    found = Gaussian.from_samples(g.sample(10000, rng=rng), side=side)
    assert found.side == side and (g.mahalanobis(found.mean) < 0.06).all()
    np.testing.assert_allclose(found.cov, g.cov, atol=0.05 * g.cov.max())


@pytest.mark.parametrize("M", [SE3, hv.Sphere(3)])
def test_fusion_is_the_least_squares_estimate(M, rng, random_cov):
    X = M.random(rng=rng)
    estimates = [
        Gaussian(X + 0.2 * rng.standard_normal(M.dof), random_cov(M.dof, 0.2), side)
        for side in ("left", "right", "left")
    ]
    fused = hv.fuse(*estimates)

    def whitened(tau):
        Y = fused.mean.plus(tau, "left")
        return np.hstack([np.linalg.solve(np.linalg.cholesky(g.cov), Y.minus(g.mean, g.side)) for g in estimates])

    best = least_squares(whitened, np.full(M.dof, 0.01), jac="3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14)
    assert fused.side == "left"
    np.testing.assert_allclose(best.x, 0, atol=1e-6)
    np.testing.assert_allclose(fused.cov, np.linalg.inv(best.jac.T @ best.jac), atol=1e-7)


def test_a_covariance_in_float32_does_not_end_fusion_early(rng):
    means = SE3.from_parts(translation=[5e5, 5e6, 100]) + 0.3 * rng.standard_normal((3, 6))
    single, double = (hv.fuse(Gaussian(means, np.eye(6, dtype=dtype)), axis=0) for dtype in (np.float32, float))
    assert single.mean.approx_equal(double.mean, 1e-6)


def test_batches_of_vectors_fuse_by_their_information(rng, random_cov):
    g = Gaussian(rng.standard_normal((4, 3, 2)), random_cov(2, batch=(4, 3)))
    information = np.linalg.inv(g.cov)
    cov = np.linalg.inv(information.sum(1))
    for fused in (hv.fuse(g, axis=1), hv.fuse(g[:, 0], g[:, 1], g[:, 2])):
        np.testing.assert_allclose(fused.cov, cov)
        np.testing.assert_allclose(fused.mean, (cov @ (information @ g.mean[..., None]).sum(1))[..., 0])


def test_each_fusion_of_a_batch_is_its_own(rng, random_cov):
    """Their costs differ by a factor of a million."""
    spreads = np.array([1e-4, 1e-2, 0.3])[:, None]
    g = Gaussian(SE3.random(3, rng=rng) + spreads * rng.standard_normal((4, 3, 6)), random_cov(6, batch=(4, 3)))
    together = hv.fuse(g, axis=0)
    for k in range(3):
        assert hv.fuse(g[:, k], axis=0).mahalanobis(together.mean[k]) < 1e-4
    assert hv.fuse(g[:, :0], axis=0).shape == (0,)


def test_fusion_keeps_float32_and_takes_estimates_that_agree():
    a, b = (Gaussian(SO3.exp(np.ones(3, np.float32)), variance) for variance in (1, 3))
    fused = hv.fuse(a, b)
    assert fused.mean.dtype == fused.cov.dtype == np.float32 and fused.mean.approx_equal(a.mean, 1e-6)
    np.testing.assert_allclose(fused.cov, 0.75 * np.eye(3), atol=1e-6)


ONE, THREE = Gaussian(SO3.identity(), 1), SO3.identity(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hv.mean(SO3.identity()), r"batch shape \(\)"),
        (lambda: hv.mean(THREE[:0]), "at least one"),
        (lambda: hv.mean(THREE, axis=None), "axis None"),
        (lambda: hv.mean(THREE, [1, 2]), r"shape \(2,\)"),
        (lambda: hv.mean(THREE, [1, -2, 1]), "weight at index 1 is -2"),
        (lambda: hv.mean(THREE, [1, 1, np.nan]), "index 2 is nan"),
        (lambda: hv.mean(hv.jit(lambda v: SO3.exp(v / v))(np.tri(3)[::-1])), "sample at index 1.*finite"),
        (lambda: hv.mean(THREE, [0, 0, 0]), "positive"),
        (lambda: hv.mean(THREE, [1e308] * 3), "sum of the weights is inf"),
        (lambda: hv.mean(THREE, [1, np.inf, 1]), "weight at index 1 is inf"),
        (lambda: hv.mean(SO3.identity((2, 3)), [[1, 1, 1], [1, 1, -1]], axis=1), r"index \(1, 2\) is -1"),
        (lambda: hv.mean(SO3.identity((2, 3)), [[1, 1, 1], [0, 0, 0]], axis=1), "weights at index 1 is 0"),
        (lambda: Gaussian.from_samples(THREE, [0, 1, 0]), "at least 2"),
        (lambda: hv.fuse(), "nothing"),
        (lambda: hv.fuse(ONE, ONE), "same Gaussian twice"),
        (lambda: hv.fuse(Gaussian(THREE, 1)), "axis=0"),
        (lambda: hv.fuse(ONE, Gaussian(SE2.identity(), 1)), "SE2 and SO3"),
        (lambda: hv.fuse(ONE, Gaussian(SO3.identity(), 0)), "index 1.*singular"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
