"""`Problem`: variables and terms, and the solve."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.groups import Array, Manifold
from hatvee.solver.arguments import bind_named, check_limits, chosen_coordinates
from hatvee.solver.augmented import descend_under_constraints
from hatvee.solver.bounds import read_bounds
from hatvee.solver.constraints import ConstraintStore, read_limits
from hatvee.solver.descent import Descent, descend
from hatvee.solver.implicit.inputs import Inputs, Tensors
from hatvee.solver.implicit.solution import TensorSolution, cost_at
from hatvee.solver.linearization import Linearization
from hatvee.solver.priors import prior_residual
from hatvee.solver.solution import Solution
from hatvee.solver.space import Retraction, Values
from hatvee.solver.starts import GivenStart, Start, given_starts, starting_values
from hatvee.solver.store import Store
from hatvee.solver.system import Point, System
from hatvee.solver.terms import Loss, Term
from hatvee.solver.variables import Declaration, Variable, read_value
from hatvee.sparse import Structure
from hatvee.uncertainty import Gaussian

M = TypeVar("M", bound=Manifold)

TOLERANCE = 1e-8
TENSOR_TOLERANCE = 1e-10


class Problem:
    """A sum of squared residuals, to be minimised over variables on any manifolds.

    Data, noise and starting values may be tensors of PyTorch or JAX. Then so are the results, with exact gradients.
    A step moves X to `X + δ`, or to `retractions[type(X)](X, δ)`, which must agree with that to first order.

    >>> problem = hv.Problem()
    >>> poses = problem.variable(SE2.identity(3), name="poses")
    >>> forward = SE2.from_xyangle([1, 0, 0])
    >>> odometry = problem.add(lambda a, b, z: (a.inverse() @ b) - z, poses[:-1], poses[1:], forward, sigma=0.1)
    >>> problem.fix(poses[0])
    >>> problem.solve()[poses].translation[:, 0].round(9)
    array([0., 1., 2.])
    """

    def __init__(self, retractions: Mapping[type[Manifold], Retraction] | None = None):
        self._retractions = dict(retractions or {})
        self._store = Store()
        self._constraints = ConstraintStore(self._store)
        self._tensors = Tensors()
        self._built: System | None = None  # a view of the store, until that changes

    @overload
    def variable(self, initial: M, name: str | None = None) -> Variable[M]: ...
    @overload
    def variable(
        self,
        initial: Any,
        name: str | None = None,
        scalar: bool = False,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> Variable[Any]: ...
    def variable(
        self,
        initial: Any,
        name: str | None = None,
        scalar: bool = False,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> Variable[Any]:
        """Declare variables by their starting values: elements of a manifold, plain vectors, or a number.

        An array's last axis is the vector and the rest is batch. With `scalar`, all its axes are batch.
        Vectors and numbers may have `lower` and `upper` bounds, which broadcast to the start and clip it. No residual
        is ever evaluated outside them.

        >>> problem = hv.Problem()
        >>> x = problem.variable([0.0, 0.0], lower=[-np.inf, -1.0], upper=1.0)
        >>> term = problem.add(np.subtract, x, [3.0, -3.0])
        >>> problem.solve()[x]
        array([ 1., -1.])
        """
        name = f"variable {len(self._store.declared)}" if name is None else str(name)
        kind, params = read_value(initial, name, scalar, tensors=True)
        declaration = Declaration(name, kind, tuple(params.shape[:-1]))
        box = None if lower is None and upper is None else read_bounds(name, kind, declaration.shape, lower, upper)
        self._built = None
        is_tensor = type(params) is not np.ndarray
        start = np.zeros(params.shape) if is_tensor else params
        self._store.declare(declaration, start.reshape(-1, start.shape[-1]), box)
        handle = declaration.handle()
        if is_tensor:
            self._tensors.starts.append(GivenStart(kind.manifold, self._store.places(handle), params))
        return handle

    def add(
        self,
        residual: Callable[..., Array],
        *args: Any,
        sigma: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        information: ArrayLike | None = None,
        loss: Loss | None = None,
        name: str | None = None,
    ) -> Term:
        """Add the rows e = residual(*args), each of which costs eᵀWe, or the `loss` of the root of that.

        The function is written for one row. Its arguments are variables, tuples of them, and data. The data is
        copied and the function traced at once. At most one of `sigma`, `covariance` and `information` gives W.
        """
        bound = bind_named(
            residual, args, name, loss, sigma=sigma, covariance=covariance, information=information, tensors=True
        )
        self._built = None
        self._store.add(self._tensors.set_aside(bound))
        return bound.term

    def prior(self, variable: Variable, gaussian: Gaussian, loss: Loss | None = None, name: str = "prior") -> Term:
        """Add the rows x ⊖ X̄, on the Gaussian's side and with its covariance. The batch shapes broadcast.

        >>> problem = hv.Problem()
        >>> x = problem.variable(SE2.identity())
        >>> term = problem.prior(x, hv.Gaussian(SE2.from_xyangle([1, 2, 0]), 0.25))
        >>> belief = problem.solve().gaussian(x)
        >>> belief.mean.translation.round(9), belief.cov.diagonal().round(9)
        (array([1., 2.]), array([0.25, 0.25, 0.25]))
        """
        self._store.places(variable)  # refuses what is no variable of this problem
        residual = prior_residual(variable, gaussian)
        return self.add(residual, variable, gaussian.mean, covariance=gaussian.cov, loss=loss, name=name)

    def constrain(
        self,
        function: Callable[..., Array],
        *args: Any,
        equal: ArrayLike | None = None,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        name: str | None = None,
    ) -> Term:
        """Require that function(*args) be `equal` to a value, or lie between `lower` and `upper`, at the solution.

        The function and its arguments are as in `add`. The limits broadcast to its results, `(*batch, *shape)`.

        >>> problem = hv.Problem()
        >>> pose = problem.variable(SE3.identity())
        >>> term = problem.prior(pose, hv.Gaussian(SE3.from_parts(translation=[1.0, 2.0, -3.0]), 1.0))
        >>> floor = problem.constrain(lambda X: X.translation[2], pose, lower=0.5)
        >>> solution = problem.solve()
        >>> solution[pose].translation.round(3), float(solution.multipliers(floor).round(3))
        (array([1. , 2. , 0.5]), 7.0)
        """
        bound = bind_named(function, args, name, loss=None, sigma=1.0, tensors=True)
        limits = read_limits(bound.term, equal, lower, upper)
        self._built = None
        self._constraints.add(self._tensors.set_aside(bound), limits)
        return bound.term

    def remove(self, term: Term) -> None:
        """Take out what `add` or `constrain` returned."""
        self._built = None
        (self._constraints if term in self._constraints else self._store).remove(term)
        self._tensors.data.pop(term, None)

    def fix(self, variable: Variable, coordinates: ArrayLike | slice | None = None) -> None:
        """Hold variables where they start, or only some `coordinates` of their right tangents."""
        places = self._store.places(variable)
        manifold = variable.kind.manifold
        chosen = chosen_coordinates(variable, coordinates)
        self._built = None
        self._store.variables[manifold].fixed[places.reshape(-1, 1), chosen] = True

    def solve(
        self,
        initial: Start | None = None,
        max_iterations: int = 100,
        tolerance: float | None = None,
        callback: Callable[[Solution], object] | None = None,
    ) -> Solution:
        """Minimise the cost, until a Gauss-Newton step promises less than `tolerance` times the cost.

        That is 1e-8 by default, and 1e-10 with tensors, since a gradient errs by about its square root.
        Parts that no row joins are solved independently, and `Solution.outcome` tells how each has ended.
        `initial` replaces starting values: an earlier solution, or values by handle. `callback` gets the
        solution so far after each iteration, and stops the solve by returning True.
        """
        check_limits(max_iterations, tolerance)
        if not (callback is None or callable(callback)):
            raise InputError(f"the callback is {callback!r:.80}; it must be a function")
        system, start, inputs = self._posed(initial)
        if tolerance is None:
            tolerance = TOLERANCE if inputs is None else TENSOR_TOLERANCE

        def solution(descent: Descent) -> Solution:
            return Solution(descent) if inputs is None else TensorSolution(descent, inputs, tolerance)

        def report(so_far: Descent) -> object:
            return callback and callback(solution(so_far))

        method = descend if system.constraints is None else descend_under_constraints
        return solution(method(system, start, max_iterations, tolerance, callback and report))

    def cost(self, at: Start | None = None) -> float:
        """The cost at the starting values, or `at` others, which are given as for `solve`."""
        system, start, inputs = self._posed(at)
        point = _evaluate(system, start)
        return point.cost if inputs is None else cost_at(system, point, inputs)

    def linearize(self, at: Start | None = None) -> Linearization:
        """The residuals and their Jacobians at the starting values, or `at` others, which are given as for `solve`."""
        system, start, inputs = self._posed(at)
        if inputs and inputs.any_needs_gradient():
            raise InputError("linearize gives NumPy arrays, but the problem has tensors with gradients; detach them")
        return Linearization.at(system, _evaluate(system, start))

    @property
    def structure(self) -> Structure:
        """The sparse structure of the normal equations. It is analysed once, until the problem changes.

        It has one group for each set of terms with equal residual functions, kinds of noise and losses.
        """
        return self._system().structure

    def blocks(self, variable: Variable) -> np.ndarray:
        """Each variable's block in `structure`, or -1 if it is wholly fixed."""
        return self._system().space.blocks_of(variable)

    def __repr__(self) -> str:
        variables = sum(table.count for table in self._store.variables.values())
        rows = sum(term.count for table in self._store.tables for term in table.terms)
        return f"<problem of {variables:,} variables and {rows:,} rows>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built": None}

    def __copy__(self) -> Problem:
        """A copy that shared the store would change along with the original."""
        return copy.deepcopy(self)

    def _system(self) -> System:
        if self._built is None:
            rows = [table.rows() for table in self._store.tables]
            self._built = System(self._store.space(self._retractions), rows, constraints=self._constraints.view())
        return self._built

    def _posed(self, initial: Start | None) -> tuple[System, Values, Inputs | None]:
        """The system with its numbers, its start, and the tensors that these came from, if any did."""
        system = self._system()
        space = system.space
        given = given_starts(space, initial)
        inputs = self._tensors.inputs(system, given)
        if inputs is None:
            return system, space.clipped(starting_values(space, given)), None
        return inputs.filled(system), space.clipped(inputs.start), inputs


def _evaluate(system: System, start: Values) -> Point:
    """Raises if the cost is not finite there."""
    point = system.evaluate(start)
    if not math.isfinite(point.cost):
        raise system.fault(point)
    return point
