"""The semidefinite relaxation of the chordal cost, after SE-Sync (Rosen, Carlone, Bandeira and Leonard 2019).

With each pose as the rows Xᵢ = [Rᵢ tᵢ]ᵀ, the cost is tr(XᵀMX). The best translations are linear in the rotations Y,
which leaves tr(YᵀQY). The relaxation lets each Yᵢ have r ≥ d columns, and keeps only YᵢYᵢᵀ = I.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hatvee.lazy import lazy
from hatvee.posegraph.network import Network
from hatvee.posegraph.objectives import chordal_rows, rotation
from hatvee.solver.steps import dot
from hatvee.sparse import Cholesky, Structure

EPSILON = float(np.finfo(float).eps)
MARGIN = 4 * EPSILON  # the part of the diagonal that is given up for the rounding of a factorisation
SPARE = 1e-6  # and the part of the cost that is given up for any other rounding
GROWTH = 7.0
SHIFTS = SPARE * GROWTH ** np.arange(8)  # the values of ηdn that are tried, as parts of the cost
INVERSE_ITERATIONS = 40
CONJUGATE_STEPS = 100
LIFT, SETTLING = 3, 30  # columns that `lifted` adds, and products with Q after `rounded` has removed one
DECREASE = 1e-9  # the part of the cost that a step must promise


class Bound(NamedTuple):
    """What the multipliers at some Y prove."""

    cost: float  # at Y
    lower: float  # no poses cost less
    rounding: float  # about the most that rounding can take from `lower`


class Relaxation:
    """Arrays Y have shape (n, d, r). The fixed poses of a part move as one body, for which its `anchor` stands."""

    def __init__(self, network: Network, poses: Any):
        weights, ((i, j),), n = network.chordal_weights(), network.nodes, len(poses)
        self.d, self.k = rotation(poses).point_size, weights.shape[1]
        held, part, anchor = network.held[:n], network.part[:n], np.full(n, n)  # a stray landmark is left out
        np.minimum.at(anchor, part[held], np.flatnonzero(held))
        self.anchor = anchor[part]
        self.stand_in = np.where(held, self.anchor, np.arange(n))
        left, right = network.measurements[0].value.as_matrix(), np.tile(np.eye(self.k), (len(i), 1, 1))
        for matrices, end in (left, i), (right, j):
            if len(rows := np.flatnonzero(self.stand_in[end] != end)):
                matrices[rows] = poses[self.anchor[end[rows]]].between(poses[end[rows]]).as_matrix() @ matrices[rows]
        J = chordal_rows(weights, left, right)
        self._unit = float(abs(J).max())  # only a Bound is in the true unit, so nothing overflows on the way
        J /= self._unit
        self._J, self._ends = J, self.stand_in[np.column_stack([i, j])]

        structure = Structure(np.full(n, self.k), [self._ends, np.arange(n)[:, None]])
        self.M, self._S = structure.matrix(), structure.matrix()
        self.M.add_rows(0, (self.k, self.k), J, np.zeros((len(i), self.k)))
        self._diagonal, self._shifted = self.M.diagonal().reshape(n, self.k), self._S.cholesky()
        self._rotational = np.tile(np.arange(self.k) < self.d, n)
        self._held = held.repeat(self.k)
        self._pinned = self._held & ~self._rotational  # a part's translation changes no cost
        self._scale, self._products = float(self._diagonal[:, : self.d].sum()), 0
        if self.k > self.d:
            laplacian = structure.resized(1).matrix()
            laplacian.add_rows(0, (1, 1), J[:, -1:, self.d :: self.k], np.zeros((len(i), 1)))
            self._laplacian = laplacian.cholesky()
            self._laplacian.factorize(fixed=held, freeze=True)

    def bound(self, Y: np.ndarray) -> Bound:
        """Weak duality. For any symmetric Λᵢ and any η, let S = M - Λ + ηI, with Λ and η on the rotations only.

        Any poses can be moved to X + D with D = 0 at the anchors, and then cost tr(XᵀMX + 2DᵀSX + DᵀSD). If S without
        the anchors has a Cholesky factor, no D gains more than tr(GᵀS⁻¹G), where G = SX. So Y need not be critical.
        The Λᵢ are its multipliers, and η grows until the whole of S is definite, when the gain is at most ηdn.
        """
        X, d, count = self._with_translations(Y), self.d, len(Y) * self.d
        cost, MX = self._cost(X)
        multipliers = np.zeros((len(Y), self.k, self.k))
        multipliers[:, :d, :d] = _symmetric(MX[:, :d] @ Y.mT)
        self._S.values[:] = self.M.values
        self._S.add_elements(1, (self.k,), -multipliers)
        margin, slope = MARGIN * self._diagonal.ravel(), MX - multipliers @ X
        rounding, gain = MARGIN * float(np.einsum("nk,nkr,nkr->", self._diagonal, X, X)), cost
        for shift in SHIFTS * cost / count:
            if self._shifted.factorize(shift * self._rotational - margin, self._held):
                G = (slope + shift * self._padded(Y)).reshape(-1, Y.shape[2])
                if (gain := min(gain, _dot(G, self._shifted.solve(G)))) <= shift * count:
                    break
        lower = max((1 - SPARE) * cost - gain - float(np.sqrt(MARGIN * rounding * cost)), 0.0)
        return Bound(*(value * self._unit * self._unit for value in (cost, lower, rounding)))

    def escape(self, Y: np.ndarray) -> np.ndarray | None:
        """A lower point with one more column, along the lowest eigenvector of the S that `bound` has just formed."""
        cost = _dot(Y, self._times_q(Y))
        shift = max(SHIFTS[0] * cost, EPSILON * self._scale) / (len(Y) * self.d)
        while not self._shifted.factorize(shift * self._rotational, self._pinned):
            if not 0 < (shift := shift * GROWTH) < np.inf:
                return None
        v = np.random.default_rng(0).standard_normal((*Y.shape[:2], 1))
        for _ in range(INVERSE_ITERATIONS):
            v = self._solve(self._shifted, v)
            v /= abs(v).max()
        v /= np.sqrt(_dot(v, v))
        for length in np.sqrt(len(Y)) / 2 ** np.arange(20):
            trial = _orthonormal(np.concatenate([Y, length * v], axis=2))
            if _dot(trial, self._times_q(trial)) < cost:
                return trial
        return None

    def lifted(self, Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random point nearby with more columns, in which a loop that is wound wrongly can unwind."""
        return _orthonormal(np.concatenate([Y, rng.normal(0, 0.3, (*Y.shape[:2], LIFT))], axis=2))

    def rounded(self, Y: np.ndarray, R: Any) -> Any:
        """Rotations like Y that agree with R at the anchors. Each part gives up its weakest columns in turn."""
        while (r := Y.shape[2]) > self.d:
            gram = np.zeros((len(Y), r, r))
            np.add.at(gram, self.anchor, Y.mT @ Y)
            anchors, part = np.unique(self.anchor, return_inverse=True)
            Y = Y @ np.linalg.eigh(gram[anchors])[1][part, :, 1:]
            Y = self.minimize(_orthonormal(Y), SETTLING) if r - 1 > self.d else Y
        Y[np.bincount(self.anchor, np.linalg.det(Y))[self.anchor] < 0, :, 0] *= -1
        found = R.from_matrix(Y.mT, project=True)
        return R[self.anchor] @ found[self.anchor].between(found)

    def minimize(self, Y: np.ndarray, products: int) -> np.ndarray:
        """Towards a critical point by trust regions (Absil, Baker and Gallivan 2007), in so many products with Q."""
        QY, last = self._times_q(Y), self._products + products
        radius = np.sqrt(abs(cost := _dot(Y, QY))) / 4
        while self._products < last:
            step, promised, inside = self._step(Y, QY, radius, last - self._products)
            trial = _orthonormal(Y + step)
            gain = cost - _dot(trial, product := self._times_q(trial))
            if gain > 0:
                Y, QY, cost = trial, product, cost - gain
            if promised <= DECREASE * cost + EPSILON * self._scale:
                break
            radius *= 0.25 if gain < 0.25 * promised else 2 if gain > 0.75 * promised and not inside else 1
        return Y

    def _step(self, Y: np.ndarray, QY: np.ndarray, radius: float, products: int) -> tuple[np.ndarray, float, bool]:
        """Steihaug's conjugate gradients: a step, the decrease that it promises, and whether it stays inside."""
        multipliers = _symmetric(QY @ Y.mT)
        residual = multipliers @ Y - QY
        step, direction = np.zeros_like(Y), _tangent(Y, self._solve(self._preconditioner, residual))
        first = error = _dot(residual, direction)
        promised, ss, sd, dd = 0.0, 0.0, 0.0, error  # products of step and direction, in the preconditioner's norm
        for _ in range(min(CONJUGATE_STEPS, products)):
            if error <= 1e-3 * first or error <= 0:
                break
            product = _tangent(Y, self._times_q(direction) - multipliers @ direction)
            curvature = _dot(direction, product)
            longest = (np.sqrt(sd**2 + dd * max(radius**2 - ss, 0)) - sd) / dd
            length = error / curvature if error < curvature * longest else longest
            step += length * direction
            promised += length * (2 * error - length * curvature)
            if length == longest:
                return step, promised, False
            residual -= length * product
            preconditioned = _tangent(Y, self._solve(self._preconditioner, residual))
            before, error = error, _dot(residual, preconditioned)
            beta = error / before
            ss, sd, dd = ss + length * (2 * sd + length * dd), beta * (sd + length * dd), error + beta**2 * dd
            direction = preconditioned + beta * direction
        return step, promised, True

    @lazy
    def _preconditioner(self) -> Cholesky:
        factor = self.M.cholesky()
        factor.factorize(1e-6 * self._diagonal.ravel() * self._rotational, self._pinned, freeze=True)
        return factor

    def _padded(self, Y: np.ndarray) -> np.ndarray:
        X = np.zeros((len(Y), self.k, Y.shape[2]))
        X[:, : self.d] = Y
        return X

    def _with_translations(self, Y: np.ndarray) -> np.ndarray:
        X = self._padded(Y)
        if self.k > self.d:
            X[:, -1] = -self._laplacian.solve(self._times_m(X)[:, -1])
        return X

    def _cost(self, X: np.ndarray) -> tuple[float, np.ndarray]:
        """tr(XᵀMX) and MX by way of the residuals, which keeps the digits that M loses."""
        size, residuals = X[0].size, self._J @ X.take(self._ends, axis=0).reshape(len(self._J), -1, X.shape[2])
        index = self._ends[:, :, None] * size + np.arange(size)
        MX = np.bincount(index.ravel(), (self._J.mT @ residuals).ravel(), X.size)
        return _dot(residuals, residuals), MX.reshape(X.shape)

    def _times_m(self, X: np.ndarray) -> np.ndarray:
        return (self.M @ X.reshape(-1, X.shape[2])).reshape(X.shape)

    def _times_q(self, Y: np.ndarray) -> np.ndarray:
        self._products += 1
        return np.ascontiguousarray(self._times_m(self._with_translations(Y))[:, : self.d])

    def _solve(self, factor: Cholesky, Y: np.ndarray) -> np.ndarray:
        return factor.solve(self._padded(Y).reshape(-1, Y.shape[2])).reshape(len(Y), self.k, -1)[:, : self.d]


def _dot(A: np.ndarray, B: np.ndarray) -> float:
    return dot(A.ravel(), B.ravel())


def _symmetric(A: np.ndarray) -> np.ndarray:
    return (A + A.mT) / 2


def _tangent(Y: np.ndarray, V: np.ndarray) -> np.ndarray:
    return V - _symmetric(V @ Y.mT) @ Y


def _orthonormal(Y: np.ndarray) -> np.ndarray:
    """(YYᵀ)^(-1/2) Y"""
    values, vectors = np.linalg.eigh(Y @ Y.mT)
    return vectors / np.sqrt(np.maximum(values, EPSILON))[:, None] @ (vectors.mT @ Y)
