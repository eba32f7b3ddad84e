"""From velocities to elements, and along the geodesic between two elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from hatvee.calculus import Scalar, record
from hatvee.calculus.arguments import flatten
from hatvee.calculus.parameters import Parameter, parameters
from hatvee.errors import InputError
from hatvee.expr import number
from hatvee.groups import Group, Manifold, Side
from hatvee.groups.access import formula_on, formulas_of, raw_params
from hatvee.groups.manifold import Array, M, array, is_right
from hatvee.motion.elements import G, group_of
from hatvee.motion.scan import Scan
from hatvee.motion.times import seconds
from hatvee.runtime import Formula, as_array, finite_only, libraries, namespace


def interpolate(X: M, Y: M, t: Scalar) -> M:
    """X ⊕ t (Y ⊖ X), the geodesic that is X at t = 0 and Y at t = 1. Both sides give the same curve.

    `t` holds one number for each element, and broadcasts with X and Y. Outside [0, 1] the geodesic goes on.

    >>> hv.interpolate(SO2.from_angle(1.0), SO2.from_angle(2.0), [0, 0.25, 1]).log().ravel()
    array([1.  , 1.25, 2.  ])
    """
    if type(Y) is not type(X) or not isinstance(X, Manifold):
        raise InputError(f"interpolate got {type(X).__name__} and {type(Y).__name__}; it needs elements of one group")
    return formulas_of(X).interpolate.make(raw_params(X), raw_params(Y), t)


def integrate(X0: G, velocities: Array, dt: Array, side: Side = "right") -> G:
    """X₀, X₀ ⊕ v₁δt₁, X₀ ⊕ v₁δt₁ ⊕ v₂δt₂, ...: the exact motion when each velocity is held for its step.

    `velocities` has shape `(n, *batch, dof)`, in the body's frame on the right and in the world's on the left. `dt`
    is a number or has shape `(n,)`. The result has shape `(n + 1, *batch)`.

    >>> hv.integrate(SE2.identity(), [[1, 0, 0], [0, 2, 0]], 0.5).translation
    array([[0. , 0. ],
           [0.5, 0. ],
           [0.5, 1. ]])
    """
    group = group_of(X0, "X0")
    step, scan = _integrator(group, is_right(side))
    velocities = array(velocities, "integrate")
    shape = velocities.shape
    dt = as_array(dt, "integrate")
    if len(shape) < 2 or shape[-1] != group.dof:
        raise InputError(
            f"the velocities have shape {tuple(shape)}; for {group} it must be (n, {group.dof}), "
            f"or (n, *batch, {group.dof})"
        )
    count = shape[0]
    own = shape[1:-1]  # the velocities' batch shape
    if type(dt) is not float and dt.shape:
        if dt.shape != (count,):
            raise InputError(
                f"dt has shape {tuple(dt.shape)}; it must be a number, or ({count},) with one for each step"
            )
        dt = dt.reshape((count, *[1] * len(own)))
    if not own and not X0.shape:
        return X0._of(scan(raw_params(X0), step.call(velocities, dt)))

    try:
        batch = np.broadcast_shapes(X0.shape, own)
    except ValueError:
        raise InputError(
            f"X0 has the batch shape {X0.shape} and the velocities {tuple(own)}; these must broadcast, "
            "and time is the velocities' first axis"
        ) from None
    # The scan wants time as the last batch axis, so the paths are laid out along one axis in front of it.
    width = math.prod(batch)
    steps = group._of(step.call(velocities, dt))
    steps = steps.reshape(count, *[1] * (len(batch) - len(own)), *own).broadcast_to((count, *batch))
    starts = X0.broadcast_to(batch).reshape(width).params
    items = steps.reshape(count, width).params
    path = scan(starts, namespace(items).swapaxes(items, 0, 1))
    return X0._of(namespace(path).swapaxes(path, 0, 1)).reshape(count + 1, *batch)


@cache
def _integrator(group: type[Group], right: bool) -> tuple[Formula, Scan]:
    step = formula_on(group, "integrate", lambda v, dt: group.exp(v * dt), (group.dof,), (), rules=finite_only)
    compose = formulas_of(group).compose
    return step, Scan(compose if right else lambda a, b: compose(b, a), group.param_size)


def integrate_ode(velocity: Callable[..., Array], X0: G, times: Array, *args: Any, side: Side = "right") -> G:
    """Solve X' = X v^ for v = `velocity(X, t, *args)`, or X' = v^ X on the left, from X₀ at `times[0]`.

    It takes one fourth-order step to each next time, and gives the elements at all of them. `velocity` is written
    for one element, as for `jit`; X₀ and `args` may be batches. In NumPy the result is in float64, as the times are.

    >>> hv.integrate_ode(lambda X, t: -X.log(), SO2.from_angle(1.0), np.linspace(0, 1, 21))[-1].log().round(6)
    array([0.367879])
    """
    group = group_of(X0, "X0")
    instants = seconds(times, "times").tolist()
    if type(X0.params) is np.ndarray and X0.dtype == np.float32:
        X0 = X0.astype(np.float64)  # or the times would be rounded to float32 too
    is_right(side)

    def slope(X: G, tau: Array, t: Array, *args: Any) -> Array:
        v = number(velocity(X.plus(tau, side), t, *args))
        if v.shape != (group.dof,):
            raise InputError(f"the velocity has shape {v.shape}; for {group} it must be ({group.dof},)")
        return v

    own = [Parameter("X0", None), Parameter("tau", 1), Parameter("t", 0)]
    arrays: list[Any] = []
    layouts = tuple([flatten(arg, arrays) for arg in (X0, np.zeros(group.dof), 0.0, *args)])
    declared = own + parameters(velocity, 2 + len(args))[2:]
    formula, captured, _, _ = libraries.eagerly(record, slope, layouts, declared).recording
    advance = libraries.eagerly(_stepper, formula, group, side)
    rest = (*arrays[3:], *captured)

    # Each step needs the one before, so this is a loop, with one native call to a turn.
    state = X0.params
    states = []
    for start, end in pairwise(instants):
        state = advance.call(state, start, end - start, *rest)
        states.append(state)

    first = X0.broadcast_to(X0._of(state).shape).params
    if type(first) is not type(state):  # a tensor among the arguments has made tensors of the states
        first = libraries.eagerly(_like, group.param_size)(first, state)
    path = X0._of(namespace(state).concatenate([first, *states]).reshape((len(instants), *state.shape)))
    if type(path.params) is np.ndarray and not (finite := np.isfinite(path.params)).all():
        raise InputError(
            f"the state is not finite at t = {instants[np.argwhere(~finite)[0, 0]]}; "
            "the velocity must be finite, and the steps short enough to be stable"
        )
    return path


@lru_cache(maxsize=256)
def _stepper(slope: Formula, group: type[Group], side: Side) -> Formula:
    """The commutator-free method of Celledoni, Marthinsen and Owren. On Rⁿ it is the classic Runge-Kutta.

    `slope(X, τ, t, *rest)` is the velocity at X ⊕ τ.
    """

    def advance(params: Array, t: Array, h: Array, *rest: Array) -> Array:
        X = group._of(params)
        k1 = h * slope(params, np.zeros(group.dof), t, *rest)
        k2 = h * slope(params, k1 / 2, t + h / 2, *rest)
        k3 = h * slope(params, k2 / 2, t + h / 2, *rest)
        k4 = h * slope(X.plus(k1 / 2, side).params, k3 - k1 / 2, t + h, *rest)
        middle = (k2 + k3) / 6
        return X.plus(k1 / 4 + middle - k4 / 12, side).plus(k4 / 4 + middle - k1 / 12, side).params

    shapes = ((group.param_size,), (), (), *slope.shapes[3:])
    return Formula(advance, *shapes, name="integrate_ode", recorded=True)  # the captured numbers come last here too


@cache
def _like(size: int) -> Formula:
    """An array in the library, in the dtype and on the device of another, as any formula would make it."""
    return Formula(lambda value, other: value, (size,), (size,), name="integrate_ode")
