"""Levenberg-Marquardt's trust region: which steps are accepted, and how the damping λ follows from them.

The whole state is λ, which starts at 0. These functions have no branches, so each serves one problem, an array
with an entry for each independent problem, and traced values.

>>> damping_after_failure(np.array([0.0, 0.5])).tolist()
[1e-06, 5.0]
"""

from __future__ import annotations

import numpy as np

from hatvee.solver.stopping import Mask, Numbers

FIRST_DAMPING = 1e-6  # after an undamped step has failed
LEAST_DAMPING = 1e-12  # less than this is none
MOST_DAMPING = 1e16  # more than this leaves no step
LENGTHS = (1.0, 0.5, 0.25, 0.125)  # the fractions of a step that are tried before another is computed
SUFFICIENT = 1e-3  # the fraction of its promised decrease that a step must gain
GOOD = 0.75  # a step that gains this fraction was well predicted,
POOR = 0.25  # and one that gains less than this, poorly
MOST_BEND = 0.2  # of a step's path, as a fraction of its length


def is_well_predicted(gained: Numbers, promised: Numbers) -> Mask:
    """Whether the linear model held along a step."""
    return (gained > 0) & (gained >= GOOD * promised)


def is_gentle(bend_ratio: Numbers) -> Mask:
    """Whether a path bends little enough to be trusted.

    A step that bends more may still lower the cost, but by luck. It often ends where a variable has lost all effect.
    """
    return bend_ratio < MOST_BEND


def is_acceptable(gained: Numbers, promised: Numbers) -> Mask:
    """Whether a step lowered the cost by enough. A gain of NaN is not."""
    return (gained > 0) & (gained > SUFFICIENT * promised)


def damping_after_success(damping: Numbers, gained: Numbers, promised: Numbers, length: Numbers) -> Numbers:
    """The next λ, after this fraction `length` of a step was accepted."""
    # The better the linear model has predicted the gain, the further it is trusted.
    factor = np.where(is_well_predicted(gained, promised), 0.1, 0.5)
    factor = np.where(gained < POOR * promised, 1.0, factor)
    # A step that had to be shortened was too long.
    factor = np.where(length < 1, 4.0, factor)
    damping = factor * damping
    return damping * (damping >= LEAST_DAMPING)


def damping_after_failure(damping: Numbers) -> Numbers:
    """The next λ, after a step was rejected at every length."""
    return 10 * damping + FIRST_DAMPING * (damping == 0)


def damping_shift(damping: Numbers, diagonal: Numbers, cost: Numbers, magnitudes: Numbers) -> Numbers:
    """The λD of (H + λD) δ = -g, for variables of these magnitudes.

    Under light damping D is Marquardt's diag H, which lets a point recede towards infinity. Under heavy damping D has
    a floor, so that a coordinate whose slope has vanished cannot leap by more than its own size.
    """
    floor = np.abs(cost) / sizes(magnitudes) ** 2
    return damping * np.maximum(diagonal, np.minimum(damping, 1.0) * floor)


def sizes(magnitudes: Numbers) -> Numbers:
    """How far variables of these magnitudes may plausibly move. One that is near 0 has no size of its own."""
    return np.maximum(magnitudes, 1.0)
