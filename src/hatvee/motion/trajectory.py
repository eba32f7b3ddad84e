"""Elements at times, with the geodesics between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NoReturn

import numpy as np

from hatvee import formats, storage
from hatvee.errors import InputError
from hatvee.expr import Traced
from hatvee.formats.stamps import MAX_NANOSECONDS
from hatvee.groups import SE3, SE23, Group
from hatvee.groups.access import formula_on
from hatvee.groups.manifold import Array
from hatvee.groups.rotation import Rotation
from hatvee.lazy import lazy
from hatvee.motion import evaluation, files
from hatvee.motion.alignment import best_fit, by_first_pose
from hatvee.motion.elements import G, batch_of
from hatvee.motion.evaluation import Alignment, PoseErrors, Unit
from hatvee.motion.times import floats, in_order, lookup, number, require_inside, seconds, to_seconds, to_stamps
from hatvee.runtime import Formula, as_array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hatvee.calculus import Scalar


class Trajectory(Generic[G]):
    """n elements of any group at n times in seconds. Rows are put in order of time, and repeated times are kept.

    It is immutable. Indexing with a slice, a mask or an array of rows gives a trajectory.

    >>> path = hv.Trajectory([0, 2], SE2.from_xyangle([[0, 0, 0], [4, 0, 0]]))
    >>> path.at(0.5).translation
    array([1., 0.])
    """

    times: np.ndarray
    """(n,) seconds."""
    stamps: np.ndarray
    """(n,) the times in int64 nanoseconds, which hold every digit of a file's."""
    poses: G
    """(n,) the elements."""
    velocities: np.ndarray | None
    """(n, 3) in the world's frame, from a file that has them or from poses in SE23; otherwise None."""
    biases: np.ndarray | None
    """(n, 6) of the gyroscope and the accelerometer, from a file that has them; otherwise None."""
    has_times: bool
    """False if the file had no times, as KITTI's have none. `times` then holds the numbers of the frames."""

    def __init__(self, times: Array, poses: G | Sequence[G]):
        times = seconds(times, "times")
        vars(self).update(vars(self._of(to_stamps(times), times, _checked(poses, len(times)))))

    @classmethod
    def _of(
        cls,
        stamps: np.ndarray,
        times: np.ndarray,
        poses: Group,
        velocities: np.ndarray | None = None,
        biases: np.ndarray | None = None,
        has_times: bool = True,
    ) -> Trajectory[Any]:
        """The trajectory of columns that are known to be valid. Pickles of version 1 call this by name."""
        order = None if in_order(stamps) and in_order(times) else np.lexsort((times, stamps))
        if isinstance(poses, SE23):
            velocities = poses.velocity
        path = cls.__new__(cls)
        vars(path).update(
            stamps=_frozen(stamps, order),
            times=_frozen(times, order),
            poses=poses if order is None else poses[order],
            velocities=_frozen(velocities, order),
            biases=_frozen(biases, order),
            has_times=has_times,
        )
        return path

    @classmethod
    def from_stamps(cls, stamps: Array, poses: G | Sequence[G]) -> Trajectory[G]:
        """The trajectory with these integer nanoseconds, kept exactly.

        >>> hv.Trajectory.from_stamps([1403715529112143517], SE3.identity(1)).stamps
        array([1403715529112143517])
        """
        stamps = np.asarray(stamps)
        if stamps.dtype.kind not in "iu" or stamps.ndim != 1 or not stamps.size:
            found = f"dtype {stamps.dtype} and shape {stamps.shape}"
            raise InputError(f"the stamps have {found}; they must be n > 0 integers of nanoseconds")
        if (far := abs(stamps.astype(np.float64)) > MAX_NANOSECONDS).any():
            raise InputError(f"the stamps reach {stamps[far][0]} ns; they must be within 291 years of zero")
        stamps = stamps.astype(np.int64)
        return cls._of(stamps, to_seconds(stamps), _checked(poses, len(stamps)))

    @classmethod
    def from_frames(cls, poses: G | Sequence[G], frames: Array = None) -> Trajectory[G]:
        """The trajectory of poses that have no times. Their frames are numbered 0, 1, 2, ... unless `frames` is given.

        >>> hv.Trajectory.from_frames(SE3.identity(3))
        <Trajectory of 3 SE3, from frame 0 to 2>
        """
        poses = batch_of(poses, "poses")
        frames = seconds(np.arange(len(poses)) if frames is None else frames, "frames")
        return cls._of(to_stamps(frames), frames, _checked(poses, len(frames)), has_times=False)

    # Files

    @classmethod
    def read(
        cls,
        file: formats.FilePath,
        format: str | None = None,
        *,
        columns: str | Sequence[str] | None = None,
        time_unit: str | None = None,
        topic: str | None = None,
        progress: formats.Progress | None = None,
    ) -> Trajectory[SE3]:
        """Read a table or a ROS bag. Positions alone give elements of Rn(3), and rotations alone of SO3.

        A table's header gives its columns and units, and without one its own evidence does. Where that leaves a doubt,
        give `format` ("tum", "kitti" or "euroc"), `columns` (such as "t x y z qw qx qy qz", with `_` for a column to
        skip) or `time_unit` ("s", "ms", "us" or "ns").

        A bag needs a `topic` if several have poses. "/tf:map.base_link" is the frame base_link in the frame map.
        `progress(done, total)` is called as its messages are read.

        >>> hv.Trajectory.read("missing.txt")
        Traceback (most recent call last):
        hatvee.errors.InputError: missing.txt: cannot be read: No such file or directory
        """
        if formats.is_bag(file):
            files.refuse_options(file, "a bag", format=format, columns=columns, time_unit=time_unit)
            return cls._from_links(formats.read_bag_poses(file, topic, progress), file)
        files.refuse_options(file, "a table", topic=topic)
        return cls._from_file(formats.read_trajectory(file, format, columns=columns, time_unit=time_unit))

    @classmethod
    def _from_file(cls, raw: formats.TrajectoryFile) -> Trajectory[Any]:
        poses = files.poses_of(raw)
        stamps = to_stamps(np.arange(float(len(poses)))) if raw.stamps is None else raw.stamps
        return cls._of(stamps, to_seconds(stamps), poses, raw.velocities, raw.biases, raw.stamps is not None)

    @classmethod
    def _from_links(cls, links: list[formats.Link], file: formats.FilePath) -> Trajectory[Any]:
        """The product of the links, at the stamps of the one that has the most while all are known."""
        paths = [cls._from_file(link.poses) for link in links]
        if len(links) == 1 and not links[0].is_inverted:
            return paths[0]
        moving = [path for path, link in zip(paths, links, strict=True) if not link.is_static] or paths[:1]
        start = max(path.stamps[0] for path in moving)
        end = min(path.stamps[-1] for path in moving)
        stamps = max((path.stamps[(start <= path.stamps) & (path.stamps <= end)] for path in moving), key=len)
        if not len(stamps):
            raise formats.refusal(file, None, "the transforms between the two frames are never known at the same time")

        times = to_seconds(stamps)
        poses = SE3.identity(len(stamps))
        for path, link in zip(paths, links, strict=True):
            factor = path.poses[-1] if link.is_static else path.at(times)
            poses = poses @ (factor.inverse() if link.is_inverted else factor)
        return cls._of(stamps, times, poses)

    def write(self, file: formats.FilePath, format: str = "tum") -> None:
        """Write poses in SE2, SE3 or SE23 as "tum", "kitti" or "euroc", with all that the format can hold.

        >>> import os
        >>> hv.Trajectory([0, 1], SE3.identity(2)).write(os.devnull)
        """
        fields = files.fields_of(self.stamps, self.poses, self.velocities, self.biases, format)
        formats.write_trajectory(file, fields, format)

    # Between the rows

    def at(self, t: Scalar) -> G:
        """The elements at times of any shape, along the geodesic between the rows on either side.

        A time outside the trajectory raises, and a repeated time gives its last row. In a traced function, t may be
        traced: its rows are then found anew at each evaluation, and the result is differentiable in it.

        >>> path = hv.Trajectory([0, 2], SO2.from_angle([0, 1]))
        >>> hv.jacobian(lambda t: path.at(t))(0.5)
        array([0.5])
        """
        t = as_array(t, "Trajectory.at")
        rows = self._lookup(t) if type(t) is Traced else self._rows(np.asarray(t))
        return self.poses._of(_follow(type(self.poses)).call(rows, t))

    def _rows(self, t: np.ndarray) -> np.ndarray:
        require_inside(t, self.times[0], self.times[-1], "Trajectory.at")
        return self._table.take(self.times[1:].searchsorted(t, "right"), axis=0)

    @lazy
    def _table(self) -> np.ndarray:
        """Each row's time, element, and velocity up to the next. The last row keeps the velocity that led to it."""
        times, poses = self.times, self.poses
        dt = np.diff(times)
        end = 1 + poses.param_size
        table = np.zeros((len(times), end + poses.dof))
        table[:, 0] = times
        table[:, 1:end] = poses.params
        np.divide(poses[1:] - poses[:-1], dt[:, None], out=table[:-1, end:], where=dt[:, None] > 0)
        table[-1, end:] = table[times.searchsorted(times[-1]) - 1, end:]
        return table

    @lazy
    def _lookup(self) -> Formula:
        return lookup(self._rows, self._table.shape[1])

    def shift(self, offset: float) -> Trajectory[G]:
        """The same poses, `offset` seconds later. The sum is taken on the stamps, so it loses no nanosecond.

        >>> hv.Trajectory.from_stamps([1403715529112143517], SE3.identity(1)).shift(-1403715529).times
        array([0.11214352])
        """
        offset = number(offset, "the offset")
        seconds([offset, self.times[0] + offset, self.times[-1] + offset], "the offset, with the shifted ends,")
        stamps = self.stamps + to_stamps(np.array(offset))
        return self._of(stamps, to_seconds(stamps), self.poses, self.velocities, self.biases, self.has_times)

    # Against a reference

    def pair(self, other: Trajectory[Any], tolerance: float = 0.01) -> tuple[Trajectory[G], Trajectory[Any]]:
        """The rows of both that belong together: each of the shorter, with its nearest within `tolerance` seconds.

        >>> a, b = hv.Trajectory([0, 1], SE2.identity(2)).pair(hv.Trajectory([0.5, 0.998, 1.5], SE2.identity(3)))
        >>> a.times, b.times
        (array([1.]), array([0.998]))
        """
        mine, theirs = self._pairs(other, tolerance)
        return self[mine], other[theirs]

    def _pairs(self, other: Trajectory[Any], tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(other, Trajectory):
            raise InputError(f"the reference has the type {type(other).__name__}; it must be a Trajectory")
        # Times that are whole numbers are frames by another name, unless they count as many plain rows.
        timed, framed = (self, other) if self.has_times else (other, self)
        are_rows = np.array_equal(framed.times, timed.times - timed.times[0])
        are_frames = not are_rows and np.array_equal(timed.times, np.rint(timed.times))
        if self.has_times == other.has_times or are_frames:
            return evaluation.pairs(self.times, other.times, tolerance)
        if len(self) != len(other):
            raise InputError(
                f"one trajectory has no times, and they have {len(self):,} and {len(other):,} poses; to pair row by "
                "row they must have as many, or else give it times with hv.Trajectory(times, path.poses)"
            )
        return np.arange(len(self)), np.arange(len(other))

    def alignment(
        self, reference: Trajectory[Any], scale: bool = False, *, origin: bool = False, tolerance: float = 0.01
    ) -> Alignment:
        """The rigid motion, and with `scale` the scale, that brings paired positions nearest to the reference's.

        With `origin`, the motion is instead the one that puts the first paired pose on the reference's.

        >>> path = hv.Trajectory([0, 1], SE2.from_xyangle([[0, 0, 0], [1, 0, 0]]))
        >>> path.alignment(hv.Trajectory([0, 1], hv.Rn(2).exp([[0, 0], [3, 0]])), scale=True).scale
        3.0
        """
        mine, theirs = self._pairs(reference, tolerance)
        fit = by_first_pose if origin else best_fit
        return fit(self.poses[mine], reference.poses[theirs], scale)

    def align(
        self, reference: Trajectory[Any], scale: bool = False, *, origin: bool = False, tolerance: float = 0.01
    ) -> Trajectory[G]:
        """The whole trajectory, moved into the reference's world by its `alignment`.

        >>> truth = hv.Trajectory(range(9), SE3.random(9))
        >>> moved = hv.Trajectory(truth.times, SE3.random() @ truth.poses)
        >>> bool(moved.align(truth).poses.approx_equal(truth.poses).all())
        True
        """
        return moved_by(self.alignment(reference, scale, origin=origin, tolerance=tolerance), self)

    def absolute_error(self, reference: Trajectory[Any], *, tolerance: float = 0.01) -> PoseErrors:
        """How far each paired pose is from the reference's, as they stand: `align` first if their worlds differ.

        >>> path = hv.Trajectory([0], SE2.from_xyangle([[3, 4, 0]]))
        >>> path.absolute_error(hv.Trajectory([0], SE2.identity(1))).translation_rmse
        5.0
        """
        mine, theirs = self._pairs(reference, tolerance)
        return evaluation.absolute_errors(self.times[mine], self.poses[mine], reference.poses[theirs])

    def relative_error(
        self, reference: Trajectory[Any], delta: float = 1, unit: Unit = "frames", *, tolerance: float = 0.01
    ) -> PoseErrors:
        """The error of the motion from each paired pose to the one `delta` "frames", "seconds" or "metres" later.

        The units may be written "f", "s", and "meters" or "m". Metres are measured along the reference.
        A span that is more than 10% off `delta` is left out.

        >>> path = hv.Trajectory(range(3), SE2.from_xyangle([[5, 0, 0], [6, 0, 0], [8, 0, 0]]))
        >>> path.relative_error(hv.Trajectory(range(3), SE2.identity(3))).translation
        array([1., 2.])
        """
        mine, theirs = self._pairs(reference, tolerance)
        times = self.times[mine]
        truth = reference.poses[theirs]
        unit = evaluation.unit_name(unit)
        if unit == "seconds" and not (self.has_times or reference.has_times):
            raise InputError("the unit is seconds, but the trajectories have no times; it must be frames or metres")
        clock = times if self.has_times else reference.times[theirs]
        first, last = evaluation.spans(clock, truth, delta, unit)
        return evaluation.relative_errors(times, self.poses[mine], truth, first, last)

    def plot(
        self,
        file: formats.FilePath | None = None,
        *,
        reference: Trajectory[Any] | None = None,
        title: str = "",
        tolerance: float = 0.01,
    ) -> Figure:
        """Draw the path from above, beside its coordinates over time or its errors against `reference`.

        Rotations alone have no map. It returns the Matplotlib figure, and saves it if `file` is given.

        >>> len(hv.Trajectory(range(9), SE3.random(9)).plot().axes)
        2
        """
        from hatvee.formats.picture import write_picture
        from hatvee.motion import drawing

        if reference is None:
            figure = drawing.path_figure(self.times, self.poses, self.has_times, title)
        else:
            errors = self.absolute_error(reference, tolerance=tolerance)
            estimate = drawing.Estimate("estimate", self.poses, errors, self.has_times)
            figure = drawing.comparison_figure(reference.poses, [estimate], title)
        if file is not None:
            write_picture(file, figure)
        return figure

    # The rows

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: Any) -> Trajectory[G]:
        rows = np.arange(len(self))[index]
        if rows.ndim != 1 or not rows.size:
            raise InputError(
                f"the index {index!r:.80} picks the shape {rows.shape}; a trajectory needs a row of one or more "
                "poses, and a single one is path.poses[k]"
            )
        velocities = None if self.velocities is None else self.velocities[rows]
        biases = None if self.biases is None else self.biases[rows]
        return self._of(self.stamps[rows], self.times[rows], self.poses[rows], velocities, biases, self.has_times)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a trajectory's {name} cannot be set; make a new one with hv.Trajectory(times, poses)")

    def __reduce__(self) -> storage.Record:
        return storage.record(
            "Trajectory",
            2,
            stamps=self.stamps,
            times=self.times,
            poses=self.poses,
            velocities=self.velocities,
            biases=self.biases,
            has_times=self.has_times,
        )

    def __repr__(self) -> str:
        first, last = self.times[0], self.times[-1]
        span = f"{first} to {last} s" if self.has_times else f"frame {first:.15g} to {last:.15g}"
        return f"<Trajectory of {len(self):,} {type(self.poses)}, from {span}>"


