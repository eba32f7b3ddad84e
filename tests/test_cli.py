"""The command, run as users run it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import hatvee as hv
from hatvee.cli import main
from hatvee.plot import solve_figure

COMMAND = Path(sys.executable).with_name("hatvee")
SQUARE = "".join(f"EDGE_SE2 {i} {(i + 1) % 4} 1.0{i} 0 1.5 100 0 0 100 0 400\n" for i in range(4))


def run(*args):
    return CliRunner().invoke(main, ["solve", *map(str, args)], catch_exceptions=False)


@pytest.fixture
def square(tmp_path):
    path = tmp_path / "square.g2o"
    path.write_text(SQUARE)
    return path


def generated(project, path, *options):
    subprocess.run([sys.executable, project / "examples" / "make_graph.py", path, *map(str, options)], check=True)
    return path


def test_json_and_the_written_file(square, tmp_path):
    first = run(square, "-o", tmp_path / "out.g2o", "--json")
    facts = json.loads(first.stdout)
    assert first.exit_code == 0 and (facts["poses"], facts["edges"], facts["converged"]) == (4, 4, True)
    assert facts["cost"] < facts["initial_cost"] and facts["iterations"] > 0 and facts["seconds"] > 0
    assert json.loads(run(tmp_path / "out.g2o", "--json").stdout)["initial_cost"] == pytest.approx(facts["cost"])


def test_the_summary(square):
    result = run(square, "--certify", "--robust")
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("4 poses, 4 edges", "Converged", "chordal", "Rejected"))


def test_outliers_and_the_certificate(data):
    facts = json.loads(run(data / "outliers" / "intel_10.g2o", "--robust", "--json").stdout)
    assert len(facts["outliers"]) > 80 and max(facts["outliers"]) < facts["edges"]
    facts = json.loads(run(data / "pose_graphs" / "intel.g2o", "--objective", "chordal", "--certify", "--json").stdout)
    assert facts["certified"] and facts["cost"] * (1 - 1e-4) < facts["lower_bound"] <= facts["cost"]


def test_dropping_outliers_in_place(square):
    square.write_text(SQUARE + "EDGE_SE2 0 2 9 9 0 100 0 0 100 0 400\n")
    facts = json.loads(run(square, "--robust", "--drop-outliers", "-o", square, "--json").stdout)
    after = json.loads(run(square, "--json").stdout)
    assert facts["outliers"] == [4] and after["edges"] == 4 and after["initial_cost"] == pytest.approx(facts["cost"])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("length", "weight"), [(1e100, 1), (1e-300, 1), (1, 1e300), (1, 1e-300)])
def test_huge_and_tiny_numbers_give_plain_json(square, length, weight):
    W = " ".join(str(weight * (row == column)) for row in range(6) for column in range(row, 6))
    ends = (0, 1, 1), (1, 2, 1), (0, 2, 2.3)
    square.write_text("".join(f"EDGE_SE3:QUAT {i} {j} {x * length} 0 0 0 0 0.01 1 {W}\n" for i, j, x in ends))
    facts = json.loads(run(square, "--certify", "--json").stdout, parse_constant=pytest.fail)
    assert 0 < facts["lower_bound"] <= facts["chordal_cost"]


def test_a_name_outside_the_terminals_encoding(square, tmp_path):
    result = CliRunner(charset="ascii").invoke(main, ["solve", str(square), "-o", str(tmp_path / "地図.g2o")])
    assert result.exit_code == 0 and (tmp_path / "地図.g2o").exists()


def test_not_converged(square):
    result = run(square, "--max-iterations", 0, "--json")
    assert result.exit_code == 1 and not json.loads(result.stdout)["converged"]


def test_bad_input_touches_nothing(square, tmp_path):
    output = tmp_path / "out.g2o"
    output.write_text("kept")
    square.write_text(SQUARE.replace("1.02", "1,02"))
    result = run(square, "-o", output, "--json")
    assert result.exit_code == 2 and "line 3" in result.stderr and "comma" in result.stderr
    assert result.stdout == "" and output.read_text() == "kept"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "picture.doc"], "must end in"),
        (["--plot", "picture.pgf"], "must end in"),
        (["--drop-outliers"], "needs --robust"),
        (["--ignore", "VERTEX_SE2"], "cannot be ignored"),
        (["--plot", "missing/picture.png"], "folder"),
        (["--plot", "out.png", "-o", "out.png"], "another name"),
        (["-o", "."], "folder"),
    ],
)
def test_bad_options_are_refused_first(options, message, square, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(square, "-o", "out.g2o", *options)
    assert result.exit_code == 2 and message in result.stderr and list(tmp_path.iterdir()) == [square]


def test_ignoring_a_tag(square):
    square.write_text(SQUARE + "EQUIV 1 2\n")
    assert "--ignore" in run(square).stderr
    assert run(square, "--ignore", "EQUIV").exit_code == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no edges"), ("VERTEX_SE2 0 0 0 0\n", "no edges"), (SQUARE[:-9], "too short"), (SQUARE[:-19], "cut off")],
)
def test_empty_and_truncated_files_touch_nothing(square, content, cause):
    square.write_text(content)
    result = run(square, "-o", square)
    assert result.exit_code == 2 and "square.g2o" in result.stderr and cause in result.stderr
    assert square.read_text() == content


def test_naming_the_format(square):
    square.write_text("EDGE2 0 1 1 0 0 4 0 1 4 0 1\nEDGE2 0 1 2 0 0 4 0 1 4 0 1\n")
    assert "--format toro or --format isam" in run(square).stderr
    costs = [json.loads(run(square, "--format", name, "--json").stdout)["cost"] for name in ("toro", "isam")]
    assert costs == pytest.approx([2, 8])


def test_names_stay_text(tmp_path):
    source = tmp_path / "$\\nothing$ [red].g2o"
    source.write_text(SQUARE)
    result = run(source, "--plot", tmp_path / "[bold]\x1b.svg")
    assert result.exit_code == 0 and "\x1b" not in result.stdout and "[bold]" in "".join(result.stdout.split())
    assert "$\\nothing$ [red].g2o" in (tmp_path / "[bold]\x1b.svg").read_text()


@pytest.mark.parametrize("name", ["outliers/intel_10", "pose_graphs/landmarks/gsrs_all_types_3d"])
def test_the_picture_shows_every_edge(name, data):
    result = hv.PoseGraph.read(data / f"{name}.g2o").solve(robust=True)
    lines = {line.get_label().split(" (")[0]: line for line in solve_figure(result, "").axes[1].lines}
    lines = {kind: line for kind, line in lines.items() if kind not in ("landmarks", "lone poses")}
    assert sum(len(line.get_xdata()) for line in lines.values()) == 3 * sum(i != j for i, j in result.edges)
    assert not len(result.outliers) or len(lines["rejected"].get_xdata()) == 3 * len(result.outliers)


def test_the_picture_of_a_sim3_graph(square, tmp_path):
    square.write_text("EDGE_SIM3:EXPMAP 0 1 0 0 0 1 1 2 3 1.1\nEDGE_SIM3:EXPMAP 1 2 0 0 0 1 1 0 0 1\n")
    assert run(square, "--plot", tmp_path / "map.svg").exit_code == 0
    assert "odometry (2)" in (tmp_path / "map.svg").read_text()


def test_the_first_run_says_that_it_compiles(square, tmp_path):
    environment = os.environ | {"HATVEE_CACHE": str(tmp_path / "cache")}
    runs = [
        subprocess.run([COMMAND, "solve", square], env=environment, capture_output=True, text=True) for _ in range(2)
    ]
    assert runs[0].stderr.count("Compiling") == 1 and runs[1].stderr == "" and runs[1].returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_file(project, tmp_path):
    import pty

    source = generated(project, tmp_path / "large.g2o", "--poses", 20_000, "--dimension", 3, "--outliers", 0.02)
    screen, terminal = pty.openpty()
    command = [COMMAND, "solve", source, "-o", tmp_path / "out.g2o"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown, deadline = b"", time.monotonic() + 120
        while b"Iteration" not in shown and time.monotonic() < deadline:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    os.close(screen)
    assert b"Iteration" in shown and list(tmp_path.iterdir()) == [source]
