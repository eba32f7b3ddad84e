"""The state of one part's solve. It is one flat vector of doubles, in which a condition is 0 or 1."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hatvee.expr import Shape
from hatvee.groups import Array, Manifold
from hatvee.lazy import lazy
from hatvee.runtime import Formula
from hatvee.solver import bounds, secants
from hatvee.solver.bounds import Box
from hatvee.solver.space import magnitudes_of

# The status of a part
RUNNING = 0
ROUGH = 1  # it needs more than plain Gauss-Newton steps
FAULTY = 2  # its start is not finite
WITHIN_TOLERANCE = 3  # this and those below end a solve, unless there is a doubt
WITHIN_ROUNDING = 4
STANDSTILL = 5
EXACT_FIT = 6

# The doubt about a point that passes a stopping test
NO_DOUBT = 0
KINK = 1  # a standstill may lie at a jump or a kink
PLATEAU = 2  # a coordinate may lie on a plateau
SADDLE = 3  # that, or it may be a saddle
SLOPE = 4  # or it may lie on a slope that rounding has erased from H
BLIND = 5  # a coordinate has no effect at all

# The phase says what the trial is
FRESH = 0  # the point itself
WHOLE = 1  # a new step
BEND = 2  # the first that follows the bend of that step
SHORTER = 3  # a later one
SECANT = 4  # the step as the secants improve it
FACE = 5  # none, since the step is still being fitted into the bounds

# What has failed at the present point
NOTHING = 0
GAUSS_NEWTON = 1
ALL_DAMPING = 2


class State(NamedTuple):
    """Matrices are symmetric, and hold their lower triangles by rows."""

    # The head, which is all that a solve needs to set out
    status: Array
    doubt: Array
    iterations: Array
    cost: Array
    start_cost: Array
    point: Array  # the `params` of the part's variables, end to end
    lower: Array  # the bounds of its coordinates, or nothing if the layout has none
    upper: Array
    fixed: Array  # its coordinates, likewise

    # What Gauss-Newton steps need
    tolerance: Array
    phase: Array
    stepped: Array  # whether the last trial ended an iteration
    slope: Array  # -gᵀδ
    error: Array  # how far rounding can move the cost
    trial: Array
    trial_cost: Array  # this and the next two are sums over the rows
    trial_gradient: Array
    trial_matrix: Array

    # What the full method needs
    gradient: Array
    matrix: Array
    damping: Array
    failed: Array
    origin: Array  # the point from which δ leads
    origin_gradient: Array
    delta: Array
    curvature: Array  # δᵀHδ
    force: Array  # a sum over the rows, from which the bend follows
    bend: Array
    length: Array  # the fraction of δ that the trial takes
    offset: Array  # from the origin to the trial
    taken: Array  # from the origin to the point
    gain: Array  # likewise, the decrease of the cost
    slow: Array  # whether the last step should be a secant
    has_secant: Array
    partial: Array  # the step so far, on its way over the faces of the box
    blocked: Array  # the coordinates that bounds hold on the present face
    faces: Array  # how many the step has visited
    decrease_before_release: Array
    ending: Array  # the status that follows the secant's trial
    secant: Array  # δ as the secants improve it
    pairs: Array  # s, y and z of each secant, the oldest first
    products: Array  # sᵀy of each, or 0 where there is none

    @property
    def box(self) -> Box:
        return Box(self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class Layout:
    """The variables of a part, and where each field of its state lies. Get one from `layout_of`."""

    manifolds: tuple[type[Manifold], ...]
    retractions: tuple[Formula, ...]
    partly_fixed: bool
    bounded: frozenset[type[Manifold]] = frozenset()  # the spaces of vectors that have bounds

    @lazy
    def params(self) -> list[slice]:
        """Where each variable lies in a point."""
        return _slices([M.param_size for M in self.manifolds])

    @lazy
    def tangents(self) -> list[slice]:
        """Where each variable lies in a step."""
        return _slices([M.dof for M in self.manifolds])

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.tangents[-1].stop

    @lazy
    def shapes(self) -> dict[str, Shape]:
        """Of the fields, in their order."""
        n = self.size
        shapes: dict[str, Shape] = dict.fromkeys(State._fields, ())
        shapes |= dict.fromkeys(["point", "trial", "origin"], (self.params[-1].stop,))
        shapes |= dict.fromkeys(["trial_gradient", "gradient", "origin_gradient", "force"], (n,))
        shapes |= dict.fromkeys(["delta", "bend", "offset", "taken", "secant"], (n,))
        shapes |= dict.fromkeys(["trial_matrix", "matrix"], (n * (n + 1) // 2,))
        shapes["fixed"] = (n if self.partly_fixed else 0,)
        shapes |= dict.fromkeys(["lower", "upper", "partial", "blocked"], (n if self.bounded else 0,))
        shapes["pairs"] = (secants.MEMORY, 3, n)
        shapes["products"] = (secants.MEMORY,)
        return shapes

    @lazy
    def fields(self) -> State:
        """The slice of each field."""
        return State(*_slices([math.prod(shape) for shape in self.shapes.values()]))

    @property
    def head_width(self) -> int:
        return int(self.fields.fixed.stop)

    @property
    def smooth_width(self) -> int:
        """Of the fields that Gauss-Newton steps need."""
        return int(self.fields.trial_matrix.stop)

    @property
    def width(self) -> int:
        return int(self.fields.products.stop)

    def unpack(self, flat: Array) -> State:
        """The fields of states (*batch, width). Those beyond the end of a shorter one are None."""
        batch = flat.shape[:-1]
        pairs = zip(self.fields, self.shapes.values(), strict=True)
        return State(*(flat[..., at].reshape(batch + to) if at.stop <= flat.shape[-1] else None for at, to in pairs))

    def held(self, state: State) -> Array:
        """The mask of coordinates that stay."""
        return state.fixed > 0 if self.partly_fixed else np.zeros((*state.cost.shape, self.size), bool)

    def square(self, triangle: Array) -> Array:
        """The whole of a symmetric matrix."""
        return triangle[..., self._in_triangle]

    @lazy
    def _in_triangle(self) -> np.ndarray:
        """Where each entry of a symmetric matrix is kept."""
        i, j = np.tril_indices(self.size)
        index = np.empty((self.size, self.size), int)
        index[i, j] = index[j, i] = np.arange(len(i))
        return index

    def plus(self, point: Array, step: Array, box: Box) -> Array:
        """Every trial point is made here, so none lies outside the bounds."""
        moved = []
        for M, retract, at, by in zip(self.manifolds, self.retractions, self.params, self.tangents, strict=True):
            if M in self.bounded:
                moved.append(bounds.moved(point[..., at], step[..., by], box.lower[..., by], box.upper[..., by]))
            else:
                moved.append(retract(point[..., at], step[..., by]))
        return np.concatenate(moved, axis=-1)

    def room(self, state: State) -> Box:
        """The bounds of a step from the point, in a layout that has any."""
        variables = zip(self.manifolds, self.params, strict=True)
        zeros = np.zeros((*state.cost.shape, self.size))
        x = np.concatenate(
            [state.point[..., at] if M in self.bounded else zeros[..., : M.dof] for M, at in variables], -1
        )
        return Box(state.lower - x, state.upper - x)

    def magnitudes(self, point: Array) -> Array:
        variables = zip(self.manifolds, self.params, strict=True)
        return np.concatenate([magnitudes_of(M, point[..., at]) for M, at in variables], axis=-1)


layout_of = lru_cache(maxsize=256)(Layout)  # so that equal layouts are one, and share their compiled code


def _slices(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]
