"""NumPy's functions of numbers, in terms of the graph's few operations.

The other forms are in moves.py, reductions.py, algebra.py and tables.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from hatvee.expr.nodes import CONDITIONS, FORMS, Node, as_node, elementwise

F = TypeVar("F", bound=Callable[..., Any])

# What every back end provides, under NumPy's names. There is one more, `rounded_multiply`; see scalars.py.
ELEMENTWISE = CONDITIONS | {
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "floor", "fmod", "sqrt", "power", "where"),
    *("sin", "cos", "arctan2", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh"),
}

_LARGEST_WRITTEN_POWER = 16


def traces(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """Make the function below the form of these NumPy functions."""

    def register(form: F) -> F:
        FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


def traces_newer(name: str) -> Callable[[F], F]:
    """The same for a function that only newer versions of NumPy have."""
    with suppress(AttributeError):
        return traces(attrgetter(name)(np))
    return traces()


def _on_nodes(form: Callable[..., Any]) -> Callable[..., Any]:
    """The form with its arguments as nodes, since any but one of them may be a list or a number."""
    return lambda *args: form(*map(as_node, args))


FORMS.update({getattr(np, op): partial(elementwise, op) for op in ELEMENTWISE - {"where"}})


@traces(np.where)
def where(condition: Any, x: Any, y: Any) -> Node:
    return elementwise("where", condition, x, y)


def flat_root(square: Node) -> Node:
    """The square root, with the derivative at zero taken to be zero."""
    return where(square == 0, 0.0, np.sqrt(where(square == 0, 1.0, square)))


FORMS.update(
    {
        np.greater: lambda a, b: elementwise("less", b, a),
        np.greater_equal: lambda a, b: elementwise("less_equal", b, a),
        np.bitwise_and: FORMS[np.logical_and],  # on conditions; dtypes.py has whole numbers
        np.bitwise_or: FORMS[np.logical_or],
        np.invert: FORMS[np.logical_not],
    }
)

_WRITTEN_OUT: dict[Callable[..., Any], Callable[..., Any]] = {
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.logical_xor: lambda a, b: (a != 0) != (b != 0),
    np.bitwise_xor: lambda a, b: a != b,
    np.fabs: abs,
    np.isnan: lambda x: x != x,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.isinf: lambda x: abs(x) == math.inf,
    np.sign: lambda x: where(x > 0, 1.0, where(x < 0, -1.0, where(x == 0, 0.0, math.nan))),
    np.maximum: lambda a, b: where((a >= b) | (a != a), a, b),
    np.minimum: lambda a, b: where((a <= b) | (a != a), a, b),
    np.ceil: lambda x: -np.floor(-x),
    np.trunc: lambda x: where(x < 0, np.ceil(x), np.floor(x)),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.arctan: lambda x: np.arctan2(x, 1.0),
    np.arcsin: lambda x: np.arctan2(x, np.sqrt((1 - x) * (1 + x))),
    np.arccos: lambda x: np.arctan2(np.sqrt((1 - x) * (1 + x)), x),
    np.sinh: lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
}
FORMS.update({function: _on_nodes(form) for function, form in _WRITTEN_OUT.items()})


@traces(np.hypot)
def hypot(left: Any, right: Any) -> Node:
    """Where the squares might leave the range of float32, the larger side is taken out of the root."""
    a, b = abs(as_node(left)), abs(as_node(right))
    larger, smaller = where(a >= b, a, b), where(a >= b, b, a)
    extreme = (larger > 1e18) | ((larger < 1e-18) & (larger > 0))
    ratio = where(smaller == larger, 1.0, smaller / where(extreme, larger, 1.0))
    return where(extreme, larger * np.sqrt(1 + ratio * ratio), flat_root(a * a + b * b))


@traces(np.divmod)
def _divmod(dividend: Any, divisor: Any) -> tuple[Node, Node]:
    """The rest has the sign of the divisor, and is exact where `fmod` is."""
    a, b = as_node(dividend), as_node(divisor)
    rest = np.fmod(a, b)
    quotient = np.floor((a - rest) / b + 0.5)  # a whole number but for rounding
    other_sign = (rest != 0) & ((rest < 0) != (b < 0))
    return where(b == 0, a / b, quotient - other_sign), where(other_sign, rest + b, rest)


FORMS[np.floor_divide] = lambda a, b: _divmod(a, b)[0]
FORMS[np.remainder] = lambda a, b: _divmod(a, b)[1]


@traces(np.round, np.rint)
def _round(x: Node, decimals: int = 0) -> Node:
    """Halves go to the even neighbour."""
    if decimals > 0:
        return _round(x * 10.0**decimals) / 10.0**decimals
    if decimals < 0:
        return _round(x / 10.0**-decimals) * 10.0**-decimals
    low = np.floor(x)
    is_odd = low != 2 * np.floor(low / 2)
    return low + ((x - low > 0.5) | ((x - low == 0.5) & is_odd))


@traces(np.power)
def power(x: Any, exponent: Any) -> Node:
    """Small whole powers and square roots are written out, which is faster and exact at x = 0."""
    is_number = isinstance(exponent, int | float | np.number)
    if not is_number or abs(exponent) > _LARGEST_WRITTEN_POWER or 2 * exponent % 1:
        return elementwise("power", x, exponent)
    if exponent < 0:
        return 1 / power(x, -exponent)
    factors = [as_node(x)] * int(exponent)
    if exponent % 1:
        factors.append(elementwise("sqrt", x))
    return reduce(Node.__mul__, factors) if factors else np.ones_like(x)


@traces(np.clip)
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    low = a_min if min is None else min
    high = a_max if max is None else max
    x = as_node(x) if low is None else np.maximum(as_node(x), low)
    return x if high is None else np.minimum(x, high)


@traces(np.logaddexp)
def logaddexp(left: Any, right: Any) -> Node:
    a, b = as_node(left), as_node(right)
    larger = where(a >= b, a, b)
    smaller = where(a >= b, b, a)
    return where(np.isinf(larger) & (a == b), larger, larger + np.log1p(np.exp(smaller - larger)))


@traces(np.sinc)
def sinc(x: Any) -> Node:
    """Near zero it is a series, since the derivatives of the quotient cancel there."""
    angle = math.pi * as_node(x)
    is_small = abs(angle) < 0.5
    series = polyval([(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(8))], angle * angle)
    large = where(is_small, 1.0, angle)
    return where(is_small, series, np.sin(large) / large)


@traces(np.polyval)
def polyval(p: Any, x: Any) -> Node:
    x = as_node(x)
    value = np.zeros_like(x)
    for k, coefficient in enumerate(p):
        value = (value * x if k else value) + coefficient
    return value
