"""The public data sets, against their lowest known costs and against g2o and GTSAM."""

import csv

import numpy as np
import pytest

import hatvee as hv

BENCHMARKS = ["intel.g2o", "M3500.g2o", "city10000.g2o", "parking-garage.g2o", "sphere2500.g2o"]


@pytest.fixture
def optima(data):
    with (data / "optima.csv").open() as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize("objective", ["g2o", "log", "chordal"])
def test_every_known_optimum_is_reached(data, optima, objective):
    for name, row in optima.items():
        if row[objective]:
            result = hv.PoseGraph.read(data / "pose_graphs" / name, objective).solve(certify=objective == "chordal")
            assert result.converged, name
            assert result.cost < float(row[objective]) * (1 + 1e-4), name
            if objective == "chordal":
                assert result.certificate.certified, name
                assert result.certificate.lower_bound == pytest.approx(float(row[objective]), rel=1e-4), name


@pytest.mark.parametrize("name", ["MIT.g2o", "M3500a.g2o", "smallGrid3D.g2o", "systems/hdl_style_gnss.g2o"])
def test_shuffled_lines_without_vertices(data, optima, read, rng, name):
    lines = (data / "pose_graphs" / name).read_text().splitlines()
    fixed = [line.split()[1] for line in lines if line.startswith("FIX")]
    lines = [line for line in lines if not line.startswith("VERTEX") or line.split()[1] in fixed]
    assert read("\n".join(rng.permutation(lines))).solve().cost < float(optima[name]["g2o"]) * (1 + 1e-4)


@pytest.mark.parametrize(
    "name", [*BENCHMARKS, "CSAIL.g2o", "landmarks/gsrs_full2d_0.g2o", "landmarks/gsrs_all_types_3d.g2o"]
)
def test_g2o_finds_the_same_cost(data, tmp_path, g2o_cost, name):
    result = hv.PoseGraph.read(data / "pose_graphs" / name).solve()
    result.write(tmp_path / "out.g2o")
    assert g2o_cost(tmp_path / "out.g2o") == pytest.approx(result.cost, rel=1e-5)


@pytest.mark.parametrize("name", [*BENCHMARKS, "MIT.g2o", "smallGrid3D.g2o"])
def test_gtsam_finds_the_same_cost_and_covariance(data, tmp_path, name):
    gtsam, result = pytest.importorskip("gtsam"), hv.PoseGraph.read(data / "pose_graphs" / name, "log").solve()
    result.write(tmp_path / "out.g2o")
    factors, values = gtsam.readG2o(str(tmp_path / "out.g2o"), result.poses.dof == 6)
    assert 2 * factors.error(values) == pytest.approx(result.cost, rel=1e-7)
    if name == "smallGrid3D.g2o":
        factors.add(gtsam.NonlinearEqualityPose3(0, values.atPose3(0)))
        theirs = np.roll(gtsam.Marginals(factors, values).marginalCovariance(100), 3, axis=(0, 1))
        np.testing.assert_allclose(result.covariance(100), theirs, atol=1e-6 * theirs.max())


@pytest.mark.parametrize(
    ("name", "options", "parts"),
    [
        ("systems/argos_outliers_robot0.g2o", {}, 1),
        ("systems/praca_no_information.g2o", {}, 143),
        ("systems/killian_laser.g2o", {}, 1),
        ("toro/w100.graph", {"ignore": "EQUIV"}, 1),
        ("cubicle.g2o", {"repair": True}, 1),
    ],
)
def test_the_other_files_are_solved(data, name, options, parts):
    result = hv.PoseGraph.read(data / "pose_graphs" / name, **options).solve()
    assert (result.converged, result.parts) == (True, parts)
    assert result.cost < result.initial_cost


