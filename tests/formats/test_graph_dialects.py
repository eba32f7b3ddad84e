"""Each program's records, from the file to the solved graph and back into g2o."""

import gzip

import g2opy
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm, logm

import hatvee as hv
from hatvee import SE2, SE3, Sim3
from hatvee.formats import KINDS
from hatvee.posegraph.files import read_poses

ORIGIN = "0 0 0 0 0 0 1"
I, J = np.array([[0, 1, 2, 3, 0, 1], [1, 2, 3, 4, 4, 3]])  # a loop with a chord


def words(*arrays):
    return " ".join(str(number) for array in arrays for number in np.ravel(array))


def upper(matrix):
    return words(matrix[np.triu_indices(len(matrix))])


UNIT3, UNIT6 = upper(np.eye(3)), upper(np.eye(6))
TWO_POSES = f"VERTEX_SE3:QUAT 0 {ORIGIN}\nVERTEX_SE3:QUAT 1 2 0 0 0 0 0 1\nEDGE_SE3:QUAT 0 1 2 0 0 0 0 0 1 {UNIT6}\n"


@pytest.fixture
def graph(save):
    return lambda text, *args, **options: hv.PoseGraph.read(save(text), *args, **options)


@pytest.fixture
def written(tmp_path):
    def written(result):
        result.write(tmp_path / "out.g2o")
        return (tmp_path / "out.g2o").read_text()

    return written


@pytest.fixture
def in_g2o(save):
    """The number of edges that g2o loads from a text, and their cost."""

    def in_g2o(text):
        optimizer = g2opy.SparseOptimizer()
        assert optimizer.load(str(save(text, "for_g2o.g2o")))
        optimizer.initialize_optimization()
        optimizer.compute_active_errors()
        return len(optimizer.edges()), optimizer.active_chi2()

    return in_g2o


@pytest.fixture
def agrees_with_g2o(written, in_g2o):
    def check(result):
        assert in_g2o(written(result)) == (len(result.edges), pytest.approx(result.cost, rel=1e-6, abs=1e-12))

    return check


def dense_information(rng, size):
    root = np.eye(size) + 0.3 * rng.normal(size=(size, size))
    return 50 * root.T @ root


def test_the_table_has_each_reading_once():
    assert len({(kind.tag, kind.dialect) for kind in KINDS}) == len(KINDS)


# TORO and iSAM


@pytest.mark.parametrize("objective", ["g2o", "log", "chordal"])
@pytest.mark.parametrize(("format", "entry"), [("toro", 100), ("isam", 10)])
def test_weights_in_3d_are_per_radian_under_every_objective(graph, written, objective, format, entry):
    chain = graph(f"EDGE3 0 1 1 0 0 0 0 0 {upper(entry * np.eye(6))}\n", format, objective=objective)
    chain.add_edges(0, 2, SE3.identity(), sigma=0.1)
    result = chain.solve()
    assert_allclose(result.covariance([1, 2]), [0.01 * np.eye(6)] * 2, atol=1e-9)
    assert_allclose(graph(written(result)).solve().covariance([1, 2]), [0.01 * np.eye(6)] * 2, atol=1e-9)


def test_each_edge_of_a_mixed_file_keeps_its_own_unit(graph):
    weights = upper(100 * np.eye(6))
    result = graph(f"EDGE3 0 1 1 0 0 0 0 0 {weights}\nEDGE_SE3:QUAT 0 2 {ORIGIN} {weights}\n", "log").solve()
    assert_allclose(result.covariance([1, 2])[:, 5, 5], 0.01)


def test_toros_short_tags(graph, agrees_with_g2o):
    result = graph("VERTEX 0 0 0 0\nVERTEX 1 1 0 0\nEDGE 0 1 1.25 0 0 4 0 9 16 0 0\n").solve()
    assert_allclose(result[1].translation, [1.25, 0], atol=1e-12)
    assert_allclose(result.covariance(1), np.diag([1 / 4, 1 / 9, 1 / 16]), atol=1e-12)
    agrees_with_g2o(result)


@pytest.mark.parametrize(
    ("text", "cost"),
    [
        ("ODOMETRY 0 1 2 0 0 4 0 0 4 0 4\nLANDMARK 0 2 5 0 2 0 2\nLANDMARK 1 2 2.25 0 2 0 2\n", 1),
        ("EDGE2 0 1 2 0 0 4 0 0 4 0 4\nEDGE2 0 1 3.25 0 0 2 0 0 2 0 2\n", 5),
    ],
)
def test_isam_in_the_plane(graph, agrees_with_g2o, text, cost):
    result = graph(text).solve()
    assert result.cost == pytest.approx(cost)
    assert "square root" in result.notes[0]
    agrees_with_g2o(result)


