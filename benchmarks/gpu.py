"""SE3 on a CUDA card: in eager PyTorch against PyPose, and under `jax.jit` against jaxlie."""

import os
from functools import partial
from operator import matmul, methodcaller

import jax
import jaxlie
import numpy as np
import pypose
import torch

import hatvee as hv
from benchmarks.batches import as_jaxlie, jitted, operands
from benchmarks.page import versions
from benchmarks.tensors import TOLERANCE, forward_and_backward, numbers, with_pullback
from benchmarks.timing import Call, Skipped, Table, compare, plain
from hatvee import SE3

SIZES = (1_000, 1_000_000)

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card's memory


def error(X, Y, Z):
    """A pose graph's residual, which reads the same in hatvee and jaxlie."""
    return (Z.inverse() @ X.inverse() @ Y).log()


def error_in_pypose(X, Y, Z):
    return (Z.Inv() @ X.Inv() @ Y).Log()


def jacobians_in_pypose(X, Y, Z):
    """One backward pass for each row. A gradient is that of a perturbation on the left, with a last 0."""
    value = error_in_pypose(X, Y, Z).tensor()
    rows = [torch.autograd.grad(entry.sum(), (X, Y), retain_graph=True) for entry in value.unbind(-1)]
    return [torch.stack([numbers(row)[..., :6] for row in block], -2) for block in zip(*rows, strict=True)]


def jacobians_in_jaxlie(X, Y, Z):
    def moved(a, b):
        return error(jaxlie.SE3.exp(a) @ X, jaxlie.SE3.exp(b) @ Y, Z)

    return jax.jacfwd(moved, (0, 1))(*np.zeros((2, 6), np.float32))


jacobians = hv.jacobian(error, wrt=(0, 1), inputs="left")


def problem(n):
    """Three batches of poses, tangents and points. The residual is small, as it is in a pose graph."""
    X, Y, tau, p = operands(SE3, n)
    return (X, Y, X.between(Y) + 0.3 * tau), tau.astype(np.float32), p.astype(np.float32)


def waited(function):
    """The call, timed until the card has finished."""

    def run():
        result = function()
        torch.cuda.synchronize()
        return result

    def answer(result):
        if isinstance(result, list | tuple):
            return [answer(part) for part in result]
        return numbers(result).numpy(force=True)

    return Call(run, answer)


def in_pytorch(n):
    poses, *arrays = problem(n)
    x, y, z, t, p = (
        torch.tensor(array, dtype=torch.float32, device="cuda", requires_grad=True)
        for array in (*(X.params for X in poses), *arrays)
    )
    (A, B, C), (P, Q, R) = map(SE3.from_params, (x, y, z)), map(pypose.SE3, (x, y, z))
    cases = {
        "exp": ((SE3.exp, t), (pypose.Exp, pypose.se3(t))),
        "log": ((SE3.log, A), (pypose.Log, P)),
        "compose": ((matmul, A, B), (matmul, P, Q)),
        "apply": ((SE3.apply, A, p), (pypose.Act, P, p)),
        "residual": ((hv.jit(error), A, B, C), (error_in_pypose, P, Q, R)),
    }
    for name, sides in cases.items():
        yield f"{name}, forward", [waited(partial(*side)) for side in sides]
        yield f"{name}, forward and backward", [waited(forward_and_backward(*side)) for side in sides]
    yield "residual's Jacobians", [waited(partial(jacobians, A, B, C)), waited(partial(jacobians_in_pypose, P, Q, R))]


def in_jax(n):
    poses, t, p = problem(n)
    A, B, C = (SE3.from_params(jax.numpy.asarray(X.params, np.float32)) for X in poses)
    P, Q, R = (jaxlie.SE3(as_jaxlie(X).wxyz_xyz.astype(np.float32)) for X in poses)
    cases = {
        "exp": ((SE3.exp, t), (jaxlie.SE3.exp, t)),
        "log": ((methodcaller("log"), A), (methodcaller("log"), P)),
        "compose": ((matmul, A, B), (matmul, P, Q)),
        "apply": ((SE3.apply, A, p), (jaxlie.SE3.apply, P, p)),
        "residual": ((hv.jit(error), A, B, C), (error, P, Q, R)),
    }
    for name, sides in cases.items():
        yield f"{name}, forward", [jitted(lambda *xs, f=f: f(*xs), *arguments) for f, *arguments in sides]
        both = [Call(jitted(with_pullback(f), *arguments), lambda both: plain(both[0])) for f, *arguments in sides]
        yield f"{name}, forward and backward", both
    yield "residual's Jacobians", [jitted(jacobians, A, B, C), jitted(jax.vmap(jacobians_in_jaxlie), P, Q, R)]


def on_card():
    if not torch.cuda.is_available() or jax.default_backend() != "gpu":
        raise Skipped("PyTorch and JAX must both find a CUDA card")
    for peer, cases in (("PyPose", in_pytorch), ("jaxlie", in_jax)):
        for n in SIZES:
            for work, (ours, theirs) in cases(n):
                yield compare(f"{n:,} × {work}", ours, {peer: theirs}, TOLERANCE["float32"])


def setting():
    return f"{torch.cuda.get_device_name()}, {versions('torch pypose jax jaxlie')}"


TABLES = [Table(on_card, least=1, setting=setting)]
