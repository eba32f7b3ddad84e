"""`Autodiff` for JAX: the work is a `custom_vjp`, whose results are known before it is called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatvee.errors import InputError
from hatvee.runtime.autodiff.interface import Pullback, refuse_second_order


def private_copy(tensor: Any, name: str) -> Any:
    """JAX's arrays never change."""
    if _is_traced(jax.lax.stop_gradient(tensor)):
        raise InputError(
            f"{name} got a JAX array without numbers, as under jax.jit, vmap or scan. Build and solve a problem "
            "outside those: jax.grad works, what comes before and after may be jitted, and a batch is one problem"
        )
    if jnp.iscomplexobj(tensor):
        raise InputError(f"{name} got an array of {tensor.dtype}; it needs real numbers")
    is_half = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize < 4
    return tensor.astype(np.float32) if is_half else tensor


def needs_gradient(tensor: Any) -> bool:
    return _is_traced(tensor)


def common(tensors: Sequence[Any]) -> Any:
    return jnp.empty(0, jnp.result_type(float, *{tensor.dtype for tensor in tensors}))


def take(tensor: Any, rows: np.ndarray) -> Any:
    return jnp.take(tensor, rows, axis=0)


def attach(outputs: Sequence[Any], inputs: Sequence[Any], pullback: Pullback, like: Any) -> list[Any]:
    results = [jnp.asarray(np.array(output, like.dtype)) for output in outputs]
    kinds = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]

    def on_host(cotangents: Sequence[Any]) -> list[np.ndarray]:
        gradients = pullback([np.asarray(cotangent) for cotangent in cotangents])
        return [np.array(gradient, kind.dtype) for gradient, kind in zip(gradients, kinds, strict=True)]

    @jax.custom_jvp
    def backward(arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """It takes the inputs only so that a second derivative in them is refused, and does not come out as zero."""
        if any(map(_is_traced, cotangents)):  # as under jax.jacrev
            return jax.pure_callback(on_host, kinds, cotangents, vmap_method="sequential")
        return list(map(jnp.asarray, on_host(cotangents)))

    @jax.custom_vjp
    def attached(*arrays: Any) -> list[Any]:
        return results

    backward.defjvp(refuse_second_order)
    attached.defvjp(lambda *arrays: (attached(*arrays), arrays), lambda *both: tuple(backward(*both)))
    return attached(*inputs) if inputs else results


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)
