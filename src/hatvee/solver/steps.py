"""Steps from the normal equations (H + λD) δ = -g, with as few factorisations as will do."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee.sparse import DENSE_LIMIT, Matrix
from hatvee.sparse.interface import NEGLIGIBLE

FEW = 32  # so many free directions are given a basis
SPRING = 1e-8  # more are found by holding every variable with this part of its own stiffness
REUSE_ITERATIONS = 5  # of conjugate gradients, which together cost less than a factorisation
REUSE_ERROR = 1e-3  # the part of the promised decrease that they may miss
REUSE_MARGIN = 0.03  # a first estimate this far below the tolerance needs no second


class Step(NamedTuple):
    """Along αδ, the linear model of the cost falls by 2α slope - α² curvature."""

    delta: np.ndarray
    slope: float  # -gᵀδ
    curvature: float  # δᵀHδ
    fresh: bool  # whether it comes from a factor of the present H

    def decrease(self, length: float = 1.0) -> float:
        return length * (2 * self.slope - length * self.curvature)


class NormalEquations:
    """H and its gradient g, with the factor of this H or of an earlier one."""

    def __init__(self, H: Matrix, fixed: np.ndarray):
        self.H, self._fixed, self._factor = H, fixed, H.cholesky()
        self.diagonal = self._largest = np.zeros(len(fixed))  # of H, and the largest so far
        self._reusable = False
        self._singular = True  # until a factorisation shows otherwise

    @np.errstate(all="ignore")
    def refresh(self) -> bool:
        """Call this once H has been filled anew. It says whether H and g are finite."""
        self.diagonal = self.H.diagonal()
        return math.isfinite(self.diagonal.sum() + self.H.gradient.sum())

    def solve(self, damping: float) -> Step | None:
        """The step by a new factorisation, or None if that fails.

        Under light damping D is Marquardt's diag H, which lets a point recede towards infinity. Under heavy
        damping it is Moré's largest diagonal so far, which still holds a coordinate whose slope has vanished.
        """
        diagonal, g = self.diagonal, self.H.gradient
        self._largest = np.maximum(self._largest, diagonal)
        shift = damping * np.maximum(diagonal, min(damping, 1.0) * self._largest) if damping else np.zeros(())
        held = self._fixed | (diagonal == 0)
        if not self._factorize(shift, held, damped=damping > 0):
            return None
        delta = self._factor.solve(-g)
        with np.errstate(all="ignore"):
            slope = -dot(g, delta)
            curvature = slope - dot(shift, delta * delta) if damping else slope
        if not math.isfinite(slope + curvature):
            return None
        if len(self._factor.frozen) and not damping:
            delta -= self._free_part(delta, held)
        return Step(delta, slope, curvature, fresh=True)

    def reuse(self, small: float) -> Step | None:
        """The undamped step by conjugate gradients with the old factor, or None if they are slow.

        A step that promises far less than the `small` decrease is not refined.
        """
        if not self._reusable:
            return None
        residual = -self.H.gradient
        delta, direction = np.zeros_like(residual), self._factor.solve(residual)
        first = error = dot(residual, direction)
        decrease = 0.0
        for k in range(1, REUSE_ITERATIONS + 1):
            product = self.H @ direction
            curvature = dot(direction, product)
            if not 0.2 * error < curvature < 5 * error:  # the factor has the wrong stiffness along it
                return None
            length = error / curvature
            delta += length * direction
            decrease += length * error
            if decrease < REUSE_MARGIN * small:
                return Step(delta, decrease, decrease, fresh=False)
            residual -= length * product
            preconditioned = self._factor.solve(residual)
            error, before = dot(residual, preconditioned), error
            if error <= REUSE_ERROR * first:
                return Step(delta, decrease, decrease, fresh=False)
            if error > REUSE_ERROR ** (k / (REUSE_ITERATIONS + 2)) * first:
                break
            direction = preconditioned + error / before * direction
        return None

    def steepest_decrease(self) -> float:
        """gᵀD⁻¹g: what all coordinates promise together, each on its own."""
        g = np.where(self._fixed, 0.0, self.H.gradient)
        return dot(g, g / np.where(self._largest > 0, self._largest, 1.0))

    def along_frozen(self) -> Step | None:
        """A cautious step along the frozen directions. It promises nothing if they are truly free."""
        if not len(frozen := self._factor.frozen):
            return None
        diagonal, g = self.diagonal, self.H.gradient
        direction = self._factor.follow((g - self.H @ self._factor.solve(g))[frozen] / diagonal[frozen])
        stiffest = NEGLIGIBLE * dot(diagonal, direction**2)  # or it would not have been frozen
        length = -dot(g, direction) / stiffest if stiffest else 0.0
        return Step(length * direction, length**2 * stiffest, length**2 * stiffest, fresh=True)

    def _factorize(self, shift: np.ndarray, held: np.ndarray, damped: bool) -> bool:
        """Looking for free directions costs extra, so it stops once there are none."""
        factor, self._reusable = self._factor, False
        if (self._singular and not damped) or not factor.factorize(shift, held):
            if not factor.factorize(shift, held, freeze=True):
                return False
            self._singular = damped or len(factor.frozen) > 0
        self._reusable = not (damped or self._singular) and len(held) > DENSE_LIMIT
        return True

    def _free_part(self, delta: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The projection of a step on the free directions. Without it, they stay as they started."""
        factor, structure = self._factor, self.H.pattern
        if len(factor.frozen) <= FEW:
            basis = np.ascontiguousarray(factor.null_space().T)
            basis /= np.sqrt(np.einsum("ik,ik->i", basis, basis))[:, None]
            amounts = np.linalg.lstsq(np.einsum("ik,jk", basis, basis), np.einsum("ik,k", basis, delta))[0]
            return np.einsum("i,ik", amounts, basis)
        springs = SPRING * np.maximum.reduceat(self.diagonal, structure.offsets[:-1]).repeat(structure.sizes)
        if not (sprung := self.H.cholesky()).factorize(springs, held):
            return np.zeros_like(delta)
        return factor.follow(sprung.solve(springs * delta)[factor.frozen])


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Not by BLAS, whose threads would make the last digits depend on their number."""
    return float(np.einsum("i,i", a, b))
