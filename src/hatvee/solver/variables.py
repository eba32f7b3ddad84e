"""Unknowns, and the handles by which users name them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from hatvee.errors import InputError, first_index, place
from hatvee.expr import Shape
from hatvee.expr.traced import broadcast
from hatvee.groups import Manifold, Rn
from hatvee.runtime import as_array

T = TypeVar("T")


def new_key() -> bytes:
    """An identity that survives pickling."""
    return os.urandom(12)


class Kind(NamedTuple):
    """What one unknown is. The solver sees a plain vector or number as an element of Rn."""

    manifold: type[Manifold]
    plain: Shape | None  # the shape of the plain array that users see, or None for an element

    def shown(self, params: Any) -> Any:
        """`params` of shape (*batch, P), as users see them."""
        if self.plain is None:
            return self.manifold._of(params)
        return params if self.plain else params[..., 0][()]


@dataclass(frozen=True, eq=False)
class Unknowns:
    """What one call of `Problem.variable` declares."""

    name: str
    kind: Kind
    shape: Shape
    start: np.ndarray  # (count, P)
    key: bytes = field(default_factory=new_key)

    def handle(self) -> Variable:
        return Variable(self, np.arange(len(self.start)).reshape(self.shape))

    def label(self, position: int) -> str:
        index = ", ".join(str(i) for i in np.unravel_index(position, self.shape))
        return f"{self.name}[{index}]" if self.shape else self.name


def kept(value: Any, name: str, of_element: bool) -> np.ndarray:
    """A copy in float64. The NumPy array of an element needs none, since nobody can change it."""
    shared = of_element and type(value) is np.ndarray
    return np.array(as_array(value, name), np.float64, copy=None if shared else True, order="C")


def read_value(value: Any, name: str, scalar: bool) -> tuple[Kind, np.ndarray]:
    """The kind of a starting value, and its numbers in float64, of shape (*batch, P), safe from later changes."""
    if isinstance(value, Manifold):
        kind, params = Kind(type(value), None), kept(value.params, name, of_element=True)
        if np.asarray(value.params).dtype != np.float64:
            params = value.from_params(params).params  # back onto the manifold, to all the new digits
    else:
        params = kept(value, f"the variable {name!r}", of_element=False)
        plain = () if scalar else params.shape[-1:]
        if plain == (0,):
            raise InputError(f"the variable {name!r} has shape {params.shape}; a vector cannot be empty")
        params = params if plain else params[..., None]
        kind = Kind(Rn(params.shape[-1]), plain)
    if not np.isfinite(params).all():
        index = first_index(~np.isfinite(params))[:-1]
        raise InputError(f"the variable {name!r} starts at {params[index]}{place(index)}; it must be finite")
    return kind, params


class Variable(Generic[T]):
    """A handle on some of a problem's unknowns. It indexes and broadcasts as a NumPy array of them would.

    >>> poses = hv.Problem().variable(SE3.identity((4, 5)), name="poses")
    >>> poses[1:, 0]
    <variable 'poses': SE3 of batch shape (3,)>
    """

    __slots__ = ("positions", "unknowns")

    def __init__(self, unknowns: Unknowns, positions: np.ndarray):
        self.unknowns, self.positions = unknowns, positions

    @property
    def name(self) -> str:
        """The name that errors use."""
        return self.unknowns.name

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return self.positions.shape

    def __getitem__(self, index: Any) -> Variable[T]:
        try:
            return Variable(self.unknowns, np.asarray(self.positions[index]))
        except IndexError as error:
            vector = self.unknowns.kind.plain and not self.shape
            cause = "it is one vector; a batch of numbers is declared with scalar=True" if vector else error
            raise OutOfRange(
                f"the variable {self.name!r} of batch shape {self.shape} cannot take this index: {cause}"
            ) from None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"the variable {self.name!r} is a single one, which has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Variable[T]]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise InputError(
            f"the variable {self.name!r} stands where numbers are needed; pass it to `add` as an argument "
            "of the residual, or read its value with solution[variable]"
        )

    def __repr__(self) -> str:
        return f"<variable {self.name!r}: {self.unknowns.kind.manifold} of batch shape {self.shape}>"


class OutOfRange(InputError, IndexError):
    """A handle got an index that it cannot take."""


def common_shape(variables: list[Variable]) -> Shape:
    try:
        return broadcast(variable.shape for variable in variables)
    except InputError:
        listed = ", ".join(f"{variable.name!r} has {variable.shape}" for variable in variables)
        raise InputError(f"the variables' batch shapes do not broadcast: {listed}") from None


def spread(array: np.ndarray, shape: Shape) -> np.ndarray:
    """`np.broadcast_to`, which takes microseconds even where it has nothing to do."""
    return array if array.shape == shape else np.broadcast_to(array, shape)
