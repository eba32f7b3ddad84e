"""Graduated non-convexity for the truncated loss min(r², c²).

A sequence of smooth losses leads to it. Each is minimised by reweighting, with weights that are a function of
q = r²/c². A row of weight zero is left out of the sparse structure, where a false one would cause much fill.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hatvee.solver.levenberg import LevenbergMarquardt, Progress
from hatvee.solver.system import Point, System

Weight = Callable[[np.ndarray], np.ndarray]

SHORTCUTS = 3  # times the root of the number of blocks: so many shortcuts beyond c add a bounded fill
SETTLED = 0.1  # a stage is over when a step gains less than this much of one row's c² and admits no row,
PATIENCE = 10  # or after this many steps that admit no row
STAGES = 30  # at most, from the convex cost down to the scale c


def geman_mcclure(q: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """Nearly a plain square where q is far below the scale, and blind to rows far beyond it."""
    return (1 + q / scale) ** -2.0


def cauchy(q: np.ndarray, scale: float = 0.1) -> np.ndarray:
    """Far rows still pull, enough to bend a long chain but not a stiff mesh."""
    return 1 / (1 + q / scale)


def truncation(q: np.ndarray, mu: float) -> np.ndarray:
    """The weights of Yang, Antonante, Tzoumas and Carlone, which tend to 1 and 0 as μ grows."""
    return np.clip(np.sqrt(mu * (mu + 1) / np.maximum(q, 1e-300)) - mu, 0, 1)


class Graduation:
    """One solve of a system that has rows with bounds."""

    def __init__(self, system: System, start: Point, tolerance: float):
        self.system, self.point, self.tolerance = system, start, tolerance
        self._shortcuts = _shortcuts(system)
        self._gain = 0.0  # of the last step, in the graduated rows' weighted q
        self._solve: LevenbergMarquardt | None = None

    def __iter__(self) -> Iterator[Progress]:
        yield from self._settle(geman_mcclure)
        cautious = self.point
        if self._outliers().any():
            yield from self._reach_out()
            yield from self._settle(geman_mcclure)
            self.point = min(cautious, self.point, key=lambda point: point.cost)
            for mu in (0.3, 1.0, 3.0):
                yield from self._step(partial(truncation, mu=mu))
        yield from self._finish()

    def _reach_out(self) -> Iterator[Progress]:
        """Let far rows pull, in case the start was poor: from a convex cost, unless that would fold a map."""
        if self._shortcuts.any():
            yield from self._settle(cauchy, scale=0.1)
            return
        scale = 2 * self._ratios().max()
        yield from self._settle(partial(geman_mcclure, scale=scale))
        for smaller in np.geomspace(scale, 1, min(math.ceil(math.log(scale, 1.4)), STAGES))[1:-1]:
            yield from self._step(partial(geman_mcclure, scale=smaller))

    def _settle(self, weight: Weight, scale: float = 1.0) -> Iterator[Progress]:
        idle, fewest = 0, self._outliers().sum()
        while idle < PATIENCE:
            yield from self._step(weight)
            if (outliers := self._outliers().sum()) < fewest:
                fewest = outliers
            elif self._gain < SETTLED * scale:
                return
            else:
                idle += 1

    def _step(self, weight: Weight) -> Iterator[Progress]:
        """One iteration with these weights."""
        q = self._ratios()
        weights, far = weight(q), np.flatnonzero(self._shortcuts & (q > 1))
        if len(far) > (most := int(SHORTCUTS * math.sqrt(len(self.system.space.sizes)))):
            weights[far[np.argpartition(q[far], most)[most:]]] = 0
        reached = next(iter(self._weighted(weights))).point
        self._go(reached)
        self._gain = abs(float(np.sum(weights * (q - self._ratios()))))
        yield Progress(self.point)

    def _finish(self) -> Iterator[Progress]:
        """Solve for the inliers alone, until they are the same afterwards. No round raises the cost."""
        while True:
            outliers = self._outliers()
            for reached, verdict in self._weighted(np.where(outliers, 0.0, 1.0)):
                self._go(reached)
                final = verdict and not (verdict.converged and (self._outliers() != outliers).any())
                yield Progress(self.point, verdict if final else None)
                if final:
                    return

    def _go(self, reached: Point) -> None:
        if reached.values is not self.point.values:
            self.point = self.system.evaluate(reached.values)

    def _weighted(self, weights: np.ndarray) -> LevenbergMarquardt:
        """A solve from here, with these weights for the graduated rows, end to end."""
        system = self.system.reweighted(weights, like=self._solve.system if self._solve else None)
        damping = self._solve.damping if self._solve else 0.0
        self._solve = LevenbergMarquardt(system, system.evaluate(self.point.values), self.tolerance, damping)
        return self._solve

    def _ratios(self) -> np.ndarray:
        """q for the graduated rows, end to end. It is 0 for a trusted row."""
        pairs = zip(self.system.rows, self.point.squares, strict=True)
        return np.concatenate([squares / rows.bounds for rows, squares in pairs if rows.bounds is not None])

    def _outliers(self) -> np.ndarray:
        return self._ratios() > 1


def _shortcuts(system: System) -> np.ndarray:
    """Which graduated rows are loop closures: they join only blocks that trusted rows join to others too."""
    backbone, graduated = np.zeros(len(system.space.sizes) + 1, bool), []
    for rows in system.rows:
        cliques = system.cliques(rows)
        joins = (cliques >= 0).sum(axis=1) > 1
        backbone[cliques[joins if rows.bounds is None else joins & np.isinf(rows.bounds)]] = True
        if rows.bounds is not None:
            graduated.append((cliques, joins))
    backbone[-1] = True  # stands for the fixed variables
    return np.concatenate([joins & backbone[cliques].all(axis=1) for cliques, joins in graduated])
