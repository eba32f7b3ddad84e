"""Solves with the factor: back from the root for the steps, and forward to it for covariances."""

from __future__ import annotations

import math

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import PADDING, at, short_loop
from hatvee.native.kernels.product import add_product
from hatvee.native.kernels.short import copy
from hatvee.native.kernels.simd import COLUMNS, dot
from hatvee.smoother.fronts import matrix_of
from hatvee.smoother.records import (
    DONE,
    ROOT,
    SHORT_OF_WORKSPACE,
    Graph,
    columns_of,
    new_mark,
    numbers_of,
    variables_of,
)
from hatvee.sparse.interface import ROUNDING

LEAK = 1e-3  # a variance is in doubt if a held pivot as small as rounding would add this part to it,
CONDITION = 1e11  # or if it is so many times what it would be with all other variables known


@inline
def save_state(g: Graph, v: int) -> None:
    """Call this before a variable's state changes."""
    if g.variables.saved[v] != g.status.checkpoint[0]:
        g.variables.saved[v] = g.status.checkpoint[0]
        numbers = numbers_of(g, v)
        copy(g.variables.size[v] + 2 * g.variables.dof[v], numbers.origin, numbers.saved)


@inline
def substitute(g: Graph, front: int) -> None:
    """The steps of a front's pivots, from those of its separator. A held coordinate keeps its step."""
    F = matrix_of(g, front)
    own = variables_of(g, front)
    columns = columns_of(g, front)
    y = g.work.vector
    for k in range(g.members.count[front]):
        if own[k]:
            copy(columns[k + 1] - columns[k], numbers_of(g, own[k]).step, at(y, columns[k]))
    y[F.width] = 1.0

    sums = at(y, F.width + 1)
    for end in range(F.eliminated, 0, -COLUMNS):
        first = max(end - COLUMNS, 0)
        for j in range(first, end):
            sums[j - first] = dot(F.width + 1 - end, at(F.values, j * F.height + end), at(y, end))
        for j in range(end - 1, first - 1, -1):
            column = at(F.values, j * F.height)
            total = sums[j - first]
            for i in range(end - 1, j, -1):
                short_loop()
                total += column[i] * y[i]
            if column[j]:
                y[j] = -total * column[j]

    for k in range(g.members.pivots[front]):
        if own[k]:
            save_state(g, own[k])
            step = numbers_of(g, own[k]).step
            for c in range(columns[k + 1] - columns[k]):
                short_loop()
                step[c] = y[columns[k] + c]
    g.fronts.solved[front] = g.status.epoch[0]


@inline
def resolve(g: Graph, v: int) -> None:
    """Bring a variable's step up to date with the factor."""
    count = 0
    front = 0 if g.status.pinned[0] else g.variables.front[v]
    while front and front != ROOT and g.fronts.solved[front] != g.status.epoch[0]:
        g.work.stack[count] = front
        count += 1
        front = g.members.owner[front]
    for k in range(count - 1, -1, -1):
        substitute(g, g.work.stack[k])


# Covariances


@kernel
def spread(g: Graph) -> int:
    """BᵀH⁻¹B = YᵀY with Y = L⁻¹B, for each of some groups of variables.

    `work.dense` holds each group's B by rows, with a row for each coordinate of its variables, and then gets the
    results. One that the factor cannot vouch for begins with NaN.
    """
    k = g.status.width[0]
    arity = g.status.variables[0]
    height = 0
    for slot in range(arity):
        height += g.variables.dof[g.work.variables[slot]]
    results = g.status.groups[0] * height * k
    scratch = results + g.status.groups[0] * k * k

    for group in range(g.status.groups[0]):
        variables = at(g.work.variables, group * arity)
        count, coordinates = _list_paths(g, variables, arity)
        g.status.needed[0] = scratch + (2 + coordinates) * k + PADDING
        if g.status.needed[0] > g.status.workspace[0]:
            return SHORT_OF_WORKSPACE
        leaks = at(g.work.dense, scratch)
        least = at(leaks, k)
        Y = at(least, k)
        result = at(g.work.dense, results + group * k * k)
        for i in range(k * k):
            result[i] = 0.0
        for i in range((2 + coordinates) * k):
            leaks[i] = 0.0

        _load_forces(g, variables, at(g.work.dense, group * height * k), Y, leaks, least)
        for i in range(count - 1, -1, -1):
            _forward(g, g.work.fronts[i], Y, leaks, result)
        in_doubt = False
        for c in range(k):
            variance = result[c * k + c]
            in_doubt = in_doubt or leaks[c] > LEAK * variance or variance > CONDITION * least[c]
        if in_doubt:
            result[0] = math.nan
    return DONE


