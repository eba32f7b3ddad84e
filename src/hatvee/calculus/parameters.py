"""A function's parameters, and the annotations that say how many of an array's axes make one element."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args

Scalar: TypeAlias = Annotated[Any, 0]
"""Marks a parameter whose array is all batch: one number for each element."""
Vector: TypeAlias = Annotated[Any, 1]
"""Marks a parameter whose array's last axis is a vector. That is the default, but an ambiguous case must say so."""
Matrix: TypeAlias = Annotated[Any, 2]
"""Marks a parameter whose array's last two axes are a matrix."""

MARKS = {"Scalar": Scalar, "Vector": Vector, "Matrix": Matrix}  # in the order of their ranks


class Parameter(NamedTuple):
    """A parameter's name, and its annotated number of axes, if any."""

    name: str
    rank: int | None


def parameters(function: Callable[..., Any], count: int) -> list[Parameter]:
    """The parameters that take the function's first `count` arguments."""
    found = getattr(function, "parameters", None)  # a wrapper may declare those of the function that it wraps
    if not isinstance(found, list):
        found = []
        with suppress(ValueError):  # a built-in function may have no signature
            for parameter in inspect.signature(function).parameters.values():
                repeats = count if parameter.kind is parameter.VAR_POSITIONAL else 1
                found += [Parameter(parameter.name, annotated_rank(parameter.annotation))] * repeats
    return found[:count] + [Parameter(f"argument {i}", None) for i in range(len(found), count)]


def annotated_rank(annotation: object) -> int | None:
    """The mark may be text, and may be part of a union such as `hv.Scalar | None`."""
    text = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(text, str):
        marks = [MARKS.get(word) for word in re.findall(r"\w+", text)]
    else:
        marks = [annotation, *get_args(annotation)]
    for rank, known in enumerate(MARKS.values()):
        if any(mark is known for mark in marks):
            return rank
    return None
