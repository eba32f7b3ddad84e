"""What solving a pose graph returns."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hatvee.errors import InputError, SingularError
from hatvee.formats import FilePath
from hatvee.formats.graph import among
from hatvee.groups import Group
from hatvee.lazy import lazy
from hatvee.motion import Trajectory
from hatvee.posegraph.certificate import Certificate
from hatvee.posegraph.files import Source
from hatvee.posegraph.ids import places, read_ids
from hatvee.posegraph.network import Network, State, join
from hatvee.posegraph.problem import GraphProblem
from hatvee.solver import Solution

G = TypeVar("G", bound=Group)


class Setting(NamedTuple):
    """What a solve was given."""

    network: Network
    source: Source
    start: State
    cost: float


@dataclass(frozen=True, eq=False, repr=False)
class PoseGraphResult(Generic[G]):
    """The poses that a solve reached, and how. Later changes to the graph do not alter it.

    >>> graph = hv.PoseGraph(SE2)
    >>> graph.add_edges([10, 20], [20, 30], SE2.from_xyangle([1, 0, 0]), sigma=0.1)
    >>> result = graph.solve()
    >>> result[30].translation.round(9), result.converged, result.covariance(20).diagonal().round(9)
    (array([2., 0.]), True, array([0.01, 0.01, 0.01]))
    """

    cost: float
    """The objective at the result, without the `outliers`."""
    history: np.ndarray
    """The cost where the iterations began, which is usually the chordal guess, and after each of them."""
    converged: bool
    reason: str
    """Why the iterations stopped."""
    outliers: np.ndarray
    """The positions, from 0 and rising, of the edges that `robust=True` rejected. Priors and sightings count too."""
    certificate: Certificate | None
    notes: tuple[str, ...]
    """Plain sentences on what was decided in reading and solving."""
    _setting: Setting
    _network: Network  # without the outliers
    _state: State

    @property
    def ids(self) -> np.ndarray:
        """The poses' ids, rising, as uint64."""
        return self._network.ids.copy()

    @property
    def poses(self) -> G:
        """The poses, in the order of `ids`."""
        return self._state.poses

    @property
    def landmark_ids(self) -> np.ndarray:
        """The landmarks' ids, rising."""
        return self._network.point_ids.copy()

    @property
    def landmarks(self) -> np.ndarray:
        """The landmarks, in the order of `landmark_ids`."""
        return self._state.points.copy()

    @property
    def initial_poses(self) -> G:
        """The poses as they were given. Missing ones are composed along the edges, odometry first."""
        return self._setting.start.poses

    @property
    def initial_landmarks(self) -> np.ndarray:
        """The landmarks as they were given. A missing one is where it was first sighted."""
        return self._setting.start.points.copy()

    @property
    def initial_cost(self) -> float:
        """The objective at `initial_poses` and `initial_landmarks`, over all edges."""
        return self._setting.cost

    @property
    def iterations(self) -> int:
        """The number of steps in `history`."""
        return len(self.history) - 1

    @property
    def objective(self) -> str:
        """The name of the cost: "g2o", "log" or "chordal"."""
        return self._network.objective

    @property
    def parts(self) -> int:
        """The number of connected parts."""
        return self._network.parts

    @property
    def edges(self) -> np.ndarray:
        """The ids `(m, 2)` at the ends of all edges, by position. A prior has its pose twice; a landmark is second."""
        batches = self._setting.network.measurements
        ends = join([m.ids[:, [0, -1]] for m in batches])
        return ends[np.argsort(join([m.positions for m in batches]))]

    def __getitem__(self, ids: Any) -> Any:
        """The poses with these ids, or the landmarks."""
        is_pose, index = self._find(ids)
        return self.poses[index] if is_pose else self._state.points.take(index, axis=0)

    def covariance(self, ids: Any) -> np.ndarray:
        """The marginal covariances of these poses, in right perturbations, or of these landmarks.

        What is held has none. Raises `SingularError` if the graph leaves any direction free.
        """
        (is_pose, index), (problem, solution) = self._find(ids), self._posterior
        try:
            return solution.covariance((problem.poses if is_pose else problem.points)[index])
        except SingularError as error:
            names = {"pose": self._network.ids, "landmark": self._network.point_ids}
            text = re.sub(r"(pose|landmark)s\[(\d+)\]", lambda m: f"{m[1]} {names[m[1]][int(m[2])]}", str(error))
            raise SingularError(text) from None

    def write(self, path: FilePath, drop_outliers: bool = False) -> None:
        """Write the graph as a g2o file, with these poses and landmarks as its vertices."""
        left_out = self.outliers if drop_outliers else self.outliers[:0]
        self._setting.source.write(path, self._network, self._state, left_out)

    def as_trajectory(self, times: Any = None) -> Trajectory[G]:
        """The poses in the order of their ids, at these times in seconds, or else at 0, 1, 2, ..."""
        return Trajectory(np.arange(len(self.poses), dtype=float) if times is None else times, self.poses)

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else "not converged"
        return f"<{len(self.poses):,} poses at {self.objective} cost {self.cost:.7g}, {outcome}: {self.reason}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_posterior"}

    __iter__ = None  # `result[0]`, `result[1]`, ... are no sequence

    @lazy
    def _posterior(self) -> tuple[Any, Solution]:
        problem = GraphProblem(self._network, self._state)
        return problem, problem.at_start()

    def _find(self, ids: Any) -> tuple[bool, np.ndarray]:
        ids, network = read_ids("ids", ids), self._network
        for known in network.ids, network.point_ids:
            if among(ids, known).all():
                return known is network.ids, np.asarray(places(ids, known))
        unknown = ids[~among(ids, network.ids) & ~among(ids, network.point_ids)]
        if len(unknown):
            raise InputError(f"the graph has no pose or landmark with id {unknown[0]}")
        raise InputError(f"id {ids[among(ids, network.point_ids)][0]} is a landmark; ask for poses and landmarks apart")
