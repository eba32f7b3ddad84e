"""`minimize`: any smooth scalar cost on a manifold or on plain arrays."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from hatvee import storage
from hatvee.calculus import jit, value_and_jacobian
from hatvee.errors import InputError
from hatvee.expr import Traced, pull
from hatvee.groups import Group, Manifold
from hatvee.groups.access import formula_on, formulas_of
from hatvee.groups.rotation import Rotation
from hatvee.groups.son import cayley, layout
from hatvee.groups.son.matrices import RotationN
from hatvee.groups.stacks import transposed
from hatvee.runtime import Formula, as_array
from hatvee.solver.lbfgs import LBFGS, Iterate
from hatvee.solver.stopping import Verdict

T = TypeVar("T")

_FIRST_ANGLE = 0.35  # the most that a first trial turns the planes of rotations, as a root mean square
_SHORT_STEP = 0.4  # along such a Cayley step, the velocity stays within 4% of the first


@dataclass(frozen=True, eq=False, repr=False)
class Minimum(Generic[T]):
    """Where `minimize` stopped, and why.

    >>> result = hv.minimize(lambda x: np.sum((x - 3) ** 2), [0.0, 0.0])
    >>> result.x.round(9), result.converged, float(result.history[0])
    (array([3., 3.]), True, 18.0)
    """

    x: T
    """The last element or array, of the start's kind and shape."""
    cost: float
    """The cost there."""
    converged: bool
    """Whether the stopping test showed a minimum."""
    reason: str
    """Why the search stopped, with the number and the threshold."""
    iterations: int
    """The number of steps that were taken."""
    history: np.ndarray
    """The cost at the start and after each iteration."""

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else "not converged"
        return f"<minimum of cost {self.cost:.7g}, {outcome} at iteration {self.iterations}: {self.reason}>"

    def __reduce__(self) -> storage.Record:
        return storage.record("Minimum", 2, **vars(self))


storage.reader("Minimum", 2)(Minimum)


def minimize(
    cost: Callable[[T], Any],
    X0: T,
    gradient: Callable[[T], Any] | None = None,
    *,
    max_iterations: int = 10_000,
    tolerance: float = 1e-12,
    retraction: Literal["exp", "cayley"] = "exp",
    callback: Callable[[Minimum[T]], object] | None = None,
) -> Minimum[T]:
    """A local minimum of `cost`, by Riemannian L-BFGS from `X0`: an element, a batch of them, or an array.

    `cost` gets the whole of such a value and returns one number. It is traced and differentiated, unless `gradient`
    is given; then both are ordinary functions. `gradient` returns the Euclidean gradient in `X.as_matrix()` for a
    group, and in the vector or array otherwise. The search has converged when no entry of the gradient is larger than
    the change that moving X by `tolerance` of its size makes to it, and no probe finds a lower point.

    Steps are applied with plus, or with the cheaper Cayley transform if `retraction` is "cayley", which is for large
    SO(n). `callback` gets the `Minimum` so far after each iteration, and stops the search if it returns True.

    >>> A = np.array([[0.0, -2.0], [3.0, 0.0]])
    >>> result = hv.minimize(lambda R: np.sum((R.as_matrix() - A) ** 2), SO2.identity())
    >>> result.x.log().round(6), result.converged
    (array([1.570796]), True)
    """
    if not callable(cost) or not (gradient is None or callable(gradient)):
        raise InputError(f"minimize got the cost {cost!r:.80} and the gradient {gradient!r:.80}; it needs functions")
    if not isinstance(max_iterations, int | np.integer) or max_iterations < 0:
        raise InputError(f"max_iterations is {max_iterations!r}; it must be a whole number from 0")
    if not isinstance(tolerance, float | np.floating) or not 0 < tolerance < 1:
        raise InputError(f"the tolerance is {tolerance!r}; it must be a number between 0 and 1")
    if not (callback is None or callable(callback)):
        raise InputError(f"the callback is {callback!r:.80}; it must be a function")
    space = _space_of(X0, retraction)
    start = np.array(as_array(X0.params if isinstance(X0, Manifold) else X0, "minimize"))
    if not start.size or not np.isfinite(start).all():
        raise InputError(f"minimize got the start {X0!r:.80}; it needs at least one number, and all of them finite")

    objective = _Objective(space, _traced(cost, space, start) if gradient is None else _given(cost, gradient, space))
    history = array("d")

    def result(point: Iterate, verdict: Verdict) -> Minimum[T]:
        x = space.value(space.cast(point.params, start.dtype))
        return Minimum(x, point.cost, verdict.converged, verdict.reason, len(history) - 1, np.array(history))

    with np.errstate(all="ignore"):  # what is not finite is found by testing for it
        search = LBFGS(objective, objective.start(space.cast(start, np.float64)), tolerance)
        history.append(search.point.cost)
        while not (verdict := search.iterate(may_step=len(history) <= max_iterations)):
            history.append(search.point.cost)
            if callback and _is_true(callback(result(search.point, Verdict(False, "the search goes on")))):
                return result(search.point, Verdict(False, "the callback stopped the search"))
        return result(search.point, verdict)


