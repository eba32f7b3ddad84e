"""Users' own functions of elements and arrays: compiled, and differentiated on either side."""

from hatvee.calculus.compiled import Compiled, jit, plans_of
from hatvee.calculus.jacobians import jacobian, value_and_jacobian
from hatvee.calculus.lookups import lookup
from hatvee.calculus.parameters import Matrix, Scalar, Vector
from hatvee.calculus.primitives import primitive
from hatvee.calculus.recording import record

__all__ = [
    "Compiled",
    "Matrix",
    "Scalar",
    "Vector",
    "jacobian",
    "jit",
    "lookup",
    "plans_of",
    "primitive",
    "record",
    "value_and_jacobian",
]
