"""`jit`: a user's function of one element, run as one kernel over a batch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeVar

from hatvee.calculus.arguments import (
    ARRAY,
    STATIC,
    Layout,
    Leaf,
    Parameter,
    flatten,
    leaves,
    parameters,
    skeleton,
    unflatten,
)
from hatvee.calculus.doubts import check_captured, check_matrices
from hatvee.errors import InputError, TraceError
from hatvee.expr import Graph, Traced, number, symbol, user_code
from hatvee.runtime import Formula, as_array, libraries, recorded

T = TypeVar("T")

_MAX_PLANS = 256


class Plan(NamedTuple):
    """A recorded function: call `formula` on the arguments' arrays and then `captured`, and lay out the `result`."""

    formula: Formula
    captured: list[Any]
    result: Layout


class Compiled(Generic[T]):
    """What `jit` returns. It records the function once for each kind and shape of element that it meets.

    `declared` stands in for the function's own parameters and annotations, for a wrapper of another function.
    """

    def __init__(self, function: Callable[..., T], declared: Sequence[Parameter] | None = None):
        if not callable(function):
            raise InputError(f"the function is {function!r:.80}; it must be callable")
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        self.parameters = getattr(function, "parameters", None) if declared is None else list(declared)
        self.plans: dict[Any, Any] = {}  # by whole shapes, which is quick to look up
        self._traces: dict[Any, Plan] = {}  # by the shapes of one element

    def __call__(self, *args: Any, **named: Any) -> T:
        if named:
            args = self._positional(args, named)
        arrays: list[Any] = []
        layouts = tuple([flatten(arg, arrays) for arg in args])
        formula, captured, result = self.plans.get(layouts) or libraries.eagerly(Compiled.plan, self, layouts)
        outputs = formula.call(*arrays, *captured)
        return unflatten(result, iter(outputs if type(outputs) is tuple else (outputs,)))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.__name__}>"

    def __reduce__(self) -> Any:
        """The function travels, and is traced anew."""
        function: Any = self.__wrapped__
        with suppress(AttributeError, KeyError):
            if attrgetter(function.__qualname__)(sys.modules[function.__module__]) is self:
                function.__qualname__ += ".__wrapped__"  # where pickle finds it, now that the decorator has its name
        return object.__new__, (type(self),), self.__dict__ | {"plans": {}, "_traces": {}}

    def _positional(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        bound = inspect.signature(self.__wrapped__).bind(*args, **named)
        bound.apply_defaults()
        if refused := [name for name in bound.kwargs if name in named]:
            raise InputError(f"{self.__name__} has the keyword-only {', '.join(refused)}; use functools.partial")
        return bound.args

    def plan(self, layouts: tuple[Layout, ...]) -> Plan:
        """The plan for arguments with these layouts, recorded now unless a like one is kept."""
        found, batch = leaves(layouts, parameters(self, len(layouts)))
        key = (tuple(map(skeleton, layouts)), tuple(leaf.shape for leaf in found))
        plan = self._traces.get(key) or self.record(layouts, found)
        check_captured(plan.formula, batch)
        check_matrices(found, lambda: self._trace(layouts, found)[0])
        if remember(self.plans, layouts, plan):
            self._traces[key] = plan
        return plan

    def record(self, layouts: tuple[Layout, ...], found: list[Leaf]) -> Plan:
        """A new plan, for which nothing is checked or kept."""
        graph, result = self._trace(layouts, found)
        transform, result = self._transform(layouts, result)
        return Plan(*recorded(graph, transform, self.__name__), result)

    def _trace(self, layouts: tuple[Layout, ...], found: list[Leaf]) -> tuple[Graph, Layout]:
        """Run the function on one element of each array."""
        inputs = [symbol(leaf.shape) for leaf in found]
        with user_code():
            value = self.__wrapped__(*unflatten((tuple, layouts), iter(inputs)))
        arrays: list[Any] = []
        if isinstance(value, dict):
            raise TraceError(f"{self.__name__} returned a dict; return its values as a tuple or a NamedTuple")
        result = flatten(number(value) if isinstance(value, list) else value, arrays)
        if not arrays:
            raise TraceError(f"{self.__name__} returned {value!r:.80}; it must return elements, arrays or numbers")
        return Graph(inputs, [number(as_array(array, self.__name__)) for array in arrays]), result

    def _transform(self, layouts: tuple[Layout, ...], result: Layout) -> tuple[Any, Layout]:
        """What to make of the recorded graph, and the layout of what that gives."""
        return _Value(tuple(k for k, single in enumerate(single_elements(result)) if single)), result


@dataclass(frozen=True)
class _Value:
    packed: tuple[int, ...]

    def __call__(self, graph: Graph) -> Sequence[Traced]:
        return graph.outputs


def remember(plans: dict[Any, Any], key: Any, plan: Any) -> bool:
    """Keep a plan, unless it has captured more than numbers: tensors, or values of an enclosing trace."""
    if len(plan.captured) > 1:
        return False
    if len(plans) > _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return True


def single_elements(layout: Layout) -> list[bool]:
    """For each array in a layout, whether it is one element of a manifold."""
    kind, detail = layout
    if kind is STATIC:
        return []
    if kind is not ARRAY and issubclass(kind, tuple):
        return [single for item in detail for single in single_elements(item)]
    return [kind is not ARRAY and len(detail) == 1]


def jit(function: Callable[..., T]) -> Compiled[T]:
    """Compile a function that is written for one element, so that it runs over a whole batch.

    Like JAX's and Numba's, the result keeps the values that the function captured when it first ran.

    >>> error = hv.jit(lambda a, b, z: (a.inverse() @ b) - z)
    >>> error(SE3.random(1000), SE3.random(1000), SE3.identity()).shape
    (1000, 6)
    """
    return function if isinstance(function, Compiled) else Compiled(function)
