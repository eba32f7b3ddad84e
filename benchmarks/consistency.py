"""Whether a short window is honest: a planar robot among landmarks, simulated many times over."""

import numpy as np

import hatvee as hv
from hatvee import SE2

ODOMETRY = np.array([0.1, 0.1, 0.05])  # sigmas
SIGHTING, REACH = 0.1, 5.0
WINDOW = 4


def edge(a, b, z):
    return a.between(b) - z


def sighting(pose, point, z):
    return pose.inverse().apply(point) - z


def heading_nees(runs, steps):
    """The mean squared error of the newest heading, in its own variances. It should be 1."""
    rng = np.random.default_rng(0)
    forward = np.tile([1.0, 0, 0.2], (steps, 1))
    truth = hv.integrate(SE2.identity(), forward, 1)
    errors = []
    for _ in range(runs):
        moves = SE2.exp(forward) + rng.normal(0, ODOMETRY, (steps, 3))
        seen = truth[:, None].inverse().apply(rng.uniform([-8, -3], [8, 13], (16, 2)))
        sightings = rng.normal(seen, SIGHTING)
        in_reach = np.linalg.norm(seen, axis=-1) < REACH

        smoother = hv.Smoother(lag=WINDOW - 1)
        last = smoother.variable(SE2.identity(), time=0)
        smoother.fix(last)
        points = {}
        for t, move in enumerate(moves, 1):
            guess = smoother[last] @ move
            x = smoother.variable(guess, time=t)
            smoother.add(edge, last, x, move, sigma=ODOMETRY)
            for k in np.flatnonzero(in_reach[t]):
                if k not in points:
                    points[k] = smoother.variable(guess.apply(sightings[t, k]))
                smoother.add(sighting, x, points[k], sightings[t, k], sigma=SIGHTING)
            smoother.update()
            errors.append((truth[t] - smoother[x])[2] ** 2 / smoother.covariance(x)[2, 2])
            last = x
    return float(np.mean(errors))
