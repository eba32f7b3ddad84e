"""Ids: whole numbers from 0 to 2⁶⁴ - 1, held as uint64 and never as floats."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.graph import among, distinct

NO_IDS = np.empty(0, np.uint64)
FEW = 32  # up to 32 ids, plus one for each 32 that a set holds, are quicker to handle in Python than in NumPy


class IdSet:
    """A growing set. Small additions wait in a Python set, so that adding ids one by one takes linear time."""

    def __init__(self, ids: np.ndarray = NO_IDS):
        """The ids that it starts with are sorted and distinct."""
        self._sorted = ids
        self._recent: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._recent or len(self._sorted))

    @property
    def sorted(self) -> np.ndarray:
        if recent := self._recent:
            self._merge(np.fromiter(recent, np.uint64, len(recent)))
            self._recent = set()
        return self._sorted

    def add(self, ids: np.ndarray) -> None:
        if self._are_few(ids):
            self._recent.update(ids.tolist())
        else:
            self._merge(ids)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """A mask of those that are in the set."""
        if not (self._recent and self._are_few(ids)):
            return among(ids, self.sorted)
        recent = np.array([one in self._recent for one in ids.tolist()], bool)
        return recent | among(ids, self._sorted) if len(self._sorted) else recent

    def common(self, ids: np.ndarray) -> np.ndarray:
        """Those that are in the set."""
        return ids[self.holds(ids)] if self else NO_IDS

    def _are_few(self, ids: np.ndarray) -> bool:
        return len(ids) <= FEW + len(self._sorted) // FEW

    def _merge(self, ids: np.ndarray) -> None:
        known = self._sorted  # read once, since threads that solve one graph may both get here
        new = distinct(ids[~among(ids, known)])
        self._sorted = np.insert(known, known.searchsorted(new), new)


def repeated(ids: np.ndarray) -> np.ndarray:
    """Those that occur again."""
    if len(ids) < 2:
        return NO_IDS
    ids = np.sort(ids)
    return ids[1:][ids[1:] == ids[:-1]]


def read_ids(name: str, ids: Any) -> np.ndarray:
    """A copy as uint64. A list goes by its items, since NumPy would make floats of [1, 2**63]."""
    if type(ids) is int and _is_id(ids):
        return np.array(ids, np.uint64)
    array = np.array(ids) if hasattr(ids, "dtype") else np.array(ids, object)
    if array.dtype.kind in "iu":
        wrong = array[array < 0][:1].tolist()
    else:
        wrong = [x for x in array.ravel().tolist() if not _is_id(x)]
    if wrong:
        raise InputError(f"{name} holds {wrong[0]!r:.80}; an id is an integer from 0 to 2**64 - 1")
    return array.astype(np.uint64, copy=False)


def _is_id(value: Any) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**64


def places(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where each id stands in the sorted array `known`, which holds them all."""
    if len(known) and known[-1] - known[0] == len(known) - 1:  # without gaps there is no need to search
        return (ids - known[0]).astype(np.int64)
    return known.searchsorted(ids)
