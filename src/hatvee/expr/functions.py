"""The NumPy functions that work on traced arrays, in terms of the graph's few operations. See also algebra.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hatvee.expr.traced import (
    CONDITIONS,
    FUNCTIONS,
    Traced,
    check_size,
    constant,
    elementwise,
    gather,
    number,
    positions,
    reshape,
    total,
    transpose,
)

F = TypeVar("F", bound=Callable[..., Any])

# What every back end provides, under NumPy's names.
ELEMENTWISE = CONDITIONS | {
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "floor", "sqrt", "power", "where"),
    *("sin", "cos", "arctan2", "exp", "expm1", "log", "log1p", "tanh"),
}


def traces(*functions: Any) -> Callable[[F], F]:
    """Make the function below the traced form of these NumPy functions."""

    def register(form: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, form))
        return form

    return register


FUNCTIONS.update({getattr(np, op): partial(elementwise, op) for op in ELEMENTWISE - {"where"}})


@traces(np.where)
def where(condition: Any, x: Any, y: Any) -> Traced:
    return elementwise("where", condition, x, y)


FUNCTIONS.update(
    {
        np.positive: number,
        np.copy: number,
        np.greater: lambda a, b: elementwise("less", b, a),
        np.greater_equal: lambda a, b: elementwise("less_equal", b, a),
        np.bitwise_and: FUNCTIONS[np.logical_and],
        np.bitwise_or: FUNCTIONS[np.logical_or],
        np.logical_xor: lambda a, b: (number(a) != 0) != (number(b) != 0),
        np.fabs: abs,
        np.isnan: lambda x: x != x,
        np.isfinite: lambda x: abs(x) < math.inf,
        np.sign: lambda x: where(x > 0, 1.0, where(x < 0, -1.0, where(x == 0, 0.0, math.nan))),
        np.maximum: lambda a, b: where((a >= b) | (a != a), a, b),
        np.minimum: lambda a, b: where((a <= b) | (a != a), a, b),
        np.ceil: lambda x: -np.floor(-x),
        np.square: lambda x: x * x,
        np.reciprocal: lambda x: 1 / x,
        np.log2: lambda x: np.log(x) / math.log(2),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.hypot: lambda a, b: np.linalg.norm(np.stack(np.broadcast_arrays(a, b), axis=-1), axis=-1),
        np.tan: lambda x: np.sin(x) / np.cos(x),
        np.arctan: lambda x: np.arctan2(x, 1.0),
        np.arcsin: lambda x: np.arctan2(x, np.sqrt((1 - x) * (1 + x))),
        np.arccos: lambda x: np.arctan2(np.sqrt((1 - x) * (1 + x)), x),
        np.sinh: lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
        np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x: x.size,
        np.full_like: lambda x, fill_value: constant(np.zeros(x.shape)) + fill_value,
        np.zeros_like: lambda x: constant(np.zeros(x.shape)),
        np.ones_like: lambda x: constant(np.ones(x.shape)),
        np.atleast_1d: lambda x: reshape(x, x.shape or (1,)),
        np.matrix_transpose: lambda x: x.mT,
        np.ravel: lambda x: reshape(x, (x.size,)),
    }
)
traces(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
traces(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))


@traces(np.divmod)
def _divmod(a: Any, b: Any) -> tuple[Traced, Traced]:
    quotient = np.floor(elementwise("divide", a, b))
    rest = a - quotient * b
    over = rest * b < 0  # the division was rounded up to a whole number
    return quotient - over, where(over, rest + b, rest)


FUNCTIONS[np.floor_divide] = lambda a, b: _divmod(a, b)[0]
FUNCTIONS[np.remainder] = lambda a, b: _divmod(a, b)[1]


@traces(np.round, np.rint)
def _round(x: Traced) -> Traced:
    """Halves go to the even neighbour."""
    low = np.floor(x)
    return low + ((x - low > 0.5) | ((x - low == 0.5) & (low != 2 * np.floor(low / 2))))


@traces(np.power)
def power(x: Any, exponent: Any) -> Any:
    """Small whole powers and square roots are written out, which is faster and exact at x = 0."""
    plain = isinstance(exponent, int | float | np.number)
    if not plain or abs(exponent) > 16 or 2 * exponent % 1:
        return elementwise("power", x, exponent)
    if exponent < 0:
        return 1 / power(x, -exponent)
    factors = [number(x)] * int(exponent) + ([np.sqrt(x)] if exponent % 1 else [])
    return reduce(Traced.__mul__, factors) if factors else np.ones_like(x)


@traces(np.clip)
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Traced:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = number(x) if low is None else np.maximum(number(x), low)
    return x if high is None else np.minimum(x, high)


# Functions that only move numbers: NumPy does the same to their positions.


def _move_one(function: Any, x: Any, *args: Any, **options: Any) -> Traced:
    x = number(x)
    return gather([x], function(positions(x), *args, **options))


def _move_many(function: Any, arrays: Sequence[Any], *args: Any, **options: Any) -> Traced:
    parts = [number(value) for value in arrays]
    starts = np.cumsum([0, *(part.size for part in parts)])
    check_size((int(starts[-1]),))
    return gather(parts, function(list(map(positions, parts, starts)), *args, **options))


_MOVES = (np.diagonal, np.flip, np.roll, np.squeeze, np.expand_dims, np.moveaxis, np.delete)
FUNCTIONS.update({f: partial(_move_one, f) for f in _MOVES})
FUNCTIONS[np.split] = lambda x, *args, **options: [gather([x], i) for i in np.split(positions(x), *args, **options)]
FUNCTIONS.update({f: partial(_move_many, f) for f in (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack)})
FUNCTIONS[np.append] = lambda a, b, axis=None: _move_many(np.concatenate, [a, b], axis)


@traces(np.repeat)
def repeat(x: Traced, repeats: Any, axis: int | None = None) -> Traced:
    check_size((round(x.size * np.mean(repeats)),))
    return _move_one(np.repeat, x, repeats, axis)


@traces(np.tile)
def tile(x: Traced, reps: Any) -> Traced:
    check_size((*np.ravel(reps).tolist(), x.size))
    return _move_one(np.tile, x, reps)


def _move_with_zeros(function: Any, x: Any, k: int = 0) -> Traced:
    x = number(x)
    if x.ndim == 1:  # which makes a square
        check_size((x.size + abs(k),) * 2)
    return gather([0.0, x], function(positions(x, 1), k))


FUNCTIONS.update({f: partial(_move_with_zeros, f) for f in (np.diag, np.tril, np.triu)})


@traces(np.block)
def block(arrays: Any) -> Traced:
    parts: list[Traced] = []

    def places(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(places, item))
        parts.append(number(item))
        return positions(parts[-1], sum(part.size for part in parts[:-1]))

    return gather(parts, np.block(places(arrays)))


@traces(np.broadcast_to)
def broadcast_to(x: Any, shape: int | Sequence[int]) -> Traced:
    x = number(x)
    if x.shape == shape:
        return x
    shape = np.broadcast_to(np.broadcast_to(0, x.shape), shape).shape
    return Traced("broadcast", (reshape(x, (1,) * (len(shape) - x.ndim) + x.shape),), (len(shape),), shape)


@traces(np.broadcast_arrays)
def broadcast_arrays(*values: Any) -> list[Traced]:
    arrays = [number(value) for value in values]
    return [broadcast_to(x, np.broadcast_shapes(*(x.shape for x in arrays))) for x in arrays]


@traces(np.reshape)
def _reshape(x: Traced, shape: Any) -> Traced:
    return reshape(x, np.broadcast_to(0, x.shape).reshape(shape).shape)


@traces(np.transpose)
def _transpose(x: Traced, axes: Sequence[int] | None = None) -> Traced:
    return x.T if axes is None else transpose(x, normalize_axis_tuple(axes, x.ndim))


@traces(np.swapaxes)
def swapaxes(x: Traced, axis1: int, axis2: int) -> Traced:
    if x.ndim < 2:
        return x.T
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(x, order)


# Along axes


def _axes(x: Traced, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _kept(result: Traced, x: Traced, axis: Any, keepdims: bool) -> Traced:
    if not keepdims:
        return result
    return reshape(result, tuple(1 if i in _axes(x, axis) else length for i, length in enumerate(x.shape)))


@traces(np.sum)
def _sum(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _kept(total(x, _axes(x, axis)), x, axis, keepdims)


@traces(np.mean)
def mean(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _sum(x, axis, keepdims=keepdims) / math.prod(x.shape[i] for i in _axes(x, axis))


_IN_TURN = 16  # items along an axis; more are first taken in pairs, so that the graph stays short


def _fold(function: np.ufunc, x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(x, axis)
    index = np.moveaxis(positions(x), axes, range(len(axes)))
    if not index.size:
        return constant(function.reduce(np.zeros(x.shape), axes, keepdims=keepdims))
    parts: Any = gather([x], index.reshape(-1, *index.shape[len(axes) :]))
    while len(parts) > _IN_TURN:
        pairs = function(parts[:-1:2], parts[1::2])
        parts = np.concatenate([pairs, parts[2 * len(pairs) :]])
    return _kept(reduce(function, parts), x, axis, keepdims)


FUNCTIONS[np.prod] = partial(_fold, np.multiply)
traces(np.max, np.amax)(partial(_fold, np.maximum))
traces(np.min, np.amin)(partial(_fold, np.minimum))
FUNCTIONS[np.any] = lambda x, axis=None, *, keepdims=False: _sum(x != 0, axis, keepdims=keepdims) > 0
FUNCTIONS[np.all] = lambda x, axis=None, *, keepdims=False: _sum(x == 0, axis, keepdims=keepdims) == 0


@traces(np.diff)
def diff(x: Traced, *, axis: int = -1) -> Traced:
    return _move_one(np.delete, x, 0, axis) - _move_one(np.delete, x, -1, axis)


@traces(np.cumsum)
def cumsum(x: Any, axis: int | None = None) -> Any:
    parts = np.ravel(x) if axis is None else np.moveaxis(x, axis, 0)
    if len(parts) <= _IN_TURN:
        return np.stack(list(accumulate(parts)), axis or 0)
    odd = cumsum(parts[:-1:2] + parts[1::2], 0)
    even = np.concatenate([parts[:1], odd[: (len(parts) - 1) // 2] + parts[2::2]])
    places = np.arange(len(parts))
    return np.moveaxis(np.concatenate([even, odd])[places // 2 + places % 2 * len(even)], 0, axis or 0)
