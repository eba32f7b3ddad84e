"""The CUDA kernels, and both libraries on a card. Without one, the kernels' source is compiled for the CPU."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO2, SO3, Sim3
from hatvee.expr.functions import ELEMENTWISE
from hatvee.runtime import Formula
from hatvee.runtime.libraries import cuda, pytorch, to_numpy
from hatvee.solver.implicit import inputs
from hatvee.solver.implicit.card import CardRows

jax.config.update("jax_enable_x64", True)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_card = pytest.mark.skipif(DEVICE != "cuda", reason="there is no CUDA card")
tensor = partial(torch.tensor, device=DEVICE)

# What CUDA gives a kernel, and a loop over its threads.
ON_CPU = """
#include <math.h>
#include <string.h>
#define __global__
static struct {{ unsigned x; }} blockIdx, threadIdx, blockDim = {{{threads}}};
static double __longlong_as_double(long long bits) {{ double x; memcpy(&x, &bits, 8); return x; }}
static double __dmul_rn(double a, double b) {{ return a * b; }}
static float __fmul_rn(float a, float b) {{ return a * b; }}
{kernel}
extern "C" void launch(unsigned blocks, const Arguments *a) {{
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) line(*a);
}}
"""


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """The function that runs a formula as one kernel."""

    def load(code, device):
        path, text = tmp_path / f"{hash(code)}.so", ON_CPU.format(kernel=code, threads=cuda.THREADS)
        subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=text, text=True, check=True)
        return ctypes.CDLL(path).launch

    def run(formula, *tensors):
        results = cuda.run(formula.program, tensors, formula.batch(tensors), len(formula.program.graph.outputs))
        return [to_numpy(result) for result in results]

    if DEVICE == "cpu":
        if not shutil.which("c++"):
            pytest.skip("there is neither a CUDA card nor a C++ compiler")
        monkeypatch.setattr(cuda, "load", load)
    return run


@pytest.fixture
def card(kernel, monkeypatch):
    """A list of the rows whose data leave the card. Without one, tensors in main memory stand in, through kernels."""

    def evaluate(formula, tensors):
        assert cuda.fits(formula.program), formula.name
        return cuda.run(formula.program, tensors, formula.batch(tensors), len(formula.graph.outputs))

    def fetch(rows):
        fetched.append(rows.count)
        return [to_numpy(items) for items in rows.data]

    fetched = []
    monkeypatch.setattr(CardRows, "_fetched", property(fetch))
    if DEVICE == "cpu":
        monkeypatch.setattr(inputs, "_is_on_card", torch.is_tensor)
        monkeypatch.setattr(pytorch, "_evaluate", evaluate)
        monkeypatch.setattr(torch.Tensor, "__array__", None)  # a tensor on a card does not mix with NumPy arrays,
    with torch.device("meta"):  # nor with one that was made without naming the device
        yield fetched


users_product = hv.jit(lambda a, b: a * b)


def every_operation(a, b):
    binary = [a + b, a - b, a * b, a / b, abs(a) ** b, 2.5**a, np.arctan2(a, b), np.arctan2(-1.0, a), a * np.inf]
    unary = [f(a) for f in (np.negative, np.floor, np.sin, np.cos, np.tanh, np.exp, np.expm1)]
    positive = [f(abs(a)) for f in (np.sqrt, np.log, np.log1p, np.log2, np.log10)]
    binary += [np.fmod(a, b), users_product(a, b)]
    tests = [a < b, a <= b, a == b, a != b, (a < 0) & (b < 0), (a < 0) | (b < 0), ~(a < 0) & (b < 1)]
    return np.stack([*binary, *unary, *positive, *(np.where(test, a, np.nan) for test in tests), -0.1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operation_of_a_kernel(kernel, dtype, rng):
    formula, (a, b) = Formula(every_operation, (), ()), rng.normal(size=(2, 300)).astype(dtype)
    b[:10] = a[:10]
    assert {scalar.op for scalar in formula.program.line.operations} == ELEMENTWISE | {"input", "rounded_multiply"}
    (found,) = kernel(formula, tensor(a), tensor(b))
    assert found.dtype == dtype
    assert_allclose(found, [every_operation(*pair) for pair in zip(a, b, strict=True)], rtol=8 * np.finfo(dtype).eps)


def test_a_kernel_reads_any_layout(kernel, rng):
    formula = Formula(lambda M, v, nothing: (M @ v, M.T, nothing), (2, 3), (3,), (0,))
    M, v = tensor(rng.normal(size=(3, 70, 3, 2))).mT, tensor(rng.normal(size=(3, 70, 7)))
    for part in (v[..., 1:4], v[..., ::3], v[0, 0, :3], v[:, :1, :3], v[0, :, :3], (1j * v[..., :3]).conj().imag):
        for index in (..., (1, 2), np.s_[:, :0]):
            A, x = M[index], part.expand(3, 70, 3)[index]
            product, transposed, _ = kernel(formula, A, x, x[..., :0])
            assert_allclose(product, np.matvec(to_numpy(A), to_numpy(x)), atol=1e-14, strict=True)
            assert_allclose(transposed, to_numpy(A.mT), rtol=0, strict=True)


def test_a_kernel_marks_the_elements_that_break_a_rule(kernel):
    _, faults = kernel(SO3._run.from_params, tensor([[0.0, 0, 0, 2], [0, 0, 0, 0], [np.nan, 0, 0, 1]]))
    assert faults.tolist() == [0, 1, 1]


def test_only_a_line_that_compiles_quickly_is_a_kernel(monkeypatch):
    monkeypatch.setattr(cuda, "_LONGEST", 300)
    formulas = SE3._run.exp, SE3._run.jl_inv, hv.SO(5)._run.exp
    assert [cuda.fits(formula.program) for formula in formulas] == [True, False, False]


def distance(x, beacon, measured: hv.Scalar):
    return np.linalg.norm(x - beacon) - measured


def locate(ranges, sigma, beacons, start, **options):
    """Points in a box, each from its ranges to three to five of some fixed beacons. The rows are in no order."""
    point, beacon = np.nonzero(np.arange(5) < 3 + np.arange(len(start))[:, None] % 3)
    order = np.random.default_rng(0).permutation(len(point))
    point, beacon = point[order], beacon[order]
    problem = hv.Problem()
    x = problem.variable(start, upper=[1.0, 50.0])
    fixed = problem.variable(beacons)
    problem.fix(fixed)
    term = problem.add(distance, x[point], fixed[beacon], ranges[point, beacon], sigma=sigma, loss=hv.Cauchy(3.0))
    return problem.solve(**options), x, term


@pytest.fixture
def ranging(rng):
    """The arguments of `locate`. Some starts are far off, and some points lie beyond the box."""
    beacons = np.array([[5.0, 0], [-3, 4], [-3, -4], [0, 6], [4, -5]])
    truth = rng.normal(size=(100, 2))
    ranges = np.linalg.norm(truth[:, None] - beacons, axis=-1) + rng.normal(0, 0.1, (100, 5))
    return ranges, np.array(0.5), beacons, truth + rng.normal(size=(100, 2)) * np.resize([0.1, 0.1, 3.0], (100, 1))


def test_many_small_problems_stay_on_the_card(card, ranging, rng):
    """The oracle is the native loop on NumPy arrays, and its central differences."""
    *arrays, start = ranging
    tensors = [tensor(array, requires_grad=True) for array in arrays]
    solution, x, term = locate(*tensors, start)
    expected, plain_x, _ = locate(*arrays, start, tolerance=1e-10)
    assert solution.converged and solution[x].device.type == DEVICE
    assert_allclose(to_numpy(solution[x]), expected[plain_x], atol=1e-5)
    assert_allclose(to_numpy(solution.history)[:4], expected.history[:4], rtol=1e-9)
    assert 5 < np.count_nonzero(expected[plain_x][:, 0] == 1.0) < 50

    weights = rng.normal(size=start.shape)

    def loss(solution, x, term, weights=weights):
        return (weights * solution[x]).sum() + solution.cost + solution.weights(term).sum()

    gradients = torch.autograd.grad(loss(solution, x, term, tensor(weights)), tensors)
    assert card == []
    for k, gradient in enumerate(map(to_numpy, gradients)):
        step = 1e-4 * rng.normal(size=gradient.shape)
        moved = [[*arrays[:k], arrays[k] + h, *arrays[k + 1 :]] for h in (step, -step)]
        ahead, behind = (loss(*locate(*own, expected[plain_x], tolerance=0.0)) for own in moved)
        assert np.sum(gradient * step) == pytest.approx((ahead - behind) / 2, rel=1e-3)

    assert_allclose(to_numpy(solution.covariance(x)), expected.covariance(plain_x), atol=1e-4)
    assert card


def test_the_card_stops_at_the_limit_of_iterations_and_reports_each(card, ranging):
    ranges, *others = ranging
    histories = []
    for given in tensor(ranges), ranges:
        costs = []
        solution, x, _ = locate(
            given, *others, max_iterations=3, tolerance=1e-6, callback=lambda so_far, c=costs: c.append(so_far.cost)
        )
        outcome = solution.outcome(x)
        histories.append([*map(float, costs), *outcome.converged, *outcome.iterations])
        assert len(costs) == 3 and 0 < outcome.converged.sum() < 100
    assert_allclose(*histories, rtol=1e-9)


def test_the_card_names_a_row_that_is_not_finite(card, ranging):
    ranges, *others = ranging
    ranges[7, 1] = np.nan
    with pytest.raises(hv.InputError, match="the residual of the term 'distance', row .*, is not finite at the start"):
        locate(tensor(ranges), *others)


@on_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1000, 2), (3, 40)], ids=["small parts", "large parts, through the CPU"])
def test_gradients_on_a_card_agree_with_the_cpu(shape, dtype, rng):
    start = SE3.random(shape, rng)
    measured = (start[:, :-1].between(start[:, 1:]) + rng.normal(0, 0.1, (2, shape[0], shape[1] - 1, 6))).log()

    def solve(device):
        z = torch.tensor(measured, dtype=dtype, device=device, requires_grad=True)
        problem = hv.Problem()
        poses = problem.variable(start)
        for own in z:
            problem.add(lambda a, b, z: a.between(b) - z, poses[:, :-1], poses[:, 1:], SE3.exp(own))
        problem.fix(poses[:, 0])
        positions = problem.solve()[poses].translation
        (gradient,) = torch.autograd.grad(positions.sum(), z)
        assert (positions.device.type, positions.dtype) == (device, dtype)
        return positions.detach().cpu(), gradient.cpu()

    for found, expected in zip(solve("cuda"), solve("cpu"), strict=True):
        assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def operations(G, tau, other, points):
    X, Y = G.exp(tau), G.exp(other)
    M, numbers = X.as_matrix(), {"log": X.log(), "minus": X - Y, "apply": X.apply(points), "adjoint": X.adjoint()}
    numbers |= {name: getattr(G, name)(tau) for name in ("hat", "ad", "jr", "jl_inv")}
    numbers |= {"bracket": G.bracket(tau, other), "jacobian": hv.jacobian(lambda X, Y: X - Y)(X, Y)}
    elements = {"exp": X, "compose": X @ Y, "inverse": X.inverse(), "between": X.between(Y), "plus": X + other}
    elements |= {"from_matrix": G.from_matrix(M), "project": G.from_matrix(M, project=True)}
    elements |= {"from_params": G.from_params(X.params), "interpolate": hv.interpolate(X, Y, 0.3)}
    return numbers | {name: element.as_matrix() for name, element in elements.items()}


@on_card
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("convert", [tensor, jnp.asarray], ids=["torch", "jax"])
@pytest.mark.parametrize("G", [SO2, SO3, SE2, SE3, SE23, Sim3, hv.SO(4), hv.SE(4), hv.SE(5), hv.SO(10)], ids=repr)
def test_a_card_agrees_with_numpy(G, convert, dtype, tolerance, rng):
    """The angles lie between 0 and nearly a half turn."""
    tau, n = rng.normal(size=(200, G.dof)), G.point_size
    angles = abs(np.linalg.eigvals(G.hat(tau)).imag).max(-1, keepdims=True)
    wanted = np.resize([0, 1e-20, 1e-8, 1e-3, 0.5, 0.999, 1.001, 2, np.pi - 1e-2, np.pi - 1e-4], (200, 1))
    tau *= np.where(angles > 0.5, wanted, 0) / angles
    arrays = [array.astype(dtype) for array in (tau, 0.5 * tau, rng.normal(size=(200, n)))]
    expected = operations(G, *(array.astype(float) for array in arrays))
    for name, found in operations(G, *map(convert, arrays)).items():
        found, size = to_numpy(found), 1 + abs(expected[name]).reshape(200, -1).max(-1)
        assert found.dtype == dtype
        assert (abs(found - expected[name]).reshape(200, -1).max(-1) / size).max() < tolerance, name


@on_card
def test_a_formula_is_one_kernel():
    tau = torch.randn(1000, 6, device="cuda")
    SE3.exp(tau)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        SE3.exp(tau)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["line"]


@on_card
def test_without_the_compiler(monkeypatch, rng):
    monkeypatch.setattr(cuda, "available", lambda device: False)
    monkeypatch.delattr(cuda, "run")
    tau = rng.normal(size=(5, 6))
    assert_allclose(to_numpy(SE3.exp(tensor(tau)).params), SE3.exp(tau).params, atol=1e-14)


@on_card
def test_threads_and_streams(rng):
    def work(tau):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = tensor(tau)
            torch.cuda._sleep(10**7)  # a kernel on any other stream would run before its input is made
            return to_numpy(SE3.exp(late / 2).params)

    taus = rng.normal(size=(8, 1000, 6))
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(work, taus)), SE3.exp(taus / 2).params, atol=1e-14)


@on_card
def test_a_cuda_graph(rng):
    def work():
        return SE3.from_params(SE3.exp(tau).params).log()

    tau, new, graph = tensor(np.zeros((100, 6))), rng.uniform(-1, 1, (100, 6)), torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(graph):
        result = work()
    tau.copy_(tensor(new))
    graph.replay()
    assert_allclose(to_numpy(result), new, atol=1e-14)
