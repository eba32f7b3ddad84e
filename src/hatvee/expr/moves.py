"""The NumPy functions that make arrays or only move numbers. NumPy itself moves the numbers' positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hatvee.errors import TraceError
from hatvee.expr.functions import traces, traces_newer
from hatvee.expr.nodes import (
    FORMS,
    Node,
    as_node,
    check_index,
    gather,
    literal,
    positions,
    reshape,
    transpose,
)
from hatvee.expr.shapes import check_size

FORMS.update(
    {
        np.copy: as_node,
        np.array: lambda x: as_node(x),
        np.asarray: lambda x: as_node(x),
        np.shape: lambda x: as_node(x).shape,
        np.ndim: lambda x: as_node(x).ndim,
        np.size: lambda x: as_node(x).size,
        np.ravel: lambda x: reshape(x, (as_node(x).size,)),
        np.atleast_1d: lambda x: reshape(x, as_node(x).shape or (1,)),
        np.atleast_2d: lambda x: reshape(x, (1,) * (2 - as_node(x).ndim) + as_node(x).shape),
    }
)


# New arrays


@traces(np.full_like)
def full_like(x: Node, fill_value: Any, *, shape: int | Sequence[int] | None = None) -> Node:
    return literal(_zeros(x.shape if shape is None else shape)) + fill_value


@traces(np.zeros_like, np.empty_like)
def zeros_like(x: Node, *, shape: int | Sequence[int] | None = None) -> Node:
    return literal(_zeros(x.shape if shape is None else shape))


@traces(np.ones_like)
def ones_like(x: Node, *, shape: int | Sequence[int] | None = None) -> Node:
    return literal(_zeros(x.shape if shape is None else shape) + 1)


def _zeros(shape: int | Sequence[int]) -> np.ndarray:
    zeros = np.broadcast_to(0.0, shape)
    check_size(zeros.shape)
    return zeros


# Moves


def _move_one(function: Callable[..., np.ndarray], x: Any, *args: Any, **options: Any) -> Node:
    x = as_node(x)
    check_index(args)
    return gather([x], function(positions(x), *args, **options))


def _move_many(function: Callable[..., np.ndarray], arrays: Sequence[Any], *args: Any, **options: Any) -> Node:
    parts = [as_node(value) for value in arrays]
    starts = np.cumsum([0, *(part.size for part in parts)])
    check_size((int(starts[-1]),))
    return gather(parts, function(list(map(positions, parts, starts)), *args, **options))


_MOVES = (np.diagonal, np.flip, np.roll, np.squeeze, np.expand_dims, np.moveaxis, np.delete, np.take)
FORMS.update({f: partial(_move_one, f) for f in _MOVES})
FORMS[np.split] = lambda x, *args, **options: [gather([x], i) for i in np.split(positions(x), *args, **options)]
FORMS.update({f: partial(_move_many, f) for f in (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack)})
FORMS[np.append] = lambda a, b, axis=None: _move_many(np.concatenate, [a, b], axis)


@traces(np.repeat)
def repeat(x: Node, repeats: Any, axis: int | None = None) -> Node:
    check_size((round(x.size * np.mean(repeats)),))
    return _move_one(np.repeat, x, repeats, axis)


@traces(np.tile)
def tile(x: Node, reps: Any) -> Node:
    check_size((*np.ravel(reps).tolist(), x.size))
    return _move_one(np.tile, x, reps)


def _move_with_zeros(function: Callable[..., np.ndarray], x: Any, k: int = 0) -> Node:
    x = as_node(x)
    if x.ndim == 1:  # which makes a square
        check_size((x.size + abs(k),) * 2)
    return gather([0.0, x], function(positions(x, 1), k))


FORMS.update({f: partial(_move_with_zeros, f) for f in (np.diag, np.tril, np.triu)})


@traces(np.block)
def block(arrays: Any) -> Node:
    parts: list[Node] = []

    def places(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(places, item))
        parts.append(as_node(item))
        return positions(parts[-1], sum(part.size for part in parts[:-1]))

    return gather(parts, np.block(places(arrays)))


@traces(np.broadcast_to)
def broadcast_to(x: Any, shape: int | Sequence[int]) -> Node:
    x = as_node(x)
    if x.shape == shape:
        return x
    shape = np.broadcast_to(np.broadcast_to(0, x.shape), shape).shape
    return Node("broadcast", (reshape(x, (1,) * (len(shape) - x.ndim) + x.shape),), (len(shape),), shape)


@traces(np.broadcast_arrays)
def broadcast_arrays(*values: Any) -> list[Node]:
    arrays = [as_node(value) for value in values]
    return [broadcast_to(x, np.broadcast_shapes(*(x.shape for x in arrays))) for x in arrays]


@traces(np.reshape)
def _reshape(x: Node, shape: Any) -> Node:
    return reshape(x, np.broadcast_to(0, x.shape).reshape(shape).shape)


@traces(np.transpose)
def _transpose(x: Node, axes: Sequence[int] | None = None) -> Node:
    if axes is None:
        _refuse_vector(x)
        return transpose(x, range(x.ndim)[::-1])
    np.transpose(np.empty(x.shape, []), axes)  # NumPy checks the axes
    return transpose(x, [axis % x.ndim for axis in axes])


@traces(np.swapaxes)
def swapaxes(x: Node, axis1: int, axis2: int) -> Node:
    _refuse_vector(x)
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(x, order)


traces_newer("matrix_transpose")(lambda x: x.mT)


def _refuse_vector(x: Node) -> None:
    if x.ndim == 1:
        raise TraceError(
            f".T on a traced vector of shape {x.shape} does nothing; if the argument is a matrix, "
            "annotate its parameter hv.Matrix, and otherwise leave .T out"
        )
