"""The same formulas on PyTorch tensors and JAX arrays."""

import importlib.util
import runpy
import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO2, SO3, Sim3

jax.config.update("jax_enable_x64", True)


class Plain(torch.Tensor):
    """A subclass, which takes the path of other devices: PyTorch's own operations."""


class Torch:
    hessian = staticmethod(torch.func.hessian)

    def __init__(self, wrap=lambda tensor: tensor):
        self.wrap = wrap

    def array(self, array):
        return self.wrap(torch.tensor(np.array(array)))

    def numpy(self, tensor):
        return tensor.detach().cpu().numpy()

    def jacobian(self, function):
        return lambda x: torch.autograd.functional.jacobian(function, x)


class Jax:
    array, numpy = staticmethod(jnp.asarray), staticmethod(np.asarray)
    jacobian, hessian = staticmethod(jax.jacrev), staticmethod(jax.hessian)


LIBRARIES = {
    "torch": Torch(),
    "torch operations": Torch(lambda tensor: tensor.as_subclass(Plain)),
    "jax": Jax(),
    **({"cuda": Torch(torch.Tensor.cuda)} if torch.cuda.is_available() else {}),
}
GROUPS = [SO2, SO3, SE2, SE3, SE23, Sim3, hv.Product(rotation=SO3, bias=hv.Rn(2)), hv.SO(4), hv.SE(4)]


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]


@pytest.mark.parametrize("G", GROUPS, ids=repr)
def test_gradients_match_the_jacobians(G, library, rng):
    Z = G.random(rng=rng)

    def error(tau):
        return (G.exp(tau) @ Z).log()

    for tau in (np.zeros(G.dof), rng.normal(size=G.dof)):
        assert_allclose(library.numpy(library.jacobian(error)(library.array(tau))), hv.jacobian(error)(tau), atol=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 1e-6)])
@pytest.mark.parametrize("G", [SO3, SE3, Sim3], ids=repr)
def test_second_derivatives(G, dtype, tolerance, library, rng):
    weights, generators = rng.uniform(-1, 1, (G.matrix_size,) * 2), G.generators()
    products = np.einsum("aij,bjk,ik->ab", generators, generators, weights)
    weights, zero = library.array(weights.astype(dtype)), library.array(np.zeros(G.dof, dtype))
    hessian = library.hessian(lambda tau: (G.exp(tau).as_matrix() * weights).sum())(zero)
    assert_allclose(library.numpy(hessian), (products + products.T) / 2, atol=tolerance)

    # Log undoes Exp, so ‖Log Exp τ‖² has the Hessian 2I everywhere.
    square = library.hessian(lambda tau: (G.exp(tau).log() ** 2).sum())
    assert_allclose(library.numpy(square(zero)), 2 * np.eye(G.dof), atol=tolerance)
    half_turn = np.pi * np.eye(G.dof, dtype=dtype)[0 if G is SO3 else 3]
    assert np.isfinite(library.numpy(square(library.array(half_turn)))).all()


def test_results_keep_the_library_and_dtype(library, rng):
    tau = library.array(rng.normal(size=(4, 6)).astype(np.float32))
    X, constant = SE3.exp(tau), SE3.random(rng=rng)
    results = [
        (constant @ X).params,
        X.apply([1, 2, 3]),
        X[1:].reshape(3, 1).rotation.as_euler("ZYX"),
        SE3.stack([X, X]).translation,
        SE3.from_parts(rotation=X.rotation, translation=np.ones(3)).as_matrix(),
        hv.jacobian(lambda a, b: a - b)(X, constant),
    ]
    assert all(isinstance(y, type(tau)) and y.dtype == tau.dtype and y.device == tau.device for y in results)
    assert library.numpy(X.astype(library.array(np.ones(1)).dtype).params).dtype == np.float64


def test_numpy_arrays_follow_tensors_outside_formulas(library, rng):
    X, (a, b), weights = SE3.random(3, rng), rng.normal(size=(2, 9, 3)), rng.uniform(size=9)
    Y = SE3.from_params(library.array(X.params))
    assert_allclose(library.numpy(SE3.concatenate([X, Y]).params), np.tile(X.params, (2, 1)), atol=1e-15)
    R = SO3.align_vectors(a, library.array(b), weights)
    assert_allclose(R.as_scipy().as_matrix(), SO3.align_vectors(a, b, weights).as_matrix(), atol=1e-14)
    assert_allclose(Y.as_scipy().as_matrix(), X.as_matrix(), atol=1e-15)


