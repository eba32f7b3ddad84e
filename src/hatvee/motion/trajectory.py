"""Elements at times, with the geodesics between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NoReturn

import numpy as np

from hatvee import formats
from hatvee.calculus import Scalar
from hatvee.errors import InputError
from hatvee.expr import Traced
from hatvee.formats.stamps import MAX_NANOSECONDS
from hatvee.groups import SE3, SE23, Group
from hatvee.groups.manifold import Array
from hatvee.lazy import lazy
from hatvee.motion import evaluation, files
from hatvee.motion.evaluation import Alignment, PoseErrors, Unit
from hatvee.motion.integration import G, batch_of
from hatvee.motion.times import floats, in_order, lookup, number, require_inside, seconds, to_seconds, to_stamps
from hatvee.runtime import Formula, as_array

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    """(n, 3) in the world's frame, from a EuRoC file or from poses in SE23; otherwise None."""
    biases: np.ndarray | None
    """(n, 6) of the gyroscope and the accelerometer, from a EuRoC file; otherwise None."""

    def __init__(self, times: Array, poses: G | Sequence[G]):
        times = seconds(times, "times")
        self._fill(to_stamps(times), times, _checked(poses, len(times)))

    def _fill(
        self, stamps: np.ndarray, times: np.ndarray, poses: G, velocities: Any = None, biases: Any = None
    ) -> Trajectory[G]:
        order = None if in_order(stamps) and in_order(times) else np.lexsort((times, stamps))
        velocities = poses.velocity if isinstance(poses, SE23) else velocities
        vars(self).update(
            stamps=_frozen(stamps, order),
            times=_frozen(times, order),
            poses=poses if order is None else poses[order],
            velocities=_frozen(velocities, order),
            biases=_frozen(biases, order),
        )
        return self

    @classmethod
    def _of(cls, *columns: Any) -> Trajectory[Any]:
        return cls.__new__(cls)._fill(*columns)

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

    # Files

    @classmethod
    def read(cls, file: formats.FilePath, format: str = "tum", *, time_unit: str | None = None) -> Trajectory[SE3]:
        """Read a "tum", "kitti" or "euroc" file. KITTI has no times, so its rows get 0, 1, 2, ...

        `time_unit` ("s", "ms", "us" or "ns") is for stamps that are not in the format's own unit.

        >>> hv.Trajectory.read("missing.txt")
        Traceback (most recent call last):
        hatvee.errors.InputError: missing.txt: cannot be read: No such file or directory
        """
        raw = formats.read_trajectory(file, format, time_unit=time_unit)
        stamps = to_stamps(np.arange(float(len(raw.positions)))) if raw.stamps is None else raw.stamps
        return cls._of(stamps, to_seconds(stamps), files.poses_of(raw), raw.velocities, raw.biases)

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
        dt, end = times[1:] - times[:-1], 1 + poses.param_size
        table = np.zeros((len(times), end + poses.dof))
        table[:, 0], table[:, 1:end] = times, poses.params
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
        return self._of(stamps, to_seconds(stamps), self.poses, self.velocities, self.biases)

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
        return evaluation.pairs(self.times, other.times, tolerance)

    def alignment(self, reference: Trajectory[Any], scale: bool = False, *, tolerance: float = 0.01) -> Alignment:
        """The rigid motion, and with `scale` the scale, that brings paired positions nearest to the reference's.

        >>> path = hv.Trajectory([0, 1], SE2.from_xyangle([[0, 0, 0], [1, 0, 0]]))
        >>> path.alignment(hv.Trajectory([0, 1], hv.Rn(2).exp([[0, 0], [3, 0]])), scale=True).scale
        3.0
        """
        mine, theirs = self._pairs(reference, tolerance)
        return evaluation.alignment(self.poses[mine], reference.poses[theirs], scale)

    def align(self, reference: Trajectory[Any], scale: bool = False, *, tolerance: float = 0.01) -> Trajectory[G]:
        """The whole trajectory, moved into the reference's world by its `alignment`.

        >>> truth = hv.Trajectory(range(9), SE3.random(9))
        >>> moved = hv.Trajectory(truth.times, SE3.random() @ truth.poses)
        >>> bool(moved.align(truth).poses.approx_equal(truth.poses).all())
        True
        """
        found = self.alignment(reference, scale, tolerance=tolerance)
        velocities = self.velocities
        if velocities is not None:
            velocities = found.transform.rotation.apply(found.scale * velocities)
        return self._of(self.stamps, self.times, found.apply(self.poses), velocities, self.biases)

    def absolute_error(self, reference: Trajectory[Any], *, tolerance: float = 0.01) -> PoseErrors:
        """How far each paired pose is from the reference's, as they stand: `align` first if their worlds differ.

        >>> path = hv.Trajectory([0], SE2.from_xyangle([[3, 4, 0]]))
        >>> path.absolute_error(hv.Trajectory([0], SE2.identity(1))).translation_rmse
        5.0
        """
        mine, theirs = self._pairs(reference, tolerance)
        return evaluation.errors(self.times[mine], self.poses[mine], reference.poses[theirs])

    def relative_error(
        self, reference: Trajectory[Any], delta: float = 1, unit: Unit = "frames", *, tolerance: float = 0.01
    ) -> PoseErrors:
        """The error of the motion from each paired pose to the one `delta` "frames", "seconds" or "metres" later.

        Metres are measured along the reference. A span that is more than 10% off `delta` is left out.

        >>> path = hv.Trajectory(range(3), SE2.from_xyangle([[5, 0, 0], [6, 0, 0], [8, 0, 0]]))
        >>> path.relative_error(hv.Trajectory(range(3), SE2.identity(3))).translation
        array([1., 2.])
        """
        mine, theirs = self._pairs(reference, tolerance)
        times, X, Y = self.times[mine], self.poses[mine], reference.poses[theirs]
        i, j = evaluation.spans(times, Y, delta, unit)
        return evaluation.errors(times[i], X[i].between(X[j]), Y[i].between(Y[j]))

    def plot(
        self,
        file: formats.FilePath | None = None,
        *,
        reference: Trajectory[Any] | None = None,
        title: str = "",
        tolerance: float = 0.01,
    ) -> Figure:
        """Draw the path from above, beside its coordinates over time or its distance from `reference`.

        It returns the Matplotlib figure, and saves it if `file` is given.

        >>> len(hv.Trajectory(range(9), SE3.random(9)).plot().axes)
        2
        """
        from hatvee.formats.picture import write_picture
        from hatvee.motion import drawing

        positions = evaluation.positions(self.poses)
        if reference is None:
            figure = drawing.path_figure(self.times, positions, title)
        else:
            mine, theirs = self._pairs(reference, tolerance)
            truth = evaluation.positions(reference.poses)
            figure = drawing.comparison_figure(self.times, positions, truth, mine, theirs, title)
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
        columns = self.stamps, self.times, self.poses, self.velocities, self.biases
        return self._of(*(None if column is None else column[rows] for column in columns))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a trajectory's {name} cannot be set; make a new one with hv.Trajectory(times, poses)")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self.stamps, self.times, self.poses, self.velocities, self.biases)

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self):,} {type(self.poses)}, from {self.times[0]} to {self.times[-1]} s>"


def _checked(given: G | Sequence[G], count: int) -> G:
    poses = batch_of(given, "poses")
    if poses.shape != (count,) or type(poses.params) is not np.ndarray:
        raise InputError(
            f"the poses have shape {poses.shape} and hold a {type(poses.params).__name__}; "
            f"for {count} times they must have shape ({count},), in NumPy"
        )
    floats(poses.params, "poses.params")
    return poses


def _frozen(column: Any, order: np.ndarray | None) -> Any:
    if column is not None:
        column = column.copy() if order is None else column.take(order, axis=0)
        column.setflags(write=False)
    return column


@cache
def _follow(group: type[Group]) -> Formula:
    """X(t) = Xₖ ⊕ (t - tₖ) vₖ, from a row of the table."""
    end = 1 + group.param_size
    return group._formula("at", lambda row, t: group._of(row[1:end]) + (t - row[0]) * row[end:], (end + group.dof,), ())
