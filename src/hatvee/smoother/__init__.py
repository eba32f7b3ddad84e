"""Online estimation: least squares that is kept solved while rows come and variables leave."""

from hatvee.smoother.smoother import Smoother

__all__ = ["Smoother"]
