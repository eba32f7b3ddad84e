"""`PoseGraph`: poses and landmarks by id, and the measurements between them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from hatvee.errors import InputError, every
from hatvee.formats import FilePath, GraphFile, to_g2o_units
from hatvee.formats.graph import among, distinct
from hatvee.formats.text import counted
from hatvee.groups import SE2, SE3, Group
from hatvee.posegraph import files
from hatvee.posegraph.arguments import id_batches, information, rows
from hatvee.posegraph.certificate import Certificate, check
from hatvee.posegraph.ids import IdSet, places, read_ids, repeated
from hatvee.posegraph.network import Measurements, Network, State, joined, unrepeated
from hatvee.posegraph.objectives import OBJECTIVES, has_chordal, translation_size
from hatvee.posegraph.result import G, PoseGraphResult
from hatvee.posegraph.solving import Solve
from hatvee.posegraph.start import filled
from hatvee.solver.space import overwritten
from hatvee.solver.variables import read_value, spread

OTHER = {"pose": "landmark", "landmark": "pose"}


class PoseGraph(Generic[G]):
    """Poses on a group, joined by measurements Z ≈ Xi⁻¹ Xj. The `objective` is "log", "chordal" or "g2o".

    Ids are integers from 0 to 2⁶⁴ - 1, and a pose needs no starting value. Noise is given as in `Problem.add`, per
    radian and with translation first. A single value stands for the whole batch of ids.

    >>> graph = hv.PoseGraph(SE2)
    >>> graph.add_edges([0, 1, 2], [1, 2, 3], SE2.from_xyangle([1, 0, np.pi / 2]), sigma=0.1, trusted=True)
    >>> graph.add_edges(3, 0, SE2.from_xyangle([1.1, 0, np.pi / 2]), sigma=0.1)
    >>> graph.solve()[2].translation.round(2)
    array([1.01, 1.04])
    """

    def __init__(self, group: type[G], objective: str = "log"):
        if not (isinstance(group, type) and issubclass(group, Group)):
            raise InputError(f"the group is {group!r:.80}; it must be one such as SE2, SE3 or SO(4)")
        _check_objective(objective)
        if not {"g2o": group in (SE2, SE3), "log": True, "chordal": has_chordal(group)}[objective]:
            groups = "SE2 and SE3" if objective == "g2o" else "SO(n) and SE(n)"
            raise InputError(f"the {objective} objective is for {groups}, not for {group}")
        self.group, self.objective = group, objective
        self._ids = {"pose": IdSet(), "landmark": IdSet()}  # all that are named
        self._given, self._fixed = IdSet(), IdSet()  # those that have a value, and those that keep it
        self._values: dict[str, list[tuple[np.ndarray, ...]]] = {"pose": [], "landmark": []}
        self._file: GraphFile | None = None
        self._read: list[Measurements] = []
        self._added: list[Measurements] = []
        self._count = 0

    @classmethod
    def read(
        cls, path: FilePath, objective: str = "g2o", repair: bool = False, ignore: str | Collection[str] = ()
    ) -> PoseGraph[Any]:
        """Read a g2o or TORO file. Its edges between consecutive ids are trusted.

        `repair` drops the translation-rotation terms of indefinite information, and `ignore` names tags to leave out.
        """
        _check_objective(objective)
        file = files.read(path, ignore=ignore, repair=repair, blocks_only=objective == "chordal")
        group: Any = SE2 if file.dimension == 2 else SE3
        graph = cls(group, objective)
        graph._file, graph._ids = file, {"pose": IdSet(file.pose_ids), "landmark": IdSet(file.point_ids)}
        graph._fixed.add(file.fixed.astype(np.uint64))
        graph._read = [files.measurements(file, records) for records in file.edges]
        graph._count = sum(map(len, file.edges))
        graph._give("pose", file.poses.ids[:, 0], files.elements(file.poses.values).params)
        graph._give("landmark", file.points.ids[:, 0], file.points.values)
        return graph

    def add_poses(self, ids: ArrayLike, poses: G) -> None:
        """Give poses their starting values, once each."""
        (ids,), X = id_batches(ids=ids), self._elements("poses", poses)
        self._give("pose", ids.ravel(), rows("poses", X.params, ids.shape, 1))

    def add_landmarks(self, ids: ArrayLike, points: ArrayLike) -> None:
        """Give landmarks their starting values, once each. They cannot share ids with poses."""
        (ids,) = id_batches(ids=ids)
        self._give("landmark", ids.ravel(), rows("points", self._points("points", points), ids.shape, 1))

    def add_edges(self, i: ArrayLike, j: ArrayLike, Z: G, *, trusted: ArrayLike = False, **noise: Any) -> None:
        """Add measurements Z ≈ Xi⁻¹ Xj, with `sigma=`, `covariance=` or `information=`.

        `robust=True` never rejects an edge that is `trusted`.
        """
        i, j = id_batches(i=i, j=j)
        if not every(i != j):
            raise InputError(f"an edge joins pose {i[i == j][0]} to itself; its ends must differ")
        self._add("edge", [i, j], self._elements("Z", Z), noise, trusted)

    def add_priors(self, ids: ArrayLike, Z: G | ArrayLike, **noise: Any) -> None:
        """Add measurements of whole poses or, if `Z` is an array, of their positions. Noise is as for edges."""
        if isinstance(Z, Group):
            self._add("prior", id_batches(ids=ids), self._elements("Z", Z), noise)
        else:
            self._add("position", id_batches(ids=ids), self._points("Z", Z), noise)

    def add_sightings(self, poses: ArrayLike, landmarks: ArrayLike, z: ArrayLike, **noise: Any) -> None:
        """Add measurements z ≈ X⁻¹ p of landmarks in the frames of poses, both by id. Noise is as for edges."""
        self._add("sighting", id_batches(poses=poses, landmarks=landmarks), self._points("z", z), noise)

    def fix(self, ids: ArrayLike) -> None:
        """Hold these poses or landmarks where they start."""
        ids = read_ids("ids", ids).ravel()
        if len(unknown := ids[~(self._ids["pose"].holds(ids) | self._ids["landmark"].holds(ids))]):
            raise InputError(f"cannot fix id {unknown[0]}: the graph has no such pose or landmark")
        self._fixed.add(ids)

    def solve(
        self,
        robust: bool = False,
        certify: bool = False,
        initial: PoseGraphResult[G] | None = None,
        callback: Callable[[PoseGraphResult[G]], Any] | None = None,
        max_iterations: int = 200,
        tolerance: float = 1e-8,
    ) -> PoseGraphResult[G]:
        """Minimise the objective, from the chordal guess unless the starting values are better.

        `robust` first rejects the loop closures that contradict the rest. `certify` adds a `Certificate`. `initial`
        is an earlier result, whose values replace the starting ones, unless fixed at a value given since. `callback`
        gets the result so far after each iteration, and stops the solve by returning True.
        """
        if initial is not None and not (isinstance(initial, PoseGraphResult) and type(initial.poses) is self.group):
            raise InputError(f"initial is {initial!r:.80}; it must be the result of a graph on {self.group}")
        network = self._network()
        state, known = self._state(initial)
        notes = self._file.notes.sentences() if self._file else []
        if missing := network.size - np.count_nonzero(known):
            notes.append(
                f"Filled in {counted(int(missing), 'missing starting value')} along the edges, odometry first."
            )
        start, options = filled(network, state, known), {"max_iterations": max_iterations, "tolerance": tolerance}
        return Solve(network, self._source(), start, initial is not None, notes, callback, options).run(robust, certify)

    def certify(self, poses: G) -> Certificate:
        """Test whether just these poses, in the order of their ids, minimise the chordal cost.

        They may differ from the graph's frame by a rigid motion, which must move a part's fixed poses as one.
        """
        network, X = self._network(), self._elements("poses", poses)
        if X.shape != network.ids.shape:
            raise InputError(f"poses has batch shape {X.shape}; the graph has {counted(len(network.ids), 'pose')}")
        start = filled(network, *self._state())
        return check(network, start._replace(poses=X), start)

    def write(self, path: FilePath) -> None:
        """Write the graph as it stands, unsolved, as a g2o file. Missing starting values are filled in."""
        network = self._network()
        start = filled(network, *self._state())
        self._source().write(path, network, start, np.empty(0, np.int64))

    def __repr__(self) -> str:
        counts = [counted(len(ids.sorted), role) for role, ids in self._ids.items() if ids or role == "pose"]
        return f"<{self.group} graph of {', '.join(counts)} and {counted(self._count, 'edge')}>"

    def __getstate__(self) -> dict[str, Any]:
        """Ids are stored as sorted arrays."""
        ids = {role: ids.sorted for role, ids in self._ids.items()}
        return self.__dict__ | {"_ids": ids, "_given": self._given.sorted, "_fixed": self._fixed.sorted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._ids = {role: IdSet(ids) for role, ids in state["_ids"].items()}
        self._given, self._fixed = IdSet(state["_given"]), IdSet(state["_fixed"])

    def _source(self) -> files.Source:
        return files.Source(self._file, tuple(self._added), self._given.sorted)

    def _network(self) -> Network:
        if not self._count:
            raise InputError("the graph has no edges, so there is nothing to solve")
        ids, point_ids = (ids.sorted for ids in self._ids.values())
        fixed = self._fixed.holds(np.append(ids, point_ids))
        self._added = joined(self._added)  # so that the next solve of a growing graph need not join them again
        return Network(self.group, self.objective, ids, point_ids, fixed, joined(self._read + self._added))

    def _state(self, initial: PoseGraphResult | None = None) -> tuple[State, np.ndarray]:
        """The values that were given, and a mask of the nodes that have one."""
        poses, known_poses = self._gathered("pose", self.group._identity(), initial)
        points, known_points = self._gathered("landmark", np.zeros(translation_size(self.group)), initial)
        return State(self.group._of(poses), points), np.concatenate([known_poses, known_points])

    def _gathered(self, role: str, default: np.ndarray, initial: PoseGraphResult | None) -> tuple[Any, np.ndarray]:
        if len(self._values[role]) > 1:
            self._values[role] = [tuple(map(np.concatenate, zip(*self._values[role], strict=True)))]
        batches = self._values[role] + ([self._earlier(role, initial)] if initial else [])
        changes = [(places(ids, self._ids[role].sorted), values) for ids, values in batches]
        known = np.zeros(len(self._ids[role].sorted), bool)
        for index, _ in changes:
            known[index] = True
        return overwritten(np.broadcast_to(default, (len(known), len(default))), changes), known

    def _earlier(self, role: str, result: PoseGraphResult) -> tuple[np.ndarray, np.ndarray]:
        """The ids and values that an earlier result hands on: not those that are fixed at a value given since."""
        ids, values = (result.ids, result.poses.params) if role == "pose" else (result.landmark_ids, result.landmarks)
        pinned = self._fixed.holds(ids) & self._given.holds(ids) & ~among(ids, result._setting.source.given)
        wanted = self._ids[role].holds(ids) & ~pinned
        return ids[wanted], values[wanted]

    def _give(self, role: str, ids: np.ndarray, values: np.ndarray) -> None:
        _refuse_clashes(ids, self._ids[OTHER[role]])
        if len(twice := self._given.common(ids)) or len(twice := repeated(ids)):
            raise InputError(f"{role} {twice[0]} is given a starting value twice")
        self._ids[role].add(ids)
        self._given.add(ids)
        self._values[role].append((ids, values))

    def _add(self, kind: Any, ends: list[np.ndarray], value: Any, noise: dict[str, Any], trusted: Any = True) -> None:
        batch, count, is_element = ends[0].shape, ends[0].size, isinstance(value, Group)
        values = rows("the measurement", value.params if is_element else value, batch, 1)
        if (mask := np.array(trusted)).dtype != bool:
            raise InputError(f"trusted is {trusted!r:.80}; it must be True, False or an array of them")
        trusted = rows("trusted", mask, batch, 0)
        W = information(f"{kind}s", batch, value.dof if is_element else values.shape[1], noise)
        if self.objective == "g2o" and W.shape[-1] == 6:
            W = to_g2o_units(W)
        W = spread(W[None], (count, *W.shape)) if W.ndim == 2 else unrepeated(rows("the noise", W, batch, 2))
        ids = np.array(ends).reshape(len(ends), count).T
        if kind == "sighting":
            _refuse_clashes(ids[:, 0], IdSet(distinct(ids[:, 1])))
            self._name(pose=ids[:, 0], landmark=ids[:, 1])
        else:
            self._name(pose=ids.ravel("K"))
        if count:
            offset = self.group.identity(count) if kind in ("prior", "sighting") else None
            value = self.group._of(values) if is_element else values
            positions = np.arange(self._count, self._count + count)
            self._added.append(Measurements(kind, ids, value, offset, W, positions, trusted))
            self._count += count

    def _name(self, **roles: np.ndarray) -> None:
        """Take in all these ids of poses and of landmarks, or none of them."""
        for role, ids in roles.items():
            _refuse_clashes(ids, self._ids[OTHER[role]])
        for role, ids in roles.items():
            self._ids[role].add(ids)

    def _elements(self, name: str, X: Any) -> Any:
        if type(X) is not self.group:
            raise InputError(f"{name} is {type(X).__name__}; this graph needs {self.group}")
        return self.group._of(read_value(X, name, scalar=False)[1])

    def _points(self, name: str, points: Any) -> np.ndarray:
        if not (d := translation_size(self.group)):
            raise InputError(f"positions and landmarks need a graph on SE(n), and this one is on {self.group}")
        kind, array = read_value(points, name, scalar=False)
        if kind.plain != (d,):
            raise InputError(f"{name} is {points!r:.80}; it must be an array whose last axis has length {d}")
        return array


def _check_objective(objective: Any) -> None:
    if not isinstance(objective, str) or objective not in OBJECTIVES:
        raise InputError(f"the objective is {objective!r:.80}; it must be one of {', '.join(OBJECTIVES)}")


def _refuse_clashes(ids: np.ndarray, others: IdSet) -> None:
    if len(clashes := others.common(ids)):
        raise InputError(f"id {clashes[0]} names both a pose and a landmark; they cannot share ids")
