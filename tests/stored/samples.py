"""One of each thing that users store, and what can be seen of it. Only what every release has is used here.

To add a release's pickles, run this with that release on the path, from the folder `tests`:

    python -c "from stored import samples; samples.write('stored/version1.pickle')"

The file holds each sample's pickle beside what that release saw of it. Never write such a file again.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np

import hatvee as hv
from hatvee import SE2, SE3, SO2, SO3

GRAPH_2D = """# a square
VERTEX_SE2 0 0 0 0
VERTEX_SE2 1 1.1 0 1.5
VERTEX_SE2 2 1 1.1 3.1
VERTEX_XY 10 0.5 0.5
FIX 1
EDGE_SE2 0 1 1.000 0 1.57 100 0 0 100 0 400
EDGE_SE2 1 2 1 0.02 1.55 100 1 0 90 0 400
EDGE_SE2_XY 2 10 0.5 0.45 50 0 50
EDGE_SE2 2 3 1.01 0 1.6 100 0 0 100 0 400
EDGE_SE2 3 0 1 0 1.56
EQUIV 1 2
"""
GRAPH_3D = """PARAMS_SE3OFFSET 4 0.1 0 0.2 0 0 0 1
VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1
EDGE_SE3:QUAT 0 1 1 0 0 0 0 0.6 0.8 9 0 0 0 0 0 9 0 0 0 0 9 0 0 0 40 0 0 40 0 40
EDGE_SE3_TRACKXYZ 0 7 4 2 1 0 4 0 0 4 0 4
EDGE_SE3_TRACKXYZ 1 7 4 1.2 -0.7 0.1 4 0 0 4 0 4
"""
TRAJECTORY = "".join(
    f"{1403715523912143104 + 5_000_001 * k},{k},0,1,1,0,0,0,2,0,{k},0,0,0.1,0,0.2,0\n" for k in range(4)
)


class Gain(hv.Group):
    """A user's own group: positive numbers under multiplication."""

    dof = param_size = matrix_size = 1

    def _compose(self, other):
        return self._of(self.params * other.params)

    def _inverse(self):
        return self._of(1 / self.params)

    @classmethod
    def _exp(cls, tau):
        return cls._of(np.exp(tau))

    def _log(self):
        return np.log(self.params)


def elements(folder, rng):
    State = hv.Product(pose=SE3, rest=hv.Product(gain=Gain, bias=hv.Rn(2)))
    groups = [SO2, SO3, SE2, SE3, hv.SE23, hv.Sim3, hv.SO(4), hv.SO(5), hv.SE(4), hv.Rn(3), hv.Sphere(3), Gain, State]
    return [groups, [G.random(2, rng) for G in groups], SE3.exp(np.ones(6)), SO3.random((2, 1), rng).astype(np.float32)]


def gaussians(folder, rng):
    updated = hv.update(hv.Gaussian([1.0, 2.0], 3), lambda x: x, [0.0, 1.0], covariance=1)
    return [hv.Gaussian(SE2.random(2, rng), np.diag([1, 2, 3]), "left"), hv.Gaussian(Gain.exp([1.0]), 0.1), *updated]


def motion(folder, rng):
    (folder / "truth.csv").write_text(TRAJECTORY)
    path = hv.Trajectory(np.arange(5.0), SE3.random(5, rng))
    spline = hv.Spline(SO3.exp(rng.normal(0, 0.3, (5, 3))), 1.0, 0.5, degree=2)
    gyro, accel = rng.normal(size=(2, 5, 3))
    log = hv.ImuLog(np.arange(5.0), gyro, accel, np.arange(5) * 10**9)
    pre = hv.preintegrate(log.times, gyro=gyro, accel=accel, at=[0, 1, 4], gyro_density=0.1, accel_density=0.2)
    records = [hv.Alignment(SE2.random(rng=rng), 2.0), hv.PoseErrors(*rng.random((3, 4))), spline.segment([1.2])]
    return [hv.Trajectory.read(folder / "truth.csv", "euroc"), path, spline, log, pre, *records]


def solution(folder, rng):
    """It comes with its handles. Some variables are fixed, some rows robust, and one term is empty."""
    problem = hv.Problem()
    poses = problem.variable(SE2.random(4, rng), name="poses")
    point = problem.variable(np.zeros(2), name="point")
    more = problem.variable(SE2.random(rng=rng), name="more")
    gain = problem.variable(Gain.exp([0.0]))
    scale = problem.variable(1.0)
    edge = hv.jit(lambda a, b, z: a.between(b) - z)
    terms = [
        problem.add(edge, poses[:-1], poses[1:], SE2.exp(rng.normal(0, 0.3, (3, 3))), sigma=0.1),
        problem.add(edge, poses[:0], poses[:0], SE2.identity(0), sigma=0.1),
        problem.add(edge, poses[3], more, SE2.exp([1, 0, 0]), sigma=0.2),
        problem.add(lambda X, p, z: X.inverse().apply(p) - z, poses, point, rng.normal(size=(4, 2)), loss=hv.Cauchy(1)),
        problem.add(lambda g, s: np.hstack([g.log() - s, s - 2]), gain, scale),
    ]
    problem.fix(poses[1])
    return Solved(problem.solve(), [poses, point, more, gain, scale, poses[::2]], terms)


