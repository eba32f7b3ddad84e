"""The nodes of an expression graph: immutable arrays of known shape and unknown value.

Every operation consumes the last `ranks[i]` axes of its i-th argument and puts `tail` in their place. The axes
before those broadcast, so a graph recorded for one element also describes a whole batch.

Nodes take NumPy's operators and functions, so that the graph's own rules read like NumPy. A function that is being
traced never sees one: it gets a `Traced`, which adds dtypes and assignment.
"""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from hatvee.errors import LimitError, TraceError
from hatvee.expr.inputs import numpy_array, tensor_library
from hatvee.expr.shapes import Shape, broadcast, check_size

MAX_OPERATIONS = 200_000  # in one trace of a user's function

LOGIC = frozenset({"logical_and", "logical_or", "logical_not"})
CONDITIONS = LOGIC | {"less", "less_equal", "equal", "not_equal"}

FORMS: dict[Callable[..., Any], Callable[..., Any]] = {}  # each NumPy function's form on nodes; see functions.py

NO_INDEX = (
    "a traced value cannot be an index or a count; choose with np.where, read a table with np.interp, hv.lookup "
    "or hv.primitive, or give a fixed number by functools.partial"
)
ALTERNATIVES = (
    "write it with arithmetic, @, np.where and the other functions that the manual's page 'Writing functions' lists, "
    "or wrap it in hv.primitive with its derivative"
)


class _Budget(threading.local):
    left: float = math.inf


_budget = _Budget()


@contextmanager
def limited_trace() -> Iterator[None]:
    """Refuse to record more than `MAX_OPERATIONS` nodes."""
    before = _budget.left
    _budget.left = MAX_OPERATIONS
    try:
        yield
    finally:
        _budget.left = before


