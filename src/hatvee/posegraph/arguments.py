"""What is added to a graph, checked and turned into flat rows."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.posegraph.ids import read_ids
from hatvee.runtime import Formula
from hatvee.solver.noise import as_matrix, noise_root
from hatvee.solver.variables import spread

SAME = 1e-13  # information that its root gives back to this part keeps the digits that it came with


def id_batches(**named: Any) -> list[np.ndarray]:
    """Arrays of ids, broadcast to one shape."""
    arrays = [read_ids(name, ids) for name, ids in named.items()]
    if arrays[0].shape == arrays[-1].shape:
        return arrays
    try:
        return list(np.broadcast_arrays(*arrays))
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise InputError(f"{' and '.join(named)} have shapes {shapes}; they must broadcast") from None


def rows(name: str, array: np.ndarray, batch: Shape, rank: int) -> np.ndarray:
    """One row for each of the batch. It may share the array's memory."""
    own, item = array.shape[: array.ndim - rank], array.shape[array.ndim - rank :]
    try:
        return np.ascontiguousarray(spread(array, batch + item).reshape(-1, *item))
    except ValueError:
        raise InputError(f"{name} has batch shape {own}, but the ids have shape {batch}") from None


def information(name: str, batch: Shape, m: int, noise: dict[str, Any]) -> np.ndarray:
    """The matrices W for `sigma`, `covariance` or `information`: one for all, or one for each."""
    if unknown := noise.keys() - {"sigma", "covariance", "information"}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; give sigma, covariance or information")
    root = noise_root(name, batch, m, **noise)
    W = _square(m, root.shape[-1])(root)
    if noise.get("information") is None or (given := np.asarray(noise["information"], float)).shape[-2:] != (m, m):
        return W
    return _as_given(m)(W, given)


@cache
def _square(m: int, length: int) -> Formula:
    def square(root: Any) -> Any:
        R = as_matrix(root, m)
        return R.T @ R

    return Formula(square, (length,))


@cache
def _as_given(m: int) -> Formula:
    def as_given(W: Any, given: Any) -> Any:
        return np.where(abs(W - given) <= SAME * abs(given), (given + given.T) / 2, W)

    return Formula(as_given, (m, m), (m, m))
