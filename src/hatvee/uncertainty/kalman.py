"""The Kalman update on a manifold.

    r = z ⊖ h(X̄)      S = H Σ Hᵀ + R      K = Σ Hᵀ S⁻¹      δ = K r
    X̄ ← X̄ ⊕ δ         Σ ← G ((I - K H) Σ (I - K H)ᵀ + K R Kᵀ) Gᵀ

H is the Jacobian of -r in the state. The reset G, Jr(δ) or Jl(δ), moves the covariance to the new mean's tangent space.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from hatvee import storage
from hatvee.calculus import Matrix, Scalar, Vector, jacobian, jit
from hatvee.calculus.arguments import ARRAY, Layout
from hatvee.errors import InputError, require, require_finite
from hatvee.expr import Shape, constant
from hatvee.groups import Array, Group, Manifold, Side
from hatvee.groups.manifold import array
from hatvee.uncertainty import matrices
from hatvee.uncertainty.gaussian import Form, Gaussian
from hatvee.uncertainty.matrices import as_matrix, congruence, regular, symmetric, whitener
from hatvee.uncertainty.models import Model, refuse_not_finite
from hatvee.uncertainty.points import Points, like, minus, numbers, plus
from hatvee.uncertainty.propagation import noise_conditions, spread
from hatvee.uncertainty.steps import Algebra, Outputs, Step, noise_shape, run

T = TypeVar("T")


class Innovation(NamedTuple):
    """How a measurement compared with its prediction. Each field has the filters' batch shape in front.

    >>> _, innovation = hv.update(hv.Gaussian([0.0], 3), lambda x: x, [4.0], covariance=1, gate=9)
    >>> float(innovation.chi2), bool(innovation.accepted)
    (4.0, True)
    """

    residual: Array
    """r = z ⊖ h(X̄), as one vector."""
    cov: Array
    """S, the covariance that r should have."""
    chi2: Array
    """rᵀ S⁻¹ r, which is chi-square with as many degrees of freedom as r has numbers."""
    accepted: Array
    """Whether `chi2` was within the gate, so that the measurement was used."""

    def __reduce__(self) -> storage.Record:
        return storage.record("Innovation", 2, **self._asdict())


storage.reader("Innovation", 2)(Innovation)


def update(
    state: Gaussian[T],
    measure: Callable[..., Any],
    z: Points,
    *args: Any,
    sigma: Array = None,
    covariance: Array = None,
    gate: Array = None,
    reset: bool = True,
) -> tuple[Gaussian[T], Innovation]:
    """The Kalman update with the measurement z of `measure(state, *args)`, and its innovation.

    z is a number, an array or an element. Its noise is on the state's side: a `covariance`, or a `sigma`, which is
    one standard deviation or one for each coordinate. Or z is a Gaussian, which brings its own noise. Gaussians among
    `args` add their noise to the measurement's. `gate` is the largest `innovation.chi2` to accept, and not a
    probability; a filter whose measurement is past it keeps its state. Without the `reset` Jacobian, the filter on a
    group is the classical invariant one, and its side matters.

    >>> prior = hv.Gaussian(SE2.identity(), 1.0)
    >>> posterior, _ = hv.update(prior, lambda X: X.translation, [2.0, 0.0], covariance=np.eye(2))
    >>> posterior.mean.translation
    array([1., 0.])
    """
    if type(state) is not Gaussian:
        raise InputError(f"update got a {type(state).__name__} for the state; it needs a Gaussian")
    side = state._form.side
    has_noise = sigma is not None or covariance is not None
    if sigma is not None and covariance is not None:
        raise InputError("update got sigma and covariance; give only one of them")
    if type(z) is Gaussian:
        if has_noise or z is state or any(z is arg for arg in args):
            raise InputError(
                "z is a Gaussian, so it must be no other argument, and covariance= must be left out, as must sigma="
            )
        covariance = z._cov
        side = z.side
        z = z.mean
    elif not has_noise and not any(type(arg) is Gaussian and arg is not state for arg in args):
        raise InputError("update got no noise for the measurement; give covariance= or sigma=, or z as a Gaussian")
    if gate is not None and not (type(gate) is float and gate >= 1):
        _check_gate(gate)

    step = _WITH_RESET if reset else _WITHOUT_RESET
    state, (_, _, residual, S, chi2, _) = run(step, measure, side, (z, sigma, covariance, gate, state) + args)
    chi2 = chi2[()]
    return state, Innovation(residual, S, chi2, chi2 <= (math.inf if gate is None else gate))


def _check_gate(given: Any) -> None:
    if isinstance(given, bool):
        raise InputError(f"the gate is {given}; it must be the largest chi2 to accept, or None")
    gate = array(given, "the gate")
    require(gate >= 0, gate, "the gate", "it is the largest chi2 to accept, and cannot be negative or NaN")
    rule = "that looks like a probability p, but the gate is a limit on chi2: take scipy.stats.chi2.ppf(p, len(z))"
    require((gate < 0.5) | (gate >= 1), gate, "the gate", rule)


def _explain(
    valid: np.ndarray,
    outputs: Outputs,
    measure: Callable[..., Any],
    z: Points,
    sigma: Array,
    R: Array,
    gate: Array,
    *args: Any,
) -> NoReturn:
    """Raise the error for the first cause of a fault."""
    _, _, residual, S, _, _ = outputs
    measured = array(numbers(z), "z")
    is_vector = measured.ndim > 0 and residual.shape[-1] > 1
    require_finite(measured, 1 if is_vector else 0, "the measurement")
    if sigma is not None:
        sigma = array(sigma, "sigma")
        require((sigma >= 0) & (sigma < np.inf), sigma, "sigma", "it must be finite and not negative")
    if R is not None:
        matrices.covariance(R, S.shape[-1], "the measurement's covariance")
    finite = np.isfinite(residual).all(-1) & np.isfinite(S).all((-2, -1))
    rule = "it must be positive definite, so give the measurement some noise in every direction"
    require(valid | ~finite, S, "the innovation's covariance", rule)
    refuse_not_finite(valid, measure, args)


def _extra_shapes(
    model: Model, z: Layout | None, sigma: Layout | None, R: Layout | None, gate: Layout | None
) -> tuple[Shape | None, ...]:
    return (
        _z_shape(model, z),
        _sigma_shape(sigma, model.size),
        noise_shape(R, model.size, "the measurement's covariance"),
        None if gate is None else (),
    )


def _z_shape(model: Model, z: Layout | None) -> Shape:
    """The shape of one filter's measurement."""
    kind, shape = z or (None, ())
    # A number and a vector of length 1 stand for each other, so the model's result may have such axes to spare.
    candidates = [model.shape or (1,), tuple(n for n in model.shape if n > 1) or (1,)]
    if math.prod(model.shape) == 1 and not (shape and model.shape):
        candidates.append(())
    for candidate in candidates:
        if kind is model.kind and shape[len(shape) - len(candidate) :] == candidate:
            return candidate
    raise InputError(
        f"{model.formula.name} returns {_described(model.kind, model.shape)}, but z is "
        f"{_described(kind, shape)}; they must agree, apart from z's batch axes"
    )


