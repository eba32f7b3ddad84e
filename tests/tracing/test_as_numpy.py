"""The one rule of tracing: a function gives what NumPy gives for one element, or raises a TraceError."""

import contextlib
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hatvee as hv
from hatvee.runtime import uncompiled


class Settings:
    gain = 1.5

    def __init__(self, offset):
        self.offset = offset


def assigned(a, index, value):
    a[index] = value
    return a


def halve(a):
    a *= 0.5


# Each statement takes two of the arrays so far and the settings. What it returns becomes one more array.
VIEWS = [
    lambda a, b, s: a,
    lambda a, b, s: a[1:],
    lambda a, b, s: a[::-1],
    lambda a, b, s: a[0],
    lambda a, b, s: a[..., 0],
    lambda a, b, s: a[None],
    lambda a, b, s: a.swapaxes(0, 1),
    lambda a, b, s: a.reshape(-1),
    lambda a, b, s: a.reshape(-1, 1),
    lambda a, b, s: a.ravel(),
    lambda a, b, s: np.squeeze(a),
    lambda a, b, s: np.flip(a),
    lambda a, b, s: np.moveaxis(a, 0, -1),
    lambda a, b, s: np.split(a, [1])[1],
    lambda a, b, s: np.diagonal(a),
    lambda a, b, s: np.broadcast_to(a, (2, *a.shape)),
    lambda a, b, s: np.atleast_1d(a),
    lambda a, b, s: np.einsum("ij->ji", a),
]
COPIES = [
    lambda a, b, s: a.copy(),
    lambda a, b, s: +a,
    lambda a, b, s: a.flatten(),
    lambda a, b, s: a[[1, 0]],
    lambda a, b, s: a.astype(float),
    lambda a, b, s: np.clip(a, None, 3),
    lambda a, b, s: np.zeros_like(a),
    lambda a, b, s: np.zeros(3),
    lambda a, b, s: np.stack([a, a]),
    lambda a, b, s: np.where(a > b, a, b),
    lambda a, b, s: a.sum(0),
    lambda a, b, s: a + b,
    lambda a, b, s: a - b,
    lambda a, b, s: a * b,
    lambda a, b, s: a * s.gain + s.offset,
    lambda a, b, s: a * np.float32(3) - np.float64(0.1),
]
CHANGES = [
    lambda a, b, s: operator.iadd(a, b),
    lambda a, b, s: operator.isub(a, b.max()),
    lambda a, b, s: operator.imul(a, 3),
    lambda a, b, s: operator.iadd(a, a[::-1]),
    lambda a, b, s: operator.ior(a, b > 0),
    lambda a, b, s: np.multiply(a, b, out=a),
    lambda a, b, s: halve(a),
    lambda a, b, s: halve(a[:1]),
    lambda a, b, s: assigned(a, 0, b.min()),
    lambda a, b, s: assigned(a, ..., b),
    lambda a, b, s: assigned(a, [0, 0, 1], 7),
    lambda a, b, s: assigned(a, slice(1, None), a[:-1]),
    lambda a, b, s: assigned(a, a > 1, -2),
]
LOGIC_AND_WHOLE_NUMBERS = [
    lambda a, b, s: a > b,
    lambda a, b, s: a <= 2,
    lambda a, b, s: ~a,
    lambda a, b, s: a & b,
    lambda a, b, s: a ^ b,
    lambda a, b, s: a & 5,
    lambda a, b, s: 6 | a,
    lambda a, b, s: a ^ 3,
    lambda a, b, s: a >> 1,
    lambda a, b, s: a << 3,
    lambda a, b, s: a // 2,
    lambda a, b, s: a % 3,
    lambda a, b, s: -a,
    lambda a, b, s: np.subtract(a, b, dtype=float),
    lambda a, b, s: np.cumsum(a),
    lambda a, b, s: a.astype(bool),
    lambda a, b, s: a @ b,
    lambda a, b, s: a.mean(),
]


