"""The variables and rows of a problem as it is being built, in arrays that grow at their end.

Adding takes a time that follows what is added, and not what is there. Starting values and rows never change once they
are stored, so a `Space` or `Rows` is a view that stays valid while the store goes on growing.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.groups import Manifold
from hatvee.solver.bounds import Box
from hatvee.solver.kernels import Kernels, RecordedFunction, residual_kernels
from hatvee.solver.rows import Rows
from hatvee.solver.space import Retraction, Space
from hatvee.solver.terms import BoundTerm, Term
from hatvee.solver.variables import Declaration, Kind, Placed, Variable, places_of

GROWTH = 1.5  # the factor by which a full array is enlarged


class Column:
    """An item of one shape for each row of a table. While all rows have been given the same one, it is kept once."""

    def __init__(self, item_shape: Shape):
        self._item_shape = item_shape
        self._array: np.ndarray  # from the first `put`

    def put(self, rows: slice, items: np.ndarray) -> None:
        """Fill the rows that come next, with one item for all or one for each. The first array is not copied."""
        if rows.start == 0:
            self._array = items
            return
        if self._is_shared() and items.shape == self._item_shape and items.tobytes() == self._array.tobytes():
            return
        if self._is_shared() or rows.stop > len(self._array):
            capacity = max(rows.stop, int(GROWTH * rows.start))
            larger = np.zeros((capacity, *self._item_shape), self._array.dtype)
            larger[: rows.start] = self.take(slice(rows.start))
            self._array = larger
        if rows.stop > rows.start:
            self._array[rows] = items

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        """The items of these rows, or the one that all share. A slice gives a view."""
        return self._array if self._is_shared() else self._array[rows]

    def _is_shared(self) -> bool:
        return self._array.ndim == len(self._item_shape)


class VariableTable:
    """The variables of one manifold, by place."""

    def __init__(self, manifold: type[Manifold]):
        self.count = 0
        self._dof = manifold.dof
        self._start = Column((manifold.param_size,))
        self._fixed = Column((manifold.dof,))
        self._bounded: list[tuple[slice, Box]] = []

    def append(self, start: np.ndarray, box: Box | None = None) -> None:
        rows = slice(self.count, self.count + len(start))
        if box is not None:
            self._bounded.append((rows, box))
        self._start.put(rows, start)
        self._fixed.put(rows, np.zeros((len(start), self._dof), bool))
        self.count = rows.stop

    @property
    def start(self) -> np.ndarray:
        """The starting `params`, (count, P)."""
        return self._start.take(slice(self.count))

    @property
    def fixed(self) -> np.ndarray:
        """The mask of fixed coordinates, (count, dof). Write to it to fix more."""
        return self._fixed.take(slice(self.count))

    def box(self) -> Box | None:
        """The bounds, (count, dof). None if no variable has any."""
        if not self._bounded:
            return None
        whole = Box.unlimited((self.count, self._dof))
        for rows, box in self._bounded:
            whole.lower[rows] = box.lower
            whole.upper[rows] = box.upper
        return whole


class RowForm(NamedTuple):
    """What the rows of one table have in common, so that one kernel evaluates them all."""

    residual: RecordedFunction  # of the first term; the numbers that each term captured are among its data
    kinds: tuple[Kind, ...]
    root_shape: Shape  # of the noise
    loss: RecordedFunction | None
    graduated: bool

    @classmethod
    def of(cls, bound: BoundTerm) -> RowForm:
        kinds = tuple([variable.kind for variable in bound.variables])
        return cls(bound.residual, kinds, bound.data[-1].shape[-1:], bound.loss, bound.bounds is not None)

    def kernels(self) -> Kernels:
        return residual_kernels(self.residual.formula, self.kinds, self.root_shape)

    def key(self) -> Hashable:
        loss = None if self.loss is None else (self.loss.formula, self.loss.captured.tobytes())
        return self.residual.formula, self.kinds, self.root_shape, loss, self.graduated


class RowTable:
    """The rows of terms that have one form. A removed term leaves a gap, until the gaps are the greater part."""

    def __init__(self, form: RowForm):
        self.form = form
        self.terms: dict[Term, slice] = {}  # the rows of each
        self._end = 0
        self._gaps: list[slice] = []
        self._removed = 0  # rows in the gaps
        self._places = [Column(()) for _ in form.kinds]
        self._data = [Column(shape) for shape in form.kernels().square.shapes[len(form.kinds) :]]
        self._bounds = Column(())

    def append(self, bound: BoundTerm, places: list[np.ndarray]) -> None:
        """`places` has those of each of the term's variables."""
        term = bound.term
        rows = slice(self._end, self._end + term.count)
        for column, own in zip(self._places, places, strict=True):
            # Some column must have an item for each row, or the kernel would give one result for all.
            shared = term.shape and not own.shape
            column.put(rows, own if shared else _for_each_row(own, term.shape))
        for column, items in zip(self._data, bound.data, strict=True):
            column.put(rows, items)
        if bound.bounds is not None:
            self._bounds.put(rows, bound.bounds)
        self.terms[term] = rows
        self._end = rows.stop

    def remove(self, term: Term) -> None:
        self._gaps.append(self.terms.pop(term))
        self._removed += term.count
        if 2 * self._removed > self._end:
            self._close_gaps()

    def rows(self) -> Rows:
        """The rows as they stand."""
        present = self._present_rows()
        return Rows(
            terms=list(self.terms),
            count=self._end - self._removed,
            kernels=self.form.kernels(),
            manifolds=[kind.manifold for kind in self.form.kinds],
            places=[column.take(present) for column in self._places],
            data=[column.take(present) for column in self._data],
            loss=self.form.loss,
            bounds=self._bounds.take(present) if self.form.graduated else None,
        )

    def _present_rows(self) -> slice | np.ndarray:
        if not self._removed:
            return slice(self._end)
        present = np.ones(self._end, bool)
        for gap in self._gaps:
            present[gap] = False
        return np.flatnonzero(present)

    def _close_gaps(self) -> None:
        present = self._present_rows()
        self._end -= self._removed
        self._removed = 0
        self._gaps = []
        bounds = [self._bounds] if self.form.graduated else []
        for column in *self._places, *self._data, *bounds:
            column.put(slice(0, self._end), column.take(present))
        start = 0
        for term in self.terms:
            self.terms[term] = slice(start, start + term.count)
            start += term.count