@inline
def _list_paths(g: Graph, variables: Pointer, arity: int) -> tuple[int, int]:
    """List in `work.fronts` all above these variables, parents first. Gives their count, and that of their pivots."""
    mark = new_mark(g)
    count = 0
    coordinates = 0
    for slot in range(arity):
        depth = 0
        front = g.variables.front[variables[slot]]
        while front and front != ROOT and g.members.seen[front] != mark:
            g.members.seen[front] = mark
            g.fronts.place[front] = coordinates
            coordinates += columns_of(g, front)[g.members.pivots[front]]
            g.work.stack[depth] = front
            depth += 1
            front = g.members.owner[front]
        for i in range(depth):
            short_loop()
            g.work.fronts[count + i] = g.work.stack[depth - 1 - i]
        count += depth
    return count, coordinates


@inline
def _rows_of(g: Graph, v: int, Y: Pointer) -> Pointer:
    return at(Y, (g.fronts.place[g.variables.front[v]] + g.variables.column[v]) * g.status.width[0])


@inline
def _load_forces(g: Graph, variables: Pointer, B: Pointer, Y: Pointer, leaks: Pointer, least: Pointer) -> None:
    """Y = B. `least` gets the variances that would be left if all else were known."""
    k = g.status.width[0]
    for slot in range(g.status.variables[0]):
        v = variables[slot]
        front = g.variables.front[v]
        for j in range(g.variables.dof[v]):
            stiffness = matrix_of(g, front).diagonal[g.variables.column[v] + j] if front else 0.0
            for c in range(0 if numbers_of(g, v).fixed[j] else k):
                short_loop()
                if stiffness:
                    _rows_of(g, v, Y)[j * k + c] += B[c]
                    least[c] += B[c] ** 2 / stiffness
                elif B[c]:
                    leaks[c] = math.inf
            B = at(B, k)


@inline
def _forward(g: Graph, front: int, Y: Pointer, leaks: Pointer, result: Pointer) -> None:
    """Solve for a front's rows of Y, and pass the rest on to its separator."""
    k = g.status.width[0]
    F = matrix_of(g, front)
    own = variables_of(g, front)
    columns = columns_of(g, front)
    X = at(Y, g.fronts.place[front] * k)
    for slot in range(g.members.pivots[front]):
        for j in range(columns[slot], columns[slot + 1]):
            x = at(X, j * k)
            add_product(k, 1, j, -1.0, X, k, at(F.values, j), F.height, 0, x, 0)
            reciprocal = F.values[j * F.height + j]
            # What is left at a held pivot is how far its free direction moves the variables.
            if not reciprocal and F.diagonal[j] and not numbers_of(g, own[slot]).fixed[j - columns[slot]]:
                for c in range(k):
                    short_loop()
                    leaks[c] += x[c] ** 2 / (ROUNDING * F.diagonal[j])
            for c in range(k):
                short_loop()
                x[c] *= reciprocal
    for slot in range(g.members.pivots[front], g.members.count[front]):
        width = columns[slot + 1] - columns[slot]
        L = at(F.values, columns[slot])
        add_product(k, width, F.eliminated, -1.0, X, k, L, F.height, 1, _rows_of(g, own[slot], Y), k)
    add_product(k, k, F.eliminated, 1.0, X, k, X, k, 1, result, k)
