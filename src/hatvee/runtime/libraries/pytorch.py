"""Formulas on PyTorch tensors.

A formula is one node for autograd, and its derivatives are formulas too. Tensors in main memory go through the
compiled kernels without a copy, and those on a CUDA card through one kernel there. All others, and those that
`torch.compile` traces, use PyTorch's own operations.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch

from hatvee.errors import HatveeError, InputError
from hatvee.expr.scalars import numpy_name
from hatvee.imports import after_import
from hatvee.runtime.libraries import cuda, registry
from hatvee.runtime.libraries.interface import Runnable, finite_only
from hatvee.runtime.libraries.operations import Columns, evaluate

xp = torch


def _private(path: str) -> Callable[..., Any]:
    """A part of PyTorch that has no public name, and so may be gone in another release."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        raise HatveeError(
            f"PyTorch {torch.__version__} lacks {path}, which hatvee needs for tensors; "
            "upgrade hatvee, or install PyTorch 2.11 to 2.13"
        ) from None


_has_storage = _private("torch._C._has_storage")
_is_zero_tensor = _private("torch.Tensor._is_zerotensor")
_count_dispatch_modes = _private("torch._C._len_torch_dispatch_stack")
_register_pytree = _private("torch.utils._pytree.register_pytree_node")
_AttributeKey = _private("torch.utils._pytree.GetAttrKey")


def run(formula: Runnable, values: list[Any]) -> Sequence[Any]:
    tensors = alike(values)
    dtype = tensors[0].dtype
    if dtype.itemsize < 4:  # half precision is too coarse to work in; like PyTorch's own exp, autocast keeps float32
        results = run(formula, [x.float() if isinstance(x, torch.Tensor) else x for x in values])
        return results if _autocasting(tensors[0]) else [result.to(dtype) for result in results]
    if torch.compiler.is_dynamo_compiling():
        from hatvee.runtime.libraries import dynamo

        return dynamo.run(formula.key, *tensors)
    batch = formula.batch(tensors)
    wholes = [batch + shape for shape in formula.shapes]
    return _Operation.apply(formula, *map(_expanded, tensors, wholes))


def _expanded(tensor: Any, shape: tuple[int, ...]) -> Any:
    """Lengths of unlike axes are not compared, or `torch.export` would refuse a batch of that length."""
    return tensor if tensor.ndim == len(shape) and tensor.shape == shape else tensor.expand(shape)


def cast(value: Any, dtype: Any) -> Any:
    return value.to(dtype)


def detach(value: Any) -> Any:
    return value.detach()


def to_numpy(value: Any) -> np.ndarray:
    return value.numpy(force=True)


def to_tensor(value: Any, device: str | None) -> Any:
    return value if isinstance(value, torch.Tensor) else torch.asarray(np.array(value), device=device)


def full_precision(value: Any) -> Any:
    return torch.autocast(value.device.type, enabled=False) if _autocasting(value) else nullcontext()


def alike(values: Sequence[Any]) -> list[Any]:
    """As in PyTorch, one number in main memory may join tensors anywhere."""
    given = [value for value in values if isinstance(value, torch.Tensor)]
    floats = [tensor.dtype for tensor in given if tensor.is_floating_point()]
    dtype = reduce(torch.promote_types, floats) if floats else torch.float64
    device, *others = [tensor.device for tensor in given if tensor.ndim or not tensor.is_cpu] or [given[0].device]
    for other in others:
        if other != device:
            raise InputError(f"the tensors are on {device} and on {other}; they must be on one device")
    return [x.to(device, dtype) if isinstance(x, torch.Tensor) else _constant(x, dtype, device) for x in values]


def _constant(value: Any, dtype: Any, device: Any) -> Any:
    if isinstance(value, (float, int)):  # which needs no copy, and so no wait for the device
        return torch.full((), value, dtype=dtype, device=device)
    return torch.asarray(np.array(value), dtype=dtype, device=device)


