"""Graphs built in Python: objectives, ids, bad input, writing and solving again."""

import copy
import io
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import hatvee as hv
from examples.make_graph import simulate
from hatvee import SE2, SE3, SO2, SO3

FORWARD = SE2.from_xyangle([1, 0, 0])


def yawed(x, yaw):
    return f"{x} 0 0 0 0 {np.sin(yaw / 2)} {np.cos(yaw / 2)}"


UPPER = " ".join(map(str, np.diag([1, 4, 9, 100, 100, 100])[np.triu_indices(6)]))
EDGE_3D = f"""VERTEX_SE3:QUAT 0 {yawed(0, 0)}
VERTEX_SE3:QUAT 1 {yawed(1.1, np.pi / 2 + 0.2)}
EDGE_SE3:QUAT 0 1 {yawed(1, np.pi / 2)} {UPPER}"""
EDGE_2D = f"VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1.1 0 {np.pi / 2 + 0.2}\nEDGE_SE2 0 1 1 0 {np.pi / 2} 1 0 0 4 0 100"


@pytest.mark.parametrize(
    ("objective", "costs"),
    [("g2o", (1.0366711079, 4.04)), ("log", (4.0398336004, 4.0398336004)), ("chordal", (4.008725, 7.989369))],
)
def test_the_cost_of_one_edge(read, objective, costs):
    for text, cost in zip((EDGE_3D, EDGE_2D), costs, strict=True):
        result = read(text, objective).solve()
        assert result.initial_cost == pytest.approx(cost, rel=2e-7 if objective == "chordal" else 1e-10)
        assert result.converged
        assert result.cost < 1e-20


@pytest.mark.parametrize("group", [SO2, SO3, hv.SO(4), hv.Sim3])
def test_other_groups(noisy, group):
    truth, i, j, Z = noisy(group, sigma=1e-4)
    graph = hv.PoseGraph(group)
    graph.add_edges(i, j, Z, sigma=1e-4)
    result = graph.solve()
    assert result.converged
    assert 0.3 < result.cost / (group.dof * (len(i) - 11)) < 2
    assert abs(result.poses - truth).max() < 0.1


