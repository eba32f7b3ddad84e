"""What a column of times shows about itself: its unit, lost digits, a second run, or that it is no clock."""

from collections.abc import Callable

import numpy as np

from hatvee.errors import InputError
from hatvee.formats import units
from hatvee.formats.stamps import MAX_NANOSECONDS

Refusal = Callable[[int, str], InputError]  # makes the error for a row and a cause

DATES = 0.9e9, 4.2e9  # seconds since 1970, from the year 1998 to 2103
MAX_REPEATS = 20  # rows to a stamp, on average
SHUFFLED = 3  # sorting by a column that is no clock makes the path at least so many times longer
LEAST_OVERLAP = 3, 20  # rows in which two runs must overlap, in a short file and in a long one


def typical_step(times: np.ndarray) -> float | None:
    """The median distance between neighbours that differ, or None if none do."""
    with np.errstate(over="ignore"):
        steps = abs(times[1:] - times[:-1])
    steps = steps[steps > 0]
    middle = (len(steps) - 1) // 2
    return float(np.partition(steps, middle)[middle]) if len(steps) else None


def plausible_units(times: np.ndarray, shortest: float, longest: float) -> list[str]:
    """The units in which the typical step is from `shortest` to `longest` seconds. Dates are preferred.

    >>> plausible_units(np.array([1.6e12, 1.6e12 + 100]), 1e-4, 10), plausible_units(np.array([0, 5e6]), 1e-4, 10)
    (['ms'], ['us', 'ns'])
    """
    step = typical_step(times)
    largest = abs(times).max()
    if largest > MAX_NANOSECONDS:
        return ["ns"]  # in which they are least out of range

    def is_plausible(unit: str) -> bool:
        size = units.TIME[unit].size
        if largest * size > MAX_NANOSECONDS * 1e-9:
            return False
        if step is None:
            return True
        return shortest <= step * size and (step * size <= longest or unit == "ns")  # no unit is finer

    plausible = [unit for unit in units.TIME if is_plausible(unit)]
    dates = [unit for unit in plausible if DATES[0] <= largest * units.TIME[unit].size <= DATES[1]]
    return dates or plausible


def unclear_unit(times: np.ndarray, plausible: list[str]) -> str:
    """In words, that the times do not show their unit."""
    step = typical_step(times)
    evidence = f"the stamps start at {times[0]:.12g}" + (f" and are {step:.3g} apart" if step else "")
    readings = f"which could be {' or '.join(plausible)}" if plausible else "which fits no usual rate in any unit"
    return f"{evidence}, {readings}; give time_unit, or a header such as 'time [ms]'"


def check_digits(times: np.ndarray, refusal: Refusal) -> None:
    """Refuse times that hardly ever change."""
    changes = np.count_nonzero(times[1:] != times[:-1])
    if len(times) > MAX_REPEATS * (changes + 1) or (len(times) > 2 and not changes):
        raise refusal(
            0,
            f"the stamp changes only {changes} times in {len(times):,} rows; it was never set, or it was saved with "
            "too few digits, as spreadsheets do, or that column is not the time",
        )


def check_one_run(stamps: np.ndarray, parts: list[np.ndarray], refusal: Refusal) -> None:
    """Refuse a file in which the clock starts again, since sorting would interleave two runs.

    Rows that are merely out of order pass: either few of them overlap, or sorting makes the `parts` smoother.
    """
    row = _restart(stamps)
    if row is None or _stretch_by_sorting(stamps, parts) <= 0.8:
        return
    back = (int(stamps[row - 1]) - int(stamps[row])) * 1e-9
    raise refusal(row, f"the time goes back by {back:.6g} s and runs on from there; split the two runs into two files")


def check_is_clock(stamps: np.ndarray, parts: list[np.ndarray], refusal: Refusal) -> None:
    """Refuse times that jump about while the `parts` run smoothly, as a column of durations does."""
    back = np.flatnonzero(stamps[1:] < stamps[:-1])
    if len(back) > max(len(stamps) / 20, 5) and _stretch_by_sorting(stamps, parts) > SHUFFLED:
        cause = f"the time goes back {len(back):,} times, while the rows follow on from each other"
        raise refusal(back[0] + 1, f"{cause}, so that column is not the time; give columns")


def _stretch_by_sorting(stamps: np.ndarray, parts: list[np.ndarray]) -> float:
    """The length of the path in the order of time, over that in the file's order. It is 0 if nothing moves."""
    values = np.hstack([part.reshape(len(stamps), -1) for part in parts])
    in_time = values[np.argsort(stamps, kind="stable")]
    with np.errstate(all="ignore"):
        return float(abs(np.diff(in_time, axis=0)).sum() / (abs(np.diff(values, axis=0)).sum() or 1.0))


def _restart(stamps: np.ndarray) -> int | None:
    """The first row of a rising stretch that covers the same time as the stretch before it."""
    starts = np.flatnonzero(stamps[1:] < stamps[:-1]) + 1
    if not len(starts):
        return None
    least = np.clip(len(stamps) // 10, *LEAST_OVERLAP)
    bounds = np.concatenate([[0], starts, [len(stamps)]])
    is_long = np.diff(bounds) >= least
    for k in np.flatnonzero(is_long[:-1] & is_long[1:]):
        earlier = stamps[bounds[k] : bounds[k + 1]]
        later = stamps[bounds[k + 1] : bounds[k + 2]]
        if min(_count_within(earlier, later), _count_within(later, earlier)) >= least:
            return int(bounds[k + 1])
    return None


def _count_within(stamps: np.ndarray, span: np.ndarray) -> int:
    return int(np.count_nonzero((span[0] <= stamps) & (stamps <= span[-1])))