def _operator(function: np.ufunc | Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self.dispatch(function, self, *others)


def _reflected(function: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: self.dispatch(function, other, self)


class Symbolic:
    """What nodes and traced arrays share: Python's operators and NumPy's protocols, which all lead to `dispatch`."""

    __slots__ = ()
    shape: Shape

    @property
    def node(self) -> Node:
        """The array's present value."""
        raise NotImplementedError

    @staticmethod
    def dispatch(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Record a call of a NumPy function."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Self:
        raise NotImplementedError

    if TYPE_CHECKING:  # NumPy's annotations know nothing of `__array_function__`, but let such an object through

        def __getattr__(self, name: str) -> Any: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.dispatch(np.transpose, self)

    @property
    def mT(self) -> Self:
        return self.dispatch(np.swapaxes, self, -1, -2)

    def reshape(self, *shape: Any, **options: Any) -> Self:
        return self.dispatch(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__":
            raise TraceError(f"np.{ufunc.__name__}.{method} cannot be traced; {ALTERNATIVES}")
        return self.dispatch(ufunc, *args, **options)

    def __array_function__(self, function: Callable[..., Any], types: object, args: Any, options: Any) -> Any:
        return self.dispatch(function, *args, **options)

    def __matmul__(self, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:  # NumPy's sign that `other` has its own answer
            return NotImplemented
        return self.dispatch(np.matmul, self, other)

    def __len__(self) -> int:
        if not self.shape:
            raise TraceError("a traced scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a traced value has no truth value, so `if`, `while`, `and`, `or`, `min` and `max` cannot use it; "
            "write np.where(condition, a, b), &, |, np.minimum or np.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value is no Python number, and a NumPy array cannot hold it; use NumPy's functions (np.sin, "
            "not math.sin), and build arrays with np.stack, or assign into np.zeros(shape, like=x) for a traced x, "
            "or into np.array(a) in place of a.copy()"
        )

    def __index__(self) -> NoReturn:
        raise TraceError(NO_INDEX)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"

    __hash__ = object.__hash__
    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder), _reflected(np.remainder)
    __divmod__, __rdivmod__ = _operator(np.divmod), _reflected(np.divmod)
    __pow__, __rpow__ = _operator(np.power), _reflected(np.power)
    __and__, __rand__ = _operator(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _operator(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _operator(np.right_shift), _reflected(np.right_shift)
    __rmatmul__ = _reflected(np.matmul)
    __round__ = _operator(np.round)
    __neg__ = _operator(np.negative)
    __pos__ = _operator(np.positive)
    __abs__ = _operator(np.absolute)
    __invert__ = _operator(np.invert)
    __lt__ = _operator(np.less)
    __le__ = _operator(np.less_equal)
    __gt__ = _operator(np.greater)
    __ge__ = _operator(np.greater_equal)
    __eq__: Any = _operator(np.equal)
    __ne__: Any = _operator(np.not_equal)


class Node(Symbolic):
    """The result of `op` on `args`. What else the operation needs, such as an index, is its `detail`."""

    __slots__ = ("args", "detail", "op", "ranks", "shape", "tail")

    def __init__(self, op: str, args: tuple[Node, ...], ranks: Shape, tail: Shape, detail: Any = None):
        self.op = op
        self.args = args
        self.ranks = ranks
        self.tail = tail
        self.detail = detail
        lead: Shape = ()
        for k, arg in enumerate(args):
            own = arg.shape[: -ranks[k]] if ranks[k] else arg.shape
            if own and own != lead:
                lead = broadcast([lead, own]) if lead else own
        self.shape = lead + tail
        check_size(self.shape)
        _budget.left -= 1
        if _budget.left < 0:
            raise LimitError(
                f"the function records more than {MAX_OPERATIONS:,} operations, the limit for one trace; "
                "write it for one element and pass the data as a batch, not through a Python loop"
            )

    @property
    def node(self) -> Node:
        return self

    @staticmethod
    def dispatch(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        form = FORMS.get(function)
        if form is None:
            raise TraceError(f"{function.__name__} cannot be traced; {ALTERNATIVES}")
        try:
            return form(*args, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # raised inside the form, so the arguments did fit
                raise
        name = function.__name__
        given = ", ".join(["..."] * len(args) + [f"{option}=..." for option in options])
        taken = ", ".join(str(p.replace(annotation=p.empty)) for p in inspect.signature(form).parameters.values())
        raise TraceError(f"{name}({given}) cannot be traced; write it in the form {name}({taken})")

    def __getitem__(self, index: Any) -> Node:
        if not isinstance(index, int | slice):
            check_index(index)
            check_size(np.shape(np.empty(self.shape, [])[index]))  # items of no bytes give the shape for free
        return gather([self], positions(self)[index])


class Captured(Node):
    """A constant that came as a NumPy array. Unlike a Python number, it has a dtype, which can promote a result."""

    __slots__ = ("dtype",)

    def __init__(self, array: np.ndarray):
        super().__init__("constant", (), (), array.shape, array.astype(np.float64, order="C"))
        self.dtype = array.dtype


def check_index(index: object) -> None:
    if isinstance(index, Symbolic):
        raise TraceError(NO_INDEX)
    if isinstance(index, tuple | list):
        for part in index:
            check_index(part)


# The graph's operations


def symbol(shape: Shape) -> Node:
    """An input of a graph."""
    return Node("input", (), (), shape)


def literal(value: object) -> Node:
    """A constant that takes the precision of whatever it meets."""
    array = np.array(value, dtype=np.float64)
    return Node("constant", (), (), array.shape, array)


def as_node(value: Any) -> Node:
    """Any array-like as a node of numbers. A condition becomes 0 or 1."""
    if type(value) is Node and value.op not in CONDITIONS:
        return value
    if isinstance(value, Symbolic):
        node = value.node
        return elementwise("where", node, 1.0, 0.0) if node.op in CONDITIONS else node
    if type(value) in (float, int, bool):
        return literal(value)
    if isinstance(value, list | tuple) and not all(isinstance(item, Real) for item in value):
        return FORMS[np.stack](value)
    if tensor_library(value):  # a captured tensor is an input, so that it keeps its gradient
        return Node("input", (), (), tuple(value.shape), value)
    if isinstance(value, np.matrix):
        raise TraceError("an np.matrix cannot be traced, since its * is a matrix product; write np.asarray(M) and @")
    array = numpy_array(value, "the function")
    if array.dtype.kind in "biuf":
        return Captured(array)
    if array.dtype == object and all(isinstance(item, Symbolic | Real) for item in array.flat):
        return gather(list(array.flat), positions(array))
    raise TraceError(f"{value!r:.80} stands where a formula needs real numbers")


def is_condition(node: Node) -> bool:
    """Whether the node holds truth values, and not numbers."""
    return node.op in CONDITIONS or (node.op == "reshape" and is_condition(node.args[0]))


def condition(value: object) -> Node:
    if isinstance(value, Node) and value.op in CONDITIONS:
        return value
    return elementwise("not_equal", value, 0.0)


def elementwise(op: str, *values: object) -> Node:
    """The NumPy ufunc called `op`, or `where`."""
    if op in LOGIC:
        args = tuple(map(condition, values))
    elif op == "where":
        args = (condition(values[0]), *map(as_node, values[1:]))
    else:
        args = tuple(map(as_node, values))
    return Node(op, args, (0,) * len(args), ())


def reshape(value: object, tail: Shape, rank: int | None = None) -> Node:
    """Give the last `rank` axes (by default, all) the shape `tail`."""
    x = as_node(value)
    rank = x.ndim if rank is None else rank
    return x if x.shape[x.ndim - rank :] == tail else Node("reshape", (x,), (rank,), tail)


def transpose(value: object, order: Sequence[int]) -> Node:
    """Permute the last `len(order)` axes."""
    x = as_node(value)
    axes = tuple(axis - len(order) for axis in order)
    return Node("transpose", (x,), (len(axes),), tuple(x.shape[axis] for axis in axes), axes)


def total(value: object, axes: Sequence[int]) -> Node:
    """Sum over axes, counted from the front."""
    x = as_node(value)
    if not axes:
        return x
    tail = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    return Node("sum", (x,), (x.ndim,), tail, tuple(axis - x.ndim for axis in axes))


def take(parts: Sequence[Node], index: Sequence[int] | np.ndarray) -> Node:
    """`concatenate(parts, axis=-1)[..., index]`."""
    places = np.asarray(index, dtype=np.intp)
    return Node("take", tuple(parts), (1,) * len(parts), places.shape, places)


def gather(values: Sequence[object], index: np.ndarray) -> Node:
    """Pick from all the numbers of `values`, laid end to end. Indexing, stacking and the like come to this."""
    return take([reshape(x, (x.size,)) for x in map(as_node, values)], index)


def positions(x: Symbolic | np.ndarray, start: int = 0) -> np.ndarray:
    """The place of each number, in the array's shape."""
    return np.arange(start, start + x.size).reshape(x.shape)
