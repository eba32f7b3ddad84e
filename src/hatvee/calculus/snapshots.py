"""Snapshots of functions and objects, which tell whether a trace that was made with them still holds.

A snapshot is a hashable copy of all that running a function could read: its code, closure, defaults and globals, and
the attributes and classes of the objects among them. Whatever cannot be read in full, such as a random generator, a
file or a large array, has no snapshot, and code that uses it is traced every time.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Hashable, Iterable
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hatvee.runtime import Formula

_MAX_BYTES = 2**16  # in an array; a larger one is slower to compare than to trace
_MAX_OBJECTS = 200  # in one snapshot, likewise

_VALUES = frozenset({type(None), bool, int, str, bytes, range, type(...)})

# Modules whose functions depend on their arguments alone, apart from those in _IMPURE
_PURE_MODULES = frozenset(
    {"hatvee", "numpy", "math", "operator", "_operator", "builtins", "functools", "_functools", "itertools"}
    | {"collections", "_collections", "dataclasses", "typing", "abc", "enum"}
)
_IMPURE = frozenset(
    {"random", "sample", "read", "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "datetime64"}
    | {"open", "input", "print", "globals", "eval", "exec", "id", "__import__", "__globals__"}
)
_IMMUTABLE_OR_SEALED = 1 << 8 | 1 << 7  # CPython's flags for a type that is immutable, or cannot be instantiated
_IGNORED = frozenset({"_abc_impl", "__repr__", "__hash__", "__setattr__", "__delattr__"})


class Unchanging:
    """The base of hashable objects that always act the same in a trace, and so are their own snapshots."""

    __slots__ = ()


class _Unreadable(Exception):
    pass


def snapshot(value: object) -> Hashable | None:
    """Equal snapshots mean that the value will act the same. None means that this cannot be known."""
    try:
        state = (_Reader().read(value),)
        hash(state)
    except (_Unreadable, RecursionError, TypeError):
        return None
    return state


class ConstantState(NamedTuple):
    """Stands for the snapshot of a function that reads nothing that could change, and is far quicker to compare."""

    code: CodeType
    annotations: dict[str, object]
    globals: tuple[tuple[str, object], ...]

    def still_holds(self, function: Any) -> bool:
        if not _is_bare(function) or function.__code__ is not self.code or function.__annotations__ != self.annotations:
            return False
        namespace = function.__globals__
        for name, value in self.globals:  # noqa: SIM110 - a generator would take twice as long
            if namespace.get(name, ...) is not value:
                return False
        return True


def constant_state(function: Any) -> ConstantState | None:
    """For a function that has a snapshot. None unless all its globals are numbers, modules or the library's classes."""
    if not _is_bare(function):
        return None
    namespace = function.__globals__
    names = () if _is_pure(namespace.get("__name__")) else _global_names(function.__code__) or ()
    found = tuple([(name, namespace.get(name, ...)) for name in names])
    for _, value in found:
        is_library_class = isinstance(value, type) and not _users_classes(value)
        if not (is_library_class or type(value) in _VALUES or type(value) in (float, ModuleType)):
            return None
    return ConstantState(function.__code__, dict(function.__annotations__), found)


def _is_bare(function: Any) -> bool:
    return type(function) is FunctionType and not (
        function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__
    )


