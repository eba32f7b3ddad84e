"""Which parts fit the lanes. Those with the same variables and the same kinds of rows are a family, and share code.

All of this follows from the pattern of a system, and from none of its numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hatvee.groups import Manifold
from hatvee.groups.access import formulas_of
from hatvee.solver.lanes.state import Layout, layout_of
from hatvee.solver.lanes.sums import RowSums, Wiring
from hatvee.solver.partition import Members
from hatvee.solver.rows import Rows
from hatvee.solver.stopping import SMALL
from hatvee.solver.system import System

MOST_NUMBERS = 2**14  # in the rows of one part; the general loop, which fills the lanes with rows, is as quick for more
ABSENT = -2  # the variables of a group in which a part has no row


class Bundle(NamedTuple):
    """The rows that a family has in one group."""

    rows: Rows
    members: Members  # which of them each part has
    sums: RowSums


class Family(NamedTuple):
    layout: Layout
    parts: np.ndarray  # in rising order
    places: list[np.ndarray]  # of each variable of the layout, for each part
    bundles: list[Bundle]


def find_families(system: System, parts: np.ndarray) -> list[Family]:
    """The families among these parts, which are in rising order and have rows."""
    parts = _without(parts, system.partition.sizes > SMALL)
    if not len(parts):
        return []
    numbers = _numbers_in_parts(system)
    unsuited = np.zeros(system.partition.count, bool)
    wirings = [_wire(system, group, numbers, unsuited) for group in range(len(system.rows))]
    parts = _without(parts, unsuited)
    families = (_family(system, alike, wirings) for alike in _sorted_out(parts, wirings))
    return [family for family in families if family]


def _without(parts: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return parts[~mask[parts]] if np.count_nonzero(mask) else parts


def _numbers_in_parts(system: System) -> dict[type[Manifold], np.ndarray | int]:
    """The number that each variable has within its part, or -1. It is one for all, where a manifold's agree."""
    partition = system.partition
    space = system.space
    if not partition.joins_blocks and all(map(space.all_move, space.blocks)):
        return dict.fromkeys(space.blocks, 0)
    ranks = None
    if partition.joins_blocks:
        blocks = Members.sorted(partition.of_block[:-1], partition.count)
        positions = np.arange(len(space.sizes))
        ranks = np.full(len(positions) + 1, -1)
        ranks[blocks.at(positions)] = positions - blocks.first[:-1].repeat(blocks.counts)
    numbers: dict[type[Manifold], np.ndarray | int] = {}
    for M, own in space.blocks.items():
        if not space.moves(M):
            numbers[M] = -1
            continue
        each = np.minimum(own, 0) if ranks is None else ranks[own]
        numbers[M] = each if np.count_nonzero(each != each[0]) else int(each[0])
    return numbers


def _wire(
    system: System, group: int, numbers: dict[type[Manifold], np.ndarray | int], unsuited: np.ndarray
) -> list[np.ndarray | int]:
    """For each slot of a group, the number of its variable: one for each part, or one for all.

    A part is marked `unsuited` if its rows of this group differ in that, as along a chain: each would need its code.
    """
    rows = system.rows[group]
    members = system.partition.rows[group]
    wiring: list[np.ndarray | int] = []
    for M, places in zip(rows.manifolds, rows.places, strict=True):
        number = numbers[M]
        if not isinstance(number, int):
            owners = system.partition.of_rows[group]
            of_row = np.broadcast_to(number[places], rows.count)
            number = np.full(len(unsuited) + 1, ABSENT)  # the last entry takes the rows of no part
            number[owners] = of_row
            unsuited[owners[(number[owners] != of_row) & (owners >= 0)]] = True
            number = number[:-1]
        wiring.append(number)
    if not (members.is_even and members.most):
        wiring[0] = np.where(members.counts > 0, wiring[0], ABSENT)
    return wiring


def _sorted_out(parts: np.ndarray, wirings: list[list[np.ndarray | int]]) -> Iterator[np.ndarray]:
    """The sets of parts that are wired alike."""
    kinds = None
    for wiring in wirings:
        for number in wiring:
            if not isinstance(number, int) and len(parts) and ((own := number[parts]) != own[0]).any():
                finer = own if kinds is None else kinds * (SMALL - ABSENT) + own
                kinds = np.unique(finer, return_inverse=True)[1]
    if kinds is not None:
        order = np.argsort(kinds, kind="stable")
        yield from np.split(parts[order], np.bincount(kinds).cumsum()[:-1])
    elif len(parts):
        yield parts


def _family(system: System, parts: np.ndarray, wirings: list[list[np.ndarray | int]]) -> Family | None:
    """Of parts that are wired alike, those whose rows are not too many. None if no such part has code."""
    space = system.space
    groups = []
    slots: dict[int, tuple[Rows, Members, int]] = {}  # for each variable of the part, a slot that holds it
    for rows, members, wiring in zip(system.rows, system.partition.rows, wirings, strict=True):
        variables = tuple([number if isinstance(number, int) else int(number[parts[0]]) for number in wiring])
        if variables[0] != ABSENT:
            groups.append((rows, members, variables))
            slots |= {number: (rows, members, slot) for slot, number in enumerate(variables) if number >= 0}
    holders = [slots[number] for number in range(len(slots))]
    manifolds = tuple([rows.manifolds[slot] for rows, _, slot in holders])
    bounded = frozenset(space.boxes.keys() & manifolds)
    if any(rows.bounds is not None for rows, _, _ in groups):
        return None
    if any(space.retraction(M) is not formulas_of(M).plus_right for M in bounded):  # the lanes would ignore a user's
        return None

    layout = layout_of(manifolds, tuple(map(space.retraction, manifolds)), bool(np.count_nonzero(space.fixed)), bounded)
    bundles = []
    for rows, members, variables in groups:
        loss = rows.loss.formula if rows.loss else None
        own = Wiring(layout, tuple(rows.manifolds), variables, loss, rows.weights is not None)
        bundles.append(Bundle(rows, members, rows.kernels.linearized.derived(RowSums, own)))
    if sum(bundle.members.most * bundle.sums.row_memory for bundle in bundles) > MOST_NUMBERS:
        parts = parts[sum(bundle.members.counts[parts] * bundle.sums.row_memory for bundle in bundles) <= MOST_NUMBERS]
    if (
        not len(parts)
        or not all(bundle.sums.unrolls for bundle in bundles)
        or not all(step.program.line for step in layout.retractions)
    ):
        return None
    return Family(layout, parts, [_places(system, *holder, parts) for holder in holders], bundles)


def _places(system: System, rows: Rows, members: Members, slot: int, parts: np.ndarray) -> np.ndarray:
    """Where the variable in this slot of each part's rows is."""
    if system.partition.follows_places(rows.manifolds[slot]):
        return parts
    places = rows.places[slot]
    return places.take(members.at(members.first.take(parts))) if places.ndim else np.full(len(parts), places)
