"""A function's arguments and results as flat lists of arrays, and the rule for which axes are the batch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.expr.traced import Traced, broadcast
from hatvee.groups import Manifold
from hatvee.runtime import as_array, libraries

Scalar: TypeAlias = Annotated[Any, 0]
"""Marks a parameter whose array is all batch: one number for each element."""
Vector: TypeAlias = Annotated[Any, 1]
"""Marks a parameter whose array's last axis is a vector. That is the default, but a doubtful case must say so."""
Matrix: TypeAlias = Annotated[Any, 2]
"""Marks a parameter whose array's last two axes are a matrix."""

_MARKS = {"Scalar": Scalar, "Vector": Vector, "Matrix": Matrix}

# A layout is a hashable description of a value: (a manifold, or ARRAY, shape), (a tuple's type, layouts), or
# (STATIC, value) for what is passed through untraced.
Layout: TypeAlias = tuple[Any, Any]
ARRAY, STATIC = "array", "static"


class Parameter(NamedTuple):
    """A parameter's name, and its annotated number of axes, if any."""

    name: str
    rank: int | None


class Leaf(NamedTuple):
    """One array among the arguments: its manifold or ARRAY, its batch shape, and the shape of one element."""

    kind: Any
    batch: Shape
    shape: Shape
    unannotated: str = ""  # the parameter's name, if only the default says where this array's batch ends


def flatten(value: Any, arrays: list[Any]) -> Layout:
    """The value's layout. Its arrays are added to `arrays`."""
    kind = type(value)
    if kind is np.ndarray:
        arrays.append(value)
        return ARRAY, value.shape
    if kind is float:
        arrays.append(value)
        return ARRAY, ()
    if kind is str:
        return STATIC, value
    if isinstance(value, Manifold):
        data = value._data
        arrays.append(data)
        return kind, (kind.param_size,) if type(data) is bytes else tuple(data.shape)
    if isinstance(value, tuple) and (kind is not tuple or not all(isinstance(x, int | float) for x in value)):
        return kind, tuple([flatten(item, arrays) for item in value])
    numeric = isinstance(value, (Traced, int, float, list, tuple)) or hasattr(kind, "__array__")
    if (numeric and kind is not bool) or libraries.find([value]):
        array = as_array(value, "the function")
        arrays.append(array)
        return ARRAY, tuple(getattr(array, "shape", ()))
    if kind.__hash__ is None:
        raise InputError(f"a {kind.__name__} cannot be an argument; pass its arrays one by one, or as a NamedTuple")
    return STATIC, value


def unflatten(layout: Layout, arrays: Iterator[Any]) -> Any:
    """The value with this layout that holds the next arrays. Its batch shape may differ."""
    kind, detail = layout
    if kind is ARRAY:
        array = next(arrays)
        return array[()] if type(array) is np.ndarray and not array.ndim else array
    if kind is STATIC:
        return detail
    if issubclass(kind, Manifold):
        return kind._of(next(arrays))
    items = [unflatten(item, arrays) for item in detail]
    return tuple(items) if kind is tuple else kind(*items)


def skeleton(layout: Layout) -> Layout:
    """The layout without its shapes."""
    kind, detail = layout
    if kind is STATIC:
        return layout
    return kind, tuple(map(skeleton, detail)) if kind is not ARRAY and issubclass(kind, tuple) else None


def parameters(function: Callable[..., Any], count: int) -> list[Parameter]:
    """The parameters that take the function's first `count` arguments."""
    declared = getattr(function, "parameters", None)
    if isinstance(declared, list):
        return declared[:count] + [Parameter(f"argument {i}", None) for i in range(len(declared), count)]
    found: list[Parameter] = []
    with suppress(ValueError):  # a built-in function may have no signature
        for parameter in inspect.signature(function).parameters.values():
            repeats = count if parameter.kind is parameter.VAR_POSITIONAL else 1
            found += [Parameter(parameter.name, _rank(parameter.annotation))] * repeats
    return (found + [Parameter(f"argument {i}", None) for i in range(len(found), count)])[:count]


def _rank(annotation: Any) -> int | None:
    """The mark may be text, and may be part of a union such as `hv.Scalar | None`."""
    text = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(text, str):
        marks = [_MARKS.get(word) for word in re.findall(r"\w+", text)]
    else:
        marks = [annotation, *get_args(annotation)]
    return next((rank for rank, known in enumerate(_MARKS.values()) for mark in marks if mark is known), None)


def leaves(layouts: Sequence[Layout], declared: Sequence[Parameter], batch: Shape = ()) -> tuple[list[Leaf], Shape]:
    """Split each array's shape into batch and element. Also gives the common batch shape, which includes `batch`."""
    found = [item for pair in zip(layouts, declared, strict=True) for item in _leaves(*pair)]
    _refuse_doubtful_vectors([leaf for leaf, _ in found], batch)
    try:
        common = broadcast([batch, *(leaf.batch for leaf, _ in found)])
    except InputError:
        listed = ", ".join(f"{parameter.name} has {leaf.batch}" for leaf, parameter in found if leaf.batch)
        raise InputError(
            f"the batch shapes do not broadcast: {listed}. An array's last axis is a vector, and the rest is batch, "
            "unless its parameter is annotated hv.Scalar or hv.Matrix"
        ) from None
    return [leaf for leaf, _ in found], common


def _refuse_doubtful_vectors(found: list[Leaf], batch: Shape) -> None:
    """An unannotated array whose whole shape is the batch's could be either vectors or a number for each element."""
    for leaf in found:
        name, whole = leaf.unannotated, leaf.batch + leaf.shape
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
    if kind is STATIC:
        return
    if kind is ARRAY or issubclass(kind, Manifold):
        rank = parameter.rank if kind is ARRAY and parameter.rank is not None else min(len(detail), 1)
        if rank > len(detail):
            mark = list(_MARKS)[rank]
            raise InputError(
                f"the argument {parameter.name!r} has shape {detail}; as an hv.{mark} it needs {rank} axes"
            )
        split = len(detail) - rank
        unannotated = parameter.name if kind is ARRAY and parameter.rank is None else ""
        yield Leaf(kind, detail[:split], detail[split:], unannotated), parameter
        return
    marks = getattr(kind, "__annotations__", {})
    for name, item in zip(getattr(kind, "_fields", [parameter.name] * len(detail)), detail, strict=True):
        yield from _leaves(item, Parameter(name, _rank(marks[name])) if name in marks else parameter)
