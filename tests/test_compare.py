"""`hatvee compare`, and the command as a process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hatvee as hv
from hatvee import SE3, Trajectory
from hatvee.cli import main

COMMAND = [sys.executable, "-m", "hatvee"]
TIMES = 100.05 + np.arange(50) / 10
TRUTH = SE3.exp(np.outer(np.arange(50), [0.5, 0, 0.1, 0, 0, 0.05]))
unix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix's signals and descriptors")


def run(*args):
    return CliRunner().invoke(main, ["compare", *map(str, args)], catch_exceptions=False)


def scores(*args):
    result = run(*args, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)["estimates"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A reference, and an estimate that is 0.3 m too high."""
    monkeypatch.chdir(tmp_path)
    Trajectory(TIMES, TRUTH).write("truth.csv", "euroc")
    Trajectory(TIMES, SE3.exp([0, 0, 0.3, 0, 0, 0]) @ TRUTH).write("high.txt")


BAG = "bags/ROS_example.bag"


@pytest.mark.parametrize(
    ("reference", "estimate", "align", "rmse"),
    [
        ("trajectories/freiburg1_xyz-groundtruth.txt", "trajectories/freiburg1_xyz-rgbdslam.txt", "rigid", 0.013470),
        ("trajectories/fr2_desk_groundtruth.txt", "trajectories/fr2_desk_ORB_kf_mono.txt", "scale", 0.007729),
        ("trajectories/KITTI_00_gt.txt", "trajectories/KITTI_00_ORB.txt", "rigid", 1.303450),
        ("trajectories/V102_groundtruth.csv", "trajectories/V102.txt", "rigid", 0.091727),
        ("logs/MH01_groundtruth.txt", "logs/orbslam3_MH01.txt", "rigid", 0.051060),
        (f"{BAG}:groundtruth", f"{BAG}:ORB-SLAM", "none", 8.508008),
        (f"{BAG}:groundtruth", f"{BAG}:ORB-SLAM", "rigid", 5.509938),
        (f"{BAG}:groundtruth", f"{BAG}:ORB-SLAM", "scale", 5.404707),
        (f"{BAG}:groundtruth", f"{BAG}:ORB-SLAM", "origin", 8.507114),
    ],
)
def test_the_figures_are_evos(data, reference, estimate, align, rmse):
    if reference.startswith(BAG):
        pytest.importorskip("rosbags")
    [score] = scores(data / reference, data / estimate, "--align", align)
    assert score["translation"]["rmse"] == pytest.approx(rmse, abs=5e-7)


def test_json_for_several_estimates():
    Trajectory(TIMES, TRUTH @ SE3.exp([0, 0, 0, np.radians(2), 0, 0]))[::2].write("rolled.txt.gz")
    high, rolled = scores("truth.csv", "high.txt", "rolled.txt.gz", "--align", "none", "--delta", "1s")
    assert (high["file"], high["pairs"], rolled["pairs"]) == ("high.txt", 50, 25)
    for figure in "rmse", "mean", "median", "max":
        assert high["translation"][figure] == pytest.approx(0.3)
        assert rolled["rotation_degrees"][figure] == pytest.approx(2)
    relative = high["relative"]
    assert (relative["delta"], relative["unit"]) == (1, "seconds") and relative["translation"]["max"] < 1e-12
    for align in "rigid", "scale", "origin":
        assert scores("truth.csv", "high.txt", "--align", align)[0]["translation"]["max"] < 1e-12


def test_the_table_and_the_plot_keep_names_as_text():
    name = "_$\\x$ [red]\x1b.txt"
    os.rename("high.txt", name)
    result = run("truth.csv", name, "--align", "none", "--delta", "10m", "--plot", "out.svg")
    assert result.exit_code == 0 and "\x1b" not in result.stdout
    assert "[red]\\x1b.txt 50 metres 0.300000 0.300000" in " ".join(result.stdout.split())
    assert "Relative error over 10 metres" in result.stdout
    assert "_$\\x$ [red]" in Path("out.svg").read_text("utf-8")


def test_a_reference_of_positions_and_an_estimate_of_rotations():
    np.savetxt("rtk.txt", np.column_stack([TIMES, TRUTH.translation + 5e6]))
    [score] = scores("rtk.txt", "high.txt", "--reference-columns", "t x y z", "--plot", "a.png")
    assert score["translation"]["max"] < 1e-7 and score["rotation_degrees"] is None
    np.savetxt("attitude.txt", np.column_stack([1000 * TIMES, TRUTH.rotation.as_quat()]))
    [score] = scores("truth.csv", "attitude.txt", "--columns", "t qx qy qz qw", "--time-unit", "ms", "--plot", "b.png")
    assert score["translation"] is None and score["rotation_degrees"]["max"] < 1e-9


def test_a_solved_graph_is_paired_by_its_ids():
    planar = hv.SE2.exp(np.outer(np.arange(9), [1, 0, 0.2]))
    Trajectory.from_frames(planar).write("kitti.txt", "kitti")
    rows = [(k, *planar[k].translation, 0.2 * k) for k in (8, 0, 2, 5)]
    Path("solved.g2o").write_text("# solved\n" + "".join("VERTEX_SE2 {} {} {} {}\n".format(*row) for row in rows))
    for pair in ("kitti.txt", "solved.g2o"), ("solved.g2o", "kitti.txt"):
        [score] = scores(*pair, "--align", "none")
        assert score["pairs"] == 4 and score["translation"]["max"] < 1e-12 and score["rotation_degrees"]["max"] < 1e-9
    Path("all.g2o").write_text("".join(f"VERTEX_SE2 {k} {k} 0 0\n" for k in range(3)))
    Path("start.g2o").write_text("".join(f"VERTEX_SE2 {k} {k} 0 0\n" for k in range(2)))
    assert scores("all.g2o", "start.g2o")[0]["pairs"] == 2


