"""Elements of a manifold: an immutable batch of `params`, with plus and minus."""

from __future__ import annotations

import copyreg
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, Self, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from hatvee import storage
from hatvee.errors import InputError, TraceError
from hatvee.expr import Packed, Shape, Traced, pull
from hatvee.runtime import Formula, as_array, finite_only, libraries, namespace

Array: TypeAlias = Any  # a NumPy array, a PyTorch tensor, a JAX array or a traced array
Rules: TypeAlias = dict[str, Array]  # conditions on a constructor's input, each under its message
Side: TypeAlias = Literal["right", "left"]
Description: TypeAlias = "str | tuple[Any, ...] | type[Manifold]"  # see `describe`

if TYPE_CHECKING:
    Rng: TypeAlias = np.random.Generator | int | None

M = TypeVar("M", bound="Manifold")

_WHOLE = slice(None)
_NAMED = ("SO2", "SO3", "SE2", "SE3", "SE23", "Sim3")  # the built-in groups that no function makes
_FAMILIES = ("SO", "SE", "Rn", "Sphere", "Product")  # the functions that make the others
_made: dict[tuple[Any, ...], Any] = {}  # what they have made, by its description
_TORCH_PROTOCOL = 2  # of pickle, in which `torch.save` writes


class ManifoldType(type):
    """Prints a group by its name, and pickles it as `describe` gives it."""

    def __repr__(cls) -> str:
        return cls.__name__


