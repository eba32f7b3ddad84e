"""Running formulas on rows and variables: x = θ ⊕ δ, the linear model of a row, and the test of that model.

Items wait in a queue at their form, and go through its compiled loop in batches.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hatvee.native.kernels import Pointer, inline
from hatvee.native.kernels.basics import address_of, at, prefetch, run_loop, short_loop
from hatvee.native.kernels.short import copy
from hatvee.native.kernels.simd import dot
from hatvee.smoother.records import (
    BATCH_WORDS,
    LONGEST_BATCH,
    PRIOR,
    SHORTEST_BATCH,
    Graph,
    data_of,
    numbers_of,
    variables_of,
)
from hatvee.solver.stopping import EPSILON
from hatvee.solver.system import FALLING

SQUARE, COST, WEIGHT = -3, -2, -1  # in an item, from its output
STALE = 1e100  # the miss of a row that must be linearized again, whatever its residual says
CANCELLATION = 1e-14  # the part of ‖J δ‖² that a solve loses, and only a new linearization finds
FAR = 9.0  # a row's Jacobian is checked once ‖J δ‖² is so many typical costs,
DRIFT = 0.1  # and is stale if a column has changed by this part


class _Batch(NamedTuple):
    """The items of one form in `work.batch`."""

    form: int
    length: int
    size: int  # of an item


@inline
def _enqueue(g: Graph, item: int, form: int, queued: Pointer) -> None:
    if not g.forms.waiting[form]:
        g.forms.next[form] = g.status.queue[0]
        g.status.queue[0] = form
    queued[item] = g.forms.waiting[form]
    g.forms.waiting[form] = item


@inline
def _next_batch(g: Graph, queued: Pointer) -> _Batch:
    form = g.status.queue[0]
    size = g.forms.size[form]
    item = g.forms.waiting[form]
    count = 0
    while item and (count < SHORTEST_BATCH or count & 7 or (count * size < BATCH_WORDS and count < LONGEST_BATCH)):
        g.work.batch[count] = item
        count += 1
        item = queued[item]
    g.forms.waiting[form] = item
    if not item:
        g.status.queue[0] = g.forms.next[form]
    return _Batch(form, count, size)


@inline
def _output(g: Graph, batch: _Batch, i: int) -> Pointer:
    return at(g.work.items, i * batch.size + g.forms.output[batch.form])


@inline
def _run(g: Graph, batch: _Batch, formula: int, output: int) -> None:
    """Its first result is at this offset from the item's output. That stays NaN if the formula is cut short."""
    operands = g.integers[formula + 1]
    strides = at(g.work.operands, operands)
    for k in range(operands):
        short_loop()
        g.work.operands[k] = address_of(at(g.work.items, g.integers[formula + 2 + k]))
        strides[k] = 8 * batch.size
    _output(g, batch, 0)[output] = math.nan
    run_loop(g.integers[formula], 0, batch.length, g.work.operands, strides)


# Variables


@inline
def ask_for_estimate(g: Graph, v: int) -> None:
    if g.variables.retracted[v] < g.status.epoch[0]:
        g.variables.retracted[v] = g.status.epoch[0]
        _enqueue(g, v, g.variables.form[v], g.variables.queued)


@inline
def compute_estimates(g: Graph) -> None:
    while g.status.queue[0]:
        batch = _next_batch(g, g.variables.queued)
        size = g.variables.size[g.work.batch[0]]
        dof = g.variables.dof[g.work.batch[0]]
        for i in range(batch.length):
            copy(size + dof, numbers_of(g, g.work.batch[i]).origin, at(g.work.items, i * batch.size))
        _run(g, batch, g.forms.evaluate[batch.form], 0)
        for i in range(batch.length):
            copy(size, _output(g, batch, i), numbers_of(g, g.work.batch[i]).estimate)


# Rows


@inline
def _next_rows(g: Graph, at_estimate: bool) -> _Batch:
    """A batch of rows, with their variables' x or θ and their data laid out."""
    batch = _next_batch(g, g.rows.queued)
    for i in range(batch.length):
        row = g.work.batch[i]
        prefetch(at(g.reals, g.rows.residual[row]), g.members.height[row] * (1 + g.members.width[row]))
        item = at(g.work.items, i * batch.size)
        for slot in range(g.members.count[row]):
            v = variables_of(g, row)[slot]
            numbers = numbers_of(g, v)
            copy(g.variables.size[v], numbers.estimate if at_estimate else numbers.origin, item)
            item = at(item, g.variables.size[v])
        copy(g.forms.data[batch.form], at(g.reals, data_of(g, row)), item)
    return batch


