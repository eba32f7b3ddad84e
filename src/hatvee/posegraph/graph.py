"""`PoseGraph`: poses and landmarks by id, and the measurements between them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from hatvee import storage
from hatvee.errors import InputError, every
from hatvee.formats import FilePath, GraphFile, to_g2o_units
from hatvee.formats.graph import among, distinct
from hatvee.formats.text import counted
from hatvee.groups import Group
from hatvee.groups.manifold import Description, describe, described
from hatvee.posegraph import arguments, files, stored
from hatvee.posegraph.arguments import id_batches, rows
from hatvee.posegraph.certificate import Certificate, check
from hatvee.posegraph.ids import NO_IDS, IdSet, read_ids
from hatvee.posegraph.network import Loss, Measurements, Network, State, ends_by_position, in_half_angles, joined
from hatvee.posegraph.nodes import Nodes, Values, refuse_clashes
from hatvee.posegraph.objectives import translation_size
from hatvee.posegraph.result import G, PoseGraphResult
from hatvee.posegraph.solving import Solve
from hatvee.posegraph.start import filled
from hatvee.solver import Graduated
from hatvee.storage import Fields, version1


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
        arguments.check_objective(objective)
        arguments.check_group(group, objective)
        self.group = group
        self.objective = objective
        self._nodes = Nodes()
        self._file: GraphFile | None = None
        self._read: list[Measurements] = []  # those of the file
        self._added: list[Measurements] = []
        self._count = 0  # of all measurements
        self._losses: list[Loss] = []

    @classmethod
    def read(
        cls,
        path: FilePath,
        format: str | None = None,
        repair: bool = False,
        ignore: str | Collection[str] = (),
        *,
        objective: str = "g2o",
    ) -> PoseGraph[Any]:
        """Read a g2o, TORO or iSAM file. Its edges between consecutive poses are trusted.

        `format` is "g2o", "toro", "isam" or "g2opy", and is needed only where the file does not show whose it is. The
        objective may stand in its place. `repair` drops the translation-rotation terms of indefinite information, and
        `ignore` names tags to leave out.
        """
        if format in ("log", "chordal") and objective == "g2o":
            objective = format
            format = None
        arguments.check_objective(objective)
        file = files.read(path, format, ignore=ignore, repair=repair, blocks_only=objective == "chordal")

        group: Any = files.GROUPS[file.space]
        graph = cls(group, objective)
        graph._set_measurements(file, [])
        graph._nodes = Nodes(file.pose_ids, file.point_ids)
        graph._nodes.fixed.add(file.fixed)
        for vertices in file.vertices:
            if vertices.kind.role == "pose":
                graph._nodes.give("pose", vertices.ids[:, 0], files.elements(vertices.kind, vertices.values).params)
            else:
                graph._nodes.give("landmark", vertices.ids[:, 0], vertices.values)
        return graph

    @property
    def ids(self) -> np.ndarray:
        """The poses' ids, rising, as uint64."""
        return self._nodes.named["pose"].sorted.copy()

    @property
    def poses(self) -> G:
        """The starting values, in the order of `ids`. Missing ones are composed along the edges, odometry first."""
        return self._start(self._network()).poses

    @property
    def edges(self) -> np.ndarray:
        """The ids `(m, 2)` at the ends of all edges, by position. A prior has its id twice; a landmark is second."""
        return ends_by_position(joined(self._read + self._added))

    # Building

    def add_poses(self, ids: ArrayLike, poses: G) -> None:
        """Give poses their starting values, once each."""
        (ids,) = id_batches(ids=ids)
        X = arguments.elements("poses", poses, self.group)
        self._nodes.give("pose", ids.ravel(), rows("poses", X.params, ids.shape, 1))

    def add_landmarks(self, ids: ArrayLike, points: ArrayLike) -> None:
        """Give landmarks their starting values, once each. They cannot share ids with poses."""
        (ids,) = id_batches(ids=ids)
        points = arguments.points("points", points, self.group)
        self._nodes.give("landmark", ids.ravel(), rows("points", points, ids.shape, 1))

    def add_edges(
        self, i: ArrayLike, j: ArrayLike, Z: G, *, trusted: ArrayLike = False, loss: Loss | None = None, **noise: Any
    ) -> None:
        """Add measurements Z ≈ Xi⁻¹ Xj, with `sigma=`, `covariance=` or `information=`, and a `loss` as in `Problem`.

        `robust=True` never rejects an edge that is `trusted`.
        """
        i, j = id_batches(i=i, j=j)
        if not every(i != j):
            raise InputError(f"an edge joins pose {i[i == j][0]} to itself; its ends must differ")
        self._add("edge", [i, j], arguments.elements("Z", Z, self.group), noise, loss, trusted)

    def add_priors(self, ids: ArrayLike, Z: G | ArrayLike, *, loss: Loss | None = None, **noise: Any) -> None:
        """Add measurements of whole poses or, if `Z` is an array, of their positions. Noise and loss are an edge's."""
        if isinstance(Z, Group):
            self._add("prior", id_batches(ids=ids), arguments.elements("Z", Z, self.group), noise, loss)
        else:
            self._add("position", id_batches(ids=ids), arguments.points("Z", Z, self.group), noise, loss)

    def add_sightings(
        self, poses: ArrayLike, landmarks: ArrayLike, z: ArrayLike, *, loss: Loss | None = None, **noise: Any
    ) -> None:
        """Add measurements z ≈ X⁻¹ p of landmarks in the frames of poses, both by id. Noise and loss are an edge's."""
        ends = id_batches(poses=poses, landmarks=landmarks)
        self._add("sighting", ends, arguments.points("z", z, self.group), noise, loss)

    def remove_edges(self, positions: ArrayLike) -> None:
        """Take out the edges, priors and sightings at these positions in `edges`, such as a result's `outliers`.

        Later ones move up, as in a list. A pose or landmark that nothing names any more goes too, unless it has a
        starting value or is fixed.

        >>> graph = hv.PoseGraph(SE2)
        >>> graph.add_edges([0, 0, 1], [1, 2, 2], SE2.identity())
        >>> graph.remove_edges([1])
        >>> graph.edges.tolist()
        [[0, 1], [1, 2]]
        """
        stays = np.ones(self._count, bool)
        stays[arguments.positions(positions, self._count)] = False
        new_position = np.cumsum(stays) - 1

        file = self._file
        if file is not None:
            edges = [records.chosen(stays[records.positions]) for records in file.edges]
            file = replace(file, edges=[r.relabelled(positions=new_position[r.positions]) for r in edges])
        added = [m.chosen(np.flatnonzero(stays[m.positions])) for m in joined(self._added)]
        self._set_measurements(file, [m._replace(positions=new_position[m.positions]) for m in added if len(m.ids)])

        used = np.concatenate([NO_IDS, *(m.ids.ravel() for m in self._read + self._added)])
        self._nodes.forget_unused(IdSet(distinct(used)))

    def fix(self, ids: ArrayLike) -> None:
        """Hold these poses or landmarks where they start."""
        self._nodes.fix(read_ids("ids", ids).ravel())

    # Solving and writing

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
        self._require_edges()
        network = self._network()
        source = self._source()
        state, known = self._given_state(initial)

        notes = source.notes()
        if not known.all():
            missing = counted(int(np.count_nonzero(~known)), "missing starting value")
            notes.append(f"Filled in {missing} along the edges, odometry first.")
        start = filled(network, state, known)
        options = {"max_iterations": max_iterations, "tolerance": tolerance}
        return Solve(network, source, start, initial is not None, notes, callback, options).run(robust, certify)

    def certify(self, poses: G) -> Certificate:
        """Test whether just these poses, in the order of their ids, minimise the chordal cost.

        They may differ from the graph's frame by a rigid motion, which must move a part's fixed poses as one.
        """
        self._require_edges()
        network = self._network()
        X = arguments.elements("poses", poses, self.group)
        if X.shape != network.ids.shape:
            raise InputError(f"poses has batch shape {X.shape}; the graph has {counted(len(network.ids), 'pose')}")
        start = self._start(network)
        return check(network, start._replace(poses=X), start)

    def write(self, path: FilePath) -> None:
        """Write the graph as it stands, unsolved, as a g2o file. Missing starting values are filled in."""
        network = self._network()
        self._source().write(path, network, self._start(network), left_out=np.empty(0, np.int64))

    def __repr__(self) -> str:
        nodes = counted(len(self._nodes.named["pose"].sorted), "pose")
        if landmarks := self._nodes.named["landmark"]:
            nodes += f", {counted(len(landmarks.sorted), 'landmark')}"
        return f"<{self.group} graph of {nodes} and {counted(self._count, 'edge')}>"

    def __reduce__(self) -> storage.Record:
        nodes = self._nodes
        return storage.record(
            "PoseGraph",
            2,
            group=describe(self.group),
            objective=self.objective,
            ids=nodes.named["pose"].sorted,
            landmark_ids=nodes.named["landmark"].sorted,
            fixed_ids=nodes.fixed.sorted,
            values=[(role, *batch) for role in nodes.named for batch in nodes.values(role)],
            file=stored.file_fields(self._file),
            added=[stored.measurements_fields(m) for m in joined(self._added)],
            losses=[stored.loss_fields(loss) for loss in self._losses],
        )

    __setstate__ = version1.upgrade

    # What a solve is given

    def _require_edges(self) -> None:
        if not self._count:
            raise InputError("the graph has no edges, so there is nothing to solve")

    def _source(self) -> files.Source:
        return files.Source(self._file, tuple(self._added), self._nodes.given.sorted)

    def _network(self) -> Network:
        ids = self._nodes.named["pose"].sorted
        landmark_ids = self._nodes.named["landmark"].sorted
        fixed = self._nodes.fixed.holds(np.concatenate([ids, landmark_ids]))
        self._added = joined(self._added)  # so that the next solve of a growing graph need not join them again
        measurements = joined(self._read + self._added)
        objective = files.objective_for(self._file, self.objective)
        return Network(self.group, objective, ids, landmark_ids, fixed, measurements, tuple(self._losses))

    def _start(self, network: Network) -> State:
        return filled(network, *self._given_state(None))

    def _given_state(self, earlier: PoseGraphResult[G] | None) -> tuple[State, np.ndarray]:
        """The values that were given or that an earlier result hands on, and a mask of the nodes that have one."""
        newer_poses = None
        newer_points = None
        if earlier is not None:
            newer_poses = self._handed_on("pose", Values(earlier.ids, earlier.poses.params), earlier)
            newer_points = self._handed_on("landmark", Values(earlier.landmark_ids, earlier.landmarks), earlier)
        poses, known_poses = self._nodes.start("pose", self.group.identity().params, newer_poses)
        points, known_points = self._nodes.start("landmark", np.zeros(translation_size(self.group)), newer_points)
        return State(self.group._of(poses), points), np.concatenate([known_poses, known_points])

    def _handed_on(self, role: str, values: Values, earlier: PoseGraphResult[G]) -> Values:
        """An earlier result's values, without those that have since been given another value and fixed."""
        nodes = self._nodes
        given_since = nodes.given.holds(values.ids) & ~among(values.ids, earlier._setting.source.given)
        wanted = nodes.named[role].holds(values.ids) & ~(given_since & nodes.fixed.holds(values.ids))
        return Values(values.ids[wanted], values.rows[wanted])

    # Measurements

    def _set_measurements(self, file: GraphFile | None, added: list[Measurements]) -> None:
        self._file = file
        self._read = [] if file is None else files.measurements(file, self.objective)
        self._added = added
        self._count = sum(len(m.ids) for m in self._read + added)

    def _add(
        self,
        kind: str,
        ends: list[np.ndarray],
        value: Any,
        noise: dict[str, Any],
        loss: Loss | None,
        trusted: ArrayLike = True,
    ) -> None:
        """Check everything first, so that a refusal leaves the graph as it was."""
        batch = ends[0].shape
        count = ends[0].size
        if isinstance(value, Group):
            dof = value.dof
            value = self.group._of(rows("the measurement", value.params, batch, 1))
        else:
            dof = value.shape[-1]
            value = rows("the measurement", value, batch, 1)
        trusted = arguments.mask("trusted", trusted, batch)
        W = arguments.information(f"{kind}s", batch, dof, noise)
        if dof == 6 and in_half_angles(self.group, files.objective_for(self._file, self.objective)):
            W = to_g2o_units(W)
        W = arguments.one_for_each(W, batch)
        has_loss = arguments.rows_with_loss(loss, batch)

        ids = np.array(ends).reshape(len(ends), count).T
        if kind == "sighting":
            refuse_clashes(ids[:, 0], IdSet(distinct(ids[:, 1])))
            self._nodes.name(pose=ids[:, 0], landmark=ids[:, 1])
        else:
            self._nodes.name(pose=ids.ravel("K"))
        if not count:
            return

        offset = self.group.identity(count) if kind in ("prior", "sighting") else None
        positions = np.arange(self._count, self._count + count)
        loss_numbers = None if has_loss is None else has_loss * self._number_of(loss)
        self._added.append(Measurements(kind, ids, value, offset, W, positions, trusted, loss_numbers))
        self._count += count

    def _number_of(self, loss: Any) -> int:
        """Equal losses share a number, so that edges which are added one by one still make one term."""
        if isinstance(loss, Graduated):
            loss = replace(loss, trusted=False)  # its trusted rows are plain squares
        known = [stored.loss_fields(other) for other in self._losses]
        if stored.loss_fields(loss) in known:
            return known.index(stored.loss_fields(loss)) + 1
        self._losses.append(loss)
        return len(self._losses)


@storage.reader("PoseGraph", 2)
def _read_graph(
    group: Description,
    objective: str,
    ids: np.ndarray,
    landmark_ids: np.ndarray,
    fixed_ids: np.ndarray,
    values: list[tuple[str, np.ndarray, np.ndarray]],
    file: Fields | None,
    added: list[Fields],
    losses: list[Fields],
) -> PoseGraph[Any]:
    graph = PoseGraph(described(group), objective)
    graph._nodes = Nodes(ids, landmark_ids)
    graph._nodes.fixed.add(fixed_ids)
    for role, given_ids, given_rows in values:
        graph._nodes.give(role, given_ids, given_rows)
    graph._set_measurements(stored.file_from(file), [stored.measurements_from(m) for m in added])
    graph._losses = [stored.loss_from(loss) for loss in losses]
    return graph
