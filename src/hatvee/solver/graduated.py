"""Graduated non-convexity for the truncated loss min(r², c²).

A sequence of smooth losses leads to it. Each is minimised by reweighting, with weights that are a function of
q = r²/c². A row of weight zero is left out of the sparse structure, where a false one would cause much fill.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from hatvee.solver.levenberg import LevenbergMarquardt, Progress
from hatvee.solver.system import Point, System

Weight = Callable[[np.ndarray], np.ndarray]

FAR_CLOSURES = 3  # times the root of the number of blocks: so many loop closures beyond c add a bounded fill
SETTLED = 0.1  # a stage is over when a step gains less than this much of one row's c² and admits no row,
PATIENCE = 10  # or after this many steps that admit no row
PLAIN_STEPS = 100  # at most, of least squares with all rows
NARROWINGS = 30  # at most, from there down to the scale c
CAUCHY_SCALE = 0.1


def geman_mcclure(q: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """Nearly a plain square where q is far below the scale, and blind to rows far beyond it."""
    return (1 + q / scale) ** -2.0


def cauchy(q: np.ndarray) -> np.ndarray:
    """Far rows still pull, enough to bend a long chain but not a stiff mesh."""
    return 1 / (1 + q / CAUCHY_SCALE)


def truncation(q: np.ndarray, mu: float) -> np.ndarray:
    """The weights of Yang, Antonante, Tzoumas and Carlone, which tend to 1 and 0 as μ grows."""
    return np.clip(np.sqrt(mu * (mu + 1) / np.maximum(q, 1e-300)) - mu, 0, 1)


class Graduation:
    """One solve of a system that has graduated rows.

    Each stage of the search counts as one iteration, and yields the best point so far.
    """

    def __init__(self, system: System, start: Point, tolerance: float):
        self._system = system
        self._start = start
        self._tolerance = tolerance
        self._closures = _loop_closures(system)
        self._best = start
        self._solve: LevenbergMarquardt | None = None  # the last, which lends its damping and its analysis

    def __iter__(self) -> Iterator[Progress]:
        for point in self._search():
            self._best = min(self._best, point, key=_cost)
            yield Progress(self._best)
        yield from self._finish(self._best)

    def _search(self) -> Iterator[Point]:
        """The point that each stage reaches."""
        point = self._settle(self._start, geman_mcclure)
        yield point
        if not self._outliers(point).any():
            return

        # Let far rows pull, in case the start was poor. Plain least squares would fold a map with false closures.
        if self._closures.any():
            point = self._settle(point, cauchy, CAUCHY_SCALE)
        else:
            point = self._least_squares([self._start, point])
            yield point
            point = self._narrow(point)
        yield self._settle(point, geman_mcclure)

        point = self._best
        for mu in (0.3, 1.0, 3.0):
            point = self._step(point, self._weights(point, partial(truncation, mu=mu)))
        yield point

    def _least_squares(self, starts: list[Point]) -> Point:
        """The best that solves with no loss on the graduated rows reach from these starts."""
        ends = []
        for start in starts:
            solve = self._reweighted(start, np.ones(len(self._closures)), damping=0.0)
            for _ in islice(solve, PLAIN_STEPS):
                pass
            ends.append(solve.point)
        return self._system.evaluate(min(ends, key=_cost).values)

    def _narrow(self, point: Point) -> Point:
        """Step by step from a loss that is convex for all rows to one of the scale c."""
        widest = max(2 * self._ratios(point).max(), 1.0)
        count = min(math.ceil(math.log(widest, 1.4)), NARROWINGS)
        for scale in np.geomspace(widest, 1, count)[:-1]:
            point = self._step(point, self._weights(point, partial(geman_mcclure, scale=scale)))
        return point

    def _settle(self, point: Point, weight: Weight, scale: float = 1.0) -> Point:
        """Reweight and step, until that changes little."""
        fewest = self._outliers(point).sum()
        idle = 0
        while idle < PATIENCE:
            weights = self._weights(point, weight)
            before = self._ratios(point)
            point = self._step(point, weights)
            gain = abs(np.sum(weights * (before - self._ratios(point))))
            outliers = self._outliers(point).sum()
            if outliers < fewest:
                fewest = outliers
            elif gain < SETTLED * scale:
                break
            else:
                idle += 1
        return point

    def _finish(self, point: Point) -> Iterator[Progress]:
        """Solve for the inliers alone, until they are the same afterwards. No round raises the cost."""
        while True:
            outliers = self._outliers(point)
            for reached, verdict in self._reweighted(point, np.where(outliers, 0.0, 1.0), self._damping()):
                point = self._truncated(reached, point)
                if verdict and not (verdict.converged and (self._outliers(point) != outliers).any()):
                    yield Progress(point, verdict)
                    return
                yield Progress(point)

    def _weights(self, point: Point, weight: Weight) -> np.ndarray:
        """Of the loop closures beyond c, only the nearest take part."""
        q = self._ratios(point)
        weights = weight(q)
        far = np.flatnonzero(self._closures & (q > 1))
        most = int(FAR_CLOSURES * math.sqrt(len(self._system.space.sizes)))
        if len(far) > most:
            farthest = np.argpartition(q[far], most)[most:]
            weights[far[farthest]] = 0
        return weights

    def _step(self, point: Point, weights: np.ndarray) -> Point:
        """One iteration with these weights."""
        first = next(iter(self._reweighted(point, weights, self._damping())))
        return self._truncated(first.point, point)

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

    def _ratios(self, point: Point) -> np.ndarray:
        """q for the graduated rows, end to end. It is 0 for a trusted row."""
        pairs = zip(self._system.rows, point.squares, strict=True)
        return np.concatenate([squares / rows.bounds for rows, squares in pairs if rows.bounds is not None])

    def _outliers(self, point: Point) -> np.ndarray:
        return self._ratios(point) > 1


def _cost(point: Point) -> float:
    return point.cost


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
