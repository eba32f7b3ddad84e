"""The chordal guess, from which a solve starts.

It solves two linear problems (Martinec and Pajdla 2007; Carlone et al. 2015). First the rotations, with
RᵀR = I dropped and restored afterwards. Then the translations, which are linear once the rotations are known.
Sim3's scales come between the two, since their logarithms add along edges. SE23's velocities are like translations.

Position priors and landmarks say nothing of rotations in the first problem, though they may be all that stops a drift
of the heading. Where there are such measurements, a second guess takes its rotations from both problems as one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.errors import every
from hatvee.groups import Sim3
from hatvee.groups.access import split_affine, vector_count
from hatvee.groups.affine import Affine
from hatvee.posegraph.forest import lowest_in_part
from hatvee.posegraph.guess_formulas import (
    LEAST_NORM,
    nearest_rotations,
    rotation_gradient,
    rotation_jacobian,
    vector_rows,
)
from hatvee.posegraph.links import as_links
from hatvee.posegraph.network import Network, State
from hatvee.posegraph.objectives import (
    chordal_rows,
    chordal_weights,
    harmonic_mean,
    has_guess,
    rotations_of,
    translation_size,
)
from hatvee.posegraph.start import seen_only_by_bearings, triangulated
from hatvee.sparse import Structure

DAMPING = 1e-10  # adding this part of the diagonal keeps free directions where they are


def guesses(network: Network, state: State, like: Structure | None = None) -> list[State]:
    """Values near the optimum, if the group has a guess. What is held or free stays as in `state`.

    `like` is the structure of the network's `Problem`, whose analysis then serves the guess too.
    """
    if not has_guess(network.group):
        return []
    guess = _Guess(network, state, like)
    bodies = guess.solve_rotations()
    if bodies is None or not translation_size(network.group):
        return [guess.completed()]
    guess.turn_loose_bodies(bodies)
    found = [guess.completed()]
    if guess.solve_rotations_with_translations():
        found.append(guess.completed())
    return found


def with_rotations(network: Network, state: State, rotations: Any, like: Structure | None = None) -> State:
    """The best values that have these rotations."""
    guess = _Guess(network, state, like)
    guess.set_rotations(network.moving, rotations.params[network.moving])
    return guess.completed()


class _Guess:
    """The values of all nodes, which the methods improve in turn. Most use one matrix, of d × d blocks."""

    def __init__(self, network: Network, state: State, like: Structure | None):
        self.network = network
        self.group: Any = network.group
        self.rotations = rotations_of(self.group)
        self.links = as_links(network)
        self.d = self.group.point_size
        self.rotation_start = 0 if self.group is self.rotations else self.d  # in `params` and in a tangent

        poses = len(network.ids)
        self.params = np.empty((network.size + 1, self.group.param_size))  # the poses, the landmarks and the world
        self.params[:poses] = state.poses.params
        self.params[poses:] = self.group.identity().params
        self.params[poses:-1, : state.points.shape[1]] = state.points

        self.cliques = network.blocks.take([self.links.i, self.links.j]).T
        self.structure = Structure(np.full(len(network.moving), self.d), [self.cliques], like=like)
        self.H = self.structure.matrix()
        self.factor = self.H.cholesky()

    def set_rotations(self, nodes: np.ndarray, params: np.ndarray) -> None:
        self.params[nodes, self.rotation_start : self.rotation_start + params.shape[1]] = params

    def completed(self) -> State:
        """The values, once all that follows from the rotations has been solved for."""
        if issubclass(self.group, Sim3):
            self._solve_scales()
        if issubclass(self.group, Affine):
            for vector in range(vector_count(self.group)):
                self._solve_vectors(vector)
        count = len(self.network.ids)
        poses = self.group._of(self.params[:count].copy())
        points = self.params[count:-1, : translation_size(self.group)].copy()
        return triangulated(self.network, State(poses, points), seen_only_by_bearings(self.network))

    # Rotations

    def solve_rotations(self) -> np.ndarray | None:
        """Minimise Σ κ‖Rj - Ri Rz‖². Gives each node's loose body, or None if every link weighs its rotation."""
        i, j, Z, W = self.links
        moving = self.network.moving
        kappa = harmonic_mean(W, self.rotation_start, self.rotation_start + self.rotations.dof)
        known = self.network.blocks < 0  # what is held, and the world
        bodies = None
        if not every(kappa > 0):
            bodies = self._loose_bodies(i[kappa > 0], j[kappa > 0], known)
            known[bodies[bodies >= 0]] = True  # the lowest pose of each keeps its rotation for now
            known[len(self.network.ids) :] = True  # a landmark has none

        J = rotation_jacobian(self.group)(Z.params)
        self.H.add_rows(0, (self.d, self.d), J, np.zeros((len(J), self.d)), kappa)
        # One pass finds all rotations, unless some underflow. Those wait for a pass that starts from the ones found.
        while not every(known) and self.factor.factorize(fixed=known[moving].repeat(self.d)):
            transposes = self.factor.solve(-self._gradient_from_known(J, kappa, known))
            params, norms = nearest_rotations(self.rotations, transposes.reshape(-1, self.d, self.d))
            found = (norms > LEAST_NORM).nonzero()[0]
            if not len(found):
                break
            self.set_rotations(moving[found], params.take(found, axis=0))
            known[moving[found]] = True
        return bodies

    def _loose_bodies(self, i: np.ndarray, j: np.ndarray, held: np.ndarray) -> np.ndarray:
        """For each node, the lowest pose of its loose body, or -1.

        A body is a set of poses that the links (i, j) join. It is loose if it has no node that is `held`.
        """
        bodies = lowest_in_part(len(held), i, j)
        bodies[np.isin(bodies, bodies[held])] = -1
        bodies[len(self.network.ids) :] = -1
        return bodies

    def _gradient_from_known(self, J: np.ndarray, kappa: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The gradient of the rotations' cost where all those that are not `known` are zero."""
        i, j = self.links.i, self.links.j
        rows = (known[i] != known[j]).nonzero()[0]
        ends = np.array([i[rows], j[rows]]).T
        blocks = rotation_gradient(self.group)(J[rows], kappa[rows], self.params[ends], known[ends].astype(float))
        gradient = np.zeros((len(self.network.moving) + 1, self.d, self.d))  # the last block is for what is held
        np.add.at(gradient, self.cliques[rows], blocks)
        return gradient[:-1].reshape(-1, self.d)

    def turn_loose_bodies(self, bodies: np.ndarray) -> None:
        """Turn each body to fit its position priors and landmarks."""
        nodes = np.flatnonzero(bodies >= 0)
        if not len(nodes):
            return
        i, j, Z, W = self.links
        d = self.d
        _, number = np.unique(bodies, return_inverse=True)  # bodies from 1, and 0 for none
        X = self.group._of(self.params)
        arm = X[i].rotation.apply(Z.translation)
        tau = np.trace(W[:, :d, :d], axis1=1, axis2=2)

        # Find positions t, and any matrix G for each body, with tj - ti ≈ G arm. The d axes share one Jacobian.
        count = len(self.network.moving)
        body_blocks = np.where(number[i] > 0, count + number[i] - 1, -1)
        sizes = np.repeat([1, d], [count, number.max()])
        structure = Structure(sizes, [np.column_stack([self.cliques, body_blocks])])
        t = self.params[:, :d].copy()
        root = np.sqrt(tau)[:, None]
        J = root * np.column_stack([np.tile([-1.0, 1.0], (len(i), 1)), -arm])
        r = root * (t[j] - t[i] - arm)
        steps = _damped_steps(structure, (1, 1, d), J[:, None], r[:, None], damped=np.ones(structure.size, bool))
        t[self.network.moving] += steps[:count]

        # Then the rotation that best aligns each body's arms with those positions (Procrustes).
        correlation = np.zeros((number.max() + 1, d, d))
        np.add.at(correlation, number[i], tau[:, None, None] * (t[j] - t[i])[:, :, None] * arm[:, None, :])
        turns = self.rotations.from_matrix(correlation, project=True)
        self.set_rotations(nodes, (turns[number[nodes]] @ X[nodes].rotation).params)

    def solve_rotations_with_translations(self) -> bool:
        """Minimise the whole chordal cost in the matrices [R t]ᵀ, and keep the rotations.

        False if that would add nothing, since no link weighs a translation alone.
        """
        i, j, Z, W = self.links
        weights = chordal_weights(self.group, W)
        if not weights[weights[:, 0] == 0].any():
            return False
        d = self.d
        k = d + 1
        moving = self.network.moving
        X = self.group._of(self.params).as_matrix()[:, :d].swapaxes(1, 2)
        J = chordal_rows(weights, Z.as_matrix(), np.eye(k))
        r = J @ X.take(np.column_stack([i, j]), axis=0).reshape(-1, 2 * k, d)
        is_rotation = np.tile(np.arange(k) < d, len(moving))
        steps = _damped_steps(self.structure.resized(k), (k, k), J, r, damped=is_rotation)
        R = (X[moving] + steps.reshape(-1, k, d))[:, :d].swapaxes(1, 2)
        self.set_rotations(moving, self.rotations.from_matrix(R, project=True).params)
        return True

    # What follows from the rotations

    def _solve_scales(self) -> None:
        """Minimise Σ w (log sj - log si - log sz)². The matrix has d × d blocks, so it solves this d times over."""
        i, j, Z, W = self.links
        scales = self.params[:, -1]
        root = np.sqrt(abs(W[:, -1:, -1]))
        J = root[:, None] * np.hstack([-np.eye(self.d), np.eye(self.d)])
        r = root * np.log(scales[j] / scales[i] / Z.scale)[:, None]
        scales *= np.exp(self._steps(J, r.repeat(self.d, axis=1))[:, 0])

    def _solve_vectors(self, vector: int) -> None:
        """Minimise the part of the cost that the translations have, or a further vector of the group, exactly."""
        i, j, Z, W = self.links
        J, r = vector_rows(self.group, vector)(self.params.take(i, axis=0), self.params.take(j, axis=0), Z.params, W)
        _, vectors = split_affine(self.group, self.params)  # views
        vectors[vector] += self._steps(J, r)

    def _steps(self, J: np.ndarray, r: np.ndarray) -> np.ndarray:
        """For each node, the step δ that minimises Σ ‖r + J (δi, δj)‖²."""
        d = self.d
        self.H.zero()
        self.H.add_rows(0, (d, d), J, r)
        solved = self.factor.factorize(freeze=True)
        if len(self.factor.frozen):
            block_traces = self.H.diagonal().reshape(-1, d).sum(axis=1)
            solved = self.factor.factorize(DAMPING * block_traces.repeat(d), freeze=True)
        steps = np.zeros((len(self.network.moving) + 1, d))  # the last is for what is held
        if solved:
            steps[:-1] = self.factor.solve(-self.H.gradient).reshape(-1, d)
        return steps.take(self.network.blocks, axis=0)


def _damped_steps(
    structure: Structure, widths: tuple[int, ...], J: np.ndarray, r: np.ndarray, damped: np.ndarray
) -> np.ndarray:
    """The δ (size, d) that minimises Σ ‖r + J δ‖², for r (N, m, d). The mask `damped` holds free coordinates still."""
    H = structure.matrix()
    gradients = []
    for axis in range(r.shape[2]):  # each has the same H
        H.zero()
        H.add_rows(0, widths, J, r[:, :, axis])
        gradients.append(H.gradient)
    factor = H.cholesky()
    if not factor.factorize(DAMPING * damped * H.diagonal(), freeze=True):
        return np.zeros((structure.size, r.shape[2]))
    return factor.solve(-np.column_stack(gradients))
