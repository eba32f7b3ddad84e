"""One training step through 128 pose graphs: the solve, and the gradient of a loss in each measurement's weights.

hatvee builds its problem anew in each step, and tests for convergence. The peers are built or compiled beforehand, take
the fewest Gauss-Newton steps that reach the same poses, and go backward with the Gauss-Newton Hessian, which is cheaper
than the exact one. So the gradients agree only to some per cent. All run in float64 on one core.

Theseus needs scikit-sparse for CHOLMOD. Its Python part runs from its source archive, without being compiled.
"""

import os

os.environ["HATVEE_THREADS"] = "1"
if hasattr(os, "sched_setaffinity"):  # XLA takes a thread for each core that it may run on
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import hatvee as hv
from benchmarks.timing import Skipped, Table, agree, compare
from hatvee import SE3

jax.config.update("jax_enable_x64", True)
torch.set_num_threads(1)

GRAPHS = 128
POSES = 16
EDGES = [(k, k + 1) for k in range(POSES - 1)] + [(0, 15), (2, 9), (4, 11), (6, 13), (8, 14)]
FIRST, SECOND = np.transpose(EDGES)
NOISE = 0.02
# For each of hatvee's tolerances, how near a peer's positions must come, as a part of the largest coordinate
SETTINGS = {1e-4: 1e-5, None: 1e-8}
SAME_GRADIENT = 0.05
WORK = f"{GRAPHS} graphs of {POSES} SE3 poses, forward and backward"


class Scene:
    """Noisy measurements of random walks, and a start that follows the odometry."""

    def __init__(self):
        rng = np.random.default_rng(0)
        moves = SE3.exp([1.0, 0, 0, 0, 0, 0] + rng.normal(0, 0.3, (GRAPHS, POSES - 1, 6)))
        truth = chained(moves)
        self.positions = np.array(truth.translation)
        self.measured = truth[:, FIRST].between(truth[:, SECOND]) + rng.normal(0, NOISE, (GRAPHS, len(EDGES), 6))
        self.start = chained(self.measured[:, : POSES - 1])
        self.weights = rng.uniform(0.5, 2, (GRAPHS, len(EDGES), 6))  # each is 1 / sigma


def chained(moves):
    poses = [SE3.identity(GRAPHS)]
    for k in range(POSES - 1):
        poses.append(poses[-1] @ moves[:, k])
    return SE3.stack(poses, axis=1)


# Each side is a function that gives the solved positions and the gradient. A peer's takes its number of steps.


@hv.jit
def error(a, b, z):
    return a.between(b) - z


def with_hatvee(scene, tolerance=None):
    weights = torch.tensor(scene.weights, requires_grad=True)
    truth = torch.tensor(scene.positions)

    def step():
        problem = hv.Problem()
        poses = problem.variable(scene.start)
        problem.add(error, poses[:, FIRST], poses[:, SECOND], scene.measured, sigma=1 / weights)
        problem.fix(poses[:, 0])
        positions = problem.solve(tolerance=tolerance)[poses].translation
        (gradient,) = torch.autograd.grad((positions - truth).square().sum(), weights)
        return positions.detach(), gradient

    return step


def with_theseus(scene):
    import theseus as th

    def element(X, name):
        return th.SE3(tensor=torch.tensor(X.as_matrix()[:, :3]), name=name)

    weights = torch.tensor(scene.weights, requires_grad=True)
    truth = torch.tensor(scene.positions)
    poses = [element(scene.start[:, k], f"pose {k}") for k in range(POSES)]
    start = {pose.name: pose.tensor.clone() for pose in poses}
    objective = th.Objective(dtype=torch.float64)
    for k, (i, j) in enumerate(EDGES):
        weight = th.DiagonalCostWeight(th.Variable(weights[:, k].detach(), name=f"weight {k}"))
        objective.add(th.Between(poses[i], poses[j], element(scene.measured[:, k], f"edge {k}"), weight))
    stiff = th.ScaleCostWeight(torch.tensor(100.0, dtype=torch.float64))  # it cannot fix a variable
    objective.add(th.Difference(poses[0], element(scene.start[:, 0], "origin"), stiff))
    optimizer = th.GaussNewton(
        objective,
        linear_solver_cls=th.CholmodSparseSolver,
        vectorize=True,
        abs_err_tolerance=0,
        rel_err_tolerance=0,
    )
    layer = th.TheseusLayer(optimizer)

    def step(steps):
        optimizer.set_params(max_iterations=steps)
        inputs = start | {f"weight {k}": weight for k, weight in enumerate(weights.unbind(1))}
        values, _ = layer.forward(inputs, optimizer_kwargs={"backward_mode": "implicit"})
        positions = torch.stack([values[pose.name][..., 3] for pose in poses], 1)
        (gradient,) = torch.autograd.grad((positions - truth).square().sum(), weights)
        return positions.detach(), gradient

    return step