def minimum(folder, rng):
    return hv.minimize(lambda R: np.sum((R - SO2.from_angle(0.5)) ** 2), SO2.identity())


def graphs(folder, rng):
    (folder / "2d.g2o").write_text(GRAPH_2D)
    (folder / "3d.g2o").write_text(GRAPH_3D)
    planar = hv.PoseGraph.read(folder / "2d.g2o", ignore="EQUIV")
    planar.add_edges(3, 4, SE2.from_xyangle([1, 0, 0]), sigma=0.1)
    spatial = hv.PoseGraph.read(folder / "3d.g2o", objective="log")
    spatial.fix(0)
    spatial.add_edges(1, 2, SE3.exp([1, 0, 0, 0, 0, 0.1]), sigma=0.5)

    built = hv.PoseGraph(SE2)
    truth = SE2.exp(np.outer(np.arange(6), [1, 0, 0.2]))
    i, j = np.triu_indices(6, 1)
    built.add_poses([0], truth[:1])
    built.add_edges(i, j, truth[i].between(truth[j]) + rng.normal(0, 0.01, (15, 3)), sigma=0.01, trusted=j == i + 1)
    built.add_edges(0, 5, SE2.identity(), sigma=0.01)
    built.add_landmarks(20, [1.0, 1.0])
    built.add_sightings(0, 20, [1.0, 1.1], sigma=0.1)
    built.add_priors(0, truth[0], sigma=0.1)
    built.add_priors(1, [1.0, 0.1], sigma=0.5)

    turns = hv.PoseGraph(SO2, objective="chordal")
    turns.add_edges([0, 1, 2], [1, 2, 0], SO2.from_angle([2.0, 2.0, 2.0]))
    results = [planar.solve(), spatial.solve(), built.solve(robust=True), turns.solve(certify=True)]
    return [planar, spatial, built, turns, hv.PoseGraph(hv.SE(4)), *results]


MAKERS = [elements, gaussians, motion, solution, minimum, graphs]


class Solved:
    def __init__(self, solution, variables, terms):
        self.solution, self.variables, self.terms = solution, variables, terms


ATTRIBUTES = {
    "Gaussian": "mean cov side",
    "Innovation": "residual cov chi2 accepted",
    "Trajectory": "stamps times poses velocities biases",
    "Spline": "controls t0 dt degree end",
    "Segment": "controls u dt",
    "ImuLog": "times gyro accel stamps",
    "Preintegrated": "delta dt cov bias bias_jacobian",
    "Alignment": "transform scale",
    "PoseErrors": "times translation rotation",
    "Minimum": "x cost converged reason iterations history",
    "Certificate": "certified lower_bound cost poses reason",
    "Solution": "cost converged reason iterations history",
    "Variable": "name shape",
    "Term": "name shape residual_shape",
    "PoseGraph": "group objective",
    "PoseGraphResult": "cost history converged reason outliers certificate notes ids poses landmark_ids landmarks "
    "initial_poses initial_landmarks initial_cost objective parts edges",
}


def seen(value):
    """All that a user can get from a value, as nested lists and dicts of arrays, numbers and text."""
    if isinstance(value, type):
        return repr(value)
    if isinstance(value, hv.Manifold):
        return [repr(type(value)), np.array(value.params)]
    if type(value) in (list, tuple):
        return [seen(item) for item in value]
    if isinstance(value, Solved):
        return seen_of_solution(value.solution, value.variables, value.terms)
    if type(value).__name__ not in ATTRIBUTES:
        return value

    found = {name: seen(getattr(value, name)) for name in ATTRIBUTES[type(value).__name__].split()}
    found["is public"] = type(value) is getattr(hv, type(value).__name__)
    if isinstance(value, hv.PoseGraphResult):
        found["covariances"] = [value.covariance(ids) for ids in (value.ids, value.landmark_ids) if len(ids)]
    if isinstance(value, hv.PoseGraph):
        found["summary"] = repr(value)
    if isinstance(value, hv.PoseGraph) and "0 edges" not in repr(value):
        found["optimum"] = round(value.solve(tolerance=1e-12).cost, 3)
    if isinstance(value, hv.PoseGraph | hv.PoseGraphResult):
        found["file"] = written(value)
    return found


def seen_of_solution(solution, variables, terms):
    found = [solution, variables, terms, solution["point"], solution.joint(*variables[:3])]
    found += [[solution[x], solution.covariance(x)] for x in variables]
    for term in terms:
        found += [solution.residuals(term), solution.residuals(term, True), solution.weights(term)]
        found += solution.linearized(term)
    return seen(found)


def written(graph):
    """The words of its g2o file, with the numbers as floats. None if it has no such file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.g2o"
        try:
            graph.write(path)
        except hv.InputError:
            return None
        return [float(word) if word[0] in "-0123456789" else word for word in path.read_text().split()]


def make(maker):
    with tempfile.TemporaryDirectory() as folder:
        return maker(Path(folder), np.random.default_rng(0))


def write(path):
    samples = {maker.__name__: make(maker) for maker in MAKERS}
    Path(path).write_bytes(pickle.dumps({name: (pickle.dumps(value), seen(value)) for name, value in samples.items()}))
