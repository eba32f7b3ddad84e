"""PyTorch and JAX. Each one's back end is imported when its first array arrives, and not before."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.expr.inputs import tensor_library
from hatvee.runtime.libraries.interface import Library
from hatvee.runtime.libraries.registry import add_container

__all__ = [
    "add_container",
    "alike",
    "cast",
    "detach",
    "eagerly",
    "find",
    "full_precision",
    "namespace",
    "to_numpy",
    "to_tensor",
]


def find(values: Iterable[object]) -> Library | None:
    """The back end for the tensors among the values, or None if there are none."""
    if "torch" not in sys.modules and "jax" not in sys.modules:
        return None
    found = None
    for value in values:
        if type(value) is np.ndarray or type(value) is bytes or type(value) is float:
            continue
        name = tensor_library(value)
        if name and found and name != found:
            raise InputError("the arguments mix PyTorch tensors and JAX arrays; they must come from one library")
        found = name or found
    if found == "torch":
        from hatvee.runtime.libraries import pytorch

        return pytorch
    if found == "jax":
        from hatvee.runtime.libraries import jax_arrays

        return jax_arrays
    return None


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


def to_tensor(value: Any, device: str | None = None) -> Any:
    """A PyTorch tensor as it is. Any other array is copied into one, on this device or on PyTorch's default."""
    from hatvee.runtime.libraries import pytorch

    return pytorch.to_tensor(value, device)


def detach(value: Any) -> Any:
    """The same numbers, through which no gradient flows."""
    library = find([value])
    return library.detach(value) if library else value


def alike(values: Sequence[Any]) -> Sequence[Any]:
    """If there are tensors among these arrays, all of them in the tensors' library and dtype, and on their device."""
    library = find(values)
    return library.alike(values) if library else values


def full_precision(value: Any) -> AbstractContextManager[object]:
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
