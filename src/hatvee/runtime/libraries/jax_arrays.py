"""Formulas on JAX arrays: JAX's own operations, so its transformations and devices work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy
import numpy as np

from hatvee.expr.nodes import Node
from hatvee.runtime.libraries import registry
from hatvee.runtime.libraries.interface import Runnable
from hatvee.runtime.libraries.operations import Columns, evaluate

xp = jax.numpy

_SHORT = 16  # columns; joining by `where` takes the square of their number


def run(formula: Runnable, values: list[Any]) -> Sequence[Any]:
    arrays = alike(values)
    dtype = arrays[0].dtype
    if dtype.itemsize < 4:  # half precision is too coarse to work in
        return [result.astype(dtype) for result in run(formula, [xp.asarray(x, np.float32) for x in values])]
    results = _compiled(formula)(*arrays)
    if not formula.rules:
        return results
    if not isinstance(results[-1], jax.core.Tracer) and results[-1]:
        raise formula.fault([to_numpy(array) for array in arrays])
    return results[:-1]


def cast(value: Any, dtype: Any) -> Any:
    return value.astype(dtype)


def detach(value: Any) -> Any:
    return jax.lax.stop_gradient(value)


def to_numpy(value: Any) -> np.ndarray:
    return np.asarray(detach(value))


def full_precision(value: Any) -> Any:
    return jax.default_matmul_precision("highest")


def alike(values: Sequence[Any]) -> list[Any]:
    dtype = xp.result_type(float, *(value for value in values if isinstance(value, jax.Array)))
    return [xp.asarray(value, dtype) for value in values]


@lru_cache(maxsize=1024)
def _compiled(formula: Runnable) -> Callable[..., Sequence[Any]]:
    """The formula under `jax.jit`. If it has rules, its last result says whether any element broke one."""
    count = len(formula.graph.outputs)

    def forward(*arrays: Any) -> list[Any]:
        with full_precision(arrays[0]):
            return evaluate(formula.program, list(arrays), formula.batch(arrays), _Jax(xp, arrays[0].dtype))

    def backward(arrays: tuple[Any, ...], cotangents: list[Any]) -> tuple[Any, ...]:
        return tuple(run(formula.transposed((True,) * len(arrays)), [*cotangents[:count], *arrays]))

    stepped = jax.custom_vjp(forward)  # whole-array steps bring their own derivative
    stepped.defvjp(lambda *arrays: (stepped(*arrays), arrays), backward)

    def whole(*arrays: Any) -> list[Any]:
        if formula.program.steps:
            batch = formula.batch(arrays)
            results = stepped(*map(xp.broadcast_to, arrays, [batch + shape for shape in formula.shapes]))
        else:
            results = forward(*arrays)
        return results[:count] + [(fault != 0).any() for fault in results[count:]]

    return jax.jit(whole)


# XLA computes each column of a `stack` from scratch, sines included, but shares the work before a broadcast. So
# columns are joined by `where`, and the tangent rules are written so that reverse mode joins them that way too.


@jax.custom_jvp
def _join(columns: list[Any]) -> Any:
    joined = columns[0][..., None]
    place = np.arange(len(columns))
    for k, column in enumerate(columns[1:], 1):
        joined = xp.where(place == k, column[..., None], joined)
    return joined


@jax.custom_jvp
def _split(array: Any) -> list[Any]:
    return [array[..., k] for k in range(array.shape[-1])]


def _split_tangent(array: Any) -> list[Any]:
    place = np.arange(array.shape[-1])
    return [xp.where(place == k, array, 0).sum(-1) for k in place]


_join.defjvp(lambda values, tangents: (_join(*values), xp.stack(tangents[0], -1)))
_split.defjvp(lambda values, tangents: (_split(*values), _split_tangent(*tangents)))


class _Jax(Columns):
    def apply(self, node: Node, values: list[Any]) -> Any:
        """On a GPU, XLA tunes a kernel for each matrix product, for seconds. Written out, small ones fuse instead."""
        if node.op == "sum":
            return values[0].sum(node.detail)
        if node.op == "matmul" and values[0].shape[-1] <= _SHORT:
            return (values[0][..., None] * values[1][..., None, :, :]).sum(-2)
        return super().apply(node, values)

    def split(self, array: Any) -> Sequence[Any]:
        return _split(array) if array.shape[-1] <= _SHORT else super().split(array)

    def join(self, columns: list[Any]) -> Any:
        return _join(columns) if len(columns) <= _SHORT else super().join(columns)


def _register(container: Any) -> None:
    jax.tree_util.register_pytree_node(container, lambda x: ((x.params,), None), lambda _, data: container._of(*data))


registry.for_each_container(_register)
