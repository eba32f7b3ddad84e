"""Running products of any associative operation, with no sequential loop.

The items are multiplied in blocks, the blocks' totals are scanned in the same way, and each block then starts from
the product of all before it. That is two products an item, all vectorised, and rounding grows as log n, not as n.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import accumulate

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.tracing import Formula, as_array, namespace

NUMBERS = 64  # in a block: longer ones make fewer levels, and take longer to compile


class Scan:
    """The scan of `combine(a, b)`, which is written for two vectors of length `size`."""

    def __init__(self, combine: Callable[[Array, Array], Array], size: int):
        def running(start: Array, items: Array) -> Array:
            return np.stack(list(accumulate(items, combine, initial=start)))

        self._length = length = max(NUMBERS // size, 4)
        self._total = Formula(lambda items: reduce(combine, items), (length, size), name="scan")
        self._running = [Formula(running, (size,), (count, size), name="scan") for count in range(length)]

    def __call__(self, start: Array, items: Array) -> Array:
        """start, start·a₁, start·a₁·a₂, ...: shape `(*batch, n + 1, size)`, for items `(*batch, n, size)`."""
        count, length = items.shape[-2], self._length
        if count < length:
            return self._running[count].call(start, items) if count else as_array(start, "scan")[..., None, :]
        *batch, _, size = items.shape
        blocks = count // length + 1
        padding = items[..., : blocks * length - count, :]  # never read out
        items = namespace(items).concatenate([items, padding], -2).reshape((*batch, blocks, length, size))
        starts = self(start, self._total.call(items[..., :-1, :, :]))
        products = self._running[-1].call(starts, items[..., :-1, :])
        return products.reshape((*batch, blocks * length, size))[..., : count + 1, :]
