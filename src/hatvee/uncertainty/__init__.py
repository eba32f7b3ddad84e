"""Gaussians on manifolds: carried through functions, filtered, and fitted to samples."""

from hatvee.uncertainty.gaussian import Gaussian
from hatvee.uncertainty.kalman import Innovation, update
from hatvee.uncertainty.means import mean
from hatvee.uncertainty.propagation import predict, propagate

__all__ = ["Gaussian", "Innovation", "mean", "predict", "propagate", "update"]
