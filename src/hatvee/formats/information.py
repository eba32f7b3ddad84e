"""Check information matrices, and bring them to g2o's units."""

from functools import cache

import numpy as np

ROUNDING = 1e-4  # at a unit diagonal, eigenvalues down to minus this are the rounding of a printed zero
NEGLIGIBLE = 1e-13  # and down to minus this they are the rounding of float64 itself, and are left alone
BLOCK = 4096  # matrices at a time, to stay in the cache

_PER_HALF_ANGLE = np.outer([1.0, 1, 1, 2, 2, 2], [1.0, 1, 1, 2, 2, 2])


def clean_information(information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return symmetric matrices `(n, m, m)` with rounding removed, and a mask of those that are indefinite.

    Each is scaled to a unit diagonal. Eigenvalues from -1e-4 to 0 are then set to zero. A matrix with a
    lower one, or with a number that is not finite, is marked and returned as it is. The argument is never
    changed, and is itself returned when no matrix needs cleaning.

    >>> _, indefinite = clean_information(np.array([[[1, 1.00001], [1.00001, 1]], [[1, 2.0], [2.0, 1]]]))
    >>> indefinite
    array([False,  True])
    """
    doubtful = np.flatnonzero(~eigenvalues_exceed(information, -NEGLIGIBLE))
    indefinite = np.zeros(len(information), bool)
    indefinite[doubtful] = ~eigenvalues_exceed(information[doubtful], -ROUNDING)
    rounded = doubtful[~indefinite[doubtful]]
    if len(rounded):
        scale = _scale(information[rounded].T).T
        outer = scale[:, :, None] * scale[:, None, :]
        eigenvalues, vectors = np.linalg.eigh(information[rounded] / outer)
        clipped = (vectors * np.maximum(eigenvalues, 0)[:, None, :]) @ vectors.swapaxes(1, 2)
        information = information.copy()
        information[rounded] = (clipped + clipped.swapaxes(1, 2)) / 2 * outer
    return information, indefinite


def eigenvalues_exceed(matrices: np.ndarray, bound: float) -> np.ndarray:
    """Whether all eigenvalues at a unit diagonal exceed `bound`: all pivots of W - bound I are positive."""
    size = matrices.shape[-1]
    result = np.ones(len(matrices), bool)
    with np.errstate(all="ignore"):  # a NaN fails the comparison, as it should
        for start in range(0, len(matrices), BLOCK):
            W = np.array(matrices[start : start + BLOCK].T, np.float64, order="C")  # batch axis last
            scale = _scale(W)
            W /= scale[:, None] * scale[None, :]
            for k in range(size):
                pivot = W[k, k] - bound
                result[start : start + BLOCK] &= pivot > 0
                W[k + 1 :, k + 1 :] -= W[k + 1 :, k, None] * (W[k, k + 1 :] / pivot)
    return result


def _scale(W: np.ndarray) -> np.ndarray:
    """Roots of the diagonals of `(m, m, n)`. One that is not positive is measured against the largest."""
    diagonal = np.einsum("iin->in", W)
    floor = np.maximum(1e-12 * diagonal.max(axis=0), np.finfo(np.float64).tiny)
    return np.sqrt(np.where(diagonal > 0, diagonal, floor))


def diagonal_blocks(information: np.ndarray, dimension: int) -> np.ndarray:
    """The matrices without their translation-rotation terms."""
    is_translation = np.arange(information.shape[-1]) < dimension
    return np.where(is_translation[:, None] == is_translation, information, 0.0)


def to_g2o_units(information: np.ndarray) -> np.ndarray:
    """Convert `(..., 6, 6)` information per radian to g2o's, whose rotation residual is half the angle.

    >>> to_g2o_units(np.eye(6) / 0.1**2).diagonal()
    array([100., 100., 100., 400., 400., 400.])
    """
    return information * _PER_HALF_ANGLE


def from_g2o_units(information: np.ndarray) -> np.ndarray:
    """The inverse of `to_g2o_units`."""
    return information / _PER_HALF_ANGLE


def from_upper(upper: np.ndarray, size: int) -> np.ndarray:
    """Symmetric matrices from their upper triangles by rows. In memory the batch axis is last."""
    return upper[:, _places(size)]


@cache
def _places(size: int) -> np.ndarray:
    rows, columns = np.triu_indices(size)
    places = np.empty((size, size), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return places


def to_upper(information: np.ndarray) -> np.ndarray:
    return information[:, *np.triu_indices(information.shape[-1])]
