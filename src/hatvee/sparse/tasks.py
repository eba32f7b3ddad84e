"""How threads share the panels of a factor.

A *task* is a range of panels: whole subtrees, or a short chain of the panels above those. Every thread goes through
all tasks, and does each that no other has taken. It begins at its own share of the subtrees, the same in every pass, so
their numbers stay in its cache. The chains follow, each after those that it needs, so no thread waits for untaken work.
"""

from __future__ import annotations

import numpy as np

from hatvee.native.kernels import Pointer, inline, kernel

SUBTREES = 4  # for each thread, about; with more, too much passes from one cache to another
CHAIN = 20_000  # products of blocks, about, that repay handing a chain to another thread


def share(first: np.ndarray, row_start: np.ndarray, parent: np.ndarray, workers: int) -> list[np.ndarray]:
    """For each thread, all tasks (T, 2) in the order in which it tries them."""
    panels = len(parent)
    if workers == 1:
        return [np.array([[0, panels]])]
    tasks, turns, work = np.empty((panels, 2), np.int64), np.empty(panels, np.int64), np.zeros(panels + 1, np.int64)
    turns = turns[: _cut(panels, SUBTREES * workers, first, row_start, parent, work, tasks, turns)]
    tasks, subtrees = tasks[turns.argsort(kind="stable")], len(turns) - np.count_nonzero(turns)
    starts = (subtrees * worker // workers for worker in range(workers))
    return [np.concatenate([tasks[start:subtrees], tasks[:start], tasks[subtrees:]]) for start in starts]


@kernel
def _cut(panels: int, parts: int, *arrays: Pointer) -> int:
    """List and count the tasks. The turn of subtrees is 0, and that of a chain is all the work up to its top."""
    first, row_start, parent, work, tasks, turns = arrays
    for p in range(panels):
        work[p] += _work(first, row_start, p)
        work[parent[p]] += work[p]
    grain = work[panels] // parts
    count = low = held = 0
    for p in range(panels):
        held += _work(first, row_start, p)
        if work[p] > grain:
            ends = parent[p] > p + 1 or held > CHAIN
        else:  # small subtrees that lie side by side go together
            ends = work[parent[p]] > grain and (work[p + 1] > grain or 2 * held > grain)
        if ends or p == panels - 1:
            tasks[2 * count], tasks[2 * count + 1], turns[count] = low, p + 1, work[p] * (work[p] > grain)
            count, low, held = count + 1, p + 1, 0
    return count


@inline
def _work(first: Pointer, row_start: Pointer, p: int) -> int:
    height = row_start[p + 1] - row_start[p]
    return ((first[p + 1] - first[p]) * height + 20) * height
