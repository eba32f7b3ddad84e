"""Seeded random programs: values against plain NumPy, one element at a time, and derivatives against differences."""

from functools import partial

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3, SO3
from hatvee.runtime import cutting, unrolling

BATCHES = [(), (1,), (2,), (3,), (9,), (2, 1), (3, 2)]
UNARY = [
    np.sin, np.tanh, np.arctan, np.abs, np.negative, np.flip, np.ravel,
    lambda x: np.cos(x) ** 3, lambda x: np.exp(-x * x), lambda x: np.clip(x, -0.43, 0.61), lambda x: x % 0.73,
    lambda x: np.where(x > 0.1, np.sqrt(x), x), lambda x: np.where(x < 0.2, 1.0, np.log(x)), lambda x: x * (x > 0.1),
]  # fmt: skip
BINARY = [
    np.add, np.subtract, np.multiply, np.maximum, np.hypot,
    lambda a, b: a / (2 + np.sin(b)), lambda a, b: np.arctan2(a, 1 + b * b), lambda a, b: (1 + a * a) ** np.sin(b),
    lambda a, b: np.where((a > 0.11) & ~(b > 0.37) | (a < -0.9), a, b),
]  # fmt: skip


def pick(rng, options):
    return options[rng.integers(len(options))]


def captured(rng, shape):
    """Numbers that are passed at run time, among some that are compiled in."""
    return np.where(rng.random(shape) < 0.4, rng.integers(-1, 2, shape), rng.normal(size=shape))


def fitted(rng, x, shape):
    """A function that makes an array of this shape from one like x, by repeating and leaving out."""
    index = rng.integers(np.size(x), size=shape)
    return (lambda x: x) if np.shape(x) == shape else (lambda x: np.ravel(x)[index])


def inner_jacobian(v, w):
    """The Jacobian of a closure over w: by hatvee while tracing, and worked out on paper for the oracle."""
    if isinstance(v, np.ndarray):
        return np.diag(np.cos(v * w) * w * (v @ v)) + 2 * np.outer(np.sin(v * w), v)
    return hv.jacobian(lambda u: np.sin(u * w) * (u @ u))(v)


def inner_jit(a, b):
    def mix(u: hv.Vector, v: hv.Vector):
        return np.concatenate([u * np.sum(v, -1, keepdims=True), u * v], -1)

    return mix(*np.broadcast_arrays(a, b)) if isinstance(a, np.ndarray) else hv.jit(mix)(a, b)


def look_up(x: hv.Scalar):
    return np.sin(2 * x)


LOOK_UP = hv.primitive(look_up, lambda x: 2 * np.cos(2 * x))


def operation(rng, a, b):
    """A random function of two arrays that have the shapes of these."""
    shape, (n, k) = np.shape(a), rng.integers(1, 4, 2)
    axis = int(rng.integers(-len(shape), len(shape))) if shape else None
    partner = pick(rng, [tuple(pick(rng, [1, length, length]) for length in shape[k - 1 :]), (n, *shape)[-3:], shape])
    like_a, c = fitted(rng, b, partner), captured(rng, partner)
    unary, binary, keep = pick(rng, UNARY), pick(rng, BINARY), bool(rng.integers(2))
    reduction = pick(rng, [np.sum, np.mean, np.linalg.norm, np.prod, np.max])
    G = pick(rng, [SO3, SE2, SE3])
    tangents = fitted(rng, a, (*pick(rng, [(), (n,), (n, 1)]), G.dof))
    others = fitted(rng, b, (*pick(rng, [(), (k,)]), G.dof))
    fixed, vector, other = G.random(rng=rng), fitted(rng, a, (n,)), fitted(rng, b, (n,))
    square, table = fitted(rng, a, (n, n)), fitted(rng, b, (k, 1, n))
    point = np.arange(1, 3 if G is SE2 else 4)

    def element(x):
        return G.exp(np.sin(x) / 2)

    options = [
        lambda a, b: unary(a),
        lambda a, b: binary(a, like_a(b)),
        lambda a, b: binary(like_a(b), a),
        lambda a, b: binary(a, c),
        lambda a, b: reduction(a, axis=axis, keepdims=keep),
        lambda a, b: np.stack(np.broadcast_arrays(a, like_a(b), c), -keep),
        lambda a, b: np.linalg.solve(np.tanh(square(a)) + 4 * np.eye(n)[::-1], other(b)),
        lambda a, b: inner_jacobian(vector(a), other(b)),
        lambda a, b: inner_jit(square(a), table(b)),
        lambda a, b: LOOK_UP(a) if keep else np.array([np.sum(a), np.float32(1), np.sum(b)]) * np.mean(a),
        lambda a, b: element(tangents(a)).between(element(others(b))).log(),
        lambda a, b: (fixed @ element(tangents(a))).reshape(-1)[::-1].apply(np.sum(b) * point),
        lambda a, b: G.stack([element(tangents(a)), element(tangents(a)).inverse()]).as_matrix()[int(keep)],
    ]
    if shape:
        index = pick(rng, [0, -1, slice(None, None, -2), (..., None), (None, ..., 0), [0, -1, 0], (..., [[0], [-1]])])
        factor = fitted(rng, b, pick(rng, [shape[-1:], (shape[-1], k), (n, 1, shape[-1], k)]))
        order = rng.permutation(len(shape))
        options += [
            lambda a, b: a[index],
            lambda a, b: a @ factor(b),
            lambda a, b: np.concatenate([a, a * np.sum(b)], axis),
            lambda a, b: np.transpose(a, order),
        ]
    return pick(rng, options)


