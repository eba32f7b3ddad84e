from .atomic import atomic_write
from .bag import Link, Progress, read_bag_imu, read_bag_poses
from .bal import BalFile, read_bal, write_bal
from .graph import GraphFile, Kept, Notes, Records
from .graph_kinds import KINDS, Kind
from .graph_reader import read_graph
from .graph_writer import write_graph
from .imu import ImuFile, read_imu, write_imu
from .information import to_g2o_units
from .recognition import is_bag, is_graph
from .text import FilePath, inert, refusal
from .trajectory import TrajectoryFile, read_trajectory, write_trajectory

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
    "is_graph",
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
