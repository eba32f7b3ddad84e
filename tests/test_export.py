"""Exported C compiles without warnings, and gives what the library gives."""

import ctypes
import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import hatvee as hv
from examples.galilean import SGal3
from hatvee import SE2, SE3, SE23, SO2, SO3, Sim3

COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion", "-Werror"]
LANGUAGES = [["-xc", "-std=c99"], ["-xc"], ["-xc++", "-std=c++11"]]
ANGLES = [0, 1e-9, 0.3, 0.9, 2, np.pi - 1e-3, np.pi - 1e-9]

needs_compiler = pytest.mark.skipif(not COMPILERS, reason="there is neither gcc nor clang")


def check_warnings(header, languages=LANGUAGES):
    for compiler in COMPILERS:
        for language in languages:
            command = [compiler, *language, *WARNINGS, "-fsyntax-only", "-"]
            subprocess.run(command, input=f'#include "{header}"\nint used;\n', text=True, check=True)


def arrays_of(value):
    if isinstance(value, tuple):
        return [array for item in tuple.__iter__(value) for array in arrays_of(item)]
    return [np.asarray(value.params if isinstance(value, hv.Manifold) else value, float)]


@pytest.fixture
def build(tmp_path):
    """From a header to its C function, which takes NumPy arrays and None."""

    def compiled(source, languages=LANGUAGES[::2], optimisation="-O0"):
        name = re.search(r"^void (\w+)", source, re.MULTILINE)[1]
        header = tmp_path / f"{name}{len(list(tmp_path.iterdir()))}.h"
        header.write_text(source, "ascii")
        check_warnings(header, languages)
        library = header.with_suffix(".so")
        options = [*LANGUAGES[0], *WARNINGS, optimisation, "-shared", "-fPIC", "-DHATVEE_LINKAGE="]
        subprocess.run([COMPILERS[0], *options, header, "-o", library, "-lm"], check=True)
        function = getattr(ctypes.CDLL(str(library)), name)
        return lambda *arrays: function(*(None if x is None else ctypes.c_void_p(x.ctypes.data) for x in arrays))

    return compiled


def assert_agrees(exported, args, expected, dtype=np.float64, tolerance=1e-12):
    wanted = arrays_of(expected)
    found = [np.full(array.shape, 777, dtype) for array in wanted]
    exported(*[np.array(array, dtype) for array in arrays_of(args)], *found)
    for array, reference in zip(found, wanted, strict=True):
        np.testing.assert_allclose(array, reference, rtol=tolerance, atol=tolerance)


def turned(group, angle, rng):
    """A tangent vector whose rotation has this angle."""
    tau = rng.normal(0, 0.5, group.dof)
    if not angle:
        return 0 * tau
    size = np.abs(np.linalg.eigvals(group.hat(tau)).imag).max() if issubclass(group, hv.Group) else np.linalg.norm(tau)
    return tau * angle / size if size > 0.1 else tau


def edge(a, b, z):
    return a.between(b) - z


def moved(x, tau, y):
    return (x + tau) - y


@needs_compiler
@pytest.mark.parametrize(
    "space",
    [SO2, SO3, SE2, SE3, SE23, Sim3, hv.Rn(2), hv.Product(turn=SO3, bias=hv.Rn(2)), hv.Sphere(3), SGal3],
    ids=str,
)
def test_every_group_agrees_with_the_library(space, build):
    rng = np.random.default_rng(0)
    X = space.random(rng=rng)
    exported = build(hv.export_c(moved, X, np.zeros(space.dof), X, wrt=(0, 1)))
    library = hv.value_and_jacobian(moved, (0, 1))
    for start in [X] if space is hv.Sphere(3) else [X, space.identity()]:
        for angle in ANGLES[:-2] if space is hv.Sphere(3) else ANGLES:  # a sphere's minus is singular at the antipode
            args = start, turned(space, angle, rng), start
            assert_agrees(exported, args, library(*args))


