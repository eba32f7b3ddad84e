"""A large matrix, stored as the blocks of its lower triangle: assembly and products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, inline, kernel
from hatvee.native.kernels.basics import AHEAD, PADDING, at, prefetch
from hatvee.native.kernels.product import add_block_times, add_product, add_transpose_times, padded
from hatvee.native.kernels.sizes import Starts, begin, length
from hatvee.sparse.interface import Cholesky, Matrix
from hatvee.sparse.layout import Entries, Layout, block_rows
from hatvee.sparse.pattern import Pattern
from hatvee.sparse.supernodal import SupernodalCholesky


class _Terms(NamedTuple):
    """The terms w AᵀB of H and w Aᵀr of the gradient, for a run of rows. A and B are (m, D), by rows."""

    row_count: int
    height: Starts  # m, as one piece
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

    arity: Starts  # the number of slots, as one piece
    slots: Starts  # of their columns in A and B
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
        self._add(group, first, slots, self._terms(J, J, r, weights))

    def _add_elements(self, group: int, slots: np.ndarray, elements: np.ndarray) -> None:
        self._add(group, 0, slots, self._terms(elements, np.eye(slots[-1]), None, None))  # E = EᵀI

    def _terms(self, A: np.ndarray, B: np.ndarray, r: np.ndarray | None, weights: np.ndarray | None) -> _Terms:
        """A stands in, unread, for an absent r or weights, so that one compiled kernel serves every case."""
        count, m, D = A.shape
        safe = max(count - 1 - PADDING // (m * D), 0)
        return _Terms(
            row_count=count,
            height=self._layout.piece(m),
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

    def _add(self, group: int, first: int, slots: np.ndarray, terms: _Terms) -> None:
        analysis = self._layout.analysis
        arity, slot_starts = self._layout.slots(slots)
        cliques = _Cliques(
            arity=arity,
            slots=slot_starts,
            blocks=self.pattern.groups[group][first:],
            edge_of_pair=analysis.edge_of_pair[group][first:],
            pair_step=len(self.pattern.groups[group]),
            position=analysis.position,
            first_edge=len(analysis.position),
        )
        _assemble(self._layout.entries, cliques, terms, self.values, self._gradient)

    def _multiply(self, x: np.ndarray) -> np.ndarray:
        y = np.zeros(x.shape)
        entries = self._layout.entries
        _multiply(len(entries.values.row), entries, self.values, self._layout.piece(x.shape[1]), padded(x), y)
        return y


class _Row(NamedTuple):
    """One term w AᵀB."""

    m: int
    D: int
    weight: float
    A: Pointer
    B: Pointer
    blocks: Pointer


@kernel
def _assemble(entries: Entries, cliques: _Cliques, terms: _Terms, H: Pointer, gradient: Pointer) -> None:
    m = length(terms.height, 0)
    arity = length(cliques.arity, 0)
    D = begin(cliques.slots, arity)
    for n in range(terms.row_count):
        A = at(terms.A, n * m * D) if n < terms.safe else at(terms.tail, (n - terms.safe) * m * D)
        weight = terms.weights[n] if terms.has_weights else 1.0
        row = _Row(m, D, weight, A, at(terms.B, n * terms.B_step), at(cliques.blocks, n * arity))
        pair = n - cliques.pair_step
        for a in range(arity):
            i = row.blocks[a]
            if i >= 0:
                _add_block(entries, cliques.slots, row, a, a, at(H, begin(entries.start, i)))
                if terms.has_residuals:
                    columns = at(A, begin(cliques.slots, a))
                    r = at(terms.residuals, n * m)
                    own = at(gradient, begin(entries.origin, i))
                    add_product(length(entries.origin, i), 1, m, weight, columns, D, r, 1, 0, own, 0)
            for b in range(a + 1, arity):
                j = row.blocks[b]
                pair += cliques.pair_step
                if i < 0 or j < 0:
                    continue
                entry = i if i == j else cliques.first_edge + cliques.edge_of_pair[pair]
                # The later block gives the entry's rows. A block that meets itself gets both products.
                later = a + (b - a) * (cliques.position[i] < cliques.position[j])
                for _ in range(1 + (i == j)):
                    earlier = a + b - later
                    _add_block(entries, cliques.slots, row, later, earlier, at(H, begin(entries.start, entry)))
                    later = earlier


@inline
def _add_block(entries: Entries, slots: Starts, row: _Row, a: int, b: int, block: Pointer) -> None:
    """Add the part of w AᵀB that has the rows of slot a and the columns of slot b."""
    height = length(entries.origin, row.blocks[a])
    width = length(entries.origin, row.blocks[b])
    A = at(row.A, begin(slots, a))
    B = at(row.B, begin(slots, b))
    add_product(height, width, row.m, row.weight, A, row.D, B, row.D, 1, block, height)


@kernel
def _copy_diagonal(blocks: int, entries: Entries, H: Pointer, diagonal: Pointer) -> None:
    for i in range(blocks):
        size = length(entries.origin, i)
        block = at(H, begin(entries.start, i))
        prefetch(at(block, AHEAD), size * size)
        for c in range(size):
            diagonal[begin(entries.origin, i) + c] = block[c * (size + 1)]


@kernel
def _multiply(count: int, entries: Entries, H: Pointer, vectors: Starts, x: Pointer, y: Pointer) -> None:
    """y += H x. Each entry off the diagonal also stands for its mirror image."""
    k = length(vectors, 0)
    for entry in range(count):
        i = entries.row[entry]
        j = entries.column[entry]
        block = at(H, begin(entries.start, entry))
        height = length(entries.origin, entries.order[i])
        width = length(entries.origin, entries.order[j])
        add_block_times(
            k, height, width, 1.0, block, height, block_rows(entries, x, k, j), block_rows(entries, y, k, i)
        )
        if i != j:
            own_x = block_rows(entries, x, k, i)
            add_transpose_times(k, height, width, 1.0, block, height, own_x, block_rows(entries, y, k, j))
