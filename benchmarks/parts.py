"""Thousands of small problems in one `Problem`, and one of them alone. Building the problem is timed too."""

import os
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import hatvee as hv
from benchmarks.problems import pose_by_gtsam
from benchmarks.threads import both
from benchmarks.timing import Call, Disagreement, Row, Skipped, Table, best, compare
from hatvee import SE3

COUNT = 10_000
NOISE = 1e-3  # of an image point, in units of the focal length
SAME_COST = 1e-8  # the default tolerance of a solve
JAX_CHUNK = 200  # problems that JAX works on at once; more or fewer are slower

rng = np.random.default_rng(0)


class Views(NamedTuple):
    """For each problem, its start, the poses or points that are known, and the images of the points."""

    start: SE3 | np.ndarray
    known: np.ndarray | SE3
    pixels: np.ndarray


@hv.jit
def reprojection(camera_from_world, point, pixel):
    p = camera_from_world.apply(point)
    return p[:2] / p[2] - pixel


def photographed(cameras, points):
    seen = cameras.apply(points)
    return seen[..., :2] / seen[..., 2:] + rng.normal(0, NOISE, (*seen.shape[:-1], 2))


def unknown_poses(bad_starts=0):
    points = rng.standard_normal((COUNT, 20, 3)) + [0, 0, 6]
    truth = SE3.exp(rng.normal(0, 0.1, (COUNT, 6)))
    offsets = rng.normal(0, 0.05, (COUNT, 6))
    offsets[rng.choice(COUNT, bad_starts, replace=False)] *= [20, 20, 20, 30, 30, 30]
    return Views(truth + offsets, points, photographed(truth[:, None], points))


def unknown_points():
    truth = rng.standard_normal((COUNT, 3)) + [0, 0, 6]
    cameras = SE3.exp(rng.normal(0, [1, 1, 0.3, 0.1, 0.1, 0.1], (COUNT, 4, 6)))
    return Views(truth + rng.normal(0, 0.1, (COUNT, 3)), cameras, photographed(cameras, truth[:, None]))


def solve_poses(views):
    problem = hv.Problem()
    poses = problem.variable(views.start)
    problem.add(reprojection, poses[:, None], views.known, views.pixels)
    return problem.solve()[poses]


def solve_points(views):
    problem = hv.Problem()
    points = problem.variable(views.start)
    problem.add(reprojection, views.known, points[:, None], views.pixels)
    return problem.solve()[points]


def costs_of_poses(views, poses):
    return np.sum(reprojection(poses[:, None], views.known, views.pixels) ** 2, axis=(1, 2))


def costs_of_points(views, points):
    return np.sum(reprojection(views.known, np.asarray(points)[:, None], views.pixels) ** 2, axis=(1, 2))


@contextmanager
def one_thread():
    """For hatvee, and for the threads that JAX starts meanwhile."""
    if not hasattr(os, "sched_setaffinity"):
        raise Skipped("JAX cannot be held to one processor here")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with patch.dict(os.environ, HATVEE_THREADS="1"):
            yield
    finally:
        os.sched_setaffinity(0, allowed)


# The fastest rival: a fixed number of Gauss-Newton steps in JAX, with Jacobians by hand and no safeguard.


def gauss_newton_step(jnp, J, r):
    """For J of shape (n, rows). Eliminating number by number is far quicker than a batch of LAPACK calls."""
    n = len(J)
    H = J @ J.T
    lower = [[H[i, j] for j in range(i + 1)] for i in range(n)]
    x = list(J @ r)
    for k in range(n):
        for i in range(k + 1, n):
            ratio = lower[i][k] / lower[k][k]
            x[i] -= ratio * x[k]
            for j in range(k + 1, i + 1):
                lower[i][j] -= ratio * lower[j][k]
    for k in reversed(range(n)):
        x[k] = (x[k] - sum(lower[i][k] * x[i] for i in range(k + 1, n))) / lower[k][k]
    return -jnp.stack(x)


def jax_pose_step(jnp, T, points, pixels):
    """For T = [R t], points (3, n) and pixels (2, n). The step is on the left, and turns by Cayley's map."""
    seen = T[:, 0:1] * points[0] + T[:, 1:2] * points[1] + T[:, 2:3] * points[2] + T[:, 3:]
    w = 1 / seen[2]
    u = seen[0] * w
    v = seen[1] * w
    zero = 0 * w  # which XLA fuses with the rest, unlike a constant
    rows = [[w, zero, -u * w, -u * v, 1 + u * u, -v], [zero, w, -v * w, -1 - v * v, u * v, u]]
    J = jnp.hstack([jnp.stack(row) for row in rows])
    delta = gauss_newton_step(jnp, J, jnp.concatenate([u - pixels[0], v - pixels[1]]))
    half = delta[3:] / 2
    cross = partial(jnp.cross, half, axisb=0, axisc=0)
    once = cross(T)
    return (T + 2 / (1 + (half * half).sum()) * (once + cross(once))).at[:, 3].add(delta[:3])


