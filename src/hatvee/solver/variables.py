"""What a problem's variables are, and the handles by which users name them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from hatvee import storage, threads
from hatvee.errors import InputError, every, first_index, place
from hatvee.expr import Shape, broadcast
from hatvee.groups import Array, Manifold, Rn
from hatvee.groups.manifold import Description, describe, described
from hatvee.runtime import as_array, autodiff, namespace
from hatvee.runtime.libraries import to_numpy
from hatvee.storage import version1

T = TypeVar("T")

COPIED = 2**19  # numbers whose copy repays waking a thread


def new_key() -> bytes:
    """An identity that survives pickling."""
    return os.urandom(12)


class Kind(NamedTuple):
    """What one variable is. The solver sees a plain vector or number as an element of Rn."""

    manifold: type[Manifold]
    plain: Shape | None  # the shape of the plain array that users see, or None for an element

    def shown(self, params: Array) -> Any:
        """`params` of shape (*batch, P), as users see them."""
        if self.plain is None:
            return self.manifold._of(params)
        return params if self.plain else params[..., 0][()]

    def __str__(self) -> str:
        if self.plain is None:
            return str(self.manifold)
        return f"vectors of length {self.plain[0]}" if self.plain else "numbers"


@dataclass(frozen=True, eq=False)
class Declaration:
    """The batch of variables that one call of `Problem.variable` declares. A *position* counts them, flattened."""

    name: str
    kind: Kind
    shape: Shape
    key: bytes = field(default_factory=new_key)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def handle(self) -> Variable:
        return Variable([self], np.arange(self.count).reshape(self.shape))

    def label(self, position: int) -> str:
        index = ", ".join(str(i) for i in np.unravel_index(position, self.shape))
        return f"{self.name}[{index}]" if self.shape else self.name

    def __reduce__(self) -> storage.Record:
        manifold = describe(self.kind.manifold)
        return storage.record(
            "Variable.declaration",
            2,
            name=self.name,
            manifold=manifold,
            plain=self.kind.plain,
            shape=self.shape,
            key=self.key,
        )


@storage.reader("Variable.declaration", 2)
def _read_declaration(name: str, manifold: Description, plain: Shape | None, shape: Shape, key: bytes) -> Declaration:
    return Declaration(name, Kind(described(manifold), plain), shape, key)


class Variable(Generic[T]):
    """A handle on some of a problem's variables. It indexes and broadcasts as a NumPy array of them would.

    >>> poses = hv.Problem().variable(SE3.identity((4, 5)), name="poses")
    >>> poses[1:, 0]
    <variable 'poses': SE3 of batch shape (3,)>
    """

    def __init__(self, declarations: Sequence[Declaration], positions: np.ndarray, sources: np.ndarray | None = None):
        """Variable k has `positions[k]` in `declarations[sources[k]]`. With one declaration there are no `sources`."""
        self.declarations = declarations
        self.positions = positions
        self.sources = sources
        self.kind = declarations[0].kind

    @classmethod
    def stack(cls, variables: Iterable[Variable[T]]) -> Variable[T]:
        """One handle for several of one kind and batch shape, along a new first axis.

        >>> problem = hv.Problem()
        >>> a, b = problem.variable(SE2.identity(), name="a"), problem.variable(SE2.identity(), name="b")
        >>> hv.Variable.stack([a, b, a])
        <variable 'a, b': SE2 of batch shape (3,)>
        """
        parts = list(variables)
        _check_stackable(parts)
        declarations: list[Declaration] = []
        numbers: dict[bytes, int] = {}  # of the declarations, by key
        sources = np.empty((len(parts), *parts[0].shape), np.int64)
        for k, part in enumerate(parts):
            for declaration in part.declarations:
                if declaration.key not in numbers:
                    numbers[declaration.key] = len(declarations)
                    declarations.append(declaration)
            own = np.array([numbers[declaration.key] for declaration in part.declarations])
            sources[k] = own[0 if part.sources is None else part.sources]
        return _drawn_from(declarations, np.stack([part.positions for part in parts]), sources)

    @property
    def name(self) -> str:
        """The name that errors use."""
        names = [declaration.name for declaration in self.declarations[:3]]
        return ", ".join(names) + (", ..." if len(self.declarations) > 3 else "")

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return self.positions.shape

    def __getitem__(self, index: Any) -> Variable[T]:
        try:
            positions = np.asarray(self.positions[index])
        except IndexError as error:
            one_vector = self.kind.plain and not self.shape
            cause = "it is one vector; a batch of numbers is declared with scalar=True" if one_vector else error
            raise OutOfRange(
                f"the variable {self.name!r} of batch shape {self.shape} cannot take this index: {cause}"
            ) from None
        if self.sources is None:
            return Variable(self.declarations, positions)
        return _drawn_from(self.declarations, positions, np.asarray(self.sources[index]))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"the variable {self.name!r} is a single one, which has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Variable[T]]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise InputError(
            f"the variable {self.name!r} stands where numbers are needed; pass it to `add` as an argument "
            "of the residual, or read its value with solution[variable]"
        )

    def __repr__(self) -> str:
        return f"<variable {self.name!r}: {self.kind.manifold} of batch shape {self.shape}>"

    def __reduce__(self) -> storage.Record:
        declarations = list(self.declarations)
        return storage.record("Variable", 2, declarations=declarations, positions=self.positions, sources=self.sources)

    __setstate__ = version1.upgrade


@storage.reader("Variable", 2)
def _read_variable(declarations: list[Declaration], positions: np.ndarray, sources: np.ndarray | None) -> Variable:
    return Variable(declarations, positions, sources)


def _drawn_from(declarations: Sequence[Declaration], positions: np.ndarray, sources: np.ndarray) -> Variable:
    """A handle that keeps only the declarations that it uses, so that a small part of a long stack is cheap."""
    used = np.unique(sources)
    if len(used) > 1:
        return Variable([declarations[k] for k in used], positions, used.searchsorted(sources))
    return Variable([declarations[used[0] if len(used) else 0]], positions)


def _check_stackable(parts: Sequence[Variable]) -> None:
    if not parts:
        raise InputError("Variable.stack got no variable; it needs at least one")
    first = parts[0]
    for k, part in enumerate(parts):
        if not isinstance(part, Variable):
            raise InputError(f"Variable.stack got {part!r:.80} at index {k}; it takes what Problem.variable returns")
        if part.kind != first.kind or part.shape != first.shape:
            raise InputError(
                f"Variable.stack got {part.name!r}, {part.kind} of batch shape {part.shape}, after {first.name!r}, "
                f"{first.kind} of batch shape {first.shape}; all must have one kind and shape"
            )


def is_list_of_handles(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, Variable) for item in value)


class OutOfRange(InputError, IndexError):
    """A handle got an index that it cannot take."""


# Where the variables are. Those of one manifold lie end to end as they were declared, and a *place* counts them.


class Placed(NamedTuple):
    """A declaration, and the place of its first variable."""

    declaration: Declaration
    first: int


def places_of(variable: Variable, declared: Mapping[bytes, Placed]) -> np.ndarray:
    """The place of each variable of a handle. `declared` holds a problem's declarations, by key."""
    try:
        firsts = [declared[declaration.key].first for declaration in variable.declarations]
    except (AttributeError, KeyError):
        advice = "; join several with hv.Variable.stack" if is_list_of_handles(variable) else ""
        raise InputError(f"{variable!r:.80} is not a variable of this problem{advice}") from None
    if variable.sources is not None:
        return variable.positions + np.take(firsts, variable.sources)
    return np.asarray(variable.positions + firsts[0]) if firsts[0] else variable.positions


