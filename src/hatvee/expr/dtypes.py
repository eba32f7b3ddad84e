"""Conditions and whole numbers. The graph holds both as floats, so NumPy's rules for them are written out here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hatvee.errors import TraceError
from hatvee.expr.nodes import Node, as_node, condition

BOOL = np.dtype(bool)

# One graph serves every precision. The mark tells `dtype=x.dtype` apart from a request for float64.
FLOAT = np.dtype(float, metadata={"traced": True})

BITWISE = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift}

_EXACT_BITS = 53


def promotes(dtype: np.dtype) -> bool:
    """Whether an array of this dtype turns float32 into float64."""
    return dtype.metadata is None and not np.can_cast(dtype, np.float32)


def result_dtype(function: Callable[..., Any], args: list[Any], options: dict[str, Any]) -> np.dtype:
    """The dtype that NumPy gives for these examples of the arguments, or `FLOAT` for any floating one."""
    try:
        with np.errstate(all="ignore"):
            result = function(*args, **options)
    except (TypeError, ValueError, OverflowError):  # such as the difference of two conditions, which count as 0 and 1
        return FLOAT
    dtype = np.asarray(result[0] if isinstance(result, list | tuple) else result).dtype
    if dtype == BOOL and function is np.add:
        raise TraceError("NumPy adds two conditions as a logical or; write a | b, or a.astype(float) + b to count them")
    if dtype.kind in "iu" and function is np.reciprocal:
        raise TraceError("NumPy rounds the reciprocal of a whole number down; write 1 / x")
    return dtype if dtype.kind in "biu" else FLOAT


def in_range(node: Node, dtype: np.dtype) -> Node:
    """The result of an operation as an array of this dtype holds it. Narrow whole numbers wrap around."""
    if dtype.kind == "f" or dtype == np.int64:
        return node
    if dtype == BOOL:
        return condition(node)
    span = 2.0 ** (8 * dtype.itemsize)
    return node - span * np.floor((node - int(np.iinfo(dtype).min)) / span)


def bitwise(function: Callable[..., Any], operands: list[Any], dtypes: list[np.dtype]) -> Node:
    """A bit operation that is not plain logic: ~ of whole numbers, or any other of them with a fixed number."""
    if function is np.invert and dtypes[0].kind in "iu":
        return -1 - as_node(operands[0])
    if function in (np.bitwise_and, np.bitwise_or, np.bitwise_xor) and not isinstance(operands[0], Node):
        operands = operands[::-1]
    fixed = operands[-1]
    if not isinstance(fixed, int | np.integer) or not 0 <= fixed < 2**_EXACT_BITS:
        raise TraceError(
            f"{function.__name__} got {' and '.join(map(str, dtypes))}; it can be traced on conditions, or on whole "
            "numbers with a fixed number from 0, as in `status & 4`. For logic on numbers, compare first: (a != 0) & b"
        )
    x, bits = as_node(operands[0]), int(fixed)
    if function is np.left_shift:
        return x * 2.0**bits
    if function is np.right_shift:
        return np.floor(x / 2.0**bits)
    common = sum((2.0**k * _bit(x, k) for k in range(bits.bit_length()) if bits >> k & 1), np.zeros_like(x))
    if function is np.bitwise_and:
        return as_node(common)
    if function is np.bitwise_or:
        return x + bits - common
    return x + bits - 2 * common


def _bit(x: Node, k: int) -> Node:
    return np.floor(x / 2.0**k) - 2 * np.floor(x / 2.0 ** (k + 1))