storage.reader("Trajectory", 2)(Trajectory._of)


def moved_by(alignment: Alignment, path: Trajectory[G]) -> Trajectory[G]:
    """The trajectory in the world of the reference that this alignment was found for."""
    transform, scale = alignment
    velocities = path.velocities
    if velocities is not None:
        turn = transform if isinstance(transform, Rotation) else transform.rotation
        velocities = turn.apply(scale * velocities)
    return path._of(path.stamps, path.times, alignment.apply(path.poses), velocities, path.biases, path.has_times)


def _checked(given: G | Sequence[G], count: int) -> G:
    poses = batch_of(given, "poses")
    if poses.shape != (count,) or type(poses.params) is not np.ndarray:
        raise InputError(
            f"the poses have shape {poses.shape} and hold a {type(poses.params).__name__}; "
            f"for {count} times they must have shape ({count},), in NumPy"
        )
    floats(poses.params, "poses.params")
    return poses


def _frozen(column: np.ndarray | None, order: np.ndarray | None) -> np.ndarray | None:
    """A read-only copy, with its rows in this order."""
    if column is None:
        return None
    column = column.copy() if order is None else column.take(order, axis=0)
    column.setflags(write=False)
    return column


@cache
def _follow(group: type[Group]) -> Formula:
    """X(t) = Xₖ ⊕ (t - tₖ) vₖ, from a row of the table."""
    end = 1 + group.param_size

    def follow(row: Array, t: Array) -> Group:
        return group._of(row[1:end]) + (t - row[0]) * row[end:]

    return formula_on(group, "at", follow, (end + group.dof,), ())
