"""Poses and IMU samples from ROS 1 bags, ROS 2 bags and MCAP files, through the `rosbags` package.

Times are the stamps in the messages' headers, not the times at which the messages were recorded.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hatvee.errors import InputError, every
from hatvee.formats import clock, units
from hatvee.formats.compression import open_bytes, split_ending
from hatvee.formats.frames import Transform, Tree, is_static_topic, topics_beside
from hatvee.formats.imu import ImuFile, check_assumed_units
from hatvee.formats.text import FilePath, inert, reading, refusal
from hatvee.formats.trajectory import TrajectoryFile, check_quaternions

if TYPE_CHECKING:
    from rosbags.highlevel import AnyReader

Message = Any  # rosbags makes a class for each type that a bag defines
Progress = Callable[[int, int], None]  # takes the numbers of messages that are read, and that are to be read

MESSAGES_PER_REPORT = 2000
MAX_LISTED = 30  # topics in a message


def _numbers(**vectors: str) -> Callable[[Message], tuple[float, ...]]:
    """Gets these vectors out of a message. Each is named by its axes, and given as its path in the message."""
    return attrgetter(*(f"{path}.{axis}" for axes, path in vectors.items() for axis in axes))


POSE_STAMPED = _numbers(xyz="pose.position", xyzw="pose.orientation")
POSE_WITH_COVARIANCE = _numbers(xyz="pose.pose.position", xyzw="pose.pose.orientation")
TRANSFORM_STAMPED = _numbers(xyz="transform.translation", xyzw="transform.rotation")
PATH = "nav_msgs/msg/Path"
POSE_TYPES = {
    "geometry_msgs/msg/PoseStamped": POSE_STAMPED,
    "geometry_msgs/msg/PoseWithCovarianceStamped": POSE_WITH_COVARIANCE,
    "geometry_msgs/msg/TransformStamped": TRANSFORM_STAMPED,
    "geometry_msgs/msg/PointStamped": _numbers(xyz="point"),
    "nav_msgs/msg/Odometry": POSE_WITH_COVARIANCE,
    PATH: POSE_STAMPED,
}
TF_TYPES = "tf2_msgs/msg/TFMessage", "tf/msg/tfMessage"
IMU_TYPE = "sensor_msgs/msg/Imu"
GYRO = _numbers(xyz="angular_velocity")
ACCEL = _numbers(xyz="linear_acceleration")
ABSENT = -1  # the first number in the covariance of a sensor that gives no readings


class Link(NamedTuple):
    """One factor of a trajectory. A topic of poses has one, and a pair of frames has one for each step between them."""

    poses: TrajectoryFile
    is_static: bool = False  # then its last pose holds at all times
    is_inverted: bool = False  # the step goes from a child up to its parent


def read_bag_poses(path: FilePath, topic: str | None = None, progress: Progress | None = None) -> list[Link]:
    """The links whose product is the trajectory of a topic, or of a pair of frames such as "/tf:map.base_link"."""
    with _open_bag(path, progress) as bag:
        topics = bag.topics_of(POSE_TYPES)
        name, _, pair = (topic or "").partition(":")
        if found := _find(name, topics):
            return [Link(_read_topic(bag, found, pair))]

        tf_topics = bag.topics_of(TF_TYPES)
        if found := _find(name, tf_topics):
            tf_topics = topics_beside(found, tf_topics)
        transforms = _read_transforms(bag, tf_topics)
        if found and pair:
            return _chain(bag, transforms, pair)

        moving = [transform for transform in transforms if not is_static_topic(transform.topic)]
        choices = ([] if found else topics) + [transform.name for transform in moving]
        if len(choices) != 1 or (topic is not None and not found):
            raise bag.no_choice(None if found else topic, "poses", choices)
        return [Link(transforms[moving[0]].poses(bag, choices[0]) if moving else _read_topic(bag, topics[0]))]


def read_bag_imu(
    path: FilePath,
    topic: str | None = None,
    progress: Progress | None = None,
    *,
    gyro_unit: str | None = None,
    accel_unit: str | None = None,
) -> ImuFile:
    """The samples of a topic, or of the only topic that has any. ROS asks for SI units, but some drivers write g."""
    gyro_unit = units.unit_option("gyro_unit", gyro_unit, units.TURN_RATE)
    accel_unit = units.unit_option("accel_unit", accel_unit, units.ACCELERATION)
    with _open_bag(path, progress) as bag:
        topics = bag.topics_of([IMU_TYPE])
        only = topics[0] if len(topics) == 1 else None
        found = only if topic is None else _find(topic, topics)
        if found is None:
            raise bag.no_choice(topic, "IMU samples", topics)
        rows = _Rows()
        for _, message in bag.messages([found]):
            if ABSENT in (message.angular_velocity_covariance[0], message.linear_acceleration_covariance[0]):
                raise refusal(path, None, f"the topic {inert(found)} marks a sensor as absent; it must have both")
            rows.add(message, GYRO(message) + ACCEL(message))
        stamps, values = rows.checked(bag, found)
        gyro = values[:, :3] * units.TURN_RATE[gyro_unit or "rad/s"].size
        accel = values[:, 3:] * units.ACCELERATION[accel_unit or "m/s^2"].size
        imu = ImuFile(stamps, gyro, accel)
        check_assumed_units(imu, gyro_unit, accel_unit, _refusal_in(bag, found))
        return imu


# The bag


class _Bag(NamedTuple):
    path: FilePath
    reader: AnyReader
    progress: Progress | None

    def topics_of(self, types: Collection[str]) -> list[str]:
        """The topics that have messages of one of these types."""
        return [name for name, topic in self.reader.topics.items() if topic.msgtype in types and topic.msgcount]

    def serialized(self, topics: Collection[str]) -> Iterator[tuple[str, str, bytes]]:
        """The topic, type and bytes of each message, in the order of recording."""
        connections = [connection for connection in self.reader.connections if connection.topic in topics]
        if not connections:
            return  # to rosbags, none would mean all
        total = sum(connection.msgcount for connection in connections)
        count = 0
        for count, (connection, _, data) in enumerate(self.reader.messages(connections), 1):
            if self.progress and count % MESSAGES_PER_REPORT == 0:
                self.progress(count, total)
            yield connection.topic, connection.msgtype, data
        if count < total:
            raise refusal(
                self.path, None, f"the bag is damaged: its index lists {total:,} messages, and it has {count:,}"
            )

    def messages(self, topics: Collection[str]) -> Iterator[tuple[str, Message]]:
        for topic, message_type, data in self.serialized(topics):
            yield topic, self.reader.deserialize(data, message_type)

    def no_choice(self, topic: str | None, content: str, choices: list[str]) -> InputError:
        """The error for a topic that is not among the choices, or that must be named."""
        if not choices:
            held = [f"{name} ({topic.msgtype})" for name, topic in self.reader.topics.items() if topic.msgcount]
            return refusal(self.path, None, f"no topic has {content}; the bag holds {_listed(held) or 'no messages'}")
        cause = f"several topics have {content}" if topic is None else f"the topic '{inert(topic)}' has no {content}"
        how = "FILE:TOPIC in the command, topic= in Python"
        return refusal(self.path, None, f"{cause}; name one of {_listed(choices)} ({how})")


@contextmanager
def _open_bag(path: FilePath, progress: Progress | None) -> Iterator[_Bag]:
    try:
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore
    except ImportError as error:
        raise refusal(path, None, "reading a bag needs the rosbags package: pip install 'hatvee[ros]'") from error

    with reading(path), ExitStack() as stack:
        if not os.path.getsize(path) and not os.path.isdir(path):
            raise refusal(path, None, "the file is empty")
        source = Path(path)
        name, ending = split_ending(path)
        if ending:  # a bag is read out of order, so it is unpacked first
            source = Path(stack.enter_context(tempfile.TemporaryDirectory()), os.path.basename(name))
            with open_bytes(path) as packed, open(source, "wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        # Bags from before ROS 2 Iron do not define their types. Those that are read here have never changed.
        default_types = None if source.suffix == ".bag" else get_typestore(Stores.ROS2_HUMBLE)
        reader = stack.enter_context(AnyReader([source], default_typestore=default_types))
        yield _Bag(path, reader, progress)


def _find(topic: str, topics: list[str]) -> str | None:
    """The bag's own spelling of a topic, which may differ in a leading slash."""
    if topic in topics:
        return topic
    return next((name for name in topics if name.lstrip("/") == topic.lstrip("/")), None)


