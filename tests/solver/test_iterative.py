"""The iterative linear solver, against the direct one and against dense NumPy."""

import _thread
import threading
import time

import numpy as np
import pytest

import hatvee as hv
from hatvee import SE2, SE3
from hatvee.sparse import Structure


@pytest.fixture
def iterative(monkeypatch):
    """From its call on, problems are solved as if they were large. Without `room`, no factor fits in memory."""

    def refuse(*args):
        raise hv.LimitError("no room for a factor")

    def switch(room=False):
        monkeypatch.setattr("hatvee.sparse.satellites.CHUNK", 2000)
        monkeypatch.setattr("hatvee.solver.iterative.BATCH", 1200)
        monkeypatch.setattr("hatvee.solver.rows.SHORTEST_RUN", 1)
        monkeypatch.setattr("hatvee.sparse.schur.SHARE", 1)
        monkeypatch.setattr("hatvee.solver.iterative.MANY_NUMBERS", 0)
        monkeypatch.setattr("hatvee.solver.choice.DEAR", 0)
        monkeypatch.setattr("hatvee.solver.choice.MANY_PRODUCTS", 0)
        if not room:
            monkeypatch.setattr(Structure, "_analyze", refuse)

    return switch


def reprojection(camera, point, pixel):
    seen = camera.apply(point)
    return seen[:2] / seen[2] - pixel


class Scene:
    """Cameras on an arc, which see each point `views` times."""

    def __init__(self, cameras=12, points=300, views=4, shuffled=False, sigma=1e-3, loss=None, **bounds):
        rng = np.random.default_rng(0)
        angle = np.linspace(-1, 1, cameras)
        poses = SE3.exp([0, 0, 8.0, 0, 0, 0]) @ SE3.exp(np.outer(angle, [0, 0, 0, 0, 1, 0]))
        self.truth = rng.uniform(-2, 2, (points, 3))
        j = np.arange(points).repeat(views)
        i = rng.random((points, cameras)).argsort(axis=1)[:, :views].ravel()
        order = rng.permutation(len(j)) if shuffled else np.arange(len(j))
        self.i, self.j = i[order], j[order]
        seen = poses[self.i].apply(self.truth[self.j])
        self.pixels = seen[:, :2] / seen[:, 2:] + rng.normal(0, 1e-3, (len(j), 2))
        if loss:
            self.pixels[::37] += 0.05
        self.problem = hv.Problem()
        self.cameras = self.problem.variable(poses + rng.normal(0, 0.003, (cameras, 6)))
        self.points = self.problem.variable(self.truth + rng.normal(0, 0.02, self.truth.shape), **bounds)
        variables = self.cameras[self.i], self.points[self.j]
        self.problem.add(reprojection, *variables, self.pixels, sigma=sigma, loss=loss)

    def anchored(self):
        self.problem.fix(self.cameras[[0, -1]])
        return self

    def with_other_terms(self):
        """A second sensor, surveyed, fixed and tied points, odometry, and a variable that all sightings share."""
        problem, points, cameras = self.problem, self.points, self.cameras
        centre = problem.variable(np.zeros(2))
        some = slice(None, None, 3)
        sighting = cameras[self.i[some]], points[self.j[some]], self.pixels[some]
        problem.add(lambda c, X, p, pixel: reprojection(X, p, pixel) + c, centre, *sighting, sigma=2e-3)
        problem.add(np.subtract, points[10:40], self.truth[10:40], sigma=0.05)
        problem.add(lambda p, q, d: p - q - d, points[50:60], points[55:65], self.truth[50:60] - self.truth[55:65])
        problem.add(lambda a, b: a - b, cameras[1:], cameras[:-1])
        problem.fix(points[100:110])
        problem.fix(points[120:130], [1])
        return self


SCENES = {
    "a free gauge": Scene,
    "rows in any order": lambda: Scene(shuffled=True).anchored(),
    "several kinds of term": lambda: Scene().with_other_terms(),
    "a loss": lambda: Scene(loss=hv.Huber(2.0), shuffled=True).anchored(),
    "a graduated loss": lambda: Scene(views=8, cameras=25, points=100, loss=hv.Graduated()).anchored(),
    "bounds": lambda: Scene(lower=-1.97, upper=1.97).anchored(),
    "slopes beyond float32": lambda: Scene(sigma=1e-45).anchored(),
}


