"""No file gives anything but a result or a clear error."""

import random
import re
import subprocess
import sys
from functools import partial

import pytest

from hatvee.errors import InputError, LimitError
from hatvee.formats import read_bal, read_imu, read_trajectory, write_graph
from hatvee.formats.text import MAX_LINE

UNIT6 = "1 0 0 0 0 0 1 0 0 0 0 1 0 0 0 1 0 0 1 0 1"
GRAPHS = [
    "# map\nVERTEX_SE2 0 0 0 0\nROBOTLASER1 0 1\nVERTEX_XY 5 1 2\nEDGE_SE2 0 1 1 0 0.5 4 1 2 5 3 6\n"
    "EDGE_SE2_XY 1 5 2 3\nEDGE2 1 2 1 0 0 1 0 1 1 0 0\nEDGE_PRIOR_SE2 0 0 0 0 1 1 0 1 0 0\nFIX 0 1\n",
    f"PARAMS_SE3OFFSET 0 0 0 0 0 0 0 1\nVERTEX3 0 1 2 3 0 0 1\nEDGE_SE3:QUAT 0 1 1 2 3 0 0 0 1 {UNIT6}\n"
    f"EDGE3 1 2 0 0 0 1 2 3 {UNIT6}\nEDGE_SE3_TRACKXYZ 0 5 0 1 2 3 1 0 0 1 0 1\nEDGE_SE3_PRIORXYZ 0 1 2 3\n",
]
TABLES = [
    (read_trajectory, "t x y z qx qy qz qw\n1.5e9 1 2 3 0 0 0 1\n1500000000.1 1 2 3 0 0.6 0 0.8\n"),
    (partial(read_trajectory, format="euroc"), "#t\n1000000,1,2,3,1,0,0,0\n2000000,1,2,3,1,0,0,0\n"),
    (partial(read_trajectory, format="kitti"), "1 0 0 1 0 1 0 2 0 0 1 3\n" * 2),
    (read_trajectory, "id,time[ms],x,y,yaw[deg],note\n1,100,1,2,30,a\n2,200,1,2,40,b\n"),
    (read_imu, "1000000,0,0,0,0,0,9.8\n2000000,0,0,0,0,0,9.8\n"),
    (read_bal, "1 1 1\n0 0 1.5 2\n" + "1\n" * 12),
]
NUMBERS = b"0 1 -1 2 5 0.5 1e308 -1e308 1.7e308 1e200 1e-200 5e-324 1.00001 18446744073709551615".split()
JUNK = [
    *b"nan inf 1e999 1,5 , ; # % \" ' - . e 1e 0x1 1_0 FIX EDGE2 VERTEX_XY PARAMS_ ROBOTLASER1 {}".split(),
    *(bytes([byte]) for byte in b"\0\t\n\r\v\f\x1b\x1c\x85\xa0\xff "),
    *(character.encode() for character in "\u00a0\u0085\u0661\u2028\u2212\ufeff"),
    b"",
    b"9" * 5000,
]


def mutants(sample, count):
    draw = random.Random(sample)
    for _ in range(count):
        parts = re.split(rb"([ ,\n])", sample.encode())
        for _ in range(draw.randint(1, 4)):
            place, choice = draw.randrange(len(parts)), draw.random()
            if choice < 0.6:
                parts[place & ~1] = draw.choice(NUMBERS)
            elif choice < 0.75:
                parts[place] = draw.choice(JUNK)
            elif choice < 0.95:
                parts[place] += draw.choice(JUNK)
            else:
                parts = parts[: place + 1]
        yield b"".join(parts)


def edge_tags(graph):
    return sorted(edges.tag for edges in graph.edges for _ in range(len(edges)))


def survivors(read, contents):
    """The results of the contents that are read. The others must get a short, printable InputError."""
    for content in contents:
        try:
            yield read(content)
        except InputError as error:
            assert str(error).isprintable() and len(str(error)) < 1000, content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"repair": True, "ignore": "FIX"}, {"blocks_only": True}])
@pytest.mark.parametrize("sample", GRAPHS, ids=["2D", "3D"])
def test_fuzzed_graphs(read, tmp_path, sample, options):
    graphs = list(survivors(partial(read, **options), mutants(sample, 500)))
    assert 20 < len(graphs) < 480
    for graph in graphs:
        write_graph(tmp_path / "out", graph)
        assert edge_tags(read(tmp_path / "out", **options)) == edge_tags(graph)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("reader", "sample"), TABLES, ids=["TUM", "EuRoC", "KITTI", "named", "IMU", "BAL"])
def test_fuzzed_tables(save, reader, sample):
    assert 20 < len(list(survivors(reader, map(save, mutants(sample, 1000))))) < 980


def test_the_limit_on_a_line_is_exact(read):
    edge = "EDGE_SE2 0 1 1 0 0\n"
    assert len(read(edge + "#" * MAX_LINE + "\n" + edge).edges[0]) == 2
    with pytest.raises(LimitError, match="line 2: .*limit of 1,000,000 characters"):
        read(edge + "#" * (MAX_LINE + 1) + "\n" + edge)


UNDER_A_CAP = """
import functools, resource, sys
from hatvee.errors import LimitError
from hatvee.formats import read_bal, read_graph, read_imu, read_trajectory

cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 50 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for read in (read_bal, read_imu, read_trajectory, functools.partial(read_graph, quaternions_from_rpy=None)):
    try:
        read(sys.argv[1])
    except LimitError:
        print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_a_line_of_gigabytes_is_refused_under_a_cap_on_memory(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(4 * 2**30)  # sparse, so it takes no disk
    command = [sys.executable, "-c", UNDER_A_CAP, tmp_path / "huge"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["refused"] * 4, result.stderr
