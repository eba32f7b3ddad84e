"""The Schur complement written out and factorised, for when that costs less than iterating on it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from hatvee import memory, threads
from hatvee.native.kernels import Constant
from hatvee.native.kernels.sizes import begins, running
from hatvee.sparse import complement
from hatvee.sparse.blocks import BlockMatrix
from hatvee.sparse.graph import adjacency, find_edges
from hatvee.sparse.ordering import without
from hatvee.sparse.schur import Chunk, SchurComplement
from hatvee.sparse.structure import Structure


class ReducedFactor:
    """The Cholesky factor of S. It is planned in stages, since each may show it to be too dear."""

    def __init__(self, schur: SchurComplement) -> None:
        self._schur = schur

    def plan(self) -> Iterator[float]:
        """Ever better lower bounds on the work of `factorize`, which can be called after the last.

        Raises `LimitError` if the factor does not fit in memory.
        """
        schur = self._schur
        sizes = schur.kept_sizes
        forming = schur.forming_work
        yield forming

        # The edges of some chunks often show that S is too dense.
        edges = np.zeros(0, np.int64)
        done = 0
        while done < len(schur.chunks):
            chunks = schur.chunks[done : 2 * done + 1]
            edges = _distinct([edges, *map(self._edges, chunks)])
            done += len(chunks)
            yield forming + sizes.mean() ** 3 * len(edges) ** 2 / len(sizes)  # with no fill

        structure = Structure(sizes, [np.column_stack(np.divmod(edges, len(sizes)))])
        yield forming + structure.layout.operations

        self._S = BlockMatrix(structure, structure.layout)
        self._factor = self._S.cholesky()
        self._blocks = _lower_blocks(structure, self._S.values)

    def factorize(self, shift: np.ndarray) -> bool:
        """Form S as it stands, and factor S + diag(shift). An infinite shift holds its coordinate."""
        self._S.zero()
        owners = threads.count(most=len(self._schur.chunks))
        threads.run([partial(self._form, owner, owners) for owner in range(owners)])
        held = shift == np.inf
        return self._factor.factorize(np.where(held, 0.0, shift), held)

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self._factor.solve(b)

    def _edges(self, chunk: Chunk) -> np.ndarray:
        """The pairs i < j of kept blocks that share a row or a satellite of this chunk, as i n + j for n blocks."""
        n = len(self._schur.kept_sizes)
        groups = []
        for piece in chunk.pieces:
            slots = [slot.strip.values.blocks for slot in piece.kept]
            if piece.satellites:
                slots.append(piece.satellites.strip.values.blocks + np.int32(n - chunk.satellites.start))
            if slots:
                groups.append(np.column_stack(slots))
        count = n + len(chunk.satellites)
        graph = without(np.arange(count) >= n, adjacency(count, find_edges(count, groups).ends))
        i = np.arange(count).repeat(np.diff(graph.start))
        return (i * n + graph.items)[i < graph.items]

    def _form(self, owner: int, owners: int) -> None:
        schur = self._schur
        room = schur.scratch()
        for chunk in schur.chunks:
            slots = [(piece, piece.columns(slot)) for piece in chunk.pieces for slot in piece.kept]
            for (one, a), (other, b) in product(slots, slots):
                complement.add_blocks(a, b, Constant(one is other), schur.V.squares, self._blocks, owner, owners, room)


def _distinct(arrays: list[np.ndarray]) -> np.ndarray:
    count = sum(map(len, arrays))
    memory.require(24 * count, f"the graph of {count:,} pairs of variables")
    keys = np.sort(np.concatenate(arrays))
    return keys[np.diff(keys, prepend=-1) > 0]


def _lower_blocks(structure: Structure, values: np.ndarray) -> complement.LowerBlocks:
    analysis = structure.layout.analysis
    rows = analysis.order[analysis.entry_row]
    columns = analysis.order[analysis.entry_column]
    entries = np.lexsort([columns, rows])
    places = begins(structure.layout.entries.values.start, entries)
    return complement.LowerBlocks(running(np.bincount(rows)), columns[entries], places, analysis.position, values)