@pytest.mark.parametrize("room", [False, True])
@pytest.mark.parametrize("name", SCENES)
def test_reaches_the_direct_solvers_minimum(name, room, iterative):
    scene, again = SCENES[name](), SCENES[name]()
    expected = scene.problem.solve()
    iterative(room)
    found = again.problem.solve()
    assert found.converged and expected.converged
    assert found.cost == pytest.approx(expected.cost, rel=3e-8)
    if name != "a free gauge":
        np.testing.assert_allclose(found[again.points], expected[scene.points], atol=1e-4)


def test_a_constraint_gives_the_direct_solvers_minimum(iterative):
    def solve():
        scene = Scene().anchored()
        scene.problem.constrain(lambda p: p @ p, scene.points[:5], equal=1.01 * np.sum(scene.truth[:5] ** 2, axis=1))
        return scene.problem.solve()

    expected = solve()
    iterative(room=True)
    found = solve()
    assert found.converged and found.cost == pytest.approx(expected.cost, rel=1e-7)


@pytest.mark.parametrize("room", [False, True])
def test_threads_give_the_same_bits(room, iterative, monkeypatch):
    iterative(room)
    results = []
    for count in "1", "2", "5":
        monkeypatch.setenv("HATVEE_THREADS", count)
        scene = Scene(shuffled=True).with_other_terms()
        solution = scene.problem.solve()
        results.append((solution.history.tobytes(), solution[scene.points].tobytes()))
    assert results[0] == results[1] == results[2]


def test_a_large_scene_plans_no_factor_until_a_covariance_needs_one(monkeypatch):
    scene = Scene(cameras=300, points=3000, views=5).anchored()
    analysed = []
    analyze = Structure._analyze
    monkeypatch.setattr(Structure, "_analyze", lambda self: analysed.append(self.size) or analyze(self))
    solution = scene.problem.solve()
    assert solution.converged and solution.cost == pytest.approx(2 * 15_000 - 3 * 3000 - 6 * 298, rel=0.05)
    assert max(analysed, default=0) <= 6 * 300
    variances = solution.covariance(scene.cameras[1:-1]).diagonal(axis1=1, axis2=2)
    assert ((variances > 0) & (variances < 0.1)).all()


def test_a_free_gauge_stays_about_where_it_started():
    scene = Scene(cameras=20, points=4000)
    solution = scene.problem.solve()
    assert solution.converged
    assert abs(np.mean(solution[scene.points] - scene.truth, axis=0)).max() < 0.02


def test_without_room_for_a_factor_a_pose_graph_is_solved_and_its_covariance_refused(rng, iterative):
    def build():
        problem = hv.Problem()
        poses = problem.variable(start)
        problem.add(lambda a, b, z: a.between(b) - z, poses[i], poses[j], Z, sigma=0.01)
        problem.fix(poses[0])
        return problem, poses

    truth = SE2.random(200, rng)
    i, j = np.r_[:199, rng.integers(100, size=100)], np.r_[1:200, rng.integers(100, 200, size=100)]
    Z = truth[i].between(truth[j]) + rng.normal(0, 0.01, (len(i), 3))
    start = truth + rng.normal(0, 0.05, (200, 3))
    expected = build()[0].solve()
    iterative()
    problem, poses = build()
    found = problem.solve()
    assert found.converged and found.cost == pytest.approx(expected.cost, rel=3e-8)
    with pytest.raises(hv.LimitError):
        found.covariance(poses)


