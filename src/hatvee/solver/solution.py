"""What a solve returns."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from hatvee import storage
from hatvee.errors import InputError
from hatvee.groups import Array, Manifold
from hatvee.groups.manifold import describe, described
from hatvee.lazy import lazy
from hatvee.solver.active import ActiveSet
from hatvee.solver.constraints import LinearConstraints
from hatvee.solver.descent import Descent
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.linearization import Linearization, TermIndex
from hatvee.solver.outcomes import Outcome, Outcomes
from hatvee.solver.rows import Residuals, Rows
from hatvee.solver.space import Space
from hatvee.solver.system import Point
from hatvee.solver.terms import Term
from hatvee.solver.variables import Declaration, Placed, T, Variable
from hatvee.storage import version1
from hatvee.uncertainty import Gaussian


class Solution:
    """The values that a solve reached, and why it stopped. Later changes to the problem do not alter it.

    >>> problem = hv.Problem()
    >>> x = problem.variable(np.zeros(2), name="x")
    >>> term = problem.add(np.subtract, x, [[0.0, 1.0], [2.0, 1.0]], sigma=2.0)
    >>> solution = problem.solve()
    >>> solution[x].round(9), round(solution.cost, 9), solution.converged
    (array([1., 1.]), 0.5, True)
    >>> solution.residuals(term).round(9)[:, 0], solution.weights(term), solution.covariance(x).diagonal()
    (array([ 1., -1.]), array([1., 1.]), array([2., 2.]))
    """

    cost: float
    """The sum over all rows of eᵀWe, or of its loss."""
    converged: bool
    """Whether a stopping test showed a minimum, for each of the problem's independent parts."""
    reason: str
    """Why the solve stopped, with the number and the threshold."""
    iterations: int
    """The number of steps that were taken, by the part that took most."""
    violation: float
    """The furthest that any constraint lies beyond its limits, in its own units."""

    def __init__(self, descent: Descent):
        system = descent.system
        self.cost = descent.history.last
        self.converged = descent.verdict.converged
        self.reason = descent.verdict.reason
        self.iterations = descent.history.iterations
        self.violation = system.constraints.worst_violation(descent.values) if system.constraints else 0.0
        self._history = descent.history
        self._space = system.space
        self._values = descent.values
        self._outcomes = descent.outcomes
        self._terms = TermIndex(rows.terms for rows in system.joined.rows)
        self._system = system  # this and the estimates serve only to compute what is lazy below
        self._multiplier_estimates = descent.multipliers

    @lazy
    def history(self) -> np.ndarray:
        """The cost at the start and after each iteration."""
        return self._history.costs()

    @overload
    def __getitem__(self, variable: Variable[T]) -> T: ...
    @overload
    def __getitem__(self, variable: str) -> Any: ...
    def __getitem__(self, variable: Variable | str) -> Any:
        """The value of a variable, given by a handle or by its name."""
        if isinstance(variable, str):
            named = [declaration for declaration, _ in self._space.declared.values() if declaration.name == variable]
            if len(named) != 1:
                raise InputError(f"{len(named)} variables are called {variable!r}; a name must pick just one")
            variable = named[0].handle()
        places = self._space.places(variable)
        return variable.kind.shown(self._params(variable.kind.manifold, places))

    def __contains__(self, variable: Variable) -> bool:
        declared = self._space.declared
        return isinstance(variable, Variable) and all(own.key in declared for own in variable.declarations)

    def outcome(self, variable: Variable) -> Outcome:
        """The `converged`, `cost` and `iterations` of the independent part that holds each of these variables.

        A variable that is wholly fixed, or that has no row, has converged at cost 0.

        >>> problem = hv.Problem()
        >>> x = problem.variable([[1.0], [1e6]])
        >>> term = problem.add(lambda x: x * x - 1, x)
        >>> problem.solve(max_iterations=5).outcome(x).converged
        array([ True, False])
        """
        return self._outcomes.of(self._space.blocks_of(variable))

    def residuals(self, term: Term, whitened: bool = False) -> np.ndarray:
        """A term's residuals e as its function returns them, or if `whitened` as Re, where RᵀR = W."""
        group, rows = self._terms.find(term)
        both = self._residuals[group]
        chosen = both.whitened if whitened else both.plain
        return chosen[rows].reshape(term.shape + term.residual_shape).copy()

    def weights(self, term: Term) -> np.ndarray:
        """The weight that the loss gives each row of a term: 1 for a plain square, near 0 for an outlier."""
        group, rows = self._terms.find(term)
        weights = self._weights[group]
        return np.ones(term.shape) if weights is None else weights[rows].reshape(term.shape).copy()

    def multipliers(self, handle: Term | Variable) -> np.ndarray:
        """The Lagrange multipliers of a constraint, in the shape of its values, or those of variables' bounds.

        Each is the rate at which the least cost rises with the limit that is active. So it is positive at a lower
        limit, negative at an upper one, and 0 between them. The cost's gradient is Σ multiplier · ∇c.

        >>> problem = hv.Problem()
        >>> x = problem.variable(np.zeros(2), upper=1.0)
        >>> term = problem.add(np.subtract, x, [4.0, -2.0])
        >>> total = problem.constrain(np.sum, x, lower=0.0)
        >>> solution = problem.solve()
        >>> solution[x].round(6), float(solution.multipliers(total).round(6)), solution.multipliers(x).round(6)
        (array([ 1., -1.]), 2.0, array([-8.,  0.]))
        """
        return self._linearization.multipliers(handle)

    def linearized(self, term: Term) -> tuple[np.ndarray, np.ndarray]:
        """A term's whitened residuals `(N, m)` and their right Jacobians `(N, m, D)`, without the weights.

        The columns are the tangents of a row's variables, in the order of the arguments.
        """
        rows = self._linearization.rows(term)
        return rows.r.copy(), rows.J.copy()

    def determined(self, variable: Variable) -> np.ndarray:
        """A mask of the batch shape: which of these variables have a covariance, as no free direction moves them."""
        return self._linearization.determined(variable)

    def covariance(self, variable: Variable) -> np.ndarray:
        """The marginal covariances `(*batch, dof, dof)`, of right perturbations. What is fixed has none.

        Raises `SingularError` if a free direction moves one of these variables.
        """
        return self._linearization.covariance(variable)

    def joint(self, *variables: Variable) -> np.ndarray:
        """The covariance of these variables' tangents, end to end. Their batch shapes broadcast."""
        return self._linearization.joint(*variables)

    def gaussian(self, variable: Variable[T]) -> Gaussian[T]:
        """The values with their marginal covariances. A number becomes a vector of length 1."""
        covariance = self.covariance(variable)
        mean: Any = self[variable]
        if variable.kind.plain == ():
            mean = mean[..., None]
        return Gaussian(mean, covariance)

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else "not converged"
        return f"<solution of cost {self.cost:.7g}, {outcome} at iteration {self.iterations}: {self.reason}>"

    def _params(self, M: type[Manifold], places: np.ndarray) -> Array:
        return self._values[M].take(places, axis=0)

    @lazy
    def _point(self) -> Point:
        return self._system.evaluate(self._values)

    @lazy
    def _weights(self) -> list[np.ndarray | None]:
        return self._point.weights + [None] * len(self._constraint_rows)

    @property
    def _constraint_rows(self) -> list[Rows]:
        return self._system.constraints.groups if self._system.constraints else []

    @lazy
    def _linearization(self) -> Linearization:
        return Linearization.at(self._system, self._point, self._multiplier_estimates)

    @lazy
    def _residuals(self) -> list[Residuals]:
        return [rows.residuals(self._values) for rows in self._system.rows + self._constraint_rows]

    def __reduce__(self) -> storage.Record:
        """All that needs the residual functions is computed now, so that no code is stored."""
        manifolds = [
            {"manifold": describe(M), "params": params, "fixed": self._space.fixed_mask(M)}
            for M, params in self._values.items()
        ]
        linearization = self._linearization
        groups = [
            {
                "terms": terms,
                "residuals": residuals.plain,
                "whitened": residuals.whitened,
                "jacobians": rows.J,
                "weights": rows.weights,
                "blocks": rows.cliques,
                "widths": rows.widths,
            }
            for terms, residuals, rows in zip(
                self._terms.groups,
                self._residuals,
                linearization.groups + linearization.constraints.groups,
                strict=True,
            )
        ]
        return storage.record(
            "Solution",
            2,
            cost=self.cost,
            converged=self.converged,
            reason=self.reason,
            history=self.history,
            declarations=[declaration for declaration, _ in self._space.declared.values()],
            manifolds=manifolds,
            groups=groups,
            constraint_groups=len(linearization.constraints.groups),
            active_set=linearization.active_set._asdict(),
            violation=self.violation,
            parts=self._outcomes._asdict(),
        )

    __setstate__ = version1.upgrade


