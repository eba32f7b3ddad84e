"""Rows of the linear model r + J δ, and products with their Jacobian."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hatvee.lazy import lazy
from hatvee.solver.space import Space


@dataclass(frozen=True, eq=False)
class LinearRows:
    """N whitened rows of one form. The columns of J are the tangents of a row's variables, end to end."""

    r: np.ndarray  # (N, m)
    J: np.ndarray  # (N, m, D)
    weights: np.ndarray | None  # (N,), from the loss; None if all are 1
    cliques: np.ndarray  # (N, K): the block of each variable, or -1 if it is wholly fixed
    widths: list[int]  # the number of columns of each variable
    space: Space

    @lazy
    def coordinates(self) -> np.ndarray:
        """Where each column of J lies in a step, (N, D). Those of wholly fixed variables lie just past its end."""
        return self.space.coordinates(self.cliques, self.widths)

    def times(self, X: np.ndarray) -> np.ndarray:
        """J X without the weights, (N, m, k), for k steps X of shape (size, k)."""
        padded = np.concatenate([X, np.zeros((1, X.shape[1]))])
        return self._finite_J @ padded.take(self.coordinates, axis=0)

    def transpose_times(self, V: np.ndarray) -> np.ndarray:
        """JᵀV without the weights, (size, k), for V of shape (N, m, k)."""
        size = len(self.space.fixed)
        k = V.shape[-1]
        entries = k * self.coordinates[:, :, None] + np.arange(k)
        products = self._finite_J.swapaxes(1, 2) @ V
        return np.bincount(entries.ravel(), products.ravel(), (size + 1) * k).reshape(size + 1, k)[:size]

    def picked(self, rows: slice | np.ndarray) -> LinearRows:
        """Some of the rows."""
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, r=self.r[rows], J=self.J[rows], weights=weights, cliques=self.cliques[rows])

    def weighted(self) -> LinearRows:
        """The rows times the roots of their weights, so that H = JᵀJ. Wholly fixed variables get zero columns."""
        if self.weights is None:
            return replace(self, J=self._without_fixed())
        root = np.sqrt(np.maximum(self.weights, 0.0))[:, None]
        return replace(self, r=root * self.r, J=root[:, None] * self._without_fixed(), weights=None)

    @lazy
    def _finite_J(self) -> np.ndarray:
        """J for products, in which the columns of wholly fixed variables play no part. Those need not be finite."""
        rows = np.flatnonzero(self.cliques < 0) // len(self.widths)
        return self.J if np.isfinite(self.J[rows]).all() else self._without_fixed()

    def _without_fixed(self) -> np.ndarray:
        """J with zeros in the columns of wholly fixed variables."""
        moving = self.cliques >= 0
        return self.J if moving.all() else np.where(moving.repeat(self.widths, axis=1)[:, None], self.J, 0.0)
