"""The poses and landmarks of a graph that is being built: their ids, their starting values, and which are fixed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.posegraph.ids import NO_IDS, IdSet, places, repeated
from hatvee.solver.space import overwritten

OTHER_ROLE = {"pose": "landmark", "landmark": "pose"}


class Values(NamedTuple):
    """Some ids, and a row for each: a pose's `params` or a landmark's position."""

    ids: np.ndarray
    rows: np.ndarray


class Nodes:
    """A role is "pose" or "landmark". No id has both. The ids that this starts with are sorted and distinct."""

    def __init__(self, pose_ids: np.ndarray = NO_IDS, landmark_ids: np.ndarray = NO_IDS):
        self.named = {"pose": IdSet(pose_ids), "landmark": IdSet(landmark_ids)}
        self.given = IdSet()  # those that have a starting value
        self.fixed = IdSet()
        self._values: dict[str, list[Values]] = {"pose": [], "landmark": []}

    def name(self, **ids_by_role: np.ndarray) -> None:
        """Take in all these ids, or none of them."""
        for role, ids in ids_by_role.items():
            refuse_clashes(ids, self.named[OTHER_ROLE[role]])
        for role, ids in ids_by_role.items():
            self.named[role].add(ids)

    def give(self, role: str, ids: np.ndarray, rows: np.ndarray) -> None:
        """Take in starting values, each id's first."""
        refuse_clashes(ids, self.named[OTHER_ROLE[role]])
        for twice in self.given.common(ids), repeated(ids):
            if len(twice):
                raise InputError(f"{role} {twice[0]} is given a starting value twice")
        self.named[role].add(ids)
        self.given.add(ids)
        self._values[role].append(Values(ids, rows))

    def fix(self, ids: np.ndarray) -> None:
        unknown = ids[~(self.named["pose"].holds(ids) | self.named["landmark"].holds(ids))]
        if len(unknown):
            raise InputError(f"cannot fix id {unknown[0]}: the graph has no such pose or landmark")
        self.fixed.add(ids)

    def forget_unused(self, used: IdSet) -> None:
        """Drop the ids that are not `used` by a measurement, have no value and are not fixed."""
        for role, named in self.named.items():
            ids = named.sorted
            self.named[role] = IdSet(ids[used.holds(ids) | self.given.holds(ids) | self.fixed.holds(ids)])

    def values(self, role: str) -> list[Values]:
        """The starting values that were given, as one batch or none."""
        batches = self._values[role]
        if len(batches) > 1:
            ids, rows = zip(*batches, strict=True)
            batches = self._values[role] = [Values(np.concatenate(ids), np.concatenate(rows))]
        return list(batches)

    def start(self, role: str, default: np.ndarray, newer: Values | None) -> tuple[np.ndarray, np.ndarray]:
        """A row for each id in rising order, and a mask of those that are not the default. `newer` values win."""
        ids = self.named[role].sorted
        batches = self.values(role)
        if newer is not None:
            batches.append(newer)
        changes = [(places(batch.ids, ids), batch.rows) for batch in batches]
        known = np.zeros(len(ids), bool)
        for index, _ in changes:
            known[index] = True
        return overwritten(np.broadcast_to(default, (len(ids), len(default))), changes), known


def refuse_clashes(ids: np.ndarray, of_other_role: IdSet) -> None:
    clashes = of_other_role.common(ids)
    if len(clashes):
        raise InputError(f"id {clashes[0]} names both a pose and a landmark; they cannot share ids")
