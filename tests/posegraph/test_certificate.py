import pickle

import numpy as np
import pytest

import hatvee as hv
from examples.make_graph import simulate
from hatvee import SE2, SE3, SO2, SO3


def twisted_ring(group, n=20):
    """A ring whose edges all measure about no turn, and poses that wind once around it: a local minimum."""
    graph, about_z = hv.PoseGraph(group, "chordal"), np.eye(group.dof)[-1]
    graph.add_edges(range(n), [*range(1, n), 0], group.exp(0.01 * about_z))
    return graph, group.exp(np.arange(n)[:, None] * 2 * np.pi / n * about_z)


@pytest.mark.parametrize("group", [SO2, SE2, SE3])
def test_a_local_minimum_is_not_certified(group):
    graph, twisted = twisted_ring(group)
    best, proof = graph.solve(certify=True), graph.certify(twisted)
    assert best.certificate.certified
    assert graph.certify(best.poses).certified
    assert not proof.certified
    assert proof.lower_bound <= best.cost < proof.cost / 100


def test_the_staircase_leaves_a_local_minimum():
    """The guess closes a loop of this graph the wrong way round, and `initial=` tries no other start."""
    graph = simulate(250, rotation_noise=0.35, seed=0).graph(objective="chordal")
    local = graph.solve(initial=graph.solve(max_iterations=0))
    climbed = graph.solve(initial=local, certify=True)
    assert local.converged
    assert climbed.certificate.lower_bound <= climbed.cost < 0.99 * local.cost
    assert climbed.cost <= graph.solve().cost * (1 + 1e-6)


def test_a_certificate_pickles():
    proof = twisted_ring(SE2)[0].solve(certify=True).certificate
    again = pickle.loads(pickle.dumps(proof))
    assert (repr(again), again.reason) == (repr(proof), proof.reason)
    assert again.poses.approx_equal(proof.poses).all()


@pytest.mark.parametrize("group", [SO2, SO3, hv.SO(4), SE2, SE3])
def test_the_bound_holds_at_any_poses(noisy, rng, group):
    _, i, j, Z = noisy(group, sigma=0.05)
    graph = hv.PoseGraph(group, "chordal")
    graph.add_edges(i, j, Z, sigma=rng.uniform(0.5, 2, (len(i), group.dof)))
    result = graph.solve(certify=True)
    assert result.certificate.certified
    assert result.cost * (1 - 1e-4) < result.certificate.lower_bound <= result.cost
    for size in 1e-6, 1e-2, 1.0:
        proof = graph.certify(result.poses + rng.normal(0, size, (12, group.dof)))
        assert proof.lower_bound <= result.cost <= proof.cost
        assert proof.certified == (size == 1e-6)


def test_a_relaxation_that_is_not_tight():
    """Random measurements on a complete graph. A search over a grid of angles is the oracle."""
    (i, j), outcomes = np.triu_indices(4, 1), []
    grid = np.stack(np.meshgrid([0.0], *[np.linspace(0, 2 * np.pi, 50)] * 3), axis=-1).reshape(-1, 4)
    for seed in range(40):
        angles, graph = np.random.default_rng(seed).uniform(-np.pi, np.pi, 6), hv.PoseGraph(SO2, "chordal")
        graph.add_edges(i, j, SO2.from_angle(angles))
        proof = graph.solve(certify=True).certificate
        least = (4 - 4 * np.cos(grid[:, j] - grid[:, i] - angles)).sum(axis=1).min()
        assert proof.lower_bound <= least
        assert proof.cost <= least * (1 + 1e-4) if proof.certified else "not tight" in proof.reason
        outcomes.append(proof.certified)
    assert 0 < sum(outcomes) < 40


def test_under_another_objective_it_is_for_the_chordal_cost():
    run = simulate(400, 3)
    result, chordal = run.graph().solve(certify=True), run.graph(objective="chordal").solve()
    assert result.cost == run.graph().solve().cost
    assert result.certificate.certified
    assert result.certificate.cost == pytest.approx(chordal.cost, rel=1e-6)
    assert "proves nothing about the log cost" in result.notes[-1]


