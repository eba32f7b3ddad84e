"""The compiled back end: its elementary functions, any layout of memory, threads, and the cache."""

import ctypes
import mmap
import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import hatvee as hv
from hatvee import SE3, SO3, compiling
from hatvee.groups.access import formulas_of
from hatvee.native import ir
from hatvee.native.lines import Signature
from hatvee.native.lines.branches import branches
from hatvee.native.lines.entry import entry
from hatvee.native.lines.loop import loop
from hatvee.runtime import Formula, Sum, finite_only

DTYPES = [np.float64, np.float32]
circle = Formula(lambda x: np.stack([np.sin(x), np.cos(x)]), ())
angle = Formula(np.arctan2, (), ())


@pytest.mark.parametrize("dtype", DTYPES)
def test_sine_and_cosine_at_any_angle(dtype, rng):
    largest = np.log10(np.finfo(dtype).max) - 1
    x = np.concatenate(
        [rng.uniform(-10, 10, 20000), -(10 ** rng.uniform(-30, largest, 5000)), np.arange(5000) * np.pi / 2]
    )
    x = rng.permutation(x.astype(dtype))
    exact = np.stack([np.sin(x.astype(np.longdouble)), np.cos(x.astype(np.longdouble))], -1)
    error, eps = abs(circle(x) - exact), np.finfo(dtype).eps
    assert error.max() <= 2 * eps
    assert (error <= 2 * eps * abs(exact))[abs(x) < 4000].all()
    assert np.isnan(circle(np.array([np.inf, -np.inf, np.nan], dtype))).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_arctangent(dtype, rng):
    y, x = (rng.normal(size=(2, 50000)) * 10 ** rng.uniform(-3, 3, (2, 50000))).astype(dtype)
    exact = np.arctan2(y.astype(np.longdouble), x.astype(np.longdouble))
    assert abs(angle(y, x) / exact - 1).max() <= 2 * np.finfo(dtype).eps
    special = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan], dtype)
    np.testing.assert_allclose(angle(special[:, None], special), np.arctan2(special[:, None], special), rtol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exponential(dtype, rng):
    info, exp = np.finfo(dtype), Formula(np.exp, ())
    whole_range = rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1e-3, 20000)
    x = np.concatenate([whole_range, rng.normal(size=20000)]).astype(dtype)
    exact = np.exp(x.astype(np.longdouble))
    assert (abs(exp(x) - exact) <= info.eps * exact + info.smallest_subnormal).all()
    special = exp(np.array([0, 1e4, -1e4, np.inf, -np.inf, np.nan], dtype))
    np.testing.assert_array_equal(special, [1, np.inf, 0, np.inf, 0, np.nan])


@pytest.mark.parametrize("dtype", DTYPES)
def test_logarithm(dtype, rng):
    info, log = np.finfo(dtype), Formula(np.log, ())
    near_one = 1 + rng.choice([-1, 1], 20000) * 10 ** rng.uniform(np.log10(info.eps), -0.1, 20000)
    x = np.concatenate([2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 20000), near_one]).astype(dtype)
    exact = np.log(x.astype(np.longdouble))
    assert (abs(log(x) - exact) <= info.eps * abs(exact)).all()
    special = log(np.array([1, 0, -0.0, -1, np.inf, -np.inf, np.nan], dtype))
    np.testing.assert_array_equal(special, [0, -np.inf, -np.inf, np.nan, np.inf, np.nan, np.nan])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("function", "ulps"), [(np.expm1, 2), (np.log1p, 2), (np.tanh, 3)])
@np.errstate(all="ignore")
def test_functions_that_keep_their_digits_near_zero(function, ulps, dtype, rng):
    info, compiled = np.finfo(dtype), Formula(function, ())
    any_size = rng.choice([-1, 1], 20000) * 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 20000)
    near_minus_one = -1 + 10 ** rng.uniform(np.log10(info.eps), 0, 2000)
    x = np.concatenate([any_size, near_minus_one, rng.normal(size=20000), rng.uniform(-800, 800, 5000)]).astype(dtype)
    exact = function(x.astype(np.longdouble))
    finite = np.isfinite(exact.astype(dtype))
    assert (abs(compiled(x) - exact) <= ulps * np.spacing(abs(exact).astype(dtype)))[finite].all()
    np.testing.assert_array_equal(compiled(x)[~finite], exact.astype(dtype)[~finite])
    special = np.array([0, -0.0, -1, np.inf, -np.inf, np.nan], dtype)
    np.testing.assert_allclose(compiled(special), function(special), rtol=ulps * info.eps)
    assert np.signbit(compiled(special)[:2]).tolist() == [False, True]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_users_products_are_rounded_as_in_numpy(dtype, rng):
    a = rng.normal(size=(1000, 1)).astype(dtype)
    np.testing.assert_array_equal(hv.jit(lambda a, b: np.sqrt(a * a - b * b))(a, a), 0)
    np.testing.assert_array_equal(hv.jit(lambda a, square: a * a - square)(a, a * a), 0)


