"""The public pose graphs, and their lowest known costs."""

import csv

from benchmarks.timing import data
from hatvee.formats import read_graph

USUAL = {"intel": 2, "M3500": 2, "city10000": 2, "parking-garage": 3, "sphere2500": 3, "torus3D": 3}
SMALL = {"tinyGrid3D": 3, "smallGrid3D": 3, "ring": 2, "FR079": 2}
DIMENSION = USUAL | SMALL
SAME_COST = 1e-4


def path(name):
    return data(f"pose_graphs/{name}.g2o")


def records(file):
    """The raw numbers of a g2o file."""
    return read_graph(file, quaternions_from_rpy=None)


def optimum(name, objective):
    with open(data("optima.csv")) as file:
        return next(float(row[objective]) for row in csv.DictReader(file) if row["file"] == f"{name}.g2o")


def goal(name, objective):
    return optimum(name, objective) * (1 + SAME_COST)
