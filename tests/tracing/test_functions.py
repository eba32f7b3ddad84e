"""Each traceable NumPy operation against NumPy itself, and its derivative against finite differences."""

import math
import subprocess
import sys

import numpy as np
import pytest

import hatvee as hv
from hatvee.expr.nodes import FORMS
from hatvee.runtime import cutting, unrolling

KNOTS = np.linspace(-1, 1, 100) ** 3

# Functions of a vector v in (0.1, 0.9)³ and a matrix M, a few to a kernel.
CASES = {
    "arithmetic": lambda v, M: [v + 2, 3 - v, v * M, 2 / v, -v, +v, abs(v - 0.5), v**2, v**-1.5, v**0, v**2.7, 2**v],
    "rounding": lambda v, M: [v // 0.3, v % 0.3, np.floor(5 * v), np.ceil(5 * v), np.sign(v - 0.5)],
    "circular": lambda v, M: [f(v) for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan)],
    "angles": lambda v, M: [
        np.arctan2(M, v),
        np.hypot(M, v),
        np.deg2rad(v),
        np.rad2deg(v),
        np.radians(v),
        np.degrees(v),
    ],
    "exponential": lambda v, M: [f(v) for f in (np.exp, np.expm1, np.log, np.log1p, np.sinh, np.cosh, np.tanh)],
    "powers": lambda v, M: [np.sqrt(v), np.square(v), np.reciprocal(v), np.copy(v)],
    "conditions": lambda v, M: [
        np.where((v > 0.3) & ~(v >= 0.8) | (v == 0.5), M, -1),
        np.where(np.logical_or(v <= 0.4, v != v), v, 0),
        np.where((v < 0.5)[0], v, M[0]),
        (v < 0.5) * M,
        np.where(np.any(v > 0.7), v, 0),
        np.where(np.all(M > -1, axis=0), v, 0),
        np.where(np.isfinite(v) & ~np.isnan(v), v, 0),
    ],
    "bounds": lambda v, M: [np.clip(M, -0.5, v), np.maximum(v, M), np.minimum(v, 0.5), M.max(), np.min(M, axis=1)],
    "indexing": lambda v, M: [v[0], v[::-1], v[[0, 0, 2]], M[1:, None, 0], M[..., -1], M[np.eye(3, dtype=bool)]],
    "joining": lambda v, M: [
        np.concatenate([v, [1, 2], M[0]]),
        np.stack([v, M[1]], axis=1),
        np.hstack([v, 1.0]),
        np.vstack([M, v]),
        np.column_stack([M, v]),
        np.block([[M, v[:, None]], [v, 1.0]]),
        np.array([[v[0], 1.0], [0, v[1]]]) @ v[:2],
        np.sin(np.array([v[0], v[1]])),
    ],
    "moving": lambda v, M: [
        M.T,
        M.mT,
        M.reshape(-1, 1),
        np.transpose(M[None], (1, 2, 0)),
        np.swapaxes(M, 0, 1),
        np.flip(v),
        np.roll(v, 1),
        np.squeeze(np.expand_dims(v, 0)),
        np.broadcast_to(v, (2, 3)),
        np.broadcast_arrays(v, M)[0],
    ],
    "triangles": lambda v, M: [np.diag(v), np.diag(M), np.diagonal(M, 1), np.tril(M), np.triu(M, 1), np.trace(M)],
    "sums": lambda v, M: [M.sum(), np.sum(M, axis=0, keepdims=True), M.mean(axis=1), np.prod(v), np.ravel(M)],
    "repeating": lambda v, M: [np.append(v, 2), *np.split(M, [1], axis=1), np.repeat(v, 2), np.tile(v, (2, 1))],
    "stacks": lambda v, M: [np.moveaxis(M[None], 0, 2), np.vecdot(M, v), np.matvec(M, M), np.log10(v)],
    "filling": lambda v, M: [np.zeros_like(v) + v, np.ones_like(M) * np.shape(M)[0] * np.ndim(v)],
    "whole numbers": lambda v, M: [
        np.round(7 * v),
        np.rint(M),
        round(9 * v[0]),
        *divmod(M, -v),
        np.fabs(M),
        np.log2(v),
    ],
    "methods": lambda v, M: [M.flatten(), M.transpose(1, 0), M.transpose(), v.astype(float), (v > 0.3) ^ (v > 0.6)],
    "keywords": lambda v, M: [
        np.clip(M, a_min=-0.5, a_max=0.5),
        np.amax(M, (0, 1), keepdims=True),
        np.amin(M[None], axis=-1, keepdims=True),
        np.any(M > 1, 0, keepdims=True),
        np.append(M, M, axis=1),
        np.zeros_like(v, dtype=v.dtype),
        np.linalg.norm(v, 1),
        np.linalg.norm(M, np.inf, axis=0),
    ],
    "running": lambda v, M: [np.diff(v), np.diff(M, axis=0), np.cumsum(M), np.cumsum(M, -1), np.prod(v[:0])],
    "reshaping": lambda v, M: [
        np.atleast_1d(v[0])[0] * np.size(M),
        np.full_like(M, v[0]),
        np.delete(M, 1, axis=1),
        np.matrix_transpose(M),
        np.broadcast_to(v[0], 2),
        np.block([[[v]], [[v]]])[1, 0],
        np.array([v[0], np.int64(2)]) * v[1],
    ],
    "products": lambda v, M: [M @ v, v @ M, v @ v, M @ M, np.dot(M, v), np.outer(v, v), np.cross(v, M)],
    "statistics": lambda v, M: [np.var(v), M.var(0, ddof=1, keepdims=True), np.std(M), M.std(axis=-1)],
    "special": lambda v, M: [
        np.logaddexp(v, 900 * M[0]),
        np.sinc(v - 0.4),
        np.polyval([2, -3, 0.5], v),
        np.polyval(v, M),
        np.fmod(M, v),
        np.trunc(3 * M),
        np.round(M, 1),
        np.isinf(v),
    ],
    "interpolation": lambda v, M: [
        np.interp(M, [-1, 0, 0.5], [2, 5, 3]),
        np.interp(M[0], np.cumsum(v) - 1, M[1], left=-9, right=v[0]),
        np.interp(M, KNOTS, np.sin(KNOTS)),
    ],
    "einsum": lambda v, M: [
        np.einsum("ij,j->i", M, v),
        np.einsum("i,ij,j", v, M, v),
        np.einsum("ii", M),
        np.einsum("ba", M),
        np.einsum("iij->ji", M[:, None] * M),
        np.einsum("...j, kj -> k...", M[None] * v[:2, None, None], M[:2]),
    ],
    "tensor products": lambda v, M: [np.kron(M[:2], v), np.kron([1, 2], v), np.vdot(M, M.T), np.take(M, [4, 0])],
    "determinants": lambda v, M: [
        np.linalg.det(np.block([[M, v[:, None]], [v**2, 0.0]])),
        np.linalg.det(M[:1, :1]),
        *np.linalg.slogdet(M),
        np.linalg.slogdet(np.stack([M[:2, :2], M[1:, 1:]])).logabsdet,
    ],
    "arrays of traced numbers": lambda v, M: [
        np.sin(np.array([v[0], 1.0])),
        np.arctan2(np.array([1.0, v[0]]), 2),
        np.isnan(np.array([1.0, v[0]])),
        np.linalg.inv(np.array([[v[0], 1], [0, v[1]]])),
        np.maximum(np.asarray([v[0], v[1]], dtype=float), 0.5),
        np.diag([v[0], 2.0]),
        np.std([v[0], v[1], 2.0]),
        np.exp(np.r_[v, 1.0, 0:2, M[0, 0]]),
        np.atleast_2d(v),
    ],
    "new arrays": lambda v, M: [
        np.zeros(2, like=v),
        np.ones((1, 2), like=v),
        np.full(2, 3.0, like=v),
        np.eye(2, like=v),
        np.zeros_like(v, shape=(2, 2)),
    ],
    "linalg": lambda v, M: [
        np.linalg.norm(v),
        np.linalg.norm(M, axis=1),
        np.linalg.cross(v, M[0]),
        np.linalg.det(M),
        np.linalg.det(M[:2, :2]),
        np.linalg.solve(M, v),
        np.linalg.inv(M),
        np.linalg.cholesky(M @ M.T + np.eye(3)),
    ],
}


