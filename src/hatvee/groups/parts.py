"""Attributes that are a run of an element's `params`. They copy nothing from a batch, and are read-only."""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.groups.manifold import Array, Manifold


def element_at(start: int, kind: type[Manifold]) -> Any:
    """The property for the elements of `kind` whose numbers lie in `params` from `start` on."""
    packed, index = _place(start, kind.param_size)

    def get(whole: Manifold) -> Manifold:
        data = whole._data
        part = object.__new__(kind)
        part._data = data[packed] if type(data) is bytes else data[index]
        return part

    return property(get, doc=f"A part of each element, in {kind.__name__}.")


def vector_at(start: int, size: int) -> Any:
    """The property for the vectors that lie in `params` from `start` on."""
    packed, index = _place(start, size)

    def get(whole: Manifold) -> Array:
        data = whole._data
        return np.frombuffer(data[packed]) if type(data) is bytes else whole.params[index]

    return property(get, doc=f"A part of each element, read-only, of shape `(*batch, {size})`.")


def _place(start: int, size: int) -> tuple[slice, Any]:
    """The index into one element's bytes, and into an array."""
    return np.s_[8 * start : 8 * (start + size)], np.s_[..., start : start + size]