def test_a_branch_is_skipped_only_if_no_lane_takes_it(rng):
    def piecewise(x):
        root = np.sqrt(abs(x))
        far = np.sin(root) / root
        first = np.where(abs(x) < 1, np.exp(x) / (2 + x), np.where(far > 0, far, -far / x))
        return np.stack([first, np.where(abs(x) < 1, x, np.cos(root) * first / root + (far > 0))])

    formula = Formula(piecewise, ())
    assert {branch.outcome for branch in branches(formula.program.line).values()} == {True, False}
    mixed = rng.normal(size=1000) * 10 ** rng.uniform(-2, 2, 1000)
    order = np.argsort(abs(mixed))  # so that most vectors take one branch only
    np.testing.assert_allclose(formula(mixed), piecewise(mixed).T, rtol=1e-12)
    np.testing.assert_array_equal(formula(mixed[order]), formula(mixed)[order])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("G", [hv.SO2, hv.SE2, SO3, SE3, hv.Sim3])
def test_the_loop_for_long_batches_gives_the_same_digits(G, dtype, rng):
    tau = (rng.normal(size=(2, 1001, G.dof)) * 10 ** rng.uniform(-3, 0.5, (2, 1001, 1))).astype(dtype)
    X, Y = G.exp(tau).params
    for name, args in {"exp": [tau[0]], "log": [X], "compose": [X, Y], "minus_right": [X, Y]}.items():
        formula = getattr(formulas_of(G), name)
        short = formula(*args)
        repeats = 2 * formula.program.kernels[np.dtype(dtype)].rows_per_thread // len(X) + 1
        long = formula(*(np.tile(x, (repeats, 1)) for x in args))
        np.testing.assert_array_equal(long, np.tile(short, (repeats, 1)), name)


def _terms(v, w, c):
    return np.sqrt(abs(w)) * (v - c), np.outer(v, v), 1.0


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_counts_each_row_once(dtype, rng):
    total, c = Sum(Formula(_terms, (3,), (), (3,)), varying=2), np.array([1, 2, 3], dtype)
    for count in [*range(140), 300_001]:
        v, w = rng.integers(-3, 4, (count, 6)).astype(dtype)[:, ::2], rng.choice([1, 4], count).astype(dtype)
        expected = np.sqrt(w) @ (v - c), v.T @ v, count  # whole numbers, so that any order is exact
        for given in v, v.copy():
            for found, exact in zip(total.call(given, w, c), expected, strict=True):
                assert found.dtype == dtype
                np.testing.assert_array_equal(found, exact)


@pytest.mark.parametrize("shape", [(5,), (5, 2), (2000, 2, 3)])
def test_a_sum_of_one_output_is_an_array(shape):
    total = Sum(Formula(np.square, ()), varying=1)
    for _ in range(2):  # by way of Python, and then natively
        np.testing.assert_array_equal(total.call(np.full(shape, 2.0)), np.full(shape[1:], 4.0 * shape[0]), strict=True)


@pytest.mark.parametrize("batch", [(400_000,), (30_000, 2), (300, 200)])
def test_a_sum_is_the_same_on_any_number_of_threads(batch, rng, monkeypatch):
    total = Sum(Formula(_terms, (3,), (), (3,)), varying=1)
    v, c, results = rng.normal(size=(*batch, 3)), rng.normal(size=(*batch[1:], 3)), []
    for threads in ("1", "3"):
        monkeypatch.setenv("HATVEE_THREADS", threads)
        results.append(total.call(v, 4.0, c)[0])
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], 2 * (v - c).sum(0), rtol=1e-9)


def test_native_code_makes_elements_of_a_subclass_and_leaks_nothing():
    class Note:
        pass

    class Noted(Note, SO3):
        pass

    X = start = Noted.exp(np.ones(3))
    X = X.inverse().inverse()
    before = sys.getrefcount(Noted), sys.getallocatedblocks()
    for _ in range(5000):
        X = X.inverse()
        X.note = "kept"
    assert sys.getrefcount(Noted) == before[0] and sys.getallocatedblocks() < before[1] + 500
    assert type(X) is Noted and X.note == "kept" and X.approx_equal(start)


