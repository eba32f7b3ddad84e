"""From the Python of a kernel to IR, in one walk over its syntax tree.

The part of Python that a kernel may use:

- numbers, with the operators and functions in `terms`, and conditional expressions;
- pointers, which it indexes without any check, and from which negative indices count back;
- tuples and named tuples, which it makes, unpacks, and indexes by constants;
- assignments, `if`, `while`, `for` over a `range`, `break`, `continue` and `return`;
- calls of `inline` functions, which do not recurse, and of operations;
- numbers and tuples from its module, which are compiled in.

Anything else raises a `TypeError` with its file and line. A variable must be assigned on every path to where it is
read. What is known while compiling is worked out then: the side of an `if` that cannot run is not even read, and a
short `for` with constant bounds is written out turn by turn.

The results are Python's, with these differences:

- Integers have 64 bits. A product wraps. A sum must not overflow, a divisor must not be 0, and a shift is below 64.
- An integer becomes a float where its path meets one on which the same variable is a float.
- Floats never raise, but give infinities and NaN. A product and a sum may be rounded together.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
import os
import textwrap
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType

import numpy as np

from hatvee.native import ir
from hatvee.native.kernels.flow import Meeting, Path, common_type, fork, join
from hatvee.native.kernels.language import inline, operation
from hatvee.native.kernels.terms import FUNCTIONS, OPERATORS, Term, apply, describe, number_type

_RESULT = "(result)"  # a variable that no Python can name
_MOST_UNROLLED = 9  # turns of a loop with constant bounds; unrolled, it can keep a small matrix in registers

# Before Python 3.11.8, `ast.parse` can fail when two threads are in it at once.
_parsing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release)


def expand(code: ir.Function, function: inline, /, *args: Term, **keywords: Term) -> Term:
    """Write the body of a function where `code` stands, and give its result."""
    given = inspect.signature(function.function).bind(*args, **keywords)
    given.apply_defaults()
    body = _Body(code, function, dict(given.arguments))
    try:
        return body.write()
    except Exception as error:
        source = function.function.__code__
        error.add_note(f"in {source.co_name}, {source.co_filename}:{source.co_firstlineno + body.line - 1}")
        raise


@cache
def _statements(function: inline) -> list[ast.stmt]:
    lines = function.file_lines[function.function.__code__.co_firstlineno - 1 :]
    if not lines:
        raise TypeError("a kernel is compiled from its source, and the .py file is missing")
    source = textwrap.dedent("".join(inspect.getblock(lines)))
    with _parsing:
        (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    return definition.body


@cache
def _assigned(loop: ast.For | ast.While) -> list[str]:
    """The variables that a loop assigns to."""
    return sorted({node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store})


@dataclass
class _Loop:
    """The paths that leave a turn of a loop."""

    continuing: list[Path] = field(default_factory=list)
    leaving: list[Path] = field(default_factory=list)


class _Body:
    """One call of a function. `variables` are those of the path that is being written."""

    def __init__(self, code: ir.Function, function: inline, variables: dict[str, Term]):
        self.code = code
        self.function = function
        self.variables = variables
        self.line = 1  # of the present statement, within the function
        self._loops: list[_Loop] = []
        self._returning: list[Path] = []

    def write(self) -> Term:
        ends = self._block([self._here()], _statements(self.function))
        self._returning += [Path(path.block, {_RESULT: None}) for path in ends]
        return self._result(self._returning)

    def _here(self) -> Path:
        return Path(self.code.block, self.variables)

    def _result(self, paths: Sequence[Path]) -> Term:
        """Go on where paths meet that each have a result."""
        results = join(self.code, paths)
        if _RESULT not in results:
            raise TypeError("the values that meet here have types that do not agree")
        return results[_RESULT]

    # Statements. Each gives the paths that go on to the next.

    def _block(self, paths: list[Path], statements: Sequence[ast.stmt]) -> list[Path]:
        for statement in statements:
            if not paths:
                break
            self.variables = join(self.code, paths)
            self.line = statement.lineno
            paths = self._statement(statement)
        return paths

    def _statement(self, node: ast.stmt) -> list[Path]:
        match node:
            case ast.If(test, body, orelse):
                holds, fails = self._fork(self._evaluate(test))
                return self._block(holds, body) + self._block(fails, orelse)
            case ast.While(orelse=[]):
                return self._while(node)
            case ast.For(iter=ast.Call(ast.Name("range"), bounds), orelse=[]):
                return self._for(node, self._evaluate_all(bounds))
            case ast.Break():
                self._loops[-1].leaving.append(self._here())
                return []
            case ast.Continue():
                self._loops[-1].continuing.append(self._here())
                return []
            case ast.Return(value):
                result = None if value is None else self._evaluate(value)
                self._returning.append(Path(self.code.block, {_RESULT: result}))
                return []
            case ast.Assign(targets, value):
                term = self._evaluate(value)
                for target in targets:
                    self._assign(target, term)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._evaluate(value))
            case ast.AugAssign(ast.Subscript() as target, op, value):
                place = self._place(target)
                place[0] = self._operate(op, place[0], self._evaluate(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._operate(op, self._evaluate(target), self._evaluate(value)))
            case ast.Expr(value):
                self._evaluate(value)
            case ast.Pass():
                pass
            case _:
                raise _unsupported(node)
        return [self._here()]

    def _assign(self, target: ast.expr, term: Term) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = term
            case ast.Tuple(targets) if isinstance(term, tuple):
                for member, value in zip(targets, term, strict=True):
                    self._assign(member, value)
            case ast.Subscript() if number_type(term):
                self._place(target)[0] = term
            case _:
                raise TypeError(f"a kernel cannot assign {describe(term)} to `{ast.unparse(target)}`")

    def _fork(self, test: Term) -> tuple[list[Path], list[Path]]:
        return fork(self.code, self.variables, test)

    def _while(self, node: ast.While) -> list[Path]:
        def turn(loop: _Loop) -> list[Path]:
            holds, fails = self._fork(self._evaluate(node.test))
            loop.leaving += fails
            return self._block(holds, node.body)

        return self._loop(_assigned(node), turn)

    def _for(self, node: ast.For, bounds: list[Term]) -> list[Path]:
        if any(number_type(bound) not in (ir.BOOL, ir.INT) for bound in bounds):
            raise TypeError("a range takes integers")
        start = bounds[0] if len(bounds) > 1 else 0
        stop = bounds[1] if len(bounds) > 1 else bounds[0]
        stride = bounds[2] if len(bounds) > 2 else 1
        if all(isinstance(bound, int) for bound in bounds) and len(range(start, stop, stride)) <= _MOST_UNROLLED:
            return self._unrolled(node, range(start, stop, stride))
        counter = f"(counter {len(self._loops)})"
        self.variables[counter] = self.code.convert(start, ir.INT)

        def turn(loop: _Loop) -> list[Path]:
            i = self.variables[counter]
            end = self.code.convert(stop, ir.INT)
            if isinstance(stride, int):
                within = i < end if stride > 0 else i > end
            else:
                within = self.code.select(stride > 0, i < end, i > end)
            holds, fails = self._fork(within)
            loop.leaving += fails
            self.variables = join(self.code, holds)
            self.variables[counter] = apply(self.code, operator.add, i, stride)
            self._assign(node.target, i)
            return self._block([self._here()], node.body)

        return self._loop([counter, *_assigned(node)], turn)

    def _unrolled(self, node: ast.For, numbers: range) -> list[Path]:
        """Write each turn by itself, so that its number is known in it."""
        paths = [self._here()]
        leaving = []
        for number in numbers:
            if not paths:
                break
            self.variables = join(self.code, paths)
            self._assign(node.target, number)
            self._loops.append(_Loop())
            paths = self._block([self._here()], node.body)
            turn = self._loops.pop()
            paths += turn.continuing
            leaving += turn.leaving
        return paths + leaving

    def _loop(self, assigned: list[str], turn: Callable[[_Loop], list[Path]]) -> list[Path]:
        """Write a loop. If a turn widens the type of a variable, discard what was written and write it again."""
        entry = self._here()
        unchanged = {name: term for name, term in entry.variables.items() if name not in assigned}
        types = {name: common_type(name, [entry]) for name in assigned}
        blocks_before = len(self.code.blocks)
        returns_before = len(self._returning)
        while True:
            head = Meeting(self.code, types)
            start = Path(head.block, head.variables)
            self.code.block = head.block
            self.variables = unchanged | head.variables
            loop = _Loop()
            self._loops.append(loop)
            ends = turn(loop) + loop.continuing
            self._loops.pop()
            widened = {name: common_type(name, [start, *ends]) for name in assigned}
            if widened == types:
                head.connect([entry, *ends])
                return loop.leaving
            types = widened
            del self.code.blocks[blocks_before:]
            del self._returning[returns_before:]

    # Expressions

    def _evaluate(self, node: ast.expr) -> Term:
        match node:
            case ast.Name(name):
                return self._look_up(name)
            case ast.Constant(value):
                return value
            case ast.BinOp(left, op, right):
                return self._operate(op, self._evaluate(left), self._evaluate(right))
            case ast.UnaryOp(op, operand):
                return self._operate(op, self._evaluate(operand))
            case ast.Compare(left, ops, rights):
                return self._compare(self._evaluate(left), ops, rights)
            case ast.BoolOp(op, [first, *rest]):
                return self._short_circuit(op, first, rest)
            case ast.IfExp(test, body, orelse):
                return self._choose(self._evaluate(test), lambda: self._evaluate(body), lambda: self._evaluate(orelse))
            case ast.Tuple(members):
                return tuple(self._evaluate_all(members))
            case ast.Attribute(owner, name):
                return _attribute(self._evaluate(owner), name)
            case ast.Subscript(owner, index):
                return _item(self._evaluate(owner), self._evaluate(index))
            case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
                callee = self._evaluate(function)
                given = self._evaluate_all(args)
                return self._call(callee, given, {str(word.arg): self._evaluate(word.value) for word in keywords})
        raise _unsupported(node)

    def _evaluate_all(self, nodes: Sequence[ast.expr]) -> list[Term]:
        terms: list[Term] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                terms += self._evaluate(node.value)
            else:
                terms.append(self._evaluate(node))
        return terms

    def _look_up(self, name: str) -> Term:
        if name in self.variables:
            return self.variables[name]
        function = self.function.function
        if name in function.__code__.co_varnames:
            raise TypeError(f"{name} must be assigned on every path to here, in types that agree")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            return _compiled_in(cells[name].cell_contents)
        return _compiled_in(function.__globals__[name]) if name in function.__globals__ else getattr(builtins, name)

    def _place(self, node: ast.Subscript) -> ir.Address:
        return _address(self._evaluate(node.value), self._evaluate(node.slice))

    def _operate(self, op: ast.AST, *operands: Term) -> Term:
        if type(op) not in OPERATORS:
            raise TypeError(f"a kernel has no operator {type(op).__name__}")
        return apply(self.code, OPERATORS[type(op)], *operands)

    def _compare(self, left: Term, ops: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> Term:
        """`a < b < c` is `a < b and b < c`."""
        right = self._evaluate(rights[0])
        holds = self._operate(ops[0], left, right)
        if len(ops) == 1:
            return holds
        return self._choose(holds, lambda: self._compare(right, ops[1:], rights[1:]), lambda: False)

    def _short_circuit(self, op: ast.boolop, first: ast.expr, rest: Sequence[ast.expr]) -> Term:
        term = self._evaluate(first)
        if not rest:
            return term

        def go_on() -> Term:
            return self._short_circuit(op, rest[0], rest[1:])

        if isinstance(op, ast.And):
            return self._choose(term, go_on, lambda: term)
        return self._choose(term, lambda: term, go_on)

    def _choose(self, test: Term, if_true: Callable[[], Term], if_false: Callable[[], Term]) -> Term:
        """A conditional expression, of which only the chosen side runs."""
        ends = []
        for paths, side in zip(fork(self.code, {}, test), (if_true, if_false), strict=True):
            for path in paths:
                self.code.block = path.block
                result = side()
                ends.append(Path(self.code.block, {_RESULT: result}))
        return self._result(ends)

    def _call(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        if isinstance(callee, inline):
            return expand(self.code, callee, *args, **keywords)
        if isinstance(callee, operation):
            return callee.function(self.code, *map(self._as_number, args), **keywords)
        if callee is len or (isinstance(callee, type) and issubclass(callee, tuple)):
            return callee(*args, **keywords)
        if callable(callee) and callee in FUNCTIONS and not keywords:
            return apply(self.code, callee, *args)
        raise TypeError(f"a kernel cannot call {describe(callee)}; mark a function of your own with @inline")

    def _as_number(self, term: Term) -> Term:
        """Operations take a condition as the integer 0 or 1."""
        return apply(self.code, int, term) if number_type(term) == ir.BOOL else term


def _compiled_in(value: object) -> Term:
    """A value from outside the function, with NumPy's numbers as Python's."""
    return value.item() if isinstance(value, np.number) else value


def _attribute(owner: Term, name: str) -> Term:
    if isinstance(owner, ModuleType) or (isinstance(owner, tuple) and name in getattr(owner, "_fields", ())):
        return _compiled_in(getattr(owner, name))
    raise TypeError(f"a kernel cannot read .{name} of {describe(owner)}")


def _item(owner: Term, index: Term) -> Term:
    if isinstance(owner, tuple) and isinstance(index, int):
        return owner[index]
    return _address(owner, index)[0]


def _address(pointer: Term, index: Term) -> ir.Address:
    if not isinstance(pointer, ir.Address) or number_type(index) not in (ir.BOOL, ir.INT):
        raise TypeError("a kernel indexes a pointer by an integer, or a tuple by a constant")
    return pointer.at(index)


def _unsupported(node: ast.AST) -> TypeError:
    return TypeError(f"a kernel cannot have `{ast.unparse(node).splitlines()[0]}`")
