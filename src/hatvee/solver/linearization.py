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
from hatvee.solver import kkt
from hatvee.solver.active import ActiveSet, Surroundings
from hatvee.solver.constraints import LinearConstraints
from hatvee.solver.covariance import joint_covariances
from hatvee.solver.kkt import KKTSolver
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.rank import Posterior, posterior, posterior_by_rotations
from hatvee.solver.space import Space
from hatvee.solver.system import Point, System
from hatvee.solver.terms import Term
from hatvee.solver.variables import Variable, common_shape, spread
from hatvee.sparse import Cholesky, Matrix, Structure

# The spring of an active constraint in a covariance, as a multiple of its own stiffness:
RIGID = 1e12, 1e16  # the least and the most
FALSE_HOLD = 1e-4  # what the error of its slope may add along a direction that it leaves free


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
        self,
        space: Space,
        cost: float,
        groups: list[LinearRows],
        terms: TermIndex,
        system: System | None = None,
        constraints: LinearConstraints | None = None,
        active_set: ActiveSet | None = None,
    ):
        """The `system` that the rows came from, if it is still there, lends its analysis.

        In `terms`, the groups of the `constraints` follow the others.
        """
        self.constraints = constraints or LinearConstraints([])
        self.active_set = active_set or ActiveSet.of_fixed(space.fixed)
        self.cost = cost
        self.size = len(space.fixed)
        self.groups = groups
        self._space = space
        self._terms = terms
        self._system = system
        self._marginals: dict[type[Manifold], np.ndarray] = {}

    @classmethod
    def at(cls, system: System, point: Point, multipliers: np.ndarray | None = None) -> Linearization:
        """A solve's estimates of the `multipliers` tell which constraints are active."""
        pairs = zip(system.rows, point.weights, strict=True)
        groups = [system.linear_rows(rows, point.values, weights) for rows, weights in pairs]
        terms = TermIndex(rows.terms for rows in system.joined.rows)
        if not (system.constraints or system.space.boxes):
            return cls(system.space, point.cost, groups, terms, system)
        here = Surroundings(system, point.values)
        return cls(system.space, point.cost, groups, terms, system, here.constraints, here.active_set(multipliers))

    def rows(self, term: Term) -> LinearRows:
        """A term's rows, flattened. Their arrays are views, which must not be changed."""
        group, rows = self._terms.find(term)
        return (self.groups + self.constraints.groups)[group].picked(rows)

    def coordinates(self, variable: Variable) -> np.ndarray:
        """Where the variables' tangents lie in a step, `(*batch, dof)`. Those that are wholly fixed lie at `size`."""
        blocks = self._space.blocks_of(variable)
        dof = variable.kind.manifold.dof
        return self._space.coordinates(blocks.reshape(-1, 1), [dof]).reshape(*blocks.shape, dof)

    def solve(self, b: ArrayLike) -> np.ndarray:
        """H⁻¹b, for b of shape `(size,)` or `(size, k)`. One coordinate of each free direction is held at zero.

        The result is a step that keeps to the active bounds and constraints, as `covariance` does.
        """
        if not self.active_set.active.any():
            return self._factor.solve(b)
        return self._balance(b).x.reshape(np.shape(b))

    def reactions(self, b: ArrayLike) -> np.ndarray:
        """The y of H x + Aᵀy = b for the x that `solve` gives, with a row for each entry of the constraints."""
        shape = (len(self.active_set.active), *np.shape(b)[1:])
        return self._balance(b).y.reshape(shape) if self.active_set.active.any() else np.zeros(shape)

    def multipliers(self, handle: Term | Variable) -> np.ndarray:
        """Those of a constraint or of variables' bounds, as `Solution.multipliers` gives them."""
        if isinstance(handle, Variable):
            tangents = np.append(self.active_set.bound_multipliers, 0.0)[self.coordinates(handle)]
            return tangents[..., 0] if handle.kind.plain == () else tangents
        group, rows = self._terms.find(handle)
        if group < len(self.groups):
            raise InputError(
                f"the term {handle.name!r} is part of the cost; only constraints and bounds have multipliers"
            )
        multipliers = self.constraints.split(self.active_set.multipliers)[group - len(self.groups)]
        return multipliers[rows].reshape(handle.shape + handle.residual_shape).copy()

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
            return self._system.joined.structure
        return Structure(self._space.sizes, [rows.cliques for rows in self._weighing_rows + self.constraints.groups])

    def _with_springs(self, multiple: np.ndarray | float) -> list[LinearRows]:
        """The rows of H, and a spring for each active entry of this multiple of its own stiffness."""
        return self._weighing_rows + self.constraints.springs(multiple * self.active_set.stiffness)

    def _matrix(self, groups: list[LinearRows]) -> Matrix:
        H = self._structure.matrix()
        for group, rows in enumerate(groups):
            H.add_rows(group, rows.widths, rows.J, rows.r, rows.weights)
        return H

    def _balance(self, b: ArrayLike) -> kkt.Balance:
        self._factor.solve(b)  # refuses a wrong shape
        solver = KKTSolver(self._factor, self.constraints, kkt.STIFF * self.active_set.stiffness)
        if balance := solver.solve_exactly(np.reshape(b, (self.size, -1)), self.active_set.blur):
            return balance
        raise SingularError(kkt.NEARLY_DEPENDENT)

    @lazy
    def _factor(self) -> Cholesky:
        factor = self._matrix(self._with_springs(kkt.STIFF)).cholesky()
        if not factor.factorize(fixed=self.active_set.held, freeze=True):
            raise SingularError("there is no covariance: a Jacobian is not finite at the solution")
        return factor

    @lazy
    def _posterior(self) -> Posterior:
        """Rigid springs would erase the rest from H, so their factor is made from J, unless that is too dear."""
        factor = self._factor
        held = self.active_set.held
        if self.active_set.active.any():
            rigid = self._with_springs(np.clip(FALSE_HOLD / (self.active_set.blur**2 + 1e-300), *RIGID))
            if exact := posterior_by_rotations(self._structure, self._matrix(rigid), rigid, held):
                return exact
        return posterior(self._structure, factor, self._with_springs(kkt.STIFF), held)