def test_large_ids_stay_exact(tmp_path):
    ids = [3, 2**53 + 1, 2**63, 2**64 - 2, 2**64 - 1]
    graph = hv.PoseGraph(SE2)
    graph.add_edges(ids[:-1], ids[1:], FORWARD)
    graph.fix([np.int64(3)])
    graph.solve().write(tmp_path / "out.g2o")
    result = hv.PoseGraph.read(tmp_path / "out.g2o").solve()
    assert result.ids.tolist() == ids
    assert result.edges.tolist() == [list(pair) for pair in zip(ids[:-1], ids[1:], strict=True)]
    np.testing.assert_allclose(result[[2**64 - 1, 3, 2**64 - 2]].translation[:, 0], [4, 0, 3], atol=1e-12)
    with pytest.raises(hv.InputError, match=str(2**53)):
        result[2**53]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.add_edges(-1, 2, FORWARD), "i holds -1"),
        (lambda g: g.add_edges(1, [2.0], FORWARD), "j holds 2.0"),
        (lambda g: g.add_edges(1, np.array([2.5]), FORWARD), "j holds 2.5"),
        (lambda g: g.add_edges(1, 2**64, FORWARD), "j holds 18446744073709551616"),
        (lambda g: g.add_edges(4, 4, FORWARD), "pose 4 to itself"),
        (lambda g: g.add_edges([1, 2], [3, 4, 5], FORWARD), "broadcast"),
        (lambda g: g.add_edges([1, 2], [3, 4], SE2.identity(3)), r"batch shape \(3,\)"),
        (lambda g: g.add_edges(1, 2, SE3.identity()), "needs SE2"),
        (lambda g: g.add_edges(1, 2, FORWARD, sigma=0), "positive"),
        (lambda g: g.add_edges(1, 2, FORWARD, information=-np.eye(3)), "semidefinite"),
        (lambda g: g.add_edges(1, 2, FORWARD, sigma=1, covariance=np.eye(3)), "only one"),
        (lambda g: g.add_edges(1, 2, FORWARD, trusted=[0]), "trusted"),
        (lambda g: g.add_poses([5, 5], FORWARD), "pose 5 is given a starting value twice"),
        (lambda g: g.add_sightings(7, 1, [0, 0]), "id 1 names both"),
        (lambda g: g.add_sightings([7, 8], [9, 7], [0, 0]), "id 7 names both"),
        (lambda g: g.add_landmarks(np.arange(100), [0, 0]), "id 0 names both"),
        (lambda g: g.add_priors(1, [0, 0, 0]), "length 2"),
        (lambda g: g.add_priors(1, [0, np.nan]), "finite"),
        (lambda g: g.add_edges(1, 2, FORWARD, loss=hv.Cauchy), "the loss is"),
        (lambda g: g.remove_edges([0, 1]), "positions holds 1; the graph has 1 edge"),
        (lambda g: g.remove_edges([True]), "integers"),
        (lambda g: g.fix(9), "id 9"),
        (lambda g: g.solve(initial=FORWARD), "result"),
        (lambda g: hv.PoseGraph(SE2, "gtsam"), "g2o, log, chordal"),
        (lambda g: hv.PoseGraph(hv.Sim3, "chordal"), "not for Sim3"),
        (lambda g: hv.PoseGraph(SE2).solve(), "no edges"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    graph = hv.PoseGraph(SE2)
    graph.add_edges(0, 1, FORWARD)
    with pytest.raises(hv.InputError, match=message):
        call(graph)
    assert repr(graph) == "<SE2 graph of 2 poses and 1 edge>"
    assert graph.solve().ids.tolist() == [0, 1]


def test_a_sigma_in_radians_is_written_in_g2os_units(tmp_path):
    graph = hv.PoseGraph(SE3)
    graph.add_edges(0, 1, SE3.identity(), sigma=0.1)
    graph.write(tmp_path / "out.g2o")
    upper = np.array((tmp_path / "out.g2o").read_text().splitlines()[-1].split()[10:], float)
    np.testing.assert_allclose(upper, np.diag([100, 100, 100, 400, 400, 400])[np.triu_indices(6)])


@pytest.mark.parametrize("group", [SE2, SE3])
def test_every_kind_of_measurement_survives_writing(noisy, rng, tmp_path, group):
    (truth, i, j, Z), d = noisy(group, sigma=0.001), group.point_size
    points, seen = rng.normal(size=(3, d)), np.arange(12)
    graph = hv.PoseGraph(group)
    graph.add_sightings(seen, 100 + seen % 3, truth.inverse().apply(points[seen % 3]), sigma=0.01)
    graph.add_edges(i, j, Z, sigma=0.01)
    graph.add_priors(4, truth[4], sigma=0.02)
    graph.add_priors([0, 9], truth[[0, 9]].translation, covariance=1e-4 * np.eye(d))
    result = graph.solve()
    np.testing.assert_allclose(result[[100, 101, 102]], points, atol=0.02)
    assert result.covariance(100).shape == (d, d)
    result.write(tmp_path / "out.g2o")
    again = hv.PoseGraph.read(tmp_path / "out.g2o").solve()
    assert again.initial_cost == pytest.approx(result.cost, rel=1e-2)
    np.testing.assert_array_equal(again.edges, result.edges)


@pytest.mark.parametrize("objective", ["g2o", "log"])
def test_adding_to_a_graph_that_was_read(read, tmp_path, objective):
    graph = read(EDGE_3D, objective)
    first = graph.solve()
    graph.add_edges([1, 1], 2, SE3.exp([[0, 0, 0, 0, 0, 0.01], [0, 0, 0, 0, 0, -0.01]]), sigma=0.01)
    second = graph.solve(initial=first)
    assert second.cost == pytest.approx(2, rel=1e-4)
    assert first.ids.tolist() == [0, 1]
    assert second.initial_poses[1].approx_equal(first[1], 1e-15)
    second.write(tmp_path / "out.g2o")
    assert EDGE_3D.splitlines()[-1] in (tmp_path / "out.g2o").read_text()
    assert hv.PoseGraph.read(tmp_path / "out.g2o", objective).solve().initial_cost == pytest.approx(second.cost)


def test_growing_a_graph_ends_where_the_whole_does():
    run, graph, result = simulate(400), hv.PoseGraph(SE2), None
    for end in range(0, 400, 100):
        new = run.j // 100 == end // 100
        graph.add_edges(run.i[new], run.j[new], run.Z[new], sigma=run.sigma)
        result = graph.solve(initial=result)
    assert result.cost == pytest.approx(run.graph().solve().cost, rel=1e-7)


def test_calls_of_any_size_build_the_same_graph(rng, tmp_path):
    run, graph = simulate(400), hv.PoseGraph(SE2, "log")
    cuts = np.cumsum(rng.choice([1, 1, 1, 5, 50], 100))
    for poses, edges in zip(np.split(rng.permutation(400), cuts), np.split(np.arange(len(run.i)), cuts), strict=True):
        graph.add_poses(poses, run.truth[poses])
        graph.add_edges(run.i[edges], run.j[edges], run.Z[edges], sigma=run.sigma)
        if len(poses):
            with pytest.raises(hv.InputError, match=f"pose {poses[0]} is given a starting value twice"):
                graph.add_poses(int(poses[0]), FORWARD)
        if len(poses) == 5:
            graph.solve(max_iterations=0)
    graph.solve().write(tmp_path / "pieces.g2o")
    run.graph(run.truth).solve().write(tmp_path / "whole.g2o")
    assert (tmp_path / "pieces.g2o").read_text() == (tmp_path / "whole.g2o").read_text()


def test_graphs_and_results_pickle():
    graph = simulate(300).graph()
    result = graph.solve(certify=True)
    covariance = result.covariance(7)
    loaded = pickle.loads(pickle.dumps(result))
    np.testing.assert_array_equal(loaded.covariance(7), covariance)
    assert loaded.certificate.lower_bound == result.certificate.lower_bound
    assert pickle.loads(pickle.dumps(graph)).solve().cost == result.cost


class OnlyPlainData(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy") or (module, name) == ("hatvee.storage", "load")
        return super().find_class(module, name)


def through_plain_pickle(thing):
    return OnlyPlainData(io.BytesIO(pickle.dumps(thing))).load()


def test_pickles_are_plain_data_and_lose_nothing(read, tmp_path):
    text = f"# a map\nVERTEX3 5 1 0 0 0 0 0\nROBOTLASER1 0 1\nEDGE3 5 6 1 0 0 0 0 0.1 {UPPER}\nFIX 5\n"
    graph = read(text, "log")
    step = SE3.exp([1, 0, 0, 0, 0, 0])
    graph.add_edges([6, 7], [7, 8], step, sigma=0.01, trusted=True)
    graph.add_edges(6, 8, SE3.exp([0, 9, 0, 1, 0, 0]), sigma=0.01)
    graph.add_sightings([6, 7], 20, [[2, 1, 0], [1, 1.5, 0]], sigma=0.1, loss=hv.Cauchy(2))
    graph.add_landmarks(20, [4, 1, 0])
    result = graph.solve(robust=True)
    assert result.outliers.tolist() == [3]

    result.write(tmp_path / "first.g2o", drop_outliers=True)
    for again in through_plain_pickle(result), through_plain_pickle(graph).solve(robust=True):
        again.write(tmp_path / "copy.g2o", drop_outliers=True)
        assert (tmp_path / "copy.g2o").read_text() == (tmp_path / "first.g2o").read_text()
        assert (again.cost, again.initial_cost, again.notes) == (result.cost, result.initial_cost, result.notes)
        np.testing.assert_array_equal(again.joint(8, 20), result.joint(8, 20))


def test_a_copy_grows_apart_from_its_graph():
    graph = hv.PoseGraph(SE2)
    graph.add_edges(0, 1, FORWARD)
    copy.copy(graph).add_edges(1, 2, FORWARD, loss=hv.Huber())
    assert repr(graph) == "<SE2 graph of 2 poses and 1 edge>"


@pytest.mark.parametrize("objective", ["log", "chordal"])
@pytest.mark.parametrize("loss", [hv.Huber(1), hv.Cauchy(2), hv.Graduated(3)], ids=["Huber", "Cauchy", "Graduated"])
def test_a_loss_applies_to_its_own_edges(objective, loss):
    graph = hv.PoseGraph(SE2, objective)
    graph.add_edges(0, [1, 1], SE2.from_xyangle([[1.0, 0, 0], [1.2, 0, 0]]), sigma=0.1)
    graph.add_edges(0, 1, SE2.from_xyangle([5, 0, 0]), sigma=0.1, loss=loss)
    x = np.linspace(1, 2, 100_001)
    far = (5 - x) / 0.1
    costs = ((x - 1) / 0.1) ** 2 + ((x - 1.2) / 0.1) ** 2 + (loss(far) if callable(loss) else 9)
    result = graph.solve()
    assert result.cost == pytest.approx(costs.min(), rel=1e-6)
    assert result[1].translation[0] == pytest.approx(x[costs.argmin()], abs=1e-3)
    with pytest.raises(hv.InputError, match="edge 2 has a loss"):
        graph.solve(certify=True)


def test_false_closures_under_a_loss_do_not_fold_the_map(rng):
    run = simulate(400)
    clean = run.graph().solve()
    graph = run.graph()
    for i, j in rng.choice(400, (15, 2), replace=False):
        graph.add_edges(i, j, SE2.identity(), sigma=run.sigma, loss=hv.GemanMcClure(3))
    assert abs(graph.solve().poses.translation - clean.poses.translation).max() < 0.05


def test_removing_edges(read, tmp_path):
    kept = ["EDGE_SE2 0 1 1.00 0 0 1 0 0 1 0 1", "EDGE_PRIOR_SE2_XY 1 3.0 0 1 0 1"]
    graph = read(f"{kept[0]}\nEDGE_SE2 0 1 9 0 0 1 0 0 1 0 1\nEDGE_SE2_XY 1 7 1 1 1 0 1\n{kept[1]}\n")
    graph.add_edges([1, 1], [2, 3], FORWARD)
    before = graph.solve()
    graph.remove_edges([4, 1, 2])
    result = graph.solve(initial=before)
    assert result.edges.tolist() == graph.edges.tolist() == [[0, 1], [1, 1], [1, 3]]
    assert (result.ids.tolist(), result.landmark_ids.tolist(), len(before.edges)) == ([0, 1, 3], [], 6)
    assert result.cost < 1e-12
    result.write(tmp_path / "out.g2o")
    assert (tmp_path / "out.g2o").read_text().splitlines()[3:5] == kept
    graph.remove_edges(range(3))
    with pytest.raises(hv.InputError, match="no edges"):
        graph.solve()


def test_the_joint_covariance_of_a_chain():
    graph = hv.PoseGraph(SE2)
    graph.add_edges([10, 20], [20, 30], FORWARD, sigma=0.1)
    graph.add_sightings(20, 5, [0, 0], sigma=0.2)
    result = graph.solve()
    A = FORWARD.inverse().adjoint()
    expected = 0.01 * np.block([[np.eye(3), A.T], [A, A @ A.T + np.eye(3)]])
    np.testing.assert_allclose(result.joint(20, 30), expected, atol=1e-12)
    np.testing.assert_allclose(result.joint([20, 30], 5)[0, 3:, 3:], 0.05 * np.eye(2), atol=1e-12)


def test_a_result_as_a_problem():
    graph = hv.PoseGraph(SE2)
    graph.add_edges([0, 1], [1, 2], FORWARD, sigma=0.1, trusted=True)
    graph.add_edges(0, 2, SE2.from_xyangle([0, 9, 1]), sigma=0.1)
    graph.add_sightings([0, 2], 7, [[1, 1], [-1, 1.1]], sigma=0.1)
    result = graph.solve(robust=True)
    problem, poses, landmarks = result.as_problem()
    solution = problem.solve()
    assert solution.history[0] == pytest.approx(result.cost)
    np.testing.assert_allclose(solution.covariance(landmarks[0]), result.covariance(7), rtol=1e-4)

    problem, poses, _ = result.as_problem(hold_first=False)
    problem.add(lambda X, Z: X - Z, poses[2], SE2.from_xyangle([50, 0, 0]), sigma=0.1)
    assert problem.solve().cost == pytest.approx(result.cost, rel=1e-5)


def test_the_callback_sees_each_iteration_and_can_stop():
    graph, seen = simulate(300).graph(), []
    result = graph.solve(callback=lambda so_far: seen.append(so_far.cost))
    assert seen == result.history[1:].tolist()
    stopped = graph.solve(certify=True, callback=lambda so_far: True)
    assert (stopped.iterations, stopped.converged, stopped.certificate) == (1, False, None)
    assert not graph.solve(max_iterations=1).converged


def test_as_a_trajectory():
    graph = hv.PoseGraph(SE2)
    graph.add_edges([9, 5], [20, 9], FORWARD)
    np.testing.assert_allclose(graph.solve().as_trajectory([1.0, 2.0, 4.0]).at(3.0).translation, [1.5, 0], atol=1e-12)


def test_a_free_direction_is_named_by_id():
    graph = hv.PoseGraph(SE2)
    graph.add_edges(10, 20, FORWARD)
    graph.add_edges(20, 70, FORWARD, information=np.diag([1.0, 1, 0]))
    result = graph.solve()
    with pytest.raises(hv.SingularError, match="1 direction is free, and moves pose 70"):
        result.covariance(70)
    assert result.determined([10, 20, 70]).tolist() == [True, True, False]
    np.testing.assert_allclose(result.covariance(20), np.eye(3), atol=1e-12)


def test_a_solve_does_not_import_scipys_algorithms(project):
    code = (
        "import sys; from examples.make_graph import simulate; simulate(300).graph().solve(); "
        "assert 'scipy.sparse' not in sys.modules and 'scipy.linalg' not in sys.modules"
    )
    simulate(300).graph().solve()  # fills the cache; compiling is what imports SciPy
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True)


def test_an_earlier_result_yields_to_a_pose_that_is_fixed_at_a_value_given_since():
    graph = hv.PoseGraph(SE2)
    graph.add_edges([0, 1, 2], [1, 2, 3], SE2.from_xyangle([1, 0, 0]))
    graph.add_poses([0, 1], SE2.identity())
    result = graph.solve()
    graph.add_poses(3, SE2.from_xyangle([5, 0, 0]))
    graph.fix([1, 3])
    for _ in range(2):
        result = graph.solve(initial=result)
        np.testing.assert_allclose(result.poses.translation[:, 0], [0, 1, 3, 5], atol=1e-6)


def test_later_changes_to_the_callers_arrays_do_not_reach_the_graph():
    i, j, trusted = np.array([0, 1, 0]), np.array([1, 2, 2]), np.array([True, True, False])
    steps, W, point = np.array([[1.0, 0, 0], [1, 0, 0], [9, 0, 0]]), np.eye(3) * 1e4, np.array([[1.0, 1.0]])
    start, graph = np.array([[0.0, 0, 1, 0], [1, 0, 1, 0], [2, 0, 1, 0]]), hv.PoseGraph(SE2)
    graph.add_poses([0, 1, 2], SE2.from_params(start))
    graph.add_landmarks([7], point)
    graph.add_edges(i, j, SE2.from_xyangle(steps), information=np.broadcast_to(W, (3, 3, 3)), trusted=trusted)
    graph.add_sightings([1], [7], point, information=W[:2, :2])
    before = graph.solve(robust=True)
    for array in i, j, steps, W, point, start:
        array += 1
    trusted[:] = True
    before.landmarks[:] = before.initial_landmarks[:] = 0
    after = graph.solve(robust=True)
    assert after.outliers.tolist() == [2] and after.initial_cost == before.initial_cost
    assert np.array_equal(after.poses.params, before.poses.params) and np.allclose(after[7], [2, 1])


@pytest.mark.parametrize("middle", [1.0, 4.0])
def test_each_edge_has_its_own_noise_though_the_first_and_last_agree(middle):
    graph = hv.PoseGraph(SE2)
    W = np.array([1.0, middle, 1.0])[:, None, None] * np.eye(3)
    graph.add_edges(0, [1, 1, 1], SE2.from_xyangle([[0, 0, 0], [1, 0, 0], [0, 0, 0]]), information=W)
    assert graph.solve()[1].translation[0] == pytest.approx(middle / (2 + middle))


def test_one_noise_for_all_edges_is_stored_once():
    n, graph = 50_000, hv.PoseGraph(SE3)
    Z = SE3.identity().broadcast_to(n)
    tracemalloc.start()
    graph.add_edges(np.arange(n), np.arange(1, n + 1), Z, sigma=0.1)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 0.5 * n * 36 * 8
