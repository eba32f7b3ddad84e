"""A straight line as statements of C, which exported headers and CUDA kernels share.

The text holds nothing but the words of this file, numbers, and what the caller gives for inputs and names.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from hatvee.expr import CONDITIONS
from hatvee.expr.graph import ordered
from hatvee.expr.scalars import Line, Scalar

if TYPE_CHECKING:
    from hatvee.native.lines.branches import Branch

Real: TypeAlias = Literal["double", "float"]

INDENT = "    "
_LONGEST_TERM = 44  # characters in an expression that stands inside another, and not under a name of its own


class _Binding(IntEnum):
    """How tightly an expression holds together."""

    CHOICE = 0
    LOGIC = 1
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    PREFIX = 5
    ATOM = 6


_OPERATORS = {
    "logical_and": ("&&", _Binding.LOGIC),
    "logical_or": ("||", _Binding.LOGIC),
    "less": ("<", _Binding.COMPARISON),
    "less_equal": ("<=", _Binding.COMPARISON),
    "equal": ("==", _Binding.COMPARISON),
    "not_equal": ("!=", _Binding.COMPARISON),
    "add": ("+", _Binding.SUM),
    "subtract": ("-", _Binding.SUM),
    "multiply": ("*", _Binding.PRODUCT),
    "rounded_multiply": ("*", _Binding.PRODUCT),
    "divide": ("/", _Binding.PRODUCT),
}
_PREFIXES = {"negative": "-", "logical_not": "!"}
_RENAMED = {"absolute": "fabs", "power": "pow", "arctan2": "atan2"}  # other functions have NumPy's name in math.h


class _Expression(NamedTuple):
    text: str
    binding: _Binding = _Binding.ATOM

    def at_least(self, binding: int) -> str:
        """The text, in brackets if it holds together less tightly than this."""
        return self.text if self.binding >= binding else f"({self.text})"


class Emitter:
    """Writes a line's operations, each once and in the line's own order of arithmetic.

    `inputs` has the text of each input, and `names` gives unused identifiers. Each of the `branches` becomes an `if`.
    `rounded_product` names a function that no sum is fused with. Without one, such a product has a statement to itself,
    which is enough in ISO C.
    """

    def __init__(
        self,
        line: Line,
        real: Real,
        inputs: Mapping[Scalar, str],
        names: Iterator[str],
        branches: Mapping[Scalar, Branch] | None = None,
        rounded_product: str = "",
    ):
        self._real = real
        self._suffix = "f" if real == "float" else ""
        self._names = names
        self._branches = branches or {}
        self._rounded_product = rounded_product
        self._known = {value: _Expression(text) for value, text in inputs.items()}
        self._uses = Counter(value for output in line.outputs for value in output)
        self._uses.update(arg for value in line.operations for arg in value.args)
        self._uses.update(branch.test for branch in self._branches.values())

    def needs(self, values: Iterable[Scalar | float]) -> list[Scalar]:
        """The operations that are still to be written for these values, in order."""
        return list(ordered(self._unwritten(values), set(), self._arguments))

    def compute(self, values: Iterable[Scalar | float]) -> list[str]:
        """The statements after which `text` knows these values."""
        statements = []
        for value in self.needs(values):
            if value not in self._branches:
                statements += self._write(value)
            elif value not in self._known:
                statements += self._write_branch(self._branches[value])
        return statements

    def text(self, value: Scalar | float) -> str:
        return self._operand(value).text

    def _unwritten(self, values: Iterable[Scalar | float]) -> list[Scalar]:
        return [value for value in values if isinstance(value, Scalar) and value not in self._known]

    def _arguments(self, value: Scalar) -> list[Scalar]:
        """The results of one branch are written together, so the first stands for them all."""
        branch = self._branches.get(value)
        if branch is None:
            return self._unwritten(value.args)
        return self._unwritten(branch.args if value is branch.results[0] else branch.results[:1])

    def _write(self, value: Scalar) -> list[str]:
        expression = self._expression(value)
        must_round = value.op == "rounded_multiply" and not self._rounded_product
        if self._uses[value] == 1 and len(expression.text) <= _LONGEST_TERM and not must_round:
            self._known[value] = expression
            return []
        return [f"const {self._declare(value)} = {expression.text};"]

    def _write_branch(self, branch: Branch) -> list[str]:
        """Where the branch is skipped its results are discarded, so any number will do for them."""
        before = [f"{self._declare(result)} = 1;" for result in branch.results]
        body = []
        for value in branch.operations:
            if value in branch.results:
                body.append(f"{self.text(value)} = {self._expression(value).text};")
            else:
                body += self._write(value)
        test = self.text(branch.test) if branch.outcome else "!" + self.text(branch.test)
        return before + block(f"if ({test})", body)

    def _declare(self, value: Scalar) -> str:
        """Give the value a name. Returns its type and that name."""
        name = next(self._names)
        self._known[value] = _Expression(name)
        return f"{'int' if value.op in CONDITIONS else self._real} {name}"

    def _expression(self, value: Scalar) -> _Expression:
        op = value.op
        args = [self._operand(arg) for arg in value.args]
        if op == "where":
            test, if_true, if_false = (arg.at_least(_Binding.LOGIC) for arg in args)
            return _Expression(f"{test} ? {if_true} : {if_false}", _Binding.CHOICE)
        if op in _PREFIXES:
            return _Expression(_PREFIXES[op] + args[0].at_least(_Binding.ATOM), _Binding.PREFIX)
        if op == "rounded_multiply" and self._rounded_product:
            function = self._rounded_product
        elif op in _OPERATORS:
            return _infix(*_OPERATORS[op], *args)
        else:
            function = _RENAMED.get(op, op) + self._suffix
        return _Expression(f"{function}({', '.join(arg.text for arg in args)})")

    def _operand(self, value: Scalar | float) -> _Expression:
        return self._known[value] if isinstance(value, Scalar) else self._literal(value)

    def _literal(self, value: float) -> _Expression:
        """The shortest digits that give the same number back."""
        with np.errstate(over="ignore"):
            number = np.float32(value) if self._real == "float" else np.float64(value)
        if math.isfinite(number):
            text = str(abs(number)) + self._suffix
        else:
            text = f"({self._real}){'NAN' if math.isnan(number) else 'INFINITY'}"
        return _Expression("-" + text if np.signbit(number) else text, _Binding.PREFIX)


def _infix(symbol: str, binding: _Binding, left: _Expression, right: _Expression) -> _Expression:
    if symbol in ("+", "*") and right.binding == binding < left.binding:
        left, right = right, left  # this is exact, and saves a pair of brackets
    is_arithmetic = binding >= _Binding.SUM  # compilers warn of `a && b || c`
    first = left.at_least(binding if is_arithmetic else binding + 1)
    return _Expression(f"{first} {symbol} {right.at_least(binding + 1)}", binding)


def block(opening: str, body: Iterable[str]) -> list[str]:
    """The statements in braces."""
    return [opening + " {", *(INDENT + statement if statement else "" for statement in body), "}"]
