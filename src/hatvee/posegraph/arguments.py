"""What is added to a graph, checked and turned into flat rows."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.formats.text import counted
from hatvee.groups import SE2, SE3, Group, Sim3
from hatvee.posegraph.ids import read_ids
from hatvee.posegraph.network import Loss, unrepeated
from hatvee.posegraph.objectives import OBJECTIVES, has_chordal, translation_size
from hatvee.runtime import Formula
from hatvee.solver import Graduated
from hatvee.solver.noise import as_matrix, noise_root
from hatvee.solver.variables import read_value, spread

SAME = 1e-13  # the relative error within which RᵀR counts as the information that R was computed from


def check_objective(objective: Any) -> None:
    if not isinstance(objective, str) or objective not in OBJECTIVES:
        raise InputError(f"the objective is {objective!r:.80}; it must be one of {', '.join(OBJECTIVES)}")


def check_group(group: Any, objective: str) -> None:
    if not (isinstance(group, type) and issubclass(group, Group)):
        raise InputError(f"the group is {group!r:.80}; it must be one such as SE2, SE3 or SO(4)")
    if objective == "g2o" and group not in (SE2, SE3, Sim3):
        raise InputError(f"the g2o objective is for SE2, SE3 and Sim3, not for {group}")
    if objective == "chordal" and not has_chordal(group):
        raise InputError(f"the chordal objective is for SO(n) and SE(n), not for {group}")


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


def positions(given: ArrayLike, count: int) -> np.ndarray:
    """Positions among `count` edges."""
    array = np.asarray(given).ravel()
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise InputError(f"positions is {given!r:.80}; it must hold integers")
    outside = array[(array < 0) | (array >= count)]
    if len(outside):
        raise InputError(f"positions holds {outside[0]}; the graph has {counted(count, 'edge')}, counted from 0")
    return array


def elements(name: str, X: Any, group: type[Group]) -> Any:
    """Finite elements of the graph's group, in float64, which later changes to the argument do not reach."""
    if type(X) is not group:
        raise InputError(f"{name} is {type(X).__name__}; this graph needs {group}")
    _, params = read_value(X, name, scalar=False)
    return group._of(params)


def points(name: str, given: Any, group: type[Group]) -> np.ndarray:
    """As `elements`, for points of the space that the group moves."""
    d = translation_size(group)
    if not d:
        raise InputError(f"positions and landmarks need a graph on SE(n), and this one is on {group}")
    kind, array = read_value(given, name, scalar=False)
    if kind.plain != (d,):
        raise InputError(f"{name} is {given!r:.80}; it must be an array whose last axis has length {d}")
    return array


def rows(name: str, array: np.ndarray, batch: Shape, rank: int) -> np.ndarray:
    """One row for each of the batch, where an item has `rank` axes. It may share the array's memory."""
    item = array.shape[array.ndim - rank :]
    try:
        return np.ascontiguousarray(spread(array, batch + item).reshape(-1, *item))
    except ValueError:
        own = array.shape[: array.ndim - rank]
        raise InputError(f"{name} has batch shape {own}, but the ids have shape {batch}") from None


def mask(name: str, given: ArrayLike, batch: Shape) -> np.ndarray:
    """One boolean for each of the batch."""
    array = np.array(given)
    if array.dtype != bool:
        raise InputError(f"{name} is {given!r:.80}; it must be True, False or an array of them")
    return rows(name, array, batch, 0)


def rows_with_loss(loss: Loss | None, batch: Shape) -> np.ndarray | None:
    """A mask of the rows that a loss applies to, or None if there is no loss."""
    if loss is None:
        return None
    if isinstance(loss, Graduated):
        return ~mask("the loss's trusted", loss.trusted, batch)
    if isinstance(loss, type) or not callable(loss):
        raise InputError(f"the loss is {loss!r:.80}; it must be one such as hv.Cauchy(2.0), or a function of the norm")
    return np.ones(math.prod(batch), bool)


def one_for_each(W: np.ndarray, batch: Shape) -> np.ndarray:
    """A matrix of information for each of the batch. One that all share is not copied."""
    if W.ndim == 2:
        return spread(W[None], (math.prod(batch), *W.shape))
    return unrepeated(rows("the noise", W, batch, 2))


def information(name: str, batch: Shape, m: int, noise: dict[str, Any]) -> np.ndarray:
    """The matrices W for `sigma`, `covariance` or `information`: one for all, or one for each."""
    if unknown := noise.keys() - {"sigma", "covariance", "information"}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; give sigma, covariance or information")
    root = noise_root(name, batch, m, **noise)
    W = _square(m, root.shape[-1])(root)
    if noise.get("information") is None:
        return W
    given = np.asarray(noise["information"], float)
    return _as_given(m)(W, given) if given.shape[-2:] == (m, m) else W


@cache
def _square(m: int, length: int) -> Formula:
    def square(root: Any) -> Any:
        R = as_matrix(root, m)
        return R.T @ R

    return Formula(square, (length,))


@cache
def _as_given(m: int) -> Formula:
    """Where RᵀR differs from the given information only by rounding, keep the given digits, which files then show."""

    def as_given(W: Any, given: Any) -> Any:
        return np.where(abs(W - given) <= SAME * abs(given), (given + given.T) / 2, W)

    return Formula(as_given, (m, m), (m, m))
