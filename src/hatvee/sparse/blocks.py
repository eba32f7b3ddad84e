"""A large matrix, stored as the blocks of its lower triangle: assembly and products."""

from __future__ import annotations

import numpy as np

from hatvee import memory
from hatvee.native.kernels import Pointer, kernel
from hatvee.native.kernels.basics import AHEAD, PADDING, at, prefetch
from hatvee.native.kernels.product import add_block_times, add_product, add_transpose_times, padded
from hatvee.native.kernels.sizes import Starts, begin, length
from hatvee.sparse.interface import Cholesky, Matrix
from hatvee.sparse.layout import Entries, Layout, part
from hatvee.sparse.pattern import Pattern
from hatvee.sparse.supernodal import SupernodalCholesky


class BlockMatrix(Matrix):
    """H as `Entries`."""

    def __init__(self, pattern: Pattern, layout: Layout) -> None:
        super().__init__(pattern)
        self._layout = layout
        count = self._layout.matrix_size
        memory.require(8 * count, f"the normal matrix of {pattern.size:,} unknowns")
        self.values = np.zeros(count + PADDING)

    def diagonal(self) -> np.ndarray:
        diagonal = np.empty(self.pattern.size)
        _diagonal(len(self.pattern.sizes), self._layout.entries, self.values, diagonal)
        return diagonal

    def cholesky(self) -> Cholesky:
        return SupernodalCholesky(self, self._layout)

    def _add_rows(
        self, group: int, first: int, slots: np.ndarray, J: np.ndarray, r: np.ndarray, weights: np.ndarray | None
    ) -> None:
        self._add(group, first, slots, J, J, r, weights)

    def _add_elements(self, group: int, slots: np.ndarray, elements: np.ndarray) -> None:
        self._add(group, 0, slots, elements, np.eye(slots[-1]), None, None)  # E = EᵀI

    def _add(
        self,
        group: int,
        first: int,
        slots: np.ndarray,
        left: np.ndarray,
        right: np.ndarray,
        r: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> None:
        """Add Σ w leftᵀ right to H and Σ w leftᵀ r to the gradient. One `right` may serve every row."""
        (N, m, D), analysis = left.shape, self._layout.analysis
        cliques, safe = self.pattern.groups[group], max(N - 1 - PADDING // (m * D), 0)
        counts = N, safe, len(cliques), len(analysis.rank), m * D if right.ndim == 3 else 0
        shape = self._layout.piece(m), *self._layout.slots(slots)
        graph = *shape, cliques[first:], analysis.edge_of_pair[group][first:], analysis.rank
        # `left` stands in, unread, for an absent r or weights, so that one compiled kernel serves every case.
        inputs = left, padded(left[safe:]), right, left if r is None else r, left if weights is None else weights
        outputs = self.values, self._gradient
        _assemble(*counts, r is not None, weights is not None, self._layout.entries, *graph, *inputs, *outputs)

    def _multiply(self, x: np.ndarray) -> np.ndarray:
        y, entries = np.zeros(x.shape), self._layout.entries
        _multiply(len(entries.values.row), entries, self._layout.piece(x.shape[1]), self.values, padded(x), y)
        return y


@kernel
def _assemble(
    N: int,
    safe: int,
    whole: int,
    blocks: int,
    right_step: int,
    with_gradient: bool,
    weighted: bool,
    e: Entries,
    *arrays: Pointer | Starts,
) -> None:
    """The rows from `safe` on are read from `tail`, their padded copy."""
    depth, arity, slots, cliques, edge_of_pair, rank, left, tail, right, r, weights, H, gradient = arrays
    m, K = length(depth, 0), length(arity, 0)
    D = begin(slots, K)
    for n in range(N):
        A = at(left, n * m * D) if n < safe else at(tail, (n - safe) * m * D)
        B, w, pair = at(right, n * right_step), weights[n] if weighted else 1.0, n - whole
        for a in range(K):
            i = cliques[n * K + a]
            if i >= 0:
                Aa, size = at(A, begin(slots, a)), length(e.origin, i)
                add_product(size, size, m, w, Aa, D, at(B, begin(slots, a)), D, 1, at(H, begin(e.start, i)), size)
                if with_gradient:
                    add_product(size, 1, m, w, Aa, D, at(r, n * m), 1, 0, at(gradient, begin(e.origin, i)), 0)
            for b in range(a + 1, K):
                j, pair = cliques[n * K + b], pair + whole
                if i < 0 or j < 0:
                    continue
                # The later block gives the rows. A block that meets itself gets both products.
                C = at(H, begin(e.start, i if i == j else blocks + edge_of_pair[pair]))
                u = a + (b - a) * (rank[i] < rank[j])
                for _ in range(1 + (i == j)):
                    v = a + b - u
                    rows, columns = length(e.origin, cliques[n * K + u]), length(e.origin, cliques[n * K + v])
                    add_product(rows, columns, m, w, at(A, begin(slots, u)), D, at(B, begin(slots, v)), D, 1, C, rows)
                    u = v


@kernel
def _diagonal(blocks: int, e: Entries, *arrays: Pointer) -> None:
    H, diagonal = arrays
    for i in range(blocks):
        size = length(e.origin, i)
        prefetch(at(H, begin(e.start, i) + AHEAD), size * size)
        for c in range(size):
            diagonal[begin(e.origin, i) + c] = H[begin(e.start, i) + c * (size + 1)]


@kernel
def _multiply(count: int, e: Entries, *arrays: Pointer | Starts) -> None:
    vectors, H, x, y = arrays
    k = length(vectors, 0)
    for entry in range(count):
        i, j, block = e.row[entry], e.column[entry], at(H, begin(e.start, entry))
        rows, columns = length(e.origin, e.order[i]), length(e.origin, e.order[j])
        add_block_times(k, rows, columns, 1.0, block, rows, part(e, x, k, j), part(e, y, k, i))
        if i != j:
            add_transpose_times(k, rows, columns, 1.0, block, rows, part(e, x, k, i), part(e, y, k, j))
