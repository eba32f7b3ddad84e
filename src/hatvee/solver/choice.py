"""Which linear solver a system gets: the direct one, unless its factor is predicted to be dear or not to fit."""

from __future__ import annotations

from hatvee.errors import LimitError
from hatvee.solver.direct import DirectSolver
from hatvee.solver.interfaces import LinearSolver
from hatvee.solver.system import System
from hatvee.sparse import DENSE_LIMIT
from hatvee.sparse.satellites import PRODUCT_WORK, Satellites

FEW_NUMBERS = 1 << 18  # in J; with so few the direct solver takes a moment,
FEW_UNIFORM_NUMBERS = 1 << 22  # and with blocks of one size, as in a pose graph, satellites are seldom found
DEAR = 2e10  # without satellites, iterations converge slowly; the factor must take this much work,
MANY_PRODUCTS = 1000  # and as much as so many of them


def choose_linear_solver(system: System, tolerance: float) -> LinearSolver:
    """The one place that picks a linear solver."""
    space = system.space
    if len(space.fixed) <= DENSE_LIMIT:
        return DirectSolver(system)
    numbers = system.jacobian_size

    # Eliminating satellites from J costs less than forming and analysing H, even if the rest is then factorised.
    if numbers > (FEW_UNIFORM_NUMBERS if space.sizes.min() == space.sizes.max() else FEW_NUMBERS):
        satellites = Satellites(system.pattern())
        if satellites.mask.any():
            return _iterative(system, satellites, tolerance)
        del satellites  # so that the analysis has its memory

    try:
        if system.structure.layout.operations <= max(DEAR, MANY_PRODUCTS * PRODUCT_WORK * numbers):
            return DirectSolver(system)
    except LimitError:
        pass
    return _iterative(system, Satellites(system.pattern()), tolerance)


def _iterative(system: System, satellites: Satellites, tolerance: float) -> LinearSolver:
    from hatvee.solver.iterative import IterativeSolver  # few programs need it, and all would wait for the import

    return IterativeSolver(system, satellites, tolerance)
