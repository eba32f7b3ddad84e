"""A trajectory from whatever the command line names: a table, a bag with its topic, or a solved pose graph."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatvee import formats, groups
from hatvee.errors import InputError
from hatvee.motion.files import in_space
from hatvee.motion.times import MAX_SECONDS
from hatvee.motion.trajectory import Trajectory

SYMBOLS = np.uint64(2**56)  # GTSAM has so many for each letter


class Source(NamedTuple):
    """A trajectory, with the ids of its poses if it is a graph's."""

    path: Trajectory
    ids: np.ndarray | None = None


def split_topic(source: str) -> tuple[str, str | None]:
    """The file and the topic in "run.bag:/odom". A file whose own name has a colon stays whole."""
    if not os.path.exists(source):
        for place, character in enumerate(source):
            if character == ":" and formats.is_bag(source[:place]):
                return source[:place], source[place + 1 :]
    return source, None


def read_source(source: str, columns: str | None, time_unit: str | None, show: Callable[[str], None]) -> Source:
    """`columns` and `time_unit` apply if it is a table. `show` takes the line of progress."""
    path, topic = split_topic(source)
    doing = f"Reading {formats.inert(source)}"
    show(doing)
    if formats.is_bag(path):

        def progress(done: int, total: int) -> None:
            show(f"{doing}: {done:,} of {total:,} messages")

        return Source(Trajectory.read(path, topic=topic, progress=progress))
    if formats.is_graph(path):
        return _poses_of_graph(path)
    return Source(Trajectory.read(path, columns=columns, time_unit=time_unit))


def numbered_like(estimate: Source, reference: Source) -> Trajectory:
    """The estimate, with frames that mean the same poses as the reference's do."""
    if estimate.ids is None or reference.ids is None:
        _check_rows(estimate.path, reference.path)
        return estimate.path
    if max(estimate.ids[-1], reference.ids[-1]) <= MAX_SECONDS:
        return estimate.path
    keys = estimate.ids, reference.ids
    if all(ids[0] // SYMBOLS == ids[-1] // SYMBOLS for ids in keys):  # with one letter each, x7 is pose 7
        keys = estimate.ids % SYMBOLS, reference.ids % SYMBOLS
    _, own, theirs = np.intersect1d(*keys, return_indices=True)
    if not len(own):
        raise InputError(f"no pose has the same id; the first ids are {estimate.ids[0]} and {reference.ids[0]}")
    return Trajectory.from_frames(estimate.path.poses[own], reference.path.times[theirs])


def _check_rows(estimate: Trajectory, truth: Trajectory) -> None:
    """Poses that are just numbered 0, 1, 2, ... belong together only if there are as many of each."""
    are_numbered = all(not path.has_times and path.times[-1] == len(path) - 1 for path in (estimate, truth))
    if are_numbered and len(estimate) != len(truth):
        counts = f"{len(estimate):,} poses for {len(truth):,}"
        raise InputError(f"there are {counts}, and no times to show which belong together")


def _poses_of_graph(path: str) -> Source:
    """The poses in SE3. Their ids are their frames, unless those are too large to be, as GTSAM's symbols are."""
    from hatvee.posegraph.files import read_poses  # here, so that tables and bags do not wait for the solver

    ids, poses = read_poses(path)
    if isinstance(poses, groups.SE2):
        poses = in_space(poses)
    elif isinstance(poses, groups.Sim3):
        poses = groups.SE3.from_parts(poses.rotation, poses.translation)
    return Source(Trajectory.from_frames(poses, ids.astype(float) if ids[-1] <= MAX_SECONDS else None), ids)
