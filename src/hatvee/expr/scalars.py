"""Numbers as a straight line of operations, with constants folded and parts shared.

The operations are NumPy's ufuncs, `where`, and `rounded_multiply`. A back end may fuse a `multiply` with the sum that
follows it, and its product with 0 is 0. A `rounded_multiply` is exactly NumPy's, so that `a*a - b*b` is 0 for a = b.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

_MOST_TESTS = 1_500  # in a sum of conditions that becomes logic


class Scalar:
    """One number: `op` on `args`, each a Scalar or a constant. An input has no args, and a `place`."""

    __slots__ = ("args", "op", "place", "shared")

    def __init__(self, op: str, args: tuple[Any, ...], shared: dict[Any, Scalar], place: tuple[int, int] = (0, 0)):
        self.op = op
        self.args = args
        self.shared = shared  # all the Scalars of this line, by operation and arguments
        self.place = place

    def __add__(self, other: Any) -> Any:
        return operate("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return operate("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__


class Line(NamedTuple):
    """An unrolled graph. An input's `place` is its argument's number and its position in that argument."""

    outputs: list[list[Scalar | float]]  # each flattened
    operations: list[Scalar]  # in an order in which they can run


def numpy_name(op: str) -> str:
    """The name of the function that does this operation on whole arrays."""
    return "multiply" if op == "rounded_multiply" else op


def operate(op: str, *args: Any) -> Any:
    """The Scalar for an operation, or its value if every argument is a constant."""
    for arg in args:
        if type(arg) is Scalar:
            break
    else:
        return getattr(np, numpy_name(op))(*args).item()
    simpler = _SIMPLER[op](*args) if op in _SIMPLER else None
    if simpler is not None:
        return simpler
    key = (op, frozenset(args)) if op in ("add", "multiply", "rounded_multiply") else (op, args)
    found = arg.shared.get(key)
    if found is None:
        found = arg.shared[key] = Scalar(op, args, arg.shared)
    return found


# Each rule gives a simpler form, or None. Signs move outwards, so that more products are shared.


def _negated(a: Any) -> Any:
    return a.args[0] if type(a) is Scalar and a.op == "negative" else None


def _add(a: Any, b: Any) -> Any:
    for x, y in ((a, b), (b, a)):
        if y == 0:
            return x
        if _negated(y):
            return operate("subtract", x, _negated(y))
    return None


def _subtract(a: Any, b: Any) -> Any:
    if b == 0:
        return a
    if a == 0:
        return operate("negative", b)
    if _negated(b):
        return operate("add", a, _negated(b))
    return operate("negative", operate("add", _negated(a), b)) if _negated(a) else None


def _multiply(op: str, a: Any, b: Any) -> Any:
    for x, y in ((a, b), (b, a)):
        if y == 0 and op == "multiply":
            return 0.0
        if y == 1:
            return x
        if y == -1:
            return operate("negative", x)
        if _negated(y):
            return operate("negative", operate(op, x, _negated(y)))
    return None


def _divide(a: Any, b: Any) -> Any:
    if type(b) is not Scalar and abs(np.frexp(b)[0]) == 0.5:  # a power of two has an exact reciprocal
        return operate("multiply", a, 1 / b)
    return None


def _where(test: Any, a: Any, b: Any) -> Any:
    if type(test) is not Scalar:
        return a if test else b
    if a == b:
        return a
    return operate("where", test.args[0], b, a) if test.op == "logical_not" else None


def _not(a: Any) -> Any:
    return a.args[0] if a.op == "logical_not" else None


def _nonzero(a: Any, b: Any) -> Any:
    """a ≠ 0, for a condition that is stored as 0 or 1, or for a sum of such, as `np.any` and `np.all` make."""
    if b != 0:
        return None
    tests: list[Scalar] = []
    waiting = [a]
    while waiting:
        term = waiting.pop()
        if type(term) is not Scalar or len(tests) > _MOST_TESTS:
            return None
        if term.op == "add":
            waiting += term.args
        elif term.op == "where" and term.args[1:] in ((1, 0), (0, 1)):
            tests.append(term.args[0] if term.args[1] else operate("logical_not", term.args[0]))
        else:
            return None
    return reduce(partial(operate, "logical_or"), tests)


def _zero(a: Any, b: Any) -> Any:
    test = _nonzero(a, b)
    return test and operate("logical_not", test)


def _logic(neutral: bool, a: Any, b: Any) -> Any:
    for x, y in ((a, b), (b, a)):
        if type(y) is not Scalar:
            return x if y == neutral else y
    return None


_SIMPLER: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": partial(_multiply, "multiply"),
    "rounded_multiply": partial(_multiply, "rounded_multiply"),
    "divide": _divide,
    "negative": _negated,
    "where": _where,
    "equal": _zero,
    "not_equal": _nonzero,
    "less": lambda a, b: _nonzero(b, a),
    "logical_not": _not,
    "logical_and": partial(_logic, True),
    "logical_or": partial(_logic, False),
}
