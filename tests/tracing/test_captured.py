"""A trace is used again only while a new one would be the same, and what was recorded travels as it is."""

import abc
import copy
import enum
import pickle
import time
import types
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import map_coordinates

import hatvee as hv
from hatvee import SE2
from hatvee.calculus import plans_of
from hatvee.native import machine

TARGET = np.array([2.0, 0.0, 5.0])


class Camera:
    scale = 1.0

    def __init__(self):
        self.focal = 500.0
        self.lens = types.SimpleNamespace(centre=np.zeros(2), table=np.zeros(1))

    @hv.jit
    def project(self, p):
        return self.scale * self.focal * p[:2] / p[2] + self.lens.centre + self.lens.table[0]


@pytest.mark.parametrize("size", [1, 100_000])
def test_an_object_among_the_arguments_is_seen_as_it_is_now(size, monkeypatch):
    camera, p = Camera(), np.ones(3)
    camera.lens.table = np.zeros(size)
    assert_allclose(camera.project(p), 500)
    camera.focal = 800.0
    assert_allclose(camera.project(p), 800)
    camera.lens.centre[1] = 5
    assert_allclose(camera.project(p), [800, 805])
    camera.lens.table[0] = 2
    assert_allclose(camera.project(p), [802, 807])
    monkeypatch.setattr(Camera, "scale", 0.5)
    assert_allclose(camera.project(p), [402, 407])


def offset():
    return TARGET[0]


@dataclass
class Model:
    goal: float

    def error(self, x):
        return x - self.goal - offset()


class Mode(enum.Enum):
    NEAR = 1
    FAR = 2

    def goal(self):
        return offset()


def changing_functions():
    """Each is a residual, and something that moves its root."""
    cell, array, model, items = 0.0, np.zeros(1), Model(0.0), {"goal": [0.0]}
    numbers, rng, module = iter(range(99)), np.random.default_rng(0), types.ModuleType("settings")
    module.goal = 0.0
    made = abc.ABCMeta("Made", (), {"goal": 0.0})
    derived = type("Meta", (type,), {"goal": 0.0})("Derived", (), {})

    def rebind():
        nonlocal cell
        cell += 1

    return {
        "closure": (lambda x: x - cell, rebind),
        "array": (lambda x: x - array[0], partial(np.add, array, 1, out=array)),
        "global of a helper": (lambda x: x - offset(), partial(np.add, TARGET, 1, out=TARGET)),
        "attribute": (model.error, lambda: setattr(model, "goal", model.goal + 1)),
        "nested": (partial(lambda d, x: x - d["goal"][-1], items), lambda: items["goal"].append(len(items["goal"]))),
        "module": (lambda x: x - module.goal, lambda: setattr(module, "goal", module.goal + 1)),
        "method of an enum": (lambda x, mode=Mode.FAR: x - mode.goal(), partial(np.add, TARGET, 1, out=TARGET)),
        "class made by a call": (lambda x: x - made.goal, lambda: setattr(made, "goal", made.goal + 1)),
        "metaclass": (lambda x: x - derived.goal, lambda: setattr(type(derived), "goal", derived.goal + 1)),
        "iterator": (lambda x: x - next(numbers), int),
        "generator": (lambda x: x - rng.normal(), int),
        "global generator": (lambda x: x - np.random.normal(), int),  # noqa: NPY002
        "random element": (lambda x: x - SE2.random().translation[0], int),
        "clock": (lambda x, now=time.perf_counter: x - now() % 1, int),
    }


@pytest.mark.parametrize("name", changing_functions())
def test_a_plain_function_is_seen_as_it_is_at_each_add(name, monkeypatch):
    monkeypatch.setitem(globals(), "TARGET", TARGET.copy())
    residual, change = changing_functions()[name]
    problem = hv.Problem()
    x = problem.variable(np.zeros(3), scalar=True)
    for k in range(3):
        problem.add(residual, x[k])
        change()
    assert len(set(problem.solve()[x].round(7))) == 3


