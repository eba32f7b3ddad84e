"""Steps within bounds, as in `solver/bounded.py`. Each face of the box takes a turn, whose trial is not judged."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.groups import Array
from hatvee.solver import bounds
from hatvee.solver.bounded import WORTHWHILE
from hatvee.solver.lanes.state import FACE, WHOLE, Layout, State

FACES = 4  # for each coordinate, that one step may visit


class Face(NamedTuple):
    """The step so far, and the state with which the next turn would go on."""

    delta: Array
    unfinished: Array
    state: State


def begin(layout: Layout, s: State) -> State:
    """A new step sets out from 0, on the face against which the gradient presses."""
    new = s.phase == WHOLE
    pressed = bounds.is_blocked(0.0, *layout.room(s), s.gradient)
    return s._replace(
        partial=np.where(s.phase == FACE, s.partial, 0.0),
        blocked=np.where(new, pressed, s.blocked > 0),
        faces=np.where(new, 0.0, s.faces),
        decrease_before_release=np.where(new, 0.0, s.decrease_before_release),
    )


def advance(layout: Layout, s: State, damped: Array, direction: Array) -> Face:
    """Follow the `direction` to the least of the model on the present face, or as far as the box allows."""
    room = layout.room(s)

    def decrease(delta: Array) -> Array:
        return -np.sum((2 * s.gradient + damped @ delta) * delta)

    # Up to the first bound, the path is Newton's and surely falls. Beyond that it may.
    path = bounds.Path(s.partial, direction, room)
    stopped = path.first_stop < 1
    first = path.at(path.first_stop)
    whole = path.at(1.0)
    delta = np.where(stopped & (decrease(first) >= decrease(whole)), first, whole)

    still_blocked = bounds.is_blocked(delta, *room, s.gradient + damped @ delta)
    released = np.any(s.blocked & ~still_blocked & ~layout.held(s))
    worthwhile = decrease(delta) - s.decrease_before_release > WORTHWHILE * decrease(delta)
    stepping = (s.phase == WHOLE) | (s.phase == FACE)
    unfinished = stepping & (stopped | (released & worthwhile)) & (s.faces < FACES * layout.size)
    following = s._replace(
        phase=FACE,
        partial=delta,
        blocked=np.where(stopped, s.blocked | bounds.is_blocked(delta, *room, -direction), still_blocked),
        faces=s.faces + 1,
        decrease_before_release=np.where(stopped, s.decrease_before_release, decrease(delta)),
    )
    return Face(delta, unfinished, following)


def either(condition: Array, a: State, b: State) -> State:
    """The state `a` if the condition holds, and else `b`."""
    return State(*(np.where(condition, 1.0 * x, 1.0 * y) for x, y in zip(a, b, strict=True)))
