"""The back end that runs a flat graph on whole arrays, for what is too large to unroll."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from hatvee.errors import InputError, every
from hatvee.expr import broadcast
from hatvee.expr.nodes import Node
from hatvee.expr.scalars import numpy_name
from hatvee.expr.tables import Table


class Arrays:
    """The graph's operations in an array library that follows NumPy. Call `graph.walk(values, arrays.apply)`."""

    def __init__(self, xp: ModuleType, dtype: Any):
        self.xp = xp
        self.dtype = dtype
        self._operations: dict[Node, Callable[..., Any]] = {}

    def apply(self, node: Node, values: list[Any]) -> Any:
        if node not in self._operations:
            self._operations[node] = self._operation(node)
        return self._operations[node](*values)

    def constant(self, value: Any) -> Any:
        return self.xp.asarray(value, dtype=self.dtype)

    def elementwise(self, op: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self.xp, numpy_name(op))
        return function

    def pick(self, value: Any, index: np.ndarray) -> Any:
        return value.take(index, axis=-1)

    def whole(self, value: Any) -> Any:
        """Numbers as indices."""
        return value.astype(int)

    def _operation(self, node: Node) -> Callable[..., Any]:
        op = node.op
        detail = node.detail
        if op == "constant":
            constant = self.constant(detail)
            return lambda: constant
        if op == "take":
            return self._take(detail)
        if isinstance(detail, Table):
            return partial(self._read, detail)
        if op == "step":
            return partial(self._step, node)
        if op == "matmul":
            return _stack_times_matrix if self.xp is np else operator.matmul
        if op == "sum" and len(detail) == 1 and detail[0] < -1:
            return self._sum_by_product(node.args[0].shape[detail[0] :])
        if op == "sum":
            return lambda x: x.sum(detail)
        if op == "reshape":
            return lambda x: x.reshape(_lead(x, node.ranks[0]) + node.tail)
        if op == "broadcast":
            return lambda x: self.xp.broadcast_to(x, _lead(x, len(node.tail)) + node.tail)
        if op == "transpose" and detail == (*range(-len(detail), -2), -1, -2):
            return lambda x: x.swapaxes(-1, -2)
        if op == "transpose":
            return lambda x: self.xp.moveaxis(x, detail, tuple(range(-len(detail), 0)))
        return self.elementwise(op)

    def _sum_by_product(self, shape: tuple[int, ...]) -> Callable[..., Any]:
        """The sum over the first of these last axes. It is several times faster as a product."""
        ones = self.constant(np.ones(shape[0]))
        if len(shape) == 2:
            return partial(operator.matmul, ones)
        rows = (shape[0], math.prod(shape[1:]))
        return lambda x: (ones @ x.reshape(_lead(x, len(shape)) + rows)).reshape(_lead(x, len(shape)) + shape[1:])

    def _take(self, index: np.ndarray) -> Callable[..., Any]:
        flat = index.ravel()
        run = slice(flat.item(0), flat.item(-1) + 1) if index.size else None
        is_run = every(flat[1:] - flat[:-1] == 1)

        def take(*parts: Any) -> Any:
            x = parts[0] if len(parts) == 1 else self.xp.concatenate(self._spread(parts, [1] * len(parts)), -1)
            return x[..., run].reshape(_lead(x, 1) + index.shape) if run and is_run else self.pick(x, index)

        return take

    def _read(self, table: Table, places: Any) -> Any:
        values = table.values if self.xp is np else self.constant(table.values)  # NumPy converts only what it reads
        if table.knots is None:
            index = tuple(self.whole(places[..., axis]) for axis in range(table.axes))
        else:
            counts = self.xp.searchsorted(self.constant(table.knots), places.ravel(), side="right")
            index = (counts.reshape(places.shape),)
        return self.xp.asarray(values[index], dtype=self.dtype)

    def _step(self, node: Node, *args: Any) -> Any:
        values = self._spread(args, node.ranks)
        shape = _lead(values[0], node.ranks[0]) + node.tail
        result = self.xp.asarray(node.detail(*values), dtype=self.dtype)
        if tuple(result.shape) != shape:
            name = getattr(node.detail, "__name__", "a primitive")
            raise InputError(f"{name} returned shape {tuple(result.shape)}; for these arguments it must be {shape}")
        return result

    def _spread(self, values: Sequence[Any], ranks: Sequence[int]) -> list[Any]:
        """Broadcast the axes before each value's last `rank`."""
        leads = list(map(_lead, values, ranks))
        common = broadcast(leads)
        return [
            value if lead == common else self.xp.broadcast_to(value, common + tuple(value.shape[len(lead) :]))
            for value, lead in zip(values, leads, strict=True)
        ]


class Columns(Arrays):
    """NumPy's operations on a long batch of small elements, which lies along the fastest axis in memory.

    They keep that layout, so NumPy's inner loops run over the batch, and not over the few numbers of one element.
    """

    def pick(self, value: np.ndarray, index: np.ndarray) -> np.ndarray:
        return value[..., index]

    def _operation(self, node: Node) -> Callable[..., Any]:
        if node.op == "matmul":
            return partial(np.einsum, "...ij,...jk->...ik")
        return super()._operation(node)


def _stack_times_matrix(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b. NumPy would multiply each matrix of a stack apart, even by one and the same b."""
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous and a.size:
        return (a.reshape(-1, len(b)) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


def _lead(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(value.shape[: value.ndim - rank])


def work(node: Node) -> int:
    """About how many operations on numbers a node takes for one element."""
    if node.op in ("constant", "reshape", "broadcast", "transpose", "take"):
        return node.size // 8
    if node.op == "matmul":
        return 2 * node.size * node.args[0].shape[-1]
    return math.prod(node.args[0].shape) if node.op == "sum" else node.size
