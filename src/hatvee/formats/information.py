"""Information matrices as files hold them: as triangles, and in g2o's units."""

from functools import cache

import numpy as np

_PER_HALF_ANGLE = np.outer([1.0, 1, 1, 2, 2, 2], [1.0, 1, 1, 2, 2, 2])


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
    """Symmetric matrices from their upper triangles by rows."""
    return upper.take(_places(size), axis=1)


@cache
def _places(size: int) -> np.ndarray:
    """For each entry of a symmetric matrix, its place in the upper triangle."""
    rows, columns = np.triu_indices(size)
    places = np.empty((size, size), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return places


def to_upper(information: np.ndarray) -> np.ndarray:
    """The inverse of `from_upper`."""
    return information[:, *np.triu_indices(information.shape[-1])]
