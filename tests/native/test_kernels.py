"""Kernels: their machine code against CPython on the same source, what they refuse, and the key of their cache."""

import gc
import importlib.util
import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest

from hatvee import compiling
from hatvee.native.kernels import Constant, inline, kernel
from hatvee.native.kernels.basics import address_of, at, run_loop
from hatvee.native.lines import CompiledLine, Signature
from hatvee.runtime import Formula

WHOLE = [-7, -2, -1, 0, 1, 2, 3, 6]
REAL = [-math.inf, -2.5, -1.0, 0.0, 0.75, 3.0, math.nan]
WEIGHTS = 2, 0.5


class Span(NamedTuple):
    low: int
    high: int
    weight: float = 1.0


def integer_arithmetic(a, b, out):
    out[0] = a + b * 3 - -a
    out[1] = a // b if b else 99
    out[2] = a % b if b else 99
    out[3] = (a // 4) * 10 + a % -3
    out[4] = (a << 3 >> 1) ^ (~b & 5) | 64
    out[5] = abs(a) + a**3 + min(a, b, 2) * max(a, b)
    out[6] = a / 4
    out[7] = (a < b) + (a < b) - (a == b) + ~int(a > 0) * -(b > 0)
    return a * b


def real_arithmetic(x, y, out):
    out[0] = x * 2 - y / 4
    out[1] = min(x, y)
    out[2] = max(x, y, 1)
    out[3] = abs(x) ** 2 + math.sqrt(abs(y))
    out[4] = (x != y) + 2 * (x == y) + 4 * (not x) + 8 * math.isnan(x) + 16 * bool(y)
    if math.isfinite(x):
        out[5] = int(x) + 10 * math.floor(x) + 100 * math.ceil(x)
        out[6] = math.log(math.exp(x)) + 2.0**x


def conditions(a, b, out):
    out[0] = -2 < a <= b < 6
    out[1] = a and b
    out[2] = a or b or 0.5
    out[3] = not (a > 0 and b > 0) or a == b
    out[4] = b != 0 and a // b > 1  # the right side must not run
    out[5] = 1 if a > 2 else 2.5 if b > 2 else a < 0
    if a > b:
        a, b = b, a
    elif a == b:
        return -1
    out[6] = out[7] = b - a
    return a


def loops(a, b, out):
    total = 0  # becomes a float
    i = -99
    for i in range(a, b):
        if i == 1:
            continue
        for j in range(i, -3, -2):
            total += j / 2
            if total > 6 or j == 2:
                break
        b = 0  # the range has been worked out already
    out[0], out[1] = total, i
    for k in range(-5, 5 * a, a if a else 1):
        out[2] += k
        k = 100  # which does not disturb the counting
    previous, current = 0, True
    while True:
        previous, current = current, previous + current
        if current > 10 * a:
            break
        if current == 34:
            return previous
    out[3] = current
    return 0


def tuples(a, b, out):
    span = Span(high=b, low=a)
    for _ in range(3):
        if span.low < span.high:
            span = Span(span.low + 1, span.high, span.weight * WEIGHTS[1])
    (low, high, weight), count = span, len(span)
    low, out[low % 2] = 5, high  # the index is worked out after low is assigned
    out[2] = weight * count + span[0]
    out[3] = max(*WEIGHTS, low, a)


@pytest.mark.parametrize("function", [integer_arithmetic, real_arithmetic, conditions, loops, tuples])
def test_a_kernel_gives_what_python_gives(function):
    compiled = kernel(function)
    for args in itertools.product(REAL if function is real_arithmetic else WHOLE, repeat=2):
        expected, found = np.zeros((2, 8))
        assert compiled(*args, found) == (function(*args, expected) or 0), args
        np.testing.assert_allclose(found, expected, rtol=1e-14, err_msg=str(args))


@pytest.mark.parametrize("function", [integer_arithmetic, conditions, loops])
@pytest.mark.parametrize(("a", "b"), [(-7, 3), (-1, 6), (6, 0)])
def test_constants_give_the_same(function, a, b):
    expected, found = np.zeros((2, 8))
    assert kernel(function)(Constant(a), Constant(b), found) == function(a, b, expected)
    np.testing.assert_array_equal(found, expected)


@inline
def find(numbers, span, wanted=0):
    for i in range(span.low, span.high):
        if numbers[i] == wanted:
            return i, at(numbers, i)
    return -1, numbers


@kernel
def mark(numbers, span, wanted):
    place, found = find(numbers, span, wanted=wanted)
    found[1] = found[0] - span.weight
    return place + 10 * find(numbers, span)[0]


@pytest.mark.parametrize(
    ("dtype", "wanted"), [(np.int8, -100), (np.uint8, 200), (np.int32, -5), (np.float32, 1.5), (bool, 1)]
)
def test_inline_functions_records_and_any_dtype(dtype, wanted):
    numbers = np.array([wanted, 0, 0, wanted, 0], dtype)
    assert mark(numbers, Span(1, 5, 2.0), wanted) == 13
    assert numbers[4] == dtype(wanted - 2)


def unassigned(n, x):
    if n:
        y = 1
    return y


def pointer_or_number(n, x):
    y = x if n else 0
    return y[0]


def float_index(n, x):
    x[n / 2] = 0


def float_remainder(n, x):
    x[0] %= 2


def whole_array(n, x):
    x[:n] = 0


def plain_call(n, x):
    np.sum(x)


def loop_with_else(n, x):
    while n:
        n -= 1
    else:
        x[0] = 1


@pytest.mark.parametrize(
    ("function", "line", "message"),
    [
        (unassigned, 3, "y must be assigned on every path"),
        (pointer_or_number, 1, "types that do not agree"),
        (float_index, 1, "indexes a pointer by an integer"),
        (float_remainder, 1, "mod takes only integers"),
        (whole_array, 1, "cannot have `:n`"),
        (plain_call, 1, "cannot call"),
        (loop_with_else, 1, "cannot have `while n:`"),
    ],
)
def test_other_python_is_refused_with_its_line(function, line, message):
    with pytest.raises(TypeError, match=message) as refusal:
        kernel(function)(1, np.zeros(3))
    assert refusal.value.__notes__ == [f"in {function.__name__}, {__file__}:{function.__code__.co_firstlineno + line}"]


def test_a_kernel_does_not_truncate_its_result():
    def half(n):
        return n / 2

    with pytest.raises(TypeError, match="half must return an integer"):
        kernel(half)(1)


MODULE = """
import math
from typing import NamedTuple
from hatvee.native.kernels import inline, kernel

SCALE = 1
UNUSED = 0

class Pair(NamedTuple):
    first: int; second: int

@inline
def scaled(x, extra=0):
    return SCALE * x + extra + int(math.e)

@kernel
def run(pair):
    return scaled(pair.first)
"""


@pytest.mark.parametrize(
    ("old", "new", "result", "compiles"),
    [
        ("UNUSED = 0", "\n\nUNUSED = 1", 12, 0),
        ("SCALE = 1", "SCALE = 2", 22, 1),
        ("x + extra +", "x + extra -", 8, 1),
        ("extra=0", "extra=5", 17, 1),
        ("math.e", "math.pi", 13, 1),
        ("first: int; second: int", "second: int; first: int", 32, 1),
    ],
)
def test_an_edit_recompiles_just_the_kernels_that_it_changes(old, new, result, compiles, tmp_path, monkeypatch):
    def run(source, name):
        (tmp_path / name).write_text(source)
        spec = importlib.util.spec_from_file_location("loops", tmp_path / name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.run(module.Pair(10, 30))

    monkeypatch.setenv("HATVEE_CACHE", str(tmp_path))
    assert run(MODULE, "before.py") == 12
    announced = []
    monkeypatch.setattr(compiling, "listeners", [lambda: announced.append(1)])
    assert run(MODULE.replace(old, new), "after.py") == result
    assert len(announced) == compiles


@kernel
def run_on_each_second_row(loop, rows, x, y, addresses, strides):
    addresses[0] = address_of(x)
    addresses[1] = address_of(y)
    strides[0] = 2 * 3 * 8
    strides[1] = 8
    return run_loop(loop, 0, rows, addresses, strides)


@pytest.mark.parametrize("function", [np.linalg.norm, np.sum])
def test_a_kernel_runs_a_formula_by_its_address(function, rng):
    compiled = CompiledLine(Formula(function, (3,)).program.line, Signature(((3,),), ((),), np.dtype(float)))
    gc.collect()
    x, y = rng.normal(size=(22, 3)), np.zeros(11)
    assert run_on_each_second_row(compiled.address, 11, x, y, *np.zeros((2, 2), np.int64)) == 0
    np.testing.assert_allclose(y, function(x[::2], axis=1))
