"""The semidefinite relaxation of the chordal cost, after SE-Sync (Rosen, Carlone, Bandeira and Leonard 2019).

The cost is tr(YᵀQY), as in `chordal_form`. The relaxation lets each Yᵢ have r ≥ d columns, and keeps only YᵢYᵢᵀ = I.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hatvee.posegraph.chordal_form import ChordalForm
from hatvee.posegraph.network import Network
from hatvee.solver.krylov import ConjugateGradients, dot

EPSILON = float(np.finfo(float).eps)
DIAGONAL_MARGIN = 4 * EPSILON  # the part of the diagonal that is given up for the rounding of a factorisation
COST_MARGIN = 1e-6  # the part of the cost that is given up for any other rounding
SHIFT_GROWTH = 7.0
SHIFTS = COST_MARGIN * SHIFT_GROWTH ** np.arange(8)  # the values of ηdn that are tried, as parts of the cost
INVERSE_ITERATIONS = 40
CG_ITERATIONS = 100
CG_TOLERANCE = 1e-3
LIFTED_COLUMNS = 3
PRODUCTS_AFTER_ROUNDING = 30  # with Q, each time that a column has been removed


class DualBound(NamedTuple):
    """What the Lagrange multipliers at some Y prove."""

    cost: float  # at Y
    lower: float  # no poses cost less
    rounding: float  # about the most that rounding can take from `lower`


class _TrustStep(NamedTuple):
    delta: np.ndarray
    promised: float  # the decrease of the quadratic model
    inside: bool  # whether it ends short of the radius
    products: int  # with Q, that it took


class Relaxation:
    """Bounds, descent and rounding for arrays Y of shape (n, d, r)."""

    def __init__(self, network: Network, poses: Any):
        self.form = ChordalForm(network, poses)
        self._S = self.form.structure.matrix()
        self._factor = self._S.cholesky()

    def bound(self, Y: np.ndarray) -> DualBound:
        """Weak duality. For any symmetric Λᵢ and any η, let S = M - Λ + ηI, with Λ and η on the rotations only.

        Any poses can be moved to X + D with D = 0 at the anchors, and then cost tr(XᵀMX + 2DᵀSX + DᵀSD). If S without
        the anchors has a Cholesky factor, no D gains more than tr(GᵀS⁻¹G), where G = SX. So Y need not be critical.
        The Λᵢ are its multipliers, and η grows until the whole of S is definite, when the gain is at most ηdn.
        """
        form = self.form
        n, d, r = Y.shape
        X = form.with_translations(Y)
        cost, MX = form.cost_and_product(X)
        multipliers = np.zeros((n, form.k, form.k))
        multipliers[:, :d, :d] = _multipliers(Y, MX[:, :d])
        self._S.values[:] = form.M.values
        self._S.add_elements(1, (form.k,), -multipliers)

        margin = DIAGONAL_MARGIN * form.diagonal.ravel()
        unshifted_G = MX - multipliers @ X
        gain = cost
        for eta in SHIFTS * cost / (d * n):
            if self._factor.factorize(eta * form.is_rotation - margin, form.is_held):
                G = (unshifted_G + eta * form.padded(Y)).reshape(-1, r)
                gain = min(gain, dot(G, self._factor.solve(G)))
                if gain <= eta * d * n:
                    break

        rounding = DIAGONAL_MARGIN * float(np.einsum("nk,nkr,nkr->", form.diagonal, X, X))
        rounding_of_cost = float(np.sqrt(DIAGONAL_MARGIN * rounding * cost))
        lower = max((1 - COST_MARGIN) * cost - gain - rounding_of_cost, 0.0)
        return DualBound(*(value * form.unit * form.unit for value in (cost, lower, rounding)))

    def escape(self, Y: np.ndarray) -> np.ndarray | None:
        """A lower point with one more column, along the lowest eigenvector of the S that `bound` has just formed."""
        form = self.form
        n, d, _ = Y.shape
        cost = dot(Y, form.times_q(Y))
        eta = max(SHIFTS[0] * cost, EPSILON * form.rotation_trace) / (d * n)
        while not self._factor.factorize(eta * form.is_rotation, form.is_held_translation):
            eta *= SHIFT_GROWTH
            if not 0 < eta < np.inf:
                return None

        v = np.random.default_rng(0).standard_normal((n, d, 1))
        for _ in range(INVERSE_ITERATIONS):
            v = form.solve(self._factor, v)
            v /= abs(v).max()
        v /= np.sqrt(dot(v, v))

        for length in np.sqrt(n) / 2 ** np.arange(20):
            trial = _orthonormal(np.concatenate([Y, length * v], axis=2))
            if dot(trial, form.times_q(trial)) < cost:
                return trial
        return None

    def lifted(self, Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random point nearby with more columns, in which a loop that is wound wrongly can unwind."""
        columns = rng.normal(0, 0.3, (*Y.shape[:2], LIFTED_COLUMNS))
        return _orthonormal(np.concatenate([Y, columns], axis=2))

    def rounded(self, Y: np.ndarray, R: Any) -> Any:
        """Rotations like Y that agree with R at the anchors. Each part gives up its weakest columns in turn."""
        d = self.form.d
        anchor = self.form.anchor
        anchors, part = np.unique(anchor, return_inverse=True)
        for r in range(Y.shape[2], d, -1):
            gram = np.zeros((len(anchors), r, r))
            np.add.at(gram, part, Y.swapaxes(1, 2) @ Y)
            _, axes = np.linalg.eigh(gram)  # the weakest comes first
            Y = Y @ axes[part, :, 1:]
            if r - 1 > d:
                Y = self.minimize(_orthonormal(Y), PRODUCTS_AFTER_ROUNDING)

        matrices = Y.swapaxes(1, 2).copy()
        mirrored = np.bincount(part, np.linalg.det(Y))[part] < 0
        matrices[mirrored, 0] *= -1
        found = R.from_matrix(matrices, project=True)
        return R[anchor] @ found[anchor].between(found)

    def minimize(self, Y: np.ndarray, products: int, tolerance: float = 1e-9) -> np.ndarray:
        """Descend by trust regions (Absil, Baker and Gallivan 2007), with about so many products with Q.

        It ends sooner once a step promises less than `tolerance` times the cost.
        """
        QY = self.form.times_q(Y)
        cost = dot(Y, QY)
        radius = np.sqrt(abs(cost)) / 4
        while products > 0:
            step = self._trust_step(Y, QY, radius, min(CG_ITERATIONS, products))
            products -= step.products + 1
            trial = _orthonormal(Y + step.delta)
            Q_trial = self.form.times_q(trial)
            gain = cost - dot(trial, Q_trial)
            if gain > 0:
                Y, QY = trial, Q_trial
                cost -= gain
            if step.promised <= tolerance * cost + EPSILON * self.form.rotation_trace:
                break
            if gain < 0.25 * step.promised:  # the model does not hold this far
                radius /= 4
            elif gain > 0.75 * step.promised and not step.inside:  # it holds, and the radius has cut the step short
                radius *= 2
        return Y

    def _trust_step(self, Y: np.ndarray, QY: np.ndarray, radius: float, most_products: int) -> _TrustStep:
        """Minimise the quadratic model of the cost on the tangent space at Y, within the radius."""
        multipliers = _multipliers(Y, QY)

        def hessian(V: np.ndarray) -> np.ndarray:
            return _tangent(Y, self.form.times_q(V) - multipliers @ V)

        def precondition(V: np.ndarray) -> np.ndarray:
            return _tangent(Y, self.form.precondition(V))

        cg = ConjugateGradients(hessian, precondition, multipliers @ Y - QY, radius)
        inside = True
        products = 0
        while inside and products < most_products and cg.error > max(CG_TOLERANCE * cg.first_error, 0.0):
            inside = cg.advance()
            products += 1
        return _TrustStep(cg.x, cg.decrease, inside, products)


def _multipliers(Y: np.ndarray, V: np.ndarray) -> np.ndarray:
    """The symmetric Λᵢ for which ΛᵢYᵢ is the part of Vᵢ that is normal to the constraint YᵢYᵢᵀ = I."""
    A = V @ Y.swapaxes(1, 2)
    return (A + A.swapaxes(1, 2)) / 2


def _tangent(Y: np.ndarray, V: np.ndarray) -> np.ndarray:
    return V - _multipliers(Y, V) @ Y


def _orthonormal(Y: np.ndarray) -> np.ndarray:
    """(YYᵀ)^(-1/2) Y"""
    values, vectors = np.linalg.eigh(Y @ Y.swapaxes(1, 2))
    return vectors / np.sqrt(np.maximum(values, EPSILON))[:, None] @ (vectors.swapaxes(1, 2) @ Y)
