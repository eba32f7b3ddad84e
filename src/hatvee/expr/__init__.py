"""What a formula is: traced arrays, their graph, its derivatives and its straight line. Knows no group or back end."""

from hatvee.expr import algebra, einsum, functions, moves, reductions, tables  # each registers its forms of NumPy
from hatvee.expr.definition import Packed, step
from hatvee.expr.derivatives import derivative, pull, rows
from hatvee.expr.nodes import CONDITIONS
from hatvee.expr.shapes import MAX_NUMBERS, Shape, broadcast
from hatvee.expr.traced import Traced, constant, number

__all__ = [
    "CONDITIONS",
    "MAX_NUMBERS",
    "Packed",
    "Shape",
    "Traced",
    "algebra",
    "number",
    "broadcast",
    "constant",
    "derivative",
    "einsum",
    "functions",
    "moves",
    "pull",
    "reductions",
    "rows",
    "step",
    "tables",
]
