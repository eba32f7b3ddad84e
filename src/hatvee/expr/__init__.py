"""What a formula is: traced arrays, their graph, its derivatives and its straight line. Knows no group."""

from hatvee.expr import algebra, functions, guards  # the first two register the traced forms of NumPy's functions
from hatvee.expr.derivatives import derivative, pull, pullback, rows
from hatvee.expr.graph import Graph
from hatvee.expr.traced import Shape, Traced, constant, number, symbol, user_code

__all__ = [
    "Graph",
    "Shape",
    "Traced",
    "algebra",
    "constant",
    "derivative",
    "functions",
    "guards",
    "number",
    "pull",
    "pullback",
    "rows",
    "symbol",
    "user_code",
]
