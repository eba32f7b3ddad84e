"""Rows that one kernel evaluates. Terms with equal formulas are joined, however the user split them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hatvee import threads
from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.groups import Manifold
from hatvee.solver.kernels import Kernels, RecordedFunction, loss_kernel
from hatvee.solver.space import Values
from hatvee.solver.terms import Term

RUN = 2**17  # numbers of the Jacobian that are computed at once
SHORTEST_RUN = 256  # rows
SQUARES = 2**15  # rows whose squares are computed at once; with fewer, threads mostly wait for the GIL


class Residuals(NamedTuple):
    """The residuals (N, m) of some rows."""

    plain: np.ndarray  # e, as the function returns it
    whitened: np.ndarray  # R e


@dataclass(frozen=True, eq=False)
class Rows:
    """N rows. Each array of `places` and `data` holds one item for all of them, or one for each."""

    terms: list[Term]  # whose rows these are, in order
    count: int
    kernels: Kernels
    manifolds: list[type[Manifold]]  # of each variable of a row
    places: list[np.ndarray]  # of each variable among its manifold's values
    data: list[np.ndarray]
    loss: RecordedFunction | None
    bounds: np.ndarray | None  # each row costs at most this, and has weight 0 if it would cost more
    weights: np.ndarray | None = None  # fixed factors of the cost, in place of the bounds
    origin: np.ndarray | None = None  # the number that each row had before others were left out
    one_sided: bool = False  # whether residuals are 0 up to a limit, like the penalties of inequalities

    @property
    def widths(self) -> list[int]:
        """The number of columns that each variable of a row has in the Jacobian."""
        return [M.dof for M in self.manifolds]

    @property
    def height(self) -> int:
        """The length of each row's residual."""
        return self.kernels.linearized.graph.outputs[0].size

    @property
    def runs_python(self) -> bool:
        """Whether the residual has a step in Python, such as a user's primitive, which no other thread may run."""
        return bool(self.kernels.square.program.steps)

    # Evaluating

    def squares(self, values: Values) -> np.ndarray:
        """The squared norms of the whitened residuals. Many rows go in runs, since their variables are gathered."""
        if self.count <= 2 * SQUARES or self.runs_python:
            return self._squares(values)
        squares = np.empty(self.count)

        def fill(first: int) -> None:
            part = slice(first, first + SQUARES)
            squares[part] = self.picked(part)._squares(values)

        threads.each(fill, range(0, self.count, SQUARES))
        return squares

    def _squares(self, values: Values) -> np.ndarray:
        try:
            return self.kernels.square.call(*self._arguments(values)).reshape(self.count)
        except InputError as error:  # from a step of the residual's own, such as a look-up
            names = " or ".join(sorted({repr(term.name) for term in self.terms})[:3])
            raise InputError(f"in the term {names}: {error}") from error

    def residuals(self, values: Values) -> Residuals:
        plain, whitened = self.kernels.residuals.call(*self._arguments(values))
        shape = self.count, plain.shape[-1]
        return Residuals(plain.reshape(shape), whitened.reshape(shape))

    def linearized(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The whitened residuals (N, m) and their Jacobians (N, m, D)."""
        r, J = self.kernels.linearized.call(*self._arguments(values))
        return r.reshape(self.count, r.shape[-1]), J.reshape(self.count, *J.shape[-2:])

    def weigh(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's cost, and its weight d cost / d square, which is None if all are 1."""
        if self.loss is not None:
            return loss_kernel(self.loss.formula).call(squares, self.loss.captured)
        if self.weights is not None:
            return self.weights * squares, self.weights
        if self.bounds is not None:
            return np.minimum(squares, self.bounds), (squares <= self.bounds).astype(float)
        return squares, None

    def _arguments(self, values: Values) -> list[np.ndarray]:
        variables = [values[M].take(places, axis=0) for M, places in zip(self.manifolds, self.places, strict=True)]
        return variables + self.data

    # Picking some of them

    def parts(self, numbers: int = RUN) -> Iterator[tuple[slice, Rows]]:
        """Runs of rows whose Jacobians fit in the cache. Those of all rows would take more memory than H."""
        jacobian_size = self.kernels.linearized.graph.outputs[1].size
        length = max(numbers // jacobian_size, SHORTEST_RUN)
        if self.count <= length:
            yield slice(None), self
            return
        for first in range(0, self.count, length):
            part = slice(first, first + length)
            yield part, self.picked(part)

    def chosen(self, mask: np.ndarray) -> Rows:
        """Only the rows of this mask."""
        return self.at(np.flatnonzero(mask))

    def at(self, rows: np.ndarray) -> Rows:
        """Only the rows with these numbers."""
        return replace(self.picked(rows), origin=rows if self.origin is None else self.origin[rows])

    def renumbered(self, kept: dict[type[Manifold], np.ndarray]) -> Rows:
        """The same rows in a space that has only the variables at the `kept` places, which are in rising order."""
        pairs = zip(self.manifolds, self.places, strict=True)
        return replace(self, places=[np.asarray(kept[M].searchsorted(places)) for M, places in pairs])

    def picked(self, rows: np.ndarray | slice) -> Rows:
        """Some rows, to be evaluated. Their labels are not kept."""

        def pick(array: np.ndarray, item_shape: Shape) -> np.ndarray:
            return array if array.shape == item_shape else array[rows]

        data_shapes = self.kernels.square.shapes[len(self.places) :]
        return replace(
            self,
            count=len(range(self.count)[rows]) if isinstance(rows, slice) else len(rows),
            places=[pick(places, ()) for places in self.places],
            data=list(map(pick, self.data, data_shapes)),
            bounds=None if self.bounds is None else self.bounds[rows],
            weights=None if self.weights is None else self.weights[rows],
        )

    def label(self, row: int) -> str:
        """The term and the row, in the user's numbering."""
        if self.origin is not None:
            row = int(self.origin[row])
        for term in self.terms:
            if row < term.count:
                break
            row -= term.count
        return term.label(row)
