"""Least-squares problems from Hock and Schittkowski, Test Examples for Nonlinear Programming Codes (1981).

Each has its number in that book, and the book's start and least cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

INF = np.inf
ROOT2 = np.sqrt(2)


class Case(NamedTuple):
    residual: Callable
    constraint: Callable
    limits: tuple  # lower and upper, of the constraint
    start: list
    cost: float
    bounds: tuple = (-INF, INF)


def rosenbrock(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def from_2_1(x):
    return x - np.array([2.0, 1.0])


CASES = {
    6: Case(lambda x: 1 - x[:1], lambda x: 10 * (x[1:] - x[0] ** 2), (0, 0), [-1.2, 1], 0),
    14: Case(
        from_2_1,
        lambda x: np.array([x[0] ** 2 / 4 + x[1] ** 2, x[0] - 2 * x[1]]),
        ([-INF, -1], [1, -1]),
        [2, 2],
        9 - 2.875 * np.sqrt(7),
    ),
    15: Case(
        rosenbrock,
        lambda x: np.array([x[0] * x[1], x[0] + x[1] ** 2]),
        ([1, 0], INF),
        [-2, 1],
        306.5,
        (-INF, [0.5, INF]),
    ),
    18: Case(
        lambda x: np.array([0.1, 1]) * x,
        lambda x: np.array([x[0] * x[1], x @ x]),
        (25, INF),
        [2, 2],
        5,
        ([2, 0], 50),
    ),
    22: Case(from_2_1, lambda x: np.array([x[0] + x[1], x[0] ** 2 - x[1]]), (-INF, [2, 0]), [2, 2], 1),
    27: Case(
        lambda x: np.array([0.1 * (x[0] - 1), x[1] - x[0] ** 2]),
        lambda x: x[:1] + x[2] ** 2,
        (-1, -1),
        [2, 2, 2],
        0.04,
    ),
    32: Case(
        lambda x: np.array([x[0] + 3 * x[1] + x[2], 2 * (x[0] - x[1])]),
        lambda x: np.array([6 * x[1] + 4 * x[2] - x[0] ** 3, np.sum(x)]),
        ([3, 1], [INF, 1]),
        [0.1, 0.7, 0.2],
        1,
        (0, INF),
    ),
    42: Case(
        lambda x: x - np.arange(1, 5),
        lambda x: np.array([x[0], x[2] ** 2 + x[3] ** 2]),
        (2, 2),
        [1, 1, 1, 1],
        28 - 10 * ROOT2,
    ),
    52: Case(
        lambda x: np.array([4 * x[0] - x[1], x[1] + x[2] - 2, x[3] - 1, x[4] - 1]),
        lambda x: np.array([x[0] + 3 * x[1], x[2] + x[3] - 2 * x[4], x[1] - x[4]]),
        (0, 0),
        [2] * 5,
        1859 / 349,
    ),
    60: Case(
        lambda x: np.array([x[0] - 1, x[0] - x[1], (x[1] - x[2]) ** 2]),
        lambda x: x[:1] * (1 + x[1] ** 2) + x[2] ** 4,
        (4 + 3 * ROOT2, 4 + 3 * ROOT2),
        [2] * 3,
        0.03256820025,
        (-10, 10),
    ),
    65: Case(
        lambda x: np.array([x[0] - x[1], (x[0] + x[1] - 10) / 3, x[2] - 5]),
        lambda x: np.array([x @ x]),
        (-INF, 48),
        [-5, 5, 0],
        0.9535288567,
        ([-4.5, -4.5, -5], [4.5, 4.5, 5]),
    ),
    77: Case(
        lambda x: np.array([x[0] - 1, x[0] - x[1], x[2] - 1, (x[3] - 1) ** 2, (x[4] - 1) ** 3]),
        lambda x: np.array([x[0] ** 2 * x[3] + np.sin(x[3] - x[4]), x[1] + x[2] ** 4 * x[3] ** 2]),
        ([2 * ROOT2, 8 + ROOT2], [2 * ROOT2, 8 + ROOT2]),
        [2] * 5,
        0.24150513,
    ),
    79: Case(
        lambda x: np.array([x[0] - 1, x[0] - x[1], x[1] - x[2], (x[2] - x[3]) ** 2, (x[3] - x[4]) ** 2]),
        lambda x: np.array([x[0] + x[1] ** 2 + x[2] ** 3, x[1] - x[2] ** 2 + x[3], x[0] * x[4]]),
        ([2 + 3 * ROOT2, 2 * ROOT2 - 2, 2], [2 + 3 * ROOT2, 2 * ROOT2 - 2, 2]),
        [2] * 5,
        0.0787768209,
    ),
}
