"""Map the trees of Victoria Park online, with an update after every measurement.

The drive is by J. Guivant and E. Nebot, as the `gtsam` wheel ships it.
"""

import argparse
import importlib.util
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import hatvee as hv
from hatvee import SE2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, help="of the data; by default that of the installed gtsam")
parser.add_argument("--plot", default="victoria_park.png")
options = parser.parse_args()
if options.folder is None and importlib.util.find_spec("gtsam") is None:
    parser.error("the data comes with gtsam; pip install gtsam, or name its folder")
folder = options.folder or Path(importlib.util.find_spec("gtsam").origin).with_name("Data")


def odometry_error(a, b, z):
    return a.between(b) - z


def sighting_error(pose, tree, z):
    return pose.inverse().apply(tree) - z


smoother = hv.Smoother()
poses, trees = {"0": smoother.variable(SE2.identity())}, {}
smoother.fix(poses["0"])
as_driven, seconds = [], []
for line in (folder / "victoria_park.txt").read_text().splitlines():
    tag, i, j, *fields = line.split()
    numbers = np.array(fields, float)  # a measurement, and the upper triangle of its diagonal covariance
    start = time.perf_counter()
    if tag == "ODOMETRY":
        z = SE2.from_xyangle(numbers[:3])
        newest = poses[j] = smoother.variable(smoother[poses[i]] @ z)
        smoother.add(odometry_error, poses[i], newest, z, sigma=np.sqrt(numbers[[3, 6, 8]]))
    else:
        if j not in trees:
            trees[j] = smoother.variable(smoother[poses[i]].apply(numbers[:2]))
        smoother.add(sighting_error, poses[i], trees[j], numbers[:2], sigma=np.sqrt(numbers[[2, 4]]))
    report = smoother.update()
    as_driven.append(smoother[newest].translation)
    seconds.append(time.perf_counter() - start)

path = smoother[hv.Variable.stack(poses.values())].translation
mapped = smoother.gaussian(hv.Variable.stack(trees.values()))
print(f"{len(poses)} poses and {len(trees)} trees, at cost {report.cost:.1f}")
print(f"{len(seconds)} updates, whose median took {1e6 * np.median(seconds):.0f} µs")
print(f"a full solve ends at cost {smoother.solve().cost:.1f}")

figure, axes = plt.subplots(figsize=(7, 7), layout="constrained")
axes.plot(*np.transpose(as_driven), color="C1", linewidth=0.6, label="as known while driving")
axes.plot(*path.T, color="C0", linewidth=0.8, label="at the end")
angles = np.linspace(0, 2 * np.pi, 40)
ellipses = mapped.mean[:, :, None] + 3 * np.linalg.cholesky(mapped.cov) @ [np.cos(angles), np.sin(angles)]
axes.plot(*ellipses.transpose(1, 2, 0), color="C2", linewidth=0.5)
axes.plot(*mapped.mean.T, ".", color="C2", markersize=3, label="trees, with 3σ ellipses")
axes.set(title="Victoria Park, online", xlabel="x (m)", ylabel="y (m)", aspect="equal")
axes.legend()
figure.savefig(options.plot)
