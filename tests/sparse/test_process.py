"""What needs a process of its own: imports, limits on memory, fork, caches and other processors."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import sys
import numpy as np
from hatvee.errors import LimitError
from hatvee.sparse import Structure

def solve(n, size=3):
    rng = np.random.default_rng(0)
    H = Structure([size] * n, [rng.integers(n, size=(3 * n, 2))]).matrix()
    H.add_rows(0, (size, size), rng.normal(size=(3 * n, 2, 2 * size)), rng.normal(size=(3 * n, 2)))
    factor = H.cholesky()
    assert factor.factorize(1.0, freeze=True)
    x = factor.solve(H.gradient)
    assert np.allclose(H @ x + x, H.gradient, atol=1e-10)
    return x
"""


def run(code, **environment):
    command = [sys.executable, "-c", PRELUDE + code]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_small_problem_needs_only_numpy():
    run("solve(40); assert not {'scipy', 'llvmlite'} & set(sys.modules)")


def test_a_warm_start_compiles_nothing_and_needs_no_scipy():
    run("solve(100)")
    code = """
import os
from hatvee import compiling
compiling.listeners.append(os.abort)
solve(100)
assert "scipy" not in sys.modules
"""
    run(code)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    "job",
    [
        "Structure([6] * 20_000, [edges])",
        "Structure([1] * 20_000, [edges[:16_000]]).resized(40).matrix().cholesky()",
    ],
)
def test_a_factor_past_the_cap_is_refused(job):
    output = run(f"""
import resource
solve(100)
edges = np.random.default_rng(0).integers(20_000, size=(60_000, 2))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
try:
    {job}
except LimitError as error:
    print(error)
solve(100)
""")
    needed, available = (int(word.replace(",", "")) for word in output.split()[7:] if word[0].isdigit())
    assert output.startswith("the Cholesky factor")
    assert 0 < available < 2**30 < needed


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_can_use_threads():
    code = """
import os
x = solve(500, 6)
if os.fork() == 0:
    os._exit(0 if np.array_equal(solve(500, 6), x) else 1)
assert os.wait()[1] == 0
"""
    run(code, HATVEE_THREADS="2")


def test_with_no_cache_and_no_wide_vectors():
    code = """
from hatvee.native import machine, processor
machine.host = lambda: ("generic", "")
processor.vector_bytes = lambda: 32
solve(300, 7)
from hatvee.native.kernels import simd
assert simd.LANES == 4
"""
    run(code, HATVEE_CACHE=os.devnull)


def test_both_widths_of_vectors_can_share_a_cache(tmp_path):
    for width in 32, 64:
        code = f"from hatvee.native import processor\nprocessor.vector_bytes = lambda: {width}\nsolve(300, 7)"
        run(code, HATVEE_CACHE=str(tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="it calls mprotect")
def test_no_kernel_reads_past_a_buffer():
    """Each array is moved to end at a page that cannot be read, so one byte too many kills the process."""
    code = """
import ctypes, mmap
from hatvee.native import kernels

ROOM, load = 1 << 22, kernels.kernel._load
rooms = [np.frombuffer(mmap.mmap(-1, ROOM + mmap.PAGESIZE), np.uint8) for _ in range(40)]
for room in rooms:
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + ROOM), mmap.PAGESIZE, 0) == 0

def guarded(kernel, kinds):
    def call(arrays):
        pairs = [(a, np.ndarray(a.shape, a.dtype, rooms[k], ROOM - a.nbytes)) for k, a in enumerate(arrays)]
        for array, moved in pairs:
            moved[...] = array
        result = load(kernel, kinds)(tuple(moved for _, moved in pairs))
        for array, moved in [(array, moved) for array, moved in pairs if array.tobytes() != moved.tobytes()]:
            array[...] = moved
        return result
    return call

kernels.kernel._load = guarded
for n in range(44, 60):
    solve(n, 3), solve(n, 7)
"""
    run(code, HATVEE_THREADS="1")


def test_one_thread_starts_no_worker():
    code = """
import threading
from hatvee import threads
assert threads.run([threading.get_ident] * 3) == [threading.get_ident()] * 3 and threading.active_count() == 1
"""
    run(code, HATVEE_THREADS="1")


def test_a_task_keeps_its_own_work_to_its_thread():
    code = """
from hatvee import threads
assert threads.run([threads.count] * 3) == [1] * 3
assert threads.run([threads.count]) == [3] and threads.count() == 3
"""
    run(code, HATVEE_THREADS="3")
