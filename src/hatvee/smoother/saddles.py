"""Gauss-Newton stays wherever the slope is zero, as at a symmetric guess. A nudge shows if that is a minimum."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from hatvee.errors import InputError
from hatvee.groups.access import formulas_of
from hatvee.smoother import descent
from hatvee.smoother.core import Core, numbers_of, state_of
from hatvee.smoother.descent import Descent
from hatvee.smoother.forms import Form
from hatvee.smoother.loops import loop_of
from hatvee.smoother.steps import LEAST_COST, TOLERANCE

NUDGE = 0.1  # of a coordinate's noise, given all others,
LONGEST_NUDGE = 0.01  # but at most this part of its variable's size
ESCAPES = 4  # one after the other, at most
SAMPLES = 4  # nudges of each new row


def may_be_at_saddle(core: Core, rows: Iterable[int]) -> bool:
    """Whether one of these rows costs less after a nudge of the coordinates in which it has no slope."""
    rng = np.random.default_rng(0)
    by_form: dict[Form, list[int]] = defaultdict(list)
    for row in rows:
        by_form[core.forms[row]] += [row] * SAMPLES
    for form, listed in by_form.items():
        own = np.array(listed)
        params = core.params_of(own)
        data = core.data_of(own)
        ends = np.cumsum([M.dof for M in form.manifolds])
        flat = np.split(~core.jacobians_of(own).any(axis=1), ends[:-1], axis=1)
        nudged = []
        for M, x, variables, idle in zip(form.manifolds, params, core.variables_of(own).T, flat, strict=True):
            free = core.heap.graph.reals[numbers_of(M, variables).fixed] == 0
            nudge = (idle & free) * _longest(x) * rng.standard_normal(idle.shape)
            nudged.append(loop_of(formulas_of(M).plus_right).run([x, nudge])[0])
        try:
            costs = form.evaluate(params, data).costs
            if (form.evaluate(nudged, data).costs < (1 - 1e-9) * costs - LEAST_COST**2).any():
                return True
        except InputError:  # the nudge has left the residual's domain
            continue
    return False


def escape(core: Core, end: Descent, tolerance: float | None, trials: int = descent.TRIALS) -> Descent:
    """Nudge all variables and descend again, for as long as that leads clearly lower. Otherwise nothing moves."""
    rng = np.random.default_rng(0)
    for _ in range(ESCAPES):
        cost = end.history[-1]
        if not end.verdict.converged or cost <= LEAST_COST or not core.refresh():
            break
        core.read_all()
        places = [state_of(numbers_of(M, variables)) for M, variables in core.variables_by_manifold().items()]
        states = [core.heap.graph.reals[own] for own in places]
        is_lower = False
        try:
            _nudge(core, rng)
            again = descent.descend(core, tolerance, trials)
            is_lower = again.history[-1] < (1 - 2 * TOLERANCE) * cost
        except descent.RowFault:  # the nudge has left a residual's domain
            pass
        finally:
            if not is_lower:
                for own, state in zip(places, states, strict=True):
                    core.heap.graph.reals[own] = state
                core.void()
                core.heap.status.cost[0] = cost
        if not is_lower:
            break
        end = Descent([*end.history, *(each for each in again.history if each < cost)], again.verdict)
    return end


def _nudge(core: Core, rng: np.random.Generator) -> None:
    """Add a small random step to each free coordinate of the variables that have rows."""
    graph = core.heap.graph
    diagonal = np.zeros(len(graph.reals))  # of H, at the places of the steps
    for form, rows in core.rows_by_form().items():
        pairs = zip(form.manifolds, core.variables_of(rows).T, strict=True)
        steps = np.hstack([numbers_of(M, variables).step for M, variables in pairs])
        np.add.at(diagonal, steps, graph.rows.weight[rows, None] * np.square(core.jacobians_of(rows)).sum(axis=1))
    for M, variables in core.variables_by_manifold().items():
        variables = variables[graph.variables.first_row[variables] > 0]
        places = numbers_of(M, variables)
        with np.errstate(divide="ignore"):
            noise = np.sqrt(graph.status.typical[0] / diagonal[places.step])
        length = np.minimum(NUDGE * noise, _longest(graph.reals[places.origin]))
        graph.reals[places.step] += (graph.reals[places.fixed] == 0) * length * rng.standard_normal(length.shape)
    core.void()


def _longest(params: np.ndarray) -> np.ndarray:
    return LONGEST_NUDGE * np.maximum(np.linalg.norm(params, axis=1, keepdims=True), 1.0)
