"""Graphs as users have them: free gauges, long chains, hubs, and the quality of the ordering."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import splu

from hatvee.errors import LimitError
from hatvee.sparse import Pattern, Structure
from hatvee.sparse.graph import indices


def grid(*shape):
    index = np.arange(np.prod(shape)).reshape(shape)
    lines = [np.moveaxis(index, axis, 0) for axis in range(len(shape))]
    return np.concatenate([np.c_[line[:-1].ravel(), line[1:].ravel()] for line in lines])


def chain(n):
    return np.c_[: n - 1, 1:n]


def planar_poses(positions, edges, whiten):
    """The normal matrix of relative planar poses (x, y, angle). A rigid motion of any part costs nothing."""
    J = np.tile(np.hstack([-np.eye(3), np.eye(3)]), (len(edges), 1, 1))
    dx, dy = (positions[edges[:, 1]] - positions[edges[:, 0]]).T
    J[:, 0, 2], J[:, 1, 2] = dy, -dx
    H = Structure(np.full(len(positions), 3), [edges]).matrix()
    H.add_rows(0, (3, 3), whiten @ J, np.zeros((len(edges), 3)))
    return H


def random_matrix(rng, edges, size):
    H = Structure(np.full(edges.max() + 1, size), [edges]).matrix()
    H.add_rows(0, (size, size), rng.normal(size=(len(edges), size, 2 * size)), rng.normal(size=(len(edges), size)))
    return H


def stored(structure):
    return structure.layout.factor_size


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("edges", [chain(2), chain(40), grid(6, 7), chain(10_000), grid(80, 80)], ids=len)
def test_a_free_gauge_is_three_directions_in_any_unit(rng, edges, unit):
    n = edges.max() + 1
    positions = unit * rng.normal(0.3, 1, (n, 2)).cumsum(axis=0)
    H = planar_poses(positions, edges, np.diag([1 / unit, 2 / unit, 30]))
    factor = H.cholesky()
    assert factor.factorize(fixed=np.arange(3 * n) < 3, freeze=True)
    assert len(factor.frozen) == 0
    assert factor.factorize(freeze=True)
    assert len(factor.frozen) == 3

    # The basis spans the rigid motions: every pose turns alike, and moves as the turn says.
    for motion in factor.null_space().T.reshape(3, n, 3):
        rigid = motion[0] + np.c_[(positions - positions[0])[:, ::-1] * [-1, 1] * motion[0, 2], np.zeros(n)]
        scale = np.array([unit, unit, 1])
        assert np.abs((motion - rigid) / scale).max() < 1e-3 * np.abs(rigid / scale).max()

    b = H @ (rng.normal(size=(n, 3)) * [unit, unit, 1]).ravel()
    x, scale = factor.solve(b), np.sqrt(H.diagonal())
    assert not x[factor.frozen].any()
    assert np.abs((H @ x - b) / scale).max() < 1e-6 * np.abs(b / scale).max()


@pytest.mark.parametrize("n", [5, 300])
def test_only_the_loose_part_is_free(rng, n):
    edges = np.concatenate([chain(n), n + chain(n)])
    H = planar_poses(rng.normal(size=(2 * n + 1, 2)), edges, np.eye(3))
    factor = H.cholesky()
    assert factor.factorize(fixed=np.arange(6 * n + 3) < 3, freeze=True)
    assert len(factor.frozen) == 6
    moved = abs(factor.null_space()).reshape(2 * n + 1, -1).max(axis=1) > 0
    assert np.flatnonzero(moved).tolist() == list(range(n, 2 * n + 1))


@pytest.mark.parametrize("side", [4, 30])
def test_information_of_condition_1e9_is_not_singular(rng, side):
    edges, n = grid(side, side), side**2
    axes = np.linalg.qr(rng.normal(size=(len(edges), 3, 3)))[0]
    H = planar_poses(np.indices((side, side)).reshape(2, n).T, edges, np.diag([1, 30, 10**4.5]) @ axes)
    factor = H.cholesky()
    assert factor.factorize(fixed=np.arange(3 * n) < 3)
    assert factor.factorize(freeze=True)
    assert len(factor.frozen) == 3


def test_variance_grows_along_a_chain():
    n = 100_000
    H = Structure(np.ones(n, int), [chain(n + 1) - 1]).matrix()
    H.add_rows(0, (1, 1), np.tile([[-1.0, 1.0]], (n, 1, 1)), np.zeros((n, 1)))
    factor = H.cholesky()
    assert factor.factorize(freeze=True)
    np.testing.assert_allclose(factor.inverse_blocks().ravel(), np.arange(1, n + 1), rtol=1e-6)


def assert_fill_like_superlu(edges):
    n = edges.max() + 1
    A = scipy.sparse.coo_array((np.ones(len(edges)), edges.T), (n, n)).tocsc()
    A = (A + A.T + n * scipy.sparse.identity(n)).tocsc()
    options = {"diag_pivot_thresh": 0, "relax": 1, "options": {"SymmetricMode": True}}
    order = Structure(np.ones(n, int), [edges]).analysis.order
    assert splu(A[order][:, order], "NATURAL", **options).L.nnz < 1.1 * splu(A, "MMD_AT_PLUS_A", **options).L.nnz


@pytest.mark.parametrize("shape", [(70, 70), (12, 12, 12), (2000, 2)])
def test_fill_on_grids(shape):
    assert_fill_like_superlu(grid(*shape))


@pytest.mark.parametrize("name", ["intel", "M3500", "city10000", "parking-garage", "sphere2500", "torus3D"])
def test_fill_on_public_graphs(data, name):
    lines = (data / "pose_graphs" / f"{name}.g2o").read_text().splitlines()
    assert_fill_like_superlu(np.array([line.split()[1:3] for line in lines if line.startswith("EDGE")], int))


@pytest.mark.parametrize("rim", [False, True])
def test_a_hub_goes_last(rng, rim):
    n = 50_000
    spokes = np.c_[np.zeros(n, int), 1 : n + 1]
    H = random_matrix(rng, np.concatenate([spokes, 1 + chain(n)]) if rim else spokes, 2)
    assert stored(H.pattern) < 24 * n
    factor = H.cholesky()
    assert factor.factorize(1.0)
    x = factor.solve(H.gradient)
    np.testing.assert_allclose(H @ x + x, H.gradient, atol=1e-8)


def test_points_go_before_cameras(rng):
    cameras, points = 30, 2000
    seen = (rng.integers(cameras - 3, size=(points, 1)) + np.arange(4)).ravel()
    rows = np.c_[seen, cameras + np.arange(points).repeat(4)]
    H = Structure([9] * cameras + [3] * points, [rows]).matrix()
    assert H.pattern.analysis.panels >= points
    assert stored(H.pattern) < 1.1 * points * 3 * (3 + 4 * 9)
    H.add_rows(0, (9, 3), rng.normal(size=(len(rows), 2, 12)), rng.normal(size=(len(rows), 2)))
    factor = H.cholesky()
    assert factor.factorize()
    np.testing.assert_allclose(H @ factor.solve(H.gradient), H.gradient, atol=1e-10)


def test_an_analysis_is_shared_on_request_and_only_on_the_same_graph():
    edges = grid(20, 20)
    structure = Structure(np.full(400, 6), [edges])
    assert structure.resized(2).analysis is structure.analysis
    assert Structure(np.full(400, 3), [edges.astype(np.int32)], like=structure).analysis is structure.analysis
    for blocks, other in (400, edges[1:]), (400, edges[::-1]), (401, edges):
        assert Structure(np.full(blocks, 6), [other], like=structure).analysis is not structure.analysis


def test_a_pattern_plans_no_factor():
    n = 3000
    everything = np.arange(n)[None]  # one clique, whose factor would take 144 terabytes
    assert Pattern(np.full(n, 2000), [everything]).size == 2000 * n


@pytest.mark.parametrize("edges", [grid(10, 10, 10), chain(30_000)], ids=len)
def test_any_number_of_threads_gives_the_same_bits(rng, monkeypatch, edges):
    H, results = random_matrix(rng, edges, 6), []
    for count in 1, 2, 5:
        monkeypatch.setenv("HATVEE_THREADS", str(count))
        factor = H.cholesky()
        assert not factor.factorize(np.where(np.arange(H.pattern.size) == 3000, -1e3, 1.0))
        assert factor.factorize(1.0, freeze=True)
        results.append(factor.solve(H.gradient))
    assert all(np.array_equal(x, results[0]) for x in results)
    np.testing.assert_allclose(H @ results[0] + results[0], H.gradient, atol=1e-10)


@pytest.mark.parametrize("sizes", [[3], [2, 7]])
def test_threads_share_a_forest_to_the_bit(rng, monkeypatch, sizes):
    """A mesh, a chain, a star, and blocks that stand alone, with tasks far smaller than are worth a thread."""
    monkeypatch.setattr("hatvee.sparse.supernodal.OPERATIONS_PER_THREAD", 1)
    monkeypatch.setattr("hatvee.sparse.substitution.NUMBERS_PER_THREAD", 1)
    edges = np.concatenate([grid(30, 30), 900 + chain(500), 1400 + np.c_[np.zeros(99, int), 1:100]])
    structure, size = Structure([sizes[0]] * 900 + [sizes[-1]] * 620, [edges[:1740], edges[1740:]]), sizes[-1]
    H, results = structure.matrix(), []
    for group, (count, width) in enumerate([(1740, sizes[0]), (598, size)]):
        H.add_rows(group, (width, width), rng.normal(size=(count, 2, 2 * width)), rng.normal(size=(count, 2)))
    b = rng.normal(size=(structure.size, 3))
    for count in 1, 2, 3, 16:
        monkeypatch.setenv("HATVEE_THREADS", str(count))
        factor = H.cholesky()
        assert factor.factorize(1.0)
        results.append(np.column_stack([factor.solve(b), factor.solve(H.gradient)]))
    assert all(np.array_equal(x, results[0]) for x in results)
    np.testing.assert_allclose(H @ results[0] + results[0], np.column_stack([b, H.gradient]), atol=1e-10)


def test_calls_from_several_threads_at_once():
    def solve(_):
        H = random_matrix(np.random.default_rng(0), grid(30, 30), 6)
        factor = H.cholesky()
        assert factor.factorize(1.0)
        return factor.solve(H.gradient)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(solve, range(8)))
    assert all(np.array_equal(x, solve(0)) for x in results)


def test_a_list_past_32_bits_is_refused():
    with pytest.raises(LimitError, match="2,147,483,648 blocks"):
        indices(2**31)
