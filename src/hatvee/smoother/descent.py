"""An update: Gauss-Newton on the rows whose linear models fail, and Levenberg-Marquardt on all if that goes astray."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.smoother import steps
from hatvee.smoother.core import Core, numbers_of, state_of
from hatvee.smoother.loops import raise_pending_error
from hatvee.smoother.records import DONE, ROOT
from hatvee.solver import stopping, trust_region
from hatvee.solver.stopping import Verdict
from hatvee.solver.system import FALLING

ROUNDS = 30  # of Gauss-Newton in one update, at most
PATIENCE = 3  # rounds that may end above the starting cost
SLACK = 1.1  # a cost is above another if it is so many times as high. First estimates make it wander a little.
TRIALS = 100  # of Levenberg-Marquardt
CANCELLATION = 1000 * stopping.EPSILON  # the relative error of a sum over all rows

STALLED = Verdict(False, "stalled: no step lowers the cost")
NO_SLOPE = Verdict(True, "no step lowers the cost, and it has no slope within the tolerance")


class RowFault(Exception):
    """A row cannot be used at the estimate. `rule` says why, with a place for the row's name."""

    def __init__(self, row: int, rule: str):
        self.row = row
        self.rule = rule


class Descent(NamedTuple):
    history: list[float]
    verdict: Verdict


def update(core: Core) -> bool:
    """Take in the edits, and say whether the estimate has converged. After an error, the new rows are still new."""
    heap = core.heap
    before = heap.status.cost[0]
    core.admit()
    try:
        finite = heap.calls[steps.relinearize]() == DONE
        start = before + heap.status.measured[0]
        if not finite:
            core.read_all()  # while the factor still stands
        if core.removed:
            core.drop_removed()
        if core.is_void and finite:
            finite = core.relinearize(core.rows())
            start = heap.status.measured[0]
        core.is_void = False
        converged = (finite and _gauss_newton(core, start)) or descend(core, None).verdict.converged
    except BaseException:
        core.restore()
        core.withdraw()
        core.void()
        heap.status.cost[0] = before
        raise
    core.new_rows = {}
    core.release_idle_forms()
    return converged


def _gauss_newton(core: Core, start: float) -> bool:
    """If this does not converge, it leaves the better of where it ended and where it began."""
    heap = core.heap
    ceiling = SLACK * start + steps.LEAST_COST
    for rounds in range(ROUNDS):
        if not core.factorize():
            break
        holds = heap.calls[steps.sweep]()
        if rounds:  # the sum decides from here on, and a single row that still misses is left to the next update
            holds = heap.members.miss[ROOT] <= heap.status.budget[0]
        cost = heap.status.cost[0]
        if not cost <= ceiling and (holds or rounds >= PATIENCE or not math.isfinite(cost)):
            break
        if holds or not heap.calls[steps.select]():
            return True
        if heap.calls[steps.relinearize]() != DONE:
            break
    else:
        return False
    core.restore()
    return False


def descend(core: Core, tolerance: float | None, trials: int = TRIALS) -> Descent:
    """Levenberg-Marquardt on the whole graph, until the `tolerance` is met, or else that of an update.

    After an error, the estimate and the checkpoint are as they were.
    """
    heap = core.heap
    places = [numbers_of(M, variables) for M, variables in core.variables_by_manifold().items()]
    states = [heap.graph.reals[state_of(own)] for own in places]
    heap.status.checkpoint[0] += 1
    core.is_void = False  # all is made again
    try:
        return _levenberg_marquardt(core, tolerance, trials)
    except BaseException:
        for own, state in zip(places, states, strict=True):
            heap.graph.reals[state_of(own)] = state
        heap.status.checkpoint[0] += 1
        core.void()
        raise
    finally:
        heap.status.damping[0] = 0.0
        heap.status.reference[0] = 0.0