def _autocasting(tensor: Any) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def is_readable(tensors: Sequence[Any]) -> bool:
    """Whether the numbers lie in memory, and nothing is recording PyTorch's operations on them."""
    plain = (torch.Tensor, torch.nn.Parameter)
    stored = all(type(x) in plain and _has_storage(x) and not _is_zero_tensor(x) for x in tensors)
    return stored and not _count_dispatch_modes()


def _evaluate(formula: Runnable, tensors: Sequence[Any]) -> list[Any]:
    first = tensors[0]
    readable = is_readable(tensors)
    if readable and first.is_cpu:
        arrays = [to_numpy(tensor) for tensor in tensors]
        outputs = formula.run(arrays, arrays[0].dtype)
        return [torch.from_numpy(np.frombuffer(bytearray(y)) if type(y) is bytes else y) for y in outputs]

    program = formula.program
    count = len(formula.graph.outputs)
    batch = tuple(first.shape[: first.ndim - len(formula.shapes[0])])
    on_card = readable and first.is_cuda
    # A check waits for the card. That is worth it where bad input would give a wrong element, and not just NaN.
    checked = on_card and formula.rules not in (None, finite_only) and not torch.cuda.is_current_stream_capturing()
    if on_card and cuda.fits(program) and cuda.available(first.get_device()):
        results = cuda.run(program, tensors, batch, count + checked)
    else:
        with full_precision(first):
            results = evaluate(program, list(tensors), batch, _Tensors(first.dtype, first.device))
        results = [result.clone() for result in results[: count + checked]]
    if checked and results.pop().any():
        raise formula.fault([to_numpy(tensor) for tensor in tensors])
    return results


class _Operation(torch.autograd.Function):
    """A formula on tensors that all have the same batch shape."""

    @staticmethod
    def forward(formula: Runnable, *tensors: Any) -> tuple[Any, ...]:
        return tuple(_evaluate(formula, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.formula = inputs[0]
        context.save_for_backward(*inputs[1:])
        context.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        wanted = context.needs_input_grad
        parts = iter(run(context.formula.transposed(wanted[1:]), [*cotangents, *context.saved_tensors]))
        return tuple(next(parts) if want else None for want in wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        """The pullback is linear in its cotangents, so its own pullback in them pushes tangents forward."""
        formula = context.formula
        args = context.saved_tensors
        zeros = [np.zeros(y.shape) for y in formula.graph.outputs]
        forward = formula.transposed((True,) * len(args)).transposed((True,) * len(zeros) + (False,) * len(args))
        return tuple(run(forward, [*tangents, *zeros, *args]))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], formula: Runnable, *tensors: Any) -> tuple[Any, ...]:
        moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1:], strict=True)]
        results = tuple(run(formula, moved))
        return results, (0,) * len(results)


# PyTorch asks for this on every call, and working it out would take a fifth of a small one's time.
_Operation.forward.__signature__ = inspect.signature(_Operation.forward)  # type: ignore[attr-defined]


class _Tensors(Columns):
    def __init__(self, dtype: Any, device: Any):
        super().__init__(xp, dtype)
        self.device = device

    def constant(self, value: Any) -> Any:
        return _constant(value, self.dtype, self.device)

    def split(self, array: Any) -> Sequence[Any]:
        return array.unbind(-1)

    def elementwise(self, op: str) -> Any:
        return getattr(torch, {"power": "pow", "equal": "eq"}.get(op, numpy_name(op)))

    def whole(self, value: Any) -> Any:
        return value.long()

    def pick(self, value: Any, index: np.ndarray) -> Any:
        return value[..., _constant(index, torch.int64, self.device)]


def _register(container: Any) -> None:
    """`torch.export` needs the key, and `torch.export.save` the name."""
    key = _AttributeKey("params")
    _register_pytree(
        container,
        lambda x: ([x.params], None),
        lambda data, _: container._of(*data),
        flatten_with_keys_fn=lambda x: ([(key, x.params)], None),
        serialized_type_name=f"{container.__module__}.{container.__qualname__}",
    )


registry.for_each_container(_register)

# `torch.compile` must know our native functions before it first reads one, but its compiler takes seconds to import.
after_import("torch._dynamo", lambda: importlib.import_module("hatvee.runtime.libraries.dynamo"))
