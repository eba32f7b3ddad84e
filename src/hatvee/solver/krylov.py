"""Methods that know a symmetric matrix A only by its products: conjugate gradients and Lanczos's method."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]

LANCZOS_STEPS = 12


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """The sum of all products. Not by BLAS, whose threads would make the last digits depend on their number."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def norm(v: np.ndarray) -> float:
    """The length of a vector, even where its square overflows or underflows."""
    square = dot(v, v)
    if 1e-200 < square < math.inf:
        return math.sqrt(square)
    largest = float(abs(v).max())
    return largest * math.sqrt(dot(v / largest, v / largest)) if largest else 0.0


class ConjugateGradients:
    """Solves A x = b from x = 0, with a preconditioner that applies M⁻¹ ≈ A⁻¹. The caller decides when to stop.

    With a `radius`, this is Steihaug's method: x stays within xᵀMx ≤ radius², and A may be indefinite.

    >>> A = np.array([[2.0, 1.0], [1.0, 3.0]])
    >>> iteration = ConjugateGradients(lambda x: A @ x, lambda r: r / A.diagonal(), np.array([3.0, 4.0]))
    >>> while iteration.error > 1e-20 * iteration.first_error and iteration.advance():
    ...     pass
    >>> iteration.x.round(9), round(iteration.decrease, 9)
    (array([1., 1.]), 7.0)
    """

    def __init__(self, multiply: Operator, precondition: Operator, b: np.ndarray, radius: float = math.inf):
        self._multiply = multiply
        self._precondition = precondition
        self._radius = radius
        self.x = np.zeros_like(b)
        self.decrease = 0.0  # 2 bᵀx - xᵀAx
        self.length = 0.0  # of the last step along its direction p. It is near 1 if M is near A.
        self._residual = b
        self._direction = precondition(b)
        self.first_error = self._error = dot(b, self._direction)
        self._direction_is_used = False
        self._xMx = 0.0
        self._xMp = 0.0
        self._pMp = self._error

    @property
    def error(self) -> float:
        """rᵀM⁻¹r for the residual r = b - A x: about how much further `decrease` can grow."""
        if self._direction_is_used:
            self._turn()
        return self._error

    def advance(self) -> bool:
        """Take one step. False if no other can follow: x has reached the radius, or A is not positive definite."""
        error = self.error
        if not error > 0:
            return False
        product = self._multiply(self._direction)
        curvature = dot(self._direction, product)
        longest = self._distance_to_radius()
        inside = error < curvature * longest
        if not inside and longest == math.inf:
            return False
        self.length = error / curvature if inside else longest
        self.x += self.length * self._direction
        self.decrease += self.length * (2 * error - self.length * curvature)
        self._residual = self._residual - self.length * product
        self._direction_is_used = True
        return inside

    def _distance_to_radius(self) -> float:
        room = max(self._radius * self._radius - self._xMx, 0.0)
        return (math.sqrt(self._xMp * self._xMp + self._pMp * room) - self._xMp) / self._pMp

    def _turn(self) -> None:
        """Find the next direction. This applies the preconditioner, so it waits until it is needed."""
        preconditioned = self._precondition(self._residual)
        error = dot(self._residual, preconditioned)
        beta = error / self._error
        self._xMx += self.length * (2 * self._xMp + self.length * self._pMp)
        self._xMp = beta * (self._xMp + self.length * self._pMp)
        self._pMp = error + beta * beta * self._pMp
        self._direction = preconditioned + beta * self._direction
        self._error = error
        self._direction_is_used = False


class Spectrum(NamedTuple):
    """Estimates of a matrix's extreme eigenvalues, and the unit vector that goes with the least."""

    least: float
    greatest: float
    direction: np.ndarray


def lanczos(
    multiply: Callable[[np.ndarray], np.ndarray | None], start: np.ndarray, restrict: Operator = np.asarray
) -> Spectrum | None:
    """The spectrum of A within the subspace that `restrict` maps into, from a few products.

    `multiply` returns None where it has no answer. If that is so for the first product, the result is None.
    """
    basis = np.empty((0, start.size))
    images = np.empty((0, start.size))
    candidate = restrict(start)
    for _ in range(min(LANCZOS_STEPS, start.size)):
        new_part = candidate - (basis @ candidate) @ basis
        if not abs(new_part).max() > 1e-6 * abs(candidate).max():  # A leads nowhere new
            break
        unit = new_part / norm(new_part)
        image = multiply(unit)
        if image is None:
            break
        basis = np.vstack([basis, unit])
        images = np.vstack([images, image])
        candidate = restrict(image)
    if not len(basis):
        return None
    projected = np.inner(basis, images)
    values, vectors = np.linalg.eigh((projected + projected.T) / 2)
    return Spectrum(float(values[0]), float(values[-1]), vectors[:, 0] @ basis)
