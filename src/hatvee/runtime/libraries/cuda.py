"""A straight line as one CUDA kernel, with one element to a thread.

NVIDIA's compiler (NVRTC) and Python bindings come with PyTorch's CUDA builds. The source holds nothing but the words
of this file and of `c_code.py`, and numbers.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from hatvee.expr import Shape
from hatvee.expr.scalars import Line
from hatvee.runtime.c_code import Emitter, Real
from hatvee.runtime.program import Program

THREADS = 128  # in a block
_LONGEST = 25_000  # operations; compiling takes about 10 s there, and grows with their square

_READ = "a.x[{0}].data[i * a.x[{0}].row + {1} * a.x[{0}].column]"
_KERNEL = """
#ifndef NAN  // NVRTC has no math.h
#define NAN __longlong_as_double(0x7ff8000000000000)
#endif
#ifndef INFINITY
#define INFINITY __longlong_as_double(0x7ff0000000000000)
#endif
typedef {real} real;
struct Input {{ const real *data; long long row, column; }};
struct Arguments {{ long long count; Input x[{inputs}]; void *y[{outputs}]; }};
// The compiler would fuse a plain product with the sum that follows it.
#define rounded_product(a, b) (sizeof(real) == 8 ? real(__dmul_rn(a, b)) : real(__fmul_rn(a, b)))
// One element of a result. Its alignment lets it be stored in wide pieces.
template <int n> struct alignas(n % 4 == 0 ? 16 : n % 2 == 0 ? 2 * sizeof(real) : sizeof(real)) Row {{ real v[n]; }};

extern "C" __global__ void line(const Arguments a) {{
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= a.count) return;
    {body}
}}
"""


def fits(program: Program) -> bool:
    return program.line is not None and len(program.line.operations) <= _LONGEST


def run(program: Program, tensors: Sequence[Any], batch: Shape, outputs: int) -> list[Any]:
    """The program's first `outputs`, queued on PyTorch's current stream. Every tensor has this batch shape."""
    first = tensors[0]
    count = math.prod(batch)
    graph = program.graph
    results = [first.new_empty(batch + y.shape) for y in graph.outputs[:outputs]]
    if count:
        rows = [tensor.resolve_neg().reshape(count, x.size) for tensor, x in zip(tensors, graph.inputs, strict=True)]
        words = [count, *(word for x in rows for word in (x.data_ptr(), *x.stride())), *(y.data_ptr() for y in results)]
        launch = _kernel(program, outputs, first.dtype, first.get_device())
        launch(-(-count // THREADS), (ctypes.c_int64 * len(words))(*words))
    return results


def source(line: Line, inputs: int, outputs: int, real: Real) -> str:
    """The kernel in CUDA C++, on numbers of the type `real`."""
    reads = {x: _READ.format(*x.place) for x in line.operations if x.op == "input"}
    names = (f"v{k}" for k in itertools.count())
    loaded = {x: next(names) for x in reads}
    emitter = Emitter(line, real, loaded, names, rounded_product="rounded_product")

    body = [f"const real {loaded[x]} = {read};" for x, read in reads.items()]
    body += emitter.compute(value for output in line.outputs[:outputs] for value in output)
    for j, output in enumerate(line.outputs[:outputs]):
        if output:
            body.append(f"((Row<{len(output)}> *)a.y[{j}])[i] = {{{{{', '.join(map(emitter.text, output))}}}}};")
    return _KERNEL.format(real=real, inputs=inputs, outputs=outputs, body="\n    ".join(body))


@lru_cache(maxsize=1024)
def _kernel(program: Program, outputs: int, dtype: Any, device: int) -> Callable[[int, Any], None]:
    assert program.line is not None
    real: Real = "double" if dtype == torch.float64 else "float"
    return load(source(program.line, len(program.graph.inputs), outputs, real), device)


@cache
def available(device: int) -> bool:
    """Whether there is a compiler of PyTorch's own CUDA version that knows this card."""
    try:
        from cuda.bindings import nvrtc

        major = _checked(nvrtc.nvrtcVersion())
        known = _checked(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, RuntimeError):
        return False
    return str(torch.version.cuda).startswith(f"{major}.") and _architecture(device) in known


@cache
def load(code: str, device: int) -> Callable[[int, Any], None]:
    """Compile a kernel, and give the function that launches it with a number of blocks and its `Arguments`."""
    from cuda.bindings import driver, nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(code.encode(), b"line.cu", 0, [], []))
    _checked(nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_%d" % _architecture(device)]))
    binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, binary))
    _checked(nvrtc.nvrtcDestroyProgram(program))

    library = _checked(driver.cuLibraryLoadData(binary, [], [], 0, [], [], 0))
    kernel = driver.CUfunction(int(_checked(driver.cuLibraryGetKernel(library, b"line"))))
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))

    def launch(blocks: int, arguments: Any) -> None:
        stream = torch.cuda.current_stream(device).cuda_stream
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))
        _checked(driver.cuCtxPushCurrent(context))  # this thread may be on another card, or on none yet
        try:
            _checked(
                driver.cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(parameters), 0)
            )
        finally:
            driver.cuCtxPopCurrent()

    return launch


def _architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _checked(answer: tuple[Any, ...]) -> Any:
    """Each of NVIDIA's functions gives a status, and then its results. This gives the first of those."""
    status, *results = answer
    if status:
        raise RuntimeError(f"CUDA could not compile or launch a formula: {status.name}")
    return results[0] if results else None
