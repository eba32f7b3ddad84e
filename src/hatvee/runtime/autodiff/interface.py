"""What hatvee asks of a library's automatic differentiation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

from hatvee.errors import GradientError

# From a cotangent for each output, one for each input. It may return NumPy arrays, and gets them or tensors.
Pullback: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Autodiff(Protocol):
    """A module for one library. `autodiff.find` picks it."""

    def private_copy(self, tensor: Any, name: str) -> Any:
        """A copy that keeps the gradient, in at least single precision. Raises if the numbers cannot be read now."""

    def needs_gradient(self, tensor: Any) -> bool:
        """Whether what is computed from this tensor is being recorded for a backward pass."""

    def common(self, tensors: Sequence[Any]) -> Any:
        """An empty tensor with the dtype and device of a result that is computed from these."""

    def take(self, tensor: Any, rows: np.ndarray) -> Any:
        """A copy of these rows. Plain indexing takes several times as long."""

    def attach(self, outputs: Sequence[Any], inputs: Sequence[Any], pullback: Pullback, like: Any) -> list[Any]:
        """The outputs as tensors `like` this one, which depend on the inputs. They have no second derivative."""


def refuse_second_order(*_: object) -> NoReturn:
    raise GradientError("a second derivative was taken through a solve; its solution has only first derivatives")
