"""Read and write the problems of Bundle Adjustment in the Large.

A camera is a rotation vector and a translation (world to camera), a focal length f, and radial distortions
k1 and k2. It looks along -z: with P = R X + t and p = -P.xy / P.z, the pixel is f (1 + k1 |p|² + k2 |p|⁴) p,
measured from the centre of the image.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError, first_index
from hatvee.formats.atomic import write_text
from hatvee.formats.text import FilePath, Lines, read_lines, refusal
from hatvee.formats.writing import checked_floats, checked_ids, format_rows

CAMERA_SIZE = 9
HEADER = "a BAL file starts with its numbers of cameras, points and observations"
OBSERVATION = "an observation is a camera, a point, x and y, and the first line gives their number"


@dataclass(frozen=True, eq=False)
class BalFile:
    """Cameras, points, and n observations of a point by a camera.

    >>> BalFile(np.zeros((1, 9)), np.ones((1, 3)), np.array([0]), np.array([0]), np.zeros((1, 2))).points
    array([[1., 1., 1.]])
    """

    cameras: np.ndarray  # (cameras, 9): rotation vector, translation, f, k1, k2
    points: np.ndarray  # (points, 3)
    camera_indices: np.ndarray  # (n,) int64 rows of `cameras`
    point_indices: np.ndarray  # (n,) int64 rows of `points`
    pixels: np.ndarray  # (n, 2)


class _Counts(NamedTuple):
    """A file's first line."""

    cameras: int
    points: int
    observations: int

    def __str__(self) -> str:
        return "the first line's {:,} cameras, {:,} points and {:,} observations".format(*self)


def read_bal(path: FilePath) -> BalFile:
    """Read a BAL file, and check its counts and indices.

    >>> read_bal("missing.txt")
    Traceback (most recent call last):
    hatvee.errors.InputError: missing.txt: cannot be read: No such file or directory
    """
    # Nothing is allocated from the counts, so a wrong header cannot exhaust the memory.
    counts = None
    indices = []
    pixels = []
    numbers = []
    observations_left = 0
    numbers_left = 0
    last_line = 0
    for block in read_lines(path):
        lines = block.without_comments()[0].not_blank()
        last_line = block.numbers[-1]
        if not len(lines):
            continue
        if counts is None:
            header, _ = lines[:1].parse(HEADER, ids=3)
            counts = _Counts(*header[0].tolist())
            observations_left = counts.observations
            numbers_left = CAMERA_SIZE * counts.cameras + 3 * counts.points
            lines = lines[1:]

        observations = lines[:observations_left]
        pairs, xy = observations.parse(OBSERVATION, ids=2, values=2)
        if fault := _out_of_range(pairs, counts):
            raise observations.refusal(*fault)
        indices.append(pairs.astype(np.int64))
        pixels.append(xy)
        observations_left -= len(observations)

        numbers.append(_read_numbers(lines[len(observations) :], numbers_left, counts))
        numbers_left -= len(numbers[-1])

    if counts is None:
        raise refusal(path, None, f"the file is empty; {HEADER}")
    if observations_left or numbers_left:
        missing = 4 * observations_left + numbers_left
        raise refusal(path, last_line, f"the file ends early: {counts} need {missing:,} more numbers")
    cameras, points = np.split(np.concatenate(numbers), [CAMERA_SIZE * counts.cameras])
    camera_indices, point_indices = np.concatenate(indices).T.copy()
    return BalFile(
        cameras.reshape(-1, CAMERA_SIZE), points.reshape(-1, 3), camera_indices, point_indices, np.vstack(pixels)
    )


def _read_numbers(lines: Lines, most: int, counts: _Counts) -> np.ndarray:
    """The numbers of cameras and points. They usually stand one to a line, which is quickest to parse."""
    parsed = lines.attempt(values=1)
    fields = lines if parsed else lines.fields()
    if len(fields) > most:
        raise fields.refusal(most, f"there are more numbers than {counts} need")
    _, values = parsed or fields.parse("cameras and points are numbers", values=1)
    return values[:, 0]


def write_bal(path: FilePath, problem: BalFile) -> None:
    """Write a BAL file.

    >>> import os
    >>> one = np.array([0])
    >>> write_bal(os.devnull, BalFile(np.zeros((1, 9)), np.ones((1, 3)), one, one, np.zeros((1, 2))))
    """
    counts = _Counts(len(problem.cameras), len(problem.points), len(problem.pixels))
    cameras = checked_floats("the cameras", problem.cameras, (counts.cameras, CAMERA_SIZE))
    points = checked_floats("the points", problem.points, (counts.points, 3))
    pixels = checked_floats("the pixels", problem.pixels, (counts.observations, 2))
    indices = [checked_ids("the indices", array) for array in (problem.camera_indices, problem.point_indices)]
    if any(array.shape != (counts.observations,) for array in indices):
        shapes = f"{indices[0].shape} and {indices[1].shape}"
        raise InputError(f"the indices have shapes {shapes}, and must be one for each of {counts.observations} pixels")
    pairs = np.column_stack(indices)
    if fault := _out_of_range(pairs, counts):
        row, cause = fault
        raise InputError(f"observation {row}: {cause}")
    numbers = np.concatenate([cameras.ravel(), points.ravel()])
    write_text(path, format_rows(np.array([counts])), format_rows(pairs, pixels), format_rows(numbers[:, None]))


def _out_of_range(pairs: np.ndarray, counts: _Counts) -> tuple[int, str] | None:
    """The row of the first camera or point that does not exist, and the cause in words."""
    if not len(pairs) or (pairs[:, 0].max() < counts.cameras and pairs[:, 1].max() < counts.points):
        return None
    limits = np.array([counts.cameras, counts.points], np.uint64)
    row, column = first_index(pairs >= limits)
    name = ("camera", "point")[column]
    return row, f"{name} {pairs[row, column]} does not exist: there are {limits[column]}, counted from 0"
