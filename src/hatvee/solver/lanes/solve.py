"""The course of a family: smooth steps for all, the full method for the rough ones, and probes for the doubtful."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.native.kernels import Constant
from hatvee.solver import stopping, trust_region
from hatvee.solver.bounds import Box
from hatvee.solver.lanes import state as codes
from hatvee.solver.lanes.driver import Driver
from hatvee.solver.lanes.families import Family
from hatvee.solver.lanes.probes import Neighbourhoods
from hatvee.solver.lanes.records import DOUBT, STATUS, Standing, read_variables, write_standing, write_variables
from hatvee.solver.outcomes import Ledger
from hatvee.solver.stopping import Verdict

PROBED = 2**11  # parts at once, which bounds the memory of their samples


class _Cohort(NamedTuple):
    """Some parts of the family, and their states."""

    parts: np.ndarray
    places: list[np.ndarray]  # as in a `Family`
    records: np.ndarray  # a column for each

    def chosen(self, which: np.ndarray) -> _Cohort:
        return _Cohort(self.parts[which], [own[which] for own in self.places], self.records.take(which, axis=1))

    def joined(self, other: _Cohort) -> _Cohort:
        places = list(map(np.append, self.places, other.places))
        return _Cohort(np.append(self.parts, other.parts), places, np.hstack([self.records, other.records]))


class Lanes:
    """The solve of one family."""

    def __init__(self, ledger: Ledger, family: Family):
        self._ledger = ledger
        self._family = family
        self._fields = family.layout.fields
        self._driver = _driver_for(family)(family, ledger.values, ledger.tolerance)
        self._is_lone = len(ledger.parts) == 1  # then the reason of its verdict is shown
        self._smooth: _Cohort | None = self._set_out()
        self._rough: _Cohort | None = None
        self._iteration = 0

    def advance(self, limit: int) -> np.ndarray:
        """Go on up to iteration `limit`. The result holds the parts that are handed over to the general loop."""
        iterations = range(self._iteration + 1, limit + 1)
        self._iteration = limit
        handed_over = np.zeros(0, np.int64)
        if self._smooth:
            self._smooth, handed_over = self._run(self._smooth, True, iterations)
        if self._rough:
            self._rough, more = self._run(self._rough, False, iterations)
            handed_over = np.append(handed_over, more)
        return handed_over

    def _set_out(self) -> _Cohort:
        """Parts with about as many rows go side by side, since a vector takes as long as its longest."""
        layout, parts, places, bundles = self._family
        system = self._ledger.system
        if not all(bundle.members.is_even for bundle in bundles):
            order = np.argsort(system.partition.row_counts[parts].astype(np.int16), kind="stable")
            parts = parts[order]
            places = [own[order] for own in places]
        records = np.zeros((layout.smooth_width if self._is_lone else layout.head_width, len(parts)))
        for M, own, params, tangents in zip(layout.manifolds, places, layout.params, layout.tangents, strict=True):
            columns = records[self._fields.point][params]
            read_variables(len(own), own, Constant(M.param_size), self._ledger.values[M], columns)
            if layout.partly_fixed:
                records[self._fields.fixed][tangents] = system.space.fixed_mask(M).take(own, axis=0).T
            if layout.bounded:
                box = system.space.boxes[M].picked(own) if M in layout.bounded else Box.unlimited((1, M.dof))
                records[self._fields.lower][tangents] = box.lower.T
                records[self._fields.upper][tangents] = box.upper.T
        return _Cohort(parts, places, records)

    def _run(self, cohort: _Cohort, smooth: bool, iterations: range) -> tuple[_Cohort | None, np.ndarray]:
        """Advance a cohort. The result holds what is left of it, and the parts that are handed over."""
        ledger = self._ledger
        parts = cohort.parts
        reached = self._driver.advance(parts, cohort.records, smooth, iterations)
        for iteration, cost in zip(iterations, reached.tolist(), strict=False):
            ledger.note_iteration(iteration, cost)
        unsettled = self._record(cohort)
        left, handed_over = self._sort_out(cohort) if unsettled else (None, parts[:0])
        if self._is_lone and ledger.converged[parts[0]]:
            ledger.finish(parts[0], self._verdict(cohort.records[:, 0].tolist()))
        return left, handed_over

    def _record(self, cohort: _Cohort) -> int:
        """Write to the ledger. The result counts the parts that have not converged beyond doubt."""
        ledger = self._ledger
        layout = self._family.layout
        parts, all_places, records = cohort
        for M, places, params in zip(layout.manifolds, all_places, layout.params, strict=True):
            columns = records[self._fields.point][params]
            write_variables(len(parts), places, Constant(M.param_size), ledger.values[M], columns)
        standing = Standing(ledger.running, ledger.converged, ledger.iterations, ledger.cost, ledger.start_cost)
        return write_standing(len(parts), parts, records, standing)

    def _sort_out(self, cohort: _Cohort) -> tuple[_Cohort | None, np.ndarray]:
        """Probe the doubtful parts, and pass on the rough ones. The result is that of `_run`."""
        status = cohort.records[STATUS]
        doubt = cohort.records[DOUBT]
        ended = status >= codes.WITHIN_TOLERANCE
        doubtful = ended & (doubt != codes.NO_DOUBT)
        probed = np.flatnonzero(doubtful & (doubt != codes.BLIND))
        for start in range(0, len(probed), PROBED):
            some = probed[start : start + PROBED]
            confirmed = some[self._confirm(cohort.chosen(some))]
            self._ledger.note_converged(cohort.parts[confirmed])
            doubtful[confirmed] = False
        self._admit_rough(cohort.chosen(np.flatnonzero(status == codes.ROUGH)))
        running = np.flatnonzero(status == codes.RUNNING)
        left = cohort.chosen(running) if len(running) else None
        return left, cohort.parts[doubtful | (status == codes.FAULTY)]

    def _admit_rough(self, cohort: _Cohort) -> None:
        """The full method sets out from the points of these parts."""
        if not len(cohort.parts):
            return
        layout = self._family.layout
        records = np.zeros((layout.width, len(cohort.parts)))
        records[: layout.head_width] = cohort.records[: layout.head_width]
        records[self._fields.status] = codes.RUNNING
        if layout.bounded:  # as in the general loop
            records[self._fields.damping] = trust_region.FIRST_DAMPING
        records[self._fields.trial] = records[self._fields.point]
        cohort = cohort._replace(records=records)
        self._rough = self._rough.joined(cohort) if self._rough else cohort

    @np.errstate(all="ignore")
    def _confirm(self, cohort: _Cohort) -> np.ndarray:
        """Which of these parts the probes find nothing at."""
        doubt = cohort.records[DOUBT]
        suspect = np.zeros(len(cohort.parts), bool)
        if (which := np.flatnonzero(doubt == codes.PLATEAU)).size:
            suspect[which] = self._around(cohort.chosen(which)).may_be_plateau()
        if (which := np.flatnonzero(doubt == codes.SADDLE)).size:
            suspect[which] = self._around(cohort.chosen(which)).may_be_saddle()
        if (which := np.flatnonzero(doubt == codes.SLOPE)).size:
            suspect[which] = self._around(cohort.chosen(which)).may_be_slope()
        if (which := np.flatnonzero(cohort.records[STATUS] == codes.STANDSTILL)).size:
            suspect[which] |= self._around(cohort.chosen(which)).has_slope()
        return ~suspect

    def _around(self, cohort: _Cohort) -> Neighbourhoods:
        layout = self._family.layout
        state = layout.unpack(cohort.records.T)
        return Neighbourhoods(self._driver, layout, cohort.parts, state, self._ledger.tolerance)

    def _verdict(self, record: list[float]) -> Verdict:
        fields = self._fields
        status = record[fields.status.start]
        cost = record[fields.cost.start]
        promised = record[fields.slope.start]
        if status == codes.WITHIN_TOLERANCE:
            return stopping.tolerance_verdict(promised, cost, self._ledger.tolerance)
        if status == codes.WITHIN_ROUNDING:
            return stopping.rounding_verdict(promised, record[fields.error.start])
        if status == codes.STANDSTILL:
            return stopping.standstill_verdict(self._ledger.tolerance)
        return stopping.exact_fit_verdict(cost, record[fields.start_cost.start])


def _driver_for(family: Family) -> type[Driver]:
    """Rows hold tensors only if they are meant to stay on a CUDA card."""
    if type(family.bundles[0].rows.data[-1]) is np.ndarray:
        return Driver
    from hatvee.solver.lanes.card import CardDriver

    return CardDriver
