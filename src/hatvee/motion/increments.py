"""The increments of an IMU over many intervals at once, with their covariances and bias Jacobians.

Each interval is cut into blocks of a few samples, and its last block is padded with samples of no duration.
"""

from __future__ import annotations

from functools import cache, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hatvee.calculus import jacobian
from hatvee.groups import SE23, SO3, series
from hatvee.groups.access import affine_element
from hatvee.groups.manifold import Array
from hatvee.motion.scan import Scan
from hatvee.runtime import Formula, formula

BLOCK = 4  # samples
_INTERVAL = (8,)  # its two ends and its bias


class Increments(NamedTuple):
    """A row for each interval. The covariance and the bias Jacobian are on the right."""

    params: np.ndarray
    dt: np.ndarray
    cov: np.ndarray
    bias_jacobian: np.ndarray


def increments(samples: np.ndarray, variances: np.ndarray, at: np.ndarray, bias: np.ndarray) -> Increments:
    """The increments of the intervals between the key times `at`.

    A row of `samples` is a time, the gyroscope's reading and the accelerometer's. `variances` are the squared
    densities of their noise, of shape (6,), or (n, 6) with a row for each sample.
    """
    intervals = np.concatenate([at[:-1, None], at[1:, None], bias], axis=1)
    inner_times = samples[1:-1, 0]
    first_samples = inner_times.searchsorted(at[:-1], "right")
    last_samples = inner_times.searchsorted(at[1:])

    if len(intervals) == 1:  # the call that an online estimator makes at each step, with no intervals to tell apart
        starts = np.arange(first_samples[0], last_samples[0] + 1, BLOCK)
        running, sums = _blocks(samples, variances, starts, BLOCK, intervals[0])
        return Increments(*_finish.call(running[-1:], sums.sum(axis=0), intervals))

    size = 1 if np.array_equal(first_samples, last_samples) else BLOCK  # padding would quadruple the work
    counts = (last_samples - first_samples) // size + 1  # of each interval's blocks
    ends = counts.cumsum()
    first_blocks = ends - counts
    starts = (first_samples - size * first_blocks).repeat(counts) + size * np.arange(ends[-1])
    running, sums = _blocks(samples, variances, starts, size, intervals.repeat(counts, axis=0))
    return Increments(*_finish.call(running[ends], np.add.reduceat(sums, first_blocks), intervals))


