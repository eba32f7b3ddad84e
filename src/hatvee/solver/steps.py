"""Moved to `krylov`."""

from hatvee.solver.krylov import dot

__all__ = ["dot"]
