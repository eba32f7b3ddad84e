"""Pose graphs with false loop closures, against GTSAM's graduated non-convexity, which runs once."""

from functools import partial

import gtsam
import numpy as np

import hatvee as hv
from benchmarks import graphs, gtsam_graphs
from benchmarks.timing import Call, Disagreement, Row, Table, best, data


def gnc(graph, values, closures):
    """The positions of the edges that GTSAM rejects. Like hatvee, it trusts odometry."""
    params = gtsam.GncLMParams()
    params.setKnownInliers(np.setdiff1d(np.arange(graph.size()), closures).tolist())
    optimizer = gtsam.GncLMOptimizer(graph, values, params)
    optimizer.optimize()
    return np.flatnonzero(optimizer.getWeights() < 0.5)


def outliers():
    for name in "intel", "M3500", "sphere2500":
        path = data(f"outliers/{name}_10.g2o")
        i, j = graphs.records(path).edges[0].ids.astype(np.int64).T
        closures = np.flatnonzero(abs(i - j) != 1)
        clean = len(graphs.records(graphs.path(name)).edges[0])  # the false closures are appended to the clean file
        kinds = np.arange(clean, len(i)), closures[closures < clean]

        ours = Call(
            lambda graph: graph.solve(robust=True).outliers, setup=partial(hv.PoseGraph.read, path, objective="log")
        )
        rejected = ours.once()[1]
        false, true = (np.isin(kind, rejected).mean() for kind in kinds)
        if false < 0.98 or true > 0.01:
            raise Disagreement(f"{name}_10: hatvee rejects {false:.1%} of false closures and {true:.1%} of true ones")

        theirs, rejected = Call(partial(gnc, *gtsam_graphs.read(path, graphs.DIMENSION[name]), closures)).once()
        rates = " and ".join(f"{np.isin(kind, rejected).mean():.1%}" for kind in kinds)
        note = f"rejects {false:.1%} of false and {true:.1%} of true; GTSAM {rates}"
        yield Row(f"{name}_10", best(ours)[0], "GTSAM", theirs, note)


TABLES = [Table(outliers, least=20)]
