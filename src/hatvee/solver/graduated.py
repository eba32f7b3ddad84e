"""Graduated non-convexity for the truncated loss min(r², c²).

A sequence of smooth losses leads to it. Each is minimised by reweighting, with weights that are a function of
q = r²/c². A row of weight zero is left out of the sparse structure, where a false one would cause much fill.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np

from hatvee.solver.levenberg import LevenbergMarquardt, Progress
from hatvee.solver.space import Values
from hatvee.solver.system import Point, System

Weight = Callable[[np.ndarray], np.ndarray]

FAR_CLOSURES = 3  # times the root of the number of blocks: so many loop closures beyond c add a bounded fill
SETTLED = 0.1  # a stage is over when a step gains less than this much of one row's c² and admits no row,
PATIENCE = 10  # or after this many steps that admit no row
PLAIN_STEPS = 100  # at most, of least squares with all rows
NARROWINGS = 30  # at most, from there down to the scale c
CAUCHY_SCALE = 0.1


def geman_mcclure(q: np.ndarray, scale: float | np.ndarray = 1.0) -> np.ndarray:
    """Nearly a plain square where q is far below the scale, and blind to rows far beyond it."""
    return (1 + q / scale) ** -2.0


def cauchy(q: np.ndarray) -> np.ndarray:
    """Far rows still pull, enough to bend a long chain but not a stiff mesh."""
    return 1 / (1 + q / CAUCHY_SCALE)


def truncation(q: np.ndarray, mu: float) -> np.ndarray:
    """The weights of Yang, Antonante, Tzoumas and Carlone, which tend to 1 and 0 as μ grows."""
    return np.clip(np.sqrt(mu * (mu + 1) / np.maximum(q, 1e-300)) - mu, 0, 1)


class Reweighting(Protocol):
    """Solves a system with fixed weights for its graduated rows, which are given end to end."""

    def step(self, point: Point, weights: np.ndarray) -> Point:
        """Where one iteration leads, with its cost under the truncated loss."""

    def settle(self, point: Point, weights: np.ndarray, steps: int) -> Values:
        """Where a solve of at most so many steps ends."""


class Search:
    """The search for the rows to keep. Each part of the system makes its own choices, so masks go by part."""

    def __init__(self, system: System, solver: Reweighting):
        self._system = system
        self._solver = solver
        self._partition = partition = system.partition
        pairs = zip(system.rows, partition.of_rows, strict=True)
        self._owners = np.concatenate([owners for rows, owners in pairs if rows.bounds is not None])
        self._closures = _loop_closures(system)

    def stages(self, start: Point) -> Iterator[Point]:
        """The best point so far, after each stage."""
        point = self._settle(start, self._partition.row_counts > 0, geman_mcclure)
        best = self._better(start, point)
        yield best
        searching = self.total(self.outliers(point)) > 0
        if not searching.any():
            return

        # Let far rows pull, in case the start was poor. Plain least squares would fold a map with false closures.
        looped = self.total(self._closures) > 0
        point = self._settle(point, searching & looped, cauchy, CAUCHY_SCALE)
        if (plain := searching & ~looped).any():
            point = self.merged(plain, self._least_squares(start, point), point)
            best = self._better(best, point)
            yield best
            point = self._narrow(point, plain)
        best = self._better(best, self._settle(point, searching, geman_mcclure))
        yield best

        point = best
        for mu in (0.3, 1.0, 3.0):
            point = self._step(point, searching, self._weights(point, partial(truncation, mu=mu)))
        yield self._better(best, point)

    def outliers(self, point: Point) -> np.ndarray:
        return self._ratios(point) > 1

    def total(self, numbers: np.ndarray) -> np.ndarray:
        """Each part's sum of a number for each graduated row."""
        return np.bincount(self._owners, numbers, self._partition.count)

    def merged(self, chosen: np.ndarray, point: Point, other: Point) -> Point:
        """The point that is `point` in the chosen parts, and `other` in the rest."""
        chosen = chosen & (self._partition.row_counts > 0)
        if not chosen.any():
            return other
        if chosen.sum() == np.count_nonzero(self._partition.row_counts):
            return point
        masks = {M: np.append(chosen, False)[owners, None] for M, owners in self._partition.of_variables.items()}
        return self._system.evaluate({M: np.where(masks[M], point.values[M], other.values[M]) for M in masks})

    def _better(self, old: Point, new: Point) -> Point:
        return self.merged(self._system.costs_by_part(new)[:-1] < self._system.costs_by_part(old)[:-1], new, old)

    def _least_squares(self, first: Point, second: Point) -> Point:
        """The better of what solves with no loss on the graduated rows reach from two starts."""
        ones = np.ones(len(self._owners))
        plain = self._system.reweighted(ones)
        ends = [self._solver.settle(start, ones, PLAIN_STEPS) for start in (first, second)]
        costs = [plain.costs_by_part(plain.evaluate(values))[:-1] for values in ends]
        return self.merged(costs[1] < costs[0], self._system.evaluate(ends[1]), self._system.evaluate(ends[0]))

    def _narrow(self, point: Point, parts: np.ndarray) -> Point:
        """Step by step from a loss that is convex for all rows to one of the scale c."""
        widest = np.ones(self._partition.count)
        np.maximum.at(widest, self._owners, 2 * self._ratios(point))
        steps = parts * (np.minimum(np.ceil(np.log(widest) / math.log(1.4)), NARROWINGS) - 1)
        for k in range(int(steps.max())):
            scales = widest ** (1 - k / np.maximum(steps, k + 1))
            weights = self._weights(point, partial(geman_mcclure, scale=scales[self._owners]))
            point = self._step(point, k < steps, weights)
        return point

    def _settle(self, point: Point, parts: np.ndarray, weight: Weight, scale: float = 1.0) -> Point:
        """Reweight and step, until that changes little."""
        fewest = self.total(self.outliers(point))
        idle = np.zeros(len(parts), int)
        while parts.any():
            weights = self._weights(point, weight)
            before = self._ratios(point)
            point = self._step(point, parts, weights)
            gain = abs(self.total(weights * (before - self._ratios(point))))
            outliers = self.total(self.outliers(point))
            admitted = outliers < fewest
            fewest = np.minimum(fewest, outliers)
            idle += ~admitted
            parts = parts & (admitted | (gain >= SETTLED * scale)) & (idle < PATIENCE)
        return point

    def _weights(self, point: Point, weight: Weight) -> np.ndarray:
        """Of a part's loop closures beyond c, only the nearest take part."""
        q = self._ratios(point)
        weights = weight(q)
        far = np.flatnonzero(self._closures & (q > 1))
        if len(far):
            far = far[np.lexsort((q[far], self._owners[far]))]
            owners = self._owners[far]
            ranks = np.arange(len(far)) - owners.searchsorted(owners)
            most = np.floor(FAR_CLOSURES * np.sqrt(np.bincount(self._partition.of_block[:-1])))
            weights[far[ranks >= most[owners]]] = 0
        return weights

    def _step(self, point: Point, parts: np.ndarray, weights: np.ndarray) -> Point:
        return self.merged(parts, self._solver.step(point, weights), point)

    def _ratios(self, point: Point) -> np.ndarray:
        """q for the graduated rows, end to end. It is 0 for a trusted row."""
        pairs = zip(self._system.rows, point.squares, strict=True)
        return np.concatenate([squares / rows.bounds for rows, squares in pairs if rows.bounds is not None])


