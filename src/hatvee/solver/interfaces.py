"""All that the descent knows of a problem and of linear algebra.

With whitened residuals r, their Jacobian J and the losses' weights w, the gradient is g = Σ w Jᵀr and the
Gauss-Newton matrix is H = Σ w JᵀJ. Near a point, the cost after a step δ is about cost + 2 gᵀδ + δᵀHδ.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np


class JacobianRows(NamedTuple):
    """A run of N whitened rows, each multiplied by the root of its weight."""

    residuals: np.ndarray  # (N, m)
    jacobians: np.ndarray  # (N, m, D), zero in the columns of wholly fixed variables
    columns: np.ndarray  # (N, D), the coordinate of a step for each column; one past the last for those variables


class LinearModel(Protocol):
    """The residuals, linearized at one point."""

    @property
    def gradient(self) -> np.ndarray:
        """g."""

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal of H."""

    def jacobian_rows(self) -> Iterator[JacobianRows]:
        """All rows, in runs. They keep weak terms that rounding erases from H."""


class Step(NamedTuple):
    """A step δ, and what the linear model says of it."""

    delta: np.ndarray
    slope: float  # -gᵀδ
    curvature: float  # δᵀHδ
    exact: bool = True  # False if the solver could do better with more work

    def decrease(self, length: float = 1.0) -> float:
        """How far the model's cost falls along length · δ."""
        return length * (2 * self.slope - length * self.curvature)


class LinearSolver(Protocol):
    """Solves the normal equations of one linear model, which is refilled in place at each new point."""

    def solve(self, shift: np.ndarray | None, held: np.ndarray) -> Step | None:
        """The δ of (H + diag(shift)) δ = -g that is zero on the mask `held`, or None if there is none."""
