"""Motion over time: integration, interpolation, trajectories, splines and IMUs."""

from hatvee.motion.evaluation import Alignment, PoseErrors
from hatvee.motion.imu import Preintegrated, imu_error, preintegrate
from hatvee.motion.imu_log import ImuLog
from hatvee.motion.integration import integrate, integrate_ode, interpolate
from hatvee.motion.spline import Segment, Spline
from hatvee.motion.trajectory import Trajectory

__all__ = [
    "Alignment",
    "ImuLog",
    "PoseErrors",
    "Preintegrated",
    "Segment",
    "Spline",
    "Trajectory",
    "imu_error",
    "integrate",
    "integrate_ode",
    "interpolate",
    "preintegrate",
]