class Graduation:
    """The solve of a system that is one part, and has graduated rows.

    Each stage of the search counts as one iteration, and yields the best point so far.
    """

    def __init__(self, system: System, start: Point, tolerance: float):
        self._system = system
        self._start = start
        self._tolerance = tolerance
        self._search = Search(system, self)
        self._solve: LevenbergMarquardt | None = None  # the last, which lends its damping and its analysis

    def __iter__(self) -> Iterator[Progress]:
        for point in self._search.stages(self._start):
            yield Progress(point)
        yield from self._finish(point)

    def step(self, point: Point, weights: np.ndarray) -> Point:
        first = next(iter(self._reweighted(point, weights, self._damping())))
        return self._truncated(first.point, point)

    def settle(self, point: Point, weights: np.ndarray, steps: int) -> Values:
        solve = self._reweighted(point, weights, damping=0.0)
        for _ in islice(solve, steps):
            pass
        return solve.point.values

    def _finish(self, point: Point) -> Iterator[Progress]:
        """Solve for the inliers alone, until they are the same afterwards. No round raises the cost."""
        while True:
            outliers = self._search.outliers(point)
            for reached, verdict in self._reweighted(point, np.where(outliers, 0.0, 1.0), self._damping()):
                point = self._truncated(reached, point)
                if verdict and not (verdict.converged and (self._search.outliers(point) != outliers).any()):
                    yield Progress(point, verdict)
                    return
                yield Progress(point)

    def _reweighted(self, point: Point, weights: np.ndarray, damping: float) -> LevenbergMarquardt:
        """A solve from this point, with these weights for the graduated rows, end to end."""
        system = self._system.reweighted(weights, like=self._solve.system if self._solve else None)
        self._solve = None  # frees its factor
        self._solve = LevenbergMarquardt(system, system.evaluate(point.values), self._tolerance, damping)
        return self._solve

    def _damping(self) -> float:
        return self._solve.damping if self._solve else 0.0

    def _truncated(self, reached: Point, before: Point) -> Point:
        """The point that a reweighted solve has reached, with its cost under the truncated loss."""
        return before if reached.values is before.values else self._system.evaluate(reached.values)


def _loop_closures(system: System) -> np.ndarray:
    """Which graduated rows are loop closures: they join only blocks that trusted rows join to others too."""
    chained = np.zeros(len(system.space.sizes) + 1, bool)
    chained[-1] = True  # stands for the fixed variables
    graduated = []
    for rows in system.rows:
        cliques = system.cliques(rows)
        joins = (cliques >= 0).sum(axis=1) > 1
        trusted = True if rows.bounds is None else np.isinf(rows.bounds)
        chained[cliques[joins & trusted]] = True
        if rows.bounds is not None:
            graduated.append((cliques, joins))
    return np.concatenate([joins & chained[cliques].all(axis=1) for cliques, joins in graduated])
