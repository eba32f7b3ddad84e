"""The directions that a problem leaves free, the variables that they move, and a factor fit for the rest.

A factor of H = JᵀJ freezes one coordinate for each direction v with H v ≈ 0. Forming H squares the condition number,
so the v that the factor gives is noisy all over. Refinement against J itself removes that noise. What still moves by
more than the errors of J explain is undetermined.

J also shows where the factor of H is wrong, as along a very long chain. Then the factor is made again from J.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatvee.errors import SingularError
from hatvee.solver.linear_rows import LinearRows
from hatvee.solver.space import Space
from hatvee.solver.variables import Declaration
from hatvee.sparse import Cholesky, Matrix, RowsOfJ, Structure

SAMPLES = 4  # random mixtures of the free directions, which stand for all of them
REFINEMENTS = 12  # at most
JACOBIAN_ERROR = 1e-11  # the relative error that an entry of J is taken to have
STILL = 1e-20  # a coordinate that moves less than this part of a frozen one holds only rounding errors
CLEAR = 1e-6  # a row's change above this part of |J| |v| is no error of J
HELD = 1e-28  # such changes hold v if their squares exceed this part of vᵀ diag(H) v
ACCURATE = 1e-3  # a factor that errs by more than this part of a variance is made again from J
USABLE = 0.05  # where that is too dear, it still serves up to this error
LISTED = 6  # names in a message


class FreeDirections(NamedTuple):
    """What the factor of H could not resolve."""

    directions: int
    moved: np.ndarray  # a mask of the blocks
    soft: bool  # whether the rows do hold one of the directions, though rounding has erased that from H

    def refusal(self, space: Space, asked: str) -> SingularError:
        """The error for a covariance that was `asked` of a variable that they move."""
        variables = space.variables_in(self.moved)
        state = "too soft to resolve" if self.soft else "free"
        if self.directions == 1:
            finding = f"1 direction is {state}, and moves {_names(variables)}"
        else:
            finding = f"{self.directions:,} directions are {state}, and move {_names(variables)}"
        advice = "Fix a variable or add a prior to hold them"
        if self.soft:
            advice = (
                "The terms do hold them, but so weakly that float64 loses it beside the rest, as far along a very long "
                "chain or beside a far tighter term. Add a measurement that places them, or loosen the tightest noise"
            )
        free = {declaration.name: positions for declaration, positions in variables.items()}
        message = f"there is no covariance for {asked}: {finding}. {advice}"
        return SingularError(message, self.directions, free, self.soft)


class Posterior(NamedTuple):
    """A factor whose inverse holds the covariances of all that the free directions do not move."""

    factor: Cholesky
    free: FreeDirections


def posterior(structure: Structure, factor: Cholesky, groups: Sequence[LinearRows], fixed: np.ndarray) -> Posterior:
    """From a factor of these rows' H, which was made with `freeze=True`."""
    groups = [rows if rows.weights is None else rows.weighted() for rows in groups]
    error = _relative_error(factor, groups)
    if error <= ACCURATE:
        free = _free_directions(factor, groups)
        if not free.soft:
            return Posterior(factor, free)
    if finer := posterior_by_rotations(structure, factor.matrix, groups, fixed):
        return finer
    if error <= USABLE:
        return Posterior(factor, _free_directions(factor, groups))
    everything = np.ones(len(structure.sizes), bool)
    return Posterior(factor, FreeDirections(len(factor.frozen) + 1, everything, soft=True))


def posterior_by_rotations(
    structure: Structure, H: Matrix, groups: Sequence[LinearRows], fixed: np.ndarray
) -> Posterior | None:
    """From the rows of J themselves, whose matrix is H. None if that is too dear."""
    groups = [rows.weighted() for rows in groups]
    factor = structure.factor_of_rows(H, [RowsOfJ(rows.J, rows.coordinates) for rows in groups], fixed)
    return None if factor is None else Posterior(factor, _free_directions(factor, groups))


def _relative_error(factor: Cholesky, groups: Sequence[LinearRows]) -> float:
    """How far xᵀHx by the factor is from ‖Jx‖². A solve for random forces gives an x along the softest directions."""
    diagonal = factor.matrix.diagonal()
    forces = np.sqrt(diagonal) * np.random.default_rng(0).standard_normal(len(diagonal))
    x = factor.solve(forces)
    by_factor = np.sum(x * forces)
    by_rows = sum(np.sum(rows.times(x[:, None]) ** 2) for rows in groups)
    return float(abs(by_rows - by_factor) / by_factor) if by_factor else 0.0


def _free_directions(factor: Cholesky, groups: Sequence[LinearRows]) -> FreeDirections:
    pattern = factor.matrix.pattern
    count = len(factor.frozen)
    if not count:
        return FreeDirections(0, np.zeros(len(pattern.sizes), bool), soft=False)
    rng = np.random.default_rng(0)

    diagonal = factor.matrix.diagonal()
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))  # so that units do not matter
    motion = factor.follow(rng.standard_normal((count, SAMPLES)) / scale[factor.frozen, None])
    for _ in range(REFINEMENTS):
        gradient = np.zeros(motion.shape)
        for rows in groups:
            gradient += rows.transpose_times(rows.times(motion))
        correction = factor.solve(gradient)
        motion -= correction
        noise = _motion_from_errors(factor, groups, motion, rng) + STILL / scale
        if (abs(correction).max(axis=1) <= noise).all():
            break

    moves = abs(motion).max(axis=1) > noise
    motion[~moves] = 0.0
    moved = np.logical_or.reduceat(moves, pattern.offsets[:-1])
    return FreeDirections(count, moved, soft=_is_held(groups, motion, diagonal))


def _motion_from_errors(
    factor: Cholesky, groups: Sequence[LinearRows], motion: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How far each coordinate would move along with `motion`, if only the errors of J drove it."""
    gradient = np.zeros(motion.shape)
    for rows in groups:
        size = rows.absolute.times(abs(motion))
        gradient += rows.transpose_times(JACOBIAN_ERROR * size * rng.standard_normal(size.shape))
    gradient *= 1 + JACOBIAN_ERROR * rng.standard_normal(gradient.shape)  # the rounding of the sums themselves
    return abs(factor.solve(gradient)).max(axis=1)


def _is_held(groups: Sequence[LinearRows], motion: np.ndarray, diagonal: np.ndarray) -> bool:
    """Whether the residuals clearly change along the motion."""
    stiffness = 0.0
    for rows in groups:
        change = rows.times(motion)
        stiffness += np.sum(change**2, where=abs(change) > CLEAR * rows.absolute.times(abs(motion)))
    return bool(stiffness > HELD * np.sum(diagonal[:, None] * motion**2))


def _names(variables: dict[Declaration, np.ndarray]) -> str:
    """The variables at these positions, in the user's words."""
    words = []
    for declaration, positions in list(variables.items())[: 2 * LISTED]:
        listed = ", ".join(map(declaration.label, positions[:LISTED].tolist()))
        if len(positions) <= LISTED:
            words.append(listed)
        elif len(positions) == declaration.count:
            words.append(f"all {len(positions):,} of {declaration.name}")
        else:
            words.append(f"{listed} and {len(positions) - LISTED:,} more of {declaration.name}")
    rest = len(variables) - len(words)
    return ", ".join(words) + (f" and {rest:,} more variables" if rest else "")