def test_graphs_with_gtsams_symbols_are_paired_by_their_ids():
    def write(name, keys):
        rows = [f"VERTEX_SE2 {(ord(robot) << 56) + k} {k} {ord(robot)} 0\n" for robot, k in keys]
        Path(name).write_text("".join(rows))

    keys = [(robot, k) for robot in "ab" for k in range(6)]
    write("all.g2o", keys)
    write("some.g2o", keys[1::2])
    write("other.g2o", [("x", 0), ("x", 1)])
    for pair in ("all.g2o", "some.g2o"), ("some.g2o", "all.g2o"):
        [score] = scores(*pair, "--align", "none")
        assert score["pairs"] == 6 and score["translation"]["max"] == 0
    write("one.g2o", [("a", k) for k in range(3)])
    assert scores("one.g2o", "other.g2o")[0]["pairs"] == 2
    assert "no pose has the same id" in run("all.g2o", "other.g2o").stderr


@pytest.mark.parametrize("first", [1, 1_700_000_000])
def test_rows_pair_in_order_with_as_many_whole_seconds(first):
    Trajectory(TIMES, TRUTH).write("kitti.txt", "kitti")
    Trajectory(first + np.arange(50), TRUTH).write("slow.txt")
    [score] = scores("kitti.txt", "slow.txt", "--align", "none")
    assert score["pairs"] == 50 and score["translation"]["max"] < 1e-12
    frames = np.r_[0:4, 5:51]  # as many, but with a gap
    Trajectory(frames, TRUTH[frames % 50]).write("gap.txt")
    [score] = scores("kitti.txt", "gap.txt", "--align", "none")
    assert score["pairs"] == 49 and score["translation"]["max"] < 1e-12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("truth.csv high.txt empty.txt", "empty.txt: there are no rows"),
        ("truth.csv cut.txt", "cut.txt, line 2: the line is too short"),
        ("truth.csv missing.txt", "missing.txt: cannot be read"),
        ("truth.csv empty.bag:/odom", "empty.bag: "),
        ("truth.csv late.txt", "late.txt: against truth.csv, no two times"),
        ("truth.csv slow.txt", "only 1 of its 50 poses can be paired"),
        ("truth.csv high.txt --delta 1000m", "no two paired poses are 1000 metres apart"),
        ("truth.csv high.txt --delta 3miles", "such as 10m"),
        ("truth.csv high.txt --delta -1s", "such as 10m"),
        ("kitti.txt short.txt", "10 poses for 50"),
        ("kitti.txt kitti.txt --delta 1s", "have no times"),
        ("out.png high.txt", "another name"),
    ],
)
def test_bad_input_touches_nothing(arguments, message):
    for name, content in {
        "empty.txt": "",
        "empty.bag": "",
        "cut.txt": "1 0 0 0 0 0 0 1\n2 0",
        "out.png": "kept",
    }.items():
        Path(name).write_text(content)
    Trajectory(TIMES + 50, TRUTH).write("late.txt")
    Trajectory(TIMES[0] + 100 * np.arange(50), TRUTH).write("slow.txt")
    Trajectory(TIMES, TRUTH).write("kitti.txt", "kitti")
    Trajectory(TIMES, TRUTH)[:10].write("short.txt", "kitti")
    result = run(*arguments.split(), "--plot", "out.png")
    assert result.exit_code == 2 and message in result.stderr
    assert result.stdout == "" and Path("out.png").read_text() == "kept"


# The process


@unix_only
@pytest.mark.parametrize(
    ("arguments", "status"),
    [("solve edge.g2o", 0), ("solve missing.g2o", 2), ("nonsense", 2)],
)
def test_closed_streams_leave_the_status_alone(arguments, status):
    Path("edge.g2o").write_text("EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n")
    command = COMMAND + arguments.split()
    assert subprocess.run(["sh", "-c", 'exec "$@" >&- 2>&-', "sh", *command]).returncode == status
    unread, pipe = os.pipe()
    os.close(unread)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    assert subprocess.run(command, stdout=pipe, stderr=pipe, env=buffered).returncode == status
    os.close(pipe)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_results_that_cannot_be_written_are_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "compare", "truth.csv", "high.txt"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"No space" in done.stderr


KILLED_WHILE_WRITING = """
import os, sys
from hatvee.cli import main

# The signal comes when the temporary file is whole, just before it would take the place of the output.
sys.addaudithook(lambda event, args: event == "os.rename" and args[1].endswith("out.g2o") and os.kill(os.getpid(), 15))
main(["solve", "edge.g2o", "-o", "out.g2o"])
"""


@unix_only
def test_sigterm_leaves_no_file():
    Path("edge.g2o").write_text("EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n")
    before = sorted(os.listdir())
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == 128 + signal.SIGTERM
    assert sorted(os.listdir()) == before


def test_comparing_tables_waits_for_neither_the_compiler_nor_the_solver():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "compare", "truth.csv", "high.txt"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "numpy" in imported and not [name for name in ("llvmlite", "scipy", "hatvee.solver") if name in imported]
