"""Point-to-plane ICP: find the pose that lays one scan on another.

    python examples/icp.py [POINTS_FILE] [--plot FILE]

The file holds x y z on each line; without one, a terrain is simulated. Half of the points are the map. The
other half, with noise and seen from a pose that ICP must recover, are the scan.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import hatvee as hv
from hatvee import SE3


def plane_distance(map_from_scan, point, anchor, normal):
    return normal @ (map_from_scan.apply(point) - anchor)


def fit(pose, points, anchors, normals):
    """One iteration's problem. The number of pairs changes each time, which compiles nothing."""
    problem = hv.Problem()
    unknown = problem.variable(pose, name="pose")
    problem.add(plane_distance, unknown, points, anchors, normals)
    return problem.solve(max_iterations=1)[unknown]


def icp(scan, target, reach):
    """The pose, and each iteration's RMS distance from the planes."""
    tree = KDTree(target)
    patches = target[tree.query(target, k=12)[1]]
    patches -= patches.mean(axis=1, keepdims=True)
    normals = np.linalg.eigh(patches.swapaxes(-1, -2) @ patches)[1][:, :, 0]

    pose, errors = SE3.identity(), []
    for _ in range(30):
        distance, nearest = tree.query(pose.apply(scan), distance_upper_bound=reach)
        paired = distance < reach
        pairs = scan[paired], target[nearest[paired]], normals[nearest[paired]]
        errors.append(np.sqrt(np.mean(hv.jit(plane_distance)(pose, *pairs) ** 2)))
        pose = fit(pose, *pairs)
        if len(errors) > 1 and abs(errors[-1] - errors[-2]) < 1e-4 * errors[-1]:
            break
    return pose, errors


def terrain(rng):
    x, y = rng.uniform(-5, 5, (2, 20_000))
    return np.column_stack([x, y, np.sin(x) * np.cos(0.7 * y) + 0.3 * np.sin(2 * y)])


def draw(target, scan, pose, errors, file):
    figure = Figure(figsize=(11, 4), layout="constrained")
    section, progress = figure.subplots(1, 2, width_ratios=[2, 1])
    for label, points in {"map": target, "scan before": scan, "scan after": pose.apply(scan)}.items():
        section.scatter(*points[abs(points[:, 1]) < 0.04 * target[:, 1].std()][:, ::2].T, s=8, label=label)
    section.set(xlabel="x", ylabel="z", title="A section through y = 0")
    section.legend()
    progress.semilogy(errors, ".-")
    progress.set(xlabel="iteration", title="RMS distance from the planes")
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description="Point-to-plane ICP")
    parser.add_argument("data", nargs="?", help="a text file of points")
    parser.add_argument("--plot", default="icp.png")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    cloud = rng.permutation(np.loadtxt(options.data, usecols=(0, 1, 2)) if options.data else terrain(rng))
    cloud -= cloud.mean(axis=0)

    size = np.sqrt(cloud.var(axis=0).sum())
    truth = SE3.exp([0.08 * size, -0.05 * size, 0.05 * size, 0.03, -0.05, 0.1])
    target, scan = cloud[::2], truth.inverse().apply(cloud[1::2])
    scan += rng.normal(0, 0.001 * size, scan.shape)

    pose, errors = icp(scan, target, reach=0.15 * size)
    miss = np.linalg.norm((pose - truth).reshape(2, 3), axis=1)
    print(f"{len(scan)} points, {len(errors)} iterations, RMS distance {errors[0]:.4f} -> {errors[-1]:.4f}")
    print(f"translation error {miss[0]:.5f}, rotation error {np.degrees(miss[1]):.4f} degrees")
    draw(target, scan, pose, errors, options.plot)


if __name__ == "__main__":
    main()
