"""Reject false loop closures by growing a consensus from the odometry.

Each round solves with the kept edges and tests every edge against the others (`leave_one_out`). It then either drops
the worst, or admits those most likely to be true (`odds`). A false edge seldom fits a sharp prediction, and each
admission sharpens the map. So false edges hardly ever enter a factorisation, which they would fill.

The information may be scaled wrongly, so the consensus is first grown at scales that the best closures suggest. It
stands only if its closures agree with each other. Otherwise it is grown at the stated noise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.posegraph.forest import lowest_in_part, spanning_edges
from hatvee.posegraph.leave_one_out import EdgeTester, EdgeTests
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.odds import Agreement, ClosureModel, NoiseScale, safe_log_odds

MOST_ROUNDS = 60
MOST_REGROWTHS = 3
MOST_DROPS = 2  # an edge that has been dropped this often stays out
LEAST_ADMITTED = 0.2  # the part of the plausible edges that a round admits even if their odds are not safe
TRIMMING_ROUNDS = 5
TRIMMED = 0.2  # the part of the edges between pieces of odometry that each trimming round drops
PRUNING_EFFORT = 16  # a few closures are judged by their χ² alone, which must then be more exact
UNCONFIRMED_LOG_RATIO = 2.0  # for each coordinate; above it, an edge shapes the map more than it agrees with it


class _Seed(NamedTuple):
    """The edges from which a consensus grows, and the tests against them."""

    kept: np.ndarray
    tests: EdgeTests


class _Consensus(NamedTuple):
    """The arrays are masks of the pose-pose edges."""

    kept: np.ndarray
    untestable: np.ndarray  # kept, but the only link between two pieces
    unconfirmed: np.ndarray  # kept, but the other edges predict it only vaguely
    agreement: Agreement | None  # if the kept closures agree with each other


def consistent_edges(network: Network, start: State) -> np.ndarray:
    """A mask of the pose-pose edges to keep."""
    return _Search(network, start).run()


class _Search:
    """The search for the largest consensus of one network."""

    def __init__(self, network: Network, start: State):
        self.size = network.size
        self.i, self.j = network.nodes[0]
        self.trusted = network.measurements[0].trusted
        self.odometry = self.trusted | (abs(self.i - self.j) == 1)
        self.tester = EdgeTester(network, start)
        self.model = ClosureModel(self.tester.network, closures=~self.odometry)

    def run(self) -> np.ndarray:
        seed = self._seed(self.odometry)
        trials = [self._largest_consensus(seed, scale) for scale in self.model.trial_scales(seed.tests)]
        evidence = [trial.agreement.evidence if trial.agreement else -np.inf for trial in trials]
        if any(trial.agreement for trial in trials):
            return trials[np.argmax(evidence)].kept

        only_odometry = np.array_equal(seed.kept, self.odometry)  # closures in the seed may be false, and cost much
        stated = self.model.stated_scale(seed.tests.variance_factor if only_odometry else 1.0)
        consensus = self._largest_consensus(seed, stated)
        accepted = np.count_nonzero(consensus.kept & ~self.odometry)
        rejected = np.count_nonzero(~consensus.kept)
        if consensus.agreement or not 0 < accepted < rejected:
            return consensus.kept
        return self._pruned(consensus.kept, stated, false_per_true=rejected / accepted)

    def _pruned(self, kept: np.ndarray, scale: NoiseScale, false_per_true: float) -> np.ndarray:
        """Among many false closures some fit by chance, so that a lack of contradiction is too little to keep one."""
        tester = EdgeTester(self.tester.network, self.tester.start, effort=PRUNING_EFFORT)
        for _ in range(MOST_ROUNDS):
            tests = tester.test(kept, tester.start)
            shortfall = self.model.shortfall(tests, scale, false_per_true)
            failing = kept & ~self.odometry & tests.testable & (shortfall > 0)
            remaining = self._reconnected(kept & ~_worst(shortfall, failing), tests.chi2)
            if np.array_equal(remaining, kept):
                break
            kept = remaining
        return kept

    def _largest_consensus(self, seed: _Seed, scale: NoiseScale) -> _Consensus:
        """A false edge that nothing confirms may keep true ones out. So grow again, with such edges last."""
        best = self._grow(seed, scale, postponed=np.zeros_like(seed.kept))
        for _ in range(MOST_REGROWTHS):
            confirmed = best.kept & ~best.untestable & ~best.unconfirmed
            rejected = ~best.kept
            outnumbered = 0 < best.unconfirmed.sum() < rejected.sum()
            if not (outnumbered or (rejected & self._between_pieces(confirmed)).any()):
                break
            other = self._grow(self._seed(confirmed), scale, postponed=best.unconfirmed)
            if self._support(other.kept) <= self._support(best.kept):
                break
            best = other
        return best

    def _support(self, kept: np.ndarray) -> int:
        """The number of edges, with odometry counted twice. Or else any false closure could take the place of one."""
        return int(np.count_nonzero(kept) + np.count_nonzero(kept & self.odometry))

    def _grow(self, seed: _Seed, scale: NoiseScale, postponed: np.ndarray) -> _Consensus:
        """Admit the plausible edges, best first, and at last the tolerable and the `postponed` ones."""
        kept, tests = seed
        drops = MOST_DROPS * postponed
        lenient = False
        assessment = self.model.assess(tests, kept, scale)
        for _ in range(MOST_ROUNDS):
            acceptable = assessment.tolerable if lenient else assessment.plausible
            worst = _worst(tests.chi2, kept & tests.testable & ~self.trusted & ~acceptable)
            drops[worst] += 1
            remaining = self._reconnected(kept & ~worst, tests.chi2) if worst.any() else kept
            plausible = assessment.plausible & ~kept & (drops < MOST_DROPS)
            tolerable = assessment.tolerable & ~kept & (drops <= MOST_DROPS)
            if (remaining != kept).any():
                kept = remaining
            elif plausible.any() and not lenient:
                least_odds = min(safe_log_odds(kept), np.quantile(assessment.log_odds[plausible], 1 - LEAST_ADMITTED))
                kept = kept | (plausible & (assessment.log_odds >= least_odds))
            elif tolerable.any():
                kept = kept | tolerable
                lenient = True
            else:
                break
            tests = self.tester.test(kept, tests.state)
            assessment = self.model.assess(tests, kept, scale)

        doubted = kept & ~self.trusted
        vague = tests.log_variance_ratio > UNCONFIRMED_LOG_RATIO * self.model.dof
        unconfirmed = doubted & tests.testable & vague & (assessment.log_odds < safe_log_odds(kept))
        return _Consensus(kept, doubted & ~tests.testable, unconfirmed, assessment.agreement)

    def _seed(self, base: np.ndarray) -> _Seed:
        """These edges, and those between their pieces that agree best with each other."""
        bridges = self._between_pieces(base)
        kept = base | bridges
        tests = self.tester.test(kept, self.tester.start)
        for _ in range(TRIMMING_ROUNDS if bridges.any() else 0):
            worst = bridges & (tests.chi2 > np.quantile(tests.chi2[bridges & kept], 1 - TRIMMED))
            kept = self._reconnected(kept & ~worst, tests.chi2)
            tests = self.tester.test(kept, tests.state)
        return _Seed(kept, tests)

    def _pieces(self, edges: np.ndarray) -> np.ndarray:
        """For each node, the lowest that the edges of this mask connect it with."""
        return lowest_in_part(self.size, self.i[edges], self.j[edges])

    def _between_pieces(self, edges: np.ndarray) -> np.ndarray:
        """A mask of the edges whose ends these edges do not connect."""
        piece = self._pieces(edges)
        return piece[self.i] != piece[self.j]

    def _reconnected(self, kept: np.ndarray, chi2: np.ndarray) -> np.ndarray:
        """These edges, and those of least χ² that it takes to keep each part of the graph in one piece."""
        piece = self._pieces(kept)
        order = np.argsort(chi2)
        links = spanning_edges(self.size, piece[self.i[order]], piece[self.j[order]])
        connected = kept.copy()
        connected[order[links]] = True
        return connected


def _worst(misfit: np.ndarray, suspects: np.ndarray) -> np.ndarray:
    """The suspects whose misfit is near the highest. The rest wait, as a false edge makes its neighbours look bad."""
    return suspects & (misfit > misfit[suspects].max(initial=0.0) / 4)
