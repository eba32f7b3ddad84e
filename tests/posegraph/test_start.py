"""The start and the gauge."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import hatvee as hv
from examples.make_graph import simulate
from hatvee import SE2, SE3, SE23, SO2, Sim3


@pytest.mark.parametrize("edges", [60, 150, 600])
def test_parts_and_missing_poses_agree_with_scipy(rng, edges):
    i, j = np.divmod(rng.choice(np.flatnonzero(np.tri(200, k=-1)), edges, replace=False), 200)
    X, graph = SE3.random(200, rng=rng), hv.PoseGraph(SE3)
    graph.add_edges(i, j, X[i].between(X[j]))
    result = graph.solve(max_iterations=0)
    ids = result.ids.astype(int)
    labels = connected_components(coo_array((np.ones(edges), (i, j)), shape=(200, 200)), directed=False)[1]
    lowest = np.unique(labels, return_index=True)[1][labels[ids]]
    assert result.parts == len(set(lowest))
    assert result.initial_poses.approx_equal(X[lowest].between(X[ids])).all()


def edge_error(Xi, Xj, Z):
    return Xi.between(Xj) - Z


def problem_at(truth, i, j, Z, sigma):
    """The edges as a plain problem that starts at the truth. Its minimum is the oracle."""
    problem = hv.Problem()
    X = problem.variable(truth)
    problem.add(edge_error, X[i], X[j], Z, sigma=sigma)
    return problem, X


def cost_from_the_truth(run):
    problem, X = problem_at(run.truth, run.i, run.j, run.Z, run.sigma)
    problem.fix(X[0])
    return problem.solve().cost


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_any_start_reaches_the_optimum(rng, dimension, noise):
    run = simulate(600, dimension, rotation_noise=noise)
    best = cost_from_the_truth(run)
    for start in None, run.truth.random(600, rng=rng), run.truth.identity(600):
        result = run.graph(start).solve()
        assert result.converged
        assert result.cost < best * (1 + 1e-6)
        assert result[0].approx_equal(result.initial_poses[0], 1e-14)


def with_more_parts(group, poses, rng):
    """The poses, with scales that drift or with velocities."""
    n = len(poses)
    more = (
        {"scale": np.exp(rng.normal(0, 0.03, n).cumsum())} if group is Sim3 else {"velocity": rng.normal(size=(n, 3))}
    )
    return group.from_parts(rotation=poses.rotation, translation=poses.translation, **more)


@pytest.mark.parametrize("group", [Sim3, SE23])
def test_the_guess_from_exact_edges_is_exact(rng, group):
    run, graph = simulate(300, 3), hv.PoseGraph(group)
    truth = with_more_parts(group, run.truth, rng)
    root = rng.normal(size=(len(run.i), group.dof, group.dof))
    graph.add_edges(run.i, run.j, truth[run.i].between(truth[run.j]), information=root @ root.mT + np.eye(group.dof))
    graph.add_priors(7, truth[7])
    graph.add_poses(range(300), group.random(300, rng=rng))
    assert abs(graph.solve(max_iterations=0).poses - truth).max() < 1e-7


@pytest.mark.parametrize("group", [Sim3, SE23])
def test_drifting_similarities_and_extended_poses_reach_the_optimum(group):
    """From the odometry alone, the descent ends at several times this cost."""
    rng, run, graph = np.random.default_rng(1), simulate(2000, 3, rotation_noise=0.08), hv.PoseGraph(group)
    truth, sigma = with_more_parts(group, run.truth, rng), np.append(run.sigma, [0.02] * (group.dof - 6))
    Z = truth[run.i].between(truth[run.j]) + sigma * rng.normal(size=(len(run.i), group.dof))
    graph.add_edges(run.i, run.j, Z, sigma=sigma)
    assert graph.solve().cost < cost_from_the_truth(run._replace(truth=truth, Z=Z, sigma=sigma)) * (1 + 1e-6)


def test_scales_that_no_edge_weighs_follow_from_the_translations(noisy):
    (truth, i, j, _), graph = noisy(Sim3), hv.PoseGraph(Sim3)
    i, j = np.append(i, j), np.append(j, i)
    graph.add_poses(range(12), truth + np.outer(np.arange(12) > 0, [0, 0, 0, 0.3, 0, 0, 0.1]))
    graph.add_edges(i, j, truth[i].between(truth[j]), information=np.diag([1.0] * 6 + [0.0]))
    assert abs(graph.solve().poses - truth).max() < 1e-8


def test_a_loop_that_the_rotations_alone_close_wrongly():
    run = simulate(1000, rotation_noise=0.3, seed=2)
    assert run.graph().solve().cost < cost_from_the_truth(run) * (1 + 1e-6)


def iterations_in_all(graph):
    """The result, and the number of iterations over all its descents."""
    seen = []
    return graph.solve(callback=seen.append), len(seen)


def test_a_long_ring_takes_one_descent():
    """It misses by 0.3 rad, which is much for a loop but far too little to have closed it the wrong way round."""
    n, sigma = 100_000, [0.01, 0.01, 0.001]
    graph, noise = hv.PoseGraph(SE2), np.random.default_rng(0).normal(0, sigma, (n, 3))
    graph.add_edges(np.arange(n), np.roll(np.arange(n), -1), SE2.exp([1, 0, 2 * np.pi / n]) + noise, sigma=sigma)
    result, iterations = iterations_in_all(graph)
    assert result.converged
    assert iterations == result.iterations < 10


def test_a_good_start_takes_one_descent(rng):
    run = simulate(300)
    best = run.graph().solve()
    result, iterations = iterations_in_all(run.graph(best.poses + rng.normal(0, 1e-4, (300, 3))))
    assert result.cost == pytest.approx(best.cost)
    assert iterations == result.iterations


def test_an_optimum_stays_where_it_is():
    run = simulate(300)
    first = run.graph().solve()
    second = run.graph(first.poses).solve()
    assert second.iterations == 0
    np.testing.assert_array_equal(second.poses.params, first.poses.params)


def test_a_local_minimum_does_not():
    graph = hv.PoseGraph(SO2)
    graph.add_poses(range(20), SO2.from_angle(np.arange(20) * np.pi / 10))
    graph.add_edges(range(20), [*range(1, 20), 0], SO2.identity())
    assert graph.solve().cost < 1e-20


def test_missing_vertices_follow_the_odometry(read):
    result = read("VERTEX_SE2 1 5 0 0\nEDGE_SE2 0 2 9 0 0\nEDGE_SE2 0 1 1 0 0\nEDGE_SE2 2 1 -1 0 0").solve()
    np.testing.assert_allclose(result.initial_poses.translation[:, 0], [4, 5, 6])
    assert result.initial_cost == pytest.approx(49)
    assert "Filled in 2 missing" in result.notes[-1]


def test_each_part_has_its_own_gauge(noisy, rng):
    graph, start = hv.PoseGraph(SE3), SE3.random(37, rng=rng)
    graph.add_poses(range(37), start)
    for first in 0, 12, 24:
        _, i, j, Z = noisy(SE3)
        graph.add_edges(first + i, first + j, Z, sigma=0.02)
    graph.fix(17)
    graph.add_priors(30, prior := SE3.random(rng=rng))
    result = graph.solve()
    assert (result.parts, result.converged) == (4, True)
    assert result.cost < 500
    np.testing.assert_array_equal(result[[0, 17, 36]].params, start[[0, 17, 36]].params)
    assert result[30].approx_equal(prior, 1e-6)


@pytest.mark.parametrize("dimension", [2, 3])
def test_position_priors_turn_a_map_that_has_no_vertices(dimension):
    run = simulate(600, dimension)
    group = type(run.truth)
    far = group.from_parts(group.identity().rotation + np.eye(group.dof - dimension)[-1] * 3, [5e6] * dimension)
    graph = hv.PoseGraph(group)
    graph.add_edges(run.i, run.j, run.Z, sigma=run.sigma)
    graph.add_priors(range(0, 600, 20), (far @ run.truth[::20]).translation, sigma=0.1)
    result = graph.solve()
    assert result.converged
    assert result.iterations < 12
    assert abs(result.poses.translation - (far @ run.truth).translation).max() < 1.5


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("seen", ["positions", "landmarks"])
def test_positions_and_landmarks_undo_a_heading_that_drifts_by_radians(dimension, seen):
    n, rng = 2000, np.random.default_rng(2)
    run = simulate(n, dimension, rotation_noise=0.06, seed=2)
    graph, odometry = hv.PoseGraph(type(run.truth)), (run.i[: n - 1], run.j[: n - 1], run.Z[: n - 1])
    graph.add_edges(*odometry, sigma=run.sigma)
    problem, X = problem_at(run.truth, *odometry, run.sigma)
    if seen == "positions":
        z = run.truth[::50].translation + rng.normal(size=(40, dimension))
        graph.add_priors(range(0, n, 50), z, sigma=1.0)
        problem.add(lambda X, z: X.translation - z, X[::50], z)
    else:  # one in each square of 6 m
        _, first, near = np.unique(run.truth.translation[:, :2] // 6, return_index=True, return_inverse=True, axis=0)
        points = run.truth[first].translation + rng.normal(0, 2, (len(first), dimension))
        z = run.truth.inverse().apply(points[near]) + rng.normal(0, 0.05, (n, dimension))
        graph.add_sightings(range(n), n + near, z, sigma=0.05)
        problem.add(lambda X, p, z: X.inverse().apply(p) - z, X, problem.variable(points)[near], z, sigma=0.05)
        problem.fix(X[0])
    assert graph.solve().cost < problem.solve().cost * (1 + 1e-6)


def test_maps_that_share_only_landmarks(noisy, rng):
    graph, points, truths = hv.PoseGraph(SE3), 3 * rng.normal(size=(5, 3)), []
    for first, frame in (0, SE3.identity()), (12, SE3.exp([1, 2, 3, 0, 3.1, 0])):
        truth, i, j, Z = noisy(SE3, sigma=0.001)
        truths.append(frame @ truth)
        graph.add_edges(first + i, first + j, Z, sigma=0.001)
        graph.add_sightings(first + np.arange(5), 50 + np.arange(5), truths[-1][:5].inverse().apply(points), sigma=0.01)
    result = graph.solve()
    assert result.history[0] < 1e4
    assert result.poses.approx_equal(SE3.concatenate(truths), 0.1).all()


@pytest.mark.parametrize("group", [SE2, SE3])
def test_one_position_prior_leaves_the_first_heading(noisy, rng, group):
    (_, i, j, Z), start, place = noisy(group), group.random(12, rng=rng), np.full(group.point_size, 7.0)
    graph = hv.PoseGraph(group)
    graph.add_poses(range(12), start)
    graph.add_edges(i, j, Z, sigma=0.02)
    graph.add_priors(5, place)
    result = graph.solve()
    assert result.converged
    np.testing.assert_allclose(result[5].translation, place, atol=1e-6)
    assert result[0].rotation.approx_equal(start[0].rotation, 1e-9)


def test_a_prior_on_height_leaves_the_first_place(noisy):
    (_, i, j, Z), start = noisy(SE3), SE3.from_parts(translation=[3, 4, 5])
    graph = hv.PoseGraph(SE3)
    graph.add_poses(0, start)
    graph.add_edges(i, j, Z, sigma=0.02)
    graph.add_priors(7, [0, 0, 20], information=np.diag([0.0, 0, 1]))
    result = graph.solve()
    assert result[7].translation[2] == pytest.approx(20)
    np.testing.assert_allclose(result[0].params[[0, 1, 3, 4, 5]], [3, 4, 0, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("information", "end"), [([1, 1, 0], [1, 0, 0.7]), ([1, 0, 1], [1, 3, 0]), ([0, 0, 0], [2, 3, 0.7])]
)
def test_semidefinite_information_leaves_a_direction_as_it_started(information, end):
    graph = hv.PoseGraph(SE2, "g2o")
    graph.add_poses([0, 1], SE2.from_xyangle([[0, 0, 0], [2, 3, 0.7]]))
    graph.add_edges(0, 1, SE2.from_xyangle([1, 0, 0]), information=np.diag(information))
    np.testing.assert_allclose(graph.solve()[1].as_xyangle(), end, atol=1e-7)


def test_relaxed_rotations_that_fade_with_distance(rng):
    n = 20_000
    truth, i, j = SO2.random(n, rng=rng), np.r_[0 : n - 1, 0 : n - 2], np.r_[1:n, 2:n]
    graph = hv.PoseGraph(SO2)
    graph.add_poses(range(n), SO2.identity())
    graph.add_edges(i, j, truth[i].between(truth[j]) + rng.normal(0, 0.25, (len(i), 1)), sigma=0.25)
    assert graph.solve(max_iterations=0).cost < 1.1 * n


def test_a_problem_steps_by_its_retraction():
    def straight_step(X, delta):
        return SE2.from_parts(X.rotation + delta[2:], X.apply(delta[:2]))

    target, ends = SE2.from_xyangle([1, 0, 1]), []
    for retractions in None, {SE2: straight_step}:
        problem = hv.Problem(retractions)
        pose = problem.variable(SE2.identity())
        problem.add(lambda X: X.as_xyangle() - target.as_xyangle(), pose)
        ends.append(problem.solve(max_iterations=1)[pose])
    assert ends[0].approx_equal(SE2.exp([1, 0, 1]))
    assert ends[1].approx_equal(target)


def test_loops_that_only_landmarks_close_are_found_after_radians_of_drift():
    rng = np.random.default_rng(4)
    count, sigma = 1000, [0.05, 0.05, 0.1]
    path, turn = np.zeros((count, 3)), 0.0
    for k in range(1, count):  # a random walk that turns back at 30 m
        x, y, heading = path[k - 1]
        turn = 0.8 * turn + rng.normal(0, 0.05)
        if np.hypot(x, y) > 30:
            turn = 0.25 * np.sign(np.sin(np.arctan2(-y, -x) - heading))
        path[k] = x + np.cos(heading + turn), y + np.sin(heading + turn), heading + turn
    X, points, i = SE2.from_xyangle(path), rng.uniform(-35, 35, (30, 2)), np.arange(count - 1)
    graph = hv.PoseGraph(SE2)
    graph.add_edges(i, i + 1, X[i].between(X[i + 1]) + rng.normal(0, sigma, (count - 1, 3)), sigma=sigma)
    pose, point = np.nonzero(np.linalg.norm(path[:, None, :2] - points, axis=2) < 6)
    seen = X[pose].inverse().apply(points[point]) + rng.normal(0, 0.1, (len(pose), 2))
    graph.add_sightings(pose, count + point, seen, sigma=0.1)
    found = graph.solve()
    graph.add_poses(np.arange(count), X)
    assert found.converged and found.cost < 1.001 * graph.solve().cost
