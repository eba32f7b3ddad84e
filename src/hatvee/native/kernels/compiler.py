"""From a kernel's Python to LLVM IR. This is the only file that imports Numba."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import count
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, typeof_impl

from hatvee.errors import InputError
from hatvee.native.kernels import operation, step
from hatvee.native.kernels.basics import INT
from hatvee.native.machine import ARRAY_DATA, TUPLE_ITEMS

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}


def translate(function: Callable[..., Any], kinds: tuple[Any, ...], imports: dict[str, int]) -> str:
    """A module whose `entry` calls the function with the arguments that a Python tuple of arrays stands for."""
    if numba.config.DISABLE_JIT:
        raise InputError("NUMBA_DISABLE_JIT is set; it must be unset for the run that compiles the sparse solver")
    for name, address in imports.items():
        binding.add_symbol(name, address)
    body, unpack = step(function), _unpacker(_type(kinds))
    entry = numba.njit((types.voidptr,), _nrt=False, **_OPTIONS)(lambda arrays: body(*unpack(arrays)))
    module = binding.parse_assembly(entry.inspect_llvm(entry.signatures[0]))
    (exported,) = (f for f in module.functions if not f.is_declaration and f.linkage == binding.Linkage.external)
    exported.name = "entry"
    return str(module)


def _type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types([_type(member) for member in kind[1:]], kind[0])
    if isinstance(kind, np.dtype):
        return types.CPointer(numba.from_dtype(kind))
    return types.int64 if kind is int else types.UniTuple(types.none, int(kind))  # a type that holds the constant


def _unpacker(whole: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def field(owner: Any, offset: int, kind: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(owner, [INT(offset)]), kind.as_pointer()))

        def take(kind: Any, places: Iterator[int]) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [take(member, places) for member in kind])
            if kind == types.none:
                return context.get_dummy_value()
            array = field(args[0], next(places), args[0].type)
            if kind == types.int64:
                return builder.load(field(array, ARRAY_DATA, INT.as_pointer()))
            return field(array, ARRAY_DATA, context.get_value_type(kind))

        return take(whole, count(TUPLE_ITEMS, 8))

    return intrinsic(lambda _, arrays: (whole(arrays), emit))


@typeof_impl.register(operation)
@typeof_impl.register(step)
def _type_of_step(part: step, _: Any) -> Any:
    compiled, context = _compiled(part), cpu_target.typing_context
    context.refresh()  # so that it knows a new intrinsic
    return context.resolve_value_type(compiled)


@cache
def _compiled(part: step) -> Any:
    if isinstance(part, operation):
        return _intrinsic(part.function)
    return numba.njit(forceinline=True, _nrt=False, **_OPTIONS)(part.function)


def _intrinsic(function: Callable[..., Any]) -> Any:
    def constants(kinds: Any, values: Any) -> Iterator[Any]:
        """A `Constant` arrives as a tuple of that length."""
        for kind, value in zip(kinds, values, strict=True):
            known = len(kind) if isinstance(kind, types.BaseTuple) else getattr(kind, "literal_value", None)
            yield value if known is None else INT(known)

    @wraps(function)
    def typed(_: Any, *given: Any) -> Any:
        kinds = [types.int64 if type(kind) is types.Integer else kind for kind in given]

        # A trial in a scratch function shows what it returns: nothing, a constant, an integer, or its pointer's like.
        scratch = ir.FunctionType(ir.VoidType(), list(map(cpu_target.target_context.get_value_type, kinds)))
        scratch = ir.Function(ir.Module(), scratch, "scratch")
        value = function(ir.IRBuilder(scratch.append_basic_block()), *constants(kinds, scratch.args))
        if value is None or isinstance(value, ir.Constant):
            result = types.void if value is None else types.literal(value.constant)
        else:
            result = types.int64 if value.type == INT else next(k for k in kinds if isinstance(k, types.CPointer))
        return result(*kinds), lambda _, builder, __, args: function(builder, *constants(kinds, args))

    return intrinsic(prefer_literal=True)(typed)
