"""Terms: a residual function bound to variables and data, as rows that one kernel evaluates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from hatvee import storage
from hatvee.calculus import Compiled
from hatvee.calculus.arguments import ARRAY, Layout, Leaf, Parameter, flatten, leaves, parameters, skeleton, unflatten
from hatvee.calculus.doubts import check_captured, check_matrices
from hatvee.errors import InputError
from hatvee.expr import Shape
from hatvee.solver.kernels import RecordedFunction, record_loss
from hatvee.solver.losses import Cauchy, GemanMcClure, Graduated, Huber
from hatvee.solver.noise import noise_root
from hatvee.solver.variables import Kind, Variable, common_shape, new_key, private_copy, spread
from hatvee.storage import version1

# An unannotated vector that is as long as the residual may be meant as one number for each row. It is doubtful
LONG = 256  # if it is longer than this,
LONG_UNDER_LOSS = 4  # or than this and the variables, where a loss would weigh all of it as a single row

KEPT = 64  # the latest forms of terms on `jit` functions, which are not recorded again

T = TypeVar("T")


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
    data: list[np.ndarray]  # the arguments that are no variables, the captured numbers, and the noise's root
    loss: RecordedFunction | None
    bounds: np.ndarray | None  # of a graduated loss


@dataclass(frozen=True)
class _Slot:
    """Stands for a variable among the arguments."""

    number: int


def _kept_for_jit(make: Callable[..., T]) -> Callable[..., T]:
    """Keep what is made of a `jit` function, as that keeps its trace. A plain one may change between its terms."""
    cached = lru_cache(maxsize=KEPT)(make)
    return lambda function, *args: (cached if isinstance(function, Compiled) else make)(function, *args)


_parameters = _kept_for_jit(parameters)
_unchanging_loss = lru_cache(maxsize=KEPT)(record_loss)


def bind(name: str, function: Callable[..., Any], args: Sequence[Any], loss: Any, **noise: Any) -> BoundTerm:
    """Split the arguments into variables and data, copy the data, and record the function."""
    variables: list[Variable] = []
    arrays: list[Any] = []
    layouts = [flatten(_set_aside(arg, variables), arrays) for arg in args]
    if not variables:
        raise InputError(f"the term {name!r} has no variable; pass one that `Problem.variable` returned")
    declared = _parameters(function, len(args))
    for arg, parameter in zip(args, declared, strict=True):
        _check_annotation(arg, parameter)
    unknowns = tuple([(variable.kind, variable.shape) for variable in variables])
    residual, found, batch = _examine(
        function, name, tuple(declared), tuple(layouts), unknowns, common_shape(variables), loss is not None
    )

    m = math.prod(residual.shape)
    root = noise_root(name, batch, m, **noise)
    data = [
        _rows(private_copy(array, name, of_element=leaf.kind is not ARRAY), batch, leaf.shape)
        for array, leaf in zip(arrays, found, strict=True)
    ]
    data += [residual.captured, _rows(root, batch, root.shape[-1:])]
    bounds = loss.bounds(batch, m) if isinstance(loss, Graduated) else None
    if isinstance(loss, type) or not (loss is None or bounds is not None or callable(loss)):
        raise InputError(f"the loss is {loss!r:.80}; it must be a function of the norm, such as hv.Huber(1.0)")
    record = _unchanging_loss if type(loss) in (Huber, Cauchy, GemanMcClure, Compiled) else record_loss
    recorded_loss = record(loss, name) if callable(loss) else None
    return BoundTerm(Term(name, batch, residual.shape), residual, variables, data, recorded_loss, bounds)


@_kept_for_jit
def _examine(
    function: Callable[..., Any],
    name: str,
    declared: tuple[Parameter, ...],
    layouts: tuple[Layout, ...],
    unknowns: tuple[tuple[Kind, Shape], ...],
    own: Shape,
    robust: bool,
) -> tuple[RecordedFunction, list[Leaf], Shape]:
    """All that follows from shapes alone: the recording, the data's leaves, and the batch, which includes `own`."""
    found, batch = leaves(layouts, declared, own)
    if own and len(batch) > len(own):
        raise InputError(
            f"the data of the term {name!r} has batch shape {batch}, but its variables have {own}; "
            "an argument that is a matrix needs its parameter annotated hv.Matrix"
        )
    kinds, shapes = tuple(kind for kind, _ in unknowns), tuple(leaf.shape for leaf in found)
    residual = _record(function, name, kinds, skeleton((tuple, layouts)), shapes)
    if not math.prod(residual.shape):
        raise InputError(f"{name} returned shape {residual.shape}; a residual cannot be empty")
    variables = [Leaf(kind.manifold, shape, (kind.manifold.param_size,)) for kind, shape in unknowns]
    _refuse_doubts(residual, variables, found, batch, robust)
    return residual, found, batch


