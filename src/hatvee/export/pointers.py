"""The pointers that an exported function takes, and the words that say what each one holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hatvee.calculus.arguments import STATIC, Layout, is_array, is_tuple
from hatvee.export.names import identifier
from hatvee.expr import Shape
from hatvee.groups import SE2, SE3, SE23, SO2, SO3, Manifold, Sim3
from hatvee.groups.product import Composite


class _Order(NamedTuple):
    params: str
    tangent: str


_ORDERS: dict[type[Manifold], _Order] = {
    SO2: _Order("cos sin", "angle"),
    SO3: _Order("qx qy qz qw", "rotation (3)"),
    SE2: _Order("x y cos sin", "translation (2), angle"),
    SE3: _Order("x y z qx qy qz qw", "translation (3), rotation (3)"),
    SE23: _Order("x y z qx qy qz qw vx vy vz", "translation (3), rotation (3), velocity (3)"),
    Sim3: _Order("x y z qx qy qz qw scale", "translation (3), rotation (3), log of scale"),
}


class Pointer(NamedTuple):
    """One array of an argument or a result. For an element, `shape` is that of its `params`."""

    name: str
    manifold: type[Manifold] | None
    shape: Shape

    @property
    def tangent_shape(self) -> Shape:
        return (*self.shape[:-1], self.manifold.dof) if self.manifold else self.shape

    def contents(self) -> str:
        if self.manifold is None:
            return _array(self.shape)
        many = f"{_sizes(self.shape[:-1])} of " if self.shape[:-1] else ""
        return f"{many}{_title(self.manifold)}: {_order(self.manifold).params}"


def named_arrays(name: str, layout: Layout) -> Iterator[tuple[str, Any]]:
    """A name for each array in a layout, and its manifold or None. A tuple has several, and a fixed value has none."""
    kind, detail = layout
    if is_tuple(kind):
        for field, item in zip(getattr(kind, "_fields", range(len(detail))), detail, strict=True):
            yield from named_arrays(f"{name}_{field}", item)
    elif kind is not STATIC:
        yield name, None if is_array(kind) else kind


def jacobian_contents(value: Pointer, output: str, argument: Pointer, side: str) -> str:
    rows = math.prod(value.tangent_shape)
    columns = math.prod(argument.tangent_shape)
    return f"{rows} x {columns} by rows: d {_perturbed(value, output)} / d {_perturbed(argument, side)}"


def tangent_contents(manifold: type[Manifold]) -> str:
    return f"A tangent vector of {_title(manifold)} is: {_order(manifold).tangent}."


def _perturbed(pointer: Pointer, side: str) -> str:
    return f"{pointer.name} (on the {side})" if pointer.manifold else pointer.name


def _array(shape: Shape) -> str:
    if len(shape) > 1:
        return f"{_sizes(shape)} by rows"
    return "1 number" if math.prod(shape) == 1 else f"{shape[0]} numbers"


def _sizes(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _title(manifold: type[Manifold]) -> str:
    """A user may have chosen the name, so it keeps no character that could end a comment."""
    return "Product" if issubclass(manifold, Composite) else re.sub(r"[^A-Za-z0-9()]", "_", manifold.__name__)


def _order(manifold: type[Manifold]) -> _Order:
    if manifold in _ORDERS:
        return _ORDERS[manifold]
    if issubclass(manifold, Composite):
        parts = [(identifier(name), _order(group)) for name, group in manifold.groups.items()]
        params = ", ".join(f"{name} [{order.params}]" for name, order in parts)
        return _Order(params, ", ".join(f"{name} [{order.tangent}]" for name, order in parts))
    return _Order(f"its {manifold.param_size} params", _array((manifold.dof,)))
