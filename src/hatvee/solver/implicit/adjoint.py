"""The adjoint of a minimum.

Let g(x, θ) be half the gradient of the cost, for the data θ, and let H = ∂g/∂x be the exact Hessian. At a minimum
g = 0, so dx = -H⁻¹ (∂g/∂θ) dθ. A cotangent v of x therefore gives θ the cotangent -(∂g/∂θ)ᵀ λ, where H λ = v.

Fixed coordinates count as data. With active constraints c, g is that of the Lagrangian, and λ and y solve
H λ + Aᵀy = v and A λ = 0, for A = ∂c/∂x. Then θ gets -(∂c/∂θ)ᵀ y as well.

H is never formed. Its product with a vector is the pullback of g, and conjugate gradients find λ from such products.
The Gauss-Newton matrix is their preconditioner. It holds active bounds and constraints, and free directions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from hatvee.errors import GradientError
from hatvee.groups import Array, Group, Manifold, Rn
from hatvee.lazy import lazy
from hatvee.runtime.libraries import to_numpy
from hatvee.solver import kkt
from hatvee.solver.implicit.backward import Backward, Cotangents
from hatvee.solver.implicit.gauss_newton import GaussNewton, SparedGaussNewton, SparseGaussNewton
from hatvee.solver.implicit.pullbacks import Output
from hatvee.solver.implicit.workspace import ByPart
from hatvee.solver.outcomes import NearFactor
from hatvee.solver.solution import Solution
from hatvee.solver.space import Space

MOST_ITERATIONS = 300


class Margins(NamedTuple):
    """Relative sizes that follow how near the solve has come to the minimum."""

    accuracy: float  # of each part's λ, in the norm of H
    unbalanced: float  # a force that is left over counts from this fraction of the largest that H λ could exert
    curved: float  # H holds a direction that J leaves free if its curvature there is this fraction of the diagonal

    @classmethod
    def of(cls, tolerance: float) -> Margins:
        distance = math.sqrt(tolerance)
        unbalanced = max(distance, 1e-4)  # which allows for cotangents in single precision
        return cls(accuracy=max(distance / 10, 1e-8), unbalanced=unbalanced, curved=10 * unbalanced)


class _Attempt(NamedTuple):
    """Where conjugate gradients have ended."""

    lam: Array
    left_over: Array  # v - H λ - Aᵀy
    finished: Array  # a mask of the parts


class Adjoint:
    """Carries the cotangents of the variables that have moved on to those of the data and of what is fixed."""

    def __init__(self, backward: Backward, solution: Solution, factor: NearFactor | None, tolerance: float):
        self.backward = backward
        self._solution = solution
        self._factor = factor
        self._margins = Margins.of(tolerance)
        self._workspace = backward.workspace
        self._space = backward.system.space
        self._outcomes = solution._outcomes

    def gradients(self, total: Cotangents, invariant: bool = False) -> list[Array]:
        """Those of the tensors. `invariant` says that no free gauge changes the result that `total` came from."""
        step = len(self._space.fixed)
        v = total.variables[:step] * self._workspace.numbers(~self._space.fixed)
        if not self._workspace.xp.isfinite(v.sum()):
            self._refuse(~np.isfinite(to_numpy(v)), "the gradient that has reached {} is not finite")
        if v.any():
            self._require_converged(v)
            _require_subgroups(self._space)
            lam = self._solve(v, invariant)
            for group, gradient in enumerate(self._gradients):
                self.backward.add_rows(total, group, gradient, self._on_rows(-lam, group))
            for group, c, y in self._reactions(total.variables[:step]):
                self.backward.add_rows(total, group, c, -y)
        return self.backward.gradients(total)

    def _solve(self, v: Array, invariant: bool) -> Array:
        """λ. The first attempt holds the directions that J leaves free, which is right for a free gauge."""
        first = self._conjugate_gradients(v, self._gauss_newton.solve)
        unbalanced = self._unbalanced(v, first)
        doubtful = ~first.finished | (self._parts.total(unbalanced) > 0)
        if not doubtful.any():
            return first.lam

        # The residuals' own curvature may hold such a direction, as in an arm that is stretched towards a far target.
        metric, precondition = self._damped
        second = self._conjugate_gradients(v * self._parts.spread(doubtful), precondition)
        curved = abs(self._dot(v, second.lam)) > self._margins.curved * self._dot(second.lam, metric * second.lam)
        mended = doubtful & second.finished & curved
        if (singular := ~first.finished & ~mended).any():
            self._refuse(self._parts.spread(singular), "{} has no gradient: the cost's Hessian is singular there")
        if not invariant and (free := unbalanced & ~self._parts.spread(mended)).any():
            self._refuse(
                free,
                "the loss changes along a free direction, which moves {}, so it has no gradient. Fix a variable, add a "
                "prior, or let the loss depend only on what the terms determine, such as relative poses",
            )
        return self._workspace.xp.where(self._parts.spread(mended), second.lam, first.lam)

    def _conjugate_gradients(self, v: Array, precondition: Callable[[Array], Array]) -> _Attempt:
        """Each independent part has its own step lengths, and stops on its own."""
        where = self._workspace.xp.where
        enough = self._margins.accuracy**2
        lam = self._workspace.zeros(v.shape)
        residual = self._without_reactions(v)
        direction = precondition(residual)
        error = self._dot(residual, direction)
        energy = 0 * error  # λᵀH λ
        running = error > 0
        for _ in range(MOST_ITERATIONS):
            if not running.any():
                break
            product = self._hessian_times(direction)
            curvature = self._dot(direction, product)
            running &= curvature != 0
            length = running * error / where(running, curvature, 1.0)
            energy += length * error
            lengths = self._parts.spread(length)
            lam += lengths * direction
            residual = self._without_reactions(residual - lengths * product)
            preconditioned = precondition(residual)
            previous = error
            error = self._dot(residual, preconditioned)
            running &= error > enough * abs(energy)
            turn = running * error / where(running, previous, 1.0)
            direction = self._parts.spread(running) * preconditioned + self._parts.spread(turn) * direction
        return _Attempt(lam, residual, error <= enough * abs(energy))

    def _unbalanced(self, v: Array, attempt: _Attempt) -> Array:
        """The coordinates on which a force is left over, as one is for each free direction along which v has a part.

        By the Cauchy-Schwarz inequality, no entry of (H λ)² exceeds H's diagonal times λᵀH λ = vᵀλ.
        """
        moving = self._workspace.indices(~self._gauss_newton.held)
        diagonal = self._gauss_newton.diagonal
        unjoined = v / self._workspace.xp.where(moving & (diagonal > 0), diagonal, np.inf)  # a scale even where λ = 0
        energy = abs(self._dot(v, attempt.lam)) + self._dot(v, unjoined)
        return moving & (attempt.left_over**2 > self._margins.unbalanced**2 * diagonal * self._parts.spread(energy))

    def _hessian_times(self, direction: Array) -> Array:
        product = self._workspace.zeros(direction.shape)
        for group, gradient in enumerate(self._gradients):
            pulled = self.backward.groups[group].pull(gradient, self._on_rows(direction, group))
            product += pulled.variables[: len(direction)]
        return product

    @lazy
    def _gradients(self) -> list[Output]:
        """Each group's part of g. The Lagrangian is the cost less each multiplier times its constraint."""
        terms = len(self.backward.system.rows)
        groups = self.backward.groups
        constraints = zip(groups[terms:], self._gauss_newton.multipliers, strict=False)  # none, if none is active
        return [at.cost_gradient() for at in groups[:terms]] + [at.force(-mu / 2) for at, mu in constraints]

    def _reactions(self, force: Array) -> Iterator[tuple[int, Output, Array]]:
        """For each group of constraints: its number, its function c, and the y with which it takes up this force."""
        for group, y in enumerate(self._gauss_newton.reactions(force), len(self.backward.system.rows)):
            yield group, Output(self.backward.groups[group].rows.kernels.residuals), y

    def _without_reactions(self, force: Array) -> Array:
        """The force less Aᵀy. That part moves nothing, but its rounding would mislead conjugate gradients."""
        for group, c, y in self._reactions(force):
            force = force - self.backward.groups[group].pull(c, y).variables[: len(force)]
        return force

    @lazy
    def _gauss_newton(self) -> GaussNewton:
        if self._factor:
            return SparedGaussNewton(self._factor, self._space.fixed)
        return self._workspace.gauss_newton(self._solution)

    @lazy
    def _damped(self) -> tuple[Array, Callable[[Array], Array]]:
        """A positive diagonal, and a preconditioner that holds no direction. It is rare, so it runs on the host."""
        numbers = self._workspace.numbers
        metric = kkt.metric(to_numpy(self._gauss_newton.diagonal), self._owners)
        damped = SparseGaussNewton(self._solution._linearization, shift=self._margins.curved * metric)
        return numbers(metric), lambda force: numbers(damped.solve(to_numpy(force)))

    # Between rows, coordinates and parts

    def _on_rows(self, step: Array, group: int) -> Array:
        """A step as each row sees it, (N, D)."""
        everything = self._workspace.zeros((self.backward.tangents.size,))
        everything[: len(step)] = step
        return everything[self.backward.groups[group].coordinates]

    def _dot(self, a: Array, b: Array) -> Array:
        """That of each part."""
        return self._parts.total(a * b)

    @lazy
    def _parts(self) -> ByPart:
        return self._workspace.by_part(self._owners, len(self._outcomes.converged))

    @lazy
    def _owners(self) -> np.ndarray:
        """The part of each coordinate of a step."""
        return self._outcomes.of_block[:-1].repeat(self._space.sizes)

    # Where there is no gradient

    def _require_converged(self, v: Array) -> None:
        if self._outcomes.converged.all():
            return
        wrong = (v != 0) & self._parts.spread(self._workspace.indices(~self._outcomes.converged))
        if wrong.any():
            self._refuse(
                wrong,
                "{} has no gradient, since its solve has not converged. Allow more iterations, or keep only the "
                "parts of the mask solution.outcome(variable).converged in the loss",
            )

    def _refuse(self, coordinates: Array, message: str) -> NoReturn:
        """The message gets the name of the first variable in this mask."""
        ends = self._space.sizes.cumsum()
        block = ends.searchsorted(to_numpy(coordinates).argmax(), side="right")
        ((declaration, positions),) = self._space.variables_in(np.arange(len(ends)) == block).items()
        raise GradientError(message.format(declaration.label(int(positions[0]))))


def _require_subgroups(space: Space) -> None:
    """Steps along an element's free axes must not add up to a motion along its fixed ones.

    If they do, the solution depends on the path that the solve took, and no condition at its end tells how it moves.
    """
    if not space.fixed.any():
        return
    for M in space.blocks:
        masks = space.fixed_mask(M)
        partly = masks[masks.any(axis=1) & ~masks.all(axis=1)]
        for mask in np.unique(partly, axis=0):
            if space.has_retraction(M) or not _spans_a_subgroup(M, ~mask):
                raise GradientError(
                    f"the solution has no gradient: the coordinates {np.flatnonzero(mask).tolist()} of a variable on "
                    f"{M} are fixed, but steps along the others can add up to a motion along those. Use a constraint"
                )


def _spans_a_subgroup(M: type[Manifold], free: np.ndarray) -> bool:
    """Whether the brackets of the free axes have no part along the others."""
    if M is Rn(M.dof):
        return True
    return issubclass(M, Group) and not M.ad(np.eye(M.dof)[free])[:, ~free][:, :, free].any()