def test_a_point_seen_once_does_not_slide_along_its_ray(iterative):
    iterative()
    problem = hv.Problem()
    rng = np.random.default_rng(1)
    start = rng.uniform(-2, 2, (100, 3)) + [0, 0, 8]
    camera, points = problem.variable(SE3.identity()), problem.variable(start)
    problem.add(reprojection, camera, points, start[:, :2] / start[:, 2:] + rng.normal(0, 1e-3, (100, 2)))
    problem.add(lambda X: X.log(), camera)
    solution = problem.solve()
    moved = solution[points] - start
    assert solution.converged and solution.cost < 1e-20
    assert abs(np.sum(moved * start, axis=1)).max() < 1e-3 < abs(moved).max()


def chain(stiffness):
    """Tight ties, and weak pulls that move the whole chain. Nearly all of the cost cannot be helped."""
    problem = hv.Problem()
    x = problem.variable(np.zeros(400), scalar=True)
    problem.add(np.subtract, x[1:], x[:-1], sigma=stiffness**-0.5)
    targets = np.tile([[1.0], [-0.98]], (200, 1, 1))
    problem.add(np.subtract, x[::2, None], targets[..., 0])
    return problem, x


@pytest.mark.parametrize("room", [False, True])
def test_a_soft_direction_is_not_taken_for_convergence(room, iterative):
    iterative(room)
    problem, x = chain(1e10)
    solution = problem.solve()
    assert solution.converged
    np.testing.assert_allclose(solution[x], 0.01, atol=1e-4)


def test_iterations_that_give_up_claim_no_minimum(iterative, monkeypatch):
    iterative()
    monkeypatch.setattr("hatvee.solver.iterative.MOST_ITERATIONS", 3)
    solution = chain(1e10)[0].solve()
    assert not solution.converged and "too slowly" in solution.reason


def test_factors_that_start_alike_leave_their_saddle(rng, iterative):
    iterative()
    table = rng.normal(size=(8, 2)) @ rng.normal(size=(2, 80))
    problem = hv.Problem()
    left, right = problem.variable(np.ones((8, 2))), problem.variable(np.ones((80, 2)))
    problem.add(lambda a, b, entry: a @ b - entry, left[:, None], right, table[..., None])
    assert problem.solve().cost < 1e-12


def test_like_terms_that_start_alike_leave_their_saddle(iterative):
    """Here the free directions move several blocks at once."""
    iterative(room=True)
    t = np.linspace(0, 5, 200)[:, None]
    problem = hv.Problem()
    a, b, c, d = (problem.variable(np.ones(1)) for _ in range(4))
    offsets = problem.variable(np.zeros((200, 1)))
    y = 3 * np.exp(-0.3 * t) + 2 * np.exp(-4 * t)
    problem.add(lambda a, b, c, d, e, t, y: a * np.exp(-b * t) + c * np.exp(-d * t) + e - y, a, b, c, d, offsets, t, y)
    problem.add(np.subtract, offsets, [0.0], sigma=0.1)
    assert problem.solve().cost < 1e-12


def test_blocks_too_large_to_compile_in(rng, iterative):
    A, B, y = rng.normal(size=(3, 60, 13))
    i, j = np.arange(60) % 3, np.arange(60) // 4
    dense = np.zeros((60, 13, 18, 13))
    dense[np.arange(60), :, i] = A[:, :, None] * np.eye(13) + 0.1
    dense[np.arange(60), :, 3 + j] = B[:, :, None] * np.eye(13) + np.eye(13, k=1)
    expected = np.linalg.lstsq(dense.reshape(60 * 13, -1), y.ravel(), rcond=None)[1][0]

    def error(a, b, A, B, y):
        return A * a + 0.1 * a.sum() + B * b + np.concatenate([b[1:], [0.0]]) - y

    iterative(room=True)
    problem = hv.Problem()
    problem.add(error, problem.variable(np.zeros((3, 13)))[i], problem.variable(np.zeros((15, 13)))[j], A, B, y)
    assert problem.solve().cost == pytest.approx(expected, rel=1e-8)


def test_ctrl_c_stops_the_iterations_and_the_problem_can_be_solved_again(iterative, monkeypatch):
    iterative()
    monkeypatch.setenv("HATVEE_THREADS", "2")
    scene = Scene()
    expected = scene.problem.solve()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            scene.problem.solve()
    assert scene.problem.solve().cost == expected.cost
