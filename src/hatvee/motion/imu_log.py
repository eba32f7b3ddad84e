"""The samples of an IMU, as read from a file."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hatvee import formats
from hatvee.motion.times import in_order, to_seconds


class ImuLog(NamedTuple):
    """n samples of an IMU, in its own frame.

    >>> hv.ImuLog._fields
    ('times', 'gyro', 'accel', 'stamps')
    """

    times: np.ndarray  # (n,) seconds
    gyro: np.ndarray  # (n, 3) rad/s
    accel: np.ndarray  # (n, 3) m/s²
    stamps: np.ndarray  # (n,) the times as exact nanoseconds

    @classmethod
    def read(cls, file: formats.FilePath) -> ImuLog:
        """Read a EuRoC IMU log, with its samples in order of time.

        >>> hv.ImuLog.read("missing.csv")
        Traceback (most recent call last):
        hatvee.errors.InputError: missing.csv: cannot be read: No such file or directory
        """
        raw = formats.read_imu(file)
        order = slice(None) if in_order(raw.stamps) else np.argsort(raw.stamps, kind="stable")
        return cls(to_seconds(raw.stamps[order]), raw.gyro[order], raw.accel[order], raw.stamps[order])
