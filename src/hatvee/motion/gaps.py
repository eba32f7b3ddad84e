"""Gaps in an IMU's log, and the noise that covers them.

Across a gap the sample before it is held, which is wrong by as much as the true signal has changed. To learn how
much that is, a sample is held for just as long at many places on both sides of the gap, where the signal is known.
"""

from __future__ import annotations

import numpy as np

from hatvee.errors import InputError

_LATE = 1.5  # a step this many times the usual one has lost a sample
_FENCE = 3  # Tukey's: in an uneven log, a gap is also this many interquartile ranges above the upper quartile
_TRIALS = 64  # holds that are tried on each side of a gap
_TRIALS_PER_LENGTH = 8  # of those, how many start within one length of the gap
_FEWEST_TRIALS = 8  # that must fit in the log
_MARGIN = 2  # on the variance, since a lost stretch may be rougher than its surroundings
_MOST_TURN = 1.0  # radians of standard deviation, past which a Gaussian no longer describes the attitude
_PIECE = 1024  # gaps that are worked on at once, which bounds the memory


def gap_variances(times: np.ndarray, readings: np.ndarray, begin: float, end: float) -> np.ndarray | None:
    """For each sample, the squared density of the white noise that covers a gap after it. None if there is no gap.

    `readings` has shape (n, 6), with the gyroscope's first. Only the gaps between `begin` and `end` are covered.
    """
    steps = times[1:] - times[:-1]
    if not len(steps) or steps.max() <= _LATE * steps.min():
        return None
    usual, longest = _usual_and_longest(steps[steps > 0])
    is_gap = steps > longest
    gaps = np.flatnonzero(is_gap & (times[1:] > begin) & (times[:-1] < end))
    if not len(gaps):
        return None

    log = _HeldLog(times, readings, is_gap, usual)
    variances = np.zeros(readings.shape)
    for start in range(0, len(gaps), _PIECE):
        piece = gaps[start : start + _PIECE]
        variances[piece] = log.squared_densities(piece)
    return variances


def _usual_and_longest(steps: np.ndarray) -> tuple[float, float]:
    """The usual step between samples, and the longest that is no gap."""
    lower, upper = np.quantile(steps, [0.25, 0.75])
    return upper, max(_LATE * upper, upper + _FENCE * (upper - lower))


class _HeldLog:
    """A log as a signal that holds each sample until the next one."""

    def __init__(self, times: np.ndarray, readings: np.ndarray, is_gap: np.ndarray, usual_step: float):
        self.times = times
        self.readings = readings
        self.usual_step = usual_step
        # A last column is 1 during a gap, so that its mean over a stretch is the share that was lost.
        self.signal = np.column_stack([readings, np.append(is_gap, False)])
        self.integral = np.zeros(self.signal.shape)
        np.cumsum(self.signal[:-1] * np.diff(times)[:, None], axis=0, out=self.integral[1:])

    def squared_densities(self, gaps: np.ndarray) -> np.ndarray:
        """For the gaps after these samples, the white noise whose integral over the gap is as large as the error."""
        lengths = self.times[gaps + 1] - self.times[gaps]
        errors, usable = self._trial_errors(gaps, lengths)
        counts = usable.sum(axis=1)
        self._require(counts >= _FEWEST_TRIALS, gaps, "the log around it is too short to show what may have been lost")
        mean_squares = np.sum(errors**2 * usable[..., None], axis=1) / counts[:, None]

        # If the signal went straight from the held sample to the next one, the mean error is half of that jump.
        jumps = self.readings[gaps + 1] - self.readings[gaps]
        variances = _MARGIN * (mean_squares + (jumps / 2) ** 2)

        turns = np.sqrt(variances[:, :3].max(axis=1)) * lengths
        self._require(turns <= _MOST_TURN, gaps, f"the body may have turned by over {_MOST_TURN:g} rad meanwhile")
        return variances * lengths[:, None]

    def _trial_errors(self, gaps: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean errors `(gaps, trials, 6)` of holds near each gap, and which of those holds the log can check."""
        times, last = self.times, len(self.times) - 1
        strides = np.ceil(lengths / self.usual_step / _TRIALS_PER_LENGTH).clip(max=last).astype(np.intp)
        offsets = strides[:, None] * np.arange(_TRIALS)
        latest_before = times.searchsorted(times[gaps] - lengths, "right") - 1
        wanted = np.hstack([latest_before[:, None] - offsets, gaps[:, None] + 1 + offsets])

        starts = wanted.clip(0, last)
        ends = times[starts] + lengths[:, None]
        means = (self._integral_to(ends) - self.integral[starts]) / lengths[:, None, None]
        lost = means[..., -1]
        usable = (wanted == starts) & (ends <= times[last]) & (lost < 0.5)
        return means[..., :-1] - self.readings[starts], usable

    def _integral_to(self, t: np.ndarray) -> np.ndarray:
        held = self.times.searchsorted(t, "right") - 1
        return self.integral[held] + self.signal[held] * (t - self.times[held])[..., None]

    def _require(self, holds: np.ndarray, gaps: np.ndarray, reason: str) -> None:
        if holds.all():
            return
        k = gaps[holds.argmin()]
        before, after = self.times[k : k + 2]
        raise InputError(
            f"the samples have a gap of {after - before:.3g} s after index {k}, from {before} to {after}, where they "
            f"are usually {self.usual_step:.3g} s apart. No covariance can cover it, since {reason}; "
            "preintegrate up to the gap and from its end in separate calls"
        )
