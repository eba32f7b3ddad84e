"""Covariances at a solution: blocks of H⁻¹, for H = Σ w JᵀJ, in right perturbations."""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee import memory
from hatvee.errors import InputError, SingularError
from hatvee.groups import Manifold
from hatvee.lazy import lazy
from hatvee.solver.system import Point, System
from hatvee.solver.variables import Variable, common_shape
from hatvee.sparse import Cholesky, Structure

COLUMNS = 48  # of H⁻¹ that `joint` solves for at once
SELECTED = 16  # numbers in those columns that cost as much as one from selected inversion


class Posterior:
    """The rows' Jacobians at a point. They are plain arrays, so this pickles without any residual function."""

    def __init__(self, system: System, point: Point):
        self._space, self._weights = system.space, point.weights
        self._cliques = [system.cliques(rows) for rows in system.rows]
        self._widths = [[M.dof for M in rows.manifolds] for rows in system.rows]
        self.linearized = [rows.linearized(point.values) for rows in system.rows]
        self._marginals: dict[type[Manifold], np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_factor"}

    @lazy
    def _factor(self) -> Cholesky:
        kept = [slice(None) if w is None else w > 0 for w in self._weights]  # rejected rows would only add fill
        H = Structure(self._space.sizes, [c[rows] for c, rows in zip(self._cliques, kept, strict=True)]).matrix()
        for group, ((r, J), w, rows) in enumerate(zip(self.linearized, self._weights, kept, strict=True)):
            H.add_rows(group, self._widths[group], J[rows], r[rows], None if w is None else w[rows])
        factor = H.cholesky()
        if not factor.factorize(fixed=self._space.fixed, freeze=True):
            raise SingularError("there is no covariance: a Jacobian is not finite at the solution")
        if count := len(factor.frozen):
            free = "1 direction is free, and moves" if count == 1 else f"{count:,} directions are free, and move"
            raise SingularError(
                f"there is no covariance: {free} {self._space.names(factor.free_blocks())}. "
                "Fix a variable or add a prior to hold them"
            )
        return factor

    def marginals(self, variable: Variable) -> np.ndarray:
        """Selected inversion gives a manifold's blocks all at once, so they are kept."""
        places, M = self._space.places(variable), variable.unknowns.kind.manifold
        if M not in self._marginals:
            blocks, factor = self._space.blocks[M], self._factor
            marginals = np.zeros((len(blocks), M.dof, M.dof))
            if (moving := blocks >= 0).any():
                marginals[moving] = factor.inverse_blocks(blocks[moving])
            self._marginals[M] = marginals
        return self._marginals[M].take(places, axis=0)

    def joint(self, variables: list[Variable]) -> np.ndarray:
        if not variables:
            raise InputError("joint got no variable; it needs at least one")
        parts = [self._coordinates(variable) for variable in variables]
        batch = common_shape(variables)
        index = np.concatenate([np.broadcast_to(part, batch + part.shape[-1:]) for part in parts], axis=-1)
        width = index.shape[-1]
        memory.require(18 * index.size * width, f"a joint covariance of shape {(*index.shape, width)}")
        index = index.reshape(-1, width)
        result = self._selected(index)
        self._solve_for_missing(index, result)
        np.copyto(result, result.mT, where=np.isnan(result))
        return ((result + result.mT) / 2).reshape(*batch, width, width)

    def _selected(self, index: np.ndarray) -> np.ndarray:
        """The covariances of each row of coordinates, with NaN for what is better solved for, or must be."""
        size, width = len(self._space.fixed), index.shape[-1]
        moving = index < size
        columns = len(np.unique(index[moving]))
        found: Any = np.nan
        if columns > max(2 * COLUMNS, SELECTED * index.size * width / max(size, 1)):
            safe = np.where(moving, index, 0)
            found = self._factor.inverse_entries(safe[:, :, None], safe[:, None, :])
        return np.where(moving[:, :, None] & moving[:, None, :], found, 0.0)

    def _solve_for_missing(self, index: np.ndarray, result: np.ndarray) -> None:
        """Fill each NaN or its mirror image, from the column of H⁻¹ that more of them lie in."""
        size, missing = len(self._space.fixed), np.isnan(result)
        demand = np.bincount(index.ravel(), missing.sum(-1).ravel())[index]
        chosen = (missing & (demand[:, :, None] >= demand[:, None, :])).any(-1)
        wanted = np.unique(index[chosen])
        for start in range(0, len(wanted), COLUMNS):
            columns = wanted[start : start + COLUMNS]
            inverse = np.zeros((size + 1, len(columns)))
            inverse[columns, np.arange(len(columns))] = 1.0
            inverse[:size] = self._factor.solve(inverse[:size])
            row, k = np.nonzero(chosen & (index >= columns[0]) & (index <= columns[-1]))
            result[row, k] = inverse[index[row], np.searchsorted(columns, index[row, k])[:, None]]

    def _coordinates(self, variable: Variable) -> np.ndarray:
        """Where each tangent coordinate lies in a step. Those of a fixed variable lie just past its end."""
        blocks, structure = self._space.blocks_of(variable), self._factor.matrix.structure
        index = structure.offsets[blocks][..., None] + np.arange(variable.unknowns.kind.manifold.dof)
        return np.minimum(index, structure.size)