def joined(case):
    def function(v, M: hv.Matrix):
        return np.concatenate([np.ravel(part) for part in case(v, M)])

    return function


@pytest.mark.parametrize("unrolled", [True, False], ids=["compiled", "arrays"])
@pytest.mark.parametrize("name", CASES)
def test_value_and_derivative(name, unrolled, rng, monkeypatch):
    function = joined(CASES[name])
    function.__name__ = f"{name} {unrolled}"
    if not unrolled:
        monkeypatch.setattr(unrolling, "MAX_NUMBERS", -1)
        monkeypatch.setattr(cutting, "MAX_NUMBERS", -1)
    v, M = rng.uniform(0.1, 0.9, (5, 3)), rng.normal(size=(5, 3, 3))
    values, (Jv, JM) = hv.value_and_jacobian(function, wrt=(0, 1))(v, M)
    for k in range(len(v)):
        np.testing.assert_allclose(values[k], function(v[k], M[k]), rtol=1e-12, atol=1e-14)
        dv, dM = 1e-6 * rng.normal(size=3), 1e-6 * rng.normal(size=(3, 3))
        change = (function(v[k] + dv, M[k] + dM) - function(v[k] - dv, M[k] - dM)) / 2
        np.testing.assert_allclose(Jv[k] @ dv + np.tensordot(JM[k], dM), change, rtol=1e-5, atol=1e-13)


def test_the_manual_lists_every_operation(project):
    page = (project / "docs" / "functions.md").read_text(encoding="utf-8")
    assert [f.__name__ for f in FORMS if f"{f.__name__}`" not in page] == []


def test_solve_exchanges_rows():
    def solve(A: hv.Matrix, b):
        return np.linalg.solve(A, b)

    np.testing.assert_allclose(hv.jit(solve)([[0, 1], [1, 1e-20]], [2, 3]), [3, 2])


