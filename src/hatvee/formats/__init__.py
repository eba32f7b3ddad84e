"""Text to raw fields and back. This layer knows NumPy and no group.

| Files | Read | Write | Held in |
|---|---|---|---|
| g2o, TORO and iSAM pose graphs | `read_graph` | `write_graph` | `GraphFile`, made of `Records` |
| Tables of poses | `read_trajectory` | `write_trajectory` | `TrajectoryFile` |
| Tables of IMU samples | `read_imu` | `write_imu` | `ImuFile` |
| ROS bags | `read_bag_poses`, `read_bag_imu` | | the same two |
| Bundle Adjustment in the Large | `read_bal` | `write_bal` | `BalFile` |

A reader returns finite numbers or raises: `InputError` with the file, the line and the cause, or `LimitError`
for an overlong line. A writer goes through `atomic_write`, with digits that read back as the same numbers.
"""

import lazy_loader

# The names are listed in __init__.pyi. A reader is imported when it is first used, which shortens the command's start.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
