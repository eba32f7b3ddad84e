"""IMU preintegration on SE₂(3).

Sample k is held from `times[k]` to `times[k + 1]`, and that motion is integrated exactly. With the increment Υ of
an interval of length T, a state moves as X ↦ fall(g, T) coast(X, T) Υ. A bias is (gyroscope, accelerometer).
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable
from typing import Any

import numpy as np

from hatvee import storage
from hatvee.calculus import Matrix, Scalar, Vector
from hatvee.errors import InputError, every
from hatvee.groups import SE23, Manifold
from hatvee.groups.access import formula_on, raw_params, require_element
from hatvee.groups.manifold import Array
from hatvee.groups.rn import Translation
from hatvee.motion.gaps import gap_variances
from hatvee.motion.increments import coast, increments
from hatvee.motion.times import floats, ordered_seconds, require_inside
from hatvee.runtime import as_array


class Preintegrated(namedtuple("Preintegrated", ["delta", "dt", "cov", "bias", "bias_jacobian"])):
    """What `preintegrate` returns: a batch of m intervals, which `len` counts and an index picks from.

    It unpacks into its five fields as a named tuple does, and so a traced function gets one row of each.

    >>> pre = hv.preintegrate([0, 2], gyro=np.zeros((2, 3)), accel=np.ones((2, 3)), gyro_density=1, accel_density=1)
    >>> pre.delta.velocity, pre.dt, pre.cov.shape
    (array([[2., 2., 2.]]), array([2.]), (1, 9, 9))
    """

    __slots__ = ()

    delta: SE23  # (m,) the increments Υ, without gravity, in the body's frame at the interval's start
    dt: Scalar  # (m,) seconds
    cov: Matrix  # (m, 9, 9) of delta, on the right, in the order position, rotation, velocity
    bias: Vector  # (m, 6) what was taken off the samples
    bias_jacobian: Matrix  # (m, 9, 6) of delta, on the right

    def predict(self, X: SE23, gravity: Array, bias: Array = None) -> SE23:
        """The state at each interval's end, from X at its start. Another `bias` acts to first order.

        >>> zeros = np.zeros((2, 3))
        >>> pre = hv.preintegrate([0, 1], gyro=zeros, accel=zeros, gyro_density=1, accel_density=1)
        >>> pre.predict(hv.SE23.identity(), gravity=[0, 0, -10]).translation
        array([[ 0.,  0., -5.]])
        """
        bias = self.bias if bias is None else _vectors(bias)
        if type(X) is not SE23:
            _check_prediction(X, gravity, bias)
        try:
            return _predict.make(
                raw_params(self.delta), self.dt, self.bias, self.bias_jacobian, raw_params(X), gravity, bias
            )
        except InputError:
            _check_prediction(X, gravity, bias)
            raise

    def select(self, index: Any) -> Preintegrated:
        """Some of the intervals, by a NumPy index. `pre[index]` is the same.

        >>> still = np.zeros((3, 3))
        >>> pre = hv.preintegrate([0, 1, 3], gyro=still, accel=still, at=[0, 1, 3], gyro_density=1, accel_density=1)
        >>> pre.select([1]).dt
        array([2.])
        """
        return Preintegrated(*(field[index] for field in self))

    def __getitem__(self, index: Any) -> Preintegrated:
        return self.select(index)

    def __len__(self) -> int:
        if not self.delta.shape:
            raise TypeError("a single preintegrated interval has no length")
        return len(self.delta)

    def __bool__(self) -> bool:
        return True

    @classmethod
    def _make(cls, fields: Iterable[Any]) -> Preintegrated:  # type: ignore[override]
        """`_replace` calls this. The inherited one would count the fields with `len`."""
        return cls(*fields)

    def __reduce__(self) -> storage.Record:
        return storage.record("Preintegrated", 2, **self._asdict())


storage.reader("Preintegrated", 2)(Preintegrated)


def imu_error(start: SE23, end: SE23, bias: Vector, pre: Preintegrated, gravity: Vector) -> Array:
    """end ⊖ the state that the IMU predicts from `start`. Its covariance is `pre.cov`.

    `gravity` is the acceleration of a free fall in the world's frame, such as (0, 0, -9.81) if z is up.

    >>> level = np.tile([0, 0, 9.81], (2, 1))
    >>> pre = hv.preintegrate([0, 1], gyro=np.zeros((2, 3)), accel=level, gyro_density=1, accel_density=1)
    >>> X = hv.SE23.identity()
    >>> np.allclose(hv.imu_error(X, X, np.zeros(6), pre, [0, 0, -9.81]), 0)
    True
    """
    return require_element(SE23, end, "minus") - pre.predict(start, gravity, bias)


def _prediction(
    delta: SE23, dt: Array, taken: Array, bias_jacobian: Array, X: SE23, gravity: Array, bias: Array
) -> SE23:
    moved = coast(X, dt) @ (delta + bias_jacobian @ (bias - taken))
    fall = gravity * dt
    return SE23.from_parts(moved.rotation, moved.translation + fall * dt / 2, moved.velocity + fall)


_predict = formula_on(SE23, "predict", _prediction, SE23, (), (6,), (9, 6), SE23, (3,), (6,))


def _check_prediction(X: Any, gravity: Array, bias: Array) -> None:
    gravity_shape = tuple(np.shape(as_array(gravity, "gravity")))[-1:]
    bias_shape = tuple(np.shape(as_array(bias, "bias")))[-1:]
    if type(X) is not SE23 or gravity_shape != (3,) or bias_shape != (6,):
        raise InputError(
            f"the state is {type(X).__name__}, gravity has shape {gravity_shape} and the bias {bias_shape}; "
            "they must be SE23, a vector such as (0, 0, -9.81), and the gyroscope's and accelerometer's 6 numbers"
        ) from None


def preintegrate(
    times: Array,
    *,
    gyro: Array,
    accel: Array,
    at: Array = None,
    gyro_density: Array,
    accel_density: Array,
    bias: Array = None,
) -> Preintegrated:
    """Sum up n IMU samples over the m intervals between the m + 1 key times `at`, or else over the whole log.

    Sample k covers `times[k]` to `times[k + 1]`, in seconds, and a key time in between splits it. The densities are
    those of white noise, in rad/s/√Hz and m/s²/√Hz: a number, or one for each axis. `bias` is taken off the samples;
    it has shape `(6,)` or `(m, 6)`, with the gyroscope's first.

    Where samples are missing, the covariance grows by how much the log varies nearby. A gap too long for that raises.

    >>> times, turning = np.linspace(0, 1, 201), np.tile([0, 0, 1.0], (201, 1))
    >>> pre = hv.preintegrate(
    ...     times, gyro=turning, accel=np.zeros((201, 3)), at=[0, 0.333, 1], gyro_density=2e-4, accel_density=2e-3
    ... )
    >>> pre.delta.rotation.log()[:, 2]
    array([0.333, 0.667])
    """
    times = ordered_seconds(times, "times", strict=False)
    first, last = times.item(0), times.item(-1)
    at = ordered_seconds(np.array([first, last]) if at is None else at, "at", strict=True)
    if at[0] < first or at[-1] > last:
        require_inside(at, first, last, "preintegrate")
    if len(at) < 2:
        raise InputError(f"at is {at}; it must hold at least the two ends of one interval")

    gyro = _shaped(gyro, "gyro", (len(times), 3))
    accel = _shaped(accel, "accel", (len(times), 3))
    samples = np.concatenate([times[:, None], gyro, accel], axis=1)
    biases = np.zeros((len(at) - 1, 6))
    if bias is not None:
        biases[:] = _shaped(_vectors(bias), "bias", (6,), biases.shape)

    variances = np.empty(6)
    variances[:3] = _density(gyro_density, "gyro_density") ** 2
    variances[3:] = _density(accel_density, "accel_density") ** 2
    of_gaps = gap_variances(times, samples[:, 1:], at[0], at[-1])
    if of_gaps is not None:
        variances = variances + of_gaps

    found = increments(samples, variances, at, biases)
    return Preintegrated(SE23._of(found.params), found.dt, found.cov, biases, found.bias_jacobian)


def _vectors(bias: Any) -> Array:
    """A bias may be in Rn(6). A Product is refused, since nothing says which of its parts is the gyroscope's."""
    if isinstance(bias, Translation):
        return bias.params
    if isinstance(bias, Manifold):
        raise InputError(f"the bias is in {type(bias)}; it must be 6 numbers, the gyroscope's first, or in hv.Rn(6)")
    return as_array(bias, "bias")


def _shaped(value: Array, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    array = floats(value, name)
    if array.shape not in shapes:
        raise InputError(f"{name} has shape {array.shape}; it must have shape {' or '.join(map(str, shapes))}")
    return array


def _density(value: Array, name: str) -> np.ndarray:
    density = _shaped(value, name, (), (3,))
    if not every(density >= 0):
        raise InputError(f"{name} is {density}; it must not be negative")
    return density
