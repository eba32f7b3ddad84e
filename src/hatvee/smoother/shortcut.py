"""Adding one variable, or one more row like an earlier one, in a few microseconds.

Anything unusual is left to the general code in `solver`, which also raises every error.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hatvee.calculus import plans_of
from hatvee.calculus.arguments import flatten
from hatvee.calculus.recording import remember
from hatvee.errors import HatveeError
from hatvee.expr import Shape
from hatvee.groups import Manifold, Rn
from hatvee.groups.access import raw_params
from hatvee.runtime.conversion import FLOAT64
from hatvee.smoother.forms import TRIANGULAR, Form, full_root
from hatvee.smoother.handles import Handles
from hatvee.solver.noise import noise_root, root_formula
from hatvee.solver.terms import BoundTerm, Loss, loss_as_recorded
from hatvee.solver.variables import Kind, Variable, new_key

T = TypeVar("T")

_pack_number = struct.Struct("d").pack


class Plan(NamedTuple):
    """All that one row shares with the next, if the function and the kinds of its arguments are the same."""

    form: Form
    name: str
    shape: Shape  # of the residual
    captured: bytes
    loss_data: bytes


@dataclass(slots=True)
class Arguments:
    """Those of one call of `add`."""

    plans: dict[Hashable, Any]  # of its function, in its present state
    key: Hashable
    variables: list[int]
    arrays: list[Any]


def new_keys() -> Iterator[bytes]:
    """Keys for handles, which ask the system for random bytes only once."""
    return map(partial(struct.Struct("12sQ").pack, new_key()), itertools.count())


def filled(record: type[T], **fields: object) -> T:
    """An instance of a frozen dataclass, made in a third of the time that its constructor takes."""
    instance = object.__new__(record)
    instance.__dict__.update(fields)
    return instance


def single_value(value: object) -> tuple[Kind, bytes] | None:
    """The kind and the params of one element or vector. None for all else."""
    is_element = isinstance(value, Manifold)
    numbers = raw_params(value) if isinstance(value, Manifold) else value
    if type(numbers) is np.ndarray and numbers.ndim == 1 and numbers.dtype is FLOAT64:
        numbers = numbers.tobytes()
    elif not is_element:
        return None
    if type(numbers) is not bytes or not numbers or not is_plainly_finite(numbers):
        return None
    kind: Any = type(value) if is_element else len(numbers) // 8
    return _kind(kind), numbers


@cache
def _kind(manifold_or_length: Any) -> Kind:
    if isinstance(manifold_or_length, int):
        return Kind(Rn(manifold_or_length), (manifold_or_length,))
    return Kind(manifold_or_length, None)


def split(
    handles: Handles, function: Callable[..., Any], args: Sequence[Any], loss: Loss | None, name: str | None
) -> Arguments | None:
    """None if they are not those of one plain row."""
    variables = []
    arrays: list[Any] = []
    try:
        key: list[Hashable] = [Plan, name, None if loss is None else loss_as_recorded(loss, "") or loss]
        for arg in args:
            if type(arg) is not Variable:
                key.append(flatten(arg, arrays))
            elif arg.positions.ndim:
                return None
            else:
                variables.append(handles.record(arg))
                key.append(arg.kind)
        return Arguments(plans_of(function), tuple(key), variables, arrays)
    except (HatveeError, TypeError):
        return None


def learn(arguments: Arguments, bound: BoundTerm, form: Form) -> None:
    term = bound.term
    if not term.shape and form.height <= TRIANGULAR and len(arguments.variables) == len(bound.variables):
        loss_data = b"" if bound.loss is None else bound.loss.captured.tobytes()
        plan = Plan(form, term.name, term.residual_shape, bound.residual.captured.tobytes(), loss_data)
        remember(arguments.plans, arguments.key, plan)


def row_data(plan: Plan, arrays: list[Any], sigma: Any, covariance: Any, information: Any) -> bytes | None:
    """None unless all of it is plainly in order."""
    for k, array in enumerate(arrays):
        if type(array) is np.ndarray and array.dtype is FLOAT64:
            arrays[k] = array.tobytes()
        elif isinstance(array, float):
            arrays[k] = _pack_number(array)
        elif type(array) is not bytes:
            return None
    m = plan.form.height
    if information is None and covariance is None:
        root = _sigma_root(sigma, m)
    elif sigma is None and covariance is None:
        root = _matrix_root("information", information, m)
    elif sigma is None and information is None:
        root = _matrix_root("covariance", covariance, m)
    else:
        return None
    if root is None:
        return None
    data = b"".join([*arrays, plan.captured, root, plan.loss_data])
    return data if is_plainly_finite(data) else None


def is_plainly_finite(numbers: bytes) -> bool:
    """Whether all these doubles are below 2¹⁰⁰⁹, as the top byte of each shows."""
    tops = numbers[7::8]
    return 0x7F not in tops and 0xFF not in tops


def _sigma_root(sigma: Any, m: int) -> bytes | None:
    kind = type(sigma)
    if kind is np.ndarray and sigma.ndim == 1:
        return _root_of_numbers(tuple(sigma.tolist()), m)
    if kind is list or kind is tuple:
        return _root_of_numbers(tuple(sigma), m) if all(isinstance(x, float | int) for x in sigma) else None
    return _root_of_numbers(sigma, m) if sigma is None or isinstance(sigma, float | int) else None


@lru_cache(maxsize=256)
def _root_of_numbers(sigma: float | tuple[float, ...] | None, m: int) -> bytes | None:
    try:
        return full_root(noise_root("", (), m, sigma=sigma), m).tobytes()
    except HatveeError:
        return None


def _matrix_root(noise: str, matrix: Any, m: int) -> bytes | None:
    if type(matrix) is not np.ndarray or matrix.shape != (m, m) or matrix.dtype is not FLOAT64:
        return None
    root, sound = root_formula(noise, m).call(matrix)
    return root.tobytes() if sound else None
