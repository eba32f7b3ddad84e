"""PyTorch and JAX. Each one's back end is imported when its first array arrives, and not before."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from hatvee.errors import InputError

_loaded: list[Any] = []
_containers: list[type] = []


def find(values: Iterable[Any]) -> Any:
    """The back end for the tensors among the values, or None if there are none."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is None and jax is None:
        return None
    found: Any = None
    for value in values:
        if type(value) is np.ndarray or type(value) is bytes:
            continue
        if torch is not None and isinstance(value, torch.Tensor):
            from hatvee.runtime.libraries import pytorch as library
        elif jax is not None and isinstance(value, jax.Array):
            from hatvee.runtime.libraries import jax_arrays as library  # type: ignore[no-redef]
        else:
            continue
        if found is not None and found is not library:
            raise InputError("the arguments mix PyTorch tensors and JAX arrays; they must come from one library")
        found = library
    return found


def namespace(*values: Any) -> Any:
    """The module whose functions work on these values."""
    library = find(values)
    return library.xp if library else np


def cast(value: Any, dtype: Any) -> Any:
    library = find([value])
    return library.cast(value, dtype) if library else value.astype(dtype)


def to_numpy(value: Any) -> np.ndarray:
    library = find([value])
    return library.to_numpy(value) if library else value


def alike(values: Sequence[Any]) -> Sequence[Any]:
    """If there are tensors among these arrays, all of them in the tensors' library and dtype, and on their device."""
    library = find(values)
    return library.alike(values) if library else values


def full_precision(value: Any) -> Any:
    """A context in which matrix products keep every digit. JAX on a GPU, and PyTorch's autocast, would keep three."""
    library = find([value])
    return library.full_precision(value) if library else nullcontext()


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call bookkeeping code, which `torch.compile` should run once and not try to compile."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from hatvee.runtime.libraries import dynamo

        return dynamo.constant(function, *args)
    return function(*args)


def add_container(container: type) -> None:
    """Make a pytree of a class that holds one array: it has `params`, and `_of` wraps such an array."""
    _containers.append(container)
    for register in _loaded:
        register(container)


def add_library(register: Callable[[type], None]) -> None:
    _loaded.append(register)
    for container in _containers:
        register(container)
