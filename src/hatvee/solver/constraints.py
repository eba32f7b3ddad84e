"""Constraints lower ≤ c ≤ upper: how a problem keeps them, and their values and Jacobian A at a point.

Each number that a constraint's function returns is an *entry*. A vector over the entries has those of all groups of
rows end to end. An equality has lower = upper.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.groups import Array
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.solver.bounds import Box, read_box, read_limit
from hatvee.solver.kernels import Kernels
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.rows import Rows
from hatvee.solver.space import Values
from hatvee.solver.store import RowForm, Store
from hatvee.solver.terms import BoundTerm, Term


def read_limits(term: Term, equal: ArrayLike | None, lower: ArrayLike | None, upper: ArrayLike | None) -> Box:
    """The limits of a constraint's entries, flattened."""
    owner = f"the constraint {term.name!r}"
    shape = term.shape + term.residual_shape
    if (equal is None) == (lower is None and upper is None):
        got = "no limit" if equal is None else "both kinds of limit"
        raise InputError(f"{owner} got {got}; give either equal=, or one or both of lower= and upper=")
    if equal is not None:
        lower = upper = read_limit("equal", owner, shape, equal)
    return read_box(owner, shape, lower, upper).reshaped(-1)


class ConstraintStore:
    """The constraints of a problem as it is being built, on the variables of its store."""

    def __init__(self, variables: Store):
        self._store = Store()
        self._store.declared = variables.declared  # shared, so it grows along
        self.limits: dict[Term, Box] = {}

    def __contains__(self, term: object) -> bool:
        return isinstance(term, Term) and term in self.limits

    def add(self, bound: BoundTerm, limits: Box) -> None:
        self._store.add(bound)
        self.limits[bound.term] = limits

    def remove(self, term: Term) -> None:
        self._store.remove(term)
        del self.limits[term]

    def view(self) -> Constraints | None:
        """The constraints as they stand, or None if there are none."""
        if not self.limits:
            return None
        tables = self._store.tables
        boxes = [self.limits[term] for table in tables for term in table.terms]
        limits = Box(np.concatenate([box.lower for box in boxes]), np.concatenate([box.upper for box in boxes]))
        return Constraints([table.rows() for table in tables], [table.form for table in tables], limits)


