"""Standard normal numbers, from a generator's uniform ones. On vectors this is faster than the generator's own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hatvee.expr import Shape
from hatvee.runtime import formula


def standard_normal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    size = math.prod(shape)
    return _box_muller.call(rng.random(((size + 1) // 2, 2))).ravel()[:size].reshape(shape)


@formula((2,))
def _box_muller(uniform: Any) -> Any:
    """Two independent normal numbers from two in [0, 1), by Box and Muller's transform."""
    radius, angle = np.sqrt(-2 * np.log(1 - uniform[0])), 2 * np.pi * uniform[1]
    return radius * np.stack([np.cos(angle), np.sin(angle)])
