"""A function's arguments and results as flat lists of arrays, and the rule for which axes are the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hatvee.calculus.parameters import MARKS, Parameter, annotated_rank
from hatvee.calculus.snapshots import Unchanging, snapshot
from hatvee.errors import InputError
from hatvee.expr import Shape, Traced, broadcast
from hatvee.expr.dtypes import BOOL, FLOAT
from hatvee.expr.inputs import numpy_array, tensor_library
from hatvee.expr.traced import ELEMENT
from hatvee.groups import Manifold
from hatvee.groups.access import raw_params
from hatvee.groups.manifold import ManifoldType
from hatvee.runtime import as_array
from hatvee.runtime.conversion import FLOAT32, FLOAT64

# A layout is a hashable description of a value. It is a plain pair, since one is made for each argument of each call:
#   (ARRAY, shape)              an array of floats, or a number
#   (a dtype, shape)            an array of conditions or of whole numbers
#   (a manifold, shape)         elements, with the shape of their `params`
#   (a tuple's type, layouts)   a tuple or a NamedTuple
#   (STATIC, value)             what is passed through untraced
Layout: TypeAlias = tuple[Any, Any]
ARRAY, STATIC = "array", "static"

_LARGEST_EXACT = 2**53  # float64 holds every whole number up to this
_SEQUENCES = (list, tuple)
_PYTHON_NUMBERS = (int, float, *_SEQUENCES)
_FEW = 50  # numbers, which Python compares faster than NumPy does


class Leaf(NamedTuple):
    """One array among the arguments: its manifold or ARRAY, its batch shape, and the shape of one element."""

    kind: Any
    batch: Shape
    shape: Shape
    unannotated: str = ""  # the parameter's name, if only the default says where this array's batch ends
    dtype: np.dtype = FLOAT


class _Current:
    """An object as it is now. It equals another only for an equal object in the same state."""

    def __init__(self, value: object):
        self.value = value
        self.state = snapshot(value)

    def __hash__(self) -> int:
        return hash((self.value, self.state)) if self.state else id(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Current) or self.state is None:
            return self is other
        return self.state == other.state and (self.value is other.value or self.value == other.value)

    def __repr__(self) -> str:
        return repr(self.value)


def is_array(kind: object) -> bool:
    """Whether this kind of layout is a plain array, of any dtype."""
    return kind is ARRAY or isinstance(kind, np.dtype)


def is_tuple(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple)


def flatten(value: Any, arrays: list[Any]) -> Layout:
    """The value's layout. Its arrays are added to `arrays`."""
    kind = type(value)
    if kind is np.ndarray and ((dtype := value.dtype) is FLOAT64 or dtype is FLOAT32):
        arrays.append(value)
        return ARRAY, value.shape
    if isinstance(kind, ManifoldType):  # quicker than asking the value
        data = raw_params(value)
        arrays.append(data)
        return kind, (value.param_size,) if type(data) is bytes else tuple(data.shape)
    if kind is float or kind is np.float64 or (kind is int and abs(value) <= _LARGEST_EXACT):
        arrays.append(value)
        return ARRAY, ()
    if kind is str or kind is bool or value is None or isinstance(value, Unchanging):
        return STATIC, value
    if isinstance(value, tuple) and (kind is not tuple or not all(isinstance(x, int | float) for x in value)):
        return kind, tuple([flatten(item, arrays) for item in value])
    if isinstance(value, _PYTHON_NUMBERS) or hasattr(kind, "__array__") or tensor_library(value):
        array = as_array(value, "the function")
        arrays.append(array)
        return _array_kind(value), tuple(getattr(array, "shape", ()))
    if kind.__hash__ is None:
        raise InputError(f"a {kind.__name__} cannot be an argument; pass its arrays one by one, or as a NamedTuple")
    return STATIC, _Current(value)


def _array_kind(value: Any) -> Any:
    """The dtype of conditions or whole numbers, and else ARRAY. Python's whole numbers count as floats."""
    if isinstance(value, _SEQUENCES):
        first: object = value
        while isinstance(first, _SEQUENCES) and first:
            first = first[0]
        if type(first) is float or not isinstance(first, int | np.integer | np.bool_ | np.ndarray):
            return ARRAY
        return BOOL if _exact_dtype(value) == BOOL else ARRAY
    if tensor_library(value):
        return BOOL if str(value.dtype).endswith("bool") else ARRAY
    dtype = value.dtype if type(value) is Traced else _exact_dtype(value)
    return dtype if dtype.kind in "biu" else ARRAY


