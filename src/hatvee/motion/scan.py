"""Running products of any associative operation, with no loop over the items.

The items are multiplied in blocks, the blocks' totals are scanned in the same way, and each block then starts from
the product of all before it. That is two products an item, all vectorised, and rounding grows as log n, not as n.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.runtime import Formula, as_array

NUMBERS = 128  # in a block: longer ones make fewer levels, and take longer to compile


class Scan:
    """The scan of `combine(a, b)`, which is written for two vectors of length `size`. One kernel serves any length."""

    def __init__(self, combine: Callable[[Array, Array], Array], size: int):
        def running(start: Array, items: Array) -> Array:
            return np.stack(list(accumulate(items, combine, initial=start)))

        self._length = max(NUMBERS // size, 4)  # of a block, in items
        self._running = Formula(running, (size,), (self._length - 1, size), name="scan")

    def __call__(self, start: Array, items: Array) -> Array:
        """start, start·a₁, start·a₁·a₂, ...: shape `(*batch, n + 1, size)`, for items `(*batch, n, size)`."""
        *batch, count, size = items.shape
        length = self._length
        running = self._running.call
        if not count:
            return as_array(start, "scan")[..., None, :]
        if count < length:
            return running(start, _padded(items, length - 1))[..., : count + 1, :]

        block_count = count // length + 1
        blocks = _padded(items, block_count * length).reshape((*batch, block_count, length, size))
        totals = running(blocks[..., :-1, 0, :], blocks[..., :-1, 1:, :])[..., -1, :]
        products = running(self(start, totals), blocks[..., :-1, :])
        return products.reshape((*products.shape[:-3], block_count * length, size))[..., : count + 1, :]


def _padded(items: Array, length: int) -> Array:
    """The items, filled up to this length with the first ones again. The products of those will be dropped."""
    index = np.arange(length) % items.shape[-2]
    return items.take(index, -2) if type(items) is np.ndarray else items[..., index, :]