@storage.reader("Solution", 2)
def _read_solution(
    cost: float,
    converged: bool,
    reason: str,
    history: np.ndarray,
    declarations: list[Declaration],
    manifolds: list[storage.Fields],
    groups: list[storage.Fields],
    parts: storage.Fields | None = None,
    constraint_groups: int = 0,
    active_set: storage.Fields | None = None,
    violation: float = 0.0,
) -> Solution:
    """Each of `manifolds` holds its variables in the order of the `declarations`.

    A group's `blocks` number the variables that are not wholly fixed, through the `manifolds` in order.
    A solution that has no `parts` was solved as one. The last few groups are those of constraints.
    """
    values = {described(fields["manifold"]): fields["params"] for fields in manifolds}
    fixed = {described(fields["manifold"]): fields["fixed"] for fields in manifolds}
    declared = {}
    counts = dict.fromkeys(values, 0)
    for declaration in declarations:
        declared[declaration.key] = Placed(declaration, counts[declaration.kind.manifold])
        counts[declaration.kind.manifold] += declaration.count
    space = Space(declared, values, fixed, retractions={})
    rows = [LinearRows(g["whitened"], g["jacobians"], g["weights"], g["blocks"], g["widths"], space) for g in groups]
    first_constraint = len(rows) - constraint_groups

    solution = object.__new__(Solution)
    solution.cost = cost
    solution.converged = converged
    solution.reason = reason
    vars(solution)["history"] = history
    solution.iterations = len(history) - 1
    solution.violation = violation
    solution._space = space
    solution._values = values
    solution._outcomes = Outcomes(**parts) if parts else Outcomes.as_one(len(space.sizes), converged, history)
    vars(solution)["_weights"] = [group["weights"] for group in groups]
    solution._terms = TermIndex(group["terms"] for group in groups)
    vars(solution)["_residuals"] = [Residuals(group["residuals"], group["whitened"]) for group in groups]
    vars(solution)["_linearization"] = Linearization(
        space,
        cost,
        rows[:first_constraint],
        solution._terms,
        constraints=LinearConstraints(rows[first_constraint:]),
        active_set=ActiveSet(**active_set) if active_set else None,
    )
    return solution