def test_isams_root_is_upper_triangular(graph, agrees_with_g2o, rng):
    R, S = (np.linalg.cholesky(dense_information(rng, size)).T for size in (6, 3))
    result = graph(f"EDGE3 0 1 1 2 3 0.1 0.2 0.3 {upper(R)}\nPOINT3 0 1 4 5 6 {upper(S)}\n").solve()
    assert_allclose(result[1].rotation.as_euler("xyz"), [0.1, 0.2, 0.3])
    assert_allclose(np.linalg.inv(result.covariance(1)), R.T @ R, atol=1e-8)
    assert_allclose(np.linalg.inv(result.covariance(11)), S.T @ S, atol=1e-8)
    agrees_with_g2o(result)


def test_evidence_or_the_format_tells_toro_from_isam(graph):
    edge = f"EDGE3 0 1 1 0 0 0 0 0 {upper(4 * np.eye(6))}\n"

    def variance(text, format=None):
        return graph(text, format).solve().covariance(1)[0, 0]

    assert variance("VERTEX3 0 0 0 0 0 0 0\n" + edge) == variance(edge, "toro") == pytest.approx(1 / 4)
    assert variance(edge + "POINT3 0 7 1 1 1\n") == variance(edge, "isam") == pytest.approx(1 / 16)
    assert variance(f"EDGE3 0 1 1 0 0 0 0 0 {UNIT6}\n") == pytest.approx(1)  # both readings agree
    with pytest.raises(hv.InputError, match="line 1: .*--format toro or --format isam"):
        graph(edge)
    with pytest.raises(hv.InputError, match="line 2: the format is given as toro, which has no POINT3"):
        graph(edge + "POINT3 0 7 1 1 1\n", "toro")
    with pytest.raises(hv.InputError, match="the format is 'ceres'; it must be one of g2o, toro, isam"):
        graph(edge, "ceres")


def test_the_objective_may_stand_in_the_formats_place(graph):
    text = "VERTEX2 0 0 0 0\nEDGE2 0 1 1 0 0 1 0 1 1 0 0\n"
    assert [graph(text, name).objective for name in ("g2o", "log", "chordal")] == ["g2o", "log", "chordal"]


def test_gtsams_variances_under_isams_tags(graph):
    result = graph("ODOMETRY 0 1 1 0 0 0.01 0 0 0.04 0 0.0001\nLANDMARK 0 2 1 1 0.5 0 0.5\n").solve()
    assert_allclose(result.covariance(1), np.diag([0.01, 0.04, 0.0001]), atol=1e-12)
    assert_allclose(result.covariance(2), 0.5 * np.eye(2), atol=1e-12)


def test_odometry_is_trusted_across_the_ids_of_landmarks(graph):
    steps = "".join(f"ODOMETRY {k} {k + 2} 1 0 0\nLANDMARK {k} {k + 1} 0 1\n" for k in (0, 2, 4))
    assert "Rejected 0 of 1 loop closure." in graph(steps + "ODOMETRY 0 6 3 0 0\n").solve(robust=True).notes


@pytest.mark.parametrize(
    ("name", "format", "cost", "tolerance"),
    [("victoriaPark", None, 6184.12, 1e-5), ("sphere2500", "isam", 14805, 1e-3), ("torus2000Points", None, None, None)],
)
def test_isams_own_files(data, agrees_with_g2o, name, format, cost, tolerance):
    result = hv.PoseGraph.read(data / "isam" / f"{name}.txt", format).solve()
    assert result.converged
    assert cost is None or result.cost == pytest.approx(cost, rel=tolerance)
    agrees_with_g2o(result)


# Priors and bearings


@pytest.mark.parametrize("prior", ["EDGE_SE3_XYZ_PRIOR {} 0", "EDGE_POINTXYZ_PRIOR {}", "EDGE_SE3_PRIORXYZ {}"])
def test_positions_of_poses_keep_their_tags(graph, written, prior):
    priors = [f"{prior.format(k)} {x} 0 0 {UNIT3}" for k, x in [(0, 0), (1, 2.3)]]
    result = graph(f"PARAMS_SE3OFFSET 0 {ORIGIN}\n{TWO_POSES}" + "\n".join(priors)).solve()
    assert result.cost == pytest.approx(0.03)
    assert written(result).splitlines()[-2:] == priors


def test_a_position_added_in_python_reaches_g2o(graph, written, agrees_with_g2o):
    chain = graph("PARAMS_SE3OFFSET 0 1 0 0 0 0 0 1\n" + TWO_POSES)
    chain.add_priors([0, 1], [[0, 0, 0], [2.3, 0, 0]])
    chain.add_sightings(1, 9, [1, 2, 3])
    result = chain.solve()
    assert result.cost == pytest.approx(0.03)
    assert written(result).count("EDGE_SE3_XYZ_PRIOR") == 2
    agrees_with_g2o(result)