def _is_true(answer: object) -> bool:
    """A callback may well return something else by the way, such as a count of the bytes that it wrote."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _space_of(X0: object, retraction: str) -> _Flat:
    manifold = type(X0) if isinstance(X0, Manifold) else None
    is_cayley = cayley.is_chosen(retraction, manifold)
    if manifold is None:
        return _Flat()
    return _Cayley(manifold) if is_cayley else _Curved(manifold)


class _Flat:
    """Plain arrays. The search sees `params` and flat tangent vectors, and the user sees their `value`."""

    def value(self, params: Any) -> Any:
        return params.copy() if type(params) is np.ndarray else params

    def cast(self, params: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        return params.astype(dtype)

    def plus(self, params: np.ndarray, step: np.ndarray) -> np.ndarray:
        return params + step.reshape(params.shape)

    def onward(self, before: np.ndarray, after: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The step, in the coordinates of the point where it ends."""
        return step

    def pull(self, params: Any, cotangent: Any) -> Any:
        """A gradient in `params`, as one in the tangent vector."""
        return cotangent

    def euclidean(self, params: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The user's gradient, as one in the tangent vector."""
        return self.pull(params, _shaped(gradient, params.shape))

    def unit(self, start: np.ndarray) -> float:
        """The least size that any number counts as having."""
        return min(float(abs(start).max()), 1.0)

    def reach(self, start: np.ndarray) -> float:
        """The longest step to try first."""
        return math.inf


class _Curved(_Flat):
    """A manifold, with right perturbations."""

    def __init__(self, manifold: type[Manifold]):
        self.manifold = manifold

    def value(self, params: Any) -> Any:
        return self.manifold._of(params)

    def cast(self, params: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        return params if params.dtype == dtype else self.value(params).astype(dtype).params

    def plus(self, params: np.ndarray, step: np.ndarray) -> np.ndarray:
        return self.value(params).plus(step.reshape(*params.shape[:-1], -1)).params

    def onward(self, before: np.ndarray, after: np.ndarray, step: np.ndarray) -> np.ndarray:
        if issubclass(self.manifold, Group):  # X Exp(t τ) has the velocity τ all along
            return step
        back = (self.value(before) - self.value(after)).ravel()
        return -back if np.linalg.norm(back) > 1e-8 else step  # the difference of such near points is mostly rounding

    def pull(self, params: Any, cotangent: Any) -> Any:
        return formulas_of(self.manifold).pull_plus_right.call(params, cotangent)

    def euclidean(self, params: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if not issubclass(self.manifold, Group):
            return super().euclidean(params, gradient)
        shape = params.shape[:-1] + (self.manifold.matrix_size,) * 2
        gradient = _shaped(gradient, shape)
        if issubclass(self.manifold, RotationN):  # the same as below, without walking a graph
            return layout.vee_of_difference(transposed(params.reshape(shape)) @ gradient)
        return _pull_matrix(self.manifold).call(params, gradient)

    def unit(self, start: np.ndarray) -> float:
        return 1.0

    def reach(self, start: np.ndarray) -> float:
        """A cost on rotations is periodic, so no quadratic model of it holds for large angles."""
        if not issubclass(self.manifold, Rotation):
            return math.inf
        planes = math.prod(start.shape[:-1]) * (self.manifold.matrix_size // 2)
        return max(_FIRST_ANGLE * math.sqrt(planes), math.pi / 2)


class _Cayley(_Curved):
    """SO(n), with Cayley's retraction."""

    def plus(self, params: np.ndarray, step: np.ndarray) -> np.ndarray:
        return cayley.step(self.value(params), step.reshape(*params.shape[:-1], -1)).params

    def onward(self, before: np.ndarray, after: np.ndarray, step: np.ndarray) -> np.ndarray:
        if step.dot(step) < _SHORT_STEP**2:
            return step
        return cayley.velocity(self.value(before), step.reshape(*before.shape[:-1], -1)).ravel()


@cache
def _pull_matrix(group: type[Group]) -> Formula:
    def tangent(X: Group, cotangent: Traced) -> Traced:
        in_params = pull(lambda params: group._of(params).as_matrix(), X.params, cotangent)
        return formulas_of(group).pull_plus_right.call(X.params, in_params)

    return formula_on(group, "as_matrix", tangent, group, (group.matrix_size,) * 2)


def _shaped(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(value) != shape:
        raise InputError(f"the gradient has shape {np.shape(value)}; as the Euclidean one it must have {shape}")
    return value


def _single(value: Any) -> Any:
    """The cost as a scalar."""
    if isinstance(value, float):
        return value
    number = as_array(value, "minimize, as the cost,")
    if math.prod(np.shape(number)) != 1:
        raise InputError(f"the cost has shape {np.shape(number)}; it must be one number, so sum it")
    return np.reshape(number, ())


class _Functions(NamedTuple):
    """Of `params`. The gradient is in the tangent vector."""

    cost_and_gradient: Callable[[np.ndarray], tuple[Any, np.ndarray]]
    gradient: Callable[[np.ndarray], np.ndarray]


def _traced(cost: Callable[..., Any], space: _Flat, start: np.ndarray) -> _Functions:
    """The cost and its gradient from one kernel, which takes all the numbers as one element."""

    def value(numbers: Traced) -> Traced:
        return _single(cost(space.value(numbers.reshape(start.shape))))

    def both(numbers: Traced) -> tuple[Any, Any]:
        total, slope = value_and_jacobian(value)(numbers)
        return total, space.pull(numbers.reshape(start.shape), slope.reshape(start.shape))

    kernel = jit(both)
    return _Functions(lambda params: kernel(params.ravel()), lambda params: kernel(params.ravel())[1])


def _given(cost: Callable[..., Any], gradient: Callable[..., Any], space: _Flat) -> _Functions:
    def in_tangent(params: np.ndarray) -> np.ndarray:
        slope = np.array(as_array(gradient(space.value(params)), "minimize, as the gradient,"), np.float64)
        return space.euclidean(params, slope)

    return _Functions(lambda params: (_single(cost(space.value(params))), in_tangent(params)), in_tangent)


class _Objective:
    """The cost as the search sees it."""

    def __init__(self, space: _Flat, functions: _Functions):
        self.space = space
        self.unit = 1.0
        self.reach = math.inf
        self._functions = functions

    def start(self, params: np.ndarray) -> Iterate:
        self.unit = self.space.unit(params)
        self.reach = self.space.reach(params)
        point = self._point(params)
        if not point.is_finite():
            raise InputError(
                f"at the start the cost is {point.cost} and the gradient is {point.gradient!r:.80}; both must be finite"
            )
        return point

    def _point(self, params: np.ndarray) -> Iterate:
        cost, gradient = self._functions.cost_and_gradient(params)
        return Iterate(params, float(cost), np.ravel(gradient))

    def moved(self, point: Iterate, step: np.ndarray) -> Iterate | None:
        try:
            trial = self._point(self.space.plus(point.params, step))
        except InputError:  # such as a look-up past the end of a trajectory
            return None
        return trial if trial.is_finite() else None

    def gradient_at(self, point: Iterate, step: np.ndarray) -> np.ndarray | None:
        try:
            gradient = np.ravel(self._functions.gradient(self.space.plus(point.params, step)))
        except InputError:
            return None
        return gradient if np.isfinite(gradient).all() else None

    def onward(self, before: Iterate, after: Iterate, step: np.ndarray) -> np.ndarray:
        return self.space.onward(before.params, after.params, step)

    def jitter(self, point: Iterate, least: float, rng: np.random.Generator) -> np.ndarray:
        sizes = np.maximum(abs(point.params), least)
        return np.ravel(self.space.pull(point.params, np.asarray(sizes * rng.standard_normal(sizes.shape))))
