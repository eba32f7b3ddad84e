"""Joint covariances: the entries of H⁻¹ among some coordinates, by selected inversion or by solving for columns."""

from __future__ import annotations

import numpy as np

from hatvee.sparse import Cholesky

COLUMNS = 48  # of H⁻¹ that are solved for at once
SELECTED = 16  # numbers in those columns that cost as much as one from selected inversion


def joint_covariances(factor: Cholesky, coordinates: np.ndarray) -> np.ndarray:
    """The covariance (N, D, D) of each row of coordinates (N, D). One that lies past the end of a step is fixed."""
    result = _by_selected_inversion(factor, coordinates)
    _solve_for_missing(factor, coordinates, result)
    mirrored = result.swapaxes(1, 2)
    np.copyto(result, mirrored, where=np.isnan(result))
    return (result + mirrored) / 2


def _by_selected_inversion(factor: Cholesky, coordinates: np.ndarray) -> np.ndarray:
    """The covariances, with NaN where the factor has no entry. All are left NaN if solving is cheaper."""
    size = factor.matrix.pattern.size
    moving = coordinates < size
    columns = len(np.unique(coordinates[moving]))
    entries = coordinates.size * coordinates.shape[-1]
    found: np.ndarray | float = np.nan
    if columns > 2 * COLUMNS and columns * size > SELECTED * entries:
        valid = np.where(moving, coordinates, 0)
        found = factor.inverse_entries(valid[:, :, None], valid[:, None, :])
    return np.where(moving[:, :, None] & moving[:, None, :], found, 0.0)


def _solve_for_missing(factor: Cholesky, coordinates: np.ndarray, result: np.ndarray) -> None:
    """Fill each NaN or its mirror image. Of the two columns of H⁻¹ that hold it, take the one that fills more."""
    size = factor.matrix.pattern.size
    missing = np.isnan(result)
    demand = np.bincount(coordinates.ravel(), missing.sum(-1).ravel())[coordinates]
    chosen = (missing & (demand[:, :, None] >= demand[:, None, :])).any(-1)
    wanted = np.unique(coordinates[chosen])
    for start in range(0, len(wanted), COLUMNS):
        columns = wanted[start : start + COLUMNS]
        inverse = np.zeros((size + 1, len(columns)))  # the last row is for what is fixed
        inverse[columns, np.arange(len(columns))] = 1.0
        inverse[:size] = factor.solve(inverse[:size])
        row, k = np.nonzero(chosen & (coordinates >= columns[0]) & (coordinates <= columns[-1]))
        column = np.searchsorted(columns, coordinates[row, k])
        result[row, k] = inverse[coordinates[row], column[:, None]]
