"""Simulate a robot that drives through a grid of streets, and write its pose graph.

    python examples/make_graph.py OUT.g2o [--poses N] [--dimension 2|3] [--outliers SHARE]

The starting poses are the summed odometry, so they drift. A loop is closed wherever the robot passes a place again.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np

import hatvee as hv

BLOCK = 10  # poses from one crossing to the next, 1 m apart
DISTRICT = 8  # blocks along the side of the area in which the robot wanders before it drifts on
VISITS = 3  # about how often it drives along each street


class Simulation(NamedTuple):
    """Odometry comes first among the edges, then the true loop closures, and last the `false` ones."""

    truth: Any
    i: np.ndarray
    j: np.ndarray
    Z: Any
    sigma: np.ndarray
    false: int

    def graph(self, start=None, objective="log"):
        """The pose graph, which starts from these poses or else from the odometry."""
        n = len(self.truth)
        if start is None:
            start = hv.integrate(self.truth[0], self.Z[: n - 1].log(), 1.0)
        graph = hv.PoseGraph(type(self.truth), objective)
        graph.add_poses(np.arange(n), start)
        graph.add_edges(self.i, self.j, self.Z, sigma=self.sigma, trusted=np.arange(len(self.i)) < n - 1)
        return graph


def simulate(poses=3000, dimension=2, outliers=0.0, translation_noise=0.03, rotation_noise=0.02, seed=1):
    """`outliers` is the share of false loop closures among all. The noise is in metres and radians, along each axis."""
    rng = np.random.default_rng(seed)
    places = drive(poses, rng)
    truth = poses_along(places, dimension)
    group = type(truth)

    order = np.lexsort(places.T)  # visits to one place are now neighbours, in the order of time
    again = (places[order[1:]] == places[order[:-1]]).all(axis=1) & (rng.random(poses - 1) < 0.5)
    i = np.append(np.arange(poses - 1), order[:-1][again])
    j = np.append(np.arange(1, poses), order[1:][again])
    sigma = np.repeat([translation_noise, rotation_noise], [dimension, group.dof - dimension])
    Z = truth[i].between(truth[j]) + sigma * rng.standard_normal((len(i), group.dof))

    false = round(again.sum() * outliers / (1 - outliers))  # each claims that two random poses are at one place
    a = rng.integers(poses - 2, size=false)
    b = rng.integers(a + 2, poses)
    claims = group.exp(0.3 * rng.standard_normal((false, group.dof)))
    return Simulation(truth, np.append(i, a), np.append(j, b), group.concatenate([Z, claims]), sigma, false)


def drive(poses, rng):
    """Whole-metre places along streets: a random walk in a district that itself sweeps the city, row by row."""
    legs = poses // BLOCK + 1
    turns = np.cumsum(rng.choice([-1, 0, 0, 1], legs)) % 4
    walk = np.cumsum(np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])[turns], axis=0)
    local = abs(walk % (2 * DISTRICT) - DISTRICT)  # folded back at the district's borders

    moves = np.arange(legs) // (2 * DISTRICT * VISITS)  # the district moves on by one block at a time
    width = max(round(np.sqrt(moves[-1] * DISTRICT)), 1)
    row, along = np.divmod(moves, width + DISTRICT)
    x = np.where(row % 2, width - np.minimum(along, width), np.minimum(along, width))
    corner = np.column_stack([x, row * DISTRICT + np.maximum(along - width, 0)])

    steps = np.stack([np.diff(local, axis=0), np.diff(corner, axis=0)], axis=1).reshape(-1, 2)
    steps = np.vstack([steps[steps.any(axis=1)], [[1, 0]]]).repeat(BLOCK, axis=0)
    return np.cumsum(np.vstack([[0, 0], steps[: poses - 1]]), axis=0)


def poses_along(places, dimension):
    """Each faces the way that it came. In 3D the city lies on hills."""
    dx, dy = np.diff(places, axis=0, prepend=2 * places[:1] - places[1:2]).T
    heading = np.arctan2(dy, dx)
    if dimension == 2:
        return hv.SE2.from_xyangle(np.column_stack([places, heading]))
    height = 4 * np.sin(places / 15).sum(axis=1)
    pitch = -np.arctan(np.diff(height, prepend=height[0]))
    rotation = hv.SO3.from_euler("ZY", np.column_stack([heading, pitch]))
    return hv.SE3.from_parts(rotation=rotation, translation=np.column_stack([places, height]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="the g2o file to write")
    parser.add_argument("--poses", type=int, default=3000)
    parser.add_argument("--dimension", type=int, choices=(2, 3), default=2)
    parser.add_argument("--outliers", type=float, default=0.0, help="the share of loop closures that are false")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.poses < 3 or not 0 <= args.outliers < 1:
        parser.error("--poses must be at least 3, and --outliers at least 0 and less than 1")
    graph = simulate(args.poses, args.dimension, args.outliers, seed=args.seed).graph()
    graph.write(args.out)
    print(f"Wrote {graph} to {args.out}")


if __name__ == "__main__":
    main()
