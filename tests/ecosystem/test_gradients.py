"""Gradients through a solve. The oracle is central differences of solves on NumPy arrays, which involve no adjoint."""

import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import hatvee as hv
from hatvee import SE2, SE3, SO3
from hatvee.runtime import namespace
from hatvee.runtime.libraries import alike, to_numpy

jax.config.update("jax_enable_x64", True)

STEP = 1e-3  # a solve has only half the digits of its cost
FIRST, SECOND = np.array([[0, 1], [1, 2], [2, 3], [3, 0], [0, 2], [1, 3]]).T


def by_pytorch(function, arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    return [to_numpy(gradient) for gradient in torch.autograd.grad(function(*tensors), tensors)]


def by_jax(function, arrays):
    return jax.grad(function, argnums=tuple(range(len(arrays))))(*map(jnp.asarray, arrays))


both = pytest.mark.parametrize("gradient", [by_pytorch, by_jax], ids=["torch", "jax"])


def solved(problem, *arrays, **options):
    """Differences need every digit. Tensors are solved as users would solve them."""
    if namespace(*arrays) is np:
        options = {"tolerance": 0.0, "max_iterations": 1000} | options
    return problem.solve(**options)


def mixed(*results):
    """A loss that depends on every number."""
    total = 0.0
    for result in results:
        numbers = result.as_matrix() if isinstance(result, hv.Manifold) else result
        numbers, weights = alike([numbers, np.random.default_rng(1).normal(size=tuple(numbers.shape))])
        total = total + (weights * numbers).sum()
    return total


def check(gradient, function, *arrays):
    """The gradient in each array, along two random directions."""
    arrays = [np.asarray(array, float) for array in arrays]
    rng = np.random.default_rng(2)
    for k, found in enumerate(gradient(function, arrays)):
        assert found.shape == arrays[k].shape
        for _ in range(2):
            direction = rng.normal(size=found.shape)
            direction /= np.linalg.norm(direction)
            ahead, behind = (function(*arrays[:k], arrays[k] + h * direction, *arrays[k + 1 :]) for h in (STEP, -STEP))
            expected = (ahead - behind) / (2 * STEP)
            assert abs(expected) > 1e-6
            assert abs(np.sum(found * direction) - expected) < 1e-4 * np.linalg.norm(found), k


def between(a, b, z):
    return a.between(b) - z


def distance(x, beacon, measured: hv.Scalar):
    return np.linalg.norm(x - beacon) - measured


class Graph:
    """Four poses whose measurements disagree by about half a radian."""

    def __init__(self, G, batch=()):
        rng = np.random.default_rng(0)
        self.G = G
        self.start = rng.normal(0, 0.7, (*batch, 4, G.dof))
        truth = G.exp(self.start)
        self.measured = (truth[..., FIRST].between(truth[..., SECOND]) + rng.normal(0, 0.35, (*batch, 6, G.dof))).log()
        self.sigma = rng.uniform(0.5, 1.5, self.measured.shape)

    def problem(self, measured, start=None, fixed=True, **options):
        problem = hv.Problem()
        poses = problem.variable(self.G.exp(self.start if start is None else start), name="poses")
        term = problem.add(between, poses[..., FIRST], poses[..., SECOND], self.G.exp(measured), **options)
        if fixed:
            problem.fix(poses[..., 0])
        return problem, poses, term


def ranging(count=()):
    """A point, five beacons, and ranges that are far from consistent."""
    rng = np.random.default_rng(0)
    beacons = rng.normal(0, 3, (*count, 5, 2))
    return beacons, np.linalg.norm(beacons - [0.5, 0.3], axis=-1) + rng.normal(0, 0.6, (*count, 5))


# What has a gradient


@pytest.mark.parametrize(("gradient", "G"), [(by_pytorch, SE3), (by_jax, SE2)], ids=["torch", "jax"])
def test_data_noise_and_fixed_values(gradient, G):
    graph = Graph(G)

    def loss(measured, sigma, start):
        problem, poses, _ = graph.problem(measured, start, sigma=sigma)
        return mixed(solved(problem, sigma)[poses])

    check(gradient, loss, graph.measured, graph.sigma, graph.start)


def test_gauss_newton_would_not_pass():
    """The residuals of these tests are large enough to tell the exact Hessian from JᵀJ."""
    graph = Graph(SE2)
    problem, poses, term = graph.problem(graph.measured)
    linearization = problem.linearize(problem.solve())
    v = np.eye(linearization.size)[0]
    rows = linearization.rows(term)
    approximate = 2 * rows.r * rows.times(linearization.solve(v)[:, None])[..., 0]

    def loss(sigma):
        problem, poses, _ = graph.problem(graph.measured, sigma=sigma)
        pose = problem.solve()[poses[1]]
        return (pose - SE2.from_params(pose.params.detach()))[0]

    (exact,) = by_pytorch(loss, [np.ones((6, 3))])
    assert 0.01 < np.linalg.norm(approximate - exact) / np.linalg.norm(exact) < 0.5


@pytest.mark.parametrize("noise", ["covariance", "information"])
def test_matrices_of_noise(noise, rng):
    graph = Graph(SE2)

    def loss(A):
        problem, poses, _ = graph.problem(graph.measured, **{noise: A @ A.swapaxes(-1, -2)})
        return mixed(solved(problem, A)[poses])

    check(by_pytorch, loss, np.eye(3) + rng.normal(0, 0.15, (6, 3, 3)))
    check(by_pytorch, loss, np.eye(3) + rng.normal(0, 0.15, (3, 3)))


@pytest.mark.parametrize(
    "rho", [hv.Huber(0.4), hv.Cauchy(0.7), hv.GemanMcClure(1.5), hv.Graduated(0.8), lambda r: np.sqrt(1 + r * r)]
)
def test_losses(rho):
    graph = Graph(SE2)
    measured = graph.measured + np.outer(np.arange(6) == 4, [1.5, 0, 0])

    def loss(measured, sigma):
        problem, poses, _ = graph.problem(measured, sigma=sigma, loss=rho)
        return mixed(solved(problem, sigma)[poses])

    check(by_pytorch, loss, measured, graph.sigma)


def test_a_residual_of_exactly_zero_under_a_loss():
    def loss(z):
        problem = hv.Problem()
        x = problem.variable(np.ones(2))
        problem.add(np.subtract, x, z, loss=hv.Cauchy(1.0))
        return problem.solve()[x].sum()

    assert_allclose(by_pytorch(loss, [np.ones(2)])[0], 1.0)


@both
def test_shared_captured_and_mixed_data(gradient):
    """One table holds terms with tensors and without, and one that has been removed."""
    beacons, ranges = ranging()

    def loss(offset, beacon, measured, scale):
        problem = hv.Problem()
        x = problem.variable([0.5, 0.3])
        problem.add(distance, x, beacons[:3], ranges[:3])
        problem.remove(problem.add(distance, x, beacon, 100.0))
        problem.add(distance, x, beacon, ranges[2:], sigma=scale)
        problem.add(distance, x, beacons[3:], measured)
        problem.add(lambda x: np.sin(x - offset) * offset[0], x)
        return mixed(solved(problem, scale)[x])

    check(gradient, loss, [0.7, -0.2], beacons[0] + 1, ranges[3:], 2.0)


def test_a_jit_function_sees_each_new_captured_tensor():
    held = []
    error = hv.jit(lambda x: x - held[-1])
    for value in 1.0, 2.0:
        held.append(torch.tensor(value, requires_grad=True))
        problem = hv.Problem()
        x = problem.variable(0.0)
        problem.add(error, x)
        result = problem.solve()[x]
        result.backward()
        assert (result.item(), held[-1].grad.item()) == pytest.approx((value, 1.0))


def test_a_discarded_branch_that_is_not_finite():
    def error(x, z):
        return np.where(x > 0, np.sqrt(x), x * x * x) - z

    def loss(z):
        problem = hv.Problem()
        x = problem.variable([-1.0, 1.0])
        problem.add(error, x, z)
        return mixed(solved(problem, z)[x])

    check(by_pytorch, loss, [[-2.0, 1.0], [-0.5, 2.0], [-1.0, 0.3]])


@pytest.mark.parametrize("M", [hv.Sphere(3), hv.Product(turn=SO3, bias=hv.Rn(2))], ids=repr)
def test_other_manifolds(M, rng):
    start = M.random(rng=rng)

    def loss(offsets, sigma):
        problem = hv.Problem()
        x = problem.variable(start)
        problem.add(lambda x, z: x - z, x, start + offsets, sigma=sigma)
        return mixed(solved(problem, sigma)[x] - start)

    check(by_pytorch, loss, rng.normal(0, 0.4, (3, M.dof)), rng.uniform(0.5, 1.5, (3, M.dof)))


def test_a_prior():
    graph = Graph(SE2)

    def loss(mean, root):
        problem, poses, _ = graph.problem(graph.measured)
        problem.prior(poses[2], hv.Gaussian(SE2.exp(mean), root @ root.T))
        return mixed(solved(problem, mean).gaussian(poses).mean)

    check(by_pytorch, loss, graph.start[2] + 0.3, np.eye(3) + 0.1)


def test_all_that_follows_from_the_rows():
    graph = Graph(SE2, batch=(2,))
    readers = [
        lambda solution, poses, term: solution.cost,
        lambda solution, poses, term: mixed(solution.outcome(poses).cost),
        lambda solution, poses, term: mixed(solution.residuals(term), solution.residuals(term, whitened=True)),
        lambda solution, poses, term: mixed(solution.weights(term)),
        lambda solution, poses, term: mixed(*solution.linearized(term)),
    ]
    for read in readers:

        def loss(measured, sigma, read=read):
            problem, poses, term = graph.problem(measured, sigma=sigma, loss=hv.Cauchy(1.0))
            return read(solved(problem, sigma), poses, term)

        check(by_pytorch, loss, graph.measured, graph.sigma)


def test_the_cost_without_a_solve():
    graph = Graph(SE2)

    def loss(measured, start, other):
        problem, poses, _ = graph.problem(measured, start, loss=hv.Huber(0.3))
        return problem.cost() + problem.cost({poses[1:3]: SE2.exp(other)})

    check(by_pytorch, loss, graph.measured, graph.start, graph.start[:2])


def test_a_result_that_was_first_read_for_a_log_keeps_its_gradient():
    z = torch.tensor([[1.0], [3.0]], requires_grad=True)
    problem = hv.Problem()
    term = problem.add(np.subtract, problem.variable([0.0]), z)
    solution = problem.solve()
    with torch.no_grad():
        assert solution.cost.item() == pytest.approx(2.0)
        solution.residuals(term).zero_()
    (solution.cost + solution.residuals(term).square().sum()).backward()
    assert_allclose(z.grad, [[-4.0], [4.0]], rtol=1e-6)


# Fixed coordinates, bounds and constraints


def test_fixed_coordinates():
    """The free axes of each pose span a subgroup: all translations, or the turns about its own origin."""
    graph = Graph(SE2)

    def loss(measured, start, point):
        problem, poses, _ = graph.problem(measured, start)
        problem.fix(poses[1], coordinates=[2])
        problem.fix(poses[2], coordinates=[0, 1])
        x = problem.variable(point)
        problem.fix(x, coordinates=[0])
        problem.add(lambda X, x: X.apply(x) * x, poses[3], x)
        solution = solved(problem, start)
        return mixed(solution[poses], solution[x])

    check(by_pytorch, loss, graph.measured, graph.start, [0.5, 0.3])


def test_fixed_coordinates_that_the_path_can_change():
    graph = Graph(SE2)
    problem, poses, _ = graph.problem(torch.tensor(graph.measured, requires_grad=True))
    problem.fix(poses[1], coordinates=[0])
    with pytest.raises(hv.GradientError, match=r"coordinates \[0\] of a variable on SE2 are fixed"):
        mixed(problem.solve()[poses]).backward()


def test_fixed_values_given_as_initial():
    graph = Graph(SE2)

    def loss(start, replacement):
        problem, poses, _ = graph.problem(graph.measured, start)
        problem.fix(poses[1:3])
        first = solved(problem, start, initial={poses[0]: SE2.identity(), poses[1]: SE2.exp(replacement)})
        problem.add(lambda X: X.translation, poses[3])
        return mixed(solved(problem, start, initial=first)[poses])

    check(by_pytorch, loss, graph.start, graph.start[1] + 0.2)


@both
def test_active_bounds(gradient):
    beacons, ranges = ranging((4,))

    def loss(beacons, ranges):
        problem = hv.Problem()
        x = problem.variable(np.zeros((4, 2)), lower=[[2, -9], [-9, -9], [2, 2], [-9, 1.5]])
        problem.add(distance, x[:, None], beacons, ranges)
        solution = solved(problem, ranges)
        assert (to_numpy(solution.multipliers(x)) > 0).sum() >= 3
        return mixed(solution[x])

    check(gradient, loss, beacons, ranges)


def test_a_fixed_start_that_its_bounds_clip():
    def loss(start):
        problem = hv.Problem()
        x = problem.variable(start, upper=1.0)
        problem.fix(x)
        return problem.solve()[x].sum()

    assert by_pytorch(loss, [np.array([0.5, 2.0])])[0].tolist() == [1.0, 0.0]


def test_active_constraints():
    graph = Graph(SE2, batch=(2,))

    def loss(measured, start, centre):
        problem, poses, _ = graph.problem(measured, start, sigma=graph.sigma)
        rim = problem.constrain(lambda X, c: np.sum((X.translation - c) ** 2), poses[:, 1], centre, equal=1.5)
        wall = problem.constrain(lambda a, b: a.between(b).translation[0], poses[:, :1], poses[:, 2:], lower=0.2)
        solution = solved(problem, start)
        assert 0 < np.count_nonzero(to_numpy(solution.multipliers(wall))) < 4
        return mixed(solution[poses], solution.residuals(wall), solution.residuals(rim)) + solution.cost

    check(by_pytorch, loss, graph.measured, graph.start, [[0.3, -0.2]])


@both
def test_a_loss_a_constraint_a_bound_and_a_free_gauge_at_once(gradient, rng):
    """Points that are placed by their differences. They are free to shift along x, and a bound holds them in y."""
    measured = rng.normal(size=(6, 2))

    def loss(measured, root, length):
        problem = hv.Problem()
        x = problem.variable([[0.0, 1], [1, 1], [2, 2], [3, 1]], lower=[-np.inf, 0.0])
        difference = (lambda a, b, z: np.sinh(b - a) - z, x[FIRST], x[SECOND], measured)
        problem.add(*difference, information=root @ root.T, loss=hv.Huber(1.0))
        problem.add(lambda x: x[1] + 1, x[0])
        problem.constrain(lambda a, b, length: (b - a) @ (b - a) - length, x[0], x[2], length, equal=0.0)
        solution = solved(problem, root)
        assert to_numpy(solution.multipliers(x)).any()
        return mixed(solution[x[1:]] - solution[x[0]]) + solution.cost

    check(gradient, loss, measured, np.eye(2) + 0.2, 2.0)


def test_constraints_that_leave_nothing_free_or_repeat_each_other():
    def loss(corner, z):
        problem = hv.Problem()
        x = problem.variable(np.zeros(2))
        problem.add(np.subtract, x, z)
        for _ in range(2):
            problem.constrain(lambda x, c: np.sinh(x) - c, x, corner, lower=0.0)
        return problem.solve()[x].sum()

    of_corner, of_z = by_pytorch(loss, [np.array([1.0, 2.0]), np.array([-1.0, -3.0])])
    assert_allclose(of_corner, 1 / np.sqrt([2.0, 5.0]), rtol=1e-6)
    assert_allclose(of_z, 0.0, atol=1e-9)


def test_a_long_chain_of_active_constraints(rng):
    """With no second differences, the solution is the fit of a line. Its Jacobian is the projection on lines."""
    n = 1000

    def loss(y):
        problem = hv.Problem()
        x = problem.variable(np.zeros((n, 1)))
        problem.add(np.subtract, x, y)
        problem.constrain(lambda a, b, c: a - 2 * b + c, x[:-2], x[1:-1], x[2:], equal=0)
        return problem.solve()[x][100, 0]

    (gradient,) = by_pytorch(loss, [rng.normal(size=(n, 1))])
    lines = np.linalg.qr(np.vander(np.linspace(-1, 1, n), 2))[0]
    assert_allclose(gradient[:, 0], lines @ lines[100], atol=1e-8)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(hv.GradientError, match="depend on each other"):
        patch.setattr("hatvee.solver.kkt.MOST_ITERATIONS", 1)
        by_pytorch(loss, [rng.normal(size=(n, 1))])


@both
def test_a_grid_that_needs_a_gradient_is_refused(gradient):
    with pytest.raises(hv.InputError, match="lookup got a grid that needs a gradient"):
        gradient(lambda grid: hv.lookup(grid, [1.2]), [np.arange(4.0)])


def test_directions_that_only_curvature_holds():
    """J loses rank for an arm that is stretched towards a far target, and at the top of a circle."""

    def reach(q, target):
        angles = np.cumsum(q)
        return np.stack([np.cos(angles).sum(), np.sin(angles).sum()]) - target

    for start in [0.3, 0.5], [np.arctan2(2.0, 3.0), 0.0]:

        def angles(target, start=start):
            problem = hv.Problem()
            q = problem.variable(start)
            problem.add(reach, q, target)
            return problem.solve()[q] @ torch.tensor([1.0, 2.0], dtype=torch.float64)

        assert_allclose(by_pytorch(angles, [np.array([3.0, 2.0])])[0], np.array([-2, 3]) / 13, rtol=1e-4)

    def sideways(up):
        problem = hv.Problem()
        x = problem.variable([0.0, 1.0])
        problem.add(lambda x, up: x @ up - 10, x, up)
        problem.constrain(lambda x: x @ x, x, equal=1.0)
        return problem.solve()[x][0]

    assert_allclose(by_pytorch(sideways, [np.array([0.0, 2.0])])[0], [0.5, 0.0], atol=1e-6)


# Free directions and parts


@pytest.mark.parametrize("batch", [(), (20,)])
def test_a_free_gauge(batch):
    graph = Graph(SE2, batch)

    def loss(measured, sigma):
        problem, poses, term = graph.problem(measured, fixed=False, sigma=sigma)
        solution = solved(problem, sigma)
        relative = solution[poses[..., :1]].between(solution[poses[..., 1:]])
        return mixed(relative, solution.residuals(term)) + solution.cost

    check(by_pytorch, loss, graph.measured, graph.sigma)


def test_a_loss_that_depends_on_the_gauge():
    graph = Graph(SE2)

    def loss(measured):
        problem, poses, _ = graph.problem(measured, fixed=False)
        return mixed(problem.solve()[poses])

    def unseen(z):
        problem = hv.Problem()
        x = problem.variable(np.zeros((2, 2)), name="x")
        problem.add(np.subtract, x[0], z)
        return problem.solve()[x].sum()

    with pytest.raises(hv.GradientError, match=r"changes along a free direction, which moves poses\[\d\]"):
        by_pytorch(loss, [graph.measured])
    with pytest.raises(hv.GradientError, match=r"which moves x\[1\]"):
        by_pytorch(unseen, [np.ones(2)])


@pytest.mark.parametrize("tolerance", [1e-4, 1e-6, 0.0])
def test_a_gauge_is_told_from_the_error_of_any_tolerance(tolerance, rng):
    """Points that are placed by their distances are free to shift and to turn."""
    start = rng.normal(size=(20, 4, 2))
    lengths = np.linalg.norm(start[:, FIRST] - start[:, SECOND], axis=-1) * rng.uniform(0.9, 1.1, (20, 6))

    def points(lengths, tolerance=tolerance):
        problem = hv.Problem()
        x = problem.variable(start)
        problem.add(distance, x[:, FIRST], x[:, SECOND], lengths)
        return problem.solve(tolerance=tolerance)[x]

    def invariant(lengths, **options):
        x = points(lengths, **options)
        return (x[:, 0] - x[:, 1:].mean(1)).square().sum()

    (found,) = by_pytorch(invariant, [lengths])
    (expected,) = by_pytorch(lambda lengths: invariant(lengths, tolerance=1e-14), [lengths])
    assert_allclose(found, expected, atol=(np.sqrt(tolerance) + 1e-6) * abs(expected).max())
    for part in range(0, 20, 4):
        with pytest.raises(hv.GradientError, match="changes along a free direction"):
            by_pytorch(lambda lengths, k=part: mixed(points(lengths)[k].diff(dim=0)), [lengths])


def test_each_part_has_the_gradient_that_it_would_have_alone():
    graph = Graph(SE2, batch=(30,))
    importance = torch.logspace(-12, 12, 30, dtype=torch.float64)

    def loss(measured, part=slice(None)):
        problem, poses, _ = graph.problem(measured, graph.start[part], sigma=graph.sigma[part])
        return (importance[part] * problem.solve(tolerance=1e-14)[poses].translation.sum((-1, -2))).sum()

    (together,) = by_pytorch(loss, [graph.measured])
    for k in 0, 13, 29:
        (alone,) = by_pytorch(lambda measured, k=k: loss(measured, k), [graph.measured[k]])
        assert_allclose(together[k], alone, atol=1e-5 * abs(alone).max())


@both
def test_a_part_that_has_not_converged(gradient):
    def loss(squares, mask=False, read=lambda solution, x: solution[x]):
        problem = hv.Problem()
        x = problem.variable([2.0, 1e9, 3.0], scalar=True, name="x")
        problem.add(lambda x, square: x * x - square, x, squares)
        solution = problem.solve(max_iterations=8)
        converged = solution.outcome(x).converged
        assert converged.tolist() == [True, False, True]
        return read(solution, x)[converged if mask else ...].sum()

    squares = [np.array([[4.0], [1.0], [16.0]])]
    with pytest.raises(hv.GradientError, match=r"x\[1\] has no gradient, since its solve has not converged"):
        gradient(loss, squares)
    with pytest.raises(hv.GradientError, match=r"x\[1\] has no gradient"):
        gradient(lambda squares: loss(squares, read=lambda solution, x: solution.cost), squares)
    assert_allclose(gradient(lambda squares: loss(squares, mask=True), squares)[0], [[1 / 4], [0], [1 / 8]])


def test_a_callback_gets_tensors_without_a_gradient():
    graph = Graph(SE2)
    problem, poses, _ = graph.problem(torch.tensor(graph.measured, requires_grad=True))
    seen = []
    problem.solve(callback=seen.append)
    with pytest.raises(hv.GradientError, match="has not converged"):
        mixed(seen[0][poses]).backward()


# What has no gradient says so


def fitted(z):
    problem = hv.Problem()
    x = problem.variable(np.zeros(2), upper=100.0)
    term = problem.add(lambda x, z: np.sinh(x) - z, x, z)
    return problem, x, term


WITHOUT_GRADIENT = {
    "covariance": lambda solution, x: solution.covariance(x),
    "joint": lambda solution, x: solution.joint(x, x),
    "gaussian": lambda solution, x: solution.gaussian(x).cov,
    "history": lambda solution, x: solution.history,
    "multipliers": lambda solution, x: solution.multipliers(x),
    "violation": lambda solution, x: solution.violation,
}


@both
@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_results_without_a_gradient(gradient, name):
    def loss(z, use=lambda result: result):
        problem, x, _ = fitted(z)
        solution = problem.solve()
        return solution[x].sum() + use(WITHOUT_GRADIENT[name](solution, x)).sum()

    def as_constant(result):
        return result.detach() if isinstance(result, torch.Tensor) else jax.lax.stop_gradient(result)

    with pytest.raises(hv.GradientError, match="whose gradient hatvee does not compute"):
        gradient(loss, [np.ones(2)])
    assert_allclose(gradient(lambda z: loss(z, as_constant), [np.ones(2)])[0], np.sqrt(0.5))


def test_no_result_of_a_solution_is_forgotten():
    with_gradient = {"cost", "outcome", "residuals", "weights", "linearized"}
    no_numbers = {"converged", "reason", "iterations", "determined"}
    plain = fitted(np.ones(2))[0].solve()
    assert {name for name in dir(plain) if name[0] != "_"} == with_gradient | no_numbers | set(WITHOUT_GRADIENT)


def test_second_derivatives_are_refused():
    def root(z):
        problem, x, _ = fitted(z)
        return problem.solve()[x].sum()

    z = torch.ones(2, requires_grad=True)
    (first,) = torch.autograd.grad(root(z), z, create_graph=True)
    with pytest.raises(hv.GradientError, match="second derivative"):
        (first.sum() + z.sum()).backward()
    with pytest.raises(hv.GradientError, match="second derivative"):
        jax.grad(lambda z: jax.grad(root)(z).sum())(jnp.ones(2))


def test_transformations():
    def root(z):
        problem, x, _ = fitted(z)
        return problem.solve()[x]

    assert_allclose(jax.jacrev(root)(jnp.ones(2)), np.sqrt(0.5) * np.eye(2), atol=1e-9)
    assert_allclose(jax.grad(lambda z: jax.jit(jnp.sum)(root(jax.jit(jnp.exp)(z))))(jnp.zeros(2)), np.sqrt(0.5))
    for transformed in jax.jit(root), jax.vmap(root):
        with pytest.raises(hv.InputError, match="as under jax.jit, vmap or scan"):
            transformed(jnp.ones((3, 2)))
    with pytest.raises(hv.InputError, match="as under torch.func"):
        torch.func.jacrev(root)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(hv.InputError, match="in forward mode"):
        root(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_a_primitive_has_no_second_derivative():
    cube = hv.primitive(lambda x: x**3, lambda x: 3 * x**2)
    problem = hv.Problem()
    x = problem.variable(1.0)
    problem.add(lambda x, z: cube(x) - z, x, torch.tensor(8.0, requires_grad=True), name="cubic")
    with pytest.raises(hv.GradientError, match="needs second derivatives of the term 'cubic'"):
        problem.solve()[x].backward()


def test_bad_input():
    problem, x, _ = fitted(torch.ones(2, requires_grad=True))
    learned = torch.tensor([[1.0, 1.0], [1.0, 1.0]], requires_grad=True)
    refusals = {
        r"sigma .* is \[1., 0.\]; it must be positive": lambda: problem.add(np.sin, x, sigma=torch.tensor([1.0, 0])),
        r"sigma .* has shape \(3,\)": lambda: problem.add(np.sin, x, sigma=torch.ones(3)),
        "it must be positive definite": lambda: problem.add(np.sin, x, covariance=learned),
        "has a gradient, so it must be positive definite": lambda: problem.add(np.sin, x, information=learned),
        "starts at .*nan.*; it must be finite": lambda: problem.variable(torch.tensor([0, np.nan])),
        "it needs real numbers": lambda: problem.add(np.subtract, x, torch.ones(2, dtype=torch.complex64)),
        "linearize gives NumPy arrays": problem.linearize,
        "only hv.Problem passes on": lambda: hv.PoseGraph(SE2).add_poses([0], SE2.exp(learned[:1, [0, 0, 1]])),
    }
    for message, call in refusals.items():
        with pytest.raises(hv.InputError, match=message):
            call()
    with pytest.raises(hv.TraceError, match="a loss takes plain numbers"):
        problem.add(np.sin, x, loss=lambda r: r * r * learned[0, 0])
    problem.add(np.sin, x, information=learned.detach())
    assert problem.solve().converged
    problem.add(np.subtract, x, jnp.ones(2))
    with pytest.raises(hv.InputError, match="mix PyTorch tensors and JAX arrays"):
        problem.solve()


# Tensors as values


@pytest.mark.parametrize(
    ("given", "expected"),
    [(torch.bfloat16, torch.float32), (torch.float32,) * 2, (torch.float64,) * 2, (torch.int64, torch.float64)],
)
def test_the_type_of_the_results(given, expected):
    z = torch.tensor([1, 2], dtype=given, requires_grad=given.is_floating_point)
    problem, x, term = fitted(z)
    solution = problem.solve()
    assert {r.dtype for r in (solution[x], solution.cost, solution.weights(term), solution.covariance(x))} == {expected}
    assert_allclose(to_numpy(solution[x]), np.arcsinh([1, 2]), rtol=1e-6)
    if z.requires_grad:
        solution[x].sum().backward()
        assert_allclose(z.grad.double(), 1 / np.sqrt([2, 5]), rtol=4 * max(torch.finfo(given).eps, 1e-9))


def test_a_free_gauge_in_single_precision():
    graph = Graph(SE3)

    def loss(measured):
        problem, poses, _ = graph.problem(measured, fixed=False)
        X = problem.solve()[poses]
        return mixed(X[0].between(X[1:]))

    (single,), (double,) = (by_pytorch(loss, [graph.measured.astype(dtype)]) for dtype in (np.float32, float))
    assert_allclose(single, double, atol=1e-4 * abs(double).max())


def test_numpy_data_keeps_its_digits_beside_float32():
    problem = hv.Problem()
    x = problem.variable(np.zeros(1))
    term = problem.add(np.subtract, x, [[1e8], [1e8 + 1]], sigma=torch.tensor(1.0))
    assert problem.solve().residuals(term).tolist() == [[0.5], [-0.5]]


def test_add_copies_a_tensor():
    z = torch.zeros(2)
    problem, x, _ = fitted(z)
    z += 1
    assert problem.solve()[x].tolist() == [0, 0]


def test_copies_and_pickles():
    z = torch.ones(2, requires_grad=True)
    problem, x, term = fitted(z)
    solution = copy.deepcopy(copy.deepcopy(problem).solve())
    solution[x].sum().backward()
    assert_allclose(z.grad, np.sqrt(0.5), rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(solution))[x], np.arcsinh([1.0, 1.0]), strict=True)
    problem.remove(term)
    assert type(problem.solve()[x]) is np.ndarray


def test_a_solution_is_freed_without_the_collector():
    problem, x, term = fitted(torch.ones(2, requires_grad=True))
    solution = problem.solve()
    (solution[x].sum() + solution.cost + solution.residuals(term).sum()).backward()
    alive = weakref.ref(solution)
    gc.disable()
    try:
        del solution
        assert alive() is None
    finally:
        gc.enable()
