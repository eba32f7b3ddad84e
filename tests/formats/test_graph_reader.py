import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hatvee.errors import InputError
from hatvee.formats import text
from hatvee.weights import clean_information

UNIT6 = "1 0 0 0 0 0 1 0 0 0 0 1 0 0 0 1 0 0 1 0 1"
EDGE = "EDGE_SE2 0 1 1 0 0.5 4 1 2 5 3 6\n"
EDGE3D = f"EDGE_SE3:QUAT 0 1 1 2 3 0 0 0 1 {UNIT6}\n"
CLEAN = f"VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 4500000.123 5e-324 7\n{EDGE}EDGE_SE2_XY 1 9 2 3 1 0 1\nFIX 0\n"


def contents(graph):
    records = [(r.tag, r.ids, r.values, r.information) for r in (*graph.vertices, *graph.edges)]
    return [(tag, *(array.tolist() for array in arrays)) for tag, *arrays in records], graph.fixed.tolist()


def test_fields(read):
    graph = read(CLEAN + "EDGE_PRIOR_SE2_XY 1 7 8 1 0 1\nEDGE_SE2 5 1 0 0 0 1 0 0 1 0 1\nFIX 9 5 0\n")
    between, landmark, prior = graph.edges
    assert graph.dimension == 2
    assert graph.poses.values.tolist() == [[0, 0, 0], [4500000.123, 5e-324, 7]]
    assert (graph.pose_ids.tolist(), graph.point_ids.tolist(), len(graph.points)) == ([0, 1, 5], [9], 0)
    assert between.ids.tolist() == [[0, 1], [5, 1]]
    assert between.information[0].tolist() == [[4, 1, 2], [1, 5, 3], [2, 3, 6]]
    assert between.lines.tolist() == [3, 7]
    assert [e.positions.tolist() for e in (between, landmark, prior)] == [[0, 3], [1], [2]]
    assert graph.fixed.tolist() == [0, 5, 9]
    assert graph.notes.sentences() == []


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "  \u00a0"),
        CLEAN.replace("\n", " \n\n \t\n  "),
        CLEAN.replace("\n", " # a note\n#EDGE_SE2 1 1\n"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        b"# Z\xfcrich\n" + CLEAN.encode(),
        "".join(reversed(CLEAN.splitlines(keepends=True))),
        CLEAN + "VERTEX_SE2 0 0.0 0 -0\n",
        CLEAN.replace("0.5", "+5E-1"),
    ],
)
def test_as_people_save_it(read, saved):
    assert contents(read(saved)) == contents(read(CLEAN))


def test_blocks_do_not_show(read, monkeypatch):
    whole = read(CLEAN * 5)
    monkeypatch.setattr(text, "BLOCK", 40)
    split = read(CLEAN * 5)
    assert contents(split) == contents(whole)
    assert split.edges[0].information.flags.c_contiguous  # as the solver's kernels read it
    assert split.edges[1].lines.tolist() == [4, 9, 14, 19, 24]
    assert split.edges[1].positions.tolist() == [1, 3, 5, 7, 9]


def test_a_tag_that_starts_with_another_is_told_apart(read):
    graph = read("EDGE_SE2 0 1 1 0 0\nEDGE_SE2 1 2 1 0 0\nEDGE_SE2_XY 0 7 1 0\n")
    assert [(edges.tag, edges.lines.tolist()) for edges in graph.edges] == [("EDGE_SE2", [1, 2]), ("EDGE_SE2_XY", [3])]


def test_large_ids_are_exact(read):
    graph = read(f"EDGE_SE2 {2**64 - 1} {2**64 - 2} 1 0 0\nFIX {2**64 - 2}")
    assert graph.edges[0].ids.tolist() == [[2**64 - 1, 2**64 - 2]]
    assert graph.fixed.tolist() == [2**64 - 2]


@pytest.mark.parametrize("scale", [1, -1, 5, 1e-200, 1e300])
def test_quaternions_are_normalised(read, scale):
    graph = read(f"EDGE_SE3:QUAT 0 1 1 2 3 0 {0.6 * scale} 0 {0.8 * scale} {UNIT6}")
    assert_allclose(graph.edges[0].values[0, 3:], np.sign(scale) * np.array([0, 0.6, 0, 0.8]), rtol=1e-15)