class Manifold(metaclass=ManifoldType):
    """The base of every group and of `Sphere`. An instance is one element or a batch of them.

    A subclass writes each hook (`_plus`, `_minus`, ...) for one element, on traced values. `_formulas` lists the
    hooks that the public methods run, compiled and broadcast.

    >>> X = SO3.identity((4, 5))
    >>> X[1:, 0].shape, X.params.shape
    ((3,), (4, 5, 4))
    """

    __slots__ = ("_data",)  # an array, or the bytes of one element in float64
    _data: Any

    dof: ClassVar[int]
    """The length of a tangent vector."""
    param_size: ClassVar[int]
    """The length of `params`."""
    _run: ClassVar[SimpleNamespace]

    def __init__(self, *args: object, **options: object) -> None:
        name = type(self).__name__
        makers = [f"{name}.{maker}" for maker in dir(self) if maker.startswith("from_") or maker in ("exp", "random")]
        raise InputError(f"{name}(...) would not say what its numbers mean; use {', '.join(makers)}")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "param_size") and hasattr(cls, "dof"):
            cls._run = SimpleNamespace(**cls._formulas())
            libraries.add_container(cls)

    # What a manifold supplies

    def _plus(self, tau: Array, side: Side) -> Self:
        raise NotImplementedError

    def _minus(self, other: Self, side: Side) -> Array:
        raise NotImplementedError

    @classmethod
    def _from_params(cls, params: Array) -> Self:
        """The nearest element to `params`, which meet `_params_rules`."""
        return cls._of(params)

    @classmethod
    def _params_rules(cls, params: Array) -> Rules:
        """The conditions that `from_params` sets, each under its message."""
        return {}

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        raise NotImplementedError

    # Derivatives on the manifold follow from their definition, by plus and minus.

    def _pull_plus(self, cotangent: Traced, side: Side) -> Traced:
        """A cotangent of `params`, as a cotangent of the perturbation δ in X ⊕ δ."""
        return pull(lambda delta: self._plus(delta, side)._data, np.zeros(self.dof), cotangent)

    def _pull_minus(self, cotangent: Traced, side: Side) -> Traced:
        """A cotangent of Y ⊖ X at Y = X, as a cotangent of the `params` of Y."""
        return pull(lambda y: self._of(y)._minus(self, side), self._data, cotangent)

    # Compiling the hooks

    @classmethod
    def _formulas(cls) -> dict[str, Formula]:
        """The operations that the public methods run, by name. Each is compiled at its first use."""
        tangent = (cls.dof,)
        formulas = {
            "from_params": cls._formula("from_params", cls._from_params, (cls.param_size,), rules=cls._params_rules),
            "normalised": cls._formula("from_params", cls._from_params, (cls.param_size,)),
            "square_distance": cls._formula("minus", lambda Y, X: np.sum((Y - X) ** 2), cls, cls),
            "interpolate": cls._formula(
                "interpolate", lambda X, Y, t: X + t * (Y - X), cls, cls, (), rules=finite_only
            ),
        }
        for side in ("right", "left"):
            plus = partial(cls._plus, side=side)
            minus = partial(cls._minus, side=side)
            formulas[f"plus_{side}"] = cls._formula("plus", plus, cls, tangent, rules=finite_only)
            formulas[f"minus_{side}"] = cls._formula("minus", minus, cls, cls)
            pull_plus = partial(cls._pull_plus, side=side)
            pull_minus = partial(cls._pull_minus, side=side)
            formulas[f"pull_plus_{side}"] = cls._formula("plus", pull_plus, cls, (cls.param_size,))
            formulas[f"pull_minus_{side}"] = cls._formula("minus", pull_minus, cls, tangent)
        return formulas

    @classmethod
    def _formula(
        cls, name: str, hook: Callable[..., Any], *kinds: type[Manifold] | Shape, several: bool = False, **options: Any
    ) -> Formula:
        """A hook as a formula on plain arrays. Each of `kinds` is a manifold or a shape.

        Its `call` gives the result's numbers, and its `make` gives the element of this manifold that has them. A hook
        with `several` results returns them as a tuple.
        """

        def unwrapped(result: object) -> object:
            return Packed(result._data) if isinstance(result, Manifold) else result

        def on_arrays(*args: Traced) -> tuple[object, ...]:
            values = [x if isinstance(kind, tuple) else kind._of(x) for kind, x in zip(kinds, args, strict=True)]
            result = hook(*values)
            results = result if several else (result,)
            return tuple(map(unwrapped, results))

        shapes = [kind if isinstance(kind, tuple) else (kind.param_size,) for kind in kinds]
        return Formula(on_arrays, *shapes, name=f"{cls.__name__}.{name}", holder=cls, **options)

    @classmethod
    def _of(cls, params: Array) -> Self:
        """The element with these `params`, unchecked and not copied."""
        element = object.__new__(cls)  # torch.compile 2.11 cannot trace it under another name
        element._data = params
        return element

    # Making elements

    @classmethod
    def from_params(cls, params: Array) -> Self:
        """The elements with these stored numbers, checked and normalised.

        >>> SO2.from_params([0.0, 2.0]).params
        array([0., 1.])
        """
        return cls._run.from_params.make(params)

    @classmethod
    def random(cls, shape: int | Shape = (), rng: Rng = None) -> Self:
        """Random elements. Rotations are uniform (Haar), and other coordinates are standard normal.

        >>> SE3.random(10, rng=0).shape
        (10,)
        """
        return cls._random(batch_shape(shape), np.random.default_rng(rng))

    # Plus and minus

    def plus(self, tau: Array, side: Side = "right") -> Self:
        """X ⊕ τ = X Exp(τ), also written `X + tau`; on the left, Exp(τ) X.

        >>> SE2.from_xyangle([0, 0, np.pi / 2]).plus([1, 0, 0]).translation.round(3)
        array([0., 1.])
        """
        formula = self._run.plus_right if is_right(side) else self._run.plus_left
        return formula.make(self._data, tau)

    def minus(self, other: Self, side: Side = "right") -> Array:
        """Y ⊖ X = Log(X⁻¹ Y), also written `Y - X`; on the left, Log(Y X⁻¹).

        >>> SO2.from_angle(0.5).minus(SO2.from_angle(0.2))
        array([0.3])
        """
        formula = self._run.minus_right if is_right(side) else self._run.minus_left
        return formula.call(self._data, self._same(other, "minus")._data)

    def __add__(self, tau: Array) -> Self:
        return self._run.plus_right.make(self._data, tau)

    def __sub__(self, other: Self) -> Array:
        return self._run.minus_right.call(self._data, self._same(other, "minus")._data)

    def approx_equal(self, other: Self, atol: float = 1e-8) -> Array:
        """Whether ‖Y ⊖ X‖ ≤ atol, element by element.

        >>> bool(SO3.from_quat([0, 0, 0, -1]).approx_equal(SO3.identity()))
        True
        """
        if type(other) is not type(self):
            self._refuse(other, "approx_equal")
        return self._run.square_distance.call(self._data, other._data)[()] <= atol * atol

    @classmethod
    def _same(cls, other: object, operation: str) -> Self:
        """`other`, if it is an element of this manifold."""
        return other if type(other) is cls else cls._refuse(other, operation)

    @classmethod
    def _refuse(cls, other: object, operation: str) -> NoReturn:
        raise InputError(f"{cls.__name__}.{operation} got {type(other).__name__}; it needs {cls.__name__}")

    # The batch

    @property
    def params(self) -> Array:
        """The stored numbers, read-only, of shape `(*batch, param_size)`."""
        data = self._data
        if type(data) is bytes:
            return np.frombuffer(data)
        if type(data) is np.ndarray and data.flags.writeable:
            data.setflags(write=False)
        return data

    @property
    def shape(self) -> Shape:
        """The batch shape, which is `()` for one element."""
        return () if type(self._data) is bytes else tuple(self._data.shape[:-1])

    @property
    def dtype(self) -> Any:
        """The type of the numbers."""
        return self.params.dtype

    def astype(self, dtype: Any) -> Self:
        """The same elements in float32 or float64.

        >>> SO3.identity().astype(np.float32).dtype
        dtype('float32')
        """
        if type(self.params) is np.ndarray and np.dtype(dtype) not in (np.float32, np.float64):
            raise InputError(f"the dtype is {np.dtype(dtype)}; it must be float32 or float64")
        return self.from_params(libraries.cast(self.params, dtype))

    @property
    def device(self) -> Any:
        """Where the numbers lie: their tensor's device, or "cpu" in NumPy."""
        return getattr(self.params, "device", "cpu")

    def to(self, *args: Any, **options: Any) -> Self:
        """The same elements in PyTorch, with the device and dtype that `Tensor.to` takes from these arguments.

        >>> import torch
        >>> SE3.random(5).to("cpu", torch.float32).dtype
        torch.float32
        """
        params = libraries.to_tensor(self._untraced("to"))
        moved = params.to(*args, **options)
        if not moved.is_floating_point():
            raise InputError(f"the dtype is {moved.dtype}; it must be a real floating-point one")
        has_more_digits = moved.dtype.itemsize > params.dtype.itemsize
        if has_more_digits:  # which would show how far rounding has left the numbers from the manifold
            return self._run.normalised.make(moved)
        return self._of(moved)

    def detach(self) -> Self:
        """The same elements, cut off from PyTorch's or JAX's gradients.

        >>> import torch
        >>> SO3.exp(torch.ones(3, requires_grad=True)).detach().params.requires_grad
        False
        """
        return self._of(libraries.detach(self._untraced("detach")))

    def _untraced(self, operation: str) -> Array:
        if type(self._data) is Traced:
            raise TraceError(f"{type(self).__name__}.{operation} cannot be traced; call it outside the function")
        return self.params

    def reshape(self, *shape: Any) -> Self:
        """The same elements in another batch shape.

        >>> SO3.identity(6).reshape(2, -1).shape
        (2, 3)
        """
        batch = np.broadcast_to(0, self.shape).reshape(*shape).shape
        return self._of(self.params.reshape((*batch, self.param_size)))

    def broadcast_to(self, shape: int | Shape) -> Self:
        """The elements repeated to fill a batch shape, without a copy.

        >>> SO3.identity().broadcast_to((2, 3)).shape
        (2, 3)
        """
        params = self.params
        return self._of(namespace(params).broadcast_to(params, (*batch_shape(shape), self.param_size)))

    @classmethod
    def stack(cls, elements: Iterable[Self], axis: int = 0) -> Self:
        """Join elements of one shape along a new batch axis.

        >>> SO3.stack([SO3.identity(), SO3.random()]).shape
        (2,)
        """
        return cls._join("stack", elements, axis)

    @classmethod
    def concatenate(cls, elements: Iterable[Self], axis: int = 0) -> Self:
        """Join batches along a batch axis that they have.

        >>> SO3.concatenate([SO3.identity(2), SO3.random(3)]).shape
        (5,)
        """
        return cls._join("concatenate", elements, axis)

    @classmethod
    def _join(cls, how: str, elements: Iterable[Self], axis: int) -> Self:
        parts = [cls._same(element, how).params for element in elements]
        if not parts:
            raise InputError(f"{cls.__name__}.{how} got no elements; it needs at least one")
        batch_axes = parts[0].ndim if how == "stack" else parts[0].ndim - 1  # of the result
        if not -batch_axes <= axis < batch_axes:
            raise np.exceptions.AxisError(axis, batch_axes)
        join = getattr(namespace(*parts), how)
        return cls._of(join(libraries.alike(parts), operator.index(axis) % batch_axes))

    def __len__(self) -> int:
        if type(self._data) is bytes or self._data.ndim == 1:
            raise TypeError(f"a single {type(self).__name__} has no length")
        return self._data.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        data = self._data
        if type(data) is bytes or data.ndim == 1:
            if isinstance(index, int | np.integer):
                raise IndexError(f"a single {type(self).__name__} has no element {index}; its numbers are in .params")
            data = self.params
        elif type(index) is np.ndarray and type(data) is np.ndarray and index.dtype.kind == "i":
            return self._of(data.take(index, 0))  # several times faster than indexing
        return self._of(data[(*index, _WHOLE) if type(index) is tuple else (index, _WHOLE)])

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    # Python and NumPy

    __array_ufunc__ = None

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise InputError(
            f"{type(self).__name__} stands where an array is needed; "
            "take .params, .log() or .as_matrix(), or join elements with .stack"
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> storage.Record:
        manifold = describe(type(self))
        params = self.params
        if type(params) is np.ndarray and int(protocol) == _TORCH_PROTOCOL:  # `torch.load` refuses NumPy's arrays
            layout = {"dtype": params.dtype.str, "shape": params.shape}
            return storage.record("Manifold.bytes", 2, manifold=manifold, data=bytearray(params.tobytes()), **layout)
        return storage.record("Manifold", 2, manifold=manifold, params=params)

    def __repr__(self) -> str:
        start = f"{type(self).__name__}.from_params("
        if type(self.params) is not np.ndarray:
            return f"{start}{self.params!r})"
        return start + np.array2string(self.params, separator=", ", prefix=start, suppress_small=True) + ")"


def made_by(description: tuple[Any, ...], base: type[M], name: str, members: dict[str, Any]) -> type[M]:
    """The one subclass of `base` with this description, such as `("Rn", 3)`."""
    if description not in _made:
        members = members | {
            "__slots__": (),
            "__doc__": base.__doc__,
            "__module__": "hatvee",
            "_description": description,
        }
        _made.setdefault(description, ManifoldType(name, (base,), members))  # of two threads, the first wins
    return _made[description]


# Storage


def describe(manifold: type[Manifold]) -> Description:
    """A manifold as plain data: `"SE3"`, `("Rn", 3)` or `("Product", ("pose", "SE3"), ...)`. A user's is its class."""
    if "_description" in vars(manifold):
        return vars(manifold)["_description"]
    built_in = manifold.__module__.startswith("hatvee.") and manifold.__name__ in _NAMED
    return manifold.__name__ if built_in else manifold


@storage.reader("Manifold.type", 2)
def described(description: Description) -> Any:
    """The inverse of `describe`."""
    if isinstance(description, ManifoldType):
        return description
    if description in _NAMED:
        return storage.public_name(description)
    if description in _made:
        return _made[description]
    if not isinstance(description, tuple) or description[0] not in _FAMILIES:
        raise InputError(f"the pickle holds the group {description!r:.80}, which is not known; upgrade hatvee")
    family, *arguments = description
    if family == "Product":
        return storage.public_name(family)(**{name: described(part) for name, part in arguments})
    return storage.public_name(family)(*arguments)


@storage.reader("Manifold", 2)
def _read_element(manifold: Description, params: Array) -> Manifold:
    cls: type[Manifold] = described(manifold)
    libraries.find([params])  # a tensor's library must learn that elements are pytrees
    return cls._of(as_array(params, cls.__name__))


@storage.reader("Manifold.bytes", 2)
def _read_bytes(manifold: Description, data: bytearray, dtype: str, shape: Shape) -> Manifold:
    return _read_element(manifold, np.frombuffer(data, dtype).reshape(shape))


def _reduce_type(manifold: Any) -> str | storage.Record:
    description = describe(manifold)
    if isinstance(description, type):
        return description.__qualname__  # pickle finds a user's class by its name
    return storage.record("Manifold.type", 2, description=description)


copyreg.pickle(ManifoldType, _reduce_type)


# Arguments


def whole_number(value: object) -> int | None:
    """The value as an `int` if it is an integer of any kind, such as NumPy's, and otherwise None."""
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return None


def dimension(n: object, least: int, name: str) -> int:
    size = whole_number(n)
    if size is None or size < least:
        raise InputError(f"{name}(n) got {n!r}; n must be a whole number from {least}")
    return size


def batch_shape(shape: Any) -> Shape:
    """One length or several, as a tuple of Python's integers."""
    if type(shape) is int and shape >= 0:
        return (shape,)
    several = isinstance(shape, tuple | list) or getattr(shape, "ndim", 0) == 1
    lengths = []
    for given in shape if several else [shape]:
        length = whole_number(given)
        if length is None or length < 0:
            raise InputError(f"the batch shape is {shape!r}; it must be whole numbers from 0")
        lengths.append(length)
    return tuple(lengths)


def is_right(side: object) -> bool:
    """Whether the side is the right one. Anything but the two sides is refused."""
    if not isinstance(side, str) or side not in ("right", "left"):
        raise InputError(f"the side is {side!r:.80}; it must be 'right' or 'left'")
    return side == "right"


def array(value: Any, name: str) -> Array:
    """An argument as an array, for the few methods that look at it before a formula does."""
    result = as_array(value, name)
    return np.asarray(result) if type(result) is float else result
