"""Write the headers that loop.cc needs: the error of an edge between two poses, and the plus and minus of SE(3).

python examples/ceres/export.py FOLDER
"""

import argparse
from pathlib import Path

import numpy as np

import hatvee as hv
from hatvee import SE3

SIGMA = np.array([0.1, 0.1, 0.1, 0.02, 0.02, 0.02])  # of a measurement, in metres and radians


def edge(a, b, z):
    return (a.between(b) - z) / SIGMA


def pose_plus(x, delta):
    return x + delta


def pose_minus(y, x):
    return y - x


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    X = SE3.identity()
    (folder / "edge.h").write_text(hv.export_c(edge, X, X, X, wrt=(0, 1)))
    (folder / "pose_plus.h").write_text(hv.export_c(pose_plus, X, np.zeros(6)))
    (folder / "pose_minus.h").write_text(hv.export_c(pose_minus, X, X))
    print(f"Wrote edge.h, pose_plus.h and pose_minus.h in {folder}")


if __name__ == "__main__":
    main()
