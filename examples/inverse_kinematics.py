"""Inverse kinematics within joint limits: the angles at which a seven-joint arm reaches each of many poses.

    python examples/inverse_kinematics.py [--targets 1000] [--plot FILE]

All targets go into one problem, which solves each as a part of its own. A descent can end in a local minimum, often
against a limit, so the targets that it missed are tried again from other starts.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import hatvee as hv
from hatvee import SE3

# The Franka Emika Panda, by its modified Denavit-Hartenberg parameters, in metres and radians
A = [0, 0, 0, 0.0825, -0.0825, 0, 0.088]
D = [0.333, 0, 0.316, 0, 0.384, 0, 0.107]
ALPHA = np.pi / 2 * np.array([0, -1, 1, 1, -1, 1, 1])
LOWER = np.array([-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973])
UPPER = np.array([2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973])
MIDDLE = (LOWER + UPPER) / 2

LINKS = [SE3.exp([a, 0, 0, alpha, 0, 0]) @ SE3.exp([0, 0, d, 0, 0, 0]) for a, d, alpha in zip(A, D, ALPHA, strict=True)]
JOINT_AXIS = np.array([0.0, 0, 0, 0, 0, 1])
REACHED = 1e-12  # a cost below this is a miss of less than a micrometre and a microradian


@hv.jit
def base_from_hand(q):
    pose = SE3.identity()
    for link, angle in zip(LINKS, q, strict=True):
        pose = pose @ link @ SE3.exp(angle * JOINT_AXIS)
    return pose


@hv.jit
def miss(q, target):
    return base_from_hand(q) - target


def solve(targets, starts):
    """The angles for each target, and whether they reach it."""
    problem = hv.Problem()
    q = problem.variable(starts, name="q", lower=LOWER, upper=UPPER)
    problem.add(miss, q, targets)
    solution = problem.solve()
    return solution[q], solution.outcome(q).cost < REACHED


def solve_with_restarts(targets, rng, attempts=20):
    """The angles, and the number of targets that are still missed after each attempt."""
    angles = np.tile(MIDDLE, (len(targets), 1))
    missed = np.arange(len(targets))
    counts = []
    for attempt in range(attempts):
        starts = rng.uniform(LOWER, UPPER, (len(missed), 7)) if attempt else angles
        angles[missed], reached = solve(targets[missed], starts)
        missed = missed[~reached]
        counts.append(len(missed))
        if not len(missed):
            break
    return angles, counts


def draw(angles, counts, file):
    figure = Figure(figsize=(11, 4), layout="constrained")
    joints, progress = figure.subplots(1, 2, width_ratios=[2, 1])
    numbers = np.arange(1, 8)
    joints.violinplot(angles, numbers, showextrema=False)
    joints.hlines([*LOWER, *UPPER], np.tile(numbers - 0.3, 2), np.tile(numbers + 0.3, 2), "black", label="limits")
    joints.set(xlabel="joint", ylabel="angle (rad)", title="The angles that were found")
    joints.legend()
    progress.bar(np.arange(1, len(counts) + 1), counts)
    progress.set(xlabel="attempt", title="Targets still missed")
    progress.locator_params(integer=True)
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description="Inverse kinematics within joint limits")
    parser.add_argument("--targets", type=int, default=1000)
    parser.add_argument("--plot", default="inverse_kinematics.png")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    targets = base_from_hand(rng.uniform(LOWER, UPPER, (options.targets, 7)))

    angles, counts = solve_with_restarts(targets, rng)
    print(f"{len(targets) - counts[0]} of {len(targets)} targets reached from the middle of the joints' ranges")
    print(f"{len(targets) - counts[-1]} reached after {len(counts)} attempts")
    print(f"least distance from a limit: {np.minimum(angles - LOWER, UPPER - angles).min():g} rad")
    draw(angles, counts, options.plot)


if __name__ == "__main__":
    main()
