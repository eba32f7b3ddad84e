"""Whatever a user passes for numbers, as an array that a formula can take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Traced, number
from hatvee.expr.inputs import numpy_array, tensor_library
from hatvee.runtime import libraries

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

_SEARCHED = 64  # items at the start of a list, among which tensors are looked for


def _unpacked(data: bytes) -> np.ndarray:
    return np.frombuffer(data).copy()  # torch.compile cannot take a view of bytes


def common_dtype(values: Sequence[Any]) -> np.dtype:
    """float32 if every array is. Python's floats have no say."""
    return FLOAT32 if {value.dtype for value in values if type(value) is not float} == {FLOAT32} else FLOAT64


def as_array(value: Any, name: str) -> Any:
    """A traced value, a tensor, a Python float, or a NumPy array of float32 or float64."""
    kind = type(value)
    if kind is np.ndarray and (value.dtype is FLOAT64 or value.dtype is FLOAT32):
        return value
    if kind is Traced or kind is float or (kind is not list and tensor_library(value)):
        return value
    if kind is bytes:
        return libraries.eagerly(_unpacked, value)
    if kind is int:
        return float(value)
    if isinstance(value, (list, tuple)) and value and (library := libraries.find(value[:_SEARCHED])):
        like = next(item for item in value if tensor_library(item))
        return library.xp.stack([item + library.xp.zeros_like(like) for item in value])
    array = numpy_array(value, name)
    if array.dtype == object and any(type(item) is Traced for item in array.flat):
        return number(array)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} got {value!r:.80}; it needs real numbers")
    return array.astype(FLOAT32 if array.dtype.char in "ef" else FLOAT64, copy=False)
