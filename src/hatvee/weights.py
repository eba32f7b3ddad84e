"""The rules for a covariance or an information matrix: it is finite, symmetric and positive semidefinite.

A matrix is judged after it has been scaled to a unit diagonal, so that the units of its coordinates do not matter.
A matrix that a program has computed may hold noise where it should hold zeros, so `conditions` scales no coordinate
by less than a floor. A file's numbers are each right to their printed digits, so `clean_information` has no such floor.

`conditions` and `is_symmetric` take the matrix axes first. So they can be traced for one matrix, and run on a NumPy
batch whose axis is last. All other functions take NumPy batches as users hold them, with the matrix axes last.
"""

from collections.abc import Callable

import numpy as np

ROUNDING = 1e-4  # asymmetry and negative eigenvalues up to this come from printing, or from float32
NEGLIGIBLE = 1e-13  # eigenvalues and pivots up to this are the rounding of float64, and count as zero
FLOOR = 1e-10  # of a computed diagonal, as a part of its largest entry; so noise of 1e-14 of that entry passes
ZERO = 1e-12  # the same for a printed diagonal, where only an entry that is not positive needs a stand-in
RULES = ("it must be finite", "it must be symmetric", "it must be positive semidefinite")

_AT_ONCE = 4096  # matrices, which then stay in the cache
_LARGE = 64  # the side above which LAPACK is quicker than elimination in NumPy


def conditions(A: np.ndarray) -> np.ndarray:
    """Whether A meets each of `RULES`, along the first axis."""
    return np.stack([_is_finite(A), is_symmetric(A), _pivots_exceed(_scaled(A, _computed_scale(A)), -ROUNDING)])


def is_symmetric(A: np.ndarray) -> np.ndarray:
    i, j = np.triu_indices(len(A))
    scale = _computed_scale(A)
    return np.all(abs(A[i, j] - A[j, i]) <= ROUNDING * scale[i] * scale[j], 0)


def batch_conditions(matrices: np.ndarray) -> np.ndarray:
    """Whether each matrix meets each of `RULES`, as `(..., 3)`.

    >>> batch_conditions(np.array([[1.0, 2.0], [2.0, 1.0]]))
    array([ True,  True, False])
    """
    finite = _test_each(_is_finite, matrices)
    symmetric = _test_each(is_symmetric, matrices)
    semidefinite = _test_each(lambda A: _spectrum_exceeds(_scaled(A, _computed_scale(A)), -ROUNDING), matrices)
    return np.stack([finite, symmetric, semidefinite], axis=-1)


def eigenvalues_exceed(matrices: np.ndarray, bound: float) -> np.ndarray:
    """Whether all eigenvalues of each printed symmetric matrix exceed `bound`, at a unit diagonal."""
    return _test_each(lambda A: _spectrum_exceeds(_scaled(A, _printed_scale(A)), bound), matrices)


def eigen_root(matrices: np.ndarray, printed: bool = False) -> np.ndarray:
    """Square matrices B with BᵀB = A, for a batch `(n, m, m)`. Eigenvalues that are mere rounding become zero."""
    scale = (_printed_scale if printed else _computed_scale)(matrices.T).T[:, None, :]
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
        root = eigen_root(information[rounded], printed=True)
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


def _computed_scale(A: np.ndarray) -> np.ndarray:
    diagonal = abs(_diagonal(A))
    return np.sqrt(np.maximum(diagonal, _part_of_largest(diagonal, FLOOR)))


def _printed_scale(A: np.ndarray) -> np.ndarray:
    diagonal = _diagonal(A)
    return np.sqrt(np.where(diagonal > 0, diagonal, _part_of_largest(diagonal, ZERO)))


def _diagonal(A: np.ndarray) -> np.ndarray:
    index = np.arange(len(A))
    return A[index, index]


def _part_of_largest(diagonal: np.ndarray, part: float) -> np.ndarray:
    """Positive even for a matrix of zeros, and in float32."""
    largest = np.max(diagonal, 0)
    return np.where(largest > 0, part * largest, 1e-30)


def _scaled(A: np.ndarray, scale: np.ndarray) -> np.ndarray:
    factor = 1 / scale
    return A * factor[:, None] * factor[None, :]


def _spectrum_exceeds(A: np.ndarray, bound: float) -> np.ndarray:
    """Whether all eigenvalues exceed `bound`, for a NumPy batch."""
    if len(A) <= _LARGE:
        return _pivots_exceed(A, bound)
    finite = _is_finite(A)
    return finite & (np.linalg.eigvalsh(np.where(finite, A, 0.0).T)[:, 0] > bound)


def _pivots_exceed(A: np.ndarray, bound: float) -> np.ndarray:
    """Whether elimination shows A - bound · I to be positive definite. Only one triangle is read."""
    pivot = A[0, 0] - bound
    positive = pivot > 0
    while len(A) > 1:
        column = A[1:, 0]
        A = A[1:, 1:] - column[:, None] * (column / pivot)[None, :]
        pivot = A[0, 0] - bound
        positive = positive & (pivot > 0)
    return positive
