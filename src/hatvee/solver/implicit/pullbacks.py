"""The pullbacks of rows: from a cotangent of what each row gives, to cotangents of the variables and of the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatvee.calculus.arguments import ARRAY
from hatvee.calculus.tangents import Derivative
from hatvee.calculus.tangents import Space as Perturbation
from hatvee.errors import GradientError, TraceError
from hatvee.expr import guards
from hatvee.expr.definition import Trace
from hatvee.expr.graph import Graph
from hatvee.expr.nodes import Node, gather, symbol
from hatvee.groups import Array, Manifold
from hatvee.runtime import Formula
from hatvee.runtime.libraries import to_numpy
from hatvee.solver.implicit.workspace import Workspace
from hatvee.solver.kernels import SMALLEST_NORM, loss_kernel
from hatvee.solver.rows import Rows
from hatvee.solver.space import Space, Values
from hatvee.solver.variables import spread

Manifolds = tuple[type[Manifold], ...]

SMALLEST_SQUARE = (100 * SMALLEST_NORM) ** 2  # where a weight's slope is taken in place of 0, which has none


class Tangents:
    """The right tangents of all variables in one vector: first a step, and then those that are wholly fixed."""

    def __init__(self, space: Space):
        self.step = len(space.fixed)
        self.size = self.step
        self._coordinates: dict[type[Manifold], np.ndarray] = {}
        offsets = np.append(0, space.sizes.cumsum())
        for M, blocks in space.blocks.items():
            fixed = np.flatnonzero(blocks < 0)
            first = offsets[blocks]
            first[fixed] = self.size + M.dof * np.arange(len(fixed))
            self._coordinates[M] = first[:, None] + np.arange(M.dof)
            self.size += M.dof * len(fixed)

    def coordinates(self, M: type[Manifold], places: np.ndarray | None = None) -> np.ndarray:
        """Those of the variables at these places, or of all, (..., dof)."""
        return self._coordinates[M] if places is None else self._coordinates[M].take(places, axis=0)


class Pulled(NamedTuple):
    """The cotangents that some rows give."""

    variables: Array  # as `Tangents` lays them out
    data: dict[int, Array]  # by the place among a row's data, with an item for each row


class Output(NamedTuple):
    """One result of a formula that takes a row's arguments, and then `extra` ones."""

    formula: Formula
    number: int = 0
    extra: Sequence[Array] = ()