def _sigma_shape(sigma: Layout | None, size: int) -> Shape | None:
    """The shape of one filter's sigma. As in `Problem.add`, the last axis runs over the measurement's coordinates."""
    if sigma is None:
        return None
    kind, shape = sigma
    if kind is ARRAY and shape[-1:] in ((), (1,), (size,)):
        return shape[-1:]
    if kind is ARRAY and size == 1:  # a measurement that is one number has one for each filter
        return ()
    raise InputError(
        f"sigma is {_described(kind, shape)}; it must be a number, or end in ({size},) with one for each coordinate, "
        "or in (1,) with one for each filter"
    )


def _described(kind: Any, shape: Shape) -> str:
    if kind is ARRAY:
        return f"an array of shape {shape}"
    if isinstance(kind, type) and issubclass(kind, Manifold):
        return f"{kind.__name__} of batch shape {shape[:-1]}"
    return "neither an element nor an array"


def _algebra(reset: bool, model: Model, z_side: Side, z_shape: Shape, *other_shapes: Shape | None) -> Algebra:
    def error_of(h: Points, z: Array) -> Array:
        """h ⊖ z, which on a group is -r. On any manifold its coordinates are those of z, whatever the state."""
        return np.ravel(minus(h, like(h, z.reshape(model.shape)), z_side))

    linearised = model.linearised(z_side, error_of, len(z_shape))
    state = model.uncertain[0]

    def algebra(
        z: Array, sigma: Array, R: Array, gate: Array, covariances: tuple[Array, ...], arrays: list[Array]
    ) -> Outputs:
        x = arrays[0] if state.kind is ARRAY else state.kind._of(arrays[0])
        P = covariances[0]
        R = as_matrix(R, model.size) if sigma is None else _squared(np.broadcast_to(sigma, (model.size,)))
        noise_holds = noise_conditions(R)

        error, jacobians = linearised(z, *arrays)
        R, S = _innovation(jacobians, covariances, R)
        W = _whitener(S)
        r, chi2, delta, cov = _correction(error, jacobians[0], P, R, W)
        mean, G = _moved(x, delta, state.side, reset)
        cov = congruence(G, cov)
        if gate is not None:
            mean, cov = _gated(chi2, gate, mean, cov, arrays[0], P)
        return mean, cov, r, S, chi2, _fault(noise_holds, W, chi2, mean, cov)

    return Algebra(algebra, Form(state.kind, model.formula.shapes[0], state.side))