@inline
def is_anchored(g: Graph, row: int) -> bool:
    anchored = 0
    for slot in range(g.members.count[row]):
        short_loop()
        anchored |= g.variables.anchored[variables_of(g, row)[slot]]
    return anchored > 0


@inline
def times_jacobian(g: Graph, row: int, travel: bool) -> Pointer:
    """J δ, or J times the travel, in `work.vector`."""
    m = g.members.height[row]
    D = g.members.width[row]
    delta = at(g.work.vector, m)
    column = 0
    for slot in range(g.members.count[row]):
        v = variables_of(g, row)[slot]
        numbers = numbers_of(g, v)
        copy(g.variables.dof[v], numbers.travel if travel else numbers.step, at(delta, column))
        column += g.variables.dof[v]
    J = at(g.reals, g.rows.residual[row] + m)
    for i in range(m):
        g.work.vector[i] = dot(D, at(J, i * D), delta)
    return g.work.vector


@inline
def _reset_model(g: Graph, row: int) -> None:
    r = at(g.reals, g.rows.residual[row])
    g.members.cost[row] = g.rows.weight[row] * dot(g.members.height[row], r, r) + g.rows.offset[row]
    g.members.gap[row] = 0.0
    g.members.miss[row] = 0.0
    g.members.worst[row] = 0.0
    g.rows.untested[row] = True


@inline
def linearize(g: Graph, count: int) -> bool:
    """Give the first rows of `work.rows` their r and J at θ, with weight 1. False if any is not finite."""
    for k in range(count):
        row = g.work.rows[k]
        if g.members.form[row] == PRIOR:
            change = times_jacobian(g, row, True)
            for i in range(g.members.height[row]):
                short_loop()
                g.reals[g.rows.residual[row] + i] = g.reals[data_of(g, row) + i] + change[i]
            _reset_model(g, row)
        else:
            _enqueue(g, row, g.members.form[row], g.rows.queued)

    total = 0.0
    while g.status.queue[0]:
        batch = _next_rows(g, False)
        _run(g, batch, g.forms.linearize[batch.form], 0)
        m = g.forms.height[batch.form]
        D = g.forms.width[batch.form]
        for i in range(batch.length):
            row = g.work.batch[i]
            r = _output(g, batch, i)
            _clear_fixed_columns(g, row, at(r, m))
            copy(m * (1 + D), r, at(g.reals, g.rows.residual[row]))
            params = at(g.work.items, i * batch.size)
            magnitude = dot(g.forms.output[batch.form] + SQUARE - g.forms.data[batch.form], params, params)
            g.rows.rounding[row] = (4 * EPSILON) ** 2 * magnitude * dot(m * D, at(r, m), at(r, m))
            g.rows.weight[row] = 1.0
            g.rows.offset[row] = 0.0
            g.rows.checked[row] = 0.0
            g.rows.strained[row] = False
            _reset_model(g, row)
            total += g.members.cost[row] + g.rows.rounding[row]
    return math.isfinite(total)


@inline
def _clear_fixed_columns(g: Graph, row: int, J: Pointer) -> None:
    """The derivatives in a variable that is wholly fixed need not be finite."""
    for slot in range(g.members.count[row]):
        v = variables_of(g, row)[slot]
        if not g.variables.width[v]:
            for i in range(g.members.height[row]):
                for c in range(g.variables.dof[v]):
                    short_loop()
                    J[i * g.members.width[row] + c] = 0.0
        J = at(J, g.variables.dof[v])


