from .evaluation import Alignment, PoseErrors
from .imu import Preintegrated, imu_error, preintegrate
from .imu_log import ImuLog
from .integration import integrate, integrate_ode, interpolate
from .spline import Segment, Spline
from .trajectory import Trajectory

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
