"""Terms: a residual function bound to variables and data, as rows that one kernel evaluates."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from hatvee import storage
from hatvee.calculus import plans_of, record
from hatvee.calculus.arguments import ARRAY, Layout, Leaf, flatten, leaves
from hatvee.calculus.parameters import Parameter, parameters
from hatvee.calculus.recording import Recording, remember
from hatvee.calculus.shape_checks import check_captured
from hatvee.calculus.snapshots import Unchanging
from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.groups import Array, Manifold
from hatvee.solver.kernels import RecordedFunction, record_loss
from hatvee.solver.losses import Cauchy, GemanMcClure, Graduated, Huber
from hatvee.solver.noise import noise_root
from hatvee.solver.variables import Kind, Variable, common_shape, is_list_of_handles, new_key, private_copy, spread
from hatvee.storage import version1

# An unannotated vector that is as long as the residual may be meant as one number for each row. It is ambiguous
LONG = 256  # if it is longer than this,
LONG_UNDER_LOSS = 4  # or than this and the variables, where a loss would weigh all of it as a single row

Loss: TypeAlias = Callable[[Array], Array] | Graduated


@dataclass(frozen=True)
class Term:
    """What `Problem.add` returns: a handle on a batch of residuals, which are its rows.

    >>> problem = hv.Problem()
    >>> problem.add(np.subtract, problem.variable(np.zeros((5, 3))), [1.0, 2.0, 3.0])
    Term(name='subtract', shape=(5,), residual_shape=(3,))
    """

    name: str
    shape: Shape
    residual_shape: Shape
    key: bytes = field(default_factory=new_key, repr=False)

    @property
    def count(self) -> int:
        """The number of rows."""
        return math.prod(self.shape)

    def label(self, row: int) -> str:
        """A row of the flattened batch, as error messages name it."""
        index = tuple(int(i) for i in np.unravel_index(row, self.shape))
        return f"the term {self.name!r}, row {index if len(index) > 1 else row}"

    def __reduce__(self) -> storage.Record:
        return storage.record(
            "Term", 2, name=self.name, shape=self.shape, residual_shape=self.residual_shape, key=self.key
        )

    __setstate__ = version1.upgrade


storage.reader("Term", 2)(Term)


@dataclass(frozen=True, eq=False)
class BoundTerm:
    """All that a term stands for. Each array holds one item for all rows, or one for each."""

    term: Term
    residual: RecordedFunction
    variables: list[Variable]
    data: list[Array]  # the arguments that are no variables, what the function captured, and the noise's root
    loss: RecordedFunction | None
    bounds: np.ndarray | None  # of a graduated loss


@dataclass(frozen=True)
class _Slot(Unchanging):
    """Stands for a variable among the arguments."""

    number: int
    kind: Kind


class _Signature(NamedTuple):
    """All that follows from a term's function and the shapes of its arguments."""

    residual: RecordedFunction
    leaves: list[Leaf]  # of the data
    batch: Shape
    captured: list[Array]  # tensors, and last one array of all other numbers


def bind(
    name: str,
    function: Callable[..., Array],
    args: Sequence[object],
    loss: Loss | None,
    tensors: bool = False,
    **noise: ArrayLike | None,
) -> BoundTerm:
    """Split the arguments into variables and data, copy the data, and record the function.

    With `tensors`, those among the data stay tensors, which a store cannot take.
    """
    variables: list[Variable] = []
    arrays: list[Array] = []
    layouts = [flatten(_set_aside(arg, variables), arrays) for arg in args]
    if not variables:
        raise InputError(f"the term {name!r} has no variable; pass one that `Problem.variable` returned")

    plans = plans_of(function)
    robust = loss is not None
    key = (name, tuple(layouts), tuple([variable.shape for variable in variables]), robust)
    signature = plans.get(key)
    if signature is None:
        signature = _examine(function, name, args, layouts, variables, robust, kept=plans.setdefault((name,), {}))
        remember(plans, key, signature, signature.captured)
    residual = signature.residual
    batch = signature.batch
    m = math.prod(residual.shape)

    data = []
    for array, leaf in zip(arrays, signature.leaves, strict=True):
        own = private_copy(array, name, of_element=leaf.kind is not ARRAY, tensors=tensors)
        data.append(_per_row(own, batch, leaf.shape))
    for tensor in signature.captured[:-1]:
        data.append(private_copy(tensor, name, of_element=False, tensors=tensors))
    root = noise_root(name, batch, m, tensors, **noise)
    data += [residual.captured, _per_row(root, batch, root.shape[-1:])]

    bounds = loss.bounds(batch, m) if isinstance(loss, Graduated) else None
    return BoundTerm(Term(name, batch, residual.shape), residual, variables, data, loss_as_recorded(loss, name), bounds)


_unchanging_loss = lru_cache(maxsize=64)(record_loss)