def jax_point_step(jnp, point, T, pixels):
    """For cameras T of shape (3, 4, n), and pixels (2, n)."""
    x, y, z = (T[i, 0] * point[0] + T[i, 1] * point[1] + T[i, 2] * point[2] + T[i, 3] for i in range(3))
    w = 1 / z
    u = x * w
    v = y * w
    J = jnp.hstack([w * (T[0, :3] - u * T[2, :3]), w * (T[1, :3] - v * T[2, :3])])
    return point + gauss_newton_step(jnp, J, jnp.concatenate([u - pixels[0], v - pixels[1]]))


def against_jax(work, ours, costs, step, arrays, to_answer):
    """JAX takes the fewest steps that reach our cost. Its arrays are in place before the clock starts."""
    import jax

    def solver(steps):
        def solve(problem):
            return jax.lax.fori_loop(0, steps, lambda _, x: step(jax.numpy, x, *problem[1:]), problem[0])

        compiled = jax.jit(lambda *problems: jax.lax.map(solve, problems, batch_size=JAX_CHUNK))
        return lambda: compiled(*given).block_until_ready()

    def their_cost(result):
        return costs(to_answer(np.asarray(result))).sum()

    with jax.enable_x64():
        given = [jax.numpy.asarray(array) for array in arrays]
        least = costs(ours()).sum()
        steps = next(k for k in range(2, 20) if their_cost(solver(k)()) < least * (1 + SAME_COST))
        peers = {"JAX, by hand": Call(solver(steps), their_cost)}
        return compare(work, Call(ours, lambda x: costs(x).sum()), peers, SAME_COST, note=f"JAX takes {steps} steps")


def many_poses():
    views = unknown_poses()
    arrays = [views.start.as_matrix()[:, :3], views.known.swapaxes(1, 2), views.pixels.swapaxes(1, 2)]

    def to_poses(T):
        return SE3.from_parts(hv.SO3.from_matrix(T[..., :3]), T[..., 3])

    work = f"{COUNT:,} camera poses from 20 points"
    ours = partial(solve_poses, views)
    return against_jax(work, ours, partial(costs_of_poses, views), jax_pose_step, arrays, to_poses)


def many_points():
    views = unknown_points()
    arrays = [views.start, np.moveaxis(views.known.as_matrix()[..., :3, :], 1, -1), views.pixels.swapaxes(1, 2)]
    work = f"{COUNT:,} points from 4 views"
    ours = partial(solve_points, views)
    return against_jax(work, ours, partial(costs_of_points, views), jax_point_step, arrays, np.asarray)


def bad_starts(count=100):
    try:
        import poselib
    except ImportError:
        raise Skipped("PoseLib is not installed") from None
    views = unknown_poses(count)
    camera = poselib.Camera("SIMPLE_PINHOLE", [1.0, 0.0, 0.0], 1, 1)
    starts = [poselib.CameraPose() for _ in range(COUNT)]
    for start, matrix in zip(starts, views.start.as_matrix(), strict=True):
        start.Rt = matrix[:3]
    problems = list(zip(views.pixels, views.known, starts, strict=True))

    def theirs():
        return [poselib.refine_absolute_pose(*problem, camera, {"loss_type": "TRIVIAL"})[0] for problem in problems]

    def solved(poses):
        return int(np.sum(costs_of_poses(views, poses) < 200 * NOISE**2))

    matrices = np.array([pose.Rt for pose in theirs()])
    by_them = solved(SE3.from_parts(hv.SO3.from_matrix(matrices[..., :3]), matrices[..., 3]))
    by_us = solved(solve_poses(views))
    if by_us < by_them:
        raise Disagreement(f"hatvee solved {by_us:,} poses, and PoseLib {by_them:,}")
    seconds, their_seconds = best(Call(partial(solve_poses, views)), Call(theirs))
    note = f"{by_us:,} solved, against {by_them:,}"
    return Row(f"The poses, with {count} bad starts", seconds, "PoseLib in a loop", their_seconds, note, target=5)


def one_pose():
    points = rng.standard_normal((20, 3)) + [0, 0, 6]
    pixels = photographed(SE3.exp(rng.normal(0, 0.2, 6)), points)

    def ours():
        problem = hv.Problem()
        problem.add(reprojection, problem.variable(SE3.identity()), points, pixels)
        return problem.solve().cost

    peers = {"GTSAM": partial(pose_by_gtsam, points, pixels)}
    return compare("One camera pose from 20 points, with `jit`", ours, peers, 1e-5, target=1.5)


def many_problems():
    with one_thread():
        for row in many_poses, many_points, one_pose, bad_starts:
            yield row()


def threads_parts():
    yield both(f"{COUNT:,} camera poses from 20 points", partial(solve_poses, unknown_poses()), lambda X: X.params)


TABLES = [Table(threads_parts, least=1.6, against="Against"), Table(many_problems, least=2)]
