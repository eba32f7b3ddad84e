"""Moving parts between the ledger, which has a row for each variable, and their records, which are columns."""

from __future__ import annotations

from typing import NamedTuple

from hatvee.native.kernels import Pointer, kernel
from hatvee.solver.lanes.state import NO_DOUBT, WITHIN_TOLERANCE, State

# Only single numbers precede these fields, so their places are the same in every layout.
STATUS, DOUBT, ITERATIONS, COST, START_COST = map(
    State._fields.index, ["status", "doubt", "iterations", "cost", "start_cost"]
)


class Standing(NamedTuple):
    """The arrays of a `Ledger` that have an entry for each part."""

    running: Pointer
    converged: Pointer
    iterations: Pointer
    cost: Pointer
    start_cost: Pointer


@kernel
def read_variables(count: int, places: Pointer, size: int, params: Pointer, columns: Pointer) -> None:
    """`columns[:] = params[places].T`, for variables of this size."""
    for part in range(count):
        for k in range(size):
            columns[k * count + part] = params[places[part] * size + k]


@kernel
def write_variables(count: int, places: Pointer, size: int, params: Pointer, columns: Pointer) -> None:
    """`params[places] = columns.T`"""
    for part in range(count):
        for k in range(size):
            params[places[part] * size + k] = columns[k * count + part]


@kernel
def write_standing(count: int, parts: Pointer, records: Pointer, ledger: Standing) -> int:
    """Note where the parts stand. Gives the number of those that have not converged beyond doubt."""
    unsettled = 0
    for k in range(count):
        part = parts[k]
        ledger.iterations[part] = int(records[ITERATIONS * count + k])
        ledger.cost[part] = records[COST * count + k]
        ledger.start_cost[part] = records[START_COST * count + k]
        if records[STATUS * count + k] >= WITHIN_TOLERANCE and records[DOUBT * count + k] == NO_DOUBT:
            ledger.running[part] = False
            ledger.converged[part] = True
        else:
            unsettled += 1
    return unsettled