@dataclass(frozen=True, eq=False)
class Constraints:
    """Groups of rows whose residuals are the functions c, with unit noise."""

    groups: list[Rows]
    forms: list[RowForm]
    limits: Box

    @lazy
    def shapes(self) -> list[tuple[int, int]]:
        """The number of rows of each group, and of entries in a row."""
        return [(rows.count, form.root_shape[0]) for rows, form in zip(self.groups, self.forms, strict=True)]

    def worst_violation(self, values: Values) -> float:
        c = joined([rows.linearized(values)[0] for rows in self.groups])  # the one kernel of c that a solve compiles
        return float(self.violations(c).max(initial=0.0))

    def violations(self, c: np.ndarray) -> np.ndarray:
        """How far each entry lies beyond its limits."""
        return abs(c - self.limits.clip(c))

    def targets(self, c: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """Where each entry must end: on the limit that its multiplier presses it to, or else anywhere within both."""
        lower, upper = self.limits
        return np.where(multipliers > 0, lower, np.where(multipliers < 0, upper, self.limits.clip(c)))

    def penalties(self, limits: Box, stiffness: np.ndarray) -> list[Rows]:
        """Rows in which each entry costs its stiffness times the square of its distance from these limits."""
        columns = [split(vector, self.shapes) for vector in (limits.lower, limits.upper, np.sqrt(stiffness))]
        penalties = []
        for rows, form, lower, upper, root in zip(self.groups, self.forms, *columns, strict=True):
            kernels = rows.kernels.linearized.derived(_penalty_kernels, form.residual.formula)
            data = [*rows.data[:-1], lower, upper, root]
            penalties.append(replace(rows, kernels=kernels, data=data, one_sided=bool((lower < upper).any())))
        return penalties

    def complaint(self, entry: int, value: float) -> str:
        """An entry, its value, and the limit that this breaks."""
        lower = self.limits.lower[entry]
        upper = self.limits.upper[entry]
        if lower == upper:
            rule = f"equal {lower:.10g}"
        else:
            rule = f"be at least {lower:.10g}" if value < lower else f"be at most {upper:.10g}"
        return f"{self._label(entry)}, which is {value:.10g} and must {rule}"

    def _label(self, entry: int) -> str:
        for term in (term for rows in self.groups for term in rows.terms):
            shape = term.shape + term.residual_shape
            if entry < np.prod(shape):
                break
            entry -= int(np.prod(shape))
        index = [int(i) for i in np.unravel_index(entry, shape)]
        words = [f"the constraint {term.name!r}"]
        for noun, own in ("row", index[: len(term.shape)]), ("entry", index[len(term.shape) :]):
            if own:
                words.append(f"{noun} {own[0] if len(own) == 1 else tuple(own)}")
        return ", ".join(words)


def _penalty_kernels(linearized: Formula, function: Formula) -> Kernels:
    """The kernels of how far a function lies beyond its limits, which follow its own arguments, before the root.

    The function's own Jacobian is masked, which takes half the operations of differentiating the excess.
    """
    entries = linearized.shapes[-1]

    def excess(c: Array, lower: Array, upper: Array) -> Array:
        return np.where((lower < c) & (c < upper), 0.0, c - np.where(c <= lower, lower, upper))

    def residuals(*args: Array) -> tuple[Array, Array]:
        *arguments, lower, upper, root = args
        e = excess(np.ravel(function(*arguments)), lower, upper)
        return e, root * e

    def square(*args: Array) -> Array:
        return np.sum(residuals(*args)[1] ** 2)

    def masked(*args: Array) -> tuple[Array, Array]:
        *arguments, lower, upper, root = args
        c, A = linearized(*arguments, np.ones(entries))
        slopes = np.where((lower < c) & (c < upper), 0.0, root)  # on a limit, an entry keeps its slope
        return root * excess(c, lower, upper), slopes[:, None] * A

    shapes = (*function.shapes, entries, entries, entries)
    return Kernels(*(Formula(f, *shapes, name=function.name) for f in (residuals, square, masked)))


@dataclass(frozen=True, eq=False)
class LinearConstraints:
    """The constraints near a point, c + A δ. Each group has c as its `r`, and A as its `J`."""

    groups: list[LinearRows]

    @lazy
    def values(self) -> np.ndarray:
        """c."""
        return joined([rows.r for rows in self.groups])

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """A vector over the entries, as an array (N, m, ...) for each group."""
        return split(vector, [rows.r.shape for rows in self.groups])

    def times(self, X: np.ndarray) -> np.ndarray:
        """A X, for steps X of shape (size, k)."""
        return np.concatenate([rows.times(X).reshape(-1, X.shape[1]) for rows in self.groups])

    def transpose_times(self, Y: np.ndarray) -> np.ndarray:
        """AᵀY, for Y of shape (entries, k)."""
        return np.add.reduce([rows.transpose_times(own) for rows, own in zip(self.groups, self.split(Y), strict=True)])

    def absolute_times(self, v: np.ndarray, power: int = 1) -> np.ndarray:
        """Σⱼ |Aᵢⱼ|ᵖ vⱼ for each entry i."""
        return joined([replace(rows, J=abs(rows.J) ** power).times(v[:, None]) for rows in self.groups])

    def largest_in_row(self, vector: np.ndarray) -> np.ndarray:
        """For each entry, the largest number among the entries of its row."""
        return joined([own.max(axis=1, initial=0.0).repeat(own.shape[1]) for own in self.split(vector)])

    def springs(self, stiffness: np.ndarray) -> list[LinearRows]:
        """Rows that add Aᵀ diag(stiffness) A to H."""
        roots = self.split(np.sqrt(stiffness))
        return [
            replace(rows, r=np.zeros_like(rows.r), J=root[:, :, None] * rows.J)
            for rows, root in zip(self.groups, roots, strict=True)
        ]


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """An array for each group, as one vector over the entries."""
    return np.concatenate([array.ravel() for array in arrays])


def split(vector: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """A vector over the entries, as an array of each of these shapes (N, m). Further axes are kept."""
    pieces = np.split(vector, list(accumulate(count * m for count, m in shapes)))[:-1]
    return [piece.reshape(shape + vector.shape[1:]) for piece, shape in zip(pieces, shapes, strict=True)]
