"""Filter steps, means, Gaussians and propagation, against GTSAM, SciPy and NumPy."""

from functools import partial

import gtsam
import numpy as np
from scipy.spatial.distance import mahalanobis
from scipy.stats import multivariate_normal

import hatvee as hv
from benchmarks.timing import Call, Table, compare
from hatvee import SE3, SO3

rng = np.random.default_rng(0)


def filter_step():
    """Only the first step's means are compared: after it they part a little, as the covariance is reset differently."""
    U, z, Q, R = SE3.exp([0.1, 0, 0, 0, 0.01, 0.02]), np.array([0.1, 0.2, 0.3]), 1e-4 * np.eye(6), 1e-2 * np.eye(3)
    move, position = hv.jit(lambda X, U: X @ U), hv.jit(lambda X: X.translation)
    estimate = hv.Gaussian(SE3.identity(), np.eye(6))

    def ours():
        nonlocal estimate
        estimate, _ = hv.update(hv.predict(estimate, move, U, noise=Q), position, z, covariance=R)

    # GTSAM at its quickest: the built-in prediction, and a Jacobian written into a kept buffer.
    step, H = gtsam.Pose3(U.as_matrix()), np.zeros((3, 6), order="F")
    ekf, Qf, Rf = gtsam.InvariantEKFPose3(gtsam.Pose3(), np.eye(6)), np.asfortranarray(Q), np.asfortranarray(R)

    def theirs():
        ekf.predict(step, Qf)
        ekf.updateWithVector(ekf.state().translation(H), H, z, Rf)

    peers = {"GTSAM InvariantEKF": Call(theirs, lambda _: ekf.state().matrix())}
    return compare("SE3 predict and update", Call(ours, lambda _: estimate.mean.as_matrix()), peers)


def propagation(C):
    a, b = (hv.Gaussian(SE3.random(rng=rng), C) for _ in range(2))
    Xa, Xb, Ca, Cb = gtsam.Pose3(a.mean.as_matrix()), gtsam.Pose3(b.mean.as_matrix()), a.as_gtsam(), b.as_gtsam()
    compose, Ja, Jb = hv.jit(lambda X, Y: X @ Y), np.zeros((6, 6), order="F"), np.zeros((6, 6), order="F")

    def theirs():
        Xa.compose(Xb, Ja, Jb)
        return Ja @ Ca @ Ja.T + Jb @ Cb @ Jb.T

    ours = Call(partial(hv.propagate, compose, a, b), hv.Gaussian.as_gtsam)
    return compare("propagate through SE3 compose", ours, {"GTSAM and NumPy": theirs})


def means():
    for n in 10, 1000, 100_000:
        X = SO3.random(rng=rng) + 0.1 * rng.standard_normal((n, 3))
        peers = {"SciPy, chordal mean": X.as_scipy().mean}
        if n <= 1000:
            peers["GTSAM"] = partial(gtsam.FindKarcherMeanRot3, [gtsam.Rot3(M) for M in X.as_matrix()])
        yield compare(f"mean of {n:,} rotations", partial(hv.mean, X), peers, 1e-3)
        w = np.linspace(1, 2, n)
        peers = {"SciPy, chordal mean": partial(X.as_scipy().mean, w)}
        yield compare(f"weighted mean of {n:,} rotations", partial(hv.mean, X, w), peers, 1e-3)
    X = SO3.random(10, rng) + 0.1 * rng.standard_normal((3000, 10, 3))
    peers = {"SciPy, chordal mean": partial(X.as_scipy().mean, axis=0)}
    yield compare("10 means of 3,000 rotations", partial(hv.mean, X), peers, 1e-3)


def gaussians(C):
    mean = np.zeros(6)
    ours, theirs = hv.Gaussian(mean, C), multivariate_normal(mean, C)
    peers = {"SciPy": partial(multivariate_normal, mean, C)}
    yield compare("making a Gaussian", partial(hv.Gaussian, mean, C), peers, answer=lambda g: g.cov)
    for n in 1000, 100_000:
        peers = {"NumPy": partial(rng.multivariate_normal, mean, C, n, method="cholesky")}
        yield compare(f"sample {n:,}", partial(ours.sample, n, rng=rng), peers, 10 / n**0.5, lambda x: np.cov(x.T))
    for name, x in {"one": ours.sample(rng=rng), "100,000": ours.sample(100_000, rng=rng)}.items():
        yield compare(f"log density of {name}", partial(ours.log_density, x), {"SciPy": partial(theirs.logpdf, x)})
    x = ours.sample(rng=rng)
    peers = {"SciPy, given the inverse": partial(mahalanobis, x, mean, np.linalg.inv(C))}
    yield compare("Mahalanobis distance of one", partial(ours.mahalanobis, x), peers)


def estimation():
    A = rng.standard_normal((6, 6))
    yield filter_step()
    yield propagation(A @ A.T)
    yield from means()
    yield from gaussians(A @ A.T)


TABLES = [Table(estimation)]
