"""The normal equations as an operator on the stored Jacobian, with the satellites eliminated.

Let K and P be the kept and the satellite columns of J, and V = PᵀP, which is block diagonal. Then H δ = f becomes

    S δₖ = fₖ - KᵀP V⁻¹fₚ,    δₚ = V⁻¹(fₚ - PᵀK δₖ),    where S = KᵀK - KᵀP V⁻¹PᵀK.

A shift of H's diagonal goes into V and S. With no satellites, S is H.

Threads take *shares* of the chunks. Only one chunk writes to a satellite, and each share has its own sums for the kept
blocks. The shares depend on the pattern alone, so any number of threads gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hatvee import memory, threads
from hatvee.native.kernels import Flat
from hatvee.sparse import complement, strips
from hatvee.sparse.block_diagonal import BlockDiagonal
from hatvee.sparse.satellites import RowShape, Run, Satellites, numbering
from hatvee.sparse.strips import Strip, strip_of

MOST_SHARES = 16
SHARE = 8  # a share has at least this many times as many numbers of J as it has sums of its own
LOST = 1e-8  # the preconditioner keeps this fraction of KᵀK, as the rest may cancel down to its rounding


class Batch(NamedTuple):
    """The linear model of some rows."""

    r: np.ndarray  # (N, m)
    J: np.ndarray  # (N, m, D)
    weights: np.ndarray | None  # (N,)


class Slot(NamedTuple):
    """The stored columns of one slot, for the rows in which it holds a kept block, or else a satellite."""

    left: int  # its first column in the rows' Jacobians
    J: np.ndarray  # (N, m, width)
    strip: Flat[Strip]


class Piece(NamedTuple):
    """The rows of one group within a chunk."""

    run: Run
    shape: tuple[int, int]  # of the residuals
    kept: list[Slot]
    satellites: Slot | None

    def columns(self, slot: Slot) -> complement.Columns:
        satellites = self.satellites.strip.values if self.satellites else complement.NO_STRIP
        return complement.Columns(slot.strip.values, satellites)


class Chunk(NamedTuple):
    """All rows of some satellites, or some rows that have none."""

    satellites: range
    pieces: list[Piece]


class SchurComplement:
    """S for a pattern. Call `fill` at each point, and `eliminate` for each shift. Vectors are in the caller's order,
    except those that S itself takes and gives, which hold only the coordinates `kept`.
    """

    def __init__(self, satellites: Satellites, shapes: Sequence[RowShape], dtype: type) -> None:
        pattern = satellites.pattern
        self.kept_sizes = satellites.kept_sizes
        self.forming_work = satellites.forming_work()
        self.dtype = dtype
        self._size = pattern.size
        eliminated = satellites.mask.repeat(pattern.sizes)
        self.kept = _index_of(~eliminated)
        self._eliminated = _index_of(eliminated)
        self.V = BlockDiagonal(pattern.sizes[satellites.mask])
        self._M = BlockDiagonal(satellites.kept_sizes)  # about the diagonal blocks of S
        self._shift = np.zeros(self._M.size)
        self._moving = np.ones(self._M.size, bool)
        self._largest = max(shape.height for shape in shapes), int(pattern.sizes.max())

        self.numbers = sum(len(cliques) * shape.size for cliques, shape in zip(pattern.groups, shapes, strict=True))
        needed = np.dtype(dtype).itemsize * self.numbers + 4 * sum(cliques.size for cliques in pattern.groups)
        memory.require(needed + 8 * (len(self.V.values) + 12 * pattern.size), f"a Jacobian of {self.numbers:,} numbers")
        self.chunks = self._lay_out(satellites, shapes)
        count = min(max(self.numbers // (SHARE * len(self._M.values) + 1), 1), len(self.chunks), MOST_SHARES)
        bounds = [len(self.chunks) * k // count for k in range(count + 1)]
        self._shares = [self.chunks[low:high] for low, high in pairwise(bounds)]

    def _lay_out(self, satellites: Satellites, shapes: Sequence[RowShape]) -> list[Chunk]:
        unused: np.ndarray = np.empty(self.numbers, self.dtype)
        kept_numbers = numbering(~satellites.mask)
        satellite_numbers = numbering(satellites.mask)

        def piece(run: Run, has_satellites: bool) -> Piece:
            nonlocal unused
            cliques = satellites.pattern.groups[run.group][run.rows]
            height, widths = shapes[run.group]
            kept = []
            eliminated = None
            for slot, (left, width) in enumerate(zip(accumulate([0, *widths]), widths, strict=False)):
                J, unused = np.split(unused, [len(cliques) * height * width])
                J = J.reshape(len(cliques), height, width)
                if has_satellites and slot == satellites.slots[run.group]:
                    eliminated = _slot(left, J, satellite_numbers.take(cliques[:, slot]), self.V)
                elif cliques[:, slot].max() >= 0:
                    kept.append(_slot(left, J, kept_numbers.take(cliques[:, slot]), self._M))
            return Piece(run, (len(cliques), height), kept, eliminated)

        cuts = satellites.cuts(shapes)
        return [Chunk(cut.satellites, [piece(run, bool(cut.satellites)) for run in cut.runs]) for cut in cuts]

    def fill(self, linearize: Callable[[Run], Iterable[Batch]], threaded: bool) -> tuple[np.ndarray, np.ndarray]:
        """Store J, from the batches that make up each run of rows. Gives the gradient and the diagonal of H."""
        of_satellites = np.zeros((2, self.V.size))

        def fill_chunk(chunk: Chunk, of_kept: np.ndarray) -> None:
            for piece in chunk.pieces:
                first = 0
                for batch in linearize(piece.run):
                    for slot in piece.kept:
                        _store(slot, first, batch, of_kept.reshape(2, -1))
                    if piece.satellites:
                        _store(piece.satellites, first, batch, of_satellites)
                    first += len(batch.r)

        of_kept = self._sum_over_chunks(fill_chunk, 2 * self._M.size, threaded).reshape(2, -1)
        gradient, diagonal = map(self._joined, of_kept, of_satellites)
        return gradient, diagonal

    def eliminate(self, shift: np.ndarray, precondition: bool, record: bool = False) -> None:
        """Make this the complement of H + diag(shift). An infinite shift holds its coordinate at zero.

        `precondition` prepares the method of that name, and with `record` also `free_direction`.
        """
        kept_shift = shift[self.kept]
        satellite_shift = shift[self._eliminated]
        self._moving = kept_shift < np.inf
        self._shift = np.where(self._moving, kept_shift, 0.0)
        self.V.start_anew(record)
        self._M.start_anew(record)

        def eliminate_chunk(chunk: Chunk, blocks: np.ndarray) -> None:
            if chunk.satellites:
                self.V.zero(chunk.satellites)
                for slot in _satellite_slots(chunk):
                    strips.add_squares(slot.strip, self.V.starts, self.V.values)
                self.V.invert(chunk.satellites, satellite_shift)
            room = self.scratch()
            for piece in chunk.pieces if precondition else []:
                for slot in piece.kept:
                    columns = piece.columns(slot)
                    complement.add_diagonal_blocks(columns, self.V.squares, 1 + LOST, self._M.starts, blocks, room)

        blocks = self._sum_over_chunks(eliminate_chunk, len(self._M.values) * precondition)
        if precondition:
            self._M.values[:] = blocks
            self._M.invert(range(self._M.count), kept_shift)

    def precondition(self, residual: np.ndarray) -> np.ndarray:
        """Solve with the diagonal blocks of S. They leave out what two rows give that share a block and a satellite."""
        x = residual.copy()
        self._M.solve_in_place(range(self._M.count), x)
        return x

    def multiply(self, x: np.ndarray) -> np.ndarray:
        """S x."""
        return self._moving * self._sweep(x, np.empty(self.V.size), forced=False) + self._shift * x

    def reduce(self, force: np.ndarray) -> tuple[np.ndarray, float]:
        """The right side for S, and fₚᵀV⁻¹fₚ: the decrease that the satellites give while all else stands still."""
        own = force[self._eliminated]
        moved = own.copy()
        reduced = force[self.kept] - self._sweep(None, moved, forced=True)
        return self._moving * reduced, float(np.einsum("i,i", own, moved))

    def expand(self, x: np.ndarray, force: np.ndarray) -> np.ndarray:
        """The whole step, whose kept coordinates are x."""
        moved = force[self._eliminated].copy()
        if self.V.count:
            self._sweep(x, moved, forced=True, pull=False)
        return self._joined(x, moved)

    def times_whole(self, x: np.ndarray) -> np.ndarray:
        """H x, with no shift and nothing held."""
        kept = x[self.kept]
        own = x[self._eliminated]
        of_satellites = np.zeros(self.V.size)

        def multiply_chunk(chunk: Chunk, total: np.ndarray) -> None:
            for piece in chunk.pieces:
                u = _times_kept(piece, kept)
                if piece.satellites:
                    strips.add_times(piece.satellites.strip, own, u)
                    strips.add_transpose_times(piece.satellites.strip, 1.0, u, of_satellites)
                for slot in piece.kept:
                    strips.add_transpose_times(slot.strip, 1.0, u, total)

        return self._joined(self._sum_over_chunks(multiply_chunk, self._M.size), of_satellites)

    @property
    def has_free_directions(self) -> bool:
        """Whether some block leaves a direction free while all others stand still. It needs the preconditioner."""
        return self.V.has_free_directions or self._M.has_free_directions

    def free_direction(self, force: np.ndarray) -> np.ndarray:
        """How the force moves those directions."""
        return self._joined(self._M.free_direction(force[self.kept]), self.V.free_direction(force[self._eliminated]))

    def scratch(self) -> complement.Scratch:
        return complement.Scratch.of(*self._largest)

    def _sweep(self, x: np.ndarray | None, w: np.ndarray, forced: bool, pull: bool = True) -> np.ndarray:
        """Set w = V⁻¹(f - PᵀK x), where f is w if `forced` and else 0. With `pull`, give Kᵀ(K x + P w)."""

        def sweep_chunk(chunk: Chunk, total: np.ndarray) -> None:
            changes = [_times_kept(piece, x) for piece in chunk.pieces]
            if chunk.satellites:
                if not forced:
                    w[self.V.coordinates(chunk.satellites)] = 0.0
                for slot, u in zip(_satellite_slots(chunk), changes, strict=True):
                    if x is not None:
                        strips.add_transpose_times(slot.strip, -1.0, u, w)
                self.V.solve_in_place(chunk.satellites, w)
            if not pull:
                return
            for piece, u in zip(chunk.pieces, changes, strict=True):
                if piece.satellites:
                    strips.add_times(piece.satellites.strip, w, u)
                for slot in piece.kept:
                    strips.add_transpose_times(slot.strip, 1.0, u, total)

        return self._sum_over_chunks(sweep_chunk, self._M.size)

    def _sum_over_chunks(
        self, add: Callable[[Chunk, np.ndarray], None], size: int, threaded: bool = True
    ) -> np.ndarray:
        """The sum of what each chunk adds to a vector of this size."""
        totals = np.zeros((len(self._shares), size))

        def add_share(share: int) -> None:
            for chunk in self._shares[share]:
                add(chunk, totals[share])

        threads.each(add_share, range(len(totals)), most=MOST_SHARES if threaded else 1)
        return totals.sum(axis=0)

    def _joined(self, kept: np.ndarray, satellites: np.ndarray) -> np.ndarray:
        whole = np.empty(self._size)
        whole[self.kept] = kept
        whole[self._eliminated] = satellites
        return whole


def _index_of(mask: np.ndarray) -> slice | np.ndarray:
    """A slice if one will do, since that copies nothing."""
    first = int(mask.argmax())
    run = slice(first, first + np.count_nonzero(mask))
    return run if mask[run].all() else mask


def _slot(left: int, J: np.ndarray, blocks: np.ndarray, side: BlockDiagonal) -> Slot:
    return Slot(left, J, Flat(strip_of(J, 0, J.shape[-1], blocks, side.origin)))


def _satellite_slots(chunk: Chunk) -> list[Slot]:
    return [piece.satellites for piece in chunk.pieces if piece.satellites]


def _times_kept(piece: Piece, x: np.ndarray | None) -> np.ndarray:
    """K x for the rows of a piece."""
    u = np.zeros(piece.shape)
    if x is not None:
        for slot in piece.kept:
            strips.add_times(slot.strip, x, u)
    return u


def _store(slot: Slot, first: int, batch: Batch, sums: np.ndarray) -> None:
    """Store a slot's part of the rows from `first` on, and add to the gradient and the diagonal in `sums`."""
    stored = slot.strip.values
    source = strip_of(batch.J, slot.left, stored.width, stored.blocks[first:], stored.origin)
    weighted = batch.weights is not None
    residuals = strips.Residuals(batch.r, weighted, batch.weights if weighted else batch.r)
    strips.store(source, residuals, slot.J[first:], *sums)
