"""Loops that are written in Python and run as machine code, such as those of the sparse solver.

A `kernel` is a function that Python calls. It may call `inline` functions, which are written in the same small part of
Python (see `translation`), and `operation`s, which write IR themselves. It is compiled once for each mix of argument
types, and the code is kept on disk.

Kernels allocate nothing and index raw pointers, so they compile and run fast. They check nothing either: the Python
function beside each kernel gives it buffers of the right size.
"""

from hatvee.native.kernels.calling import Flat, kernel
from hatvee.native.kernels.language import Constant, Pointer, inline

__all__ = ["Constant", "Flat", "Pointer", "inline", "kernel"]
