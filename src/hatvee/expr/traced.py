"""Traced arrays: values that record what is done to them, and so form an expression graph.

Every operation consumes the last `ranks[i]` axes of its i-th argument and puts `tail` in their place. The axes
before those broadcast, so a graph recorded for one element also describes a whole batch.
"""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from hatvee.errors import InputError, LimitError, TraceError

Shape = tuple[int, ...]

MAX_OPERATIONS = 200_000  # in one trace
MAX_NUMBERS = 2**27  # in one traced array

LOGIC = frozenset({"logical_and", "logical_or", "logical_not"})
CONDITIONS = LOGIC | {"less", "less_equal", "equal", "not_equal"}

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # NumPy function -> its traced form; see functions.py

_NO_INDEX = (
    "a traced value cannot be an index or a count; choose with np.where, look up with hv.primitive, "
    "or give a fixed number by functools.partial"
)
_NO_OBJECTS = "np.array([...]) of traced numbers holds Python objects, which this cannot take; write np.stack([...])"
# Where NumPy fails on a traced value without asking it: a part of NumPy's message, and what it means.
_MEANINGS = {
    "only integers, slices": _NO_INDEX,
    "from dtype('O')": _NO_OBJECTS,
    "but got Python object": "SciPy cannot take a traced value; wrap its function in hv.primitive",
    "loop of ufunc does not support": _NO_OBJECTS,
    "not supported for the input types": _NO_OBJECTS,
    "object has no attribute 'arctan2'": _NO_OBJECTS,
    "object has no attribute 'hypot'": _NO_OBJECTS,
}


class _Budget(threading.local):
    left: float = math.inf


_budget = _Budget()


@contextmanager
def user_code() -> Iterator[None]:
    """Around a user's function: refuse a trace that grows past `MAX_OPERATIONS`, and explain NumPy's failures."""
    before, _budget.left = _budget.left, MAX_OPERATIONS
    try:
        yield
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if type(error) is ValueError and isinstance(error.__cause__, TraceError):  # an assignment into an array
            raise error.__cause__ from None
        for words, meaning in _MEANINGS.items():
            if words in str(error):
                raise TraceError(meaning) from error
        raise
    finally:
        _budget.left = before


def _operator(function: Any, reflected: bool = False) -> Callable[..., Traced]:
    if reflected:
        return lambda self, other: FUNCTIONS[function](other, self)
    return lambda self, *args: FUNCTIONS[function](self, *args)


class Traced:
    """An array of known shape and unknown value: the result of `op` on `args`."""

    __slots__ = ("args", "detail", "op", "ranks", "shape", "tail")

    def __init__(self, op: str, args: tuple[Traced, ...], ranks: Shape, tail: Shape, detail: Any = None):
        self.op, self.args, self.ranks, self.tail, self.detail = op, args, ranks, tail, detail
        leads = [arg.shape[: len(arg.shape) - rank] for arg, rank in zip(args, ranks, strict=True)]
        self.shape: Shape = broadcast(leads) + tail
        _budget.left -= 1
        if _budget.left < 0:
            raise LimitError(
                f"the function records more than {MAX_OPERATIONS:,} operations, the limit for one trace; "
                "write it for one element and pass the data as a batch, not through a Python loop"
            )
        check_size(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """One graph serves every precision, so this is only something to pass as `dtype=`."""
        return np.dtype(float)

    @property
    def T(self) -> Traced:
        if self.ndim == 1:
            raise TraceError(
                f".T on a traced vector of shape {self.shape} does nothing; if the argument is a matrix, "
                "annotate its parameter hv.Matrix, and otherwise leave .T out"
            )
        return transpose(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Traced:
        return self.T if self.ndim < 2 else transpose(self, (1, 0))

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return _call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Traced:
        return _call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, *args: Any, **options: Any) -> Traced:
        return _call(np.ravel, self, *args, **options)

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        return _call(np.positive, self, dtype=dtype)

    def __matmul__(self, other: Any) -> Any:
        declines = getattr(other, "__array_ufunc__", True) is None  # NumPy's sign that `other` has its own answer
        return NotImplemented if declines else FUNCTIONS[np.matmul](self, other)

    def __len__(self) -> int:
        if not self.shape:
            raise TraceError("a traced scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        if any(isinstance(part, Traced) for part in (index if isinstance(index, tuple) else (index,))):
            self.__index__()
        if not isinstance(index, int | slice):
            check_size(np.shape(np.empty(self.shape, [])[index]))  # items of no bytes give the shape for free
        return gather([self], positions(self)[index])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__":
            raise TraceError(f"np.{ufunc.__name__}.{method} cannot be traced; {_alternatives()}")
        return _call(ufunc, *args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _call(function, *args, **options)

    def __getattr__(self, name: str) -> Any:
        """`x.sum()` is `np.sum(x)`. NumPy also calls `x.sin()` and the like on the items of `np.array([x, y])`."""
        if name.startswith("_"):
            raise AttributeError(name)
        if getattr(np, name, None) not in FUNCTIONS:
            raise _NoAttribute(f"a traced array has no .{name}; {_alternatives()}")
        return partial(_call, getattr(np, name), self)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a traced value has no truth value, so `if`, `while`, `and`, `or`, `min` and `max` cannot use it; "
            "write np.where(condition, a, b), &, |, np.minimum or np.maximum, on arrays from np.stack, not np.array"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value is no Python number; use NumPy's functions (np.sin, not math.sin), "
            "and build arrays with np.stack or np.concatenate, not by assignment"
        )

    def __index__(self) -> NoReturn:
        raise TraceError(_NO_INDEX)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TraceError("a traced array cannot be assigned to; build it with np.stack or np.concatenate")

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"

    __hash__ = object.__hash__
    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __rmatmul__ = _operator(np.matmul, True)
    __and__, __rand__ = _operator(np.logical_and), _operator(np.logical_and, True)
    __or__, __ror__ = _operator(np.logical_or), _operator(np.logical_or, True)
    __xor__, __rxor__ = _operator(np.logical_xor), _operator(np.logical_xor, True)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, True)
    __round__ = _operator(np.round)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.logical_not)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__: Any = _operator(np.equal)
    __ne__: Any = _operator(np.not_equal)


