"""How a formula runs: compiled, on whole arrays, or with PyTorch's or JAX's operations. Knows no group."""

from hatvee.expr import step
from hatvee.runtime.conversion import as_array
from hatvee.runtime.formulas import Formula, formula
from hatvee.runtime.libraries import namespace
from hatvee.runtime.libraries.interface import finite_only
from hatvee.runtime.program import uncompiled
from hatvee.runtime.sums import Sum

__all__ = ["Formula", "Sum", "as_array", "finite_only", "formula", "namespace", "step", "uncompiled"]
