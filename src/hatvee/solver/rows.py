"""Rows that one kernel evaluates. Terms with equal formulas are joined, however the user split them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.groups import Manifold
from hatvee.solver.kernels import Kernels, Recording, loss_kernel, residual_kernels
from hatvee.solver.terms import Bound, Term
from hatvee.solver.variables import Variable, spread

# The `params` of all unknowns: one array (count, P) for each manifold.
Values: TypeAlias = dict[type[Manifold], np.ndarray]

RUN = 2**17  # numbers of the Jacobian that are computed at once


@dataclass(frozen=True, eq=False)
class Rows:
    """N rows. Each of `places` and `data` holds one item for all of them, or one for each."""

    terms: list[Term]  # whose rows these are, in order
    count: int
    kernels: Kernels
    manifolds: list[type[Manifold]]  # of each variable of a row
    places: list[np.ndarray]  # of each variable among its manifold's values
    data: list[np.ndarray]
    loss: Recording | None
    bounds: np.ndarray | None  # each row costs at most this, and has weight 0 if it would cost more
    weights: np.ndarray | None = None  # fixed factors of the cost, in place of the bounds
    origin: np.ndarray | None = None  # the number that each row had before others were left out

    def arguments(self, values: Values) -> list[np.ndarray]:
        variables = [values[M].take(place, axis=0) for M, place in zip(self.manifolds, self.places, strict=True)]
        return variables + self.data

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        """Runs of rows whose Jacobians fit in the cache. Those of all rows would take more memory than H."""
        length = max(RUN // self.kernels.linearized.graph.outputs[1].size, 256)
        if self.count <= length:
            yield slice(None), self
            return
        for first in range(0, self.count, length):
            part = slice(first, first + length)
            yield part, self._picked(part, min(length, self.count - first))

    def squares(self, values: Values) -> np.ndarray:
        """The squared norms of the whitened residuals."""
        try:
            return self.kernels.square.call(*self.arguments(values)).reshape(self.count)
        except InputError as error:  # from a step of the residual's own, such as a look-up
            names = " or ".join(sorted({repr(term.name) for term in self.terms})[:3])
            raise InputError(f"in the term {names}: {error}") from error

    def residuals(self, values: Values) -> list[np.ndarray]:
        """The residuals (N, m), plain and whitened."""
        return [e.reshape(self.count, e.shape[-1]) for e in self.kernels.residuals.call(*self.arguments(values))]

    def linearized(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The whitened residuals (N, m) and their Jacobians (N, m, D)."""
        r, J = self.kernels.linearized.call(*self.arguments(values))
        return r.reshape(self.count, r.shape[-1]), J.reshape(self.count, *J.shape[-2:])

    def weigh(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's cost, and its weight d cost / d square, which is None if all are 1."""
        if self.loss:
            return loss_kernel(self.loss.formula).call(squares, self.loss.captured)
        if self.weights is not None:
            return self.weights * squares, self.weights
        if self.bounds is not None:
            return np.minimum(squares, self.bounds), (squares <= self.bounds).astype(float)
        return squares, None

    def chosen(self, mask: np.ndarray) -> Rows:
        """Only the rows of this mask."""
        rows = np.flatnonzero(mask)
        return replace(self._picked(rows, len(rows)), origin=rows)

    def _picked(self, rows: np.ndarray | slice, count: int) -> Rows:
        def pick(arrays: list[np.ndarray], shapes: Iterable[Shape]) -> list[np.ndarray]:
            return [a if a.shape == shape else a[rows] for a, shape in zip(arrays, shapes, strict=True)]

        return replace(
            self,
            count=count,
            places=pick(self.places, [()] * len(self.places)),
            data=pick(self.data, self.kernels.square.shapes[len(self.places) :]),
            bounds=None if self.bounds is None else self.bounds[rows],
        )

    def label(self, row: int) -> str:
        """The term and the row, in the user's numbering."""
        row = row if self.origin is None else int(self.origin[row])
        for term in self.terms:
            if row < term.count:
                break
            row -= term.count
        return term.label(row)


def joined(terms: Iterable[Bound], places: Callable[[Variable], np.ndarray]) -> list[Rows]:
    """The terms' rows, with those of equal residuals, kinds of noise and losses together."""
    alike: dict[Any, list[Bound]] = {}
    for bound in terms:
        kinds = tuple(variable.unknowns.kind for variable in bound.variables)
        kernels = residual_kernels(bound.residual.formula, kinds, bound.data[-1].shape[-1:])
        loss = bound.loss and (bound.loss.formula, bound.loss.captured.tobytes())
        alike.setdefault((kernels, loss, bound.bounds is None), []).append(bound)
    return [_join(kernels, group, places) for (kernels, *_), group in alike.items()]


def _join(kernels: Kernels, group: list[Bound], places: Callable[[Variable], np.ndarray]) -> Rows:
    first, terms = group[0], [bound.term for bound in group]
    ends = [0, *accumulate(term.count for term in terms)]

    def flat(variable: Variable, term: Term) -> np.ndarray:
        return spread(places(variable), term.shape).ravel() if variable.shape else places(variable)

    def join(arrays: tuple[np.ndarray, ...], shape: Shape) -> np.ndarray:
        if len(arrays) == 1:
            return arrays[0]
        rows = np.empty((ends[-1], *shape), arrays[0].dtype)
        for array, (start, end) in zip(arrays, pairwise(ends), strict=True):
            rows[start:end] = array
        return rows

    slots = zip(*([flat(variable, bound.term) for variable in bound.variables] for bound in group), strict=True)
    data = zip(*(bound.data for bound in group), strict=True)
    return Rows(
        terms=terms,
        count=ends[-1],
        kernels=kernels,
        manifolds=[variable.unknowns.kind.manifold for variable in first.variables],
        places=[join(slot, ()) for slot in slots],
        data=list(map(join, data, kernels.square.shapes[len(first.variables) :])),
        loss=first.loss,
        bounds=None if first.bounds is None else np.hstack([bound.bounds for bound in group]),  # type: ignore[misc]
    )
