"""What compiling does to the process: the cache's size, memory, Ctrl-C, forks, and the checks of Python's layout."""

import ctypes
import gc
import itertools
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hatvee as hv
from hatvee import compiling
from hatvee.native import abi, cache, ir, machine
from hatvee.runtime import Formula

unused_numbers = itertools.count(1000)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and a list that grows with each compilation."""
    monkeypatch.setenv("HATVEE_CACHE", str(tmp_path))
    announced = []
    monkeypatch.setattr(compiling, "listeners", [lambda: announced.append(1)])
    return announced


def constant_function(number):
    code = ir.Function("answer", ir.INT, [])
    code.finish(number)
    library = machine.load(machine.Module(f"test {number}", lambda: ir.module([code]), ["answer"]))
    return library.function("answer", ctypes.CFUNCTYPE(ctypes.c_int64))


def test_the_cache_keeps_its_size_and_drops_what_is_least_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HATVEE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "LIMIT", 40_000)
    (tmp_path / "notes.txt").write_bytes(bytes(50_000))
    cache.write("favourite", b"code")
    for k in range(100):
        cache.write(f"once {k}", bytes(1000))
        for path in tmp_path.iterdir():  # time passes, which a coarse clock would not show
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        assert cache.read("favourite") == b"code"
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 40_000 + 50_000
    assert cache.read("once 0") is None
    assert cache.read("once 80") == bytes(1000)
    assert (tmp_path / "notes.txt").exists()


def test_code_is_unloaded_when_nothing_refers_to_it(compiles, monkeypatch):
    monkeypatch.setenv("HATVEE_CACHE", os.devnull)  # so that only code in memory spares a compilation
    kept, dropped, other = itertools.islice(unused_numbers, 3)
    function = constant_function(kept)
    assert constant_function(dropped)() == dropped
    gc.collect()
    constant_function(other)
    assert function() == constant_function(kept)() == kept and len(compiles) == 3
    assert constant_function(dropped)() == dropped and len(compiles) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_and_dropping_code_does_not_grow_the_process(compiles):
    def resident_after(loads):
        for number in itertools.islice(itertools.cycle(numbers), loads):
            assert constant_function(number)() == number
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    kept, *numbers = itertools.islice(unused_numbers, 3)
    function = constant_function(kept)
    before = resident_after(300)
    assert resident_after(2000) - before < 2 << 20
    assert function() == kept


def test_a_native_function_outlives_its_formula(compiles):
    formula = Formula(lambda v: 1234.5 * v, (2,))
    formula(np.ones(2))
    native = formula.program.kernels[np.dtype(float)].bind(print)
    del formula
    gc.collect()
    constant_function(next(unused_numbers))
    assert native(np.ones(2)).tolist() == [1234.5] * 2


INTERRUPT = """
import itertools, sys
import hatvee as hv
from hatvee.native import machine

def interrupted(function, lines):
    seen = itertools.count()
    def trace(frame, event, _):
        if event == "line" and next(seen) == lines:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == machine.__file__ else None
    sys.settrace(trace)
    try:
        function(1.0)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)

def doubled(times):
    def function(x):
        for _ in range(times):
            x = x + x
        return x
    return hv.jit(function)

for lines in itertools.count(1):
    function = doubled(lines)
    if not interrupted(function, lines):
        break
    assert function(1.0) == 2.0**lines
assert lines > 30
"""


def test_ctrl_c_at_any_line_of_a_load_leaves_the_formula_usable(tmp_path):
    subprocess.run([sys.executable, "-c", INTERRUPT], env=os.environ | {"HATVEE_CACHE": str(tmp_path)}, check=True)


FORK = """
import faulthandler, logging, os, threading
import numpy as np, hatvee as hv
from hatvee import compiling
faulthandler.dump_traceback_later(100, exit=True)

def solve(n):
    problem = hv.Problem()
    x = problem.variable(np.zeros((n, 3)))
    problem.add(lambda a, b: b - a - 2, x[:-1], x[1:])
    assert problem.solve().converged

def on_compile():  # a listener may take a lock that a fork takes too
    about_to_compile.set()
    logging.getLogger(__name__)

solve(3)
import concurrent.futures.thread
about_to_compile = threading.Event()
compiling.listeners.append(on_compile)
thread = threading.Thread(target=solve, args=[100])
thread.start()
forks = 0
while thread.is_alive():
    if about_to_compile.wait(0.1):
        about_to_compile.clear()
        forks += 1
        if os.fork() == 0:
            compiling.listeners.clear()
            os._exit(int(hv.jit(lambda v: v + forks)(1.0) != 1 + forks))
        assert os.wait()[1] == 0
assert forks > 1
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_fork_beside_a_first_compile_hangs_neither_process(tmp_path):
    subprocess.run([sys.executable, "-c", FORK], env=os.environ | {"HATVEE_CACHE": str(tmp_path)}, check=True)


OFFSETS = """OBJECT_TYPE FIRST_SLOT FLOAT_VALUE LENGTH TUPLE_ITEMS BYTES_DATA ARRAY_DATA ARRAY_NDIM ARRAY_SHAPE
ARRAY_STRIDES ARRAY_DTYPE DTYPE_CHARACTER DTYPE_BYTE_ORDER"""


@pytest.mark.parametrize("name", OFFSETS.split())
def test_a_field_that_has_moved_is_noticed(name, monkeypatch):
    monkeypatch.setattr(abi, name, getattr(abi, name) + (-8 if name == "ARRAY_STRIDES" else 8))
    with pytest.raises(hv.HatveeError, match=f"cannot find .* with NumPy {np.__version__}"):
        abi.check()
