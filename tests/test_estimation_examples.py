"""The examples of filtering, smoothing and calibration, run as scripts."""

import re
import runpy
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

import hatvee as hv
from hatvee import SE3, SE23, SO3, formats


@pytest.fixture
def run(project, tmp_path, monkeypatch, capsys):
    """Run an example, check that it drew its picture, and give the numbers on each line that it printed."""

    def run(name, *files):
        monkeypatch.chdir(tmp_path)
        plt.switch_backend("agg")
        monkeypatch.setattr(sys, "argv", [name, *map(str, files)])
        names = runpy.run_path(project / "examples" / f"{name}.py", run_name="__main__")
        plt.close("all")
        assert all(value.converged for value in names.values() if isinstance(value, hv.Solution))
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        lines = capsys.readouterr().out.splitlines()
        return [[float(x) for x in re.findall(r"-?\d+\.?\d*(?:e-?\d+)?", line)] for line in lines]

    return run


def test_hand_eye_on_a_robot_arm(run, data):
    files = data / "calibration/robot_arm_hand.csv", data / "calibration/robot_arm_eye.csv"
    fit, offset, translation, quaternion = run("hand_eye", *files)
    assert fit[:2] == [9599.53, 1676]
    assert_allclose(offset, [-16.617, 1.00], atol=0.0015)
    assert_allclose(translation, [-0.0024678, -0.0185536, 0.0017800], atol=3e-7)
    assert_allclose(quaternion, [-0.6050588, 0.3709859, -0.3676533, 0.6009196], atol=3e-7)


def test_hand_eye_on_a_simulation(run, rng, tmp_path):
    motion = hv.Spline(SE3.exp(0.3 * rng.normal(size=(13, 6))), t0=1.5e9, dt=1)
    (X, Y), t = SE3.random(2, rng), motion.t0 + np.arange(1000) / 100
    hv.Trajectory(t, motion.at(t)).write(tmp_path / "hand")
    hv.Trajectory(t[:-9:3], Y @ motion.at(t[:-9:3] + 0.033) @ X).write(tmp_path / "eye")
    _, offset, translation, quaternion = run("hand_eye", "hand", "eye")
    assert_allclose(offset[0], 33, atol=0.01)
    assert SE3.from_params(translation + quaternion).approx_equal(X, atol=1e-4)


def test_imu_smoother_on_euroc(run, data):
    truth = data / "trajectories/V102_groundtruth.csv"
    _, position, attitude, bias = run("imu_smoother", data / "imu/euroc_V102_imu0.csv", truth)
    assert position[0] < position[1] / 3
    assert attitude[0] < 2  # mostly heading, where this ground truth and the accelerometer disagree by over a degree
    assert_allclose(bias, hv.Trajectory.read(truth, "euroc").biases[:, :3].mean(0), atol=5e-4)


def test_imu_smoother_on_a_simulation(run, rng, tmp_path):
    moves = rng.normal(size=(33, 6)) * (np.arange(33) > 4)[:, None]
    turn, place = hv.Spline(SO3.exp(0.4 * moves[:, 3:]), 0, 1), hv.Spline(hv.Rn(3).exp(moves[:, :3]), 0, 1)
    t, bias = np.arange(6000) / 200, np.array([0.01, -0.02, 0.03])
    middle = t + 1 / 400
    accel = turn.at(middle).inverse().apply(place.acceleration(middle) + [0, 0, 9.81])
    path = hv.Trajectory(t, SE23.from_parts(turn.at(t), place.at(t).params, place.velocity(t)))
    path.write(tmp_path / "truth", "euroc")
    formats.write_imu(tmp_path / "imu", formats.ImuFile(path.stamps, turn.velocity(middle) + bias, accel))
    _, position, attitude, found = run("imu_smoother", "imu", "truth")
    assert position[0] < position[1] / 2
    assert attitude[0] < 1
    assert_allclose(found, bias, atol=1e-3)


def test_beacon_localisation(run):
    (blind,), (filtered,), (squared_error, dof) = run("beacon_localisation")
    assert filtered < blind / 2 and dof / 2 < squared_error < 2 * dof


def test_smoothing_and_mapping(run):
    (cost, dof, *_), (blind,), (smoothed,), (worst,) = run("smoothing_and_mapping")
    assert 0.001 < chi2.cdf(cost, dof) < 0.999 and smoothed < blind / 5 and worst < 4


def test_self_calibration(run):
    *biases, ignored, estimated = run("self_calibration")
    for found, sigma, true in biases:
        assert abs(found - true) < 3 * sigma < true / 2
    assert len(biases) == 2 and estimated[0] < ignored[0] and estimated[1] < ignored[1]


def test_attitude_filter_on_euroc(run, data):
    files = data / "imu/euroc_V102_imu0.csv", data / "trajectories/V102_groundtruth.csv"
    (_, tilt), bias, true_bias = run("attitude_filter", *files)
    assert tilt < 1.5
    assert_allclose(bias, true_bias, atol=0.002)


def test_attitude_filter_on_a_simulated_log(run, tmp_path, rng):
    stamps, true_bias = 10**18 + 5_000_000 * np.arange(2000), np.array([0.01, -0.02, 0.03])
    times = 0.005 * np.arange(2000)[:, None]
    rates = np.sin(times * [1, 2, 3]) * (times > 1)
    R = hv.integrate(SO3.exp([0.3, 0.2, 1]), rates[:-1], 0.005)
    gyro, accel = rng.normal(rates + true_bias, 0.01), rng.normal(R.inverse().apply([0, 0, 9.81]), 0.05)
    zeros, biases = np.zeros((2000, 3)), np.tile([*true_bias, 0, 0, 0], (2000, 1))
    formats.write_imu(tmp_path / "imu.csv", formats.ImuFile(stamps, gyro, accel))
    truth = formats.TrajectoryFile(stamps, zeros, R.as_quat(), zeros, biases)
    formats.write_trajectory(tmp_path / "truth.csv", truth, "euroc")
    (_, tilt), bias, _ = run("attitude_filter", "imu.csv", "truth.csv")
    assert tilt < 0.5
    assert_allclose(bias, true_bias, atol=0.002)


def test_kitti_gps_imu(run):
    pytest.importorskip("gtsam")
    (newest,), (_, lagged) = run("kitti_gps_imu")
    assert lagged < newest / 2 and newest < 1


def test_victoria_park(run):
    pytest.importorskip("gtsam")
    (poses, trees, cost), _, (optimum,) = run("victoria_park")
    assert (poses, trees, optimum) == (6969, 151, 6184.1)  # g2o ends there too
    assert cost < 1.001 * optimum