def test_a_discarded_branch_does_not_poison_the_derivative():
    def safe(x: hv.Scalar, y: hv.Scalar):
        return np.where(x > 0, y * np.sqrt(x) + np.sin(x) / x, y)

    dx, dy = hv.jacobian(safe, wrt=(0, 1))(np.array([-1.0, 0.0]), 2.0)
    assert dx.tolist() == [0, 0] and dy.tolist() == [1, 1]


def test_rounding_at_the_edges():
    halves = np.arange(-4, 5) / 2
    assert hv.jit(np.round)(halves).tolist() == np.round(halves).tolist()
    quotient, rest = hv.jit(np.divmod)(np.array([1.0, 0.7, -1e-20]), 0.1)
    np.testing.assert_array_equal((quotient, rest), np.divmod([1.0, 0.7, -1e-20], 0.1))
    assert (rest >= 0).all()
    np.testing.assert_allclose(0.1 * quotient + rest, [1.0, 0.7, 0.0], atol=1e-15)


def test_a_polynomial_has_a_slope_at_zero():
    assert hv.jacobian(lambda x, powers: x**powers)(0.0, np.arange(3.0)).tolist() == [0, 1, 0]


def test_special_points():
    assert hv.value_and_jacobian(np.sinc)(0.0) == (1, 0)
    assert hv.jacobian(hv.jacobian(np.sinc))(1e-9) == pytest.approx(-(np.pi**2) / 3)
    assert hv.jacobian(np.logaddexp, (0, 1))(2.0, 2.0) == (0.5, 0.5)
    sides = np.array([3e200, 3e-200, 0, np.inf])
    np.testing.assert_allclose(hv.jit(np.hypot)(sides, -sides), np.hypot(sides, -sides))
    assert hv.jacobian(np.hypot, (0, 1))(0.0, 0.0) == (0, 0)
    assert hv.jit(np.logaddexp)(-np.inf, -np.inf) == -np.inf
    assert hv.jit(lambda v: np.linalg.det(np.outer(v, v)))([0.0, 1.0, 2.0, 4.0]) == 0


def test_the_norm_is_flat_at_zero():
    assert hv.jacobian(np.linalg.norm)(np.zeros(3)).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda v: v if v[0] > 0 else -v, "np.where"),
        (lambda v: max(v[0], v[1]), "np.maximum"),
        (lambda v: math.sin(v[0]), "np.sin"),
        (lambda v: np.sort(v), "hv.primitive"),
        (lambda v: np.add.accumulate(v), "hv.primitive"),
        (lambda v: v[v[0]], "np.where"),
        (lambda v: v[v > 0], "np.where"),
        (lambda v: v.T @ v, "hv.Matrix"),
        (lambda v: None, "must return"),
        (lambda v: v * 1j, "real numbers"),
        (lambda v: np.arange(3.0)[v[0]], "hv.primitive"),
        (lambda v: v.tolist(), "hv.primitive"),
        (lambda v: v.astype(int), "np.floor"),
        (lambda v: np.sum(v, where=v > 0), r"in the form sum\(x, axis=None, keepdims=False\)"),
        (lambda v: np.where(v > 0), r"where\(condition, x, y\)"),
        (lambda v: v.reshape(3, order="F"), "order="),
        (lambda v: hv.SO3.exp(v).as_scipy(), "hv.primitive"),
        (lambda v: {"v": v}, "NamedTuple"),
        (lambda v: np.tensordot(v, v, 1), "^tensordot cannot be traced; .{,40}@.{,200}$"),
        (lambda v: (v > 0) + (v > 1), "astype"),
        (lambda v: v & (v > 0), "compare first"),
        (lambda v: np.eye(3).view(np.matrix) * v, "np.asarray"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, advice):
    with pytest.raises(hv.TraceError, match=advice):
        hv.jit(function)(np.ones(3))


def test_an_oversized_trace_is_refused():
    def endless(v):
        while True:
            v = v + v

    with pytest.raises(hv.LimitError, match="200,000 operations"):
        hv.jit(endless)(np.ones(3))
    with pytest.raises(hv.LimitError, match="shape"):
        hv.jit(lambda v: np.outer(v, v))(np.ones(100_000))


UNDER_A_CAP = """
import resource, numpy as np, hatvee as hv
hv.jit(lambda v: v + v)(np.ones(3))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
def endless(v):
    while True:
        v = v + v
for function in (
    endless,
    hv.jacobian(lambda v: 2 * v),
    lambda v: np.outer(v, v),
    lambda v: np.tile(v, 10**5),
    lambda v: np.repeat(v, 10**5),
    lambda v: np.diag(v),
    lambda v: np.stack([v] * 2000),
    lambda v: v[:, None][:, np.zeros(10**5, int)],
):
    try:
        hv.jit(function)(np.ones(10**5))
    except MemoryError as error:
        print(type(error).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_an_oversized_trace_is_refused_before_the_allocation():
    assert subprocess.check_output([sys.executable, "-c", UNDER_A_CAP], text=True).split() == ["LimitError"] * 8
