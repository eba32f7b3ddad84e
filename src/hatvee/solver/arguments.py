"""The arguments that a `Problem` and a `Smoother` both take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError
from hatvee.groups import Array
from hatvee.solver.terms import BoundTerm, Loss, bind
from hatvee.solver.variables import Variable, is_list_of_handles


def bind_named(
    residual: Callable[..., Array], args: Sequence[Any], name: str | None, loss: Loss | None, **options: Any
) -> BoundTerm:
    """`bind`, under the function's own name if none is given."""
    if not callable(residual):
        raise InputError(f"the residual is {residual!r:.80}; it must be a function")
    name = str(getattr(residual, "__name__", type(residual).__name__) if name is None else name)
    try:
        return bind(name, residual, args, loss, **options)
    except (AttributeError, TypeError, InputError) as error:
        if any(map(is_list_of_handles, args)):
            raise InputError(
                f"the term {name!r} got a list of variables, which its function receives whole, as a tuple; "
                f"for one row each, pass hv.Variable.stack(variables). As it is: {error}"
            ) from error
        raise


def chosen_coordinates(variable: Variable, coordinates: ArrayLike | slice | None) -> np.ndarray:
    """The numbers of those that `fix` is asked to hold."""
    dof = variable.kind.manifold.dof
    if coordinates is None:
        return np.arange(dof)
    index: Any = list(coordinates) if isinstance(coordinates, tuple) else coordinates
    try:
        return np.arange(dof)[index].ravel()
    except IndexError:
        raise InputError(f"coordinates is {coordinates!r:.80}; those of {variable.name!r} are 0 to {dof - 1}") from None


def check_limits(max_iterations: object, tolerance: object) -> None:
    if not isinstance(max_iterations, (int, Integral)) or int(max_iterations) < 0:
        raise InputError(f"max_iterations is {max_iterations!r}; it must be a whole number from 0")
    if not (tolerance is None or (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1)):
        raise InputError(f"the tolerance is {tolerance!r}; it must be at least 0 and less than 1")
