"""Sparing CPython a switch of the processor's mode for each number that it parses.

On x86 it sets the x87 unit to 53 bits before a number and back after it, unless the unit is in that mode already. The
switches can take longer than the parsing. The mode is the thread's own, and affects only `long double`.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_Environment = ctypes.c_uint16 * 16  # C's `fenv_t`, which begins with the unit's control word
_MODE = 0x0F00  # the bits of precision and rounding
_NEAREST_53_BITS = 0x0200

_C = ctypes.CDLL(None) if sys.platform == "linux" and os.uname().machine == "x86_64" else None


@contextmanager
def parsing_mode() -> Iterator[None]:
    """Keep the unit in that mode."""
    if _C is None:
        yield
        return
    usual = _Environment()
    _C.fegetenv(usual)
    try:
        _C.fesetenv(_Environment(usual[0] & ~_MODE | _NEAREST_53_BITS, *usual[1:]))
        yield
    finally:
        _C.fesetenv(usual)