def _for_each_row(places: np.ndarray, batch: Shape) -> np.ndarray:
    """The places, broadcast to the batch and flattened. Repeating them is quicker than copying a broadcast view."""
    if places.shape != batch:
        places = places.reshape((1,) * (len(batch) - places.ndim) + places.shape)
        for axis, length in enumerate(batch):
            if places.shape[axis] != length:
                places = places.repeat(length, axis)
    return places.ravel()


class Store:
    """A table of variables for each manifold, and a table of rows for each form."""

    def __init__(self) -> None:
        self.declared: dict[bytes, Placed] = {}
        self.variables: dict[type[Manifold], VariableTable] = {}
        self.tables: list[RowTable] = []
        self._table_of_term: dict[Term, RowTable] = {}
        self._table_of_form: dict[Hashable, RowTable] = {}

    def declare(self, declaration: Declaration, start: np.ndarray, box: Box | None = None) -> None:
        """`start` holds the variables' `params`, (count, P)."""
        manifold = declaration.kind.manifold
        if manifold not in self.variables:
            self.variables[manifold] = VariableTable(manifold)
        table = self.variables[manifold]
        first = table.count
        table.append(start, box)
        self.declared[declaration.key] = Placed(declaration, first)

    def places(self, variable: Variable) -> np.ndarray:
        """Where these variables are in the table of their manifold."""
        return places_of(variable, self.declared)

    def add(self, bound: BoundTerm) -> None:
        places = [self.places(variable) for variable in bound.variables]
        form = RowForm.of(bound)
        key = form.key()
        table = self._table_of_form.get(key) or RowTable(form)
        is_new = not table.terms
        table.append(bound, places)
        if is_new:
            self.tables.append(table)
            self._table_of_form[key] = table
        self._table_of_term[bound.term] = table

    def remove(self, term: Term) -> None:
        if not isinstance(term, Term) or term not in self._table_of_term:
            raise InputError(f"{term!r:.80} is not a term of this problem, or it has been removed")
        table = self._table_of_term.pop(term)
        table.remove(term)
        if not table.terms:
            self.tables.remove(table)
            self._table_of_form.pop(table.form.key(), None)

    def space(self, retractions: Mapping[type[Manifold], Retraction]) -> Space:
        """The variables as they stand."""
        start = {manifold: table.start for manifold, table in self.variables.items()}
        fixed = {manifold: table.fixed for manifold, table in self.variables.items()}
        boxes = {manifold: box for manifold, table in self.variables.items() if (box := table.box())}
        return Space(self.declared.copy(), start, fixed, retractions, boxes)

    def __getstate__(self) -> dict[str, Any]:
        """A form's key holds formulas by their identity, so it is found again after the copy."""
        return self.__dict__ | {"_table_of_form": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._table_of_form = {table.form.key(): table for table in self.tables}