def products(jaxpr):
    """The precision of every matrix product in a JAX program."""
    found = [step.params["precision"] for step in jaxpr.eqns if step.primitive.name == "dot_general"]
    return found + [precision for inner in jax.extend.core.subjaxprs(jaxpr) for precision in products(inner)]


def aligned(x):
    return SO3.align_vectors(x[1:].reshape(3, 3), np.eye(3)).log()


@pytest.mark.parametrize("function", [hv.SO(5).jl, lambda x: hv.SO(5).exp(x).log(), aligned])
def test_jax_multiplies_matrices_in_full_precision(function):
    """By default, a GPU would round their float32 entries to three digits."""
    program = jax.make_jaxpr(jax.value_and_grad(lambda x: function(x).sum()))(jnp.ones(10, np.float32))
    assert set(products(program.jaxpr)) == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("name", [name for name in LIBRARIES if name != "jax"])
def test_autocast_costs_no_digits(name, rng):
    library, G, tau = LIBRARIES[name], hv.SO(5), rng.normal(size=(4, 10)).astype(np.float32)
    tensor = library.array(tau)
    with torch.autocast(tensor.device.type, torch.bfloat16):
        product, of_halves = G.exp(tensor) @ G.exp(tensor), G.exp(tensor.bfloat16())
        turn = aligned(tensor[0])
    assert_allclose(library.numpy(turn), aligned(tau[0]), atol=1e-5)
    assert_allclose(library.numpy(product.params), G.exp(2 * tau).params, atol=1e-5)
    assert_allclose(library.numpy(of_halves.params), G.exp(library.numpy(tensor.bfloat16().float())).params, atol=1e-5)


def test_half_precision_is_rounded_once(library, rng):
    tau = rng.normal(size=(50, 6)).astype(np.float16)
    found = library.numpy(SE3.exp(library.array(tau)).params)
    assert found.dtype == np.float16
    assert_allclose(found, SE3.exp(tau.astype(float)).params, rtol=2**-11, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in LIBRARIES if name in ("torch", "cuda")])
def test_tensors_whose_numbers_cannot_be_read(name, rng):
    """PyTorch records operations for `linearize`, batches them for `vectorize`, and stores no zeros for `sgn`."""

    def moved(tau):
        return SE3.exp(tau).apply([1.0, 2.0, 3.0])

    library, (tau, step) = LIBRARIES[name], rng.normal(size=(2, 6))
    J, tensor = hv.jacobian(moved)(tau), library.array(tau).requires_grad_()
    _, linear = torch.func.linearize(moved, tensor.detach())
    assert_allclose(library.numpy(linear(library.array(step))), J @ step, atol=1e-13)
    assert_allclose(library.numpy(torch.autograd.functional.jacobian(moved, tensor, vectorize=True)), J, atol=1e-13)
    assert not torch.autograd.grad(moved(tensor).sgn().sum(), tensor)[0].any()


def test_a_captured_tensor_keeps_its_gradient(library):
    def moved(point):
        return hv.jit(lambda R: R.apply(point))(SO3.exp([0, 0, np.pi / 2]))

    J = library.jacobian(moved)(library.array(np.ones(3)))
    assert_allclose(library.numpy(J), [[0, -1, 0], [1, 0, 0], [0, 0, 1]], atol=1e-15)


@pytest.mark.parametrize("name", [name for name in LIBRARIES if name != "torch operations"])
def test_constructors_check_concrete_values(name):
    array = LIBRARIES[name].array
    with pytest.raises(hv.InputError, match="index 1.*zero"):
        SO3.from_quat(array([[0.0, 0, 0, 1], [0, 0, 0, 0]]))
    with pytest.raises(hv.InputError, match="reflection"):
        hv.SO(4).from_matrix(array(np.diag([1.0, 1, 1, -1])))


def test_libraries_do_not_mix():
    with pytest.raises(hv.InputError, match="one library"):
        SO3.exp(torch.ones(3)).apply(jnp.ones(3))


