import os
from dataclasses import replace

import g2opy
import gtsam
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hatvee.errors import InputError
from hatvee.formats import GraphFile, Records, atomic_write, to_g2o_units, write_graph


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.g2o"


def load_in_g2o(path):
    optimizer = g2opy.SparseOptimizer()
    assert optimizer.load(str(path))
    return optimizer


def test_order_of_the_output(read, out):
    graph = read(
        b"# Z\xfcrich\n"
        b"FIX 7 2\n"
        b"EDGE_SE2 7 2  1.50 0 9 1 0 0 1 0 1 # odometry\n"
        b"EQUIV 1 2\n"
        b"VERTEX_SE2 7 0 0 0\n"
        b"ROBOTLASER1 of seven\n"
        b"ROBOTLASER1 again\n"
        b"VERTEX_SE2 2 0 0 0\n"
        b"ROBOTLASER1 of two\n"
        b"EDGE_SE2_XY 2 4 1 1\n"
        b"EDGE_SE2 2 9 1 0 0 1 0 5 1 0 1\n"
        b"PARAMS_SE2OFFSET 0 0 0 0\n",
        ignore="EQUIV",
        repair=True,
    )
    poses = np.array([[4500000.123, 0, 0], [0.1, 0.2, 0.3], [1, 2, 3]])
    write_graph(out, graph.with_vertices(graph.pose_ids, poses, graph.point_ids, np.ones((1, 2))))
    assert out.read_bytes().splitlines() == [
        b"PARAMS_SE2OFFSET 0 0 0 0",
        b"VERTEX_SE2 2 4500000.123 0.0 0.0",
        b"ROBOTLASER1 of two",
        b"VERTEX_XY 4 1.0 1.0",
        b"VERTEX_SE2 7 0.1 0.2 0.3",
        b"ROBOTLASER1 of seven",
        b"ROBOTLASER1 again",
        b"VERTEX_SE2 9 1.0 2.0 3.0",
        b"EDGE_SE2 7 2  1.50 0 9 1 0 0 1 0 1 ",
        b"EDGE_SE2_XY 2 4 1 1 1 0 1",
        b"EDGE_SE2 2 9 1 0 0 1.0 0.0 0.0 1.0 0.0 1.0",
        b"FIX 2",
        b"FIX 7",
        b"# Z\xfcrich",
        b"# odometry",
        b"EQUIV 1 2",
    ]


def test_a_graph_built_in_python_reads_back_bit_for_bit(read, out, rng):
    def poses(count):
        quaternions = rng.normal(size=(count, 4))
        translations = rng.normal(size=(count, 3)) * 10.0 ** rng.integers(-300, 300, (count, 3))
        return np.hstack([translations, quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)])

    ids = np.uint64(2**64 - 9001) + np.arange(9001, dtype=np.uint64)
    root = rng.normal(size=(9000, 6, 6))
    edges = Records("EDGE_SE3:QUAT", np.column_stack([ids[1:], ids[:-1]]), poses(9000), root @ root.swapaxes(1, 2))
    graph = GraphFile([edges], fixed=ids[-1:]).with_vertices(ids, poses(9001))
    write_graph(out, graph)
    back = read(out)
    for name in ("ids", "values", "information"):
        assert_array_equal(getattr(back.edges[0], name), getattr(edges, name))
    assert_array_equal(back.poses.values, graph.poses.values)
    assert back.fixed.tolist() == [2**64 - 1]


def test_added_edges_follow_the_files_and_changed_ones_are_not_stale(read, out):
    graph = read("EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\nEDGE_PRIOR_SE2_XY 0 1 2 1 0 1\n")
    between, prior = graph.edges
    added = Records("EDGE_SE2", np.array([[1, 2]]), np.ones((1, 3)), np.eye(3)[None])
    write_graph(out, replace(graph, edges=[between, added, replace(prior, values=prior.values * 2)]))
    assert out.read_text().splitlines() == [
        "EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1",
        "EDGE_PRIOR_SE2_XY 0 2.0 4.0 1.0 0.0 1.0",
        "EDGE_SE2 1 2 1.0 1.0 1.0 1.0 0.0 0.0 1.0 0.0 1.0",
    ]
    with pytest.raises(ValueError, match="read-only"):
        between.values[0] = 0


