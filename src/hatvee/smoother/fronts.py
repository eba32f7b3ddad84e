"""The Cholesky factorisation of the fronts that lack one. Each keeps its Schur complement, for its parent to sum.

A front of n columns is the lower triangle of its H, by columns, with the gradient as row n. The probes and the
diagonal of H follow. As in `sparse.supernodal`, a direction that H leaves free is held by a column of zeros.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import at, short_loop
from hatvee.native.kernels.product import add_product
from hatvee.native.kernels.short import add_matrix
from hatvee.native.kernels.simd import COLUMNS, LANES, dot
from hatvee.smoother.records import (
    DONE,
    FAILED,
    ROOT,
    SHORT_OF_MATRICES,
    Graph,
    columns_of,
    numbers_of,
    variables_of,
)
from hatvee.smoother.tree import add_up_tests, is_front, matrix_size, take
from hatvee.sparse.supernodal import PROBES, Target, draw_probes, finish_strip

NARROW = 48  # columns of a front that is cleared whole, in place of its lower triangle


class Matrix(NamedTuple):
    values: Pointer
    height: int  # the stride of the columns
    width: int
    eliminated: int  # columns
    probes: Pointer  # (width, PROBES)
    diagonal: Pointer  # of H, summed over all the rows in the subtree


class _Runs(NamedTuple):
    """Stretches of a child's rows that lie together in its parent too."""

    source: Pointer  # where each begins in the child; the next begins where it ends
    target: Pointer
    length: int  # of these lists


@inline
def matrix_of(g: Graph, front: int) -> Matrix:
    values = at(g.matrices.words, g.fronts.matrix[front])
    height = g.members.height[front]
    width = g.members.width[front]
    probes = at(values, height * width)
    eliminated = columns_of(g, front)[g.members.pivots[front]]
    return Matrix(values, height, width, eliminated, probes, at(probes, PROBES * width))


@kernel
def factorize(g: Graph) -> int:
    """Fails if H is not finite."""
    count = _list_unfactorised(g)
    for k in range(count - 1, 0, -1):
        front = g.work.fronts[k]
        g.fronts.matrix[front] = take(g, g.matrices, matrix_size(g, front))
        if not g.fronts.matrix[front]:
            return SHORT_OF_MATRICES
        F = matrix_of(g, front)
        _assemble(g, front, F)
        if not _eliminate(g, front, F):
            return FAILED
        explained = 0.0
        for j in range(F.eliminated):
            short_loop()
            explained += F.values[j * F.height + F.width] ** 2
        g.members.cost[front] = _cost_of_members(g, front) - explained
        add_up_tests(g, at(g.work.fronts, k), 1)
    g.members.cost[ROOT] = _cost_of_members(g, ROOT)
    g.status.epoch[0] += 1
    return DONE


@inline
def _list_unfactorised(g: Graph) -> int:
    """The root and those fronts, in `work.fronts`, depth first."""
    count = 0
    depth = 1
    g.work.stack[0] = ROOT
    while depth:
        depth -= 1
        front = g.work.stack[depth]
        g.work.fronts[count] = front
        count += 1
        member = g.fronts.first[front]
        while member:
            if is_front(g, member) and not g.fronts.matrix[member]:
                g.work.stack[depth] = member
                depth += 1
            member = g.members.next[member]
    return count


@inline
def _cost_of_members(g: Graph, front: int) -> float:
    cost = 0.0
    member = g.fronts.first[front]
    while member:
        cost += g.members.cost[member]
        member = g.members.next[member]
    return cost


# Assembly


@inline
def _assemble(g: Graph, front: int, F: Matrix) -> None:
    # Tiles reach a little above the diagonal. Further up, a wide front is never touched.
    if F.width > NARROW:
        for j in range(F.width):
            for i in range(max(j - 2 * LANES, 0), F.height):
                F.values[j * F.height + i] = 0.0
    for i in range(F.height * F.width * (F.width > NARROW), matrix_size(g, front)):
        F.values[i] = 0.0
    for k in range(g.members.count[front]):
        short_loop()
        g.variables.column[variables_of(g, front)[k]] = columns_of(g, front)[k]

    member = g.fronts.first[front]
    while member:
        if not is_front(g, member):
            _add_row(g, member, F)
        member = g.members.next[member]
    for j in range(F.width):
        short_loop()
        F.diagonal[j] = F.values[j * (F.height + 1)]
    member = g.fronts.first[front]
    while member:
        if is_front(g, member):
            _add_child(g, member, F)
        member = g.members.next[member]


@inline
def _add_row(g: Graph, row: int, F: Matrix) -> None:
    """Add w JᵀJ and w rᵀJ."""
    own = variables_of(g, row)
    m = g.members.height[row]
    D = g.members.width[row]
    weight = g.rows.weight[row]
    r = at(g.reals, g.rows.residual[row])
    B = at(r, m)
    gradient = g.work.vector
    padded = (D + LANES - 1) & -LANES
    for i in range(0, padded, LANES):
        short_loop()
        for lane in range(LANES):
            gradient[i + lane] = 0.0
    add_product(padded, 1, m, weight, B, D, r, 1, 0, gradient, 0)
    for b in range(g.members.count[row]):
        left = g.variables.column[own[b]]
        width = g.variables.width[own[b]]
        if width:
            column = at(F.values, left * F.height)
            A = at(r, m)
            for a in range(g.members.count[row]):
                top = g.variables.column[own[a]]
                height = g.variables.width[own[a]]
                if height and top >= left:
                    _add_block(height, width, m, weight, A, B, D, at(column, top), F.height)
                A = at(A, g.variables.dof[own[a]])
            for c in range(width):
                short_loop()
                column[c * F.height + F.width] += gradient[c]
        B = at(B, g.variables.dof[own[b]])
        gradient = at(gradient, g.variables.dof[own[b]])


@inline
def _add_block(height: int, width: int, m: int, w: float, A: Pointer, B: Pointer, D: int, C: Pointer, ld: int) -> None:
    """C += w AᵀB, for A and B by rows of D numbers. The blocks of poses are written out."""
    for size in range(3, 7, 3):
        if height == size and width == size:
            add_product(size, size, m, w, A, D, B, D, 1, C, ld)
            return
    add_product(height, width, m, w, A, D, B, D, 1, C, ld)


@inline
def _add_child(g: Graph, child: int, F: Matrix) -> None:
    """Add its Schur complement, a strip of columns at a time."""
    G = matrix_of(g, child)
    runs = _find_runs(g, child, F)
    for b in range(runs.length):
        first = runs.source[b]
        end = min(runs.source[b + 1], G.width)
        shift = runs.target[b] - first
        for j in range(first, end, COLUMNS):
            n = min(end - j, COLUMNS)
            source = at(G.values, j * G.height)
            target = at(F.values, (j + shift) * F.height)
            for a in range(b, runs.length):
                i = max(runs.source[a], j)
                m = runs.source[a + 1] - i
                top = runs.target[a] + i - runs.source[a]
                if top >= j + shift and n == COLUMNS:
                    add_matrix(m, COLUMNS, at(source, i), G.height, at(target, top), F.height)
                elif top >= j + shift:
                    add_matrix(m, n, at(source, i), G.height, at(target, top), F.height)
                else:
                    _add_transposed(m, n, at(source, i), G.height, at(F.values, top * F.height + j + shift), F.height)
        add_matrix(
            PROBES * (end - first), 1, at(G.probes, PROBES * first), 0, at(F.probes, PROBES * (first + shift)), 0
        )
        add_matrix(end - first, 1, at(G.diagonal, first), 0, at(F.diagonal, first + shift), 0)


@inline
def _find_runs(g: Graph, child: int, F: Matrix) -> _Runs:
    """The gradient's row counts as one more variable."""
    own = variables_of(g, child)
    columns = columns_of(g, child)
    last = g.members.count[child]
    source = g.work.stack
    target = g.work.lists
    count = 0
    shift = 1 << 62
    for k in range(g.members.pivots[child], last + 1):
        short_loop()
        source[count] = columns[k]
        target[count] = g.variables.column[own[k]] if k < last else F.width
        previous_shift = shift
        shift = target[count] - source[count]
        count += shift != previous_shift
    source[count] = columns[last] + 1
    return _Runs(source, target, count)


@inline
def _add_transposed(m: int, n: int, A: Pointer, lda: int, C: Pointer, ldc: int) -> None:
    for i in range(m):
        for j in range(n):
            short_loop()
            C[j + i * ldc] += A[i + j * lda]


# Elimination


@inline
def _eliminate(g: Graph, front: int, F: Matrix) -> bool:
    diagonal = g.work.vector
    _prepare_pivots(g, front, F, diagonal)
    panel = Target(F.values, F.eliminated, F.height, g.work.lists, F.probes, True)
    left = 0
    while left < F.eliminated:
        # Each of these widths is a constant, so that its square stays in registers.
        if F.eliminated - left >= COLUMNS:
            finite = finish_strip(panel, left, COLUMNS, at(diagonal, left), diagonal)
            left += COLUMNS
        elif F.eliminated - left >= 3:
            finite = finish_strip(panel, left, 3, at(diagonal, left), diagonal)
            left += 3
        else:
            finite = finish_strip(panel, left, 1, at(diagonal, left), diagonal)
            left += 1
        if not finite:
            return False

    depth = F.eliminated
    for j in range(depth, F.width, COLUMNS):
        n = min(F.width - j, COLUMNS)
        top = j & -LANES
        strip = at(F.values, j)
        corner = at(F.values, j * F.height + top)
        add_product(F.height - top, n, depth, -1.0, at(F.values, top), F.height, strip, F.height, 1, corner, F.height)
        add_product(PROBES, n, depth, -1.0, F.probes, PROBES, strip, F.height, 1, at(F.probes, PROBES * j), PROBES)
    return True


@inline
def _floor_of_damping(g: Graph, v: int) -> float:
    """As in `trust_region.damping_shift`, it keeps a coordinate whose slope has vanished from leaping away."""
    origin = numbers_of(g, v).origin
    squared_size = max(dot(g.variables.size[v], origin, origin), 1.0)
    return min(g.status.damping[0], 1.0) * g.status.reference[0] / squared_size


@inline
def _prepare_pivots(g: Graph, front: int, F: Matrix, diagonal: Pointer) -> None:
    """Draw the pivots' probes, and damp them towards the present δ. A fixed one gets an infinite `diagonal`."""
    probes = at(diagonal, F.eliminated)
    for k in range(g.members.pivots[front]):
        v = variables_of(g, front)[k]
        numbers = numbers_of(g, v)
        floor = _floor_of_damping(g, v) if g.status.damping[0] else 0.0
        for c in range(g.variables.width[v]):
            short_loop()
            j = g.variables.column[v] + c
            shift = g.status.damping[0] * max(F.diagonal[j], floor)
            if shift:
                F.values[j * F.height + j] += shift
                F.values[j * F.height + F.width] -= shift * numbers.step[c]
            diagonal[j] = math.inf if numbers.fixed[c] else F.diagonal[j]
            draw_probes(v + c, F.diagonal[j], probes)
            add_matrix(PROBES, 1, probes, 0, at(F.probes, PROBES * j), 0)
