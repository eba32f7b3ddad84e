"""The increments of an IMU over many intervals at once, with their covariances and bias Jacobians.

Each interval is cut into blocks of a few samples, and its last block is padded with samples of no duration.
"""

from __future__ import annotations

from functools import cache, reduce
from itertools import accumulate

import numpy as np

from hatvee.calculus import jacobian
from hatvee.groups import SE23, SO3, series
from hatvee.groups.manifold import Array
from hatvee.motion.scan import Scan
from hatvee.runtime import Formula, formula

BLOCK = 4  # samples
_INTERVAL = (8,)  # its two ends and its bias


def increments(
    times: np.ndarray, gyro: np.ndarray, accel: np.ndarray, at: np.ndarray, bias: np.ndarray, densities: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The params, duration, covariance and bias Jacobian of each interval between the key times `at`."""
    samples, intervals = _sample.call(times, gyro, accel), _interval.call(at[:-1], at[1:], bias)
    if len(intervals) == 1:  # no runs of blocks to tell apart
        start, stop = times[1:-1].searchsorted(at, "right").tolist()
        index, size = np.arange(start, stop + 1, BLOCK), BLOCK
        after, sums = _blocks(samples, index, size, intervals[0], densities)
        return _finish.call(after[-1:], np.add.reduce(sums), intervals)

    start, stop = times[1:-1].searchsorted(at[:-1], "right"), times[1:-1].searchsorted(at[1:])
    size = BLOCK if np.count_nonzero(stop - start) else 1
    counts = (stop - start) // size + 1  # of each interval's blocks
    ends = np.add.accumulate(counts)
    firsts = ends - counts
    index = (start - size * firsts).repeat(counts) + np.arange(0, size * ends[-1], size)
    after, sums = _blocks(samples, index, size, intervals.repeat(counts, axis=0), densities)
    return _finish.call(after.take(ends, axis=0), _totals(sums, firsts, counts), intervals)


def _blocks(
    samples: np.ndarray, index: np.ndarray, size: int, intervals: np.ndarray, densities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The running increments, and the sums, of the blocks that start at the samples `index`."""
    window, block_increment, block_sums = _kernels(size)
    blocks = samples.take(index[:, None] + window, axis=0, mode="clip")
    running = _scan(_NOTHING, block_increment.call(blocks, intervals))
    return running, block_sums.call(running[:-1], blocks, intervals, densities)


@cache
def _kernels(size: int) -> tuple[np.ndarray, Formula, Formula]:
    block = (size + 1, 7), _INTERVAL  # the time of the next sample ends a block
    return np.arange(size + 1), Formula(_block_increment, *block), Formula(_block_sums, _ITEM, *block, (6,))


@formula((), (3,), (3,))
def _sample(time: Array, gyro: Array, accel: Array) -> Array:
    return np.hstack([time, gyro, accel])


@formula((), (), (6,))
def _interval(begin: Array, end: Array, bias: Array) -> Array:
    return np.hstack([begin, end, bias])


def _totals(rows: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sum of each run of rows. `reduceat` pays for every run and column, so many short runs go rank by rank."""
    if len(counts) < 20 or (longest := counts.max()) > 3:
        return np.add.reduceat(rows, first)
    totals = rows.take(first, axis=0) if longest > 1 else rows
    for rank in range(1, longest):
        more = rows.take(first + rank, axis=0, mode="clip")
        more[counts <= rank] = 0
        totals += more
    return totals


# The motion


def coast(X: SE23, dt: Array) -> SE23:
    """X after dt with no turn and no force. It is an automorphism: coast(X Y) = coast(X) coast(Y)."""
    return SE23.from_parts(X.rotation, X.translation + X.velocity * dt, X.velocity)


def _increment(impulse: Array, dt: Array) -> SE23:
    """Υ for a constant sample, from (θ, ν) = (ω, a) dt.

    R = Exp(θ), v = V(θ) ν, and p = (I/2 + ((θ - sin θ)/θ³) θ^ + ((θ²/2 - 1 + cos θ)/θ⁴) θ^²) ν dt.
    """
    theta, nu = impulse[:3], impulse[3:]
    x = theta @ theta
    position = SO3._quadratic(theta, 0.5, series.c3(x), series.c4(x), nu) * dt
    return SE23._build(SO3.exp(theta), [position, SO3._integral(theta, nu)])


# An item of the scan is an increment's params, its duration, and whether it forgets all that came before.

_ITEM = (SE23.param_size + 2,)
_NOTHING = np.append(SE23._identity(), [0, 0])
_LOWER = np.tril_indices(9)


def _item(impulse: Array, dt: Array) -> Array:
    return np.hstack([_increment(impulse, dt).params, dt, 0.0])


def _delta(item: Array) -> SE23:
    return SE23._of(item[:-2])


def _join(a: Array, b: Array) -> Array:
    """Υ = coast(Υa, Tb) Υb"""
    joined = np.hstack([(coast(_delta(a), b[-2]) @ _delta(b)).params, a[-2] + b[-2], a[-1]])
    return np.where(b[-1] > 0, b, joined)


_scan = Scan(_join, *_ITEM)


def _pieces(samples: Array, interval: Array) -> list[tuple[Array, Array, Array]]:
    """Each sample's impulse and duration within the interval, and the time that remains after it."""
    begin, end, bias = interval[0], interval[1], interval[2:]
    edges = np.minimum(np.maximum(samples[:, 0], begin), end) - end
    steps = zip(samples[:-1, 1:], edges[1:] - edges[:-1], -edges[1:], strict=True)
    return [((sample - bias) * dt, dt, remaining) for sample, dt, remaining in steps]


def _opens(samples: Array, interval: Array) -> Array:
    return samples[0, 0] <= interval[0]


def _block_increment(samples: Array, interval: Array) -> Array:
    item = reduce(_join, [_item(impulse, dt) for impulse, dt, _ in _pieces(samples, interval)])
    return np.hstack([item[:-1], np.where(_opens(samples, interval), 1.0, 0.0)])


# The uncertainty. On the left, an error in one sample reaches the end untouched by those after it, so errors add.


def _block_sums(before: Array, samples: Array, interval: Array, densities: Array) -> Array:
    """A block's share of the left covariance, as its lower triangle, and of the left bias Jacobian."""
    pieces, variances = _pieces(samples, interval), densities**2
    before = np.where(_opens(samples, interval), _NOTHING, before)
    starts = accumulate([_item(impulse, dt) for impulse, dt, _ in pieces], _join, initial=before)
    cov: Array = np.zeros((9, 9))
    bias_jacobian: Array = np.zeros((9, 6))
    for (impulse, dt, remaining), start in zip(pieces, starts, strict=False):
        M = _sensitivity(impulse, dt, _delta(start), remaining)
        cov = cov + (M * (variances * dt)) @ M.T
        bias_jacobian = bias_jacobian - M * dt
        # White noise also varies within a sample, which moves the position alone: dt³/3, not a held value's dt³/4.
        N = np.vstack([_delta(start).rotation.as_matrix(), np.zeros((6, 3))])
        cov = cov + (N * (variances[3:] * dt**3 / 12)) @ N.T
    return np.hstack([cov[_LOWER], bias_jacobian.ravel()])


def _sensitivity(impulse: Array, dt: Array, start: SE23, remaining: Array) -> Array:
    """The left Jacobian of a whole interval's increment in one sample's impulse."""
    local = jacobian(_increment, output="left")(impulse, dt)
    rho, theta, nu = (M := coast(start, dt).adjoint() @ local)[:3], M[3:6], M[6:]
    return np.vstack([rho + nu * remaining, theta, nu])


@formula(_ITEM, (len(_LOWER[0]) + 9 * 6,), _INTERVAL)
def _finish(item: Array, sums: Array, interval: Array) -> tuple[Array, ...]:
    """An interval's increment and duration, with its covariance and bias Jacobian moved to the right."""
    places = np.zeros((9, 9), int)
    places[_LOWER] = places.T[_LOWER] = np.arange(len(_LOWER[0]))
    delta = _delta(item)
    A = delta.inverse().adjoint()
    cov = (A @ sums[places] @ A.T)[_LOWER][places]
    return delta.params, interval[1] - interval[0], cov, A @ sums[len(_LOWER[0]) :].reshape(9, 6)