LAYOUTS = {
    "plain": lambda a: a,
    "sliced": lambda a: a[::3],
    "reversed": lambda a: a[::-1],
    "columns reversed": lambda a: a[:, ::-1],
    "transposed": np.asfortranarray,
    "inside wider rows": lambda a: np.hstack([a, a])[:, 2:5],
    "broadcast": lambda a: np.broadcast_to(a[0], (2, 9, 3)),
    "three axes": lambda a: a[:36].reshape(3, 3, 4, 3).transpose(2, 0, 1, 3),
    "big-endian": lambda a: a.astype(">f8"),
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), offset=1).reshape(a.shape),
    "integers": lambda a: (3 * a).astype(int),
    "empty": lambda a: a[:0],
    "empty inside": lambda a: np.zeros((2, 0, 3)),
    "one row": lambda a: a[:1],
    "one element": lambda a: a[0],
    "lists": lambda a: a.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, rng):
    tau = LAYOUTS[layout](rng.normal(size=(37, 3)))
    expected = Rotation.from_rotvec(np.array(tau, float).reshape(-1, 3)).as_quat()
    for _ in range(2):  # the first call may come by way of Python, and the second goes straight to native code
        result = SO3.exp(tau)
        assert result.shape == np.shape(tau)[:-1]
        np.testing.assert_allclose(result.params.reshape(-1, 4), expected, atol=1e-15)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_outside_a_buffer_is_touched(dtype, rng):
    """Inputs lie against pages that kill the process if read, and the loop's output lies there too."""
    page = mmap.PAGESIZE
    memory = mmap.mmap(-1, 5 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (0, 2, 4):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + guard * page), page, 0) == 0
    source, target = (np.frombuffer(memory, dtype, page // dtype().itemsize, k * page) for k in (1, 3))
    source[:] = rng.normal(size=source.size)
    Loop = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p)
    for size in (1, 2, 3, 7):
        double = Formula(lambda v: 2 * v, (size,))
        for rows in range(1, 35):
            for edge in (slice(rows * size), slice(-rows * size, None)):
                given = source[edge].reshape(rows, size)
                np.testing.assert_array_equal(double(given), 2 * given)
                Table, target[:] = ctypes.c_int64 * 2, 0
                addresses, stride = Table(given.ctypes.data, target[edge].ctypes.data), size * given.itemsize
                Loop(double.program.kernels[np.dtype(dtype)].address)(0, rows, addresses, Table(stride, stride))
                np.testing.assert_array_equal(target[edge], 2 * source[edge])
                assert np.count_nonzero(target) == rows * size


@pytest.mark.parametrize(
    "wrong",
    [np.zeros(2), np.zeros((5, 4)), np.zeros((3, 0)), np.float64(1), 1.0, 1, b"12345678", "abc", None]
    + [[1j, 0, 0], [0, 0], (0, 0, 0, 0), [], [0, 0, None], [0, 0, [0]], [0, 0, 10**30], [0, 0, np.nan]],
)
def test_native_code_refuses_what_does_not_fit(wrong):
    SO3.exp(np.zeros(3))
    with pytest.raises(hv.InputError, match="SO3.exp"):
        SO3.exp(wrong)


def test_python_numbers_and_lists_are_read_natively():
    scaled = Formula(lambda v, s: v * s, (3,), ())
    scaled(np.ones(3), 1.0)
    native = scaled.program.kernels[np.dtype(float)].bind(lambda *args: None)
    item = float("0.25")
    before = sys.getrefcount(item)
    for v in [item, -7, np.float64(3)], (item, -7.0, 3):
        for s in 2, 2.0, np.float64(2):
            assert native(v, s).tolist() == [0.5, -14, 6]
    del v
    assert sys.getrefcount(item) == before
    assert native([2**53 + 1, -(2**63), -1], 1).tolist() == [2.0**53, -(2.0**63), -1]
    for v, s in ([1, 1, 1], [1, 2, 3]), ([[1, 2, 3]] * 3, 1), ([True, 0, np.float32(0.5)], 1), ([2**63, 0, 0], 1):
        assert native(v, s) is None
        np.testing.assert_array_equal(scaled(v, s), np.array(v, float) * np.array(s)[..., None])
    single = np.ones(3, np.float32)
    assert (scaled(single, 2).dtype, scaled(single, np.float64(2)).dtype) == (np.float32, np.float64)


def test_an_argument_may_have_no_numbers():
    np.testing.assert_array_equal(Formula(lambda a, b: 2 * a, (2,), (0, 4))(np.ones(2), np.ones((0, 4))), [2, 2])


def test_an_empty_batch_does_not_compile_the_long_loop(monkeypatch):
    scaled = Formula(lambda v: 2.0625 * v, (3,))
    scaled(np.ones(3))
    monkeypatch.setenv("HATVEE_CACHE", os.devnull)
    monkeypatch.setattr(compiling, "listeners", [lambda: pytest.fail("it compiled again")])
    assert scaled(np.ones((0, 3))).shape == (0, 3)


def test_batches_of_different_lengths_are_refused():
    SO3.identity(2) @ SO3.identity(2)
    with pytest.raises(hv.InputError, match=r"\(5,\) and \(6,\)"):
        SO3.identity(5) @ SO3.identity(6)


def test_threads_and_batching_do_not_change_a_digit(rng, monkeypatch):
    tau = rng.normal(size=(300_001, 6))
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("HATVEE_THREADS", threads)
        results.append(SE3.exp(tau).params)
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(results[0][-1], SE3.exp(tau[-1]).params)
    tau[-2, 0] = np.nan
    with pytest.raises(hv.InputError, match="index 299999"):
        SE3.exp(tau)


def test_calls_leak_nothing():
    pair, v = Formula(lambda v: (v + 1, v * 2), (3,), rules=finite_only), np.ones(3)
    pair(v)
    before = sys.getrefcount(v), sys.getallocatedblocks()
    for _ in range(5000):
        pair(v)
    assert sys.getrefcount(v) == before[0] and sys.getallocatedblocks() < before[1] + 500


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, check=True, capture_output=True, text=True
    ).stdout.strip()


