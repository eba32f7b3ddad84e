"""Formulas: functions recorded once for one element, then called on anything, of any batch shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from types import BuiltinFunctionType
from typing import Any, Self, TypeVar

import numpy as np

from hatvee.errors import InputError, first_index, place, shown
from hatvee.expr import Shape, Traced, broadcast, constant, number
from hatvee.expr.definition import Definition, Trace
from hatvee.expr.derivatives import pullback
from hatvee.expr.graph import Graph
from hatvee.expr.nodes import Node, as_node, elementwise, gather, symbol
from hatvee.expr.traced import ELEMENT
from hatvee.lazy import lazy
from hatvee.runtime import libraries
from hatvee.runtime.conversion import FLOAT32, FLOAT64, as_array, common_dtype
from hatvee.runtime.flattening import flat
from hatvee.runtime.libraries import registry
from hatvee.runtime.program import Program

T = TypeVar("T")

_serial_numbers = itertools.count()

# Operations that lose no digits when their arguments are rounded first
_STABLE = frozenset({"multiply", "rounded_multiply", "divide", "negative", "sqrt", "reshape", "broadcast", "take"})


class Formula:
    """A function of arrays with these `shapes`, which returns an array or a tuple of them. It is immutable.

    `call` takes NumPy arrays, tensors or traced values, with any batch axes in front. Once the formula is compiled,
    `call` is native code, which hands back to `dispatch` whatever it cannot take as it is.

    `rules(*args)` gives the conditions that input must meet besides giving finite numbers, each under its message.
    `make` is `holder._of(call(...))`, and native too. A `holder` is a class with one slot, which `_of` fills.
    `pullback`, `recorded`, `double` and `label` are those of its `Definition`.
    """

    name: str
    definition: Definition
    shapes: tuple[Shape, ...]
    rules: Callable[..., dict[str, Any]] | None
    holder: Any
    key: str  # names it in `registry.formulas`
    call: Callable[..., Any]
    make: Callable[..., Any]
    _compiled: set[np.dtype]
    _derived: dict[Hashable, Any]

    def __init__(
        self,
        function: Callable[..., Any] | Trace,
        *shapes: Shape,
        name: str = "",
        pullback: Callable[..., tuple[Any, ...]] | None = None,
        rules: Callable[..., dict[str, Any]] | None = None,
        holder: type | None = None,
        recorded: bool = False,
        double: bool = False,
        label: Hashable = None,
    ):
        name = name or getattr(function, "__name__", "a formula")
        self._set(name=name, shapes=shapes, rules=rules, holder=holder)
        self._set(definition=Definition(function, shapes, pullback, recorded, double, label))
        self._set(key=f"{name} {next(_serial_numbers)}", call=self.dispatch, make=self._make)
        self._set(_compiled=set(), _derived={})
        registry.formulas[self.key] = self

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Formula is immutable; give {name} to its constructor")

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """What the constructor was given. For a user's function that is its trace, whatever has changed since."""
        definition = self.definition
        state: dict[str, Any] = {"function": definition.function, "shapes": self.shapes, "name": self.name}
        state |= {"pullback": definition.pullback, "rules": self.rules, "holder": self.holder}
        return state | {"recorded": definition.recorded, "double": definition.double, "label": definition.label}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Formula.__init__(self, state.pop("function"), *state.pop("shapes"), **state)

    @property
    def graph(self) -> Graph:
        return self.definition.graph

    @lazy
    def program(self) -> Program:
        graph, packed = self.definition.trace
        if self.rules:
            holds = reduce(np.logical_and, self._conditions().values())
            graph = Graph(graph.inputs, [*graph.outputs, elementwise("where", holds.node, 0.0, 1.0)])
        return Program(flat(graph), checked=bool(self.rules), packed=packed)

    def derived(self, make: Callable[..., T], *args: Hashable) -> T:
        """`make(self, *args)`, made once and kept for as long as this formula lives."""
        key = (make, *args)
        if key not in self._derived:
            self._derived.setdefault(key, make(self, *args))  # of two threads, the first wins
        return self._derived[key]

    def transposed(self, wanted: tuple[bool, ...]) -> Formula:
        """The formula from the outputs' cotangents and the arguments to the cotangents of the `wanted` arguments."""
        return self.derived(_transposed, wanted)

    def batch(self, values: Sequence[Any]) -> Shape:
        """The arguments' common batch shape."""
        leads = []
        for value, shape in zip(values, self.shapes, strict=True):
            whole = tuple(getattr(value, "shape", ()))
            split = len(whole) - len(shape)
            if split < 0 or whole[split:] != shape:
                raise InputError(f"{self.name} got an array of shape {whole}; its shape must end in {shape}")
            leads.append(whole[:split])
        try:
            return broadcast(leads)
        except InputError as error:
            raise InputError(f"{self.name}: batch {error}") from None

    # Calling

    def dispatch(self, *args: Any) -> Any:
        """`call` in Python: record the call, hand it to a tensor's library, or run it on NumPy arrays."""
        library = libraries.find(args)  # which converts constants itself, in a way that it can trace
        values = [arg if library and type(arg) is np.ndarray else as_array(arg, self.name) for arg in args]
        if Traced in [type(value) for value in values]:
            results: Sequence[Any] = self._record(args, values)
        elif library := libraries.find(values):
            results = library.run(self, values)
        else:
            results = self.run(values)
        return results[0] if len(results) == 1 else tuple(results)

    def _make(self, *args: Any) -> Any:
        params = self.call(*args)
        if type(params) is Traced:
            params.frozen = ELEMENT
        return self.holder._of(params)

    def _record(self, args: Sequence[object], values: list[Any]) -> list[Traced]:
        self.batch(values)
        for k, value in enumerate(values):
            # Python's numbers take the precision of what they meet. For captured ones, `double` has decided.
            is_captured = self.definition.recorded and k == len(values) - 1
            if type(value) is np.ndarray and (is_captured or isinstance(args[k], list | tuple)):
                values[k] = constant(value)
        return [Traced(node) for node in self.definition.call([as_node(value) for value in values])]

    # Running on NumPy arrays

    def run(self, values: Sequence[Any], dtype: np.dtype | None = None) -> Sequence[Any]:
        """The outputs for NumPy arrays and Python floats, by default in the precision that NumPy would use."""
        if dtype is None:
            dtype = self.precision(values)
            if dtype is FLOAT32 and self.definition.recorded and self._needs_all_digits(values):
                results = self.run(values, FLOAT64)
                return [(np.frombuffer(y) if type(y) is bytes else y).astype(FLOAT32) for y in results]
        arrays = [np.asarray(value, dtype) for value in values]
        if dtype in self._compiled and (outputs := self.program.kernels[dtype].attempt(arrays)) is not None:
            return outputs
        self.batch(arrays)
        outputs = self.program.run(arrays, dtype)
        if dtype not in self._compiled and dtype in self.program.kernels:
            self._go_native(dtype)
        if outputs is None:
            raise self.fault(arrays)
        return outputs

    def precision(self, values: Sequence[Any]) -> np.dtype:
        if self.definition.double:
            return FLOAT64
        return common_dtype(values[:-1] if self.definition.recorded else values)

    def _needs_all_digits(self, values: Sequence[Any]) -> bool:
        """Whether a user's function works on Python floats alone, as in `t - t0`, before they meet float32."""
        floats = tuple([type(value) is float for value in values])
        return any(floats) and self.derived(_may_cancel, floats)

    def _go_native(self, dtype: np.dtype) -> None:
        """Let `call` and `make` reach the compiled code with no Python in between."""
        self._compiled.add(dtype)
        kernel = self.program.kernels[dtype]
        if dtype == FLOAT32 and self.definition.double:  # only tensors ask for that, and they come by `run`
            return
        self._set(call=kernel.bind(self.call))
        if self.holder and dtype == FLOAT64:
            self._set(make=kernel.bind(self._make, self.holder))
        registry.announce_compiled(self)

    def native_functions(self) -> list[tuple[Callable[..., Any], bool]]:
        """Those of `call` and `make` that are native code, and whether each makes an element.

        A user's function gives none: whoever is told of them keeps them for good, and those come and go.
        """
        if self.definition.recorded:
            return []
        functions = [(self.call, False), (self.make, True)]
        return [pair for pair in functions if isinstance(pair[0], BuiltinFunctionType)]

    # Rules

    def fault(self, arrays: list[np.ndarray]) -> InputError:
        """Name the first element that breaks a rule."""
        conditions = self._conditions()
        check = flat(Graph(self.graph.inputs, [as_node(list(conditions.values()))]))
        holds = (Program(check).run(arrays, arrays[0].dtype) or ())[0]
        *index, rule = first_index(holds == 0)
        values = [
            np.broadcast_to(array, holds.shape[:-1] + shape)[tuple(index)]
            for array, shape in zip(arrays, self.shapes, strict=True)
        ]
        given = " and ".join(map(shown, values))
        return InputError(f"{self.name} got {given}{place(index)}: {list(conditions)[rule]}")

    def _conditions(self) -> dict[str, Any]:
        """Every rule, on the graph's inputs."""
        assert self.rules is not None
        inputs = self.graph.inputs
        return {
            "every number must be finite": _all_finite(inputs),
            **self.rules(*map(number, inputs)),
            "the result is out of range": _all_finite(self.definition.call(inputs)),
        }