def _listed(names: list[str]) -> str:
    shown = [inert(name, 120) for name in names[:MAX_LISTED]]
    return ", ".join(shown) + (", ..." if len(names) > MAX_LISTED else "")


# Messages to arrays


class _Rows:
    """The stamps and numbers of messages, packed as they are read."""

    def __init__(self) -> None:
        self.stamps = array("q")
        self.numbers = array("d")

    def add(self, message: Message, numbers: tuple[float, ...]) -> None:
        stamp = message.header.stamp
        self.stamps.append(stamp.sec * 10**9 + stamp.nanosec)
        self.numbers.extend(numbers)

    def checked(self, bag: _Bag, topic: str, is_static: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The stamps, and a row of numbers for each."""
        refuse = _refusal_in(bag, topic)
        stamps = np.array(self.stamps)
        values = np.array(self.numbers).reshape(len(stamps), -1)
        if not every(is_finite := np.isfinite(values).all(axis=1)):
            raise refuse(int(is_finite.argmin()), "a number is not finite")
        if not is_static:
            clock.check_digits(stamps, refuse)
            clock.check_one_run(stamps, [values], refuse)
        return stamps, values

    def poses(self, bag: _Bag, topic: str, is_static: bool = False) -> TrajectoryFile:
        stamps, values = self.checked(bag, topic, is_static)
        if values.shape[1] == 3:
            return TrajectoryFile(stamps, values, None)
        check_quaternions(values[:, 3:], _refusal_in(bag, topic))
        return TrajectoryFile(stamps, values[:, :3], values[:, 3:])


def _refusal_in(bag: _Bag, topic: str) -> clock.Refusal:
    return lambda row, cause: refusal(bag.path, None, f"message {row + 1} of {inert(topic, 120)}: {cause}")


def _read_topic(bag: _Bag, topic: str, pair: str = "") -> TrajectoryFile:
    """The poses of a topic. If its messages have different frames, `pair` picks those of "world.body"."""
    message_type = str(bag.reader.topics[topic].msgtype)
    messages = (message for _, message in bag.messages([topic]))
    if message_type == PATH:  # each message holds the whole path so far
        _, _, last = deque(bag.serialized([topic]), maxlen=1)[0]
        path: Message = bag.reader.deserialize(last, PATH)
        messages = (pose for pose in path.poses)
    by_frames: dict[str, _Rows] = defaultdict(_Rows)
    for message in messages:
        frames = () if message_type == PATH else (message.header.frame_id, getattr(message, "child_frame_id", ""))
        by_frames[_pair_of(*frames)].add(message, POSE_TYPES[message_type](message))

    if not by_frames:
        raise refusal(bag.path, None, f"the topic {inert(topic)} has no poses")
    wanted = _pair_of(*pair.split(".", 1))
    if not pair and len(by_frames) == 1:
        (wanted,) = by_frames
    elif not pair or wanted not in by_frames:
        cause = f"has no poses in the frames '{inert(pair)}'" if pair else "has poses in different frames"
        choices = _listed([f"{topic}:{frames}" for frames in by_frames])
        raise refusal(bag.path, None, f"the topic {inert(topic)} {cause}; name one of {choices}")
    return by_frames[wanted].poses(bag, topic)


def _pair_of(world: str = "", body: str = "") -> str:
    return f"{world.lstrip('/')}.{body.lstrip('/')}"


# The tree of frames


def _read_transforms(bag: _Bag, topics: list[str]) -> dict[Transform, _Rows]:
    transforms: dict[Transform, _Rows] = defaultdict(_Rows)
    for topic, message in bag.messages(topics):
        for stamped in message.transforms:
            transform = Transform(topic, stamped.header.frame_id.lstrip("/"), stamped.child_frame_id.lstrip("/"))
            transforms[transform].add(stamped, TRANSFORM_STAMPED(stamped))
    return dict(sorted(transforms.items(), key=lambda item: topics.index(item[0].topic)))


def _chain(bag: _Bag, transforms: dict[Transform, _Rows], pair: str) -> list[Link]:
    """The links from the first frame of "world.body" to the second."""
    world, _, body = (frame.lstrip("/") for frame in pair.partition("."))
    tree = Tree({transform: rows.stamps for transform, rows in transforms.items()})
    route = tree.route(world, body)
    if route is None:
        known = _listed([transform.name for transform in transforms])
        raise refusal(bag.path, None, f"no transforms join the frames '{inert(pair)}'; the bag has {known}")

    links = []
    for transform, is_inverted in route:
        if (rival := tree.other_parent(transform)) and tree.route(world, body, without=transform):
            both = _listed([transform.name, rival.name])
            raise refusal(bag.path, None, f"a frame changes its parent ({both}); each must keep one throughout")
        is_static = is_static_topic(transform.topic)
        links.append(Link(transforms[transform].poses(bag, transform.name, is_static), is_static, is_inverted))
    return links
