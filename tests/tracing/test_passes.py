"""Elementwise chains on large arrays, which run as compiled passes. The oracle is plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import hatvee as hv
from hatvee.runtime import Formula

SHAPE = 150, 60


def passes(function, *shapes):
    """How many results each pass has."""
    return sorted(node.tail[0] for node in Formula(function, *shapes).program._rest.nodes if node.op == "step")


def sharing(Y, scale):
    bump = np.exp(-scale * Y * Y)
    return np.sin(bump) + Y, np.cos(bump) * 2, np.sqrt(abs(Y) + 1) / 3


def awaiting(Y, scale):
    """The second chain has links in common with the first, but needs its sum."""
    bump = np.exp(-scale * Y * Y)
    total = np.sum(np.sin(bump) + 2)
    return total, np.cos(bump) / total


@pytest.mark.parametrize(("function", "widths"), [(sharing, [1, 2]), (awaiting, [1, 1])])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_chains_share_a_pass_where_they_can(function, widths, dtype, rng):
    assert passes(function, SHAPE, ()) == widths
    formula = Formula(function, SHAPE, ())
    Y = rng.normal(size=(3, *SHAPE)).astype(dtype)
    scales = np.array([0.5, 1, 2], dtype)
    for given in (Y, scales), (Y[0], scales), (Y[::-1], scales[1]):
        found = formula.call(*given)
        for k in range(3):
            own = np.broadcast_to(given[0], Y.shape)[k], np.broadcast_to(given[1], 3)[k]
            for result, expected in zip(found, function(*(x.astype(float) for x in own)), strict=True):
                assert result.dtype == dtype
                assert_allclose(result[k], expected, rtol=20 * np.finfo(dtype).eps, atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("length", [2**18, 2**19 + 7])
def test_a_pass_reads_a_view_to_its_very_end(length, rng):
    def smooth(v):
        return np.sqrt(np.exp(v * 2) + 1) / 3

    def backwards(v):
        return v[..., ::-1]

    v = rng.normal(size=length)
    step = hv.primitive(backwards, None, shape=length)
    assert_allclose(hv.jit(lambda v: smooth(step(v)))(v), smooth(backwards(v)), rtol=1e-15)


def test_numpy_raises_to_powers_between_passes(rng):
    def cost(Y):
        return np.sum(np.tanh((np.sin(2 * Y) ** 2 + 1) ** 0.7 / 3 - 1) * 2)

    Y = rng.normal(size=SHAPE)
    assert passes(cost, SHAPE) == [1, 1]
    assert_allclose(Formula(cost, SHAPE)(Y), cost(Y), rtol=1e-13)


def test_a_cost_and_its_gradient(rng):
    X = rng.normal(size=(9000, 4))
    labels = rng.choice([-1.0, 1.0], 9000)

    def cost(w):
        return np.sum(np.log(1 + np.exp(-labels * (X @ w))))

    w = rng.normal(size=4)
    value, gradient = hv.value_and_jacobian(cost)(w)
    assert_allclose(value, cost(w), rtol=1e-13)
    assert_allclose(gradient, -X.T @ (labels * expit(-labels * (X @ w))), rtol=1e-11)
