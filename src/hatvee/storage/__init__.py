"""What users store pickles as one call of `load`, with a kind, a version and plain fields.

    def __reduce__(self):
        return storage.record("Spline", 2, controls=self.controls, dt=self.dt)

    @storage.reader("Spline", 2)
    def _read_spline(controls, dt): ...

Fields are Python's and NumPy's own values, and other records. A pickle then names nothing of hatvee but
`hatvee.storage.load`, which must stay where it is. All other code may move.

To change the fields of a released kind, write the next version and keep a reader for each earlier one.
Version 1 had no such form: `old_paths` and `version1` read it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Fields: TypeAlias = dict[str, Any]
Record: TypeAlias = tuple[Callable[..., Any], tuple[str, int, Fields]]
Reader = TypeVar("Reader", bound=Callable[..., Any])

_readers: dict[tuple[str, int], Callable[..., Any]] = {}


def record(kind: str, version: int, /, **fields: Any) -> Record:
    """What `__reduce__` returns. The kind is a public name of hatvee, or begins with one and a dot."""
    return load, (kind, version, fields)


def reader(kind: str, version: int) -> Callable[[Reader], Reader]:
    """Register the function below, which takes the fields of such a record by name and returns the object."""

    def register(function: Reader) -> Reader:
        _readers[kind, version] = function
        return function

    return register


def load(kind: str, version: int, fields: Fields) -> Any:
    """The object that a record stands for."""
    if (kind, version) not in _readers:
        public_name(kind.partition(".")[0])  # its module registers the readers
    if (kind, version) not in _readers:
        raise _too_new(f"{kind} of version {version}")
    return _readers[kind, version](**fields)


def public_name(name: str) -> Any:
    """What `hatvee.<name>` is, wherever it is defined."""
    package = importlib.import_module("hatvee")
    if name not in package.__all__:
        raise _too_new(name)
    return getattr(package, name)


def _too_new(what: str) -> Exception:
    from hatvee.errors import InputError  # only now, so that `import hatvee` does not wait for NumPy

    return InputError(f"the pickle holds a {what}, which only a later hatvee can read; upgrade hatvee")
