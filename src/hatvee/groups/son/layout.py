"""Where the coordinates of a tangent vector stand in its skew matrix, for every SO(n).

They are the entries below the diagonal, from the last to the first, with signs that alternate and end in +.
"""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from hatvee.groups.manifold import Array
from hatvee.runtime import namespace


class Layout(NamedTuple):
    """A place counts the entries of the matrix, row by row."""

    below: Array  # the place of each coordinate under the diagonal,
    above: Array  # and that of its mirror image
    signs: Array  # of each coordinate under the diagonal
    entry_coordinates: Array  # for each entry of the matrix
    entry_signs: Array  # likewise, and 0 on the diagonal


@cache
def layout(n: int) -> Layout:
    rows, columns = (index[::-1] for index in np.tril_indices(n, -1))
    signs = (-1.0) ** np.arange(len(rows))[::-1]
    coordinates = np.zeros((n, n), np.intp)
    coordinates[rows, columns] = np.arange(len(rows))
    lower_signs = np.zeros((n, n))
    lower_signs[rows, columns] = signs
    return Layout(
        rows * n + columns, columns * n + rows, signs, coordinates + coordinates.T, lower_signs - lower_signs.T
    )


# For the inner loop of an optimiser, on NumPy's arrays or PyTorch's. Walking a graph would take longer than the work.


def hat(tau: Array, n: int) -> Array:
    found = _layout_like(tau, n)
    return _picked(tau, found.entry_coordinates) * found.entry_signs


def vee_of_difference(M: Array) -> Array:
    """(M - Mᵀ)ᵛ, which is the gradient of ⟨M, τ^⟩ in τ."""
    n = M.shape[-1]
    found = _layout_like(M, n)
    entries = M.reshape(*M.shape[:-2], n * n)
    return (_picked(entries, found.below) - _picked(entries, found.above)) * found.signs


def _layout_like(numbers: Array, n: int) -> Layout:
    if isinstance(numbers, np.ndarray):
        return layout(n)
    return _layout_in_tensors(n, namespace(numbers), numbers.dtype, numbers.device)


@cache
def _layout_in_tensors(n: int, torch: ModuleType, dtype: object, device: object) -> Layout:
    dtypes = {"i": torch.int32, "f": dtype}
    return Layout(*(torch.tensor(x.copy(), dtype=dtypes[x.dtype.kind], device=device) for x in layout(n)))


def _picked(numbers: Array, index: Array) -> Array:
    """`numbers[..., index]`, in the form that each library runs fastest."""
    if isinstance(numbers, np.ndarray):
        return numbers.take(index, -1)
    return numbers.index_select(-1, index.ravel()).unflatten(-1, index.shape)
