"""ROS's tree of frames: which of a bag's transforms lead from one frame to another."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

GAP = 10**9  # nanoseconds from the nearest message of a transform, at which it has stopped


class Transform(NamedTuple):
    """The poses of the frame `child` in the frame `parent`."""

    topic: str
    parent: str
    child: str

    @property
    def name(self) -> str:
        return f"{self.topic}:{self.parent}.{self.child}"


def is_static_topic(topic: str) -> bool:
    return topic.endswith("tf_static")


def topics_beside(topic: str, topics: list[str]) -> list[str]:
    """A topic of transforms, its own static one, and then those that are no other robot's. The earlier overrule."""
    of_others = {f"{other}_static" for other in topics if other != topic and other.lstrip("/") != "tf"}
    static = [other for other in topics if is_static_topic(other) and other != topic and other not in of_others]
    return [topic, *sorted(static, key=lambda other: other != f"{topic}_static")]


class Step(NamedTuple):
    transform: Transform
    is_inverted: bool  # it goes from the child up to the parent


class Tree:
    """Transforms, each with the stamps of its messages. A moving one overrules a static one of the same frames."""

    def __init__(self, stamps: Mapping[Transform, Sequence[int]]):
        self._stamps = stamps
        self._moving = [transform for transform in stamps if not is_static_topic(transform.topic)]
        moved = {(transform.parent, transform.child) for transform in self._moving}
        self._static = [transform for transform in stamps if (transform.parent, transform.child) not in moved]

    def route(self, world: str, body: str, without: Transform | None = None) -> list[Step] | None:
        """The fewest steps from one frame to another, by a breadth-first search."""
        neighbours = defaultdict(list)
        for transform in self._moving + self._static:
            if transform != without:
                neighbours[transform.parent].append((transform.child, transform))
                neighbours[transform.child].append((transform.parent, transform))

        reached_from: dict[str, tuple[str, Transform]] = {}
        waiting = deque([world])
        while waiting:
            frame = waiting.popleft()
            for neighbour, transform in neighbours[frame]:
                if neighbour != world and neighbour not in reached_from:
                    reached_from[neighbour] = frame, transform
                    waiting.append(neighbour)
        if body not in reached_from:
            return None

        steps = []
        while body != world:
            body, transform = reached_from[body]
            steps.append(Step(transform, is_inverted=transform.child == body))
        return steps[::-1]

    def other_parent(self, transform: Transform) -> Transform | None:
        """A transform of the same child that has messages while this one has stopped."""
        if is_static_topic(transform.topic):
            return None
        own = np.sort(self._stamps[transform])
        for other in self._moving:
            if other.child == transform.child:
                stamps = np.array(self._stamps[other])
                if (own.searchsorted(stamps - GAP) == own.searchsorted(stamps + GAP)).any():
                    return other
        return None