def program(rng, examples, length):
    """A random function of a pose, a scalar, a vector and a matrix."""
    steps = []

    def run(X, s: hv.Scalar, v: hv.Vector, M: hv.Matrix):
        values = [X.apply(np.array([0.3, -0.2, 0.5])), s, v, M]
        for function, i, j in steps:
            values.append(function(values[i], values[j]))
        return values

    def function(X, s: hv.Scalar, v: hv.Vector, M: hv.Matrix):
        values = run(X, s, v, M)
        return values[-1] + np.sum(np.sin(values[-2])) * np.mean(values[-3])

    while len(steps) < length:
        values = run(*examples)
        i, j = len(values) - 1 - min(rng.integers(4), rng.integers(4)), rng.integers(len(values))
        step = operation(rng, values[i], values[j])
        try:
            result = step(values[i], values[j])
        except hv.InputError:  # batches of elements that do not broadcast
            continue
        if np.size(result) <= 30 and np.ndim(result) <= 4 and np.abs(result).max() < 30:
            steps.append((step, i, j))
    return function


def on_whole_arrays(make, function, *args):
    """The result where nothing is compiled, as for a formula that is too large."""

    def uncompiled(X, s: hv.Scalar, v: hv.Vector, M: hv.Matrix):
        return function(X, s, v, M)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unrolling, "MAX_NUMBERS", -1)
        patch.setattr(cutting, "MAX_NUMBERS", -1)
        return make(uncompiled)(*args)


def differences(function, args, wrt, h=1e-6):
    x = args[wrt]
    shape = (x.dof,) if isinstance(x, SE3) else np.shape(x)

    def at(step):
        return function(*args[:wrt], x + step.reshape(shape), *args[wrt + 1 :])

    columns = [(at(step) - at(-step)) / (2 * h) for step in h * np.eye(np.prod(shape, dtype=int))]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + shape)


@pytest.mark.parametrize("seed", range(12))
@np.errstate(all="ignore")
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    batch, (n, m) = pick(rng, BATCHES), rng.integers(1, 4, 2)
    leads = [pick(rng, [batch, batch, batch[1:], ()]) for _ in range(3)]
    args = [SE3.random(batch, rng=rng)]
    args += [rng.normal(size=lead + shape) for lead, shape in zip(leads, [(), (n,), (m, n)], strict=True)]
    whole = [np.broadcast_to(a, batch + a.shape[len(lead) :]) for a, lead in zip(args[1:], leads, strict=True)]
    elements = [[args[0][i] if i else args[0], *(a[i] for a in whole)] for i in np.ndindex(batch)]
    function = program(rng, elements[0], 7)

    expected = np.array([function(*one) for one in elements])
    expected = expected.reshape(batch + expected.shape[1:])
    compiled = hv.jit(function)
    for found in (compiled(*args), compiled(*args), on_whole_arrays(hv.jit, function, *args)):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11, strict=True)
    single = compiled(*(a.astype(np.float32) for a in args))
    assert single.dtype == function(*(a.astype(np.float32) for a in elements[0])).dtype
    np.testing.assert_allclose(single, expected, atol=1e-3 * max(1, abs(expected).max()))

    wrt = int(rng.integers(4))
    slopes = np.array([differences(function, one, wrt) for one in elements])
    jacobian = hv.jacobian(function, wrt)
    for found in (jacobian(*args), on_whole_arrays(partial(hv.jacobian, wrt=wrt), function, *args)):
        size = max(1, abs(slopes).max(), abs(expected).max())
        np.testing.assert_allclose(found, slopes.reshape(batch + slopes.shape[1:]), atol=1e-6 * size, strict=True)
