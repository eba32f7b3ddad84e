"""A problem linearized at one point: its rows, solves with H = Σ w JᵀJ, and the covariances that H⁻¹ holds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hatvee import memory
from hatvee.errors import InputError, SingularError, first_index
from hatvee.groups import Manifold
from hatvee.lazy import lazy
from hatvee.solver.covariance import joint_covariances
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.rank import Posterior, posterior
from hatvee.solver.space import Space
from hatvee.solver.system import Point, System
from hatvee.solver.terms import Term
from hatvee.solver.variables import Variable, common_shape, spread
from hatvee.sparse import Cholesky, Structure


class TermRows(NamedTuple):
    """Where a term's rows are."""

    group: int
    rows: slice


class TermIndex:
    """Finds the rows of a term, given the terms of each group in order."""

    def __init__(self, groups: Iterable[list[Term]]):
        self.groups = list(groups)

    def find(self, term: Term) -> TermRows:
        if not isinstance(term, Term) or term not in self._rows:
            raise InputError(f"{term!r:.80} was not a term of the problem when it was solved")
        return self._rows[term]

    @lazy
    def _rows(self) -> dict[Term, TermRows]:
        found = {}
        for group, terms in enumerate(self.groups):
            start = 0
            for term in terms:
                found[term] = TermRows(group, slice(start, start + term.count))
                start += term.count
        return found


class Linearization:
    """What `Problem.linearize` returns. Near its point, a step δ changes the whitened residuals r to r + J δ.

    A step holds the right tangents of all variables that are not wholly fixed. H is analysed and factorised only
    when a solve or a covariance needs it. Later changes to the problem do not alter a linearization.

    >>> problem = hv.Problem()
    >>> x = problem.variable(np.zeros(2))
    >>> term = problem.add(np.subtract, x, [2.0, 4.0], sigma=2.0)
    >>> linearization = problem.linearize()
    >>> rows = linearization.rows(term)
    >>> gradient = rows.transpose_times(rows.r[:, :, None])
    >>> linearization.cost, linearization.solve(-gradient)[linearization.coordinates(x), 0]
    (5.0, array([2., 4.]))
    """

    def __init__(
        self, space: Space, cost: float, groups: list[LinearRows], terms: TermIndex, system: System | None = None
    ):
        """The `system` that the rows came from, if it is still there, lends its analysis."""
        self.cost = cost
        self.size = len(space.fixed)
        self.groups = groups
        self._space = space
        self._terms = terms
        self._system = system
        self._marginals: dict[type[Manifold], np.ndarray] = {}

    @classmethod
    def at(cls, system: System, point: Point) -> Linearization:
        groups = []
        for rows, weights in zip(system.rows, point.weights, strict=True):
            r, J = rows.linearized(point.values)
            groups.append(LinearRows(r, J, weights, system.cliques(rows), rows.widths, system.space))
        terms = TermIndex(rows.terms for rows in system.rows)
        return cls(system.space, point.cost, groups, terms, system)

    def rows(self, term: Term) -> LinearRows:
        """A term's rows, flattened. Their arrays are views, which must not be changed."""
        group, rows = self._terms.find(term)
        return self.groups[group].picked(rows)

    def coordinates(self, variable: Variable) -> np.ndarray:
        """Where the variables' tangents lie in a step, `(*batch, dof)`. Those that are wholly fixed lie at `size`."""
        blocks = self._space.blocks_of(variable)
        dof = variable.kind.manifold.dof
        return self._space.coordinates(blocks.reshape(-1, 1), [dof]).reshape(*blocks.shape, dof)

    def solve(self, b: ArrayLike) -> np.ndarray:
        """H⁻¹b, for b of shape `(size,)` or `(size, k)`. One coordinate of each free direction is held at zero."""
        return self._factor.solve(b)

    def determined(self, variable: Variable) -> np.ndarray:
        """A mask of the batch shape: which of these variables no free direction moves."""
        blocks = self._space.blocks_of(variable)
        return ~np.append(self._posterior.free.moved, False)[blocks]  # block -1 is fixed

    def covariance(self, variable: Variable) -> np.ndarray:
        """The marginal covariances `(*batch, dof, dof)`, as `Solution.covariance` gives them."""
        self._require_determined([variable])
        M = variable.kind.manifold
        if M not in self._marginals:  # selected inversion gives a manifold's blocks all at once, so they are kept
            blocks = self._space.blocks[M]
            moving = blocks >= 0
            marginals = np.zeros((len(blocks), M.dof, M.dof))
            if moving.any():
                marginals[moving] = self._posterior.factor.inverse_blocks(blocks[moving])
            self._marginals[M] = marginals
        return self._marginals[M].take(self._space.places(variable), axis=0)

    def joint(self, *variables: Variable) -> np.ndarray:
        """The covariance of these variables' tangents, end to end, as `Solution.joint` gives it."""
        if not variables:
            raise InputError("joint got no variable; it needs at least one")
        self._require_determined(variables)
        batch = common_shape(variables)
        parts = [self.coordinates(variable) for variable in variables]
        width = sum(part.shape[-1] for part in parts)
        shape = (*batch, width, width)
        memory.require(18 * math.prod(shape), f"a joint covariance of shape {shape}")
        coordinates = np.concatenate([spread(part, batch + part.shape[-1:]) for part in parts], axis=-1)
        return joint_covariances(self._posterior.factor, coordinates.reshape(-1, width)).reshape(shape)

    def _require_determined(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._space.places(variable)  # refuses what is no variable, before any work is done
            if not self._posterior.free.directions:
                continue
            determined = self.determined(variable)
            if not determined.all():
                one = variable[first_index(~determined)]
                raise self._posterior.free.refusal(self._space, one.declarations[0].label(int(one.positions)))

    @lazy
    def _weighing_rows(self) -> list[LinearRows]:
        """The groups without their rows of weight 0, which would only fill the factor."""
        return [
            rows if rows.weights is None or (rows.weights > 0).all() else rows.picked(rows.weights > 0)
            for rows in self.groups
        ]

    @lazy
    def _structure(self) -> Structure:
        if self._system is not None and self._weighing_rows == self.groups:
            return self._system.structure
        return Structure(self._space.sizes, [rows.cliques for rows in self._weighing_rows])

    @lazy
    def _factor(self) -> Cholesky:
        H = self._structure.matrix()
        for group, rows in enumerate(self._weighing_rows):
            H.add_rows(group, rows.widths, rows.J, rows.r, rows.weights)
        factor = H.cholesky()
        if not factor.factorize(fixed=self._space.fixed, freeze=True):
            raise SingularError("there is no covariance: a Jacobian is not finite at the solution")
        return factor

    @lazy
    def _posterior(self) -> Posterior:
        return posterior(self._structure, self._factor, self._weighing_rows, self._space.fixed)