@needs_compiler
@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_the_edge_in_both_precisions(dtype, tolerance, build):
    rng = np.random.default_rng(1)
    a, b = SE3.random(2, rng)
    exported = build(hv.export_c(edge, a, b, a, wrt=(0, 1), dtype=dtype), LANGUAGES, "-O2")
    for angle in ANGLES[:-1]:
        error = turned(SE3, angle, rng)
        J = SE3.jr_inv(error)
        z = a.between(b) + -error
        assert_agrees(exported, (a, b, z), (error, -J @ b.between(a).adjoint(), J), dtype, tolerance)
    one = SE3.identity()
    assert_agrees(exported, (one, one, one), (np.zeros(6), -np.eye(6), np.eye(6)), dtype, 0)
    half_turn = SE3.from_params([0, 0, 0, 1, 0, 0, 0])
    error = np.array([0, 0, 0, np.pi, 0, 0])
    expected = error, -SE3.jl_inv(error), SE3.jr_inv(error)
    assert_agrees(exported, (one, half_turn, one), expected, dtype, tolerance)


@needs_compiler
def test_imu_error(build):
    rng = np.random.default_rng(2)
    gyro, accel = rng.normal(size=(2, 3, 3))
    pre = hv.preintegrate([0, 0.1, 0.2], gyro=gyro, accel=accel, gyro_density=1, accel_density=1)[0]
    start, bias, gravity = SE23.random(rng=rng), rng.normal(0, 0.01, 6), np.array([0, 0, -9.81])
    source = hv.export_c(hv.imu_error, start, start, bias, pre, gravity, wrt=(0, 1, 2))
    assert re.search(r"pre_cov +9 x 9 by rows \(never read\)", source)
    exported = build(source)
    library = hv.value_and_jacobian(hv.imu_error, (0, 1, 2))
    for angle in ANGLES:
        args = start, pre.predict(start, gravity, bias) + turned(SE23, angle, rng), bias, pre, gravity
        assert_agrees(exported, args, library(*args))


def test_the_signature():
    X = SE3.identity()
    source = hv.export_c(edge, X, X, X, name="error", wrt=(0, 1))
    assert (
        "void error(const double *a, const double *b, const double *z, double *value, double *J_a, double *J_b)"
        in source
    )
    assert re.findall("#include.*", source) == ["#include <math.h>"]
    assert hv.export_c(hv.jit(edge), *SE3.random((3, 5)), name="error", wrt=[0, -2]) == source


@needs_compiler
def test_sides_null_pointers_and_writing_over_an_input(build):
    X, Y = SE2.random(2, rng=3)
    sides = {"inputs": ("left", "right"), "output": "left"}
    exported = build(hv.export_c(lambda X, Y: X @ Y @ X, X, Y, wrt=(0, 1), **sides))
    Z, jacobians = hv.value_and_jacobian(lambda X, Y: X @ Y @ X, (0, 1), **sides)(X, Y)
    for wanted in [], [0], [1], [0, 1]:
        x = X.params.copy()
        found = [np.zeros((3, 3)) if k in wanted else None for k in range(2)]
        exported(x, Y.params, x, *found)
        np.testing.assert_allclose(x, Z.params, atol=1e-14)
        for k in wanted:
            np.testing.assert_allclose(found[k], jacobians[k], atol=1e-14)


class Reading(NamedTuple):
    gain: hv.Scalar
    mixing: hv.Matrix


@needs_compiler
@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_numpys_operations_tuples_and_captured_values(dtype, tolerance, build):
    weights = np.array([-2.5, 1e-300, 1 / 3])

    def everything(v, reading, mode, unused):
        x, y, z = v
        inside = ((x < y) & (y <= z)) | ~(x == z) & (y != 0)
        numbers = [x - (y - z), x / (y * z), -(x + y) * z, x - y * -2, abs(x) ** y, np.floor(x) % 0.7, x * x - y * y]
        numbers += [f(abs(y)) for f in (np.sin, np.cos, np.tanh, np.exp, np.expm1, np.log, np.log1p, np.log2, np.log10)]
        numbers += [np.arctan2(x, z), np.minimum(x, np.inf), np.where(x > 9, np.nan, -np.inf), inside, 4]
        numbers += [np.where(inside, np.where(x < 0, y, z), x), np.interp(x, [-1, 0, 2], [3, 1, 2])]
        return np.stack(numbers), Reading(reading.gain * (2 if mode == "twice" else 1), reading.mixing * weights)

    reading = Reading(0.5, np.arange(6.0).reshape(2, 3))
    source = hv.export_c(everything, np.ones(3), reading, "twice", np.ones(2), dtype=dtype)
    assert "*reading_mixing" in source and "*value_1_gain" in source and "mode" not in source
    exported = build(source)
    for v in np.array([[-0.5, 0.25, 2], [1.5, -0.75, 1.5], [10, 3, -1]]):
        assert_agrees(exported, (v, reading, np.ones(2)), everything(v, reading, "twice", None), dtype, tolerance)


