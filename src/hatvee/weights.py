"""The rules for a covariance or an information matrix: it is finite, symmetric and positive semidefinite.

A matrix is judged after it has been scaled to a unit diagonal, so that the units of its coordinates do not matter.

`conditions` and `is_symmetric` take the matrix axes first. So they can be traced for one matrix, and run on a NumPy
batch whose axis is last. All other functions take NumPy batches as users hold them, with the matrix axes last.
"""

from collections.abc import Callable

import numpy as np

ROUNDING = 1e-4  # asymmetry and negative eigenvalues up to this come from printing, or from float32
NEGLIGIBLE = 1e-13  # eigenvalues and pivots up to this are the rounding of float64, and count as zero
SMALLEST_DIAGONAL = 1e-10  # as a part of the largest; a smaller entry is scaled as if it were this
RULES = ("it must be finite", "it must be symmetric", "it must be positive semidefinite")

_AT_ONCE = 4096  # matrices, which then stay in the cache
_LARGE = 64  # the side above which LAPACK is quicker than elimination in NumPy


def conditions(A: np.ndarray) -> np.ndarray:
    """Whether A meets each of `RULES`, along the first axis."""
    return np.stack([_is_finite(A), is_symmetric(A), _pivots_are_positive(A, shift=ROUNDING)])


def is_symmetric(A: np.ndarray) -> np.ndarray:
    i, j = np.triu_indices(len(A))
    scale = _scale(A)
    return np.all(abs(A[i, j] - A[j, i]) <= ROUNDING * scale[i] * scale[j], 0)


def batch_conditions(matrices: np.ndarray) -> np.ndarray:
    """Whether each matrix meets each of `RULES`, as `(..., 3)`.

    >>> batch_conditions(np.array([[1.0, 2.0], [2.0, 1.0]]))
    array([ True,  True, False])
    """
    finite = _test_each(_is_finite, matrices)
    symmetric = _test_each(is_symmetric, matrices)
    return np.stack([finite, symmetric, eigenvalues_exceed(matrices, -ROUNDING)], axis=-1)


def eigenvalues_exceed(matrices: np.ndarray, bound: float) -> np.ndarray:
    """Whether all eigenvalues of each symmetric matrix exceed `bound`, at a unit diagonal."""
    if matrices.shape[-1] <= _LARGE:
        return _test_each(lambda A: _pivots_are_positive(A, shift=-bound), matrices)
    return _test_each(lambda A: _is_finite(A) & (_lowest_eigenvalue(A) > bound), matrices)


def eigen_root(matrices: np.ndarray) -> np.ndarray:
    """Square matrices B with BᵀB = A, for a batch `(n, m, m)`. Eigenvalues that are mere rounding become zero."""
    scale = _scale(matrices.T).T[:, None, :]
    symmetric = (matrices + matrices.swapaxes(1, 2)) / 2
    values, vectors = np.linalg.eigh(symmetric / scale / scale.swapaxes(1, 2))
    roots = np.sqrt(np.where(values > NEGLIGIBLE, values, 0.0))
    return roots[:, :, None] * vectors.swapaxes(1, 2) * scale


def clean_information(information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric matrices `(n, m, m)` without the negative eigenvalues of rounding, and a mask of the indefinite ones.

    One that is indefinite or not finite is marked, and returned as it is. The argument is never changed, and is
    itself returned when no matrix needs cleaning.

    >>> _, indefinite = clean_information(np.array([[[1, 1.00001], [1.00001, 1]], [[1, 2.0], [2.0, 1]]]))
    >>> indefinite
    array([False,  True])
    """
    doubtful = np.flatnonzero(~eigenvalues_exceed(information, -NEGLIGIBLE))
    indefinite = np.zeros(len(information), bool)
    indefinite[doubtful] = ~eigenvalues_exceed(information[doubtful], -ROUNDING)
    rounded = doubtful[~indefinite[doubtful]]
    if len(rounded):
        root = eigen_root(information[rounded])
        cleaned = root.swapaxes(1, 2) @ root
        information = information.copy()
        information[rounded] = (cleaned + cleaned.swapaxes(1, 2)) / 2
    return information, indefinite


def _test_each(test: Callable[[np.ndarray], np.ndarray], matrices: np.ndarray) -> np.ndarray:
    """Run a test that takes the matrix axes first on a batch that has them last."""
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    holds = np.empty(len(flat), bool)
    with np.errstate(all="ignore"):  # a NaN fails every comparison, as it should
        for start in range(0, len(flat), _AT_ONCE):
            run = slice(start, start + _AT_ONCE)
            holds[run] = test(np.array(flat[run].T, np.float64, order="C"))
    return holds.reshape(matrices.shape[:-2])


# Each of these takes the matrix axes first


def _is_finite(A: np.ndarray) -> np.ndarray:
    return np.all(np.isfinite(A), (0, 1))


def _scale(A: np.ndarray) -> np.ndarray:
    """The roots of the diagonal, none of which is zero."""
    index = np.arange(len(A))
    diagonal = abs(A[index, index])
    largest = np.max(diagonal, 0)
    floor = np.where(largest > 0, SMALLEST_DIAGONAL * largest, 1e-30)
    return np.sqrt(np.maximum(diagonal, floor))


def _unit_diagonal(A: np.ndarray) -> np.ndarray:
    factor = 1 / _scale(A)
    return A * factor[:, None] * factor[None, :]


def _pivots_are_positive(A: np.ndarray, shift: float) -> np.ndarray:
    """Whether A at a unit diagonal, plus shift · I, is positive definite. Only one triangle is read."""
    rest = _unit_diagonal(A)
    pivot = rest[0, 0] + shift
    positive = pivot > 0
    while len(rest) > 1:
        column = rest[1:, 0]
        rest = rest[1:, 1:] - column[:, None] * (column / pivot)[None, :]
        pivot = rest[0, 0] + shift
        positive = positive & (pivot > 0)
    return positive


def _lowest_eigenvalue(A: np.ndarray) -> np.ndarray:
    unit = np.nan_to_num(_unit_diagonal(A), posinf=0.0, neginf=0.0)
    return np.linalg.eigvalsh(unit.T)[:, 0]
