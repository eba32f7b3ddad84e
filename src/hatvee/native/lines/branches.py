"""The parts of a line that matter on only one side of a `where`. The loop skips one that no lane takes."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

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


class Branch(NamedTuple):
    """Operations whose `results` are discarded unless `test` has this `outcome`. They read only `args`."""

    test: Scalar
    outcome: bool
    args: list[Any]
    operations: list[Scalar]
    results: list[Scalar]


def branches(line: Line) -> dict[Scalar, Branch]:
    """The branches that are worth skipping, under each of their operations."""
    users, place = defaultdict(list), {value: k for k, value in enumerate(line.operations)}
    for value in line.operations:
        for arg in value.args:
            users[arg].append(value)
    sides = _sides(line)
    found: dict[Scalar, Branch] = {}
    for choice in [value for value in line.operations if value.op == "where" and value not in sides]:
        test, *chosen = choice.args
        for outcome, end in zip((True, False), chosen, strict=True):
            operations = sorted(_claim(end, (test, outcome), sides, users), key=place.__getitem__)
            if sum(_SLOW_WORK if value.op in SLOW else 1 for value in operations) >= _LEAST_WORK:
                inside = set(operations)
                args = [test, *(arg for value in operations for arg in value.args if arg not in inside)]
                results = [value for value in operations if not inside.issuperset(users[value])]
                found |= dict.fromkeys(operations, Branch(test, outcome, args, operations, results))
    return found


def _sides(line: Line) -> dict[Any, Any]:
    """For each operation that has one, a test and an outcome without which no output depends on it."""
    sides: dict[Any, Any] = {value: None for output in line.outputs for value in output}
    for value in reversed(line.operations):
        own = sides[value]
        chosen = [(value.args[0], True), (value.args[0], False)] if value.op == "where" and not own else [own, own]
        for arg, side in zip(value.args, [own, *chosen], strict=False):
            if sides.setdefault(arg, side) != side:
                sides[arg] = None
    return {value: side for value, side in sides.items() if side and getattr(value, "args", ())}


def _claim(end: Any, side: Any, sides: dict[Any, Any], users: dict[Any, list[Scalar]]) -> list[Scalar]:
    """Take out of `sides` the operations of this side that lead to `end`. A sine and its cosine go together."""
    claimed, waiting = [], [end]
    while waiting:
        value = waiting.pop()
        if sides.get(value) == side:
            del sides[value]
            claimed.append(value)
            waiting += value.args
            if value.op in ("sin", "cos"):
                waiting += [other for other in users[value.args[0]] if other.op in ("sin", "cos")]
    return claimed