def _transposed(formula: Formula, wanted: tuple[bool, ...]) -> Formula:
    cotangents = [symbol(y.shape) for y in formula.graph.outputs]
    args = [symbol(shape) for shape in formula.shapes]
    every = np.arange(sum(c.size for c in cotangents))
    output = gather(formula.definition.call(args), every)
    parts = pullback(output, gather(cotangents, every), list(itertools.compress(args, wanted)))
    inputs = cotangents + args
    return Formula(Trace(Graph(inputs, parts), packed=()), *(x.shape for x in inputs), name=formula.name)


def _may_cancel(formula: Formula, floats: tuple[bool, ...]) -> bool:
    """Whether the inputs marked in `floats` go through an operation that is not stable before they meet an array."""
    graph = formula.program.graph
    from_floats = set(itertools.compress(graph.inputs, floats))
    from_arrays = set(graph.inputs[:-1]) - from_floats
    for node in graph.nodes:
        if not from_arrays.isdisjoint(node.args):
            from_arrays.add(node)
        elif not from_floats.isdisjoint(node.args):
            from_floats.add(node)
    return any(node.args and node.op not in _STABLE for node in from_floats)


def _all_finite(nodes: Sequence[Node]) -> Traced:
    """x - x is 0 for a finite x and NaN for any other, so one comparison serves all the numbers."""
    return number(sum(np.sum(x - x) for x in nodes)) == 0


def formula(*shapes: Shape, **options: Any) -> Callable[[Callable[..., Any]], Formula]:
    """Make the function below a `Formula`."""
    return lambda function: Formula(function, *shapes, **options)