def test_devices_do_not_mix():
    X = SE3.exp(torch.zeros(5, 6, device="meta"))
    with pytest.raises(hv.InputError, match="on meta and on cpu"):
        X.apply(torch.ones(3))
    assert hv.interpolate(SE3.identity(), X, torch.tensor(0.5)).params.is_meta


def test_another_device():
    tau = torch.zeros(5, 6, device="meta", requires_grad=True)
    (SE3.exp(tau) @ SE3.random()).log().sum().backward()
    assert tau.grad.device == tau.device


@pytest.mark.parametrize(("array", "vmap"), [(torch.tensor, torch.vmap), (jnp.asarray, jax.vmap)])
def test_elements_are_pytrees(array, vmap, rng):
    X, Y = SE3.random((2, 5), rng)
    mapped = vmap(lambda a, b: a @ b, (0, None))(SE3.from_params(array(X.params)), SE3.from_params(array(Y.params)))
    assert_allclose(np.asarray(mapped.params), (X[:, None] @ Y).params, atol=1e-14)


def test_jax_jit_and_forward_mode(rng):
    tau = rng.normal(size=6)
    moved = jax.jit(lambda X, tau: X + tau)(SE3.exp(jnp.asarray(tau)), tau)
    assert_allclose(moved.params, SE3.exp(2 * tau).params, atol=1e-14)
    J = jax.jacfwd(lambda delta: SE3.exp(tau + delta) - SE3.exp(tau))(jnp.zeros(6))
    assert_allclose(J, SE3.jr(tau), atol=1e-14)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [True, False])
def test_torch_compile(whole, rng):
    Z, packed = SE3.random(rng=rng), SE3.exp(rng.normal(size=6))  # one holds an array, and the other bytes

    def loss(tau):
        X = packed.plus(tau)
        return (X - Z if whole else (X @ Z).log()).square().sum()

    tau = torch.tensor(rng.normal(size=(5, 6)), requires_grad=True)
    (expected,) = torch.autograd.grad(loss(tau), tau)
    (found,) = torch.autograd.grad(torch.compile(loss, fullgraph=whole, backend="aot_eager")(tau), tau)
    assert_allclose(found, expected, atol=1e-12)


IN_A_NEW_PROCESS = """
import sys, numpy as np, torch, hatvee as hv
A = hv.SE3.exp(np.ones(6))
(A @ A).log(), hv.SE3.exp(torch.ones(6))
calls = []
sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
A @ A
sys.setprofile(None)
print(*calls)
tau = torch.zeros(6, dtype=torch.float64)
print(*torch.compile(lambda tau: hv.SE3.exp(tau).log(), fullgraph=True, backend="eager")(tau + 0.5).tolist())
"""


def test_a_tensor_puts_no_python_in_the_way_of_numpy_and_torch_compile_still_works():
    calls, logarithm = subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS], text=True).splitlines()
    assert calls == "__matmul__"
    assert_allclose(np.array(logarithm.split(), float), 0.5)


def test_a_pytorch_that_lacks_a_private_part_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_has_storage")
    with pytest.raises(hv.HatveeError, match="lacks torch._C._has_storage"):
        runpy.run_path(importlib.util.find_spec("hatvee.runtime.libraries.pytorch").origin)


def test_tables_and_exact_operations(library, rng):
    image, knots, points = rng.normal(size=(5, 6)), np.linspace(0, 4, 50), rng.uniform(0.1, 4, (3, 2))

    def function(p):
        return hv.lookup(image, p) * np.interp(p[0], knots, knots**2) + np.log10(p[1]) * np.log2(p[0]) % 0.3

    assert_allclose(library.numpy(hv.jit(function)(library.array(points))), hv.jit(function)(points))
    J = library.jacobian(hv.jit(function))(library.array(points[0]))
    assert_allclose(library.numpy(J), hv.jacobian(function)(points[0]))


def test_the_training_example(project, tmp_path):
    command = [sys.executable, project / "examples" / "train_poses.py", "--plot", tmp_path / "loss.png"]
    command += ["--device", "cuda"] if "cuda" in LIBRARIES else []
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert float(printed.split()[-1]) < 0.01 and (tmp_path / "loss.png").exists()
