"""Writing LLVM IR as text: functions, their blocks, and values whose Python operators add instructions.

Text is what LLVM parses, and it is quick enough to write that it can serve as the key to the cache.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

import numpy as np

BOOL, BYTE, INT32, INT = "i1", "i8", "i32", "i64"
FLOAT, DOUBLE = "float", "double"
POINTER, VOID = "ptr", "void"

# What may follow a conditional branch.
UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 9999}'
LIKELY = ', !prof !{!"branch_weights", i32 99, i32 1}'
KEEP_ROLLED = ", !llvm.loop !0"  # on the branch that closes a loop
_METADATA = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'

Operand: TypeAlias = "Value | float"  # a Python number becomes a constant of the type that is needed


def vector(lanes: int, scalar: str) -> str:
    return f"<{lanes} x {scalar}>"


@cache
def scalar_of(type: str) -> str:
    """The type of each lane, or the type itself if it is no vector."""
    return type.rpartition(" ")[2].rstrip(">")


def type_of(dtype: np.dtype) -> str:
    """How an array of this dtype holds its numbers."""
    if dtype in (np.float32, np.float64):
        return DOUBLE if dtype == np.float64 else FLOAT
    if dtype.kind not in "biu" or not dtype.isnative:
        raise TypeError(f"compiled code cannot read numbers of dtype {dtype}")
    return f"i{8 * dtype.itemsize}"


def is_real(type: str) -> bool:
    return scalar_of(type) in (FLOAT, DOUBLE)


def _bits(type: str) -> int:
    scalar = scalar_of(type)
    return {FLOAT: 32, DOUBLE: 64}.get(scalar) or int(scalar[1:])


@cache
def suffix(type: str) -> str:
    """How the name of an intrinsic spells a type, such as `v8f64`."""
    lanes = f"v{type[1:].split()[0]}" if type.startswith("<") else ""
    return f"{lanes}{'f' if is_real(type) else 'i'}{_bits(type)}"


def _operator(on_integers: str, on_reals: str = "", reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        instruction = on_reals if is_real(self.type) else on_integers
        return self.code.binary(instruction, other, self) if reflected else self.code.binary(instruction, self, other)

    return method


class Value:
    """A number, a condition, or a vector of them. Integers are signed. A product and a sum may fuse."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: Function, type: str, name: str):
        self.code = code
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known until the code runs")

    __add__ = __radd__ = _operator("add nsw", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__ = _operator("sub nsw", "fsub contract")
    __rsub__ = _operator("sub nsw", "fsub contract", reflected=True)
    __truediv__ = _operator("", "fdiv")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")
    differs = _operator("icmp ne", "fcmp une")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.code.value(self.type, f"fneg {self}") if is_real(self.type) else 0 - self

    def __abs__(self) -> Value:
        if is_real(self.type):
            return self.code.intrinsic("fabs", self)
        return self.code.intrinsic("smax", self, -self)


class Address(Value):
    """A pointer to numbers of one dtype. Indexing it reads or writes them as 64-bit integers or as doubles."""

    __slots__ = ("dtype",)

    def __init__(self, pointer: Value, dtype: np.typing.DTypeLike):
        super().__init__(pointer.code, POINTER, pointer.name)
        self.dtype = np.dtype(dtype)

    def at(self, index: Operand) -> Address:
        """The address of `self[index]`."""
        return Address(self.code.offset(self, index, type_of(self.dtype)), self.dtype)

    def __getitem__(self, index: Operand) -> Value:
        number = self.code.load(type_of(self.dtype), self.at(index))
        if self.dtype.kind in "bu" and number.type != INT:
            return self.code.cast("zext", number, INT)
        return self.code.convert(number, DOUBLE if self.dtype.kind == "f" else INT)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        if self.dtype.kind == "b":
            value = self.code.convert(value, BOOL)
        self.code.store(self.code.convert(value, type_of(self.dtype)), self.at(index))


@dataclass(eq=False)
class Block:
    """Instructions that run one after another. The last leaves the block, which is then `closed`."""

    label: str
    phis: list[Value] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    closed: bool = False


class Function:
    """A function that is being written. Instructions go to the end of `block`."""

    def __init__(self, name: str, result: str, parameters: Sequence[str], attributes: str = "", private: bool = False):
        self.name = name
        self.result = result
        self.arguments = [Value(self, type, f"%a{k}") for k, type in enumerate(parameters)]
        self.declarations: dict[str, str] = {}  # of what it uses from outside, by name
        self.blocks: list[Block] = []
        self.block = self.new_block()
        self._count = 0
        self._incoming: dict[str, list[str]] = {}  # of each phi node
        linkage = "internal " if private else ""
        self._header = f"define {linkage}{result} @{name}({_listed(self.arguments)}) nounwind {attributes}"

    def __str__(self) -> str:
        lines = [self._header + " {"]
        for block in self.blocks:
            lines.append(block.label + ":")
            lines += [f"{phi.name} = phi {phi.type} {_listed(self._incoming[phi.name])}" for phi in block.phis]
            lines += block.lines
        return "\n".join([*lines, "}"])

    # Instructions

    def do(self, instruction: str) -> None:
        """Write an instruction that has no result."""
        self.block.lines.append(instruction)

    def value(self, type: str, instruction: str) -> Value:
        """Write an instruction whose result has this type."""
        result = self._new_value(type)
        self.block.lines.append(f"{result.name} = {instruction}")
        return result

    def constant(self, type: str, number: float) -> Value:
        """The number, in every lane if the type is a vector."""
        scalar = scalar_of(type)
        if scalar == FLOAT:
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        if is_real(scalar):
            text = "0x" + struct.pack(">d", number).hex()
        elif scalar == BOOL:
            text = "true" if number else "false"
        elif scalar == POINTER:
            text = "null"
        else:
            text = str(int(number))
        return Value(self, type, text if scalar == type else f"splat ({scalar} {text})")

    def convert(self, x: Operand, type: str) -> Value:
        """The value in another type, as Python's `bool`, `int` and `float` would give it."""
        if not isinstance(x, Value):
            return self.constant(type, x)
        if x.type == type:
            return x
        if scalar_of(type) == BOOL:
            return x.differs(0)
        is_condition = scalar_of(x.type) == BOOL
        if is_real(x.type) != is_real(type):
            return self.cast("fptosi" if is_real(x.type) else "uitofp" if is_condition else "sitofp", x, type)
        if _bits(type) < _bits(x.type):
            return self.cast("fptrunc" if is_real(type) else "trunc", x, type)
        return self.cast("fpext" if is_real(type) else "zext" if is_condition else "sext", x, type)

    def cast(self, instruction: str, x: Value, type: str) -> Value:
        return self.value(type, f"{instruction} {x} to {type}")

    def binary(self, instruction: str, a: Operand, b: Operand) -> Value:
        """An instruction on two operands of one type. One of them may be a Python number."""
        a, b = self._alike(a, b)
        type = a.type.replace(scalar_of(a.type), BOOL) if "cmp" in instruction else a.type
        return self.value(type, f"{instruction} {a}, {b.name}")

    def select(self, test: Value, a: Operand, b: Operand) -> Value:
        a, b = self._alike(a, b)
        return self.value(a.type, f"select {test}, {a}, {b}")

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """One of LLVM's functions whose operands and result all have one type."""
        args = self._alike(*operands)
        return self.call(args[0].type, f"llvm.{name}.{suffix(args[0].type)}", *args)

    def call(self, result: str, function: str | Value, *args: Value) -> Value:
        """Call a function by its name or by its address."""
        if isinstance(function, str):
            self.declarations[function] = f"declare {result} @{function}({_listed(arg.type for arg in args)})"
            function = Value(self, POINTER, f"@{function}")
        instruction = f"call {result} {function.name}({_listed(args)})"
        if result != VOID:
            return self.value(result, instruction)
        self.do(instruction)
        return Value(self, VOID, "")

    # Vectors

    def integers(self, numbers: Sequence[int], scalar: str = INT32) -> Value:
        """A constant vector."""
        return Value(self, vector(len(numbers), scalar), f"<{_listed(f'{scalar} {number}' for number in numbers)}>")

    def shuffle(self, a: Value, b: Value | None, lanes: Sequence[int]) -> Value:
        """A vector of these lanes of a, and of b, whose lanes are numbered on from those of a."""
        other = f"{a.type} poison" if b is None else b
        type = vector(len(lanes), scalar_of(a.type))
        return self.value(type, f"shufflevector {a}, {other}, {self.integers(lanes)}")

    def splat(self, x: Value, lanes: int) -> Value:
        """One number in every lane."""
        type = vector(lanes, x.type)
        first = self.value(type, f"insertelement {type} poison, {x}, i32 0")
        return self.shuffle(first, None, [0] * lanes)

    # Memory

    def symbol(self, name: str) -> Value:
        """An address that is not known until the code is linked."""
        self.declarations[name] = f"@{name} = external global i8"
        return Value(self, POINTER, f"@{name}")

    def allocate(self, type: str, count: int = 1) -> Value:
        """Room on the stack for so many values, until the function returns."""
        room = self._new_value(POINTER)
        self.blocks[0].lines.insert(0, f"{room.name} = alloca {type}, i64 {count}")
        return room

    def offset(self, pointer: Value, count: Operand, type: str = BYTE) -> Value:
        """The address that lies so many values of this type further on."""
        if isinstance(count, float) or (isinstance(count, Value) and not count.type.startswith("i")):
            raise TypeError("an index must be an integer")
        return self.value(POINTER, f"getelementptr {type}, {pointer}, {self.convert(count, INT)}")

    def load(self, type: str, pointer: Value) -> Value:
        """Read from an address, which need not be aligned."""
        return self.value(type, f"load {type}, {pointer}, align 1")

    def store(self, x: Value, pointer: Value) -> None:
        self.do(f"store {x}, {pointer}, align 1")

    def store_whole(self, x: Value, pointer: Value) -> None:
        """A store that LLVM can neither mask nor split. Either would delay a load of the vector that follows soon."""
        self.do(f"store volatile {x}, {pointer}, align 1")

    def prefetch(self, pointer: Value) -> None:
        """Ask for the cache line of an address, which need not be valid."""
        to_read, keep_near, is_data = (self.constant(INT32, hint) for hint in (0, 3, 1))
        self.call(VOID, "llvm.prefetch.p0", pointer, to_read, keep_near, is_data)

    # Control flow

    def new_block(self) -> Block:
        self.blocks.append(Block(f"b{len(self.blocks)}"))
        return self.blocks[-1]

    def phi(self, type: str, block: Block) -> Value:
        """A value that depends on the way into a block. Each block that leads there must `feed` it."""
        phi = self._new_value(type)
        block.phis.append(phi)
        self._incoming[phi.name] = []
        return phi

    def feed(self, phi: Value, x: Operand, source: Block | None = None) -> None:
        """Say what a phi node is when its block is entered from `source`, or else from the present block."""
        self._incoming[phi.name].append(f"[{self.convert(x, phi.type).name}, %{(source or self.block).label}]")

    def jump(self, target: Block) -> None:
        self._close(f"br label %{target.label}")

    def branch(self, test: Value, if_true: Block, if_false: Block, hint: str = "") -> None:
        self._close(f"br {test}, label %{if_true.label}, label %{if_false.label}{hint}")

    def finish(self, result: Operand | None = None) -> None:
        """Return from the function."""
        self._close("ret void" if result is None else f"ret {self.convert(result, self.result)}")

    @contextmanager
    def when(self, test: Value, hint: str = "") -> Iterator[None]:
        """`if test:`"""
        body = self.new_block()
        after = self.new_block()
        self.branch(test, body, after, hint)
        self.block = body
        yield
        if not self.block.closed:
            self.jump(after)
        self.block = after

    @contextmanager
    def counting(self, stop: Operand, stride: int = 1) -> Iterator[Value]:
        """`for i in range(0, stop, stride):`"""
        head, body, after = (self.new_block() for _ in range(3))
        i = self.phi(INT, head)
        self.feed(i, 0)
        self.jump(head)
        self.block = head
        self.branch(i < stop, body, after)
        self.block = body
        yield i
        self.feed(i, i + stride)
        self.jump(head)
        self.block = after

    def _close(self, instruction: str) -> None:
        self.do(instruction)
        self.block.closed = True

    def _new_value(self, type: str) -> Value:
        self._count += 1
        return Value(self, type, f"%v{self._count}")

    def _alike(self, *operands: Operand) -> list[Value]:
        """The operands, with each Python number as a constant of the others' type."""
        for x in operands:
            if isinstance(x, Value):
                return [y if isinstance(y, Value) else self.constant(x.type, y) for y in operands]
        raise TypeError(f"none of {operands} has a type")


def module(functions: Sequence[Function], tables: dict[str, Sequence[Function]] | None = None) -> str:
    """The text of a module with these functions, and with arrays of their addresses under the names in `tables`."""
    definitions = {function.name: str(function) for function in functions}
    for name, members in (tables or {}).items():
        addresses = _listed(f"ptr @{function.name}" for function in members)
        definitions[name] = f"@{name} = constant [{len(members)} x ptr] [{addresses}]"
    declarations = {name: text for function in functions for name, text in function.declarations.items()}
    return "\n".join([*(declarations | definitions).values(), _METADATA])


def _listed(things: Iterable[object]) -> str:
    return ", ".join(map(str, things))
