"""A user's function and its Jacobians as a header in C."""

from hatvee.export.header import export_c

__all__ = ["export_c"]
