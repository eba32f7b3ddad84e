"""Marginalising one variable: its rows become a prior on their other variables, which is a row of any size.

The prior is r + R (travel + δ), so it is linear in x ⊖ x̄. It comes from Givens rotations of the rows' own Jacobians,
which reveal the rank, so it says nothing of a direction that they leave free. Its variables are anchored: all their
later Jacobians are taken at these first estimates, and so agree with R on which directions those are.
"""

from __future__ import annotations

import math

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import at, short_loop
from hatvee.native.kernels.simd import dot
from hatvee.smoother.evaluation import times_jacobian
from hatvee.smoother.fronts import matrix_of
from hatvee.smoother.records import (
    DONE,
    PRIOR,
    ROOT,
    SHORT_OF_WORKSPACE,
    Graph,
    data_of,
    new_mark,
    numbers_of,
    variables_of,
)
from hatvee.smoother.tree import attach, delete, dissolve, hand_over, link_row, list_rows, sort, unlink_row
from hatvee.sparse.givens import rotate

NEGLIGIBLE = 1e-11  # an entry below this part of its column's norm is rounding


@kernel
def gather(g: Graph) -> None:
    """List the subject's rows and their other variables. Priors on those alone join in, so that none pile up."""
    subject = g.status.subject[0]
    mark = new_mark(g)
    rows = list_rows(g, g.variables.first_prior[subject], mark, 0)
    rows = list_rows(g, g.variables.first_row[subject], mark, rows)
    g.variables.seen[subject] = mark
    count = 0
    width = 0
    for k in range(rows):
        row = g.work.rows[k]
        for slot in range(g.members.count[row]):
            short_loop()
            v = variables_of(g, row)[slot]
            if g.variables.width[v] and g.variables.seen[v] != mark:
                g.variables.seen[v] = mark
                g.work.variables[count] = v
                count += 1
                width += g.variables.width[v]
    sort(g.work.variables, count)

    for k in range(count):
        link = g.variables.first_prior[g.work.variables[k]]
        while link:
            prior = g.links.row[link]
            if g.members.seen[prior] != mark and _lies_within(g, prior, mark):
                g.members.seen[prior] = mark
                g.work.rows[rows] = prior
                rows += 1
            link = g.links.next[link]
    g.status.rows[0] = rows
    g.status.variables[0] = count
    g.status.width[0] = width


@inline
def _lies_within(g: Graph, row: int, mark: int) -> bool:
    for slot in range(g.members.count[row]):
        short_loop()
        v = variables_of(g, row)[slot]
        if g.variables.width[v] and g.variables.seen[v] != mark:
            return False
    return True


@kernel
def condense(g: Graph) -> int:
    """Put `status.prior` in the place of the rows that were gathered. It is 0 if they have no other variable."""
    subject = g.status.subject[0]
    own = g.variables.width[subject]
    n = own + g.status.width[0]
    g.status.needed[0] = (n + 2) * (n + 1)
    if g.status.needed[0] > g.status.workspace[0]:
        return SHORT_OF_WORKSPACE
    g.variables.start[subject] = 0
    column = own
    for k in range(g.status.variables[0]):
        short_loop()
        g.variables.start[g.work.variables[k]] = column
        column += g.variables.width[g.work.variables[k]]

    constant = _triangulate(g, n)
    prior = g.status.prior[0]
    front = g.variables.front[subject]
    is_leaf = prior > 0 and _is_leaf(g, subject)
    g.status.disturbed[0] |= not is_leaf
    for k in range(g.status.rows[0]):
        row = g.work.rows[k]
        constant += g.rows.offset[row]
        if g.members.form[row] == PRIOR:
            g.status.spent[0] -= g.rows.offset[row]
        if not is_leaf:
            dissolve(g, g.members.owner[row])
        unlink_row(g, row)
    if not prior:
        g.status.retired[0] += constant
        return DONE

    g.status.spent[0] += constant
    _write_prior(g, prior, own, n, constant)
    link_row(g, prior)
    if is_leaf:
        attach(g, prior, front)
        _vacate(g, front, subject)
    else:
        for k in range(g.status.variables[0]):
            dissolve(g, g.variables.front[g.work.variables[k]])
        attach(g, prior, ROOT)
    return DONE


