"""All the variables of a problem at one moment: where their values are kept, and where their tangents lie in a step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hatvee.groups import Array, Manifold, Rn
from hatvee.groups.access import formula_on, formulas_of
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.solver import bounds
from hatvee.solver.bounds import Box
from hatvee.solver.variables import Declaration, Placed, Variable, places_of
from hatvee.sparse import Pattern

# The `params` of all variables: one array (count, P) for each manifold, by place.
Values: TypeAlias = dict[type[Manifold], np.ndarray]
Retraction: TypeAlias = Callable[[Any, Array], Manifold]  # from an element and a tangent


class _Moving(NamedTuple):
    """The variables of one manifold that are not wholly fixed."""

    places: np.ndarray
    blocks: slice
    tangents: slice  # of a step


class Space:
    """Each variable that is not wholly fixed is one *block* of a step. Blocks go by manifold, and then by place."""

    def __init__(
        self,
        declared: dict[bytes, Placed],
        start: Values,
        fixed: Mapping[type[Manifold], np.ndarray],
        retractions: Mapping[type[Manifold], Retraction],
        boxes: Mapping[type[Manifold], Box] | None = None,
    ):
        """`fixed` has a mask (count, dof) of coordinates for each manifold. Only that may change later.

        `boxes` has the bounds (count, dof) of those spaces of vectors in which any variable has one.
        """
        self.boxes = boxes or {}
        self.declared = declared
        self.start = start
        self.blocks: dict[type[Manifold], np.ndarray] = {}  # of each variable, or -1
        self._moving: dict[type[Manifold], _Moving] = {}
        self._retractions = retractions

        block = offset = 0
        for M, mask in fixed.items():
            moving = np.arange(len(mask))
            self.blocks[M] = block + moving if block else moving
            if np.count_nonzero(mask):
                fixed_counts = np.bincount(np.flatnonzero(mask) // M.dof, minlength=len(mask))  # quicker than a sum
                moving = np.flatnonzero(fixed_counts < M.dof)
                self.blocks[M] = np.full(len(mask), -1)
                self.blocks[M][moving] = block + np.arange(len(moving))
            self._moving[M] = _Moving(
                moving, slice(block, block + len(moving)), slice(offset, offset + M.dof * len(moving))
            )
            block += len(moving)
            offset += M.dof * len(moving)

        self.sizes = np.empty(block, np.int64)  # of the blocks
        self.fixed = np.empty(offset, bool)  # the coordinates of a step that stay zero
        for M, (places, blocks, tangents) in self._moving.items():
            self.sizes[blocks] = M.dof
            self.fixed[tangents] = (fixed[M] if self.all_move(M) else fixed[M].take(places, axis=0)).ravel()

    def restricted(self, places: Mapping[type[Manifold], np.ndarray]) -> Space:
        """The space of only these variables. No handle names them there."""
        start = {M: self.start[M][own] for M, own in places.items()}
        fixed = {M: self.fixed_mask(M)[own] for M, own in places.items()}
        boxes = {M: self.boxes[M].picked(own) for M, own in places.items() if M in self.boxes}
        return Space({}, start, fixed, self._retractions, boxes)

    # Finding variables

    def all_move(self, M: type[Manifold]) -> bool:
        """Whether no variable of this manifold is wholly fixed."""
        return len(self._moving[M].places) == len(self.blocks[M])

    def moves(self, M: type[Manifold]) -> bool:
        """Whether any variable of this manifold is not wholly fixed."""
        return len(self._moving[M].places) > 0

    def places(self, variable: Variable) -> np.ndarray:
        """Where these variables are among the values of their manifold."""
        return places_of(variable, self.declared)

    def blocks_of(self, variable: Variable) -> np.ndarray:
        places = self.places(variable)
        return np.asarray(self.blocks[variable.kind.manifold][places])

    def coordinates(self, cliques: np.ndarray, widths: Sequence[int]) -> np.ndarray:
        """Where the tangents of each row of blocks lie in a step, (N, D). Those of block -1 lie just past its end."""
        return self._unjoined.coordinates(cliques, np.cumsum([0, *widths]))

    @property
    def offsets(self) -> np.ndarray:
        """Where each block begins in a step."""
        return self._unjoined.offsets

    def variables_in(self, chosen: np.ndarray) -> dict[Declaration, np.ndarray]:
        """The positions of the variables whose blocks are in this mask, for each declaration that has any."""
        chosen = np.append(chosen, False)  # for block -1
        found = {}
        for declaration, first in self.declared.values():
            blocks = self.blocks[declaration.kind.manifold][first : first + declaration.count]
            positions = np.flatnonzero(chosen[blocks])
            if len(positions):
                found[declaration] = positions
        return found

    def fixed_mask(self, M: type[Manifold]) -> np.ndarray:
        """The mask of fixed coordinates that this space was made with."""
        return self._fixed_masks[M]

    @lazy
    def _fixed_masks(self) -> dict[type[Manifold], np.ndarray]:
        masks = {}
        for M, (places, _, tangents) in self._moving.items():
            masks[M] = np.ones((len(self.blocks[M]), M.dof), bool)
            masks[M][places] = self.fixed[tangents].reshape(-1, M.dof)
        return masks

    @lazy
    def _unjoined(self) -> Pattern:
        return Pattern(self.sizes, [])

    # Values

    def shared_with(self, other: Space) -> dict[type[Manifold], int] | None:
        """How many variables of each manifold the other space has too. None if it has none of them.

        Declarations are only ever appended. So spaces of one problem, or of its copies, share their first ones.
        """
        unshared: Counter[type[Manifold]] = Counter()
        for declaration, _ in reversed(other.declared.values()):
            if declaration.key in self.declared:
                break
            unshared[declaration.kind.manifold] += declaration.count
        else:
            return None
        return {M: len(start) - unshared[M] for M, start in other.start.items() if M in self.start}

    def has_retraction(self, M: type[Manifold]) -> bool:
        """Whether the user has replaced this manifold's plus."""
        return M in self._retractions

    def plus(self, values: Values, step: np.ndarray) -> Values:
        """X ⊕ δ for every block, cut off at the bounds."""
        moved = dict(values)
        for M, (places, _, tangents) in self._moving.items():
            if not len(places):
                continue
            delta = step[tangents].reshape(-1, M.dof)
            if len(places) == len(values[M]):
                moved[M] = self._retract(M, values[M], slice(None), delta)
                continue
            contiguous = places[-1] - places[0] < len(places)
            rows = slice(places[0], places[-1] + 1) if contiguous else places
            moved[M] = values[M].copy()
            moved[M][rows] = self._retract(M, values[M], rows, delta)
        return moved

    def _retract(
        self, M: type[Manifold], params: np.ndarray, rows: slice | np.ndarray, delta: np.ndarray
    ) -> np.ndarray:
        """Every trial point is made here, so none lies outside the bounds."""
        own = params[rows] if isinstance(rows, slice) else params.take(rows, axis=0)  # which is quicker than indexing
        box = self.boxes[M].picked(rows) if M in self.boxes else None
        if box and M not in self._retractions:
            return bounds.moved(own, delta, *box)
        reached = self.retraction(M).call(own, delta)
        return box.clip(reached) if box else reached

    def retraction(self, M: type[Manifold]) -> Formula:
        """From `params` and a tangent to the `params` that a step reaches, if no bound is in its way."""
        return _compiled(M, self._retractions[M]) if M in self._retractions else formulas_of(M).plus_right

    def clipped(self, values: Values) -> Values:
        """The nearest values within the bounds."""
        return values | {M: box.clip(values[M]) for M, box in self.boxes.items()}

    def room(self, values: Values) -> Box:
        """The bounds of a step from these values."""
        room = Box.unlimited(self.fixed.shape)
        for M, box in self.boxes.items():
            places, _, tangents = self._moving[M]
            room.lower[tangents] = (box.lower - values[M])[places].ravel()
            room.upper[tangents] = (box.upper - values[M])[places].ravel()
        return room

    def magnitudes(self, values: Values) -> np.ndarray:
        """For each coordinate of a step, the size of the numbers that it is added to."""
        result = np.empty(len(self.fixed))
        for M, (places, _, tangents) in self._moving.items():
            result[tangents] = magnitudes_of(M, values[M].take(places, axis=0)).ravel()
        return result


def magnitudes_of(M: type[Manifold], params: np.ndarray) -> np.ndarray:
    """For each coordinate of these variables' tangents, the size of the numbers that it is added to."""
    if M is Rn(M.dof):
        return abs(params)
    return np.repeat(np.sqrt(np.einsum("...i,...i->...", params, params))[..., None], M.dof, axis=-1)


def overwritten(rows: np.ndarray, changes: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The rows with new values at some places. None of the arrays may change later, so a whole one is not copied."""
    if not changes:
        return rows
    places, values = changes[-1]
    if values.shape == rows.shape and (places[1:] > places[:-1]).all():
        return values
    rows = rows.copy()
    for places, values in changes:
        rows[places] = values
    return rows


@lru_cache(maxsize=64)
def _compiled(M: type[Manifold], retraction: Retraction) -> Formula:
    return formula_on(M, "retraction", retraction, M, (M.dof,))
