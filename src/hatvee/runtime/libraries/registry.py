"""What an array library must be told of, whether it is loaded before that or after."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakValueDictionary

from hatvee.runtime.libraries.interface import Runnable

formulas: WeakValueDictionary[str, Runnable] = WeakValueDictionary()  # all that are alive, by their `key`

_compile_listeners: list[Callable[[Runnable], None]] = []
_containers: list[type] = []
_container_listeners: list[Callable[[type], None]] = []


def add_container(container: type) -> None:
    """Make a pytree of a class that holds one array: it has `params`, and `_of` wraps such an array."""
    _containers.append(container)
    for listener in _container_listeners:
        listener(container)


def for_each_container(listener: Callable[[type], None]) -> None:
    _container_listeners.append(listener)
    for container in _containers:
        listener(container)


def announce_compiled(formula: Runnable) -> None:
    for listener in _compile_listeners:
        listener(formula)


def for_each_compiled(listener: Callable[[Runnable], None]) -> None:
    """Call the listener on every formula now, and again whenever one gets native code."""
    _compile_listeners.append(listener)
    for formula in list(formulas.values()):
        listener(formula)
