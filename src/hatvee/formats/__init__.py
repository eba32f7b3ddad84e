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

from hatvee.formats.atomic import atomic_write
from hatvee.formats.bag import Link, Progress, is_bag, read_bag_imu, read_bag_poses
from hatvee.formats.bal import BalFile, read_bal, write_bal
from hatvee.formats.graph import GraphFile, Kept, Notes, Records
from hatvee.formats.graph_kinds import KINDS, Kind
from hatvee.formats.graph_reader import read_graph
from hatvee.formats.graph_writer import write_graph
from hatvee.formats.imu import ImuFile, read_imu, write_imu
from hatvee.formats.information import to_g2o_units
from hatvee.formats.text import FilePath, inert, refusal
from hatvee.formats.trajectory import TrajectoryFile, read_trajectory, write_trajectory

__all__ = [
    "KINDS",
    "BalFile",
    "FilePath",
    "GraphFile",
    "ImuFile",
    "Kept",
    "Kind",
    "Link",
    "Notes",
    "Progress",
    "Records",
    "TrajectoryFile",
    "atomic_write",
    "inert",
    "is_bag",
    "read_bag_imu",
    "read_bag_poses",
    "read_bal",
    "read_graph",
    "read_imu",
    "read_trajectory",
    "refusal",
    "to_g2o_units",
    "write_bal",
    "write_graph",
    "write_imu",
    "write_trajectory",
]
