"""What users pass for numbers: whose arrays they are, and the one place where the rest become NumPy's."""

from __future__ import annotations

import sys
from typing import Literal

import numpy as np

from hatvee.errors import InputError, first_index, place

_PLAIN_ITEMS = frozenset({float, int, np.float64, np.ndarray})


def tensor_library(value: object) -> Literal["torch", "jax"] | None:
    """The library that this is a tensor of. Nothing is imported: a library that is not loaded has made no tensor."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return "torch"
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        return "jax"
    return None


def numpy_array(value: object, name: str) -> np.ndarray:
    """`np.asarray`, but it refuses masked entries, whose mask would be dropped."""
    if type(value) is np.ndarray:
        return value
    if "numpy.ma" in sys.modules:
        _refuse_masked(value, name)
    try:
        return np.asarray(value)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{name} got {value!r:.80}; its rows must have the same length") from None


def _refuse_masked(value: object, name: str, outer: tuple[int, ...] = ()) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        where = place(outer + first_index(np.ma.getmaskarray(value)))
        raise InputError(
            f"{name} got a masked array with a masked entry{where}; every entry must be a number, "
            "so leave those rows out, or fill them with .filled(value)"
        )
    if isinstance(value, (list, tuple)) and not _PLAIN_ITEMS.issuperset(map(type, value)):
        for position, item in enumerate(value):
            if type(item) is not list or not _PLAIN_ITEMS.issuperset(map(type, item)):
                _refuse_masked(item, name, (*outer, position))
