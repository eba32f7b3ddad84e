"""How threads share the panels of a factor.

A *task* is a range of panels: whole subtrees, or a short chain of the panels above those. Every thread goes through
all tasks, and does each that no other has taken. It begins at its own share of the subtrees, the same in every pass, so
their numbers stay in its cache. The chains follow, each after those that it needs, so no thread waits for untaken work.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Pointer, inline, kernel

SUBTREES = 4  # for each thread, about; with more, too much passes from one cache to another
CHAIN = 20_000  # products of blocks, about, that repay handing a chain to another thread
OVERHEAD = 20  # products of blocks that could be done while a row of a panel is set up


class _PanelTree(NamedTuple):
    """As in `Analysis`."""

    first: Pointer
    row_start: Pointer
    parent: Pointer


def share(first: np.ndarray, row_start: np.ndarray, parent: np.ndarray, workers: int) -> list[np.ndarray]:
    """For each thread, all tasks (T, 2) in the order in which it tries them."""
    panels = len(parent)
    if workers == 1:
        return [np.array([[0, panels]])]
    tasks = np.empty((panels, 2), np.int64)
    turns = np.empty(panels, np.int64)
    subtree_work = np.zeros(panels + 1, np.int64)
    count = _cut(panels, _PanelTree(first, row_start, parent), SUBTREES * workers, subtree_work, tasks, turns)
    tasks = tasks[turns[:count].argsort(kind="stable")]
    subtrees = np.count_nonzero(turns[:count] == 0)
    starts = [subtrees * worker // workers for worker in range(workers)]
    return [np.concatenate([tasks[start:subtrees], tasks[:start], tasks[subtrees:]]) for start in starts]


@kernel
def _cut(panels: int, tree: _PanelTree, parts: int, subtree_work: Pointer, tasks: Pointer, turns: Pointer) -> int:
    """List and count the tasks. The turn of subtrees is 0, and that of a chain is all the work up to its top."""
    for p in range(panels):
        subtree_work[p] += _work(tree, p)
        subtree_work[tree.parent[p]] += subtree_work[p]
    grain = subtree_work[panels] // parts
    count = 0
    low = 0  # the first panel of the open task
    task_work = 0
    for p in range(panels):
        task_work += _work(tree, p)
        in_chain = subtree_work[p] > grain
        if in_chain:
            ends = tree.parent[p] > p + 1 or task_work > CHAIN
        else:  # small subtrees that lie side by side go together
            is_top = subtree_work[tree.parent[p]] > grain
            ends = is_top and (subtree_work[p + 1] > grain or 2 * task_work > grain)
        if ends or p == panels - 1:
            tasks[2 * count] = low
            tasks[2 * count + 1] = p + 1
            turns[count] = subtree_work[p] if in_chain else 0
            count += 1
            low = p + 1
            task_work = 0
    return count


@inline
def _work(tree: _PanelTree, p: int) -> int:
    width = tree.first[p + 1] - tree.first[p]
    height = tree.row_start[p + 1] - tree.row_start[p]
    return (width * height + OVERHEAD) * height
