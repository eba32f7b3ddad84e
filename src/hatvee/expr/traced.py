"""Traced arrays: what a function gets in place of NumPy's arrays while it is recorded.

The rule is that a traced function gives what NumPy gives for one element, or raises a `TraceError`. A graph's nodes
are immutable and all hold floats, so a `Traced` adds the rest of NumPy's behaviour: a dtype, assignment, and views.
An assignment makes a new node the array's value, and a view follows the value of its base.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from hatvee.errors import TraceError
from hatvee.expr import dtypes
from hatvee.expr.dtypes import BOOL, FLOAT
from hatvee.expr.moves import broadcast_to
from hatvee.expr.nodes import (
    ALTERNATIVES,
    CONDITIONS,
    FORMS,
    Captured,
    Node,
    Symbolic,
    as_node,
    check_index,
    gather,
    literal,
    positions,
)
from hatvee.expr.shapes import Shape

# Why an array cannot be changed
ARGUMENT = "it is an argument, which the caller would not see change; write `x = x + y`, or `x = x.copy()` first"
ELEMENT = "it belongs to an element, which is immutable; take a .copy() first"
_READ_ONLY = "it is a read-only view; take a .copy() first"

_VIEW_OR_COPY = (
    "an array was changed in place, and NumPy may have made another a view of it or a copy, as the order in memory "
    "allows; write .copy() after reshape, ravel or einsum, or reshape after the change"
)

_VIEWS = {np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims, np.flip}
_VIEWS |= {np.atleast_1d, np.atleast_2d, np.split}
_READ_ONLY_VIEWS = {np.diagonal, np.broadcast_to}

# These give an array without axes, which can be changed in place, where other functions give a scalar.
_NEVER_SCALAR = {np.where, np.copy, np.array, np.zeros_like, np.ones_like, np.empty_like, np.full_like}

_ABOUT_THE_SHAPE = {np.shape, np.ndim, np.size}

MAKERS = {np.zeros, np.ones, np.empty, np.full, np.eye, np.identity}  # NumPy hands these over when given `like=`


@dataclass(slots=True)
class _View:
    """How an array shows the numbers of its `base`."""

    base: Traced
    move: Callable[[Any], Any]  # makes the view from the base; it takes a node or a NumPy array
    seen: Node  # the base's value when the view's own was made
    certain: bool  # false where NumPy might have made a copy


def _in_place(function: np.ufunc) -> Callable[[Traced, object], Traced]:
    def operator(self: Traced, other: object) -> Traced:
        result = self.dispatch(function, self, other)
        if self._is_scalar:  # immutable, as in NumPy, so Python binds the name to the result
            return result
        self._fill(result)
        return self

    return operator


class Traced(Symbolic):
    """An array of known shape and unknown value, which records what is done to it."""

    __slots__ = ("_exports", "_is_scalar", "_shape", "_value", "_view", "dtype", "frozen")

    def __init__(self, node: Node, dtype: np.dtype = FLOAT, frozen: str = ""):
        self._shape = node.shape
        self.dtype = dtype
        self.frozen = frozen  # why the array cannot be changed, if it cannot
        self._value: Node | None = node  # None once it is unknown whether a change has reached this array
        self._is_scalar = not node.shape
        self._view: _View | None = None
        self._exports: tuple[Callable[[], object], ...] = ()  # references to what `np.asarray` has made of it

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        raise TraceError("the shape of a traced array cannot be assigned to; write x = x.reshape(shape)")

    @property
    def node(self) -> Node:
        view = self._view
        if view is not None and view.base.node is not view.seen:
            view.seen = view.base.node
            self._value = view.move(view.seen) if view.certain else None
        if self._value is None:
            raise TraceError(_VIEW_OR_COPY)
        return self._value

    @staticmethod
    def dispatch(function: Callable[..., Any], *args: Any, out: Any = None, dtype: Any = None, **options: Any) -> Any:
        if function is np.asarray and type(args[0]) is Traced:
            return args[0].astype(args[0].dtype if dtype is None else dtype, copy=False)
        if function in MAKERS:
            make: Callable[..., np.ndarray] = np.zeros if function is np.empty else function
            return writable(make(*args, **options, **({} if dtype is None else {"dtype": dtype})))
        if dtype is not None and isinstance(function, np.ufunc):  # which works in that dtype, and so may not wrap
            args = tuple(x.astype(dtype) if type(x) is Traced else x for x in args)
        result = _record(function, args, options)
        if dtype is not None:
            result = result.astype(dtype)
        if function in _NEVER_SCALAR:
            result._is_scalar = False
        if out is None:
            return _with_aliases(function, args, options, result)
        target = out[0] if isinstance(out, tuple) else out
        if type(target) is not Traced or type(result) is not Traced:
            raise TraceError(
                f"{function.__name__} cannot put a traced value into a NumPy array; write `a = a + b`, not `+=`, "
                "or make the array with np.zeros(shape, like=x) for a traced x"
            )
        target._fill(result)
        return target

    # Indexing and assignment

    def __getitem__(self, index: Any) -> Traced:
        result = Traced(self.node[index], self.dtype)
        parts = index if isinstance(index, tuple) else (index,)
        is_one_number = not result.shape and not any(part is ... for part in parts)
        if not is_one_number and all(map(_is_basic, parts)):
            result._become_view(self, itemgetter(index))
        return result

    def __setitem__(self, index: Any, value: object) -> None:
        if self._is_scalar:
            raise TraceError("a traced scalar cannot be assigned to; bind its name to the new value")
        given = self._cast(value)
        if type(index) is Traced and index.dtype == BOOL:
            self._store(self._masked(index, given))
            return
        check_index(index)
        places = positions(self)
        places[index] = positions(given, self.size)
        self._store(gather([self, given], places))

    def fill(self, value: object) -> None:
        self[...] = value

    def _masked(self, mask: Traced, given: Node) -> Node:
        """The array with `given` wherever the mask holds."""
        trailing = self.ndim - mask.ndim
        if mask.shape != self.shape[: mask.ndim] or given.ndim > trailing:
            raise TraceError("a traced mask picks an unknown number of items; write x = np.where(mask, value, x)")
        chosen = np.where(mask.node.reshape(mask.shape + (1,) * trailing), given, self.node)
        return broadcast_to(chosen, self.shape)

    def _cast(self, value: object) -> Node:
        """A value that is to be stored in this array."""
        if self.dtype.kind == "f":
            return as_node(value)
        dtype = _dtype_of(value)
        if dtype.kind not in "biu":
            raise TraceError(
                f"NumPy would cut {dtype} values down to fit an array of {self.dtype}; "
                "make that array with .astype(float) or dtype=float"
            )
        return as_node(dtypes.in_range(as_node(value), self.dtype))

    def _fill(self, value: Traced) -> None:
        self._store(broadcast_to(self._cast(value), self.shape))

    def _store(self, node: Node) -> None:
        """Make this the array's value, and pass the change on to its base."""
        self._check_writable()
        view = self._view
        if view is not None and view.certain:
            places = positions(view.base)
            places.flat[np.ravel(view.move(places))] = np.arange(node.size) + places.size
            view.base._store(gather([view.base, node], places))
            view.seen = view.base.node
        elif view is not None:
            self._owner()._value = None
            self._view = None
        self._value = node

    def _check_writable(self) -> None:
        array: Traced | None = self
        while array is not None:
            if array.frozen:
                raise TraceError(f"a traced array cannot be changed in place: {array.frozen}")
            if any(export() is not None for export in array._exports):
                raise TraceError("an array was changed in place after np.asarray; write np.copy in its place")
            array = array._view.base if array._view else None

    def _owner(self) -> Traced:
        """The array whose memory this one would use."""
        return self._view.base._owner() if self._view else self

    def _become_view(self, base: Traced, move: Callable[[Any], Any], certain: bool = True) -> None:
        if not base._is_scalar:
            self._view = _View(base, move, base.node, certain)
            self._is_scalar = False

    __iadd__ = _in_place(np.add)
    __isub__ = _in_place(np.subtract)
    __imul__ = _in_place(np.multiply)
    __itruediv__ = _in_place(np.divide)
    __ifloordiv__ = _in_place(np.floor_divide)
    __imod__ = _in_place(np.remainder)
    __ipow__ = _in_place(np.power)
    __imatmul__ = _in_place(np.matmul)
    __iand__ = _in_place(np.bitwise_and)
    __ior__ = _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)
    __ilshift__ = _in_place(np.left_shift)
    __irshift__ = _in_place(np.right_shift)

    # Methods that are not just NumPy's function of the same name

    def transpose(self, *axes: Any) -> Traced:
        return self.dispatch(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, *args: Any, **options: Any) -> Traced:
        return self.dispatch(np.ravel, self, *args, **options).copy()

    def copy(self) -> Traced:
        result = Traced(self.node, self.dtype)
        result._is_scalar = self._is_scalar
        return result

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Traced:
        return self.copy()

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            node = as_node(self)
            if dtypes.promotes(dtype):
                node = node * Captured(np.ones((), dtype))
            dtype = FLOAT
        elif dtype == BOOL or (dtype.kind in "iu" and self.dtype.kind != "f"):
            node = dtypes.in_range(as_node(self), dtype)
        else:
            raise TraceError(f"a traced value cannot become {dtype}; write np.floor(x), np.round(x) or np.trunc(x)")
        result = Traced(node, dtype)
        result._is_scalar = self._is_scalar
        if not copy and dtype == self.dtype:
            result._become_view(self, lambda same: same)
        return result

    def __getattr__(self, name: str) -> Any:
        """`x.sum()` is `np.sum(x)`. NumPy also calls `x.sin()` and the like on the items of `np.array([x, y])`."""
        if name.startswith("_"):
            raise AttributeError(name)
        function = vars(np).get(name)
        if not callable(function) or function not in FORMS:
            raise _NoAttribute(f"a traced array has no .{name}; {ALTERNATIVES}")
        return partial(self.dispatch, function, self)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        """An array of Python objects, each a traced scalar. It cannot share changes, so none are allowed."""
        items = np.empty(self.size, object)
        flat = self.node.reshape(-1)
        for position in range(self.size):
            items[position] = Traced(flat[position] if self.shape else self.node, self.dtype)
        if not self.shape and not self._is_scalar:  # `np.array([x, y])` keeps x itself, and not its value
            self._owner()._exports += (lambda: self,)
        elif self.shape and not copy:
            items.flags.writeable = False
            self._owner()._exports += (weakref.ref(items),)
        return items.reshape(self.shape)


