"""Running products of any associative operation, with no loop over the items.

The items are multiplied in blocks, the blocks' totals are scanned in the same way, and each block then starts from
the product of all before it. That is two products an item, all vectorised, and rounding grows as log n, not as n.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate

import numpy as np

from hatvee.expr import Shape
from hatvee.groups.manifold import Array
from hatvee.runtime import Formula, as_array, namespace

NUMBERS = 128  # in a block: longer ones make fewer levels, and take longer to compile
_FEW = 512  # items, for which a kept index pads faster than joining does


class Scan:
    """The scan of `combine(a, b)`, which is written for two vectors of length `size`. One kernel serves any length."""

    def __init__(self, combine: Callable[[Array, Array], Array], size: int):
        def running(start: Array, items: Array) -> Array:
            return np.stack(list(accumulate(items, combine, initial=start)))

        self._length = length = max(NUMBERS // size, 4)
        self._running = Formula(running, (size,), (length - 1, size), name="scan")

    def __call__(self, start: Array, items: Array) -> Array:
        """start, start·a₁, start·a₁·a₂, ...: shape `(*batch, n + 1, size)`, for items `(*batch, n, size)`."""
        count, length, running = items.shape[-2], self._length, self._running.call
        if not count:
            return as_array(start, "scan")[..., None, :]
        if count < length:
            return running(start, _padded(items, length - 1))[..., : count + 1, :]
        if count < 2 * length - 1:  # too few blocks to gain by their totals
            items = _padded(items, 2, length - 1)
            head = running(start, items[..., 0, :, :])
            rest = running(head[..., -1, :], items[..., 1, :, :])[..., 1 : count + 2 - length, :]
            return namespace(head).concatenate([head, rest], -2)
        items = _padded(items, count // length + 1, length)
        totals = running(items[..., :-1, 0, :], items[..., :-1, 1:, :])[..., -1, :]
        products = running(self(start, totals), items[..., :-1, :])
        shape = products.shape
        return products.reshape((*shape[:-3], shape[-3] * length, shape[-1]))[..., : count + 1, :]


def _padded(items: Array, *shape: int) -> Array:
    """The items in blocks of this shape, filled up with the first ones again. Their products will be dropped."""
    count = items.shape[-2]
    if count <= _FEW:
        index = _wrapped(count, shape)
        return items.take(index, -2) if type(items) is np.ndarray else items[..., index, :]
    whole = namespace(items).concatenate([items, items[..., : math.prod(shape) - count, :]], -2)
    return whole.reshape((*items.shape[:-2], *shape, items.shape[-1]))


@lru_cache(maxsize=256)
def _wrapped(count: int, shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape) % count
