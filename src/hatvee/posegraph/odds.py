"""Whether a loop closure is true: the odds of two models for its residual r.

If the closure is true, r follows Student's t with the scale matrix s²C. C comes from the stated noise (see
`leave_one_out`), and s² corrects its scale. If the closure is false, r is the misfit between any two poses of the map.

s² keeps its assumed value until closures that agree with each other show another. False closures cannot do that: at
any scale that would excuse them, they predict each other no better than chance does.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from hatvee.groups import Array
from hatvee.posegraph.leave_one_out import EdgeTests, chi2_and_log_det
from hatvee.posegraph.network import Network
from hatvee.posegraph.objectives import translation_size
from hatvee.runtime import Formula
from hatvee.solver import chi_square_quantile

FEWEST_WITNESSES = 5  # it takes this many closures to show the scale of the noise
MOST_UNEXPLAINED = 30.0  # the cost of closures that agree is at most this many times what their scale predicts
MARGIN_OF_MANY = 2.0  # the median log odds that very many closures need, to show a scale far from the stated one
MARGIN_OF_FEW = 14.0  # and what they need on top of that, over the root of their number
DISTINCT_SCALES = 30.0  # a consensus finds its own scale from a start that is off by less than this factor

STUDENT_DOF = 3.0  # real closures have far heavier tails than a normal distribution
RANDOM_ANGLE_VARIANCE = 2.0  # rad², about that of a random rotation
NORMAL_TAIL_RATIO = 2.0  # about the ninth decile of χ² over its median
LARGEST_TAIL_RATIO = 50.0

NARROW_GATE = 8.0  # up to this many times the median χ², a closure is plausible whatever its odds
WIDE_GATE = 10.0  # a closure with good odds may have this many times the χ² that the tails reach
HARMLESS = 1e-4  # a closure with less than this part of a false one's usual cost cannot bend the map
CERTAIN = 1e3  # the log odds that such a closure is given


class NoiseScale(NamedTuple):
    """How the leave-one-out χ² of true closures is distributed."""

    median: float
    tail_ratio: float = NORMAL_TAIL_RATIO  # the ninth decile over the median


class Agreement(NamedTuple):
    """What closures show that agree with each other."""

    scale: NoiseScale
    evidence: float  # by how much their log odds exceed what they need, in all


class Assessment(NamedTuple):
    """The arrays have one entry for each pose-pose edge."""

    log_odds: np.ndarray  # that the edge is true
    plausible: np.ndarray
    tolerable: np.ndarray  # plausible, or far out in the tail but near its stated noise and unlikely by chance
    agreement: Agreement | None  # of the kept closures


def safe_log_odds(kept: np.ndarray) -> float:
    """The log odds that less than one of the edges left out would reach by chance, if all were false."""
    return float(np.log(1 + np.count_nonzero(~kept)) + 1)


class ClosureModel:
    """The two models, for the pose-pose edges of a network. The mask `closures` says which may set the scale."""

    def __init__(self, network: Network, closures: np.ndarray):
        self.closures = closures
        self.dof = network.group.dof
        self._translation_size = translation_size(network.group)
        self._trusted = network.measurements[0].trusted
        self._information = network.measurements[0].information
        self._least_median = max(1e-14 * self._information.max(), 1e-100)  # exact data would give a scale of zero
        self._stated_median = chi_square_quantile(0.5, self.dof)
        self._stated_gate = chi_square_quantile(0.9999, self.dof)

    def stated_scale(self, variance_factor: float) -> NoiseScale:
        """The noise as it was stated, unless the trusted measurements fit each other worse, by this factor."""
        return NoiseScale(self._stated_median * max(variance_factor, 1.0))

    def trial_scales(self, tests: EdgeTests) -> list[NoiseScale]:
        """Scales at which the closures might agree: that of the best quarter, and that of the best few."""
        chi2 = np.sort(tests.chi2[self.closures & tests.testable])
        if len(chi2) < FEWEST_WITNESSES:
            return []
        best_quarter = max(float(np.quantile(chi2, 0.25)), self._least_median)
        best_few = max(float(chi2[max(FEWEST_WITNESSES - 1, len(chi2) // 50)]), self._least_median)
        if DISTINCT_SCALES * best_few < best_quarter:
            return [NoiseScale(best_quarter), NoiseScale(best_few)]
        return [NoiseScale(best_quarter)]

    def assess(self, tests: EdgeTests, kept: np.ndarray, assumed: NoiseScale) -> Assessment:
        """Judge every edge at the scale that the kept closures agree on, or else at the `assumed` one."""
        agreement = self._agreement(tests, kept)
        scale = agreement.scale if agreement else assumed
        chi2 = tests.chi2
        log_odds = self._log_odds(tests, scale)

        usual_false_cost = np.einsum("nii,i->n", self._information, self._false_variances(tests))
        harmless_cost = np.minimum(self._stated_gate, HARMLESS * usual_false_cost)
        cost_if_left_out = chi2 * np.maximum(tests.variance, np.exp(tests.log_variance_ratio / self.dof))
        log_odds[cost_if_left_out <= harmless_cost] = CERTAIN

        wide_gate = np.maximum(WIDE_GATE * scale.median * scale.tail_ratio**2, harmless_cost)
        plausible = (chi2 <= NARROW_GATE * scale.median) | ((log_odds > 0) & (chi2 <= wide_gate))
        near_stated = (log_odds > safe_log_odds(kept)) & (chi2 <= WIDE_GATE * self._stated_gate)
        return Assessment(log_odds, plausible, plausible | near_stated, agreement)

    def shortfall(self, tests: EdgeTests, scale: NoiseScale, false_per_true: float) -> np.ndarray:
        """A stricter test, for where most closures are false. It is positive for each edge that fails.

        An edge must lie within the noise, with no allowance for tails, and its odds must outweigh the prior ones.
        """
        gate = self._stated_gate * scale.median / self._stated_median
        return np.maximum(np.log(false_per_true) - self._log_odds(tests, scale), (tests.chi2 - gate) / 2)

    def _agreement(self, tests: EdgeTests, kept: np.ndarray) -> Agreement | None:
        """What the kept closures show, if at the scale of their own χ² they predict each other."""
        witnesses = kept & self.closures & tests.testable
        count = np.count_nonzero(witnesses)
        if count < FEWEST_WITNESSES:
            return None
        median, ninth_decile = np.quantile(tests.chi2[kept & tests.testable & ~self._trusted], [0.5, 0.9])
        median = max(median, self._least_median)
        # Among a few closures, the ninth decile may be a false one's, which would then excuse itself.
        tail_ratio = min(ninth_decile / median, count / FEWEST_WITNESSES, LARGEST_TAIL_RATIO)
        scale = NoiseScale(median, max(tail_ratio, NORMAL_TAIL_RATIO))
        s2 = median / self._stated_median

        # A run of false closures between two stretches of road predicts itself well, but strains the odometry.
        if tests.variance_factor > MOST_UNEXPLAINED * max(s2, 1.0):
            return None

        # The witnesses were picked from all closures, and a map that is soft enough can be bent to suit a few of any.
        # So the further their scale is from the stated one, and the fewer they are, the better their odds must be.
        selection = np.log(np.count_nonzero(self.closures) / count)
        margin = min(abs(np.log(s2)), MARGIN_OF_MANY + MARGIN_OF_FEW / np.sqrt(count))
        surplus = np.median(self._log_odds(tests, scale)[witnesses]) - selection - margin
        return Agreement(scale, float(count * surplus)) if surplus > 0 else None

    def _log_odds(self, tests: EdgeTests, scale: NoiseScale) -> np.ndarray:
        """log p(r | true) - log p(r | false). Each density falls with the volume that it is spread over."""
        s2 = scale.median / self._stated_median
        log_det = _false_log_det(self.dof)(self._information, np.sqrt(self._false_variances(tests) / s2))
        log_volume_ratio = (log_det - tests.log_variance_ratio) / 2
        return log_volume_ratio - (STUDENT_DOF + self.dof) / 2 * np.log1p(tests.chi2 / (STUDENT_DOF * s2))

    def _false_variances(self, tests: EdgeTests) -> np.ndarray:
        """The variance of each coordinate of the relative pose between two random poses of the map."""
        variances = np.full(self.dof, RANDOM_ANGLE_VARIANCE)
        if self._translation_size:
            variances[: self._translation_size] = 2 * np.mean([axis.var() for axis in tests.state.poses.translation.T])
        return variances


@cache
def _false_log_det(dof: int) -> Formula:
    """From an edge's information and the deviations of a false residual: log det of its whitened covariance."""

    def log_det(information: Array, deviations: Array) -> Array:
        return chi2_and_log_det(np.zeros(dof), information * np.outer(deviations, deviations), 1.0)[1]

    return Formula(log_det, (dof, dof), (dof,))