COUNT_COMPILES = """
import hatvee as hv
from hatvee import compiling
compiles = []
compiling.listeners.append(lambda: compiles.append(1))
print(hv.SO2.from_angle(0.0).params[0], len(compiles))
"""


def test_the_cache_is_used_and_mended(tmp_path):
    assert python(COUNT_COMPILES, HATVEE_CACHE=str(tmp_path)) == "1.0 1"
    assert python(COUNT_COMPILES, HATVEE_CACHE=str(tmp_path)) == "1.0 0"
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:200])
    assert python(COUNT_COMPILES, HATVEE_CACHE=str(tmp_path)) == "1.0 1"
    assert python(COUNT_COMPILES, HATVEE_CACHE=str(stored / "no folder can be here")) == "1.0 1"


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="names an x86-64 processor")
def test_a_processor_without_avx(tmp_path):
    code = """
import numpy as np, hatvee as hv
from hatvee.native import machine
machine.host = lambda: ("x86-64-v2", "")
tau = np.random.default_rng(0).uniform(-1, 1, (13, 6))
print(abs(hv.SE3.exp(tau).log() - tau).max())
"""
    assert float(python(code, HATVEE_CACHE=str(tmp_path))) < 2e-15


def test_the_code_assembles_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip("this build of LLVM has no Arm target")
    signature = Signature(((7,),), ((6,),), np.dtype(float), ())
    module = llvm.parse_assembly(
        ir.module([loop(formulas_of(SE3).log.program.line, signature, 32), entry(signature, 1000)])
    )
    assert "fmla" in target.create_target_machine().emit_assembly(module)


@pytest.mark.parametrize(
    "shapes", [((170, 1), (200,)), ((3, 1), (1, 40_000)), ((50_000, 1), (2,)), ((40, 1, 31), (29, 1))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_broadcast_over_several_axes_gives_the_bits_of_its_copy(shapes, dtype, rng):
    X, tau = SE3.random(shapes[0], rng).astype(dtype), rng.normal(size=(*shapes[1], 6)).astype(dtype)
    batch = np.broadcast_shapes(*shapes)
    copies = [np.broadcast_to(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1]) for x in (X.params, tau)]
    expected = (SE3._of(copies[0]) + copies[1]).params.reshape(*batch, 7)
    assert np.array_equal((X + tau).params, expected) and (X + tau).dtype == dtype
    assert np.array_equal((X[::-1] + np.asfortranarray(tau)).params, expected[::-1])
    tau[..., -1, 2] = np.nan
    with pytest.raises(hv.InputError, match="finite"):
        X + tau


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_remainder_is_exact(dtype, rng):
    a, b = (rng.normal(size=(2, 20000)) * 10 ** rng.uniform(-12, 12, (2, 20000))).astype(dtype)
    a[::2] = b[::2] * rng.integers(-1000, 1000, 10000).astype(dtype)  # within rounding of a whole multiple
    special = np.array([0.0, -0.0, 0.1, -3.0, 1e30, np.inf, -np.inf, np.nan], dtype)
    remainder = Formula(np.fmod, (), ())
    with np.errstate(invalid="ignore"):
        for x, y in (a, b), (special[:, None], special):
            np.testing.assert_array_equal(remainder(x, y), np.fmod(x, y))
