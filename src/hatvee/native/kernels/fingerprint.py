"""The key under which a kernel's machine code is kept: all that the code depends on, and little else."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CodeType, ModuleType

import numpy as np

from hatvee.native.kernels.language import inline, operation


def fingerprint(function: inline, kinds: object) -> str:
    """Text that changes with the function, with all that it reads or calls, with its arguments' kinds and the tools."""
    return " ".join([toolchain(), sys.version, *_describe((function, kinds), (), [])])


@cache
def toolchain() -> str:
    """A hash of the files that translate kernels. Without the files, no kept code is trusted."""
    native = Path(__file__).parents[1]
    files = sorted([*native.glob("*.py"), *native.glob("kernels/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files) or os.urandom(16)).hexdigest()


def _describe(thing: object, names: tuple[str, ...], seen: list[object]) -> Iterator[str]:
    """Describe a value that a function can reach. Of a module, it can reach only the attributes in `names`."""
    if isinstance(thing, inline):
        yield from _describe_function(thing, seen)
    elif isinstance(thing, operation):
        yield f"{thing.function.__module__}.{thing.function.__name__}"
    elif isinstance(thing, ModuleType):
        for name in names:
            if name in vars(thing):
                yield name
                yield from _describe(vars(thing)[name], tuple(other for other in names if other != name), seen)
    elif isinstance(thing, tuple):
        yield f"{getattr(thing, '_fields', '')}("
        for member in thing:
            yield from _describe(member, names, seen)
        yield ")"
    elif isinstance(thing, CodeType):
        yield repr((thing.co_code, thing.co_names, thing.co_varnames, thing.co_argcount, thing.co_flags))
        yield from _describe(thing.co_consts, (), seen)
    elif isinstance(thing, type):
        yield f"{thing.__name__}{getattr(thing, '_fields', '')}"
        yield from _describe(tuple(getattr(thing, "_field_defaults", {}).values()), names, seen)
    elif isinstance(thing, int | float | np.number | np.dtype | BuiltinFunctionType):
        yield repr(thing)
    else:
        yield type(thing).__name__  # no kernel can use its value


def _describe_function(part: inline, seen: list[object]) -> Iterator[str]:
    if part in seen:
        yield f"function {seen.index(part)}"
        return
    seen.append(part)
    function = part.function
    names = function.__code__.co_names
    captured = tuple(cell.cell_contents for cell in function.__closure__ or ())
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
    read = tuple(function.__globals__.get(name) for name in names)
    yield from _describe((function.__code__, captured, defaults, read), names, seen)
