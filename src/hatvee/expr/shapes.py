"""Shapes: how they broadcast, and how large a traced array may be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import zip_longest

from hatvee.errors import InputError, LimitError

Shape = tuple[int, ...]

MAX_NUMBERS = 2**27  # in one traced array


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """NumPy's rule, but quick for equal shapes, and fit for the symbolic lengths of `torch.compile`."""
    common: Shape = ()
    for shape in shapes:
        if not common:
            common = shape
        elif shape and shape != common:
            pairs = list(zip_longest(common[::-1], shape[::-1], fillvalue=1))[::-1]
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise InputError(f"shapes {common} and {shape} do not broadcast")
            common = tuple(b if a == 1 else a for a, b in pairs)
    return common


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_NUMBERS:
        raise LimitError(f"a traced array has shape {shape}; the limit is {MAX_NUMBERS:,} numbers")