@pytest.mark.parametrize(
    "text",
    [
        "VERTEX_SE2 0 0 0 0\nEDGE_SE2_XY 0 5 1 2 1 0 1\nEDGE_PRIOR_XY 5 1 3 1 0 1\n",
        f"PARAMS_SE3OFFSET 0 {ORIGIN}\nVERTEX_SE3:QUAT 0 {ORIGIN}\nEDGE_SE3_TRACKXYZ 0 5 0 1 2 0 {UNIT3}\n"
        f"EDGE_POINTXYZ_PRIOR 5 1 3 0 {UNIT3}\n",
    ],
)
def test_priors_on_landmarks(graph, agrees_with_g2o, text):
    held = graph(text + "FIX 0\n").solve()
    assert held.cost == pytest.approx(0.5)
    assert_allclose(held[5][:2], [1, 2.5])
    agrees_with_g2o(held)
    assert graph(text).solve().cost < 1e-12


@pytest.mark.parametrize("vertex", ["VERTEX_XY 9 1 1\n", ""], ids=["given", "missing"])
def test_bearings(graph, save, agrees_with_g2o, vertex):
    X = SE2.from_xyangle([[0, 0, 0], [2, 0, 2], [3, 2, -0.3]])
    seen = X.inverse().apply([1.0, 2.5])
    angles = np.arctan2(seen[:, 1], seen[:, 0]) + [0.02, -0.03, 2 * np.pi + 0.04]
    text = vertex + "".join(f"VERTEX_SE2 {k} {words(X[k].as_xyangle())}\n" for k in range(3))
    text += "".join(f"EDGE_SE2 {k} {k + 1} {words(X[k].between(X[k + 1]).as_xyangle())} {UNIT3}\n" for k in range(2))
    text += "".join(f"EDGE_BEARING_SE2_XY {k} 9 {angles[k]} 25\n" for k in range(3))
    result = graph(text).solve()
    assert result.converged and 0 < result.cost < 25 * (0.02**2 + 0.03**2 + 0.04**2)
    assert_allclose(result[9], [1, 2.5], atol=0.2)
    agrees_with_g2o(result)


# SE3:EXPMAP and Sim3


def loop(group, rng):
    """Poses, edges that nearly fit them, and the edges' information."""
    X = group.exp(0.5 * rng.normal(size=(5, group.dof)))
    return X, X[I].between(X[J]) + 0.02 * rng.normal(size=(6, group.dof)), dense_information(rng, group.dof)


def lines(tag, vertices, edges, W):
    text = "".join(f"VERTEX_{tag} {k} {words(row)}\n" for k, row in enumerate(vertices))
    return text + "".join(f"EDGE_{tag} {i} {j} {words(z)} {upper(W)}\n" for i, j, z in zip(I, J, edges, strict=True))


def test_expmap_in_both_directions(graph, written, in_g2o, agrees_with_g2o, save, rng):
    X, Z, W = loop(SE3, rng)
    by_g2opy = lines("SE3:EXPMAP", X.inverse().params, Z.inverse().params, W)
    by_g2o = lines("SE3:EXPMAP", X.params, Z.params, W)
    results = [graph(text).solve() for text in (by_g2opy, by_g2o)]
    for text, result in zip((by_g2opy, by_g2o), results, strict=True):
        assert result.initial_cost == pytest.approx(in_g2o(by_g2opy)[1])
        assert (result.objective, result.cost) == ("g2o", pytest.approx(results[0].cost))
        assert abs(result.poses - X).max() < 0.2
        assert abs(read_poses(save(text))[1] - X).max() < 1e-12
        assert graph(written(result)).solve().initial_cost == pytest.approx(result.cost)
    agrees_with_g2o(results[0])


def test_expmap_without_evidence(graph, rng):
    _, Z, W = loop(SE3, rng)
    text = lines("SE3:EXPMAP", SE3.identity(5).params, Z.inverse().params, W)
    with pytest.raises(hv.InputError, match="--format g2o or --format g2opy"):
        graph(text)
    assert graph(text, "g2opy").solve().cost < 10 < graph(text, "g2o").solve().cost

    straight = [(0, 1, 2), (1, 2, 2), (0, 2, 4.3)]
    text = "".join(f"EDGE_SE3:EXPMAP {i} {j} {x} 0 0 0 0 0 1 {upper(100 * np.eye(6))}\n" for i, j, x in straight)
    assert graph(text).solve().cost == pytest.approx(3)


