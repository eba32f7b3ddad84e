"""The values that a solve starts from: the problem's own, or others that replace them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hatvee.errors import InputError
from hatvee.groups import Array, Manifold
from hatvee.solver.solution import Solution
from hatvee.solver.space import Space, Values, overwritten
from hatvee.solver.variables import Variable, read_value

Start: TypeAlias = Solution | Mapping[Variable, Any]  # values that replace the starting ones


class GivenStart(NamedTuple):
    """The `params` of the variables at some places: one item for each, or one for all."""

    manifold: type[Manifold]
    places: np.ndarray
    params: Array


def given_starts(space: Space, initial: Start | None) -> list[GivenStart]:
    if initial is None:
        return []
    if isinstance(initial, Solution):
        counts = space.shared_with(initial._space)
        if counts is None:
            raise InputError("initial is a solution of another problem; pass its values as {variable: value}")
        return [GivenStart(M, np.arange(count), initial._values[M][:count]) for M, count in counts.items()]
    if not isinstance(initial, Mapping):
        raise InputError(f"initial is {type(initial).__name__}; it must be a solution or {{variable: value}}")
    given = []
    for variable, value in initial.items():
        places = space.places(variable)
        own = variable.kind
        kind, params = read_value(value, variable.name, scalar=own.plain == (), tensors=True)
        batch = tuple(params.shape[:-1])
        if kind.manifold is not own.manifold or batch not in ((), variable.shape):
            raise InputError(
                f"the initial value of {variable.name!r} is {kind.manifold} of batch shape {batch}; "
                f"it must be {own.manifold} of batch shape {variable.shape}"
            )
        given.append(GivenStart(own.manifold, places, params))
    return given


def starting_values(space: Space, given: Sequence[GivenStart]) -> Values:
    """The space's own start, overwritten by each of the given ones in turn."""
    if not given:
        return space.start
    return {
        M: overwritten(start, [(places, params) for manifold, places, params in given if manifold is M])
        for M, start in space.start.items()
    }
