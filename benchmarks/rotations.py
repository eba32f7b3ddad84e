"""Rotations in any dimension against SciPy, `minimize` against pymanopt, and pose graphs on SE(n)."""

from bisect import bisect_left
from functools import partial

import numpy as np
import pymanopt
import torch
from pymanopt.optimizers import ConjugateGradient, TrustRegions
from scipy.linalg import expm, logm
from scipy.spatial.transform import Rotation

import hatvee as hv
from benchmarks.timing import Call, Row, Table, agree, best, compare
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


def against_pymanopt(n, cost, gradient, hessian, on_tensors, same_cost=1e-9):
    """The rows for one cost of the matrix R. Every side stops at its first iteration that reaches the minimum."""

    def ours(*given, **options):
        return hv.minimize(lambda R: cost(R.as_matrix()), hv.SO(n).identity(), *given, **options)

    manifold = pymanopt.manifolds.SpecialOrthogonalGroup(n)
    wrap = pymanopt.function.numpy(manifold)
    by_hand = pymanopt.Problem(manifold, wrap(cost), euclidean_gradient=wrap(gradient), euclidean_hessian=wrap(hessian))
    automatic = pymanopt.Problem(manifold, pymanopt.function.pytorch(manifold)(on_tensors))

    def theirs(problem, Optimizer, **options):
        return Optimizer(verbosity=0, **options).run(problem, initial_point=np.eye(n))

    def to_goal(solve):
        limits = range(1, solve().iterations + 1)
        first = bisect_left(limits, True, key=lambda limit: bool(solve(max_iterations=limit).cost <= goal))
        return Call(partial(solve, max_iterations=first + 1), lambda result: result.cost)

    def peers(problem):
        optimizers = ConjugateGradient, TrustRegions
        return {f"pymanopt {each.__name__}": to_goal(partial(theirs, problem, each)) for each in optimizers}

    goal = ours().cost * (1 + same_cost)
    until_goal = partial(ours, callback=lambda result: result.cost <= goal)
    traced = Call(until_goal, lambda result: result.cost)
    given = Call(partial(until_goal, lambda R: gradient(R.as_matrix())), lambda result: result.cost)
    peers_by_hand = peers(by_hand)
    yield compare(f"SO({n}), automatic derivatives on both sides", traced, peers(automatic), 2 * same_cost)
    yield compare(f"SO({n}), derivatives by hand on both sides", given, peers_by_hand, 2 * same_cost)
    yield compare(f"SO({n}), automatic against derivatives by hand", traced, peers_by_hand, 2 * same_cost)


def joint_diagonalisation(n=50, count=20, noise=0.01):
    rng = np.random.default_rng(0)
    E = rng.standard_normal((count, n, n))
    Q = hv.SO(n).random(rng=rng).as_matrix()
    C = Q * rng.standard_normal((count, 1, n)) @ Q.T + noise * (E + E.swapaxes(-1, -2))
    total = np.sum(C**2)
    tensor = torch.tensor(C)

    def cost(R):
        return total - np.sum(np.sum(R * (C @ R), axis=1) ** 2)

    def gradient(R):
        CR = C @ R
        return -4 * np.sum(CR * np.sum(R * CR, axis=1)[:, None], axis=0)

    def hessian(R, V):
        CR, CV = C @ R, C @ V
        return -4 * np.sum(CV * np.sum(R * CR, axis=1)[:, None] + 2 * CR * np.sum(V * CR, axis=1)[:, None], axis=0)

    def on_tensors(R):
        return total - ((R * (tensor @ R)).sum(1) ** 2).sum()

    yield from against_pymanopt(n, cost, gradient, hessian, on_tensors)


def independent_components(n=32, count=2000):
    """Whitened mixtures of Laplace sources, under the contrast log cosh."""
    rng = np.random.default_rng(0)
    mixed = rng.laplace(size=(count, n)) @ rng.standard_normal((n, n))
    X = np.linalg.svd(mixed - mixed.mean(0), full_matrices=False)[0] * count**0.5
    tensor = torch.tensor(X)

    def cost(R):
        return np.sum(np.log(np.cosh(X @ R))) / count

    def gradient(R):
        return X.T @ np.tanh(X @ R) / count

    def hessian(R, V):
        return X.T @ (X @ V / np.cosh(X @ R) ** 2) / count

    def on_tensors(R):
        return (tensor @ R).cosh().log().sum() / count

    yield from against_pymanopt(n, cost, gradient, hessian, on_tensors)


def pose_graph(G, poses=500, edges=1500):
    """The solve of a ring whose closures span up to ten poses, from a start near the truth."""
    rng = np.random.default_rng(0)
    truth = G.random(poses, rng)
    i = np.concatenate([np.arange(poses), rng.integers(poses, size=edges - poses)])
    j = (i + np.concatenate([np.ones(poses, int), rng.integers(2, 10, edges - poses)])) % poses
    Z = truth[i].between(truth[j]) + 0.02 * rng.standard_normal((edges, G.dof))
    start = truth + 0.1 * rng.standard_normal((poses, G.dof))

    def solve():
        problem = hv.Problem()
        x = problem.variable(start)
        problem.fix(x[0])
        problem.add(edge_error, x[i], x[j], Z, sigma=0.02)
        return problem.solve()

    # At the minimum, the cost is about the number of residuals less that of the unknowns.
    agree(f"the cost of the graph on {G}", solve().cost, (edges - poses + 1) * G.dof, 0.1)
    return Call(solve)


@hv.jit
def edge_error(a, b, z):
    return a.between(b) - z


def graphs_in_any_dimension():
    """No peer has SE(n), so each stands beside the same graph on SE3."""
    for G in hv.SE(4), hv.SO(5), hv.SE(5):
        seconds, in_space = best(pose_graph(G), pose_graph(hv.SE3))
        yield Row(f"{G}, 1,500 edges", seconds, "SE3", in_space)


TABLES = [
    Table(any_dimension, least=1),
    Table(joint_diagonalisation, least=2),
    Table(independent_components, least=2),
    Table(graphs_in_any_dimension, against="Beside"),
]
