"""`jit`: a user's function of one element, run as one kernel over a batch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, update_wrapper
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar

from hatvee.calculus.arguments import Layout, flatten, unflatten
from hatvee.calculus.parameters import Parameter, parameters
from hatvee.calculus.recording import Outputs, Recording, name_of, record, remember, value_only
from hatvee.calculus.snapshots import ConstantState, Unchanging, constant_state, snapshot
from hatvee.errors import InputError
from hatvee.lazy import lazy
from hatvee.runtime import libraries

T = TypeVar("T")

_KEPT_FUNCTIONS = 64  # plain ones, each in one state, whose plans are kept


class Compiled(Unchanging, Generic[T]):
    """What `jit` returns. It records the function once for each kind and shape of element that it meets.

    `declared` stands in for the function's own parameters and annotations, for a wrapper of another function.
    """

    def __init__(
        self, function: Callable[..., T], declared: Sequence[Parameter] | None = None, outputs: Outputs = value_only
    ):
        if not callable(function):
            raise InputError(f"the function is {function!r:.80}; it must be callable")
        self.__wrapped__ = function
        self.__name__ = name_of(function)
        self.__doc__ = function.__doc__
        self.parameters = getattr(function, "parameters", None) if declared is None else list(declared)
        self._outputs = outputs
        self.plans: dict[Hashable, Any] = {}  # by whole shapes, which is quick to look up
        self._recordings: dict[Hashable, Recording] = {}  # by the shapes of one element

    def __call__(self, *args: Any, **named: Any) -> T:
        if named:
            args = self._positional(args, named)
        arrays: list[Any] = []
        layouts = tuple([flatten(arg, arrays) for arg in args])
        formula, captured, result, _ = self.plans.get(layouts) or libraries.eagerly(Compiled.recording, self, layouts)
        outputs = formula.call(*arrays, *captured)
        return unflatten(result, iter(outputs if type(outputs) is tuple else (outputs,)))

    def recording(self, layouts: tuple[Layout, ...]) -> Recording:
        """The recording for arguments with these layouts, made now unless a like one is kept."""
        declared = parameters(self, len(layouts))
        recording = record(self.__wrapped__, layouts, declared, outputs=self._outputs, kept=self._recordings).recording
        remember(self.plans, layouts, recording, recording.captured)
        return recording

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.__name__}>"

    def __reduce__(self) -> tuple[object, ...]:
        """The function travels, and is traced anew."""
        state: dict[str, object] = self.__dict__ | {"plans": {}, "_recordings": {}}
        state.pop("undecorated", None)
        if self._has_taken_the_name():
            state["__wrapped__"] = self.undecorated
        return object.__new__, (type(self),), state

    def _has_taken_the_name(self) -> bool:
        """Whether this stands in its module in place of the function, as a decorator leaves it."""
        function: Any = self.__wrapped__
        try:
            found = attrgetter(function.__qualname__)(sys.modules[function.__module__])
        except (AttributeError, KeyError):
            return False
        return found is self and isinstance(function, FunctionType)

    @lazy
    def undecorated(self) -> FunctionType:
        """A copy of the function, whose name leads pickle here."""
        function: Any = self.__wrapped__
        copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
        update_wrapper(copy, function)
        copy.__dict__ = function.__dict__
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__qualname__ += ".undecorated"
        return copy

    def _positional(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        bound = inspect.signature(self.__wrapped__).bind(*args, **named)
        bound.apply_defaults()
        if refused := [name for name in bound.kwargs if name in named]:
            raise InputError(f"{self.__name__} has the keyword-only {', '.join(refused)}; use functools.partial")
        return bound.args


def plans_of(function: Callable[..., Any]) -> dict[Hashable, Any]:
    """A place to keep what is made of a function's trace, for as long as a new trace would be the same.

    A `jit` function keeps its traces, so it has one for good. A plain function has one for each state of all that it
    captures. If that state cannot be read, the place is new every time.
    """
    if isinstance(function, Compiled):
        return function.plans
    known = _constant_functions.get(id(function))
    if known is not None and known[0].still_holds(function):
        return known[1]
    state = snapshot(function)
    if state is None:
        return {}
    plans = _plans_in_state(state)
    if constant := constant_state(function):
        if len(_constant_functions) > _KEPT_FUNCTIONS:
            _constant_functions.clear()
        _constant_functions[id(function)] = constant, plans
    return plans


_constant_functions: dict[int, tuple[ConstantState, dict[Hashable, Any]]] = {}  # by id, which is only a hint


@lru_cache(maxsize=_KEPT_FUNCTIONS)
def _plans_in_state(state: Hashable) -> dict[Hashable, Any]:
    return {}


def jit(function: Callable[..., T]) -> Compiled[T]:
    """Compile a function that is written for one element, so that it runs over a whole batch.

    Like JAX's and Numba's, the result keeps the values that the function captured when it first ran.

    >>> error = hv.jit(lambda a, b, z: (a.inverse() @ b) - z)
    >>> error(SE3.random(1000), SE3.random(1000), SE3.identity()).shape
    (1000, 6)
    """
    return function if isinstance(function, Compiled) else Compiled(function)