def test_a_captured_value_is_taken_as_it_is_now():
    scale = np.array([1.25, 0.0])

    def scaled(v):
        return scale * v

    assert "1.25" in hv.export_c(scaled, np.ones(2))
    scale[:] = 7.5
    assert "7.5" in hv.export_c(scaled, np.ones(2)) and "1.25" not in hv.export_c(scaled, np.ones(2))


@needs_compiler
def test_names_stay_identifiers(build):
    names = ["new", "double", "sin", "sqrtf", "NAN", "M_PI", "linux", "value", "J_new", "v0", "v0_0", "θ", "theta"]
    names += ["__x", "_", "距离", "f", "HATVEE_LINKAGE", "errno", "size_t", "M_PIl", "NULL", "X", "y0"]
    namespace = {"np": np}
    exec(f"def f({', '.join(names)}): return np.sin({' + '.join(names)}) ** 2", namespace)
    f = namespace["f"]
    args = tuple(np.linspace(0, 1, len(names)))
    source = hv.export_c(f, *args, wrt=(0, 0, 7, -2))
    assert "*X," in source and "*theta," in source and "*J_X" in source
    assert_agrees(build(source, LANGUAGES), args, hv.value_and_jacobian(f, (0, 0, 7, -2))(*args))


@needs_compiler
def test_no_name_leaves_the_comment(build):
    text = "*/ ??/\n#error escaped \\"
    Odd = type(text, (SO2,), {})
    State = hv.Product(**{text: Odd})

    def function(a, b):
        return a.log() + b.log()

    function.__name__ = text
    args = Odd.exp([0.1]), State.exp([0.2])
    assert_agrees(build(hv.export_c(function, *args, wrt=(0, 1))), args, (0.3, 1, 1))


@pytest.mark.parametrize(
    "name", ["", "2d", "my edge", "class", "exp", "y1", "conj", "main", "INFINITY", "f(); //", "_X", "é", 3]
)
def test_a_name_that_c_cannot_take_is_refused(name):
    with pytest.raises(hv.InputError, match="identifier"):
        hv.export_c(np.sin, 1.0, name=name)


def ground(x: hv.Scalar):
    return x


KNOTS = np.arange(100.0)
NOT_EXPORTED = {
    "hv.lookup": lambda v: hv.lookup(np.eye(4), v),
    "np.interp with 100 knots": lambda v: np.interp(v[0], KNOTS, KNOTS**2),
    "the primitive 'ground'": lambda v: hv.primitive(ground, None)(v[0]),
    "nearest_matrix": lambda v: SO2.from_matrix(np.outer(v, v), project=True),
}


@pytest.mark.parametrize("step", NOT_EXPORTED)
def test_a_whole_array_step_is_named(step):
    with pytest.raises(hv.TraceError, match=f"cannot be exported: it uses .*{step}"):
        hv.export_c(NOT_EXPORTED[step], np.ones(2))


def test_other_refusals():
    def cube(M: hv.Matrix):
        return M @ M @ M

    with pytest.raises(hv.LimitError, match="at most 2,000,000"):
        hv.export_c(cube, np.eye(300))
    with pytest.raises(hv.InputError, match="the dtype is"):
        hv.export_c(np.sin, 1.0, dtype=np.float16)
    with pytest.raises(hv.InputError, match="wrt is 1"):
        hv.export_c(np.sin, 1.0, wrt=1)
    with pytest.raises(hv.TraceError, match="captures a traced value"):
        hv.jit(lambda x: hv.export_c(functools.partial(np.add, x), 1.0))(1.0)


@needs_compiler
def test_the_examples_headers_stand_together(tmp_path):
    script = Path(__file__).parents[1] / "examples/ceres/export.py"
    subprocess.run([sys.executable, script, tmp_path], check=True)
    both = tmp_path / "all.h"
    both.write_text("".join(f'#include "{name}.h"\n' for name in ("edge", "pose_plus", "pose_minus", "edge")))
    check_warnings(both)
