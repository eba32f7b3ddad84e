"""One element at a time, against GTSAM's bindings. No tensor library is imported here."""

import gtsam
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.gtsam_graphs import ROTATION_FIRST
from benchmarks.timing import Call, Table, compare
from hatvee import SE3, SO3

rng = np.random.default_rng(0)


def core_rows(G, Theirs, order):
    X, Y, tau, p = G.random(rng=rng), G.random(rng=rng), rng.standard_normal(G.dof), rng.standard_normal(3)
    A, B, xi = Theirs(X.as_matrix()), Theirs(Y.as_matrix()), tau[order]
    pairs = {
        "exp": (lambda: G.exp(tau), lambda: Theirs.Expmap(xi)),
        "log": (lambda: X.log(), Call(lambda: Theirs.Logmap(A), lambda xi: xi[order])),
        "compose": (lambda: X @ Y, lambda: A.compose(B)),
        "apply": (lambda: X.apply(p), (lambda: A.rotate(p)) if G is SO3 else (lambda: A.transformFrom(p))),
        "Jr": (lambda: G.jr(tau), Call(lambda: Theirs.ExpmapDerivative(xi), lambda J: J[order][:, order])),
    }
    for name, (ours, theirs) in pairs.items():
        yield compare(f"{G.__name__} {name}", ours, {"GTSAM": theirs})


def one_element():
    yield from core_rows(SO3, gtsam.Rot3, [0, 1, 2])
    yield from core_rows(SE3, gtsam.Pose3, ROTATION_FIRST)


def matrix_rows(G, Theirs):
    X = G.random(rng=rng)
    M, S, name = X.as_matrix(), X.as_scipy(), G.__name__
    A = Theirs(M)
    yield compare(f"{name} inverse", X.inverse, {"GTSAM": A.inverse, "SciPy": S.inv})
    yield compare(f"{name} as_matrix", X.as_matrix, {"GTSAM": A.matrix, "SciPy": S.as_matrix})
    peers = {"GTSAM": lambda: Theirs(M), "SciPy": lambda: type(S).from_matrix(M)}
    yield compare(f"{name} from_matrix", lambda: G.from_matrix(M), peers)


def relative_rows(G, Theirs, order):
    X, Y, tau, name = G.random(rng=rng), G.random(rng=rng), rng.standard_normal(G.dof), G.__name__
    A, B, xi = Theirs(X.as_matrix()), Theirs(Y.as_matrix()), tau[order]
    pairs = {
        "between": (lambda: X.between(Y), lambda: A.between(B)),
        "plus": (lambda: X + tau, lambda: A.expmap(xi)),
        "minus": (lambda: Y - X, Call(lambda: A.logmap(B), lambda xi: xi[order])),
        "adjoint": (lambda: X.adjoint(), Call(lambda: A.AdjointMap(), lambda J: J[order][:, order])),
    }
    for operation, (ours, theirs) in pairs.items():
        yield compare(f"{name} {operation}", ours, {"GTSAM": theirs})


def part_rows():
    X, Y = SE3.random(rng=rng), SE3.random(rng=rng)
    A, B = gtsam.Pose3(X.as_matrix()), gtsam.Pose3(Y.as_matrix())
    R, Q, t = X.rotation, A.rotation(), X.translation.copy()
    yield compare("SE3 rotation", lambda: X.rotation, {"GTSAM": lambda: A.rotation()})
    yield compare("SE3 translation", lambda: X.translation, {"GTSAM": lambda: A.translation()})
    yield compare("SE3 from_parts", lambda: SE3.from_parts(R, t), {"GTSAM": lambda: gtsam.Pose3(Q, t)})
    yield compare("SE3 approx_equal", lambda: X.approx_equal(Y), {"GTSAM, entry by entry": lambda: A.equals(B, 1e-8)})


def one_conversion():
    yield from relative_rows(SO3, gtsam.Rot3, [0, 1, 2])
    yield from relative_rows(SE3, gtsam.Pose3, ROTATION_FIRST)
    yield from part_rows()
    yield compare("SO3 identity, 10", lambda: SO3.identity(10), {"SciPy": lambda: Rotation.identity(10)})
    tau = [0.1, 0.2, 0.3]
    yield compare("SO3 exp of a list", lambda: SO3.exp(tau), {"GTSAM": lambda: gtsam.Rot3.Expmap(tau)})
    yield from matrix_rows(SO3, gtsam.Rot3)
    yield from matrix_rows(SE3, gtsam.Pose3)
    X = SO3.random(rng=rng)
    A, S, q, angles = gtsam.Rot3(X.as_matrix()), X.as_scipy(), X.as_quat(), X.as_euler("xyz")
    x, y, z, w = q.tolist()
    peers = {"GTSAM": lambda: gtsam.Rot3(w, x, y, z), "SciPy": lambda: Rotation.from_quat(q)}
    yield compare("SO3 from_quat", lambda: SO3.from_quat(q), peers)
    peers = {"GTSAM": lambda: A.toQuaternion().coeffs(), "SciPy": lambda: S.as_quat()}
    yield compare("SO3 as_quat", lambda: X.as_quat(), peers, answer=lambda q: np.outer(q, q))
    peers = {"GTSAM": lambda: gtsam.Rot3.RzRyRx(angles), "SciPy": lambda: Rotation.from_euler("xyz", angles)}
    yield compare("SO3 from_euler", lambda: SO3.from_euler("xyz", angles), peers)
    yield compare(
        "SO3 as_euler", lambda: X.as_euler("xyz"), {"GTSAM": lambda: A.rpy(), "SciPy": lambda: S.as_euler("xyz")}
    )
    peers = {"SciPy": lambda: Rotation.random(rng=rng)}
    yield compare("SO3 random", lambda: SO3.random(rng=rng), peers, answer=lambda R: R.as_matrix() @ R.as_matrix().T)


TABLES = [Table(one_element, least=0.9, mean=1.5), Table(one_conversion, least=1)]
