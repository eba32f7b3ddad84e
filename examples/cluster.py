"""Refine more camera poses than one machine has cores for, in chunks on a Dask cluster.

    python examples/cluster.py [ADDRESS_OF_A_SCHEDULER]

Each pose is an independent part of its chunk's problem, so it ends as it would alone, however the job is cut up.
Without an address, this starts a cluster on the local machine. The workers need hatvee.
"""

import sys
from typing import NamedTuple

import numpy as np
from distributed import Client

import hatvee as hv
from hatvee import SE3

POINTS = 20  # in each image
NOISE = 1e-3  # of an image point, in units of the focal length


class Images(NamedTuple):
    """For each camera, a guess of its pose, and the known points with their images."""

    guesses: SE3
    points: np.ndarray
    pixels: np.ndarray

    def chunks(self, size):
        for start in range(0, len(self.points), size):
            yield Images(*(field[start : start + size] for field in self))


def simulate(count, rng):
    truth = SE3.exp(rng.normal(0, 0.1, (count, 6)))
    points = rng.standard_normal((count, POINTS, 3)) + [0, 0, 6]
    seen = truth[:, None].apply(points)
    pixels = seen[..., :2] / seen[..., 2:] + rng.normal(0, NOISE, (count, POINTS, 2))
    return Images(truth + rng.normal(0, 0.2, (count, 6)), points, pixels)


def reprojection(camera_from_world, point, pixel):
    p = camera_from_world.apply(point)
    return p[:2] / p[2] - pixel


def refine(guesses, points, pixels):
    """The poses, and how the solve of each has ended. Only these travel back, and not the whole solution."""
    problem = hv.Problem()
    poses = problem.variable(guesses)
    problem.add(reprojection, poses[:, None], points, pixels, sigma=NOISE, loss=hv.Huber(3.0))
    solution = problem.solve()
    return solution[poses], solution.outcome(poses)


def refine_on(client, images, chunk):
    """The same as `refine`, with a task for each chunk."""
    futures = [client.submit(refine, *client.scatter(list(some), hash=False)) for some in images.chunks(chunk)]
    poses, outcomes = zip(*client.gather(futures), strict=True)
    return SE3.concatenate(poses), hv.Outcome(*map(np.concatenate, zip(*outcomes, strict=True)))


def main(address=None, count=100_000, chunk=10_000):
    images = simulate(count, np.random.default_rng(0))
    # hatvee runs on all of a machine's cores by itself, so a worker needs only one thread.
    local = {} if address else {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(address, **local) as client:
        poses, outcome = refine_on(client, images, chunk)
    print(f"{outcome.converged.sum():,} of {count:,} poses have converged, at a mean cost of {outcome.cost.mean():.1f}")

    here, _ = refine(*images)
    print(f"The largest difference from one solve on this machine is {abs(poses.params - here.params).max():g}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