def test_a_repeated_vertex_may_flip_its_quaternion(read):
    graph = read(f"VERTEX_SE3:QUAT 0 1 2 3 0 0 0 1\nVERTEX_SE3:QUAT 0 1 2 3 0 0 0 -1\n{EDGE3D}")
    assert graph.poses.values.tolist() == [[1, 2, 3, 0, 0, 0, 1]]


def test_offsets(read):
    edges = "EDGE_SE3_TRACKXYZ 0 5 8 1 2 3\nEDGE_SE3_TRACKXYZ 0 5 2 1 2 3\n"
    graph = read(edges + "PARAMS_SE3OFFSET 8 8 0 0 0 0 0 1\nPARAMS_SE3OFFSET 2 2 0 0 0 0 0 1\n")
    assert graph.offsets(graph.edges[0])[:, 0].tolist() == [8, 2]


def test_an_unused_offset_does_not_make_a_graph_3d(read):
    assert read("PARAMS_SE3OFFSET 0 0 0 0 0 0 0 1\n" + EDGE).dimension == 2


def test_missing_information_is_unit(read):
    graph = read(f"{EDGE}EDGE_SE2 1 2 1 0 0\nEDGE2 2 3 1 0 0\n")
    assert_array_equal(graph.edges[0].information[1:], [np.eye(3)] * 2)
    assert graph.notes.sentences() == ["Gave unit information to 2 edges without any."]


def test_toro_2d(read):
    graph = read("VERTEX2 0 1 2 3\nEDGE2 0 1 1 0 0.5 4 1 5 6 2 3\n")
    assert contents(graph) == contents(read("VERTEX_SE2 0 1 2 3\n" + EDGE))
    assert "TORO's order" in graph.notes.sentences()[0]


def test_toro_3d(read):
    edges = read(f"EDGE3 0 1 1 2 3 {np.pi / 2} 0 {np.pi / 2} 1 0 0 0.5 0 0 {UNIT6[12:]}", format="toro").edges[0]
    assert edges.tag == "EDGE_SE3:QUAT"
    assert_allclose(edges.values, [[1, 2, 3, 0.5, 0.5, 0.5, 0.5]])
    assert edges.information[0].diagonal().tolist() == [1, 1, 1, 4, 4, 4]
    assert edges.information[0, 3, 0] == 1


