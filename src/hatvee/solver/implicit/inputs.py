"""The tensors that a problem was given. Its store holds zeros in their places, which are filled in for a solve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hatvee.expr.inputs import tensor_library
from hatvee.groups import Array
from hatvee.groups.access import formulas_of
from hatvee.runtime import autodiff
from hatvee.runtime.autodiff import Autodiff
from hatvee.solver.implicit.workspace import HOST, Workspace
from hatvee.solver.rows import Rows
from hatvee.solver.space import Values
from hatvee.solver.starts import GivenStart, starting_values
from hatvee.solver.system import System
from hatvee.solver.terms import BoundTerm, Term


@dataclass
class Tensors:
    """Those of a problem as it is being built."""

    starts: list[GivenStart] = field(default_factory=list)
    data: dict[Term, dict[int, Array]] = field(default_factory=dict)  # by the place among a row's data

    def set_aside(self, bound: BoundTerm) -> BoundTerm:
        """The term with zeros in place of its tensors."""
        tensors = {place: items for place, items in enumerate(bound.data) if type(items) is not np.ndarray}
        if not tensors:
            return bound
        self.data[bound.term] = tensors
        shapes = [*bound.residual.formula.shapes[len(bound.variables) :], tuple(bound.data[-1].shape[-1:])]
        data = [np.zeros(shapes[place]) if place in tensors else items for place, items in enumerate(bound.data)]
        return replace(bound, data=data)

    def inputs(self, system: System, initial: Sequence[GivenStart]) -> Inputs | None:
        """Those of a solve of this system from these starts. None if it has no tensors."""
        starts = [*self.starts, *initial]
        data = list(self._find_data(system)) if self.data else []
        tensors = [start.params for start in starts if tensor_library(start.params)] + [own.items for own in data]
        library = autodiff.find(tensors)
        if library is None:
            return None
        like = library.common(tensors)
        start = starting_values(system.space, list(map(_on_host, starts)))
        return Inputs(starts, data, start, library, like, _workspace(system, like))

    def _find_data(self, system: System) -> Iterator[GivenData]:
        for group, rows in enumerate(groups_of(system)):
            first = 0
            for term in rows.terms:
                for place, items in self.data.get(term, {}).items():
                    yield GivenData(group, place, slice(first, first + term.count), items)
                first += term.count

    def __deepcopy__(self, memo: object) -> Tensors:
        """The tensors themselves never change, and a copy of one would lose its gradient."""
        return Tensors(list(self.starts), dict(self.data))


class GivenData(NamedTuple):
    """A tensor with one item for some rows, or one for each."""

    group: int  # among the system's rows, and then its constraints
    place: int  # among a row's data
    rows: slice
    items: Array


def groups_of(system: System) -> list[Rows]:
    return system.rows + (system.constraints.groups if system.constraints else [])


@dataclass(frozen=True, eq=False)
class Inputs:
    """The tensors of one solve."""

    starts: list[GivenStart]  # a later one replaces an earlier one, and may be a NumPy array
    data: list[GivenData]
    start: Values  # of all variables, in main memory, and not yet clipped to their bounds
    autodiff: Autodiff
    like: Array  # has the dtype and the device of the results
    workspace: Workspace

    def any_needs_gradient(self) -> bool:
        return any(map(autodiff.needs_gradient, [own.params for own in self.starts] + [own.items for own in self.data]))

    def filled(self, system: System) -> System:
        """The system with all its data in the workspace."""
        workspace = self.workspace
        groups = groups_of(system)
        columns = [list(map(workspace.numbers, rows.data)) for rows in groups]
        copied = set()
        for group, place, own, items in self.data:
            rows = groups[group]
            if len(rows.terms) == 1:
                columns[group][place] = workspace.numbers(items)
                continue
            if (group, place) not in copied:
                copied.add((group, place))
                item_shape = rows.kernels.square.shapes[len(rows.places) + place]
                columns[group][place] = workspace.copy(rows.data[place], (rows.count, *item_shape))
            columns[group][place][own] = workspace.numbers(items)
        filled = list(map(workspace.with_data, groups, columns))
        terms = len(system.rows)
        constraints = system.constraints and replace(system.constraints, groups=filled[terms:])
        return System(system.space, filled[:terms], system, constraints)


def _on_host(start: GivenStart) -> GivenStart:
    params = HOST.numbers(start.params)
    if start.params.dtype.itemsize < 8:
        params = formulas_of(start.manifold).from_params.call(params)  # back onto the manifold, to all the new digits
    return start._replace(params=params)


def _workspace(system: System, like: Array) -> Workspace:
    if _is_on_card(like):
        from hatvee.solver.implicit import card

        if card.suits_a_card(system):
            return card.Card(like.device)
    return HOST


def _is_on_card(tensor: Array) -> bool:
    return tensor_library(tensor) == "torch" and tensor.is_cuda
