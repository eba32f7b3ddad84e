"""What a matrix and its factor offer, dense or sparse: the checks, and all that follows from a solve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hatvee import memory
from hatvee.errors import InputError, SingularError, every
from hatvee.sparse.pattern import Pattern

# A pivot is vᵀHv, where v moves its coordinate by 1 and lets the earlier ones follow freely.
NEGLIGIBLE = 1e-13  # a pivot counts as zero below this part of its diagonal entry,
ROUNDING = 1e-15  # and when freezing also below this part of vᵀ diag(H) v, the scale of its rounding error


class RowsOfJ(NamedTuple):
    """Rows of the J of H = JᵀJ."""

    J: np.ndarray  # (N, m, D)
    coordinates: np.ndarray  # (N, D), as `Pattern.coordinates` gives them


class Matrix(ABC):
    """A symmetric matrix H on a pattern, with a vector `gradient` that is summed beside it.

    >>> from hatvee.sparse import Structure
    >>> H = Structure([1, 1], [[[0, 1]]]).matrix()
    >>> H.add_rows(0, (1, 1), [[[1.0, 2.0]]], [[3.0]])
    >>> H @ [1, 0], H.gradient
    (array([1., 2.]), array([3., 6.]))
    """

    values: np.ndarray

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self._gradient = np.zeros(pattern.size)

    @property
    def gradient(self) -> np.ndarray:
        """Σ w Jᵀr. This is the matrix's own array, which `add_rows` changes, and `zero` replaces by a new one."""
        return self._gradient

    def zero(self) -> None:
        """Set H and the gradient to zero."""
        self.values.view(np.uint8).fill(0)  # bytes are cleared twice as fast
        self._gradient = np.zeros(self.pattern.size)

    def add_rows(
        self,
        group: int,
        widths: Sequence[int],
        J: ArrayLike,
        r: ArrayLike,
        weights: ArrayLike | None = None,
        part: slice = slice(None),
    ) -> None:
        """Add Σ w JᵀJ to H and Σ w Jᵀr to the gradient, for J (N, m, D), r (N, m) and weights w (N,).

        D is the sum of the slots' `widths`. The columns of absent blocks are ignored. The N rows are the whole
        group, or a contiguous `part` of it.
        """
        slots = self.pattern.slots(group, widths)
        span = range(len(self.pattern.groups[group]))[part]
        if span.step != 1:
            raise InputError(f"part is {part}; its step must be 1")
        rows = len(span)
        r = np.asarray(r)
        m = r.shape[-1] if r.ndim else 1
        r = _floats(r, "r", (rows, m))
        J = _floats(J, "J", (rows, m, int(slots[-1])))
        weights = None if weights is None else _floats(weights, "weights", (rows,))
        if J.size:
            self._add_rows(group, span.start, slots, J, r, weights)

    def add_elements(self, group: int, widths: Sequence[int], elements: ArrayLike) -> None:
        """Add one symmetric matrix for each clique of the group, (N, D, D). They need not be definite."""
        slots = self.pattern.slots(group, widths)
        rows = len(self.pattern.groups[group])
        elements = _floats(elements, "elements", (rows, int(slots[-1]), int(slots[-1])))
        if elements.size:
            self._add_elements(group, slots, elements)

    def __matmul__(self, x: ArrayLike) -> np.ndarray:
        return self._multiply(_as_columns(x, "x", self.pattern.size)).reshape(np.shape(x))

    @abstractmethod
    def diagonal(self) -> np.ndarray:
        """A copy of the diagonal."""

    @abstractmethod
    def cholesky(self) -> Cholesky:
        """Room for a factor of this matrix, which `factorize` fills. Raises `LimitError` if it cannot fit."""

    @abstractmethod
    def _add_rows(
        self, group: int, first: int, slots: np.ndarray, J: np.ndarray, r: np.ndarray, weights: np.ndarray | None
    ) -> None: ...

    @abstractmethod
    def _add_elements(self, group: int, slots: np.ndarray, elements: np.ndarray) -> None: ...

    @abstractmethod
    def _multiply(self, x: np.ndarray) -> np.ndarray: ...


