"""A residual function and a loss, recorded when they are added, and the kernels that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from hatvee.calculus import plans_of, record, value_and_jacobian
from hatvee.calculus.arguments import ARRAY
from hatvee.calculus.parameters import Parameter
from hatvee.calculus.recording import Recording, remember
from hatvee.errors import TraceError
from hatvee.expr import Shape, Traced
from hatvee.groups import Array, Manifold
from hatvee.runtime import Formula
from hatvee.solver.noise import whiten
from hatvee.solver.variables import Kind

SMALLEST_NORM = 1e-12  # where a loss's weight ρ'(r)/2r is taken in place of r = 0


@dataclass(frozen=True, eq=False)
class RecordedFunction:
    """A residual or a loss as it was when added.

    Call `formula` on the arguments' arrays, on any tensors that the function captured, and last on `captured`.
    """

    formula: Formula
    captured: np.ndarray
    shape: Shape  # of the result

    @classmethod
    def of(cls, recording: Recording) -> RecordedFunction:
        name = recording.formula.name
        kind, shape = recording.result
        if any(type(value) is Traced for value in recording.captured):
            raise TraceError(f"{name} captures a traced value; pass it as an argument, or as a NumPy array")
        if kind is not ARRAY:
            advice = "join its parts with np.concatenate" if issubclass(kind, tuple) else "take its .log()"
            raise TraceError(f"{name} returned {kind.__name__}; it must return numbers, so {advice}")
        return cls(recording.formula, recording.captured[-1], shape)

    def __deepcopy__(self, memo: object) -> RecordedFunction:
        return self  # it never changes


class Kernels(NamedTuple):
    """Each takes the `params` of a row's variables, its data, the captured numbers, and last the noise's root."""

    residuals: Formula  # e and R e
    square: Formula  # ‖R e‖²
    linearized: Formula  # R e, and R J with the variables' columns side by side


def residual_kernels(residual: Formula, kinds: tuple[Kind, ...], root_shape: Shape) -> Kernels:
    """They live as long as the residual's formula, which may hold an image, and no longer."""
    return residual.derived(_residual_kernels, kinds, root_shape)


def _residual_kernels(residual: Formula, kinds: tuple[Kind, ...], root_shape: Shape) -> Kernels:
    def error(data: Sequence[Array], *elements: Manifold) -> Array:
        return np.ravel(residual(*(x.params for x in elements), *data))

    def residuals(*args: Array) -> tuple[Array, Array]:
        *arguments, root = args
        e = np.ravel(residual(*arguments))
        return e, whiten(root, e)

    def square(*args: Array) -> Array:
        _, r = residuals(*args)
        return np.sum(r**2)

    def linearized(*args: Array) -> tuple[Array, Array]:
        *data, root = args[len(kinds) :]
        elements = [kind.manifold._of(params) for kind, params in zip(kinds, args, strict=False)]
        e, blocks = value_and_jacobian(partial(error, data), range(len(kinds)))(*elements)
        return whiten(root, e), whiten(root, np.hstack(blocks))

    shapes = (*residual.shapes, root_shape)
    return Kernels(*(Formula(f, *shapes, name=residual.name) for f in (residuals, square, linearized)))


def record_loss(loss: Callable[[Array], Array], term: str) -> RecordedFunction:
    name = f"the loss of the term {term!r}"
    plans = plans_of(loss)
    if name in plans:
        return plans[name]
    traced = record(loss, [(ARRAY, ())], [Parameter("r", 0)], name=name).recording
    recording = RecordedFunction.of(traced)
    if len(traced.captured) > 1:
        raise TraceError(f"{name} captures a tensor; a loss takes plain numbers, so learn the term's noise instead")
    if recording.shape:
        raise TraceError(f"the loss of the term {term!r} returned shape {recording.shape}; it must be a number")
    remember(plans, name, recording)
    return recording


@lru_cache(maxsize=1024)
def loss_kernel(loss: Formula) -> Formula:
    """From a square r² and the captured numbers: the cost ρ(r), and the weight dρ/d(r²)."""

    def cost_and_weight(square: Array, captured: Array) -> tuple[Array, Array]:
        r = np.sqrt(square)
        safe = np.maximum(r, SMALLEST_NORM)
        _, slope = value_and_jacobian(lambda r: loss(r, captured))(safe)
        return loss(r, captured), slope / (2 * safe)

    return Formula(cost_and_weight, *loss.shapes, name=loss.name)
