"""The chordal guess, from which a solve starts.

It solves two linear problems (Martinec and Pajdla 2007; Carlone et al. 2015). First the rotations, with
RᵀR = I dropped and restored afterwards. Then the translations, which are linear once the rotations are known.
Sim3's scales come between the two, since their logarithms add along edges. SE23's velocities are like translations.

Position priors and landmarks say nothing of rotations in the first problem, though they may be all that stops a drift
of the heading. Where there are such measurements, a second guess takes its rotations from both problems as one.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hatvee.expr import Shape
from hatvee.groups import Sim3
from hatvee.groups.affine import Affine
from hatvee.posegraph.forest import lowest_in_part
from hatvee.posegraph.network import Network, State, join
from hatvee.posegraph.objectives import (
    chordal_rows,
    chordal_weights,
    harmonic_mean,
    has_guess,
    rotation,
    rotations_of,
    translation_size,
)
from hatvee.runtime import Formula
from hatvee.solver.noise import semidefinite_root
from hatvee.sparse import Structure

FADED = 1e-100  # relaxed rotations shrink with their distance from a known one, and would at last underflow
RELUCTANCE = 1e-10  # a shift by this part of the diagonal keeps free directions where they are


class _Links(NamedTuple):
    """Every measurement as an edge X[j] ≈ X[i] Z. A landmark is a pose, and so is the world, which comes last."""

    i: np.ndarray
    j: np.ndarray
    Z: Any
    information: np.ndarray


def _links(network: Network) -> _Links:
    group: Any = network.group
    batches = []
    for m, nodes in zip(network.measurements, network.nodes, strict=True):
        Z, W = m.value, m.information
        if m.kind in ("position", "sighting"):
            Z, W = group.from_parts(translation=Z), np.pad(W, [(0, 0), *[(0, group.dof - W.shape[-1])] * 2])
        if m.offset is not None:
            Z = m.offset @ Z if m.kind == "sighting" else Z @ m.offset.inverse()
        batches.append((*(nodes if len(nodes) == 2 else (np.full(len(Z), network.size), *nodes)), Z, W))
    return _Links(*map(join, zip(*batches, strict=True)))


def guesses(network: Network, state: State) -> list[State]:
    """Values near the optimum, if the group has a guess. What is held or free stays as in `state`."""
    if not has_guess(network.group):
        return []
    guess = _Guess(network, state)
    body = guess.solve_rotations()
    if body is None or not translation_size(network.group):
        return [guess.completed()]
    guess.turn_loose_bodies(body)
    first = guess.completed()
    if not guess.solve_together():
        return [first]
    return [first, guess.completed()]


def with_rotations(network: Network, state: State, rotations: Any) -> State:
    """The best values that have these rotations."""
    guess = _Guess(network, state)
    guess.turn(guess.moving, rotations.params[guess.moving])
    return guess.completed()


class _Guess:
    """`X` holds the `params` of all nodes. All steps use one matrix, which has the blocks of the whole problem."""

    def __init__(self, network: Network, state: State):
        self.group: Any = network.group
        self.network, self.links, self.moving = network, _links(network), network.moving
        self.rotations, self.d, n = rotations_of(self.group), self.group.point_size, len(network.ids)
        self.t = 0 if self.group is self.rotations else self.d  # where the rotation begins
        self.X = np.empty((network.size + 1, self.group.param_size))
        self.X[:n], self.X[n:] = state.poses.params, self.group._identity()
        self.X[n:-1, : state.points.shape[1]] = state.points
        self.cliques = np.column_stack([network.blocks[self.links.i], network.blocks[self.links.j]])
        self.H = Structure(np.full(len(self.moving), self.d), [self.cliques]).matrix()
        self.factor = self.H.cholesky()

    def turn(self, nodes: np.ndarray, params: np.ndarray) -> None:
        self.X[nodes, self.t : self.t + params.shape[1]] = params

    def completed(self) -> State:
        """The values, once all else has been solved for that follows from the rotations."""
        if issubclass(self.group, Sim3):
            self.solve_scales()
        for vector in range(self.group._vector_count if issubclass(self.group, Affine) else 0):
            self.solve_vectors(vector)
        n = len(self.network.ids)
        return State(self.group._of(self.X[:n].copy()), self.X[n:-1, : translation_size(self.group)].copy())

    def solve_rotations(self) -> np.ndarray | None:
        """Minimise Σ κ‖Rj - Ri Rz‖². Gives each node's `body`, unless every link weighs its rotation.

        A body is a set of poses that rotation measurements join. It is loose if none of them is held and none has a
        prior. Then its lowest pose keeps its rotation, and names the body. All other nodes have body -1.
        """
        (i, j, Z, W), network, d = self.links, self.network, self.d
        kappa, known = harmonic_mean(W, self.t, self.t + self.rotations.dof), np.append(network.held, True)
        body = None
        if not kappa.all():
            body = lowest_in_part(network.size + 1, i[kappa > 0], j[kappa > 0])
            body[np.isin(body, body[known]) | (np.arange(len(body)) >= len(network.ids))] = -1
            known[body[body >= 0]] = known[len(network.ids) :] = True
        J = _rotation_rows(self.group)(Z.params)
        self.H.add_rows(0, (d, d), J, np.zeros((len(J), d)), kappa)
        while not known.all() and self.factor.factorize(fixed=known[self.moving].repeat(d)):
            rows = np.flatnonzero(known[i] != known[j])  # a known rotation pulls on the other end of its edges
            ends = np.column_stack([i[rows], j[rows]])
            pulls = _pulls(self.group)(J[rows], kappa[rows], self.X[ends], known[ends].astype(float))
            right = np.zeros((len(self.moving) + 1, d, d))
            np.subtract.at(right, self.cliques[rows], pulls)
            params, size = _nearest_rotations(self.rotations, self.factor.solve(right[:-1].reshape(-1, d)))
            if not len(found := np.flatnonzero(size > FADED)):
                break
            self.turn(self.moving[found], params.take(found, axis=0))
            known[self.moving[found]] = True
        return body

    def turn_loose_bodies(self, body: np.ndarray) -> None:
        """Turn each to fit its position priors and landmarks: find any matrix G with tj - ti ≈ G Ri tz, then align."""
        if not len(nodes := np.flatnonzero(body >= 0)):
            return
        (i, j, Z, W), d, count = self.links, self.d, len(self.moving)
        names, number = np.unique(body, return_inverse=True)  # number 0 stands for no body
        tau, X = np.trace(W[:, :d, :d], axis1=1, axis2=2), self.group._of(self.X)
        arm, t = X[i].rotation.apply(Z.translation), self.X[:, :d].copy()
        cliques = np.column_stack([self.cliques, np.where(number[i] > 0, count + number[i] - 1, -1)])
        structure, root = Structure(np.repeat([1, d], [count, len(names) - 1]), [cliques]), np.sqrt(tau)[:, None, None]
        J = root * np.column_stack([np.tile([-1.0, 1.0], (len(i), 1)), -arm])[:, None]
        t[self.moving] += _reluctant_steps(structure, (1, 1, d), J, root * (t[j] - t[i] - arm)[:, None], True)[:count]
        M = np.zeros((len(names), d, d))
        np.add.at(M, number[i], tau[:, None, None] * (t[j] - t[i])[:, :, None] * arm[:, None, :])
        self.turn(nodes, (self.rotations.from_matrix(M, project=True)[number[nodes]] @ X[nodes].rotation).params)

    def solve_together(self) -> bool:
        """Minimise the whole chordal cost in the matrices [R t]ᵀ, and keep the rotations. False if nothing is new."""
        (i, j, Z, W), d, k = self.links, self.d, self.d + 1
        weights = chordal_weights(self.group, W)
        if not weights[weights[:, 0] == 0].any():
            return False
        J, X = chordal_rows(weights, Z.as_matrix(), np.eye(k)), self.group._of(self.X).as_matrix()[:, :d].mT
        r = J @ X.take(np.column_stack([i, j]), axis=0).reshape(-1, 2 * k, d)
        steps = _reluctant_steps(self.H.structure.resized(k), (k, k), J, r, np.tile(np.arange(k) < d, len(self.moving)))
        R = (X[self.moving] + steps.reshape(-1, k, d))[:, :d].mT
        self.turn(self.moving, self.rotations.from_matrix(R, project=True).params)
        return True

    def solve_scales(self) -> None:
        """Minimise Σ w (log sj - log si - log sz)². The d columns of the matrix's blocks all get the same answer."""
        (i, j, Z, W), s, I = self.links, self.X[:, -1], np.eye(self.d)
        root = np.sqrt(abs(W[:, -1:, -1]))
        misfit = root * np.log(s[j] / s[i] / Z.scale)[:, None]
        s *= np.exp(self._steps(root[:, None] * np.hstack([-I, I]), misfit.repeat(self.d, axis=1))[:, 0])

    def solve_vectors(self, vector: int) -> None:
        """Minimise the part of the cost that the translations have, or a further vector of the group, exactly."""
        (i, j, Z, W), vectors = self.links, self.group._split(self.X)[1]
        rows = _vector_rows(self.group, vector)(self.X.take(i, axis=0), self.X.take(j, axis=0), Z.params, W)
        vectors[vector] += self._steps(*rows)

    def _steps(self, J: np.ndarray, r: np.ndarray) -> np.ndarray:
        """For each node, the step δ that minimises Σ ‖r + J (δi, δj)‖²."""
        d, H = self.d, self.H
        H.zero()
        H.add_rows(0, (d, d), J, r)
        solved = self.factor.factorize(freeze=True)
        if len(self.factor.frozen):
            stiffness = H.diagonal().reshape(-1, d).sum(axis=1).repeat(d)
            solved = self.factor.factorize(RELUCTANCE * stiffness, freeze=True)
        steps = np.zeros((len(self.moving) + 1, d))  # the last for what is held
        if solved:
            steps[:-1] = self.factor.solve(-H.gradient).reshape(-1, d)
        return steps.take(self.network.blocks, axis=0)


