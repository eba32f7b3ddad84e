"""Laws 1 to 23 of the guide. Each yields equations: their text, what the library gives, and what it should give.

`A` makes a float64 array or matrix of any result, and `o` holds the oracles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.linalg import det, inv
from scipy.linalg import expm

from hatvee.calculus import Vector, jacobian, value_and_jacobian
from hatvee.groups import SO2, SO3, Group, Side
from hatvee.groups.affine import Affine, Rigid
from hatvee.groups.product import Composite
from hatvee.groups.rotation import Rotation
from hatvee.groups.stacks import transposed
from hatvee.runtime.libraries import to_numpy
from hatvee.testing import oracles as o
from hatvee.testing.oracles import A, exact, matvec
from hatvee.testing.runner import LAWS, law
from hatvee.testing.samples import Sample

__all__ = ["LAWS"]

Equations = Iterator[tuple[Any, ...]]

SIDES: tuple[Side, Side] = ("right", "left")
DIFFERENCES = 1e-7  # the slack for an oracle made of finite differences


def kind_of(*bases: type) -> Callable[[Any], bool]:
    return lambda G: issubclass(G, bases)


groups = kind_of(Group)

# Groups and algebras


@law(1, groups)
def group_axioms(s: Sample) -> Equations:
    X, Y, Z = s.X, s.Y, s.Z
    yield "X Y is the product of the matrices", X @ Y, A(X) @ A(Y)
    yield "the identity's matrix is I", A(s.identity) - np.eye(s.G.matrix_size), 0
    yield "X I = X", X @ s.identity, X
    yield "X⁻¹ is the inverse of the matrix", X.inverse(), inv(A(X))
    yield "between(X, Y) = X⁻¹ Y", X.between(Y), inv(A(X)) @ A(Y)
    yield "(X Y) Z = X (Y Z)", (X @ Y) @ Z, X @ (Y @ Z)
    yield "from_params undoes params", s.G.from_params(Y.params), Y
    yield "from_matrix undoes as_matrix", s.G.from_matrix(X.as_matrix()), X


@law(1, kind_of(Rotation, Rigid))
def rotations_stay_rotations(s: Sample) -> Equations:
    X = s.X
    n = s.G.point_size
    for _ in range(30):  # squaring doubles any drift, so this stands for a billion updates
        X = X @ X
    R = A(X)[..., :n, :n]
    yield "RᵀR = I", transposed(R) @ R - np.eye(n), 0
    yield "det R = 1", det(R), 1


@law(2, kind_of(Rotation, Rigid))
def skew_symmetric_algebra(s: Sample) -> Equations:
    n = s.G.point_size
    vectors = s.G.matrix_size - n
    K = A(s.G.hat(s.a))[..., :n, :n]
    rank = np.linalg.matrix_rank(s.G.generators().reshape(s.G.dof, -1))
    yield "so(n) is skew", K, -transposed(K)
    yield "dof = n(n - 1)/2, and n for each vector", np.full(s.X.shape, s.G.dof), n * (n - 1) / 2 + vectors * n
    yield "the generators are independent", np.full(s.X.shape, rank), s.G.dof


@law(3, groups)
def hat_and_vee(s: Sample) -> Equations:
    yield "τ^ = Σ τᵢ Gᵢ", s.G.hat(s.tau), o.hat(s.G, s.tau)
    yield "(τ^)ᵛ = τ", s.G.vee(s.G.hat(s.tau)), s.tau
    if s.G is SO3:
        yield "τ^ v = τ × v", matvec(A(SO3.hat(s.a)), A(s.b)), np.cross(A(s.a), A(s.b))


@law(4, groups)
def bracket(s: Sample) -> Equations:
    G = s.G
    of = G.bracket
    a, b, c = s.a, s.b, s.c
    P = o.hat(G, a)
    Q = o.hat(G, b)
    yield "[a, b]^ = a^ b^ - b^ a^", o.hat(G, of(a, b)), P @ Q - Q @ P
    yield "[a, b] = ad(a) b", G.ad(a), o.ad(G, a)
    yield "[2a + c, b] = 2 [a, b] + [c, b]", of(2 * a + c, b), 2 * of(a, b) + of(c, b)
    yield "[a, b] = -[b, a]", of(a, b), -of(b, a)
    yield "Jacobi's identity", of(a, of(b, c)) + of(b, of(c, a)), -of(c, of(a, b))

    def loop(h: float) -> np.ndarray:
        return (G.exp(h * A(a)) @ G.exp(h * A(b)) @ G.exp(-h * A(a)) @ G.exp(-h * A(b))).log() / h**2

    yield "Log(Exp ha Exp hb Exp -ha Exp -hb)/h² → [a, b]", of(a, b), (loop(1e-4) + loop(-1e-4)) / 2, 1e-5


# Exp and Log


@law(5, groups)
def exp_and_log(s: Sample) -> Equations:
    yield "Exp τ = exp(τ^)", s.G.exp(s.tau), o.Exp(s.G, s.tau)
    yield "Exp τ = exp(τ^) for θ < π", s.G.exp(s.principal), o.Exp(s.G, s.principal)
    yield "exp(Log X) = X", o.Exp(s.G, s.X.log()), s.X
    yield "exp(Log Y) = Y", o.Exp(s.G, s.Y.log()), s.Y
    yield "Log Exp τ = τ for θ < π", s.G.exp(s.principal).log(), s.principal


@law(6, kind_of(SO2))
def unit_complex_numbers(s: Sample) -> Equations:
    z = np.exp(1j * A(s.tau))
    angle = to_numpy(s.X.log())
    yield "Exp θ = cos θ + i sin θ", s.G.exp(s.tau).params, np.concatenate([z.real, z.imag], -1)
    yield "Log is in (-π, π]", (-np.pi < angle) & (angle <= np.pi), 1


@law(7, kind_of(SO3))
def rodrigues(s: Sample) -> Equations:
    K = A(s.G.hat(s.tau))
    theta = np.linalg.norm(A(s.tau), axis=-1)[..., None, None]
    R = np.eye(3) + np.sinc(theta / np.pi) * K + np.sinc(theta / (2 * np.pi)) ** 2 / 2 * K @ K
    yield "R = I + (sin θ/θ) τ^ + ((1 - cos θ)/θ²) τ^²", s.G.exp(s.tau), R
    yield "τ^³ = -θ² τ^", K @ K @ K, -(theta**2) * K


@law(8, groups)
def exp_solves_the_flow(s: Sample) -> Equations:
    G = s.G
    X0 = exact(s.X)
    v = A(s.a)
    V = o.hat(s.G, s.a)
    left = o.slope(lambda h: G.exp((1 + h) * v) @ X0)
    right = o.slope(lambda h: X0 @ G.exp((1 + h) * v))
    yield "Exp(tτ) X₀ solves X' = τ^ X", V @ A(G.exp(s.a) @ s.X), left, DIFFERENCES
    yield "X₀ Exp(tτ) solves X' = X τ^", A(s.X @ G.exp(s.a)) @ V, right, DIFFERENCES


# Plus, minus and the adjoint


@law(9, groups)
def right_plus_and_minus(s: Sample) -> Equations:
    yield "Y ⊕ τ = Y Exp τ", s.Y + s.tau, A(s.Y) @ o.Exp(s.G, s.tau)
    yield "Y ⊖ X = Log(X⁻¹ Y)", o.Exp(s.G, s.Y - s.X), inv(A(s.X)) @ A(s.Y)


@law(10, groups)
def left_plus_and_minus(s: Sample) -> Equations:
    yield "τ ⊕ Y = Exp(τ) Y", s.Y.plus(s.tau, "left"), o.Exp(s.G, s.tau) @ A(s.Y)
    yield "Y ⊖ X = Log(Y X⁻¹)", o.Exp(s.G, s.Y.minus(s.X, "left")), A(s.Y) @ inv(A(s.X))


@law(10, lambda G: True)
def plus_undoes_minus(s: Sample) -> Equations:
    X, Y, tau = s.X, s.Y, s.principal
    for side in SIDES:
        yield f"X ⊕ 0 = X on the {side}", X.plus(0 * tau, side), X
        yield f"X ⊖ X = 0 on the {side}", X.minus(X, side), 0
        yield f"(Y ⊕ τ) ⊖ Y = τ on the {side}", Y.plus(tau, side).minus(Y, side), tau
        yield f"X ⊕ (Y ⊖ X) = Y on the {side}", X.plus(Y.minus(X, side), side), Y


@law(11, groups)
def adjoint_changes_side(s: Sample) -> Equations:
    yield "(Ad_X τ)^ = X τ^ X⁻¹", s.X.adjoint(), o.Ad(s.G, A(s.X))
    moved = s.convert(matvec(A(s.Y.adjoint()), A(s.tau)))
    yield "Y ⊕ τ = (Ad_Y τ) ⊕ Y", s.Y.plus(moved, "left"), s.Y + s.tau


@law(12, groups)
def adjoint_is_a_representation(s: Sample) -> Equations:
    yield "Ad(X⁻¹) = Ad(X)⁻¹", s.X.inverse().adjoint(), inv(A(s.X.adjoint()))
    yield "Ad(X Y) = Ad(X) Ad(Y)", (s.X @ s.Y).adjoint(), A(s.X.adjoint()) @ A(s.Y.adjoint())
    yield "Ad(Exp τ) = exp(ad τ)", s.G.exp(s.tau).adjoint(), expm(o.ad(s.G, s.tau))


# Jacobians, of a function that commutes with neither side. F = f(X), and J[o, i] has the sides of output and input.


def f(X: Any, Y: Any) -> Any:
    return X @ Y @ X


_JACOBIANS = {(out, into): jacobian(f, inputs=into, output=out) for out, into in product(SIDES, SIDES)}


def J(X: Any, Y: Any, output: Side, input: Side) -> np.ndarray:
    return A(_JACOBIANS[output, input](X, Y))


@law(13, groups)
def jacobians_by_definition(s: Sample) -> Equations:
    Y = exact(s.Y)
    for side in SIDES:
        expected = o.differences(lambda X: f(X, Y), s.X, side, side)
        yield f"J = d/dτ f(X ⊕ τ) ⊖ F on the {side}", J(s.X, s.Y, side, side), expected, DIFFERENCES


@law(13, lambda G: not groups(G))
def jacobians_of_plus_and_minus(s: Sample) -> Equations:
    tau = s.principal / 2
    X = exact(s.X)
    Y = exact(s.X + tau)
    v = A(tau)
    in_X, in_tau = _of_plus(s.X, tau)
    in_Y, in_base = _of_minus(s.X + tau, s.X)[1]
    differences = partial(o.differences, h=1e-6)  # short, as a tangent basis has seams that a step must not cross
    yield "X ⊕ τ in X", in_X, differences(lambda X: X + v, X), DIFFERENCES
    yield "X ⊕ τ in τ", in_tau, differences(lambda v: X + v, v), DIFFERENCES
    yield "Y ⊖ X in Y", in_Y, differences(lambda Y: Y - X, Y), DIFFERENCES
    yield "Y ⊖ X in X", in_base, differences(lambda X: Y - X, X), DIFFERENCES


@law(14, groups)
def first_order(s: Sample) -> Equations:
    X = exact(s.X)
    Y = exact(s.Y)
    tau = A(s.a)

    def slopes(out: Side, into: Side) -> tuple[np.ndarray, np.ndarray]:
        step = matvec(J(s.X, s.Y, out, into), tau)
        return o.slope(lambda h: f(X, Y).plus(h * step, out)), o.slope(lambda h: f(X.plus(h * tau, into), Y))

    for out, into in product(SIDES, SIDES):
        yield f"f(X ⊕ τ) ≈ F ⊕ J[{out}, {into}] τ", *slopes(out, into), DIFFERENCES


@law(15, groups)
def left_and_right_jacobians(s: Sample) -> Equations:
    left, right = (J(s.X, s.Y, side, side) for side in SIDES[::-1])
    yield "J[l, l] Ad_X = Ad_F J[r, r]", left @ o.Ad(s.G, A(s.X)), o.Ad(s.G, A(f(s.X, s.Y))) @ right


@law(16, groups)
def crossed_jacobians(s: Sample) -> Equations:
    right = J(s.X, s.Y, "right", "right")
    yield "J[l, r] = Ad_F J[r, r]", J(s.X, s.Y, "left", "right"), o.Ad(s.G, A(f(s.X, s.Y))) @ right
    yield "J[r, l] = J[r, r] Ad_X⁻¹", J(s.X, s.Y, "right", "left"), right @ o.Ad(s.G, inv(A(s.X)))


@law(17, groups)
def chain_rule(s: Sample) -> Equations:
    Y = exact(s.Y)
    Z = exact(s.Z)
    F = f(s.X, s.Y)
    for out, into in product(SIDES, SIDES):
        whole = o.differences(lambda X: f(f(X, Y), Z), s.X, out, into)
        for k in SIDES:
            chained = J(F, s.Z, out, k) @ J(s.X, s.Y, k, into)
            yield f"J_gf[{out}, {into}] = J_g[{out}, {k}] J_f[{k}, {into}]", chained, whole, DIFFERENCES


# Elementary blocks. Log and minus give their value too, as a half turn has two logarithms.


def _exp(tau: Vector, G: Any) -> Any:
    return G.exp(tau)


def _plus(X: Any, tau: Vector) -> Any:
    return X + tau


def _apply(X: Any, point: Vector) -> Any:
    return X.apply(point)


_of_inverse = jacobian(lambda X: X.inverse())
_of_product = jacobian(lambda X, Y: X @ Y, wrt=(0, 1))
_of_exp = jacobian(_exp)
_of_log = value_and_jacobian(lambda X: X.log())
_of_plus = jacobian(_plus, wrt=(0, 1))
_of_minus = value_and_jacobian(lambda Y, X: Y - X, wrt=(0, 1))
_of_apply = jacobian(_apply, wrt=(0, 1))


@law(18, groups)
def inverse_and_product_blocks(s: Sample) -> Equations:
    in_Y, in_X = _of_product(s.Y, s.X)
    yield "X⁻¹ has the Jacobian -Ad_X", _of_inverse(s.X), -o.Ad(s.G, A(s.X))
    yield "Y X has the Jacobian Ad_X⁻¹ in Y", in_Y, o.Ad(s.G, inv(A(s.X)))
    yield "Y X has the Jacobian I in X", A(in_X) - np.eye(s.G.dof), 0


@law(19, groups)
def exp_block(s: Sample) -> Equations:
    G, tau = s.G, s.tau
    yield "Exp(τ + δ) ≈ Exp(τ) Exp(Jr δ)", G.jr(tau), o.differences(G.exp, tau, "right"), DIFFERENCES
    yield "Exp(τ + δ) ≈ Exp(Jl δ) Exp(τ)", G.jl(tau), o.differences(G.exp, tau, "left"), DIFFERENCES
    yield "Exp has the Jacobian Jr", _of_exp(tau, G), o.Jr(G, tau)
    if not o.ad(G, np.eye(G.dof)).any():
        yield "Jr = I where all commutes", A(G.jr(tau)) - np.eye(G.dof), 0


@law(20, groups)
def series_for_jr(s: Sample) -> Equations:
    G, tau = s.G, s.principal
    yield "Jr(τ) = Σ (-ad τ)ᵏ/(k + 1)!", G.jr(s.tau), o.Jr(G, s.tau)
    yield "Jl(τ) = Jr(-τ)", G.jl(tau), o.Jr(G, -tau)
    yield "jr_inv is Jr⁻¹", G.jr_inv(tau), inv(o.Jr(G, tau))
    yield "jl_inv is Jl⁻¹", G.jl_inv(tau), inv(o.Jr(G, -tau))
    yield "Ad(Exp τ) = Jl Jr⁻¹", G.exp(tau).adjoint(), A(G.jl(tau)) @ A(G.jr_inv(tau))


@law(21, groups)
def log_plus_and_minus_blocks(s: Sample) -> Equations:
    tau, in_X = _of_log(s.X)
    yield "Log has the Jacobian Jr⁻¹", in_X, inv(o.Jr(s.G, tau))
    in_Y, in_tau = _of_plus(s.Y, s.tau)
    yield "Y ⊕ τ has the Jacobian Ad(Exp τ)⁻¹ in Y", in_Y, o.Ad(s.G, o.Exp(s.G, -s.tau))
    yield "Y ⊕ τ has the Jacobian Jr in τ", in_tau, o.Jr(s.G, s.tau)
    tau, (in_Z, in_Y) = _of_minus(s.Y @ s.X, s.Y)
    yield "Z ⊖ Y has the Jacobian Jr⁻¹ in Z", in_Z, inv(o.Jr(s.G, tau))
    yield "Z ⊖ Y has the Jacobian -Jl⁻¹ in Y", in_Y, -inv(o.Jr(s.G, -tau))


@law(22, lambda G: groups(G) and G.point_size > 0)
def action_blocks(s: Sample) -> Equations:
    X = exact(s.X)
    p = A(s.point)
    n = s.G.point_size
    in_X, in_p = _of_apply(s.X, s.point)
    yield "(X Y) p = X (Y p)", (s.X @ s.Y).apply(s.point), s.X.apply(s.Y.apply(s.point))
    yield "X p in X", in_X, o.differences(lambda X: X.apply(p), X), DIFFERENCES
    yield "X p in p", in_p, o.differences(X.apply, p), DIFFERENCES
    if issubclass(s.G, Rotation | Affine):
        R = A(X)[..., :n, :n]
        t = A(X)[..., :n, -1] if issubclass(s.G, Affine) else 0
        yield "X p = R p + t", s.X.apply(s.point), matvec(R, p) + t
        yield "X p has the Jacobian R in p", in_p, R
        if n == 3:
            blocks = [R] * issubclass(s.G, Affine) + [-R @ o.hat(SO3, p)]
            yield "X p has the Jacobian [R, -R p^] in X", in_X[..., : 3 * len(blocks)], np.block(blocks)


@law(23, kind_of(Composite))
def block_by_block(s: Sample) -> Equations:
    def part(X: Any, name: str) -> Any:
        value = getattr(X, name)
        return value if isinstance(value, Group) else s.G.groups[name].from_params(value)

    for name, place in s.G.slices.items():
        G = s.G.groups[name]
        X = part(s.X, name)
        Y = part(s.Y, name)
        tau = s.tau[..., place]
        yield f"X Y in {name}", part(s.X @ s.Y, name), A(X) @ A(Y)
        yield f"Exp in {name}", part(s.G.exp(s.tau), name), o.Exp(G, tau)
        yield f"Log in {name}", o.Exp(G, s.X.log()[..., place]), X
        yield f"Ad in {name}", s.X.adjoint()[..., place, place], o.Ad(G, A(X))
        yield f"Jr in {name}", s.G.jr(s.tau)[..., place, place], o.Jr(G, tau)
