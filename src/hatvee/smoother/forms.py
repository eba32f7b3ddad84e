"""What rows of one kind share: the loops of their residual and loss, and how one row's numbers are laid out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hatvee import storage
from hatvee.expr import Shape
from hatvee.groups import Manifold
from hatvee.groups.manifold import Description, describe, described
from hatvee.runtime import Formula
from hatvee.smoother.evaluation import COST, SQUARE, WEIGHT
from hatvee.smoother.loops import Loop, loop_of
from hatvee.solver import Cauchy, GemanMcClure, Huber
from hatvee.solver.kernels import loss_kernel, record_loss, residual_kernels
from hatvee.solver.noise import root_formula
from hatvee.solver.terms import BoundTerm
from hatvee.solver.variables import Kind

TRIANGULAR = 15  # up to this length, a residual takes any noise as a triangle, so that one compiled loop serves all


class Call(NamedTuple):
    """A loop, and the offset of each of its operands within an item."""

    loop: Loop
    offsets: Sequence[int]


class Evaluated(NamedTuple):
    """N rows at some values of their variables."""

    plain: np.ndarray  # e, (N, m)
    whitened: np.ndarray  # R e
    costs: np.ndarray
    weights: np.ndarray


class Form:
    """A row's *data* is its function's other arguments, the numbers that it captured, the noise's root, and the
    numbers that the loss captured. An *item* is the params of its variables, its data, and room for the results.
    """

    def __init__(self, manifolds: Sequence[type[Manifold]], residuals: Loop, linearized: Loop, loss: Loop | None):
        self.manifolds = manifolds
        self.residuals = residuals
        self.linearized = linearized
        self.loss = loss
        self.height, self.width = linearized.outputs[1]

        *inputs, end = accumulate(map(math.prod, residuals.inputs), initial=0)
        loss_data = end
        if loss is not None:
            end += math.prod(loss.inputs[1])
        self.data = end - inputs[len(manifolds)]
        self.output = output = end - SQUARE
        self.size = output + self.height * (1 + self.width)
        self.calls = [
            Call(residuals, [*inputs, output + self.height, output]),
            Call(linearized, [*inputs, output, output + self.height]),
        ]
        if loss is not None:
            self.calls.append(Call(loss, [output + SQUARE, loss_data, output + COST, output + WEIGHT]))

    def evaluate(self, params: Sequence[np.ndarray], data: np.ndarray) -> Evaluated:
        """From the params (N, P) of each variable, and the data (N, self.data)."""
        arguments, loss_data = self._unpack(data)
        plain, whitened = self.residuals.run([*params, *arguments])
        squares = np.einsum("ij,ij->i", whitened, whitened)
        costs, weights = (squares, np.ones(len(data))) if self.loss is None else self.loss.run([squares, loss_data])
        return Evaluated(plain, whitened, costs, weights)

    def linearize(self, params: Sequence[np.ndarray], data: np.ndarray) -> Sequence[np.ndarray]:
        """R e and R J, likewise."""
        return self.linearized.run([*params, *self._unpack(data)[0]])

    def _unpack(self, data: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        shapes = self.residuals.inputs[len(self.manifolds) :]
        *columns, loss_data = np.split(data, list(accumulate(map(math.prod, shapes))), axis=1)
        return [x.reshape(len(data), *shape) for x, shape in zip(columns, shapes, strict=True)], loss_data

    def __deepcopy__(self, memo: object) -> Form:
        return self  # it never changes

    def __reduce__(self) -> storage.Record:
        manifolds = [describe(M) for M in self.manifolds]
        loops = {"residuals": self.residuals, "linearized": self.linearized, "loss": self.loss}
        return storage.record("Smoother.form", 2, manifolds=manifolds, **loops)


@storage.reader("Smoother.form", 2)
def _read_form(manifolds: list[Description], residuals: Loop, linearized: Loop, loss: Loop | None) -> Form:
    return Form([described(M) for M in manifolds], residuals, linearized, loss)


def rows_of(bound: BoundTerm) -> tuple[Form, np.ndarray]:
    """A term's form, and the data of each of its rows."""
    *arguments, root = bound.data
    root = full_root(root, math.prod(bound.residual.shape))
    kinds = tuple([variable.kind for variable in bound.variables])
    loss = None if bound.loss is None else bound.loss.formula
    form = bound.residual.formula.derived(_new_form, kinds, root.shape[-1:], loss)

    data = np.empty((bound.term.count, form.data))
    start = 0
    for array, shape in zip([*arguments, root], form.residuals.inputs[len(kinds) :], strict=True):
        size = math.prod(shape)
        data[:, start : start + size] = array.reshape(1 if array.shape == shape else len(data), size)
        start += size
    if bound.loss is not None:
        data[:, start:] = bound.loss.captured
    return form, data


def full_root(root: np.ndarray, m: int) -> np.ndarray:
    """A noise's root as the form takes it."""
    if not root.shape[-1]:
        root = np.ones(m)
    if root.shape[-1] > m or m > TRIANGULAR:
        return root
    triangle = np.zeros((*root.shape[:-1], m * (m + 1) // 2))
    triangle[..., _diagonal(m)] = root
    return triangle


@cache
def _diagonal(m: int) -> np.ndarray:
    return np.flatnonzero(np.equal(*np.triu_indices(m)))


def _new_form(residual: Formula, kinds: tuple[Kind, ...], root_shape: Shape, loss: Formula | None) -> Form:
    kernels = residual_kernels(residual, kinds, root_shape)
    form = Form(
        [kind.manifold for kind in kinds],
        loop_of(kernels.residuals),
        loop_of(kernels.linearized),
        None if loss is None else loop_of(loss_kernel(loss)),
    )
    compile_losses()
    compile_noise(min(form.height, TRIANGULAR))
    return form


# What a later row of the same function may need is compiled with the first, so that no update waits for it.


@cache
def compile_losses() -> list[Loop]:
    return [loop_of(loss_kernel(record_loss(loss(2.5), "").formula)) for loss in (Huber, Cauchy, GemanMcClure)]


@cache
def compile_noise(m: int) -> None:
    for noise in "covariance", "information":
        root_formula(noise, m)(np.eye(m))
