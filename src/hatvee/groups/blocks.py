"""The elementary blocks of right Jacobians, which spare a derivative the way through `params`.

Each function is named after an operation. It takes the operation's result and its arguments, and then a small change
of each argument, and gives the change of the result. An element changes as X ⊕ dX, and a vector as p + dp.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from hatvee.expr import Shape
from hatvee.groups.group import Block, Group
from hatvee.groups.manifold import Array
from hatvee.runtime import Formula


def compose(Z: Group, X: Group, Y: Group, dX: Array, dY: Array) -> Array:
    """Z = X Y: Ad_Y⁻¹ in X, and I in Y."""
    return Y.inverse().adjoint() @ dX + dY


def between(Z: Group, X: Group, Y: Group, dX: Array, dY: Array) -> Array:
    """Z = X⁻¹ Y: -Ad_Z⁻¹ in X, and I in Y."""
    return dY - Z.inverse().adjoint() @ dX


def inverse(Z: Group, X: Group, dX: Array) -> Array:
    """Z = X⁻¹: -Ad_X."""
    return -(X.adjoint() @ dX)


def exp(Z: Group, tau: Array, dtau: Array) -> Array:
    """Z = Exp τ: Jr(τ)."""
    return Z.jr(tau) @ dtau


def log(tau: Array, X: Group, dX: Array) -> Array:
    """τ = Log X: Jr(τ)⁻¹."""
    return X._log_jacobian() @ dX


def apply(q: Array, X: Group, p: Array, dX: Array, dp: Array) -> Array:
    """q = X p: with the point padded as `apply` pads it, dq = X (dX^ p + dp)."""
    n = X.point_size
    padded = np.hstack([p, np.eye(X.matrix_size)[-1, n:]])
    return X.as_matrix()[:n, :n] @ (X.hat(dX)[:n] @ padded + dp)


def kinds(block: Block) -> tuple[type[Group] | Shape, ...]:
    """What the operation gives, and then what it takes: the group for an element, or a vector's shape."""
    G = block.group
    tangent = (G.dof,)
    point = (G.point_size,)
    table: dict[str, tuple[type[Group] | Shape, ...]] = {
        "compose": (G, G, G),
        "between": (G, G, G),
        "inverse": (G, G),
        "exp": (G, tangent),
        "log": (tangent, G),
        "apply": (point, G, point),
    }
    return table[block.operation]


@cache
def linearized(block: Block) -> Formula:
    """The block's function above, as a formula."""
    function = {f.__name__: f for f in (compose, between, inverse, exp, log, apply)}[block.operation]
    result, *arguments = kinds(block)
    changes = [kind if isinstance(kind, tuple) else (kind.dof,) for kind in arguments]
    return block.group._formula(block.operation, function, result, *arguments, *changes)