def _blocks(
    samples: np.ndarray, variances: np.ndarray, starts: np.ndarray, size: int, intervals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The running increments and the `_block_sums` of the blocks of `size` samples that begin at `starts`."""
    index = starts[:, None] + np.arange(size + 1)  # the time of the next sample ends a block
    blocks = samples.take(index, axis=0, mode="clip")
    if variances.ndim == 1:
        block_variances = variances[None].repeat(size, axis=0)
    else:
        block_variances = variances.take(index[:, :-1], axis=0, mode="clip")

    block_increment, block_sums = _kernels(size)
    running = _scan(_NOTHING, block_increment.call(blocks, intervals))
    return running, block_sums.call(running[:-1], blocks, intervals, block_variances)


@cache
def _kernels(size: int) -> tuple[Formula, Formula]:
    block = (size + 1, 7)
    return Formula(_block_increment, block, _INTERVAL), Formula(_block_sums, _ITEM, block, _INTERVAL, (size, 6))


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
    K = SO3.hat(theta)
    once, twice = K @ nu, K @ (K @ nu)
    velocity = nu + series.c2(x) * once + series.c3(x) * twice
    position = (nu / 2 + series.c3(x) * once + series.c4(x) * twice) * dt
    return affine_element(SE23, SO3.exp(theta), [position, velocity])


# An item of the scan is an increment's params, its duration, and a flag that is 1 if it starts a new interval.

_ITEM = (SE23.param_size + 2,)
_DURATION, _RESTARTS = -2, -1  # their places in an item
_NOTHING = np.append(SE23.identity().params, [0, 0])
_LOWER = np.tril_indices(9)
_LOWER_SIZE = len(_LOWER[0])


class _Piece(NamedTuple):
    """The part of one sample that lies within an interval."""

    impulse: Array
    dt: Array
    remaining: Array  # the time from its end to the interval's


def _item(piece: _Piece) -> Array:
    return np.hstack([_increment(piece.impulse, piece.dt).params, piece.dt, 0.0])


def _delta(item: Array) -> SE23:
    return SE23._of(item[:_DURATION])


def _join(a: Array, b: Array) -> Array:
    """Υ = coast(Υa, Tb) Υb, or Υb alone if that starts a new interval."""
    delta = coast(_delta(a), b[_DURATION]) @ _delta(b)
    joined = np.hstack([delta.params, a[_DURATION] + b[_DURATION], a[_RESTARTS]])
    return np.where(b[_RESTARTS] > 0, b, joined)


_scan = Scan(_join, *_ITEM)


def _pieces(samples: Array, interval: Array) -> list[_Piece]:
    begin, end, bias = interval[0], interval[1], interval[2:]
    edges = np.minimum(np.maximum(samples[:, 0], begin), end) - end
    steps = zip(samples[:-1, 1:], edges[1:] - edges[:-1], -edges[1:], strict=True)
    return [_Piece((reading - bias) * dt, dt, remaining) for reading, dt, remaining in steps]


def _is_first_block(samples: Array, interval: Array) -> Array:
    return samples[0, 0] <= interval[0]


def _block_increment(samples: Array, interval: Array) -> Array:
    item = reduce(_join, map(_item, _pieces(samples, interval)))
    return np.hstack([item[:_RESTARTS], np.where(_is_first_block(samples, interval), 1.0, 0.0)])


# The uncertainty. On the left, an error in one sample reaches the end untouched by those after it, so errors add.


def _block_sums(before: Array, samples: Array, interval: Array, variances: Array) -> Array:
    """A block's share of the left covariance, as its lower triangle, and of the left bias Jacobian."""
    pieces = _pieces(samples, interval)
    before = np.where(_is_first_block(samples, interval), _NOTHING, before)
    starts = accumulate(map(_item, pieces[:-1]), _join, initial=before)
    cov: Array = np.zeros((9, 9))
    bias_jacobian: Array = np.zeros((9, 6))
    for piece, start, variance in zip(pieces, starts, variances, strict=True):
        M = _sensitivity(piece, _delta(start))
        cov = cov + (M * (variance * piece.dt)) @ M.T
        bias_jacobian = bias_jacobian - M * piece.dt
        # White noise also varies within a sample, which moves the position alone: dt³/3, not a held value's dt³/4.
        N = np.vstack([_delta(start).rotation.as_matrix(), np.zeros((6, 3))])
        cov = cov + (N * (variance[3:] * piece.dt**3 / 12)) @ N.T
    return np.hstack([cov[_LOWER], bias_jacobian.ravel()])


def _sensitivity(piece: _Piece, start: SE23) -> Array:
    """The left Jacobian of a whole interval's increment in one sample's impulse."""
    local = jacobian(_increment, output="left")(piece.impulse, piece.dt)
    M = coast(start, piece.dt).adjoint() @ local
    rho, theta, nu = M[:3], M[3:6], M[6:]
    return np.vstack([rho + nu * piece.remaining, theta, nu])


@formula(_ITEM, (_LOWER_SIZE + 9 * 6,), _INTERVAL)
def _finish(item: Array, sums: Array, interval: Array) -> tuple[Array, ...]:
    """An interval's increment and duration, with its covariance and bias Jacobian moved to the right."""
    places = np.zeros((9, 9), int)  # of each entry of a symmetric matrix, in its lower triangle
    places[_LOWER] = places.T[_LOWER] = np.arange(_LOWER_SIZE)
    left_cov = sums[places]
    left_bias_jacobian = sums[_LOWER_SIZE:].reshape(9, 6)

    delta = _delta(item)
    A = delta.inverse().adjoint()
    cov = (A @ left_cov @ A.T)[_LOWER][places]
    return delta.params, interval[1] - interval[0], cov, A @ left_bias_jacobian