def loss_as_recorded(loss: Loss | None, name: str) -> RecordedFunction | None:
    if loss is None or isinstance(loss, Graduated):
        return None
    if isinstance(loss, type) or not callable(loss):
        raise InputError(f"the loss is {loss!r:.80}; it must be a function of the norm, such as hv.Huber(1.0)")
    if type(loss) in (Huber, Cauchy, GemanMcClure):  # immutable, so they are found again by value, which is quickest
        return _unchanging_loss(loss, name)
    return record_loss(loss, name)


def _examine(
    function: Callable[..., Array],
    name: str,
    args: Sequence[object],
    layouts: list[Layout],
    variables: list[Variable],
    robust: bool,
    kept: dict[Hashable, Recording],
) -> _Signature:
    """Check the shapes, and record the function on the variables' `params` and then the data."""
    declared = parameters(function, len(args))
    for arg, parameter in zip(args, declared, strict=True):
        if isinstance(arg, Variable):
            _check_annotation(arg, parameter)
    own = common_shape(variables)
    found, batch = leaves(layouts, declared, own)
    if own and len(batch) > len(own):
        raise InputError(
            f"the data of the term {name!r} has batch shape {batch}, but its variables have {own}; "
            "an argument that is a matrix needs its parameter annotated hv.Matrix"
        )
    manifolds = [variable.kind.manifold for variable in variables]
    variable_layouts = [(M, (*variable.shape, M.param_size)) for M, variable in zip(manifolds, variables, strict=True)]
    declared = [Parameter(variable.name, None) for variable in variables] + declared
    filled = partial(_call, function, len(variables))
    recording = record(filled, variable_layouts + layouts, declared, name=name, kept=kept).recording
    residual = RecordedFunction.of(recording)
    if not math.prod(residual.shape):
        raise InputError(f"{name} returned shape {residual.shape}; a residual cannot be empty")
    if residual.shape[1:] in [(M.dof,) for M in manifolds]:  # as from `x - Z` with a captured batch Z
        check_captured(name, recording.captured_lengths, batch, long=1)
    _check_rows(math.prod(residual.shape), manifolds, found, batch, robust)
    return _Signature(residual, found, batch, recording.captured)


def _set_aside(arg: Any, variables: list[Variable]) -> Any:
    """The argument with a slot in place of each variable, which is added to `variables`."""
    if isinstance(arg, Variable):
        variables.append(arg)
        return _Slot(len(variables) - 1, arg.kind)
    if is_list_of_handles(arg):
        arg = tuple(arg)
    return _map_tuple(lambda item: _set_aside(item, variables), arg) if isinstance(arg, tuple) else arg


def _call(function: Callable[..., Array], count: int, *args: Any) -> Any:
    """Call the function, given first the `count` variables as elements and then its arguments with their slots."""

    def fill(arg: Any) -> Any:
        if isinstance(arg, _Slot):
            return arg.kind.shown(args[arg.number].params)
        return _map_tuple(fill, arg) if isinstance(arg, tuple) else arg

    return function(*map(fill, args[count:]))


def _map_tuple(function: Callable[[object], object], items: Any) -> tuple:
    """A named tuple keeps its class."""
    return tuple(map(function, items)) if type(items) is tuple else type(items)(*map(function, items))


def _per_row(array: Array, batch: Shape, shape: Shape) -> Array:
    """One item of this shape, or one for each row of the flattened batch."""
    if array.shape == shape:
        return array
    return spread(array, batch + shape).reshape(math.prod(batch), *shape)


def _check_annotation(variable: Variable, parameter: Parameter) -> None:
    """A variable is what `Problem.variable` made it. An annotation that says otherwise must not go unheeded."""
    shape = variable.kind.plain
    if shape and shape != (1,) and parameter.rank in (0, 2):
        mark = "Matrix" if parameter.rank else "Scalar"
        advice = "flat, and reshape it" if parameter.rank else "with scalar=True"
        raise InputError(
            f"the parameter {parameter.name!r} is annotated hv.{mark}, but the variable {variable.name!r} holds "
            f"vectors of shape {shape}; declare it {advice}"
        )


def _check_rows(m: int, manifolds: list[type[Manifold]], data: list[Leaf], batch: Shape, robust: bool) -> None:
    """Refuse a residual of m numbers that was probably meant as m rows."""
    long_under_loss = robust and not batch and m > max(LONG_UNDER_LOSS, sum(M.param_size for M in manifolds))
    if m <= LONG and not long_under_loss:
        return
    for leaf in data:
        name = leaf.unannotated
        if name and leaf.batch + leaf.shape == (m,):
            raise InputError(
                f"the argument {name!r} has shape {(m,)}, as the residual has. If it is one number for each "
                f"row, annotate it `{name}: hv.Scalar`; if it is one vector, `{name}: hv.Vector`"
            )
