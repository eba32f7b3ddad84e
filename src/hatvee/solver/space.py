"""All the unknowns of a problem: where their values are kept, and where their tangents lie in a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.groups import Manifold, Rn
from hatvee.runtime import Formula
from hatvee.solver.rows import Values
from hatvee.solver.variables import Unknowns, Variable

LISTED = 6  # names in a message


class Space:
    """The unknowns of each manifold lie end to end. Each that is not wholly fixed is one block of a step."""

    def __init__(self, declared: Iterable[tuple[Unknowns, np.ndarray]], retractions: Mapping[Any, Callable[..., Any]]):
        """Each of `declared` comes with a mask (count, dof) of its fixed coordinates."""
        self.unknowns: dict[bytes, Unknowns] = {}
        self._first: dict[bytes, int] = {}
        self._retractions = retractions
        parts: dict[type[Manifold], list[tuple[np.ndarray, np.ndarray]]] = {}
        counts: dict[type[Manifold], int] = {}
        for unknowns, fixed in declared:
            M = unknowns.kind.manifold
            self.unknowns[unknowns.key], self._first[unknowns.key] = unknowns, counts.get(M, 0)
            counts[M] = counts.get(M, 0) + len(fixed)
            parts.setdefault(M, []).append((unknowns.start, fixed))

        self.start: Values = {}
        self.blocks: dict[type[Manifold], np.ndarray] = {}  # of each unknown, or -1
        self._moving: dict[type[Manifold], tuple[np.ndarray, slice]] = {}  # their places, and part of a step
        sizes, masks, block, offset = [np.zeros(0, int)], [np.zeros(0, bool)], 0, 0
        for M, pairs in parts.items():
            self.start[M], fixed = map(np.concatenate, zip(*pairs, strict=True)) if len(pairs) > 1 else pairs[0]
            moving = np.flatnonzero(np.bincount(np.flatnonzero(fixed) // M.dof, minlength=len(fixed)) < M.dof)
            self.blocks[M] = np.full(len(fixed), -1)
            self.blocks[M][moving] = block + np.arange(len(moving))
            self._moving[M] = moving, slice(offset, offset + M.dof * len(moving))
            block, offset = block + len(moving), offset + M.dof * len(moving)
            sizes.append(np.full(len(moving), M.dof))
            masks.append(fixed.take(moving, axis=0).ravel())
        self.sizes = np.concatenate(sizes)
        self.fixed = np.concatenate(masks)  # the coordinates of a step that stay zero

    def places(self, variable: Any) -> np.ndarray:
        """Where these unknowns are among the values of their manifold."""
        if not isinstance(variable, Variable) or variable.unknowns.key not in self._first:
            raise InputError(f"{variable!r:.80} is not a variable of this problem")
        first = self._first[variable.unknowns.key]
        return np.asarray(variable.positions + first) if first else variable.positions

    def blocks_of(self, variable: Variable) -> np.ndarray:
        places = self.places(variable)
        return np.asarray(self.blocks[variable.unknowns.kind.manifold][places])

    def started_from(self, other: Space, values: Values) -> Values | None:
        """The start, with the `values` of the unknowns that the other space has too. None if it has none of them."""
        shared = [(key, unknowns) for key, unknowns in self.unknowns.items() if key in other.unknowns]
        start = {M: rows.copy() for M, rows in self.start.items()}
        for key, unknowns in shared:
            M, count, here, there = unknowns.kind.manifold, len(unknowns.start), self._first[key], other._first[key]
            start[M][here : here + count] = values[M][there : there + count]
        return start if shared else None

    def plus(self, values: Values, step: np.ndarray) -> Values:
        """X ⊕ δ for every block."""
        moved = dict(values)
        for M, (moving, part) in self._moving.items():
            retract = _compiled(M, self._retractions[M]) if M in self._retractions else M._run.plus_right
            if len(moving) == len(values[M]):
                moved[M] = retract.call(values[M], step[part].reshape(-1, M.dof))
            elif len(moving):
                rows = slice(moving[0], moving[-1] + 1) if moving[-1] - moving[0] < len(moving) else moving
                moved[M] = values[M].copy()
                moved[M][rows] = retract.call(values[M][rows], step[part].reshape(-1, M.dof))
        return moved

    def magnitudes(self, values: Values) -> np.ndarray:
        """For each coordinate of a step, the size of the numbers that it is added to."""
        result = np.empty(len(self.fixed))
        for M, (moving, part) in self._moving.items():
            params = values[M].take(moving, axis=0)
            squares = params**2 if M is Rn(M.dof) else np.einsum("ij,ij->i", params, params).repeat(M.dof)
            result[part] = np.sqrt(squares).ravel()
        return result

    def names(self, blocks: np.ndarray) -> str:
        """These blocks in the user's words."""
        chosen, words = np.zeros(len(self.sizes) + 1, bool), []
        chosen[blocks] = True
        for unknowns in self.unknowns.values():
            hits = np.flatnonzero(chosen[self.blocks_of(unknowns.handle())])
            if len(hits) == len(unknowns.start) > LISTED:
                words.append(f"all {len(hits):,} of {unknowns.name}")
            elif len(hits):
                rest = f" and {len(hits) - LISTED:,} more of {unknowns.name}" if len(hits) > LISTED else ""
                words.append(", ".join(map(unknowns.label, hits[:LISTED].tolist())) + rest)
        rest = f" and {len(words) - 2 * LISTED:,} more variables" if len(words) > 2 * LISTED else ""
        return ", ".join(words[: 2 * LISTED]) + rest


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
def _compiled(M: type[Manifold], retraction: Callable[..., Any]) -> Formula:
    return M._formula("retraction", retraction, M, (M.dof,))
