"""Writing LLVM IR: the body of a function, and vectors whose Python operators add lines to it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatvee.expr.traced import Shape


class Signature(NamedTuple):
    """What a kernel reads and writes for one element."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    dtype: np.dtype
    packed: tuple[int, ...] = ()  # the outputs that are `bytes` for a single element
    summed: bool = False  # whether each output is one element, the sum over the rows
    shared: tuple[int, ...] = ()  # the inputs that are always one element


class Code:
    """The lines of one function, in which each block runs only after those above it have had their turn."""

    def __init__(self) -> None:
        self.lines = ["start:"]
        self.block = "start"
        self.declarations: dict[str, None] = {}
        self._values: dict[Hashable, Any] = {}

    def do(self, text: str) -> None:
        self.lines.append("  " + text)

    def fresh(self, text: str) -> str:
        name = f"%v{len(self.lines)}"
        self.do(f"{name} = {text}")
        return name

    def value(self, text: str) -> str:
        """The result of an instruction without effects, which is written only once."""
        if text not in self._values:
            self._values[text] = self.fresh(text)
        return self._values[text]

    def once(self, key: Hashable, write: Callable[[], Any]) -> Any:
        """The same for several instructions, which `write` writes."""
        if key not in self._values:
            self._values[key] = write()
        return self._values[key]

    def label(self) -> str:
        return f"b{len(self.lines)}"

    def begin(self, label: str) -> None:
        self.lines.append(label + ":")
        self.block = label

    def call(self, result: str, function: str, *args: tuple[str, str]) -> str:
        """The text of a call to an outside function, which gets its declaration."""
        self.declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in args)})"] = None
        return f"call {result} @{function}({', '.join(map(' '.join, args))})"

    def function(self, header: str) -> str:
        return "\n".join([*self.declarations, f"define {header} nounwind {{", *self.lines, "}", ""])


