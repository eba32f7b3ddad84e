"""A trajectory from whatever the command line names: a table, a bag with its topic, or a solved pose graph."""

from __future__ import annotations

import os
from collections.abc import Callable

from hatvee import formats, groups
from hatvee.motion.files import in_space
from hatvee.motion.times import MAX_SECONDS
from hatvee.motion.trajectory import Trajectory


def split_topic(source: str) -> tuple[str, str | None]:
    """The file and the topic in "run.bag:/odom". A file whose own name has a colon stays whole."""
    if not os.path.exists(source):
        for place, character in enumerate(source):
            if character == ":" and formats.is_bag(source[:place]):
                return source[:place], source[place + 1 :]
    return source, None


def read_source(source: str, columns: str | None, time_unit: str | None, show: Callable[[str], None]) -> Trajectory:
    """`columns` and `time_unit` apply if it is a table. `show` takes the line of progress."""
    path, topic = split_topic(source)
    doing = f"Reading {formats.inert(source)}"
    show(doing)
    if formats.is_bag(path):
        return Trajectory.read(
            path, topic=topic, progress=lambda done, total: show(f"{doing}: {done:,} of {total:,} messages")
        )
    if formats.is_graph(path):
        return _poses_of_graph(path)
    return Trajectory.read(path, columns=columns, time_unit=time_unit)


def _poses_of_graph(path: str) -> Trajectory:
    """The poses in SE3. Their ids are their frames, unless those are too large to be, as GTSAM's symbols are."""
    from hatvee.posegraph.files import read_poses  # here, so that tables and bags do not wait for the solver

    ids, poses = read_poses(path)
    if isinstance(poses, groups.SE2):
        poses = in_space(poses)
    elif isinstance(poses, groups.Sim3):
        poses = groups.SE3.from_parts(poses.rotation, poses.translation)
    return Trajectory.from_frames(poses, ids.astype(float) if ids[-1] <= MAX_SECONDS else None)