def random_function(rng, element):
    """A function of a dozen statements that NumPy can run on this element."""
    statements = []

    def function(v: hv.Vector, M: hv.Matrix, k: hv.Vector, mask: hv.Vector, settings):
        arrays = [v.copy(), M.copy(), k.copy(), mask.copy()]
        for statement, i, j in statements:
            result = statement(arrays[i], arrays[j], settings)
            arrays.append(arrays[i] if result is None else result)
        return tuple(arrays)

    while len(statements) < 12:
        kind = [VIEWS, COPIES, CHANGES, LOGIC_AND_WHOLE_NUMBERS][rng.integers(4)]
        statements.append((kind[rng.integers(len(kind))], *rng.integers(4 + len(statements), size=2)))
        try:
            last = function(*element)[-1]
            fits = 0 < last.size <= 24 and abs(last.astype(float)).max() < 1e4
        except (IndexError, OverflowError, TypeError, ValueError):
            fits = False
        if not fits:
            statements.pop()
    return function


def agrees_with_numpy(seed):
    """Whether the function was traced. If so, it has given NumPy's result, before and after its settings changed."""
    rng = np.random.default_rng(seed)
    real, whole = rng.choice(["f4", "f8"]), rng.choice(["u1", "i2", "i8"])
    v, M = (rng.integers(-16, 17, (2, *shape)) / 4 for shape in [(3,), (3, 3)])  # exact in either precision
    batch = [v.astype(real), M.astype("f4"), rng.integers(0, 9, (2, 3)).astype(whole), rng.random((2, 3)) < 0.5]
    settings = Settings(np.float64(0.25))
    function = random_function(rng, [array[0] for array in batch] + [settings])
    compiled = hv.jit(function)
    for settings.gain in (1.5, -2.0):
        try:
            found = compiled(*batch, settings)
        except hv.TraceError:
            return False
        for row in range(2):
            expected = function(*(array[row] for array in batch), settings)
            for ours, theirs in zip(found, expected, strict=True):
                assert ours[row].shape == theirs.shape
                assert_allclose(ours[row], theirs, rtol=1e-5, atol=1e-4, err_msg=f"seed {seed}")
    return True


@pytest.mark.parametrize(("seeds", "mode"), [(range(6), contextlib.nullcontext), (range(6, 206), uncompiled)])
@np.errstate(all="ignore")
def test_random_functions(seeds, mode):
    with mode():
        traced = [agrees_with_numpy(seed) for seed in seeds]
    assert np.mean(traced) > 0.6


def normalize(v):
    v /= np.linalg.norm(v)


def in_a_helper(x):
    d = 2 * x
    normalize(d)
    return d


def through_a_view(x):
    q = 2 * x
    q[:2] /= q[2]
    head = q[:2]
    head *= 10
    return q


def into_numpys_arrays(x):
    total, J = np.zeros(3), np.eye(3)
    alias = total
    for k in range(3):
        total += x**k
        J[k, 0] = x[k]
    return J @ alias


def through_asarray(x):
    d = 2 * x
    normalize(np.asarray(d))
    return d


def after_asarray(x):
    d = 2 * x
    same = np.asarray(d)
    d += 1
    return same


@pytest.mark.parametrize("function", [in_a_helper, through_a_view, into_numpys_arrays, through_asarray, after_asarray])
def test_changes_in_place_and_their_derivatives(function):
    x, h = np.array([3.0, 1.0, 4.0]), 1e-6
    value, J = hv.value_and_jacobian(function)(x)
    assert_allclose(value, function(x))
    assert_allclose(J.T, [(function(x + step) - function(x - step)) / (2 * h) for step in h * np.eye(3)], atol=1e-6)
    assert type(np.zeros(1)) is np.ndarray and np.__name__ == "numpy" and type(np) is type(operator)


