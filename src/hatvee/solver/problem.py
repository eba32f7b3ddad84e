"""`Problem`: variables and terms, and the solve."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.groups import Manifold
from hatvee.solver.graduated import Graduation
from hatvee.solver.levenberg import LevenbergMarquardt, Verdict
from hatvee.solver.losses import Graduated
from hatvee.solver.rows import Values, joined
from hatvee.solver.solution import Solution
from hatvee.solver.space import Space, overwritten
from hatvee.solver.system import System
from hatvee.solver.terms import Bound, Term, bind
from hatvee.solver.variables import Unknowns, Variable, read_value
from hatvee.sparse import Structure

_RUNNING = Verdict(False, "the solve is still running")

M = TypeVar("M", bound=Manifold)


class Problem:
    """A sum of squared residuals, to be minimised over variables on any manifolds.

    A step moves X to `X + δ`, or to `retractions[type(X)](X, δ)`, which must agree with that to first order.

    >>> problem = hv.Problem()
    >>> poses = problem.variable(SE2.identity(3), name="poses")
    >>> forward = SE2.from_xyangle([1, 0, 0])
    >>> odometry = problem.add(lambda a, b, z: (a.inverse() @ b) - z, poses[:-1], poses[1:], forward, sigma=0.1)
    >>> problem.fix(poses[0])
    >>> problem.solve()[poses].translation[:, 0].round(9)
    array([0., 1., 2.])
    """

    def __init__(self, retractions: Mapping[type[Manifold], Callable[[Any, Any], Any]] | None = None):
        self._retractions = dict(retractions or {})
        self._declared: dict[bytes, tuple[Unknowns, np.ndarray]] = {}  # each with its mask of fixed coordinates
        self._terms: dict[Term, Bound] = {}
        self._built: System | None = None

    @overload
    def variable(self, initial: M, name: str | None = None) -> Variable[M]: ...
    @overload
    def variable(self, initial: Any, name: str | None = None, scalar: bool = False) -> Variable[Any]: ...
    def variable(self, initial: Any, name: str | None = None, scalar: bool = False) -> Variable[Any]:
        """Declare unknowns by their starting values: elements of a manifold, plain vectors, or a number.

        An array's last axis is the vector and the rest is batch. With `scalar`, all its axes are batch.
        """
        name = f"variable {len(self._declared)}" if name is None else str(name)
        kind, params = read_value(initial, name, scalar)
        unknowns = Unknowns(name, kind, params.shape[:-1], params.reshape(-1, params.shape[-1]))
        self._declared[unknowns.key] = unknowns, np.zeros((len(unknowns.start), kind.manifold.dof), bool)
        self._built = None
        return unknowns.handle()

    def add(
        self,
        residual: Callable[..., Any],
        *args: Any,
        sigma: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        information: ArrayLike | None = None,
        loss: Callable[[Any], Any] | Graduated | None = None,
        name: str | None = None,
    ) -> Term:
        """Add the rows e = residual(*args), each of which costs eᵀWe, or the `loss` of the root of that.

        The function is written for one row. Its arguments are variables, tuples of them, and data. The data is
        copied and the function traced at once. At most one of `sigma`, `covariance` and `information` gives W.
        """
        if not callable(residual):
            raise InputError(f"the residual is {residual!r:.80}; it must be a function")
        name = str(getattr(residual, "__name__", type(residual).__name__) if name is None else name)
        bound = bind(name, residual, args, loss, sigma=sigma, covariance=covariance, information=information)
        for variable in bound.variables:
            self._fixed(variable)
        self._terms[bound.term], self._built = bound, None
        return bound.term

    def remove(self, term: Term) -> None:
        """Take out a term that `add` returned."""
        if not isinstance(term, Term) or term not in self._terms:
            raise InputError(f"{term!r:.80} is not a term of this problem, or it has been removed")
        del self._terms[term]
        self._built = None

    def fix(self, variable: Variable, coordinates: ArrayLike | slice | None = None) -> None:
        """Hold variables where they start, or only some `coordinates` of their right tangents."""
        fixed = self._fixed(variable)
        index: Any = slice(None) if coordinates is None else coordinates
        try:
            chosen = np.arange(fixed.shape[1])[list(index) if isinstance(index, tuple) else index]
        except IndexError:
            raise InputError(
                f"coordinates is {coordinates!r:.80}; those of {variable.name!r} are 0 to {fixed.shape[1] - 1}"
            ) from None
        fixed[variable.positions.reshape(-1, 1), chosen.ravel()] = True
        self._built = None

    def solve(
        self,
        initial: Solution | Mapping[Variable, Any] | None = None,
        max_iterations: int = 100,
        tolerance: float = 1e-8,
        callback: Callable[[Solution], Any] | None = None,
    ) -> Solution:
        """Minimise the cost, until a Gauss-Newton step promises less than `tolerance` times the cost.

        `initial` replaces starting values: an earlier solution, or values by handle. `callback` gets the
        solution so far after each iteration, and stops the solve by returning True.
        """
        if not isinstance(max_iterations, Integral) or max_iterations < 0:
            raise InputError(f"max_iterations is {max_iterations!r}; it must be a whole number from 0")
        if not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
            raise InputError(f"the tolerance is {tolerance!r}; it must be at least 0 and less than 1")
        if not (callback is None or callable(callback)):
            raise InputError(f"the callback is {callback!r:.80}; it must be a function")
        system = self._system()
        point = system.evaluate(_starting_values(system.space, initial))
        if not math.isfinite(point.cost):
            raise system.fault(point)
        method = Graduation if any(rows.bounds is not None for rows in system.rows) else LevenbergMarquardt
        history = [point.cost]
        verdict = Verdict(False, f"the iterations reached their limit, max_iterations={max_iterations}")
        for reached, end in method(system, point, tolerance) if max_iterations else ():
            if reached is not point:
                point = reached
                history.append(point.cost)
                answer = callback and callback(Solution(system, point, history, end or _RUNNING))
                if not end and (answer is True or answer is np.True_):
                    end = Verdict(False, f"the callback stopped the solve at iteration {len(history) - 1}")
            if end or len(history) > max_iterations:
                verdict = end or verdict
                break
        return Solution(system, point, history, verdict)

    @property
    def structure(self) -> Structure:
        """The sparse structure of the normal equations. It is analysed once, until the problem changes.

        It has one group for each run of terms with equal residual functions, kinds of noise and losses.
        """
        return self._system().structure

    def blocks(self, variable: Variable) -> np.ndarray:
        """Each unknown's block in `structure`, or -1 if it is wholly fixed."""
        return self._system().space.blocks_of(variable)

    def __repr__(self) -> str:
        unknowns = sum(len(fixed) for _, fixed in self._declared.values())
        return f"<problem of {unknowns:,} variables and {sum(term.count for term in self._terms):,} rows>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built": None}

    def _fixed(self, variable: Variable) -> np.ndarray:
        if not isinstance(variable, Variable) or variable.unknowns.key not in self._declared:
            raise InputError(f"{variable!r:.80} is not a variable of this problem")
        return self._declared[variable.unknowns.key][1]

    def _system(self) -> System:
        if self._built is None:
            space = Space(self._declared.values(), self._retractions)
            self._built = System(space, joined(self._terms.values(), space.places))
        return self._built


def _starting_values(space: Space, initial: Solution | Mapping[Variable, Any] | None) -> Values:
    if initial is None:
        return space.start
    if isinstance(initial, Solution):
        if (values := space.started_from(initial._space, initial._point.values)) is None:
            raise InputError("initial is a solution of another problem; pass its values as {variable: value}")
        return values
    if not isinstance(initial, Mapping):
        raise InputError(f"initial is {type(initial).__name__}; it must be a solution or {{variable: value}}")
    given: dict[type[Manifold], list[tuple[np.ndarray, np.ndarray]]] = {}
    for variable, value in initial.items():
        places, own = space.places(variable), variable.unknowns.kind
        kind, params = read_value(value, variable.name, scalar=own.plain == ())
        if kind.manifold is not own.manifold or params.shape[:-1] not in ((), variable.shape):
            raise InputError(
                f"the initial value of {variable.name!r} is {kind.manifold} of batch shape {params.shape[:-1]}; "
                f"it must be {own.manifold} of batch shape {variable.shape}"
            )
        given.setdefault(own.manifold, []).append((places, params))
    return {M: overwritten(start, given.get(M, [])) for M, start in space.start.items()}
