"""The chordal cost as a quadratic form.

With each pose as the k rows Xᵢ = [Rᵢ tᵢ]ᵀ, the cost is tr(XᵀMX). The best translations are linear in the rotations
Yᵢ = Rᵢᵀ, which leaves tr(YᵀQY). Q is dense, so it is known only by its products.

Arrays X have shape (n, k, r) and arrays Y shape (n, d, r), for any number r of columns. Without translations, k = d.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.lazy import lazy
from hatvee.posegraph.network import Network
from hatvee.posegraph.objectives import chordal_rows, rotation
from hatvee.solver.krylov import dot
from hatvee.sparse import Cholesky, Structure

PRECONDITIONER_SHIFT = 1e-6  # the part of the diagonal that makes M definite


class ChordalForm:
    """M and Q, divided by `unit`² so that nothing overflows.

    The held poses of a part move as one body, in the relative places that `poses` gives them. The lowest of them is
    the part's *anchor*, and stands in for the others.
    """

    def __init__(self, network: Network, poses: Any):
        weights = network.chordal_weights()
        n = len(poses)
        self.d = rotation(poses).point_size
        self.k = weights.shape[1]
        held = network.held[:n]  # a landmark that nothing sights is left out
        part = network.part[:n]
        anchor_of_part = np.full(n, n)
        np.minimum.at(anchor_of_part, part[held], np.flatnonzero(held))
        self.anchor = anchor_of_part[part]
        self.stand_in = np.where(held, self.anchor, np.arange(n))

        i, j = network.nodes[0]
        left = self._seen_from_stand_ins(poses, i, network.measurements[0].value.as_matrix())
        right = self._seen_from_stand_ins(poses, j, np.tile(np.eye(self.k), (len(j), 1, 1)))
        J = chordal_rows(weights, left, right)
        self.unit = float(abs(J).max())
        self._J = J / self.unit
        self._ends = self.stand_in[np.column_stack([i, j])]

        self.structure = Structure(np.full(n, self.k), [self._ends, np.arange(n)[:, None]])  # group 1 is the diagonal
        self.M = self.structure.matrix()
        self.M.add_rows(0, (self.k, self.k), self._J, np.zeros((len(i), self.k)))
        self.diagonal = self.M.diagonal().reshape(n, self.k)
        self.rotation_trace = float(self.diagonal[:, : self.d].sum())  # the scale of rounding errors in the cost

        # Masks of M's coordinates. Shifting a whole part changes no cost, so its anchor's translation is always held.
        self.is_rotation = np.tile(np.arange(self.k) < self.d, n)
        self.is_held = held.repeat(self.k)
        self.is_held_translation = self.is_held & ~self.is_rotation

    def _seen_from_stand_ins(self, poses: Any, ends: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """The B with X[stand-in] B = X[end] A, for each of the matrices A. They are overwritten."""
        rows = np.flatnonzero(self.stand_in[ends] != ends)
        if len(rows):
            offsets = poses[self.stand_in[ends[rows]]].between(poses[ends[rows]])
            matrices[rows] = offsets.as_matrix() @ matrices[rows]
        return matrices

    def padded(self, Y: np.ndarray) -> np.ndarray:
        """The X with these rotations and zero translations."""
        X = np.zeros((len(Y), self.k, Y.shape[2]))
        X[:, : self.d] = Y
        return X

    def with_translations(self, Y: np.ndarray) -> np.ndarray:
        """The X with these rotations and the best translations."""
        X = self.padded(Y)
        if self.k > self.d:
            X[:, -1] = -self._laplacian.solve(self._times_m(X)[:, -1])
        return X

    def times_q(self, Y: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._times_m(self.with_translations(Y))[:, : self.d])

    def cost_and_product(self, X: np.ndarray) -> tuple[float, np.ndarray]:
        """tr(XᵀMX) and MX by way of the residuals, which keeps the digits that M loses."""
        residuals = self._J @ X.take(self._ends, axis=0).reshape(len(self._J), -1, X.shape[2])
        size = X[0].size
        entries = self._ends[:, :, None] * size + np.arange(size)
        MX = np.bincount(entries.ravel(), (self._J.swapaxes(1, 2) @ residuals).ravel(), X.size)
        return dot(residuals, residuals), MX.reshape(X.shape)

    def solve(self, factor: Cholesky, Y: np.ndarray) -> np.ndarray:
        """From the factor of a matrix like M, the inverse of its Q times Y."""
        X = self.padded(Y)
        return factor.solve(X.reshape(-1, X.shape[2])).reshape(X.shape)[:, : self.d]

    def precondition(self, Y: np.ndarray) -> np.ndarray:
        """About Q⁻¹Y."""
        return self.solve(self._preconditioner, Y)

    def _times_m(self, X: np.ndarray) -> np.ndarray:
        return (self.M @ X.reshape(-1, X.shape[2])).reshape(X.shape)

    @lazy
    def _laplacian(self) -> Cholesky:
        """The factor of the translations' block of M."""
        L = self.structure.resized(1).matrix()
        L.add_rows(0, (1, 1), self._J[:, -1:, self.d :: self.k], np.zeros((len(self._J), 1)))
        factor = L.cholesky()
        factor.factorize(fixed=self.is_held[:: self.k], freeze=True)
        return factor

    @lazy
    def _preconditioner(self) -> Cholesky:
        factor = self.M.cholesky()
        shift = PRECONDITIONER_SHIFT * self.diagonal.ravel() * self.is_rotation
        factor.factorize(shift, self.is_held_translation, freeze=True)
        return factor
