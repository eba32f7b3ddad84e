"""Writing the operations of a line, each when a result first needs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hatvee.expr import CONDITIONS
from hatvee.expr.graph import arguments, ordered
from hatvee.expr.scalars import Line, Scalar
from hatvee.native import ir
from hatvee.native.lines.branches import Branch, branches
from hatvee.native.lines.elementary import emit
from hatvee.native.lines.lanes import LaneFunction

CACHE_LINE = 64
ATTRIBUTES = f"noinline alignstack({CACHE_LINE})"  # or a vector that is spilled may straddle two cache lines


class LineFunction(LaneFunction, ABC):
    """A function that runs a line. A subclass says where the inputs lie, and stores the results."""

    def __init__(self, name: str, parameters: Sequence[str], line: Line, dtype: np.dtype, lanes: int):
        super().__init__(name, parameters, ATTRIBUTES, dtype, lanes)
        self._branches = branches(line)
        self._vectors: dict[Scalar | float, ir.Value] = {}
        self._seen: set[Scalar | float] = set()

    @abstractmethod
    def load_input(self, number: int, position: int) -> ir.Value:
        """The vector of the numbers at this position of that input."""

    def compute(self, result: Scalar | float) -> ir.Value:
        for value in ordered([result], self._seen, self.needs):
            if value in self._branches:
                self._write_branch(self._branches[value])
            else:
                self._write(value)
        return self._vectors[result]

    def assume(self, value: Scalar, vector: ir.Value) -> None:
        """From here on, this vector stands for the value."""
        self._vectors[value] = vector
        self._seen.add(value)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is computed within is computed anew if it is needed afterwards, as it must be after a loop."""
        before = self._written.copy(), self._vectors.copy(), self._seen.copy()
        yield
        self._written, self._vectors, self._seen = before

    def needs(self, value: Scalar | float) -> Iterable[Scalar | float]:
        """What must be computed first. The operations of a branch are all written at once."""
        return arguments(self._branches.get(value, value)) if isinstance(value, Scalar) else ()

    def _write(self, value: Scalar | float) -> None:
        if not isinstance(value, Scalar):
            self._vectors[value] = self.constant(self.vector, value)
        elif value.op == "input":
            self._vectors[value] = self.load_input(*value.place)
        else:
            self._vectors[value] = emit(self, value.op, [self._vectors[arg] for arg in value.args])

    def _write_branch(self, branch: Branch) -> None:
        def work() -> list[ir.Value]:
            for value in branch.operations:
                self._write(value)
            return [self._vectors[value] for value in branch.results]

        test = self._vectors[branch.test]
        skipped = [
            self.constant(test.type, False) if value.op in CONDITIONS else self.constant(self.vector, 1.0)
            for value in branch.results
        ]
        results = self.if_any(test if branch.outcome else ~test, work, skipped)
        self._vectors.update(zip(branch.results, results, strict=True))
        self._seen.update(branch.operations)
