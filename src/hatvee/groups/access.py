"""What hatvee's other packages need of a group, beyond its public methods and its documented hooks.

These are functions so that they stay out of what users see on an element, and take no name from the parts of a Product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar

from hatvee.expr import Shape
from hatvee.groups.affine import Affine
from hatvee.groups.group import Factors, Group
from hatvee.groups.manifold import Array, M, Manifold
from hatvee.groups.rotation import Linear
from hatvee.runtime import Formula

A = TypeVar("A", bound=Affine)

raw_params: Callable[[Manifold], Array] = attrgetter("_data")
"""An element's `params` as it holds them, which is `bytes` for most single ones. A formula takes either."""

formulas_of: Callable[[Manifold | type[Manifold]], SimpleNamespace] = attrgetter("_run")
"""A manifold's operations as formulas on `params`, by the names that `_formulas` gives them."""


def formula_on(
    manifold: type[Manifold], name: str, function: Callable[..., Any], *kinds: type[Manifold] | Shape, **options: Any
) -> Formula:
    """A function of elements and arrays, as a formula on plain arrays. See `Manifold._formula`."""
    return manifold._formula(name, function, *kinds, **options)


def factors(manifold: type[Manifold]) -> Factors:
    """See `Group._tangent_factors`."""
    return manifold._tangent_factors() if issubclass(manifold, Group) else {}


def require_element(manifold: type[M], value: object, operation: str) -> M:
    """The value, if it is an element of this manifold."""
    return manifold._same(value, operation)


# Groups of affine maps


def linear_group(group: type[Affine]) -> Any:
    """The group of the linear part, such as SO3 for SE3."""
    return group._linear_group


def vector_count(group: type[Affine]) -> int:
    """The number of vectors beside the linear part: 1 for SE3, and 2 for SE23."""
    return group._vector_count


def affine_parts(element: Affine) -> tuple[Any, list[Array]]:
    """The linear part, and the vectors with the translation first."""
    return element._parts()


def affine_element(group: type[A], linear: Linear, vectors: Sequence[Array]) -> A:
    """The inverse of `affine_parts`. Nothing is checked or broadcast."""
    return group._build(linear, vectors)


def split_affine(group: type[Affine], numbers: Array) -> tuple[Array, list[Array]]:
    """A tangent vector or `params`, as the numbers of the linear part and those of each vector."""
    return group._split(numbers)
