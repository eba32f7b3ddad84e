"""Second opinions, in float64 NumPy, which take nothing from a group but its generators and its matrices.

The finite differences also use plus and minus, which the laws check against matrices.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import expm

from hatvee.groups import Group, Manifold, Side
from hatvee.groups.stacks import transposed
from hatvee.runtime.libraries import to_numpy

_STEP = 1e-3


def A(value: Any) -> np.ndarray:
    """Any result as a float64 NumPy array. An element of a group gives its matrix."""
    if isinstance(value, Manifold):
        value = value.as_matrix() if isinstance(value, Group) else value.params
    return np.asarray(to_numpy(value)).astype(np.float64)


def exact(value: Any) -> Any:
    """The same element or array in float64 NumPy."""
    return value.from_params(A(value.params)) if isinstance(value, Manifold) else A(value)


def matvec(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return (matrix @ vector[..., None])[..., 0]


def hat(G: type[Group], tau: Any) -> np.ndarray:
    """Σ τᵢ Gᵢ"""
    return np.tensordot(A(tau), G.generators(), 1)


def vee(G: type[Group], matrix: np.ndarray) -> np.ndarray:
    dual = np.linalg.pinv(G.generators().reshape(G.dof, -1))
    return np.tensordot(matrix, dual.reshape(G.matrix_size, G.matrix_size, G.dof), 2)


def Exp(G: type[Group], tau: Any) -> np.ndarray:
    return expm(hat(G, tau))


def Ad(G: type[Group], matrix: np.ndarray) -> np.ndarray:
    """Column i is (X Gᵢ X⁻¹)ᵛ."""
    X = matrix[..., None, :, :]
    return transposed(vee(G, X @ G.generators() @ np.linalg.inv(X)))


def ad(G: type[Group], tau: Any) -> np.ndarray:
    """Column i is (τ^ Gᵢ - Gᵢ τ^)ᵛ."""
    T = hat(G, tau)[..., None, :, :]
    return transposed(vee(G, T @ G.generators() - G.generators() @ T))


def Jr(G: type[Group], tau: Any) -> np.ndarray:
    """Σ (-ad τ)ᵏ/(k + 1)!, as a block of exp [[-ad τ, I], [0, 0]]. Summed term by term it would lose digits."""
    n = G.dof
    block = np.zeros((*tau.shape[:-1], 2 * n, 2 * n))
    block[..., :n, :n], block[..., :n, n:] = -ad(G, tau), np.eye(n)
    return expm(block)[..., :n, n:]


def slope(f: Callable[[float], Any], h: float = _STEP) -> np.ndarray:
    """f'(0), by a central difference of order four."""
    return (8 * (A(f(h)) - A(f(-h))) - (A(f(2 * h)) - A(f(-2 * h)))) / (12 * h)


def differences(
    f: Callable[[Any], Any], x: Any, output: Side = "right", input: Side = "right", h: float = _STEP
) -> np.ndarray:
    """d/dδ f(x ⊕ δ) ⊖ f(x), for elements or vectors x and f(x)."""
    x = exact(x)
    y = f(x)
    on_manifold = isinstance(x, Manifold)
    batch, dof = (x.shape, x.dof) if on_manifold else (x.shape[:-1], x.shape[-1])
    basis = np.eye(dof).reshape(dof, *[1] * len(batch), dof)

    def change(h: float) -> np.ndarray:
        moved = f(x.plus(h * basis, input) if on_manifold else x + h * basis)
        return moved.minus(y, output) if isinstance(y, Manifold) else moved - y

    return np.moveaxis(slope(change, h), 0, -1)
