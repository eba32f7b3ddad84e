"""The covariance BᵀH⁻¹B of linear functions of some variables: from the factor, or from J where that is in doubt."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hatvee.smoother import stored, substitution
from hatvee.smoother.core import Core, numbers_of
from hatvee.smoother.marginals import NEGLIGIBLE

AT_ONCE = 256  # groups of variables
UNSEEN = 1e-7  # a function is undetermined if this part of it lies along directions that the rows leave free


class Undetermined(Exception):
    """A free direction changes the functions of this group of variables."""

    def __init__(self, group: int):
        self.group = group


def spread_of_one(core: Core, variables: Sequence[int], B: np.ndarray) -> np.ndarray:
    """For B of shape (D, k), with a row for each coordinate of the variables."""
    heap = core.heap
    k = B.shape[1]
    heap.reserve_dense(B.size)
    heap.graph.work.dense[: B.size] = B.ravel()
    for slot, v in enumerate(variables):
        heap.work.variables[slot] = v
    result = _run(core, 1, len(variables), B.size, k).reshape(k, k)
    return _from_rows(core, variables, B, 0) if math.isnan(result[0, 0]) else result


def spread(core: Core, groups: np.ndarray, B: np.ndarray) -> np.ndarray:
    """For groups (N, K) of variables and B of shape (N, D, k)."""
    heap = core.heap
    count, arity = groups.shape
    k = B.shape[2]
    results = np.empty((count, k, k))
    length = max(AT_ONCE // arity, 1)
    for first in range(0, count, length):
        some = groups[first : first + length]
        forces = B[first : first + length].ravel()
        heap.reserve_dense(len(forces))
        heap.graph.work.dense[: len(forces)] = forces
        heap.graph.work.variables[: some.size] = some.ravel()
        results[first : first + length] = _run(core, len(some), arity, len(forces), k).reshape(-1, k, k)
    for group in np.flatnonzero(np.isnan(results[:, 0, 0])).tolist():
        results[group] = _from_rows(core, groups[group].tolist(), B[group], group)
    return results


def _run(core: Core, groups: int, arity: int, given: int, k: int) -> np.ndarray:
    heap = core.heap
    heap.status.groups[0] = groups
    heap.status.variables[0] = arity
    heap.status.width[0] = k
    heap.run(substitution.spread)
    return heap.graph.work.dense[given : given + groups * k * k].copy()


def _from_rows(core: Core, variables: Sequence[int], B: np.ndarray, group: int) -> np.ndarray:
    """Marginalise all else in a copy. That never forms JᵀJ, so it keeps twice as many digits as the factor."""
    own_rows = {row for v in variables for row in core.rows_at(v)}
    if _given_the_rest(core, own_rows, variables, B) is None:  # most often, and quickly found
        raise Undetermined(group)
    copy, renamed, _ = stored.load_core(**stored.core_fields(core))
    kept = [renamed[v] for v in variables]
    for v in copy.elimination_order():
        if v not in kept:
            copy.marginalize(v)
    result = _given_the_rest(copy, {row for v in kept for row in copy.rows_at(v)}, kept, B)
    if result is None:
        raise Undetermined(group)
    return result


def _given_the_rest(core: Core, rows: Iterable[int], variables: Sequence[int], B: np.ndarray) -> np.ndarray | None:
    """BᵀH⁻¹B if these rows' other variables were known. None if it is infinite."""
    columns: dict[int, slice] = {}
    width = 0
    for v in dict.fromkeys(variables):
        columns[v] = slice(width, width + core.manifolds[v].dof)
        width = columns[v].stop

    def arranged(own: Sequence[int], matrix: np.ndarray) -> np.ndarray:
        result = np.zeros((len(matrix), width))
        blocks = np.split(matrix, np.cumsum([core.manifolds[v].dof for v in own[:-1]], dtype=int), axis=1)
        for v, block in zip(own, blocks, strict=True):
            if v in columns:
                result[:, columns[v]] += block
        return result

    models = [core.model(row) for row in rows]
    A = np.vstack([np.zeros((1, width))] + [math.sqrt(m.weight) * arranged(m.variables.tolist(), m.J) for m in models])
    places = np.hstack([numbers_of(core.manifolds[v], np.array([v])).fixed[0] for v in columns])
    moving = core.heap.graph.reals[places] == 0
    A = A[:, moving]
    forces = arranged(variables, B.T).T[moving]

    norms = np.linalg.norm(A, axis=0)
    if forces[norms == 0].any():
        return None
    norms[norms == 0] = 1.0
    forces = forces / norms[:, None]
    _, values, Vt = np.linalg.svd(A / norms, full_matrices=False)
    rank = np.count_nonzero(values > NEGLIGIBLE)
    seen = Vt[:rank] @ forces
    unseen = np.linalg.norm(forces - Vt[:rank].T @ seen, axis=0)
    if (unseen > UNSEEN * np.linalg.norm(forces, axis=0)).any():
        return None
    Y = seen / values[:rank, None]
    return Y.T @ Y