class RowsAt:
    """A group of rows at some values."""

    def __init__(self, rows: Rows, values: Values, tangents: Tangents, workspace: Workspace):
        self.rows = rows
        self._workspace = workspace
        self._size = tangents.size
        slots = [(M, spread(places, (rows.count,))) for M, places in zip(rows.manifolds, rows.places, strict=True)]
        self.coordinates = workspace.indices(np.hstack([tangents.coordinates(M, places) for M, places in slots]))
        self.arguments = [workspace.take(values[M], places) for M, places in slots] + rows.data

    def squares(self) -> Array:
        return self.rows.kernels.square.call(*self.arguments)

    def weights(self) -> Array:
        """w = dρ/ds for each row's square s, or one number for all."""
        if self.rows.loss is None and self.rows.bounds is None:
            return 1.0
        return self.rows.weigh(self.squares())[1]

    def weight_slopes(self) -> Array:
        """dw/ds."""
        loss = self.rows.loss
        if loss is None:
            return 0.0
        slope = loss_kernel(loss.formula).transposed((True, False))
        return slope.call(0.0, 1.0, self.squares().clip(SMALLEST_SQUARE), loss.captured)

    def cost_gradient(self) -> Output:
        """Each row's part w Jᵀr of half the cost's gradient."""
        squares = 0.0 if self.rows.loss is None else self.squares()
        no_force = np.zeros(self.rows.kernels.residuals.graph.outputs[1].shape)
        return self._gradient(self.weights(), self.weight_slopes(), squares, no_force)

    def force(self, y: Array) -> Output:
        """Each row's Jᵀy, for a constant y (N, m)."""
        return self._gradient(0.0, 0.0, 0.0, y)

    def _gradient(self, *extra: Array) -> Output:
        formula = self.rows.kernels.residuals.derived(_gradient_formula, tuple(self.rows.manifolds))
        return Output(formula, extra=[self._workspace.numbers(array) for array in extra])

    def pull(self, output: Output, cotangent: Array, data: Sequence[int] = ()) -> Pulled:
        """The cotangents of the variables, and of the data at these places."""
        xp = self._workspace.xp
        # Guards against 0 · ∞, as in a discarded branch or a failed part, are slow. So they are the second try.
        for guard in guards.nowhere, guards.everywhere:
            results = self._pulled_rows(output, cotangent, tuple(data), guard)
            if all(xp.isfinite(result.sum()) for result in results):
                break
        else:
            wrong = [~np.isfinite(to_numpy(result)).reshape(self.rows.count, -1).all(axis=1) for result in results]
            row = int(np.any(wrong, axis=0).argmax())
            raise GradientError(f"the gradient is not finite in {self.rows.label(row)}")
        variables, *of_data = results
        total = self._workspace.totals(self.coordinates.ravel(), variables.ravel(), self._size)
        return Pulled(total, dict(zip(data, of_data, strict=True)))

    def _pulled_rows(self, output: Output, cotangent: Array, data: tuple[int, ...], guard: guards.Guard) -> list[Array]:
        try:
            formula = output.formula.derived(_pullback_formula, output.number, tuple(self.rows.manifolds), data, guard)
        except TraceError as error:
            raise GradientError(
                f"the gradient of a solution needs second derivatives of the term {self.rows.terms[0].name!r}, "
                f"but {error}"
            ) from error
        results = formula.call(cotangent, *self.arguments, *output.extra)
        return list(results) if data else [results]


def _gradient_formula(residuals: Formula, manifolds: Manifolds) -> Formula:
    """Jᵀ(w r + y). The weight w is a line through its value at the present square, so that one kernel fits any loss."""
    arguments = [symbol(shape) for shape in residuals.shapes]
    derivative = _derivative(residuals, 1, arguments, manifolds)
    r = derivative.value
    weight, slope, present_square, y = extra = [symbol(()), symbol(()), symbol(()), symbol(r.shape)]
    w = weight + slope * (np.sum(r * r) - present_square)
    return _formula(arguments + extra, [_joined(derivative.pull(w * r + y))], residuals.name)


def _pullback_formula(
    formula: Formula, output: int, manifolds: Manifolds, data: tuple[int, ...], guard: guards.Guard
) -> Formula:
    """From a cotangent of one output, and the arguments, to the cotangents of all tangents and of the chosen data."""
    arguments = [symbol(shape) for shape in formula.shapes]
    derivative = _derivative(formula, output, arguments, manifolds, data)
    cotangent = symbol(derivative.value.shape)
    parts = derivative.pull(cotangent, guard)
    count = len(manifolds)
    return _formula([cotangent, *arguments], [_joined(parts[:count]), *parts[count:]], formula.name)


def _derivative(
    formula: Formula, output: int, arguments: list[Node], manifolds: Manifolds, data: tuple[int, ...] = ()
) -> Derivative:
    """That of one output, in the variables' right tangents and in the numbers of the chosen data."""
    numbers = Perturbation(ARRAY, "right")
    inputs = {x: Perturbation(M, "right") for x, M in zip(arguments, manifolds, strict=False)}
    inputs |= {arguments[len(manifolds) + place]: numbers for place in data}
    return Derivative(Graph(arguments, [formula.definition.call(arguments)[output]]), inputs, numbers)


def _joined(vectors: list[Node]) -> Node:
    return gather(vectors, np.arange(sum(vector.size for vector in vectors)))


def _formula(inputs: list[Node], outputs: list[Node], name: str) -> Formula:
    return Formula(Trace(Graph(inputs, outputs), packed=()), *(x.shape for x in inputs), name=name)
