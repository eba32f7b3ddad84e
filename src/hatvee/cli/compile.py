"""`hatvee compile`: small jobs that between them reach the library's own machine code."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from hatvee.groups import SE2, SE3, SE23, SO2, SO3, Rn, Sim3
from hatvee.groups.access import formulas_of
from hatvee.motion import imu_error, preintegrate
from hatvee.posegraph import PoseGraph
from hatvee.smoother import Smoother
from hatvee.smoother.forms import TRIANGULAR, compile_noise
from hatvee.smoother.loops import loop_of
from hatvee.solver import Problem
from hatvee.uncertainty import Gaussian

GROUPS = SO2, SO3, SE2, SE3, SE23, Sim3
POSES = 200  # in a graph that is large enough for the sparse solver


def _groups() -> None:
    for group in GROUPS:
        for formula in vars(formulas_of(group)).values():
            loop_of(formula)


def _smoother() -> None:
    smoother = Smoother()
    for m in range(1, TRIANGULAR + 1):
        compile_noise(m)
        loop_of(formulas_of(Rn(m)).plus_right)
    means: list[Any] = [group.identity() for group in GROUPS] + [np.zeros(size) for size in (1, 2, 3, 6)]
    for mean in means:
        x = smoother.variable(mean)
        smoother.prior(x, Gaussian(mean, 1.0))
        smoother.update()
        smoother.gaussian(x)


def _imu() -> None:
    times = np.arange(21) / 100
    still = np.zeros((len(times), 3))
    pre = preintegrate(times, gyro=still, accel=still, gyro_density=1.0, accel_density=1.0)[0]
    gravity = np.array([0.0, 0.0, -9.81])
    smoother = Smoother()
    states = [smoother.variable(pre.predict(SE23.identity(), gravity)) for _ in range(2)]
    smoother.add(imu_error, *states, smoother.variable(np.zeros(6)), pre, gravity, covariance=pre.cov)


def _pose_graphs() -> None:
    rng = np.random.default_rng(0)
    i = np.concatenate([np.arange(POSES - 1), np.arange(POSES - 10)])
    j = np.concatenate([np.arange(1, POSES), np.arange(10, POSES)])
    for group in SE2, SE3:
        poses: Any = group.random(POSES, rng)
        Z = poses[i].between(poses[j]) + rng.normal(0, 0.01, (len(i), group.dof))
        for objective in "g2o", "log":
            graph = PoseGraph(group, objective)
            graph.add_edges(i, j, Z, information=1e4 * (np.eye(group.dof) + 0.01))
            graph.solve().covariance(j)


def _small_parts() -> None:
    """The loop of the lanes, and the search for independent parts, are the same for all residuals."""
    problem = Problem()
    a, b = (problem.variable(np.zeros((2, 1))) for _ in range(2))
    problem.add(lambda a, b: np.concatenate([a - 1, b - a]), a, b)
    problem.solve()


JOBS: dict[str, Callable[[], None]] = {
    "the groups": _groups,
    "the smoother": _smoother,
    "IMUs": _imu,
    "pose graphs and the sparse solver": _pose_graphs,
    "the solver of many small problems": _small_parts,
}


@click.command()
def compile() -> None:
    """Fill the cache with the library's own machine code.

    Run it when you build an image, on the kind of processor that will run it. HATVEE_CACHE names the folder.
    """
    for name, job in JOBS.items():
        start = time.perf_counter()
        job()
        click.echo(f"compiled {name} in {time.perf_counter() - start:.1f} s", err=True)