def _levenberg_marquardt(core: Core, tolerance: float | None, trials: int) -> Descent:
    heap = core.heap
    rows = core.rows()
    raise_pending_error()
    if not core.relinearize(rows, moving=True):
        raise _fault(core)
    cost = heap.status.measured[0]
    history = [cost]
    damping = 0.0
    undamped_has_failed = False  # from the present point
    has_slope = True  # whether a lightly damped step from there has promised more than the tolerance
    verdict = Verdict(False, f"the trial steps reached their limit of {trials}")
    for _ in range(trials):
        heap.status.checkpoint[0] += 1
        heap.status.damping[0] = damping
        heap.status.reference[0] = cost
        finite = core.factorize()
        holds = finite and heap.calls[steps.sweep]()
        raise_pending_error()
        gained = cost - heap.status.measured[0] if finite else math.nan
        # Where a step fails badly these two nearly cancel, so their rounding error counts as promised too.
        promised = gained + heap.members.gap[ROOT] + CANCELLATION * abs(gained)

        if not damping:
            is_lower = cost - gained <= SLACK * cost + steps.LEAST_COST
            if tolerance is None and holds and is_lower:
                return Descent([*history, cost - gained], Verdict(True, "the linear model holds"))
            if found := _test_convergence(core, promised, gained, cost, tolerance or 0.0):
                if is_lower:
                    return Descent([*history, cost - gained], found)
                verdict = found
                core.restore()
                break

        if holds and core.priors:
            gained = promised  # with first estimates, the model's minimum is the goal, and not the cost's
        if trust_region.is_acceptable(gained, promised) and core.relinearize(rows, moving=True):
            cost = heap.status.measured[0]
            history.append(cost)
            undamped_has_failed = False
            damping = float(trust_region.damping_after_success(damping, gained, promised, 1.0))
            continue
        core.restore()
        core.relinearize(rows)
        undamped_has_failed |= not damping
        if damping <= 1:
            has_slope = not promised <= (tolerance or steps.TOLERANCE) * cost
        if damping < trust_region.MOST_DAMPING and not (damping and promised <= stopping.EPSILON * cost):
            damping = float(trust_region.damping_after_failure(damping))
        elif undamped_has_failed:
            # At a minimum where J loses rank, Gauss-Newton promises what is not there.
            verdict = STALLED if has_slope else NO_SLOPE
            break
        else:
            damping = 0.0  # only that step can show a minimum
    core.void()  # the undamped solution is not to be trusted
    heap.status.cost[0] = cost
    return Descent(history, verdict)


def _test_convergence(core: Core, promised: float, gained: float, cost: float, tolerance: float) -> Verdict | None:
    if stopping.within_tolerance(promised, gained, cost, tolerance):
        return stopping.tolerance_verdict(promised, cost, tolerance)
    last_digits = core.heap.graph.rows.rounding[list(core.forms)].sum()
    error = float(stopping.rounding_error(cost, last_digits)) + stopping.ZERO_COST
    return stopping.rounding_verdict(promised, error) if abs(promised) <= error else None


def _fault(core: Core) -> Exception:
    """Find the first row that is not finite at the estimate."""
    raise_pending_error()
    for form, rows in core.rows_by_form().items():
        params = core.params_of(rows)
        data = core.data_of(rows)
        try:
            found = form.evaluate(params, data)
            _, J = form.linearize(params, data)
        except InputError as error:
            return RowFault(int(rows[-1]), f"in %s, or another row of its function: {error}")
        moving = core.heap.graph.variables.width[core.variables_of(rows)] > 0
        columns = moving.repeat([M.dof for M in form.manifolds], axis=1)
        with np.errstate(all="ignore"):
            faults = {
                "the residual of %s, is not finite": (found.whitened**2).sum(axis=1),
                "the Jacobian of %s, is not finite": np.where(columns, (J * J).sum(axis=1), 0.0).sum(axis=1),
                "the loss of %s, falls or is not finite": np.where(found.weights >= FALLING, found.costs, np.nan),
            }
        for rule, numbers in faults.items():
            if len(wrong := np.flatnonzero(~np.isfinite(numbers))):
                return RowFault(int(rows[wrong[0]]), rule + " at the estimate")
    return InputError("the cost at the estimate overflows; scale the residuals down")
