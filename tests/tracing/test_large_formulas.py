"""Formulas that are long, wide or tall: they stay right, and they neither leave the kernel nor grow quadratically."""

import tracemalloc

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3
from hatvee.groups.access import formulas_of
from hatvee.runtime import Formula, finite_only, unrolling

Chain = hv.Product(**{f"pose{k}": SE2 for k in range(16)})


def program(compiled):
    return next(iter(compiled.plans.values())).formula.program


def differences(function, x, *args, h=1e-6):
    steps = h * np.eye(x.dof if isinstance(x, hv.Manifold) else len(x))
    return np.stack([(function(x + step, *args) - function(x + -step, *args)) / (2 * h) for step in steps], -1)


@pytest.mark.parametrize("batch", [(), (0,), (1,), (3,), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wide_sparse_result_comes_from_a_kernel(batch, dtype, rng):
    tau = rng.normal(size=(*batch, Chain.dof)).astype(dtype)
    expected = np.zeros((*batch, Chain.dof, Chain.dof), dtype)
    for place in Chain.slices.values():
        expected[..., place, place] = SE2.jr(tau[..., place])
    np.testing.assert_array_equal(Chain.jr(tau), expected, strict=True)
    assert formulas_of(Chain).jr.program.halves.front


def test_a_wide_formula_keeps_its_rules_and_its_several_results(rng):
    formula = Formula(lambda tau: (Chain.jr(tau), 2 * tau), (Chain.dof,), rules=finite_only)
    tau = rng.normal(size=(3, Chain.dof))
    J, twice = formula(tau)
    assert formula.program.halves.front and np.array_equal(J, Chain.jr(tau)) and (twice == 2 * tau).all()
    tau[2, 5] = np.nan
    with pytest.raises(hv.InputError, match=r"(?s)index 2.*finite"):
        formula(tau)


def test_the_front_of_a_dense_formula_is_compiled(rng):
    def whitened(X, Z, root: hv.Matrix):
        return root @ hv.jacobian(lambda X: X - Z)(X), np.sum(Z.log()) > 0

    compiled, root = hv.jit(whitened), rng.normal(size=(Chain.dof, Chain.dof))
    X, Z = Chain.random((2, 2), rng), Chain.random(rng=rng)
    J, positive = compiled(X, Z, root)
    np.testing.assert_allclose(J, root @ Chain.jr_inv(X - Z), atol=1e-12)
    assert (positive == (Z.log().sum() > 0)).all()
    assert len(program(compiled).halves.rest.nodes) < 20


def test_the_front_takes_a_long_batch_in_pieces(rng):
    formula = Formula(lambda tau: np.sum(Chain.jr(tau) @ root, axis=(0, 1)), (Chain.dof,))
    root, tau = rng.normal(size=(Chain.dof, Chain.dof)), rng.normal(size=(20_000, Chain.dof))
    last = formula(tau[-3:])
    tracemalloc.start()
    result, peak = formula(tau), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result[-3:], last, rtol=1e-12)
    assert formula.program.halves.front and peak < 6e6


def test_a_long_line_of_small_nodes_is_compiled(rng):
    def slope(X, Z):
        return hv.jacobian(lambda X: SE3.from_params(X.params) - Z)(X)  # the long way, through the quaternion

    second, (X, Z) = hv.jacobian(slope), SE3.random(2, rng)
    np.testing.assert_allclose(second(X, Z), differences(lambda X: SE3.jr_inv(X - Z), X), atol=1e-8)
    assert len(program(second).line.operations) > unrolling.MAX_OPERATIONS


def test_a_long_line_of_sines_is_not_compiled():
    """That would take minutes."""

    def swing(x):
        for _ in range(300):
            x = x + 0.01 * np.sin(x[::-1])
        return x

    compiled, x = hv.jit(swing), np.linspace(0, 1, 20)
    np.testing.assert_allclose(compiled(x), swing(x), rtol=1e-13)
    assert not program(compiled).line and not program(compiled).halves.front


def test_dense_products_stay_with_blas(rng):
    def power(A: hv.Matrix):
        for _ in range(4):
            A = A @ A
        return A

    compiled, A = hv.jit(power), rng.normal(size=(15, 15)) / 4
    np.testing.assert_allclose(compiled(A), np.linalg.matrix_power(A, 16), atol=1e-12)
    assert not program(compiled).line


@pytest.mark.parametrize("G", [SE3, hv.SO(5)])
def test_the_jacobian_of_a_long_result(G, rng):
    def moved(X, points: hv.Matrix):
        return G.exp(X.log() / 2).apply(points)

    X, points = G.exp(rng.normal(0, 0.4, G.dof)), rng.normal(size=(600, G.point_size))
    np.testing.assert_allclose(hv.jacobian(moved)(X, points), differences(moved, X, points), atol=1e-8)


root_of_positive = hv.jit(lambda a: np.sqrt(np.maximum(a, 0)))
looked_up_root = hv.primitive(lambda a: np.sqrt(a[..., 0]), lambda a: 0.5 / np.sqrt(a))


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("n", [40, 900])
@pytest.mark.parametrize(
    "curve",
    [
        lambda x, t: x[0] * np.sqrt(np.maximum(1 - (x[1] * t) ** 2, 0)),
        lambda x, t: x[0] * np.arccos(np.clip(x[1] * t, -1, 1)),
        lambda x, t: np.where(t > 0, x[0] * t, 0) ** (x[1] / 4),
        lambda x, t: x[0] * root_of_positive(x[1] * t[:, None]),
        lambda x, t: x[0] * looked_up_root(np.maximum(x[1] * t[:, None], 0)),
        lambda x, t: np.sqrt(np.concatenate([np.zeros(1), x[0] * t * t + x[1]])),
    ],
)
def test_a_long_result_is_flat_where_an_infinite_slope_meets_a_constant(curve, n):
    x, t = np.array([0.7, 2.0]), np.linspace(-1, 1, n)
    np.testing.assert_allclose(hv.jacobian(curve)(x, t), differences(curve, x, t, h=1e-8), rtol=1e-5, atol=1e-6)


def test_a_long_result_takes_no_square_array(rng):
    t = np.linspace(-1, 1, 20_000)  # its square is past the limit of a traced array

    def curve(x, scale):
        return scale * np.where(t > 0, np.sqrt(x[0] * t), np.concatenate([np.ones(1), x[1] * t[1:]]))

    Jx, Js = hv.jacobian(curve, wrt=(0, 1))([4.0, 3.0], 2.0)
    linear = np.where(t > 0, 0, np.append(0, t[1:]))
    np.testing.assert_allclose(Jx, 2 * np.column_stack([np.sqrt(t.clip(0)) / 4, linear]), rtol=1e-14)
    np.testing.assert_allclose(Js, np.sqrt(4 * t.clip(0)) + 3 * linear + (t == -1), rtol=1e-14)


@pytest.mark.parametrize("n", [1001, 1024])
@pytest.mark.parametrize("function", [np.cumsum, np.max, np.min, np.prod])
def test_a_long_axis_makes_a_short_graph(function, n, rng):
    def along(x):
        return function(x[:, None] * np.exp(0.1 * np.sin(np.arange(n) * [[1], [2]])), axis=-1)

    compiled, x = hv.value_and_jacobian(along), np.array([0.999, 1.001])
    value, J = compiled(x)
    np.testing.assert_allclose(value, along(x), rtol=1e-12)
    np.testing.assert_allclose(J, differences(along, x, h=1e-7), rtol=1e-6)
    assert len(program(compiled).graph.nodes) < 500


def test_a_long_result_of_a_primitive_and_its_second_derivative():
    t = np.linspace(0, 1, 40)
    wave = hv.primitive(lambda x: np.sin(x * t), lambda x: (t * np.cos(x * t))[..., None], shape=40)
    np.testing.assert_allclose(hv.jacobian(lambda x: wave(3 * x))([0.5])[:, 0], 3 * t * np.cos(1.5 * t), rtol=1e-14)
    second = hv.jacobian(hv.jacobian(lambda x: np.sin(x * t)))(1.5)
    np.testing.assert_allclose(second, -(t**2) * np.sin(1.5 * t), rtol=1e-14)
