"""The errors that hatvee raises. Each message names the thing, its value and the rule that it broke."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class HatveeError(Exception):
    """The base of every error of hatvee's own.

    >>> issubclass(hv.InputError, hv.HatveeError)
    True
    """


class InputError(HatveeError, ValueError):
    """An argument or a file breaks a rule.

    >>> SO3.from_quat([0, 0, 0, 0])
    Traceback (most recent call last):
    hatvee.errors.InputError: ...
    """


class TraceError(HatveeError, TypeError):
    """A function does something that cannot be recorded as a formula.

    >>> hv.jit(lambda v: v if v[0] > 0 else -v)(np.ones(3))
    Traceback (most recent call last):
    hatvee.errors.TraceError: ...
    """


class LimitError(HatveeError, MemoryError):
    """The job is past a stated limit of size, and was refused before the memory was taken.

    >>> issubclass(hv.LimitError, MemoryError)
    True
    """


class SingularError(HatveeError, ArithmeticError):
    """A covariance was asked of a variable that a free direction moves.

    >>> issubclass(hv.SingularError, ArithmeticError)
    True
    """

    directions: int
    """The number of free directions in the whole problem."""
    free: dict[str, np.ndarray]
    """By the name of a variable, the flat positions of those that they move."""
    soft: bool
    """Whether the terms do hold such a direction, but too softly for float64 to resolve."""

    def __init__(
        self, message: str, directions: int = 0, free: dict[str, np.ndarray] | None = None, soft: bool = False
    ):
        super().__init__(message)
        self.directions = directions
        self.free = free or {}
        self.soft = soft


class GradientError(HatveeError, ArithmeticError):
    """A backward pass has reached a result of a solve that has no gradient, or none that hatvee computes.

    >>> issubclass(hv.GradientError, ArithmeticError)
    True
    """


# Checks on a batch, and the parts of a message about one of its items


def every(holds: np.ndarray | np.generic) -> bool:
    """Whether booleans are all true. On a short array, `all` takes twenty times as long."""
    return 0 not in holds.tobytes("A")


def first_index(wrong: ArrayLike) -> tuple[int, ...]:
    return tuple(np.argwhere(wrong)[0].tolist())


def place(index: Sequence[int], words: str = "at index") -> str:
    """Where an item is, with a space in front, or nothing if there is no batch."""
    return f" {words} {index[0] if len(index) == 1 else tuple(index)}" if index else ""


def shown(value: ArrayLike) -> str:
    """An array on one line."""
    return " ".join(np.array2string(np.asarray(value), separator=", ", threshold=40, edgeitems=2).split())


def require(holds: object, values: ArrayLike, name: str, rule: str) -> None:
    """Refuse the first of a batch of values for which a rule does not hold. Only NumPy's can be looked at."""
    if isinstance(holds, np.ndarray | np.generic) and not every(holds):
        refuse(holds, values, name, rule)


def refuse(holds: ArrayLike, values: ArrayLike, name: str, rule: str) -> NoReturn:
    index = first_index(np.logical_not(holds))
    raise InputError(f"{name}{place(index)} is {shown(np.asarray(values)[index])}: {rule}")


def require_finite(values: object, rank: int, name: str) -> None:
    """`rank` is the number of axes of one item."""
    if type(values) is np.ndarray and not every(np.isfinite(values)):
        refuse(np.isfinite(values).all(tuple(range(-rank, 0))), values, name, "every number must be finite")
