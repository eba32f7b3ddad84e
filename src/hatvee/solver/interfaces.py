"""All that the descent knows of linear algebra.

With whitened residuals r, their Jacobian J and the losses' weights w, the gradient is g = Σ w Jᵀr and the
Gauss-Newton matrix is H = Σ w JᵀJ. Near a point, the cost after a step δ is about cost + 2 gᵀδ + δᵀHδ.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from hatvee.solver.system import Point


class LinearModel(NamedTuple):
    """What the descent sees of the linearization at a point. H itself stays with the linear solver."""

    point: Point
    gradient: np.ndarray
    diagonal: np.ndarray  # of H


class Step(NamedTuple):
    """A step δ, and what the linear model says of it."""

    delta: np.ndarray
    slope: float  # -gᵀδ
    curvature: float  # δᵀHδ
    certain: bool = True  # False if it may understate the decrease, since iterations gave up

    def decrease(self, length: float = 1.0) -> float:
        """How far the model's cost falls along length · δ."""
        return length * (2 * self.slope - length * self.curvature)


class LinearSolver(Protocol):
    """Solves the normal equations of one system, at one point after another. It need never form H.

    Every step is zero on the mask `held`, which may change from call to call, and where the diagonal of H is zero.
    """

    def linearize(self, point: Point) -> LinearModel | None:
        """Make this the point of all later calls. None if the Jacobian is not finite there."""

    def solve(self, shift: np.ndarray | None, held: np.ndarray) -> Step | None:
        """The δ of (H + diag(shift)) δ = -g, or None if there is none. A damped step may be rough.

        With no shift this is the Gauss-Newton step. It may be rough too, unless it promises so little that a verdict
        can rest on it. Then it must not understate the decrease. It does not stray along directions that H leaves free.
        """

    def estimate(self, held: np.ndarray, negligible: float) -> Step | None:
        """A Gauss-Newton step that costs less than `solve`, or None. It is asked for when H has changed little.

        It may be rough, but it promises less than the `negligible` decrease only if the exact step does.
        """

    def times(self, v: np.ndarray) -> np.ndarray:
        """H v, in all coordinates, whether they are held or not."""

    def respond(self, force: np.ndarray) -> np.ndarray:
        """About what the last step would have been with this force in place of -g."""

    def free_direction(self, force: np.ndarray) -> np.ndarray | None:
        """After a Gauss-Newton step, a v with Hv ≈ 0 that this force drives. None if H leaves no direction free.

        It is linear in the force, and of the size of force / diag H.
        """