@inline
def evaluate(g: Graph, count: int, adopting: bool) -> int:
    """Evaluate the first rows of `work.rows` at the estimate, and sum their costs in `status.measured`.

    Each row's model either adopts what is found, or is tested against it. A test lists in `work.rows` the rows whose
    Jacobians are due for a check, and counts them.
    """
    cost = 0.0
    for k in range(count):
        row = g.work.rows[k]
        for slot in range(g.members.count[row]):
            ask_for_estimate(g, variables_of(g, row)[slot])
    compute_estimates(g)
    for k in range(count):
        row = g.work.rows[k]
        if g.members.form[row] == PRIOR:
            change = times_jacobian(g, row, False)
            for i in range(g.members.height[row]):
                short_loop()
                cost += (g.reals[g.rows.residual[row] + i] + change[i]) ** 2
            g.rows.untested[row] = adopting
        else:
            _enqueue(g, row, g.members.form[row], g.rows.queued)

    due = 0
    while g.status.queue[0]:
        batch = _next_rows(g, True)
        _run(g, batch, g.forms.evaluate[batch.form], 0)
        for i in range(batch.length):
            r = _output(g, batch, i)
            r[SQUARE] = dot(g.forms.height[batch.form], r, r)
            r[COST] = r[SQUARE]
            r[WEIGHT] = 1.0
        if g.forms.loss[batch.form]:
            _run(g, batch, g.forms.loss[batch.form], COST)
        for i in range(batch.length):
            row = g.work.batch[i]
            r = _output(g, batch, i)
            cost += r[COST] + 0 * r[SQUARE] if r[WEIGHT] >= FALLING else math.nan
            r[WEIGHT] = max(r[WEIGHT], 0.0)
            if adopting:
                _adopt(g, row, r)
            elif _test(g, row, r):
                g.work.rows[due] = row
                due += 1
    g.status.measured[0] = cost
    return due


@inline
def _adopt(g: Graph, row: int, found: Pointer) -> None:
    """Take the weight from the estimate. Where θ is anchored, take the residual from there too, and keep only J."""
    g.rows.weight[row] = found[WEIGHT]
    g.rows.offset[row] = found[COST] - found[WEIGHT] * found[SQUARE]
    if is_anchored(g, row):
        r = at(g.reals, g.rows.residual[row])
        change = times_jacobian(g, row, False)
        strain = 0.0
        distance = 0.0
        for i in range(g.members.height[row]):
            short_loop()
            strain += (found[i] - change[i] - r[i]) ** 2
            distance += change[i] ** 2
            r[i] = found[i] - change[i]
        strain += CANCELLATION * distance - g.rows.rounding[row]
        g.rows.strained[row] = found[WEIGHT] * strain > g.status.typical[0]
        g.rows.checked[row] = distance
    _reset_model(g, row)


@inline
def _test(g: Graph, row: int, found: Pointer) -> bool:
    """Compare the pull w r of the row with that of its model. True if its Jacobian is due for a check."""
    r = at(g.reals, g.rows.residual[row])
    change = times_jacobian(g, row, False)
    weight = g.rows.weight[row]
    miss = 0.0
    predicted = 0.0
    distance = 0.0
    for i in range(g.members.height[row]):
        short_loop()
        miss += (found[WEIGHT] * found[i] - weight * (r[i] + change[i])) ** 2
        predicted += (r[i] + change[i]) ** 2
        distance += change[i] ** 2
    if miss:
        miss = max(miss / max(weight, found[WEIGHT]) - g.rows.rounding[row], 0.0)
    if g.rows.strained[row]:
        miss += STALE
    elif not is_anchored(g, row):
        miss += CANCELLATION * weight * distance
    g.members.gap[row] = found[COST] - (weight * predicted + g.rows.offset[row])
    g.members.miss[row] = miss
    g.members.worst[row] = miss
    g.rows.untested[row] = False

    is_far = weight * distance > FAR * g.status.typical[0] + g.rows.rounding[row]
    if is_far and distance > 4 * g.rows.checked[row]:
        g.rows.checked[row] = distance
        return True
    return False


@inline
def check_jacobians(g: Graph, count: int) -> None:
    """Mark as stale those of the first rows of `work.rows` whose J has changed.

    A residual can follow its model along the step and still have turned across it, which a covariance would show.
    """
    for k in range(count):
        row = g.work.rows[k]
        _enqueue(g, row, g.members.form[row], g.rows.queued)
    while g.status.queue[0]:
        batch = _next_rows(g, True)
        _run(g, batch, g.forms.linearize[batch.form], 0)
        m = g.forms.height[batch.form]
        D = g.forms.width[batch.form]
        for i in range(batch.length):
            row = g.work.batch[i]
            old = at(g.reals, g.rows.residual[row] + m)
            new = at(_output(g, batch, i), m)
            _clear_fixed_columns(g, row, new)
            for c in range(D):
                change = 0.0
                size = 0.0
                for j in range(c, m * D, D):
                    short_loop()
                    change += (new[j] - old[j]) ** 2
                    size += new[j] ** 2
                if change > DRIFT**2 * size:
                    g.members.miss[row] += STALE
                    g.members.worst[row] = STALE
                    break