def _exact_dtype(value: object) -> np.dtype:
    """The value's dtype in NumPy. Whole numbers that a float would round, such as times in nanoseconds, are refused."""
    array = numpy_array(value, "the function")
    if array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
        numbers = array.ravel().tolist() if array.size < _FEW else [int(array.min()), int(array.max())]
        for extreme in (min(numbers), max(numbers)):
            if abs(extreme) > _LARGEST_EXACT:
                raise InputError(
                    f"the function got the whole number {extreme}, and works in float64, which is exact up to 2**53; "
                    "subtract an origin first, or pass it as a float if its last digits do not matter"
                )
    return array.dtype


def unflatten(layout: Layout, arrays: Iterator[Any]) -> Any:
    """The value with this layout that holds the next arrays. Its batch shape may differ."""
    kind, detail = layout
    if kind is ARRAY:
        array = next(arrays)
        return array[()] if type(array) is np.ndarray and not array.ndim else array
    if kind is STATIC:
        return detail.value if type(detail) is _Current else detail
    if kind is tuple:
        return tuple([unflatten(item, arrays) for item in detail])
    if not isinstance(kind, type):  # a dtype
        return next(arrays)
    if issubclass(kind, Manifold):
        params = next(arrays)
        if type(params) is Traced:
            params.frozen = params.frozen or ELEMENT
        return kind._of(params)
    return kind(*[unflatten(item, arrays) for item in detail])


def skeleton(layout: Layout) -> Layout:
    """The layout without its shapes."""
    kind, detail = layout
    if kind is STATIC:
        return layout
    return kind, tuple(map(skeleton, detail)) if is_tuple(kind) else None


def single_elements(layout: Layout) -> list[bool]:
    """For each array in a layout, whether it is one element of a manifold."""
    kind, detail = layout
    if kind is STATIC:
        return []
    if is_tuple(kind):
        return [single for item in detail for single in single_elements(item)]
    return [not is_array(kind) and len(detail) == 1]


def leaves(layouts: Sequence[Layout], declared: Sequence[Parameter], batch: Shape = ()) -> tuple[list[Leaf], Shape]:
    """Split each array's shape into batch and element. Also gives the common batch shape, which includes `batch`."""
    named = [item for pair in zip(layouts, declared, strict=True) for item in _leaves(*pair)]
    found = [leaf for leaf, _ in named]
    _refuse_ambiguous_vectors(found, batch)
    try:
        return found, broadcast([batch, *(leaf.batch for leaf in found)])
    except InputError:
        listed = ", ".join(f"{parameter.name} has {leaf.batch}" for leaf, parameter in named if leaf.batch)
        raise InputError(
            f"the batch shapes do not broadcast: {listed}. An array's last axis is a vector, and the rest is batch, "
            "unless its parameter is annotated hv.Scalar or hv.Matrix"
        ) from None


def _refuse_ambiguous_vectors(found: list[Leaf], batch: Shape) -> None:
    """An unannotated array whose whole shape is the batch's could be either vectors or a number for each element."""
    for leaf in found:
        name = leaf.unannotated
        whole = leaf.batch + leaf.shape
        if not name or whole in ((), (1,)):
            continue
        alike = [other for other in found if other.batch[-len(whole) :] == whole]
        if alike or batch[-len(whole) :] == whole:
            message = (
                f"the argument {name!r} has shape {whole}, as the batch has. If it is one number for each element, "
                f"annotate it `{name}: hv.Scalar`; if its last axis is a vector, `{name}: hv.Vector`"
            )
            if not batch and len(alike) == 1 and (source := alike[0].unannotated):
                message += f". Or, if {source!r} is no batch but one matrix, `{source}: hv.Matrix`"
            raise InputError(message)


def _leaves(layout: Layout, parameter: Parameter) -> Iterator[tuple[Leaf, Parameter]]:
    kind, detail = layout
    if is_array(kind):
        yield _array_leaf(FLOAT if kind is ARRAY else kind, detail, parameter), parameter
    elif is_tuple(kind):
        marks = getattr(kind, "__annotations__", {})
        names = getattr(kind, "_fields", [parameter.name] * len(detail))
        for name, item in zip(names, detail, strict=True):
            yield from _leaves(item, Parameter(name, annotated_rank(marks[name])) if name in marks else parameter)
    elif kind is not STATIC:
        yield Leaf(kind, detail[:-1], detail[-1:]), parameter


def _array_leaf(dtype: np.dtype, shape: Shape, parameter: Parameter) -> Leaf:
    name, rank = parameter
    if rank is None:
        return Leaf(ARRAY, shape[:-1], shape[-1:], name, dtype)
    if rank > len(shape):
        raise InputError(f"the argument {name!r} has shape {shape}; as an hv.{list(MARKS)[rank]} it needs {rank} axes")
    split = len(shape) - rank
    return Leaf(ARRAY, shape[:split], shape[split:], "", dtype)