def _reluctant_steps(structure: Structure, widths: Shape, J: np.ndarray, r: np.ndarray, held: Any) -> np.ndarray:
    """The δ (size, d) that minimises Σ ‖r + J δ‖², for r (N, m, d). The coordinates of a mask are `held` a little."""
    H, index = structure.matrix(), structure.coordinates(structure.groups[0], structure.slots(0, widths)).ravel()
    H.add_rows(0, widths, J, r[:, :, 0])
    sums = [np.bincount(index, terms.ravel(), structure.size) for terms in np.moveaxis(J.mT @ r, 2, 0)]
    g, factor = np.column_stack(sums)[: structure.size], H.cholesky()
    return factor.solve(-g) if factor.factorize(RELUCTANCE * held * H.diagonal(), freeze=True) else np.zeros(g.shape)


def _nearest_rotations(group: Any, stacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `params` of rotations near to matrices of any scale, whose transposes are stacked, and that scale."""
    transposes = stacked.reshape(-1, group.point_size, group.point_size)
    if group.point_size <= 3:
        return _nearest_small(group)(transposes)
    size = np.linalg.norm(transposes, axis=(1, 2))
    return group.from_matrix(transposes.mT / np.maximum(size, FADED)[:, None, None], project=True).params, size


@cache
def _nearest_small(group: Any) -> Formula:
    """SO2 and SO3 read a matrix by a method that also projects, without the cost of an SVD."""

    def nearest(transpose: Any) -> tuple[Any, Any]:
        M = transpose.T
        size = np.sqrt(np.sum(M * M) / len(M))
        return group._from_matrix(np.where(size > FADED, M / size, np.eye(len(M)))).params, size

    return Formula(nearest, (group.point_size,) * 2)


@cache
def _rotation_rows(group: Any) -> Formula:
    """Rjᵀ - Rzᵀ Riᵀ is this matrix times Riᵀ above Rjᵀ."""

    def rows(z: Any) -> Any:
        Rz = rotation(group._of(z)).as_matrix()
        return np.hstack([-Rz.T, np.eye(len(Rz))])

    return Formula(rows, (group.param_size,))


@cache
def _pulls(group: Any) -> Formula:
    """The gradient at both ends of an edge, where the rotations that are not known are zero."""
    d = rotations_of(group).point_size

    def pulls(J: Any, kappa: Any, ends: Any, known: Any) -> Any:
        Y = np.vstack([known[k] * rotation(group._of(ends[k])).as_matrix().T for k in range(2)])
        return (kappa * J.T @ (J @ Y)).reshape(2, d, d)

    return Formula(pulls, (d, 2 * d), (), (2, group.param_size), (2,))


@cache
def _vector_rows(group: Any, vector: int) -> Formula:
    """The whitened translation, or further vector, of E = Z⁻¹ Xi⁻¹ Xj, after its Jacobian in ti and tj."""
    own = group._split(np.arange(group.dof))[1][vector]

    def rows(xi: Any, xj: Any, z: Any, W: Any) -> tuple[Any, Any]:
        (Ri, ti), (_, tj), (Rz, tz) = (group._of(x)._parts() for x in (xi, xj, z))
        A = semidefinite_root(W[np.ix_(own, own)])[0] @ (Ri @ Rz).inverse().as_matrix()
        return np.hstack([-A, A]), A @ (tj[vector] - ti[vector] - Ri.apply(tz[vector]))

    return Formula(rows, *[(group.param_size,)] * 3, (group.dof, group.dof))