def a_copy_or_a_view(x):
    M = np.outer(x, x)
    M.reshape(-1)[0] = 0
    return M


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: normalize(x), "an argument.*copy"),
        (lambda x: normalize(x[1:]), "an argument.*copy"),
        (lambda x: normalize(hv.SO3.exp(x).params), "immutable.*copy"),
        (lambda x: assigned(2 * x, x > 0, x), "np.where"),
        (lambda x: assigned(x > 0, 0, 0.5), "astype"),
        (a_copy_or_a_view, "copy"),
        (lambda x: setattr(2 * x, "shape", (3, 1)), "reshape"),
    ],
)
def test_a_change_that_cannot_be_traced_says_what_to_write(function, advice):
    with pytest.raises(hv.TraceError, match=advice):
        hv.jit(function)(np.ones(3))


def test_flags_and_masks_as_arguments():
    def gated(x: hv.Scalar, status: hv.Scalar):
        return np.where(status & 4, x, 0.0), ~status

    compiled, x = hv.jit(gated), np.arange(1.0, 6.0)
    for status in (np.array([0, 1, 2, 4, -3]), np.array([0, 1, 2, 4, 5], np.uint8), x > 2):
        assert_array_equal(compiled(x, status), gated(x, status))


def test_whole_numbers_that_a_float_would_round_are_refused():
    stamp = 1403636579763555584
    for later in (stamp + 1, np.array([stamp + 1]), [stamp + 1]):
        with pytest.raises(hv.InputError, match="subtract an origin"):
            hv.jit(np.subtract)(later, stamp)


def test_masked_entries_are_refused():
    z = np.ma.masked_equal([1.0, -9999, 3], -9999)
    problem = hv.Problem()
    x = problem.variable(np.zeros(3))
    for call in (
        lambda: problem.add(np.subtract, x, z),
        lambda: problem.add(lambda x: x - z, x),
        lambda: hv.jit(lambda v: z - v)(np.ones(3)),
        lambda: hv.SO3.exp(z),
        lambda: hv.SO3.exp([z, z]),
    ):
        with pytest.raises(hv.InputError, match="masked entry at index"):
            call()
    assert hv.SO3.exp(np.ma.masked_invalid([0.1, 0.2, 0.3])).approx_equal(hv.SO3.exp([0.1, 0.2, 0.3]))


def test_captured_float64_promotes_float32(rng):
    T = hv.SE3.from_parts(hv.SO3.identity(), [4.5e5 + 0.123, 5.4e6 + 0.234, 0])
    cloud = rng.normal(size=(100, 3)).astype(np.float32)
    for function in (T.apply, lambda p: p + T.translation, lambda p: p.astype(float) + 5.4e6, hv.jit(T.apply)):
        for compiled in (hv.jit(function), hv.jit(lambda p: function(p))):  # noqa: B023
            for _ in range(2):
                assert_allclose(compiled(cloud), function(cloud), rtol=1e-15, strict=True)
    single = hv.jit(lambda p: 2.5 * p + np.ones(3, p.dtype) + np.float32(0.1) + np.zeros_like(p, dtype=p.dtype))
    assert single(cloud).dtype == np.float32


def test_python_floats_keep_their_digits_until_they_meet_float32():
    def moved(v, t):
        return v * (t - 1.7e9)

    v = np.ones(3, np.float32)
    for _ in range(2):
        assert_allclose(hv.jit(moved)(v, 1.7e9 + 0.25), moved(v, 1.7e9 + 0.25), strict=True)


def test_products_and_logarithms_are_rounded_as_in_numpy(rng):
    x = rng.normal(size=(1000, 3))
    assert not hv.jit(lambda a, b: np.sqrt(a * a - b * b))(x, x).any()
    assert not hv.jit(lambda a, square: a**2 - square)(x, x * x).any()
    assert not hv.jit(lambda a, b: np.cross(a, b))(x, x).any()
    powers = np.arange(23.0)
    assert_array_equal(hv.jit(lambda a, b: (np.log10(a), np.log2(b)))(10**powers, 2**powers), [powers, powers])
