"""What solving a pose graph returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hatvee import storage
from hatvee.errors import InputError, SingularError
from hatvee.formats import FilePath
from hatvee.formats.graph import among
from hatvee.formats.text import counted
from hatvee.groups import Group
from hatvee.groups.manifold import Description, describe, described
from hatvee.lazy import lazy
from hatvee.motion import Trajectory
from hatvee.posegraph import files, stored
from hatvee.posegraph.certificate import Certificate
from hatvee.posegraph.files import Source
from hatvee.posegraph.ids import places, read_ids
from hatvee.posegraph.network import Network, State, ends_by_position, joined
from hatvee.posegraph.problem import GraphProblem
from hatvee.solver import Linearization, Problem, Variable
from hatvee.storage import Fields, version1

G = TypeVar("G", bound=Group)

MOST_NAMED = 5  # poses, and landmarks, in one message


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
    _solved: GraphProblem | None = None  # it lends its analysis to the covariances, and is not stored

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
        return "g2o" if self._network.objective == "expmap" else self._network.objective

    @property
    def parts(self) -> int:
        """The number of connected parts."""
        return self._network.parts

    @property
    def edges(self) -> np.ndarray:
        """The ids `(m, 2)` at the ends of all edges, by position. A prior has its id twice; a landmark is second."""
        return ends_by_position(self._setting.network.measurements)

    def __getitem__(self, ids: Any) -> Any:
        """The poses with these ids, or the landmarks."""
        role, index = self._find(ids)
        return self.poses[index] if role == "pose" else self._state.points.take(index, axis=0)

    def covariance(self, ids: Any) -> np.ndarray:
        """The marginal covariances of these poses, in right perturbations, or of these landmarks.

        What is held has none. Raises `SingularError` if a direction that the graph leaves free moves one of them.
        """
        try:
            return self._linearization.covariance(self._variable(ids))
        except SingularError as error:
            raise self._worded_by_id(error) from None

    def joint(self, *ids: Any) -> np.ndarray:
        """The covariance of these poses' or landmarks' tangents, end to end. Arrays of ids broadcast.

        >>> graph = hv.PoseGraph(SE2)
        >>> graph.add_edges([0, 1], [1, 2], SE2.identity(), sigma=0.1)
        >>> graph.solve().joint(1, 2)[::3, ::3].round(9)
        array([[0.01, 0.01],
               [0.01, 0.02]])
        """
        try:
            return self._linearization.joint(*map(self._variable, ids))
        except SingularError as error:
            raise self._worded_by_id(error) from None

    def determined(self, ids: Any) -> np.ndarray:
        """A mask of the ids' shape: which of these poses, or of these landmarks, have a covariance."""
        return self._linearization.determined(self._variable(ids))

    def as_problem(self, hold_first: bool = True) -> tuple[Problem, Variable[G], Variable[np.ndarray] | None]:
        """A new `Problem` of the kept edges, started at this result, with its poses and its landmarks or None.

        The variables are in the order of `ids` and `landmark_ids`. What the graph fixed is fixed. So is the first pose
        of a part without priors, unless `hold_first` is False, as it should be if your own terms place the map.

        >>> graph = hv.PoseGraph(SE2)
        >>> graph.add_edges(0, 1, SE2.from_xyangle([1, 0, 0]))
        >>> problem, poses, _ = graph.solve().as_problem()
        >>> term = problem.add(lambda X: X.translation[:1] - 2.0, poses[1])
        >>> problem.solve()[poses].translation[:, 0].round(6)
        array([0. , 1.5])
        """
        held = self._network.held if hold_first else self._network.fixed
        adapter = GraphProblem(self._network, self._state, held)
        return adapter.problem, adapter.poses, adapter.points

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

    __iter__ = None  # `result[0]`, `result[1]`, ... are no sequence

    def __reduce__(self) -> storage.Record:
        network = self._network
        source = self._setting.source
        return storage.record(
            "PoseGraphResult",
            2,
            group=describe(network.group),
            objective=self.objective,
            ids=network.ids,
            landmark_ids=network.point_ids,
            fixed=network.fixed,
            given_ids=source.given,
            file=stored.file_fields(source.file),
            added=[stored.measurements_fields(m) for m in source.added],
            losses=[stored.loss_fields(loss) for loss in network.losses],
            start=tuple(self._setting.start),
            initial_cost=self.initial_cost,
            end=tuple(self._state),
            cost=self.cost,
            history=self.history,
            converged=self.converged,
            reason=self.reason,
            outliers=self.outliers,
            certificate=self.certificate,
            notes=self.notes,
        )

    __setstate__ = version1.upgrade

    @lazy
    def _adapter(self) -> GraphProblem:
        return self._solved or GraphProblem(self._network, self._state)

    @lazy
    def _linearization(self) -> Linearization:
        return self._adapter.linearize(self._state)

    def _variable(self, ids: Any) -> Variable:
        role, index = self._find(ids)
        points = self._adapter.points
        return points[index] if role == "landmark" and points is not None else self._adapter.poses[index]

    def _find(self, ids: Any) -> tuple[str, np.ndarray]:
        """Whether these are all of the role "pose" or all "landmark", and their places among those."""
        ids = read_ids("ids", ids)
        is_pose = among(ids, self._network.ids)
        if is_pose.all():
            return "pose", np.asarray(places(ids, self._network.ids))
        is_landmark = among(ids, self._network.point_ids)
        if is_landmark.all():
            return "landmark", np.asarray(places(ids, self._network.point_ids))
        unknown = ids[~is_pose & ~is_landmark]
        if len(unknown):
            raise InputError(f"the graph has no pose or landmark with id {unknown[0]}")
        raise InputError(f"id {ids[is_landmark][0]} is a landmark; ask for poses and landmarks apart")

    def _worded_by_id(self, error: SingularError) -> SingularError:
        """The solver's error, with the ids of the poses and landmarks in place of their positions."""
        if not error.free:
            return error
        moved = []
        for noun, ids in ("pose", self._network.ids), ("landmark", self._network.point_ids):
            own = ids[error.free.get(f"{noun}s", [])]
            moved += [f"{noun} {one}" for one in own[:MOST_NAMED]]
            if len(own) > MOST_NAMED:
                moved.append(counted(len(own) - MOST_NAMED, f"more {noun}"))
        state = "too weakly held for float64 to resolve" if error.soft else "free"
        if error.directions == 1:
            finding = f"1 direction is {state}, and moves {', '.join(moved)}"
        else:
            finding = f"{error.directions:,} directions are {state}, and move {', '.join(moved)}"
        advice = "Add measurements that place them, or ask only for those that are `determined`"
        return SingularError(f"there is no covariance: {finding}. {advice}", error.directions, error.free, error.soft)


@storage.reader("PoseGraphResult", 2)
def _read_result(
    group: Description,
    objective: str,
    ids: np.ndarray,
    landmark_ids: np.ndarray,
    fixed: np.ndarray,
    given_ids: np.ndarray,
    file: Fields | None,
    added: list[Fields],
    losses: list[Fields],
    start: tuple[Group, np.ndarray],
    initial_cost: float,
    end: tuple[Group, np.ndarray],
    **outcome: Any,
) -> PoseGraphResult[Any]:
    source = Source(stored.file_from(file), tuple(map(stored.measurements_from, added)), given_ids)
    read = [] if source.file is None else files.measurements(source.file, objective)
    network = Network(
        group=described(group),
        objective=files.objective_for(source.file, objective),
        ids=ids,
        point_ids=landmark_ids,
        fixed=fixed,
        measurements=joined([*read, *source.added]),
        losses=tuple(map(stored.loss_from, losses)),
    )
    setting = Setting(network, source, State(*start), initial_cost)
    if len(outcome["outliers"]):
        network = network.with_edges(~np.isin(network.measurements[0].positions, outcome["outliers"]))
    return PoseGraphResult(**outcome, _setting=setting, _network=network, _state=State(*end))
