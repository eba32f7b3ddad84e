"""Work that is done outside PyTorch's or JAX's autodiff, such as a whole solve, joined to it by its own pullback."""

from __future__ import annotations

from collections.abc import Iterable

from hatvee.runtime import libraries
from hatvee.runtime.autodiff.interface import Autodiff, Pullback

__all__ = ["Autodiff", "Pullback", "find", "needs_gradient"]


def find(values: Iterable[object]) -> Autodiff | None:
    """The autodiff of the tensors among the values, or None if there are none."""
    library = libraries.find(values)
    if library is None:
        return None
    if library.xp.__name__ == "torch":
        from hatvee.runtime.autodiff import pytorch

        return pytorch
    from hatvee.runtime.autodiff import jax_arrays

    return jax_arrays


def needs_gradient(value: object) -> bool:
    """Whether this is a tensor, and what is computed from it is being recorded for a backward pass."""
    library = find([value])
    return library is not None and library.needs_gradient(value)