def test_g2o_units_mean_the_same_to_g2o(out, rng):
    root = rng.normal(size=(6, 6))
    W, error = root @ root.T, 1e-4 * rng.normal(size=6)
    identity, moved = [0, 0, 0, 0, 0, 0, 1], [*error[:3], *error[3:] / 2, 1]
    edges = Records("EDGE_SE3:QUAT", np.array([[0, 1]]), np.array([identity]), to_g2o_units(W)[None])
    write_graph(out, GraphFile([edges]).with_vertices(np.arange(2), np.array([identity, moved])))
    optimizer = load_in_g2o(out)
    optimizer.initialize_optimization()
    optimizer.compute_active_errors()
    assert_allclose(optimizer.chi2(), error @ W @ error, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("VERTEX_SE2", [0], [[0, np.nan, 0]]), "nan in row 0"),
        (("VERTEX_SE2", [0], [[0, 0]]), r"shape \(1, 2\)"),
        (("VERTEX_SE2", [-1], [[0, 0, 0]]), "negative"),
        (("VERTEX_SE2", [1.0], [[0, 0, 0]]), "integers"),
        (("EDGE_SE2", [0], [[0, 0, 0]]), r"shape \(n, 2\)"),
        (("EDGE_SE2", [[0, 1]], [[0, 0, 0]]), "information"),
        (("VERTEX2", [0], [[0, 0, 0]]), "not the tag of a g2o record"),
    ],
)
def test_bad_records(arguments, message):
    with pytest.raises(InputError, match=message):
        Records(*arguments)


@pytest.mark.parametrize(
    "name",
    [
        "CSAIL.g2o",
        "smallGrid3D.g2o",
        "landmarks/gsrs_all_types_3d.g2o",
        "landmarks/gsrs_full2d_0.g2o",
        "systems/killian_laser.g2o",
        "systems/mcaps_priors.g2o",
        "systems/praca_no_information.g2o",
        "toro/FR079_P_toro.graph",
        "toro/sphere_mednoise.graph",
    ],
)
def test_peers_load_the_output(read, data, out, name):
    source = data / "pose_graphs" / name
    graph = read(source)
    if not len(graph.poses):
        graph = graph.with_vertices(graph.pose_ids, np.zeros((len(graph.pose_ids), 3)))
    write_graph(out, graph)

    optimizer = load_in_g2o(out)
    assert len(optimizer.vertices()) == len(graph.pose_ids) + len(graph.point_ids)
    assert len(optimizer.edges()) == sum(map(len, graph.edges))
    assert all(optimizer.vertex(i).fixed() for i in graph.fixed.tolist())
    factors, values = gtsam.readG2o(str(out), graph.dimension == 3)
    assert factors.size() >= sum(len(e) for e in graph.edges if e.kind.slots == ("pose", "pose"))
    assert set(graph.pose_ids.tolist()) <= set(values.keys())

    def edge_lines(path):
        return [line for line in path.read_text().splitlines() if line.startswith("EDGE")]

    if not graph.notes.sentences():
        assert edge_lines(out) == edge_lines(source)
    for written, original in zip(read(out).edges, graph.edges, strict=True):
        assert_array_equal(written.values, original.values)
        assert_array_equal(written.information, original.information)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_write_leaves_the_old_file_and_no_litter(out, error):
    out.write_text("old")
    with pytest.raises(error), atomic_write(out) as file:
        file.write(b"half")
        raise error
    assert out.read_text() == "old"
    assert list(out.parent.iterdir()) == [out]


def test_permissions_and_links_are_those_of_a_plain_open(out, tmp_path):
    plain, link = tmp_path / "plain", tmp_path / "link"
    plain.touch()
    with atomic_write(out):
        pass
    assert out.stat().st_mode == plain.stat().st_mode
    out.chmod(0o640)
    link.symlink_to(out)
    with atomic_write(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), out.read_text(), out.stat().st_mode & 0o777) == (True, "new", 0o640)


def test_a_pipe_is_written_and_not_replaced(out):
    os.mkfifo(out)
    reader = os.open(out, os.O_RDONLY | os.O_NONBLOCK)
    with atomic_write(out) as file:
        file.write(b"through")
    assert os.read(reader, 100) == b"through"
    os.close(reader)


@pytest.mark.parametrize("name", ["missing/out.g2o", "missing/", "."])
def test_unwritable_paths(tmp_path, name):
    with pytest.raises(InputError, match="cannot be written"), atomic_write(f"{tmp_path}/{name}"):
        pass
    assert not list(tmp_path.iterdir())
