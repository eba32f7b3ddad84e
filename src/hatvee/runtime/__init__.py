"""How a formula runs: compiled, on whole arrays, or with PyTorch's or JAX's operations. Knows no group."""

from hatvee.runtime.conversion import as_array
from hatvee.runtime.formulas import Formula, finite_only, formula, step
from hatvee.runtime.libraries import namespace
from hatvee.runtime.recording import recorded
from hatvee.runtime.sums import Sum

__all__ = ["Formula", "Sum", "as_array", "finite_only", "formula", "namespace", "recorded", "step"]
