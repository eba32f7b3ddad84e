"""A graph as plain data. Variables and rows are named by arbitrary whole numbers. The factor is left out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee.groups.manifold import describe, described
from hatvee.smoother.core import Core, numbers_of, state_of
from hatvee.storage import Fields


class Loaded(NamedTuple):
    core: Core
    variables: dict[int, int]  # the new name for each that was stored
    rows: dict[int, int]


def core_fields(core: Core) -> Fields:
    """A state is θ, δ and the travel, end to end. A prior costs ‖r + R (travel + δ)‖² + constant."""
    core.read_all()
    reals = core.heap.graph.reals
    manifolds = []
    for M, variables in core.variables_by_manifold().items():
        places = numbers_of(M, variables)
        states = reals[state_of(places)]
        manifolds.append({"manifold": describe(M), "names": variables, "states": states, "fixed": reals[places.fixed]})
    groups = [
        {"form": form, "names": rows, "variables": core.variables_of(rows), "data": core.data_of(rows)}
        for form, rows in core.rows_by_form().items()
    ]
    priors = [
        {"variables": model.variables, "r": model.r, "R": model.J, "constant": model.offset}
        for model in map(core.model, core.priors)
    ]
    return {
        "manifolds": manifolds,
        "groups": groups,
        "priors": priors,
        "new": list(core.new_rows),
        "removed": list(core.removed),
        "retired": core.heap.status.retired[0],
    }


def load_core(
    manifolds: list[Fields],
    groups: list[Fields],
    priors: list[Fields],
    new: list[int],
    removed: list[int],
    retired: float,
) -> Loaded:
    """The `new` and `removed` rows wait for the next update. `retired` is the cost of rows that left no prior."""
    core = Core()
    variables: dict[int, int] = {}
    for fields in manifolds:
        M = described(fields["manifold"])
        own = np.array([core.add_variable(M, b"") for _ in fields["names"]])
        places = numbers_of(M, own)
        core.heap.graph.reals[state_of(places)] = fields["states"]
        core.heap.graph.reals[places.fixed] = fields["fixed"]
        core.note_fixed(own)
        variables.update(zip(fields["names"].tolist(), own.tolist(), strict=True))

    rows = {}
    for fields in groups:
        for name, ends, data in zip(
            fields["names"].tolist(), fields["variables"].tolist(), fields["data"], strict=True
        ):
            rows[name] = core.add_row(fields["form"], [variables[v] for v in ends], data.tobytes())
    for fields in priors:
        core.add_prior([variables[v] for v in fields["variables"]], fields["r"], fields["R"], fields["constant"])

    waiting = dict.fromkeys(rows[name] for name in new)
    core.new_rows = {row: None for row in core.new_rows if row not in waiting}
    core.void()
    core.admit()
    core.new_rows = waiting
    core.removed = [rows[name] for name in removed]
    core.refresh()
    core.heap.status.cost[0] = core.heap.status.measured[0]
    core.heap.status.retired[0] = retired
    return Loaded(core, variables, rows)
