import numpy as np
import pytest
from click.testing import CliRunner

import hatvee as hv
from examples.make_graph import simulate
from hatvee import SE2, SO3
from hatvee.cli import main


def assert_separated(result, run, order=None):
    rejected = result.outliers if order is None else order[result.outliers]
    true = len(run.i) - run.false
    assert np.count_nonzero(rejected >= true) >= 0.98 * run.false
    assert np.count_nonzero(rejected < true) <= 0.01 * (true - len(run.truth) + 1)


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("share", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("seed", [0, 1])
def test_false_closures_are_rejected(dimension, share, seed):
    run = simulate(1500, dimension, share, seed=seed)
    assert_separated(run.graph().solve(robust=True), run)


@pytest.mark.parametrize("scale", [1e-3, 1e3, [10, 10, 1], [1, 1, 10]])
def test_badly_scaled_information(scale):
    run = simulate(1500, outliers=0.3)
    assert_separated(run._replace(sigma=run.sigma * scale).graph().solve(robust=True), run)


def test_two_sessions_in_any_order_and_nothing_trusted(rng):
    run = simulate(1500, outliers=0.3)
    order = rng.permutation(np.flatnonzero(np.arange(len(run.i)) != 800))
    graph = hv.PoseGraph(SE2)
    graph.add_edges(run.i[order], run.j[order], run.Z[order], sigma=run.sigma)
    result = graph.solve(robust=True)
    assert result.parts == 1
    assert_separated(result, run, order)


def test_rotation_averaging(rng):
    truth, (i, j) = SO3.random(40, rng=rng), np.triu_indices(40, 1)
    false = rng.random(len(i)) < 0.2
    Z = truth[i].between(truth[j]) + rng.normal(0, np.where(false, 2, 0.01)[:, None], (len(i), 3))
    graph = hv.PoseGraph(SO3)
    graph.add_edges(i, j, Z)
    np.testing.assert_array_equal(graph.solve(robust=True).outliers, np.flatnonzero(false))


@pytest.mark.parametrize("trusted", [False, True])
def test_a_few_closures_are_judged_by_their_stated_noise(tmp_path, trusted):
    graph = hv.PoseGraph(SE2)
    graph.add_edges(range(11), range(1, 12), SE2.from_xyangle([1, 0, np.pi / 6]), sigma=0.01, trusted=True)
    graph.add_priors(0, SE2.identity())
    graph.add_edges(11, 0, SE2.from_xyangle([1.01, 0, np.pi / 6]), sigma=0.01)
    graph.add_edges(2, 8, SE2.identity(), sigma=0.01, trusted=trusted)
    result = graph.solve(robust=True)
    assert (13 in result.outliers) != trusted
    if not trusted:
        assert result.edges[result.outliers].tolist() == [[2, 8]]
        result.write(tmp_path / "kept.g2o", drop_outliers=True)
        assert hv.PoseGraph.read(tmp_path / "kept.g2o").solve().initial_cost == pytest.approx(result.cost, rel=1e-3)


def test_exact_data():
    run = simulate(600, outliers=0.2)
    true = len(run.i) - run.false
    exact = SE2.concatenate([run.truth[run.i[:true]].between(run.truth[run.j[:true]]), run.Z[true:]])
    assert run._replace(Z=exact).graph().solve(robust=True).outliers.tolist() == list(range(true, len(run.i)))


def straight_drive(i, j, Z):
    graph = hv.PoseGraph(SE2)
    graph.add_edges(range(800), range(1, 801), SE2.from_xyangle([1, 0, 0]), sigma=[0.02, 0.02, 0.001], trusted=True)
    graph.add_edges(i, j, Z, sigma=[0.05, 0.05, 0.01])
    return graph


@pytest.mark.parametrize("count", [1, 5, 12])
def test_false_closures_alone_do_not_set_the_scale(rng, count):
    i = rng.integers(0, 400, count)
    result = straight_drive(i, i + rng.integers(200, 400, count), SE2.identity()).solve(robust=True)
    assert len(result.outliers) == count
    np.testing.assert_allclose(result[800].translation, [800, 0], atol=1e-6)


def test_nor_does_a_run_of_them_that_agree_with_each_other(rng):
    i, Z = 100 + np.arange(10), SE2.exp(rng.normal(0, [0.05, 0.05, 0.01], (10, 3)))
    assert len(straight_drive(i, i + 500, Z).solve(robust=True).outliers) == 10


@pytest.mark.parametrize("seed", range(4))
def test_two_true_closures_among_four_false_ones(seed):
    rng, sigma = np.random.default_rng(seed), [0.02, 0.02, 0.005]
    two_laps, graph = SE2.exp(np.arange(120)[:, None] * [1, 0, np.pi / 30]), hv.PoseGraph(SE2)
    again, wrong = rng.choice(60, 2, replace=False), rng.choice(60, 4, replace=False)
    i, j = np.r_[0:119, again], np.r_[1:120, again + 60]
    Z = two_laps[i].between(two_laps[j]) + rng.normal(0, sigma, (121, 3))
    graph.add_edges(i, j, Z, sigma=sigma, trusted=j == i + 1)
    graph.add_edges(wrong, wrong + rng.integers(15, 45, 4), SE2.exp(rng.normal(0, 0.1, (4, 3))), sigma=sigma)
    assert graph.solve(robust=True).outliers.tolist() == [121, 122, 123, 124]


def test_a_cost_far_above_the_stated_noise_is_noted():
    def noted(graph, **options):
        return [note for note in graph.solve(**options).notes if "stated noise predicts" in note]

    spoiled = simulate(400, outliers=0.1).graph()
    (note,) = noted(spoiled)
    assert "--robust" in note
    assert not noted(spoiled, robust=True)
    assert not noted(spoiled, max_iterations=0)
    assert not noted(simulate(400).graph())

    all_trusted = hv.PoseGraph(SE2)
    all_trusted.add_edges([0, 0], [1, 1], SE2.from_xyangle([[1, 0, 0], [2, 0, 0]]), sigma=0.01, trusted=True)
    (note,) = noted(all_trusted)
    assert "1,666.7 times" in note
    assert "--robust" not in note


def test_the_command_names_robust(tmp_path):
    simulate(400, outliers=0.1).graph().write(tmp_path / "in.g2o")
    assert "--robust" in CliRunner().invoke(main, ["solve", str(tmp_path / "in.g2o")]).output


def test_false_closures_do_not_replace_odometry_that_is_not_marked_as_trusted():
    run = simulate(500, outliers=0.6, translation_noise=0.02, rotation_noise=0.002, seed=2)
    distances = np.linalg.norm(run.truth[run.i].between(run.truth[run.j]).translation, axis=1)
    true = np.random.default_rng(2).choice(np.arange(499, len(run.i) - run.false), 2, replace=False)
    edges, graph = np.r_[0:499, true, np.flatnonzero(distances > 4)[:25]], hv.PoseGraph(SE2)
    graph.add_edges(run.i[edges], run.j[edges], run.Z[edges], sigma=run.sigma)
    assert graph.solve(robust=True).outliers.tolist() == list(range(501, 526))
