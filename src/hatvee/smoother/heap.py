"""The memory of a smoother's graph: the heap of records, the pools and the work arrays, and the kernels bound to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from hatvee import memory
from hatvee.native.abi import address
from hatvee.native.kernels import Flat, kernel
from hatvee.native.kernels.basics import PADDING
from hatvee.smoother import fronts, marginals, ordering, records, steps, substitution
from hatvee.smoother.records import Forms, Fronts, Graph, Links, Members, Pool, Rows, Status, Variables, Work
from hatvee.smoother.tree import GRADES

FIRST_WORDS = 1 << 15  # of a new heap
LEAST_RANGE = 1 << 12  # words that a pool is given at once
CACHE_LINE = 8  # words

KERNELS = (
    steps.admit,
    steps.drop,
    steps.read,
    steps.relinearize,
    steps.select,
    steps.sweep,
    ordering.order,
    fronts.factorize,
    substitution.spread,
    marginals.gather,
    marginals.condense,
)

T = TypeVar("T", Status, Variables, Members, Rows, Fronts, Links, Forms)


class Heap:
    """`graph` holds NumPy arrays. The other attributes are the same as memoryviews, which read one number quicker.

    Any call of `allocate` or `run` may replace them all. Nothing is handed back to the system, but all is used again.
    """

    graph: Graph
    status: Status
    variables: Variables
    members: Members
    work: Work
    bytes: memoryview

    def __init__(self) -> None:
        self._words = np.zeros(FIRST_WORDS, np.int64)
        self._end = records.ROOT + records.MEMBER_FIELDS
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # records, by their size
        self._chunks: list[np.ndarray] = []  # of matrices, which never move
        self._records = Pool(None, np.zeros(GRADES, np.int64), np.zeros(2, np.int64))
        self._matrices = Pool(_aligned(CACHE_LINE), np.zeros(GRADES, np.int64), np.zeros(2, np.int64))
        self._work = _work_arrays(FIRST_WORDS, _aligned(2 * records.BATCH_WORDS), _aligned(LEAST_RANGE))
        self._bind()

    def allocate(self, size: int) -> int:
        """The place of a record. What it holds is left from earlier use."""
        if free := self._free[size]:
            return free.pop()
        place = self._end
        if place + size + PADDING > len(self._words):
            self._grow(max(2 * len(self._words), place + size + PADDING))
        self._end += size
        return place

    def free(self, place: int, size: int) -> None:
        self._free[size].append(place)

    def run(self, function: kernel) -> int:
        """Run a kernel that may fall short of memory. Gives DONE or FAILED."""
        while (outcome := self.calls[function]()) > records.FAILED:
            needed = self.status.needed[0]
            if outcome == records.SHORT_OF_RECORDS:
                size = max(needed, LEAST_RANGE, self._end // 32)
                self._records.range[:] = self.allocate(size) + np.array([0, size])
            elif outcome == records.SHORT_OF_MATRICES:
                self._add_chunk(max(needed, 8 * LEAST_RANGE, sum(map(len, self._chunks)) // 2))
            else:
                self.reserve_dense(needed)
        return outcome

    def list_rows(self, rows: Collection[int]) -> None:
        self.graph.work.rows[: len(rows)] = np.fromiter(rows, np.int64, len(rows))
        self.status.rows[0] = len(rows)

    def reserve_items(self, size: int) -> None:
        """Room for a batch of items of this size."""
        needed = records.BATCH_WORDS + (records.SHORTEST_BATCH + 9) * size + PADDING
        if needed > len(self._work.items):
            self._work = self._work._replace(items=_aligned(needed), operands=np.empty(2 * needed, np.int64))
            self._bind()

    def reserve_dense(self, needed: int) -> None:
        if needed > len(self._work.dense):
            memory.require(12 * needed, f"a dense matrix of {needed:,} numbers in the smoother")
            dense = _aligned(needed + needed // 2)
            dense[: len(self._work.dense)] = self._work.dense
            self._work = self._work._replace(dense=dense)
            self._bind()

    def _add_chunk(self, size: int) -> None:
        memory.require(8 * size, "the smoother's factor")
        chunk = _aligned(size + PADDING)
        self._chunks.append(chunk)
        start = (address(chunk) - address(self._matrices.words)) // 8
        self._matrices.range[:] = start, start + size

    def _grow(self, size: int) -> None:
        memory.require(8 * size, "the smoother's graph")
        words = np.empty(size, np.int64)
        words[: self._end] = self._words[: self._end]
        work = _work_arrays(size, self._work.items, self._work.dense)
        for name in "new_rows", "rows", "variables":
            listed = getattr(self.status, name)[0]
            getattr(work, name)[:listed] = getattr(self._work, name)[:listed]
        self._words = words
        self._work = work
        self._bind()

    def _bind(self) -> None:
        integers = self._words
        reals = integers.view(np.float64)
        further = len(Members._fields)
        self.graph = Graph(
            integers,
            reals,
            status=_fields(Status, integers, reals),
            variables=_fields(Variables, integers, reals),
            members=_fields(Members, integers, reals),
            rows=_fields(Rows, integers[further:], reals[further:]),
            fronts=_fields(Fronts, integers[further:], reals[further:]),
            links=_fields(Links, integers, reals),
            forms=_fields(Forms, integers, reals),
            records=self._records._replace(words=reals),
            matrices=self._matrices,
            work=self._work,
        )
        flat = Flat(self.graph)
        self.calls: dict[kernel, Callable[[], int]] = {function: function.bound(flat) for function in KERNELS}
        self.status = _as_memoryviews(self.graph.status)
        self.variables = _as_memoryviews(self.graph.variables)
        self.members = _as_memoryviews(self.graph.members)
        self.work = _as_memoryviews(self._work)
        self.bytes = integers.data.cast("B")
        self.status.workspace[0] = len(self._work.dense)


def _fields(record: type[T], integers: np.ndarray, reals: np.ndarray) -> T:
    is_real = ["Reals" in str(kind) for kind in record.__annotations__.values()]
    return record(*((reals if real else integers)[k:] for k, real in enumerate(is_real)))


def _as_memoryviews(arrays: Any) -> Any:
    return type(arrays)(*(array.data for array in arrays))


def _aligned(size: int) -> np.ndarray:
    array = np.empty(size + CACHE_LINE)
    return array[-address(array) // 8 % CACHE_LINE :][:size]


def _work_arrays(words: int, items: np.ndarray, dense: np.ndarray) -> Work:
    """For a heap of so many words. The system gives memory only to the pages that are used."""
    new_rows, rows, variables, fronts, stack = np.empty((5, words // records.MEMBER_FIELDS + 2), np.int64)
    return Work(
        new_rows,
        rows,
        variables,
        fronts,
        stack,
        lists=np.empty(words // 2, np.int64),  # an entry takes two words in a front, and more in a row
        buckets=np.empty(words // 2, np.int64),  # three for a coordinate, which takes more than six words
        vector=_aligned(words),
        batch=np.empty(records.LONGEST_BATCH, np.int64),
        operands=np.empty(2 * len(items), np.int64),
        items=items,
        dense=dense,
    )