def test_several_fixed_poses_and_parts_far_from_the_origin(noisy):
    graph = hv.PoseGraph(SE3, "chordal")
    for first in 0, 12:
        truth, i, j, Z = noisy(SE3)
        graph.add_poses(first + np.arange(12), SE3.from_parts(translation=[5e6, 4e5, first]) @ truth)
        graph.add_edges(first + i, first + j, Z, sigma=0.02)
    graph.add_landmarks(99, [1, 2, 3])  # which nothing sights
    free = graph.solve(certify=True)
    graph.fix([2, 3, 9])
    held = graph.solve(certify=True)
    assert free.certificate.certified
    assert held.certificate.certified
    assert held.cost >= held.certificate.lower_bound > 1.01 * free.cost


def test_exact_data(noisy):
    _, i, j, Z = noisy(SE3, sigma=0)
    graph = hv.PoseGraph(SE3)
    graph.add_edges(i, j, Z)
    proof = graph.solve(certify=True).certificate
    assert (proof.certified, proof.lower_bound) == (True, 0)


@pytest.mark.parametrize(("sigma", "length"), [(1e-8, 1), (1, 5e6)])
def test_one_stiff_or_long_edge_does_not_pass_a_local_minimum_for_exact(sigma, length):
    graph, twisted = twisted_ring(SE2)
    graph.add_edges(0, 20, step := SE2.from_xyangle([length, 0, 0]), sigma=sigma)
    proof = graph.certify(SE2.concatenate([twisted, step[None]]))
    assert not proof.certified
    assert proof.lower_bound <= twisted_ring(SE2)[0].solve().cost


@pytest.mark.parametrize("sigma", [1e-5, 1e-3])
@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
def test_little_noise_and_unequal_edges_in_any_unit(noisy, rng, sigma, unit):
    _, i, j, Z = noisy(SE3, sigma=sigma)
    graph = hv.PoseGraph(SE3, "chordal")
    graph.add_edges(i, j, Z, sigma=unit * 10 ** rng.uniform(-3, 0, (len(i), 1)))
    proof = graph.solve(certify=True).certificate
    assert proof.certified is True
    assert proof.cost * (1 - 1e-4) < proof.lower_bound <= graph.solve(tolerance=0).cost


def test_a_long_loop(rng):
    n, sigma = 20_000, [0.01, 0.01, 1e-4]
    graph, Z = hv.PoseGraph(SE2, "chordal"), SE2.from_xyangle([1, 0, 2 * np.pi / n] + rng.normal(0, sigma, (n, 3)))
    graph.add_edges(np.arange(n), np.roll(np.arange(n), -1), Z, sigma=sigma)
    assert graph.solve(certify=True).certificate.certified


def test_poses_that_break_the_fixed_ones_are_refused(noisy):
    truth, i, j, Z = noisy(SE2)
    graph = hv.PoseGraph(SE2, "chordal")
    graph.add_edges(i, j, Z)
    free = graph.solve()
    graph.add_poses([0, 7], truth[[0, 7]])
    graph.fix([0, 7])
    assert graph.certify(truth[3] @ graph.solve().poses).certified
    with pytest.raises(hv.InputError, match="poses 0 and 7 are fixed"):
        graph.certify(free.poses)


def test_with_outliers_it_is_for_the_kept_edges():
    result = simulate(600, outliers=0.2).graph().solve(robust=True, certify=True)
    assert result.certificate.certified
    assert result.certificate.cost == pytest.approx(simulate(600).graph(objective="chordal").solve().cost, rel=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("EDGE_PRIOR_SE2_XY 1 0 0 1 0 1", "edge 1 is a prior of pose 1"),
        ("EDGE_SE2_XY 1 5 0 0 1 0 1", "edge 1 is a landmark sighting"),
        ("EDGE_SE2 1 7 0 0 0 1 1 0 1 0 1", "first edge 1 from pose 1 to pose 7"),
    ],
)
def test_where_the_chordal_cost_is_not_defined(read, line, message):
    for objective, certify in ("chordal", False), ("g2o", True):
        with pytest.raises(hv.InputError, match=message):
            read(f"EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n{line}", objective).solve(certify=certify)
