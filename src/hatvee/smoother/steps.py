"""The steps of an update, apart from the ordering and the factorisation. `descent` puts them in sequence."""

from __future__ import annotations

from hatvee.native.kernels import inline, kernel
from hatvee.native.kernels.basics import at, prefetch, short_loop
from hatvee.native.kernels.short import copy
from hatvee.smoother.evaluation import (
    ask_for_estimate,
    check_jacobians,
    compute_estimates,
    evaluate,
    is_anchored,
    linearize,
)
from hatvee.smoother.fronts import matrix_of
from hatvee.smoother.records import DONE, FAILED, PRIOR, ROOT, Graph, data_of, new_mark, numbers_of, variables_of
from hatvee.smoother.substitution import resolve, save_state, substitute
from hatvee.smoother.tree import add_up_tests, dissolve, is_front, link_row, list_rows, unlink_row

TOLERANCE = 1e-4  # the part of the cost that the misses of all rows may add up to
WINDOWS = 4.0  # in that cost, the marginalised rows count for at most so many times the present ones
ROW_TOLERANCE = 0.05  # the part of a typical row's cost that one row may miss by, however large the map
LEFT = 0.25  # the part of either tolerance that is left after a new linearization
LEAST_COST = 1e-9  # the tolerances of an exact fit are those of this cost
FELT = 25.0  # a change of a step is passed on if it alone would change the variable's rows by so many typical costs
BEHIND = 30.0  # a θ is far behind its estimate if its step alone changes them by so many
LATE = 64  # variables, at most, that an update has eliminated last


@kernel
def admit(g: Graph) -> None:
    """Begin an update: link the new rows to their variables, and list them for `relinearize`."""
    g.status.update[0] += 1
    touches = 0
    for k in range(g.status.new_rows[0]):
        row = g.work.new_rows[k]
        g.work.rows[k] = row
        link_row(g, row)
        form = g.members.form[row]
        g.rows.residual[row] = data_of(g, row) + (g.members.height[row] if form == PRIOR else g.forms.data[form])
        for slot in range(g.members.count[row]):
            v = variables_of(g, row)[slot]
            resolve(g, v)
            if g.variables.touched[v] != g.status.update[0]:
                g.variables.touched[v] = g.status.update[0]
                g.variables.touches[v] = 0
            g.variables.touches[v] += 1
        touches += g.members.count[row]
    g.status.idle[0] = False
    g.status.hub[0] = 1 + touches // LATE
    g.status.checkpoint[0] += 1
    g.status.rows[0] = g.status.new_rows[0]
    g.status.moving[0] = False
    g.status.measuring[0] = True


@kernel
def drop(g: Graph) -> None:
    """Take out the listed rows."""
    for k in range(g.status.rows[0]):
        row = g.work.rows[k]
        dissolve(g, g.members.owner[row])
        unlink_row(g, row)


@kernel
def read(g: Graph) -> None:
    """Bring the estimates of the listed variables up to date."""
    for k in range(g.status.variables[0]):
        resolve(g, g.work.variables[k])
        ask_for_estimate(g, g.work.variables[k])
    compute_estimates(g)


@kernel
def relinearize(g: Graph) -> int:
    """Give the listed rows new models, and dissolve the fronts that hold the old ones. Fails unless all are finite."""
    count = _move_origins(g) if g.status.moving[0] else g.status.rows[0]
    finite = linearize(g, count)
    kept = 0
    for k in range(count):
        row = g.work.rows[k]
        dissolve(g, g.members.owner[row])
        form = g.members.form[row]
        if g.status.measuring[0] or (form != PRIOR and (g.forms.loss[form] or is_anchored(g, row))):
            g.work.rows[kept] = row
            kept += 1
    evaluate(g, kept, True)
    return DONE if finite and 0 * g.status.measured[0] == 0 else FAILED


@inline
def _move_origins(g: Graph) -> int:
    """θ = x, for the variables of the listed rows. All their other rows join the list, whose length is the result.

    A row between a θ that has moved and one that is far behind would miss in turn, so such neighbours move too.
    An anchored θ moves only for a row that is strained.
    """
    mark = new_mark(g)
    chosen = g.status.rows[0]
    count = chosen
    moving = 0
    for k in range(chosen):
        short_loop()
        g.members.seen[g.work.rows[k]] = mark
    k = 0
    while k < count:
        row = g.work.rows[k]
        for slot in range(g.members.count[row]):
            v = variables_of(g, row)[slot]
            may_move = g.variables.width[v] and (g.rows.strained[row] or not g.variables.anchored[v])
            if may_move and g.variables.seen[v] != mark and (k < chosen or _is_far(g, v)):
                g.variables.seen[v] = mark
                g.work.variables[moving] = v
                moving += 1
                ask_for_estimate(g, v)
                count = list_rows(g, g.variables.first_row[v], mark, count)
                count = list_rows(g, g.variables.first_prior[v], mark, count)
        k += 1
    compute_estimates(g)

    for k in range(moving):
        v = g.work.variables[k]
        save_state(g, v)
        numbers = numbers_of(g, v)
        copy(g.variables.size[v], numbers.estimate, numbers.origin)
        for c in range(g.variables.dof[v]):
            short_loop()
            numbers.travel[c] += g.variables.anchored[v] * numbers.step[c]
            numbers.step[c] = 0.0
            numbers.published[c] = 0.0
    return count


