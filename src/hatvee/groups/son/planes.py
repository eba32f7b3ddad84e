"""Exp and Log of stacks of rotation matrices, through the planes that they turn.

A skew matrix is A = Q diag(θ₁ j, θ₂ j, ...) Qᵀ, with Q orthogonal, j = [[0, -1], [1, 0]], and a last 0 if its side
is odd. Exp A turns the plane of each pair of Q's columns by its angle. Only NumPy's numbers ever steer a branch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.groups.son import small
from hatvee.groups.son.exponential import exp_stack
from hatvee.groups.stacks import finite, identity_like, in_pieces, like, transposed
from hatvee.runtime import namespace

Step = Callable[[Array], Array]

SQUARING_LIMIT = 100.0  # past this norm, squaring would drift off the group
_FAR = -0.9  # below this cosine, θ/sin θ loses digits


def quarter_turns(n: int) -> np.ndarray:
    """diag(j, j, ...)"""
    below = np.diag((np.arange(1, n) % 2).astype(float), -1)
    return below - below.T


def _compiled_where_it_holds(line: Callable[[np.ndarray], small.Answer]) -> Callable[[Step], Step]:
    """Use this form from `small` for a NumPy batch of small matrices, and the function below for what that leaves."""

    def decorate(general: Step) -> Step:
        @wraps(general)
        def run(M: Array) -> Array:
            n = M.shape[-1]
            if namespace(M) is not np or n > small.LARGEST or M.size < small.FEWEST * n * n:
                return general(M)
            result, holds = line(np.asarray(M, np.float64))
            if not holds.all():
                result[~holds] = general(M[~holds])
            return result.astype(M.dtype, copy=False)

        return run

    return decorate


@_compiled_where_it_holds(small.planes)
@in_pieces
def planes(A: Array) -> Array:
    """Q, above one more row that holds the angle of each of its columns."""
    xp = namespace(A)
    A = finite(A)
    Q = xp.linalg.qr(_spanning(xp.linalg.eigh(1j * A)[1]))[0]
    return xp.concatenate([Q, _angles(Q, A)], -2)


def _spanning(U: Array) -> Array:
    """Re u₁, Im u₁, Re u₂, ...: each eigenvector of iA in the lower half of its spectrum spans a plane.

    Those of angles near 0 mix with their conjugates. They come last, so QR mends them and spoils no other.
    """
    n = U.shape[-1]
    return namespace(U).stack([U.real, U.imag], -1).reshape(*U.shape[:-1], 2 * n)[..., :n]


def _angles(Q: Array, A: Array) -> Array:
    """The row of angles, in which both columns of a plane get the very same number."""
    j = like(quarter_turns(A.shape[-1]), A)
    halves = ((Q @ j) * (A @ Q)).sum(-2)[..., None, :] / 2
    return halves + halves @ abs(j)


@in_pieces
def exp(A: Array) -> Array:
    """Exp A = Q diag(cos θ I + sin θ j) Qᵀ, or by squaring where that is as good, since it is faster."""
    xp = namespace(A)
    if xp is np and (norm := np.sqrt(np.einsum("kij,kij->k", A, A) / 2)).max() < SQUARING_LIMIT:
        return exp_stack(A, norm)
    found = planes(A)
    Q = found[..., :-1, :]
    theta = found[..., -1:, :]
    j = like(quarter_turns(A.shape[-1]), A)
    turn = (Q @ j) * xp.sin(theta) - Q * (2 * xp.sin(theta / 2) ** 2)
    return identity_like(A) + turn @ transposed(Q) + 0 * A  # the last term passes on a NaN


@_compiled_where_it_holds(small.log)
@in_pieces
def log(R: Array) -> Array:
    """Log R = K θ/sin θ, where K = (R - Rᵀ)/2, and (R + Rᵀ)/2 = V diag(cos θ) Vᵀ.

    On the planes that are far from the identity, Log R = Log(-R) + π J instead, where J is their quarter turn.
    """
    xp = namespace(R)
    K = (R - transposed(R)) / 2
    cosines, V = xp.linalg.eigh(finite(R + transposed(R)) / 2)
    far = _far(cosines)[..., None, :]
    c = xp.where(far, -cosines[..., None, :], cosines[..., None, :])
    s = xp.sqrt(xp.where(c < 1, (1 - c) * (1 + c), 1e-30))
    ratio = xp.arctan2(s, xp.where(c < 1, c, 1.0)) / s
    KV = K @ V
    change = KV * (xp.where(far, -ratio, ratio) - 1)
    if xp is not np or far.any():
        change = change + np.pi * (V @ _quarter_turn(transposed(V) @ finite(KV), far))
    change = change @ transposed(V)
    return K + (change - transposed(change)) / 2


def _far(cosines: Array) -> Array:
    """Which of the sorted cosines lie below their widest gap between `_FAR` and 0, where a cut loses no digits."""
    xp = namespace(cosines)
    zero = 0 * cosines[..., :1]
    edges = xp.concatenate([zero + _FAR, xp.clip(cosines, _FAR, 0.0), zero], -1)
    widest = xp.argmax(edges[..., 1:] - edges[..., :-1], -1)
    return (xp.cumsum(xp.ones_like(cosines), -1) <= widest[..., None]) & (cosines[..., :1] < _FAR)


def _quarter_turn(K: Array, far: Array) -> Array:
    """J on the leading `far` coordinates, in the sense of K. At a half turn K is 0, and either sense is right."""
    xp = namespace(K)
    I = identity_like(K)
    inside = far & transposed(far)
    K = xp.where(inside, K - transposed(K), 0.0) / 2
    U = xp.linalg.eigh(1j * K + xp.where(far, 0.0, 2 * I))[1]  # the other coordinates sort last
    Q = xp.linalg.qr(xp.where(inside, _spanning(U), I))[0]
    turned = Q @ like(quarter_turns(K.shape[-1]), K)
    return xp.where(inside, xp.where(_angles(Q, K) < 0, -turned, turned) @ transposed(Q), 0.0)