@_kept_for_jit
def _record(
    function: Callable[..., Any], name: str, kinds: tuple[Kind, ...], layout: Layout, shapes: tuple[Shape, ...]
) -> RecordedFunction:
    examples = [np.zeros(kind.manifold.param_size) for kind in kinds]
    return RecordedFunction(
        name, partial(_call, function, kinds), [*examples, *unflatten(layout, map(np.zeros, shapes))]
    )


def _set_aside(arg: Any, variables: list[Variable]) -> Any:
    """The argument with a slot in place of each variable, which is added to `variables`."""
    if isinstance(arg, Variable):
        variables.append(arg)
        return _Slot(len(variables) - 1)
    if isinstance(arg, list) and any(isinstance(item, Variable) for item in arg):
        arg = tuple(arg)
    return _map(lambda item: _set_aside(item, variables), arg) if isinstance(arg, tuple) else arg


def _call(function: Callable[..., Any], kinds: tuple[Kind, ...], *args: Any) -> Any:
    """Call the function, given first the variables' `params` and then its arguments with their slots."""

    def fill(arg: Any) -> Any:
        if isinstance(arg, _Slot):
            return kinds[arg.number].shown(args[arg.number])
        return _map(fill, arg) if isinstance(arg, tuple) else arg

    return function(*map(fill, args[len(kinds) :]))


def _map(function: Callable[[Any], Any], items: Any) -> Any:
    return tuple(map(function, items)) if type(items) is tuple else type(items)(*map(function, items))


def _rows(array: np.ndarray, batch: Shape, shape: Shape) -> np.ndarray:
    """One item of this shape, or one for each row of the flattened batch."""
    if array.shape == shape:
        return array
    return spread(array, batch + shape).reshape(math.prod(batch), *shape)


def _check_annotation(arg: Any, parameter: Parameter) -> None:
    """A variable is what `Problem.variable` made it. An annotation that says otherwise must not go unheeded."""
    shape = arg.kind.plain if isinstance(arg, Variable) else None
    if shape and shape != (1,) and parameter.rank in (0, 2):
        mark, advice = ("Matrix", "flat, and reshape it") if parameter.rank else ("Scalar", "with scalar=True")
        raise InputError(
            f"the parameter {parameter.name!r} is annotated hv.{mark}, but the variable {arg.name!r} holds vectors "
            f"of shape {shape}; declare it {advice}"
        )


def _refuse_doubts(
    residual: RecordedFunction, variables: list[Leaf], data: list[Leaf], batch: Shape, robust: bool
) -> None:
    """Refuse a term whose rows are probably not the ones that the user means."""
    manifolds = [variable.kind for variable in variables]
    if residual.shape[1:] in [(M.dof,) for M in manifolds]:  # as from `x - Z` with a captured batch Z
        check_captured(residual.formula, batch, long=1)
    check_captured(residual.formula, batch)
    check_matrices(variables + data, lambda: residual.formula.graph)

    m = math.prod(residual.shape)
    if m > LONG or (robust and not batch and m > max(LONG_UNDER_LOSS, sum(M.param_size for M in manifolds))):
        names = [leaf.unannotated for leaf in data if leaf.batch + leaf.shape == (m,)]
        if name := next(filter(None, names), ""):
            raise InputError(
                f"the argument {name!r} has shape {(m,)}, as the residual has. If it is one number for each "
                f"row, annotate it `{name}: hv.Scalar`; if it is one vector, `{name}: hv.Vector`"
            )