@inline
def _is_far(g: Graph, v: int) -> bool:
    """Whether a variable's own step would change its rows by much."""
    front = g.variables.front[v]
    if not (front and g.fronts.matrix[front]):
        return False
    diagonal = at(matrix_of(g, front).diagonal, g.variables.column[v])
    step = numbers_of(g, v).step
    change = 0.0
    for c in range(g.variables.dof[v]):
        short_loop()
        change += diagonal[c] * step[c] ** 2
    return change > BEHIND * g.status.typical[0]


@kernel
def sweep(g: Graph) -> bool:
    """Substitute back for as far as the change is felt, and test the rows there. True if the linear model holds."""
    status = g.status
    cost = max(status.reference[0] or g.members.cost[ROOT] - status.spent[0], LEAST_COST)
    status.budget[0] = TOLERANCE * (cost + min(max(status.spent[0], 0.0), WINDOWS * cost))
    status.typical[0] = cost / max(status.row_count[0], 1)
    status.pinned[0] = False
    rows = 0
    fronts = 0
    depth = 1
    g.work.stack[0] = ROOT
    while depth:
        depth -= 1
        front = g.work.stack[depth]
        g.work.fronts[fronts] = front
        fronts += 1
        if front != ROOT:
            substitute(g, front)
            _publish(g, front)
        member = g.fronts.first[front]
        while member:
            prefetch(at(g.reals, g.members.next[member]), 4 * 8)
            if not is_front(g, member):
                if g.rows.untested[member] or _feels_change(g, member):
                    g.work.rows[rows] = member
                    rows += 1
            elif not g.fronts.solved[member] or _feels_change(g, member):
                g.work.stack[depth] = member
                depth += 1
            member = g.members.next[member]

    check_jacobians(g, evaluate(g, rows, False))
    add_up_tests(g, g.work.fronts, fronts)
    status.cost[0] = g.members.cost[ROOT] + g.members.gap[ROOT] - status.spent[0] + 0 * status.measured[0]
    return g.members.miss[ROOT] <= status.budget[0] and g.members.worst[ROOT] <= ROW_TOLERANCE * status.typical[0]


@inline
def _publish(g: Graph, front: int) -> None:
    """Note which pivots have moved. The measure is the change of their rows, so it does not depend on units.

    Rows that have passed their test at one step are trusted for as far again.
    """
    diagonal = matrix_of(g, front).diagonal
    for k in range(g.members.pivots[front]):
        v = variables_of(g, front)[k]
        if not v:
            continue
        numbers = numbers_of(g, v)
        change = 0.0
        tested = 0.0
        for c in range(g.variables.dof[v]):
            short_loop()
            stiffness = diagonal[g.variables.column[v] + c]
            if not stiffness and not numbers.fixed[c] and g.variables.touched[v] == g.status.update[0]:
                g.status.idle[0] = True
            change += stiffness * (numbers.step[c] - numbers.published[c]) ** 2
            tested += stiffness * numbers.published[c] ** 2
        if change > FELT * g.status.typical[0] + tested:
            g.variables.moved[v] = g.status.epoch[0]
            copy(g.variables.dof[v], numbers.step, numbers.published)


@inline
def _feels_change(g: Graph, member: int) -> bool:
    for k in range(g.members.pivots[member], g.members.count[member]):
        short_loop()
        if g.variables.moved[variables_of(g, member)[k]] == g.status.epoch[0]:
            return True
    return False


@kernel
def select(g: Graph) -> int:
    """List the rows that miss most, until the rest are well within the tolerances. Counts them."""
    allowed = LEFT * g.status.budget[0]
    threshold = min(allowed, LEFT * ROW_TOLERANCE * g.status.typical[0])
    count = 0
    while True:
        fronts = 1
        g.work.fronts[0] = ROOT
        k = 0
        while k < fronts:
            member = g.fronts.first[g.work.fronts[k]]
            while member:
                if g.members.worst[member] > threshold and is_front(g, member):
                    g.work.fronts[fronts] = member
                    fronts += 1
                elif g.members.worst[member] > threshold:
                    g.members.miss[member] = 0.0
                    g.members.worst[member] = 0.0
                    g.work.rows[count] = member
                    count += 1
                member = g.members.next[member]
            k += 1
        add_up_tests(g, g.work.fronts, fronts)
        if not g.members.miss[ROOT] > allowed:
            break
        threshold /= 3
    g.status.rows[0] = count
    g.status.moving[0] = True
    g.status.measuring[0] = False
    return count
