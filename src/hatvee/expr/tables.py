"""Reading a fixed table at a traced place, and interpolation, which is built on that."""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.errors import InputError
from hatvee.expr.functions import traces, where
from hatvee.expr.nodes import Node, as_node

_HASHED = 256  # of a table's numbers
_FEW_KNOTS = 32  # up to so many, a chain of `where` finds the interval faster than a search


class Table:
    """The `detail` of a step that reads fixed `values`. Its derivative is zero.

    The step's argument is an index into the first `axes` axes. If there are `knots`, it is one number instead, and the
    index is the count of knots at or below it. Tables with the same numbers are equal, so a function that is traced
    again finds its formula again.
    """

    def __init__(self, values: np.ndarray, axes: int = 1, knots: np.ndarray | None = None):
        self.values = values
        self.axes = axes
        self.knots = knots

    def read(self, places: Node) -> Node:
        rank = 1 if self.knots is None else 0
        return Node("step", (places,), (rank,), self.values.shape[self.axes :], self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash((self.values.shape, self.values.flat[:: self.values.size // _HASHED + 1].tobytes()))

    def _content(self) -> tuple[object, ...]:
        knots = None if self.knots is None else self.knots.tobytes()
        return self.values.shape, self.values.dtype, self.values.tobytes(), self.axes, knots


@traces(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Node:
    x, knots, values = as_node(x), as_node(xp), as_node(fp)
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise InputError(f"np.interp has xp and fp of shapes {knots.shape} and {values.shape}; both must be (n,)")
    if knots.size > _FEW_KNOTS and knots.op == values.op == "constant":
        inside = _by_search(x, knots.detail, values.detail)
    else:
        inside = _by_comparison(x, knots, values)
    result = where(x >= knots[-1], values[-1], inside)
    result = where(x < knots[0], values[0] if left is None else left, result)
    return result if right is None else where(x > knots[-1], right, result)


def _by_comparison(x: Node, knots: Node, values: Node) -> Node:
    if knots.size == 1:
        return values[0]
    ends = np.stack([knots[:-1], knots[1:], values[:-1], values[1:]], axis=1)
    interval = ends[0]
    for k in range(1, len(ends)):
        interval = where((x >= knots[k]).reshape(*x.shape, 1), ends[k], interval)
    return _on_line(x, interval)


def _by_search(x: Node, knots: np.ndarray, values: np.ndarray) -> Node:
    ends = np.column_stack([knots[:-1], knots[1:], values[:-1], values[1:]])
    return _on_line(x, Table(ends, knots=knots[1:-1]).read(x))


def _on_line(x: Node, interval: Node) -> Node:
    """The value at x of the line through the interval's two ends."""
    x0, x1, y0, y1 = (interval[..., k] for k in range(4))
    return y0 + (y1 - y0) / (x1 - x0) * (x - x0)
