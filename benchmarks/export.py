"""The SE3 edge error with both Jacobians as generated C, beside SymForce's and wrenfold's, under the same compiler.

The peers are installed in an environment of their own, and `generators.py` runs there.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import hatvee as hv
from benchmarks import ceres
from benchmarks.timing import ROOT, Call, Skipped, Table, compare
from hatvee import SE3

PEERS = (ROOT / "build/generators").resolve()
COUNT = 200  # edges, which stay in the cache
FLAGS = ["-O2", "-O3 -march=native"]

# Each side defines `one` for an edge. It is not inlined, so that no compiler works on several edges at once.
LOOP = """
__attribute__((noinline)) static void one(const double *a, const double *b, const double *z, double *out) {{
    {call}
}}
extern "C" void run(long count, const double *in, double *out) {{
    for (long i = 0; i < count; i++) one(in + 21 * i, in + 21 * i + 7, in + 21 * i + 14, out + 78 * i);
}}
"""
CALLS = {
    "hatvee": "edge(a, b, z, out, out + 6, out + 42);",
    "SymForce": """
        using In = const Eigen::Matrix<double, 7, 1>;
        using Value = Eigen::Matrix<double, 6, 1>;
        using Jacobian = Eigen::Matrix<double, 36, 1>;
        sym::Edge<double>(*(In *)a, *(In *)b, *(In *)z, (Value *)out, (Jacobian *)(out + 6), (Jacobian *)(out + 42));
    """,
    "wrenfold": """
        const auto column = [](auto *x, auto shape) { return wf::make_span(x, shape, Shape<1>()); };
        edge<double>(column(a, Shape<7>()), column(b, Shape<7>()), column(z, Shape<7>()), column(out, Shape<6>()),
                     column(out + 6, Shape<36>()), column(out + 42, Shape<36>()));
    """,
}


def exported_code():
    compilers = [name for name in ("g++", "clang++") if shutil.which(name)]
    if not compilers:
        raise Skipped("there is neither g++ nor clang++")
    a, b, z = SE3.random((3, COUNT), rng=0)
    noise = np.random.default_rng(1).normal(0, 0.03, (COUNT, 6))
    measurements = {"any error": z, "small error": a.between(b) + noise}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = hv.export_c(lambda a, b, z: a.between(b) - z, a, b, z, name="edge", wrt=(0, 1))
        (folder / "hatvee.h").write_text(source)
        subprocess.run([peers_python(), Path(__file__).with_name("generators.py"), folder], check=True)
        for compiler in compilers:
            for flags in FLAGS:
                loops = {side: build(folder, side, compiler, flags) for side in CALLS}
                for case, measured in measurements.items():
                    edges = np.hstack([a.params, b.params, measured.params])
                    calls = {side: timed_loop(loop, edges) for side, loop in loops.items()}
                    # The peers' closed forms lose digits at small angles.
                    yield compare(f"SE3 edge, {case}, {compiler} {flags}", calls.pop("hatvee"), calls, tolerance=1e-7)


def peers_python():
    python = PEERS / "bin/python"
    if not list(PEERS.glob("include/**/wrenfold")):
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        if subprocess.run([python, "-m", "pip", "install", "--quiet", "symforce", "wrenfold"]).returncode:
            raise Skipped("SymForce and wrenfold cannot be installed here")
    return python


def build(folder, side, compiler, flags):
    spans = next(PEERS.glob("include/**/wrenfold")).parent
    headers = [f"-I{folder}", f"-isystem{spans}", f"-isystem{ceres.installed() / 'include/eigen3'}"]
    # Without alignment, Eigen's matrices are plain arrays.
    options = ["-std=c++17", "-DNDEBUG", "-DEIGEN_MAX_STATIC_ALIGN_BYTES=0", "-shared", "-fPIC", *flags.split()]
    library = folder / f"{side}-{compiler}{flags}.so"
    source = f'#include "{side}.h"\n' + LOOP.format(call=CALLS[side])
    subprocess.run([compiler, *options, *headers, "-xc++", "-", "-o", library], input=source, text=True, check=True)
    return ctypes.CDLL(library).run


def timed_loop(loop, edges):
    results = np.empty((COUNT, 78))
    arguments = ctypes.c_long(COUNT), edges.ctypes.data_as(ctypes.c_void_p), results.ctypes.data_as(ctypes.c_void_p)
    return Call(lambda: loop(*arguments), answer=lambda _: results, per=COUNT)


TABLES = [Table(exported_code, least=1.5)]