class _Reader:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, object]] = {}  # the order in which objects were met; it keeps them alive

    def read(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is float:
            return value.hex()  # which tells 0.0 from -0.0, and makes NaN equal to itself
        if kind in _VALUES:
            return kind, value
        if kind is ModuleType:
            if not _is_pure(value.__name__):
                raise _Unreadable
            return value
        if id(value) in self.seen:
            return "again", self.seen[id(value)][0]
        if len(self.seen) > _MAX_OBJECTS:
            raise _Unreadable
        self.seen[id(value)] = len(self.seen), value
        if kind is FunctionType:
            return self._function(value)
        if kind is np.ndarray or isinstance(value, np.generic):
            if value.nbytes > _MAX_BYTES or value.dtype.hasobject:
                raise _Unreadable
            return kind, value.dtype, value.shape, value.tobytes()
        if kind is np.ufunc and getattr(np, value.__name__, None) is value:
            return value
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Unchanging | Formula | np.dtype):
            return kind, value
        if isinstance(value, Enum):
            return value, self.read(kind), self.read(vars(value))
        return self._object(value)

    def _each(self, values: Iterable[object]) -> tuple[Hashable, ...]:
        return tuple([self.read(value) for value in values])

    def _items(self, items: dict[Any, object]) -> Hashable:
        if len(items) > _MAX_OBJECTS:
            raise _Unreadable
        return self._each(items), self._each(items.values())

    def _function(self, function: FunctionType) -> Hashable:
        code = function.__code__
        try:
            cells = self._each([cell.cell_contents for cell in function.__closure__ or ()])
        except ValueError:  # a name that is not bound yet
            raise _Unreadable from None
        namespace = function.__globals__
        if _is_pure(namespace.get("__name__")):
            if code.co_name in _IMPURE:
                raise _Unreadable
            return code, cells, self.read(function.__defaults__)
        names = _global_names(code)
        if names is None:
            raise _Unreadable
        found = self._each([namespace.get(name, ...) for name in names])
        rest = self._each([function.__defaults__, function.__kwdefaults__, function.__dict__ or None])
        return code, cells, found, rest, tuple(function.__annotations__.items())

    def _class(self, cls: type) -> Hashable:
        members: list[Hashable] = [cls]
        for base in _users_classes(cls):
            # Python keeps its own books under names such as `__dict__`, and an enumeration under `_member_map_`.
            mark = "_" if issubclass(base, Enum) else "__"
            for name, member in vars(base).items():
                is_bookkeeping = name.startswith(mark) and name.endswith(mark) and type(member) is not FunctionType
                if not is_bookkeeping and name not in _IGNORED:
                    members.append((name, self.read(member)))
        return tuple(members)

    def _object(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is dict:
            return self._items(value)
        if kind in (tuple, list, set, frozenset) and len(value) <= _MAX_OBJECTS:
            return kind, self._each(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.read(kind), self._each(value)
        if kind in _PARTS:
            return kind, self._each([getattr(value, name) for name in _PARTS[kind]])
        if kind is MemberDescriptorType or kind.__name__ == "_tuplegetter":  # these belong to their class
            return None
        if _is_written_in_python(kind):
            identity = value if kind.__eq__ is object.__eq__ and kind.__hash__ is not None else None
            return identity, self.read(kind), self.read(object.__getstate__(value))
        is_static = isinstance(getattr(value, "__self__", None), ModuleType | type | None)
        is_function = callable(value) and is_static and getattr(value, "__name__", "random") not in _IMPURE
        if is_function and _is_pure(getattr(value, "__module__", None)):
            return value
        raise _Unreadable


# Built-in objects that consist of these attributes
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    SimpleNamespace: ("__dict__",),
}


@lru_cache(maxsize=1024)
def _is_written_in_python(cls: type) -> bool:
    """Whether its instances have no state but their attributes. A type written in C has its own `__new__`, or none."""
    bases = [base for base in cls.__mro__ if base is not object]
    return cls.__new__ is object.__new__ and not any(base.__flags__ & _IMMUTABLE_OR_SEALED for base in bases)


@lru_cache(maxsize=1024)
def _users_classes(cls: type) -> tuple[type, ...]:
    """Those in which an attribute of this class is looked up, apart from the classes of pure modules."""
    bases = (*cls.__mro__, *inspect.getmro(type(cls)))
    return tuple([base for base in bases if not _is_pure_class(base)])


def _is_pure_class(cls: type) -> bool:
    """A class that is made by `exec` or by a call may name `builtins` or `abc` as its module, and not be there."""
    module = cls.__module__
    if not _is_pure(module):
        return False
    is_listed = getattr(sys.modules.get(module), cls.__name__, None) is cls
    return is_listed or module.startswith("hatvee") or bool(cls.__flags__ & _IMMUTABLE_OR_SEALED)


@lru_cache(maxsize=1024)
def _is_pure(module: str | None) -> bool:
    parts = str(module).split(".")
    return parts[0] in _PURE_MODULES and "random" not in parts


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """The globals that the code reads, also in its inner functions, or None if it may read from elsewhere too."""
    instructions = list(dis.get_instructions(code))
    if not _IMPURE.isdisjoint(code.co_names) or any(each.opname == "IMPORT_NAME" for each in instructions):
        return None
    names = [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _global_names(constant)
            if inner is None:
                return None
            names += inner
    return tuple(dict.fromkeys(names))
