"""What the back end for an array library provides, and what it may ask of a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.expr.graph import Graph
from hatvee.runtime.program import Program


class Runnable(Protocol):
    """A `Formula`, as a back end sees it."""

    @property
    def key(self) -> str: ...
    @property
    def shapes(self) -> tuple[Shape, ...]: ...
    @property
    def rules(self) -> Callable[..., dict[str, Any]] | None: ...
    @property
    def graph(self) -> Graph: ...
    @property
    def program(self) -> Program: ...

    def __hash__(self) -> int: ...
    def batch(self, values: Sequence[Any]) -> Shape: ...
    def transposed(self, wanted: tuple[bool, ...]) -> Runnable: ...
    def dispatch(self, *args: Any) -> Any: ...
    def run(self, values: Sequence[Any], dtype: np.dtype | None = None) -> Sequence[Any]: ...
    def fault(self, arrays: list[np.ndarray]) -> InputError: ...
    def native_functions(self) -> list[tuple[Callable[..., Any], bool]]: ...


class Library(Protocol):
    """A module that runs formulas on one library's arrays. `libraries.find` picks it."""

    @property
    def xp(self) -> ModuleType:
        """The library's NumPy-like namespace."""

    def run(self, formula: Runnable, values: list[Any]) -> Sequence[Any]:
        """The formula's outputs. Some of the values may be NumPy arrays or Python numbers."""

    def cast(self, value: Any, dtype: Any) -> Any: ...
    def detach(self, value: Any) -> Any: ...
    def to_numpy(self, value: Any) -> np.ndarray: ...
    def alike(self, values: Sequence[Any]) -> list[Any]: ...
    def full_precision(self, value: Any) -> AbstractContextManager[object]: ...


def finite_only(*args: object) -> dict[str, Any]:
    """The `rules` of a formula that asks nothing of its input but finite numbers."""
    return {}
