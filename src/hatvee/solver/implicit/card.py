"""Many small parts whose data lie on a CUDA card. Their rows are evaluated there, forward and backward."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from hatvee.expr import Shape
from hatvee.groups import Array
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.runtime.libraries import to_numpy
from hatvee.solver.bounds import is_blocked
from hatvee.solver.implicit.gauss_newton import GaussNewton
from hatvee.solver.implicit.pullbacks import Tangents
from hatvee.solver.implicit.workspace import ByPart, Workspace
from hatvee.solver.lanes import Family, find_families
from hatvee.solver.lanes.card import CardDriver, Unrolled
from hatvee.solver.lanes.factor import Factor
from hatvee.solver.lanes.state import Layout
from hatvee.solver.rows import Rows
from hatvee.solver.solution import Solution
from hatvee.solver.space import Values
from hatvee.solver.system import System

FEWEST = 64  # parts; fewer leave nearly all of a card idle


def suits_a_card(system: System) -> bool:
    """Whether it has many parts, and all of them fit the lanes."""
    if system.constraints or system.partition.count < FEWEST:
        return False
    return sum(len(family.parts) for family in _families(system)) == np.count_nonzero(system.partition.row_counts)


def _families(system: System) -> list[Family]:
    return find_families(system, np.flatnonzero(system.partition.row_counts))


class CardRows(Rows):
    """Rows whose data are tensors on a card. The few that the general loop or a covariance needs are fetched."""

    def _arguments(self, values: Values) -> list[np.ndarray]:
        return super()._arguments(values)[: len(self.places)] + self._fetched

    @lazy
    def _fetched(self) -> list[np.ndarray]:
        return [np.asarray(to_numpy(items), order="C") for items in self.data]


class Card(Workspace):
    """Tensors of float64 on a card."""

    xp = torch

    def __init__(self, device: torch.device):
        self._device = device

    def numbers(self, array: Array) -> Array:
        tensor = array.detach() if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array))
        return tensor.to(self._device, torch.float64)

    def indices(self, array: np.ndarray) -> Array:
        return torch.from_numpy(np.array(array)).to(self._device)

    def take(self, array: Array, places: np.ndarray) -> Array:
        return array[self.indices(places)]

    def zeros(self, shape: Shape) -> Array:
        return torch.zeros(shape, dtype=torch.float64, device=self._device)

    def totals(self, places: Array, numbers: Array, length: int) -> Array:
        return self.zeros((length,)).index_add_(0, places, numbers)

    def by_part(self, owners: np.ndarray, parts: int) -> ByPart:
        return _Scattered(self, self.indices(owners), parts)

    def with_data(self, rows: Rows, data: list[Array]) -> Rows:
        return replace(CardRows(*(getattr(rows, field.name) for field in fields(rows))), data=data)

    def gauss_newton(self, solution: Solution) -> GaussNewton:
        return _DenseGaussNewton(self, solution._system, solution._values)


class _Scattered(NamedTuple):
    card: Card
    owners: Array
    parts: int

    def total(self, numbers: Array) -> Array:
        return self.card.totals(self.owners, numbers.double(), self.parts)

    def spread(self, by_part: Array) -> Array:
        return by_part[self.owners]


class _Blocks(NamedTuple):
    """The matrices of a family's parts."""

    layout: Layout
    coordinates: Array  # in a step, (P, n)
    triangles: Array


class _DenseGaussNewton:
    """A `GaussNewton` with a small dense matrix for each part."""

    def __init__(self, card: Card, system: System, values: Values):
        space = system.space
        tangents = Tangents(space)
        self._card = card
        self._blocks = []
        self.multipliers: list[Array] = []
        self.diagonal = card.zeros(space.fixed.shape)
        gradient = card.zeros(space.fixed.shape)
        for family in _families(system):
            layout = family.layout
            variables = list(zip(layout.manifolds, family.places, strict=True))
            points = np.hstack([values[M][places] for M, places in variables])
            states = CardDriver(family, values, tolerance=0.0).states_at(family.parts, points)
            coordinates = card.indices(np.hstack([tangents.coordinates(M, places) for M, places in variables]))
            triangles = states[:, layout.fields.trial_matrix]
            on_diagonal = layout.square(np.arange(triangles.shape[1])).diagonal()
            self.diagonal[coordinates] = triangles[:, card.indices(on_diagonal)]
            gradient[coordinates] = states[:, layout.fields.trial_gradient]
            self._blocks.append(_Blocks(layout, coordinates, triangles))
        self.held = space.fixed
        if space.boxes:
            room = space.room(values)
            self.held = space.fixed | is_blocked(0.0, *room, to_numpy(gradient)) | (room.lower == room.upper)
        self._held_on_card = card.numbers(self.held)

    def solve(self, b: Array) -> Array:
        x = self._card.zeros(b.shape)
        for layout, coordinates, triangles in self._blocks:
            x[coordinates] = _solver(layout)(triangles, self._held_on_card[coordinates], b[coordinates])
        return x

    def reactions(self, b: Array) -> list[Array]:
        return []


@lru_cache(maxsize=256)
def _solver(layout: Layout) -> Formula:
    def solve(triangle: Array, held: Array, b: Array) -> Array:
        return Factor(layout.square(triangle), held > 0).solve(b)

    return Unrolled(solve, layout.shapes["matrix"], (layout.size,), (layout.size,))