def test_ignored_tags_are_counted(read):
    graph = read(f"EQUIV 1 2\n{EDGE}EQUIV 2 3\nEDGE_SE2_XY 0 1 bad\n", ignore=["EQUIV", "EDGE_SE2_XY"])
    assert graph.notes.sentences() == ["Left out 2 EQUIV lines.", "Left out 1 EDGE_SE2_XY line."]
    assert len(graph.edges) == 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("EDGE_SE2 1 2 1 0 0 1 0 0 1 0", "line 2: the line is too short, with 10 numbers; EDGE_SE2 takes"),
        ("EDGE_SE2 1 2 1 0 0 1 0 0 1 0 1 7", "line 2: the line is too long"),
        ("EDGE_SE2", "line 2: the line is too short"),
        ("EDGE_SE2 1 2 1 0 0\nEDGE_SE2 1 2 1 0 0 1", "line 3: the line is too short"),
        ("VERTEX_SE2 1 nan 0 0", "line 2: 'nan' is not a finite number"),
        ("VERTEX_SE2 1 1e999 0 0", "line 2: '1e999' is not a finite number"),
        ("VERTEX_SE2 1 0,125959 0 0", "line 2: '0,125959' has a decimal comma"),
        ("VERTEX_SE2 1 1_0 0 0", "line 2: '1_0' is not a number"),
        ("VERTEX_SE2 -1 0 0 0", "line 2: '-1' is not an id"),
        ("VERTEX_SE2 1.5 0 0 0", "line 2: '1.5' is not an id"),
        (f"VERTEX_SE2 {2**64} 0 0 0", "line 2: '18446744073709551616' is not an id"),
        ("VERTEX_SE2,1,0,0,0", "line 2: .* separated by spaces"),
        ("VERTEX_SE2 1 0 0 0\nVERTEX2 1 0 1 0", "line 3: pose 1 already has different values on line 2"),
        ("VERTEX_XY 1 0 0", "line 2: id 1 is a point here and a pose on line 1"),
        (f"EDGE_SE2_XY {2**64 - 1} 0 1 1", "id 0 is both a pose and a point, and the ids are too large"),
        ("EDGE_SE2 1 2 1 0 0", "line 2: the file seems to be cut off"),
        ("EDGE_SE2 3 3 1 0 0", "line 2: a self-loop"),
        ("FIX 0 4", "line 2: FIX names id 4"),
        ("FIX", "line 2: .*FIX takes one or more ids"),
        ("FIX a", "line 2: 'a' is not an id"),
        (EDGE3D, "line 2: a 3D record follows the 2D record of line 1"),
        ("VERTEX_SE3:QUAT 0 0 0 0 0 0 0 0", "line 2: the quaternion is zero"),
        ("BR 1 2 3", "line 2: unknown tag 'BR'.*--ignore BR"),
        ("1.5 2 3 4", "line 2: a plain table"),
        ("EDGE_SE2 1 2 0 0 0 1 0 2 1 0 1\n" * 3, "line 2: .*indefinite in 3 edges.*--repair"),
        ("EDGE_SE2 1 2 0 0 0 1 0 0 -1 0 1", "line 2: .*indefinite in 1 edge,.*would not repair"),
        ("EDGE2 1 2 0 0 0 1 0 0 1 0 1", "line 2: .*definite only in g2o's order"),
        (f"EDGE3 1 2 0 0 0 0 0 0 {UNIT6}e308", "line 2: the information overflows"),
    ],
)
def test_refusals(read, lines, message):
    with pytest.raises(InputError, match="in.g2o[,:] " + message):
        read(EDGE + lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("# nothing yet\nPARAMS_SE3OFFSET 0 0 0 0 0 0 0 1\n", "no edges"),
        (f"{EDGE3D}VERTEX_SE3:EXPMAP 0 0 0 0 0 0 0 1", "line 2: VERTEX_SE3:EXPMAP follows the EDGE_SE3:QUAT of line 1"),
        ("VERTEX_SIM3:EXPMAP 0 0 0 0 1 0 0 0 0", "line 1: the scale is 0.0"),
        ("VERTEX_SIM3:EXPMAP 0 0 0 0 1 0 0 0 1\nEDGE_SIM3:EXPMAP 0 1 0 0 0 1 0 0 0", "line 2: .*one layout"),
        ("ODOMETRY 0 1 1 0 0 1e-4 1 0 1e-4 0 1e-4", "line 1: the covariance is not positive definite"),
        ("VERTEX_SIM3:EXPMAP 0 0 0 0 0 0 0 999 1 1 0 0", "line 1: the logarithm of the scale"),
        ("VERTEX_XY 1 0 0\nEDGE_PRIOR_XY 1 0 0 1 0 1\n", "no edges or vertices that name a pose"),
        ("ODOMETRY 0 1 1 0 0 1e200 0 0 1 0 1", "line 1: the information overflows"),
        ("".join(f"word{chr(97 + k)} 1\n" for k in range(20)), "line 1: .*does not look like a g2o"),
        (f"{EDGE3D}EDGE_SE3_PRIOR 0 3 0 0 0 0 0 0 1", "line 2: the edge names parameter 3"),
        (EDGE.encode("utf-16"), "line 1: .*UTF-16"),
    ],
)
def test_refused_files(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_unreadable_paths(read, tmp_path):
    for path in (tmp_path / "missing.g2o", tmp_path):
        with pytest.raises(InputError, match=f"{path.name}: cannot be read"):
            read(path)


@pytest.mark.parametrize("prefix", ["", "VERTEX_SE2 1 0 0 "])
def test_messages_are_inert(read, prefix):
    with pytest.raises(InputError) as error:
        read(prefix + "\x1b[2J\u202e" + "x" * 100_000)
    assert str(error.value).isprintable()
    assert len(str(error.value)) < 500
    assert r"\x1b[2J" in str(error.value)


def test_repair_and_blocks_only(read):
    content = EDGE + "EDGE_SE2 1 2 0 0 0 2 1 9 2 0 1\n"
    repaired = read(content, repair=True)
    assert repaired.edges[0].information.tolist() == [
        [[4, 1, 2], [1, 5, 3], [2, 3, 6]],
        [[2, 1, 0], [1, 2, 0], [0, 0, 1]],
    ]
    assert repaired.notes.repaired == 1
    unchecked = read(content, blocks_only=True)
    assert unchecked.edges[0].information[1].tolist() == [[2, 1, 9], [1, 2, 0], [9, 0, 1]]
    assert unchecked.notes.repaired == 0


@pytest.mark.parametrize("option", ["repair", "blocks_only"])
@pytest.mark.parametrize("line", ["EDGE_SE2 1 2 0 0 0 1 2 0 1 0 1", "EDGE2 1 2 0 0 0 1 0 0 1 0 1"])
def test_what_no_option_mends(read, option, line):
    with pytest.raises(InputError, match="line 2: .*definite"):
        read(EDGE + line, **{option: True})


def test_rounding_in_a_file_counts_as_zero(read):
    W = read("EDGE_SE2 0 1 0 0 0 1 1.00001 0 1 0 0").edges[0].information[0]
    assert_allclose(np.linalg.eigvalsh(W), [0, 0, 2.00001], atol=1e-15)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_information_against_eigenvalues(rng, size):
    count = 5000
    vectors = np.linalg.qr(rng.normal(size=(count, size, size)))[0]
    spectrum = rng.uniform(0.5, 2, (count, 1, size))
    spectrum[:, 0, 0] = rng.choice([-1, 1], count) * 10 ** rng.uniform(-9, -2, count)
    scale = 10 ** rng.uniform(-5, 5, (count, size, 1))
    W = (vectors * spectrum) @ vectors.swapaxes(1, 2) * (scale * scale.swapaxes(1, 2))
    positive = (W.diagonal(axis1=1, axis2=2) > 0).all(axis=1)  # no other scales to a unit diagonal
    W, scale = W[positive], scale[positive]
    original = W.copy()

    def lowest(W):
        root = np.sqrt(W.diagonal(axis1=1, axis2=2))
        return np.linalg.eigvalsh(W / (root[:, None] * root[..., None]))[:, 0]

    cleaned, indefinite = clean_information(W)
    assert_array_equal(W, original)
    assert_array_equal(indefinite, lowest(W) < -1e-4)
    assert 0 < indefinite.sum() < (lowest(W) < 0).sum()
    assert lowest(cleaned[~indefinite]).min() > -1e-13
    assert_array_equal(cleaned[lowest(W) > 0], W[lowest(W) > 0])
    assert np.abs((cleaned - W) / (scale * scale.swapaxes(1, 2))).max() < 2e-4


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[0, 0], [0, 0]], False),
        ([[0, 0], [0, 5]], False),
        ([[1, 1], [1, 1]], False),
        ([[-1e-18, 0], [0, 5]], False),
        ([[1e300, 0], [0, 1e-300]], False),
        ([[0, 1e-3], [1e-3, 5]], True),
        ([[0, 1], [1, 0]], True),
        ([[-1e-9, 0], [0, -1e-9]], True),
        ([[np.nan, 0], [0, 1]], True),
        ([[np.inf, 0], [0, 1]], True),
    ],
)
def test_information_at_the_edges(matrix, expected):
    assert clean_information(np.array([matrix], float))[1].tolist() == [expected]