@pytest.mark.parametrize(
    ("name", "edges", "poses"), [("intel", 2512, 1728), ("M3500", 5453, 3500), ("sphere2500", 4949, 2500)]
)
@pytest.mark.parametrize("share", [10, 50])
def test_false_closures(data, name, edges, poses, share):
    result = hv.PoseGraph.read(data / "outliers" / f"{name}_{share}.g2o").solve(robust=True)
    assert np.count_nonzero(result.outliers >= edges) >= 0.98 * (len(result.edges) - edges)
    assert np.count_nonzero(result.outliers < edges) <= 0.01 * (edges - poses + 1)


def planar_edges(path):
    """The odometry and the closures of a file, each as rows of i, j, x, y, angle and the information's triangle."""
    rows = np.array([line.split()[1:] for line in path.read_text().splitlines() if line.startswith("EDGE")], float)
    is_odometry = abs(rows[:, 0] - rows[:, 1]) == 1
    return rows[is_odometry], rows[~is_odometry]


def false_closures(rng, count, poses, like):
    """Each claims that two random poses nearly coincide, with the information of a true closure."""
    ends = rng.integers(0, poses, (count, 2))
    ends = ends[abs(ends[:, 0] - ends[:, 1]) > 1]
    return np.hstack([ends, rng.normal(0, [0.3, 0.3, 0.17], (len(ends), 3)), rng.choice(like, len(ends))[:, 5:]])


def mistakes(odometry, true, false, scale=1.0):
    """How many false closures a robust solve keeps, and how many true ones it loses."""
    graph = hv.PoseGraph(hv.SE2, "g2o")
    for rows in odometry, true, false:
        W = scale * rows[:, 5:][:, [[0, 1, 2], [1, 3, 4], [2, 4, 5]]]
        Z = hv.SE2.from_xyangle(rows[:, 2:5])
        graph.add_edges(*rows[:, :2].T.astype(int), Z, information=W, trusted=rows is odometry)
    was_false = graph.solve(robust=True).outliers >= len(odometry) + len(true)
    return len(false) - was_false.sum(), (~was_false).sum()


def test_four_false_closures_for_each_true_one(data):
    """A false edge that gets in first bends the map to fit itself, and must not be believed for that."""
    odometry, closures = planar_edges(data / "pose_graphs" / "CSAIL.g2o")
    for rng in map(np.random.default_rng, range(8)):
        false = false_closures(rng, 4 * len(closures), len(odometry) + 1, closures)
        kept, lost = mistakes(odometry, closures, false)
        assert kept <= 0.02 * len(false)
        assert lost <= 0.01 * len(closures)


@pytest.mark.parametrize("true", [0, 1, 2, 3])
@pytest.mark.parametrize("false", [5, 12, 30])
def test_a_drive_with_hardly_a_true_closure(data, true, false):
    (odometry, closures), rng = (
        planar_edges(data / "pose_graphs" / "kitti_05.g2o"),
        np.random.default_rng([true, false]),
    )
    chosen = rng.choice(closures, true, replace=False)
    assert mistakes(odometry, chosen, false_closures(rng, false, len(odometry) + 1, closures)) == (0, 0)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize(("true", "false"), [(6, 0), (10, 5), (15, 60)])
def test_a_few_closures_that_agree_correct_the_stated_noise(data, rng, scale, true, false):
    odometry, closures = planar_edges(data / "pose_graphs" / "kitti_05.g2o")
    chosen = rng.choice(closures, true, replace=False)
    assert mistakes(odometry, chosen, false_closures(rng, false, len(odometry) + 1, closures), scale) == (0, 0)


@pytest.mark.parametrize(
    "name", ["intel", "MIT", "CSAIL", "manhattan", "kitti_00", "kitti_05", "ring", "parking-garage"]
)
def test_clean_graphs_keep_their_closures(data, name):
    result = hv.PoseGraph.read(data / "pose_graphs" / f"{name}.g2o").solve(robust=True)
    assert len(result.outliers) <= 0.01 * (len(result.edges) - len(result.ids) + 1)
