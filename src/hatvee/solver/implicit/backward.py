"""The two ends of a backward pass: from results to the variables and data, and from those to the given tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from hatvee.expr.inputs import tensor_library
from hatvee.groups import Array, Group, Manifold, Rn
from hatvee.groups.access import formulas_of
from hatvee.lazy import lazy
from hatvee.runtime.autodiff import needs_gradient
from hatvee.solver.implicit.inputs import Inputs, groups_of
from hatvee.solver.implicit.pullbacks import Output, RowsAt, Tangents
from hatvee.solver.space import Values
from hatvee.solver.system import System


class Cotangents:
    """Those of the variables, as `Tangents` lays them out, and those of each row's data, by group and place."""

    def __init__(self, variables: Array):
        self.variables = variables
        self.data: dict[tuple[int, int], Array] = {}


class Backward:
    """A system at some values. The coordinates of the masks `following` move with their start, as fixed ones do."""

    def __init__(self, system: System, values: Values, following: Mapping[type[Manifold], np.ndarray], inputs: Inputs):
        self.system = system
        self.workspace = inputs.workspace
        self.values = {M: self.workspace.numbers(params) for M, params in values.items()}
        self._following = following
        self._inputs = inputs
        self._data = [data for data in inputs.data if needs_gradient(data.items)]
        self._starts = [
            number
            for number, (M, places, params) in enumerate(inputs.starts)
            if needs_gradient(params) and following[M][places].any()
        ]

    @property
    def tensors(self) -> list[Array]:
        """Those that get a gradient."""
        return [data.items for data in self._data] + [self._inputs.starts[number].params for number in self._starts]

    @lazy
    def tangents(self) -> Tangents:
        return Tangents(self.system.space)

    @lazy
    def groups(self) -> list[RowsAt]:
        return [RowsAt(rows, self.values, self.tangents, self.workspace) for rows in groups_of(self.system)]

    # From results to the variables and data

    def nothing(self) -> Cotangents:
        return Cotangents(self.workspace.zeros((self.tangents.size,)))

    def from_values(self, cotangents: Sequence[Array]) -> Cotangents:
        """There is one cotangent for each manifold's `params`."""
        total = self.nothing()
        for (M, params), cotangent in zip(self.values.items(), cotangents, strict=True):
            coordinates = self.workspace.indices(self.tangents.coordinates(M))
            total.variables[coordinates] = formulas_of(M).pull_plus_right(params, self.workspace.numbers(cotangent))
        return total

    def add_rows(self, total: Cotangents, group: int, output: Output, cotangent: Array) -> None:
        """Add what a cotangent of each row's output gives."""
        places = sorted({data.place for data in self._data if data.group == group})
        pulled = self.groups[group].pull(output, self.workspace.numbers(cotangent), places)
        total.variables += pulled.variables
        for place, own in pulled.data.items():
            total.data[group, place] = total.data[group, place] + own if (group, place) in total.data else own

    def from_costs(self, cotangents: Sequence[Array]) -> Cotangents:
        """For each group of terms, there is a cotangent of each row's cost, or one for all."""
        total = self.nothing()
        for group, cotangent in enumerate(cotangents):
            at = self.groups[group]
            self.add_rows(total, group, Output(at.rows.kernels.square), cotangent * at.weights())
        return total

    # From those to the tensors

    def gradients(self, total: Cotangents) -> list[Array]:
        """One for each of `tensors`."""
        found = []
        for group, place, rows, items in self._data:
            if (group, place) not in total.data:
                found.append(self.workspace.zeros(tuple(items.shape)))
            else:
                found.append(_summed_to(items, total.data[group, place][rows]))
        return found + self._start_gradients(total.variables)

    def _start_gradients(self, variables: Array) -> list[Array]:
        if not self._starts:
            return []
        manifolds = {self._inputs.starts[number].manifold for number in self._starts}
        cotangents = {M: self._start_cotangent(M, variables) for M in manifolds}
        found = {}
        for number, (M, places, params) in reversed(list(enumerate(self._inputs.starts))):
            if M in cotangents:
                own = self.workspace.indices(places.ravel())
                if tensor_library(params):
                    found[number] = _summed_to(params, cotangents[M][own].reshape(*places.shape, M.param_size))
                cotangents[M][own] = 0.0  # since it has replaced the earlier starts
        return [found[number] for number in self._starts]

    def _start_cotangent(self, M: type[Manifold], variables: Array) -> Array:
        """A variable X = S K, where K is its free motion, goes to X Exp(Ad(K⁻¹) ε) as its start goes to S Exp(ε)."""
        workspace = self.workspace
        following = self._following[M]
        start = workspace.numbers(self._inputs.start[M])
        X = self.values[M]
        tangent = variables[workspace.indices(self.tangents.coordinates(M))] * workspace.numbers(following)
        if M is Rn(M.dof):
            return tangent * (start == X)  # or its bounds have clipped the start
        if issubclass(M, Group) and (following.any(axis=1) & ~following.all(axis=1)).any():
            Ad = M._of(X).between(M._of(start)).adjoint()
            tangent = (tangent[:, None] @ Ad)[:, 0]
        return formulas_of(M).pull_minus_right(start, tangent)


def _summed_to(tensor: Array, cotangents: Array) -> Array:
    """The cotangents of a batch, for a tensor that has an item for each or one for all."""
    if tuple(tensor.shape) == tuple(cotangents.shape):
        return cotangents
    return cotangents.sum(tuple(range(cotangents.ndim - tensor.ndim)))
