"""Direct products of named groups. Storage and tangent: the parts' own, end to end. Matrices: block diagonal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.groups.group import ROUNDING, Factors, Group
from hatvee.groups.manifold import Array, Rules, describe, made_by
from hatvee.groups.parts import element_at, vector_at
from hatvee.groups.rn import Translation

_SIZES = ("dof", "param_size", "matrix_size")  # each is the sum of the parts' own
_MAY_BE_HIDDEN = ("to", "detach", "device")  # members that a part may replace, since hatvee does not rely on them


class Composite(Group):
    """The base of every Product. Each part is an attribute: an element, or a plain array for a part in Rn.

    >>> State = hv.Product(rotation=SO3, bias=hv.Rn(3))
    >>> State.identity().bias, State.slices["bias"]
    (array([0., 0., 0.]), slice(3, 6, None))
    """

    __slots__ = ()

    groups: ClassVar[Mapping[str, type[Group]]]
    """Each part's group, by its name."""
    slices: ClassVar[Mapping[str, slice]]
    """Each part's place in a tangent vector or a covariance, by its name."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def from_parts(cls, **parts: Any) -> Self:
        """The elements with these parts, which broadcast. A part left out is the identity.

        >>> hv.Product(rotation=SO3, bias=hv.Rn(2)).from_parts(bias=[1, 2]).params
        array([0., 0., 0., 1., 1., 2.])
        """
        if unknown := parts.keys() - cls.groups.keys():
            raise InputError(f"{cls.__name__} has no part {min(unknown)!r}; its parts are {', '.join(cls.groups)}")
        for name, part in parts.items():
            if isinstance(part, Group) or not issubclass(cls.groups[name], Translation):
                parts[name] = cls._as_part(name, part, cls.groups[name])
        return cls._assemble(*map(parts.get, cls.groups))

    def _compose(self, other: Self) -> Self:
        return self._build(X @ Y for X, Y in zip(self._parts(), other._parts(), strict=True))

    def _between(self, other: Self) -> Self:
        return self._build(X.between(Y) for X, Y in zip(self._parts(), other._parts(), strict=True))

    def _inverse(self) -> Self:
        return self._build(X.inverse() for X in self._parts())

    @classmethod
    def _exp(cls, tau: Array) -> Self:
        return cls._build(G.exp(part) for G, part in cls._tangents(tau))

    def _log(self) -> Array:
        return np.hstack([X.log() for X in self._parts()])

    @classmethod
    def _exp_near_zero(cls, tau: Array) -> Self:
        return cls._build(G._exp_near_zero(part) for G, part in cls._tangents(tau))

    def _log_near_identity(self) -> Array:
        return np.hstack([X._log_near_identity() for X in self._parts()])

    @classmethod
    def _hat(cls, tau: Array) -> Array:
        return _diagonal([G.hat(part) for G, part in cls._tangents(tau)])

    @classmethod
    def _vee(cls, matrix: Array) -> Array:
        return np.hstack([G.vee(block) for G, block in cls._blocks(matrix)])

    def _matrix(self) -> Array:
        return _diagonal([X.as_matrix() for X in self._parts()])

    @classmethod
    def _from_matrix(cls, matrix: Array) -> Self:
        return cls._build(G.from_matrix(block) for G, block in cls._blocks(matrix))

    @classmethod
    def _project(cls, matrix: Array) -> Self:
        return cls._build(G.from_matrix(block, project=True) for G, block in cls._blocks(matrix))

    def _adjoint(self) -> Array:
        return _diagonal([X.adjoint() for X in self._parts()])

    @classmethod
    def _ad(cls, tau: Array) -> Array:
        return _diagonal([G.ad(part) for G, part in cls._tangents(tau)])

    @classmethod
    def _jl(cls, tau: Array) -> Array:
        return _diagonal([G.jl(part) for G, part in cls._tangents(tau)])

    @classmethod
    def _jl_inv(cls, tau: Array) -> Array:
        return _diagonal([G.jl_inv(part) for G, part in cls._tangents(tau)])

    @classmethod
    def _identity(cls) -> np.ndarray:
        return np.hstack([G._identity() for G in cls.groups.values()])

    @classmethod
    def _random(cls, shape: Shape, rng: np.random.Generator) -> Self:
        return cls._build(G._random(shape, rng) for G in cls.groups.values())

    @classmethod
    def _from_params(cls, params: Array) -> Self:
        return cls._build(X.from_params(X.params) for X in cls._of(params)._parts())

    @classmethod
    def _params_rules(cls, params: Array) -> Rules:
        return cls._named(X._params_rules(X.params) for X in cls._of(params)._parts())

    @classmethod
    def _matrix_rules(cls, matrix: Array) -> Rules:
        blocks = cls._blocks(matrix)
        outside = matrix - _diagonal([block for _, block in blocks])
        rules = cls._named(G._matrix_rules(block) for G, block in blocks)
        return rules | {"it must be block diagonal": np.all(abs(outside) <= ROUNDING)}

    @classmethod
    def _named(cls, rules: Iterable[Rules]) -> Rules:
        return {f"in {name}, {rule}": part[rule] for name, part in zip(cls.groups, rules, strict=True) for rule in part}

    # Layout

    @classmethod
    def _part_shapes(cls) -> list[Shape]:
        return [(G.param_size,) for G in cls.groups.values()]

    @classmethod
    def _tangent_factors(cls) -> Factors:
        factors: Factors = {}
        for (G, place), tangent in zip(_places(cls.groups, "param_size"), cls.slices.values(), strict=True):
            for (H, start), first in G._tangent_factors().items():
                factors[H, place.start + start] = tangent.start + first
        return factors

    @classmethod
    def _build(cls, parts: Iterable[Group]) -> Self:
        return cls._of(np.concatenate([X.params for X in parts], axis=-1))

    def _parts(self) -> list[Group]:
        return [G._of(self.params[..., place]) for G, place in _places(self.groups, "param_size")]

    @classmethod
    def _tangents(cls, tau: Array) -> list[tuple[type[Group], Array]]:
        return [(G, tau[place]) for G, place in _places(cls.groups, "dof")]

    @classmethod
    def _blocks(cls, matrix: Array) -> list[tuple[type[Group], Array]]:
        return [(G, matrix[place, place]) for G, place in _places(cls.groups, "matrix_size")]


def Product(**groups: type[Group]) -> type[Composite]:
    """The direct product of named groups, in the order given.

    >>> State = hv.Product(pose=SE3, velocity=hv.Rn(3))
    >>> State.dof, State.random(5).pose.shape
    (9, (5,))
    """
    if not groups:
        raise InputError("Product got no parts; it needs at least one, as in Product(rotation=SO3, bias=Rn(3))")
    for name, group in groups.items():
        if not (isinstance(group, type) and issubclass(group, Group) and hasattr(group, "dof")):
            raise InputError(f"the part {name!r} is {group!r}; it must be a group, such as SO3 or Rn(3)")
        is_member = hasattr(Composite, name) and name not in _MAY_BE_HIDDEN
        if name.startswith("_") or is_member or name in (*_SIZES, "slices", "groups"):
            raise InputError(f"a part cannot be called {name!r}, which every group uses; choose another name")

    description = ("Product", *((name, describe(group)) for name, group in groups.items()))
    listed = ", ".join(f"{name}={group!r}" for name, group in groups.items())
    return made_by(description, Composite, f"Product({listed})", _members(groups))


def _members(groups: dict[str, type[Group]]) -> dict[str, Any]:
    """The attributes of the product's class."""
    slices = {name: place for name, (_, place) in zip(groups, _places(groups, "dof"), strict=True)}
    members: dict[str, Any] = {"groups": MappingProxyType(groups), "slices": MappingProxyType(slices)}
    for size in _SIZES:
        members[size] = sum(getattr(G, size) for G in groups.values())
    for name, (G, place) in zip(groups, _places(groups, "param_size"), strict=True):
        members[name] = _attribute(G, place)
    return members


def _attribute(group: type[Group], place: slice) -> Any:
    return vector_at(place.start, group.dof) if issubclass(group, Translation) else element_at(place.start, group)


def _places(groups: Mapping[str, type[Group]], size: str) -> list[tuple[type[Group], slice]]:
    """Each part's group, and its slice when the parts lie end to end, each as long as its attribute `size`."""
    ends = accumulate((getattr(G, size) for G in groups.values()), initial=0)
    return [(G, slice(*span)) for G, span in zip(groups.values(), pairwise(ends), strict=True)]


def _diagonal(blocks: list[Array]) -> Array:
    return np.block(
        [[A if i == j else np.zeros((len(A), len(B))) for j, B in enumerate(blocks)] for i, A in enumerate(blocks)]
    )
