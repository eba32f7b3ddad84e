"""Samples that are missing from an IMU's log."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatvee as hv

NOISE = {"gyro_density": 1.7e-4, "accel_density": 2e-3}


@pytest.fixture
def flight(rng):
    """Ten seconds at 200 Hz, of swaying and of vibration."""
    times = np.arange(2000) / 200
    sway = np.sin(times[:, None] * rng.uniform(1, 6, 6) + rng.uniform(0, 6, 6))
    readings = 0.5 * sway + rng.normal(size=(2000, 6)) * np.repeat([0.02, 0.5], 3)
    return times, readings[:, :3], readings[:, 3:] + [0, 0, 9.81]


def run(log, at, lost=()):
    times, gyro, accel = (np.delete(column, lost, axis=0) for column in log)
    return hv.preintegrate(times, gyro=gyro, accel=accel, at=at, **NOISE)


def sigmas(log, at, lost):
    """For each interval, the Mahalanobis norm of the error that the loss causes."""
    gapped = run(log, at, lost)
    return hv.Gaussian(gapped.delta, gapped.cov).mahalanobis(run(log, at).delta)


@pytest.mark.parametrize("count", [1, 4, 20, 100])
def test_the_covariance_covers_a_gap_and_no_more(flight, count):
    times = flight[0]
    starts = range(1, 1890, 90)
    found = [sigmas(flight, times[[start - 1, start + count]], np.arange(count) + start)[0] for start in starts]
    assert max(found) < 6 and np.median(found) > 0.5


def test_key_times_may_lie_inside_a_gap(flight):
    assert sigmas(flight, flight[0][990:1120:7], np.arange(1000, 1100)).max() < 6


def test_many_lost_samples(flight, rng):
    lost = 1 + np.flatnonzero(rng.random(1998) < 0.1)
    assert sigmas(flight, flight[0][::50], lost).max() < 6


def test_a_gap_changes_only_its_own_interval(flight):
    at = flight[0][[0, 999, 1100, 1999]]
    whole, gapped = run(flight, at), run(flight, at, np.arange(1000, 1100))
    assert_allclose(gapped.cov[[0, 2]], whole.cov[[0, 2]], rtol=1e-9, atol=1e-20)


def test_jitter_is_no_gap(flight, rng):
    times, gyro, accel = flight
    jittered = times + rng.uniform(-0.002, 0.002, len(times))
    even, uneven = (run((t, gyro, accel), [1, 2]).cov[0].diagonal() for t in (times, jittered))
    assert_allclose(uneven, even, rtol=0.05)


@pytest.mark.parametrize(("lost", "reason"), [(np.arange(100, 1900), "too short"), (np.arange(100, 700), "turned")])
def test_a_gap_that_cannot_be_covered_is_refused(flight, lost, reason):
    with pytest.raises(hv.InputError, match=f"a gap of .* s after index 99, from 0.495 to .*{reason}"):
        run(flight, [0, 9.9], lost)
    assert len(run(flight, [0, 0.2, 0.495], lost)) == 2  # intervals that keep clear of it are served


@pytest.mark.parametrize("count", [4, 10, 30, 100])
def test_gaps_anywhere_in_a_real_flight(data, count):
    """The take-off and the hard landing, near sample 16,800, are tried more closely."""
    imu = hv.ImuLog.read(data / "imu/euroc_V102_imu0.csv")
    refused = 0
    for start in np.r_[1:800:40, 800:16700:400, 16700:16850:5]:
        near = slice(max(start - 1500, 0), start + 1500)
        log = imu.times[near], imu.gyro[near], imu.accel[near]
        try:
            found = sigmas(log, imu.times[[start - 1, start + count]], np.arange(count) + start - near.start)
        except hv.InputError as error:
            assert "a gap of" in str(error)
            refused += 1
        else:
            assert found[0] < 10
    assert refused <= 1
