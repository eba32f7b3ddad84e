"""The marks by which Python source says what belongs to a kernel."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import Any, TypeAlias

Pointer: TypeAlias = Any  # an array outside a kernel, and within one the address of its first entry


class inline:
    """A Python function that kernels call. It is compiled into each of them, and cannot run by itself."""

    def __init__(self, function: Callable[..., Any]):
        self.function = function
        # Read now, so that the text is that of the imported function even if the file is edited later.
        filename = function.__code__.co_filename
        linecache.checkcache(filename)
        self.file_lines = linecache.getlines(filename, function.__globals__)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.function.__name__} runs only within a kernel")


class operation:
    """A function that writes IR where a kernel calls it. It gets the `ir.Function` and then the kernel's arguments.

    An argument that is known while compiling comes as a Python number, and any other as an `ir.Value`.
    """

    def __init__(self, function: Callable[..., Any]):
        if not function.__module__.startswith(f"{__package__}."):
            # The key of a kernel covers this package's files. It cannot follow arbitrary Python elsewhere.
            raise TypeError(f"the operation {function.__name__} must be defined in {__package__}")
        self.function = function

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.function.__name__} runs only within a kernel")


class Constant(int):
    """An argument that is compiled in: the kernel is compiled once for each value."""
