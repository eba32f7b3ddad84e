"""The Cayley retraction of SO(n): R Cay(τ^), where Cay(A) = (I + A/2)(I - A/2)⁻¹.

It turns the same planes as Exp, by 2 arctan(θ/2) in place of θ, and takes one linear solve in place of ten products.
Everything here works on whole stacks, in NumPy or PyTorch. A tangent has the batch shape of its rotations.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from hatvee.errors import InputError
from hatvee.groups.manifold import Array, Manifold
from hatvee.groups.rotation import Rotation
from hatvee.groups.son import layout
from hatvee.groups.son.matrices import MatrixRotation, newton_step
from hatvee.groups.stacks import identity_like, like, transposed
from hatvee.runtime import namespace

R = TypeVar("R", bound=Rotation)

_MOST_TERMS = 3  # of the series; more would take longer than a solve
_DRIFT = 128  # roundings by which RᵀR v may differ from v before R is mended


def is_chosen(retraction: object, manifold: type[Manifold] | None) -> bool:
    """Whether a user's `retraction` is this one, and not "exp". Anything else is refused. None stands for arrays."""
    if not isinstance(retraction, str) or retraction not in ("exp", "cayley"):
        raise InputError(f"the retraction is {retraction!r:.80}; it must be 'exp' or 'cayley'")
    if retraction == "cayley" and not (manifold and issubclass(manifold, Rotation)):
        raise InputError(f"the retraction 'cayley' got {manifold or 'an array'}; it is for SO(n) only, so use 'exp'")
    return retraction == "cayley"


def plus(X: R, tau: Array) -> R:
    """R Cay(τ^). It does not branch on the numbers, so PyTorch can differentiate and compile it."""
    return _element(X, _by_solving(_matrices(X), X.hat(tau / 2)))


def step(X: R, tau: Array) -> R:
    """The same for an optimiser: quicker if the step is short, and on the group after any number of them."""
    M = _matrices(X)
    B = layout.hat(tau / 2, X.matrix_size)
    moved = _by_series(M, B)
    return _element(X, _mended(_by_solving(M, B) if moved is None else moved))


def velocity(X: Rotation, tau: np.ndarray) -> np.ndarray:
    """The local velocity of X Cay(t τ^) at t = 1, which is (I - A²/4)⁻¹ A."""
    A = layout.hat(tau, X.matrix_size)
    return layout.vee_of_difference(np.linalg.solve(identity_like(A) - A @ A / 4, A)) / 2


def _by_solving(M: Array, B: Array) -> Array:
    """M Cay(2B) = 2 M (I - B)⁻¹ - M"""
    D = identity_like(B) - B
    if isinstance(M, np.ndarray):
        return 2 * transposed(np.linalg.solve(transposed(D), transposed(M))) - M
    return 2 * namespace(M).linalg.solve(D, M, left=False) - M


def _by_series(M: Array, B: Array) -> Array | None:
    """M Cay(2B) = M + 2 M (B + B²)(I + B² + B⁴ + ...), or None unless a few terms give it to rounding."""
    xp = namespace(M)
    square = B @ B
    size = float(xp.linalg.norm(square))  # which bounds that of each matrix in the stack
    rounding = xp.finfo(M.dtype).eps * M.shape[-1] ** 0.5  # likewise a Frobenius norm
    if not size < 1 or 2 * size ** (_MOST_TERMS + 0.5) > rounding:
        return None
    first = 2 * (B + square)
    total = first
    left_out = 2 * size**1.5
    while left_out > rounding:
        total = first + total @ square
        left_out *= size
    return M + M @ total


def _mended(M: Array) -> Array:
    """Rotation matrices, put back on the group if the rounding of many steps has moved them off it.

    To mend them takes as long as a step does. A test on one vector takes O(n²), and seldom calls for it.
    """
    probe = like(np.cos(np.arange(M.shape[-1]))[None], M)
    drift = abs(probe @ transposed(M) @ M - probe)
    return newton_step(M) if (drift > _DRIFT * namespace(M).finfo(M.dtype).eps).any() else M


def _matrices(X: Rotation) -> Array:
    """`as_matrix`, without a copy where the matrices are stored."""
    n = X.matrix_size
    return X.params.reshape(*X.shape, n, n) if isinstance(X, MatrixRotation) else X.as_matrix()


def _element(X: R, M: Array) -> R:
    """`from_matrix`, without its checks where the matrices are stored."""
    return X._of(M.reshape(X.params.shape)) if isinstance(X, MatrixRotation) else X.from_matrix(M)
