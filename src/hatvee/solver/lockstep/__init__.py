"""Many parts in one sparse system, which take their steps together. Each is judged by its own cost alone."""

from hatvee.solver.lockstep.steps import FEWEST, LARGEST, Lockstep

__all__ = ["FEWEST", "LARGEST", "Lockstep"]
