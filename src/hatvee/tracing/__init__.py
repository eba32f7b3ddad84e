"""Formulas as expression graphs: recording, derivatives and the back ends that run them. Knows no group."""

from hatvee.tracing import algebra, functions, guards  # the first two register the traced forms of NumPy's functions
from hatvee.tracing.conversion import as_array
from hatvee.tracing.derivatives import derivative, pull, pullback, rows
from hatvee.tracing.formulas import Formula, finite_only, formula, step
from hatvee.tracing.graph import Graph
from hatvee.tracing.libraries import namespace
from hatvee.tracing.recording import recorded
from hatvee.tracing.sums import Sum
from hatvee.tracing.traced import Shape, Traced, constant, number, symbol, user_code

__all__ = [
    "Formula",
    "Graph",
    "Shape",
    "Sum",
    "Traced",
    "algebra",
    "as_array",
    "constant",
    "derivative",
    "finite_only",
    "formula",
    "functions",
    "guards",
    "namespace",
    "number",
    "pull",
    "pullback",
    "recorded",
    "rows",
    "step",
    "symbol",
    "user_code",
]