@inline
def _triangulate(g: Graph, n: int) -> float:
    """Rotate the rows [J r] into a triangle of n rows in `work.dense`, and give the cost that is left over.

    After the triangle comes the size below which each column's entries are rounding.
    """
    for i in range((n + 2) * (n + 1)):
        g.work.dense[i] = 0.0
    negligible = at(g.work.dense, n * (n + 1))
    y = at(negligible, n + 1)
    for k in range(g.status.rows[0]):
        for i in range(g.members.height[g.work.rows[k]]):
            _unpack(g, g.work.rows[k], i, n, y)
            for c in range(n):
                negligible[c] += y[c] ** 2
    for c in range(n):
        negligible[c] = NEGLIGIBLE * math.sqrt(negligible[c])

    left_over = 0.0
    for k in range(g.status.rows[0]):
        # From its last row up, a triangular prior is rotated only in the subject's columns.
        for i in range(g.members.height[g.work.rows[k]] - 1, -1, -1):
            _unpack(g, g.work.rows[k], i, n, y)
            for c in range(n):
                R = at(g.work.dense, c * (n + 2))
                if abs(y[c]) > (0.0 if R[0] else negligible[c]):
                    rotate(n + 1 - c, R, at(y, c))
            left_over += y[n] ** 2
    return left_over


@inline
def _unpack(g: Graph, row: int, i: int, n: int, y: Pointer) -> None:
    """One weighted line of a row's model, in the triangle's columns."""
    for c in range(n):
        y[c] = 0.0
    scale = math.sqrt(g.rows.weight[row])
    r = at(g.reals, g.rows.residual[row])
    y[n] = scale * r[i]
    J = at(r, g.members.height[row] + i * g.members.width[row])
    for slot in range(g.members.count[row]):
        v = variables_of(g, row)[slot]
        fixed = numbers_of(g, v).fixed
        for c in range(g.variables.width[v]):
            short_loop()
            y[g.variables.start[v] + c] += scale * J[c] * (1 - fixed[c])
        J = at(J, g.variables.dof[v])


@inline
def _write_prior(g: Graph, prior: int, own: int, n: int, constant: float) -> None:
    """From the rows of the triangle that lie below the subject's own, and are not empty."""
    for k in range(g.status.variables[0]):
        short_loop()
        variables_of(g, prior)[k] = g.work.variables[k]
        g.variables.anchored[g.work.variables[k]] = True
    height = 0
    for j in range(own, n):
        short_loop()
        height += g.work.dense[j * (n + 2)] != 0
    g.members.height[prior] = height
    g.members.width[prior] = n - own
    g.rows.residual[prior] = data_of(g, prior) + height
    g.rows.weight[prior] = 1.0
    g.rows.offset[prior] = constant

    negligible = at(g.work.dense, n * (n + 1))
    r = at(g.reals, g.rows.residual[prior])
    i = 0
    for j in range(own, n):
        R = at(g.work.dense, j * (n + 1))
        if R[j]:
            J = at(r, height + i * (n - own))
            for c in range(own, n):
                J[c - own] = R[c] if c >= j and abs(R[c]) > negligible[c] else 0.0
            r[i] = R[n]
            i += 1
    g.members.cost[prior] = dot(height, r, r) + constant
    travelled = times_jacobian(g, prior, True)
    for i in range(height):
        short_loop()
        g.reals[data_of(g, prior) + i] = r[i] - travelled[i]


# Marginalising changes no other variable's solution. So where the prior fits the tree, the factor stays as it is.


@inline
def _is_leaf(g: Graph, subject: int) -> bool:
    """Whether the subject's front owns all the gathered rows, and holds none of its coordinates."""
    front = g.variables.front[subject]
    if not front:
        return False
    for k in range(g.status.rows[0]):
        short_loop()
        if g.members.owner[g.work.rows[k]] != front:
            return False
    F = matrix_of(g, front)
    for c in range(g.variables.width[subject]):
        short_loop()
        if not F.values[(g.variables.column[subject] + c) * (F.height + 1)]:
            return False
    return True


@inline
def _vacate(g: Graph, front: int, subject: int) -> None:
    """Strike the subject from its front. A front with no pivot left is no longer needed."""
    pivots = variables_of(g, front)
    left = 0
    for k in range(g.members.pivots[front]):
        short_loop()
        if pivots[k] == subject:
            pivots[k] = 0
        left += pivots[k] != 0
    if not left:
        hand_over(g, front, g.members.owner[front])
        delete(g, front)