REFUSED = {
    "cubicle.g2o": ("line 5753: .*indefinite in 5,021 edges", {"repair": True}),
    "cityTrees_reduced_1k.g2o": ("line 1000: unknown tag 'LANDMARK2'", {"ignore": "LANDMARK2"}),
    "w100.graph": ("line 401: unknown tag 'EQUIV'", {"ignore": "EQUIV"}),
    "apriltag_vertices_only.g2o": ("already has different values", None),
}


def test_public_graphs(read, data):
    paths = [*(data / "pose_graphs").rglob("*.g*"), *(data / "outliers").glob("*.g2o")]
    assert set(REFUSED) < {path.name for path in paths}
    for path in paths:
        message, options = REFUSED.get(path.name, (None, {}))
        if message:
            with pytest.raises(InputError, match=message):
                read(path)
        if options is not None:
            edges = sum(line.startswith("EDGE") for line in path.read_text().splitlines())
            assert sum(map(len, read(path, **options).edges)) == edges


def test_public_graphs_with_notes(read, data):
    folder = data / "pose_graphs"
    assert read(folder / "cubicle.g2o", repair=True).notes.repaired == 5021
    assert len(read(folder / "cubicle.g2o", blocks_only=True).edges[0]) == 16869
    assert read(folder / "systems/praca_no_information.g2o").notes.without_information == 92
    toro, g2o = (read(folder / name).edges[0] for name in ("toro/FR079_P_toro.graph", "FR079.g2o"))
    assert_allclose(toro.information, g2o.information, rtol=1e-4, atol=1e-4)