class VectorCode(Code):
    """A function that works on `width` numbers at once."""

    def __init__(self, dtype: np.dtype, width: int):
        super().__init__()
        self.dtype, self.width = dtype, width
        self.scalar = "double" if dtype == np.float64 else "float"
        self.vector, self.mask = f"<{width} x {self.scalar}>", f"<{width} x i1>"
        self.suffix = f"v{width}f{8 * dtype.itemsize}"

    def text(self, x: Any) -> str:
        if isinstance(x, Vector):
            return x.name
        with np.errstate(over="ignore"):
            return f"splat ({self.scalar} 0x{struct.pack('>d', self.dtype.type(x)).hex()})"

    def binary(self, instruction: str, a: Any, b: Any) -> Vector:
        return Vector(self, self.value(f"{instruction} {self.vector} {self.text(a)}, {self.text(b)}"))

    def logic(self, instruction: str, a: Vector, b: Vector | None = None) -> Vector:
        return Vector(self, self.value(f"{instruction} {self.mask} {a.name}, {b.name if b else 'splat (i1 1)'}"))

    def where(self, test: Vector, a: Any, b: Any) -> Vector:
        choices = f"{self.vector} {self.text(a)}, {self.vector} {self.text(b)}"
        return Vector(self, self.value(f"select {self.mask} {test.name}, {choices}"))

    def intrinsic(self, name: str, *args: Any) -> Vector:
        typed = [(self.vector, self.text(arg)) for arg in args]
        return Vector(self, self.value(self.call(self.vector, f"llvm.{name}.{self.suffix}", *typed)))

    def any(self, test: Vector) -> str:
        return self.value(self.call("i1", f"llvm.vector.reduce.or.v{self.width}i1", (self.mask, test.name)))

    def splat(self, kind: str, value: str) -> str:
        """One number of this type in every lane."""
        vector = f"<{self.width} x {kind}>"
        first = self.value(f"insertelement {vector} poison, {kind} {value}, i32 0")
        return self.value(f"shufflevector {vector} {first}, {vector} poison, <{self.width} x i32> zeroinitializer")

    def total(self, x: Vector) -> str:
        """The sum of the lanes, in an order that is fixed when the code is compiled."""
        function = f"llvm.vector.reduce.fadd.{self.suffix}"
        call = self.call(self.scalar, function, (self.scalar, "-0.0"), (self.vector, x.name))
        return self.value(call.replace("call", "call reassoc", 1))

    def frexp(self, x: Vector) -> tuple[Vector, Vector]:
        """m in [1, 2) and e, with x = m 2ᵉ, for a positive x that is neither subnormal nor infinite."""
        info = np.finfo(self.dtype)
        kind = f"<{self.width} x i{info.bits}>"

        def integer(instruction: str, a: str, b: int) -> str:
            return self.value(f"{instruction} {kind} {a}, splat (i{info.bits} {b})")

        bits, bias = self.value(f"bitcast {self.vector} {x.name} to {kind}"), info.maxexp - 1
        mantissa = integer("or", integer("and", bits, 2**info.nmant - 1), bias << info.nmant)
        exponent = integer("sub", integer("lshr", bits, info.nmant), bias)
        casts = f"bitcast {kind} {mantissa}", f"sitofp {kind} {exponent}"
        m, e = (Vector(self, self.value(f"{cast} to {self.vector}")) for cast in casts)
        return m, e

    def each(self, function: str, *args: Any) -> Vector:
        """Call a C function of doubles on each lane."""
        wide, single = f"<{self.width} x double>", self.scalar == "float"
        vectors = [self.text(arg) for arg in args]
        if single:
            vectors = [self.fresh(f"fpext {self.vector} {vector} to {wide}") for vector in vectors]
        result = "poison"
        for lane in range(self.width):
            numbers = [("double", self.fresh(f"extractelement {wide} {vector}, i32 {lane}")) for vector in vectors]
            number = self.fresh(self.call("double", function, *numbers))
            result = self.fresh(f"insertelement {wide} {result}, double {number}, i32 {lane}")
        return Vector(self, self.fresh(f"fptrunc {wide} {result} to {self.vector}") if single else result)

    def rarely(self, test: Vector, slow: Callable[[], Vector], usual: Vector) -> Vector:
        """`where(test, slow(), usual)`, without running `slow` unless some lane needs it."""
        hint = ', !prof !{!"branch_weights", i32 1, i32 9999}'
        return self.if_any(test, lambda: [self.where(test, slow(), usual)], [(self.vector, usual.name)], hint)[0]

    def if_any(
        self, test: Vector, work: Callable[[], Sequence[Vector]], skipped: Sequence[tuple[str, str]], hint: str = ""
    ) -> list[Vector]:
        """The results of `work` if the test holds in some lane, and else the types and values in `skipped`."""
        needed, before, label = self.any(test), self.block, self.label()
        self.do(f"br i1 {needed}, label %{label}, label %{label}.end{hint}")
        self.begin(label)
        known = len(self._values)
        results, last = work(), self.block
        while len(self._values) > known:  # what follows cannot use the values of a block that may not run
            self._values.popitem()
        self.do(f"br label %{label}.end")
        self.begin(f"{label}.end")
        return [
            Vector(self, self.fresh(f"phi {kind} [{result.name}, %{last}], [{other}, %{before}]"))
            for result, (kind, other) in zip(results, skipped, strict=True)
        ]


def _operator(instruction: str, reflected: bool = False) -> Callable[[Vector, Any], Vector]:
    if reflected:
        return lambda self, other: self.code.binary(instruction, other, self)
    return lambda self, other: self.code.binary(instruction, self, other)


class Vector:
    """One number, or one condition, for each lane. `contract` lets a product and a sum fuse."""

    def __init__(self, code: VectorCode, name: str):
        self.code, self.name = code, name

    __add__, __radd__ = _operator("fadd contract"), _operator("fadd contract", True)
    __sub__, __rsub__ = _operator("fsub contract"), _operator("fsub contract", True)
    __mul__, __rmul__ = _operator("fmul contract"), _operator("fmul contract", True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", True)
    __lt__, __gt__ = _operator("fcmp olt"), _operator("fcmp ogt")

    def equals(self, other: Any) -> Vector:
        return self.code.binary("fcmp oeq", self, other)

    def __neg__(self) -> Vector:
        return Vector(self.code, self.code.value(f"fneg {self.code.vector} {self.name}"))

    def __abs__(self) -> Vector:
        return self.code.intrinsic("fabs", self)
