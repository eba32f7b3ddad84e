"""SO3 and SE3 on batches, against the fastest array library for each operation and against a plain copy."""

from functools import partial
from itertools import product

import jaxlie
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.batches import PEERS, as_jaxlie, jitted, of_hatvee, operands
from benchmarks.timing import Call, Row, Table, best, compare, plain
from hatvee import SE3, SO3, threads

CORE = "exp", "log", "compose", "apply"


def against_peers(names, sizes):
    for n, G in product(sizes, (SO3, SE3)):
        arguments = operands(G, n)
        ours, theirs = of_hatvee(*arguments), {peer: calls(*arguments) for peer, calls in PEERS.items()}
        for name in names:
            peers = {peer: calls[name] for peer, calls in theirs.items() if name in calls}
            yield compare(f"{G.__name__} {name}, {n:,}", ours[name], peers, 1e-8)


def batches():
    return against_peers(CORE, [3000, 700_000])


def million():
    return against_peers(CORE, [10**6])


def copy(source):
    target = np.empty_like(source)
    pieces = zip(np.array_split(target, threads.count()), np.array_split(source, threads.count()), strict=True)
    threads.run([partial(np.copyto, *pair) for pair in pieces])
    return target


def against_copy(n=700_000):
    for G in SO3, SE3:
        X, *others = operands(G, n)
        ours, size = of_hatvee(X, *others), X.params.shape[-1]
        moved = {"exp": G.dof + size, "log": size + G.dof, "compose": 3 * size, "apply": size + 6}  # read and written
        for name, numbers in moved.items():
            seconds, copying = best(Call(ours[name]), Call(partial(copy, np.ones(n * numbers // 2))))
            yield Row(f"{G.__name__} {name}, {n:,}", seconds, f"copy, {8 * n * numbers / 1e6:.0f} MB moved", copying)


def rotation_formats(n):
    X = SO3.random(n, rng=0)
    R, q, angles, rng = X.as_scipy(), X.as_quat().copy(), X.as_euler("xyz"), np.random.default_rng(0)
    jax_from, jax_as = jitted(jaxlie.SO3.from_rpy_radians, *angles.T), jitted(jaxlie.SO3.as_rpy_radians, as_jaxlie(X))
    yield compare(f"SO3 from_quat, {n:,}", lambda: SO3.from_quat(q), {"SciPy": lambda: Rotation.from_quat(q)})
    yield compare(f"SO3 as_quat, {n:,}", X.as_quat, {"SciPy": R.as_quat})
    peers = {"SciPy": lambda: Rotation.from_euler("xyz", angles), "jaxlie": jax_from}
    yield compare(f"SO3 from_euler, {n:,}", lambda: SO3.from_euler("xyz", angles), peers)
    peers = {"SciPy": lambda: R.as_euler("xyz"), "jaxlie": Call(jax_as, np.column_stack)}
    yield compare(f"SO3 as_euler, {n:,}", lambda: X.as_euler("xyz"), peers)

    def spread(rotations):  # 1/3 in each entry for uniform rotations
        return np.mean(plain(rotations) ** 2, axis=0)

    peers = {"SciPy": lambda: Rotation.random(n, rng=rng)}
    yield compare(f"SO3 random, {n:,}", lambda: SO3.random(n, rng), peers, 7 / n**0.5, spread)


def every_point(poses=400, points=500):
    R, p = SO3.random((poses, 1), rng=0), np.random.default_rng(0).standard_normal((points, 3))
    peers = {
        "SciPy": partial(R.as_scipy().apply, p),
        "NumPy, given matrices": partial(np.matmul, p, R[:, 0].as_matrix().swapaxes(-1, -2)),
    }
    return compare(f"SO3 apply, {poses} on each of {points} points", partial(R.apply, p), peers)


def conversions(sizes=(3000, 200_000)):
    yield from against_peers(["inverse", "as_matrix", "from_matrix"], sizes)
    for n in sizes:
        yield from rotation_formats(n)
    yield every_point()


TABLES = [
    Table(batches, least=0.9, mean=6),
    Table(million, mean=4),
    Table(against_copy, least=1 / 1.5, against="Against"),
    Table(conversions, least=1),
]