# Values and shapes


def private_copy(value: Array, name: str, of_element: bool, tensors: bool = False) -> Array:
    """The numbers in float64, safe from later changes. Nobody can change an element's array, so that is shared.

    With `tensors`, a tensor stays one.
    """
    if of_element and type(value) is np.ndarray:
        return np.asarray(value, np.float64, order="C")
    array = as_array(value, name)
    if type(array) is not np.ndarray and (library := autodiff.find([array])):
        if tensors:
            return library.private_copy(array, name)
        if library.needs_gradient(array):
            raise InputError(f"{name} got a tensor with a gradient, which only hv.Problem passes on; detach it")
        array = to_numpy(array)
    return _copy_on_threads(np.asarray(array))


def _copy_on_threads(array: np.ndarray) -> np.ndarray:
    workers = threads.count(most=array.size // COPIED)
    if workers == 1:
        return np.array(array, np.float64, order="C")
    copy = np.empty(array.shape)
    length = -(-len(array) // workers)

    def fill(first: int) -> None:
        copy[first : first + length] = array[first : first + length]

    threads.each(fill, range(0, len(array), length))
    return copy


def read_value(value: Manifold | Array, name: str, scalar: bool, tensors: bool = False) -> tuple[Kind, Array]:
    """The kind of a starting value, and a `private_copy` of its numbers, of shape (*batch, P)."""
    if isinstance(value, Manifold):
        kind = Kind(type(value), None)
        params = private_copy(value.params, name, of_element=True, tensors=tensors)
        if type(params) is np.ndarray and value.dtype.itemsize < 8:
            params = value.from_params(params).params  # back onto the manifold, to all the new digits
    else:
        params = private_copy(value, f"the variable {name!r}", of_element=False, tensors=tensors)
        plain = () if scalar else tuple(params.shape[-1:])
        if plain == (0,):
            raise InputError(f"the variable {name!r} has shape {tuple(params.shape)}; a vector cannot be empty")
        if not plain:
            params = params[..., None]
        kind = Kind(Rn(params.shape[-1]), plain)
    finite = namespace(params).isfinite(params)
    if not (every(finite) if type(params) is np.ndarray else finite.all()):
        params = to_numpy(params)
        index = first_index(~np.isfinite(params))[:-1]
        raise InputError(f"the variable {name!r} starts at {params[index]}{place(index)}; it must be finite")
    return kind, params


def common_shape(variables: Sequence[Variable]) -> Shape:
    try:
        return broadcast(variable.shape for variable in variables)
    except InputError:
        listed = ", ".join(f"{variable.name!r} has {variable.shape}" for variable in variables)
        raise InputError(f"the variables' batch shapes do not broadcast: {listed}") from None


def spread(array: Array, shape: Shape) -> Array:
    """`np.broadcast_to`, which takes microseconds even where it has nothing to do."""
    return array if array.shape == shape else namespace(array).broadcast_to(array, shape)
