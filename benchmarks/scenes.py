"""Large scenes for bundle adjustment, in BAL's camera model, with a rough first guess."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from hatvee.formats import BalFile

LONGEST_TRACK = 28


class Place(NamedTuple):
    """Cameras stand on a ring and look inwards, at points on a smaller ring."""

    reach: int  # a point is seen by cameras up to so many places from the nearest
    camera_radii: tuple[float, float]
    point_radii: tuple[float, float]
    height: float


def plaza(cameras=1000, points=200_000, seed=1):
    """Cameras around one landmark. All that are within 120 degrees of each other share points."""
    return _simulate(Place(cameras // 6, (14, 22), (3, 7), 5), cameras, points, np.random.default_rng(seed))


def street(cameras=1000, points=200_000, seed=1):
    """A loop of video, whose tracks stay within 30 frames."""
    return _simulate(Place(15, (99, 101), (78, 88), 8), cameras, points, np.random.default_rng(seed))


def _simulate(place, cameras, points, rng):
    """Each point has about five sightings, with 0.7 pixels of noise."""
    j = np.repeat(np.arange(points), np.minimum(1 + rng.geometric(0.245, points), LONGEST_TRACK))
    nearest = np.sort(rng.uniform(0, cameras, points))
    i = (nearest[j].astype(int) + rng.integers(-place.reach, place.reach + 1, len(j))) % cameras
    j, i = np.divmod(np.unique(j * cameras + i), cameras)
    seen_twice = np.bincount(j, minlength=points) >= 2
    i = i[seen_twice[j]]
    j = (np.cumsum(seen_twice) - 1)[j[seen_twice[j]]]
    nearest = nearest[seen_twice]

    def ring(position, radius, y):
        angle = position * 2 * np.pi / cameras
        return np.column_stack([radius * np.sin(angle), y, radius * np.cos(angle)])

    centres = ring(np.arange(cameras), rng.uniform(*place.camera_radii, cameras), rng.normal(0, 1, cameras))
    radii = rng.uniform(*place.point_radii, len(nearest))
    positions = ring(nearest, radii, rng.uniform(-place.height, place.height, len(nearest)))
    inward = Rotation.from_rotvec(np.outer(np.arange(cameras) * -2 * np.pi / cameras, [0, 1, 0]))
    R = Rotation.from_rotvec(rng.normal(0, 0.05, (cameras, 3))) * inward
    focal = rng.uniform(600, 1200, (cameras, 1))
    k1 = rng.normal(0, 0.02, (cameras, 1))
    seen = R[i].apply(positions[j] - centres[i])
    u = -seen[:, :2] / seen[:, 2:]
    pixels = focal[i] * (1 + k1[i] * (u * u).sum(1, keepdims=True)) * u + rng.normal(0, 0.7, u.shape)

    R = Rotation.from_rotvec(rng.normal(0, 0.003, (cameras, 3))) * R
    centres += rng.normal(0, 0.05, centres.shape)
    focal *= 1 + rng.normal(0, 0.01, focal.shape)
    start = np.hstack([R.as_rotvec(), -R.apply(centres), focal, np.zeros((cameras, 2))])
    return BalFile(start, positions + rng.normal(0, 0.05, positions.shape), i, j, pixels)