def with_jax(scene):
    """Dense Gauss-Newton for one graph. Only its last step is differentiated, with the Jacobian held constant."""
    import jaxlie

    def edge(a, b, z):
        """The error and its Jacobian, by hand."""
        relative = a.inverse() @ b
        difference = z.inverse() @ relative
        Jb = difference.jlog()
        return difference.log(), jnp.hstack([-Jb @ relative.inverse().adjoint(), Jb])

    columns = (6 * np.array(EDGES)[:, :, None] + np.arange(6)).reshape(-1, 12)

    def gauss_newton(poses, measured, weights):
        e, J = jax.vmap(edge)(jaxlie.SE3(poses[FIRST]), jaxlie.SE3(poses[SECOND]), jaxlie.SE3(measured))
        WJ = (weights * weights)[:, :, None] * J
        blocks = jax.lax.stop_gradient(WJ).mT @ J
        H = jnp.zeros((6 * POSES, 6 * POSES)).at[columns[:, :, None], columns[:, None]].add(blocks)
        g = jnp.zeros(6 * POSES).at[columns].add((WJ * e[:, :, None]).sum(1))
        delta = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(H[6:, 6:], lower=True), -g[6:])
        moved = jaxlie.SE3(poses[1:]) @ jaxlie.SE3.exp(delta.reshape(-1, 6))
        return jnp.vstack([poses[:1], moved.wxyz_xyz])

    def loss(weights, start, measured, truth, steps):
        constant = jax.lax.stop_gradient(weights)
        poses = jax.lax.fori_loop(0, steps - 1, lambda _, poses: gauss_newton(poses, measured, constant), start)
        positions = gauss_newton(poses, measured, weights)[:, 4:]
        return jnp.square(positions - truth).sum(), positions

    def numbers(X):
        return np.concatenate([X.rotation.as_quat(scalar_first=True), X.translation], -1)

    compiled = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), in_axes=(0, 0, 0, 0, None)))
    arguments = jax.device_put([scene.weights, numbers(scene.start), numbers(scene.measured), scene.positions])
    return lambda steps: jax.block_until_ready(compiled(*arguments, steps))[::-1]


def race(name, peer, target):
    scene = Scene()
    try:
        their_step = peer(scene)
    except ImportError as missing:
        raise Skipped(f"{name} needs {missing.name}") from None
    for tolerance, same_poses in SETTINGS.items():
        ours = with_hatvee(scene, tolerance)
        positions, _ = ours()
        for steps in range(2, 10):
            theirs = partial(their_step, steps)
            found = np.asarray(theirs()[0])
            if abs(found - positions.numpy()).max() <= same_poses * abs(found).max():
                break
        agree(f"the positions, against {name}", positions, found, same_poses)
        work = f"{WORK}, {f'tolerance {tolerance:g}' if tolerance else 'default tolerance'}"
        note = f"the peer takes {steps} steps"
        yield compare(work, ours, {name: theirs}, SAME_GRADIENT, lambda both: both[1], note=note, target=target)


def against_jax():
    yield from race("JAX with jaxlie", with_jax, 4)


def against_theseus():
    yield from race("Theseus with CHOLMOD", with_theseus, 15)


TABLES = [Table(against_jax), Table(against_theseus)]
