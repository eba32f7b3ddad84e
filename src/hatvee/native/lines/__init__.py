"""The compiled back end: a straight line as SIMD machine code, with one element to a lane."""

from hatvee.native.lines.compiled import CompiledLine
from hatvee.native.lines.signature import Signature

__all__ = ["CompiledLine", "Signature"]
