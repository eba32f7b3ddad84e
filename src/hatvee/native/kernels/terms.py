"""What an expression in a kernel stands for while it is translated, and Python's arithmetic on it.

A *term* is a Python number if it is known while compiling, and an `ir.Value` if it is not. A tuple is a Python tuple of
terms, so it costs nothing at run time. Numbers are conditions, 64-bit integers or doubles.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from hatvee.native import ir

Term: TypeAlias = Any  # also a module, a function or a class that a kernel names

NUMBERS = [ir.BOOL, ir.INT, ir.DOUBLE]  # each converts to those after it


def number_type(term: Term) -> str | None:
    """One of `NUMBERS`, or None if the term is no number."""
    if isinstance(term, ir.Value):
        return term.type if term.type in NUMBERS else None
    return {bool: ir.BOOL, int: ir.INT, float: ir.DOUBLE}.get(type(term))


def rebuild(kind: type, members: Sequence[Term]) -> Term:
    """A tuple or a named tuple of this class."""
    return tuple(members) if kind is tuple else kind(*members)


def truth(code: ir.Function, term: Term) -> bool | ir.Value:
    return apply(code, bool, term)


def apply(code: ir.Function, function: Callable[..., Any], *operands: Term) -> Term:
    """One of the `FUNCTIONS` on numbers. If all are known, Python works it out."""
    types = [number_type(operand) for operand in operands]
    if None in types:
        raise TypeError(f"{function.__name__} takes numbers, and got {', '.join(map(describe, operands))}")
    if not any(isinstance(operand, ir.Value) for operand in operands):
        return function(*operands)
    narrowest, write = FUNCTIONS[function]
    common = max([narrowest, *filter(None, types)], key=NUMBERS.index)
    values = [code.convert(operand, common) for operand in operands]
    if function is operator.pow and type(operands[1]) is int and operands[1] > 0:
        return reduce(operator.mul, [values[0]] * operands[1])
    if function in _INTEGERS_ONLY and common == ir.DOUBLE:
        raise TypeError(f"{function.__name__} takes only integers in a kernel")
    return write(*values)


def describe(term: Term) -> str:
    """For an error's message."""
    if isinstance(term, ir.Address):
        return "a pointer"
    return "a number" if isinstance(term, ir.Value) else repr(term)


def _floor_divide(a: ir.Value, b: ir.Value) -> ir.Value:
    """The processor rounds towards zero, and Python down."""
    quotient = a.code.binary("sdiv", a, b)
    rounded_up = (quotient * b).differs(a) & ((a ^ b) < 0)
    return quotient - a.code.convert(rounded_up, ir.INT)


def _power(base: ir.Value, exponent: ir.Value) -> ir.Value:
    if base.type != ir.DOUBLE:
        raise TypeError("the exponent of an integer must be a positive constant in a kernel")
    return base.code.intrinsic("pow", base, exponent)


def _extreme(beats: Callable[[ir.Value, ir.Value], ir.Value], *values: ir.Value) -> ir.Value:
    """Like Python's `min` and `max`, it keeps the first value unless a later one beats it."""
    return reduce(lambda best, value: best.code.select(beats(value, best), value, best), values)


def _rounded(direction: str, x: ir.Value) -> ir.Value:
    return x.code.convert(x.code.intrinsic(direction, x), ir.INT)


def _intrinsic(name: str, x: ir.Value) -> ir.Value:
    return x.code.intrinsic(name, x)


# For each function: the narrowest type that its operands are converted to, and how it is written.
FUNCTIONS: dict[Callable[..., Any], tuple[str, Callable[..., ir.Value]]] = {
    operator.add: (ir.INT, operator.add),
    operator.sub: (ir.INT, operator.sub),
    operator.mul: (ir.INT, operator.mul),
    operator.truediv: (ir.DOUBLE, operator.truediv),
    operator.floordiv: (ir.INT, _floor_divide),
    operator.mod: (ir.INT, lambda a, b: a - b * _floor_divide(a, b)),
    operator.pow: (ir.INT, _power),
    operator.neg: (ir.INT, operator.neg),
    operator.invert: (ir.INT, operator.invert),
    operator.lshift: (ir.INT, operator.lshift),
    operator.rshift: (ir.INT, operator.rshift),
    operator.and_: (ir.BOOL, operator.and_),
    operator.or_: (ir.BOOL, operator.or_),
    operator.xor: (ir.BOOL, operator.xor),
    operator.not_: (ir.BOOL, lambda x: x.equals(0)),
    operator.lt: (ir.INT, operator.lt),
    operator.le: (ir.INT, operator.le),
    operator.gt: (ir.INT, operator.gt),
    operator.ge: (ir.INT, operator.ge),
    operator.eq: (ir.BOOL, ir.Value.equals),
    operator.ne: (ir.BOOL, ir.Value.differs),
    bool: (ir.BOOL, lambda x: x.code.convert(x, ir.BOOL)),
    int: (ir.INT, lambda x: x.code.convert(x, ir.INT)),
    float: (ir.DOUBLE, lambda x: x),
    abs: (ir.INT, abs),
    min: (ir.INT, partial(_extreme, operator.lt)),
    max: (ir.INT, partial(_extreme, operator.gt)),
    math.floor: (ir.DOUBLE, partial(_rounded, "floor")),
    math.ceil: (ir.DOUBLE, partial(_rounded, "ceil")),
    math.sqrt: (ir.DOUBLE, partial(_intrinsic, "sqrt")),
    math.exp: (ir.DOUBLE, partial(_intrinsic, "exp")),
    math.log: (ir.DOUBLE, partial(_intrinsic, "log")),
    math.isfinite: (ir.DOUBLE, lambda x: abs(x) < math.inf),
    math.isnan: (ir.DOUBLE, lambda x: x.differs(x)),
}

_INTEGERS_ONLY = {
    operator.floordiv,
    operator.mod,
    operator.invert,
    operator.lshift,
    operator.rshift,
    operator.and_,
    operator.or_,
    operator.xor,
}

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
