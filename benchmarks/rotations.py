"""Rotations in any dimension against SciPy, and `minimize` against pymanopt."""

from bisect import bisect_left
from functools import partial

import numpy as np
import pymanopt
import torch
from pymanopt.optimizers import ConjugateGradient, TrustRegions
from scipy.linalg import expm, logm
from scipy.spatial.transform import Rotation

import hatvee as hv
from benchmarks.timing import Call, Table, compare
from hatvee import SO3

rng = np.random.default_rng(0)


def exp_and_log(n, count=3000, few=30):
    """`logm` is so slow that it gets only a few of the batch."""
    G = hv.SO(n)
    tau, X = rng.standard_normal((count, G.dof)), G.random(count, rng)
    A, R = G.hat(tau), X.as_matrix()
    peers = {"SciPy expm": Call(partial(expm, A), per=count)}
    yield compare(f"SO({n}) exp, each of {count:,}", Call(partial(G.exp, tau), per=count), peers, target=3)
    ours, peers = (
        Call(X.log, lambda tau: G.hat(tau[:few]), per=count),
        {"SciPy logm": Call(partial(logm, R[:few]), per=few)},
    )
    yield compare(f"SO({n}) log, each of {count:,}", ours, peers, target=3)
    yield compare(f"SO({n}) exp, one", partial(G.exp, tau[0]), {"SciPy expm": partial(expm, A[0])})
    yield compare(f"SO({n}) log, one", Call(X[0].log, G.hat), {"SciPy logm": partial(logm, R[0])})


def any_dimension():
    yield from exp_and_log(4)
    yield from exp_and_log(10)
    for count in 10, 100_000:
        pairs = *rng.standard_normal((2, count, 3)), rng.random(count)
        theirs = Call(partial(Rotation.align_vectors, *pairs), lambda result: result[0].as_matrix())
        yield compare(f"SO3 align_vectors, {count:,} pairs", partial(SO3.align_vectors, *pairs), {"SciPy": theirs})
    noisy = SO3.random(3000, rng).as_matrix() + 0.05 * rng.standard_normal((3000, 3, 3))
    for name, M in {"one": noisy[0], "3,000": noisy}.items():
        peers = {"SciPy": partial(Rotation.from_matrix, M)}
        yield compare(f"SO3 nearest rotation, {name}", partial(SO3.from_matrix, M, project=True), peers)


def joint_diagonalisation(n=50, count=20, noise=0.01, same_cost=1e-9):
    G, E = hv.SO(n), rng.standard_normal((count, n, n))
    Q = G.random(rng=rng).as_matrix()
    C = Q * rng.standard_normal((count, 1, n)) @ Q.T + noise * (E + E.swapaxes(-1, -2))
    total = np.sum(C**2)

    def cost(R):
        return total - np.sum(np.sum(R * (C @ R), axis=1) ** 2)

    def gradient(R):
        CR = C @ R
        return -4 * np.sum(CR * np.sum(R * CR, axis=1)[:, None], axis=0)

    def hessian(R, V):
        CR, CV = C @ R, C @ V
        return -4 * np.sum(CV * np.sum(R * CR, axis=1)[:, None] + 2 * CR * np.sum(V * CR, axis=1)[:, None], axis=0)

    def ours(*given, **options):
        return hv.minimize(lambda R: cost(R.as_matrix()), G.identity(), *given, **options)

    manifold = pymanopt.manifolds.SpecialOrthogonalGroup(n)
    wrap = pymanopt.function.numpy(manifold)
    problem = pymanopt.Problem(manifold, wrap(cost), euclidean_gradient=wrap(gradient), euclidean_hessian=wrap(hessian))
    tensor = torch.tensor(C)
    on_tensors = pymanopt.function.pytorch(manifold)(lambda R: total - ((R * (tensor @ R)).sum(1) ** 2).sum())
    automatic = pymanopt.Problem(manifold, on_tensors)

    def theirs(problem, Optimizer, **options):
        return Optimizer(verbosity=0, **options).run(problem, initial_point=np.eye(n))

    def to_goal(solve):
        """The solve, stopped at its first iteration that reaches the goal."""
        limits = range(1, solve().iterations + 1)
        first = bisect_left(limits, True, key=lambda limit: bool(solve(max_iterations=limit).cost <= goal))
        return Call(partial(solve, max_iterations=first + 1), lambda result: result.cost)

    goal = ours().cost * (1 + same_cost)
    by_hand = [lambda R: gradient(R.as_matrix())]
    for name, given, their_problem in [
        ("automatic derivatives on both sides", [], automatic),
        ("derivatives by hand on both sides", by_hand, problem),
        ("automatic against derivatives by hand", [], problem),
    ]:
        peers = {
            f"pymanopt {Optimizer.__name__}": to_goal(partial(theirs, their_problem, Optimizer))
            for Optimizer in (ConjugateGradient, TrustRegions)
        }
        yield compare(f"SO({n}), {name}", to_goal(partial(ours, *given)), peers, 2 * same_cost)


TABLES = [Table(any_dimension, least=1), Table(joint_diagonalisation, least=2)]