def test_sim3_in_both_layouts(graph, written, in_g2o, agrees_with_g2o, rng):
    X, Z, W = loop(Sim3, rng)

    def parts(S):
        return np.column_stack([S.rotation.as_quat(), S.translation, S.scale])

    def logarithms(S):
        A = np.array([logm(matrix).real for matrix in S.as_matrix()])
        assert_allclose(expm(A), S.as_matrix(), atol=1e-9)
        return np.column_stack([A[:, 2, 1], A[:, 0, 2], A[:, 1, 0], A[:, :3, 3], A[:, 0, 0]])

    by_g2opy = lines("SIM3:EXPMAP", parts(X.inverse()), parts(Z.inverse()), W)
    cameras = np.tile([500, 510, 320, 240], (5, 1))
    by_g2o = lines("SIM3:EXPMAP", np.hstack([logarithms(X), cameras]), logarithms(Z), W)
    for text in by_g2opy, by_g2o:
        result = graph(text).solve()
        assert result.initial_cost == pytest.approx(in_g2o(by_g2opy)[1], rel=1e-6)
        assert result.cost < result.initial_cost and abs(result.poses - X).max() < 0.2
        assert graph(written(result)).solve().initial_cost == pytest.approx(result.cost)
    assert written(result).count(" 500.0 510.0 320.0 240.0\n") == 5
    agrees_with_g2o(graph(by_g2opy).solve())


def test_a_sim3_graph_from_python_reaches_g2o(agrees_with_g2o, written, rng):
    _, Z, W = loop(Sim3, rng)
    built = hv.PoseGraph(Sim3)
    built.add_edges(I, J, Z, information=W)
    agrees_with_g2o(built.solve())
    built.add_priors(0, Sim3.identity())
    with pytest.raises(hv.InputError, match="g2o has no record for a prior"):
        written(built)


# Ids, and lines that are not read


def test_points_numbered_apart_from_poses(graph, agrees_with_g2o):
    text = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 12 1 0 0\nVERTEX_XY 0 2 0\nVERTEX_XY 3 0 5\nFIX 0 3\n"
    result = graph(text + "EDGE_SE2_XY 0 0 2.5 0\nEDGE_SE2_XY 12 0 1.5 0\nEDGE_SE2_XY 12 3 -1 5\n").solve()
    assert result.cost < 1e-15
    assert (result.ids.tolist(), result.landmark_ids.tolist()) == ([0, 12], [100, 103])
    assert_allclose(result.landmarks, [[2.5, 0], [0, 5]], atol=1e-7)
    assert not result.covariance(103).any()
    assert any("Added 100 to the id of each landmark" in note for note in result.notes)
    agrees_with_g2o(result)


def test_ignored_data_stays_behind_its_vertex(graph, written):
    text = (
        "VERTEX_SE2 1 1 0 0\nFIX 1\nSCAN of one\nVERTEX_SE2 0 0 0 0\nSCAN of zero\nEDGE_SE2 0 1 1 0 0\nSCAN of none\n"
    )
    out = written(graph(text, ignore="SCAN")).splitlines()
    assert [line[:12] for line in out[:4]] == ["VERTEX_SE2 0", "SCAN of zero", "VERTEX_SE2 1", "SCAN of one"]
    assert out[-1] == "SCAN of none"


def test_a_fixed_vertex_of_an_ignored_tag(graph, written):
    foreign = ["VERTEX_PLANE 7 0 0 1 0", "EDGE_SE3_PLANE 1 7 0 0 1 1.5 1 0 0 1 0 1", "FIX 7"]
    text = TWO_POSES.replace("QUAT 1 2", "QUAT 1 1") + "\n".join(foreign)
    with pytest.raises(hv.InputError, match="line 4: .*--ignore VERTEX_PLANE --ignore EDGE_SE3_PLANE"):
        graph(text)
    result = graph(text, ignore=["VERTEX_PLANE", "EDGE_SE3_PLANE"]).solve()
    assert_allclose(result[1].translation, [2, 0, 0], atol=1e-9)
    assert written(result).splitlines()[-3:] == foreign


def test_poses_without_edges(graph, save):
    text = "VERTEX_SE2 4 1 2 0.5\nVERTEX_SE2 2 0 0 0\n"
    ids, poses = read_poses(save(text + "EQUIV 2 4\nEDGE_SE2 broken\n"))
    assert ids.tolist() == graph(text).ids.tolist() == [2, 4]
    assert_allclose([poses.as_xyangle(), graph(text).poses.as_xyangle()], [[[0, 0, 0], [1, 2, 0.5]]] * 2)
    with pytest.raises(hv.InputError, match="no edges"):
        graph(text).solve()
    with pytest.raises(hv.InputError, match="in.txt: there are no vertices of poses"):
        read_poses(save("EDGE_SE2 0 1 1 0 0\n"))


def test_compressed_graphs(save, tmp_path):
    result = hv.PoseGraph.read(save(gzip.compress(TWO_POSES.encode()), "in.g2o.gz")).solve()
    result.write(tmp_path / "out.g2o.gz")
    assert gzip.decompress((tmp_path / "out.g2o.gz").read_bytes()).decode().endswith(TWO_POSES.splitlines()[-1] + "\n")
