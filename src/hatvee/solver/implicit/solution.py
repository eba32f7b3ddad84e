"""The solution of a problem that was given tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from hatvee import storage
from hatvee.errors import GradientError
from hatvee.groups import Array, Manifold
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.runtime.autodiff import Pullback
from hatvee.solver.descent import Descent
from hatvee.solver.implicit.adjoint import Adjoint
from hatvee.solver.implicit.backward import Backward
from hatvee.solver.implicit.inputs import Inputs
from hatvee.solver.implicit.pullbacks import Output
from hatvee.solver.outcomes import Outcome
from hatvee.solver.solution import Solution
from hatvee.solver.system import Point, System
from hatvee.solver.terms import Term
from hatvee.solver.variables import Variable


class TensorSolution(Solution):
    """All its numbers are tensors. Each has its exact gradient, or else raises if a backward pass reaches it.

    No pullback may hold this object, which holds their results: PyTorch would never free the circle.
    """

    def __init__(self, descent: Descent, inputs: Inputs, tolerance: float):
        plain = Solution(descent)
        self.converged = plain.converged
        self.reason = plain.reason
        self.iterations = plain.iterations
        self._space = plain._space
        self._plain = plain
        self._inputs = inputs
        fixed = {M: self._space.fixed_mask(M) for M in plain._values}
        self._backward = Backward(plain._system, plain._values, fixed, inputs)
        self._adjoint = Adjoint(self._backward, plain, descent.factor, tolerance)
        self._row_results: dict[tuple[int, Formula], list[Array]] = {}

        # All values are one node, so that one backward pass takes one adjoint, and sees the whole loss.
        params = self._attach(list(plain._values.values()), partial(_pull_values, self._adjoint))
        self._values = dict(zip(plain._values, params, strict=True))

    def _params(self, M: type[Manifold], places: np.ndarray) -> Array:
        return self._take(self._values[M], places.ravel()).reshape(*places.shape, M.param_size)

    @lazy
    def cost(self) -> Array:
        (cost,) = self._attach([self._plain.cost], partial(_pull_cost, self._adjoint))
        return cost

    def outcome(self, variable: Variable) -> Outcome:
        plain = self._plain
        blocks = self._space.blocks_of(variable)
        parts = plain._outcomes.of_block[blocks].flatten()
        return plain.outcome(variable)._replace(
            cost=self._take(self._part_costs, parts % len(self._part_costs)).reshape(blocks.shape)
        )

    def residuals(self, term: Term, whitened: bool = False) -> Array:
        group, rows = self._plain._terms.find(term)
        both = self._of_rows(group, self._backward.groups[group].rows.kernels.residuals)
        return self._take(both[bool(whitened)], rows).reshape(term.shape + term.residual_shape)

    def weights(self, term: Term) -> Array:
        group, rows = self._plain._terms.find(term)
        return self._take(self._weights[group], rows).reshape(term.shape)

    def linearized(self, term: Term) -> tuple[Array, Array]:
        group, rows = self._plain._terms.find(term)
        r, J = self._of_rows(group, self._backward.groups[group].rows.kernels.linearized, invariant=False)
        return self._take(r, rows), self._take(J, rows)

    def determined(self, variable: Variable) -> np.ndarray:
        return self._plain.determined(variable)

    # Results without a gradient

    @lazy
    def history(self) -> Array:
        return self._without_gradient("history", self._plain.history)

    @lazy
    def violation(self) -> Array:
        return self._without_gradient("violation", self._plain.violation)

    def multipliers(self, handle: Term | Variable) -> Array:
        return self._without_gradient("multipliers", self._plain.multipliers(handle))

    def covariance(self, variable: Variable) -> Array:
        return self._without_gradient("covariance", self._plain.covariance(variable))

    def joint(self, *variables: Variable) -> Array:
        return self._without_gradient("joint", self._plain.joint(*variables))

    def __repr__(self) -> str:
        return repr(self._plain)

    def __reduce__(self) -> storage.Record:
        """It is stored as any solution is, and comes back with NumPy arrays."""
        return self._plain.__reduce__()

    def __deepcopy__(self, memo: object) -> TensorSolution:
        return self  # it never changes, and a copy would lose the gradient

    def __copy__(self) -> TensorSolution:
        return self

    # Attaching results to the tensors

    def _attach(self, results: Sequence[Array], pullback: Pullback) -> list[Array]:
        return self._inputs.autodiff.attach(results, self._backward.tensors, pullback, self._inputs.like)

    def _take(self, results: Array, rows: np.ndarray | slice) -> Array:
        """A copy of some rows, which their reader may change."""
        return self._inputs.autodiff.take(results, np.r_[rows])

    def _without_gradient(self, name: str, result: Array) -> Array:
        return self._attach([result], partial(_refuse, name))[0]

    def _of_rows(self, group: int, formula: Formula, invariant: bool = True) -> list[Array]:
        """What a formula gives for all rows of a group."""
        if (group, formula) not in self._row_results:
            results = formula.call(*self._backward.groups[group].arguments)
            pullback = partial(_pull_rows, self._adjoint, group, formula, invariant)
            self._row_results[group, formula] = self._attach(results, pullback)
        return self._row_results[group, formula]

    @lazy
    def _weights(self) -> list[Array]:
        weights = [self._inputs.workspace.copy(at.weights(), (at.rows.count,)) for at in self._backward.groups]
        return self._attach(weights, partial(_pull_weights, self._adjoint))

    @lazy
    def _part_costs(self) -> Array:
        """With a last entry for part -1."""
        outcomes = self._plain._outcomes
        pullback = partial(_pull_part_costs, self._adjoint, outcomes.of_block)
        return self._attach([np.append(outcomes.cost, 0.0)], pullback)[0]


def cost_at(system: System, point: Point, inputs: Inputs) -> Array:
    """The cost at this point as a tensor. No variable moves, so each follows its start."""
    following = {M: np.ones((len(params), M.dof), bool) for M, params in point.values.items()}
    backward = Backward(system, point.values, following, inputs)

    def pullback(cotangents: Sequence[Array]) -> list[Array]:
        return backward.gradients(backward.from_costs([inputs.workspace.numbers(cotangents[0])] * len(system.rows)))

    return inputs.autodiff.attach([point.cost], backward.tensors, pullback, inputs.like)[0]


# The pullbacks


def _pull_values(adjoint: Adjoint, cotangents: Sequence[Array]) -> list[Array]:
    return adjoint.gradients(adjoint.backward.from_values(cotangents))


def _pull_cost(adjoint: Adjoint, cotangents: Sequence[Array]) -> list[Array]:
    backward = adjoint.backward
    cotangent = backward.workspace.numbers(cotangents[0])
    return adjoint.gradients(backward.from_costs([cotangent] * len(backward.system.rows)), invariant=True)


def _pull_part_costs(adjoint: Adjoint, part_of_block: np.ndarray, cotangents: Sequence[Array]) -> list[Array]:
    backward = adjoint.backward
    workspace = backward.workspace
    of_parts = workspace.copy(cotangents[0], cotangents[0].shape)
    of_parts[-1] = 0.0
    parts = [part_of_block[backward.system.cliques(rows)].max(axis=1) for rows in backward.system.rows]
    return adjoint.gradients(backward.from_costs([workspace.take(of_parts, own) for own in parts]), invariant=True)


def _pull_rows(
    adjoint: Adjoint, group: int, formula: Formula, invariant: bool, cotangents: Sequence[Array]
) -> list[Array]:
    total = adjoint.backward.nothing()
    for number, cotangent in enumerate(cotangents):
        if cotangent.any():
            adjoint.backward.add_rows(total, group, Output(formula, number), cotangent)
    return adjoint.gradients(total, invariant)


def _pull_weights(adjoint: Adjoint, cotangents: Sequence[Array]) -> list[Array]:
    backward = adjoint.backward
    total = backward.nothing()
    for group, cotangent in enumerate(cotangents):
        at = backward.groups[group]
        of_squares = backward.workspace.numbers(cotangent) * at.weight_slopes()
        backward.add_rows(total, group, Output(at.rows.kernels.square), of_squares)
    return adjoint.gradients(total, invariant=True)


def _refuse(name: str, cotangents: Any) -> NoReturn:
    raise GradientError(
        f"the loss depends on solution.{name}, whose gradient hatvee does not compute; "
        "to use it as a constant, take .detach() or jax.lax.stop_gradient of it"
    )
