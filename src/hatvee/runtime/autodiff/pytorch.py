"""`Autodiff` for PyTorch: the work is one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from hatvee.errors import InputError
from hatvee.runtime.autodiff.interface import Pullback, refuse_second_order


def private_copy(tensor: Any, name: str) -> Any:
    if not _has_numbers(tensor):
        raise InputError(
            f"{name} got a tensor whose numbers cannot be read, as under torch.func, in forward mode or on the meta "
            "device; a problem needs plain tensors, and gives gradients by backward() or torch.autograd.grad"
        )
    if tensor.is_complex():
        raise InputError(f"{name} got a tensor of {tensor.dtype}; it needs real numbers")
    is_half = tensor.is_floating_point() and tensor.dtype.itemsize < 4
    return tensor.float() if is_half else tensor.clone()


def _has_numbers(tensor: Any) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return not tensor.is_meta and unpack_dual(tensor).tangent is None


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def common(tensors: Sequence[Any]) -> Any:
    """Tensors in main memory may join those on one other device."""
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    devices = sorted({str(tensor.device) for tensor in tensors if not tensor.is_cpu}) or ["cpu"]
    if len(devices) > 1:
        raise InputError(f"the tensors are on {devices[0]} and on {devices[1]}; they must be on one device")
    return torch.empty(0, dtype=reduce(torch.promote_types, floats or {torch.float64}), device=devices[0])


def take(tensor: Any, rows: np.ndarray) -> Any:
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))


def attach(outputs: Sequence[Any], inputs: Sequence[Any], pullback: Pullback, like: Any) -> list[Any]:
    with torch.inference_mode(False), torch.enable_grad():  # a result may be read first for a log, and then kept
        return list(_Attached.apply([_copy(output, like) for output in outputs], pullback, *inputs))


def _copy(array: Any, like: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array.detach().to(like, copy=True)
    return torch.from_numpy(np.array(array)).to(like)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: list[Any], pullback: Pullback, *inputs: Any) -> tuple[Any, ...]:
        context.pullback = pullback
        context.inputs = inputs
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        with torch.no_grad():
            gradients = list(map(_copy, context.pullback(cotangents), context.inputs))
        if torch.is_grad_enabled():  # or they would pass for constants in a second derivative
            gradients = _Attached.apply(gradients, refuse_second_order, *context.inputs, *cotangents)
        return None, None, *gradients
