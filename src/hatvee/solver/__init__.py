"""Least squares on manifolds: problems, noise, losses, Levenberg-Marquardt and covariances."""

from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.linearization import Linearization
from hatvee.solver.losses import Cauchy, GemanMcClure, Graduated, Huber, chi_square_quantile
from hatvee.solver.outcomes import Outcome
from hatvee.solver.problem import Problem
from hatvee.solver.solution import Solution
from hatvee.solver.terms import Term
from hatvee.solver.variables import Variable

__all__ = [
    "Cauchy",
    "GemanMcClure",
    "Graduated",
    "Huber",
    "LinearRows",
    "Linearization",
    "Outcome",
    "Problem",
    "Solution",
    "Term",
    "Variable",
    "chi_square_quantile",
]
