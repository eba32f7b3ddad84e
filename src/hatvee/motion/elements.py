"""Checks of the arguments that must be elements of a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from hatvee.errors import InputError
from hatvee.groups import Group

G = TypeVar("G", bound=Group)


def batch_of(X: G | Sequence[G], name: str) -> G:
    """Elements of a group, which may come as a list."""
    if isinstance(X, Sequence) and len(X):
        return cast(G, group_of(X[0], f"{name}[0]").stack(X))
    group_of(X, name)
    return cast(G, X)


def group_of(X: Any, name: str) -> type[Group]:
    if not isinstance(X, Group):
        raise InputError(
            f"{name} has the type {type(X).__name__}; it must be elements of a group, "
            "such as SE3.from_matrix(M) or hv.Rn(3).exp(vectors)"
        )
    return type(X)