class _NoAttribute(TraceError, AttributeError):
    """`hasattr` still works."""


def number(value: object) -> Traced:
    """Any array-like as a traced array of numbers. A condition becomes 0 or 1."""
    return Traced(as_node(value))


def constant(value: object) -> Traced:
    """A traced constant, which takes the precision of whatever it meets."""
    return Traced(literal(value))


def writable(array: np.ndarray) -> Traced:
    """A traced copy of a NumPy array, which traced values can be assigned into."""
    result = Traced(as_node(array), array.dtype if array.dtype.kind in "biu" else FLOAT)
    result._is_scalar = False
    return result


def _record(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The function's result on the arrays' present values, in the dtype that NumPy would give."""
    found: list[np.dtype] = []

    def value_of(array: Traced) -> Node:
        found.append(array.dtype)
        return array.node

    values = [_replaced(arg, value_of) for arg in args]
    result: Any
    if function in dtypes.BITWISE and (given := list(map(_dtype_of, args))) != [BOOL] * len(args):
        result = dtypes.bitwise(function, values, given)
    else:
        result = Node.dispatch(function, *values, **(options and _replaced(options, value_of)))
    if isinstance(result, Node) and result.op in CONDITIONS:
        return Traced(result, BOOL)

    dtype = FLOAT
    if found and "f" not in [each.kind for each in found]:
        dtype = dtypes.result_dtype(function, _replaced(args, _example), _replaced(options, _example))
    if isinstance(result, Node):
        return Traced(dtypes.in_range(result, dtype), dtype)
    if function in _ABOUT_THE_SHAPE:
        return result
    parts = [Traced(part, dtype) for part in result]
    return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)


def _replaced(value: Any, replace: Callable[[Traced], object]) -> Any:
    """The value with each traced array replaced, also inside lists, tuples, dicts and arrays of objects."""
    kind = type(value)
    if kind is Traced:
        return replace(value)
    if kind is list or kind is tuple:
        return kind([_replaced(item, replace) for item in value])
    if kind is dict:
        return {name: _replaced(item, replace) for name, item in value.items()}
    if kind is np.ndarray and value.dtype == object:
        return replace(number(value))
    return value


def _example(array: Traced) -> np.ndarray:
    return np.broadcast_to(array.dtype.type(1), array.shape)


def _dtype_of(value: object) -> np.dtype:
    return value.dtype if type(value) is Traced else np.asarray(_replaced(value, _example)).dtype


def _is_basic(index: object) -> bool:
    """Whether NumPy makes a view for this part of an index."""
    if isinstance(index, bool):
        return False
    return index is None or index is ... or isinstance(index, int | np.integer | slice)


def _with_aliases(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], result: Any) -> Any:
    """Tie the result to its argument, if NumPy would give a view."""
    if function is np.broadcast_arrays:
        for part, base in zip(result, args, strict=True):
            if type(base) is Traced:
                part.dtype = base.dtype
                part._become_view(base, partial(np.broadcast_to, shape=part.shape))
            part.frozen = _READ_ONLY
        return result
    if function is np.einsum and len(args) == 2 and type(args[1]) is Traced and result.shape:
        result._become_view(args[1], partial(np.einsum, args[0]), certain=False)
    if not args or type(base := args[0]) is not Traced:
        return result

    def move(array: Any) -> Any:
        return function(array, *args[1:], **options)

    if function is np.split:
        for k, part in enumerate(result):
            part._become_view(base, lambda array, k=k: move(array)[k])
    elif function in _VIEWS or function.__name__ == "matrix_transpose":
        result._become_view(base, move, _is_always_a_view(function, base, result))
    elif function in _READ_ONLY_VIEWS or (function is np.diag and base.ndim == 2):
        result._become_view(base, move)
        result.frozen = _READ_ONLY
    return result


def _is_always_a_view(function: Callable[..., Any], base: Traced, result: Traced) -> bool:
    """`reshape` and `ravel` copy an array that does not lie in memory in order, and that order is not recorded."""
    if function is not np.reshape and function is not np.ravel:
        return True
    long_axes = [length for length in base.shape if length != 1]
    if function is np.ravel:
        return len(long_axes) <= 1 and base._view is None
    return len(long_axes) <= 1 or long_axes == [length for length in result.shape if length != 1]
