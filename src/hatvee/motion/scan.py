"""Running products of any associative operation, with no loop over the items.

The items are multiplied in blocks, the blocks' totals are scanned in the same way, and each block then starts from
the product of all before it. That is two products an item, all vectorised, and rounding grows as log n, not as n.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.tracing import Formula, as_array, namespace

NUMBERS = 128  # in a block: longer ones make fewer levels, and take longer to compile


class Scan:
    """The scan of `combine(a, b)`, which is written for two vectors of length `size`. One kernel serves any length."""

    def __init__(self, combine: Callable[[Array, Array], Array], size: int):
        def running(start: Array, items: Array) -> Array:
            return np.stack(list(accumulate(items, combine, initial=start)))

        self._length = length = max(NUMBERS // size, 4)
        self._running = Formula(running, (size,), (length - 1, size), name="scan")
        self._padded = {count: np.arange(length - 1) % count for count in range(1, length)}

    def __call__(self, start: Array, items: Array) -> Array:
        """start, start·a₁, start·a₁·a₂, ...: shape `(*batch, n + 1, size)`, for items `(*batch, n, size)`.

        The last block is filled up with the first items again, and their products are dropped.
        """
        count, length = items.shape[-2], self._length
        if not count:
            return as_array(start, "scan")[..., None, :]
        if count < length:
            index = self._padded[count]
            block = items.take(index, -2) if type(items) is np.ndarray else items[..., index, :]
            return self._running.call(start, block)[..., : count + 1, :]
        if count < 2 * length - 1:  # too few blocks to gain by their totals
            head = self._running.call(start, items[..., : length - 1, :])
            rest = self(head[..., -1, :], items[..., length - 1 :, :])
            return namespace(head).concatenate([head[..., :-1, :], rest], -2)
        *batch, _, size = items.shape
        blocks = count // length + 1
        padding = items[..., : blocks * length - count, :]
        items = namespace(items).concatenate([items, padding], -2).reshape((*batch, blocks, length, size))
        starts = self(start, self._running.call(items[..., :-1, 0, :], items[..., :-1, 1:, :])[..., -1, :])
        products = self._running.call(starts, items[..., :-1, :])
        return products.reshape((*batch, blocks * length, size))[..., : count + 1, :]
