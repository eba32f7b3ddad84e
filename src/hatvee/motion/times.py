"""Times in seconds and stamps in nanoseconds: checks, conversions, and looking a time up inside a traced function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hatvee.errors import InputError, every, first_index, place
from hatvee.expr import Traced
from hatvee.formats.stamps import MAX_NANOSECONDS
from hatvee.runtime import Formula, as_array, step

SECOND = 10**9  # nanoseconds
MAX_SECONDS = MAX_NANOSECONDS / SECOND


def reals(value: Any, name: str) -> np.ndarray:
    """An argument as a float64 NumPy array."""
    return np.asarray(as_array(value, name), np.float64)


def floats(value: Any, name: str) -> np.ndarray:
    """An argument as a float64 NumPy array of finite numbers."""
    array = reals(value, name)
    finite = np.isfinite(array)
    if not every(finite):
        raise InputError(f"{name} has {_first(array, ~finite)}; every number must be finite")
    return array


def number(value: Any, name: str, positive: bool = False) -> float:
    """An argument as one finite number."""
    array = floats(value, name)
    if array.ndim or (positive and array <= 0):
        rule = "one number above 0" if positive else "one number"
        raise InputError(f"{name} is {value!r:.80}; it must be {rule}")
    return float(array)


def seconds(value: Any, name: str) -> np.ndarray:
    """An argument as a row of one or more times."""
    times = floats(value, name)
    if times.ndim != 1 or not times.size:
        raise InputError(f"{name} has shape {times.shape}; it must have shape (n,), with n > 0")
    near = abs(times) <= MAX_SECONDS
    if not every(near):
        raise InputError(f"{name} has {_first(times, ~near)}, over 291 years from zero; it must count seconds")
    return times


def ordered_seconds(value: Any, name: str, strict: bool) -> np.ndarray:
    """As `seconds`, in order. If `strict`, no time may repeat."""
    times = seconds(value, name)
    onward = times[1:] > times[:-1] if strict else times[1:] >= times[:-1]
    if not every(onward):
        k = onward.argmin()
        rule = "increase" if strict else "not decrease"
        raise InputError(f"{name} goes from {times[k]} to {times[k + 1]} at index {k + 1}; it must {rule}")
    return times


def in_order(values: np.ndarray) -> bool:
    return every(values[1:] >= values[:-1])


def require_inside(t: np.ndarray, start: float, end: float, name: str) -> None:
    """Refuse a time outside the range by more than its last digit, or in too few digits to resolve the range."""
    size = max(abs(start), abs(end))
    if t.dtype == np.float32 and size > 1000 * (end - start):
        raise InputError(
            f"{name} got times in float32, which near {size} moves in steps of {np.spacing(np.float32(size)):.3g} s; "
            "they must be a float64 array, or count from the start"
        )
    slack = math.ulp(size)
    inside = (t >= np.float64(start - slack)) & (t <= np.float64(end + slack))
    if not every(inside):
        raise InputError(
            f"{name} got the time {_first(t, ~inside)}; it must be from {start} to {end}, since nothing is extrapolated"
        )


def to_seconds(stamps: np.ndarray) -> np.ndarray:
    """The nearest floats. Past 2⁵³ a stamp is itself no float, so the whole seconds are split off first."""
    whole, rest = np.divmod(stamps, SECOND)
    return np.where(abs(stamps) <= 2**53, stamps / SECOND, whole + rest / SECOND)


def to_stamps(times: np.ndarray) -> np.ndarray:
    """The nearest nanoseconds."""
    rest, whole = np.modf(times)
    return whole.astype(np.int64) * SECOND + np.rint(rest * SECOND).astype(np.int64)


def lookup(rows: Callable[[np.ndarray], np.ndarray], size: int) -> Formula:
    """`rows(t)`, of shape `(*t.shape, size)`, for a traced t. It runs at every evaluation, and its slope in t is 0."""

    def pullback(cotangent: Traced, row: Traced, t: Traced) -> tuple[Any]:
        return (np.zeros_like(t),)

    return Formula(lambda t: step(rows, (size,), t), (), name="lookup", pullback=pullback)


def _first(array: np.ndarray, chosen: np.ndarray) -> str:
    index = first_index(chosen)
    return f"{array[index]}{place(index)}"
