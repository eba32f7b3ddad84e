"""The NumPy functions that work along axes."""

from __future__ import annotations

import math
from functools import partial, reduce
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from hatvee.expr.functions import flat_root, traces
from hatvee.expr.nodes import FORMS, Node, gather, literal, positions, reshape, total

Axis: TypeAlias = int | tuple[int, ...] | None


def _axes(x: Node, axis: Axis) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    np.empty((1,) * x.ndim, bool).any(axis)  # NumPy checks the axes
    return tuple(int(each) % x.ndim for each in np.ravel(axis) if x.ndim)


def _kept(result: Node, x: Node, axis: Axis, keepdims: bool) -> Node:
    if not keepdims:
        return result
    return reshape(result, tuple(1 if i in _axes(x, axis) else length for i, length in enumerate(x.shape)))


@traces(np.sum)
def _sum(x: Node, axis: Axis = None, *, keepdims: bool = False) -> Node:
    return _kept(total(x, _axes(x, axis)), x, axis, keepdims)


@traces(np.mean)
def mean(x: Node, axis: Axis = None, *, keepdims: bool = False) -> Node:
    return _sum(x, axis, keepdims=keepdims) / math.prod(x.shape[i] for i in _axes(x, axis))


@traces(np.var)
def var(x: Node, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    count = math.prod(x.shape[i] for i in _axes(x, axis))
    deviation = x - mean(x, axis, keepdims=True)
    return _sum(deviation * deviation, axis, keepdims=keepdims) / max(count - ddof, 0)


@traces(np.std)
def std(x: Node, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    return flat_root(var(x, axis, ddof=ddof, keepdims=keepdims))


_IN_TURN = 16  # items along an axis; more are first taken in pairs, so that the graph stays short


def _fold(function: np.ufunc, x: Node, axis: Axis = None, *, keepdims: bool = False) -> Node:
    axes = _axes(x, axis)
    index = np.moveaxis(positions(x), axes, range(len(axes)))
    if not index.size:
        return literal(function.reduce(np.zeros(x.shape), axes, keepdims=keepdims))
    parts: Any = gather([x], index.reshape(-1, *index.shape[len(axes) :]))
    while len(parts) > _IN_TURN:
        pairs = function(parts[:-1:2], parts[1::2])
        parts = np.concatenate([pairs, parts[2 * len(pairs) :]])
    return _kept(reduce(function, parts), x, axis, keepdims)


FORMS[np.prod] = partial(_fold, np.multiply)
traces(np.max, np.amax)(partial(_fold, np.maximum))
traces(np.min, np.amin)(partial(_fold, np.minimum))
FORMS[np.any] = lambda x, axis=None, *, keepdims=False: _sum(x != 0, axis, keepdims=keepdims) > 0
FORMS[np.all] = lambda x, axis=None, *, keepdims=False: _sum(x == 0, axis, keepdims=keepdims) == 0


@traces(np.diff)
def diff(x: Node, *, axis: int = -1) -> Node:
    return np.delete(x, 0, axis) - np.delete(x, -1, axis)


@traces(np.cumsum)
def cumsum(x: Any, axis: int | None = None) -> Any:
    parts = np.ravel(x) if axis is None else np.moveaxis(x, axis, 0)
    if len(parts) <= _IN_TURN:
        return np.stack(list(accumulate(parts)), axis or 0)
    # The sums that end at odd places come from pairs, and each of the others adds one item to one of them.
    odd = cumsum(parts[:-1:2] + parts[1::2], 0)
    even = np.concatenate([parts[:1], odd[: (len(parts) - 1) // 2] + parts[2::2]])
    places = np.arange(len(parts))
    return np.moveaxis(np.concatenate([even, odd])[places // 2 + places % 2 * len(even)], 0, axis or 0)
