"""SO(n) and SE(n) against SciPy, mpmath and GTSAM, at chosen hard angles."""

import math
import pickle
import tracemalloc

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag, expm, expm_frechet
from scipy.stats import kstest, special_ortho_group

import hatvee as hv
from hatvee import SE, SO
from hatvee.groups.son.exponential import FACTORS, SHORT_FACTORS

PI = np.pi
# The first angles of a rotation; the last one is repeated to fill the dimension.
HARD = [
    [0.0],
    [1e-9, 0.0],
    [0.7],
    [0.7, 0.7 + 1e-9],
    [PI / 2],
    [2.69, 2.692],
    [3.0, 3.0, 1e-8],
    [PI, 0.0],
    [PI, 1.0],
    [PI, PI, 0.5],
    [PI],
    *([PI - 10.0**-k, 0.3] for k in range(2, 17, 2)),
    *([PI - 10.0**-k, PI - 3 * 10.0**-k, PI] for k in range(1, 17)),
    *([PI - 10.0**-k] for k in range(1, 17, 3)),
]


def turned(n, angles, rng):
    """A skew matrix with these angles in random planes, and its exponential."""
    angles = [*angles, *[angles[-1]] * n][: n // 2]
    Q = special_ortho_group.rvs(n, random_state=rng)
    A = block_diag(*([[0, -a], [a, 0]] for a in angles), np.zeros((n % 2,) * 2))
    R = block_diag(*([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles), np.eye(n % 2))
    return Q @ A @ Q.T, Q @ R @ Q.T


def close(actual, expected, atol):
    assert_allclose(actual, expected, rtol=0, atol=atol)


def left_jacobian(G, tau):
    A = G.hat(tau)
    return G.vee(np.array([expm_frechet(A, E)[1] for E in G.generators()]) @ expm(-A)).T


def test_small_dimensions_are_the_fixed_groups():
    assert (SO(2), SO(3), SE(2), SE(3)) == (hv.SO2, hv.SO3, hv.SE2, hv.SE3)
    assert SO(np.int64(5)) is SO(5) is type(SE(5).identity().rotation)
    X = SE(5).random(2, rng=0)
    assert type(pickle.loads(pickle.dumps(X))) is SE(5)


@pytest.mark.parametrize("make", [SO, SE])
def test_bad_dimensions_are_refused(make):
    for n in 1, 4.0, "4":
        with pytest.raises(hv.InputError, match="whole number from 2"):
            make(n)
    with pytest.raises(hv.LimitError, match="2048"):
        make(10**6)


@pytest.mark.parametrize("n", range(2, 9))
def test_the_tangent_order_is_gtsams(n):
    gtsam = pytest.importorskip("gtsam")
    tau = np.arange(1.0, SO(n).dof + 1)
    assert_array_equal(SO(n).hat(tau), gtsam.SOn.Hat(tau))
    assert_array_equal(SO(n).vee(SO(n).hat(tau)), tau)


@pytest.mark.parametrize(("factors", "degree"), [(FACTORS, 20), (SHORT_FACTORS, 8)])
def test_the_factors_multiply_to_taylors_polynomial(factors, degree):
    product = np.ones(1)
    for row in factors:
        product = np.convolve(product, row)
    assert_allclose(product, [1 / math.factorial(k) for k in range(degree + 1)], rtol=2e-15)


@pytest.mark.parametrize("G", [SO(4), SO(5), SO(8), SE(4), SE(5)], ids=repr)
def test_exp_against_mpmath(G, rng):
    norms = np.array([0, 1e-200, 1e-8, 0.0499, 0.5, 1.39, 3, 30, 99, 1e3, 1e6])
    taus = rng.standard_normal((len(norms), G.dof))
    taus *= (norms / np.linalg.norm(taus, axis=1))[:, None]
    with mpmath.workdps(30):
        exact = [np.array(mpmath.expm(mpmath.matrix(A)).tolist(), float) for A in G.hat(taus)]
    for count in 9, 11:  # the largest norm in a batch may choose the method
        for tau, norm, batched, E in zip(taus, norms, G.exp(taus[:count]).as_matrix(), exact, strict=False):
            for ours in batched, G.exp(tau).as_matrix():  # rounding τ alone moves the angles by 1e-16 ‖τ‖
                close(ours / abs(E).max(), E / abs(E).max(), 2e-15 * max(norm, 1))


@pytest.mark.parametrize("n", [4, 7])
def test_exp_of_any_size_is_a_rotation(n, rng):
    for size in 1e3, 1e12, 1e100:
        R = SO(n).exp(size * rng.standard_normal(SO(n).dof)).as_matrix()
        close(R.T @ R, np.eye(n), 1e-14)


@pytest.mark.parametrize("n", [4, 5, 6, 7, 10, 31])
def test_log_at_hard_angles(n, rng):
    G = SO(n)
    A, R = map(np.array, zip(*(turned(n, angles, rng) for angles in HARD * 3), strict=True))
    X = G.from_matrix(R)
    for tau in X.log(), np.array([x.log() for x in X]):
        close(expm(G.hat(tau)), R, 2e-14)
        close(np.linalg.svdvals(G.hat(tau)), np.linalg.svdvals(A), 5e-14)  # the shortest of the logarithms
        close(G.hat(tau)[:7], A[:7], 1e-13)


@pytest.mark.parametrize("n", [4, 5, 6])
def test_log_of_signed_permutations(n, rng):
    P = np.eye(n)[rng.permuted(np.tile(np.arange(n), (300, 1)), axis=1)] * rng.choice([-1, 1], (300, 1, n))
    P = np.concatenate([P, np.eye(n) * rng.choice([-1, 1], (100, 1, n))])
    P = P[np.linalg.det(P) > 0]
    close(expm(SO(n).hat(SO(n).from_matrix(P).log())), P, 1e-14)


@pytest.mark.parametrize("G", [SO(4), SO(7), SE(5)], ids=repr)
def test_tiny_angles_keep_their_digits(G, rng):
    tau = rng.standard_normal((6, G.dof))
    scale = np.array([1e-300, 1e-100, 1e-17, 1e-9, 1e-5, 1e-2])[:, None]
    close(G.exp(tau * scale).log() / scale, tau, 5e-15)
    close((G.exp(tau * scale) @ G.exp(tau * scale)).log() / scale, 2 * tau, 1e-14)


@pytest.mark.parametrize("n", [4, 5])
def test_poses_at_hard_angles_and_far_away(n, rng):
    R = SO(n).from_matrix([turned(n, angles, rng)[1] for angles in HARD])
    X = SE(n).from_parts(rotation=R, translation=1e7 * rng.standard_normal((len(HARD), n)))
    back = SE(n).exp(X.log())
    close(back.rotation.as_matrix(), R.as_matrix(), 2e-14)
    close(back.translation / 1e7, X.translation / 1e7, 3e-14)


@pytest.mark.parametrize("G", [SO(4), SO(5), SO(8), SE(4)], ids=repr)
def test_jacobians_of_exp_and_log(G, rng):
    n = G.point_size
    hard = [[0.0], [1e-9], [0.7], [2.0, 2.0 + 1e-9], [PI, 0.0], [PI, 1.0], [PI - 1e-9, 1.0], [3.0]]
    taus = rng.standard_normal((len(hard) + 1, G.dof))
    taus[:, -SO(n).dof :] = SO(n).vee([turned(n, angles, rng)[0] for angles in [*hard, [30.0, 7.0]]])
    Jl, Jr = (np.array([left_jacobian(G, tau) for tau in sense * taus]) for sense in (1, -1))
    close(G.jl(taus), Jl, 1e-13)
    close(G.jr_inv(taus) @ Jr, np.broadcast_to(np.eye(G.dof), Jr.shape), 1e-10)
    close(hv.jacobian(G.exp)(taus), Jr, 1e-13)
    close(hv.jacobian(G.exp, output="left")(taus), Jl, 1e-13)
    X = G.exp(taus)
    for side, sense in ("left", 1), ("right", -1):
        expected = np.linalg.inv([left_jacobian(G, sense * tau) for tau in X.log()])
        close(hv.jacobian(G.log, inputs=side)(X), expected, 1e-10)


@pytest.mark.parametrize("G", [SO(5), SE(4)], ids=repr)
def test_second_derivatives(G, rng):
    Z, w = G.exp(0.3 * rng.standard_normal(G.dof)), rng.standard_normal(G.dof)
    for cost in lambda tau: w @ (G.exp(tau) - Z), lambda tau: w @ (G.exp(tau) @ G.exp(tau[::-1])).log():
        gradient, h = hv.jacobian(cost), 1e-5 * np.eye(G.dof)
        hessian = hv.jacobian(gradient)
        for tau in np.zeros(G.dof), 0.2 * w:
            close(hessian(tau), (gradient(tau + h) - gradient(tau - h)) / 2e-5, 1e-8)


@pytest.mark.parametrize("G", [SO(4), SO(5), SO(20), SE(5)], ids=repr)
def test_batches_and_types(G, rng):
    X, tau = G.random((3, 1), rng=rng), rng.standard_normal((2, G.dof)) / G.point_size
    close((X + tau) - X, np.broadcast_to(tau, (3, 2, G.dof)), 1e-14)
    single = X.astype(np.float32) + tau.astype(np.float32)
    assert single.dtype == single.log().dtype == G.exp(tau[0].astype(np.float32)).dtype == np.float32
    close(G.exp(single.log()).as_matrix(), (X + tau).as_matrix(), 3e-6)
    empty = G.random((0, 2), rng=rng)
    assert (empty + tau).log().shape == (0, 2, G.dof)


def test_a_batch_of_many_pieces(rng):
    X = SO(6).random((3, 700), rng=rng)
    close(SO(6).exp(X.log()).params, X.params, 2e-14)


@pytest.mark.parametrize("n", [4, 5])
def test_a_nan_is_refused_or_passed_on(n):
    tau = np.zeros((2, SO(n).dof))
    tau[1, 0] = np.nan
    with pytest.raises(hv.InputError, match="index 1: every number must be finite"):
        SO(n).exp(tau)
    with pytest.raises(hv.InputError, match="finite"):
        SO(n).exp(tau[1])
    back = hv.jit(lambda tau: SO(n).exp(tau).log())(tau)
    assert not back[0].any() and np.isnan(back[1]).any()


@pytest.mark.parametrize("n", [4, 5, 30])
def test_constructors_check_and_project(n, rng):
    G, R = SO(n), special_ortho_group.rvs(n, 3, random_state=rng)
    U, _, Vt = np.linalg.svd(R.round(3))
    close(G.from_matrix(R.round(3)).as_matrix(), U @ Vt, 1e-14)
    close(G.from_params(R.round(3).reshape(3, -1)).as_matrix(), U @ Vt, 1e-14)
    for factor, message in (-1, "reflection"), (1.1, "RᵀR = I"), (np.inf, "finite"):
        bad = R.copy()
        bad[2, 0] *= factor
        with pytest.raises(hv.InputError, match=f"index 2: .*{message}"):
            G.from_matrix(bad)


def test_a_large_matrix_with_small_errors_everywhere_is_no_rotation():
    with pytest.raises(hv.InputError, match="‖RᵀR - I‖"):
        SO(250).from_matrix(np.eye(250) - 0.999 / 250)


@pytest.mark.parametrize("n", [4, 7])
def test_random_is_uniform(n, rng):
    ours, theirs = SO(n).random(3000, rng=rng).as_matrix(), special_ortho_group.rvs(n, 3000, random_state=rng)
    close(np.linalg.det(ours), 1, 1e-14)
    for statistic in lambda R: R[:, 0, 0], lambda R: R[:, -1, -1], lambda R: np.trace(R @ R, axis1=1, axis2=2):
        assert kstest(statistic(ours), statistic(theirs)).pvalue > 1e-3


def test_the_operator_gives_the_digits_of_plus(rng):
    X, tau = SO(10).random(rng=rng), rng.standard_normal(45)
    assert_array_equal((X + tau).params, X.plus(tau).params)


def test_long_products_stay_on_the_group(rng):
    X = SO(5).random(rng=rng).astype(np.float32)
    for _ in range(200):  # a product of 2²⁰⁰ factors
        X = X @ X
    close(X.as_matrix().T @ X.as_matrix(), np.eye(5), 5e-7)


@pytest.mark.parametrize("G", [SO(100), SE(100)], ids=repr)
def test_large_groups_need_no_matrix_of_side_dof(G, rng):
    a, b = 0.05 * rng.standard_normal((2, G.dof))
    tracemalloc.start()
    X, Y = G.exp(a), G.random(rng=rng)
    results = X.log(), (Y + a) - Y, Y.plus(a, "left").minus(Y, "left"), G.vee(G.hat(a)), (X @ Y @ Y.inverse()).log()
    bracket = G.bracket(a, b)
    cost = hv.jit(lambda X: np.sum((X + b).log() ** 2))
    slope = hv.jacobian(cost)(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * G.dof**2 / 5
    close(results, [a] * 5, 1e-13)
    close(G.hat(bracket), G.hat(a) @ G.hat(b) - G.hat(b) @ G.hat(a), 1e-15)
    assert_allclose(slope @ a, (cost(X + 1e-5 * a) - cost(X + -1e-5 * a)) / 2e-5, rtol=1e-7)


@pytest.mark.parametrize("G", [SO(300), SE(300)], ids=repr)
def test_matrices_past_the_limit_are_refused(G):
    X, tau = G.identity(), np.zeros(G.dof)
    for request in X.adjoint, G.generators, lambda: G.jr(tau), lambda: G.jl_inv(tau), lambda: G.ad(tau):
        with pytest.raises(hv.LimitError, match="limit"):
            request()
    with pytest.raises(hv.LimitError):
        hv.jacobian(G.log)(X)
    with pytest.raises(hv.LimitError):
        G.random(10**8)


# Batches of small matrices have compiled forms, and long Jacobians a compiled loop over their rows.


@pytest.mark.parametrize("n", [5, 6, 8])
def test_the_jacobian_of_log_on_a_batch_at_hard_angles(n, rng):
    G = SO(n)
    angles = [*HARD[:7], [1e-200], [1.0, 1e-120], [2.5, 2.5, 2.5 - 1e-8], [2.0, 1.0, 1.0, 1e-8], [PI, 1.0], [2.6, 0.0]]
    A = np.array([turned(n, each, rng)[0] for each in angles * 2])
    A[0, 1, 0], A[0, 0, 1] = 0.4, -0.4  # one plane of the axes, so that most entries are exactly 0
    X = G.from_matrix(expm(A))
    expected = np.linalg.inv([left_jacobian(G, -tau) for tau in X.log()])
    close(hv.jacobian(G.log)(X), expected, 1e-10)


def edge(a, b, z):
    error = a.between(b) - z
    return np.where(error[0] > 0, 1.0, 2.0) * error


@pytest.mark.parametrize("G", [SE(5), SO(6)], ids=repr)
def test_the_jacobians_of_an_edge(G, rng):
    n = G.point_size
    errors = rng.standard_normal((20, G.dof))
    angles = [[0.0], [1e-9], [0.7], [2.0, 2.0 + 1e-9], [PI - 1e-6, 0.0], [3.0], *rng.uniform(0, 3, (14, 3))]
    errors[:, -SO(n).dof :] = SO(n).vee([turned(n, each, rng)[0] for each in angles])
    a, z = G.random((2, 20), rng)
    b = (a @ z) + errors
    weights = np.where(errors[:, 0] > 0, 1.0, 2.0)[:, None, None]
    errors, weights = errors[2:], weights[2:]  # without an angle, the sign of the first error may be rounding
    in_b = weights * np.linalg.inv([left_jacobian(G, -error) for error in errors])
    in_a = -in_b @ b.between(a).adjoint()[2:]
    both = hv.value_and_jacobian(edge, wrt=(0, 1))
    value, jacobians = both(a, b, z)
    close(value[2:], weights[:, 0] * errors, 1e-12)
    close(np.array(jacobians)[:, 2:], [in_a, in_b], 1e-10)
    close(both(a[5], b[5], z[5])[1], [in_a[3], in_b[3]], 1e-10)
    assert both(a[:0], b[:0], z[:0])[1][0].shape == (0, G.dof, G.dof)


def test_a_pose_graph_in_five_dimensions(rng):
    G = SE(5)
    truth = G.random(30, rng)
    i = np.arange(60) % 30
    j = (i + rng.integers(1, 5, 60)) % 30
    problem = hv.Problem()
    poses = problem.variable(truth + 0.2 * rng.standard_normal((30, G.dof)))
    problem.add(lambda a, b, z: a.between(b) - z, poses[i], poses[j], truth[i].between(truth[j]), sigma=0.1)
    problem.fix(poses[0])
    found = problem.solve()[poses]
    assert found[0].between(found).approx_equal(truth[0].between(truth)).all()
