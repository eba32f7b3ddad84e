"""The iterative linear solver: conjugate gradients on the Schur complement, from the stored Jacobian.

The preconditioner is a factor of the complement if that is cheap, and else its diagonal blocks. Once the iterations
have cost more than a few factors would have, the factor takes their place after all, if it fits in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from hatvee.errors import LimitError
from hatvee.lazy import lazy
from hatvee.solver import stopping
from hatvee.solver.interfaces import LinearModel, Step
from hatvee.solver.krylov import ConjugateGradients, dot
from hatvee.solver.system import Point, System
from hatvee.sparse.reduced import ReducedFactor
from hatvee.sparse.satellites import PRODUCT_WORK, RowShape, Run, Satellites
from hatvee.sparse.schur import Batch, SchurComplement

ROUGH = 0.1  # iterations stop once as many again would add less than this fraction to the decrease (Nash and Sofer)
EXACT = 1e-6  # or once the error is below this fraction of it; going on would chase rounding along free directions
CAUTION = 1e-5  # the damping of a satellite in rough steps, as a fraction of its stiffest coordinate,
FAR = 1e-3  # until one has promised less than this fraction of the cost
SOFTEST = 1e-13  # a step that ends the solve is exact down to this fraction of the variables' own stiffness
SPRING = 1e-9  # the factor holds each coordinate by this fraction of its stiffness, as S may have free directions
NO_TRACE = 1e-8  # a random force that moves the springs by less than this shows no free direction
CHEAP = 1e9  # the work of a factor that is not worth avoiding
FACTORS = 3  # that a solve will need, about
MOST_ITERATIONS = 5000
BATCH = 1 << 19  # numbers of J that are computed at once; with fewer, threads mostly wait for the GIL
MANY_NUMBERS = 1 << 23  # in J, from which it is kept in float32
FLOAT32_RANGE = 1e-60, 1e60  # of the diagonal of H, within which J loses nothing to the range of float32


class _Solution(NamedTuple):
    delta: np.ndarray
    certain: bool  # as in `Step`


class IterativeSolver:
    """A `LinearSolver` that never forms H.

    A large J is kept in float32. That changes H about as much as forming it would, and the gradient is exact.
    """

    def __init__(self, system: System, satellites: Satellites, tolerance: float):
        self._system = system
        self._tolerance = tolerance
        self._factored = False  # whether the factor is the preconditioner of the last step
        self._has_probed = False  # whether the blocks have been searched for free directions since that step
        self._is_far = bool(satellites.mask.any())
        self._lay_out(satellites, np.float32 if system.jacobian_size > MANY_NUMBERS else np.float64)

    def _lay_out(self, satellites: Satellites, dtype: type) -> None:
        shapes = [RowShape(rows.height, rows.widths) for rows in self._system.rows]
        self._schur = SchurComplement(satellites, shapes, dtype)
        self._factor = ReducedFactor(self._schur)
        self._plan: Iterator[float] | None = self._factor.plan()  # None once it has ended
        self._factor_work = 0.0  # as far as the plan has shown
        self._products = 0
        self._factor_has_become_cheaper()

    def linearize(self, point: Point) -> LinearModel | None:
        threaded = not any(rows.runs_python for rows in self._system.rows)
        gradient, diagonal = self._schur.fill(partial(self._batches, point), threaded)
        if not math.isfinite(diagonal.sum() + gradient.sum()):
            return None
        least, greatest = FLOAT32_RANGE
        in_range = diagonal.max() < greatest and not ((diagonal > 0) & (diagonal < least)).any()
        if self._schur.dtype is np.float32 and not in_range:
            self._lay_out(Satellites(self._system.pattern()), np.float64)
            return self.linearize(point)
        self._model = LinearModel(point, gradient, diagonal)
        vars(self).pop("_negligible", None)
        return self._model

    def _batches(self, point: Point, run: Run) -> Iterator[Batch]:
        weights = point.weights[run.group]
        if weights is not None:
            weights = weights[run.rows]
        for part, some in self._system.rows[run.group].picked(run.rows).parts(BATCH):
            r, J = map(np.ascontiguousarray, some.linearized(point.values))
            yield Batch(r, J, None if weights is None else np.ascontiguousarray(weights[part]))

    def solve(self, shift: np.ndarray | None, held: np.ndarray) -> Step | None:
        # A rough step of the other blocks would fling a weakly placed satellite far off. So these begin damped.
        if shift is None and self._is_far and self._plan is not None:
            space = self._system.space
            springs = (CAUTION * np.maximum.reduceat(self._model.diagonal, space.offsets[:-1])).repeat(space.sizes)
            springs[self._schur.kept] = 0.0
            step = self._step(springs, held)
            self._is_far = step is not None and step.decrease() > FAR * abs(self._model.point.cost)
            if step is not None and step.decrease() > self._negligible:
                return step
        return self._step(shift, held)

    def _step(self, shift: np.ndarray | None, held: np.ndarray) -> Step | None:
        gradient = self._model.gradient
        self._damped = shift is not None
        self._shift = np.zeros(len(held)) if shift is None else shift.copy()
        self._shift[held | (self._model.diagonal == 0)] = np.inf
        self._eliminate()
        delta, certain = self._solve(-gradient)
        slope = -dot(gradient, delta)
        curvature = slope if shift is None else slope - dot(shift * delta, delta)
        return Step(delta, slope, curvature, certain) if math.isfinite(slope + curvature) else None

    def estimate(self, held: np.ndarray, negligible: float) -> Step | None:
        return None  # `solve` is as rough as it may be

    def respond(self, force: np.ndarray) -> np.ndarray:
        return self._solve(force).delta

    def times(self, v: np.ndarray) -> np.ndarray:
        return self._schur.times_whole(v)

    def free_direction(self, force: np.ndarray) -> np.ndarray | None:
        """Directions that move several blocks at once are found only with the factor."""
        found = [self._free_within_blocks(force), self._free_across_blocks(force)]
        directions = [direction for direction in found if direction is not None]
        return np.sum(directions, axis=0) if directions else None

    def _free_across_blocks(self, force: np.ndarray) -> np.ndarray | None:
        """The factor's springs alone bear a force along these, so each solve sifts them from the others."""
        if not self._factored:
            return None
        schur = self._schur
        springs = SPRING * self._model.diagonal[schur.kept]

        def sifted(b: np.ndarray) -> np.ndarray:
            return SPRING * self._factor.solve(springs * self._factor.solve(b))

        # A random force of variance diag H is left with a square of about 1 for each free direction.
        trace = sifted(np.sqrt(springs / SPRING) * np.random.default_rng(0).standard_normal(len(springs)))
        if dot(springs * trace, trace) < NO_TRACE * SPRING:
            return None
        return schur.expand(sifted(schur.reduce(force)[0]), np.zeros(len(force)))

    def _free_within_blocks(self, force: np.ndarray) -> np.ndarray | None:
        schur = self._schur
        if not self._has_probed:
            self._has_probed = True
            if self._factored:
                schur.eliminate(self._shift, precondition=True)
            if schur.has_free_directions:
                schur.eliminate(self._shift, precondition=True, record=True)
        return schur.free_direction(force) if schur.has_free_directions else None

    def _eliminate(self) -> None:
        """Prepare the complement and its preconditioner for the present shift."""
        schur = self._schur
        self._has_probed = False
        self._factored = self._plan is None
        schur.eliminate(self._shift, precondition=not self._factored)
        if self._factored:
            self._factored = self._factor.factorize(self._shift[schur.kept] + SPRING * self._model.diagonal[schur.kept])
            if not self._factored:
                schur.eliminate(self._shift, precondition=True)

    def _solve(self, force: np.ndarray) -> _Solution:
        schur = self._schur
        b, decrease_of_satellites = schur.reduce(force)
        iteration = ConjugateGradients(schur.multiply, self._factor.solve if self._factored else schur.precondition, b)
        softest = SOFTEST / SPRING if self._factored else SOFTEST  # relative to the preconditioner
        x = iteration.x.copy()
        certain = False
        for count in range(1, MOST_ITERATIONS + 1):
            if self._factor_has_become_cheaper():
                self._eliminate()
                return self._solve(force)
            before = iteration.decrease
            self._products += 1
            if not iteration.advance() or iteration.length * softest > 1:
                # Only free directions are left. The descent probes those, if `free_direction` can find them.
                certain = self._factored or self._is_certain(decrease_of_satellites + before, iteration.error / softest)
                break
            x = iteration.x.copy()
            decrease = decrease_of_satellites + iteration.decrease
            certain = self._is_certain(decrease, iteration.error / softest)
            has_slowed = count * (iteration.decrease - before) <= ROUGH * decrease
            if certain and (has_slowed or iteration.error <= EXACT * decrease):
                break
        return _Solution(schur.expand(x, force), certain)

    def _is_certain(self, decrease: float, most_left: float) -> bool:
        """Whether no verdict can rest on this decrease, or else what is left to find does not matter."""
        return self._damped or decrease > self._negligible or most_left <= self._negligible

    @lazy
    def _negligible(self) -> float:
        """The greatest decrease on which the solve might stop at this point."""
        point, _, diagonal = self._model
        magnitudes = self._system.space.magnitudes(point.values)
        last_digits = np.sum(stopping.last_digit_costs(diagonal, magnitudes, math.inf))
        return max(self._tolerance * abs(point.cost), float(stopping.rounding_error(point.cost, last_digits)))

    def _factor_has_become_cheaper(self) -> bool:
        """Plan the factor as far as the products so far would have paid for it. True when the plan is complete."""
        affordable = max(CHEAP, self._products * PRODUCT_WORK * self._schur.numbers / FACTORS)
        while self._plan is not None and len(self._schur.kept_sizes) and self._factor_work < affordable:
            try:
                self._factor_work = next(self._plan)
            except LimitError:
                self._factor_work = math.inf
            except StopIteration:
                self._plan = None
                return True
        return False