def test_an_unchanged_function_keeps_its_plans():
    def make(goal):
        return lambda x: np.sin(x) - goal - hv.SO2.identity().log() - Model(1.0).error(TARGET[1]) - Mode.FAR.goal()

    assert plans_of(make(2.0)) is plans_of(make(2.0)) is not plans_of(make(3.0))
    assert plans_of(hv.imu_error) is plans_of(hv.imu_error)


@pytest.mark.parametrize(("dtype", "most"), [(bool, 1), (float, 2)])
def test_the_patterns_of_a_captured_mask_share_their_code(dtype, most, rng, monkeypatch):
    loads, load = [], machine.load
    monkeypatch.setattr(machine, "load", lambda *args: loads.append(args) or load(*args))
    x = rng.normal(size=16)
    for _ in range(20):
        seen = (rng.random(16) < 0.5).astype(dtype)
        assert_allclose(hv.jit(lambda x: np.where(seen, x, 2 * x))(x), np.where(seen, x, 2 * x))  # noqa: B023
    assert 1 <= len(loads) <= most


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda problem: pickle.loads(pickle.dumps(problem))])
def test_a_copied_problem_is_the_problem_that_was_recorded(duplicate, rng):
    G = hv.SO(5)
    goal, path = G.exp(rng.normal(0, 0.3, G.dof)), hv.Trajectory([0, 2], SE2.from_xyangle([[0, 0, 0], [2, 0, 0]]))
    problem = hv.Problem()
    v, R, t = problem.variable(np.zeros(3)), problem.variable(G.identity()), problem.variable(0.5)
    for k in range(3):
        problem.add(lambda v: v[k] - k, v, loss=lambda r: r * r)  # noqa: B023
    problem.add(lambda R: R - goal, R)
    problem.add(lambda t: path.at(t).translation[0] - 1.5, t)
    solution = duplicate(problem).solve()
    assert_allclose([*solution[v], solution[t]], [0, 1, 2, 1.5], atol=1e-7)
    assert solution[R].approx_equal(goal, 1e-6)


@hv.jit
def doubled(x, factor=2.0):
    return factor * x


def test_pickling_leaves_the_function_alone():
    assert pickle.loads(pickle.dumps(doubled))(3.0) == 6
    assert doubled.__wrapped__.__qualname__ == "doubled"


@pytest.mark.parametrize("shape", [(7, 9), (7, 9, 3), (1, 4)])
def test_lookup_interpolates_as_scipy_does(shape, rng):
    image, points = rng.integers(0, 256, shape).astype(np.uint8), rng.uniform(-1, 9, (50, 2))
    planes = np.moveaxis(np.atleast_3d(image).astype(float), -1, 0)
    expected = np.stack([map_coordinates(plane, points.T, order=1, mode="nearest") for plane in planes], -1)
    value, J = hv.value_and_jacobian(lambda point: hv.lookup(image, point))(points)
    assert_allclose(value, expected.reshape(50, *shape[2:]), atol=1e-10)
    step = np.array([1e-7, -2e-7])
    assert_allclose(J @ step, hv.lookup(image, points + step) - value, atol=1e-10)
    assert np.isnan(hv.lookup(image, [np.nan, 0.0])).all()


def test_an_image_is_aligned_by_its_photometric_error(rng):
    def error(X, pixel, brightness: hv.Scalar):
        return hv.lookup(image, X.apply(pixel)) - brightness

    rows, columns = np.mgrid[:120, :120]
    truth, pixels = SE2.from_xyangle([0.8, -0.6, 0.01]), rng.uniform(20, 100, (200, 2))
    for frame in range(2):
        image = np.sin(rows / 9 + frame) * np.cos(columns / 7)
        problem = hv.Problem()
        X = problem.variable(SE2.identity())
        problem.add(error, X, pixels, hv.lookup(image, truth.apply(pixels)))
        assert problem.solve()[X].approx_equal(truth, 1e-6)
