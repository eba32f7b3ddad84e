"""The one pool of worker threads, for native code that has released the GIL."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from hatvee.errors import InputError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")

_in_task = ContextVar("in_task", default=False)


def count(most: int = sys.maxsize) -> int:
    """How many threads to use, up to `most`: `HATVEE_THREADS`, or else the CPUs that this process may run on.

    Within a task of `run` it is 1. The others are busy, and work that was queued for them would hold its arrays.
    """
    return 1 if most <= 1 or _in_task.get() else min(most, _allowed())


def _allowed() -> int:
    setting = os.environ.get("HATVEE_THREADS")
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise InputError(f"HATVEE_THREADS is {setting!r}; it must be a whole number from 1")
    return int(setting)


def run(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run the tasks side by side and return their results. After an error or Ctrl-C it waits for those that run.

    The caller runs the first task, and any other that no worker has begun, so a task must not wait for one
    that may not have started. A second Ctrl-C ends the waiting, so a task must hold the arrays that it writes to.
    """
    if count(most=len(tasks)) == 1:
        return [task() for task in tasks]
    tasks = [_marked(task) for task in tasks]
    futures = []
    try:
        for task in tasks[1:]:
            futures.append(_pool().submit(task))
        results = [task() for task in tasks[:1]]
        for task, future in zip(tasks[1:], futures, strict=True):
            results.append(task() if future.cancel() else future.result())
        return results
    finally:
        for future in futures:
            if not future.cancel():
                future.exception()  # waits for it


def _marked(task: Callable[[], T]) -> Callable[[], T]:
    """The task in a copy of the caller's context, in which `count` knows that it is one."""
    context = copy_context()
    context.run(_in_task.set, True)
    return lambda: context.run(task)


def each(work: Callable[[T], object], items: Iterable[T], most: int = sys.maxsize) -> None:
    """Do the work on every item. Each thread takes the next that is left. After an error or Ctrl-C none is begun."""
    left = deque(items)
    workers = count(most=min(len(left), most))
    if workers == 1:
        for item in left:
            work(item)
        return

    def take_turns() -> None:
        try:
            while True:
                try:
                    item = left.popleft()
                except IndexError:
                    return
                work(item)
        finally:
            left.clear()

    run([take_turns] * workers)


def in_order(tasks: Iterable[Callable[[], T]], most: int) -> Iterator[T]:
    """The tasks' results. Threads share so many tasks at a time, so that few results are held at once."""
    remaining = iter(tasks)
    while batch := list(islice(remaining, most if count() > 1 else 1)):
        results: dict[int, T] = {}
        each(partial(_keep, results), enumerate(batch))
        yield from (results[k] for k in range(len(batch)))


def _keep(results: dict[int, T], numbered: tuple[int, Callable[[], T]]) -> None:
    number, task = numbered
    results[number] = task()


@cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(count() - 1, 1), thread_name_prefix="hatvee")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads
