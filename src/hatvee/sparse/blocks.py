"""A large matrix, stored as the blocks of its lower triangle: assembly and products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import AHEAD, PADDING, at, prefetch
from hatvee.native.kernels.product import add_block_times, add_product, add_transpose_times, padded
from hatvee.native.kernels.sizes import Cases, Starts, begin, by_cases, length, unrolled
from hatvee.sparse.interface import Cholesky, Matrix
from hatvee.sparse.layout import Entries, Layout, RowForm, block_rows
from hatvee.sparse.pattern import Pattern
from hatvee.sparse.supernodal import SupernodalCholesky


class _Terms(NamedTuple):
    """The terms w AᵀB of H and w Aᵀr of the gradient, for a run of rows. A and B are (m, D), by rows."""

    row_count: int
    A: Pointer
    safe: int  # the rows from here on are too near the end of A for whole vectors, and are read from the tail
    tail: Pointer
    B: Pointer
    B_step: int  # 0 if one B serves every row
    has_residuals: bool
    residuals: Pointer
    has_weights: bool
    weights: Pointer


class _Cliques(NamedTuple):
    """The blocks that those rows touch."""

    blocks: Pointer  # (row_count, arity)
    edge_of_pair: Pointer
    pair_step: int  # from one pair of slots to the next in `edge_of_pair`: the rows of the whole group
    position: Pointer  # of each block
    first_edge: int  # the entry of H that edge 0 has


class BlockMatrix(Matrix):
    """H as `Entries`."""

    def __init__(self, pattern: Pattern, layout: Layout) -> None:
        super().__init__(pattern)
        self._layout = layout
        memory.require(8 * layout.matrix_size, f"the normal matrix of {pattern.size:,} unknowns")
        self.values = np.zeros(layout.matrix_size + PADDING)

    def diagonal(self) -> np.ndarray:
        diagonal = np.empty(self.pattern.size)
        _copy_diagonal(len(self.pattern.sizes), self._layout.entries, self.values, diagonal)
        return diagonal

    def cholesky(self) -> Cholesky:
        return SupernodalCholesky(self, self._layout)

    def _add_rows(
        self, group: int, first: int, slots: np.ndarray, J: np.ndarray, r: np.ndarray, weights: np.ndarray | None
    ) -> None:
        self._add(group, first, J.shape[1], slots, self._terms(J, J, r, weights))

    def _add_elements(self, group: int, slots: np.ndarray, elements: np.ndarray) -> None:
        self._add(group, 0, elements.shape[1], slots, self._terms(elements, np.eye(slots[-1]), None, None))  # E = EᵀI

    def _terms(self, A: np.ndarray, B: np.ndarray, r: np.ndarray | None, weights: np.ndarray | None) -> _Terms:
        """A stands in, unread, for an absent r or weights, so that one compiled kernel serves every case."""
        count, m, D = A.shape
        safe = max(count - 1 - PADDING // (m * D), 0)
        return _Terms(
            row_count=count,
            A=A,
            safe=safe,
            tail=padded(A[safe:]),
            B=B,
            B_step=m * D if B.ndim == 3 else 0,
            has_residuals=r is not None,
            residuals=A if r is None else r,
            has_weights=weights is not None,
            weights=A if weights is None else weights,
        )

    def _add(self, group: int, first: int, m: int, slots: np.ndarray, terms: _Terms) -> None:
        analysis = self._layout.analysis
        form = self._layout.row_form(len(self.pattern.groups[group]), m, slots)
        cliques = _Cliques(
            blocks=self.pattern.groups[group][first:],
            edge_of_pair=analysis.edge_of_pair[group][first:],
            pair_step=len(self.pattern.groups[group]),
            position=analysis.position,
            first_edge=len(analysis.position),
        )
        _assemble(self._layout.entries, form, cliques, terms, self.values, self._gradient)

    def _multiply(self, x: np.ndarray) -> np.ndarray:
        y = np.zeros(x.shape)
        layout = self._layout
        count = len(layout.analysis.entry_row)
        k = x.shape[1]
        _multiply(count, layout.entries, layout.cases_for(k), self.values, layout.piece(k), padded(x), y)
        return y


class _Row(NamedTuple):
    """One term w AᵀB."""

    m: int
    D: int
    weight: float
    A: Pointer
    B: Pointer


class _Slot(NamedTuple):
    """Its columns in A and B."""

    left: int
    width: int


@kernel
def _assemble(entries: Entries, form: RowForm, cliques: _Cliques, terms: _Terms, H: Pointer, gradient: Pointer) -> None:
    m = length(form.height, 0)
    arity = length(form.arity, 0)
    D = begin(form.slots, arity)
    for n in range(terms.row_count):
        A = at(terms.A, n * m * D) if n < terms.safe else at(terms.tail, (n - terms.safe) * m * D)
        weight = terms.weights[n] if terms.has_weights else 1.0
        row = _Row(m, D, weight, A, at(terms.B, n * terms.B_step))
        blocks = at(cliques.blocks, n * arity)
        pair = n - cliques.pair_step
        for a in range(arity):
            i = blocks[a]
            one = _Slot(begin(form.slots, a), length(form.slots, a))
            if i >= 0:
                _add_block(row, one, one, at(H, begin(entries.start, i)))
                if terms.has_residuals:
                    r = at(terms.residuals, n * m)
                    own = at(gradient, begin(entries.origin, i))
                    add_product(one.width, 1, m, weight, at(A, one.left), D, r, 1, 0, own, 0)
            for b in range(a + 1, arity):
                j = blocks[b]
                pair += cliques.pair_step
                if i < 0 or j < 0:
                    continue
                entry = i if i == j else cliques.first_edge + cliques.edge_of_pair[pair]
                other = _Slot(begin(form.slots, b), length(form.slots, b))
                other_is_later = cliques.position[i] < cliques.position[j]
                _add_pair(row, one, other, other_is_later, i == j, at(H, begin(entries.start, entry)))


@inline
def _add_pair(row: _Row, a: _Slot, b: _Slot, b_is_later: bool, same_block: bool, block: Pointer) -> None:
    """The later block gives the entry's rows. A block that meets itself gets both products."""
    if unrolled(a.width) and a.width != b.width:
        if b_is_later:
            _add_block(row, b, a, block)
        else:
            _add_block(row, a, b, block)
        return
    # Otherwise one product serves both orders, which spares a branch that is hard to foresee.
    left = b.left if b_is_later else a.left
    height = a.width if unrolled(a.width) or not b_is_later else b.width
    for _ in range(1 + same_block):
        earlier = _Slot(a.left + b.left - left, a.width + b.width - height)
        _add_block(row, _Slot(left, height), earlier, block)
        left = earlier.left


@inline
def _add_block(row: _Row, a: _Slot, b: _Slot, block: Pointer) -> None:
    """Add the part of w AᵀB that has the rows of slot a and the columns of slot b."""
    A = at(row.A, a.left)
    B = at(row.B, b.left)
    add_product(a.width, b.width, row.m, row.weight, A, row.D, B, row.D, 1, block, a.width)


@kernel
def _copy_diagonal(blocks: int, entries: Entries, H: Pointer, diagonal: Pointer) -> None:
    for i in range(blocks):
        size = length(entries.origin, i)
        block = at(H, begin(entries.start, i))
        prefetch(at(block, AHEAD), size * size)
        for c in range(size):
            diagonal[begin(entries.origin, i) + c] = block[c * (size + 1)]


@kernel
def _multiply(count: int, entries: Entries, cases: Cases, H: Pointer, vectors: Starts, x: Pointer, y: Pointer) -> None:
    """y += H x."""
    for entry in range(count):
        height = length(entries.origin, entries.order[entries.row[entry]])
        width = length(entries.origin, entries.order[entries.column[entry]])
        by_cases(cases, height, width, _multiply_entry, entries, entry, H, length(vectors, 0), x, y)


@inline
def _multiply_entry(
    height: int, width: int, entries: Entries, entry: int, H: Pointer, k: int, x: Pointer, y: Pointer
) -> None:
    """An entry off the diagonal also stands for its mirror image."""
    i = entries.row[entry]
    j = entries.column[entry]
    block = at(H, begin(entries.start, entry))
    add_block_times(k, height, width, 1.0, block, height, block_rows(entries, x, k, j), block_rows(entries, y, k, i))
    if i != j:
        own_x = block_rows(entries, x, k, i)
        add_transpose_times(k, height, width, 1.0, block, height, own_x, block_rows(entries, y, k, j))
