"""Readers, writers and trajectory errors on public files. What is written is read back to be compared."""

import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import g2opy as g2o
import gtsam
import numpy as np
from evo.core import metrics, sync
from evo.tools import file_interface as evo

import hatvee as hv
from benchmarks import graphs
from benchmarks.startup import output
from benchmarks.timing import Call, Table, compare, data
from hatvee.formats import read_bal, write_bal

SIX_DIGITS = 1e-5  # g2o and GTSAM write no more, and GTSAM reads BAL files as float32


def graph_files(name, out):
    path, dimension = graphs.path(name), graphs.DIMENSION[name]

    def load():
        optimizer = g2o.SparseOptimizer()
        optimizer.load(path)
        return optimizer

    def measured(_):
        return graphs.records(out).edges[0].values[:, :dimension]

    ours = Call(partial(hv.PoseGraph.read, path), lambda graph: len(graph.solve(max_iterations=0).edges))
    peers = {
        "GTSAM": Call(partial(gtsam.readG2o, path, dimension == 3), lambda pair: pair[0].size()),
        "g2o": Call(load, lambda optimizer: len(optimizer.edges())),
    }
    yield compare(f"read {name}", ours, peers)
    peers = {"GTSAM": partial(gtsam.writeG2o, *peers["GTSAM"].run(), out), "g2o": partial(load().save, out)}
    yield compare(f"write {name}", partial(ours.run().write, out), peers, SIX_DIGITS, measured)


def bal_files(name, out):
    path = data(f"bal/problem-{name}-pre.txt")
    ours = Call(partial(read_bal, path), lambda scene: scene.points)
    theirs = Call(
        partial(gtsam.SfmData.FromBalFile, path), lambda scene: [track.point3() for track in scene.trackList()]
    )
    yield compare(f"read BAL {name}", ours, {"GTSAM": theirs}, SIX_DIGITS)
    peers = {"GTSAM": partial(gtsam.writeBAL, out, theirs.run())}
    yield compare(
        f"write BAL {name}", partial(write_bal, out, ours.run()), peers, SIX_DIGITS, lambda _: read_bal(out).points
    )


def trajectory_files(name, format, read, write, out):
    path = data(f"trajectories/{name}")
    ours = Call(partial(hv.Trajectory.read, path), lambda trajectory: trajectory.poses.translation)
    theirs = Call(partial(read, path), lambda trajectory: trajectory.positions_xyz)
    yield compare(f"read {name}", ours, {"evo": theirs})
    if write:
        peers = {"evo": partial(write, out, theirs.run())}
        yield compare(
            f"write {name}", partial(ours.run().write, out, format), peers, answer=lambda _: read(out).positions_xyz
        )


def trajectory_errors(name, *files):
    paths = [data(f"trajectories/{file}") for file in files]
    (estimate, truth), (their_estimate, their_truth) = (
        map(hv.Trajectory.read, paths),
        map(evo.read_tum_trajectory_file, paths),
    )

    def ours(error):
        return error(estimate.align(truth, scale=True), truth).translation_rmse

    def theirs(Metric):
        pair, metric = sync.associate_trajectories(their_truth, their_estimate), Metric()
        pair[1].align(pair[0], correct_scale=True)
        metric.process_data(pair)
        return metric.get_statistic(metrics.StatisticsType.rmse)

    for error, Metric in (hv.Trajectory.absolute_error, metrics.APE), (hv.Trajectory.relative_error, metrics.RPE):
        yield compare(
            f"pair, align, {error.__name__}, {name}", partial(ours, error), {"evo": partial(theirs, Metric)}, 1e-3
        )


def reading_and_writing():
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/out.txt"
        for name in "intel", "city10000", "torus3D":
            yield from graph_files(name, out)
        yield from bal_files("49-7776", out)
        tum = "tum", evo.read_tum_trajectory_file, evo.write_tum_trajectory_file, out
        yield from trajectory_files("fr2_desk_ORB_kf_mono.txt", *tum)
        yield from trajectory_files("fr2_desk_groundtruth.txt", *tum)
        yield from trajectory_files(
            "KITTI_00_gt.txt", "kitti", evo.read_kitti_poses_file, evo.write_kitti_poses_file, out
        )
        yield from trajectory_files("V102_groundtruth.csv", "euroc", evo.read_euroc_csv_trajectory, None, out)
    path = data("imu/euroc_V102_imu0.csv")
    peers = {"NumPy loadtxt": Call(partial(np.loadtxt, path, delimiter=","), lambda table: table[:, 1:4])}
    yield compare("read euroc_V102_imu0.csv", Call(partial(hv.ImuLog.read, path), lambda log: log.gyro), peers)
    yield from trajectory_errors("fr2_desk", "fr2_desk_ORB_kf_mono.txt", "fr2_desk_groundtruth.txt")
    yield from trajectory_errors("freiburg1_xyz", "freiburg1_xyz-rgbdslam.txt", "freiburg1_xyz-groundtruth.txt")


def comparing():
    """`hatvee compare` against `evo_ape`, as whole processes. Only evo is told the format."""
    ours, theirs = (Path(sys.executable).with_name(name) for name in ("hatvee", "evo_ape"))
    pairs = {
        "freiburg1_xyz": ("tum", "rigid", "freiburg1_xyz-groundtruth.txt", "freiburg1_xyz-rgbdslam.txt"),
        "fr2_desk, with scale": ("tum", "scale", "fr2_desk_groundtruth.txt", "fr2_desk_ORB_kf_mono.txt"),
        "KITTI 00": ("kitti", "rigid", "KITTI_00_gt.txt", "KITTI_00_ORB.txt"),
        "EuRoC V102": ("euroc", "rigid", "V102_groundtruth.csv", "V102.txt"),
    }
    with tempfile.TemporaryDirectory() as home:  # evo keeps its settings there
        for name, (format, align, *files) in pairs.items():
            paths = [data(f"trajectories/{file}") for file in files]
            command = Call(
                partial(output, ours, "compare", *paths, "--align", align),
                lambda text: float(re.search(r"metres\s+(\S+)", text)[1]),
            )
            evo_ape = Call(
                partial(output, theirs, format, *paths, "-as" if align == "scale" else "-a", HOME=home),
                lambda text: float(re.search(r"rmse\s+(\S+)", text)[1]),
            )
            yield compare(name, command, {"evo_ape": evo_ape})


TABLES = [Table(reading_and_writing, least=1), Table(comparing, least=3)]
