"""The samples of an IMU, as read from a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatvee import formats, storage
from hatvee.motion.files import refuse_options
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
    def read(
        cls,
        file: formats.FilePath,
        *,
        columns: str | Sequence[str] | None = None,
        time_unit: str | None = None,
        gyro_unit: str | None = None,
        accel_unit: str | None = None,
        topic: str | None = None,
        progress: formats.Progress | None = None,
    ) -> ImuLog:
        """Read a table or a ROS bag, with its samples in order of time and in SI units.

        A table's header gives its columns and units, and without one they are EuRoC's. The options overrule both:
        `columns` such as "t ax ay az gx gy gz", with `_` for a column to skip; `time_unit` "s", "ms", "us" or "ns";
        `gyro_unit` "rad/s" or "deg/s"; `accel_unit` "m/s^2", "g" or "mg".

        A bag needs a `topic` if several have IMU samples. `progress(done, total)` is called as its messages are read.

        >>> hv.ImuLog.read("missing.csv")
        Traceback (most recent call last):
        hatvee.errors.InputError: missing.csv: cannot be read: No such file or directory
        """
        units = {"gyro_unit": gyro_unit, "accel_unit": accel_unit}
        if formats.is_bag(file):
            refuse_options(file, "a bag", columns=columns, time_unit=time_unit)
            raw = formats.read_bag_imu(file, topic, progress, **units)
        else:
            refuse_options(file, "a table", topic=topic)
            raw = formats.read_imu(file, columns=columns, time_unit=time_unit, **units)
        order = slice(None) if in_order(raw.stamps) else np.argsort(raw.stamps, kind="stable")
        stamps = raw.stamps[order]
        return cls(to_seconds(stamps), raw.gyro[order], raw.accel[order], stamps)

    def __reduce__(self) -> storage.Record:
        return storage.record("ImuLog", 2, **self._asdict())


storage.reader("ImuLog", 2)(ImuLog)
