"""Where a kernel's paths fork and meet. A variable that differs between the paths that meet becomes a phi node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from hatvee.native import ir
from hatvee.native.kernels.terms import NUMBERS, Term, number_type, rebuild, truth


class Path(NamedTuple):
    """A way through the code so far: the block in which it ends, and the variables as they stand there."""

    block: ir.Block
    variables: dict[str, Term]


@dataclass(frozen=True)
class _PointerTo:
    dtype: np.dtype


@dataclass(frozen=True)
class _TupleOf:
    kind: type
    members: tuple[Type, ...]


Type: TypeAlias = str | _PointerTo | _TupleOf | None  # None if no phi node can hold the term


def fork(code: ir.Function, variables: dict[str, Term], test: Term) -> tuple[list[Path], list[Path]]:
    """The path on which a test holds, and that on which it fails. If the test is known, one of the lists is empty."""
    holds = truth(code, test)
    if isinstance(holds, bool):
        here = [Path(code.block, dict(variables))]
        return (here, []) if holds else ([], here)
    if_true = code.new_block()
    if_false = code.new_block()
    code.branch(holds, if_true, if_false)
    return [Path(if_true, dict(variables))], [Path(if_false, dict(variables))]


def join(code: ir.Function, paths: Sequence[Path]) -> dict[str, Term]:
    """Go on where the paths meet, with the variables that all of them have in types that agree."""
    first, *others = paths
    if not others:
        code.block = first.block
        return first.variables
    same = {}
    types = {}
    for name, term in first.variables.items():
        if all(name in path.variables and _same(path.variables[name], term) for path in others):
            same[name] = term
        else:
            types[name] = common_type(name, paths)
    meeting = Meeting(code, types)
    meeting.connect(paths)
    code.block = meeting.block
    return same | meeting.variables


def common_type(name: str, paths: Sequence[Path]) -> Type:
    """The type that holds a variable on all these paths."""
    return reduce(_wider, (_type(path.variables.get(name)) for path in paths))


class Meeting:
    """A new block, with a phi node for each variable that has a type."""

    def __init__(self, code: ir.Function, types: dict[str, Type]):
        self.code = code
        self.block = code.new_block()
        self.variables = {name: self._phi(type) for name, type in types.items() if type is not None}

    def connect(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self.code.block = path.block
            for name, phi in self.variables.items():
                self._feed(phi, path.variables[name])
            self.code.jump(self.block)

    def _phi(self, type: Type) -> Term:
        if isinstance(type, _TupleOf):
            return rebuild(type.kind, [self._phi(member) for member in type.members])
        if isinstance(type, _PointerTo):
            return ir.Address(self.code.phi(ir.POINTER, self.block), type.dtype)
        assert type is not None
        return self.code.phi(type, self.block)

    def _feed(self, phi: Term, term: Term) -> None:
        if isinstance(phi, tuple):
            for member, value in zip(phi, term, strict=True):
                self._feed(member, value)
        else:
            self.code.feed(phi, term)


def _same(a: Term, b: Term) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def _type(term: Term) -> Type:
    if isinstance(term, ir.Address):
        return _PointerTo(term.dtype)
    if isinstance(term, tuple):
        return _tuple_of(type(term), [_type(member) for member in term])
    return number_type(term)


def _tuple_of(kind: type, members: list[Type]) -> Type:
    return None if None in members else _TupleOf(kind, tuple(members))


def _wider(a: Type, b: Type) -> Type:
    if isinstance(a, str) and isinstance(b, str):
        return max(a, b, key=NUMBERS.index)
    if isinstance(a, _TupleOf) and isinstance(b, _TupleOf) and a.kind is b.kind and len(a.members) == len(b.members):
        return _tuple_of(a.kind, list(map(_wider, a.members, b.members)))
    return a if a == b else None
