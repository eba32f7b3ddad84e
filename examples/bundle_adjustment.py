"""Bundle adjustment: refine cameras and points so that the points project onto their pixels.

    python examples/bundle_adjustment.py [BAL_FILE] [--plot FILE]

Without a file in the format of Bundle Adjustment in the Large, a scene is simulated.
"""

import argparse
import time

import numpy as np

import hatvee as hv
from hatvee import SE3, SO3
from hatvee.formats import BalFile, read_bal

Camera = hv.Product(pose=SE3, lens=hv.Rn(3))  # the pose maps world to camera


def project(camera, point):
    """The camera looks along -z, with a focal length and two radial distortions."""
    focal, k1, k2 = camera.lens
    seen = camera.pose.apply(point)
    p = -seen[:2] / seen[2]
    return focal * (1 + k1 * (p @ p) + k2 * (p @ p) ** 2) * p


def reprojection_error(camera, point, pixel):
    return project(camera, point) - pixel


def cameras_of(numbers):
    pose = SE3.from_parts(rotation=SO3.exp(numbers[:, :3]), translation=numbers[:, 3:6])
    return Camera.from_parts(pose=pose, lens=numbers[:, 6:])


def simulate(rng):
    """Twelve cameras around a ring of points, with half a pixel of noise and a rough first guess."""
    cameras = np.tile([0.0, 0, 0, 0, 0, -8, 500, 0, 0], (12, 1))
    cameras[:, 1] = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    angle = rng.uniform(0, 2 * np.pi, 400)
    points = np.column_stack([2 * np.cos(angle), rng.uniform(-2, 2, 400), 2 * np.sin(angle)])
    i, j = np.nonzero(rng.random((12, 400)) < 0.7)
    pixels = hv.jit(project)(cameras_of(cameras)[i], points[j]) + rng.normal(0, 0.5, (len(i), 2))
    cameras[:, :6] += rng.normal(0, 0.02, (12, 6))
    return BalFile(cameras, points + rng.normal(0, 0.2, points.shape), i, j, pixels)


def problem_of(scene):
    problem = hv.Problem()
    cameras = problem.variable(cameras_of(scene.cameras), name="cameras")
    points = problem.variable(scene.points, name="points")
    problem.add(reprojection_error, cameras[scene.camera_indices], points[scene.point_indices], scene.pixels)
    return problem


def draw(solution, file):
    from matplotlib.figure import Figure  # only pictures need it

    figure = Figure(figsize=(11, 5), layout="constrained")
    view, costs = figure.subplots(1, 2)
    points, centres = solution["points"], solution["cameras"].pose.inverse().translation
    distance = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    view.scatter(*points[distance < 3 * np.median(distance)][:, ::2].T, s=1, label="points")
    view.scatter(*centres[:, ::2].T, marker="^", label="cameras")
    view.set(xlabel="x", ylabel="z", title="The scene from above")
    view.set_aspect("equal", adjustable="datalim")
    view.legend()
    costs.semilogy(solution.history, ".-")
    costs.set(xlabel="iteration", ylabel="sum of squared pixel errors", title="Cost")
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description="Bundle adjustment")
    parser.add_argument("data", nargs="?", help="a BAL file")
    parser.add_argument("--plot", default="bundle_adjustment.png")
    options = parser.parse_args()
    scene = read_bal(options.data) if options.data else simulate(np.random.default_rng(0))

    start = time.perf_counter()
    solution = problem_of(scene).solve()
    seconds = time.perf_counter() - start

    print(f"{len(scene.cameras)} cameras, {len(scene.points)} points, {len(scene.pixels)} observations")
    print(f"cost {solution.history[0]:.1f} -> {solution.cost:.1f}")
    print(f"RMS error {np.sqrt(solution.cost / len(scene.pixels)):.3f} pixels")
    print(f"{solution.iterations} iterations in {seconds:.2f} s: {solution.reason}")
    draw(solution, options.plot)


if __name__ == "__main__":
    main()
