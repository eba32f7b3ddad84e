"""From users' handles to the records of their variables; when each is due to leave, and when it has left."""

from __future__ import annotations

import heapq
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hatvee.errors import InputError
from hatvee.solver.variables import Declaration, Variable, is_list_of_handles
from hatvee.storage import Fields


class Entry:
    """The variables of one declaration."""

    __slots__ = ("handle", "left", "records", "remaining")

    def __init__(self, handle: Variable, records: Sequence[int]):
        self.handle = handle
        self.records = array("q", records)  # by position; 0 for one that has left
        self.remaining = len(records)
        self.left: dict[int, tuple[float | None, float]] = {}  # its time if it expired, and the newest time then


class _Due(NamedTuple):
    time: float
    serial: int  # breaks ties
    entry: Entry
    position: int


class Marginalized(Mapping[Variable, Any]):
    """The last value of each variable that has left, by any handle on it."""

    def __init__(self) -> None:
        self.params: dict[bytes, tuple[Variable, dict[int, bytes]]] = {}  # by the declaration's key, and by position

    def __getitem__(self, variable: Variable) -> Any:
        if not isinstance(variable, Variable):
            raise KeyError(variable)
        sources = np.zeros(variable.shape, int) if variable.sources is None else variable.sources
        try:
            pairs = zip(sources.flat, variable.positions.flat, strict=True)
            numbers = b"".join([self.params[variable.declarations[k].key][1][position] for k, position in pairs])
        except KeyError:
            raise KeyError(variable) from None
        params = np.frombuffer(numbers).reshape(*variable.shape, variable.kind.manifold.param_size)
        return variable.kind.shown(params.copy())

    def __iter__(self) -> Iterator[Variable]:
        """The handles that `Smoother.variable` returned, or for part of a batch a handle on that part."""
        for handle, params in self.params.values():
            whole = len(params) == handle.positions.size
            yield handle if whole else Variable(handle.declarations, np.array(list(params)))

    def __len__(self) -> int:
        return len(self.params)

    def __repr__(self) -> str:
        return repr(dict(self))


class Handles:
    def __init__(self, lag: float | None):
        self.lag = lag
        self.now = -math.inf  # the newest time
        self.count = 0  # of the declarations so far
        self.entries: dict[bytes, Entry] = {}  # by key, while any of their variables is left
        self.marginalized = Marginalized()  # since the last report
        self._due: list[_Due] = []  # a heap
        # Only for as long as the user keeps a handle, so that memory stays flat.
        self._gone: WeakKeyDictionary[Declaration, dict[int, tuple[float | None, float]]] = WeakKeyDictionary()

    def declare(self, handle: Variable, records: Sequence[int], times: Sequence[float]) -> None:
        """`times` has one for each variable, or none."""
        entry = Entry(handle, records)
        if records:
            self.entries[handle.declarations[0].key] = entry
        self.count += 1
        for position, time in enumerate(times):
            if time > self.now:
                self.now = time
            if self.lag is not None:
                heapq.heappush(self._due, _Due(time, self.count << 32 | position, entry, position))

    def record(self, variable: Variable) -> int:
        """That of a single variable."""
        entry = self.entries.get(variable.declarations[0].key)
        record = entry and entry.records[variable.positions]
        if not record:
            raise self._refusal(variable.declarations[0], int(variable.positions))
        return record

    def records(self, variable: Variable) -> np.ndarray:
        """An array of the batch shape."""
        if not isinstance(variable, Variable):
            advice = "; join several with hv.Variable.stack" if is_list_of_handles(variable) else ""
            raise InputError(f"{variable!r:.80} is not a variable of this smoother{advice}")
        positions = variable.positions.ravel().tolist()
        sources = [0] * len(positions) if variable.sources is None else variable.sources.ravel().tolist()
        entries = [self.entries.get(declaration.key) for declaration in variable.declarations]
        records = [entry.records[p] if (entry := entries[k]) else 0 for k, p in zip(sources, positions, strict=True)]
        if 0 in records:
            wrong = records.index(0)
            raise self._refusal(variable.declarations[sources[wrong]], positions[wrong])
        return np.array(records, np.int64).reshape(variable.shape)

    def members(self, variable: Variable) -> Iterator[tuple[Entry, int]]:
        """The entry and position of each distinct variable of a handle."""
        self.records(variable)
        sources = np.zeros(variable.shape, int) if variable.sources is None else variable.sources
        for k, position in dict.fromkeys(zip(sources.flat, variable.positions.ravel().tolist(), strict=True)):
            yield self.entries[variable.declarations[k].key], position

    def next_expired(self) -> _Due | None:
        """The oldest variable, if it is older than the lag. It stays the next until it has been noted as gone."""
        while self._due and self.lag is not None and self._due[0].time < self.now - self.lag:
            due = self._due[0]
            if due.entry.records[due.position]:
                return due
            heapq.heappop(self._due)
        return None

    def note_gone(self, entry: Entry, position: int, params: bytes, time: float | None) -> None:
        """`time` is None for a variable that was marginalised by name."""
        declaration = entry.handle.declarations[0]
        entry.records[position] = 0
        entry.left[position] = time, self.now
        entry.remaining -= 1
        self.marginalized.params.setdefault(declaration.key, (entry.handle, {}))[1][position] = params
        if not entry.remaining:
            del self.entries[declaration.key]
            self._gone[declaration] = entry.left

    def _refusal(self, declaration: Declaration, position: int) -> InputError:
        name = declaration.label(position)
        entry = self.entries.get(declaration.key)
        left = entry.left if entry else self._gone.get(declaration)
        if left is None:
            return InputError(f"{name!r} is not a variable of this smoother, or it left before this handle was copied")
        time, now = left[position]
        if time is not None:
            return InputError(
                f"the variable {name!r}, of time {time!r}, expired at time {now!r} under the lag {self.lag!r}; "
                "its last value was in that update's `marginalized`"
            )
        when = "" if now == -math.inf else f" at time {now!r}"
        return InputError(f"the variable {name!r} was marginalized{when}, and can no longer be used")

    # Storage

    def fields(self) -> Fields:
        due = [(x.time, x.entry.handle, x.position) for x in sorted(self._due) if x.entry.records[x.position]]
        return {
            "lag": self.lag,
            "now": self.now,
            "count": self.count,
            "entries": [(entry.handle, list(entry.records), entry.left) for entry in self.entries.values()],
            "due": due,
            "gone": list(self._gone.items()),
            "unreported": [
                (handle, {position: np.frombuffer(params) for position, params in own.items()})
                for handle, own in self.marginalized.params.values()
            ],
        }

    @classmethod
    def load(cls, fields: Fields, renamed: Mapping[int, int]) -> Handles:
        handles = cls(fields["lag"])
        handles.now = fields["now"]
        handles.count = fields["count"]
        for handle, names, left in fields["entries"]:
            entry = handles.entries[handle.declarations[0].key] = Entry(handle, [renamed.get(v, 0) for v in names])
            entry.left = dict(left)
            entry.remaining -= len(left)
        for serial, (time, handle, position) in enumerate(fields["due"]):
            handles._due.append(_Due(time, serial, handles.entries[handle.declarations[0].key], position))
        handles._gone.update(fields["gone"])
        for handle, own in fields["unreported"]:
            params = {position: numbers.tobytes() for position, numbers in own.items()}
            handles.marginalized.params[handle.declarations[0].key] = handle, params
        return handles