class Cholesky(ABC):
    """The factor of a matrix as it stood at the last `factorize`. Several threads may solve with it at once.

    >>> from hatvee.sparse import Structure
    >>> H = Structure([1, 1, 1], [[[0, 1]], [[2]]]).matrix()
    >>> H.add_rows(0, (1, 1), [[[1.0, -1.0]]], [[0.0]])
    >>> H.add_elements(1, (1,), [[[4.0]]])
    >>> factor = H.cholesky()
    >>> factor.factorize(), factor.factorize(freeze=True)
    (False, True)
    >>> factor.frozen, factor.null_space().T
    (array([1]), array([[1., 1., 0.]]))
    """

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.frozen = np.zeros(0, np.int64)  # one coordinate for each free direction, in rising order
        self._valid = False

    def factorize(self, shift: ArrayLike = 0.0, fixed: ArrayLike | None = None, freeze: bool = False) -> bool:
        """Factor H + diag(shift), leaving H as it is. False if that is not finite or not positive definite.

        `shift` is a number or a vector. The coordinates of the boolean mask `fixed` are left out: they are
        zero in solutions and in the inverse. With `freeze`, the matrix is taken to be semidefinite, and a
        coordinate whose pivot is lost in rounding is left out likewise and listed in `frozen`.
        """
        size = self.matrix.pattern.size
        self._valid = False
        diagonal = self.matrix.diagonal()
        shift = np.asarray(shift)
        diagonal += _floats(shift, "shift", (size,)) if shift.ndim else shift
        held = np.zeros(size, bool) if fixed is None else np.asarray(fixed)
        if held.dtype != bool or held.shape != (size,):
            raise InputError(f"fixed is {held.dtype} of shape {held.shape}; it must be a mask of {size}")
        if not every(np.isfinite(diagonal)):
            return False
        diagonal[held] = np.inf  # an infinitely stiff coordinate does not move
        dropped = self._factorize(diagonal, bool(freeze))
        if dropped is not None:
            self.frozen = dropped[~held[dropped]]
            self._valid = True
        return self._valid

    def solve(self, b: ArrayLike) -> np.ndarray:
        """The x of (H + diag(shift)) x = b, for b of shape (size,) or (size, k)."""
        self._require_valid()
        return self._solve(_as_columns(b, "b", self.matrix.pattern.size)).reshape(np.shape(b))

    def inverse_blocks(self, blocks: ArrayLike | None = None) -> np.ndarray:
        """Diagonal blocks of the inverse, (*blocks.shape, s, s), for blocks of one size s; by default all."""
        self._require_valid()
        sizes = self.matrix.pattern.sizes
        chosen = np.arange(len(sizes)) if blocks is None else np.asarray(blocks)
        if not chosen.size:
            return np.zeros((*chosen.shape, 0, 0))
        if chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= len(sizes):
            raise InputError(f"blocks is {chosen}; it must hold integers from 0 to {len(sizes) - 1}")
        size = int(sizes[chosen].min())
        largest = sizes[chosen].max()
        if size != largest:
            raise InputError(f"blocks of sizes {size} and {largest} were asked for; ask for one size at once")
        return self._inverse_blocks(chosen.astype(np.int64).ravel(), size).reshape(*chosen.shape, size, size)

    def inverse_entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The inverse at the coordinates i and j, which broadcast. Blocks that share no clique may give NaN."""
        self._require_valid()
        return self._inverse_entries(i, j)

    def null_space(self) -> np.ndarray:
        """A basis of the free directions, (size, len(frozen)). H must not have changed since `factorize`."""
        count = len(self.frozen)
        memory.require(40 * count * self.matrix.pattern.size, f"a basis of {count:,} free directions")
        return self.follow(np.eye(count))

    def follow(self, motion: np.ndarray) -> np.ndarray:
        """The free direction that moves the `frozen` coordinates by `motion`, or one for each of its columns."""
        x = np.zeros((self.matrix.pattern.size, *motion.shape[1:]))
        x[self.frozen] = motion
        return x - self.solve(self.matrix @ x)

    def _require_valid(self) -> None:
        if not self._valid:
            raise SingularError("there is no factor: factorize has not been called, or it returned False")

    @abstractmethod
    def _factorize(self, diagonal: np.ndarray, freeze: bool) -> np.ndarray | None:
        """Factor H with this diagonal in place of its own. Return the coordinates left out, or None."""

    @abstractmethod
    def _solve(self, b: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> np.ndarray: ...

    @abstractmethod
    def _inverse_entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray: ...


def _floats(values: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.ascontiguousarray(values, np.float64)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}; it must have shape {shape}")
    return array


def _as_columns(values: ArrayLike, name: str, size: int) -> np.ndarray:
    array = _floats(values, name, (size, *np.shape(values)[1:2]))
    return array[:, None] if array.ndim == 1 else array
