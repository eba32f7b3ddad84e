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


def test_four_false_closures_for_each_true_one(data):
    """A false edge that gets in first bends the map to fit itself, and must not be believed for that."""
    for rng in map(np.random.default_rng, range(8)):
        graph = hv.PoseGraph.read(data / "pose_graphs" / "CSAIL.g2o")
        edges, n = graph._read[0], len(graph._ids["pose"].sorted)
        closures = edges.information[~edges.trusted]
        i, j = rng.integers(0, n, (2, 4 * len(closures)))
        i, j = i[apart := abs(i - j) > 1], j[apart]
        Z = hv.SE2.from_xyangle(rng.normal(0, [0.3, 0.3, 0.17], (len(i), 3)))
        graph.add_edges(i, j, Z, information=rng.choice(closures, len(i)))
        false = graph.solve(robust=True).outliers >= len(edges.ids)
        assert false.sum() >= 0.98 * len(i)
        assert (~false).sum() <= 0.01 * len(closures)


@pytest.mark.parametrize(
    "name", ["intel", "MIT", "CSAIL", "manhattan", "kitti_00", "kitti_05", "ring", "parking-garage"]
)
def test_clean_graphs_keep_their_closures(data, name):
    result = hv.PoseGraph.read(data / "pose_graphs" / f"{name}.g2o").solve(robust=True)
    assert len(result.outliers) <= 0.01 * (len(result.edges) - len(result.ids) + 1)
