"""A user's own step inside a traced function: whole-array code that brings its derivative."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hatvee.calculus.arguments import ARRAY, flatten, is_array, leaves, unflatten
from hatvee.calculus.parameters import parameters
from hatvee.calculus.snapshots import Unchanging
from hatvee.errors import InputError
from hatvee.expr import Shape, Traced
from hatvee.groups.manifold import batch_shape
from hatvee.runtime import Formula, step


class Primitive(Unchanging):
    """What `primitive` returns."""

    def __init__(self, function: Callable[..., Any], jacobians: tuple[Callable[..., Any] | None, ...], shape: Shape):
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", "a primitive")
        self._jacobians = jacobians
        self._shape = shape
        self._formulas: dict[tuple[Shape, ...], Formula] = {}

    def __call__(self, *args: Any) -> Any:
        arrays: list[Any] = []
        layouts = [flatten(arg, arrays) for arg in args]
        if len(args) != len(self._jacobians) or not all(is_array(kind) for kind, _ in layouts):
            raise InputError(
                f"{self.__name__} got ({', '.join(type(arg).__name__ for arg in args)}); it takes "
                f"{len(self._jacobians)} arrays or numbers, one for each of its Jacobians"
            )
        shapes = tuple(leaf.shape for leaf in leaves(layouts, parameters(self.__wrapped__, len(args)))[0])
        if shapes not in self._formulas:
            record = partial(step, self.__wrapped__, self._shape)
            self._formulas[shapes] = Formula(record, *shapes, name=self.__name__, pullback=self._pullback)
        return unflatten((ARRAY, ()), iter([self._formulas[shapes](*arrays)]))

    def __reduce__(self) -> Any:
        return Primitive, (self.__wrapped__, self._jacobians, self._shape)

    def _pullback(self, cotangent: Traced, y: Traced, *args: Traced) -> tuple[Any, ...]:
        parts = []
        for jacobian, x in zip(self._jacobians, args, strict=True):
            if jacobian is None:
                parts.append(np.zeros_like(x))
            else:
                J = step(jacobian, y.shape + x.shape, *args).reshape(y.size, x.size)
                parts.append((cotangent.reshape(-1) @ J).reshape(x.shape))
        return tuple(parts)


def primitive(
    function: Callable[..., Any], *jacobians: Callable[..., Any] | None, shape: int | Shape = ()
) -> Primitive:
    """Let any NumPy code, such as a table look-up, stand inside a traced function.

    `function` gets whole batches, with the same batch axes on every argument, and returns `(*batch, *shape)`. There
    is one of `jacobians` for each argument: it takes the same arguments and returns `(*batch, *shape, *argument)`,
    or is None if the result is flat in that argument.

    >>> def height(x: hv.Scalar):
    ...     return np.interp(x, [0, 1, 2], [0, 3, 4])
    >>> ground = hv.primitive(height, lambda x: np.where(x < 1, 3.0, 1.0))
    >>> hv.jacobian(lambda p: p[1] - ground(p[0]))([0.5, 2.0])
    array([-3.,  1.])
    """
    if not jacobians:
        raise InputError("primitive got no Jacobian; it needs a function, or None, for each argument")
    return Primitive(function, jacobians, batch_shape(shape))
