"""The parts of a line that matter on only one side of a `where`. The loop skips one that no lane takes."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from hatvee.expr.scalars import Line, Scalar

SLOW = frozenset(
    {
        "divide",
        "fmod",
        "sqrt",
        "power",
        "sin",
        "cos",
        "arctan2",
        "tanh",
        "exp",
        "expm1",
        "log",
        "log1p",
        "log2",
        "log10",
    }
)
_SLOW_WORK = 20  # plain operations that one of those is worth
_LEAST_WORK = 25  # that repays a jump which the processor may guess wrong


class Side(NamedTuple):
    """One side of a `where`: that which is chosen when `test` has this `outcome`."""

    test: Scalar
    outcome: bool


class Branch(NamedTuple):
    """Operations whose `results` are discarded unless `test` has this `outcome`. They read only `args`."""

    test: Scalar
    outcome: bool
    args: list[Scalar | float]
    operations: list[Scalar]
    results: list[Scalar]


def branches(line: Line) -> dict[Scalar, Branch]:
    """The branches that are worth skipping, under each of their operations."""
    order = {value: k for k, value in enumerate(line.operations)}
    users: dict[Scalar, list[Scalar]] = defaultdict(list)
    for value in line.operations:
        for arg in value.args:
            users[arg].append(value)
    sides = _sides(line)
    outermost = [value for value in line.operations if value.op == "where" and value not in sides]
    found: dict[Scalar, Branch] = {}
    for choice in outermost:
        test, if_true, if_false = choice.args
        for outcome, end in (True, if_true), (False, if_false):
            operations = sorted(_claim(end, Side(test, outcome), sides, users), key=order.__getitem__)
            if sum(_SLOW_WORK if value.op in SLOW else 1 for value in operations) >= _LEAST_WORK:
                inside = set(operations)
                args = [test, *(arg for value in operations for arg in value.args if arg not in inside)]
                results = [value for value in operations if not inside.issuperset(users[value])]
                found |= dict.fromkeys(operations, Branch(test, outcome, args, operations, results))
    return found


def _sides(line: Line) -> dict[Scalar, Side]:
    """The operations that the outputs depend on only through one side of a `where`, each with that side."""
    sides: dict[Scalar | float, Side | None] = {value: None for output in line.outputs for value in output}
    for value in reversed(line.operations):
        own = sides[value]
        if value.op == "where" and own is None:
            test = value.args[0]
            needed_on = [None, Side(test, True), Side(test, False)]
        else:
            needed_on = [own] * len(value.args)
        for arg, side in zip(value.args, needed_on, strict=True):
            if sides.setdefault(arg, side) != side:
                sides[arg] = None
    return {value: side for value, side in sides.items() if side and isinstance(value, Scalar) and value.args}


def _claim(end: Scalar, side: Side, sides: dict[Scalar, Side], users: dict[Scalar, list[Scalar]]) -> list[Scalar]:
    """Take out of `sides` the operations of this side that lead to `end`. A sine and its cosine go together."""
    claimed = []
    waiting = [end]
    while waiting:
        value = waiting.pop()
        if sides.get(value) == side:
            del sides[value]
            claimed.append(value)
            waiting += value.args
            if value.op in ("sin", "cos"):
                waiting += [other for other in users[value.args[0]] if other.op in ("sin", "cos")]
    return claimed
