"""Formulas: functions recorded once for one element, then called on anything, of any batch shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from hatvee.errors import InputError, first_index, place, shown
from hatvee.expr.derivatives import pullback
from hatvee.expr.graph import Graph
from hatvee.expr.traced import Shape, Traced, broadcast, elementwise, gather, number
from hatvee.lazy import lazy
from hatvee.runtime import libraries
from hatvee.runtime.conversion import FLOAT64, as_array, common_dtype
from hatvee.runtime.program import Program

_numbers = itertools.count()


class Formula:
    """A function of arrays with these `shapes`, which returns an array or a tuple of them.

    `call` takes NumPy arrays, tensors or traced values, with any batch axes in front. Once the formula is compiled,
    `call` is native code, which hands back to `_dispatch` whatever it cannot take as it is.

    `pullback(cotangent, output, *args)` replaces the automatic derivative, and returns a cotangent for each argument.
    `rules(*args)` gives the conditions that input must meet besides giving finite numbers, each under its message.
    The outputs whose numbers are in `packed` come back as `bytes` for one element, which is quicker to make.
    `make` is `holder._of(call(...))`, and native too. A `holder` is a class with one slot, which `_of` fills.
    """

    living: ClassVar[WeakValueDictionary[str, Formula]] = WeakValueDictionary()  # by their `key`
    _hidden: ClassVar[bool] = False

    recorded = False  # whether this is a user's function, whose last argument holds the numbers that it captured
    captured_lengths: frozenset[int] = frozenset()  # of that function's results, which only a captured array explains

    def __init__(
        self,
        function: Callable[..., Any],
        *shapes: Shape,
        name: str = "",
        pullback: Callable[..., tuple[Any, ...]] | None = None,
        rules: Callable[..., dict[str, Any]] | None = None,
        packed: Sequence[int] = (),
        holder: Any = None,
    ):
        self.function, self.shapes, self.name = function, shapes, name or function.__name__
        self.pullback, self.rules, self.packed, self.holder = pullback, rules, packed, holder
        self._start()

    def _start(self) -> None:
        self.call: Callable[..., Any] = self._dispatch
        self.make: Callable[..., Any] = self._make
        self._native: Callable[..., Any] = self._dispatch
        self._bound: set[np.dtype] = set()
        self._transposed: dict[tuple[bool, ...], Formula] = {}
        self.key = f"{self.name} {next(_numbers)}"
        self.living[self.key] = self

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    def __getstate__(self) -> dict[str, Any]:
        """Only the definition travels, as it does with a group that a notebook defines."""
        names = "function", "shapes", "name", "pullback", "rules", "packed", "holder"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    @lazy
    def graph(self) -> Graph:
        return Graph.of(self.function, self.shapes)

    @lazy
    def pullback_graph(self) -> Graph:
        assert self.pullback is not None
        result = self.graph.outputs[0].shape
        return Graph.of(self.pullback, (result, result, *self.shapes))

    @lazy
    def program(self) -> Program:
        graph = self.graph
        if self.rules:
            holds = reduce(np.logical_and, self._conditions(*graph.inputs).values())
            graph = Graph(graph.inputs, [*graph.outputs, elementwise("where", holds, 0.0, 1.0)])
        return Program(graph.flat(), bool(self.rules), self.packed)

    def transposed(self, wanted: tuple[bool, ...]) -> Formula:
        """The formula from the outputs' cotangents and the arguments to the cotangents of the `wanted` arguments."""
        results = [y.shape for y in self.graph.outputs]

        def pulled(*values: Traced) -> tuple[Traced, ...]:
            cotangents, args = values[: len(results)], values[len(results) :]
            every = np.arange(sum(c.size for c in cotangents))
            output, cotangent = gather(self._record(args), every), gather(cotangents, every)
            return tuple(pullback(output, cotangent, list(itertools.compress(args, wanted))))

        if wanted not in self._transposed:
            self._transposed[wanted] = Formula(pulled, *results, *self.shapes, name=self.name)
        return self._transposed[wanted]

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

    def run(self, values: Sequence[Any]) -> Sequence[Any]:
        """The outputs for NumPy arrays and Python floats."""
        dtype = common_dtype(values[: len(values) - self.recorded])
        arrays = [np.asarray(value, dtype) for value in values]
        if dtype in self._bound and (results := self.program.kernels[dtype].attempt(arrays)) is not None:
            return results
        self.batch(arrays)
        results = self.program.run(arrays, dtype)
        if dtype not in self._bound and dtype in self.program.kernels:
            self._bind(dtype)
        if results is None:
            raise self.fault(arrays)
        return results

    def _bind(self, dtype: np.dtype) -> None:
        kernel = self.program.kernels[dtype]
        self._bound.add(dtype)
        self._native = kernel.bind(self._native)
        self.call = self._choose if self._hidden else self._native
        if self.holder and dtype == FLOAT64 and not self._hidden:
            self.make = kernel.bind(self._make, self.holder)

    def fault(self, arrays: list[np.ndarray]) -> InputError:
        """Name the first element that breaks a rule."""
        conditions = self._conditions(*self.graph.inputs)
        check = Graph(self.graph.inputs, [number(list(conditions.values()))]).flat()
        holds = (Program(check).run(arrays, arrays[0].dtype) or ())[0]
        *index, rule = first_index(holds == 0)
        values = [
            np.broadcast_to(array, holds.shape[:-1] + shape)[tuple(index)]
            for array, shape in zip(arrays, self.shapes, strict=True)
        ]
        given = " and ".join(map(shown, values))
        return InputError(f"{self.name} got {given}{place(index)}: {list(conditions)[rule]}")

    @classmethod
    def hide_native_code(cls) -> None:
        """From now on, reach native code through Python, because `torch.compile` cannot read past it."""
        Formula._hidden = True
        for formula in list(cls.living.values()):
            formula.call, formula.make = formula._choose, formula._make

    def _make(self, *args: Any) -> Any:
        return self.holder._of(self.call(*args))

    def _choose(self, *args: Any) -> Any:
        return self._dispatch(*args) if libraries.find(args) else self._native(*args)

    def _dispatch(self, *args: Any) -> Any:
        library = libraries.find(args)  # which converts constants itself, in a way that it can trace
        values = [arg if library and isinstance(arg, np.ndarray) else as_array(arg, self.name) for arg in args]
        if Traced in [type(value) for value in values]:
            results = self._record(values)
        elif library := libraries.find(values):
            results = library.run(self, values)
        else:
            results = self.run(values)
        return results[0] if len(results) == 1 else tuple(results)

    def _record(self, values: Sequence[Any]) -> Sequence[Any]:
        self.batch(values)
        args, ranks = tuple(map(number, values)), tuple(map(len, self.shapes))
        return [Traced("call", args, ranks, y.shape, (self, k)) for k, y in enumerate(self.graph.outputs)]

    def _conditions(self, *args: Traced) -> dict[str, Any]:
        assert self.rules is not None
        given, made = (sum((x - x).sum() for x in xs) == 0 for xs in (args, self._record(args)))  # else it is NaN
        return {"every number must be finite": given, **self.rules(*args), "the result is out of range": made}


def finite_only(*args: Any) -> dict[str, Any]:
    """The `rules` of a formula that asks nothing of its input but finite numbers."""
    return {}


def formula(*shapes: Shape, **options: Any) -> Callable[[Callable[..., Any]], Formula]:
    """Make the function below a `Formula`."""
    return lambda function: Formula(function, *shapes, **options)


def step(function: Callable[..., Any], shape: Shape, *args: Any) -> Traced:
    """Record whole-array work with a result of this shape. It has no derivative but its formula's `pullback`.

    `function` gets the arguments, and returns the result, with the same batch axes in front of each.
    """
    values = tuple(map(number, args))
    return Traced("step", values, tuple(value.ndim for value in values), shape, function)