class _NoAttribute(TraceError, AttributeError):
    """`hasattr` still works."""


def _call(function: Any, *args: Any, dtype: Any = None, **options: Any) -> Any:
    """A NumPy function on traced values, or an error that says what to write instead."""
    name = function.__name__
    if function not in FUNCTIONS:
        raise TraceError(f"{name} cannot be traced; {_alternatives()}")
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise TraceError(f"a traced value cannot become {np.dtype(dtype)}; write np.floor(x), np.round(x) or x != 0")
    if options.pop("out", None) is not None:
        raise TraceError(f"{name} takes no out= on traced values; if a is a NumPy array, write `a = a + b`, not `+=`")
    try:
        return FUNCTIONS[function](*args, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # from within, so the arguments did fit
            raise
    given = ", ".join(["..."] * len(args) + [f"{option}=..." for option in options])
    taken = [str(p.replace(annotation=p.empty)) for p in inspect.signature(FUNCTIONS[function]).parameters.values()]
    raise TraceError(f"{name}({given}) cannot be traced; write it in the form {name}({', '.join(taken)})")


def _alternatives() -> str:
    names = ", ".join(sorted({function.__name__ for function in FUNCTIONS}))
    return f"wrap it in hv.primitive with its derivative, or write it with NumPy's {names}"


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """NumPy's rule, but quick for equal shapes, and fit for the symbolic lengths of `torch.compile`."""
    common: Shape = ()
    for shape in shapes:
        if not common:
            common = shape
        elif shape and shape != common:
            pairs = list(zip_longest(common[::-1], shape[::-1], fillvalue=1))[::-1]
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise InputError(f"shapes {common} and {shape} do not broadcast")
            common = tuple(b if a == 1 else a for a, b in pairs)
    return common


def symbol(shape: Shape) -> Traced:
    """An input of a graph."""
    return Traced("input", (), (), shape)


def constant(value: Any) -> Traced:
    array = np.array(value, dtype=np.float64)
    return Traced("constant", (), (), array.shape, array)


def number(value: Any) -> Traced:
    """Any array-like as a traced array of numbers. A condition becomes 0 or 1."""
    if isinstance(value, Traced):
        return elementwise("where", value, 1.0, 0.0) if value.op in CONDITIONS else value
    if isinstance(value, list | tuple) and value:
        return FUNCTIONS[np.stack](value)
    from hatvee.runtime import libraries

    if libraries.find([value]):  # a captured tensor is an input, so that it keeps its gradient
        return Traced("input", (), (), tuple(value.shape), value)
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return constant(array)
    if array.dtype == object and all(isinstance(item, Traced | Real) for item in array.flat):
        return gather(list(array.flat), positions(array))
    raise TraceError(f"{value!r:.80} stands where a formula needs real numbers")


def condition(value: Any) -> Traced:
    if isinstance(value, Traced) and value.op in CONDITIONS:
        return value
    return elementwise("not_equal", value, 0.0)


def elementwise(op: str, *values: Any) -> Traced:
    """The NumPy ufunc (or `where`) called `op`."""
    conditions = len(values) if op in LOGIC else 1 if op == "where" else 0
    args = (*map(condition, values[:conditions]), *map(number, values[conditions:]))
    return Traced(op, args, (0,) * len(args), ())


def reshape(value: Any, tail: Shape, rank: int | None = None) -> Traced:
    """Give the last `rank` axes (by default, all) the shape `tail`."""
    x = number(value)
    rank = x.ndim if rank is None else rank
    return x if x.shape[x.ndim - rank :] == tail else Traced("reshape", (x,), (rank,), tail)


def transpose(value: Any, order: Sequence[int]) -> Traced:
    """Permute the last `len(order)` axes."""
    x = number(value)
    axes = tuple(axis - len(order) for axis in order)
    return Traced("transpose", (x,), (len(axes),), tuple(x.shape[axis] for axis in axes), axes)


def total(value: Any, axes: Sequence[int]) -> Traced:
    """Sum over axes, counted from the front."""
    x = number(value)
    if not axes:
        return x
    tail = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    return Traced("sum", (x,), (x.ndim,), tail, tuple(axis - x.ndim for axis in axes))


def take(parts: Sequence[Traced], index: Any) -> Traced:
    """`concatenate(parts, axis=-1)[..., index]`."""
    index = np.asarray(index, dtype=np.intp)
    return Traced("take", tuple(parts), (1,) * len(parts), index.shape, index)


def gather(values: Sequence[Any], index: Any) -> Traced:
    """Pick from all the numbers of `values`, laid end to end. Indexing, stacking and the like come to this."""
    return take([reshape(x, (x.size,)) for x in map(number, values)], index)


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_NUMBERS:
        raise LimitError(f"a traced array has shape {shape}; the limit is {MAX_NUMBERS:,} numbers")


def positions(x: Any, start: int = 0) -> np.ndarray:
    return np.arange(start, start + x.size).reshape(x.shape)
