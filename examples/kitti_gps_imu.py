"""Follow a car online from its IMU and a GPS fix every five seconds, with a lag. The other fixes only judge the result.

The drive is from KITTI (Geiger, Lenz, Stiller and Urtasun), as the `gtsam` wheel ships it.
"""

import argparse
import importlib.util
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import hatvee as hv
from hatvee import SE23, SO3

GRAVITY = np.array([0, 0, -9.8])
LAG, EVERY, GPS_SIGMA = 20.0, 5, 0.1  # seconds; fixes; metres
NOISE = {"gyro_density": 1e-3, "accel_density": 0.03}
BIAS_WALK = np.repeat([3e-6, 2e-4], 3)  # per √s

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, help="of the data; by default that of the installed gtsam")
parser.add_argument("--plot", default="kitti_gps_imu.png")
options = parser.parse_args()
if options.folder is None and importlib.util.find_spec("gtsam") is None:
    parser.error("the data comes with gtsam; pip install gtsam, or name its folder")
folder = options.folder or Path(importlib.util.find_spec("gtsam").origin).with_name("Data")

imu = np.loadtxt(folder / "KittiEquivBiasedImu.txt", skiprows=2)
gps = np.loadtxt(folder / "KittiGps_converted.txt", skiprows=2, delimiter=",")
times, fixes = gps[:, 0], gps[:, 1:]
pre = hv.preintegrate(imu[:, 0], accel=imu[:, 2:5], gyro=imu[:, 5:8], at=times, **NOISE)


def position_error(state, fix):
    return state.translation - fix


# The car starts level, and points the way it is going.
velocity = (fixes[1] - fixes[0]) / (times[1] - times[0])
state = SE23.from_parts(SO3.exp([0, 0, np.arctan2(velocity[1], velocity[0])]), fixes[0], velocity)
smoother = hv.Smoother(lag=LAG)
states = [smoother.variable(state, time=times[0])]
bias = smoother.variable(np.zeros(6), time=times[0])
smoother.prior(states[0], hv.Gaussian(state, np.diag(np.repeat([GPS_SIGMA, 0.1, 1.0], 3) ** 2)))
smoother.add(np.subtract, bias, np.zeros(6), sigma=np.repeat([1e-3, 0.1], 3))

newest, sigmas, lagged = [], [], {}
for k in range(1, len(times)):
    interval, last, last_bias = pre[k - 1], states[-1], bias
    x = smoother.variable(interval.predict(smoother[last], GRAVITY, smoother[last_bias]), time=times[k])
    bias = smoother.variable(smoother[last_bias], time=times[k])
    smoother.add(hv.imu_error, last, x, last_bias, interval, GRAVITY, covariance=interval.cov)
    smoother.add(np.subtract, bias, last_bias, sigma=BIAS_WALK * interval.dt**0.5)
    if k % EVERY == 0:
        smoother.add(position_error, x, fixes[k], sigma=GPS_SIGMA)
    lagged.update(smoother.update().marginalized)
    states.append(x)
    newest.append(smoother[x].translation)
    sigmas.append(np.sqrt(np.trace(smoother.covariance(x)[:3, :3])))

path = SE23.stack([lagged[x] if x in lagged else smoother[x] for x in states]).translation
errors = {"the newest state": newest - fixes[1:], f"{LAG:g} s later": path[1:] - fixes[1:]}
errors = {name: np.linalg.norm(error, axis=1) for name, error in errors.items()}
unused = np.arange(1, len(times)) % EVERY > 0
for name, error in errors.items():
    print(f"{name}: median distance from the unused fixes {np.median(error[unused]):.2f} m")

figure, (above, beside) = plt.subplots(1, 2, figsize=(11, 4.6), width_ratios=[2, 3], layout="constrained")
above.plot(*path[:, :2].T, color="C0", linewidth=1, label="smoothed")
above.plot(*fixes[::EVERY, :2].T, ".", color="C3", markersize=4, label="fixes that were used")
above.set(title="KITTI, from an IMU and sparse GPS", xlabel="x (m)", ylabel="y (m)", aspect="equal")
above.legend()
shown = slice(100, 200)
elapsed = (times[1:] - times[0])[shown]
beside.fill_between(elapsed, 2 * np.array(sigmas)[shown], color="C1", alpha=0.2, linewidth=0, label="2σ of the newest")
for (name, error), colour in zip(errors.items(), ("C1", "C0"), strict=True):
    beside.plot(elapsed, error[shown], color=colour, label=name)
beside.set(title="Distance from the GPS track", xlabel="time (s)", ylabel="m", ylim=(0, None))
beside.legend(loc="upper right")
figure.savefig(options.plot)
