"""What every section shares: rows and tables, the timer, and the check that answers agree."""

import math
import os
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

ROOT = Path(__file__).parent.parent
ROUNDS = 5
TURN = 0.015  # seconds for which one side runs again and again before the next has its turn
SAMPLE = 2e-4  # a quicker call is timed in a loop that takes this long
PATIENCE = 1.5  # a peer has no more turns after this many seconds


class Skipped(Exception):
    """A table cannot be measured here."""


class Disagreement(Exception):
    """Two answers differ, so their times cannot be compared."""


@dataclass
class Row:
    work: str
    ours: float
    peer: str
    theirs: float
    note: str = ""
    target: float | None = None  # the least ratio, if it is not the table's
    unit: str = "s"  # or "B"
    capped: bool = False  # the peer was stopped, so `theirs` is a lower bound

    @property
    def ratio(self):
        return self.theirs / self.ours


@dataclass
class Table:
    """A generator of rows, whose name is that of its markers in the page, and the targets for their ratios."""

    rows: Callable[[], Iterator[Row]]
    least: float = 0
    mean: float | None = None
    against: str = "Peer"  # the column's heading
    setting: Callable[[], str] | None = None  # what it ran on, if that is not the page's machine

    @property
    def name(self):
        return self.rows.__name__


def plain(answer):
    """Any library's answer as an array, with group elements as matrices."""
    if hasattr(answer, "as_matrix"):
        answer = answer.as_matrix()
    elif hasattr(answer, "matrix"):
        answer = answer.matrix()
    return np.asarray(answer.detach() if hasattr(answer, "detach") else answer)


@dataclass
class Call:
    """One side of a comparison. Only `run` is timed. It is given the result of a fresh `setup`, if there is one."""

    run: Callable
    answer: Callable = plain
    setup: Callable | None = None
    per: int = 1  # times are divided by this

    def once(self):
        """The seconds of one call, and its result."""
        arguments = [self.setup()] if self.setup else []
        start = perf_counter()
        result = self.run(*arguments)
        return perf_counter() - start, result

    def turn(self, expected):
        """The least seconds of a call during one turn."""
        number, end, times = math.ceil(SAMPLE / expected), perf_counter() + TURN, []
        while not times or perf_counter() < end:
            times.append(self.once()[0] if self.setup else timeit.timeit(self.run, number=number) / number)
        return min(times)


def best(ours, *peers):
    """The least seconds of each call. They take turns, and a peer far behind the best peer drops out."""
    calls = [ours, *peers]
    least, spent = np.full(len(calls), np.inf), np.zeros(len(calls))
    per = np.array([call.per for call in calls])
    for lap in range(ROUNDS):
        for k, call in enumerate(calls):
            behind = k > 0 and lap > 0 and least[k] / per[k] > 3 * min(least[1:] / per[1:])
            if k == 0 or not (behind or spent[k] > PATIENCE):
                seconds = call.turn(least[k] if lap else SAMPLE)
                least[k], spent[k] = min(least[k], seconds), spent[k] + seconds
    return least / per


def agree(what, found, expected, tolerance=1e-9):
    """Raise unless the two have one shape, and differ by no more than this part of the largest expected entry."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    if found.shape != expected.shape:
        raise Disagreement(f"{what}: the answers have shapes {found.shape} and {expected.shape}")
    error, allowed = np.abs(found - expected).max(), tolerance * np.abs(expected).max()
    if not error <= allowed:
        raise Disagreement(f"{what}: the answers differ by {error:.3g}, and {allowed:.3g} is allowed")


def compare(work, ours, peers, tolerance=1e-9, answer=plain, **fields):
    """The row of `ours` against the fastest of the named peers, after a first call of each that checks its answer.

    A side is a `Call`, or a bare function whose result goes through `answer`.
    """
    calls = [call if isinstance(call, Call) else Call(call, answer) for call in (ours, *peers.values())]
    answers = (call.answer(call.once()[1]) for call in calls)
    found = next(answers)
    for name, expected in zip(peers, answers, strict=True):
        agree(f"{work}, against {name}", found, expected, tolerance)
    seconds, *others = best(*calls)
    theirs, peer = min(zip(others, peers, strict=True))
    return Row(work, seconds, peer, theirs, **fields)


def data(name):
    """The path of a public data file."""
    folder = os.environ.get("HATVEE_DATA")
    if not folder:
        raise Skipped("HATVEE_DATA does not name a folder of public data sets")
    if not (path := Path(folder, name).resolve()).exists():
        raise Skipped(f"there is no {path}")
    return str(path)
