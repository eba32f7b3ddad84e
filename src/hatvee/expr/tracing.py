"""Running a function on traced arrays, where NumPy itself stands in the way.

`np.array([x, y])` and `np.zeros(3)` never ask a traced value what to do. They give NumPy arrays, which most of NumPy
cannot use once they hold traced numbers. So a function that fails is run once more, and for that time its modules'
`np` is a stand-in whose constructors make traced arrays. NumPy itself is not touched, and other threads see no change.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from hatvee.errors import HatveeError, TraceError
from hatvee.expr.nodes import FORMS, NO_INDEX
from hatvee.expr.traced import MAKERS, Traced, writable

T = TypeVar("T")

_NO_OBJECTS = "np.array([...]) of traced numbers holds Python objects, which this cannot take; write np.stack([...])"

# Where NumPy fails on a traced value without asking it: a part of NumPy's message, and what it means.
_MEANINGS = {
    "only integers, slices": NO_INDEX,
    "arrays used as indices must be": NO_INDEX,
    "but got Python object": "SciPy cannot take a traced value; wrap its function in hv.primitive",
    "is read-only": "a read-only array was changed in place; take a .copy() first",
    "from dtype('O')": _NO_OBJECTS,
    "loop of ufunc does not support": _NO_OBJECTS,
    "not supported for the input types": _NO_OBJECTS,
    "object has no attribute 'arctan2'": _NO_OBJECTS,
    "object has no attribute 'hypot'": _NO_OBJECTS,
    "object has no attribute 'logaddexp'": _NO_OBJECTS,
}

_CONSTRUCTORS = MAKERS | {np.array, np.diag, np.copy, np.zeros_like, np.ones_like, np.empty_like, np.full_like}
_JOINERS = {np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.block}  # these take lists of arrays
_LIBRARIES = ("hatvee", "numpy", "scipy")  # whose modules keep their NumPy


def run_traced(run: Callable[[], T]) -> T:
    """The result of code that works on traced arrays."""
    try:
        return _explained(run)
    except TraceError as error:
        namespaces = _namespaces(error)
        if not namespaces:
            raise
        refusal = error
    try:
        with ExitStack() as stack:
            for namespace in namespaces:
                stack.enter_context(_standing_in(namespace))
            return _explained(run)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        # This may be the stand-in's doing, whereas the advice of the first refusal always holds.
        if str(error) != str(refusal):
            refusal.add_note(f"With NumPy's new arrays traced as well, it fails with: {error}")
    raise refusal


def _explained(run: Callable[[], T]) -> T:
    try:
        return run()
    except HatveeError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if isinstance(error.__cause__, TraceError):  # NumPy wraps the error of an assignment into its array
            raise TraceError(str(error.__cause__)) from error
        for words, meaning in _MEANINGS.items():
            if words in str(error):
                raise TraceError(meaning) from error
        raise


def _namespaces(error: BaseException) -> list[dict[str, Any]]:
    """The globals of the user's modules that the error came through."""
    from traceback import walk_tb

    failure = error.__cause__ or error
    found = {id(frame.f_globals): frame.f_globals for frame, _ in walk_tb(failure.__traceback__)}
    return [names for names in found.values() if str(names.get("__name__")).partition(".")[0] not in _LIBRARIES]


class _Thread(threading.local):
    depth = 0  # the stand-ins that this thread has put in place


_thread = _Thread()
_users: Counter[int] = Counter()  # for each namespace, the traces that need its stand-in
_lock = threading.Lock()


@contextmanager
def _standing_in(namespace: dict[str, Any]) -> Iterator[None]:
    with _lock:
        _users[id(namespace)] += 1
        _rebind(namespace, np, _NUMPY)
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        with _lock:
            _users[id(namespace)] -= 1
            if not _users[id(namespace)]:
                del _users[id(namespace)]
                _rebind(namespace, _NUMPY, np)


def _rebind(namespace: dict[str, Any], old: object, new: object) -> None:
    for name, value in list(namespace.items()):
        if value is old:
            namespace[name] = new


class _Module:
    """Stands in for a module of NumPy."""

    def __init__(self, module: ModuleType):
        self.__wrapped__ = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if not _thread.depth:
            return value
        if value is np.linalg:
            return _Module(value)
        if value is np.r_:
            return _Joiner()
        if callable(value) and (value in FORMS or value in _CONSTRUCTORS):
            return _Function(value)
        return value


class _Function:
    """Stands in for a NumPy function. It finds traced values inside lists, and constructs traced arrays."""

    def __init__(self, function: Callable[..., Any]):
        self.__wrapped__ = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        function = self.__wrapped__
        if _holds_traced(args):
            options.pop("like", None)
            first, *rest = args
            if function in (np.array, np.asarray) and len(rest) == 1:
                return Traced.dispatch(function, first, dtype=rest[0], **options)
            if isinstance(first, list | tuple) and function not in _JOINERS and _holds_traced(first):
                args = (Traced.dispatch(np.array, first), *rest)
            return Traced.dispatch(function, *args, **options)
        result = function(*args, **options)
        if function in _CONSTRUCTORS and type(result) is np.ndarray and result.dtype.kind == "f":
            if function in (np.empty, np.empty_like):
                result[...] = 0  # or stray numbers would become part of the formula
            return writable(result)
        return result


class _Joiner:
    """Stands in for `np.r_`."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not _holds_traced(parts) or isinstance(parts[0], str):
            return np.r_[key]
        arrays = [np.r_[part] if isinstance(part, slice) else part for part in parts]
        return np.concatenate([Traced.dispatch(np.atleast_1d, array) for array in arrays])


def _holds_traced(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_traced, value))
    if type(value) is np.ndarray and value.dtype == object:
        return any(map(_holds_traced, value.flat))
    return type(value) is Traced


_NUMPY = _Module(np)