_WITH_RESET = Step(4, _extra_shapes, partial(_algebra, True), _explain)
_WITHOUT_RESET = Step(4, _extra_shapes, partial(_algebra, False), _explain)

# The pieces of the algebra

_whitener = jit(whitener)  # which takes tensors of any size


@jit
def _squared(sigma: Vector) -> Array:
    """The covariance for these standard deviations. A negative one gives NaN, and so a fault."""
    return np.diag(np.where(sigma >= 0, sigma * sigma, np.nan))


@jit
def _innovation(jacobians: Matrix, covariances: Matrix, noise: Matrix) -> tuple[Array, Array]:
    """R, with the other Gaussians' share, and S."""
    R = spread(jacobians[1:], covariances[1:], noise)
    return R, congruence(jacobians[0], covariances[0]) + R


@jit
def _correction(error: Vector, H: Matrix, P: Matrix, R: Matrix, W: Matrix) -> tuple[Array, ...]:
    """r, χ², δ and the covariance before the reset, for WᵀW = S⁻¹."""
    r = -error
    K = (H @ P).T @ W.T @ W
    white = W @ r
    # Joseph's form, which an error in K does not make indefinite, without the n × n product K H.
    shrunk = P - K @ (H @ P)
    cov = symmetric(shrunk - shrunk @ H.T @ K.T + K @ R @ K.T)
    return r, white @ white, K @ r, cov


@jit
def _moved(x: Vector, delta: Vector, side: Side, reset: bool) -> tuple[Array, Array]:
    """The numbers of X̄ ⊕ δ, and the reset G, which is its Jacobian in δ."""
    if not isinstance(x, Group):  # its tangent coordinates may turn from point to point, so G is never left out
        G = jacobian(lambda delta: plus(x, delta, side))(delta)
    elif reset:
        G = x.jr(delta) if side == "right" else x.jl(delta)
    else:
        G = constant(np.eye(x.dof))
    return numbers(plus(x, delta, side)), G


@jit
def _gated(chi2: Scalar, gate: Scalar, mean: Vector, cov: Matrix, prior_mean: Vector, P: Matrix) -> tuple[Array, Array]:
    accepted = chi2 <= gate
    return np.where(accepted, mean, prior_mean), np.where(accepted, cov, symmetric(P))


@jit
def _fault(noise_holds: Vector, W: Matrix, chi2: Scalar, mean: Vector, cov: Matrix) -> Array:
    finite = np.isfinite(chi2 + np.sum(mean) + np.trace(cov))
    return np.where(np.all(noise_holds) & regular(W) & finite, 0.0, 1.0)
